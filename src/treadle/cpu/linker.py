"""LLVM text to machine code in memory."""

from __future__ import annotations

import ctypes
import ctypes.util
import functools
import hashlib
import itertools
import re
import weakref
from collections.abc import Mapping
from typing import Any

from treadle.cpu import cache
from treadle.cpu.module import Module
from treadle.cpu.target import Target, host, llvm

_PASSES = ("sroa", "aggressive_dce", "simplify_cfg")
# Showing a local array's address to an empty piece of assembly keeps the array in memory.
_LOCAL_ARRAY = re.compile(r"(%\w+) = alloca \[.*")
_ESCAPE = r'\g<0> call void asm sideeffect "", "r"(ptr \1)'


def _target_machine(target: Target) -> Any:
    family = llvm().Target.from_triple(target.triple)
    return family.create_target_machine(
        target.cpu, target.features, opt=2, reloc="pic", codemodel="small"
    )


def _optimized(module: Module, pin_arrays: bool = False) -> tuple[Any, Any]:
    """The scheduler has already fused, hoisted, unrolled and vectorised. LLVM's full pipeline
    doubles the compile time and gains nothing on that, so it only puts variables in registers."""
    binding, machine = llvm(), _target_machine(module.target)
    text = _LOCAL_ARRAY.sub(_ESCAPE, module.text) if pin_arrays else module.text
    parsed = binding.parse_assembly(text, binding.create_context())
    parsed.data_layout = str(machine.target_data)
    passes = binding.create_new_module_pass_manager()
    for name in _PASSES + ("loop_unroll",) * bool(module.loop_hints):
        getattr(passes, f"add_{name}_pass")()
    passes.run(
        parsed, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options())
    )
    try:
        parsed.verify()
    except RuntimeError:
        # LLVM 22's `sroa` can use a value before it is defined, where vector stores fill a local
        # array out of order. Generating code from that would abort the process.
        if pin_arrays:
            raise
        return _optimized(module, pin_arrays=True)
    return parsed, machine


def assembly(module: Module) -> str:
    parsed, machine = _optimized(module)
    return str(machine.emit_assembly(parsed))


def object_code(module: Module) -> bytes:
    """From the disk cache if it is there. The key holds all that LLVM is given."""
    target = module.target
    given = (_PASSES, llvm().llvm_version_info, target.cpu, target.features, module.text)
    key = hashlib.sha256(repr(given).encode()).hexdigest()
    code = cache.fetch(key)
    if code is None:
        parsed, machine = _optimized(module)
        code = bytes(machine.emit_object(parsed))
        cache.keep(key, code)
    return code


@functools.cache
def c_library() -> ctypes.CDLL:
    """The process's own symbols: C's, the math library's and Python's."""
    if not hasattr(ctypes.CDLL(None), "erf"):
        ctypes.CDLL(ctypes.util.find_library("m"), ctypes.RTLD_GLOBAL)
    return ctypes.CDLL(None)


def c_address(name: str) -> int:
    library = ctypes.pythonapi if name.startswith("Py") else c_library()
    return ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0


@functools.lru_cache(1)
def _loader(generation: int) -> Any:
    """JITLink keeps a module's sections together, within reach of 32-bit offsets.

    A loader holds on to about 10 KB for every module that it has had, so each serves only a few.
    """
    return llvm().create_lljit_compiler(_target_machine(host()), use_jit_link=True)


def _unload(loaded: Any, loader: Any) -> None:
    """`loader` is here to outlive what it loaded."""
    loaded.close()


class Library:
    """A module, loaded. Its code is freed with this object."""

    _serials = itertools.count()

    def __init__(self, module: Module, known: Mapping[str, int]) -> None:
        builder = llvm().JITLibraryBuilder().add_object_img(object_code(module))
        for name in module.externals():
            builder.import_symbol(name, known[name] if name in known else c_address(name))
        for name in module.exports:
            builder.export_symbol(name)
        # LLVM itself may call the C library, for an operation that the processor lacks.
        builder.add_current_process()
        serial = next(self._serials)
        loader = _loader(serial // 32)
        self._loaded = builder.link(loader, f"treadle{serial}")
        # Never at exit, when other threads may still be running the code.
        weakref.finalize(self, _unload, self._loaded, loader).atexit = False

    def address(self, name: str) -> int:
        return int(self._loaded[name])
