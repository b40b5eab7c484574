"""What a processor's kernels share: its stack, its threads, and looking out for Ctrl-C."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from treadle.backends.cpu import tuning
from treadle.graph import cost, sizes
from treadle.graph.dtypes import INT64, DType
from treadle.graph.sizes import Shape, Size
from treadle.loops import code, services
from treadle.loops.code import Reg
from treadle.loops.ir import Function, Machine, Type
from treadle.lower.context import Context
from treadle.lower.memory import Memory, Ref, byte_count


@dataclass(eq=False, repr=False, kw_only=True)
class CpuContext(Context):
    machine: Machine
    functions: dict[str, Function] = field(default_factory=dict)  # Besides `main`.
    body_steps: int = 0  # Of the innermost loop that is being written, with its branches.
    body_kernels: int = 0  # How many of those are kernels.
    staged_bytes: int = 0  # Of the stack, between the stages of loops.
    _stack_bytes: int = 0

    def allocate(self, dtype: DType, shape: Shape, *, heap: bool = False) -> Ref:
        size = byte_count(dtype, shape)
        small = isinstance(size, int) and size <= tuning.STACK_BUFFER and not self.guarded
        if isinstance(size, int) and small and not heap and self._stack_bytes < tuning.STACK_TOTAL:
            self._stack_bytes += size + 64
            return Ref.dense(code.local(dtype, size // dtype.itemsize), shape)
        return self.regrown(Memory(self.new_slot()), dtype, shape)

    def parts(self, work: Size, most: Size) -> Reg | None:
        """How many threads to give this much work, or None if it is always too little."""
        if cost.is_at_most(work, 2 * tuning.THREAD_WORK) or sizes.at_least(1, most):
            return None
        amount = self.size(cost.settled(work, self.scalars.__contains__)) / tuning.THREAD_WORK
        return code.maximum(
            code.minimum(code.minimum(amount, self.size(most)), services.threads()), 1
        )

    def pieces(self, work: Size, most: Size, parts: Reg | None) -> Reg:
        """Into how many pieces to cut each thread's part, so that the threads end together."""
        if parts is None or cost.is_at_most(work, 4 * tuning.PIECE_WORK) or sizes.at_least(3, most):
            return code.const(1)
        pieces = code.Variable(code.const(1))
        with code.when(parts > 1):
            amount = self.size(cost.settled(work, self.scalars.__contains__)) / tuning.PIECE_WORK
            each = code.minimum(amount, self.size(most)) / parts
            pieces.set(code.maximum(code.minimum(each, tuning.MOST_PIECES), 1))
        return pieces.get()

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
        trips = max(min(services.POLL_WORK // max(each * step, 1), tuning.KERNEL_STRETCH), 1)
        with services.stretches(start, stop, trips * step, each) as (first, end):
            with code.loop(first, end, step) as index:
                yield index

    def call(self, name: str, build: Callable[[str], Function], *args: Reg) -> Reg:
        """Call a function that the whole program shares, writing it if it is new."""
        if name not in self.functions:
            self.functions[name] = build(name)
        result: Reg = code.call(name, Type(INT64), *args)
        return result

    @contextmanager
    def shared(self, count: Size, each: Size) -> Iterator[tuple[Reg, Reg]]:
        """A task for `range(count)`, on threads if that may pay. Yields the ends of its share."""
        parts = self.parts(count * each, count)
        with code.task(parts, self.pieces(count * each, count, parts)) as (part, shares):
            start, length = self.share(count, part, shares)
            yield self.size(start), self.size(start + length)

    def share(self, length: Size, part: Reg, parts: Reg, grain: int = 1) -> tuple[Size, Size]:
        """The start and length of one part of `range(length)`, cut at multiples of `grain`."""
        grains, total = self.size(sizes.ceildiv(length, grain)), self.size(length)
        ends = code.Variable(code.const(0)), code.Variable(total)
        with code.when(parts > 1):  # A division takes as long as a short kernel.
            for end, k in zip(ends, (part, part + 1)):
                end.set(code.minimum((grains * k + (parts - 1)) / parts * grain, total))
        start, stop = (end.get() for end in ends)
        return self.symbol(start, 0), self.symbol(stop - start, 0, length)
