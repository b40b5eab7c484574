"""Evenly spaced numbers, and grids of coordinates."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treadle.graph import ops, sizes
from treadle.graph.dtypes import BOOL, INT64, kind
from treadle.graph.ir import Value
from treadle.graph.sizes import Size
from treadle.library.arguments import (
    as_array,
    as_integers,
    as_sequence,
    on_cpu,
    one_of,
    refuse,
)
from treadle.library.arranging.shapes import broadcast_arrays, moveaxis, reshape, stack, with_rank
from treadle.library.creating.creation import arange, array
from treadle.library.elements.elementwise import log10, power, where
from treadle.library.registry import implements
from treadle.tracing.operands import (
    broadcast_all,
    length_of,
    lift,
    require,
    shape_of,
    value_of,
)
from treadle.tracing.source.entry import convert
from treadle.tracing.tracer import python_int, wrap


def _on_axis(vector: Any, axis: int, rank: int) -> Any:
    """A vector as an array of `rank` axes, all the others of size 1."""
    return vector.reshaped(tuple(vector.dims[0] if k == axis else 1 for k in range(rank)))


@implements(np.linspace)
def linspace(
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
    *,
    device: Any = None,
) -> Any:
    on_cpu(device)
    # For bfloat16 the dtype depends on the releases of NumPy and ml_dtypes, so they are asked.
    ones = [
        np.ones((), x.dtype).item() if x.weak else np.ones(1, x.dtype)
        for x in map(lift, (start, stop))
    ]
    count, inner = length_of(num), np.linspace(ones[0], ones[1], 2).dtype
    first, last = broadcast_arrays(as_array(start, inner), as_array(stop, inner))
    index = _on_axis(wrap(ops.iota([count])), 0, first.ndim + 1)
    gaps = sizes.maximum(count - 1 if endpoint else count, 1)
    span, count_of_gaps = last - first, as_array(python_int(gaps), inner)
    step, places = span / count_of_gaps, index.astype(inner)
    # A step that vanishes may stand for a span that does not.
    points = where((step == 0).any(), places / count_of_gaps * span, places * step) + first
    if endpoint:
        points = where(index == python_int(gaps), last, points)
    if dtype is not None:
        points = (np.floor(points) if kind(np.dtype(dtype)) in "iu" else points).astype(dtype)
    points = moveaxis(points, 0, axis)
    if not retstep:
        return points
    return points, where(python_int(count) > int(endpoint), step, np.nan)[()]


@implements(np.logspace)
def logspace(
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: bool = True,
    base: Any = 10.0,
    dtype: Any = None,
    axis: int = 0,
) -> Any:
    if lift(base).ndim:
        rank = max(lift(x).ndim for x in (start, stop, base))
        start, stop = with_rank(start, rank), with_rank(stop, rank)
    points = moveaxis(power(base, linspace(start, stop, num, endpoint)), 0, axis)
    return points if dtype is None else points.astype(dtype)


@implements(np.geomspace)
def geomspace(
    start: Any, stop: Any, num: Any = 50, endpoint: bool = True, dtype: Any = None, axis: int = 0
) -> Any:
    ends = [
        np.zeros((), lift(x).dtype) for x in (start, stop)
    ]  # bfloat16 promotes unlike its dtype.
    inner = np.result_type(*ends, 1.0, np.zeros((), dtype))
    first, last = broadcast_arrays(as_array(start, inner), as_array(stop, inner))
    message = "a geometric sequence cannot include zero"
    require(value_of((first != 0) & (last != 0)), ValueError, message)
    sign = np.sign(first)
    points = logspace(log10(first / sign), log10(last / sign), num, endpoint) * sign
    index = _on_axis(arange(num), 0, points.ndim)
    points = where(index == num - 1, last, points) if endpoint else points
    points = moveaxis(where(index == 0, first, points), 0, axis)
    return points if dtype is None else points.astype(dtype)


@implements(np.meshgrid)
def meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> Any:
    one_of("indexing", indexing, ("xy", "ij"))
    axes = list(range(len(xi)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    grids = [_on_axis(reshape(x, -1), axis, len(xi)) for x, axis in zip(xi, axes)]
    grids = grids if sparse else broadcast_arrays(*grids)
    return tuple(x.copy() for x in grids) if copy else grids


@implements(np.indices)
def indices(dimensions: Any, dtype: Any = int, sparse: bool = False) -> Any:
    shape = shape_of(dimensions)
    ranges = [wrap(ops.iota([n])).astype(dtype) for n in shape]
    grids = meshgrid(*ranges, sparse=sparse, indexing="ij")
    return grids if sparse else stack(grids) if grids else array([], dtype)


@implements(np.fromfunction)
def fromfunction(
    function: Callable[..., Any], shape: Any, *, dtype: Any = float, like: Any = None, **kwargs: Any
) -> Any:
    return convert(function)(*indices(shape, dtype), **kwargs)


@implements(np.ix_)
def ix_(*args: Any) -> Any:
    grids = []
    for axis, given in enumerate(args):
        x = wrap(as_integers(given)) if isinstance(given, list) and not given else lift(given)
        if x.ndim != 1:
            refuse("each index of a cross index must have one axis")
        grids.append(_on_axis(x.nonzero()[0] if x.dtype == BOOL else x, axis, len(args)))
    return tuple(grids)


def coordinates(flat: Value, shape: Sequence[Size]) -> list[Value]:
    """The index on each axis of positions in row-major order, which are in range."""
    found = []
    for length in reversed(shape[1:]):
        divisor = ops.size_value(length)
        quotient = ops.floordiv(flat, divisor)
        found.append(ops.sub(flat, ops.mul(quotient, divisor)))
        flat = quotient
    return [flat, *reversed(found)][: len(shape)]


@implements(np.unravel_index)
def unravel_index(indices: Any, shape: Any, order: str = "C") -> Any:
    one_of("order", order, ("C", "F"))
    way, flat = 1 if order == "C" else -1, as_integers(indices)
    dims = shape_of(shape)[::way]
    count = sizes.product(dims)
    inside = ops.bit_and(ops.le(0, flat), ops.lt(flat, ops.size_value(count)))
    require(inside, ValueError, "an index is out of bounds for an array of size {}", count)
    return tuple(map(wrap, coordinates(flat, dims)))[::way]


@implements(np.ravel_multi_index)
def ravel_multi_index(multi_index: Any, dims: Any, mode: Any = "raise", order: str = "C") -> Any:
    one_of("order", order, ("C", "F"))
    shape, columns = shape_of(dims), [as_integers(x) for x in as_sequence(multi_index)]
    modes = [mode] * len(shape) if isinstance(mode, str) else mode
    if len(columns) != len(shape):
        refuse(f"multi_index must be a sequence of length {len(shape)}")
    flat = ops.constant(0, INT64)
    axes = list(zip(broadcast_all(columns), shape, modes))
    for x, length, how in axes if order == "C" else reversed(axes):
        one_of("mode", how, ("raise", "wrap", "clip"))
        limit = ops.size_value(length)
        if how != "raise":
            last = ops.size_value(length - 1)
            x = ops.mod(x, limit) if how == "wrap" else ops.minimum(ops.maximum(x, 0), last)
        inside = ops.bit_and(ops.le(0, x), ops.lt(x, limit))
        require(inside, ValueError, "invalid entry in coordinates array")
        flat = ops.add(ops.mul(flat, limit), x)
    return wrap(flat)
