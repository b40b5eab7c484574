"""PyTorch's own machinery around a compiled call: it works, or the call is refused."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch_support import close

import treadle as td
import treadle.torch

X = torch.tensor([1.0, 2.0, 3.0])
ROUTES = {
    "jit": td.jit,
    "dynamo": lambda function: torch.compile(function, backend="treadle"),
    "export": lambda function: treadle.torch.compile(function, (X,)),
}


def wave(x):
    return torch.sin(x)


class Functions(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return (torch.cos if function is torch.sin else function)(*args, **(kwargs or {}))


class Operators(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return (torch.cos if op is torch.ops.aten.sin.default else op)(*args, **(kwargs or {}))


@pytest.mark.parametrize("route", ROUTES)
def test_a_tangent_is_not_dropped(route):
    compiled = ROUTES[route](wave)
    compiled(X)
    with forward_ad.dual_level():
        close(compiled(X), wave(X))
        with pytest.raises(td.UnsupportedError, match=r"td\.jvp"):
            compiled(forward_ad.make_dual(X, X))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("route", ["jit", "export"])
@pytest.mark.parametrize("record", [torch.jit.trace, lambda function, x: make_fx(function)(x)])
def test_a_recorded_graph_does_not_hold_the_result_as_a_constant(route, record):
    compiled = ROUTES[route](wave)
    compiled(X)
    with pytest.raises(td.UnsupportedError, match=r"recording a graph|cannot be compiled under"):
        record(lambda x: compiled(x) + 0, X)


@pytest.mark.parametrize("mode", [Functions, Operators])
def test_a_mode_is_not_ignored(mode):
    compiled, exported, plain = td.jit(wave), ROUTES["export"](wave), td.jit(lambda x: td.sin(x))
    close(compiled(X), wave(X))
    with mode():
        with pytest.raises(td.UnsupportedError, match=mode.__name__):
            compiled(X)
        with pytest.warns(UserWarning, match=mode.__name__):
            changed = exported(X)
        unchanged = plain(X)
    close((changed, unchanged), (torch.cos(X), torch.sin(X)))


def test_the_default_device():
    compiled = td.jit(lambda x: x + torch.ones(3))
    with torch.device("cpu"):
        close(compiled(X), X + 1)
    with torch.device("meta"), pytest.raises(td.UnsupportedError, match="DeviceContext"):
        compiled(X)


def test_a_retained_gradient_is_whole_or_refused():
    @td.jit
    def stages(x):
        hidden = x * 2
        return hidden, (hidden * hidden).sum()

    hidden, total = stages(X.clone().requires_grad_())
    total.retain_grad()
    (3 * total + hidden.sum()).backward(retain_graph=True)
    assert total.grad == 3
    hidden.retain_grad()
    with pytest.raises(td.UnsupportedError, match="retain_grad"):
        total.backward()


def test_an_arguments_own_attribute():
    compiled, x = td.jit(lambda x: x * getattr(x, "gain", 1.0)), X.clone()
    close(compiled(x), X)
    for x.gain in (2.0, 3.0):
        close(compiled(x), X * x.gain)


def test_a_graph_module_and_its_edits():
    module = torch.fx.symbolic_trace(nn.Sequential(nn.Linear(3, 3), nn.Tanh()))
    compiled = td.jit(module)
    close(compiled(X), module(X))
    _, linear, _, output = module.graph.nodes
    output.args = (linear,)
    module.recompile()
    close(compiled(X), module(X))


def test_a_refusal_from_inside_a_container_is_the_error():
    with pytest.raises(td.UnsupportedError, match="has not made its parameters"):
        td.jit(nn.Sequential(nn.LazyLinear(2)))(X)
