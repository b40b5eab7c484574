"""Reading and writing elements by arrays of indices, as functions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.graph import ops, sizes
from treadle.graph.dtypes import BOOL, INT64, kind
from treadle.graph.ir import Value
from treadle.graph.sizes import Size
from treadle.library.arguments import (
    along,
    as_array,
    as_integers,
    flat,
    is_listed,
    one_of,
    refuse,
    with_axis,
)
from treadle.library.ndarray.indexing import checked_indices
from treadle.library.order.searching import true_positions
from treadle.library.registry import compiled, implements, method
from treadle.library.storing import stored
from treadle.library.summaries.reductions import combiner, running
from treadle.library.ufuncs import deliver
from treadle.tracing.operands import (
    axis_of,
    broadcast_all,
    broadcast_shapes,
    broadcast_to,
    conform,
    lift,
    require,
    result_type,
    value_of,
)
from treadle.tracing.tracer import wrap


def taken(x: Value, places: Value, axis: int) -> Value:
    """`np.take`, for places that are in range."""
    shape = with_axis(x.shape, axis, *places.shape)
    spread = ops.broadcast(places, shape, range(axis, axis + places.rank))
    own = (k if k < axis else k + places.rank - 1 for k in range(x.rank))
    return ops.gather(x, [spread if k == axis else ops.iota(shape, j) for k, j in enumerate(own)])


def taken_along(x: Value, places: Value, axis: int) -> Value:
    """`np.take_along_axis`, for places that are in range and agree with `x` on the other axes."""
    rows = [places if k == axis else ops.iota(places.shape, k) for k in range(x.rank)]
    return ops.gather(x, rows)


def _in_range(index: Value, length: Size, axis: int, mode: str) -> Value:
    one_of("mode", mode, ("raise", "wrap", "clip"))
    if mode == "raise":
        return checked_indices(index, length, axis)
    limit = ops.size_value(length)
    is_safe = ops.bit_or(ops.lt(0, limit), ops.eq(ops.size_value(sizes.product(index.shape)), 0))
    zero = require(is_safe, IndexError, "cannot index into an empty axis")
    if mode == "wrap":
        return ops.add(ops.mod(index, limit), ops.size_value(zero))
    return ops.maximum(ops.minimum(index, ops.size_value(length - 1)), ops.size_value(zero))


@method("take")
@implements(np.take)
def take(a: Any, indices: Any, axis: Any = None, out: Any = None, mode: str = "raise") -> Any:
    x, k = along(a, axis)
    # With no rows to take from, NumPy looks at no index.
    unused = sizes.positive(1 - sizes.product(x.shape[:k]))
    index = ops.select(ops.eq(ops.size_value(unused), 0), as_integers(indices), 0)
    return deliver(ops.copy(taken(x, _in_range(index, x.shape[k] + unused, k, mode), k)), out)


def _places_along(x: Value, indices: Any, axis: int) -> Value:
    if kind(lift(indices).dtype) not in "iu":
        refuse("indices must be an integer array", IndexError)
    places = value_of(indices, INT64)
    if places.rank != x.rank:
        refuse("indices and the array must have the same number of dimensions")
    shape = broadcast_shapes(with_axis(x.shape, axis, 1), places.shape)
    return broadcast_to(checked_indices(places, x.shape[axis], axis), shape)


@implements(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Any:
    x, k = along(arr, axis)
    places = _places_along(x, indices, k)
    return wrap(taken_along(broadcast_to(x, with_axis(places.shape, k, x.shape[k])), places, k))


@implements(np.put_along_axis)
def put_along_axis(arr: Any, indices: Any, values: Any, axis: Any) -> None:
    x, k = along(arr, axis)
    places = _places_along(x, indices, k)
    new = broadcast_to(stored(values, x.dtype), places.shape)
    others = with_axis(x.shape, k, 1)
    rows = [broadcast_to(ops.iota(others, j), places.shape) for j in range(x.rank)]
    written = ops.scatter(x, new, [*rows[:k], places, *rows[k + 1 :]])
    lift(arr).assign(ops.reshape(written, lift(arr).dims))


def _cycled(new: Value, places: Value) -> Value:
    """The elements at `places` of a vector that is repeated for ever."""
    if new.shape == (1,):
        return ops.broadcast(ops.reshape(new, ()), places.shape)
    return ops.gather(new, [_in_range(places, new.shape[0], 0, "wrap")])


@method("put")
@implements(np.put)
def put(a: Any, ind: Any, v: Any, mode: str = "raise") -> None:
    target, x = lift(a), flat(value_of(a))
    places = _in_range(flat(as_integers(ind)), x.shape[0], 0, mode)
    written = ops.scatter(x, _cycled(flat(stored(v, x.dtype)), ops.iota(places.shape)), [places])
    target.assign(ops.reshape(written, target.dims))


def _fill_where(array: Any, mask: Any, values: Any, counted: bool) -> None:
    target, x = lift(array), flat(value_of(array))
    chosen = conform(flat(value_of(mask, BOOL)), x.shape, "the mask must be the size of the array")
    new, places = flat(stored(values, x.dtype)), ops.iota(x.shape)
    is_given = ops.lt(0, ops.size_value(new.shape[0]))
    if counted:
        require(
            ops.bit_or(is_given, ops.invert(chosen)), ValueError, "there are no values to place"
        )
        places = ops.sub(running("add", ops.cast(chosen, dtype=INT64), 0), 1)
    # With no values nothing is written, but there must be one to read.
    new = ops.concat([new, ops.full([sizes.positive(1 - new.shape[0])], 0, x.dtype)], 0)
    written = ops.select(ops.bit_and(chosen, is_given), _cycled(new, places), x)
    target.assign(ops.reshape(written, target.dims))


@implements(np.putmask)
def putmask(a: Any, /, mask: Any, values: Any) -> None:
    _fill_where(a, mask, values, counted=False)


@implements(np.place)
def place(arr: Any, mask: Any, vals: Any) -> None:
    _fill_where(arr, mask, vals, counted=True)


@implements(np.compress)
def compress(condition: Any, a: Any, axis: Any = None, out: Any = None) -> Any:
    if lift(condition).ndim != 1:
        refuse("the condition must have one axis")
    return take(a, wrap(true_positions(value_of(condition, BOOL))), axis, out)


method("compress")(lambda self, condition, *args, **kw: compress(condition, self, *args, **kw))


@implements(np.extract)
def extract(condition: Any, arr: Any) -> Any:
    return compress(wrap(flat(value_of(condition))), arr)


@method("choose")
@implements(np.choose)
def choose(a: Any, choices: Any, out: Any = None, mode: str = "raise") -> Any:
    index, listed = as_integers(a), is_listed(choices)
    count = len(choices) if listed else lift(choices).dims[0]
    if mode == "raise":
        inside = ops.bit_and(ops.le(0, index), ops.lt(index, ops.size_value(count)))
        require(inside, ValueError, "invalid entry in choice array")
    index = _in_range(index, count, 0, "clip" if mode == "raise" else mode)
    if listed:
        dtype = result_type(*choices)
        index, *options = broadcast_all([index, *(value_of(x, dtype) for x in choices)])
        result = options[0]
        for k, option in enumerate(options[1:], 1):
            result = ops.select(ops.eq(index, k), option, result)
        return deliver(result, out)
    table = value_of(choices)
    shape = broadcast_shapes(index.shape, table.shape[1:])
    table = ops.reshape(table, (count, *[1] * (len(shape) + 1 - table.rank), *table.shape[1:]))
    rows = [ops.iota(shape, k) for k in range(len(shape))]
    chosen = ops.gather(broadcast_to(table, (count, *shape)), [broadcast_to(index, shape), *rows])
    return deliver(chosen, out)


def _scattered(x: Any, indices: Any, values: Any, how: str, axes: Sequence[int] | None) -> Any:
    target, rows = value_of(x), as_integers(indices)
    if not rows.rank:
        refuse("indices must have an axis of coordinates")
    width = int(wrap(rows).shape[-1])
    if not 0 < width <= target.rank:
        refuse(f"rows of {width} indices cannot address an array of {target.rank} dimensions")
    named = range(width) if axes is None else [axis_of(k, target.rank) for k in axes]
    if len(set(named)) != width or len(named) != width:
        refuse(f"rows of {width} indices need as many distinct axes, not {axes}")
    rest = [k for k in range(target.rank) if k not in named]
    shape = (*rows.shape[:-1], *(target.shape[k] for k in rest))
    places = {k: ops.iota(shape, rows.rank - 1 + j) for j, k in enumerate(rest)}
    for j, k in enumerate(named):
        column = checked_indices(ops.pick(rows, rows.rank - 1, j), target.shape[k], k)
        places[k] = ops.broadcast(column, shape, range(column.rank))
    new = broadcast_to(as_array(values, target.dtype).value, shape, "the values do not fit:")
    how = combiner(how, target.dtype)
    return wrap(ops.scatter(target, new, [places[k] for k in range(target.rank)], how))


@compiled
def indexed_put(x: Any, indices: Any, values: Any, *, axes: Sequence[int] | None = None) -> Any:
    """A copy of `x` with `values` written at `indices`. Of duplicates, the last wins.

    Each row of `indices` is one coordinate. A shorter row addresses the leading axes, or `axes`,
    and its value is a slice over the others.
    """
    return _scattered(x, indices, values, "set", axes)


@compiled
def indexed_add(x: Any, indices: Any, values: Any, *, axes: Sequence[int] | None = None) -> Any:
    """A copy of `x` with `values` added at `indices`, as in `indexed_put`. Duplicates all count."""
    return _scattered(x, indices, values, "add", axes)
