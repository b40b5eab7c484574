"""Stand-ins for NVIDIA's driver and for arrays on a GPU, for a machine that has neither.

The real bindings still convert every argument, and the simulator runs the kernels. Work waits on
its stream until somebody synchronises that, and a device's address crashes the host if it is read.
This shows the calls to be well formed and in order, and not that a driver accepts them.
"""

import collections
import contextlib
import ctypes
import functools
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from treadle.backends.cpu.host import guard_pages
from treadle.backends.cuda.backend import Cuda
from treadle.backends.cuda.host import driver, simulator
from treadle.tracing import dlpack

bindings = pytest.importorskip("cuda.bindings.driver")
GPUS = 2
_MARK = 0x5A5A << 48  # With one more bit for the GPU, it makes a host's address a device's.


def on_device(address, gpu):
    return address + _MARK + (gpu << 47)


def on_host(word):
    return word & (1 << 47) - 1 if word >> 48 == _MARK >> 48 else word


def has_driver():
    with contextlib.suppress(RuntimeError):
        return bool(bindings.cuInit(0))


_PROGRAMS, _OWNERS = {}, {}  # A program, or its memory, may outlive one test.


class Driver:
    def __init__(self):
        self.local, self.memory, self.capturing = threading.local(), {}, set()
        self.modules, self.functions = {}, [None]
        self.queues = collections.defaultdict(list)
        self.launches, self.moved = [], 0  # The GPU and stream of each; and bytes, either way.

    @property
    def contexts(self):
        return vars(self.local).setdefault("contexts", [])

    @property
    def gpu(self):
        return int(self.contexts[-1]) - 100

    def __getattr__(self, name):
        real = getattr(bindings, name)
        if not name.startswith("cu") or isinstance(real, type):
            return real

        def call(*args):
            with contextlib.suppress(RuntimeError):  # It takes the arguments, and finds no driver.
                real(*args)
            assert self.contexts or name.startswith(("cuInit", "cuD", "cuCtx", "cuPointer")), name
            result = getattr(Driver, "_" + name)(self, *args)
            return (bindings.CUresult.CUDA_SUCCESS, *[result] * (result is not None))

        return call

    def queue(self, stream, gpu=None):
        is_own = int(stream) == bindings.CU_STREAM_PER_THREAD
        gpu = self.gpu if gpu is None else gpu
        return self.queues[gpu, int(stream), threading.get_ident() if is_own else None]

    def _cuStreamSynchronize(self, stream):
        queue = self.queue(stream)
        while queue:
            queue.pop(0)()

    def _nothing(self, *_):
        pass

    _cuInit = _cuMemPoolSetAttribute = _cuModuleUnload = _cuCtxSynchronize = _nothing

    def _cuStreamIsCapturing(self, stream):
        return bindings.CUstreamCaptureStatus(int(stream) in self.capturing)

    def _cuDriverGetVersion(self):
        return 13000

    def _cuDeviceGetCount(self):
        return GPUS

    def _cuDeviceGet(self, ordinal):
        assert 0 <= ordinal < GPUS
        return bindings.CUdevice(ordinal)

    def _cuDeviceGetAttribute(self, attribute, device):
        return 9 if attribute.name.endswith("MAJOR") else 1

    def _cuPointerGetAttribute(self, attribute, address):
        assert attribute.name.endswith("DEVICE_ORDINAL") and on_host(address) != address
        return address >> 47 & 1

    def _cuDevicePrimaryCtxRetain(self, device):
        return bindings.CUcontext(100 + int(device))

    def _cuCtxGetCurrent(self):
        return self.contexts[-1] if self.contexts else bindings.CUcontext(0)

    def _cuCtxGetDevice(self):
        return bindings.CUdevice(self.gpu)

    def _cuCtxPushCurrent(self, context):
        self.contexts.append(context)

    def _cuCtxPopCurrent(self):
        return self.contexts.pop()

    def _cuMemPoolCreate(self, properties):
        return bindings.CUmemoryPool(1 + properties.location.id)

    def _cuMemAlloc(self, size):
        assert size > 0
        memory = guard_pages.empty((size,), np.dtype(np.uint8))
        self.memory[address := on_device(memory.ctypes.data, self.gpu)] = memory
        _OWNERS[address] = self
        return bindings.CUdeviceptr(address)

    def _cuMemAllocFromPoolAsync(self, size, pool, stream):
        assert int(pool) == 1 + self.gpu
        return self._cuMemAlloc(size)

    def _cuMemFree(self, address):
        del _OWNERS.pop(address).memory[address]

    def _cuMemFreeAsync(self, address, stream):
        self.queue(stream).append(lambda: self._cuMemFree(address))

    def reached(self, address):
        assert address == on_device(on_host(address), self.gpu), "it is not this GPU's"
        return on_host(address)

    def _copy(self, target, source, size, stream):
        self.queue(stream).append(lambda: ctypes.memmove(target, source, size))

    def _cuMemcpyDtoDAsync(self, target, source, size, stream):
        self._copy(self.reached(target), self.reached(source), size, stream)

    def _cuMemcpyHtoDAsync(self, target, source, size, stream):
        self.moved += size
        self._copy(self.reached(target), source, size, stream)

    def _cuMemcpyDtoHAsync(self, target, source, size, stream):
        self.moved += size
        self._copy(target, self.reached(source), size, stream)

    def _cuModuleLoadData(self, image):
        assert image.endswith(b"\0")
        module = _PROGRAMS[image[:-1]], self.gpu
        self.modules[id(module)] = module
        return bindings.CUmodule(id(module))

    def _cuModuleGetFunction(self, module, name):
        program, gpu = self.modules[int(module)]
        entry = next(x for x in program.entries.values() if x.name == name.decode())
        self.functions.append(function := (entry, program.library.address(entry.name), gpu))
        return bindings.CUfunction(self.functions.index(function))

    def _cuOccupancyMaxActiveBlocksPerMultiprocessor(self, *_):
        return 2

    def _launch(self, cooperative, function, blocks, y, z, threads, *rest):
        entry, kernel, gpu = self.functions[int(function)]
        assert (gpu, y, z, threads, *rest[:3]) == (self.gpu, 1, 1, entry.block_threads, 1, 1, 0)
        assert entry.is_cooperative == cooperative and 0 < blocks <= (2 if cooperative else 2**31)
        places = (ctypes.c_int64 * entry.arguments).from_address(rest[4])
        words = [ctypes.c_int64.from_address(place).value for place in places]
        words = np.array([x if on_host(x) == x else self.reached(x) for x in words])
        self.launches.append((gpu, int(rest[3])))
        self.queue(rest[3]).append(lambda: simulator.run_grid(entry, kernel, blocks, words, False))

    def _cuLaunchKernel(self, *args):
        self._launch(False, *args)

    def _cuLaunchCooperativeKernel(self, *args):
        self._launch(True, *args)


def install_driver(patch, cache):
    """Each program is compiled for the simulator too, and a module of its PTX runs that."""
    made, compile = Driver(), Cuda.compile

    def both(own, job, hopeful=True):
        artifact = compile(own, job, hopeful)
        simulated = compile(Cuda(True), job, hopeful)
        _PROGRAMS[artifact.device_code] = simulator.Simulation(simulated)
        return artifact

    patch.setenv("TREADLE_CACHE_DIR", str(cache))
    patch.setattr(Cuda, "compile", both)
    patch.setattr(driver, "_bindings", lambda: made)
    patch.setattr(driver, "_driver", functools.cache(driver._driver.__wrapped__))
    return made


def relabelled(capsule, gpu):
    """The capsule, saying that its memory is on a GPU; or with None, that it is on the host."""
    tensor, _ = dlpack._opened(capsule)
    assert tensor.device[0] == (dlpack.CUDA if gpu is None else 1)
    tensor.device[:] = (1, 0) if gpu is None else (dlpack.CUDA, gpu)
    if tensor.data:
        tensor.data = on_host(tensor.data) if gpu is None else on_device(tensor.data, gpu)
    return capsule


class Interfaced:
    """An array of a library that has only the CUDA Array Interface."""

    def __init__(self, array, gpu=0, stream=None):
        self.array, self.gpu, self.stream = array, gpu, stream

    @property
    def __cuda_array_interface__(self):
        own = self.array.__array_interface__
        address = on_device(own["data"][0], self.gpu) if self.array.size else 0
        return own | {"data": (address, own["data"][1]), "stream": self.stream}


class Packed:
    """An array of a library that has only DLPack, and the array API's `from_dlpack`."""

    def __init__(self, array, gpu=0):
        self.array, self.gpu = array, gpu

    def __dlpack_device__(self):
        return dlpack.CUDA, self.gpu

    def __dlpack__(self, *, stream, max_version=None):
        assert stream > 0
        return relabelled(self.array.__dlpack__(max_version=max_version), self.gpu)

    def __array_namespace__(self):
        def from_dlpack(x):
            array = numpys(x)
            array.setflags(write=None if self.array.flags.writeable else False)
            return Packed(array, x.__dlpack_device__()[1])

        return SimpleNamespace(from_dlpack=from_dlpack)


def numpys(x):
    """NumPy's view of what DLPack says is on a GPU."""
    capsule = relabelled(x.__dlpack__(stream=1, max_version=(1, 0)), None)
    return np.from_dlpack(SimpleNamespace(__dlpack__=lambda **_: capsule))


def install_cupy(patch, stream):
    """As much of CuPy as Treadle uses. It has one GPU."""

    class Device(contextlib.nullcontext):
        id = 0

    class Array(Interfaced):
        __array_ufunc__, device = NotImplemented, Device()
        data = property(lambda x: SimpleNamespace(ptr=x.__cuda_array_interface__["data"][0]))
        shape, ndim, dtype = (
            property(lambda x, name=name: getattr(x.array, name))
            for name in ("shape", "ndim", "dtype")
        )

        def __array__(self, *_, **__):
            raise TypeError("CuPy makes no copy unasked")

        def __len__(self):
            return len(self.array)

        def __getitem__(self, index):
            return Array(self.array[index])

        def copy(self):
            return Array(self.array.copy())

        def get(self):
            return self.array.copy()

    current = SimpleNamespace(ptr=stream, synchronize=lambda: None)
    cupy = SimpleNamespace(
        ndarray=Array,
        array=lambda x: Array(np.array(x)),
        empty=lambda *kind: Array(np.empty(*kind)),
        concatenate=lambda parts: Array(np.concatenate([x.array for x in parts])),
        from_dlpack=lambda x: Array(numpys(x)),
        cuda=SimpleNamespace(Device=Device, get_current_stream=lambda: current),
    )
    patch.setitem(sys.modules, "cupy", cupy)
    return cupy


_DEVICE = """
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
using namespace c10;
struct One : impl::NoOpDeviceGuardImpl<DeviceType::CUDA> {
  Device getDevice() const override { return Device(DeviceType::CUDA, 0); }
  Stream getStream(Device) const noexcept override { return Stream(Stream::DEFAULT, getDevice()); }
};
C10_REGISTER_GUARD_IMPL(CUDA, One);
struct Built : at::CUDAHooksInterface {  // Autograd asks.
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
};
extern "C" void pretend(int on) {
  void* hooks = (void*)&at::detail::getCUDAHooks();
  if (on) new (hooks) Built(); else new (hooks) at::CUDAHooksInterface();
}
"""


@functools.cache
def _register_device():
    """Tell PyTorch of one CUDA device, with one stream. It has no way to be told from Python."""
    if shutil.which("g++") is None:
        pytest.skip("the stand-in for CUDA tensors needs g++")
    home = Path(sys.modules["torch"].__file__).parent
    with tempfile.TemporaryDirectory() as folder:
        command = ["g++", "-std=c++20", "-shared", "-fPIC", "-xc++", "-", "-o", f"{folder}/one.so"]
        for place in (home, sys.base_prefix):  # conda puts the headers and libraries in the second.
            command += [f"-I{place}/include", f"-L{place}/lib"]
        command += ["-lc10", "-ltorch_cpu"]
        subprocess.run(command, input=_DEVICE.encode(), check=True)
        return ctypes.CDLL(f"{folder}/one.so").pretend


@contextlib.contextmanager
def cuda_tensors(patch, stream):
    """PyTorch's CPU build gets tensors that really have the device "cuda:0", and its dispatch keys.

    Their operators are the CPU's, on the same memory.
    """
    import torch
    from torch.utils._pytree import tree_leaves, tree_map

    def moved(x, gpu):
        return torch._C._from_dlpack(relabelled(torch._C._to_dlpack(x), gpu))

    def run(op, *args, **kwargs):
        given = {}

        def on_cpu(x):
            if isinstance(x, torch.Tensor) and x.is_cuda:
                alias = moved(x, None)
                given[id(alias)] = x, alias
                return alias
            return torch.device("cpu") if isinstance(x, torch.device) else x

        def on_gpu(x):
            if not isinstance(x, torch.Tensor) or any(x is y for y in tree_leaves(args)):
                return x
            return given[id(x)][0] if id(x) in given else moved(x, 0)

        with torch._C._AutoDispatchBelowADInplaceOrView():
            result = op(*tree_map(on_cpu, args), **tree_map(on_cpu, kwargs))
        return tree_map(on_gpu, result)

    pretend = _register_device()
    current = SimpleNamespace(cuda_stream=stream, synchronize=lambda: None)
    patch.setattr(torch.cuda, "_lazy_init", lambda: None)
    patch.setattr(torch.cuda, "current_device", lambda: 0)
    patch.setattr(torch.cuda, "current_stream", lambda device=None: current)
    with torch.library._scoped_library("_", "IMPL") as kernels:
        kernels.fallback(run, "CUDA")
        with (
            torch.library._scoped_library("aten", "IMPL") as aten,
            torch.autograd.set_multithreading_enabled(False),
        ):
            for op in (torch.ops.aten.copy_.default, torch.ops.aten.arange.default):
                aten.impl(op, functools.partial(run, op), "CUDA")  # These never reach a fallback.
            pretend(True)
            yield
            pretend(False)
