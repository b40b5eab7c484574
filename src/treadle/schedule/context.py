"""What all parts of the scheduler share while they write one program."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from treadle.errors import Source
from treadle.graph import sizes
from treadle.graph.dtypes import FLOAT64, INT64, Array, DType
from treadle.graph.ir import Node, Value
from treadle.graph.rounding import Rounding
from treadle.graph.sizes import Compound, Expr, Shape, Size, Symbol
from treadle.loops import code, services
from treadle.loops.code import Reg
from treadle.loops.ir import Function, Machine, Type
from treadle.schedule import cost, scalar
from treadle.schedule.memory import Memory, Ref, byte_count

_STACK_BUFFER = 2048  # Arrays up to this many bytes go on the stack, and may end up in registers.
_STACK_TOTAL = 96 << 10
_MOST_PIECES = 16
_STRETCH = 2048  # The most trips of a kernel's loop that go uncounted.
RESERVE_SITE = -1


@dataclass
class KernelReport:
    """One kernel, for `explain`."""

    name: str
    kind: str
    shape: str
    sources: list[Source]
    operations: list[str]
    vector_axis: int | None = None
    threaded: bool = False
    boundary: str = ""  # Why it was not fused with the kernel that reads its results.


@dataclass(eq=False, repr=False)
class Context:
    machine: Machine
    rounding: Rounding
    table: Reg  # The addresses of `constants`.
    timers: Reg | None = None  # When profiling: the nanoseconds spent in each kernel.
    guarded: bool = False  # Whether Python maps every temporary, between guard pages.
    constants: list[Array | str] = field(default_factory=list)  # Arrays, and routines by name.
    sites: list[Node | int] = field(default_factory=list)  # Checks, callbacks and late results.
    functions: dict[str, Function] = field(default_factory=dict)
    kernels: list[KernelReport] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    scalars: dict[Any, Reg] = field(default_factory=dict)  # By value or symbol.
    refs: dict[Value, Ref] = field(default_factory=dict)
    directions: dict[Value, int] = field(default_factory=dict)  # Each loop index's step: 1 or -1.
    slot_count: int = 0
    _free_slots: list[int] = field(default_factory=list)
    _stack_bytes: int = 0
    _positions: dict[Any, int] = field(default_factory=dict)

    @property
    def fuses_sums(self) -> bool:
        """Whether a sum of products may use fused multiply-add."""
        return self.rounding > Rounding.EXACT

    @property
    def fuses_all(self) -> bool:
        """Whether an elementwise `a * b + c` may."""
        return self.rounding is Rounding.FAST

    def scalar(self, value: Value) -> Reg:
        if value.data is not None:
            return code.const(value.data[()], value.dtype)
        return self.scalars[value]

    def size(self, size: Size) -> Reg:
        if isinstance(size, int):
            return code.const(size)
        if (found := _remainder(size)) is not None:
            dividend, divisor, rest = found
            if (inner := _remainder(dividend)) is not None:  # Then LLVM sees that it is positive.
                dividend -= inner[2] // divisor * divisor
            return scalar.remainder(self.size(dividend), code.const(divisor)) + rest
        return code.integer(
            sizes.fold(
                size,
                self.scalars.__getitem__,
                lambda x: code.maximum(x, 0),
                lambda a, b: scalar.floor_divide(code.integer(a), code.integer(b)),
            )
        )

    def symbol(self, register: Reg, low: Size | None = None, high: Size | None = None) -> Size:
        """An int64 register as a size."""
        if type(register.constant) is int:
            return register.constant
        symbol = Symbol()
        symbol.low, symbol.high = low, high
        self.scalars[symbol] = register
        return symbol.expr

    def knows(self, size: Size) -> bool:
        return all(symbol in self.scalars for symbol in sizes.symbols_of([size]))

    def address(self, ref: Ref) -> Reg:
        assert ref.pointer is not None
        return ref.pointer + self.size(ref.offset)

    def words(self, ref: Ref) -> list[Reg]:
        """How Python is shown a dense array: its address, then its shape."""
        return [self.address(ref), *map(self.size, ref.shape)]

    def table_entry(self, key: Any, entry: Array | str, dtype: DType) -> Reg:
        if key not in self._positions:
            self._positions[key] = len(self.constants)
            self.constants.append(entry if isinstance(entry, str) else _laid_out(entry))
        return code.pointer_to(self.table[self._positions[key]], dtype)

    def site(self, site: Node | int) -> int:
        self.sites.append(site)
        return len(self.sites) - 1

    def allocate(self, dtype: DType, shape: Shape, *, heap: bool = False) -> Ref:
        size = byte_count(dtype, shape)
        small = isinstance(size, int) and size <= _STACK_BUFFER and not self.guarded
        if isinstance(size, int) and small and not heap and self._stack_bytes < _STACK_TOTAL:
            self._stack_bytes += size + 64
            return Ref.dense(code.local(dtype, size // dtype.itemsize), shape)
        return self.regrown(Memory(self.new_slot()), dtype, shape)

    def regrown(self, memory: Memory, dtype: DType, shape: Shape, *, keep: bool = False) -> Ref:
        """A slot's memory, with room for an array."""
        assert memory.slot is not None
        size = self.size(byte_count(dtype, shape))
        if sum(not isinstance(n, int) for n in shape) > 0:  # The product must not wrap around.
            exact = code.const(dtype.itemsize, FLOAT64)
            for n in shape:
                exact = exact * code.cast(self.size(n), FLOAT64)
            size = code.select(exact < 2.0**60, size, code.const(2**60, INT64))
        if self.guarded:
            services.call_python(RESERVE_SITE, [code.const(memory.slot), size, code.const(keep)])
            return Ref.dense(services.slot_memory(memory.slot, dtype), shape, memory)
        return Ref.dense(services.reserve(memory.slot, dtype, size, keep=keep), shape, memory)

    def new_slot(self) -> int:
        if not self._free_slots:
            self._free_slots.append(self.slot_count)
            self.slot_count += 1
        return self._free_slots.pop()

    def release(self, memory: Memory | None) -> None:
        if memory is not None and memory.slot is not None:
            self._free_slots.append(memory.slot)
            memory.slot = None

    @contextmanager
    def kernel(
        self, kind: str, shape: Shape, nodes: list[Node], boundary: str
    ) -> Iterator[KernelReport]:
        """Report the enclosed code as a kernel and, when profiling, time it."""
        number = len(self.kernels)
        sources = list({node.source: None for node in nodes if node.source is not None})
        operations = ["copy"] if kind == "copy" else [node.op.name for node in nodes]
        text = f"[{', '.join(map(repr, shape))}]"
        self.kernels.append(
            KernelReport(f"kernel{number}", kind, text, sources, operations, boundary=boundary)
        )
        start = None if self.timers is None else services.clock()
        yield self.kernels[number]
        if self.timers is not None and start is not None:
            self.timers[number] = self.timers[number] + (services.clock() - start)

    def parts(self, work: Size, most: Size) -> Reg | None:
        """How many threads to give this much work, or None if it is always too little."""
        if cost.is_at_most(work, 2 * cost.THREAD_WORK) or sizes.at_least(1, most):
            return None
        amount = self.size(cost.settled(work, self.scalars.__contains__)) / cost.THREAD_WORK
        return code.maximum(
            code.minimum(code.minimum(amount, self.size(most)), services.threads()), 1
        )

    def pieces(self, work: Size, most: Size, parts: Reg | None) -> Reg:
        """Into how many pieces to cut each thread's part, so that the threads end together."""
        if parts is None or cost.is_at_most(work, 4 * cost.PIECE_WORK) or sizes.at_least(3, most):
            return code.const(1)
        amount = self.size(cost.settled(work, self.scalars.__contains__)) / cost.PIECE_WORK
        each = code.minimum(amount, self.size(most)) / parts
        return code.maximum(code.minimum(each, _MOST_PIECES), 1)

    @contextmanager
    def cut(
        self, length: Size, step: Size, backwards: Reg | None = None
    ) -> Iterator[tuple[Size, Size]]:
        """A loop over `range(length)` in steps. Yields the start and the length of its stretch."""
        if isinstance(length, int) and sizes.at_least(step, length):
            yield 0, length
            return
        with code.loop(0, self.size(length), self.size(step)) as start:
            if backwards is not None:
                last = self.size(length - 1) / self.size(step) * self.size(step)
                start = code.select(backwards, last - start, start)
            if isinstance(length, int) and isinstance(step, int) and length % step == 0:
                yield self.symbol(start, 0), step
            else:
                rest = code.minimum(self.size(length) - start, self.size(step))
                yield self.symbol(start, 0), self.symbol(rest, 1, step)

    def spend(self, work: Size, total: Size) -> None:
        """Count some of a kernel's work towards the next look for Ctrl-C, if the total is long."""
        if not cost.is_at_most(total, services.POLL_WORK):
            services.spend(self.size(work + 8))

    @contextmanager
    def loop(self, start: Reg, stop: Reg, step: int, length: Size, each: Size) -> Iterator[Reg]:
        """A kernel's loop over at most `length` indices of `each` work, which Ctrl-C can stop."""
        if not isinstance(each, int) or cost.is_at_most(length * each, services.POLL_WORK):
            with code.loop(start, stop, step) as index:
                yield index
                self.spend(each * step, length * each)
            return
        trips = max(min(services.POLL_WORK // max(each * step, 1), _STRETCH), 1)
        with services.stretches(start, stop, trips * step, each) as (first, end):
            with code.loop(first, end, step) as index:
                yield index

    def call(self, name: str, build: Callable[[str], Function], *args: Reg) -> None:
        """Call a function that the whole program shares, writing it if it is new."""
        if name not in self.functions:
            self.functions[name] = build(name)
        code.call(name, Type(INT64), *args)

    def share(self, length: Size, part: Reg, parts: Reg, grain: int = 1) -> tuple[Size, Size]:
        """The start and length of one part of `range(length)`, cut at multiples of `grain`."""
        grains, total = self.size(sizes.ceildiv(length, grain)), self.size(length)
        start, stop = ((grains * k + (parts - 1)) / parts * grain for k in (part, part + 1))
        start = code.minimum(start, total)
        return self.symbol(start, 0), self.symbol(code.minimum(stop, total) - start, 0, length)


def _remainder(size: Size) -> tuple[Size, int, int] | None:
    """`(a, d, b)` if `size` is `a % d + b`, which sizes spell with a division."""
    for atoms, factor in size.terms if isinstance(size, Expr) else ():
        atom = atoms[0] if len(atoms) == 1 else None
        if isinstance(atom, Compound) and atom.divisor == -factor:
            rest = size - atom.operand % -factor
            if isinstance(rest, int):
                return atom.operand, -factor, rest
    return None


def aligned_empty(shape: tuple[int, ...], dtype: DType) -> Array:
    """An array that starts on a cache line."""
    size = int(np.prod(shape)) * dtype.itemsize
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)


def _laid_out(array: Array) -> Array:
    if array.flags.c_contiguous and (array.nbytes > 1 << 20 or array.ctypes.data % 64 == 0):
        return array
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy
