"""Fourier transforms of rows, by passes back and forth between two buffers.

In the buffers the real and imaginary parts lie apart. A real signal of even length is taken as a
complex one of half the length. A known length with only small factors has constant tables. Any
other is planned as the call begins, and goes through Bluestein's convolution if it has to.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from treadle.backends.cpu.kernels import butterflies, vectors
from treadle.backends.cpu.kernels.butterflies import Complex, Planes, known_roots
from treadle.backends.cpu.kernels.context import CpuContext
from treadle.graph import sizes
from treadle.graph.dtypes import FLOAT64, INT32, INT64, Array, DType
from treadle.graph.sizes import Size
from treadle.loops import code
from treadle.loops.code import Operand, Reg
from treadle.lower.memory import Ref

WORK = 64  # For each element.
_SHORTEST = 16  # Anything shorter would not fill a vector.
_LONGEST_PRODUCT = 66
_ODD_RADICES = (13, 11, 7, 5, 3)
_MARGIN = 14 * 16  # A vector more than a pass may overrun by.


def _is_smooth(n: int) -> bool:
    return pow(2 * math.prod(_ODD_RADICES), n.bit_length(), n) == 0


def is_quickest(length: int, real: bool) -> bool:
    """Whether these passes are, for a known length. A short transform is one or two products."""
    return length >= _SHORTEST * (1 + real) and (length > _LONGEST_PRODUCT or _is_smooth(length))


def _either(condition: Reg, yes: Callable[[], object], no: Callable[[], object] = tuple) -> None:
    if condition.constant is not None:
        (yes if condition.constant else no)()
        return
    with code.when(condition):
        yes()
    with code.otherwise():
        no()


def _each(count: Reg, lanes: int, body: Callable[[Reg, int], None]) -> None:
    """In vectors, and what is left singly."""
    whole = count - count % lanes
    with code.loop(0, whole, lanes) as at:
        body(at, lanes)
    if whole.constant is None or whole is not count:
        with code.loop(whole, count) as at:
            body(at, 1)


def _zero(planes: Sequence[Reg], start: Operand, count: Operand) -> None:
    for x in planes:
        code.call("memset", x.type, x + start, code.const(0, INT32), count * x.dtype.itemsize)


class _Plan:
    """The passes for `count` complex numbers, and their tables, which all threads share."""

    def __init__(self, context: CpuContext, dtype: DType, count: int) -> None:
        self.context, self.dtype, self.lanes = context, dtype, context.machine.lanes(dtype)
        self.count = self.length = code.const(count)
        # Those that leave the runs whole vectors come first.
        self.radices = list(
            dict.fromkeys([context.machine.vector_registers // 4, 4, *_ODD_RADICES, 2])
        )

    def planes(self, number: int) -> tuple[list[Planes], Ref]:
        """New buffers of the passes' length, which lie apart in the cache's sets."""
        size = (self.length + _MARGIN) / 32 * 32 + 48
        memory = self.context.allocate(
            self.dtype, (2 * number, self.context.symbol(size, 0)), heap=True
        )
        starts = [self.context.address(memory) + size * k for k in range(2 * number)]
        fuses = self.context.fuses_sums
        return [Planes(a, b, fuses) for a, b in zip(starts[::2], starts[1::2])], memory

    def _table(self, key: object, numbers: Array) -> Planes:
        table = np.zeros((2, -(-numbers.size // 16) * 16 + 16), self.dtype)
        table[:, : numbers.size] = numbers.real.ravel(), numbers.imag.ravel()
        start = self.context.table_entry(("roots", self.dtype, key), table, self.dtype)
        return Planes(start, start + table.shape[1], self.context.fuses_sums)

    def twists(self) -> Planes:
        """Those for twice the count, up to half a turn."""
        count = self.count.constant
        return self._table(count, known_roots(np.arange(count + 1), 2 * count))

    def _pass(
        self, radix: int, lanes: int, kind: str, planes: Sequence[Planes], *counts: Reg
    ) -> None:
        self.context.call(
            f"fourier_{kind}_{radix}_{self.dtype.name}x{lanes}",
            lambda name: butterflies.one_pass(
                name, self.dtype, radix, lanes, kind, planes[0].fuses
            ),
            *(pointer for x in planes for pointer in x.pointers),
            *counts,
        )
        self.context.spend(
            self.context.symbol(self.length * 8, 0), self.context.symbol(self.length * WORK, 0)
        )

    def transform(self, buffers: _Buffers, inverse: bool) -> None:
        done, left = 1, self.length.constant
        while left > 1:
            radix = next(radix for radix in self.radices if left % radix == 0)
            left //= radix
            kind = "first" if done == 1 else "last" if left == 1 else "middle"
            lanes = self.lanes if done == 1 else min(self.lanes, 1 << (done - 1).bit_length())
            steps = np.outer(np.arange(1, radix), np.arange(left))
            roots = self._table((radix, left), known_roots(steps, radix * left))
            self._pass(
                radix, lanes, kind, [*buffers.turn(inverse), roots], *map(code.const, (done, left))
            )
            done *= radix

    def release(self) -> None:
        pass


class _LatePlan(_Plan):
    """For a count that is known only at run time. The passes' `length` may be another."""

    def __init__(self, context: CpuContext, dtype: DType, count: Reg) -> None:
        super().__init__(context, dtype, 0)
        self.count, self.chosen = count, code.local(INT64, 64)
        self.is_rough = self._factorise(count)[1] > 1
        unit = code.Variable(code.const(1))
        with code.forever():  # The convolution's length is 5, 6, 7 or 8 times a power of two.
            code.break_if(unit.get() * 4 >= count)
            unit.set(unit.get() * 2)
        padded = (count * 2 + unit.get() - 2) / unit.get() * unit.get()
        self.length = code.select(self.is_rough, padded, count)
        self.passes, _ = self._factorise(self.length)
        (self.roots, self.halves, self.chirp, self.kernel), self.memory = self.planes(4)

        def write_roots(radix: Reg, done: Reg, left: Reg, table: Planes) -> None:
            with code.loop(1, radix) as k:
                self._roots(table + (k - 1) * left, left, k, 0, radix * left)

        self._each_pass(write_roots)
        with code.when(self.is_rough):
            self._prepare_convolution()

    def _factorise(self, n: Reg) -> tuple[Reg, Reg]:
        """Fills `chosen`. Returns how many radices there are, and what they leave."""
        number, left = code.Variable(code.const(0)), code.Variable(n)
        for radix in self.radices:
            with code.forever():
                code.break_if((left.get() % radix).ne(0))
                self.chosen[number.get()] = radix
                number.set(number.get() + 1)
                left.set(left.get() / radix)
        return number.get(), left.get()

    def _roots(self, target: Planes, *words: Operand) -> None:
        lanes = self.context.machine.lanes(FLOAT64)
        build = partial(butterflies.roots_writer, dtype=self.dtype, lanes=lanes)
        self.context.call(
            f"roots_{self.dtype.name}", build, *target.pointers, *map(code.integer, words)
        )

    def _each_pass(self, body: Callable[[Reg, Reg, Reg, Planes], None]) -> None:
        done, left = code.Variable(code.const(1)), code.Variable(self.length)
        with code.loop(0, self.passes) as k:
            radix, before = self.chosen[k], left.get()
            left.set(before / radix)
            body(radix, done.get(), left.get(), self.roots + (self.length - before))
            done.set(done.get() * radix)

    def _passes(self, buffers: _Buffers, inverse: bool) -> None:
        def run(chosen: Reg, done: Reg, left: Reg, roots: Planes) -> None:
            planes = [*buffers.turn(inverse), roots]
            for radix in self.radices:
                first, middle = (
                    partial(self._pass, radix, self.lanes, kind, planes, done, left)
                    for kind in ("first", "middle")
                )
                with code.when(chosen.eq(radix)):
                    _either(done.eq(1), first, middle) if radix % 4 == 0 else middle()

        self._each_pass(run)

    def _prepare_convolution(self) -> None:
        count, length, buffers = self.count, self.length, _Buffers(self)
        self._roots(self.chirp, count, 0, 1, count * 2)
        # Dividing by the length now keeps the second transform from overflowing.
        held, scale = buffers.held, 1 / code.cast(length, self.dtype)
        _zero(held.pointers, 0, length)
        with code.loop(0, count) as k:
            for place in (k, code.select(k > 0, length - k, 0)):
                held.store(place, self.chirp.mirrored(k, 1) * scale)
        self._passes(buffers, inverse=False)
        with code.loop(0, length, self.lanes) as at:
            self.kernel.store(at, buffers.held.load(at, self.lanes))
        buffers.release()

    def twists(self) -> Planes:
        self._roots(self.halves, self.count + 1, 1, 0, self.count * 2)
        return self.halves

    def transform(self, buffers: _Buffers, inverse: bool) -> None:
        def multiply(table: Planes, count: Reg) -> Planes:
            held = buffers.held.swapped() if inverse else buffers.held
            _each(
                count,
                self.lanes,
                lambda at, n: held.store(at, held.load(at, n) * table.load(at, n)),
            )
            return held

        with code.when(self.is_rough):
            _zero(multiply(self.chirp, self.count).pointers, self.count, self.length - self.count)
        self._passes(buffers, inverse)
        with code.when(self.is_rough):
            multiply(self.kernel, self.length)
            self._passes(buffers, not inverse)
            multiply(self.chirp, self.count)

    def release(self) -> None:
        self.context.release(self.memory.memory)


class _Buffers:
    """One thread's. One is `held`, and the other `free`."""

    def __init__(self, plan: _Plan) -> None:
        self.context = plan.context
        (self.first, second), self.memory = plan.planes(2)
        # What was left in the margins might be subnormal, and slow to compute with.
        _zero([*self.first.pointers, *second.pointers], plan.length, _MARGIN)
        self.apart = self.context.size(2 * self.memory.shape[1])
        self.offset = code.Variable(code.const(0))

    @property
    def held(self) -> Planes:
        return self.first + self.offset.get()

    def turn(self, swapped: bool = False) -> list[Planes]:
        """The target and the source of a pass, after which the target is held."""
        source = self.held
        self.offset.set(self.apart - self.offset.get())
        return [x.swapped() if swapped else x for x in (self.held, source)]

    def release(self) -> None:
        self.context.release(self.memory.memory)


class _Row:
    """Getting one row into the buffers, and its transform out of them."""

    def __init__(self, plan: _Plan, buffers: _Buffers, source: Reg, target: Reg) -> None:
        self.buffers, self.source, self.target = buffers, source, target
        self.count, self.lanes = plan.count, plan.lanes

    def read(self, count: Reg) -> None:
        def step(at: Reg, lanes: int) -> None:
            low, high = (code.load(self.source + (at * 2 + k), lanes) for k in (0, lanes))
            for k, plane in enumerate(held.pointers):
                code.store(plane + at, code.shuffle(low, high, range(k, 2 * lanes, 2)))

        held = self.buffers.held
        _each(count, self.lanes, step)

    def write(self, count: Reg, twists: Planes | None = None) -> None:
        def step(at: Reg, lanes: int) -> None:
            x = self._twisted(held, twists, at, lanes, False) if twists else held.load(at, lanes)
            vectors.store_interleaved(self.target + at * 2, [x.real, x.imag])

        held = self.buffers.held
        if twists:
            held.store(self.count, held.load(0, 1))
        _each(count, self.lanes, step)

    def _twisted(self, x: Planes, twists: Planes, at: Reg, lanes: int, inverse: bool) -> Complex:
        """Between the transform of a real signal, and that of its pairs as complex numbers."""
        own, other = x.load(at, lanes), x.mirrored(self.count - at, lanes)
        if inverse:
            return own + other + (own - other) * twists.swapped().load(at, lanes)
        own, other = own * 0.5, other * 0.5
        return own + other + (own - other) * twists.load(at, lanes).turned()

    def read_half(self, twists: Planes) -> None:
        self.read(self.count + 1)
        free, held = self.buffers.turn()
        held.imag[0] = held.imag[self.count] = 0
        _each(
            self.count,
            self.lanes,
            lambda at, n: free.store(at, self._twisted(held, twists, at, n, True)),
        )

    def read_odd_half(self) -> None:
        half, held = self.count / 2, self.buffers.held
        self.read(half + 1)
        held.imag[0] = 0
        _each(
            half, self.lanes, lambda at, n: held.store(half + 1 + at, held.mirrored(half - at, n))
        )

    def read_real(self) -> None:
        _zero([self.buffers.held.imag], 0, self.count)
        self._copy(self.buffers.held.real, self.source)

    def write_real(self) -> None:
        self._copy(self.target, self.buffers.held.real)

    def _copy(self, target: Reg, source: Reg) -> None:
        code.call("memcpy", target.type, target, source, self.count * target.dtype.itemsize)


@dataclass(frozen=True)
class Fourier:
    """Transforms with no scaling. If `real`, the signal is, and the spectrum is its first half."""

    inverse: bool
    real: bool

    def __call__(self, context: CpuContext, outputs: Sequence[Ref], inputs: Sequence[Ref]) -> None:
        (result,), (given,) = outputs, inputs
        signal, spectrum = (result, given) if self.inverse else (given, result)
        axis = len(spectrum.shape) - 2
        rows, length = sizes.product(spectrum.shape[:axis]), signal.shape[axis]
        write = partial(self._write, context, given, result, rows, length)
        _either((context.size(rows * length)) > 0, write)

    def _write(
        self, context: CpuContext, given: Ref, result: Ref, rows: Size, length: Size
    ) -> None:
        dtype, n = context.address(given).dtype, context.size(length)
        is_even = (n % 2).eq(0)
        count = code.select(is_even, n / 2, n) if self.real else n
        is_known = count.constant is not None and _is_smooth(count.constant)
        plan = (
            _Plan(context, dtype, count.constant) if is_known else _LatePlan(context, dtype, count)
        )
        twists = plan.twists() if self.real else None
        steps = [(n / 2 + 1) * 2, n] if self.real else [n * 2] * 2
        steps = steps if self.inverse else steps[::-1]
        with context.shared(rows, length * WORK) as (first, stop):
            buffers = _Buffers(plan)
            with code.loop(first, stop) as k:
                ends = (
                    context.address(ref) + k * step for ref, step in zip((given, result), steps)
                )
                row = _Row(plan, buffers, *ends)
                read, write = partial(row.read, count), partial(row.write, count)
                if twists is None:
                    read()
                elif self.inverse:
                    _either(is_even, partial(row.read_half, twists), row.read_odd_half)
                else:
                    _either(is_even, read, row.read_real)
                plan.transform(buffers, self.inverse)
                if twists is None:
                    write()
                elif self.inverse:
                    _either(is_even, write, row.write_real)
                else:
                    half = partial(row.write, n / 2 + 1)
                    _either(is_even, partial(half, twists), half)
                context.spend(length * WORK, rows * length * WORK)
            buffers.release()
        plan.release()
