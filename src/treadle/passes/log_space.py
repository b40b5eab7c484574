"""Taking a loop's `log(sum(exp(a[:, None] + table - top)))` as a product with `exp(table)`.

That is the step of hidden Markov models, CRFs and Sinkhorn's method. The table's exponentials are
the same on every trip, so a trip needs only those of its vectors. Each factor is first shifted by a
whole number, which is exact. Where the largest factors do not meet in one term, the product could
lose digits or underflow, and that trip is computed as it was written.

A gradient needs the terms too, and they must add up to the sum that it divides them by. So there
each term is made from the factors, in the same way in the forward loop and in the backward one.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from treadle.graph import cost, ops
from treadle.graph.analysis import readers_in
from treadle.graph.build import emit
from treadle.graph.dtypes import FLOAT32, FLOAT64
from treadle.graph.ir import Block, Node, Value
from treadle.graph.rewrite import Rewriter
from treadle.graph.rounding import Rounding
from treadle.graph.sizes import Shape
from treadle.passes.hoist import invariants

# A factor below exp(-this) is dropped, so that no product is subnormal. No sum is scaled up by more
# than the square root of that, which keeps what was dropped far below its last bit.
_DROPPED = {FLOAT32: 43, FLOAT64: 350}
_LEAST_SUM = 0.25
_MOST_STORED_BYTES = 1 << 18  # Of terms. Beyond the cache, they are as quick to compute again.
_FEWEST_TERMS, _FEWEST_REPEATS, _FEWEST_TRIPS, _DEEPEST = 512, 8, 8, 8

Readers = dict[Value, list[Node | None]]


class _Term(NamedTuple):
    """An array in the exponent, and what is then done to it, from first to last."""

    array: Value
    steps: tuple[Node, ...] = ()  # Each negates it, or scales it by a number.


class _Sum(NamedTuple):
    """The terms of an exponent: those that vary along the sum, fixed or not, and the others."""

    axes: tuple[int, ...]
    table: list[_Term]
    vector: list[_Term]
    level: list[_Term]


def _scaled(node: Node) -> Value | None:
    """The array that a node multiplies or divides by a number."""
    if node.op in (ops.mul, ops.div) and ops.splat(node.inputs[1]) is not None:
        return node.inputs[0]
    return node.inputs[1] if node.op is ops.mul and ops.splat(node.inputs[0]) is not None else None


def _terms(x: Value, changing: set[Value], after: tuple[Node, ...] = ()) -> Iterator[_Term]:
    node = x.node
    if node is None or x not in changing or len(after) > _DEEPEST:
        yield _Term(x, after)
    elif node.op in (ops.add, ops.sub):
        yield from _terms(node.inputs[0], changing, after)
        yield from _terms(node.inputs[1], changing, (node,) * (node.op is ops.sub) + after)
    elif (inner := node.inputs[0] if node.op is ops.neg else _scaled(node)) is not None:
        yield from _terms(inner, changing, (node, *after))
    else:
        yield _Term(x, after)


def _varying(terms: Sequence[_Term]) -> set[int]:
    windows = [ops.unview(term.array)[1] for term in terms]
    return {k for w in windows for k in range(len(w.shape)) if k not in w.repeated_axes()}


def _match(power: Node, axes: set[int], changing: set[Value]) -> _Sum | None:
    found = _Sum(tuple(sorted(axes)), [], [], [])
    for term in _terms(power.inputs[0], changing):
        reads = [term.array, *(ops.splat(x) for step in term.steps for x in step.inputs)]
        along = found.table if changing.isdisjoint(reads) else found.vector
        (along if axes & _varying([term]) else found.level).append(term)
    lengths = [cost.guess(n, 1) for n in power.output.shape]
    repeats = math.prod(n for k, n in enumerate(lengths) if k not in _varying(found.vector))
    terms = math.prod(lengths[k] for k in axes)
    is_large = min(repeats, terms) >= _FEWEST_REPEATS and math.prod(lengths) >= _FEWEST_TERMS
    return found if is_large and all(found) and power.output.dtype in _DROPPED else None


def _is_sum(node: Node | None) -> bool:
    return node is not None and node.op is ops.REDUCE and node.params["how"] == "add"


def _uses(x: Value, readers: Readers) -> set[Any]:
    """The operations that read `x` or its views, with None if it leaves the block."""
    found: set[Any] = set()
    for y in readers[x]:
        found |= _uses(y.output, readers) if y and y.op is ops.VIEW else {y and y.op}
    return found


def _is_only_added(x: Value, readers: Readers, carries: Sequence[Value]) -> bool:
    """Whether it is weighted and then summed, along an axis or over the trips."""

    def holds(y: Node | None) -> bool:
        if y is None or y.op not in (ops.mul, ops.div, ops.neg, ops.select, ops.add):
            return _is_sum(y)
        if y.op is ops.add and any(z in carries for z in y.inputs):
            return True
        is_weighted = y.op is not ops.div or y.inputs[1] is not x
        return is_weighted and _is_only_added(y.output, readers, carries)

    return all(map(holds, readers[x]))


def _target(power: Node, readers: Readers, body: Block) -> tuple[Node, set[int]] | None:
    """The node to compute from factors, which is the sum or its terms, and the axes of that sum."""
    first, *others = readers[power.output] or [None]
    if first is not None and _is_sum(first) and not others:
        uses = _uses(first.output, readers)
        if uses == {ops.log}:
            return first, set(first.params["axes"])
        is_wanted = uses == {ops.log, None}  # Another use may be to normalise these very terms.
    else:
        is_weighted = all(y is not None and y.op is ops.mul for y in (first, *others))
        is_wanted = is_weighted and _is_only_added(power.output, readers, body.inputs)
    shape, shifted = power.output.shape, power.inputs[0].made_by(ops.sub)
    size = math.prod(cost.guess(n, 16) for n in shape) * power.output.dtype.itemsize
    if not is_wanted or shifted is None or size > _MOST_STORED_BYTES:
        return None
    return power, set(range(len(shape))) - _varying([_Term(shifted.inputs[1])])


def _sums(loop: Node) -> Iterator[tuple[Node, _Sum]]:
    body = loop.blocks[0]
    powers = [x for x in body.nodes if x.op is ops.exp and x.output.rank > 1]
    if not powers or cost.guess(loop.params["count"]) < _FEWEST_TRIPS:
        return
    fixed, readers = set(invariants(body, surely_runs=False)), readers_in(body)
    changing = {*body.inputs, *(x for y in body.nodes if y not in fixed for x in y.outputs)}
    for power in powers:
        target = _target(power, readers, body) if power.output in changing else None
        if target and (found := _match(power, target[1], changing)):
            yield target[0], found


def _power_or_zero(x: Value) -> Value:
    return ops.select(ops.lt(x, -_DROPPED[x.dtype]), ops.full(x.shape, 0, x.dtype), ops.exp(x))


def _has_normal_powers(x: Value) -> Value:
    """Whether each `exp(x)` has all its digits, or is too small to give a term that is not 0."""
    least = 2 * _DROPPED[x.dtype]
    return ops.reduce(ops.bit_or(ops.le(-least, x), ops.lt(x, -1.5 * least)), "bit_and")


class _Factors(Rewriter):
    def __init__(self, sums: dict[Node, _Sum]) -> None:
        super().__init__()
        self.sums = sums

    def node(self, node: Node) -> Sequence[Value]:
        if (found := self.sums.get(node)) is None:
            return super().node(node)
        axes, shape = found.axes, self.shape(node.inputs[0].shape)
        kept = [k for k in range(len(shape)) if k not in axes]
        own, dtype = tuple(shape[k] for k in kept), node.output.dtype

        def exponents(terms: list[_Term]) -> tuple[Value, Value]:
            """Their total, shifted so that its largest is near 0, and that shift."""
            x = self._total(terms, shape)
            shift = ops.ceil(ops.reduce(x, "maximum", axes))
            return ops.sub(x, ops.broadcast(shift, x.shape, kept)), ops.broadcast(shift, own)

        (table, first), (vector, second) = exponents(found.table), exponents(found.vector)
        levels = [self._total([term], shape) for term in found.level]
        levels = [ops.broadcast(ops.reduce(x, "add", axes), own) for x in levels]
        gap = ops.add(ops.add(first, second), functools.reduce(ops.add, levels))
        # The written exponent is off by its last bit, so no term here may be much larger than it.
        size = functools.reduce(ops.maximum, map(ops.absolute, levels))
        most = ops.minimum(ops.add(ops.mul(size, 0.5), 6), _DROPPED[dtype] / 2)
        is_small = ops.le(ops.absolute(second), ops.add(ops.mul(size, len(levels)), most))
        is_near = ops.reduce(ops.bit_and(ops.le(gap, most), is_small), "bit_and")
        if node.op is ops.exp:
            is_near = ops.bit_and(is_near, _has_normal_powers(table))
            fixed = ops.broadcast(ops.exp(table), shape)

            def terms() -> list[Value]:
                """The root of the vector's factor has all its digits wherever a term has any."""
                root = ops.broadcast(ops.exp(ops.mul(vector, 0.5)), shape)
                level = ops.broadcast(ops.exp(gap), shape, kept)
                return [functools.reduce(ops.mul, [fixed, level, root, root])]

            return ops.cond(is_near, [lambda: [self._again(node.output, found)], terms])
        factors = [ops.broadcast(_power_or_zero(x), shape) for x in (table, vector)]

        def multiplied() -> list[Value]:
            return [ops.mul(ops.reduce(ops.mul(*factors), "add", axes), ops.exp(gap))]

        def written() -> list[Value]:
            return [ops.reduce(self._again(node.inputs[0], found), "add", axes)]

        (total,) = ops.cond(is_near, [lambda: [ops.full(own, 0, dtype)], multiplied])
        is_whole = ops.reduce(ops.le(_LEAST_SUM, total), "bit_and")
        return ops.cond(is_whole, [written, lambda: [total]])

    def _total(self, terms: list[_Term], shape: Shape) -> Value:
        """The sum of some terms, with a length of 1 where all of them repeat."""
        varying, parts = _varying(terms), []
        for array, steps in terms:
            x = self(array)
            for axis in set(range(len(shape))) - varying:
                x = ops.narrow(x, axis, 0, 1)
            for step in steps:
                if step.op in (ops.sub, ops.neg):
                    x = ops.neg(x)
                else:
                    number = self(step.inputs[step.inputs[0] is _scaled(step)])
                    (x,) = emit(step.op, x, ops.broadcast(ops.unview(number)[0], x.shape))
            parts.append(x)
        return functools.reduce(ops.add, parts)

    def _again(self, x: Value, found: _Sum) -> Value:
        """New nodes for `x`, since a branch could read the old ones only if they were stored."""
        if any(x is term.array for term in found.vector):
            base, window = ops.unview(self(x))
            return ops.view(ops.copy(base), window)
        is_leaf = any(x is term.array for term in (*found.table, *found.level))
        if is_leaf or x.node is None or not x.node.op.elementwise:
            return self(x)
        return emit(x.node.op, *(self._again(y, found) for y in x.node.inputs))[0]


def factor_exponentials(graph: Block, rounding: Rounding) -> Block:
    loops = (node for node in graph.walk() if node.op is ops.LOOP and rounding > Rounding.EXACT)
    sums = {total: found for loop in loops for total, found in _sums(loop)}
    return _Factors(sums).graph(graph) if sums else graph
