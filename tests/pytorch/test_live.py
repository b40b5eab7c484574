"""A call of `treadle.torch.compile`'s result means what the module's own call means now."""

import array
import collections
import contextvars
import copy
import datetime
import logging
import operator
import os
import random
import sysconfig
import threading
import time
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch_support import Reversed, close, gradients

import treadle as td
import treadle.torch

pytestmark = pytest.mark.filterwarnings("error:Treadle")
GAIN, SHIFT, TOTAL = 2.0, torch.zeros(3), torch.zeros(3)


def compiled(module, *args, **options):
    """These tests are about what surrounds the graph, so they spare the native compile."""
    return treadle.torch.compile(module, args, backend="reference", **options)


@pytest.fixture
def x():
    return torch.randn(4, 3)


def test_a_module_trains_step_for_step_with_eager(x):
    ours = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1))
    theirs = copy.deepcopy(ours)
    fast = treadle.torch.compile(ours, (x,))
    for model, call in ((ours, fast), (theirs, theirs)):
        optimiser = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            optimiser.zero_grad()
            call(x).square().mean().backward()
            optimiser.step()
    close(ours.state_dict(), theirs.state_dict())
    assert fast.compile_count == 1


@torch.no_grad()
def test_new_numbers_in_tensors_cost_no_compile(x):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 2))
    fast = treadle.torch.compile(model, (x,))
    for change in (
        lambda: model[0].weight.mul_(2),
        lambda: model[0].bias.data.add_(1),
        lambda: model.load_state_dict({k: v + 1 for k, v in model.state_dict().items()}),
        lambda: setattr(model[1].weight, "data", torch.randn(2, 3)),
        lambda: setattr(model[1], "bias", nn.Parameter(torch.ones(2))),
        lambda: model.__setitem__(0, nn.Linear(3, 3)),
        lambda: setattr(model, "steps_taken", 5),
    ):
        change()
        close(fast(x), model(x))
    assert fast.compile_count == 1


class Slotted:
    __slots__ = ("power",)


class Configured(nn.Module):
    offset = 0.0

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(3, 3), nn.LeakyReLU()])
        self.config = types.SimpleNamespace(scales={"out": [1.0, 2]}, activation=torch.tanh)
        self.pair, self.table, self.slotted = (torch.ones(3), 1), np.ones(3, "f4"), Slotted()
        self.slotted.power = 1

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        x = self.config.activation(x) * self.config.scales["out"][0] + self.pair[0] * self.pair[1]
        return self.finish(x * torch.from_numpy(self.table)) ** self.slotted.power

    def finish(self, x):
        return x * GAIN + SHIFT + self.offset


CHANGES = {
    "a global": lambda model, patch: patch.setitem(globals(), "GAIN", 3.0),
    "a global tensor": lambda model, patch: patch.setitem(globals(), "SHIFT", torch.ones(3)),
    "a class attribute": lambda model, patch: patch.setattr(Configured, "offset", 1.0),
    "a hidden one": lambda model, patch: setattr(model, "offset", 1.0),
    "a method": lambda model, patch: patch.setattr(Configured, "finish", lambda self, x: -x),
    "an item": lambda model, patch: model.config.scales["out"].reverse(),
    "a function": lambda model, patch: setattr(model.config, "activation", torch.sin),
    "a tuple": lambda model, patch: setattr(model, "pair", (torch.randn(3), 1)),
    "a slot": lambda model, patch: setattr(model.slotted, "power", 2),
    "an array": lambda model, patch: model.table.fill(3),
    "a layer's setting": lambda model, patch: setattr(model.layers[1], "negative_slope", 0.5),
    "another layer": lambda model, patch: model.layers.__setitem__(1, nn.GELU()),
    "one more layer": lambda model, patch: model.layers.append(nn.Linear(3, 3)),
    "no bias": lambda model, patch: setattr(model.layers[0], "bias", None),
    "a hook": lambda model, patch: model.layers[0].register_forward_hook(lambda m, i, y: y + 1),
}


@pytest.mark.parametrize("name", CHANGES)
@torch.no_grad()
def test_what_forward_reads_is_read_at_each_call(name, x, monkeypatch):
    model = Configured()
    fast, before = compiled(model, x), model(x)
    close(fast(x), before)
    CHANGES[name](model, monkeypatch)
    assert not torch.allclose(model(x), before)
    close(fast(x), model(x))


def test_a_closure_is_live_and_its_tensors_get_gradients(x):
    scale, weight = 2, torch.ones(3, requires_grad=True)

    def function(x, shift=weight * 0):
        return x * weight * scale + shift.detach()

    fast = compiled(function, x)
    scale, weight = 3, torch.randn(3, requires_grad=True)
    close(gradients(fast, [x], [weight]), gradients(function, [x], [weight]))


@torch.no_grad()
def test_eval_and_train_each_compile_once(x):
    ours = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout())
    theirs, fast = copy.deepcopy(ours), compiled(ours, x)
    for training in (True, False) * 4:
        found = []
        for model, call in ((ours, fast), (theirs, theirs)):
            model.train(training)
            torch.manual_seed(1)
            found.append(call(x))
        close(*found)
    assert fast.compile_count == 2


def test_a_module_may_change_its_dtype(x):
    model = nn.Linear(3, 2)
    fast = compiled(model, x)
    close(fast(x), model(x))
    model.double()
    close(fast(x.double()), model(x.double()))


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.state, self.calls = nn.LSTMCell(3, 2), None, torch.zeros(())
        self.register_buffer("mean", torch.zeros(3))

    def forward(self, x):
        self.state = self.cell(x - self.mean, self.state)
        self.mean = 0.9 * self.mean + 0.1 * x.mean(0)
        self.calls += 1
        self.last = {"input": x, "rows": x.shape[0]}
        return self.state[0] * self.calls


def test_what_forward_assigns_is_assigned(x):
    ours = Stateful()
    theirs, fast = copy.deepcopy(ours), compiled(ours, x)
    assert ours.state is None and ours.calls == 0 and not hasattr(ours, "last")
    for step in range(5):
        got, want = fast(x + step), theirs(x + step)
        close(got, want)
    for name in ("state", "mean", "calls", "last"):
        close(getattr(ours, name), getattr(theirs, name))
    got.sum().backward()  # Through the state, back to the first call.
    want.sum().backward()
    close(ours.cell.weight_hh.grad, theirs.cell.weight_hh.grad)
    assert fast.compile_count == 2


def test_globals_and_cells_are_assigned(x, monkeypatch):
    monkeypatch.setitem(globals(), "TOTAL", torch.zeros(3))
    peak = torch.zeros(())

    def function(x):
        global TOTAL
        nonlocal peak
        TOTAL, peak = TOTAL + x[0], peak + x.max()
        return x + 1

    fast = compiled(function, x)
    for _ in range(3):
        fast(x)
    close((TOTAL, peak), (3 * x[0], 3 * x.max()))


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.steps, self.seen = 0, []

    def forward(self, x):
        self.steps += 1
        return x * self.steps


class Collector(Counter):
    def forward(self, x):
        self.seen.append(x.sum())
        return x * len(self.seen)


@pytest.mark.parametrize("kind", [Counter, Collector])
def test_python_state_that_changes_on_every_call(kind, x):
    ours, theirs = kind(), kind()
    fast = compiled(ours, x)
    with pytest.warns(UserWarning, match=r"through torch.compile, since .*self\.s"):
        close([fast(x) for _ in range(6)], [theirs(x) for _ in range(6)])
    close((ours.steps, ours.seen), (theirs.steps, theirs.seen))


def test_effects_happen_on_every_call(x, capsys):
    def talks(x):
        print("called")
        return x + 1

    numbers = np.random.default_rng(0)
    functions = talks, lambda x: x * random.random(), lambda x: x * numbers.random()
    for function in functions:
        fast, found = compiled(function, x), []
        capsys.readouterr()
        with pytest.warns(UserWarning, match="through torch.compile"):
            for call in (fast, function):
                random.seed(1)
                numbers.bit_generator.state = np.random.PCG64(1).state
                found.append(([call(x) for _ in range(2)], capsys.readouterr().out))
        close(found[0][0], found[1][0])
        assert found[0][1] == found[1][1]


def test_a_module_with_an_effect_says_so_and_cannot_be_saved(x, tmp_path):
    fast = compiled(lambda x: x + time.time(), x)
    assert "calls time at" in str(fast.report) and "test_live.py" in fast.report.through_dynamo
    with pytest.raises(td.UnsupportedError, match="calls time at"):
        td.save(tmp_path / "clock", fast, x)


@pytest.mark.parametrize("reading", ["time.time()", "datetime.datetime.now().microsecond"])
def test_a_clock_in_an_installed_package_counts(x, reading):
    space = {"__name__": "some_package.layers", "time": time, "datetime": datetime}
    file = os.path.join(sysconfig.get_path("purelib"), "some_package", "layers.py")
    exec(compile(f"def layer(x): return x + {reading}", file, "exec"), space)
    assert "layers.py" in compiled(lambda x: space["layer"](x), x).report.through_dynamo


def test_a_log_call_counts_only_while_its_level_is_on(x, caplog):
    logger = logging.getLogger("model")

    def function(x):
        logger.info("called")
        return x + 1

    fast = compiled(function, x)
    close(fast(x), x + 1)
    with caplog.at_level("INFO", "model"), pytest.warns(UserWarning, match="calls info"):
        fast(x)
        caplog.clear()
        fast(x)
    assert caplog.messages == ["called"]


def test_a_custom_backward_pass_is_kept(x):
    fast = compiled(lambda x: Reversed.apply(x) * x, x)
    close(fast(x), x.round() * x)
    with pytest.warns(UserWarning, match="custom backward"):
        close(gradients(fast, [x]), gradients(lambda x: Reversed.apply(x) * x, [x]))


def test_gradients_do_not_depend_on_how_the_example_was_made():
    table, ids = nn.Embedding(3, 4, padding_idx=1), torch.tensor([0, 1, 1])

    def model(ids):
        with torch.no_grad():
            scale = table.weight.sum()
        rows = table(ids)
        return rows * scale + rows.data, nn.functional.max_pool1d(rows - rows.detach(), 2)

    with torch.no_grad():
        fast = compiled(model, ids)
    close(gradients(fast, [ids], [table.weight]), gradients(model, [ids], [table.weight]))


def test_autocast_around_the_call(x):
    model = nn.Linear(3, 3)
    fast = compiled(model, x)
    with torch.autocast("cpu"), torch.no_grad(), pytest.warns(UserWarning, match="autocast"):
        close(fast(x), model(x), tolerance=2e-2)


def test_frozen_weights_are_taken_again_by_clear_cache(x):
    model = nn.Sequential(nn.Linear(3, 3), nn.Dropout()).eval()
    fast, before = compiled(model, x, freeze=True), model(x)
    with torch.no_grad():
        model[0].weight += 1
    model[0].bias = nn.Parameter(torch.ones(3))
    close(fast(x), before)
    assert not fast(x).requires_grad
    fast.clear_cache()
    close(fast(x), model(x))
    model.train()[1].p = 1.0  # Only tensors are frozen.
    close(fast(x), torch.zeros(4, 3))


def test_saving_takes_the_module_as_it_is_then(x, tmp_path):
    model = nn.Sequential(nn.Linear(3, 3), nn.Dropout())
    fast = compiled(model, x)
    model.eval()[0].bias.data += 1
    td.save(tmp_path / "model", fast, x)
    want = model(x)
    model[0].bias.data += 1
    close(td.load(tmp_path / "model")(x), want)


@torch.no_grad()
def test_the_weights_of_an_exported_program_are_live(x):
    model = nn.Linear(3, 2)
    program = torch.export.export(model, (x,))
    fast = treadle.torch.compile(program, backend="reference")
    program.state_dict["weight"].add_(1)
    close(fast(x), program.module()(x))


SMALL = {
    "branch": lambda x: x - x.mean(0) if x.shape[0] > 1 else x + 1,
    "emptiness": lambda x: x.sum(0) if x.numel() else x.new_ones(3),
    "whole shape": lambda x: x * (2 if x.shape == (1, 3) else 3),
    "squeeze": lambda x: x.squeeze() + 1,
    "slice": lambda x: x[:2] * x[:2].shape[0],
    "in a branch": lambda x: torch.cond(
        x.sum() < 1e9, lambda x: x * (2 if x.shape[0] > 1 else 3), lambda x: x + 0, (x,)
    ),
}


@pytest.mark.parametrize("name", SMALL)
def test_sizes_of_one_and_zero_mean_what_they_mean_in_eager(name, x):
    compiled(SMALL[name], x, dynamic_shapes=({0: Dim.AUTO},))  # PyTorch may remember this one.
    fast = compiled(SMALL[name], x, dynamic_shapes=({0: Dim.AUTO},))
    for rows in (1, 3, 0, 1):
        close(fast(x[:rows]), SMALL[name](x[:rows]))


def test_a_saved_module_refuses_a_size_that_its_python_treats_apart(x, tmp_path):
    fast = compiled(SMALL["branch"], x, dynamic_shapes=({0: Dim.DYNAMIC},))
    td.save(tmp_path / "centre", fast, x)
    loaded = td.load(tmp_path / "centre", backend="reference")
    close(loaded(x[:2]), SMALL["branch"](x[:2]))
    with pytest.raises(td.TreadleError):
        loaded(x[:1])


def test_a_question_about_a_size_that_changes_nothing_costs_nothing(x, tmp_path):
    def function(x, causal=False):
        return x.cumsum(0) if x.shape[0] > 1 and causal else x * 2

    fast = compiled(function, x, dynamic_shapes=({0: Dim.DYNAMIC},))
    td.save(tmp_path / "double", fast, x)
    for call in (fast, td.load(tmp_path / "double", backend="reference")):
        close([call(x), call(x[:1])], [x * 2, x[:1] * 2])
    assert fast.compile_count == 1


def test_a_hook_for_all_modules_runs_once_for_each(x):
    model = nn.Linear(3, 3)
    fast = compiled(model, x)
    with nn.modules.module.register_module_forward_hook(lambda module, inputs, y: y + 1):
        close(fast(x), model(x))


def test_forward_may_replace_a_weights_data(x):
    def halved(model, x):
        model.weight.data = model.weight.data * 0.5
        return model(x)

    ours = nn.Linear(3, 3)
    theirs, fast = copy.deepcopy(ours), compiled(lambda x: halved(ours, x), x)
    with pytest.warns(UserWarning, match="Treadle"):
        close([fast(x), fast(x)], [halved(theirs, x), halved(theirs, x)])
    close(ours.weight, theirs.weight)


def test_a_module_inside_a_compiled_function_is_live(x):
    model = nn.Sequential(nn.Linear(3, 3), nn.LeakyReLU())
    inner = compiled(model, x)
    outer = td.jit(lambda x: inner(x) + 1, backend="reference")
    for _ in range(2):
        model[0].weight.data -= 1
        close(outer(x), model(x) + 1)
    assert outer.compile_count == 1
    model[1].negative_slope = 0.5
    parameters = list(model.parameters())
    close(gradients(outer, [x], parameters), gradients(lambda x: model(x) + 1, [x], parameters))


def test_a_failed_factorisation_is_pytorchs_error():
    def with_jitter(a):
        try:
            return torch.linalg.cholesky(a)
        except torch.linalg.LinAlgError:
            return torch.linalg.cholesky(a + 2 * torch.eye(2))

    fast = td.jit(with_jitter)
    for a in (torch.eye(2), -torch.eye(2)):
        close(fast(a), with_jitter(a))
    for error in (torch.linalg.LinAlgError, np.linalg.LinAlgError):
        with pytest.raises(error):
            fast(-3 * torch.eye(2))
        with pytest.raises(error):
            compiled(lambda a: torch.linalg.inv(a), torch.eye(2))(torch.zeros(2, 2))


class Gain:
    def __init__(self):
        self.k = 2.0


def in_a_dict(wrap, read):
    held = wrap(table := {"k": 2.0})
    return lambda: read(held), lambda: table.update(k=3.0)


def in_an_object(make, wrap, read):
    (gain := make()).k = 2.0
    held = wrap(gain)
    return lambda: read(held), lambda: setattr(gain, "k", 3.0)


def in_a_context():
    variable = contextvars.ContextVar("gain", default=2.0)
    return lambda: variable.get(), lambda: variable.set(3.0)


def in_a_buffer():
    numbers = array.array("d", [2.0])
    return lambda: numbers[0], lambda: numbers.__setitem__(0, 3.0)


def in_code():
    def gain():
        return 2.0

    return gain, lambda: setattr(gain, "__code__", (lambda: 3.0).__code__)


@pytest.mark.parametrize(
    "way",
    [
        lambda: in_a_dict(types.MappingProxyType, lambda held: held["k"]),
        lambda: in_a_dict(collections.ChainMap, lambda held: held["k"]),
        lambda: in_a_dict(dict.values, sum),
        lambda: in_a_dict(lambda table: table.get, lambda get: get("k")),
        lambda: in_an_object(Gain, weakref.ref, lambda held: held().k),
        lambda: in_an_object(Gain, lambda x: x, operator.attrgetter("k")),
        lambda: in_an_object(Gain, lambda x: x, lambda x: float("{0.k}".format(x))),  # noqa: UP030, UP032
        lambda: in_an_object(threading.local, lambda x: x, lambda held: held.k),
        in_a_context,
        in_a_buffer,
        in_code,
    ],
)
def test_a_number_that_is_not_in_a_plain_attribute_stays_live(x, way):
    read, change = way()
    fast = compiled(lambda x: x * read(), x)
    close(fast(x), x * 2)
    change()
    close(fast(x), x * 3)


def test_a_weight_is_replaced_by_its_conjugate(x):
    held = [torch.tensor([1j, 2j, 3j])]
    fast = compiled(lambda x: x * held[0], x)
    fast(x)
    held[0] = held[0].conj()
    close(fast(x), x * held[0])


def test_a_torchscript_module_gets_its_gradients(x):
    script = torch.jit.trace(nn.Linear(3, 3), x)
    fast = compiled(lambda x: script(x), x)
    with pytest.warns(UserWarning, match="through torch.compile"):
        for _ in range(3):
            fast(x).sum().backward()
    close(script.bias.grad, torch.full((3,), 12.0))
