"""What the math functions share: the layout of a float, polynomials, and exact arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from fractions import Fraction
from typing import TypeVar

import numpy as np

from treadle.graph.dtypes import DType
from treadle.loops import code
from treadle.loops.code import Operand, Reg
from treadle.loops.math import coefficients

T = TypeVar("T")

LN2 = Fraction("0.693147180559945309417232121458176568075500134360255254120680009")
PI = Fraction("3.141592653589793238462643383279502884197169399375105820974944592")
HAS_FMA = ContextVar("has_fma", default=True)


@contextmanager
def fusing(has_fma: bool) -> Iterator[None]:
    """Meanwhile, write the functions for a processor with or without fused multiply-add."""
    token = HAS_FMA.set(has_fma)
    try:
        yield
    finally:
        HAS_FMA.reset(token)


def fma(a: Operand, b: Operand, c: Operand) -> Reg:
    """`a * b + c`. It is rounded twice on a processor where once would take a slow call."""
    return code.fma(a, b, c) if HAS_FMA.get() else code.apply("mul", a, b) + c


class Format:
    """The floating-point type of a register."""

    def __init__(self, x: Reg) -> None:
        self.dtype, self.lanes = x.dtype, x.lanes
        self.signed: DType = np.dtype(f"i{x.dtype.itemsize}")
        self.unsigned: DType = np.dtype(f"u{x.dtype.itemsize}")
        self.fraction_bits, self.bias = self.pick((23, 127), (52, 1023))
        # Adding this rounds a small number to an integer, which the sum's low bits then hold.
        self.rounder = 1.5 * 2.0**self.fraction_bits
        self.polynomials = self.pick(coefficients.FLOAT32, coefficients.FLOAT64)

    def pick(self, single: T, double: T) -> T:
        return single if self.dtype.itemsize == 4 else double

    def constant(self, number: float) -> Reg:
        return code.const(number, self.dtype, self.lanes)

    def bits(self, x: Operand) -> Reg:
        if isinstance(x, Reg):
            return code.bitcast(x, self.unsigned)
        return code.const(np.array(x, self.dtype).view(self.unsigned), self.unsigned, self.lanes)

    def from_bits(self, bits: Reg) -> Reg:
        return code.bitcast(bits, self.dtype)

    def power_of_two(self, biased: Reg) -> Reg:
        """The float whose exponent field is the low bits of `biased`: zero for 0."""
        return self.from_bits(biased << self.fraction_bits)

    def pieces(self, exact: Fraction, count: int = 2) -> list[float]:
        """Floats that add up to a number, each making up for the rounding of those before."""
        found: list[float] = []
        for _ in range(count):
            found.append(float(self.dtype.type(float(exact - sum(map(Fraction, found))))))
        return found


def polynomial(x: Reg, terms: Sequence[float]) -> Reg:
    """The sum of `terms[k] * x ** k`. A long one runs as two chains, to halve the wait."""
    if len(terms) > 7:
        square = x * x
        rest = fma(x, _horner(square, terms[2::2]), _horner(square, terms[1::2]))
        return fma(x, rest, terms[0])
    return _horner(x, terms)


def in_pairs(x: Reg, terms: Sequence[float]) -> Reg:
    """The same by Estrin's scheme, which takes one more product and much less time to its end."""
    if len(terms) <= 6:
        return _horner(x, terms)
    square = x * x
    pairs = [_horner(x, terms[k : k + 2]) for k in range(0, len(terms), 2)]
    fours = [_horner(square, pairs[k : k + 2]) for k in range(0, len(pairs), 2)]
    return _horner(square * square, fours)


def _horner(x: Reg, terms: Sequence[Operand]) -> Reg:
    total = terms[-1] if isinstance(terms[-1], Reg) else code.const(terms[-1], x.dtype)
    for term in reversed(terms[:-1]):
        total = fma(total, x, term)
    return total


def odd_series(x: Reg, name: str) -> Reg:
    """`x + x^3 P(x^2)`, for the polynomial of this name."""
    square = x * x
    return fma(x * square, polynomial(square, Format(x).polynomials[name]), x)


def even_series(x: Reg, name: str) -> Reg:
    """`1 + x^2 P(x^2)`, for the polynomial of this name."""
    square = x * x
    return fma(square, polynomial(square, Format(x).polynomials[name]), 1)


def flip_sign(y: Reg, x: Reg) -> Reg:
    """`-y` where `x` has its sign bit set, and `y` elsewhere."""
    f = Format(x)
    return f.from_bits(f.bits(y) ^ (f.bits(x) & f.bits(-0.0)))


def clamp(x: Reg, low: float, high: float) -> Reg:
    """A NaN stays."""
    return code.minimum(high, code.maximum(low, x))


def exact_sum(large: Operand, small: Reg) -> tuple[Reg, Reg]:
    """The rounded sum, and what it lost. `large` is zero or has no lower an exponent."""
    total = large + small
    return total, (large - total) + small


def exact_product(a: Reg, b: Operand) -> tuple[Reg, Reg]:
    """The rounded product, and what it lost."""
    product = a * b
    return product, code.fma(a, b, -product)


def unless_rare(rare: Reg, usual: Sequence[Reg], mend: Callable[[], Sequence[Reg]]) -> list[Reg]:
    """`usual`, but `mend()` in the lanes of `rare`. That code runs only if there is such a lane."""
    cells = [code.Variable(x) for x in usual]
    with code.when(code.any_lane(rare), rare=True):
        for cell, old, new in zip(cells, usual, mend()):
            cell.set(code.select(rare, new, old))
    return [cell.get() for cell in cells]


def from_c_library(name: str, *operands: Reg) -> Reg:
    """The C library's function, called in a loop over the lanes so that the code stays small."""
    dtype, lanes, _ = operands[0].type
    if lanes == 1:
        return code.libm(name, *operands)
    cells = [code.local(dtype, lanes) for _ in operands]
    for cell, x in zip(cells, operands):
        code.store(cell, x)
    with code.loop(0, lanes) as lane:
        cells[0][lane] = code.libm(name, *(cell[lane] for cell in cells))
    return code.load(cells[0], lanes)
