"""LLVM's text for kernels. The device and the simulator differ only in the subclasses' methods."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from treadle.backends.llvm.module import Body, Module
from treadle.backends.llvm.target import Target
from treadle.graph.dtypes import DType
from treadle.loops.ir import Function, Instruction, Register, Type


class HelperBody(Body):
    def alignment(self, dtype: DType) -> int:
        """Without it, a GPU would load byte by byte."""
        return dtype.itemsize


class KernelBody(HelperBody, ABC):
    def __init__(self, module: Module, function: Function, block_threads: int) -> None:
        super().__init__(module)
        self.function, self.block_threads = function, block_threads
        self.shared: list[int] = []  # The bytes of each array in shared memory.

    @abstractmethod
    def definition(self) -> str:
        """The whole kernel, with `@NAME` for its name."""

    def statements(self) -> list[str]:
        """They end at the label `end`."""
        self.run(self.function.body)
        self.start("end")
        return self.lines

    def _return(self, _: None, __: None, status: Register) -> None:
        self.lines += ["  br label %end", self.fresh("dead") + ":"]

    def _region(self, each: Instruction) -> None:
        self.run(each.bodies[0])

    def _local(self, kind: Type, count: int) -> str:
        return self.allocate(f"[{count * kind.dtype.itemsize} x i8], align 8")

    def _atomic_add(self, _: None, __: None, pointer: Register, x: Register) -> None:
        operation = "fadd" if x.dtype.kind == "f" else "add"
        self.put(f"atomicrmw {operation} {self.typed(pointer)}, {self.typed(x)} monotonic")


class KernelModule(Module):
    """`kernels` has each one's threads to a block. Identical ones are compiled once."""

    def __init__(
        self,
        kernels: dict[Function, int],
        helpers: Sequence[Function],
        target: Target,
        writer: type[KernelBody],
    ) -> None:
        self._kernels, self._writer = kernels, writer
        self._names: dict[str, str] = {}  # By text.
        self.entries: list[tuple[str, list[int]]] = []  # For each: its name, and `shared`.
        super().__init__([*kernels, *helpers], target)

    def _body(self) -> Body:
        return HelperBody(self)

    def _function(self, function: Function) -> str:
        if function not in self._kernels:
            return super()._function(function).replace("define", "define internal", 1)
        writer = self._writer(self, function, self._kernels[function])
        text = writer.definition()
        name = self._names.setdefault(text, function.name)
        self.entries.append((name, writer.shared))
        return text.replace("@NAME", "@" + name) if name == function.name else ""
