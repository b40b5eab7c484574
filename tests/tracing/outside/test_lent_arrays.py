"""A library that is given one of the function's own arrays may write to it, or keep it."""

import queue

import numpy as np
import pytest
from scipy import interpolate, ndimage, sparse, special
from scipy.linalg import blas
from tracing.outside.test_libraries import installed

import treadle as td

keeper = installed("keeper")
ROWS, STARTS, ONES = np.arange(4), np.arange(5), np.ones(4)


def agree(function):
    compiled = td.jit(function, backend="reference")
    for x in (np.arange(4.0), np.arange(4.0) * 3):
        np.testing.assert_allclose(compiled(x.copy()), function(x.copy()))


def refused(function, message):
    with pytest.raises((td.TraceError, td.UnsupportedError), match=message):
        td.jit(function, backend="reference")(np.arange(4.0))


WRITERS = {
    "blas": lambda y: blas.dscal(2.0, y),
    "ignores the flag": lambda y: ndimage.label(np.array([1, 0, 1, 1]), output=y),
    "output": lambda y: ndimage.shift(np.arange(4.0), 1, y),
    "ufunc": lambda y: special.j0(np.arange(4.0), y),
    "unbound method": lambda y: np.ndarray.fill(y, 2),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_write_reaches_the_array_and_no_other_constant(name):
    write = WRITERS[name]

    def f(x):
        y = np.arange(2.0, 6)
        write(y)
        return x + y + np.arange(2.0, 6)

    agree(f)
    agree(lambda x: x + np.arange(2.0, 6))


def test_blas_writes_to_an_outside_array_in_every_call():
    state = np.ones(4)

    @td.jit(backend="reference")
    def f(x):
        blas.dscal(2.0, state)
        return x + state

    assert [f(ONES)[0] for _ in range(3)] == [3, 5, 9]


def test_a_write_by_c_to_a_computed_array_is_refused():
    def f(x):
        blas.dscal(2.0, y := x + 1)
        return y + 1

    refused(f, "is given copies")


def test_an_argument_is_not_read_after_c_has_written_to_it():
    def f(x):
        blas.dscal(2.0, x)
        return x + 1

    refused(f, "x is read after it is changed")


def test_a_class_that_names_no_module_is_not_taken_for_pure(tmp_path):
    safetensors = pytest.importorskip("safetensors.numpy")
    path = str(tmp_path / "weights")
    compiled = td.jit(lambda x: x + safetensors.load_file(path)["w"], backend="reference")
    for k in range(3):
        safetensors.save_file({"w": ONES * k}, path)
        assert compiled(ONES)[0] == 1 + k


def test_what_an_object_writes_later_is_taken_back():
    def f(x):
        y = np.arange(4.0)
        kept = keeper.Keeper(y[1:])
        before = y * 1
        kept.step()
        kept.step()
        return x + y * before + kept.total()

    agree(f)


def test_an_array_may_be_reused_once_what_kept_it_is_done_with():
    def f(x):
        y = np.arange(2.0, 6)
        for i in range(3):
            y[i] = i
            x = x + sparse.csr_array((y, ROWS, STARTS)) @ ONES
        return x + y

    agree(f)


KEEPERS = {
    "csr": (lambda y: sparse.csr_array((y, ROWS, STARTS)), lambda kept: kept @ ONES),
    "coo": (lambda y: sparse.coo_array((y, (ROWS, ROWS))), lambda kept: kept @ ONES),
    "spline": (lambda y: interpolate.BSpline(np.arange(6.0), y, 1), lambda kept: kept(2.5)),
    "polynomial": (np.poly1d, lambda kept: kept(2.0)),
    "method": (keeper.Keeper, lambda kept: kept.total()),
    "returned": (keeper.Keeper, lambda kept: kept),
}


@pytest.mark.parametrize("name", KEEPERS)
def test_an_object_is_not_used_after_a_write_that_it_has_missed(name):
    make, use = KEEPERS[name]

    def f(x):
        y = np.arange(2.0, 6)
        kept = make(y)
        y += x
        return use(kept)

    refused(f, "has kept it")


def test_an_outside_object_is_not_left_with_an_old_copy():
    kept = keeper.Keeper(None)

    def f(x):
        y = np.zeros(4)
        kept.keep(y)
        y += x

    refused(f, "has kept it")


def test_an_array_is_not_read_after_a_write_through_what_kept_it():
    def f(x):
        y = np.arange(2.0, 6)
        sparse.csr_array((y, ROWS, STARTS)).data[...] = 7
        return x + y

    refused(f, "may share memory")


def test_a_converted_sparse_matrix_does_not_miss_a_write():
    matrix = sparse.coo_array(np.eye(4))

    def f(x):
        matrix.data[0] = x[1]
        return matrix @ x

    refused(f, "is not CSR or CSC")


def in_place(put, xs):
    h = np.zeros(2)
    for x in xs:
        h += x
        put(h)


def after_the_loop(put, xs):
    h = np.zeros(2) + xs[0]
    for _ in xs:
        put((1, [h[:1]]))
    h[0] = 7
    return h


def in_the_next_trip(put, xs):
    h = np.zeros(2)
    for x in xs:
        h[0] = 1
        h = h + x
        put({"h": h})


def the_callers(put, xs):
    xs *= 2
    put(xs)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("f", [in_place, after_the_loop, in_the_next_trip, the_callers])
def test_a_write_is_refused_only_if_the_run_has_kept_the_array(f, backend):
    compiled, items = td.jit(f, backend=backend), queue.Queue()
    with pytest.raises(td.TraceError, match=r"kept by a call|keeps xs"):
        compiled(items.put, np.arange(4.0))
    got, want = keeper.Printer(), keeper.Printer()
    compiled(got.show, np.arange(4.0)), f(want.show, np.arange(4.0))
    assert got.lines == want.lines != []


def test_arrays_that_are_not_written_again_can_be_kept():
    def f(put, xs):
        h = np.zeros(2)
        for x in xs:
            h = h + x
            h[0] = -1
            put(h)

    td.jit(f)((items := queue.Queue()).put, np.arange(3.0))
    np.testing.assert_array_equal(items.queue, [[-1, 0], [-1, 1], [-1, 3]])


def test_a_later_call_cannot_write_to_a_copy_that_was_kept():
    items = keeper.Log(None)

    def f(x):
        y = x * 2
        items.keep(y)
        items.step()
        return y + x

    with pytest.raises(td.TraceError, match="given copies"):
        td.jit(f, backend="reference")(np.arange(4.0))


def test_a_loop_of_calls_writes_to_a_kept_array_only_if_that_is_not_read_again():
    def f(x, how):
        y = np.zeros(4)
        log.keep(y)
        for _ in x:
            log.step()
        return x + y if how == "read" else x

    log = keeper.Log(None)
    compiled = td.jit(f, backend="reference")
    compiled(ONES, "unread")
    np.testing.assert_array_equal(log.array, [4, 4, 4, 4])
    with pytest.raises(td.TraceError, match="has kept, and is read later"):
        compiled(ONES, "read")


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("steps", [1, 100])
def test_a_write_to_a_kept_tensor_is_not_lost(steps, backend):
    torch = pytest.importorskip("torch")
    items = queue.Queue()

    def f(xs):
        states = []
        for x in xs:
            states.append(x * 2)
            items.put(states[-1])
        change()
        return torch.stack(states)

    change = items.qsize
    compiled, xs = td.jit(f, backend=backend), torch.ones(steps, 2)
    assert torch.equal(compiled(xs), xs * 2)
    items.queue.clear()
    change = keeper.Consumer(items).double_the_first
    with pytest.raises(td.TraceError, match=r"is changed after items\.put has kept it"):
        compiled(xs)


def test_the_items_of_a_stream_are_not_held_until_its_end():
    def f(xs):
        for x in xs:
            window.keep(x * 2)

    window = keeper.Window()
    td.jit(f)(np.ones((2000, 2)))
    assert 0 < window.most_alive < 50


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("kind", ["numpy", "torch"])
def test_a_kept_array_of_the_callers_shares_its_memory(kind, backend):
    xs, items = pytest.importorskip(kind).ones((3, 2)), queue.Queue()

    def f(xs):
        for t in range(len(xs)):
            items.put(xs[t])
        items.put(xs)

    td.jit(f, backend=backend)(xs)
    xs[1] = 5
    items.queue[2][0] = 7
    assert items.queue[3] is xs
    assert [x.tolist() for x in list(items.queue)[:3]] == xs.tolist() == [[1, 1], [5, 5], [7, 1]]


def test_a_call_sees_the_callers_array_as_it_is_before_a_later_write():
    def f(x):
        if x[0] > 0:
            printer.show(x)
        x += 1

    printer = keeper.Printer()
    td.jit(f)(np.ones(1))
    assert printer.lines == ["array([1.])"]
