"""Fourier transforms of rows whose length is known, and has only small factors.

These are Stockham's passes, each of one radix, back and forth between two buffers in which the real
and imaginary parts lie apart. A real signal is taken as a complex one of half the length.

A pass reads and writes whole vectors. What it writes past the end of a run is overwritten by the
next run, or lands in the buffer's margin.
"""

from __future__ import annotations

import cmath
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from treadle.backends.cpu.kernels import vectors
from treadle.backends.cpu.kernels.context import CpuContext
from treadle.graph import sizes
from treadle.graph.dtypes import INT32, INT64, Array, DType
from treadle.loops import code
from treadle.loops.code import Operand, Reg
from treadle.loops.ir import Function, Type
from treadle.lower.memory import Ref

WORK = 64  # For each element.
_SHORTEST = 16  # Anything shorter would not fill a vector, and is one small product anyway.
_ODD_RADICES = (3, 5, 7, 11, 13)


def has_small_factors(n: int) -> bool:
    return n >= _SHORTEST and pow(2 * math.prod(_ODD_RADICES), n.bit_length(), n) == 0


def _radices(n: int, largest: int) -> list[int]:
    """Those that leave the runs whole vectors come first."""
    found = []
    for radix in (largest, 4, 2, *_ODD_RADICES):
        while n % radix == 0:
            found.append(radix)
            n //= radix
    return sorted(found, key=lambda radix: (radix not in (4, 8), -radix))


@dataclass(frozen=True)
class _Complex:
    real: Reg
    imag: Reg
    fuses: bool

    def _apply(self, op: str, a: Operand, b: Operand) -> Reg:
        return code.apply(op, a, b, contract=self.fuses)

    def _each(self, op: str, real: Operand, imag: Operand) -> _Complex:
        parts = self._apply(op, self.real, real), self._apply(op, self.imag, imag)
        return _Complex(*parts, self.fuses)

    def __add__(self, other: _Complex) -> _Complex:
        return self._each("add", other.real, other.imag)

    def __sub__(self, other: _Complex) -> _Complex:
        return self._each("sub", other.real, other.imag)

    def __mul__(self, other: _Complex | Operand) -> _Complex:
        if not isinstance(other, _Complex):
            return self._each("mul", other, other)
        straight, crossed = self * other.real, self * other.imag
        real = self._apply("sub", straight.real, crossed.imag)
        return _Complex(real, self._apply("add", straight.imag, crossed.real), self.fuses)

    def turned(self) -> _Complex:
        """Times -i."""
        return _Complex(self.imag, -self.real, self.fuses)


def _butterfly(xs: Sequence[_Complex]) -> list[_Complex]:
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
        odd = reduce(_Complex.__add__, (x * root.imag for x, root in zip(gaps, roots))).turned()
        ys[j], ys[-j] = even + odd, even - odd
    return ys


@dataclass(frozen=True)
class _Planes:
    """Complex numbers in memory, with their parts apart."""

    real: Reg
    imag: Reg
    fuses: bool

    def load(self, at: Operand, lanes: int) -> _Complex:
        return _Complex(*self._parts(at, 1, lanes), self.fuses)

    def mirrored(self, at: Operand, lanes: int) -> _Complex:
        """The conjugates, going backwards."""
        real, imag = self._parts(at, -1, lanes)
        return _Complex(real, -imag, self.fuses)

    def _parts(self, at: Operand, step: int, lanes: int) -> tuple[Reg, Reg]:
        real, imag = (vectors.load(x + at, code.const(step), lanes, None) for x in self.pointers)
        return real, imag

    def store(self, at: Operand, x: _Complex) -> None:
        code.store(self.real + at, x.real)
        code.store(self.imag + at, x.imag)

    @property
    def pointers(self) -> tuple[Reg, Reg]:
        return self.real, self.imag

    def swapped(self) -> _Planes:
        """Swapping the parts before and after a transform inverts it."""
        return _Planes(self.imag, self.real, self.fuses)


def _pass(name: str, dtype: DType, radix: int, lanes: int, kind: str, fuses: bool) -> Function:
    """One more digit, after those whose product is `done`, which leaves runs of that length.

    In the first pass those are single elements, so its vectors go across the runs instead.
    """
    pointers, words = [Type(dtype, 1, True)] * 6, [Type(INT64)] * 2
    with code.function(name, *pointers, *words) as (function, (*planes, done, left)):
        target, source, roots = (_Planes(a, b, fuses) for a, b in zip(planes[::2], planes[1::2]))

        def outputs(at: Reg, turns: Sequence[_Complex]) -> list[_Complex]:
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


def _roots(steps: Array, n: int) -> Array:
    """`exp(-2 pi i * steps / n)`, from angles within an eighth of a turn."""
    quarters = (8 * steps + n) // (2 * n)
    near = np.exp(-0.5j * np.pi * ((4 * steps - quarters * n) / n))
    return np.asarray(near * np.array([1, -1j, -1, 1j])[quarters % 4])


class _Transform:
    """Of `length` complex numbers, on one thread."""

    def __init__(self, context: CpuContext, dtype: DType, length: int) -> None:
        self.context, self.dtype, self.length = context, dtype, length
        self.lanes = context.machine.lanes(dtype)
        self.radices = _radices(length, context.machine.vector_registers // 4)
        margin = (self.radices[0] + 1) * self.lanes
        plane = ((length + margin) // 16 + 1 | 1) * 16  # Apart in the cache's sets.
        self.memory = context.allocate(dtype, (4, plane), heap=True)
        planes = [context.address(self.memory) + k * plane for k in range(4)]
        for x in planes:  # What was left there might be subnormal, and slow to compute with.
            code.call("memset", x.type, x + length, code.const(0, INT32), margin * dtype.itemsize)
        self.held, self.free = (
            _Planes(planes[k], planes[k + 1], context.fuses_sums) for k in (0, 2)
        )

    def _table(self, key: object, numbers: Array) -> _Planes:
        table = np.zeros((2, -(-numbers.size // 16) * 16 + 16), self.dtype)
        table[:, : numbers.size] = numbers.real.ravel(), numbers.imag.ravel()
        start = self.context.table_entry(("roots", self.dtype, key), table, self.dtype)
        return _Planes(start, start + table.shape[1], self.context.fuses_sums)

    @contextmanager
    def _each_vector(self, count: int) -> Iterator[Reg]:
        """The last one overlaps the one before."""
        with code.loop(0, count, self.lanes) as at:
            yield code.minimum(at, count - self.lanes)

    def read(self, source: Reg, count: int) -> None:
        with self._each_vector(count) as at:
            low, high = (code.load(source + (at * 2 + k), self.lanes) for k in (0, self.lanes))
            for k, plane in enumerate(self.held.pointers):
                code.store(plane + at, code.shuffle(low, high, range(k, 2 * self.lanes, 2)))

    def write(self, target: Reg) -> None:
        with self._each_vector(self.length) as at:
            x = self.held.load(at, self.lanes)
            vectors.store_interleaved(target + at * 2, [x.real, x.imag])

    def run(self, inverse: bool) -> None:
        done, fuses = 1, self.context.fuses_sums
        for radix in self.radices:
            left = self.length // done // radix
            kind = "first" if done == 1 else "last" if left == 1 else "middle"
            lanes = self.lanes if done == 1 else min(self.lanes, 1 << (done - 1).bit_length())
            steps = np.outer(np.arange(1, radix), np.arange(left))
            roots = self._table((radix, left), _roots(steps, radix * left))
            target, source = (x.swapped() if inverse else x for x in (self.free, self.held))
            self.context.call(
                f"fourier_{kind}_{radix}_{self.dtype.name}x{lanes}",
                partial(_pass, dtype=self.dtype, radix=radix, lanes=lanes, kind=kind, fuses=fuses),
                *(*target.pointers, *source.pointers, *roots.pointers),
                *map(code.const, (done, left)),
            )
            self.held, self.free, done = self.free, self.held, done * radix
            self.context.spend(self.length * 8, self.length * WORK)

    def _twisted(self, at: Reg, inverse: bool) -> _Complex:
        """Between the transform of a real signal, and that of its pairs as complex numbers."""
        numbers = -1j * _roots(np.arange(self.length + 1), 2 * self.length)
        roots = self._table((self.length, inverse), numbers.conj() if inverse else numbers)
        own, other = (
            self.held.load(at, self.lanes),
            self.held.mirrored(self.length - at, self.lanes),
        )
        if not inverse:
            own, other = own * 0.5, other * 0.5
        return own + other + (own - other) * roots.load(at, self.lanes)

    def write_half(self, target: Reg) -> None:
        self.held.store(self.length, self.held.load(0, 1))
        with self._each_vector(self.length + 1) as at:
            x = self._twisted(at, inverse=False)
            vectors.store_interleaved(target + at * 2, [x.real, x.imag])

    def read_half(self, source: Reg) -> None:
        self.read(source, self.length + 1)
        self.held.imag[0] = self.held.imag[self.length] = 0
        with self._each_vector(self.length) as at:
            self.free.store(at, self._twisted(at, inverse=True))
        self.held, self.free = self.free, self.held


@dataclass(frozen=True)
class Fourier:
    """Transforms with no scaling. If `real`, the signal is, and the spectrum is its first half."""

    length: int
    inverse: bool
    real: bool

    def __call__(self, context: CpuContext, outputs: Sequence[Ref], inputs: Sequence[Ref]) -> None:
        (result,), (given,) = outputs, inputs
        rows = sizes.product((given if self.inverse else result).shape[:-2])
        length = self.length // 2 if self.real else self.length
        halves = [self.real and self.inverse, self.real and not self.inverse]
        with context.shared(rows, length * WORK) as (first, stop):
            transform = _Transform(context, context.address(given).dtype, length)
            with code.loop(first, stop) as row:
                source, target = (
                    context.address(ref) + row * (2 * (length + is_half))
                    for ref, is_half in zip((given, result), halves)
                )
                transform.read_half(source) if halves[0] else transform.read(source, length)
                transform.run(self.inverse)
                transform.write_half(target) if halves[1] else transform.write(target)
                context.spend(length * WORK, rows * length * WORK)
            context.release(transform.memory.memory)
