"""Sums, extremes and their kin, along axes."""

from __future__ import annotations

from typing import Any

import numpy as np

from treadle.errors import ShapeError
from treadle.graph import ops, sizes
from treadle.graph.dtypes import BOOL, FLOAT32, FLOAT64, INT64, UINT64, DType, kind
from treadle.graph.ir import Value
from treadle.graph.sizes import Size
from treadle.library.registry import implements, method
from treadle.library.ufuncs import deliver
from treadle.tracing.operands import (
    axes_of,
    axis_of,
    broadcast_to,
    lift,
    require,
    supported,
    value_of,
)

_ON_BOOLS = {"add": "bit_or", "maximum": "bit_or", "mul": "bit_and", "minimum": "bit_and"}


def restore_axes(value: Value, axes: tuple[int, ...], keepdims: bool) -> Value:
    """A reduction's result, with a 1 for each reduced axis if `keepdims`."""
    if not keepdims:
        return value
    left = iter(value.shape)
    return ops.reshape(
        value, [1 if k in axes else next(left) for k in range(value.rank + len(axes))]
    )


def _sum_type(x: Any, dtype: Any) -> DType:
    own = lift(x).dtype
    return (
        supported(dtype)
        if dtype is not None
        else {"b": INT64, "i": INT64, "u": UINT64}.get(kind(own), own)
    )


def reduction(
    how: str, x: Value, axis: Any, keepdims: bool = False, initial: Any = None, where: Any = True
) -> Value:
    """`ufunc.reduce`, for the ufunc of the primitive `how`."""
    axes = axes_of(axis, x.rank) if x.rank or axis not in (0, -1) else ()
    if initial is None and how in ("maximum", "minimum"):
        message = f"zero-size array to reduction operation {how} which has no identity"
        for k in axes:
            require(ops.lt(0, ops.size_value(x.shape[k])), ShapeError, message)
    how = _ON_BOOLS.get(how, how) if x.dtype == BOOL else how
    if where is not True:
        neutral = ops.constant(ops.identity(how, x.dtype))
        x = ops.select(broadcast_to(value_of(where, BOOL), x.shape), x, neutral)
    result = ops.reduce(x, how, axes)
    if initial is not None:
        result = getattr(ops, how)(result, value_of(initial, x.dtype))
    return restore_axes(result, axes, keepdims)


@method("sum")
@implements(np.sum)
def sum(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    **rest: Any,
) -> Any:
    return deliver(reduction("add", value_of(a, _sum_type(a, dtype)), axis, keepdims, **rest), out)


@method("prod")
@implements(np.prod)
def prod(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    **rest: Any,
) -> Any:
    return deliver(reduction("mul", value_of(a, _sum_type(a, dtype)), axis, keepdims, **rest), out)


@method("max")
@implements(np.max, np.amax)
def max(a: Any, axis: Any = None, out: Any = None, keepdims: bool = False, **rest: Any) -> Any:
    return deliver(reduction("maximum", value_of(a), axis, keepdims, **rest), out)


@method("min")
@implements(np.min, np.amin)
def min(a: Any, axis: Any = None, out: Any = None, keepdims: bool = False, **rest: Any) -> Any:
    return deliver(reduction("minimum", value_of(a), axis, keepdims, **rest), out)


@method("any")
@implements(np.any)
def any(a: Any, axis: Any = None, out: Any = None, keepdims: bool = False, **rest: Any) -> Any:
    return deliver(reduction("bit_or", value_of(a, BOOL), axis, keepdims, **rest), out)


@method("all")
@implements(np.all)
def all(a: Any, axis: Any = None, out: Any = None, keepdims: bool = False, **rest: Any) -> Any:
    return deliver(reduction("bit_and", value_of(a, BOOL), axis, keepdims, **rest), out)


def _mean_types(a: Any, dtype: Any) -> tuple[DType, DType]:
    """The type of a mean, and the type to compute it in."""
    own = lift(a).dtype
    result = supported(dtype) if dtype is not None else FLOAT64 if kind(own) in "biu" else own
    return result, FLOAT32 if result.itemsize == 2 else result


def _average(x: Value, axis: Any, keepdims: bool, where: Any, lost: Any = 0) -> Value:
    count: Size = sizes.product(x.shape[k] for k in axes_of(axis, x.rank))
    counts = ops.size_value(count)
    if where is not True:
        counts = reduction("add", broadcast_to(value_of(where, INT64), x.shape), axis, keepdims)
    divisor = ops.cast(counts, dtype=FLOAT64)
    if ops.uniform(value_of(lost)) != 0:
        divisor = ops.maximum(ops.sub(divisor, value_of(lost, FLOAT64)), 0)
    total = reduction("add", x, axis, keepdims, where=where)
    dtype = x.dtype if kind(x.dtype) in "fc" else FLOAT64
    return ops.div(ops.cast(total, dtype=dtype), ops.cast(divisor, dtype=dtype))


@method("mean")
@implements(np.mean)
def mean(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    *,
    where: Any = True,
) -> Any:
    result, inner = _mean_types(a, dtype)
    return deliver(ops.cast(_average(value_of(a, inner), axis, keepdims, where), dtype=result), out)


@method("var")
@implements(np.var)
def var(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: Any = 0,
    keepdims: bool = False,
    *,
    where: Any = True,
    correction: Any = None,
) -> Any:
    result, inner = _mean_types(a, dtype)
    x = value_of(a, inner)
    gap = ops.sub(x, ops.broadcast(_average(x, axis, True, where), x.shape))
    if kind(inner) == "c":
        gap = ops.absolute(gap)
        result = gap.dtype
    lost = ddof if correction is None else correction
    spread = _average(ops.mul(gap, gap), axis, keepdims, where, lost)
    return deliver(ops.cast(spread, dtype=result), out)


@method("std")
@implements(np.std)
def std(
    a: Any, axis: Any = None, dtype: Any = None, out: Any = None, *args: Any, **rest: Any
) -> Any:
    return deliver(ops.sqrt(value_of(var(a, axis, dtype, None, *args, **rest))), out)


def _along(a: Any, axis: Any, dtype: DType | None = None) -> tuple[Value, int]:
    """The operand of a function of one axis, which flattens if that is None."""
    x = value_of(a, dtype)
    if axis is None or not x.rank:
        x = ops.reshape(x, [sizes.product(x.shape)])
    return x, axis_of(0 if axis is None else axis, x.rank)


def _position_of(how: str, a: Any, axis: Any, keepdims: bool) -> Value:
    """The first place that holds the extreme, or a NaN: two passes, both in vectors."""
    x, along = _along(a, axis)
    found = ops.eq(x, ops.broadcast(reduction(how, x, along, keepdims=True), x.shape))
    found = ops.bit_or(found, ops.ne(x, x)) if kind(x.dtype) == "f" else found
    places = ops.select(found, ops.iota(x.shape, along), ops.size_value(x.shape[along]))
    axes = tuple(range(lift(a).ndim)) if axis is None else (along,)
    return restore_axes(ops.reduce(places, "minimum", [along]), axes, keepdims)


@method("argmax")
@implements(np.argmax)
def argmax(a: Any, axis: Any = None, out: Any = None, *, keepdims: bool = False) -> Any:
    return deliver(_position_of("maximum", a, axis, keepdims), out)


@method("argmin")
@implements(np.argmin)
def argmin(a: Any, axis: Any = None, out: Any = None, *, keepdims: bool = False) -> Any:
    return deliver(_position_of("minimum", a, axis, keepdims), out)


def running(how: str, x: Value, axis: int) -> Value:
    """`ufunc.accumulate`: a scan along the axis, inside a loop over each earlier axis."""
    if axis > 0:
        return ops.loop(x.shape[0], [], lambda i, _: [running(how, ops.pick(x, 0, i), axis - 1)])[0]
    how = _ON_BOOLS.get(how, how) if x.dtype == BOOL else how
    start = ops.identity(how, x.dtype)
    start = -start if how == "add" and kind(x.dtype) in "fc" else start  # -0.0 + x is x, always.

    def step(index: Size, carry: list[Value]) -> list[Value]:
        return [getattr(ops, how)(carry[0], ops.pick(x, 0, index))] * 2

    return ops.loop(x.shape[0], [ops.full(x.shape[1:], start, x.dtype)], step)[1]


@method("cumsum")
@implements(np.cumsum)
def cumsum(a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
    return deliver(running("add", *_along(a, axis, _sum_type(a, dtype))), out)


@method("cumprod")
@implements(np.cumprod)
def cumprod(a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
    return deliver(running("mul", *_along(a, axis, _sum_type(a, dtype))), out)
