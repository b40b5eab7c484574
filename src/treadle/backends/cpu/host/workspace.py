"""The process's shared native code, and the memory that calls borrow while they run."""

from __future__ import annotations

import ctypes
import marshal
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from treadle import system
from treadle.backends import cache
from treadle.backends.cpu.host import support
from treadle.backends.cpu.host.linker import Library
from treadle.backends.cpu.host.threads import Pool
from treadle.backends.keeping import own_source
from treadle.backends.llvm import codegen, state
from treadle.backends.llvm.module import Module
from treadle.backends.llvm.target import host, llvm
from treadle.loops.system_calls import FREE

_FASTCALL = 0x80


def _shared_code() -> tuple[Library, list[str]]:
    """It is kept by a key that needs none of it written out, which would slow every start."""
    source = own_source()
    key = cache.key_of(("shared", source, sys.version, host(), llvm().llvm_version_info))
    if source is None or (data := cache.fetch(key)) is None:
        module = Module(support.functions(), host(), level=0)
        data = marshal.dumps((codegen.objects(module, 1), module.externals(), module.exports))
        cache.keep(key, data)
    objects, externals, names = marshal.loads(data)
    return Library(objects, externals, names, {}), names


def python_function(address: int, needs: object) -> Callable[..., Any]:
    """Machine code that takes `self`, its arguments and their count, and keeps `needs` alive."""
    name = ctypes.create_string_buffer(b"treadle_call")
    definition = (ctypes.c_void_p * 4)(ctypes.addressof(name), address, _FASTCALL, None)
    make = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, *[ctypes.py_object] * 2)
    made: Callable[..., Any] = make(("PyCFunction_NewEx", ctypes.pythonapi))(
        definition, (name, definition, needs), None
    )
    return made


class Runtime:
    """There is one, and it is never unloaded: freeing code under a running thread would crash."""

    def __init__(self) -> None:
        library, names = _shared_code()
        self.symbols = {name: library.address(name) for name in names}
        self.idle: list[Workspace] = []
        self.pool = Pool(self.symbols)
        self.call: Callable[..., int] = python_function(self.symbols["treadle_call"], library)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))
        system.in_forked_child(self._forget_threads)

    def _forget_threads(self) -> None:
        self.pool = Pool(self.symbols)
        self.idle.clear()


_runtimes: list[Runtime] = []


def runtime() -> Runtime:
    if not _runtimes:
        _runtimes.append(Runtime())  # Of two threads that get here together, the first one counts.
    return _runtimes[0]


class Workspace:
    """The state of each thread of one call at a time, with the heap memory in its slots."""

    def __init__(self, threads: int, room: int) -> None:
        """`room` is the most slots, and the most arguments, that a program may have."""
        self.threads, self.room = threads, room
        stride = (state.SLOTS + 2 * room + 31) // 16 * 16  # No two threads share a cache line.
        self._blocks = np.zeros((threads, stride), np.int64)
        self._arguments = np.zeros(room, np.int64)
        self.address = self._blocks.ctypes.data
        pool = runtime().pool
        pool.start(threads)
        words: dict[int, Any] = {
            state.THREADS: [threads] + [1] * (threads - 1),
            state.STRIDE: stride,
            state.PART: np.arange(threads),
            state.ROOT: self.address,
            state.POOL: pool.address,
            state.ARGUMENTS: self._arguments.ctypes.data,
        }
        for word, value in words.items():
            self._blocks[:, word] = value
        self._free: Any = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(system.c_address(FREE))
        self._slots = self._blocks[:, state.SLOTS :: 2]

    def __del__(self) -> None:
        for address in self._slots[self._slots != 0].tolist():
            self._free(address & -state.PAGE)
