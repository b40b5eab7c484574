"""Loading object code into the process."""

from __future__ import annotations

import ctypes
import functools
import itertools
import weakref
from collections.abc import Mapping
from typing import Any

from treadle.backends.llvm import codegen
from treadle.backends.llvm.module import Module
from treadle.backends.llvm.target import host, llvm


@functools.cache
def c_library() -> ctypes.CDLL:
    """The process's own symbols: C's, the math library's and Python's."""
    if not hasattr(ctypes.CDLL(None), "erf"):
        from ctypes.util import find_library

        ctypes.CDLL(find_library("m"), ctypes.RTLD_GLOBAL)
    return ctypes.CDLL(None)


def c_address(name: str) -> int:
    library = ctypes.pythonapi if name.startswith("Py") else c_library()
    return ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0


@functools.lru_cache(1)
def _loader(generation: int) -> Any:
    """JITLink keeps a module's sections together, within reach of 32-bit offsets.

    A loader holds on to about 10 KB for every module that it has had, so each serves only a few.
    """
    return llvm().create_lljit_compiler(codegen.target_machine(host()), use_jit_link=True)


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
        for name in externals:
            builder.import_symbol(name, known[name] if name in known else c_address(name))
        for name in exports:
            builder.export_symbol(name)
        # LLVM itself may call the C library, for an operation that the processor lacks.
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
