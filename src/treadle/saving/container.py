"""The container of a saved function: a safetensors file with a version and a checksum."""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import mmap
import os
import threading
from pathlib import Path
from typing import Any

import numpy as np

from treadle.errors import FormatError
from treadle.graph.dtypes import Array, DType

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


def read(path: Path) -> bytes:
    """The whole file. A map of it would change, or kill the process, when the file is written."""
    with open(path, "rb", buffering=0) as file:
        if file.read(9)[8:] != b"{":
            raise FormatError(f"{path} is not a file that td.save wrote")
        file.seek(0)
        return file.readall()


class Checksum:
    """A file's checksum. For a large one, another thread tests it while this one reads on."""

    def __init__(self, data: bytes, claimed: str, header_end: int, path: str) -> None:
        self.claimed, self._path, self._found = claimed, path, ""

        def compute() -> None:
            self._found = _checksum(data, data.find(claimed.encode(), 0, header_end))

        self._compute, self._thread = compute, threading.Thread(target=compute)
        if len(data) > _THREAD_BYTES:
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


def parse(data: bytes, path: str) -> tuple[dict[str, Any], dict[str, Array], Checksum | None]:
    """The function's description, the tensors as views of `data`, and the checksum to confirm."""
    start = 8 + int.from_bytes(data[:8], "little")
    if start > len(data):
        raise FormatError(f"{path} is cut short: its header alone needs {start} bytes")
    header = json.loads(data[8:start])
    metadata = header.pop("__metadata__", {})
    if "treadle" not in metadata:
        raise FormatError(f"{path} holds tensors, but no function that td.save wrote")
    contents = json.loads(metadata["treadle"])
    if contents["version"] > VERSION:
        raise FormatError(
            f"{path} has format version {contents['version']}, and this release of Treadle reads "
            f"up to {VERSION}. Open it with a newer release."
        )
    checksum, body = Checksum(data, contents["sha256"], start, path), memoryview(data)[start:]
    try:
        tensors = {name: _tensor(body, **entry) for name, entry in header.items()}
        return contents["function"], tensors, checksum
    except Exception:
        checksum.confirm()  # If it fails, that is the cause.
        raise


def _checksum(data: bytes, place: int) -> str:
    digest = hashlib.sha256(data[:place] + _BLANK.encode())
    digest.update(memoryview(data)[place + len(_BLANK) :])
    return digest.hexdigest()


def _tensor(body: memoryview, dtype: str, shape: list[int], data_offsets: list[int]) -> Array:
    start, stop = data_offsets
    flat = np.frombuffer(body[start:stop], dtype_named(_DTYPES[dtype]))
    if flat.size != math.prod(shape) or not flat.flags.aligned:
        raise ValueError("a tensor does not fit its place")
    return flat.reshape(shape)
