"""Sums, extremes and their kin, along axes."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from treadle.graph import ops, sizes
from treadle.graph.dtypes import BOOL, FLOAT32, FLOAT64, INT64, UINT64, DType, kind, real_of
from treadle.graph.formula import Term
from treadle.graph.ir import Value
from treadle.graph.sizes import Size
from treadle.library.arguments import (
    along,
    common_type,
    ordinary,
    refuse,
    require_at_least,
    with_axis,
)
from treadle.library.elements import elementwise
from treadle.library.elements.elementwise import is_nan
from treadle.library.registry import implements, method
from treadle.library.storing import stored
from treadle.library.ufuncs import deliver
from treadle.tracing.operands import axes_of, broadcast_to, lift, supported, value_of
from treadle.transforms.partials import length

_ON_BOOLS = {"add": "bit_or", "maximum": "bit_or", "mul": "bit_and", "minimum": "bit_and"}


def combiner(how: str, dtype: DType) -> str:
    """The primitive that does `how` on this type: bools have no arithmetic."""
    return _ON_BOOLS.get(how, how) if dtype == BOOL else how


def restore_axes(value: Value, axes: tuple[int, ...], keepdims: bool) -> Value:
    """A reduction's result, with a 1 for each reduced axis if `keepdims`."""
    if not keepdims:
        return value
    left = iter(value.shape)
    return ops.reshape(
        value, [1 if k in axes else next(left) for k in range(value.rank + len(axes))]
    )


def sum_type(x: Any, dtype: Any, out: Any = None) -> DType:
    """The type of a sum or product: small integers widen, and so does all that `out` outranks."""
    own = lift(x).dtype
    if dtype is None and out is not None:
        return common_type(x, out)
    wide = {"b": INT64, "i": INT64, "u": UINT64}.get(kind(own), own)
    return wide if dtype is None else supported(dtype)


def reduced_axes(axis: Any, rank: int) -> tuple[int, ...]:
    return axes_of(axis, rank) if rank or axis not in (0, -1) else ()


def reduction(
    how: str, x: Value, axis: Any, keepdims: bool = False, initial: Any = None, where: Any = True
) -> Value:
    """`ufunc.reduce`, for the ufunc of the primitive `how`."""
    axes, is_extreme = reduced_axes(axis, x.rank), how in ("maximum", "minimum")
    if initial is None and is_extreme:
        if where is not True:
            refuse(f"{how} has no identity, so a where mask needs an initial value", ValueError)
        message = f"zero-size array to reduction operation {how} which has no identity"
        for k in axes:
            require_at_least(x.shape[k], 1, message)
    how = combiner(how, x.dtype)
    if where is not True:
        neutral = value_of(initial if is_extreme else ops.identity(how, x.dtype), x.dtype)
        x = ops.select(broadcast_to(value_of(where, BOOL), x.shape), x, neutral)
    if is_extreme and kind(x.dtype) == "c":
        result, combine = _complex_extreme(how, x, axes), getattr(elementwise, how).build
    else:
        result, combine = ops.reduce(x, how, axes), getattr(ops, how)
    if initial is not None:
        result = combine(broadcast_to(stored(initial, x.dtype, as_item=True), result.shape), result)
    return restore_axes(result, axes, keepdims)


def _complex_extreme(how: str, x: Value, axes: tuple[int, ...]) -> Value:
    """Complex numbers are ordered by real part and then imaginary; the first NaN wins."""

    def spread(y: Value) -> Value:
        return ops.broadcast(restore_axes(y, axes, True), x.shape)

    worst = ops.constant(ops.identity(how, real_of(x.dtype)))
    place = ops.full(x.shape, 0, INT64)
    for k in axes:
        place = ops.add(ops.mul(place, ops.size_value(x.shape[k])), ops.iota(x.shape, k))
    place = ops.select(is_nan(x), place, 2**62)
    chosen = ops.eq(place, spread(ops.reduce(place, "minimum", axes)))
    re = ops.reduce(ops.select(chosen, ops.real(x), worst), how, axes)
    chosen = ops.bit_and(chosen, ops.bit_or(ops.eq(ops.real(x), spread(re)), is_nan(ops.real(x))))
    return ops.make_complex(re, ops.reduce(ops.select(chosen, ops.imag(x), worst), how, axes))


@method("sum")
@implements(np.sum)
def sum(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    x = value_of(a, sum_type(a, dtype, out))
    return deliver(reduction("add", x, axis, keepdims, initial, where), out, "unsafe")


@method("prod")
@implements(np.prod)
def prod(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    x = value_of(a, sum_type(a, dtype, out))
    return deliver(reduction("mul", x, axis, keepdims, initial, where), out, "unsafe")


@method("max")
@implements(np.max, np.amax)
def max(
    a: Any,
    axis: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    return deliver(reduction("maximum", value_of(a), axis, keepdims, initial, where), out, "unsafe")


@method("min")
@implements(np.min, np.amin)
def min(
    a: Any,
    axis: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    return deliver(reduction("minimum", value_of(a), axis, keepdims, initial, where), out, "unsafe")


amax, amin = max, min


@implements(np.ptp)
def ptp(a: Any, axis: Any = None, out: Any = None, keepdims: bool = False) -> Any:
    return elementwise.subtract(max(a, axis, None, keepdims), min(a, axis, None, keepdims), out=out)


@method("any")
@implements(np.any)
def any(
    a: Any, axis: Any = None, out: Any = None, keepdims: bool = False, *, where: Any = True
) -> Any:
    return deliver(reduction("bit_or", value_of(a, BOOL), axis, keepdims, None, where), out)


@method("all")
@implements(np.all)
def all(
    a: Any, axis: Any = None, out: Any = None, keepdims: bool = False, *, where: Any = True
) -> Any:
    return deliver(reduction("bit_and", value_of(a, BOOL), axis, keepdims, None, where), out)


@implements(np.count_nonzero)
def count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return deliver(reduction("add", ops.cast(value_of(a, BOOL), dtype=INT64), axis, keepdims))


def _mean_types(a: Any, dtype: Any, out: Any) -> tuple[DType, DType]:
    """The type of a mean, and the type to compute it in."""
    own = lift(a).dtype
    result = supported(dtype) if dtype is not None else FLOAT64 if kind(own) in "biu" else own
    inner = FLOAT32 if result.itemsize == 2 and kind(result) == "f" else result
    if out is None:
        return result, inner
    return lift(out).dtype, common_type(a, out) if dtype is None and inner == own else inner


def _average(
    x: Value, axis: Any, keepdims: bool, where: Any, lost: Any = 0, out: Any = None
) -> Value:
    """NumPy keeps the sum in `out`, if there is one, and divides it there."""
    count: Size = sizes.product(x.shape[k] for k in axes_of(axis, x.rank))
    counts = ops.size_value(count)
    if where is not True:
        counted = ops.cast(value_of(where, BOOL), dtype=INT64)
        counts = reduction("add", broadcast_to(counted, x.shape), axis, keepdims)
    divisor = ops.cast(counts, dtype=FLOAT64)
    if ops.uniform(value_of(lost)) != 0:
        divisor = ops.maximum(ops.sub(divisor, value_of(lost, FLOAT64)), 0)
    total = reduction("add", x, axis, keepdims, where=where)
    total = total if out is None else ops.cast(total, dtype=lift(out).dtype)
    dtype = total.dtype if kind(total.dtype) in "fc" and total.dtype.itemsize > 2 else FLOAT64
    quotient = ops.div(ops.cast(total, dtype=dtype), ops.cast(divisor, dtype=dtype))
    return ops.cast(quotient, dtype=total.dtype)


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
    result, inner = _mean_types(a, dtype, out)
    average = _average(value_of(a, inner), axis, keepdims, where, out=out)
    return deliver(ops.cast(average, dtype=result), out, "unsafe")


def _variance(
    a: Any,
    axis: Any,
    dtype: Any,
    out: Any,
    keepdims: bool,
    where: Any,
    mean: Any,
    lost: tuple[Any, Any],
) -> tuple[Value, DType]:
    """The variance before its last rounding, and the type to round it to."""
    ddof, correction = lost
    if correction is not None and ops.uniform(value_of(ddof)) != 0:
        refuse("ddof and correction cannot both be given", ValueError)
    result, inner = _mean_types(a, dtype, None)
    lose = ddof if correction is None else correction
    if lift(a).dtype == np.float16 and dtype is None and out is None and mean is None:
        return _half_variance(value_of(a), axis, keepdims, where, lose), result
    # A `dtype` is that of the two sums only. The deviations keep all that the elements have.
    x = value_of(a, np.promote_types(ordinary(lift(a).dtype), inner))
    centre = _average(value_of(a, inner), axis, True, where) if mean is None else value_of(mean)
    gap = ops.sub(x, broadcast_to(ops.cast(centre, dtype=x.dtype), x.shape))
    if kind(x.dtype) == "c":
        squares = ops.add(*(ops.mul(part, part) for part in (ops.real(gap), ops.imag(gap))))
    else:
        squares = ops.mul(gap, gap)
    if out is not None:
        wide = inner if dtype is not None else common_type(deliver(squares), out)
        spread = _average(ops.cast(squares, dtype=wide), axis, keepdims, where, lose, out)
        return spread, spread.dtype
    spread = _average(ops.cast(squares, dtype=real_of(inner)), axis, keepdims, where, lose)
    return spread, real_of(result) if dtype is None else result


def _half_variance(x: Value, axis: Any, keepdims: bool, where: Any, lost: Any) -> Value:
    """Unlike its `mean`, NumPy's `var` keeps each step in float16, where it may overflow."""
    gap = ops.sub(x, broadcast_to(_average(x, axis, True, where), x.shape))
    return _average(ops.mul(gap, gap), axis, keepdims, where, lost)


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
    mean: Any = None,
    correction: Any = None,
) -> Any:
    spread, result = _variance(a, axis, dtype, out, keepdims, where, mean, (ddof, correction))
    return deliver(ops.cast(spread, dtype=result), out, "unsafe")


@method("std")
@implements(np.std)
def std(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: Any = 0,
    keepdims: bool = False,
    *,
    where: Any = True,
    mean: Any = None,
    correction: Any = None,
) -> Any:
    spread, result = _variance(a, axis, dtype, out, keepdims, where, mean, (ddof, correction))
    if out is not None and kind(result) != "f":
        return elementwise.sqrt(deliver(spread), out=out)
    root = (length(Term(spread)) if kind(spread.dtype) == "f" else np.sqrt(deliver(spread))).value
    return deliver(ops.cast(root, dtype=result), out, "unsafe")


def _position_of(how: str, a: Any, axis: Any, keepdims: bool) -> Value:
    """The first place that holds the extreme, or a NaN: two passes, both in vectors."""
    x, k = along(a, axis)
    found = ops.eq(x, ops.broadcast(reduction(how, x, k, keepdims=True), x.shape))
    last = ops.size_value(x.shape[k] - 1)
    places = ops.select(ops.bit_or(found, is_nan(x)), ops.iota(x.shape, k), last)
    axes = tuple(range(lift(a).ndim)) if axis is None or not lift(a).ndim else (k,)
    return restore_axes(ops.reduce(places, "minimum", [k]), axes, keepdims)


@method("argmax")
@implements(np.argmax)
def argmax(a: Any, axis: Any = None, out: Any = None, *, keepdims: bool = False) -> Any:
    return deliver(_position_of("maximum", a, axis, keepdims), out)


@method("argmin")
@implements(np.argmin)
def argmin(a: Any, axis: Any = None, out: Any = None, *, keepdims: bool = False) -> Any:
    return deliver(_position_of("minimum", a, axis, keepdims), out)


def scan_along(
    combine: Callable[[Value, Value], Value], x: Value, axis: int, start: Any = None
) -> Value:
    """A running combination: a scan along the axis, inside a loop over each earlier axis.

    `start` is an element that changes nothing, if `combine` has one.
    """
    if axis > 0:

        def row(index: Size, _: list[Value]) -> list[Value]:
            return [scan_along(combine, ops.pick(x, 0, index), axis - 1, start)]

        return ops.loop(x.shape[0], [], row)[0]

    def step(index: Size, carry: list[Value]) -> list[Value]:
        new = ops.pick(x, 0, index)
        if start is not None:
            return [combine(carry[0], new)] * 2
        is_first = ops.eq(ops.size_value(index), 0)
        later = ops.select(is_first, ops.constant(1, x.dtype), new)  # No operation refuses a 1.
        return [ops.select(is_first, new, combine(carry[0], later))] * 2

    first = ops.full(x.shape[1:], 1 if start is None else start, x.dtype)
    return ops.loop(x.shape[0], [first], step)[1]


def _listed_lengths(x: Value) -> list[Size]:
    """The elements of a short list of axes' lengths. Their sums stay sizes, to cut an array at."""
    if x.dtype != INT64 or x.rank != 1 or not isinstance(x.shape[0], int) or x.shape[0] > 16:
        return []
    found = [ops.as_size(ops.pick(x, 0, k)) for k in range(x.shape[0])]
    symbols = sizes.symbols_of(found)
    return found if symbols and None not in [symbol.low for symbol in symbols] else []


def running(how: str, x: Value, axis: int) -> Value:
    """`ufunc.accumulate`, for the ufunc of the primitive `how`."""
    how = combiner(how, x.dtype)
    if how == "add" and (lengths := _listed_lengths(x)):
        ends = itertools.accumulate(lengths)
        return ops.concat([ops.broadcast(ops.size_value(n), (1,)) for n in ends], 0)
    start: Any = ops.identity(how, x.dtype)
    if kind(x.dtype) in "fc" and how == "add":
        start = -start  # -0.0 + x is x, always.
    elif kind(x.dtype) == "c":
        start = None  # One times an infinity has a NaN in it.
    return scan_along(getattr(ops, how), x, axis, start)


@method("cumsum")
@implements(np.cumsum)
def cumsum(a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
    return deliver(running("add", *along(a, axis, sum_type(a, dtype, out))), out, "unsafe")


@method("cumprod")
@implements(np.cumprod)
def cumprod(a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
    return deliver(running("mul", *along(a, axis, sum_type(a, dtype, out))), out, "unsafe")


def _cumulative(how: str, a: Any, axis: Any, dtype: DType, include_initial: bool) -> Value:
    if axis is None and lift(a).ndim > 1:
        refuse("an array of more than one dimension needs an axis", ValueError)
    x, k = along(a, axis, dtype)
    first = ops.full(with_axis(x.shape, k, int(include_initial)), how == "mul", x.dtype)
    return ops.concat([first, running(how, x, k)], k)


@implements(np.cumulative_sum)
def cumulative_sum(
    x: Any,
    /,
    *,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    include_initial: bool = False,
) -> Any:
    dtype = sum_type(x, dtype, out)
    return deliver(_cumulative("add", x, axis, dtype, include_initial), out, "unsafe")


@implements(np.cumulative_prod)
def cumulative_prod(
    x: Any,
    /,
    *,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    include_initial: bool = False,
) -> Any:
    dtype = sum_type(x, dtype, out)
    return deliver(_cumulative("mul", x, axis, dtype, include_initial), out, "unsafe")
