"""A call of Python may change what the function reads, by ways that its arguments do not show."""

import ctypes
import io
import logging
import mmap
import pickle
import struct

import numpy as np
import pytest
from tracing.outside.test_libraries import installed
from tracing.outside.twins import X, agree

import treadle as td

registry, keeper = installed("registry"), installed("keeper")
LARGE = 200_000  # Every call is taken to write to a smaller array, with no search.
WAYS = [
    "by_a_global", "by_a_closure", "by_a_class", "by_a_weak_reference", "by_an_array_of_objects",
    "behind_much_else",
]  # fmt: skip


@pytest.mark.parametrize("way", WAYS)
def test_reads_on_each_side_of_the_call_see_their_own_contents(way):
    def scenario(jit):
        step = getattr(registry, way)(array := np.ones(LARGE))

        @jit
        def f(x):
            before = x * array[:3]
            step()
            return before, x * array[:3]

        return f(X), f(X), array

    agree(scenario(lambda f: td.jit(f, backend="reference")), scenario(lambda f: f))


class Sink:
    def write(self, _):
        WRITES[0] += 1


WRITES = np.zeros(1)


def _shared_memory():
    """Arrays, each with a call that writes to its memory and the arguments of that."""
    ones, buffer, mapped, own = np.ones(1).tobytes(), bytearray(8), mmap.mmap(-1, 8), np.zeros(1)
    in_c, packed = (ctypes.c_double * 1)(), bytearray(8)
    WRITES[0] = 0
    return {
        "bytearray": (np.frombuffer(buffer), io.BytesIO(ones).readinto, buffer),
        "struct": (np.frombuffer(packed), struct.pack_into, "d", packed, 0, 1.0),
        "mmap": (np.frombuffer(mapped), mapped.write, ones),
        "ctypes": (np.ctypeslib.as_array(in_c), in_c.__setitem__, 0, 1.0),
        "address": (own, ctypes.memmove, own.ctypes.data, ones, 8),
        "method": (WRITES, pickle.dump, 1, Sink()),
    }


@pytest.mark.parametrize("name", _shared_memory())
def test_a_write_by_another_way_to_the_same_memory(name):
    array, write, *given = _shared_memory()[name]

    def f():
        before = array + 0
        write(*given)
        return before, array + 0

    np.testing.assert_array_equal(td.jit(f, backend="reference")(), [[0], [1]])


def test_c_does_not_write_to_an_array_that_the_function_has_written():
    array = np.zeros(2)
    address = array.ctypes.data

    def f(x):
        array[0] = x[0]
        ctypes.memset(address, 1, 16)

    with pytest.raises(td.TraceError, match="changes array"):
        td.jit(f, backend="reference")(X)


def read_after_a_branch(x, array, step):
    if x[0] > 0:
        step()
    return x * array[:3]


def written_before(x, array, step):
    array[0] = x[0]
    step()


def written_after(x, array, step):
    if x[0] > 0:
        step()
    array[0] = x[0]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("f", [read_after_a_branch, written_before, written_after])
def test_a_change_that_the_machine_code_would_miss_is_an_error(f, way):
    step = getattr(registry, way)(array := np.ones(LARGE))
    with pytest.raises(td.TraceError, match=r"array is read after|step\S* changes array"):
        td.jit(f, backend="reference")(X, array, step)


@pytest.mark.parametrize("name", ["step", "dtype", "data"])
@pytest.mark.parametrize("in_a_branch", [False, True])
@pytest.mark.parametrize("records", [False, True])
def test_a_weight_that_has_been_read_must_not_change(name, in_a_branch, records):
    torch = pytest.importorskip("torch")
    layer, printer = torch.nn.Linear(30, 2), keeper.Printer()
    optimizer = torch.optim.SGD(layer.parameters(), 0.1)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)  # It wraps `step`, which then holds it weakly.
    layer.weight.grad = torch.ones(2, 30)
    change = {"step": optimizer.step, "dtype": layer.double, "data": printer.clip}[name]
    given = [layer.weight] if name == "data" else []

    def f(x):
        before = layer.weight.sum()
        if not in_a_branch or x[0] > 0:
            change(*given)
        return before, layer.weight.sum()

    with torch.set_grad_enabled(records), pytest.raises(td.TraceError, match="change"):
        td.jit(f, backend="reference")(X)


def test_a_gradient_is_not_read_after_it_has_been_dropped():
    torch = pytest.importorskip("torch")
    (weight := torch.ones(2, requires_grad=True)).grad = torch.ones(2)
    optimizer = torch.optim.SGD([weight], 0.1)

    def f(x):
        if x[0] > 0:
            optimizer.zero_grad()
        return weight.grad is None

    with pytest.raises(td.TraceError, match="is read after it is changed"):
        td.jit(f, backend="reference")(X)


def test_a_call_does_not_draw_from_pytorch_out_of_turn():
    torch = pytest.importorskip("torch")
    with pytest.raises(td.TraceError, match="uses a random generator"):
        td.jit(lambda: (torch.rand(2), torch.seed()), backend="reference")()


def test_a_small_array_that_a_library_is_given_after_the_compile():
    array, step = np.ones(3), registry.by_a_global(np.ones(1))

    @td.jit(backend="reference")
    def f():
        before = array + 0
        step()
        return array - before

    assert f().tolist() == [0, 0, 0]
    registry.by_a_global(array)
    assert f().tolist() == [1, 1, 1]


def test_a_logging_handler_of_the_users():
    class Counting(logging.Handler):
        def emit(self, record):
            counts[0] += 1

    counts, logger = np.zeros(LARGE), logging.Logger("counted")
    logger.addHandler(Counting())

    def f():
        before = counts[0]
        logger.error("step")
        return before, counts[0]

    assert td.jit(f, backend="reference")() == (0, 1)
