"""Reductions over a short slice that look elements up, as in `prices[items[low:high]].sum()`.

In vectors it takes one pass to check the indices and another to use them, after the slice's ends
have been clamped. If the slice is short and inside its arrays, one plain loop does it all.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from treadle.graph import cost, ops, sizes
from treadle.graph.build import at_source, building, emit
from treadle.graph.dtypes import FLOAT32
from treadle.graph.ir import Block, Effect, Node, Value, values_in
from treadle.graph.rewrite import Rewriter
from treadle.graph.sizes import Size
from treadle.graph.window import Window
from treadle.passes.ranges import none_negative

_SHORT = 32  # Terms that may be added one after another. In float32, half as many.
_FAR = 2**48
_MOST_REDUCTIONS = 4


class _Lookup(NamedTuple):
    """Indices, and the check of their extremes."""

    given: Value
    check: Node


def _lookup(value: Value) -> _Lookup | None:
    """What is behind the positions that `checked_indices` of the library gives."""
    total = value.made_by(ops.add)
    choice = total.inputs[0].made_by(ops.select) if total else None
    zero = ops.splat(total.inputs[1]) if total else None
    if not (choice and zero and (check := zero.made_by(ops.CHECK)) and len(check.inputs) == 3):
        return None
    test, moved, given = choice.inputs
    below, wrapped = test.made_by(ops.lt), moved.made_by(ops.add)
    if not (below and wrapped and below.inputs[0] is wrapped.inputs[0] is given):
        return None
    is_wrap = ops.uniform(below.inputs[1]) == 0 and ops.splat(wrapped.inputs[1]) is check.inputs[2]
    return _Lookup(given, check) if is_wrap else None


def _slice_end(value: Value) -> Value | None:
    """The number behind an end whose sign was not known. They are equal from 0 to `_FAR`."""
    high = value.made_by(ops.minimum)
    low = high.inputs[0].made_by(ops.maximum) if high else None
    choice = low.inputs[0].made_by(ops.select) if low else None
    if not (high and low and choice and (test := choice.inputs[0].made_by(ops.lt))):
        return None
    is_wide = (ops.uniform(high.inputs[1]) or 0) >= _FAR and ops.uniform(low.inputs[1]) == -1
    is_sign = test.inputs[0] is choice.inputs[2] and ops.uniform(test.inputs[1]) == 0
    return choice.inputs[2] if is_wide and is_sign else None


def _is_length(symbol: Value) -> bool:
    return symbol.low == 0 and symbol.high is None


def _is_plain(node: Node) -> bool:
    """Whether a node can be computed one element of a vector at a time, or needs no vector."""
    if node.blocks or node.effect is Effect.CALLS or node.op in (ops.UPDATE, ops.SCATTER):
        return False
    if node.op is ops.REDUCE:
        return node.inputs[0].rank == 1
    if node.op in (ops.VIEW, ops.GATHER) or node.op.elementwise:
        return node.output.rank <= 1 and cost.instructions(node.op.name) <= 6
    return node.op is ops.SIZE or node.op in (ops.CHECK, ops.REQUIRE)


def _stretches(block: Block) -> list[list[Node]]:
    """Runs of nodes that start with a vector, look elements up, and end with only numbers left."""
    found: list[list[Node]] = []
    run: list[Node] = []
    for node in [*block.nodes, None]:
        if node is not None and _is_plain(node):
            run += [node] if run or node.output.shape else []
            continue
        while run and run[-1].op is not ops.REDUCE:
            run.pop()
        totals = [x for x in run if x.op is ops.REDUCE]
        lookups = {y.check for x in run if x.output.shape and (y := _lookup(x.output))}
        is_known = all(isinstance(x.inputs[0].shape[0], int) for x in totals)
        is_few = len(totals) - 2 * len(lookups) <= _MOST_REDUCTIONS
        if lookups and lookups <= {*run} and is_few and not is_known:
            found += [run] * all(not x.shape and x.high != 0 for x in _results(run, block))
        run = []
    return found


def _results(run: list[Node], block: Block) -> list[Value]:
    later = block.nodes[block.nodes.index(run[-1]) + 1 :]
    read = {*block.results, *(x for node in later for x in node.reads())}
    read.update(values_in(n for x in block.results for n in x.shape))
    return [node.output for node in run if node.output in read]


class _Unusual(Exception):
    """A run of nodes turns out to need its vectors."""


class _ByElement(Rewriter):
    """Writes a run of nodes as plain loops, which are right if no size in `gaps` is negative."""

    def __init__(self, outer: Rewriter, run: list[Node]) -> None:
        super().__init__(outer.replaced)
        self.own = {node.output for node in run}
        self.checks = {y.check for node in run if (y := _lookup(node.output))}
        self.gaps: list[Size] = []

    def _plain(self, size: Size) -> Size:
        """A size of the old graph, if its slices' ends are in order and inside their arrays."""

        def end(symbol: Value) -> Size:
            given = _slice_end(symbol)
            if given is None or not self.own.isdisjoint(values_in([ops.as_size(given)])):
                return symbol.expr
            self.gaps += [number := ops.as_size(given), _FAR - number]
            return number

        def clamp(operand: Size) -> Size:
            symbols = sorted(set(values_in([operand])), key=lambda x: x.key)
            if not self.own.isdisjoint(symbols):
                return sizes.positive(operand)
            # An array is long, and of two other numbers the later is the larger.
            likely = {x: _FAR if _is_length(x) else k + 1 for k, x in enumerate(symbols)}
            is_positive = sizes.fold(operand, likely.__getitem__) >= 0
            self.gaps.append(operand if is_positive else -operand)
            return operand if is_positive else 0

        plain: Size = sizes.fold(size, end, clamp)
        return plain

    def size(self, size: Size) -> Size:
        return super().size(self._plain(size))

    def node(self, node: Node) -> Sequence[Value]:
        if node in self.checks:
            return [ops.size_value(0)]
        if node.op is ops.REDUCE:
            return [self._reduced(node)]
        if node.output.shape:
            return node.outputs
        if any(x.shape and x in self.own for x in node.inputs):
            raise _Unusual
        return super().node(node)

    def _reduced(self, total: Node) -> Value:
        (terms,), how = total.inputs, total.params["how"]
        length = self._plain(terms.shape[0])
        if not self.own.isdisjoint(values_in([length])):
            raise _Unusual
        self.gaps += [length, _SHORT // (1 + (terms.dtype == FLOAT32)) - length]

        def step(k: Size, state: list[Value]) -> list[Value]:
            term = self._element(terms, k, {})
            return emit(getattr(ops, how), state[0], term)

        count = sizes.minimum(self.size(length), _SHORT)  # So that it is known to be short.
        first = ops.constant(ops.identity(how, terms.dtype))
        return ops.loop(count, [first], step, hints=ops.Hints(unroll=0))[0]

    def _element(self, vector: Value, k: Size, made: dict[Value, Value]) -> Value:
        if vector not in made:
            with at_source(vector.node.source if vector.node else None):
                made[vector] = self._compute(vector, k, made)
        return made[vector]

    def _compute(self, vector: Value, k: Size, made: dict[Value, Value]) -> Value:
        node = vector.node
        if node is None or vector not in self.own:
            return ops.view(self(vector), Window((), (k,), ()))
        if (found := _lookup(vector)) is not None:
            return self._position(self._element(found.given, k, made), found.check)
        if node.op is ops.VIEW:
            array, window = node.inputs[0], node.params["window"].map(self.size)
            if not array.shape or array not in self.own:
                return ops.view(self(array), window.pick(0, k))
            if window != Window.whole(self.shape(array.shape)):
                raise _Unusual
            return self._element(array, k, made)
        operands = [self._element(x, k, made) for x in node.inputs[node.op is ops.GATHER :]]
        if node.op is not ops.GATHER:
            return emit(node.op, *operands, **node.params)[0]
        if node.inputs[0] in self.own:
            raise _Unusual
        return ops.view(self(node.inputs[0]), Window((), tuple(map(ops.as_size, operands)), ()))

    def _position(self, index: Value, check: Node) -> Value:
        limit = self(check.inputs[2])
        moved = ops.size_value(ops.as_size(index) + ops.as_size(limit))
        position = ops.select(ops.lt(index, 0), moved, index)
        inside = ops.bit_and(ops.le(0, position), ops.lt(position, limit))
        with at_source(check.source):
            zero = ops.check(inside, check.params["failure"], index, limit)
        return ops.size_value(ops.as_size(position) + zero)


class _Segments(Rewriter):
    def __init__(self, runs: dict[Node, tuple[list[Node], list[Value]]]) -> None:
        super().__init__()
        self.runs = runs  # By first node, with the results.

    def run(self, nodes: Iterable[Node]) -> None:
        done: set[Node] = set()
        for node in nodes:
            if node in self.runs and self._both_ways(*self.runs[node]):
                done.update(self.runs[node][0])
            elif node not in done:
                super().run([node])

    def _both_ways(self, run: list[Node], results: list[Value]) -> bool:
        arms, short = [], _ByElement(self, run)
        for copy in (Rewriter(self.replaced), short):
            with building() as arm:
                try:
                    copy.run(run)
                except _Unusual:
                    return False
                arm.results = [copy(x) for x in results]
            arms.append(arm)
        is_short = none_negative(map(self.size, short.gaps))
        self.replaced.update(zip(results, ops.cond_of(is_short, arms)))
        return True


def shorten_segments(graph: Block) -> Block:
    loops = (node for node in graph.walk() if node.op is ops.LOOP)
    bodies = [loop.blocks[0] for loop in loops]
    blocks = {*bodies, *(b for body in bodies for node in body.walk() for b in node.blocks)}
    runs = {run[0]: (run, _results(run, b)) for b in blocks for run in _stretches(b)}
    return _Segments(runs).graph(graph) if runs else graph
