"""Memory for large results, used again once the caller has dropped them.

The C library gives such blocks back to the system, and faulting in fresh pages can take longer
than the kernel that fills them.
"""

from __future__ import annotations

import collections
import contextlib
import math

import numpy as np

from treadle.graph.dtypes import Array, DType

LARGE_BYTES = 32 << 20  # Below this the C library keeps what is freed.
_KEPT_BYTES = 128 << 20  # For each of at most two blocks.

_spare: collections.deque[Array] = collections.deque(maxlen=2)


class _Lease:
    """The base of a result and of all its views, so it dies with the last of them."""

    def __init__(self, block: Array) -> None:
        self.block, self.spare = block, _spare
        self.__array_interface__ = block.__array_interface__

    def __del__(self) -> None:
        self.spare.append(self.block)


def empty(shape: tuple[int, ...], dtype: DType) -> Array:
    size = math.prod(shape) * dtype.itemsize
    if not LARGE_BYTES <= size <= _KEPT_BYTES:
        return np.empty(shape, dtype)
    block = None
    with contextlib.suppress(IndexError):
        block = _spare.pop()
    if block is None or not size <= block.size < 2 * size:
        block = np.empty(size, np.uint8)
    return np.asarray(_Lease(block))[:size].view(dtype).reshape(shape)
