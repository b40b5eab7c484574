"""Polynomials, as vectors of coefficients with the highest power first."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from treadle.graph import ops, sizes
from treadle.graph.dtypes import FLOAT64, INT64, kind
from treadle.graph.ir import Value
from treadle.graph.sizes import Size
from treadle.graph.window import Window
from treadle.library.algebra.signals import convolve
from treadle.library.arguments import (
    as_array,
    as_inexact,
    as_sequence,
    as_vector,
    common_type,
    float_info,
    long_enough,
    refuse,
    require_at_least,
    with_shape,
)
from treadle.library.arranging.shapes import concatenate
from treadle.library.creating.creation import arange, zeros
from treadle.library.registry import implements, unsupported
from treadle.library.summaries.reductions import running
from treadle.tracing.operands import (
    broadcast_shapes,
    length_of,
    lift,
    size_of,
    value_of,
)
from treadle.tracing.tracer import python_int, wrap


@implements(np.polyval)
def polyval(p: Any, x: Any) -> Any:
    dtype = common_type(p, x)
    coefficients, points = as_array(p, dtype), as_array(x, dtype)
    if not coefficients.ndim:
        refuse("the coefficients of a polynomial need an axis")

    def step(index: Size, total: list[Value]) -> list[Value]:
        return [value_of(wrap(total[0]) * points + wrap(ops.pick(coefficients.value, 0, index)))]

    count = coefficients.dims[0]
    total = [ops.full(broadcast_shapes(coefficients.dims[1:], points.dims), 0, dtype)]
    if not isinstance(count, int) or count > 32:
        return wrap(ops.loop(count, total, step)[0])
    for index in range(count):  # Written out, so that it fuses into one pass.
        total = step(index, total)
    return wrap(total[0])


def _aligned(a1: Any, a2: Any) -> list[Any]:
    """Two polynomials with leading zeros up to one length."""
    pair = [as_vector(x, "a polynomial") for x in (a1, a2)]
    length = sizes.maximum(pair[0].dims[0], pair[1].dims[0])
    return [concatenate([wrap(ops.full([length - x.dims[0]], 0, x.dtype)), x]) for x in pair]


@implements(np.polyadd)
def polyadd(a1: Any, a2: Any) -> Any:
    return np.add(*_aligned(a1, a2))


@implements(np.polysub)
def polysub(a1: Any, a2: Any) -> Any:
    return np.subtract(*_aligned(a1, a2))


def _without_leading(p: Any, is_zero: Any) -> Any:
    """A polynomial without its leading zeros. It keeps one coefficient at least."""
    (length,) = p.dims
    first = size_of(arange(p.shape[0]).min(where=~is_zero, initial=p.shape[0]))
    kept = sizes.maximum(length - first, 1)
    return wrap(ops.narrow(concatenate([zeros(1, p.dtype), p]).value, 0, length + 1 - kept, kept))


@implements(np.polymul)
def polymul(a1: Any, a2: Any) -> Any:
    pair = [as_vector(x, "a polynomial") for x in (a1, a2)]
    return convolve(*(_without_leading(p, p == 0) for p in pair))


@implements(np.polydiv)
def polydiv(u: Any, v: Any) -> Any:
    dtype = common_type(as_inexact(u), as_inexact(v))
    dividend, divisor = (as_vector(x, "a polynomial", dtype).value for x in (u, v))
    dividend, divisor = (long_enough(x, 0, 1, "a polynomial is empty") for x in (dividend, divisor))
    scale = ops.div(1, ops.pick(divisor, 0, 0))

    def step(index: Size, rest: list[Value]) -> list[Value]:
        factor = ops.mul(scale, ops.pick(rest[0], 0, index))
        window = Window.whole(dividend.shape).slice(0, index, divisor.shape[0])
        return [ops.update(rest[0], ops.neg(ops.mul(factor, divisor)), window, "add"), factor]

    count = sizes.positive(dividend.shape[0] - divisor.shape[0] + 1)
    rest, quotient = ops.loop(count, [dividend], step)
    quotient = ops.concat([quotient, ops.full([sizes.positive(1 - count)], 0, dtype)], 0)
    remainder: Any = wrap(rest)
    return wrap(quotient), _without_leading(remainder, abs(remainder) <= 1e-8)


def _order(m: Any) -> range:
    if operator.index(m) < 0:
        refuse("the order of a derivative or an integral must not be negative", ValueError)
    return range(m)


@implements(np.polyder)
def polyder(p: Any, m: Any = 1) -> Any:
    x = as_vector(p, "a polynomial")
    for _ in _order(m):
        count = sizes.positive(x.dims[0] - 1)
        x = np.multiply(wrap(ops.narrow(x.value, 0, 0, count)), arange(python_int(count), 0, -1))
    return x


@implements(np.polyint)
def polyint(p: Any, m: Any = 1, k: Any = None) -> Any:
    x, steps = as_vector(p, "a polynomial"), _order(m)
    constants = as_sequence(0.0 if k is None else k)
    if 1 != len(constants) < len(steps):
        refuse("k must be a scalar, or have a constant for each integration", ValueError)
    for step in steps:
        powers = arange(x.shape[0], 0, -1)
        x = concatenate([x / powers, as_array(constants[step % len(constants)])], None)
    return x


@implements(np.poly)
def poly(seq_of_zeros: Any) -> Any:
    if lift(seq_of_zeros).ndim > 1 or kind(lift(seq_of_zeros).dtype) == "c":
        unsupported("numpy.poly of a matrix or of complex roots, whose type depends on the data,")
    roots = as_vector(seq_of_zeros, "the roots")
    roots = value_of(roots, roots.dtype if roots.dtype == np.float32 else FLOAT64)
    (count,) = roots.shape

    def step(index: Size, p: list[Value]) -> list[Value]:
        lower = ops.mul(ops.narrow(p[0], 0, 0, count), ops.pick(roots, 0, index))
        lower = ops.select(ops.le(ops.iota([count]), ops.size_value(index)), lower, 0)
        tail = Window.whole(p[0].shape).slice(0, 1, count)
        return [ops.update(p[0], ops.neg(lower), tail, "add")]

    one = ops.cast(ops.eq(ops.iota([count + 1]), 0), dtype=roots.dtype)
    return wrap(ops.loop(count, [one], step)[0])


@implements(np.vander)
def vander(x: Any, N: Any = None, increasing: bool = False) -> Any:
    if lift(x).ndim != 1:
        refuse("vander needs an array of one axis")
    points = value_of(x, np.promote_types(lift(x).dtype, INT64))
    count = points.shape[0] if N is None else length_of(N)
    shape = (count, *points.shape)
    factors = ops.select(ops.eq(ops.iota(shape), 0), 1, ops.broadcast(points, shape))
    powers = wrap(running("mul", factors, 0)).T
    return (powers if increasing else powers[:, ::-1]).copy()


@implements(np.polyfit)
def polyfit(
    x: Any, y: Any, deg: Any, rcond: Any = None, full: bool = False, w: Any = None, cov: Any = False
) -> Any:
    x, y, order = as_inexact(x), as_inexact(y), operator.index(deg) + 1
    if order < 1 or x.ndim != 1 or y.ndim not in (1, 2):
        refuse("polyfit needs a degree of at least 0, a vector x, and a vector or matrix y")
    y = with_shape(y, (*x.dims, *y.dims[1:]), "x and y must be of one length")
    rcond = x.shape[0] * float(float_info(x.dtype).eps) if rcond is None else rcond
    matrix, per_row = vander(x, order), (..., *[None] * (y.ndim - 1))
    if w is not None:
        weights = as_vector(w, "w")
        matrix, y = matrix * weights[:, None], y * weights[per_row]
    scale = np.sqrt((matrix * matrix).sum(0))  # Columns of one size are better conditioned.
    matrix = matrix / scale
    solution, residuals, rank, singular = np.linalg.lstsq(matrix, y, rcond)
    coefficients = solution / scale[per_row]
    if full:
        return coefficients, residuals, rank, singular, as_array(rcond)[()]
    if not cov:
        return coefficients
    covariance = np.linalg.inv(matrix.T @ matrix) / (scale[:, None] * scale)
    if cov == "unscaled":
        return coefficients, covariance[per_row]
    message = "polyfit needs more points than coefficients to scale the covariance"
    require_at_least(x.dims[0], order + 1, message)
    misfit = (abs(matrix @ solution - y) ** 2).sum(0)
    return coefficients, covariance[per_row] * misfit / (x.shape[0] - order)
