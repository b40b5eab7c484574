"""Parting one function into the host's code and the kernels that it launches.

Lowering leaves scalar code between kernels. What depends only on sizes and Python's numbers stays
on the host. What reads device memory goes into a kernel, along with any small kernels next to it,
and hands its results on through cells of the record. The host fetches a cell, and so waits, only
if it must allocate, call Python or control a loop by it.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, cast

from treadle.backends.cuda import instructions as gpu
from treadle.backends.cuda import record, routines, tuning
from treadle.backends.cuda.barriers import Origins, synchronise
from treadle.backends.cuda.instructions import WORD, WORDS, Kernel, Scope, Team
from treadle.graph.dtypes import INT64
from treadle.loops import code, services
from treadle.loops.code import Reg
from treadle.loops.ir import Function, Instruction, Register, free_registers, walk
from treadle.lower.context import KernelReport

_HOST_ONLY = ("kernel", "gemm", "python", "reserve", "slot", "swap", "return")
_ALONE = Team(Scope.THREAD, 1)
_MOST_MERGED = 600  # Instructions. A kernel that is longer takes in no other.


@dataclass(eq=False, repr=False)
class Launch:
    team: Team = _ALONE
    reports: list[KernelReport] = field(default_factory=list)  # Scalar code has none.
    shared_bytes: int = 0
    body: list[Instruction] = field(default_factory=list)  # Empty for one of cuBLAS's.
    arguments: list[Register] = field(default_factory=list)  # From the host.
    imports: list[Register] = field(default_factory=list)  # From cells.

    def takes(self, kernel: Kernel) -> bool:
        fits = self.shared_bytes + kernel.shared_bytes <= tuning.SHARED_BYTES
        is_short = sum(1 for _ in walk(self.body)) <= _MOST_MERGED
        is_alike = not self.reports or (self.team == kernel.team and is_short)
        return fits and is_alike and kernel.team.scope is not Scope.GRID


def _variables(body: list[Instruction], *ops: str) -> set[Register]:
    return {each.args[0] for each in walk(body) if each.op in ops}


class Partition:
    """Changes `main` into the host's code. `kernels` then has the functions of `launches`."""

    def __init__(self, main: Function) -> None:
        self.launches: list[Launch] = []
        self.cells: dict[Register, int] = {}
        self._origins = Origins(main.body)
        inside = {x for each in walk(main.body) if each.op == "kernel" for x in walk([each])}
        stack = (x.result for x in walk(main.body) if x.op == "local" and x not in inside)
        self._host_memory: set[object] = {*main.parameters, *stack}
        self._device_variables = self._find_device_variables(main.body)
        self._on_device: set[Register | None] = set()  # The registers that the host lacks.
        self._pending = Launch()
        old, main.body = main.body, []
        with code.inside(main.body, sealed=True):
            self._run(old)
        self._may_fail = any(x.op == "fail" for each in self.launches for x in walk(each.body))
        self.kernels = {
            k: self._kernel(f"kernel{k}", x) for k, x in enumerate(self.launches) if x.body
        }

    def _is_host_only(self, outer: Instruction) -> bool:
        """Whether it is, or holds, something that only the host can do."""
        return outer.op == "break_if" or any(
            each.op in _HOST_ONLY
            or (each.op == "store" and self._origins[each.args[0]] in self._host_memory)
            for each in walk([outer])
        )

    def _needs_device(self, outer: Instruction, registers: set[Any], variables: set[Any]) -> bool:
        return any(
            each.result in variables
            or any(x in registers or x in variables for x in each.args)
            or (
                each.op in ("load", "store")
                and self._origins[each.args[0]] not in self._host_memory
            )
            for each in walk([outer])
        )

    def _find_device_variables(self, body: list[Instruction]) -> set[Register]:
        """A variable lives on one side, which is the device if any code there may touch it."""
        registers: set[Register | None] = set()
        variables: set[Register] = set()

        def visit(body: list[Instruction]) -> None:
            for each in body:
                if each.op != "kernel" and self._is_host_only(each):
                    for inner in each.bodies:
                        visit(inner)
                elif each.op == "kernel" or self._needs_device(each, registers, variables):
                    registers.update([each.result] if each.result is not None else [])
                    variables.update(_variables([each], "get", "set"))

        before = -1
        while before < (before := len(registers) + len(variables)):
            visit(body)
        return variables

    def _run(self, body: list[Instruction]) -> None:
        for each in body:
            if each.op == "kernel":
                self._add_kernel(each)
            elif not self._is_host_only(each) and self._needs_device(
                each, self._on_device, self._device_variables
            ):
                self._pending.body.append(each)
                self._on_device.add(each.result)
            else:
                self._on_host(each)
        self._flush()

    def _add_kernel(self, each: Instruction) -> None:
        kernel, blocks = each.detail, each.args[0]
        self._fetch(blocks)
        if not self._pending.takes(kernel):
            self._flush()
        self._pending.team = kernel.team
        self._pending.reports += kernel.reports
        self._pending.shared_bytes += kernel.shared_bytes
        self._pending.body += each.bodies[0]
        if kernel.team.scope is Scope.GRID:
            self._flush(cast(Reg, blocks))

    def _on_host(self, each: Instruction) -> None:
        for x in each.args:
            self._fetch(x)
        waits = ("kernel", "gemm", "python", "fail", "swap", "return")
        keeps = each.op == "reserve" and each.detail[1]  # That copies what kernels have written.
        is_control = each.op == "break_if" or (each.bodies and self._is_host_only(each))
        if keeps or is_control or any(x.op in waits for x in walk([each])):
            self._flush()
        if each.op == "gemm":
            words = cast(list[Reg], each.args)
            services.call_python(record.MULTIPLY, [code.const(len(self.launches)), *words])
            self.launches.append(Launch(reports=[each.detail]))
            return
        if each.op == "fail":
            details = cast(list[Reg], each.args[1:])
            services.call_python(record.FAIL, [code.const(each.detail), *details])
            return
        gpu.append(copy := replace(each, bodies=tuple([] for _ in each.bodies)))
        for old, new in zip(each.bodies, copy.bodies):
            outer = self._pending, self._on_device
            self._pending, self._on_device = Launch(), set(self._on_device)
            with code.inside(new):
                self._run(old)
            self._pending, self._on_device = outer

    def _cell(self, x: Register) -> int:
        return self.cells.setdefault(x, record.CELLS + len(self.cells))

    def _fetch(self, x: Register) -> None:
        if x in self._on_device:
            self._flush()
            word = code.local(INT64, 1)
            word[0] = self._cell(x)
            code.instruction("python", None, word, detail=record.FETCH)
            gpu.define(x, gpu.from_word(word[0], x.type))
            self._on_device.remove(x)

    def _flush(self, blocks: Reg | None = None) -> None:
        launch, self._pending = self._pending, Launch()
        if not launch.body:
            return
        for x in free_registers(Instruction("kernel", (), bodies=(launch.body,))):
            if x in self._on_device or x in self._device_variables:
                launch.imports.append(x)
                self._cell(x)
            else:
                launch.arguments.append(x)
        first = [code.const(len(self.launches)), code.const(1) if blocks is None else blocks]
        words = map(gpu.as_word, cast(list[Reg], launch.arguments))
        services.call_python(record.LAUNCH, [*first, *words])
        self.launches.append(launch)

    def _kernel(self, name: str, launch: Launch) -> Function:
        kinds = [x.type if x.type.pointer else WORD for x in launch.arguments]
        with code.function(name, WORDS, WORD, *kinds) as (function, (words, serial, *given)):
            if self._may_fail:
                failed_in = words[record.FAILED_IN]
                with code.when(failed_in.ne(0) & failed_in.ne(serial), rare=True):
                    code.leave(1)
            for x, value in zip(launch.arguments, given):
                gpu.define(x, value if x.type.pointer else gpu.from_word(value, x.type))
            self._with_cells(launch, words)

        def report(fail: Instruction) -> None:
            trip, *details = cast(list[Reg], fail.args)
            routines.report_failure(words, serial, trip, fail.detail, details)

        synchronise(function.body, launch.team, self._origins, report)
        routines.replace_c_library(function.body)
        return function

    def _with_cells(self, launch: Launch, words: Reg) -> None:
        def cell(x: Register) -> Reg:
            """Each is an allocation of its own, as far as barriers go."""
            return code.pointer_to(code.address(words + self.cells[x]), INT64)

        for x in launch.imports:
            value = gpu.from_word(code.load(cell(x)), x.type)
            if x in self._device_variables:
                gpu.append(Instruction("variable", (), x))
                code.instruction("set", None, cast(Reg, x), value)
            else:
                gpu.define(x, value)
        for each in launch.body:
            gpu.append(each)
        changed = _variables(launch.body, "set")
        made = {each.result for each in launch.body if each.op != "variable"}
        for x in cast(list[Reg], list(self.cells)):
            if x in changed or x in made:
                value = code.instruction("get", x.type, x) if x in changed else x
                code.store(cell(x), gpu.as_word(value))
