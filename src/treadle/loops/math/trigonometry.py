"""Trigonometric functions and their inverses."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from treadle.loops import code
from treadle.loops.code import Reg, select
from treadle.loops.math.floats import (
    PI,
    Format,
    even_series,
    flip_sign,
    fma,
    from_c_library,
    odd_series,
    polynomial,
    unless_rare,
)


def _by_quadrant(name: str, x: Reg, finish: Callable[[Reg, Reg, Reg], Reg]) -> Reg:
    """`finish(sin(r), cos(r), word)`, where `|x| = n pi / 2 + r` and the word's low bits are n.

    Three floats hold enough of pi for all but huge arguments, which go to the C library.
    """
    f = Format(x)
    shifted = fma(abs(x), 2 / math.pi, f.rounder)
    n, (first, second, third) = shifted - f.rounder, f.pieces(-PI / 2, 3)
    r = fma(n, second, fma(n, first, abs(x)))
    # The last piece joins the sine's small terms, which saves rounding r again.
    sine = r + fma(r * (r * r), polynomial(r * r, f.polynomials["sin"]), n * third)
    usual = finish(sine, even_series(r, "cos"), f.bits(shifted))
    huge = abs(x) > f.pick(2.0**17, 2.0**40)
    return unless_rare(huge, [usual], lambda: [from_c_library(name, x)])[0]


def _bit_as_sign(word: Reg, bit: int, like: Reg) -> Reg:
    return Format(like).from_bits(word << (8 * word.dtype.itemsize - 1 - bit))


def _is_negative(x: Reg) -> Reg:
    """True of -0.0 too."""
    return code.bitcast(x, Format(x).signed) < 0


def _turned(sine: Reg, cosine: Reg, word: Reg) -> Reg:
    """The sine, after as many quarter turns as the word says."""
    size = select(_is_negative(_bit_as_sign(word, 0, sine)), cosine, sine)
    return flip_sign(size, _bit_as_sign(word, 1, sine))


def _sooner_if_small(x: Reg, small: Callable[[], Reg], general: Callable[[], Reg]) -> Reg:
    """A single number is likely a link of a chain. In the first quadrant it needs no reducing."""
    if x.lanes > 1:
        return general()
    result = code.Variable(x)
    with code.when(abs(x) < 0.78):
        result.set(small())
    with code.otherwise():
        result.set(general())
    return result.get()


def sin(x: Reg) -> Reg:
    def small() -> Reg:
        rest = x * (x * x) * polynomial(x * x, Format(x).polynomials["sin"])
        return code.apply("copysign", x + rest, x)

    def finish(sine: Reg, cosine: Reg, word: Reg) -> Reg:
        return flip_sign(_turned(sine, cosine, word), x)

    return _sooner_if_small(x, small, lambda: _by_quadrant("sin", x, finish))


def cos(x: Reg) -> Reg:
    def finish(sine: Reg, cosine: Reg, word: Reg) -> Reg:
        return _turned(sine, cosine, word + 1)

    small = partial(even_series, x, "cos")
    return _sooner_if_small(x, small, lambda: _by_quadrant("cos", x, finish))


def tan(x: Reg) -> Reg:
    def finish(sine: Reg, cosine: Reg, word: Reg) -> Reg:
        odd = _is_negative(_bit_as_sign(word, 0, x))
        return flip_sign(select(odd, -cosine, sine) / select(odd, sine, cosine), x)

    return _by_quadrant("tan", x, finish)


def _angle(y: Reg, x: Reg) -> Reg:
    """The angle of a point in the first quadrant, from the nearest of an axis and the diagonal."""
    f = Format(x)
    flat, steep = y + y <= x, x + x < y
    top = select(flat, y, select(steep, -x, y - x))
    bottom = select(flat, x, select(steep, y, y + x))
    eighths = select(flat, 0, select(steep, f.constant(2), 1))
    return fma(eighths, math.pi / 4, odd_series(top / bottom, "atan"))


def atan(x: Reg) -> Reg:
    return flip_sign(_angle(abs(x), Format(x).constant(1)), x)


def atan2(y: Reg, x: Reg) -> Reg:
    f = Format(x)
    up, across = abs(y), abs(x)

    def tamed() -> tuple[Reg, Reg]:
        """A point in the same direction that is not zero, and whose sum does not overflow."""
        infinite = up.eq(math.inf) | across.eq(math.inf)
        a, b = (select(infinite, v * 0, v) for v in (up, across))
        a, b = (select(v.eq(math.inf), 1, w * 0.25) for v, w in ((up, a), (across, b)))
        return a, select((up + across).eq(0), 1, b)

    total = up + across
    angle = _angle(*unless_rare(total.eq(0) | (total > 2.0 ** (f.bias - 1)), (up, across), tamed))
    return flip_sign(select(_is_negative(x), math.pi - angle, angle), y)


def _arcsine(x: Reg) -> tuple[Reg, Reg]:
    """Whether |x| is over a half; and half of `acos(|x|)` if so, or else `asin(|x|)`."""
    size = abs(x)
    far = size > 0.5
    return far, odd_series(select(far, code.apply("sqrt", fma(size, -0.5, 0.5)), size), "asin")


def asin(x: Reg) -> Reg:
    far, angle = _arcsine(x)
    return flip_sign(select(far, fma(angle, -2, math.pi / 2), angle), x)


def acos(x: Reg) -> Reg:
    far, angle = _arcsine(x)
    from_end = select(x < 0, fma(angle, -2, math.pi), angle + angle)
    return select(far, from_end, math.pi / 2 - flip_sign(angle, x))
