"""One thread at a time compiles a function. Other functions compile meanwhile."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterator

from treadle import system

_locks: weakref.WeakKeyDictionary[object, threading.Lock] = weakref.WeakKeyDictionary()
_thread = threading.local()

# The threads that hold them do not exist in a child.
system.in_forked_child(_locks.clear)


@contextlib.contextmanager
def alone_with(owner: object) -> Iterator[None]:
    """A thread that is already compiling never waits: at worst a program is made twice."""
    lock = _locks.setdefault(owner, threading.Lock())
    is_nested = getattr(_thread, "is_compiling", False)
    held = lock.acquire(blocking=not is_nested)
    try:
        _thread.is_compiling = True
        yield
    finally:
        _thread.is_compiling = is_nested
        if held:
            lock.release()
