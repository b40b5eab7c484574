"""Complex functions of real and imaginary parts, with no branches.

Infinities, NaNs, signed zeros and branch cuts follow NumPy, which mostly follows Annex G of C99.
The inverse functions are Kahan's ("Branch Cuts for Complex Elementary Functions", 1987).
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from treadle.graph import formula as f
from treadle.graph import ops
from treadle.graph.dtypes import INT32
from treadle.graph.formula import Term, copysign, is_finite, is_inf, is_nan, where
from treadle.graph.ir import Primitive

Pair: TypeAlias = tuple[Term, Term]
INF, LN2 = math.inf, math.log(2)


def _either(test: Term, a: tuple[Term | float, Term | float], b: Pair) -> Pair:
    return where(test, a[0], b[0]), where(test, a[1], b[1])


def multiply(a: Term, b: Term, c: Term, d: Term) -> Pair:
    return a * c - b * d, a * d + b * c


def divide(a: Term, b: Term, c: Term, d: Term) -> Pair:
    """Smith's method, which squares nothing and so does not overflow early."""
    flat = abs(c) >= abs(d)
    large, small = _either(flat, (c, d), (d, c))
    ratio = small / large
    scale = 1 / (large + small * ratio)
    x, y = _either(flat, (a + b * ratio, b - a * ratio), (a * ratio + b, b * ratio - a))
    return _either(c.eq(0) & d.eq(0), (a * INF, b * INF), (x * scale, y * scale))


def _rescaling(x: Term, y: Term) -> tuple[Term, Term]:
    """A power of four that keeps `hypot(x, y)` normal and finite, and its square root."""
    limits, size = np.finfo(x.dtype), f.maximum(abs(x), abs(y))
    root = where(size < 4 * float(limits.tiny), 2.0**30, x.like(1))
    root = where(size > float(limits.max) / 4, 0.5, root)
    return root * root, root


def sqrt(x: Term, y: Term) -> Pair:
    scale, root = _rescaling(x, y)
    large = f.sqrt(0.5 * (abs(x * scale) + f.hypot(x * scale, y * scale))) / root
    small = where(large.eq(0), 0, abs(y) / (2 * large))
    real, imag = _either(is_inf(y), (INF, INF), _either(x < 0, (small, large), (large, small)))
    return real, copysign(imag, y)


def _overflows(x: Term) -> Term:
    """Whether `exp(x)` may overflow, though its product with a sine may not."""
    return x > math.log(float(np.finfo(x.dtype).max)) - 1


def exp(x: Term, y: Term) -> Pair:
    first = f.exp(where(_overflows(x), 0.5 * x, x))
    second = where(_overflows(x), first, 1)
    real, imag = first * f.cos(y) * second, where(y.eq(0), y, first * f.sin(y) * second)
    edge = _either(x < 0, (0, copysign(0, y)), (x, imag))
    return _either(is_inf(x) & ~is_finite(y), edge, (real, imag))


def expm1(x: Term, y: Term) -> Pair:
    half = f.sin(0.5 * y)
    return f.expm1(x) * f.cos(y) - 2 * half * half, f.exp(x) * f.sin(y)


def _log_size(x: Term, y: Term) -> Term:
    scale, _ = _rescaling(x, y)
    shift = where(scale > 1, 60 * LN2, where(scale < 1, -2 * LN2, x.like(0)))
    return f.log(f.hypot(x * scale, y * scale)) - shift


def log(x: Term, y: Term) -> Pair:
    large, small = f.maximum(abs(x), abs(y)), f.minimum(abs(x), abs(y))
    near_one = 0.5 * f.log1p((large - 1) * (large + 1) + small * small)
    return where((large > 0.7) & (large < 2), near_one, _log_size(x, y)), f.atan2(y, x)


def _logarithm(base: float) -> Callable[[Term, Term], Pair]:
    def function(x: Term, y: Term) -> Pair:
        real, imag = log(x, y)
        return real * (1 / math.log(base)), imag * (1 / math.log(base))

    return function


def _hyperbolic(x: Term, y: Term, odd: bool) -> Pair:
    huge = _overflows(abs(x))
    root = where(huge, f.exp(0.5 * abs(x)), 1)
    even_part = where(huge, 0.5 * root, f.cosh(x))
    odd_part = where(huge, copysign(0.5 * root, x), f.sinh(x))
    first, second = (odd_part, even_part) if odd else (even_part, odd_part)
    real, imag = first * f.cos(y) * root, second * f.sin(y) * root
    real = where(is_inf(x) & ~is_finite(y), INF, real)
    if odd:
        return where(x.eq(0) & ~is_finite(y), x, real), where(y.eq(0), y, imag)
    return real, where(y.eq(0), y * copysign(1, x), where(x.eq(0) & ~is_finite(y), 0, imag))


def tanh(x: Term, y: Term) -> Pair:
    sine, cosine, odd = f.sin(y), f.cos(y), f.sinh(x)
    divisor = odd * odd + cosine * cosine
    near = odd * f.cosh(x) / divisor, sine * cosine / divisor
    far = (
        copysign(1, x),
        where(is_finite(y), 4 * sine * cosine * f.exp(-2 * abs(x)), copysign(0, y)),
    )
    real, imag = _either(is_inf(x) | ((abs(x) > 22) & is_finite(y)), far, near)
    return where(x.eq(0) & ~is_finite(y), x, real), where(y.eq(0), y, imag)


def _is_far(x: Term, y: Term) -> Term:
    """Whether 1 is lost beside the number's size."""
    limit = 1 / float(np.finfo(x.dtype).eps)
    return (abs(x) > limit) | (abs(y) > limit)


def _arcs(x: Term, y: Term) -> tuple[Term, Term, Term]:
    """The real parts of `asin` and `acos`, and the size of the imaginary part of both."""
    (a, b), (c, d) = sqrt(1 - x, -abs(y)), sqrt(1 + x, abs(y))
    far = _is_far(x, y)
    sine = f.atan2(x, where(far, abs(y), a * c - b * d))
    cosine = where(far, f.atan2(abs(y), x), 2 * f.atan2(a, c))
    size = where(far, _log_size(x, y) + LN2, f.asinh(a * d - b * c))
    return where(x.eq(0), x, sine), where(x.eq(0), math.pi / 2, cosine), size


def asin(x: Term, y: Term) -> Pair:
    real, _, size = _arcs(x, y)
    return real, copysign(size, y)


def acos(x: Term, y: Term) -> Pair:
    _, real, size = _arcs(x, y)
    return real, copysign(size, -y)


def acosh(x: Term, y: Term) -> Pair:
    _, angle, size = _arcs(x, y)
    return size, copysign(angle, y)


def atanh(x: Term, y: Term) -> Pair:
    size, gap, radius = abs(x), 1 - abs(x), f.hypot(0.5 * x, 0.5 * y)
    real = 0.25 * f.log1p(4 * size / (gap * gap + y * y))
    real = where(gap.eq(0) & (abs(y) < 1e-9), 0.5 * (LN2 - f.log(abs(y))), real)
    near = real, 0.5 * f.atan2(2 * y, gap * (1 + size) - y * y)
    real = where(is_inf(radius), 0, 0.25 * size / radius / radius)
    far = real, where(is_nan(y) | is_nan(radius), math.nan, copysign(math.pi / 2, y))
    real, imag = _either(_is_far(x, y), far, near)
    return copysign(where(x.eq(0), 0, real), x), imag


def power(x: Term, y: Term, a: Term, b: Term) -> Pair:
    """Small whole powers are products, as in NumPy, and so exact where they can be."""
    whole = b.eq(0) & f.floor(a).eq(a) & (abs(a) < 100)
    count = where(whole, abs(a), 0).cast(INT32)
    product, square = (x.like(1), x.like(0)), (x, y)
    for bit in range(7):
        # The first three powers skip the product with 1, which would turn an infinity into NaN.
        first = (a > 0) & (a < 4) & (count & (1 << bit) - 1).eq(0)
        grown = _either(first, square, multiply(*product, *square))
        product = _either((count & 1 << bit).ne(0), grown, product)
        square = multiply(*square, *square)
    product = _either(a < 0, divide(x.like(1), x.like(0), *product), product)
    result = _either(whole, product, exp(*multiply(a, b, *log(x, y))))
    of_zero = where(a > 0, x.like(0), math.nan)
    result = _either(x.eq(0) & y.eq(0), (of_zero, of_zero), result)
    return _either(a.eq(0) & b.eq(0), (1, 0), result)


def _mirrored(function: Callable[[Term, Term], Pair]) -> Callable[[Term, Term], Pair]:
    """`-i * function(i * z)`, for an odd function: sin from sinh, asinh from asin and so on."""
    return lambda x, y: function(y, x)[::-1]


def _sinh(x: Term, y: Term) -> Pair:
    return _hyperbolic(x, y, odd=True)


# Each takes the parts of every operand in turn.
FUNCTIONS: dict[Primitive, Callable[..., Pair]] = {
    ops.mul: multiply,
    ops.div: divide,
    ops.power: power,
    ops.sqrt: sqrt,
    ops.exp: exp,
    ops.exp2: lambda x, y: exp(x * LN2, y * LN2),
    ops.expm1: expm1,
    ops.log: log,
    ops.log2: _logarithm(2),
    ops.log10: _logarithm(10),
    ops.log1p: lambda x, y: (f.log(f.hypot(x + 1, y)), f.atan2(y, x + 1)),
    ops.sinh: _sinh,
    ops.cosh: lambda x, y: _hyperbolic(x, y, odd=False),
    ops.tanh: tanh,
    ops.sin: _mirrored(_sinh),
    ops.cos: lambda x, y: _hyperbolic(-y, x, odd=False),
    ops.tan: _mirrored(tanh),
    ops.asin: asin,
    ops.acos: acos,
    ops.atan: _mirrored(atanh),
    ops.asinh: _mirrored(asin),
    ops.acosh: acosh,
    ops.atanh: atanh,
    ops.MATMUL: lambda a, b, c, d: (a @ c - b @ d, a @ d + b @ c),
}
