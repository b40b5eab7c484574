"""Calls on other libraries' arrays that are on a GPU. `conftest.py` says which are real."""

import threading
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from gpus import HAS_GPU
from support import assert_same, normal

import treadle as td
from treadle.serving import Serving
from treadle.tracing.gpu_arrays import GpuArray


class OnlyInterface:
    def __init__(self, inner):
        self.inner, self.__cuda_array_interface__ = inner, inner.__cuda_array_interface__


class OnlyDLPack:
    def __init__(self, inner):
        self.inner = inner

    def __dlpack__(self, **options):
        return self.inner.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.inner.__dlpack_device__()


@pytest.fixture(params=["cupy", "interface", "dlpack"])
def kind(request, cupy):
    """`put` gives the library a view of a copy of an array, and `get` fetches one of its own."""
    if request.param == "cupy":
        wrap, result = (lambda x: x), cupy.ndarray
    elif request.param == "interface":
        wrap, result = OnlyInterface, GpuArray
    elif HAS_GPU:
        wrap, result = OnlyDLPack, GpuArray
    else:
        result = request.getfixturevalue("pretend").Packed
        wrap = lambda x: result(x.array)  # noqa: E731

    def get(x):
        x = getattr(x, "inner", x)
        return x.get() if hasattr(x, "get") else np.asarray(getattr(x, "array", x))

    return SimpleNamespace(put=lambda x, at=...: wrap(cupy.array(x)[at]), get=get, result=result)


def step(state, x, scale):
    state += x * scale
    return state[state > 0], state.sum(), state.sum().item(), state[::-1, 1], state


def test_arrays_are_used_where_they_are_and_results_are_of_their_kind(kind):
    state, x, compiled = normal(4, 5), normal(4, 5, seed=1), td.jit(step)
    given = kind.put(state), kind.put(x, np.s_[::-1]), kind.put(np.array(2.0))
    picked, total, number, column, same = compiled(*given)
    assert {type(y) for y in (picked, total, column)} == {kind.result} and same is given[0]
    got = [kind.get(y) for y in (picked, total, column, same)]
    want = step(state, x[::-1], 2.0)
    assert_same([*got, number], [*want[:2], *want[3:], want[2]])
    compiled(*given)
    assert_same(kind.get(column), step(state, x[::-1], 2.0)[3])  # It is a view.
    assert compiled.compile_count == 1


def test_what_is_outside_may_be_on_the_gpu_too(kind):
    class Filter:
        def __call__(self, x):
            self.level = self.level * self.decay + x
            self.count[...] += 1
            self.seen[0] = self.level[0]

    ours = Filter()
    ours.level, ours.decay = kind.put(np.ones(3)), kind.put(np.full(3, 0.5))
    ours.count, ours.seen = kind.put(np.array(0)), np.zeros(1)
    compiled = td.jit(ours)
    for _ in range(3):
        compiled(np.ones(3))
    assert type(ours.level) is kind.result
    assert [*kind.get(ours.level), kind.get(ours.count), *ours.seen] == [*[1.875] * 3, 3, 1.875]


@pytest.mark.parametrize("dtype", [np.int8, np.float32, np.complex128])
def test_an_argument_with_gaps_is_copied_on_the_device_and_copied_back(dtype, cupy):
    def double(x):
        x *= 2

    x, at = np.arange(120).reshape(4, 5, 6).astype(dtype), np.s_[::-2, 1:2, 1::3]
    td.jit(double)((ours := cupy.array(x))[at])
    double(x[at])
    assert_same(ours.get(), x)


def test_layouts_that_only_an_interface_can_describe(library, pretend):
    unaligned = np.frombuffer(bytearray(1 + 8 * 6), np.float64, offset=1)
    unaligned[:] = range(6)
    repeated = np.broadcast_to(np.arange(3.0), (4, 3))
    windows = np.lib.stride_tricks.sliding_window_view(np.arange(6.0), 3)
    compiled = td.jit(lambda x: x + 1)
    for x in (unaligned, unaligned[::2], repeated, windows, np.ones((0, 3))):
        assert_same(compiled(pretend.Interfaced(x)), x + 1)
    with pytest.raises(ValueError, match="x, which is read-only"):
        td.jit(lambda x: x.fill(0))(pretend.Interfaced(repeated))
    with pytest.raises(td.UnsupportedError, match="cannot be read: its dtype is >f8"):
        compiled(pretend.Interfaced(np.ones(3, ">f8")))


def test_a_library_whose_arrays_never_change_gets_no_views(library, pretend):
    def parts(x):
        y = x + 1
        return y, y[::2], x[::-1]

    (x := normal(5)).flags.writeable = False
    got = [y.array for y in td.jit(parts)(pretend.Packed(x))]
    assert_same(got, list(parts(x)))
    assert all(y.flags.c_contiguous for y in got)


def test_an_array_that_cannot_name_one_device_is_read_by_numpy():
    class Spread:
        def __dlpack_device__(self):
            raise BufferError("it is on several")

        __dlpack__ = __dlpack_device__

        def __array__(self, dtype=None, copy=None):
            return np.ones(3)

    assert_same(td.jit(lambda x: x + 1)(Spread()), np.full(3, 2.0))


def test_bfloat16_crosses_by_dlpack(cupy):
    halves = td.jit(lambda x: x.astype(ml_dtypes.bfloat16))(OnlyInterface(cupy.array(np.ones(3))))
    got = td.jit(lambda x: (x + x).astype(np.float32))(OnlyDLPack(halves))
    assert halves.dtype == ml_dtypes.bfloat16 and np.asarray(got).tolist() == [2, 2, 2]


def test_a_number_alone_on_the_gpu_decides_where_the_call_runs(cupy):
    got = td.jit(lambda n: np.arange(n) * 2)(cupy.array(np.array(3)))
    assert got.get().tolist() == [0, 2, 4]


def test_what_cannot_be_done_is_refused(cupy):
    x = cupy.array(normal(4, 4))
    with pytest.raises(td.TraceError, match="writes to state, which overlaps x"):
        td.jit(step)(x[1:], x[:-1], 2.0)
    for backend in ("cpu", "reference", "cuda-simulator"):
        with pytest.raises(td.UnsupportedError, match=f'x is on a GPU, where backend="{backend}"'):
            td.jit(lambda x: x + 1, backend=backend)(x)


def test_writes_before_an_error_are_made_and_no_others(cupy):
    def fill(x, table, at):
        x[0] = 5
        x[1] = table[at]
        x[2] = 7

    with pytest.raises(IndexError, match="index 9"):
        td.jit(fill)(x := cupy.array(np.zeros(3)), np.ones(2), 9)
    assert x.get().tolist() == [5, 0, 0]


def test_transformations_saved_files_and_frozen_weights(cupy, tmp_path):
    weights, x = cupy.array(w := normal(5, 3)), normal(4, 5, seed=1)

    def model(x):
        return np.tanh(x @ weights)

    want = np.tanh(x @ w)
    td.save(tmp_path / "model", model, ours := cupy.array(x))
    loaded = td.load(tmp_path / "model")
    assert_same(loaded(x), want)
    assert_same(loaded(ours).get(), want)
    assert_same(td.jit(model, freeze=True)(x).get(), want)
    assert_same(td.grad(lambda x: loaded(x).sum())(ours).get(), (1 - want**2) @ w.T)
    assert_same(td.vmap(lambda row: row[::-1])(ours).get(), x[:, ::-1])


def test_a_batch_is_made_on_the_gpu_and_never_mixed_with_the_hosts(cupy):
    with Serving(td.jit(lambda x: x * 2), batch_size=4, batch_timeout=0.05, pad=True) as serving:
        x = normal(3, 2)
        answers = [serving.submit(y) for y in (cupy.array(x), x, cupy.array(x[:1]))]
        first, second, third = (answer.result(60) for answer in answers)
    assert_same([first.get(), second, third.get()], [2 * x, 2 * x, 2 * x[:1]])


def test_partitions_take_the_gpus_in_turn(library):
    compiled, both = td.jit(lambda x: x * 2, backend="cuda"), threading.Barrier(2, timeout=60)
    with Serving(lambda x: (both.wait(), compiled(x))[1], batch_size=1, partitions=2) as serving:
        assert_same(serving.run(x := normal(2, 3)), 2 * x)
    assert {gpu for gpu, _ in library.launches} == {0, 1}


@pytest.mark.skipif(not HAS_GPU, reason="it needs JAX's CUDA build")
def test_jaxs_arrays():
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("JAX sees no GPU")
    x = jax.numpy.arange(6.0)
    got, part = td.jit(lambda x: (x * 2, x[1::2]))(x)
    assert got.devices() == part.devices() == x.devices() and part.tolist() == [1, 3, 5]
    assert got.tolist() == (x * 2).tolist()
