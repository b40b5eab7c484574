"""One call of a program: the host's code runs, and asks Python for memory and for launches."""

from __future__ import annotations

import contextlib
import ctypes
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from treadle.backends.artifact import Callback, Check, Late, Operand
from treadle.backends.cpu.host.linker import Library
from treadle.backends.cuda import record
from treadle.backends.cuda.host.device import DeviceArtifact, Loaded, OnDevice, Placement, Stream
from treadle.backends.cuda.passes import NeedsHost
from treadle.backends.llvm import state
from treadle.errors import located
from treadle.graph.dtypes import Array, DType

_LARGEST = 1 << 46
_Word = ctypes.c_int64
_Main = ctypes.CFUNCTYPE(_Word, _Word, _Word, _Word)
_running: dict[int, _Call] = {}  # By the address of their state.
# What a service answers if it has worked. One that Ctrl-C stopped on the way in answers anything.
SERVED = 0x5E21ED5E21ED


def _service(method: Callable[..., None], count: int) -> Any:
    """A method as a C function. An exception waits in the call until the host's code has left."""

    def serve(address: int, *words: int) -> int:
        call = _running[address]
        try:
            method(call, *words)
        except BaseException as error:
            call.error = error
            return 0
        return SERVED

    return ctypes.CFUNCTYPE(_Word, *[_Word] * count)(serve)


def _words_at(address: int, count: int) -> Array:
    memory: Any = (_Word * count).from_address(address)
    return np.frombuffer(memory, np.int64)


class _Call:
    def __init__(
        self,
        artifact: DeviceArtifact,
        stream: Stream,
        placement: Placement | None,
        timers: Array | None,
    ) -> None:
        self.artifact, self.stream, self.placement, self.timers = (
            artifact,
            stream,
            placement,
            timers,
        )
        self.state = np.zeros(state.SLOTS + 2 * artifact.slots, np.int64)
        self.record = self.uploaded(np.zeros(artifact.record_words, np.int64))
        self.error: BaseException | None = None
        self.late: dict[int, Array | OnDevice] = {}
        self._serial, self._may_have_failed = 0, False
        self._retired: list[int] = []  # Memory that the next launch may still be given.

    def allocate(self, size: int) -> int:
        if not 0 <= size <= _LARGEST:
            raise MemoryError(located("a compiled function could not allocate an array"))
        return self.stream.allocate(size)

    def new(self, shape: Sequence[int], dtype: DType) -> Array | OnDevice:
        """An array of the kind that the caller gets."""
        return self.placement.new(shape, dtype) if self.placement else np.empty(shape, dtype)

    def word(self, x: Any, operand: Operand) -> int:
        if operand.is_number:
            return int(np.array(x, operand.dtype).view(np.int64))
        return x.address if isinstance(x, OnDevice) else self.uploaded(x)

    def uploaded(self, array: Array) -> int:
        self.stream.upload(address := self.allocate(array.nbytes), array)
        return address

    def downloaded(self, address: int, shape: Sequence[int], dtype: Any) -> Array:
        self.stream.download(array := np.empty(shape, dtype), address)
        return array

    def run(self, main: Callable[..., int], arguments: list[int]) -> None:
        given, table = (np.array(x, np.int64) for x in (arguments, self.stream.constants))
        _running[address := self.state.ctypes.data] = self
        try:
            status = main(address, given.ctypes.data, table.ctypes.data)
        finally:
            del _running[address]
        error, self.error = self.error, None
        if error is None and status:  # ctypes drops what is raised outside the service's `try`.
            raise KeyboardInterrupt
        if error is None or isinstance(error, MemoryError):
            self._raise_failure()
        if error is not None:
            raise error

    def grow(self, slot: int, size: int, keep: int) -> None:
        words = self.state[state.SLOTS + 2 * slot :]
        old, capacity = map(int, words[:2])
        size = max(size, 2 * capacity) if keep else size  # So that growing costs linear time.
        words[:2] = self.allocate(size), size
        if keep and capacity:
            self.stream.copy(int(words[0]), old, capacity)
        self._retired += [old] * bool(capacity)

    def serve(self, site: int, place: int) -> None:
        if site == record.LAUNCH:
            self._launch(place)
            return
        self._raise_failure()  # It came first, and what the device holds means nothing after it.
        if site == record.FETCH:
            word = _words_at(place, 1)
            self.stream.download(word, self.record + 8 * int(word[0]))
        elif site == record.MULTIPLY:
            self._multiply(*_words_at(place, 1 + len(record.Gemm._fields)).tolist())
        elif site == record.FAIL:
            raise self._failure(int(_words_at(place, 1)[0]), place + 8)
        else:
            self._show(self.artifact.sites[site], place)

    def _launch(self, place: int) -> None:
        kernel, blocks = map(int, _words_at(place, 2))
        entry, self._serial = self.artifact.entries[kernel], self._serial + 1
        arguments = _words_at(place, entry.arguments).copy()
        arguments[:2] = self.record, self._serial
        with self._launching(kernel):
            self.stream.launch(kernel, blocks, arguments)
        self._may_have_failed |= entry.may_fail

    def _multiply(self, kernel: int, *words: int) -> None:
        x = record.Gemm(*words)
        with self._launching(kernel):
            if x.k == 0:  # The result is dense.
                self.stream.upload(x.c, np.zeros(x.batch * x.m * x.n * x.itemsize, np.uint8))
            elif x.batch and x.m and x.n:
                self.stream.multiply(x)

    @contextlib.contextmanager
    def _launching(self, kernel: int) -> Iterator[None]:
        start = self._clock()
        yield
        if self.timers is not None:
            self.timers[kernel] += self._clock() - start
        while self._retired:
            self.stream.free(self._retired.pop())

    def _clock(self) -> int:
        if self.timers is not None:
            self.downloaded(self.record, (), np.int64)
        return time.perf_counter_ns()

    def _raise_failure(self) -> None:
        if self._may_have_failed:
            self._may_have_failed = False
            words = self.downloaded(self.record, (record.CELLS,), np.int64)
            if words[record.FAILED_IN]:
                raise self._failure(int(words[record.SITE]), words[record.DETAILS :].ctypes.data)

    def _failure(self, site: int, place: int) -> BaseException:
        check = self.artifact.sites[site]
        assert isinstance(check, Check)
        words = _words_at(place, len(check.details))
        details = [np.array(words[k:].view(x.dtype)[0]) for k, x in enumerate(check.details)]
        return check.failure.exception(details, check.source)

    def _show(self, site: Check | Callback | Late, place: int) -> None:
        def following(operand: Operand) -> tuple[int, list[int], Any]:
            nonlocal place
            address, *shape = _words_at(place, 1 + operand.rank).tolist()
            place += 8 * (1 + operand.rank)
            return address, shape, operand.dtype

        if isinstance(site, Late):
            address, shape, dtype = following(site.array)
            self.late[site.position] = new = self.new(shape, dtype)
            if isinstance(new, OnDevice):
                self.stream.copy(new.address, address, math.prod(shape) * dtype.itemsize)
            else:
                self.stream.download(new, address)
        elif isinstance(site, Check):
            details = [self.downloaded(*following(x)) for x in site.details]
            raise site.failure.exception(details, site.source)
        else:
            given = site.target(*[self.downloaded(*following(x)) for x in site.inputs])
            for operand, array in zip(site.outputs, given, strict=True):
                address, shape, dtype = following(operand)
                if (whole := np.empty(shape, dtype)).size:
                    whole[...] = array
                    self.stream.upload(address, whole)


_SERVICES = {"device_grow": _service(_Call.grow, 4), "device_serve": _service(_Call.serve, 3)}


class Caller:
    """From the graph's inputs to its results. NumPy's arrays are copied there and back."""

    def __init__(self, artifact: DeviceArtifact, loaded: Loaded, thorough: Caller | None) -> None:
        self.artifact, self.loaded, self.thorough = artifact, loaded, thorough
        known = {name: ctypes.cast(x, ctypes.c_void_p).value or 0 for name, x in _SERVICES.items()}
        self._library = Library(artifact.code, artifact.externals, ["main"], known)
        self._main = _Main(self._library.address("main"))
        self._shapes = [
            None if x.shape is None else compile(f"[{', '.join(x.shape)}]", "<shape>", "eval")
            for x in artifact.results
        ]

    def __call__(self, *given: Any, placement: Placement | None = None) -> list[Any]:
        if self.thorough is None:
            return self._run(given, placement)
        written = (given[x.replaces] for x in self.artifact.results if x.replaces is not None)
        if not any(isinstance(x, OnDevice) for x in written):  # Then it can be started again.
            with contextlib.suppress(NeedsHost):
                return self._run(given, placement)
        return self.thorough(*given, placement=placement)

    def _run(self, given: Sequence[Any], placement: Placement | None) -> list[Any]:
        artifact = self.artifact
        inputs = [
            x
            if operand.is_number or isinstance(x, OnDevice)
            else np.asarray(x, operand.dtype.type, order="C")
            for x, operand in zip(given, artifact.inputs)
        ]
        names = {f"a{k}": x for k, x in enumerate(inputs)}
        with self.loaded.stream(placement) as stream:
            call = _Call(artifact, stream, placement, given[-1] if artifact.timed else None)
            words = list(map(call.word, inputs, artifact.inputs))
            homes: dict[int, tuple[int, Array | OnDevice]] = {}
            for k, (result, shape) in enumerate(zip(artifact.results, self._shapes)):
                if result.replaces is not None:
                    homes[k] = words[result.replaces], inputs[result.replaces]
                elif shape is not None:
                    new = call.new(eval(shape, names), result.dtype)
                    words.append(
                        new.address if isinstance(new, OnDevice) else call.allocate(new.nbytes)
                    )
                    homes[k] = words[-1], new
            try:
                call.run(self._main, words)
            except NeedsHost:
                homes.clear()
                raise
            finally:  # As on a processor, what was written before an error stays written.
                for address, array in homes.values():
                    if not isinstance(array, OnDevice):
                        stream.download(array, address)
        results = [homes[k][1] if k in homes else call.late[k] for k in range(len(self._shapes))]
        return [x.owner if isinstance(x, OnDevice) else x for x in results]
