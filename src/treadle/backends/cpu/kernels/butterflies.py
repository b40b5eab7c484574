"""The passes of a Fourier transform in Stockham's form, and the roots of unity that they need.

A pass reads and writes whole vectors. What it writes past the end of a run is overwritten by the
next run, or lands in a margin that its caller must leave.
"""

from __future__ import annotations

import cmath
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from treadle.backends.cpu.kernels import vectors
from treadle.graph.dtypes import FLOAT64, INT32, INT64, Array, DType
from treadle.loops import code
from treadle.loops.code import Operand, Reg
from treadle.loops.ir import Function, Type
from treadle.loops.math.floats import polynomial


@dataclass(frozen=True)
class Complex:
    real: Reg
    imag: Reg
    fuses: bool

    def _apply(self, op: str, a: Operand, b: Operand) -> Reg:
        return code.apply(op, a, b, contract=self.fuses)

    def _each(self, op: str, real: Operand, imag: Operand) -> Complex:
        parts = self._apply(op, self.real, real), self._apply(op, self.imag, imag)
        return Complex(*parts, self.fuses)

    def __add__(self, other: Complex) -> Complex:
        return self._each("add", other.real, other.imag)

    def __sub__(self, other: Complex) -> Complex:
        return self._each("sub", other.real, other.imag)

    def __mul__(self, other: Complex | Operand) -> Complex:
        if not isinstance(other, Complex):
            return self._each("mul", other, other)
        straight, crossed = self * other.real, self * other.imag
        real = self._apply("sub", straight.real, crossed.imag)
        return Complex(real, self._apply("add", straight.imag, crossed.real), self.fuses)

    def turned(self) -> Complex:
        """Times -i."""
        return Complex(self.imag, -self.real, self.fuses)


def _butterfly(xs: Sequence[Complex]) -> list[Complex]:
    """The transform of a few numbers: an odd count of them, or 2, 4 or 8."""
    radix, half = len(xs), len(xs) // 2
    if radix % 2 == 0:
        evens, odds = _butterfly(xs[0::2]), _butterfly(xs[1::2])
        for k, x in enumerate(odds):
            x = x.turned() if 4 * k >= radix else x
            odds[k] = (x + x.turned()) * math.sqrt(0.5) if 4 * k % radix else x
        return [a + b for a, b in zip(evens, odds)] + [a - b for a, b in zip(evens, odds)]
    sums = [xs[k] + xs[-k] for k in range(1, half + 1)]
    gaps = [xs[k] - xs[-k] for k in range(1, half + 1)]
    ys = [sum(sums, xs[0])] * radix
    for j in range(1, half + 1):
        roots = [cmath.exp(2j * math.pi * (j * k % radix) / radix) for k in range(1, half + 1)]
        even = sum((x * root.real for x, root in zip(sums, roots)), xs[0])
        odd = reduce(Complex.__add__, (x * root.imag for x, root in zip(gaps, roots))).turned()
        ys[j], ys[-j] = even + odd, even - odd
    return ys


@dataclass(frozen=True)
class Planes:
    """Complex numbers in memory, with their parts apart."""

    real: Reg
    imag: Reg
    fuses: bool

    def load(self, at: Operand, lanes: int) -> Complex:
        return Complex(*self._parts(at, 1, lanes), self.fuses)

    def mirrored(self, at: Operand, lanes: int) -> Complex:
        """The conjugates, going backwards."""
        real, imag = self._parts(at, -1, lanes)
        return Complex(real, -imag, self.fuses)

    def _parts(self, at: Operand, step: int, lanes: int) -> tuple[Reg, Reg]:
        real, imag = (vectors.load(x + at, code.const(step), lanes, None) for x in self.pointers)
        return real, imag

    def store(self, at: Operand, x: Complex) -> None:
        code.store(self.real + at, x.real)
        code.store(self.imag + at, x.imag)

    @property
    def pointers(self) -> tuple[Reg, Reg]:
        return self.real, self.imag

    def __add__(self, offset: Operand) -> Planes:
        return Planes(self.real + offset, self.imag + offset, self.fuses)

    def swapped(self) -> Planes:
        """Swapping the parts before and after a transform inverts it."""
        return Planes(self.imag, self.real, self.fuses)


def one_pass(name: str, dtype: DType, radix: int, lanes: int, kind: str, fuses: bool) -> Function:
    """One more digit, after those whose product is `done`, which leaves runs of that length.

    In the first pass those are single elements, so its vectors go across the runs instead.
    """
    pointers, words = [Type(dtype, 1, True)] * 6, [Type(INT64)] * 2
    with code.function(name, *pointers, *words) as (function, (*planes, done, left)):
        target, source, roots = (Planes(a, b, fuses) for a, b in zip(planes[::2], planes[1::2]))

        def outputs(at: Reg, turns: Sequence[Complex]) -> list[Complex]:
            ys = _butterfly([source.load(at + done * left * k, lanes) for k in range(radix)])
            return [ys[0], *(y * turn for y, turn in zip(ys[1:], turns))] if turns else ys

        with code.loop(0, left, lanes if kind == "first" else 1) as run:
            width, count = lanes if kind == "first" else 1, 0 if kind == "last" else radix - 1
            turns = [roots.load(run + left * k, width) for k in range(count)]
            if kind == "first":
                ys = outputs(run, turns)
                vectors.store_interleaved(target.real + run * radix, [y.real for y in ys])
                vectors.store_interleaved(target.imag + run * radix, [y.imag for y in ys])
            else:
                with code.loop(0, done, lanes) as step:  # The vector that may overrun goes first.
                    at = code.select(step.eq(0), (done - 1) & -lanes, step - lanes)
                    for k, y in enumerate(outputs(at + done * run, turns)):
                        target.store(at + done * (run * radix + k), y)
    return function


def known_roots(steps: Array, n: int) -> Array:
    """`exp(-2 pi i * steps / n)`, from angles within an eighth of a turn."""
    quarters = (8 * steps + n) // (2 * n)
    near = np.exp(-0.5j * np.pi * ((4 * steps - quarters * n) / n))
    return np.asarray(near * np.array([1, -1j, -1, 1j])[quarters % 4])


def roots_writer(name: str, dtype: DType, lanes: int) -> Function:
    """`(real, imag, count, a, b, n)` writes those of the steps `k * (a + b * k)`, in vectors."""
    pointer, words = Type(dtype, 1, True), [Type(INT64)] * 4
    with code.function(name, pointer, pointer, *words) as (function, (real, imag, count, *rest)):
        a, b, n = (code.cast(x, FLOAT64) for x in rest)

        def nearest(x: Reg) -> Reg:
            return x + 1.5 * 2**52 - 1.5 * 2**52

        with code.loop(0, count, lanes) as at:
            k = code.cast(code.ramp(lanes, INT32), FLOAT64) + code.cast(at, FLOAT64)
            # The factor goes in two halves, so that every product is exact.
            factor, inverse = a + b * k, 1 / n
            high = nearest(factor * 2.0**-16)
            steps = (k * high - nearest(k * high * inverse) * n) * 2.0**16
            steps = (steps + k * (factor - high * 2.0**16)) * 4
            quarters = nearest(steps * inverse)
            angle = (steps - quarters * n) / n * (-math.pi / 2)
            terms = [(-1) ** (j // 2) / math.factorial(j) for j in range(18)]
            x, y = (polynomial(angle * angle, terms[j::2]) for j in (0, 1))
            y, bits = y * angle, code.bitcast(quarters + 1.5 * 2**52, INT64)
            is_odd, is_behind = ((bits & bit).ne(0) for bit in (1, 2))
            for target, part in (
                (real, code.select(is_odd, y, x)),
                (imag, code.select(is_odd, -x, y)),
            ):
                code.store(target + at, code.cast(code.select(is_behind, -part, part), dtype))
    return function
