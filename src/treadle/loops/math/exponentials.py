"""Exponentials and hyperbolic functions. All split x as `n ln(2) + r`."""

from __future__ import annotations

import math
from fractions import Fraction

from treadle.loops import code
from treadle.loops.code import Reg, maximum, minimum, select
from treadle.loops.math.floats import (
    HAS_FMA,
    LN2,
    Format,
    clamp,
    even_series,
    exact_sum,
    flip_sign,
    fma,
    in_pairs,
    odd_series,
    polynomial,
)

_LN2 = math.log(2)


def _nearest(x: Reg, scale: float, offset: int) -> tuple[Reg, Reg]:
    """The integer n nearest to `x * scale`, and a word whose low bits are `n + offset`."""
    f = Format(x)
    rounder = f.rounder + offset
    shifted = x + rounder if scale == 1 else fma(x, scale, rounder)
    return shifted - rounder, f.bits(shifted)


def _remainder(x: Reg, n: Reg) -> Reg:
    f = Format(x)
    high, low = f.pieces(-LN2)
    if not HAS_FMA.get():  # With fewer bits, its product with n is exact.
        high = math.ldexp(round(math.ldexp(high, f.fraction_bits - 11)), 11 - f.fraction_bits)
        low = float(-LN2 - Fraction(high))
    return fma(n, low, fma(n, high, x))


def _near_one(r: Reg, name: str, scale: float) -> Reg:
    """`scale * (1 + r P(r))`. The scale, a power of two, goes into the coefficients."""
    return fma(r, in_pairs(r, [scale * c for c in Format(r).polynomials[name]]), scale)


class _FullRange:
    """Multiplying by 2^n, for any n from a result of zero to one of infinity.

    No float holds that range, so it takes two factors. They are biased to be exactly zero at the
    bottom, since arithmetic that underflows is slow on some processors and `exp(-inf)` is common.
    """

    def __init__(self, f: Format) -> None:
        self.f = f
        self.lowest, self.highest = -(f.bias + f.fraction_bits + 1), f.bias + 2
        self.offset = 1 - self.lowest
        self.scale = 2.0 ** (2 * f.bias - self.offset)  # What the caller must multiply by.

    def apply(self, scaled: Reg, word: Reg) -> Reg:
        half = word >> 1
        return scaled * self.f.power_of_two(half) * self.f.power_of_two(word - half)


def _exp_alone(x: Reg) -> Reg:
    """The same bits as in a vector, sooner: a single number is likely a link of a chain.

    The ends of the range are dealt with out of line, and 2^n goes into the last step.
    """
    f, span = Format(x), _FullRange(Format(x))
    is_far, shift = abs(x) > f.pick(50, 550), f.pick(80, 800)
    near, bias = code.Variable(x), code.Variable(code.const(f.bias, f.unsigned))
    with code.when(is_far, rare=True):
        near.set(clamp(x, span.lowest * _LN2, span.highest * _LN2))
        bias.set(select(x < 0, bias.get() + shift, f.bias - shift))
    n, word = _nearest(near.get(), 1 / _LN2, 0)
    r, power = _remainder(near.get(), n), f.power_of_two(word + bias.get())
    result = code.Variable(fma(r * power, in_pairs(r, f.polynomials["exp"]), power))
    with code.when(is_far, rare=True):
        result.set(result.get() * select(x < 0, f.constant(2.0**-shift), 2.0**shift))
    return result.get()


def exp(x: Reg) -> Reg:
    if x.lanes == 1:
        return _exp_alone(x)
    span = _FullRange(Format(x))
    x = clamp(x, span.lowest * _LN2, span.highest * _LN2)
    n, word = _nearest(x, 1 / _LN2, span.offset)
    return span.apply(_near_one(_remainder(x, n), "exp", span.scale), word)


def exp2(x: Reg) -> Reg:
    span = _FullRange(Format(x))
    x = clamp(x, span.lowest, span.highest)
    n, word = _nearest(x, 1, span.offset)
    return span.apply(_near_one(x - n, "exp2", span.scale), word)


def exp_nonpositive(x: Reg) -> Reg:
    """The same bits as `exp`, for x at most zero or NaN. One factor covers that range."""
    f = Format(x)
    lowest = _FullRange(f).lowest
    x = maximum(lowest * _LN2, x)
    n, word = _nearest(x, 1 / _LN2, -lowest)
    return _near_one(_remainder(x, n), "exp", 2.0 ** (f.bias + lowest)) * f.power_of_two(word)


def exp_of_sum(high: Reg, low: Reg) -> Reg:
    """`exp(high + low)` for a tiny `low`, so closely that a result that is a float is exact."""
    f = Format(high)
    span = _FullRange(f)
    x = clamp(high, span.lowest * _LN2, span.highest * _LN2)
    n, word = _nearest(x, 1 / _LN2, span.offset)
    first, second = f.pieces(-LN2)
    r, low = fma(n, first, x), fma(n, second, select(x.eq(high), low, 0))
    head, tail = exact_sum(1, r)
    tail = fma(r * r, polynomial(r, f.polynomials["expm1"]), tail)
    return span.apply((head + fma(low, head + tail, tail)) * span.scale, word)


def sigmoid(x: Reg) -> Reg:
    """`1 / (1 + exp(-x))`. The one hides a small exponential, so one factor covers the rest."""
    f = Format(x)
    x = clamp(x, -(f.bias + 1.25) * _LN2, 50)
    n, word = _nearest(x, -1 / _LN2, f.bias - 1)
    return 1 / fma(_near_one(-_remainder(x, -n), "exp", 2), f.power_of_two(word), 1)


def expm1(x: Reg) -> Reg:
    f = Format(x)
    bounded = clamp(x, -50, (f.bias + 1.25) * _LN2)
    n, word = _nearest(bounded, 1 / _LN2, f.bias - 1)
    r, half = _remainder(bounded, n), f.power_of_two(word)
    small = fma(r * r, polynomial(r, f.polynomials["expm1"]), r)
    return _doubled(fma(half, small, half - 0.5), x)


def _doubled(half: Reg, x: Reg) -> Reg:
    """For a function that is `x` near zero, where halving would lose a subnormal's last bit."""
    return select(abs(x) < 2.0**-60, x, half + half)


def tanh(x: Reg) -> Reg:
    """The addition formula, given `tanh(n ln(2) / 2) = (2^n - 1) / (2^n + 1)`."""
    f = Format(x)
    size = minimum(20, abs(x))
    n, word = _nearest(size, 2 / _LN2, f.bias - 1)
    r = fma(n, -_LN2 / 2, size)  # The constant's error grows with n, and its effect shrinks faster.
    r_coth_r = even_series(r, "coth")
    weight, both = f.power_of_two(word) - 0.5, r_coth_r + r
    return flip_sign(fma(weight, both, r) / fma(weight, both, r_coth_r), x)


def _half_hyperbolic(x: Reg, sign: int) -> Reg:
    """`(exp(|x|) + sign * exp(-|x|)) / 4`, by the addition formula."""
    f = Format(x)
    size = minimum((f.bias + 2.25) * _LN2, abs(x))
    n, word = _nearest(size, 1 / _LN2, f.bias - 2)
    r, up = _remainder(size, n), f.power_of_two(word)
    down = f.from_bits(f.bits(0.25) * 2 - f.bits(minimum(2.0**60, up)))
    main, cross = (up + down, up - down)[::sign]
    rest = r * r * polynomial(r * r, f.polynomials["cosh"])
    return main + fma(cross, odd_series(r, "sinh"), main * rest)


def sinh(x: Reg) -> Reg:
    return _doubled(flip_sign(_half_hyperbolic(x, -1), x), x)


def cosh(x: Reg) -> Reg:
    return _half_hyperbolic(x, 1) * 2
