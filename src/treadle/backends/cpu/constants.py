"""Constants as the code reads them: dense and aligned, or packed into panels for products."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable

import numpy as np
from numpy.lib.array_utils import byte_bounds

from treadle.backends.artifact import Packed
from treadle.graph import ops, shelves
from treadle.graph.dtypes import Array
from treadle.graph.ir import Value
from treadle.pages import aligned_copy, aligned_empty

# Every program that multiplies by a matrix shares one packed copy, by the panels' width.
_packed: weakref.WeakKeyDictionary[Value, dict[int, Value]] = weakref.WeakKeyDictionary()


def pack(b: Value, width: int) -> Value:
    """`b[..., k, n]` as `[..., panels, k, width]`, with zeros after its last column."""
    assert b.data is not None
    made = _packed.setdefault(b, {})
    if width not in made:
        *batch, k, n = b.data.shape
        packed = aligned_empty((*batch, -(-n // width), k, width), b.dtype)
        packed[..., n // width :, :, n % width :] = 0
        for panels, columns in _alike(packed, b.data):
            panels[...] = columns
        made[width] = ops.constant(packed)
        shelves.can_remake(b, functools.partial(_unpack, packed))
    return made[width]


def _unpack(packed: Array, matrix: Array) -> None:
    for panels, columns in _alike(packed, matrix):
        columns[...] = panels


def _alike(packed: Array, matrix: Array) -> list[tuple[Array, Array]]:
    """Views of the same elements in both: the whole panels, and then the rest."""
    *batch, k, n = matrix.shape
    whole, rest = divmod(n, width := packed.shape[-1])
    columns = matrix[..., : whole * width].reshape(*batch, k, whole, width)
    return [
        (packed[..., :whole, :, :], np.moveaxis(columns, -2, -3)),
        (packed[..., whole:, :, :rest], matrix[..., None, :, whole * width :]),
    ][: 1 + bool(rest)]


def described(
    entries: Iterable[Array | str], packs: list[tuple[Value, int]]
) -> list[Array | Packed | str]:
    """A table's entries, with those that lie in one of these packed matrices named as such."""
    spans = [(b, width, *byte_bounds(np.asarray(pack(b, width).data))) for b, width in packs]

    def describe(entry: Array | str) -> Array | Packed | str:
        if isinstance(entry, np.ndarray) and entry.flags.c_contiguous:
            address = entry.ctypes.data
            for b, width, start, stop in spans:
                if b.data is not None and start <= address < stop:
                    return Packed(b.data, width, address - start, b)
        return entry

    return list(map(describe, entries))


def prepared(entry: Array | Packed, alive: list[Value]) -> Array:
    """An array that starts where the entry's elements do. It is shared while `alive` is kept."""
    if isinstance(entry, Packed):
        alive.append(matrix := ops.constant(entry.matrix))
        packed = np.asarray(pack(matrix, entry.width).data)
        entry = packed.ravel()[entry.start // packed.itemsize :]
    # Aligning small weights would double their memory, for each program, and gain nothing.
    is_large = entry.nbytes > (1 << 14 if entry.itemsize <= 2 else 1 << 20)
    if entry.flags.c_contiguous and (is_large or entry.ctypes.data % 64 == 0):
        return entry
    return aligned_copy(entry)
