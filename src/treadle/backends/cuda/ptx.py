"""Kernels as PTX, which the driver compiles for whichever device it has."""

from __future__ import annotations

import functools
from typing import cast

from treadle.backends.cuda import instructions as gpu
from treadle.backends.cuda import record
from treadle.backends.cuda.emit import KernelBody
from treadle.backends.cuda.instructions import WORD, Scope
from treadle.backends.llvm import codegen
from treadle.backends.llvm.target import GENERATING, Target, llvm
from treadle.graph.dtypes import FLOAT32, UINT32
from treadle.loops import code
from treadle.loops.code import Reg
from treadle.loops.ir import Instruction, Machine, Register, Type

# PTX 8.1 lets a kernel take 32,764 bytes of arguments. It came with CUDA 12.1.
TARGET = Target("nvptx64-nvidia-cuda", "sm_80", "+ptx81", Machine(4, 0, 0, 0, 0))
OLDEST_DEVICE, OLDEST_DRIVER, MOST_ARGUMENTS = 8, 12010, 32764 // 8
_ALL_LANES = ("i32", "-1")
_DEVICE = 'syncscope("device")'
_END = "  ret void\n}\n"


class PtxBody(KernelBody):
    def definition(self) -> str:
        parameters = self.function.parameters
        self.names.update({x: f"%p{k}" for k, x in enumerate(parameters)})
        head = f"define ptx_kernel void @NAME({', '.join(map(self.typed, parameters))})"
        # Saying that one block may fill a processor lets the assembler use all its registers.
        bounds = f'"nvvm.maxntid"="{self.block_threads}" "nvvm.minctasm"="1"'
        lines = self.statements()
        return "\n".join([f"{head} convergent nounwind {bounds} {{", *self.entry, *lines, _END])

    def _special(self, name: str) -> str:
        return self.put(f"zext i32 {self.call(f'llvm.nvvm.read.ptx.sreg.{name}.x', 'i32')} to i64")

    def _thread(self, kind: Type, _: None) -> str:
        return self._special("tid")

    def _block(self, kind: Type, _: None) -> str:
        return self._special("ctaid")

    def _blocks(self, kind: Type, _: None) -> str:
        return self._special("nctaid")

    def _shared(self, kind: Type, size: int) -> str:
        name = f"@shared{len(self.shared)}_{size}"
        self.shared.append(size)
        declaration = f"{name} = internal addrspace(3) global [{size} x i8] undef, align 8"
        self.declarations[name] = declaration
        return self.put(f"addrspacecast ptr addrspace(3) {name} to ptr")

    def _exchange(self, kind: Type, mask: int, x: Register) -> str:
        operands = [_ALL_LANES, *self.pairs(x), ("i32", str(mask)), ("i32", "31")]
        return self.call("llvm.nvvm.shfl.sync.bfly.i32", "i32", *operands)

    def _barrier(self, _: None, scope: Scope) -> None:
        if scope is Scope.WARP:
            self.call("llvm.nvvm.bar.warp.sync", "void", _ALL_LANES)
        elif scope is Scope.BLOCK:
            # Not the aligned form, which needs a warp to arrive as one after its lanes have parted.
            self.call("llvm.nvvm.barrier.cta.sync.all", "void", ("i32", "0"))
        else:
            steps: list[Instruction] = []
            with code.inside(steps, sealed=True):
                _wait_for_grid(cast(Reg, self.function.parameters[0]))
            self.run(steps)

    def _atomic_add(self, _: None, __: None, pointer: Register, x: Register) -> None:
        if x.dtype != FLOAT32:
            super()._atomic_add(None, None, pointer, x)
            return
        # The float32 instruction flushes subnormals to zero. That matters only to a tiny term.
        steps: list[Instruction] = []
        place, term = cast(Reg, pointer), cast(Reg, x)
        with code.inside(steps, sealed=True):
            with code.when(abs(term) < 2.0**-100):
                _add_by_swapping(place, term)
            with code.otherwise():
                code.instruction("flushing_add", None, place, term)
        self.run(steps)

    def _flushing_add(self, _: None, __: None, pointer: Register, x: Register) -> None:
        super()._atomic_add(None, None, pointer, x)

    def _compare_and_swap(self, kind: Type, _: None, *operands: Register) -> str:
        pair = self.put(f"cmpxchg {', '.join(map(self.typed, operands))} monotonic monotonic")
        return self.put(f"extractvalue {{i32, i1}} {pair}, 0")

    def _arrive(self, kind: Type, _: None, word: Register, x: Register) -> str:
        # LLVM drops the ordering of an atomic addition on this target, so the fence is spelt out.
        self.lines.append(f"  fence {_DEVICE} seq_cst")
        return self.put(f"atomicrmw add {self.typed(word)}, {self.typed(x)} {_DEVICE} monotonic")

    def _observe(self, kind: Type, _: None, word: Register) -> str:
        return self.put(f"load atomic i64, {self.typed(word)} {_DEVICE} acquire, align 8")


def _add_by_swapping(pointer: Reg, term: Reg) -> None:
    expected = code.Variable(code.const(0, UINT32))
    with code.forever():
        old = expected.get()
        new = code.bitcast(code.bitcast(old, FLOAT32) + term, UINT32)
        found = code.instruction("compare_and_swap", old.type, pointer, old, new)
        code.break_if(found.eq(old))
        expected.set(found)


def _wait_for_grid(words: Reg) -> None:
    """The blocks' contributions add up to 2**32, so the last to arrive changes the upper half."""
    gpu.barrier(Scope.BLOCK)
    with code.when(gpu.thread().eq(0)):
        counter = words + record.ARRIVED
        share = code.select(gpu.block().eq(0), 2**32 + 1 - gpu.blocks(), 1)
        before = code.instruction("arrive", WORD, counter, share)
        with code.forever():
            code.break_if((code.instruction("observe", WORD, counter) >> 32).ne(before >> 32))
    gpu.barrier(Scope.BLOCK)


@functools.cache
def _initialise() -> None:
    llvm().initialize_all_targets()
    llvm().initialize_all_asmprinters()


def assemble(text: str) -> str:
    _initialise()
    with GENERATING:
        return codegen.assembly(text, TARGET)
