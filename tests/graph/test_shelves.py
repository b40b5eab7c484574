"""Packed weights are held once, and come back whole for whatever needs them later."""

import gc
import pickle
import threading

import numpy as np
import pytest

import treadle as td
from treadle.graph import shelves


def normal(seed, *shape, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def close(got, want):
    np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-3)


def held_twice(w):
    """For each packed matrix of this size, whether its plain copy is still in memory."""
    gc.collect()
    return [x.memory() is not None for x in shelves._shelves.values() if x.size == w.nbytes]


@pytest.mark.parametrize("dtype", [np.float32, np.float64, td.bfloat16, np.int8])
@pytest.mark.parametrize("turned", [False, True])
def test_frozen_weights_come_back_for_another_compile(dtype, turned):
    w = (normal(0, 301, 517) * 3).astype(dtype)
    w = w.T if turned else w
    wide, x = w.astype(np.float64), normal(1, 7, len(w))
    f = td.jit(lambda x, last: w[-1, -5:] * 1 if last else x @ w, freeze=True)
    close(f(x, False), x @ wide)
    assert held_twice(w) == [False]
    w[...] = 0  # The copy that comes back is the frozen one.
    close(f(x[:5], False), x[:5] @ wide)
    assert held_twice(w) == [False]  # Both programs share one packed copy.
    np.testing.assert_array_equal(f(x, True).astype(float), wide[-1, -5:])


def test_a_matrix_that_is_also_read_as_it_is_stays():
    w, ids = normal(0, 303, 200), np.array([5, 302])
    f = td.jit(lambda ids: w[ids] @ w.T, freeze=True)
    for given in (ids, ids[:1], ids):
        close(f(given), w[given] @ w.T)
        assert held_twice(w) == [True]


@pytest.mark.parametrize("dtype", [np.float32, td.bfloat16])
@pytest.mark.parametrize("turned", [False, True])
def test_a_large_table_is_indexed_in_its_packed_form(dtype, turned):
    w, ids = normal(0, 2051, 1031, dtype=dtype), np.array([[5, -1], [2048, 17]])

    def f(ids):
        x = w[ids].astype(np.float32)
        return x, x @ w.T if turned else np.ones(len(w), np.float32) * x[..., :1] @ w

    compiled = td.jit(f, freeze=True)
    for given in (ids, ids[:1], ids[:1, 1:]):
        (rows, product), (want, wanted) = compiled(given), f(given)
        np.testing.assert_array_equal(rows, want)
        close(product, wanted)
    assert held_twice(w) == [False]
    with pytest.raises(IndexError):
        compiled(ids + 3)


def test_a_loaded_function_can_still_be_pickled_saved_and_differentiated(tmp_path):
    w, x, path = normal(0, 305, 200), normal(1, 3, 305), tmp_path / "f.td"
    td.save(path, lambda x: x @ w, x)
    loaded = td.load(path)
    close(loaded(x), x @ w)
    assert held_twice(w) == [False]
    pickled = pickle.dumps(loaded)
    assert path.read_bytes() in pickled
    assert held_twice(w) == [False]
    close(pickle.loads(pickled)(x), x @ w)
    close(td.grad(lambda x: loaded(x).sum())(x), np.ones((3, 200)) @ w.T)
    td.save(path, loaded, x)
    close(td.load(path, backend="reference")(x), x @ w)


def test_it_outlives_the_program_that_packed_it(tmp_path):
    w, x, path = normal(0, 307, 200), normal(1, 3, 307), tmp_path / "f.td"
    td.save(path, lambda x: x @ w, x)
    loaded = td.load(path)
    loaded(x)
    loaded.clear_cache()
    gc.collect()
    close(loaded(x), x @ w)


def test_threads_may_shelve_what_others_are_reading():
    w, x, done = normal(0, 309, 200), normal(1, 9, 309), threading.Event()
    f = td.jit(lambda x, name: x @ w * len(name), freeze=True)

    def shelve():
        while not done.wait(0.001):
            shelves.put_away()

    thread = threading.Thread(target=shelve)
    thread.start()
    try:
        for k in range(1, 6):
            close(f(x, "a" * k), x @ w * k)
    finally:
        done.set()
        thread.join()
