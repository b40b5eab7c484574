"""The container of a saved function: a safetensors file with a version and a checksum."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import math
import mmap
import os
import threading
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from treadle.errors import FormatError
from treadle.graph import shelves
from treadle.graph.build import constant
from treadle.graph.dtypes import UINT8, Array, DType
from treadle.graph.ir import Value
from treadle.pages import aligned_empty, sealed

VERSION = 1
# The checksum is of the whole file, with these digits in its own place.
_BLANK = "0" * 64
_THREAD_BYTES = 1 << 22
_DTYPES = {"BOOL": "bool", "BF16": "bfloat16"} | {
    f"{name[0].upper()}{bits}": f"{name}{bits}"
    for name in ("int", "uint", "float")
    for bits in (8, 16, 32, 64)
    if (name, bits) != ("float", 8)
}


def dtype_named(name: str) -> DType:
    if name == "bfloat16":
        import ml_dtypes

        bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
        return bfloat16
    if name not in (*_DTYPES.values(), "complex64", "complex128"):
        raise ValueError(f"there is no dtype {name!r}")
    return np.dtype(name)


def write(path: Path, function: dict[str, Any], tensors: dict[str, Array]) -> None:
    """Write the file whole or not at all, so that no reader sees a part of it."""
    import safetensors.numpy

    contents = {"sha256": _BLANK, "version": VERSION, "function": function}
    metadata = {"treadle": json.dumps(contents, separators=(",", ":"))}
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        draft.touch(exist_ok=False)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, str(path)) from None
    try:
        mode = draft.stat().st_mode  # What the umask allows; safetensors may narrow it.
        safetensors.numpy.save_file(tensors, draft, metadata)
        draft.chmod(mode)
        with open(draft, "r+b") as file, mmap.mmap(file.fileno(), 0) as data:
            place = data.find(_BLANK.encode())
            data[place : place + len(_BLANK)] = hashlib.sha256(data).hexdigest().encode()
            data.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


class Contents(NamedTuple):
    """A whole file. A map of it would change, or kill the process, when the file is written.

    Each tensor has memory of its own, as a constant, so that it can be shelved.
    """

    head: bytes
    pieces: dict[tuple[int, int], Value]  # All that follows, by where each starts and stops.

    def arrays(self) -> list[Any]:
        return [x.data for x in self.pieces.values()]

    @property
    def size(self) -> int:
        return len(self.head) + sum(stop - start for start, stop in self.pieces)

    def as_bytes(self) -> bytes:
        data = b"".join([self.head, *self.arrays()])
        shelves.put_away()
        return data


def read(file: BinaryIO, path: str) -> Contents:
    if (head := file.read(9))[8:] != b"{":
        raise FormatError(f"{path} is not a file that td.save wrote")
    start, size = 8 + int.from_bytes(head[:8], "little"), file.seek(0, os.SEEK_END)
    if start > size:
        raise FormatError(f"{path} is cut short: its header alone needs {start} bytes")
    file.seek(0)
    head, cuts, pieces = file.read(start), {0, size - start}, {}
    with contextlib.suppress(Exception):  # `parse` says what is wrong.
        entries = (x.get("data_offsets", ()) for x in json.loads(head[8:]).values())
        cuts |= {n for ends in entries for n in ends if type(n) is int and 0 < n < size - start}
    for low, high in itertools.pairwise(sorted(cuts)):
        piece = aligned_empty((high - low,), UINT8)
        if file.readinto(piece) < piece.size:  # type: ignore[attr-defined]
            raise FormatError(f"{path} was cut short while it was being read")
        pieces[low, high] = constant(sealed(piece), as_it_is=True)
    return Contents(head, pieces)


class Checksum:
    """A file's checksum. For a large one, another thread tests it while this one reads on."""

    def __init__(self, file: Contents, claimed: str, path: str) -> None:
        self.claimed, self._path, self._found = claimed, path, ""

        def compute() -> None:
            digest = hashlib.sha256(file.head.replace(claimed.encode(), _BLANK.encode(), 1))
            for array in file.arrays():
                digest.update(array)
            self._found = digest.hexdigest()

        self._compute, self._thread = compute, threading.Thread(target=compute)
        if file.size > _THREAD_BYTES:
            with contextlib.suppress(RuntimeError):  # No thread is to be had.
                self._thread.start()

    def confirm(self) -> None:
        if self._thread.ident is not None:
            self._thread.join()
        if not self._found:
            self._compute()
        if self._found != self.claimed:
            message = "is cut short or has been altered: its checksum does not match"
            raise FormatError(f"{self._path} {message}")


def parse(file: Contents, path: str) -> tuple[dict[str, Any], dict[str, Array], Checksum | None]:
    """The function's description, the tensors, and the checksum to confirm."""
    header = json.loads(file.head[8:])
    metadata = header.pop("__metadata__", {})
    if "treadle" not in metadata:
        raise FormatError(f"{path} holds tensors, but no function that td.save wrote")
    contents = json.loads(metadata["treadle"])
    if contents["version"] > VERSION:
        raise FormatError(
            f"{path} has format version {contents['version']}, and this release of Treadle reads "
            f"up to {VERSION}. Open it with a newer release."
        )
    checksum = Checksum(file, contents["sha256"], path)
    try:
        tensors = {name: _tensor(file, **entry) for name, entry in header.items()}
        return contents["function"], tensors, checksum
    except Exception:
        checksum.confirm()  # If it fails, that is the cause.
        raise


def _tensor(file: Contents, dtype: str, shape: list[int], data_offsets: list[int]) -> Array:
    (start, stop), kind = data_offsets, dtype_named(_DTYPES[dtype])
    piece = file.pieces.get((start, stop))
    raw: Any = np.empty(0, UINT8) if piece is None else piece.data
    if not raw.size == stop - start == math.prod(shape) * kind.itemsize:
        raise ValueError("a tensor does not fit its place")
    return raw.view(kind).reshape(shape)  # type: ignore[no-any-return]
