"""Taking a loop's `log(sum(exp(a[:, None] + table - top)))` as a product with `exp(table)`.

That is the step of hidden Markov models, CRFs and Sinkhorn's method. The table's exponentials are
the same on every trip, so a trip needs only those of its vectors. Each factor is first shifted by a
whole number, which is exact. Where the largest factors do not meet in one term, the product could
lose digits or underflow, and that trip is computed as it was written.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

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
_FEWEST_TERMS, _FEWEST_REPEATS, _FEWEST_TRIPS, _DEEPEST = 512, 8, 8, 8


class _Term(NamedTuple):
    """An array in the exponent, and what is then done to it, from first to last."""

    array: Value
    steps: tuple[Node, ...] = ()  # Each negates it, or scales it by a number.


class _Sum(NamedTuple):
    """The terms of an exponent: those that vary along the sum, fixed or not, and the others."""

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


def _match(
    total: Node, readers: dict[Value, list[Node | None]], changing: set[Value]
) -> _Sum | None:
    power, axes = total.inputs[0].made_by(ops.exp), set(total.params["axes"])
    if power is None or total.params["how"] != "add" or readers[power.output] != [total]:
        return None

    def is_logged(x: Value) -> bool:
        """A sum that also normalises its own terms has to be rounded just as they are."""
        return all(
            y is not None and (y.op is ops.log or (y.op is ops.VIEW and is_logged(y.output)))
            for y in readers[x]
        )

    found = _Sum([], [], [])
    for term in _terms(power.inputs[0], changing):
        reads = [term.array, *(ops.splat(x) for step in term.steps for x in step.inputs)]
        along = found.table if changing.isdisjoint(reads) else found.vector
        (along if axes & _varying([term]) else found.level).append(term)
    lengths = [cost.guess(n, 1) for n in power.output.shape]
    repeats = math.prod(n for k, n in enumerate(lengths) if k not in _varying(found.vector))
    terms = math.prod(lengths[k] for k in axes)
    is_large = min(repeats, terms) >= _FEWEST_REPEATS and math.prod(lengths) >= _FEWEST_TERMS
    is_fit = all(found) and power.output.dtype in _DROPPED and is_logged(total.output)
    return found if is_large and is_fit else None


def _sums(loop: Node) -> Iterator[tuple[Node, _Sum]]:
    body = loop.blocks[0]
    totals = [x for x in body.nodes if x.op is ops.REDUCE and x.inputs[0].made_by(ops.exp)]
    if not totals or cost.guess(loop.params["count"]) < _FEWEST_TRIPS:
        return
    fixed, readers = set(invariants(body, surely_runs=False)), readers_in(body)
    changing = {*body.inputs, *(x for y in body.nodes if y not in fixed for x in y.outputs)}
    for total in totals:
        if total.inputs[0] in changing and (found := _match(total, readers, changing)):
            yield total, found


class _Factors(Rewriter):
    def __init__(self, sums: dict[Node, _Sum]) -> None:
        super().__init__()
        self.sums = sums

    def node(self, node: Node) -> Sequence[Value]:
        if (found := self.sums.get(node)) is None:
            return super().node(node)
        axes, shape = node.params["axes"], self.shape(node.inputs[0].shape)
        kept = [k for k in range(len(shape)) if k not in axes]
        own, dtype = tuple(shape[k] for k in kept), node.output.dtype

        def factor(terms: list[_Term]) -> tuple[Value, Value]:
            """Its exponentials, of which the largest is near 1, and the shift that makes it so."""
            x = self._total(terms, shape)
            shift = ops.ceil(ops.reduce(x, "maximum", axes))
            x = ops.sub(x, ops.broadcast(shift, x.shape, kept))
            x = ops.select(ops.lt(x, -_DROPPED[dtype]), ops.full(x.shape, 0, dtype), ops.exp(x))
            return ops.broadcast(x, shape), ops.broadcast(shift, own)

        (table, first), (vector, second) = factor(found.table), factor(found.vector)
        levels = [self._total([term], shape) for term in found.level]
        levels = [ops.broadcast(ops.reduce(x, "add", axes), own) for x in levels]
        gap = ops.add(ops.add(first, second), functools.reduce(ops.add, levels))
        # The written exponent is off by its last bit, so no term here may be much larger than it.
        size = functools.reduce(ops.maximum, map(ops.absolute, levels))
        most = ops.minimum(ops.add(ops.mul(size, 0.5), 6), _DROPPED[dtype] / 2)

        def multiplied() -> list[Value]:
            return [ops.mul(ops.reduce(ops.mul(table, vector), "add", axes), ops.exp(gap))]

        def written() -> list[Value]:
            return [ops.reduce(self._again(node.inputs[0], found), "add", axes)]

        is_small = ops.le(ops.absolute(second), ops.add(size, most))
        is_near = ops.reduce(ops.bit_and(ops.le(gap, most), is_small), "bit_and")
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
