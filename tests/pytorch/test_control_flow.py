"""PyTorch's loops, branches and `.item()` as native control flow."""

import math

import pytest
import torch
from torch._higher_order_ops import map as torch_map
from torch._higher_order_ops import scan
from torch._higher_order_ops.associative_scan import associative_scan
from torch.export import Dim
from torch_support import agrees, both_ways, close, gradients, through_dynamo, through_export

import treadle as td
import treadle.torch


def stepwise(a, b, h):
    outputs = []
    for t in range(len(a)):
        h = torch.tanh(a[t] * h + b[t])
        outputs.append(h)
    return h, torch.stack(outputs)


def scanned(a, b, h):
    def step(h, x):
        h = torch.tanh(x[0] * h + x[1])
        return h, h.clone()

    return scan(step, h, (a, b))


def test_a_scan_takes_any_length_from_one_compile():
    time = {0: Dim("time")}
    example = torch.randn(5, 3), torch.randn(5, 3), torch.randn(3)
    compiled = treadle.torch.compile(scanned, example, dynamic_shapes=(time, time, None))
    for length in (5, 1, 300):
        args = torch.randn(length, 3), torch.randn(length, 3), torch.randn(3)
        close(compiled(*args), stepwise(*args))
    assert compiled.compile_count == 1
    assert "loop" in compiled.explain(*example).graph


@both_ways
def test_a_scan_has_the_gradient_of_its_steps(way):
    args = torch.randn(6, 3), torch.randn(6, 3), torch.randn(3)
    close(gradients(way(scanned, args), args), gradients(stepwise, args))


def test_a_scan_in_reverse_along_another_axis():
    def sums(x, gain):
        return scan(lambda c, x: (c + x * gain, c + x), torch.zeros(2), x, dim=1, reverse=True)

    agrees(through_export, sums, (torch.randn(2, 5), torch.tensor(3.0)))


def recurrence(a, b):
    def combine(earlier, later):
        return earlier[0] * later[0], later[0] * earlier[1] + later[1]

    return associative_scan(combine, (a, b), dim=1, reverse=True, combine_mode="generic")[1]


def plain_recurrence(a, b):
    h, outputs = 0, []
    for t in reversed(range(a.shape[1])):
        h = a[:, t] * h + b[:, t]
        outputs.append(h)
    return torch.stack(outputs[::-1], 1)


def test_an_associative_scan_takes_any_length_and_has_cross_leaf_gradients():
    example, time = (torch.rand(2, 5), torch.rand(2, 5)), {1: Dim("time")}
    compiled = treadle.torch.compile(recurrence, example, dynamic_shapes=(time, time))
    for length in (5, 1, 18):
        args = torch.rand(2, length), torch.rand(2, length)
        close(gradients(compiled, args)[0], plain_recurrence(*args))
    close(gradients(compiled, args), gradients(plain_recurrence, args))
    assert compiled.compile_count == 1


def test_an_associative_scan_under_torch_compile():
    args = torch.rand(2, 5), torch.rand(2, 5)
    close(through_dynamo(recurrence, args)(*args), plain_recurrence(*args))


def tripled(x, n):
    count = n.item()
    start = (torch.tensor(0), x)
    return torch.while_loop(lambda i, x: i < count, lambda i, x: (i + 1, x * 3), start)[1]


@both_ways
def test_a_while_loop_counts_with_an_item_and_may_not_run(way):
    compiled = way(tripled, (torch.ones(2), torch.tensor(2)))
    for trips in (2, 0, 5):
        x = torch.ones(2, requires_grad=True)
        y = compiled(x, torch.tensor(trips))
        close(y, x * 3**trips)
        close(torch.autograd.grad(y.sum(), x)[0], torch.full((2,), 3.0**trips))


@both_ways
def test_branches_nest_in_a_map(way):
    def rows(xs, limit):
        def one(x, limit):
            return torch.cond(x.sum() > limit, lambda x: x.sin(), lambda x: x * limit, (x,))

        return torch_map(one, xs, limit)

    agrees(way, rows, (torch.randn(6, 3), torch.tensor(0.25)))


def test_branches_may_give_different_sizes_and_the_other_raises_nothing():
    def pick(x, index):
        inside = index[0] < x.shape[0]
        return torch.cond(inside, lambda: x[index] * 2, lambda: x + 1, ()) * 10

    x = torch.arange(4.0)
    compiled = through_export(pick, (x, torch.tensor([1, 2])))
    close(compiled(x, torch.tensor([1, 2])), torch.tensor([20.0, 40.0]))
    close(compiled(x, torch.tensor([9, 9])), (x + 1) * 10)


@both_ways
def test_an_item_is_a_number_of_its_own_kind(way):
    def mix(x, real, whole, truth):
        r, w, t = real.item(), whole.item(), truth.item()
        return x * r + w // 2, x + torch.sym_ite(t, w % 3, -w), torch.full((2,), r * 2 + w)

    reals = (1.5, math.nan, -math.inf, -0.0)
    calls = [
        (torch.ones(2), torch.tensor(r), torch.tensor([w]), torch.tensor(w > 0))
        for r, w in zip(reals, (7, -7, 2**40, 0))
    ]
    agrees(way, mix, *calls)


@both_ways
def test_an_item_is_a_size_and_a_bound_with_its_asserts(way):
    def head(x, n):
        k = n.sum().item()
        torch._check(k >= 1)
        torch._check(k <= x.shape[0])
        return x[:k] + torch.arange(k), torch.zeros(k, 2), x[k - 1] * 2

    x = torch.randn(5)
    compiled = agrees(way, head, *((x, torch.tensor(k)) for k in (2, 5, 1)))
    for bad in (0, 6):
        with pytest.raises(RuntimeError, match="Runtime assertion failed") as caught:
            compiled(x, torch.tensor(bad))
        assert isinstance(caught.value, td.CheckError)


def test_local_scalar_dense_is_the_first_element():
    def first(x):
        return x + torch.ops.aten._local_scalar_dense(x[1:])

    agrees(through_export, first, (torch.tensor([1.0, 20.0, 300.0]),))


def test_numbers_come_back_as_python_numbers():
    def facts(x):
        peak = x.max().item()
        return peak, math.floor(peak), x.argmax().item(), (x > 0).all().item(), x.shape[0]

    x = torch.tensor([1.5, -2.0, 2.75])
    got = through_export(facts, (x,))(x)
    assert [(type(a), a) for a in got] == [(type(b), b) for b in facts(x)]


@both_ways
def test_sizes_from_data(way):
    def positive(x):
        kept = x[x > 0]
        return kept * kept.shape[0], x.nonzero()

    agrees(way, positive, (torch.randn(3, 4),), (torch.zeros(3, 4),))


LAYERS = {
    "gru": lambda: torch.nn.GRU(3, 4, 2, batch_first=True, bidirectional=True),
    "lstm": lambda: torch.nn.LSTM(3, 4, 2, bidirectional=True),
    "projected": lambda: torch.nn.LSTM(3, 4, proj_size=2, bias=False, batch_first=True),
    "tanh": lambda: torch.nn.RNN(3, 4, 2, bidirectional=True),
    "relu": lambda: torch.nn.RNN(3, 4, nonlinearity="relu", bias=False),
}


@pytest.mark.parametrize("name", LAYERS)
def test_recurrent_layers_take_any_length_and_batch(name):
    layer, free = LAYERS[name](), {0: Dim("a"), 1: Dim("b")}
    compiled = treadle.torch.compile(layer, (torch.randn(5, 2, 3),), dynamic_shapes=(free,))
    for shape in ((5, 2, 3), (1, 1, 3), (9, 40, 3)):
        x = torch.randn(shape)
        close(compiled(x), layer(x))
    assert (compiled.report.native_calls, compiled.compile_count) == (1, 1)


def test_a_recurrent_layer_trains_under_torch_compile_at_any_length():
    layer, graphs = torch.nn.GRU(3, 4, 2, dropout=0.5), torch._dynamo.utils.counters["stats"]
    with torch._dynamo.config.patch(allow_rnn=True):
        compiled = through_dynamo(lambda x, h: layer(x, h), (), dynamic=True)
        before = graphs["unique_graphs"]
        for length in (5, 7, 9):
            args, found = (torch.randn(length, 6, 3), torch.randn(2, 6, 4)), []
            for function in (compiled, layer):
                torch.manual_seed(length)
                found.append(gradients(function, args, layer.parameters()))
            close(*found)
    assert graphs["unique_graphs"] == before + 1


def test_other_tracers_still_see_the_steps_of_a_recurrent_layer():
    layer, x = torch.nn.GRU(3, 4), torch.randn(2, 1, 3)
    program = torch.export.export(layer, (x,)).run_decompositions()
    close(program.module()(x), layer(x))
