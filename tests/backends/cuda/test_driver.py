"""The calls of the driver and of cuBLAS, against the stand-ins of `pretend_gpu`."""

import ctypes
import gc
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from support import assert_same, normal

import treadle as td
from treadle.backends.cuda.host import cublas, driver, simulator
from treadle.backends.cuda.record import Gemm

PER_THREAD = 2  # That stream's handle.


def test_with_no_gpu_a_call_says_so_and_explain_works(pretend):
    compiled = td.jit(lambda x: x + 1, backend="cuda")
    assert ".target sm_80" in compiled.explain(np.ones(3)).ptx
    with pytest.raises(td.UnsupportedError, match="needs an NVIDIA GPU, but no driver"):
        compiled(np.ones(3))


def test_without_the_bindings_a_call_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    driver._driver.cache_clear()
    with pytest.raises(td.UnsupportedError, match=r"pip install .*\[cuda\]"):
        td.jit(lambda x: x + 1, backend="cuda")(np.ones(3))


def test_numpys_arrays_are_copied_and_everything_is_freed(library):
    def wide(x, at):
        for _ in range(len(at)):
            x = x / x.max() + np.array([0.5, 2, 3])[at[0]]
        return x[x > 2]

    compiled, x = td.jit(wide, backend="cuda"), normal(70_000)
    assert_same(compiled(x, np.array([1, 1])), wide(x, [1, 1]))
    with pytest.raises(IndexError, match="index 5"):
        compiled(x, np.array([5, 1]))
    assert any(entry.is_cooperative for entry, *_ in library.functions[1:])
    assert set(library.launches) == {(0, PER_THREAD)} and len(library.memory) == 1
    del compiled
    gc.collect()
    assert not library.memory


def test_cublas_gets_a_handle_the_stream_and_its_arguments_in_order(library, pretend, monkeypatch):
    def create(place):
        handles.append(library.gpu)
        ctypes.c_void_p.from_address(place).value = len(handles)

    def set_stream(handle, stream):
        streams[handle] = stream

    def gemm(handle, transa, transb, m, n, k, alpha, a, lda, stride_a, b, ldb, stride_b, *rest):
        beta, c, ldc, stride_c, count = rest
        assert handles[handle - 1] == library.gpu
        assert [ctypes.c_float.from_address(x).value for x in (alpha, beta)] == [1, 0]
        a, b, c = map(library.reached, (a, b, c))
        matrices = a, lda, stride_a, b, ldb, stride_b, c, ldc, stride_c
        product = Gemm(4, transa, transb, m, n, k, count, *matrices)
        library.queue(streams[handle]).append(lambda: simulator.multiply(product))

    def native(name, function):
        return ctypes.CFUNCTYPE(ctypes.c_int, *cublas.SIGNATURES[name])(
            lambda *x: function(*x) or 0
        )

    handles, streams, functions = [], {}, [create, set_stream, gemm]
    loaded = SimpleNamespace(**{x: native(x, f) for x, f in zip(cublas.SIGNATURES, functions)})
    monkeypatch.setattr(cublas, "_library", lambda: loaded)
    a, b = normal(2, 150, 200, dtype=np.float32), normal(2, 300, 200, dtype=np.float32)
    compiled = td.jit(lambda a, b: a @ b.mT, backend="cuda")
    assert_same(compiled(a, b), a @ b.mT)
    with ThreadPoolExecutor(1) as other:
        assert_same(other.submit(compiled, a, b).result(), a @ b.mT)
    assert_same(compiled(pretend.Interfaced(a, 1, stream=9), b), a @ b.mT)
    assert handles == [0, 1] and streams == {1: PER_THREAD, 2: 9}


def test_a_stream_that_is_being_captured_is_left_alone(library, pretend):
    library.capturing.add(9)
    with pytest.raises(td.UnsupportedError, match="CUDA graph"):
        td.jit(lambda x: x + 1)(pretend.Interfaced(np.ones(3), stream=9))
    assert not library.launches and not library.memory


def test_work_that_is_pending_on_each_arguments_stream_comes_first(library, pretend):
    x, y = (pretend.Interfaced(np.zeros(3), 1, stream) for stream in (8, 9))
    library.queue(8, gpu=1).append(lambda: x.array.fill(2))
    library.queue(9, gpu=1).append(lambda: y.array.fill(3))
    compiled = td.jit(lambda x, y: x * y)
    assert_same(compiled(x, y), np.full(3, 6.0))
    assert library.launches == [(1, 8)]
    with pytest.raises(td.UnsupportedError, match="on GPU 1, and some on GPU 0"):
        compiled(x, pretend.Interfaced(np.ones(3)))


def test_a_result_of_no_known_library_lives_as_long_as_its_users(library, pretend):
    got = td.jit(lambda x: x + 1)(pretend.Interfaced(np.zeros(3)))
    taken = pretend.numpys(got[1:])
    del got
    assert len(library.memory) == 1 and taken.tolist() == [1, 1]
    del taken
    assert not library.memory
