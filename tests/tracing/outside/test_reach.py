"""A call of Python may change what the function reads, by ways that its arguments do not show."""

import numpy as np
import pytest
from tracing.outside.test_libraries import installed
from tracing.outside.twins import X, agree

import treadle as td

registry, keeper = installed("registry"), installed("keeper")
WAYS = [
    "by_a_global", "by_a_closure", "by_a_class", "by_a_weak_reference", "by_an_array_of_objects",
    "behind_much_else",
]  # fmt: skip


@pytest.mark.parametrize("way", WAYS)
def test_reads_on_each_side_of_the_call_see_their_own_contents(way):
    def scenario(jit):
        step = getattr(registry, way)(array := np.ones(3))

        @jit
        def f(x):
            before = x * array
            step()
            return before, x * array

        return f(X), f(X), array

    agree(scenario(lambda f: td.jit(f, backend="reference")), scenario(lambda f: f))


def read_after_a_branch(x, array, step):
    if x[0] > 0:
        step()
    return x * array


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
    step = getattr(registry, way)(array := np.ones(3))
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
