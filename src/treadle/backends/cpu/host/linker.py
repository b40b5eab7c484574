"""Loading object code into the process."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Mapping
from typing import Any

from treadle import system
from treadle.backends.llvm import codegen
from treadle.backends.llvm.module import Module
from treadle.backends.llvm.target import host, llvm

# LLVM itself may call these: for an operation that the processor lacks, or to grow the stack. A
# search of the whole process finds them, but on Windows it may find some other library's.
_MATH = ["ceil", "floor", "fma", "fmod", "rint", "trunc"]
_UNDECLARED = ["__chkstk", "memcpy", "memmove", "memset", *_MATH, *(x + "f" for x in _MATH)]


@functools.lru_cache(1)
def _loader(generation: int) -> Any:
    """JITLink keeps a module's sections together, within reach of 32-bit offsets.

    llvmlite lacks it on Windows, where `codegen.target_machine` uses whole addresses instead.
    A loader holds on to about 10 KB for every module that it has had, so each serves only a few.
    """
    machine = codegen.target_machine(host())
    return llvm().create_lljit_compiler(machine, use_jit_link=not system.WINDOWS)


def _unload(loaded: Any, loader: Any) -> None:
    """`loader` is here to outlive what it loaded."""
    loaded.close()


class Library:
    """Object code, loaded. Its code is freed with this object."""

    _serials = itertools.count()

    def __init__(
        self,
        objects: list[bytes],
        externals: list[str],
        exports: list[str],
        known: Mapping[str, int],
    ) -> None:
        builder = llvm().JITLibraryBuilder()
        for code in objects:
            builder.add_object_img(code)
        for name in externals + _UNDECLARED * system.WINDOWS:
            if address := known.get(name) or system.c_address(name):
                builder.import_symbol(name, address)
        for name in exports:
            builder.export_symbol(name)
        builder.add_current_process()
        serial = next(self._serials)
        loader = _loader(serial // 32)
        self._loaded = builder.link(loader, f"treadle{serial}")
        # Never at exit, when other threads may still be running the code.
        weakref.finalize(self, _unload, self._loaded, loader).atexit = False

    @staticmethod
    def of(module: Module) -> Library:
        return Library(codegen.objects(module, 1), module.externals(), module.exports, {})

    def address(self, name: str) -> int:
        return int(self._loaded[name])
