"""LLVM text to object code, on several threads."""

from __future__ import annotations

import contextlib
import ctypes
import re
import threading
from collections.abc import Callable
from typing import Any

from treadle import system
from treadle.backends import cache
from treadle.backends.llvm.module import HOT, Module
from treadle.backends.llvm.target import GENERATING, Target, llvm

_LAYOUT = 2  # Of the objects in a cache entry, and how they refer to each other.
_PASSES = ("sroa", "aggressive_dce", "simplify_cfg")
_FOR_BRANCHES = ("sroa", "instruction_combine", "jump_threading")  # They join a chain of tests.
_HOT_FUNCTION = re.compile(rf"^define [^@]*@(\w+).* {HOT}", re.MULTILINE)
# Showing a local array's address to an empty piece of assembly keeps the array in memory.
_LOCAL_ARRAY = re.compile(r"(%\w+) = alloca \[.*")
_ESCAPE = r'\g<0> call void asm sideeffect "", "r"(ptr \1)'
_UNIT_CHARACTERS = 4000  # Less than this is compiled before another thread has got going.
_BYTES_FOR_A_CHARACTER = 50  # Of the heap, at most, while LLVM generates code.
_BYTES_WORTH_RETURNING = 8 << 20


def target_machine(target: Target, level: int = 2) -> Any:
    family = llvm().Target.from_triple(target.triple)
    reloc, reach = ("static", "large") if target.is_scattered else ("pic", "small")
    return family.create_target_machine(
        target.cpu, target.features, opt=level, reloc=reloc, codemodel=reach
    )


def optimized(
    text: str, target: Target, level: int = 2, pin_arrays: bool = False
) -> tuple[Any, Any]:
    """The scheduler has already fused, hoisted, unrolled and vectorised. LLVM's full pipeline
    doubles the compile time and gains nothing on that, so it only puts variables in registers."""
    binding, machine = llvm(), target_machine(target, level)
    given = _LOCAL_ARRAY.sub(_ESCAPE, text) if pin_arrays else text
    parsed = binding.parse_assembly(given, binding.create_context())
    parsed.data_layout = str(machine.target_data)
    if not level:
        return parsed, machine
    passes = binding.create_new_module_pass_manager()
    for name in _PASSES + ("loop_unroll",) * ("!llvm.loop" in text):
        getattr(passes, f"add_{name}_pass")()
    builder = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options())
    for name in _HOT_FUNCTION.findall(text) if HOT in text else ():
        first = binding.create_new_function_pass_manager()
        for each in _FOR_BRANCHES:
            getattr(first, f"add_{each}_pass")()
        _run_once(first, parsed.get_function(name), builder)
    _run_once(passes, parsed, builder)
    try:
        parsed.verify()
    except RuntimeError:
        # LLVM 22's `sroa` can use a value before it is defined, where vector stores fill a local
        # array out of order. Generating code from that would abort the process.
        if pin_arrays:
            raise
        return optimized(text, target, level, pin_arrays=True)
    return parsed, machine


def _run_once(passes: Any, code: Any, builder: Any) -> None:
    """llvmlite never frees a pass manager: the method that would is hidden by an empty one."""
    passes.run(code, builder)
    llvm().NewPassManager._dispose(passes)
    passes.detach()


def assembly(text: str, target: Target) -> str:
    parsed, machine = optimized(text, target)
    return str(machine.emit_assembly(parsed))


class _Aside(threading.Thread):
    """Generates one unit's code outside llvmlite's lock, which would let only one run at a time.

    That is safe because a unit has an LLVM context and a target machine of its own.
    """

    def __init__(self, text: str, module: Module) -> None:
        super().__init__(name="treadle-codegen")
        self.parsed, self.machine = optimized(text, module.target, module.level)
        self.buffer, self.heap = None, len(text) * _BYTES_FOR_A_CHARACTER
        with contextlib.suppress(RuntimeError):  # No thread is to be had, as when Python exits.
            self.start()

    def run(self) -> None:
        locked = llvm().ffi.lib.LLVMPY_TargetMachineEmitToMemory
        emit = getattr(locked, "_cfn", locked)
        self.buffer = emit(self.machine, self.parsed, 1, ctypes.byref(ctypes.c_char_p()))
        if self.heap > _BYTES_WORTH_RETURNING:
            system.trim_heap(self.heap)

    def result(self) -> bytes:
        if self.ident is None:
            return bytes(self.machine.emit_object(self.parsed))
        self.join()
        if not self.buffer:
            raise RuntimeError("LLVM could not generate code")
        lib = llvm().ffi.lib
        start, size = lib.LLVMPY_GetBufferStart(self.buffer), lib.LLVMPY_GetBufferSize(self.buffer)
        code = ctypes.string_at(start, size)
        lib.LLVMPY_DisposeMemoryBuffer(self.buffer)
        return code


def generate(
    module: Module, threads: int, meanwhile: Callable[[], object] | None = None
) -> list[bytes]:
    units = module.units(min(threads, len(module.text) // _UNIT_CHARACTERS))
    with GENERATING:
        if meanwhile is None and len(units) == 1:
            parsed, machine = optimized(units[0], module.target, module.level)
            return [bytes(machine.emit_object(parsed))]
        aside = [_Aside(text, module) for text in units[::-1]]
        try:
            if meanwhile is not None:
                meanwhile()
        finally:
            made = [each.result() for each in aside]
        return made


def objects(
    module: Module, threads: int, meanwhile: Callable[[], object] | None = None
) -> list[bytes]:
    """From the disk cache if they are there. The key holds all that LLVM is given.

    Otherwise `meanwhile` is called while LLVM works.
    """
    target, version = module.target, llvm().llvm_version_info
    passes = _PASSES + _FOR_BRANCHES
    given = (_LAYOUT, passes, module.level, version, target.cpu, target.features, module.text)
    key = cache.key_of(given)
    if (found := cache.fetch(key)) is None:
        made = generate(module, threads, meanwhile)
        cache.keep(key, b"".join(len(code).to_bytes(8, "little") + code for code in made))
        return made
    made, end = [], 0
    while end < len(found):
        start = end + 8
        end = start + int.from_bytes(found[end:start], "little")
        made.append(found[start:end])
    return made
