"""The interface: options, reports, fallback, converters, saving and errors."""

import copy
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch._inductor.config
from torch import nn
from torch._higher_order_ops import scan
from torch.export import Dim
from torch_support import both_ways, close, gradients, through_dynamo, through_export

import treadle as td
import treadle.torch

aten = torch.ops.aten


@torch.library.custom_op("treadle_tests::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x**3


cube.register_fake(torch.empty_like)
cube.register_autograd(
    lambda ctx, gradient: 3 * ctx.x**2 * gradient,
    setup_context=lambda ctx, inputs, output: setattr(ctx, "x", inputs[0]),
)


@torch.library.custom_op("treadle_tests::bump", mutates_args=["x"])
def bump(x: torch.Tensor) -> None:
    x += 1


def five(x):
    return ((x + 1).sin() * 2).cos() - 3


def mixed(x):
    y = cube(five(x))
    return five(y) + torch.special.airy_ai(x)


def test_one_error_lists_every_missing_operator_with_its_line():
    with pytest.raises(td.UnsupportedError) as caught:
        treadle.torch.compile(mixed, (torch.ones(3),))
    for text in ("treadle_tests.cube", "y = cube(five(x))", "special_airy_ai", "fallback=True"):
        assert text in str(caught.value)
    report = treadle.torch.dry_run(mixed, (torch.ones(3),))
    assert report.unsupported == ["treadle_tests.cube.default", "aten.special_airy_ai.default"]
    assert report.native_calls == 2


def test_fallback_warns_and_gives_the_same_results_and_gradients():
    def model(x):
        return five(cube(five(x)))

    x = torch.randn(3)
    with pytest.warns(UserWarning, match="treadle_tests.cube"):
        compiled = treadle.torch.compile(model, (x,), fallback=True)
    assert compiled.report.native_calls == 2
    close(gradients(compiled, [x]), gradients(model, [x]), 1e-4)
    with pytest.warns(UserWarning, match=r"treadle_tests.cube(.|\n)*five\(cube"):
        close(gradients(through_dynamo(model, ()), [x]), gradients(model, [x]), 1e-4)


def test_small_blocks_and_named_operators_run_in_pytorch():
    x = torch.randn(3)
    for named in (aten.sin, aten.sin.default, "torch.ops.aten.sin.default"):
        report = treadle.torch.dry_run(five, (x,), torch_executed_ops=[named], min_block_size=2)
        assert (report.native_calls, report.unsupported) == (1, [])
        assert report.in_torch == ["aten.sin.default", "aten.add.Tensor"]
    for size, calls in ((1, 2), (4, 0)):
        with pytest.warns(UserWarning, match="aten.sin"):
            options = {"torch_executed_ops": {aten.sin}, "min_block_size": size}
            compiled = treadle.torch.compile(five, (x,), **options)
        assert compiled.report.native_calls == calls
        close(compiled(x), five(x))


def test_views_writes_and_sizes_cross_between_the_parts():
    def model(x):
        y = x * 2
        row, count = y[1], (x > 0).sum().item()
        bump(row)
        y[:, 0] += cube(y[:, 1])
        bump(x.t())
        return row * count + x.shape[0], y.reshape(-1)[:count]

    with pytest.warns(UserWarning, match="bump"):
        options = {"fallback": True, "min_block_size": 1, "dynamic_shapes": ({0: Dim.AUTO},)}
        compiled = treadle.torch.compile(model, (torch.randn(3, 2),), **options)
    for rows in (3, 5):
        ours = torch.randn(rows, 2)
        theirs = ours.clone()
        close((compiled(ours), ours), (model(theirs), theirs))


def test_a_loop_with_a_missing_operator_runs_in_pytorch_whole():
    def model(x):
        return scan(lambda c, x: (c + cube(x), c.clone()), torch.zeros(2), x)[1]

    x = torch.randn(3, 2)
    with pytest.warns(UserWarning, match="treadle_tests.cube"):
        close(treadle.torch.compile(model, (x,), fallback=True)(x), model(x))


@both_ways
def test_a_converter_makes_a_custom_operator_native(way):
    @treadle.torch.converter(torch.ops.treadle_tests.cube.default)
    def _(x):
        x **= 3  # Its own copy.
        return x.astype(np.float64)

    x = torch.randn(3)
    close(way(lambda x: cube(x) + x, (x,))(x), x**3 + x)


def test_the_highest_priority_whose_validator_agrees_wins():
    def is_matrix(node):
        return node.args[0].meta["val"].ndim == 2

    treadle.torch.converter(aten.relu, priority=2, validator=is_matrix)(lambda x: x + 20)
    treadle.torch.converter(aten.relu.default, priority=1)(lambda x: x + 10)
    treadle.torch.converter(aten.sin.default, priority=-1)(lambda x: x + 30)
    args = torch.zeros(1), torch.zeros(1, 1)
    results = through_export(lambda a, b: (a.relu(), b.relu(), a.sin()), args)(*args)
    assert [y.item() for y in results] == [10, 20, 0]


def test_parameters_are_live_unless_frozen():
    model, other, x = nn.Linear(200, 200), nn.Linear(200, 200), torch.randn(2, 200)
    first = copy.deepcopy(model)
    with torch.no_grad():
        frozen = through_dynamo(model, (), options={"freeze": True})
        live = through_dynamo(lambda x: model(x), ())
        captured = treadle.torch.compile(model, (x,), freeze=True)
        for call in (frozen, live, live):
            close(call(x), first(x))
        model.load_state_dict(other.state_dict())
        close([live(x), frozen(x), captured(x)], [other(x), first(x), first(x)])
        model.weight.data = model.weight.data * 2
        close(live(x), model(x))


def test_each_module_of_a_class_freezes_its_own_weights():
    x = torch.randn(2, 3)
    for model in [nn.Sequential(nn.Linear(3, 3)) for _ in range(2)]:
        close(through_dynamo(model, (), options={"freeze": True})(x), model(x))


@torch.no_grad()
def test_parameters_stay_live_under_inductors_freezing_setting():
    model, x = Scorer(), torch.randn(2, 3)
    model.register_buffer("shift", torch.ones(2))
    with torch._inductor.config.patch(freezing=True):
        compiled = through_dynamo(lambda x: model(x, {"shift": model.shift}), ())
        for _ in range(2):
            close(compiled(x), model(x, {"shift": model.shift}))
            model.linear.weight += 1
            model.shift += 1


def test_a_squeeze_does_not_quietly_keep_an_axis_of_one():
    shapes = ({0: Dim("rows")},)
    compiled = treadle.torch.compile(
        lambda x: x.squeeze() + 1, (torch.ones(3, 1),), dynamic_shapes=shapes
    )
    assert compiled(torch.ones(2, 1)).shape == (2,)
    assert compiled(torch.ones(1, 1)).shape == ()


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 2)

    def forward(self, x, extras, power=1):
        return {"score": self.linear(x) ** power + extras["shift"], "nothing": None}


@pytest.fixture(scope="module")
def scorer():
    module, rows = Scorer(), {"x": {0: Dim("rows", max=50)}, "extras": {"shift": None}}
    kwargs = {"extras": {"shift": torch.ones(2)}, "power": 2}
    shapes = rows | {"power": None}
    return module, treadle.torch.compile(module, (torch.ones(4, 3),), kwargs, dynamic_shapes=shapes)


def test_arguments_may_be_named_nested_or_arrays(scorer):
    module, compiled = scorer
    x, extras = torch.randn(7, 3), {"shift": torch.randn(2)}
    want = module(x, extras, 2)
    close(compiled(x, extras, 2), want)
    close(compiled(power=2, extras=extras, x=x), want)
    arrays = x.numpy()[::-1], {"shift": extras["shift"].numpy()}
    with torch.no_grad():
        nested = td.jit(lambda x, extras: compiled(x, extras, 2)["score"] + 1)(*arrays) - 1
    for got in (compiled(*arrays, 2)["score"], nested):
        np.testing.assert_allclose(got[::-1], want["score"].detach().numpy(), atol=1e-5)


@pytest.mark.parametrize(
    ("x", "power", "error", "text"),
    [
        (torch.ones(51, 3), 2, td.ShapeError, r"x.shape\[0\] <= 50, but x.shape\[0\] is 51"),
        (torch.ones(4, 4), 2, td.ShapeError, r"x has shape \(4, 4\).*\(any, 3\)"),
        (torch.ones(4, 3).double(), 2, td.TraceError, "float32, but is torch.float64"),
        (torch.ones(4, 3), 3, td.TraceError, "power was exported as 2"),
        (torch.ones(4, 3), 2.0, td.TraceError, "power was exported as 2, and cannot be 2.0"),
        (torch.ones(4, 3, device="meta"), 2, td.UnsupportedError, "x is on meta"),
        ("text", 2, td.TraceError, "x must be a tensor"),
    ],
)
def test_calls_that_the_export_does_not_cover_are_refused(scorer, x, power, error, text):
    with pytest.raises(error, match=text):
        scorer[1](x, {"shift": torch.ones(2)}, power)


def test_a_branch_on_a_size_is_guarded_after_the_program_is_saved(tmp_path):
    class Parity(nn.Module):
        def forward(self, x):
            return x + 1 if x.shape[0] % 2 == 0 else x - 1

    program = torch.export.export(Parity(), (torch.ones(4),), dynamic_shapes=({0: Dim.AUTO},))
    torch.export.save(program, tmp_path / "parity.pt2")
    for source in (program, torch.export.load(tmp_path / "parity.pt2")):
        compiled = treadle.torch.compile(source)
        close(compiled(torch.ones(6)), torch.full((6,), 2.0))
        with pytest.raises(td.ShapeError, match="exported for"):
            compiled(torch.ones(5))


ones, FREE = torch.ones, {0: Dim.DYNAMIC}


@pytest.mark.filterwarnings("ignore:Treadle")
@pytest.mark.parametrize(
    ("function", "free", "example", "fit", "unfit", "text"),
    [
        (lambda x, n: x + n if n > 3 else x, Dim.DYNAMIC, 5, 4, 2, "n > 3, but n is 2"),
        (lambda x, n: x + torch.arange(n) + n, Dim.DYNAMIC, 4, 6, 1, r"n == x.shape\[0\]"),
        (lambda x, y: x + 1 if y.shape[0] > 3 else x, FREE, ones(5), ones(4), ones(2), "> 3"),
        (lambda x, y: x + 1 if y.shape == x.shape else x, FREE, ones(4), ones(6), ones(5), "=="),
        (lambda x, y: cube(y) if y.shape[0] > 3 else y, FREE, ones(5), ones(4), ones(2), "> 3"),
    ],
    ids=["int", "int tied to an axis", "unread axis", "unread tie", "nothing native"],
)
def test_conditions_hold_for_every_argument(function, free, example, fit, unfit, text):
    options = {"dynamic_shapes": (FREE, free), "fallback": True, "backend": "reference"}
    compiled = treadle.torch.compile(function, (ones(4), example), **options)
    close(compiled(ones(6), fit), function(ones(6), fit))
    with pytest.raises(td.ShapeError, match=f"exported for .*{text}"):
        compiled(ones(6), unfit)


def test_a_size_from_data_is_checked_at_run_time():
    rows = ({0: Dim("rows", max=3)},)
    double = treadle.torch.compile(lambda x: x * 2, (ones(2),), dynamic_shapes=rows)
    total = td.jit(lambda x: double(x[x > 0]).sum(), backend="reference")
    assert total(np.float32([1, -1, 2, 0])) == 6
    with pytest.raises(td.ShapeError, match=r"exported for x.shape\[0\] <= 3"):
        total(np.ones(4, "f4"))


def test_a_saved_module_runs_without_pytorch(scorer, tmp_path):
    module, compiled = scorer
    td.save(tmp_path / "scorer", compiled, torch.ones(4, 3), {"shift": torch.ones(2)}, 2)
    script = """
import sys, numpy as np, treadle as td
f = td.load(sys.argv[1])
print(*f(np.ones((9, 3), "f4"), {"shift": np.zeros(2, "f4")}, 2)["score"][8])
assert "torch" not in sys.modules
"""
    command = [sys.executable, "-c", script, tmp_path / "scorer"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    want = module(torch.ones(3), {"shift": 0}, 2)["score"]
    close(torch.tensor([float(word) for word in printed.split()]), want)


def test_what_needs_pytorch_cannot_be_saved(tmp_path):
    x = torch.ones(4, 3)
    for module, text in ((nn.Dropout(), "random"), (nn.BatchNorm1d(3), "buffers")):
        with pytest.raises(td.UnsupportedError, match=text):
            td.save(tmp_path / "module", treadle.torch.compile(module, (x,)), x)


@both_ways
def test_random_numbers_are_those_of_eager(way):
    def noisy(x):
        return x + torch.randn_like(x), torch.rand(x.shape[0]), x.clone().uniform_(1, 2)

    x, found = torch.zeros(3, 20).t(), []
    for function in (way(noisy, (x,)), noisy):
        torch.manual_seed(3)
        found.append([function(x), function(x)])
    close(*found)


def test_draws_keep_their_order_when_one_runs_in_pytorch():
    def noisy(x):
        first = torch.rand(3)
        return (
            first,
            torch.poisson(five(x).exp()),
            torch.nn.functional.dropout(five(x)) + torch.rand(9),
        )

    x, found = torch.ones(9), []
    with pytest.warns(UserWarning, match="after aten.poisson"):
        exported = treadle.torch.compile(noisy, (x,), fallback=True)
        for function in (exported, through_dynamo(noisy, ()), noisy):
            torch.manual_seed(3)
            found.append(function(x))
    close(found[:2], found[2:] * 2)


def test_bad_use_gets_clear_errors():
    x, away = torch.ones(2), nn.Linear(2, 2, device="meta")
    with pytest.raises(td.UnsupportedError, match="weight is on meta"):
        treadle.torch.compile(away, (x,))
    with pytest.raises(TypeError, match="tuple of example arguments"):
        treadle.torch.compile(five, x)
    with pytest.raises(TypeError, match="target is an operator"):
        treadle.torch.converter("relu")
    with pytest.raises(Exception, match="not the CPU or an NVIDIA GPU"):
        through_dynamo(away, ())(x.to("meta"))
    with pytest.raises(Exception, match=r"unknown options \['frieze'\]"):
        through_dynamo(five, (), options={"frieze": True})(x)
