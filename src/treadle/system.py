"""What Python asks of the operating system, on POSIX and on Windows.

What generated code asks of it is in `loops/system_calls.py`.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import os
import struct
import sys
from collections.abc import Callable, Iterator
from typing import Any

WINDOWS = sys.platform == "win32"

# Processes


def in_forked_child(action: Callable[[], object]) -> None:
    if not WINDOWS:
        os.register_at_fork(after_in_child=action)


def hold_while_forking(lock: Any) -> None:
    """A child that was forked while another thread held the lock would wait for it for ever."""
    if not WINDOWS:
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )


def new_event_loop() -> Any:
    """On asyncio's own loop, a server answers less than half as many requests."""
    return importlib.import_module("asyncio" if WINDOWS else "uvloop").new_event_loop()


def on_signal(loop: Any, number: int, action: Callable[[], object]) -> None:
    if WINDOWS:
        import signal

        signal.signal(number, lambda *_: loop.call_soon_threadsafe(action))
    else:
        loop.add_signal_handler(number, action)


# Symbols


@functools.cache
def _libraries() -> list[ctypes.CDLL]:
    if WINDOWS:  # The last two have some of the C library's names too, for slower functions.
        return [ctypes.CDLL(name) for name in ("ucrtbase", "kernel32", "advapi32", "ntdll")]
    if not hasattr(ctypes.CDLL(None), "erf"):
        from ctypes.util import find_library

        ctypes.CDLL(find_library("m"), ctypes.RTLD_GLOBAL)
    return [ctypes.CDLL(None)]


def c_address(name: str) -> int:
    """Where a function of Python, of the C library or of the system is, or 0 if it is nowhere."""
    for library in [ctypes.pythonapi] if name.startswith("Py") else _libraries():
        with contextlib.suppress(AttributeError):
            return ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0
    return 0


def is_in_c_library(name: str) -> bool:
    """`c_address` would also find the functions of whatever else is loaded, such as a BLAS."""
    from ctypes.util import find_library

    own = _libraries() if WINDOWS else [ctypes.CDLL(find_library(part)) for part in "cm"]
    return any(hasattr(library, name) for library in own)


def _call(name: str, *words: Any) -> int:
    """Call a function that takes integers and pointers, and returns a C int."""
    signature = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * len(words))
    return int(signature(c_address(name))(*words))


def _answer(name: str, *words: Any) -> int:
    """The word that a function of Windows writes through its last parameter."""
    if not _call(name, *words, ctypes.byref(answer := ctypes.c_uint64())):
        raise OSError(f"{name} failed")
    return answer.value


# The processor

_THIS_PROCESS, _THIS_PROCESS_TOKEN = -1, -4  # Handles on Windows.


def text_of(*path: str) -> str:
    with open(os.path.join(*path)) as file:
        return file.read().strip()


def cores() -> int:
    """How many processors this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    if WINDOWS:  # A mask covers one group of 64, so it counts only if it has been narrowed.
        own = ctypes.c_uint64()
        with contextlib.suppress(OSError):
            every = _answer("GetProcessAffinityMask", _THIS_PROCESS, ctypes.byref(own))
            if own.value != every:
                return own.value.bit_count()
    return os.cpu_count() or 1


def _data_caches() -> Iterator[tuple[int, int]]:
    """Each one's level and bytes."""
    if WINDOWS:
        records = ctypes.create_string_buffer(1 << 16)
        size = ctypes.c_uint32(len(records))
        if _call("GetLogicalProcessorInformation", records, ctypes.byref(size)):
            found = struct.iter_unpack("8xI4xB3xII4x", records.raw[: size.value])
            yield from ((level, n) for what, level, n, kind in found if what == 2 and kind != 1)
        return
    for k in range(8):
        folder = f"/sys/devices/system/cpu/cpu0/cache/index{k}"
        if text_of(folder, "type") != "Instruction":
            kilobytes = int(text_of(folder, "size").removesuffix("K"))
            yield int(text_of(folder, "level")), kilobytes << 10


def cache_bytes(level: int, default: int) -> int:
    with contextlib.suppress(OSError, ValueError):
        return next((size for found, size in _data_caches() if found == level and size), default)
    return default


# Memory and files


def forbid(address: int, size: int) -> None:
    """Make any access to these pages kill the process."""
    if WINDOWS:
        _answer("VirtualProtect", address, size, 1)  # PAGE_NOACCESS
    else:
        _call("mprotect", address, size, 0)


def trim_heap(used: int = 0) -> None:
    """Have glibc return its free pages. Other C libraries do so unasked, or cannot be asked.

    It passes over the end of any heap but the main thread's. So another thread says how many bytes
    it may have `used`, and holds a block beyond those meanwhile.
    """
    if not c_address("malloc_trim"):
        return
    allocate = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(c_address("malloc"))
    free = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(c_address("free"))
    # A larger block would be mapped by itself.
    *blocks, last = [allocate(1 << 16) for _ in range(1 + (used >> 16))]
    for block in blocks:
        free(block)
    _call("malloc_trim", 0)
    free(last)


def is_private(descriptor: int) -> bool:
    """Whether an open file is this user's, and nobody else but an administrator can write it."""
    if sys.platform == "win32":
        import msvcrt

        trusted = {_own_name(), "S-1-5-18", "S-1-5-32-544", "S-1-3-4"}  # The last means the owner.
        return _writers(msvcrt.get_osfhandle(descriptor)) <= trusted
    status = os.fstat(descriptor)
    return status.st_uid == os.getuid() and not status.st_mode & 0o022


def _name_at(address: int) -> str:
    """The text of one of Windows' security identifiers."""
    _, count, authority = struct.unpack("BB5xB", ctypes.string_at(address, 8))
    parts = struct.unpack(f"{count}I", ctypes.string_at(address + 8, 4 * count))
    return "-".join(map(str, ("S-1", authority, *parts)))


@functools.cache
def _own_name() -> str:
    user = (ctypes.c_uint64 * 32)()
    _answer("GetTokenInformation", _THIS_PROCESS_TOKEN, 1, user, ctypes.sizeof(user))  # TokenUser
    return _name_at(user[0])


def _writers(handle: int) -> set[str]:
    """A file's owner on Windows, and those whom its list allows to change it or that list."""
    owner, entries, whole = (ctypes.c_uint64() for _ in range(3))
    answers = ctypes.byref(owner), None, ctypes.byref(entries), None, ctypes.byref(whole)
    if _call("GetSecurityInfo", handle, 1, 5, *answers):  # Of a file, its owner and its list.
        raise OSError("GetSecurityInfo failed")
    try:
        if not (owner.value and entries.value):  # As on FAT, which has neither.
            return {"anybody"}
        found = {_name_at(owner.value)}
        for k in range(ctypes.c_uint16.from_address(entries.value + 4).value):
            entry = _answer("GetAce", entries.value, k)
            kind, rights = struct.unpack("B3xI", ctypes.string_at(entry, 8))
            if kind != 1 and rights & 0x500C0006:  # It does not deny, and it is about writing.
                found.add(_name_at(entry + 8) if kind in (0, 9) else "anybody")
        return found
    finally:
        _call("LocalFree", whole.value)
