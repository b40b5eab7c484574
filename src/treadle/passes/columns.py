"""Taking the trips of a loop over columns all at once, so that vectors run along the rows.

In `for j: x[i, j] = b[i, j] - dot(a[i, :i], x[:i, j])` each trip goes down a column, one cache line
for each element. If no trip touches what another writes, every value that depends on `j` can have
the trips as a last axis instead. Inner loops stay loops, so their sums keep their order.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from treadle.graph import ops, sizes
from treadle.graph.build import emit
from treadle.graph.dtypes import INT64
from treadle.graph.ir import Block, Effect, Node, Value, values_in
from treadle.graph.rewrite import Rewriter
from treadle.graph.sizes import Size
from treadle.graph.slicing import is_affine
from treadle.graph.window import Window

_FEWEST = 6  # Trips, below which a vector would be mostly empty.
_MOST_NODES = 200


def _gain(block: Block, index: Value, inner: Sequence[Value] = ()) -> int:
    """How many more of the inner accesses would be dense than would become strided."""
    total = 0
    for node in block.nodes:
        if node.op is ops.LOOP:
            total += _gain(node.blocks[0], index, node.blocks[0].inputs[:1])
        elif node.op in (ops.VIEW, ops.UPDATE) and node.inputs[0].rank > 1:
            *rows, last = (window := node.params["window"]).starts
            walks = any(map(any, window.steps)) or any(x in values_in(window.starts) for x in inner)
            if walks and index in values_in(window.starts):
                is_dense = index not in values_in(rows) and sizes.split(last, index)[0] == 1
                is_row = any(step[-1] for step in window.steps) or {*inner} & {*values_in([last])}
                total += 1 if is_dense and not is_row else -1
    return total


@dataclass(eq=False, repr=False)
class _Columns:
    """What depends on a loop's index, and where the loop reads and writes the arrays it carries."""

    index: Value
    roots: dict[Value, Value]  # The carry that each version of an array comes from.
    unchecked: bool = False  # Whether to take the checks to have gone.
    wide: set[Value] = field(default_factory=set)
    local: list[Value] = field(default_factory=list)  # Integers that may differ within a trip.
    zeros: dict[Value, Size] = field(default_factory=dict)  # From checks.
    accesses: list[tuple[Value, Window, bool]] = field(default_factory=list)

    def follow(self, block: Block) -> bool:
        self.local += [x for x in block.inputs if x.dtype == INT64 and not x.shape]
        return all(map(self._follow, block.nodes))

    def _is_affine(self, *parts: Size) -> bool:
        return is_affine(parts, self.index, self.wide)

    def _is_steady(self, *parts: Size) -> bool:
        return self.wide.isdisjoint(found := values_in(parts)) and self.index not in found

    def _follow(self, node: Node) -> bool:
        if node.op is ops.LOOP:
            return self._follow_loop(node)
        reads = node.reads()
        if node.blocks or any(x in self.roots for x in node.inputs[1:]):
            return False
        if node.effect:  # Had it failed on the first trip, the other columns would be as they were.
            self.zeros[node.output] = 0
            is_first = not any(is_write for *_, is_write in self.accesses)
            is_steady = not any(x is self.index or x in self.wide for x in reads)
            return self.unchecked or (is_first and is_steady)
        self.local += [x for x in node.outputs if x.dtype == INT64 and not x.shape]
        root = self.roots.get(node.inputs[0]) if node.inputs else None
        if root is None and not any(x is self.index or x in self.wide for x in reads):
            return True
        if node.op is not ops.UPDATE and any(x.rank - x.shape.count(1) > 1 for x in node.outputs):
            return False  # A matrix for every trip might not fit in memory.
        if node.op in (ops.VIEW, ops.UPDATE):
            return self._follow_access(node, root)
        self.wide.update(node.outputs)
        if node.op is ops.SIZE:
            return self._is_affine(node.params["size"])
        if node.op is ops.MATMUL:  # Only vectors may be wide, whose trips then make a matrix.
            sides = zip(node.inputs, node.output.shape)
            is_thin = all(n == 1 for x, n in sides if x in self.wide)
            return root is None and node.output.rank == 2 and is_thin
        return root is None and (node.op.elementwise or node.op is ops.REDUCE)

    def _follow_access(self, node: Node, root: Value | None) -> bool:
        base, window = node.inputs[0], node.params["window"]
        steady = [*window.shape, *(d for step in window.steps for d in step)]
        is_wide = base in self.wide or base is self.index
        if not self._is_steady(*steady, *window.starts * is_wide):
            return False
        if root is not None:
            self.accesses.append((root, window, node.op is ops.UPDATE))
        if node.op is ops.UPDATE and root is not None:
            self.roots[node.output] = root
        elif is_wide or self.index in values_in(window.starts):
            self.wide.add(node.output)
        return self._is_affine(*window.starts) and (node.op is ops.VIEW or root is not None)

    def _follow_loop(self, loop: Node) -> bool:
        body, params = loop.blocks[0], loop.params
        is_plain = not (params["exits"] or ops.varying_sizes(body))
        if (
            not is_plain
            or (loop.effect and not self.unchecked)
            or len(body.results) > len(loop.inputs)
        ):
            return False
        for first, carry, output in zip(loop.inputs, body.inputs[1:], loop.outputs):
            if first in self.roots:
                self.roots[carry] = self.roots[output] = self.roots[first]
            else:
                self.wide.update((carry, output))
        return self._is_steady(params["count"]) and self.follow(body) and self.hands_on(body)

    def hands_on(self, body: Block) -> bool:
        """Whether each array comes back to its own carry, and goes nowhere else."""
        roots = [self.roots.get(x) for x in body.inputs[1:]]
        roots += [None] * (len(body.results) - len(roots))
        return roots == [self.roots.get(x) for x in body.results]

    def are_apart(self) -> bool:
        """Whether no trip touches an element that another writes."""
        others = dict(self.zeros)  # The same integers, on another trip.
        for x in self.local:
            other = Value(INT64)
            bounds = (n if n is None else sizes.substitute(n, others) for n in (x.low, x.high))
            other.low, other.high = bounds
            others[x] = other.expr

        def is_own(a: Window, b: Window, axis: int) -> bool:
            start, same = (sizes.substitute(w.starts[axis], self.zeros) for w in (a, b))
            step, rest = sizes.split(start, self.index)
            is_still = not any(steps[axis] for steps in (*a.steps, *b.steps))
            is_fixed = others.keys().isdisjoint(values_in([rest]))
            return start == same and isinstance(step, int) and step != 0 and is_still and is_fixed

        return all(
            any(is_own(written, window, axis) for axis in range(array.rank))
            or written.avoids(window.map(lambda n: sizes.substitute(n, others)))
            for array, written, is_write in self.accesses
            for root, window, _ in self.accesses
            if is_write and root is array
        )


def _columns(loop: Node, unchecked: bool = False) -> _Columns | None:
    body, params = loop.blocks[0], loop.params
    index, *carries = body.inputs
    if params["exits"] or loop.effect is Effect.CALLS or not all(x.shape for x in carries):
        return None
    if len(body.nodes) > _MOST_NODES or _gain(body, index) <= 0:
        return None
    found = _Columns(index, {x: x for x in carries}, unchecked)
    fits = not sizes.at_least(_FEWEST - 1, params["count"]) and found.follow(body)
    return found if fits and found.hands_on(body) and found.are_apart() else None


def widens_without_checks(loop: Node) -> bool:
    return _columns(loop, unchecked=True) is not None and _columns(loop) is None


class _Widener(Rewriter):
    def __init__(self, outer: Rewriter, found: _Columns, count: Size) -> None:
        super().__init__(outer.replaced | {found.index: ops.iota([count])})
        self.found, self.count = found, count

    def wide(self, x: Value) -> Value:
        """With the trips as its last axis, unless it is one of the loop's arrays."""
        copy = self(x)
        if x in self.found.wide or x in self.found.roots or x is self.found.index:
            return copy
        return ops.broadcast(copy, (*copy.shape, self.count), range(copy.rank))

    def _window(self, window: Window, is_wide: bool) -> Window:
        moves, starts = (
            tuple(self.size(sizes.split(n, self.found.index)[k]) for n in window.starts)
            for k in (0, 1)
        )
        steps = tuple(self.shape(step) + (0,) * is_wide for step in window.steps)
        shape = (*self.shape(window.shape), self.count)
        return Window(shape, starts + (0,) * is_wide, (*steps, moves + (1,) * is_wide))

    def _product(self, a: Value, b: Value) -> Value:
        shape = (*self.shape((a.shape[0], b.shape[1])), self.count)
        if shape[:2] == (1, 1):
            terms = ops.mul(ops.pick(self.wide(a), 0, 0), ops.pick(self.wide(b), 1, 0))
            return ops.broadcast(ops.reduce(terms, "add", [0]), shape)
        if b in self.found.wide:
            return ops.broadcast(ops.matmul(self(a), ops.pick(self(b), 1, 0)), shape, [0, 2])
        turned = ops.transpose(self(b), [1, 0])
        return ops.broadcast(ops.matmul(turned, ops.pick(self(a), 0, 0)), shape)

    def node(self, node: Node) -> Sequence[Value]:
        found, params = self.found, node.params
        if node.op is ops.LOOP:
            body, options = node.blocks[0], {name: params[name] for name in ("reverse", "hints")}

            def step(index: Size, state: list[Value]) -> list[Value]:
                self.inline(body, [ops.size_value(index), *state])
                return list(map(self.wide, body.results))

            first = list(map(self.wide, node.inputs))
            return ops.loop(self.size(params["count"]), first, step, **options)
        if not any(x in found.wide or x in found.roots for x in node.outputs):
            return super().node(node)
        if node.op is ops.SIZE:
            rate, start = map(ops.size_value, self.shape(sizes.split(params["size"], found.index)))
            return [ops.add(ops.mul(self(found.index), rate), start)]
        if node.op is ops.MATMUL:
            return [self._product(*node.inputs)]
        if node.op not in (ops.VIEW, ops.UPDATE):
            return emit(node.op, *map(self.wide, node.inputs), **params)
        base = self(node.inputs[0])
        window = self._window(params["window"], base.rank > node.inputs[0].rank)
        if node.op is ops.VIEW:
            return [ops.view(base, window)]
        return [ops.update(base, self.wide(node.inputs[1]), window, params["how"])]


class _Few(Rewriter):
    """Copies a nest for when a count is known to be small. It gets the least code that will do."""

    def __init__(self, outer: Rewriter, count: Size) -> None:
        super().__init__(outer.replaced)
        self.count = count

    def params(self, node: Node) -> dict[str, Any]:
        params = super().params(node)
        if node.op is ops.LOOP:
            params["hints"] = params["hints"]._replace(as_is=True)
            # The count is also in the shapes of what a loop stacks.
            if node.params["count"] == self.count and len(node.outputs) == len(node.inputs):
                params["count"] = sizes.minimum(params["count"], _FEWEST - 1)
        return params


class _Columnwise(Rewriter):
    def __init__(self, loops: dict[Node, _Columns]) -> None:
        super().__init__()
        self.loops = loops

    def node(self, node: Node) -> Sequence[Value]:
        if (found := self.loops.get(node)) is None:
            return super().node(node)
        body, count = node.blocks[0], self.size(node.params["count"])
        first = list(map(self, node.inputs))

        def at_once() -> list[Value]:
            copy = _Widener(self, found, count)
            copy.replaced.update(zip(body.inputs[1:], first))
            copy.run(body.nodes)
            results = list(map(copy.wide, body.results))
            stacked = (ops.move_axis(y, y.rank - 1, 0) for y in results[len(first) :])
            return [*results[: len(first)], *stacked]

        def no_trips() -> list[Value]:
            stacked = node.outputs[len(first) :]
            return first + [ops.empty(self.shape(y.shape), y.dtype) for y in stacked]

        # For a few trips, scalar code is quicker than kernels.
        if any(inner.op is ops.LOOP for inner in body.nodes):
            arms = [lambda: _Few(self, node.params["count"]).node(node), at_once]
            return ops.cond(ops.le(_FEWEST, ops.size_value(count)), arms)
        return ops.cond(ops.lt(0, ops.size_value(count)), [no_trips, at_once])


def widen_columns(graph: Block) -> Block:
    loops = {x: found for x in graph.walk() if x.op is ops.LOOP and (found := _columns(x))}
    return _Columnwise(loops).graph(graph) if loops else graph
