"""Finding elements: those that are true, and where they belong among sorted ones; and counting."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.graph import ops, sizes
from treadle.graph.dtypes import BOOL, INT64, kind
from treadle.graph.ir import Primitive, Value
from treadle.graph.sizes import Shape, Size
from treadle.graph.window import Window
from treadle.library.arguments import as_integers, as_vector, common_type, flat, one_of, refuse
from treadle.library.arranging.shapes import stack, with_rank
from treadle.library.creating.grids import coordinates
from treadle.library.elements.elementwise import is_nan, where
from treadle.library.ndarray.indexing import checked_indices
from treadle.library.registry import implements, method
from treadle.library.summaries.reductions import combiner
from treadle.tracing.operands import conform, lift, require, value_of
from treadle.tracing.tracer import wrap


def _listed(mask: Value, *, count: Size) -> list[Value]:
    flags = flat(mask)

    def step(index: Size, state: list[Value]) -> list[Value]:
        # Every position is written and only the true ones are kept, so there is no branch.
        found, kept = state
        place = Window.whole(found.shape).pick(0, ops.as_size(kept))
        found = ops.update(found, ops.size_value(index), place)
        return [found, ops.add(kept, ops.cast(ops.pick(flags, 0, index), dtype=INT64))]

    start = [ops.empty(flags.shape, INT64), ops.size_value(0)]
    found, _ = ops.loop(flags.shape[0], start, step, hints=ops.Hints(scalar=True))
    return coordinates(ops.narrow(found, 0, 0, count), mask.shape)


# The index on each axis of a mask's true places, of which there are `count`. See `passes/masks.py`.
NONZERO = Primitive(
    "nonzero",
    lambda mask, *, count: [Value(INT64, (count,)) for _ in mask.shape],
    simplify=lambda mask, *, count: _known_places(mask) if isinstance(count, int) else None,
    expand=_listed,
    late=True,
)


def _known_places(mask: Value) -> list[Value] | None:
    known = ops.known(mask)
    return None if known is None else list(map(ops.constant, np.nonzero(known)))


def _true_places(mask: Value) -> list[Value]:
    if (known := _known_places(mask)) is not None:
        return known
    count = ops.reduce(ops.cast(mask, dtype=INT64), "add")
    return ops.emit(NONZERO, mask, count=sizes.positive(ops.as_size(count)))


def true_positions(mask: Value) -> Value:
    """Where a vector of bools is true."""
    return _true_places(mask)[0]


@method("nonzero")
@implements(np.nonzero)
def nonzero(a: Any) -> Any:
    mask = value_of(a, BOOL)
    if not mask.rank:
        refuse("nonzero needs an array with at least one axis")
    return tuple(map(wrap, _true_places(mask)))


@implements(np.flatnonzero)
def flatnonzero(a: Any) -> Any:
    return wrap(true_positions(flat(value_of(a, BOOL))))


@implements(np.argwhere)
def argwhere(a: Any) -> Any:
    return stack(nonzero(with_rank(a, 1)), 1)[:, : lift(a).ndim]


def tally(shape: Shape, places: Sequence[Value], weights: Value | None = None) -> Value:
    """How many times, or with what weight, each place in an array of this shape is named."""
    amounts = ops.full(places[0].shape, 1, INT64) if weights is None else weights
    amounts = conform(amounts, places[0].shape, "there must be one weight for each sample")
    how = combiner("add", amounts.dtype)
    return ops.scatter(ops.full(shape, 0, amounts.dtype), amounts, places, how)


def sorts_before(a: Value, b: Value) -> Value:
    """`a < b` in the order of `sort`, where NaN comes last."""
    if kind(a.dtype) == "c":
        keys = [(complex_class(x), ops.real(x), ops.imag(x)) for x in (a, b)]
        before = ops.full(a.shape, False, BOOL)
        for p, q in reversed(list(zip(*keys))):
            tied = ops.invert(sorts_before(q, p))
            before = ops.bit_or(sorts_before(p, q), ops.bit_and(tied, before))
        return before
    if kind(a.dtype) != "f":
        return ops.lt(a, b)
    return ops.bit_and(ops.invert(ops.le(b, a)), ops.eq(a, a))


def complex_class(z: Value) -> Value:
    """What sorts complex numbers ahead of their parts: which of those are NaN."""
    re, im = (ops.cast(is_nan(part(z)), dtype=INT64) for part in (ops.real, ops.imag))
    return ops.add(ops.add(re, re), im)


def bit_length(n: Value) -> Value:
    """How many binary digits an integer scalar has, read as unsigned."""
    shifts = ops.constant(np.arange(8 * n.dtype.itemsize), n.dtype)
    return ops.reduce(ops.cast(ops.ne(ops.shift_right(n, shifts), 0), dtype=INT64), "add")


def insertion_points(table: Value, x: Value, right: bool) -> Value:
    """Where each element of `x` goes in a sorted vector of its type.

    All the binary searches take the same steps, with no branch, so they run side by side in
    vectors and their reads of memory overlap.
    """

    def step(_: Size, state: list[Value]) -> list[Value]:
        first, count = state  # The answer is among `count` places from `first`.
        half = ops.shift_right(count, 1)
        middle = ops.add(first, half)
        probe = ops.gather(table, [ops.sub(middle, 1)])
        beyond = ops.invert(sorts_before(x, probe)) if right else sorts_before(probe, x)
        return [ops.select(beyond, middle, first), ops.sub(count, half)]

    (length,) = table.shape
    steps = sizes.positive(ops.as_size(bit_length(ops.size_value(length))))
    return ops.loop(steps, [ops.full(x.shape, 0, INT64), ops.size_value(length + 1)], step)[0]


@method("searchsorted")
@implements(np.searchsorted)
def searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> Any:
    one_of("side", side, ("left", "right"))
    if lift(a).ndim != 1:
        refuse("the array to search in must have one axis")
    dtype = common_type(a, v)
    table = value_of(a, dtype)
    if sorter is not None:
        order = conform(as_integers(sorter), table.shape, "the sorter must match the array")
        table = ops.gather(table, [checked_indices(order, table.shape[0], 0)])
    return wrap(insertion_points(table, value_of(v, dtype), side == "right"))


@implements(np.digitize)
def digitize(x: Any, bins: Any, right: bool = False) -> Any:
    edges = as_vector(bins, "bins")
    earlier, later = edges[:-1], edges[1:]
    rising, falling = ~(later < earlier).any(), ~(later > earlier).any()
    message = "bins must be monotonically increasing or decreasing"
    require(value_of(rising | falling), ValueError, message)
    found = searchsorted(where(rising, edges, edges[::-1]), x, "left" if right else "right")
    return where(rising, found, edges.shape[0] - found)[()]
