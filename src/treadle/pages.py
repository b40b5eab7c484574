"""Memory for weights, which every call reads from end to end.

In small pages, looking up their addresses takes a fifth of that time. NumPy asks for huge pages
only for an array of 4 MB or more, so smaller ones are laid side by side in a slab that has them. So
are those up to 32 MB, whose pages glibc might keep after they are freed.
"""

from __future__ import annotations

import contextlib
import math
import mmap
import weakref
from typing import Any

import numpy as np

_LINE = 64
_SHARED_BYTES = range(32 << 10, 32 << 20)
_SLAB_BYTES = 64 << 20  # Only the pages that are written take up memory.
# The slab that is being filled, and how far. A thread takes it out while it uses it.
_open: list[tuple[weakref.ref[mmap.mmap], int]] = []


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
    """An array that starts on a cache line."""
    size, raw = math.prod(shape) * dtype.itemsize, None
    if size in _SHARED_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # The kernel has no huge pages, or no more memory.
            raw = _from_slab(size)
    if raw is None:
        room = np.empty(size + _LINE, np.uint8)
        raw = np.frombuffer(room.data, np.uint8, size, -room.ctypes.data % _LINE)
    return raw.view(dtype).reshape(shape)


def aligned_copy(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def sealed(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """The array, made read-only along with those that it is a view of."""
    owner: Any = array
    while isinstance(owner, np.ndarray):
        owner.flags.writeable = False
        owner = owner.base
    return array


def _from_slab(size: int) -> np.ndarray[Any, Any]:
    slab, start = None, 0
    with contextlib.suppress(IndexError):
        last, start = _open.pop()
        slab = last()
    if slab is None or start + size > _SLAB_BYTES:
        slab, start = mmap.mmap(-1, _SLAB_BYTES, mmap.MAP_PRIVATE), 0
        slab.madvise(mmap.MADV_HUGEPAGE)
    _open.append((weakref.ref(slab), start + size + -size % _LINE))
    raw = np.frombuffer(slab, np.uint8, size, start)
    # The array's own pages go back with it, however long its neighbours live.
    skipped = -start % mmap.PAGESIZE
    if (own := (size - skipped) & -mmap.PAGESIZE) > 0:
        weakref.finalize(raw, _release, slab, start + skipped, own).atexit = False
    return raw


def _release(slab: mmap.mmap, start: int, size: int) -> None:
    with contextlib.suppress(OSError):  # The process has locked its memory.
        slab.madvise(mmap.MADV_DONTNEED, start, size)
