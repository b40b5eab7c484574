"""A debugging mode in which reading or writing past any array kills the process.

`TREADLE_GUARD_PAGES=end` puts a page that cannot be touched right after every argument, result,
constant and temporary, and `=start` right before. Each temporary is mapped anew through Python, so
this is slow.
"""

from __future__ import annotations

import ctypes
import math
import mmap
import os

import numpy as np

from treadle import system
from treadle.backends.cpu.host.workspace import Workspace
from treadle.backends.llvm import state
from treadle.graph.dtypes import UINT8, Array, DType

_blocks: dict[int, Array] = {}  # What slots hold, by address.


def is_on() -> bool:
    return os.environ.get("TREADLE_GUARD_PAGES", "0") not in ("", "0")


def empty(shape: tuple[int, ...], dtype: DType) -> Array:
    size, page = math.prod(shape) * dtype.itemsize, mmap.PAGESIZE
    inner = -(-size // page) * page
    whole = np.frombuffer(mmap.mmap(-1, inner + 2 * page), UINT8)
    whole[page : page + inner] = 0xFF  # NaNs, so that reading what was never written shows.
    for fence in (0, page + inner):
        system.forbid(whole.ctypes.data + fence, page)
    start = page if os.environ.get("TREADLE_GUARD_PAGES") == "start" else page + inner - size
    return np.ndarray(shape, dtype, whole, start)


def copy(array: Array) -> Array:
    fenced = empty(array.shape, array.dtype.newbyteorder("="))
    fenced[...] = array
    return fenced


def reserve(root: int, part: int, slot: int, size: int, keep: int) -> None:
    """Give one thread's slot exactly `size` bytes."""
    stride = ctypes.c_int64.from_address(root + 8 * state.STRIDE).value
    words = (ctypes.c_int64 * 2).from_address(root + 8 * (part * stride + state.SLOTS + 2 * slot))
    old, new = _blocks.pop(words[0], None), empty((size,), UINT8)
    if keep and old is not None:
        new[: old.size] = old[:size]
    words[:] = [new.ctypes.data, size]
    _blocks[words[0]] = new


class GuardedWorkspace(Workspace):
    def __del__(self, blocks: dict[int, Array] = _blocks) -> None:
        for address in self._slots.ravel().tolist():
            blocks.pop(address, None)
