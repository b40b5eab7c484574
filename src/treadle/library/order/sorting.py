"""Sorting. A sort is defined as a gather by a stable order, which gives it its derivative."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.errors import TraceError
from treadle.graph import cost, ops, sizes
from treadle.graph.dtypes import FLOAT32, INT32, INT64, UINT32, UINT64, kind
from treadle.graph.ir import Primitive, Value
from treadle.graph.layout import foldable
from treadle.graph.sizes import Size
from treadle.library.arguments import along, as_array, as_integers, refuse, require_at_least
from treadle.library.arranging.taking import taken_along
from treadle.library.elements.elementwise import is_nan
from treadle.library.order.ordering import ARGSORT
from treadle.library.order.searching import complex_class
from treadle.library.registry import implements, method
from treadle.tracing.operands import axis_of, conform, lift, require, value_of
from treadle.tracing.tracer import Tracer, wrap
from treadle.transforms.rules import batches_leading_axes

_FEW_RANKS = 4  # For more, `argpartition` sorts.


def _keys(x: Value, descending: bool = False) -> list[Value]:
    """Signed integers that sort as `x` does, the least significant first. NaN is always last."""
    if kind(x.dtype) == "c":
        return [*_keys(ops.imag(x), descending), *_keys(ops.real(x), descending), complex_class(x)]
    if descending:
        return _keys(ops.neg(x)) if kind(x.dtype) == "f" else [ops.invert(*_keys(x))]
    signed = INT64 if x.dtype.itemsize == 8 else INT32
    limits = np.iinfo(signed)
    if x.dtype in (UINT32, UINT64):
        return [ops.bit_xor(ops.bitcast(x, dtype=signed), limits.min)]
    if kind(x.dtype) != "f":
        return [ops.cast(x, dtype=signed)]
    x = ops.cast(x, dtype=FLOAT32) if x.dtype.itemsize == 2 else x
    bits = ops.bitcast(x, dtype=signed)
    size = ops.bit_and(bits, limits.max)  # So that both zeros are one key.
    return [ops.select(is_nan(x), limits.max, ops.select(ops.lt(bits, 0), ops.neg(size), size))]


def _refined(order: Value | None, keys: Sequence[Value]) -> Value:
    """An order along the last axis, sorted again by each key in turn."""
    for key in keys:
        last = key.rank - 1
        if order is None:
            (order,) = ops.emit(ARGSORT, key)
        else:
            order = taken_along(order, ops.emit(ARGSORT, taken_along(key, order, last))[0], last)
    assert order is not None
    return order


def stable_order(x: Value, axis: int, descending: bool = False) -> Value:
    """`np.argsort`, on a graph value."""
    order = _refined(None, _keys(ops.move_axis(x, axis, x.rank - 1), descending))
    return ops.move_axis(order, x.rank - 1, axis)


def _by_order(x: Value, *ranks: Value) -> Value:
    return taken_along(x, stable_order(x, x.rank - 1), x.rank - 1)


def _like(x: Value, *ranks: Value) -> Value:
    return Value(x.dtype, x.shape)


def _simplify(x: Value, *ranks: Value) -> Value | None:
    return x if x.shape[-1] in (0, 1) else _by_order(x) if foldable([x]) else None


# Real numbers, along their last axis. A back end that has no routine for them expands them.
SORT = Primitive("sort", _like, None, _simplify, _by_order, late=True)
# Each row has int64 ranks of its own. The elements of those ranks are where a sort would put them,
# with nothing larger before them and nothing smaller after. Ranks out of range ask for nothing.
PARTITION = Primitive("partition", _like, None, _simplify, _by_order, late=True)
batches_leading_axes(SORT, PARTITION)


def sorted_along(x: Value, axis: int, descending: bool = False) -> Value:
    if descending or kind(x.dtype) == "c":
        return taken_along(x, stable_order(x, axis, descending), axis)
    return ops.move_axis(ops.emit(SORT, ops.move_axis(x, axis, x.rank - 1))[0], x.rank - 1, axis)


def partitioned(x: Value, axis: int, ranks: Value) -> Value:
    """`ranks` has a list along its last axis, for all rows or for each."""
    if kind(x.dtype) == "c":
        return sorted_along(x, axis)
    rows = ops.move_axis(x, axis, x.rank - 1)
    (rows,) = ops.emit(PARTITION, rows, ops.broadcast(ranks, (*rows.shape[:-1], ranks.shape[-1])))
    return ops.move_axis(rows, x.rank - 1, axis)


def _no_fields(order: Any) -> None:
    if order is not None:
        refuse("cannot specify order when the array has no fields", ValueError)


@implements(np.sort, extra=["descending"])
def sort(
    a: Any,
    axis: Any = -1,
    kind: Any = None,
    order: Any = None,
    *,
    stable: Any = None,
    descending: bool = False,
) -> Any:
    _no_fields(order)
    if axis is not None:
        axis_of(axis, lift(a).ndim)
    return wrap(sorted_along(*along(a, axis), descending))


@method("sort")
def _sort_in_place(self: Tracer, axis: Any = -1, *args: Any, **options: Any) -> None:
    self.assign(sort(self, axis_of(axis, self.ndim), *args, **options).value)


@method("argsort")
@implements(np.argsort, extra=["descending"])
def argsort(
    a: Any,
    axis: Any = -1,
    kind: Any = None,
    order: Any = None,
    *,
    stable: Any = None,
    descending: bool = False,
) -> Any:
    _no_fields(order)
    return wrap(stable_order(*along(a, axis), descending))


@implements(np.sort_complex)
def sort_complex(a: Any) -> Any:
    own = lift(a).dtype
    is_small = own == np.complex64 or (kind(own) in "iu" and own.itemsize <= 2)
    return as_array(sort(a), np.complex64 if is_small else np.complex128)


@implements(np.lexsort)
def lexsort(keys: Any, axis: Any = -1) -> Any:
    if isinstance(keys, list | tuple):
        if not keys:
            refuse("lexsort needs at least one key", TraceError)
        rows = [value_of(key) for key in keys]
        k, last = axis_of(axis, rows[0].rank), rows[0].rank - 1
        rows = [conform(row, rows[0].shape, "all keys need one shape") for row in rows]
        order = _refined(None, [key for row in rows for key in _keys(ops.move_axis(row, k, last))])
        return wrap(ops.move_axis(order, last, k))
    table = value_of(keys)
    require_at_least(table.shape[0] if table.rank else 0, 1, "lexsort needs a key", TraceError)
    return wrap(lexical_order(table, axis_of(axis, table.rank - 1)))


def lexical_order(table: Value, k: int) -> Value:
    """The order along axis `k` of the keys that `table` stacks, of which there may be none."""
    last = table.rank - 2
    table = ops.move_axis(table, k + 1, last + 1)

    def by_key(index: Size, order: list[Value]) -> list[Value]:
        return [_refined(order[0], _keys(ops.pick(table, 0, index)))]

    (order,) = ops.loop(table.shape[0], [ops.iota(table.shape[1:], last)], by_key)
    return ops.move_axis(order, last, k)


def _ranks(a: Any, kth: Any, axis: Any) -> Value:
    (x, k), places = along(a, axis), as_integers(kth, "kth")
    length = ops.size_value(x.shape[k])
    inside = ops.bit_and(ops.le(ops.neg(length), places), ops.lt(places, length))
    require(ops.bit_or(inside, ops.eq(length, 0)), ValueError, "kth is out of bounds ({})", length)
    places = ops.select(ops.lt(places, 0), ops.add(places, length), places)
    places = ops.select(inside, places, ops.size_value(0))  # A read need not wait for the check.
    return ops.reshape(places, [sizes.product(places.shape)])


@implements(np.partition, extra=["descending"])
def partition(
    a: Any, kth: Any, axis: Any = -1, kind: Any = None, order: Any = None, descending: Any = None
) -> Any:
    _no_fields(order)
    if axis is not None:
        axis_of(axis, lift(a).ndim)
    (x, k), ranks = along(a, axis), _ranks(a, kth, axis)
    return wrap(sorted_along(x, k, True) if descending else partitioned(x, k, ranks))


@method("partition")
def _partition_in_place(self: Tracer, kth: Any, *args: Any, **options: Any) -> None:
    self.assign(partition(self, kth, *args, **options).value)


@method("argpartition")
@implements(np.argpartition, extra=["descending"])
def argpartition(
    a: Any, kth: Any, axis: Any = -1, kind: Any = None, order: Any = None, descending: Any = None
) -> Any:
    _no_fields(order)
    (x, k), ranks = along(a, axis), _ranks(a, kth, axis)
    if x.dtype.kind == "c" or ranks.shape[0] not in range(_FEW_RANKS + 1):
        return wrap(stable_order(x, k, descending))
    (keys,) = _keys(ops.move_axis(x, k, x.rank - 1), descending)
    choices = [lambda: [ops.iota(keys.shape)], lambda: [_partition_order(keys, ranks)]]
    (found,) = ops.cond(ops.lt(0, ops.size_value(x.shape[k])), choices)
    return wrap(ops.move_axis(found, x.rank - 1, k))


def _partition_order(keys: Value, ranks: Value) -> Value:
    """Words that hold a key's side of each chosen key, above its position, are parted alike."""
    last = keys.rank - 1
    parted, sides = partitioned(keys, last, ranks), ops.full(keys.shape, 0, INT64)
    for k in range(cost.guess(ranks.shape[0])):
        chosen = ops.pick(parted, last, ops.as_size(ops.pick(ranks, 0, k)))
        chosen = ops.broadcast(chosen, keys.shape, range(last))
        for test in (ops.lt, ops.le):
            sides = ops.add(sides, ops.cast(test(chosen, keys), dtype=INT64))
    words = ops.bit_or(ops.shift_left(sides, 56), ops.iota(keys.shape, last))
    return ops.bit_and(partitioned(words, last, ranks), 2**56 - 1)
