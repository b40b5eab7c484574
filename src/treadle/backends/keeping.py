"""Artifacts in the disk cache, so that a graph is compiled once and not once in each process.

The key covers the graph, the options, the back end's target, Treadle's own source, and the releases
of the libraries that take part in a compile. Weights are not stored: an entry says where they lie
among the graph's own constants.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import io
import marshal
import os
import pickle
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from treadle.backends import cache
from treadle.backends.artifact import Artifact
from treadle.backends.fingerprint import LARGE_BYTES, Fingerprint, Opaque, in_memory_order
from treadle.errors import Source
from treadle.graph.dtypes import Array
from treadle.graph.ir import Block

_IMPORTED_AT = time.time_ns()
_ROOT = os.path.dirname(os.path.dirname(__file__))
_MOST_BYTES = cache.LIMIT_BYTES // 8  # A larger entry would push out too many others.


def kept(graph: Block, options: object, make: Callable[[], Artifact]) -> Artifact:
    """The artifact that `make` gives for this graph, from the cache if it is there."""
    try:
        marks = Fingerprint(graph)
    except Opaque:
        return make()
    # Looking at Treadle's source takes time, so its digest is in the entry: a miss need not wait.
    releases = sys.version, np.__version__, getattr(sys.modules.get("ml_dtypes"), "__version__", "")
    key = cache.key_of((marks.digest, options, _ROOT, releases))
    if (data := cache.fetch(key)) is not None and data[:64].decode() == own_source():
        with contextlib.suppress(Exception):  # It may name a class that has since gone.
            artifact, scipy = _Reader(data[64:], marks).load()
            if isinstance(artifact, Artifact) and scipy == _scipy_release(artifact):
                return artifact
    artifact, file = make(), io.BytesIO()
    if (source := own_source()) is None:
        return artifact
    with contextlib.suppress(pickle.PicklingError, AttributeError, TypeError):
        _Writer(file, marks).dump((artifact, _scipy_release(artifact)))
        cache.keep(key, source.encode() + file.getvalue())
    return artifact


@functools.cache
def own_source() -> str | None:
    """A digest of Treadle's files. None if they may not be the ones that were imported."""
    try:
        marks = sorted(_marks(_ROOT))
    except OSError:
        return None
    if not marks or any(changed > _IMPORTED_AT for _, changed, _ in marks):
        return None
    return hashlib.sha256(marshal.dumps(marks, 2)).hexdigest()


def _marks(folder: str) -> Iterator[tuple[str, int, int | bytes]]:
    """Each file's path and time of change, with its size.

    Reading them all would take longer than tracing does. But archives and reproducible builds set
    times in whole seconds, the same for every release, and then only the contents can tell.
    """
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.endswith(".py"):
                status = entry.stat()
                if status.st_mtime_ns % 10**9:
                    yield entry.path, status.st_mtime_ns, status.st_size
                else:
                    with open(entry, "rb") as file:
                        yield entry.path, status.st_mtime_ns, file.read()
            elif entry.name != "__pycache__" and entry.is_dir():
                yield from _marks(entry.path)


def _scipy_release(artifact: Artifact) -> str | None:
    """Its LAPACK decides the width of integers and the size of workspaces."""
    if not any(isinstance(x, str) for x in artifact.constants):
        return None
    import scipy

    return str(scipy.__version__)


def _address(array: Array) -> int:
    return int(array.ctypes.data)


class _Writer(pickle.Pickler):
    def __init__(self, file: io.BytesIO, marks: Fingerprint) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.marks, self.stored = marks, 0
        self.spans = [
            (k, *byte_bounds(x))
            for k, x in enumerate(marks.arrays)
            if in_memory_order(x).flags.c_contiguous  # The digest covers no gaps.
        ]

    def persistent_id(self, x: Any) -> Any:
        if (position := self.marks.positions.get(id(x))) is not None:
            return "object", position
        if type(x) is Source:  # A line of the compile's caller, which the graph does not name.
            return ("nothing",)
        if not isinstance(x, np.ndarray) or x.nbytes <= LARGE_BYTES:
            return None
        for k, array in enumerate(self.marks.arrays):
            if array is x:
                return "array", k
        low, high = byte_bounds(x)
        for k, start, stop in self.spans:
            if start <= low and high <= stop:
                return "part", k, x.shape, x.dtype, _address(x) - start, x.strides
        self.stored += x.nbytes
        if self.stored > _MOST_BYTES:
            raise pickle.PicklingError("too many constants were computed in the compile")
        return None


class _Reader(pickle.Unpickler):
    """An entry holds machine code, so unpickling it trusts it no further than running it does."""

    def __init__(self, data: bytes, marks: Fingerprint) -> None:
        super().__init__(io.BytesIO(data))
        self.marks = marks

    def persistent_load(self, name: Any) -> Any:
        match name:
            case "object", position:
                return self.marks.objects[position]
            case "array", k:
                return self.marks.arrays[k]
            case "part", k, shape, dtype, offset, strides:
                memory = in_memory_order(self.marks.arrays[k]).ravel().view(np.uint8)
                return np.ndarray(shape, dtype, memory, offset, strides)
        return None
