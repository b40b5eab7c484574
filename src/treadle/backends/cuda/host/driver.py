"""Running kernels on a GPU, through NVIDIA's driver API.

Treadle works in each device's primary context, as PyTorch, JAX and CuPy do, and leaves the calling
thread's current context as it found it.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from treadle.backends.cuda import ptx
from treadle.backends.cuda.host import cublas
from treadle.backends.cuda.host.device import GPU_TURN, DeviceArtifact, Placement
from treadle.backends.cuda.record import Gemm
from treadle.errors import UnsupportedError, how_to_install, located
from treadle.graph.dtypes import Array

_KEPT_BYTES = 256 << 20  # What the pool holds on to between calls.
_INSTEAD = 'backend="cuda-simulator" runs the same kernels without one.'


def _bindings() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError:
        message = f'backend="cuda" needs an NVIDIA GPU and its libraries. {_INSTEAD}'
        raise UnsupportedError(located(f"{message} {how_to_install('cuda')}")) from None
    return driver


@functools.cache
def _driver() -> Any:
    driver = _bindings()
    try:
        (status,) = driver.cuInit(0)
        reason = f"cuInit gave {status.name}" if status else ""
    except RuntimeError:  # The bindings load the driver's library at the first call.
        reason = "no driver is installed"
    if not reason and (version := driver.cuDriverGetVersion()[1]) < ptx.OLDEST_DRIVER:
        reason = f"the driver is for CUDA {version // 1000}.{version % 1000 // 10}, before 12.1"
    if reason:
        message = f'backend="cuda" needs an NVIDIA GPU, but {reason}.'
        raise UnsupportedError(located(f"{message} {_INSTEAD}"))
    return driver


def _call(name: str, *arguments: Any) -> Any:
    """The bindings return a status, and then what C returns through pointers."""
    status, *results = getattr(_driver(), name)(*arguments)
    if status:
        error = MemoryError if status.name == "CUDA_ERROR_OUT_OF_MEMORY" else RuntimeError
        is_forked = status.name == "CUDA_ERROR_NOT_INITIALIZED"  # `cuInit` has worked before.
        advice = ". CUDA does not survive a fork: start processes with spawn" * is_forked
        raise error(located(f"{name} failed with {status.name}{advice}"))
    return results[0] if results else None


class _Gpu:
    """Its context and its pool last as long as the process."""

    def __init__(self, ordinal: int) -> None:
        driver, self.device = _driver(), _call("cuDeviceGet", ordinal)
        if (major := self._attribute("COMPUTE_CAPABILITY_MAJOR")) < ptx.OLDEST_DEVICE:
            message = f"GPU {ordinal} has compute capability {major}, and Treadle needs 8 or more"
            raise UnsupportedError(located(message))
        for feature in ("MEMORY_POOLS_SUPPORTED", "COOPERATIVE_LAUNCH"):
            if not self._attribute(feature):
                raise UnsupportedError(located(f"GPU {ordinal} lacks {feature}"))
        self.idle_handles: list[cublas.Handle] = []
        self.processors = self._attribute("MULTIPROCESSOR_COUNT")
        self.context = _call("cuDevicePrimaryCtxRetain", self.device)
        # A pool of our own, since the default one's threshold belongs to the whole process.
        wanted = driver.CUmemPoolProps()
        wanted.allocType = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        wanted.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        wanted.location.id = ordinal
        threshold = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        with self.current():
            self.pool = _call("cuMemPoolCreate", wanted)
            _call("cuMemPoolSetAttribute", self.pool, threshold, driver.cuuint64_t(_KEPT_BYTES))

    def _attribute(self, name: str) -> int:
        attribute = getattr(_driver().CUdevice_attribute, "CU_DEVICE_ATTRIBUTE_" + name)
        return int(_call("cuDeviceGetAttribute", attribute, self.device))

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        _call("cuCtxPushCurrent", self.context)
        try:
            yield
        finally:
            _driver().cuCtxPopCurrent()


_gpu = functools.cache(_Gpu)


def _current_ordinal() -> int:
    """The device that this thread last chose, through any library; otherwise the first."""
    if (turn := GPU_TURN.get()) is not None:
        return turn % int(_call("cuDeviceGetCount"))
    return int(_call("cuCtxGetDevice")) if int(_call("cuCtxGetCurrent")) else 0


def ordinal_of(address: int) -> int:
    """The GPU that some memory belongs to. An empty array has the address 0, and so none."""
    if not address:
        return _current_ordinal()
    attribute = _driver().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return int(_call("cuPointerGetAttribute", attribute, address))


class _Module:
    """A program's code and constants on one GPU, whose context is current."""

    def __init__(self, artifact: DeviceArtifact, gpu: _Gpu) -> None:
        self.gpu, self.entries = gpu, artifact.entries
        self.constants: list[int] = []
        module = _call("cuModuleLoadData", artifact.device_code + b"\0") if self.entries else None
        # Never at exit, when the driver may have shut down.
        weakref.finalize(self, _unload, gpu, module, self.constants).atexit = False
        self.functions = {
            k: _call("cuModuleGetFunction", module, entry.name.encode())
            for k, entry in self.entries.items()
        }
        self.most_blocks = {
            k: self._resident(self.functions[k], entry.block_threads)
            for k, entry in self.entries.items()
            if entry.is_cooperative
        }
        with _streaming(gpu, None, None) as stream:  # It waits at its end, so any can read them.
            for array in (np.asarray(x, order="C") for x in artifact.constants):
                self.constants.append(int(_call("cuMemAlloc", max(array.nbytes, 1))))
                stream.upload(self.constants[-1], array)

    def _resident(self, function: Any, threads: int) -> int:
        each = _call("cuOccupancyMaxActiveBlocksPerMultiprocessor", function, threads, 0)
        return int(each) * self.gpu.processors


def _unload(gpu: _Gpu, module: Any, constants: list[int]) -> None:
    """Every call waits for its kernels, so none is running."""
    with contextlib.suppress(RuntimeError), gpu.current():
        for address in constants:
            _call("cuMemFree", address)
        if module is not None:
            _call("cuModuleUnload", module)


class _Stream:
    def __init__(self, gpu: _Gpu, handle: Any, module: _Module | None) -> None:
        self.gpu, self.handle, self.module = gpu, handle, module
        self.constants = module.constants if module else []
        self._owned: set[int] = set()
        self._sources: list[Array] = []  # What a copy may still be reading.
        self._blas: cublas.Handle | None = None

    def allocate(self, size: int) -> int:
        address = int(_call("cuMemAllocFromPoolAsync", max(size, 1), self.gpu.pool, self.handle))
        self._owned.add(address)
        return address

    def free(self, address: int) -> None:
        self._owned.remove(address)
        _call("cuMemFreeAsync", address, self.handle)

    def copy(self, target: int, source: int, size: int) -> None:
        if size:
            _call("cuMemcpyDtoDAsync", target, source, size, self.handle)

    def upload(self, target: int, array: Array) -> None:
        if array.nbytes:
            self._sources.append(array)
            _call("cuMemcpyHtoDAsync", target, array.ctypes.data, array.nbytes, self.handle)

    def download(self, array: Array, source: int) -> None:
        if array.nbytes:
            _call("cuMemcpyDtoHAsync", array.ctypes.data, source, array.nbytes, self.handle)
        self.wait()

    def wait(self) -> None:
        _call("cuStreamSynchronize", self.handle)
        self._sources.clear()

    def multiply(self, gemm: Gemm) -> None:
        if self._blas is None:
            try:
                self._blas = self.gpu.idle_handles.pop()
            except IndexError:
                self._blas = cublas.Handle()
        self._blas.multiply(gemm, int(self.handle))

    def launch(self, kernel: int, blocks: int, arguments: Array) -> None:
        assert self.module is not None
        function, most = self.module.functions[kernel], self.module.most_blocks.get(kernel)
        # The driver reads each argument through its address, before the call returns.
        places = arguments.ctypes.data + 8 * np.arange(len(arguments), dtype=np.int64)
        threads = self.module.entries[kernel].block_threads
        rest = 1, 1, threads, 1, 1, 0, self.handle, places.ctypes.data
        if most is None:
            _call("cuLaunchKernel", function, blocks, *rest, 0)
        else:
            _call("cuLaunchCooperativeKernel", function, min(blocks, most), *rest)

    def finish(self) -> None:
        for address in list(self._owned):
            self.free(address)
        self.wait()
        if self._blas is not None:  # Only now is its workspace free for another stream.
            self.gpu.idle_handles.append(self._blas)


@contextlib.contextmanager
def _streaming(gpu: _Gpu, placement: Placement | None, module: _Module | None) -> Iterator[_Stream]:
    driver = _driver()
    handle = driver.CUstream(placement.stream if placement else driver.CU_STREAM_PER_THREAD)
    if _call("cuStreamIsCapturing", handle):  # To wait would spoil the capture.
        raise UnsupportedError(
            located("a call waits for its kernels, so a CUDA graph cannot hold it")
        )
    stream = _Stream(gpu, handle, module)
    try:
        yield stream
    except BaseException:
        with contextlib.suppress(RuntimeError):  # A fault on the device makes every call fail.
            stream.finish()
        raise
    stream.finish()


@contextlib.contextmanager
def transfers(placement: Placement) -> Iterator[_Stream]:
    """A stream for copies alone. Leaving waits for all that is on it."""
    gpu = _gpu(placement.ordinal)
    with gpu.current(), _streaming(gpu, placement, None) as stream:
        yield stream


class Allocation:
    """Memory for a result whose library has no way to ask for some."""

    def __init__(self, ordinal: int, size: int) -> None:
        with (gpu := _gpu(ordinal)).current():
            self.address = int(_call("cuMemAlloc", max(size, 1)))
        weakref.finalize(self, _release, gpu, self.address).atexit = False


def _release(gpu: _Gpu, address: int) -> None:
    """Any stream may still be reading it, and `cuMemFree` does not promise to wait."""
    with contextlib.suppress(RuntimeError), gpu.current():
        _call("cuCtxSynchronize")
        _call("cuMemFree", address)


class OnGpus:
    """A program, which is loaded on a GPU when it first runs there. Until then it needs none."""

    def __init__(self, artifact: DeviceArtifact) -> None:
        self._artifact, self._lock = artifact, threading.Lock()
        self._modules: dict[_Gpu, _Module] = {}

    @contextlib.contextmanager
    def stream(self, placement: Placement | None) -> Iterator[_Stream]:
        gpu = _gpu(placement.ordinal if placement else _current_ordinal())
        with gpu.current():
            with self._lock:
                if gpu not in self._modules:
                    self._modules[gpu] = _Module(self._artifact, gpu)
            with _streaming(gpu, placement, self._modules[gpu]) as stream:
                yield stream
