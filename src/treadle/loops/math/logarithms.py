"""Logarithms and inverse hyperbolic functions.

All split their argument as `2^e (1 + t)`, with `1 + t` between the square roots of 1/2 and 2, and
use `log(1 + t) = 2 atanh(s)`, where `s = t / (2 + t)`.
"""

from __future__ import annotations

import math
from fractions import Fraction

from treadle.loops import code
from treadle.loops.code import Reg, select
from treadle.loops.math.floats import (
    LN2,
    Format,
    clamp,
    exact_product,
    exact_sum,
    flip_sign,
    fma,
    polynomial,
    unless_rare,
)

_LN2 = math.log(2)
_LOG10_OF_2 = Fraction("0.3010299956639811952137388947244930267681898814621")


def _split_normal(x: Reg) -> tuple[Reg, Reg]:
    """`1 + t` and `e`, for a positive normal number."""
    f = Format(x)
    start = f.bits(math.sqrt(0.5))
    above = f.bits(x) - start
    mantissa = f.from_bits((above & (2**f.fraction_bits - 1)) + start)
    if f.fraction_bits == 23 or f.lanes == 1:
        return mantissa, code.cast(code.bitcast(above, f.signed) >> f.fraction_bits, f.dtype)
    # Few processors can convert a vector of 64-bit integers.
    biased = (above + f.bits(1.0)) >> f.fraction_bits
    return mantissa, f.from_bits(biased | f.bits(f.rounder)) - (f.rounder + f.bias)


def _split_any(x: Reg) -> tuple[Reg, Reg]:
    """`t` and `e` for any number. Where the logarithm is not finite, `e` is the logarithm."""
    tiny, root = x < 1, code.apply("sqrt", x)  # The root is NaN or infinite with the logarithm.
    mantissa, e = _split_normal(x * select(tiny, Format(x).constant(2.0**60), 1))
    e = select(root < 2.0 ** Format(x).bias, select(tiny, e - 60, e), root)
    return mantissa - 1, select(x.eq(0), -math.inf, e)


def _outside(x: Reg, low: float, high: float) -> Reg:
    """Whether x is not in `[low, high)`, for positive bounds, in one comparison of integers."""
    f = Format(x)
    # Moving `low` to the least integer makes it a signed comparison, which all processors have.
    shift: int = f.bits(-0.0).constant - f.bits(low).constant
    last: int = f.bits(high).constant - 1 + shift - 2 ** (8 * f.dtype.itemsize)
    return code.bitcast(f.bits(x) + shift, f.signed) > last


def _split(x: Reg) -> list[Reg]:
    mantissa, e = _split_normal(x)
    rare = _outside(x, 2.0 ** (1 - Format(x).bias), math.inf)
    return unless_rare(rare, (mantissa - 1, e), lambda: _split_any(x))


def _near_zero(t: Reg, name: str = "log1p") -> Reg:
    """`log(1 + t)`. Written with `2 s = t - s t`, so that the division's error hardly counts."""
    s = t / (t + 2)
    square = s * s
    return fma(s, fma(square, polynomial(square, Format(t).polynomials[name]), -t), t)


def log(x: Reg) -> Reg:
    t, e = _split(x)
    return fma(e, _LN2, _near_zero(t, "log"))


def log2(x: Reg) -> Reg:
    t, e = _split(x)
    return fma(_near_zero(t), 1 / _LN2, e)


def log10(x: Reg) -> Reg:
    """Close enough that powers of ten give whole numbers."""
    t, e = _split(x)
    high, low = Format(x).pieces(_LOG10_OF_2)
    rest = clamp(e, -2000, 2000) * low  # An infinite `e` must not meet itself with the other sign.
    return fma(e, high, fma(_near_zero(t), 1 / math.log(10), rest))


def log_as_sum(x: Reg) -> tuple[Reg, Reg]:
    """`log(x)` as two floats, good to about a dozen more bits than one. For finite results."""
    f = Format(x)
    t, e = _split(x)
    divisor, divisor_low = exact_sum(2, t)
    inverse = 1 / divisor
    s = t * inverse
    s_low = fma(-s, divisor_low, fma(-s, divisor, t)) * inverse
    square, square_low = exact_product(s, s)
    cube, cube_low = exact_product(square, s)
    third, third_low = f.pieces(Fraction(1, 3))
    term, term_low = exact_product(cube, third)
    rest = fma(square, polynomial(square, f.polynomials["log_tail"]), third_low)
    low = fma(fma(square_low, s, cube_low), third, term_low)
    low = fma(cube, rest, low + fma(s_low, fma(square, square, square), s_low))
    half, lost = exact_sum(s, term)
    first, second = f.pieces(LN2)
    whole, whole_low = exact_product(e, first)
    total, total_low = exact_sum(whole, half + half)
    return exact_sum(total, fma(low + lost, 2, fma(e, second, whole_low) + total_low))


def _log1p(x: Reg, doublings: Reg | None = None) -> Reg:
    """`log((1 + x) * 2^doublings)`. `t` comes from x itself, since `1 + x` is rounded."""
    f = Format(x)
    whole = x + 1
    mantissa, e = _split_normal(whole)
    scale = f.from_bits(f.bits(mantissa) - f.bits(whole) + f.bits(1.0))
    rare = _outside(whole, 2.0**-100, 2.0**100)
    t, e = unless_rare(rare, (fma(x, scale, scale - 1), e), lambda: _split_any(whole))
    return fma(e if doublings is None else e + doublings, _LN2, _near_zero(t))


def log1p(x: Reg) -> Reg:
    return select(x.eq(0), x, _log1p(x))


def _log1p_or_huge(usual: Reg, size: Reg) -> Reg:
    """`log1p(usual)`, but `log(2 size)` where that is as good, since `usual` may overflow."""
    huge = size > 2.0**30
    return _log1p(select(huge, size - 1, usual), select(huge, Format(size).constant(1), 0))


def asinh(x: Reg) -> Reg:
    size = abs(x)
    root = code.apply("sqrt", fma(size, size, 1))
    return flip_sign(_log1p_or_huge(fma(size, size / (root + 1), size), size), x)


def acosh(x: Reg) -> Reg:
    excess = select(x < 1, math.nan, x - 1)
    return _log1p_or_huge(excess + code.apply("sqrt", fma(excess, excess, excess + excess)), x)


def atanh(x: Reg) -> Reg:
    size = code.minimum(2, abs(x))
    return flip_sign(_log1p((size + size) / (1 - size)) * 0.5, x)
