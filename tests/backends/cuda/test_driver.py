"""The driver's side. With no GPU, a stand-in for NVIDIA's library runs the simulator's kernels.

The real bindings still convert every argument, and the stand-in checks contexts, streams and
lifetimes. That shows the calls to be well formed, and not that a driver accepts them.
"""

import contextlib
import ctypes
import gc
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from gpus import HAS_GPU
from support import assert_same, normal

import treadle as td
from treadle.backends.cpu.host import guard_pages
from treadle.backends.cuda.backend import Cuda
from treadle.backends.cuda.host import cublas, driver, simulator
from treadle.backends.cuda.record import Gemm

bindings = pytest.importorskip("cuda.bindings.driver")


def has_driver():
    with contextlib.suppress(RuntimeError):
        return bool(bindings.cuInit(0))


without_driver = pytest.mark.skipif(has_driver(), reason="the bindings would reach a real driver")


class Library:
    """Host memory stands for the device's."""

    def __init__(self):
        self.contexts, self.memory, self.streams = [], {}, set()
        self.programs, self.modules, self.functions = {}, {}, [None]
        self.uploaded, self.is_idle = 0, True

    def __getattr__(self, name):
        real = getattr(bindings, name)
        if not name.startswith("cu") or isinstance(real, type):
            return real

        def call(*args):
            with pytest.raises(RuntimeError):  # It has accepted the arguments, and found no driver.
                real(*args)
            assert self.contexts or name.startswith(("cuInit", "cuD", "cuCtx")), name
            streams = {int(x) for x in args if isinstance(x, bindings.CUstream)}
            self.streams |= streams
            self.is_idle = name == "cuStreamSynchronize" or (self.is_idle and not streams)
            result = getattr(Library, "_" + name, lambda *_: None)(self, *args)
            return (bindings.CUresult.CUDA_SUCCESS, *[result] * (result is not None))

        return call

    def _cuDriverGetVersion(self):
        return 13000

    def _cuDeviceGet(self, ordinal):
        return bindings.CUdevice(ordinal)

    def _cuDeviceGetAttribute(self, attribute, device):
        return 9 if attribute.name.endswith("MAJOR") else 1

    def _cuDevicePrimaryCtxRetain(self, device):
        return bindings.CUcontext(100 + int(device))

    def _cuCtxGetCurrent(self):
        return self.contexts[-1] if self.contexts else bindings.CUcontext(0)

    def _cuCtxPushCurrent(self, context):
        self.contexts.append(context)

    def _cuCtxPopCurrent(self):
        return self.contexts.pop()

    def _cuMemPoolCreate(self, properties):
        return bindings.CUmemoryPool(1)

    def _cuMemAlloc(self, size, *_):
        assert size > 0
        memory = guard_pages.empty((size,), np.dtype(np.uint8))
        self.memory[memory.ctypes.data] = memory
        return bindings.CUdeviceptr(memory.ctypes.data)

    def _cuMemFree(self, address, *_):
        del self.memory[address]

    def _cuMemcpyDtoDAsync(self, target, source, size, stream):
        ctypes.memmove(target, source, size)

    def _cuMemcpyHtoDAsync(self, target, source, size, stream):
        self.uploaded += size
        ctypes.memmove(target, source, size)

    _cuMemAllocFromPoolAsync, _cuMemFreeAsync = _cuMemAlloc, _cuMemFree
    _cuMemcpyDtoHAsync = _cuMemcpyDtoDAsync

    def _cuModuleLoadData(self, image):
        assert image.endswith(b"\0")
        self.modules[number := 1 + len(self.modules)] = self.programs[image[:-1]]
        return bindings.CUmodule(number)

    def _cuModuleGetFunction(self, module, name):
        program = self.modules[int(module)]
        entry = next(x for x in program.entries.values() if x.name == name.decode())
        self.functions.append((entry, program.library.address(entry.name)))
        return bindings.CUfunction(len(self.functions) - 1)

    def _cuOccupancyMaxActiveBlocksPerMultiprocessor(self, *_):
        return 2

    def _launch(self, cooperative, function, blocks, y, z, threads, *rest):
        entry, kernel = self.functions[int(function)]
        assert (y, z, threads, *rest[:3]) == (1, 1, entry.block_threads, 1, 1, 0)
        assert entry.is_cooperative == cooperative and 0 < blocks <= (2 if cooperative else 2**31)
        places = (ctypes.c_int64 * entry.arguments).from_address(rest[4])
        words = np.array([ctypes.c_int64.from_address(place).value for place in places])
        simulator.run_grid(entry, kernel, blocks, words, False)

    def _cuLaunchKernel(self, *args):
        self._launch(False, *args)

    def _cuLaunchCooperativeKernel(self, *args):
        self._launch(True, *args)


@pytest.fixture(autouse=True)
def fresh_driver():
    yield
    for remembered in (driver._driver, driver._gpu):
        remembered.cache_clear()


@pytest.fixture
def library(monkeypatch, tmp_path):
    library, compile = Library(), Cuda.compile

    def both(own, job, hopeful=True):
        made = compile(own, job, hopeful)
        library.programs[made.device_code] = simulator.Simulation(compile(Cuda(True), job, hopeful))
        return made

    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(Cuda, "compile", both)
    monkeypatch.setattr(driver, "_bindings", lambda: library)
    yield library
    gc.collect()
    assert not library.contexts and library.is_idle


@pytest.fixture
def tensors(request, monkeypatch):
    """Makes a CUDA tensor; or one that says it is, on stream 77."""
    torch = pytest.importorskip("torch")
    if HAS_GPU:
        return lambda x: torch.from_numpy(x).cuda()
    if has_driver():
        pytest.skip("the bindings would reach a real driver")

    class Pretending(torch.Tensor):
        is_cuda, device = True, torch.device("cuda", 0)

    request.getfixturevalue("library")
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=77))
    return lambda x: torch.from_numpy(x.copy()).as_subclass(Pretending)


@without_driver
def test_with_no_gpu_a_call_says_so_and_explain_works():
    compiled = td.jit(lambda x: x + 1, backend="cuda")
    assert ".target sm_80" in compiled.explain(np.ones(3)).ptx
    with pytest.raises(td.UnsupportedError, match="needs an NVIDIA GPU, but no driver"):
        compiled(np.ones(3))


def test_without_the_bindings_a_call_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    driver._driver.cache_clear()
    with pytest.raises(td.UnsupportedError, match=r"treadle\[cuda\]"):
        td.jit(lambda x: x + 1, backend="cuda")(np.ones(3))


@without_driver
def test_numpys_arrays_are_copied_and_everything_is_freed(library):
    def wide(x, at):
        for _ in range(len(at)):
            x = x / x.max() + np.array([0.5, 2, 3])[at[0]]
        return x[x > 2]

    compiled, x = td.jit(wide, backend="cuda"), normal(70_000)
    assert_same(compiled(x, np.array([1, 1])), wide(x, [1, 1]))
    with pytest.raises(IndexError, match="index 5"):
        compiled(x, np.array([5, 1]))
    assert any(entry.is_cooperative for entry, _ in library.functions[1:])
    assert library.streams == {bindings.CU_STREAM_PER_THREAD} and len(library.memory) == 1
    del compiled
    gc.collect()
    assert not library.memory


@without_driver
def test_cublas_gets_a_handle_the_stream_and_its_arguments_in_order(library, monkeypatch):
    def create(place):
        ctypes.c_void_p.from_address(place).value = 55

    def set_stream(handle, stream):
        assert handle == 55 and library.contexts
        streams.append(stream)

    def gemm(handle, transa, transb, m, n, k, alpha, a, lda, stride_a, b, ldb, stride_b, *rest):
        beta, c, ldc, stride_c, count = rest
        assert [ctypes.c_float.from_address(x).value for x in (alpha, beta)] == [1, 0]
        matrices = a, lda, stride_a, b, ldb, stride_b, c, ldc, stride_c
        simulator.multiply(Gemm(4, transa, transb, m, n, k, count, *matrices))

    def native(name, function):
        return ctypes.CFUNCTYPE(ctypes.c_int, *cublas.SIGNATURES[name])(
            lambda *x: function(*x) or 0
        )

    streams, functions = [], [create, lambda handle: None, set_stream, gemm]
    loaded = SimpleNamespace(**{x: native(x, f) for x, f in zip(cublas.SIGNATURES, functions)})
    monkeypatch.setattr(cublas, "_library", lambda: loaded)
    a, b = normal(2, 150, 200, dtype=np.float32), normal(2, 300, 200, dtype=np.float32)
    assert_same(td.jit(lambda a, b: a @ b.mT, backend="cuda")(a, b), a @ b.mT)
    assert streams == [bindings.CU_STREAM_PER_THREAD]


def step(state, x, scale):
    state += x * scale
    return state[state > 0], state.sum(0), state.sum().item()


def test_tensors_are_used_in_place_on_their_stream(tensors, request):
    state, x = normal(40, 50), normal(50, 40, seed=1)
    compiled, ours = td.jit(step, backend="cuda"), tensors(state)
    *arrays, number = compiled(ours, tensors(x).T, tensors(np.array(2.0)))
    assert all(y.is_cuda for y in arrays) and type(number) is float
    got = [np.array(y.tolist()) for y in (*arrays, ours)]
    assert_same([*got, number], [*(want := step(state, x.T, 2.0))[:2], state, want[2]])
    if not HAS_GPU:
        library = request.getfixturevalue("library")
        assert 77 in library.streams and library.uploaded < 1000


def test_what_device_arguments_cannot_do_yet_is_refused(tensors):
    compiled, x = td.jit(step, backend="cuda"), tensors(normal(4, 4))
    with pytest.raises(td.TraceError, match="writes to state, which overlaps x"):
        compiled(x, x.T, 2.0)
    with pytest.raises(td.UnsupportedError, match="state, which is not a contiguous array"):
        compiled(x.T, x + 1, 2.0)
    with pytest.raises(td.UnsupportedError, match="autograd"):
        compiled(x, (x + 1).requires_grad_(), 2.0)
    with pytest.raises(td.UnsupportedError, match="returning an argument"):
        td.jit(lambda x: x[1:], backend="cuda")(x)


def test_cupys_arrays(request, monkeypatch):
    if HAS_GPU:
        cupy = pytest.importorskip("cupy")
    elif has_driver():
        pytest.skip("the bindings would reach a real driver")
    else:

        class Pretending(np.ndarray):
            device = contextlib.nullcontext(SimpleNamespace(id=0))
            data = property(lambda own: SimpleNamespace(ptr=own.ctypes.data))

        cupy = SimpleNamespace(ndarray=Pretending, empty=Pretending)
        cupy.array = lambda x: x.copy().view(Pretending)
        cupy.cuda = SimpleNamespace(get_current_stream=lambda: SimpleNamespace(ptr=0))
        monkeypatch.setitem(sys.modules, "cupy", cupy)
        request.getfixturevalue("library")
    state, x = normal(4, 5), normal(4, 5, seed=1)
    got = td.jit(step, backend="cuda")(ours := cupy.array(state), cupy.array(x)[::-1], 2.0)
    assert isinstance(got[0], cupy.ndarray)
    assert_same(np.array(got[0].tolist()), step(state, x[::-1], 2.0)[0])
    assert_same(np.array(ours.tolist()), state)
