"""What a compiled program for a GPU is, and what it needs of the device that runs it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from treadle.backends.artifact import Artifact
from treadle.backends.cuda.record import Gemm
from treadle.graph.dtypes import Array, DType

# CUDA's default stream, which PyTorch and CuPy call 0. The bindings can be set to read 0 otherwise.
LEGACY_STREAM = 1
# Calls with no array on a GPU run on the one with this number, modulo how many there are, if it is
# set. A server's partitions set it.
GPU_TURN: ContextVar[int | None] = ContextVar("gpu_turn", default=None)


class Entry(NamedTuple):
    """How to launch one kernel."""

    name: str
    block_threads: int
    arguments: int  # Words, with the record's address and the serial number.
    shared: list[int]  # The bytes of each array in shared memory.
    is_cooperative: bool  # Its blocks wait for each other, so all must be running at once.
    may_fail: bool
    adds_atomically: bool  # Then a sum of floats depends on the threads' order.


@dataclass(frozen=True)
class DeviceArtifact(Artifact):
    """`code` is the host's, and `entries` are by position in `kernels`. The rest are cuBLAS's."""

    device_code: bytes
    entries: dict[int, Entry]
    record_words: int
    thorough: DeviceArtifact | None  # What to run instead, if this one raises `NeedsHost`.


class OnDevice(NamedTuple):
    """Another library's array, dense and in row-major order."""

    address: int
    owner: Any


class Placement(NamedTuple):
    """Where a call's arguments are, and so where it runs and where its results go."""

    ordinal: int
    stream: int  # The library's current one.
    new: Callable[[Sequence[int], DType], OnDevice]


class Stream(Protocol):
    """One call's work, which happens in order. Addresses are the device's, and sizes are bytes."""

    constants: list[int]

    def allocate(self, size: int) -> int: ...
    def free(self, address: int) -> None: ...
    def copy(self, target: int, source: int, size: int) -> None: ...
    def upload(self, target: int, array: Array) -> None: ...
    def launch(self, kernel: int, blocks: int, arguments: Array) -> None: ...
    def multiply(self, gemm: Gemm) -> None: ...

    def download(self, array: Array, source: int) -> None:
        """This waits for all that came before."""


class Loaded(Protocol):
    def stream(self, placement: Placement | None) -> AbstractContextManager[Stream]:
        """On leaving, whatever it has allocated is freed."""
