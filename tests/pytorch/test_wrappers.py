"""Weights of a tensor subclass that wraps plain tensors, as torchao's do, inside `td.jit`."""

import collections
import dataclasses
import functools
from types import SimpleNamespace
from typing import ClassVar

import pytest
import torch
from torch import nn

import treadle as td


class Scaled(torch.Tensor):
    """Bytes, times a scale for each row and a plain number."""

    def __new__(cls, codes, scales, factor):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=scales.dtype)

    def __init__(self, codes, scales, factor):
        self.codes, self.scales, self.factor = codes, scales, factor

    def __tensor_flatten__(self):
        return ["codes", "scales"], {"factor": self.factor}

    @classmethod
    def __tensor_unflatten__(cls, parts, options, size, stride):
        return cls(**parts, **options)

    def wide(self):
        return self.codes * self.scales[:, None] * self.factor

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is nn.functional.linear:
            x, w, bias = args
            return x @ w.codes.t().float() * w.scales * w.factor + bias
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.detach.default:
            return cls(args[0].codes, args[0].scales, args[0].factor)
        if op is torch.ops.aten.slice.Tensor:
            return cls(op(args[0].codes, *args[1:]), op(args[0].scales, *args[1:]), args[0].factor)
        return op(*(x.wide() if isinstance(x, cls) else x for x in args), **kwargs or {})


@pytest.fixture
def layer():
    torch.manual_seed(0)
    made, codes = nn.Linear(16, 16), torch.randint(-99, 99, (16, 16), dtype=torch.int8)
    made.weight = nn.Parameter(Scaled(codes, torch.rand(16) / 99, 0.5), requires_grad=False)
    return made


@pytest.mark.parametrize("freeze", [False, True])
def test_a_layer_with_such_a_weight_runs_in_a_loop_of_any_length(layer, freeze):
    def run(xs):
        state = torch.zeros(2, 16)
        for x in xs:
            state = layer(state + x).tanh()
        return state

    compiled = td.jit(run, freeze=freeze)
    with torch.no_grad():
        for xs in (torch.randn(3, 2, 16), torch.randn(7, 2, 16)):
            torch.testing.assert_close(compiled(xs), run(xs))
    assert compiled.compile_count == 1


def test_its_parts_are_live_and_its_options_are_guarded(layer):
    compiled, x = td.jit(layer), torch.randn(3, 16, requires_grad=True)

    def check(compiles):
        got, wanted = (
            (y, *torch.autograd.grad(y.sin().sum(), [x, layer.bias]))
            for y in (compiled(x), layer(x))
        )
        torch.testing.assert_close(got, wanted, atol=1e-4, rtol=1e-4)
        assert compiled.compile_count == compiles

    check(1)
    layer.weight.scales = layer.weight.scales * 2
    layer.weight.codes[0] = 1
    check(1)
    layer.weight.factor = 3.0
    check(2)


def test_methods_attributes_and_operators_are_the_subclasss_own(layer):
    def use(x):
        w = layer.weight
        part = w[2:5]
        assert isinstance(part, Scaled) and w.dtype is torch.float32 and len(part) == 3
        return x @ part.T, w @ x.T / w.shape[1], part.wide() + w.scales, (w * 2).sum(0)

    with torch.no_grad():
        torch.testing.assert_close(td.jit(use)(x := torch.randn(4, 16)), use(x))


def test_a_gradient_that_pytorch_would_take_of_the_outer_operator_is_refused(layer):
    with pytest.raises(td.UnsupportedError, match="compiled while gradients are on"):
        td.jit(lambda x: x @ layer.weight)(torch.randn(4, 16))
    layer.weight.requires_grad_()
    with pytest.raises(td.UnsupportedError, match="Scaled that needs a gradient"):
        td.jit(layer)(torch.randn(4, 16))


GAIN, OPTIONS = 1.0, {"shift": 0.0}


class Tuned(Scaled):
    negated = False

    def wide(self):
        return super().wide() * (-GAIN if self.negated else GAIN) + OPTIONS["shift"]


def test_the_settings_that_a_subclass_reads_are_followed(monkeypatch):
    w = Tuned(torch.ones(2, 2, dtype=torch.int8), torch.rand(2), 0.5)

    def use(x):
        return x @ w

    compiled, x = td.jit(use, backend="reference"), torch.randn(3, 2)
    for change in (
        lambda: None,
        lambda: monkeypatch.setitem(globals(), "GAIN", 3.0),
        lambda: monkeypatch.setitem(OPTIONS, "shift", 1.0),
        lambda: monkeypatch.setattr(Tuned, "negated", True),
    ):
        change()
        with torch.no_grad():
            torch.testing.assert_close(compiled(x), use(x))


def _scaled_product(x, w):
    return x @ w.wide() * GAIN + BIAS


BIAS = torch.zeros(2)
HANDLERS = {torch.matmul: _scaled_product}


class Tabled(Scaled):
    OWN: ClassVar = {"floats": {torch.mm: functools.partial(_scaled_product)}}

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if handler := HANDLERS.get(function) or cls.OWN["floats"].get(function):
            return handler(*args)
        return super().__torch_function__(function, types, args, kwargs)


@pytest.mark.parametrize("product", [torch.matmul, torch.mm])
def test_a_table_of_handlers_and_what_they_read_are_followed(product, monkeypatch):
    w = Tabled(torch.ones(2, 2, dtype=torch.int8), torch.rand(2), 0.5)
    table = HANDLERS if product is torch.matmul else Tabled.OWN["floats"]

    def use(x):
        return product(x, w)

    compiled, x = td.jit(use, backend="reference"), torch.randn(3, 2)
    for change in (
        lambda: None,
        lambda: monkeypatch.setitem(globals(), "GAIN", 3.0),
        lambda: monkeypatch.setitem(globals(), "BIAS", torch.ones(2)),
        lambda: BIAS.add_(2),
        lambda: monkeypatch.setitem(table, product, lambda x, w: -x @ w.wide()),
    ):
        change()
        with torch.no_grad():
            torch.testing.assert_close(compiled(x), use(x))


def test_a_parameter_that_a_handler_reads_gets_its_gradient(monkeypatch):
    monkeypatch.setitem(globals(), "BIAS", torch.ones(2, requires_grad=True))
    w, x = Tabled(torch.ones(2, 2, dtype=torch.int8), torch.rand(2), 0.5), torch.randn(3, 2)

    def use(x):
        return torch.mm(x, w).sin().sum()

    got, wanted = (torch.autograd.grad(f(x), BIAS) for f in (td.jit(use, backend="reference"), use))
    torch.testing.assert_close(got, wanted)


class Gain:
    shared = 1.0

    def __init__(self):
        self.value = 1.0

    def __call__(self):
        return self.value

    def scaled(self):
        return self.value * GAIN

    @property
    def doubled(self):
        return 2 * self.value

    @staticmethod
    def overall():
        return GAIN


@dataclasses.dataclass(slots=True)
class Slotted:
    value: float = 1.0


def by_name(x, name):
    return getattr(x, name)


def set_value(x):
    x.value = 2.0


def set_first(x):
    x[0] = 2.0


# What a subclass can reach, how it reads that, and a change. With none, the global `GAIN` changes.
REACHED = {
    "nested": (lambda: SimpleNamespace(a=Gain()), lambda x: x.a.value, lambda x: set_value(x.a)),
    "class": (
        lambda: type("Own", (Gain,), {})(),
        lambda x: x.shared,
        lambda x: setattr(type(x), "shared", 2.0),
    ),
    "method": (Gain, lambda x: x.scaled(), set_value),
    "method's global": (Gain, lambda x: x.scaled(), None),
    "static method": (Gain, lambda x: x.overall(), None),
    "call": (Gain, lambda x: x(), set_value),
    "property": (Gain, lambda x: x.doubled, set_value),
    "getattr": (Gain, lambda x: by_name(x, "VALUE".lower()), set_value),
    "slot": (Slotted, lambda x: x.value, set_value),
    "in a list": (lambda: [Gain()], lambda x: x[0].value, lambda x: set_value(x[0])),
    "long list": (lambda: [1.0] * 100, lambda x: x[0], set_first),
    "deque": (lambda: collections.deque([1.0]), lambda x: x[0], set_first),
    "set": (lambda: {1}, len, lambda x: x.add(2)),
    "module": (
        lambda: nn.Linear(2, 2).requires_grad_(False),
        lambda x: x.bias,
        lambda x: x.bias.add_(1),
    ),
}


@pytest.mark.parametrize("name", REACHED)
def test_all_that_a_subclass_can_reach_is_followed(name, monkeypatch):
    make, read, change = REACHED[name]
    state = make()

    class Reading(Scaled):
        def wide(self, given=state):
            return super().wide() * read(given)

    w, x = Reading(torch.ones(2, 2, dtype=torch.int8), torch.rand(2), 0.5), torch.ones(3, 2)
    compiled = td.jit(lambda x: x @ w, backend="reference")
    with torch.no_grad():
        before = compiled(x)
        assert compiled(x).equal(before) and compiled.compile_count == 1
        change(state) if change else monkeypatch.setitem(globals(), "GAIN", 3.0)
        assert not (x @ w).allclose(before)
        torch.testing.assert_close(compiled(x), x @ w)
