"""Functions of sampled signals: differences, integrals, convolution, interpolation, windows."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from treadle.errors import TraceError
from treadle.graph import ops, sizes
from treadle.graph.dtypes import BOOL, COMPLEX128, FLOAT32, FLOAT64, kind
from treadle.graph.ir import Value
from treadle.graph.sizes import Compound, Expr, Size
from treadle.graph.window import Window
from treadle.library.algebra.products import factors
from treadle.library.arguments import (
    as_array,
    as_inexact,
    as_vector,
    long_enough,
    numpy_allows,
    one_of,
    refuse,
    with_axis,
    with_shape,
)
from treadle.library.arranging.shapes import concatenate, moveaxis, ravel
from treadle.library.creating.creation import arange
from treadle.library.elements.elementwise import clip, isnan, where
from treadle.library.elements.pointwise import i0
from treadle.library.order.searching import insertion_points
from treadle.library.registry import implements
from treadle.tracing.operands import axes_of, axis_of, lift, require, value_of
from treadle.tracing.trace import current
from treadle.tracing.tracer import wrap


def _neighbours(x: Any, axis: int, count: int = 2) -> list[Any]:
    """Views of `x` in which each element along the axis faces the `count - 1` that follow it."""
    length = sizes.positive(x.dims[axis] - count + 1)
    return [x.through(Window.whole(x.dims).slice(axis, k, length)) for k in range(count)]


@implements(np.diff)
def diff(a: Any, n: Any = 1, axis: Any = -1, prepend: Any = None, append: Any = None) -> Any:
    x, order = as_array(a), operator.index(n)
    if order < 0:
        refuse(f"the order of diff must not be negative, but is {order}", ValueError)
    if not order:
        return x
    if not x.ndim:
        refuse("diff needs an array with at least one axis")
    axis = axis_of(axis, x.ndim)
    if prepend is not None or append is not None:
        parts = [value_of(part) for part in (prepend, x, append) if part is not None]
        slab = with_axis(x.dims, axis, 1)
        x = concatenate([wrap(p if p.rank else ops.broadcast(p, slab)) for p in parts], axis)
    for _ in range(order):
        earlier, later = _neighbours(x, axis)
        x = later != earlier if x.dtype == BOOL else later - earlier
    return x


@implements(np.ediff1d)
def ediff1d(ary: Any, to_end: Any = None, to_begin: Any = None) -> Any:
    earlier, later = _neighbours(ravel(ary), 0)
    parts = [part for part in (to_begin, later - earlier, to_end) if part is not None]
    return concatenate(parts, None, dtype=later.dtype)


def _slope(f: Any, axis: int, spacing: Any, edge_order: int) -> Any:
    """The derivative along an axis, with samples at one distance or at coordinates."""
    f, last = moveaxis(f, axis, -1), f.ndim - 1
    message = "gradient needs at least edge_order + 1 elements along each axis"
    f = wrap(long_enough(f.value, last, edge_order + 1, message))
    before, here, after = _neighbours(f, last, 3)
    spacing = spacing if lift(spacing).weak else as_inexact(spacing)  # An integer could wrap.
    if lift(spacing).ndim:
        places = as_vector(spacing, "the coordinates of gradient")
        steps = diff(with_shape(places, f.dims[-1:], "the coordinates must match the axis"))
        p, q = (with_shape(h, here.dims[-1:], message) for h in _neighbours(steps, 0))
        inner = (q - p) / (p * q) * here
        middle = -q / (p * (p + q)) * before + inner + p / (q * (p + q)) * after
    else:
        steps, middle = None, (after - before) / (2.0 * spacing)

    def at_edge(indices: tuple[int, int, int], sign: int) -> Any:
        """A one-sided difference, from the samples at these indices, nearest the edge first."""
        near = spacing if steps is None else steps[indices[0]]
        a, b = f[..., indices[0]], f[..., indices[1]]
        if edge_order == 1:
            return (b - a if sign > 0 else a - b) / near
        far = spacing if steps is None else steps[indices[1]]
        whole, c = near + far, f[..., indices[2]]
        weights = -(near + whole) / (near * whole), whole / (near * far), -near / (far * whole)
        return sign * (weights[0] * a + weights[1] * b + weights[2] * c)

    parts = [at_edge((0, 1, 2), 1)[..., None], middle, at_edge((-1, -2, -3), -1)[..., None]]
    joined = concatenate([moveaxis(x, -1, axis).astype(f.dtype) for x in parts], axis).value
    return wrap(ops.narrow(joined, axis, 0, f.dims[-1]))


@implements(np.gradient)
def gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: Any = 1) -> Any:
    x = as_inexact(f)
    axes = axes_of(axis, x.ndim)
    one_of("edge_order", edge_order, (1, 2))
    spacings = varargs or (1.0,)
    if len(spacings) == 1 and not lift(spacings[0]).ndim:
        spacings *= len(axes)
    if len(spacings) != len(axes):
        refuse("gradient takes one spacing, or one for each axis", TraceError)
    slopes = [_slope(x, k, spacing, int(edge_order)) for k, spacing in zip(axes, spacings)]
    return slopes[0] if len(slopes) == 1 else tuple(slopes)


@implements(np.trapezoid)
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: Any = -1) -> Any:
    y = as_array(y)
    k = axis_of(axis, y.ndim)
    if x is not None:
        dx = diff(x, axis=axis) if lift(x).ndim > 1 else diff(x)[(..., *[None] * (y.ndim - 1 - k))]
    earlier, later = _neighbours(y, k)
    return (dx * (later + earlier) / 2.0).sum(axis)


@implements(np.unwrap)
def unwrap(p: Any, discont: Any = None, axis: Any = -1, *, period: Any = 2 * np.pi) -> Any:
    x = moveaxis(as_array(p), axis, -1)
    jumps = diff(x)
    dtype = (jumps % period).dtype
    half = period // 2 if kind(dtype) in "iu" else period / 2
    wrapped = (jumps + half) % period - half
    is_tie = (wrapped == -half) & (jumps > 0) & (period % 2 == 0 if kind(dtype) in "iu" else True)
    is_small = abs(jumps) < (period / 2 if discont is None else discont)
    result = x.astype(dtype)
    corrections = where(is_small, 0, where(is_tie, half, wrapped) - jumps)
    result[..., 1:] = x[..., 1:] + corrections.cumsum(-1)
    return moveaxis(result, -1, axis)


def _sliding(long: Value, short: Value, start: Size, count: Size) -> Value:
    """`count` sums of `short` times a window of `long`; the first window begins at `start`."""
    (n,), (m,) = long.shape, short.shape
    shape = (count, m)
    if start == 0:
        windows = ops.view(long, Window(shape, (0,), ((1,), (1,))))
        return ops.reduce(ops.mul(windows, ops.broadcast(short, shape)), "add", [1])

    def step(index: Size, _: list[Value]) -> list[Value]:
        """A tap beyond the ends adds nothing, even if it is infinite."""
        place = start + index
        skipped = sizes.positive(-place)
        length = sizes.positive(sizes.minimum(m, n - place) - skipped)
        window = ops.narrow(long, 0, place + skipped, length)
        return [ops.reduce(ops.mul(window, ops.narrow(short, 0, skipped, length)), "add")]

    return ops.loop(count, [], step)[0]


def _by_shorter(long: Value, short: Value, mode: str, late: bool) -> Value:
    """A convolution in three parts, so that only its ends have windows of several lengths.

    With `late`, the mode "same" begins one element later if `short` has no middle.
    """
    (n,), (m,) = long.shape, short.shape
    short, overhang = ops.narrow(short, 0, m - 1, m, -1), sizes.positive(m - 1)
    before = {"full": overhang, "same": (overhang + 1 - late) // 2, "valid": 0}[mode]
    after = overhang - before if mode == "same" else before
    middle = sizes.positive(n - m + 1)
    spans = [(-before, before), (0, middle), (middle, after)]
    return ops.concat([_sliding(long, short, start, count) for start, count in spans], 0)


def _convolution(a: Any, v: Any, mode: str, is_correlation: bool) -> Any:
    one_of("mode", mode, ("full", "same", "valid"))
    (x, y), dtype = factors([as_vector(a, "a"), as_vector(v, "v")])
    wide = FLOAT32 if kind(dtype) == "f" and dtype.itemsize == 2 else x.dtype
    message = "cannot convolve an empty array"
    x, y = (long_enough(ops.cast(z, dtype=wide), 0, 1, message) for z in (x, y))
    (n,), (m,) = x.shape, y.shape
    is_ordered, longer = ops.le(ops.size_value(m), ops.size_value(n)), sizes.maximum(n, m)
    gap = n - m
    is_clamped = isinstance(gap, Expr) and any(isinstance(a, Compound) for a in gap.atoms())
    if is_clamped and mode != "same" and current().example(gap) is not None:
        # In a chain of convolutions, guards keep the lengths from becoming huge formulas.
        is_swapped = current().is_negative(gap)
        is_ordered, longer = ops.constant(not is_swapped), m if is_swapped else n
    length = {"full": n + m - 1, "same": longer, "valid": 2 * longer - n - m + 1}[mode]
    length = sizes.positive(length)

    def ordered(long: Value, short: Value, late: bool) -> list[Value]:
        joined = _by_shorter(long, short, mode, late)
        # Always so in the branch that runs, to which the check ties the view.
        fits = ops.eq(ops.size_value(joined.shape[0]), ops.size_value(length))
        zero = ops.require(fits, ops.Failure(AssertionError, "a convolution has the wrong length"))
        return [ops.narrow(joined, 0, zero, length)]

    branches = [lambda: ordered(y, x, is_correlation), lambda: ordered(x, y, False)]
    (result,) = ops.cond(is_ordered, branches)
    return wrap(ops.cast(result, dtype=dtype))


@implements(np.convolve)
def convolve(a: Any, v: Any, mode: str = "full") -> Any:
    return _convolution(a, v, mode, is_correlation=False)


@implements(np.correlate)
def correlate(a: Any, v: Any, mode: str = "valid") -> Any:
    return _convolution(a, as_vector(v, "v")[::-1].conj(), mode, is_correlation=True)


@implements(np.interp)
def interp(
    x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None
) -> Any:
    dtype = COMPLEX128 if kind(lift(fp).dtype) == "c" else FLOAT64
    x, xp, fp = as_array(x, FLOAT64), as_vector(xp, "xp", FLOAT64), as_vector(fp, "fp", dtype)
    fp = with_shape(fp, xp.dims, "fp and xp must be of one length")
    if period is not None:
        require(value_of(period != 0), ValueError, "period must be a non-zero value")
        period, left, right = abs(period), None, None
        x, order = x % period, (xp % period).argsort()
        xp, fp = (xp % period)[order], fp[order]
        xp = concatenate([xp[-1:] - period, xp, xp[:1] + period])
        fp = concatenate([fp[-1:], fp, fp[:1]])
    least = sizes.minimum(sizes.product(x.dims), 1) if numpy_allows(np.interp, [], [], []) else 1
    knots, values = (long_enough(z.value, 0, least, "there are no sample points") for z in (xp, fp))
    last = ops.size_value(knots.shape[0] - 1)
    found = insertion_points(knots, x.value, right=True)
    places = [ops.maximum(ops.sub(found, 1), 0), ops.minimum(found, last)]
    (x0, x1), (y0, y1) = ([_read(z, k) for k in places] for z in (knots, values))
    is_outside = wrap(ops.eq(*places))
    slope = (y1 - y0) / where(is_outside, 1, x1 - x0)
    y = slope * (x - x0) + y0
    # Next to an infinite sample, the formula from the other end may still have an answer.
    y = where(isnan(y), where(y0 == y1, y0, slope * (x - x1) + y1), y)
    y = where(is_outside | ((x == x0) & ~np.isfinite(slope)), y0, y)
    for fill, beyond in ((left, x < x0), (right, x > x1)):
        y = y if fill is None else where(beyond, as_array(fill, dtype), y)
    return where(isnan(x) & wrap(ops.lt(0, last)), x, y)[()]  # A lone sample answers NaN too.


def _read(table: Value, places: Value) -> Any:
    return wrap(ops.gather(table, [places]))


def _window(length: Any, shape: Callable[[Any], Any]) -> Any:
    """A symmetric window, from its shape over -1 to 1."""
    length = length if lift(length).weak else as_array(length, FLOAT64)  # Or it could wrap.
    points = arange(1 - length, length, 2, dtype=FLOAT64)
    return where(length == 1, 1.0, shape(points / (length - 1)))


@implements(np.bartlett)
def bartlett(M: Any) -> Any:
    return _window(M, lambda t: 1 - abs(t))


@implements(np.blackman)
def blackman(M: Any) -> Any:
    return _window(M, lambda t: 0.42 + 0.5 * np.cos(np.pi * t) + 0.08 * np.cos(2 * np.pi * t))


@implements(np.hamming)
def hamming(M: Any) -> Any:
    return _window(M, lambda t: 0.54 + 0.46 * np.cos(np.pi * t))


@implements(np.hanning)
def hanning(M: Any) -> Any:
    return _window(M, lambda t: 0.5 + 0.5 * np.cos(np.pi * t))


@implements(np.kaiser)
def kaiser(M: Any, beta: Any) -> Any:
    beta = as_array(beta, FLOAT64)
    return _window(M, lambda t: i0(beta * np.sqrt(clip(1 - t * t, 0))) / i0(beta))
