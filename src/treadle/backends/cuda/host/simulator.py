"""Running kernels on the processor, with their own grids, barriers and shared memory.

Each thread is a coroutine that pauses at a barrier. A warp runs as far ahead of the others as its
barriers allow, and so does a block. Every launch runs twice from the same memory, with the threads
in opposite orders, and the outcomes must be equal. Every array lies between guard pages.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from treadle.backends.cpu.host import guard_pages
from treadle.backends.cpu.host.linker import Library
from treadle.backends.cuda import tuning
from treadle.backends.cuda.emit import KernelBody
from treadle.backends.cuda.host.device import DeviceArtifact, Entry, Placement
from treadle.backends.cuda.instructions import WORD, WORDS, Scope
from treadle.backends.cuda.record import Gemm
from treadle.backends.llvm import codegen
from treadle.backends.llvm.instructions import type_name
from treadle.backends.llvm.module import Module
from treadle.backends.llvm.target import GENERATING, host, llvm
from treadle.graph.dtypes import UINT8, Array
from treadle.graph.effects import lapack_integer, routine_address
from treadle.loops import code
from treadle.loops.code import Reg
from treadle.loops.ir import Register, Type

RESIDENT_BLOCKS = 3  # How many the simulated device can run at once.

# Each thread's words. `WAITING` is 0 once it has ended, else 4 * a barrier's number + its scope.
HANDLE, WAITING, THREAD, BLOCK, BLOCKS, SHARED, ARGUMENTS, SENT = range(_STRIDE := 8)
_PARTED, _UNSEEN = -1, -2

_BEGIN = """\
  %id = call token @llvm.coro.id(i32 0, ptr null, ptr null, ptr null)
  %size = call i64 @llvm.coro.size.i64()
  %frame = call ptr @malloc(i64 %size)
  %handle = call ptr @llvm.coro.begin(token %id, ptr %frame)"""
_END = """\
  store i64 0, ptr %waiting
  br label %pause
pause:
  call void @llvm.coro.end(ptr %handle, i1 false, token none)
  ret ptr %handle
}
define i64 @NAME(ptr %me) {
  %old = load ptr, ptr %me
  %is_new = icmp eq ptr %old, null
  br i1 %is_new, label %begin, label %resume
begin:
  %new = call ptr @NAME.begin(ptr %me)
  store ptr %new, ptr %me
  br label %paused
resume:
  call void @llvm.coro.resume(ptr %old)
  br label %paused
paused:
  %waiting = getelementptr i64, ptr %me, i64 1
  %outcome = load i64, ptr %waiting
  ret i64 %outcome
}
"""
_DECLARATIONS = {
    "llvm.coro.id": "declare token @llvm.coro.id(i32, ptr, ptr, ptr)",
    "llvm.coro.size.i64": "declare i64 @llvm.coro.size.i64()",
    "llvm.coro.begin": "declare ptr @llvm.coro.begin(token, ptr)",
    "llvm.coro.end": "declare void @llvm.coro.end(ptr, i1, token)",
    "llvm.coro.resume": "declare void @llvm.coro.resume(ptr)",
    "malloc": "declare ptr @malloc(i64)",
}


class SimulatedBody(KernelBody):
    """Its kernel takes one thread's words, runs it to its next barrier, and returns `WAITING`."""

    pauses = 0

    def definition(self) -> str:
        self.lines.append(f"  %waiting = getelementptr i64, ptr %me, i64 {WAITING}")
        given = self._word("%me", ARGUMENTS, "ptr")
        for k, x in enumerate(self.function.parameters):
            self.names[x] = self._word(given, k, type_name(x.type))
        lines = self.statements()
        if not self.pauses:
            return "\n".join(["define i64 @NAME(ptr %me) {", *self.entry, *lines, "ret i64 0\n}\n"])
        self.declarations.update(_DECLARATIONS)
        head = "define internal ptr @NAME.begin(ptr %me) presplitcoroutine {"
        return "\n".join([head, *self.entry, _BEGIN, *lines, _END])

    def _place(self, words: str, index: int | str) -> str:
        return self.put(f"getelementptr i64, ptr {words}, i64 {index}")

    def _word(self, words: str, index: int | str, kind: str = "i64") -> str:
        return self.put(f"load {kind}, ptr {self._place(words, index)}")

    def _thread(self, kind: Type, _: None) -> str:
        return self._word("%me", THREAD)

    def _block(self, kind: Type, _: None) -> str:
        return self._word("%me", BLOCK)

    def _blocks(self, kind: Type, _: None) -> str:
        return self._word("%me", BLOCKS)

    def _shared(self, kind: Type, size: int) -> str:
        self.shared.append(size)
        return self._word(self._word("%me", SHARED, "ptr"), len(self.shared) - 1, "ptr")

    def _barrier(self, _: None, scope: Scope) -> None:
        self.pauses += 1
        self.lines.append(f"  store i64 {4 * self.pauses + scope}, ptr %waiting")
        how = self.call("llvm.coro.suspend", "i8", ("token", "none"), ("i1", "false"))
        onward = self.fresh("resumed")
        self.lines += [f"  switch i8 {how}, label %pause [i8 0, label %{onward}]", f"{onward}:"]

    def _exchange(self, kind: Type, mask: int, x: Register) -> str:
        self.lines.append(f"  store {self.typed(x)}, ptr {self._place('%me', SENT)}")
        self._barrier(None, Scope.WARP)
        own = self._word("%me", THREAD)
        lanes = self.put(f"sub i64 {self.put(f'xor i64 {own}, {mask}')}, {own}")
        other = self._place("%me", self.put(f"mul i64 {lanes}, {_STRIDE}"))
        received = self._word(other, SENT, "i32")
        self._barrier(None, Scope.WARP)
        return received


def compile_kernels(text: str) -> bytes:
    binding = llvm()
    with GENERATING:
        parsed, machine = codegen.optimized(text, host(), level=0)
        options = binding.create_pipeline_tuning_options(speed_level=0)
        builder = binding.create_pass_builder(machine, options)
        builder.getModulePassManager().run(parsed, builder)  # This splits the coroutines.
        return bytes(machine.emit_object(parsed))


def _in_step(count: Reg, backwards: Reg, scope: Scope, advance: Callable[[Reg], Reg]) -> Reg:
    """Advance each member of a team, past the team's own barriers. All must stop at the same."""
    outcome = code.Variable(code.const(_UNSEEN))
    with code.forever():
        outcome.set(code.const(_UNSEEN))
        with code.loop(0, count) as k:
            own = advance(code.select(backwards.ne(0), count - 1 - k, k))
            with code.when(outcome.get().ne(_UNSEEN) & outcome.get().ne(own)):
                code.leave(_PARTED)
            outcome.set(own)
        code.break_if((outcome.get() & 3).ne(int(scope)))
    return outcome.get()


@functools.cache
def _scheduler() -> tuple[Callable[..., int], Library]:
    """Runs a block until it ends, or waits for the grid."""
    with code.function("advance", WORDS, WORDS, WORD, WORD) as (function, parameters):
        threads, kernel, count, backwards = parameters

        def thread(number: Reg) -> Reg:
            words = threads + number * _STRIDE
            outcome: Reg = code.call(kernel, WORD, words)
            with code.when(outcome.eq(0)):
                code.call("free", None, words[HANDLE])
                words[HANDLE] = 0
            return outcome

        def warp(number: Reg) -> Reg:
            lanes, first = code.minimum(count, tuning.WARP), number * tuning.WARP
            return _in_step(lanes, backwards, Scope.WARP, lambda lane: thread(first + lane))

        warps = (count + (tuning.WARP - 1)) / tuning.WARP
        code.leave(_in_step(warps, backwards, Scope.BLOCK, warp))
    library = Library.of(Module([function], host()))
    return ctypes.CFUNCTYPE(*[ctypes.c_int64] * 5)(library.address("advance")), library


class _Block:
    def __init__(self, entry: Entry, kernel: int, blocks: int, arguments: Array) -> None:
        self.kernel = kernel
        self.shared = [guard_pages.empty((size,), UINT8) for size in entry.shared]
        self.table = np.array([x.ctypes.data for x in self.shared], np.int64)
        self.words = words = np.zeros((entry.block_threads, _STRIDE), np.int64)
        words[:, THREAD], words[:, BLOCKS] = np.arange(len(words)), blocks
        words[:, SHARED], words[:, ARGUMENTS] = self.table.ctypes.data, arguments.ctypes.data

    def start(self, number: int) -> None:
        self.words[:, BLOCK] = number
        for memory in self.shared:
            memory[:] = 0xFF

    def advance(self, backwards: bool) -> int:
        return _scheduler()[0](self.words.ctypes.data, self.kernel, len(self.words), backwards)


def run_grid(entry: Entry, kernel: int, blocks: int, arguments: Array, backwards: bool) -> None:
    together = blocks if entry.is_cooperative else 1
    resident = [_Block(entry, kernel, blocks, arguments) for _ in range(together)]
    order = range(blocks)[:: -1 if backwards else 1]
    for first in range(0, blocks, together):
        for block, number in zip(resident, order[first:]):
            block.start(number)
        while (outcomes := {block.advance(backwards) for block in resident}) != {0}:
            if len(outcomes) > 1 or _PARTED in outcomes or not entry.is_cooperative:
                raise RuntimeError(f"the threads of {entry.name} do not reach the same barriers")


def multiply(x: Gemm) -> None:
    """The processor's BLAS stands in for cuBLAS, which has the same conventions."""
    routine = routine_address("sgemm" if x.itemsize == 4 else "dgemm")
    gemm = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 13)(routine)
    one, zero = (np.array(value, f"f{x.itemsize}").ctypes for value in (1, 0))
    numbers = x.m, x.n, x.k, x.a_stride, x.b_stride, x.c_stride
    m, n, k, lda, ldb, ldc = (np.array(value, lapack_integer()).ctypes for value in numbers)
    flips = [b"T" if is_flipped else b"N" for is_flipped in (x.a_is_flipped, x.b_is_flipped)]
    for i in range(0, x.batch * x.itemsize, x.itemsize):
        a, b, c = x.a + i * x.a_apart, x.b + i * x.b_apart, x.c + i * x.c_apart
        gemm(*flips, m, n, k, one, a, lda, b, ldb, zero, c, ldc)


class Simulation:
    """A loaded program."""

    def __init__(self, artifact: DeviceArtifact) -> None:
        self.entries = artifact.entries
        names = list({entry.name: None for entry in self.entries.values()})
        self.library = Library([artifact.device_code], [], names, {}) if names else None
        self.constants = [guard_pages.copy(np.asarray(x)) for x in artifact.constants]

    @contextmanager
    def stream(self, placement: Placement | None) -> Iterator[SimulatedStream]:
        assert placement is None
        yield SimulatedStream(self)


class SimulatedStream:
    def __init__(self, program: Simulation) -> None:
        self.program = program
        self.constants = [int(x.ctypes.data) for x in program.constants]
        self._memory: dict[int, Array] = {}

    def allocate(self, size: int) -> int:
        try:
            memory = guard_pages.empty((size,), UINT8)
        except OSError as error:
            raise MemoryError(f"the simulator could not allocate {size:,} bytes") from error
        self._memory[address := memory.ctypes.data] = memory
        return int(address)

    def free(self, address: int) -> None:
        del self._memory[address]

    def copy(self, target: int, source: int, size: int) -> None:
        ctypes.memmove(target, source, size)

    def upload(self, target: int, array: Array) -> None:
        self.copy(target, array.ctypes.data, array.nbytes)

    def download(self, array: Array, source: int) -> None:
        self.copy(array.ctypes.data, source, array.nbytes)

    def multiply(self, gemm: Gemm) -> None:
        multiply(gemm)

    def launch(self, kernel: int, blocks: int, arguments: Array) -> None:
        entry, library = self.program.entries[kernel], self.program.library
        assert library is not None
        blocks = min(blocks, RESIDENT_BLOCKS) if entry.is_cooperative else blocks
        run = functools.partial(run_grid, entry, library.address(entry.name), blocks, arguments)
        if entry.block_threads == 1:
            run(False)
            return
        memory = list(self._memory.values())
        before = [x.copy() for x in memory]
        run(True)
        backwards = [x.copy() for x in memory]
        for array, old in zip(memory, before):
            array[:] = old
        run(False)
        if not entry.adds_atomically and not all(map(np.array_equal, memory, backwards)):
            raise RuntimeError(f"the outcome of {entry.name} depends on the order of its threads")
