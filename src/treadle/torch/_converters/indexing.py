"""Reading and writing at indices that come from data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

import treadle as td
from treadle.graph import ops, sizes
from treadle.graph.dtypes import BOOL, INT64, UINT8, kind
from treadle.graph.ir import Value
from treadle.library.ndarray.indexing import assigned, select
from treadle.library.summaries.reductions import combiner
from treadle.torch._converters.arguments import (
    converted,
    decline_if,
    demand,
    positions,
    with_axis,
    with_workings,
)
from treadle.torch._importer import as_array, current_node
from treadle.torch._registry import converts
from treadle.tracing.operands import conform
from treadle.tracing.tracer import Tracer
from treadle.transforms.custom import stop_gradient

_COMBINERS = {"sum": "add", "mean": "add", "prod": "mul", "amax": "maximum", "amin": "minimum"}
_COMBINERS |= {"add": "add", "multiply": "mul"}


def _as_index(indices: Sequence[Tracer | None]) -> tuple[Any, ...]:
    masks = [converted(x, BOOL) if x is not None and x.dtype == UINT8 else x for x in indices]
    return (*(slice(None) if x is None else x for x in masks), ...)


converts("index.Tensor _unsafe_index")(lambda x, indices: x[_as_index(indices)])


@converts("index_put _unsafe_index_put")
def _index_put(x: Tracer, indices: Any, values: Any, accumulate: bool = False) -> Any:
    result, index = as_array(x), _as_index(indices)
    if not accumulate:
        result[index[0] if len(index) == 2 else index] = values
        return result
    chosen = select(result, index)
    old, new = chosen.view.value, assigned(values, result, chosen.shape)
    if chosen.indices is None:
        chosen.view.assign(td.add(chosen.view, as_array(new)).value)
    else:
        chosen.view.assign(ops.scatter(old, new, chosen.indices, _combiner("sum", x)))
    return result


def _combiner(name: str, x: Tracer) -> str:
    return combiner(_COMBINERS[name], x.dtype)


def _rows(x: Tracer, axis: int, index: Tracer) -> list[Value]:
    """The coordinates of the slices of `x` that `index`, of any shape, picks along an axis."""
    shape = (*x.dims[:axis], *index.dims, *x.dims[axis + 1 :])
    picked = ops.broadcast(positions(index, x.dims[axis]), shape, range(axis, axis + index.ndim))
    places = [k if k < axis else k + index.ndim - 1 for k in range(x.ndim)]
    return [picked if k == axis else ops.iota(shape, place) for k, place in enumerate(places)]


@converts("embedding")
def _embedding(weight: Tracer, indices: Any, padding_idx: int = -1, *options: bool) -> Any:
    rows = as_array(ops.gather(weight.value, _rows(weight, 0, indices)))
    if not current_node().meta["trains"]:
        return rows
    decline_if(options[:1] == (True,), "scale_grad_by_freq")
    decline_if(options[1:] == (True,), "a sparse gradient")
    padding = (indices == padding_idx)[..., None]
    return (
        td.where(padding, as_array(stop_gradient(rows.value)), rows) if padding_idx >= 0 else rows
    )


@converts("index_select")
def _index_select(x: Tracer, dim: int, index: Tracer) -> Any:
    vector, axis = with_axis(x, dim)
    result = as_array(ops.gather(vector.value, _rows(vector, axis, index.reshape(-1))))
    return result if x.ndim else result[0]


def _elements(x: Tracer, axis: int, index: Tracer) -> list[Value]:
    """The coordinates that `gather` and `scatter` mean: each element's own, but along one axis."""
    for k in range(x.ndim):
        demand(k == axis or index.shape[k] <= x.shape[k], "the index is larger than the tensor")
    places = [ops.iota(index.dims, k) for k in range(x.ndim)]
    return [*places[:axis], positions(index, x.dims[axis]), *places[axis + 1 :]]


@converts("gather")
def _gather(x: Tracer, dim: int, index: Tracer, *, sparse_grad: bool = False) -> Any:
    if 0 in index.dims:
        return td.zeros(index.shape)
    x, axis = with_axis(x, dim)
    result = ops.gather(x.value, _elements(x, axis, with_axis(index, 0)[0]))
    return ops.reshape(result, index.dims)


def _combined(
    x: Tracer, new: Value, places: list[Value], how: str | None, include_self: bool
) -> Any:
    """`x` with `new` written at some places, or combined with what is there."""
    if how is None:
        return as_array(ops.scatter(x.value, new, places))
    combiner, start = _combiner(how, x), x.value
    if not include_self:
        neutral = ops.full(new.shape, ops.identity(combiner, x.dtype), x.dtype)
        start = ops.scatter(start, neutral, places)
    result = as_array(ops.scatter(start, new, places, combiner))
    if how != "mean":
        return result
    counts = ops.full(x.dims, int(include_self), INT64)
    counts = ops.scatter(counts, ops.full(new.shape, 1, INT64), places, "add")
    divisor = converted(td.maximum(as_array(counts), 1), x.dtype)
    return result / divisor if kind(x.dtype) in "fc" else result // divisor


@converts("scatter scatter_reduce")
def _scatter(
    x: Tracer, dim: int, index: Tracer, source: Any, reduce: Any = None, include_self: bool = True
) -> Any:
    if 0 in index.dims:
        return x
    (vector, axis), (index, _), new = (
        with_axis(x, dim),
        with_axis(index, 0),
        converted(source, x.dtype),
    )
    if new.ndim:
        part = new[tuple(slice(n) for n in index.shape)].value
        new = as_array(conform(part, index.dims, "the source is smaller than the index"))
    value, places = ops.broadcast(new.value, index.dims), _elements(vector, axis, index)
    return _combined(vector, value, places, reduce, include_self).reshape(x.shape)


converts("scatter_add")(lambda x, dim, index, source: _scatter(x, dim, index, source, "sum"))


@converts("index_reduce")
def _index_reduce(
    x: Tracer, dim: int, index: Tracer, source: Any, reduce: Any, *, include_self: bool = True
) -> Any:
    vector, axis = with_axis(x, dim)
    places = _rows(vector, axis, index.reshape(-1))
    new = conform(with_axis(source, 0)[0].value, places[0].shape, "the source must fit the index")
    return _combined(vector, new, places, reduce, include_self).reshape(x.shape)


@converts("put")
def _put(x: Tracer, index: Tracer, source: Tracer, accumulate: bool = False) -> Any:
    flat = _index_put(x.reshape(-1), [index.reshape(-1)], source.reshape(-1), accumulate)
    return flat.reshape(x.shape)


@converts("masked_select")
def _masked_select(x: Any, mask: Any) -> Any:
    x, mask = (part.reshape(-1) for part in np.broadcast_arrays(x, mask))
    return x[mask]


@converts("masked_scatter")
def _masked_scatter(x: Any, mask: Any, source: Tracer) -> Any:
    x, mask = np.broadcast_arrays(x, mask)
    result, (places,) = td.copy(x.reshape(-1)), td.nonzero(mask.reshape(-1))
    demand(places.size <= source.size, "the source has fewer elements than the mask has ones")
    result[places] = source.reshape(-1)[td.arange(places.size)]
    return result.reshape(x.shape)


@converts("nonzero")
def _nonzero(x: Tracer) -> Any:
    found = td.stack(td.nonzero(with_axis(x, 0)[0]), 1)
    return found if x.ndim else found[:, :0]


@converts("nonzero_static")
def _nonzero_static(x: Tracer, *, size: Any, fill_value: int = -1) -> Any:
    found, result = _nonzero(x)[:size], td.full((size, x.ndim), fill_value)
    result[: found.shape[0]] = found
    return result


@converts("repeat_interleave.Tensor")
def _repeat_interleave(repeats: Any, *, output_size: Any = None) -> Any:
    demand(repeats >= 0, "repeats can not be negative")
    return np.repeat(td.arange(repeats.shape[0]), repeats)


@converts("bincount")
def _bincount(x: Tracer, weights: Any = None, minlength: Any = 0) -> Any:
    return np.bincount(x, weights, minlength)


@converts("_embedding_bag _embedding_bag_forward_only")
def _embedding_bag(weight: Tracer, indices: Tracer, offsets: Tracer, *options: Any) -> Any:
    defaults: Any = (False, 0, False, None, False, -1)
    scale, mode, sparse, weights, has_end, padding = options + defaults[len(options) :]
    decline_if(current_node().meta["trains"] and (scale or sparse), "a sparse or scaled gradient")
    count = sizes.positive(offsets.dims[0] - has_end)
    bags = np.searchsorted(offsets, td.arange(indices.shape[0]), side="right") - 1
    spare = as_array(ops.size_value(count))  # One more bag takes what belongs in none.
    bags = td.where((indices == padding) | (bags < 0), spare, bags)
    rows = _embedding(weight, indices)
    rows = rows if weights is None else rows * weights[:, None]
    empty = as_array(ops.full((count + 1, weight.dims[1]), 0, weight.dtype))
    result = _index_reduce(empty, 0, bags, rows, ("sum", "mean", "amax")[mode], include_self=False)
    return with_workings(result[:-1])


@converts("embedding_bag")
def _public_embedding_bag(weight: Tracer, indices: Tracer, offsets: Tracer, *options: Any) -> Any:
    """Here a negative `padding_idx` counts from the end. In the inner operator -1 means none."""
    paddings = [k % weight.shape[0] for k in options[5:] if k is not None]
    return _embedding_bag(weight, indices, offsets, *options[:5], *paddings)
