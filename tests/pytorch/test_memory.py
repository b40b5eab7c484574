"""Writes, views and layouts mean what they mean in PyTorch."""

import copy

import pytest
import torch
from torch_support import agrees, both_ways, close, through_dynamo, through_export

import treadle as td
import treadle.torch


@both_ways
def test_writes_through_views_reach_the_caller(way):
    def scribble(x, y):
        row = x[1]
        before = row.clone()
        x.t()[0].mul_(2)
        x.view(-1)[4:] += 1
        x.detach().split(1, 1)[2].zero_()
        x.t().reshape(-1).add_(100)  # A copy, so the write is lost.
        y.copy_(row[:2])
        torch.add(y, 1, out=x[0, :2])
        x[x > 5] = -1
        return before, row + 0

    agrees(way, scribble, (torch.arange(6.0).reshape(2, 3), torch.zeros(2, dtype=torch.int64)))


def test_writes_through_views_of_another_dtype():
    def rotate(x):
        z = torch.view_as_complex(x)
        x[0, 0] = 5
        z.mul_(1j)
        x.view(torch.int32)[1].zero_()
        return z.real + 0

    agrees(through_export, rotate, (torch.randn(3, 2),))


def test_a_loop_may_write_to_what_it_closes_over():
    def squares(out):
        def body(i):
            out.index_copy_(0, i[None], (i * i)[None])
            return (i + 1,)

        return torch.while_loop(lambda i: i < 4, body, (torch.tensor(0),))[0]

    out = torch.zeros(5, dtype=torch.int64)
    with torch.no_grad():
        assert through_export(squares, (out.clone(),))(out) == 4
    assert out.tolist() == [0, 1, 4, 9, 0]


class Counting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(3)
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        self.total += x.sum(0)
        return self.norm(x) + self.total


def decomposed(module, args):
    return treadle.torch.compile(torch.export.export(module, args).run_decompositions())


@pytest.mark.parametrize("way", [through_dynamo, through_export, decomposed])
def test_buffers_are_updated(way):
    ours = Counting()
    theirs = copy.deepcopy(ours)
    compiled = way(ours, (torch.randn(4, 3),))
    with torch.no_grad():
        for _ in range(3):
            x = torch.randn(4, 3)
            close(compiled(x), theirs(x))
    close(ours.state_dict(), theirs.state_dict())


@both_ways
def test_results_share_memory_as_in_eager(way):
    def views(x):
        y = x * 2
        return x[1], y, y.t(), (x + 1)[0]

    x = torch.zeros(2, 2)
    row, y, turned, _ = way(views, (x,))(x)
    row += 1
    y[0, 1] = 7
    assert x.tolist() == [[0, 0], [1, 1]] and turned[1, 0] == 7


def test_a_returned_argument_is_itself_and_a_returned_constant_is_new():
    x = torch.zeros(3)
    compiled = treadle.torch.compile(lambda x: (x, torch.tensor([1.0])), (x,))
    same, constant = compiled(x)
    constant += 1
    assert same is x and compiled(x)[1] == 1


def test_overlapping_arguments_that_are_written():
    def triple(a, b):
        a.mul_(3)
        return a + b

    ours, theirs = torch.ones(3), torch.ones(3)
    close(through_dynamo(triple, ())(ours[:2], ours[1:]), triple(theirs[:2], theirs[1:]))
    with pytest.raises(td.TraceError, match="overlaps"):
        through_export(triple, (torch.ones(2), torch.ones(2)))(ours[:2], ours[1:])


@both_ways
def test_layouts_are_kept(way):
    conv = torch.nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
    x, turned = torch.randn(2, 3, 5, 5).to(memory_format=torch.channels_last), torch.ones(2, 3).t()

    def both(x, turned):
        return conv(x), turned * 2, turned[::2].expand(2, 2, 2) + 1

    compiled = agrees(way, both, (x, turned))
    with torch.no_grad():
        assert [y.stride() for y in compiled(x, turned)[:2]] == [
            y.stride() for y in both(x, turned)[:2]
        ]


def test_a_write_is_seen_by_autograd():
    weight, x = torch.ones(2, requires_grad=True), torch.ones(2)
    loss = (weight * x).sum()
    through_dynamo(lambda x: x.add_(1).sum(), ())(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@both_ways
def test_dtypes_follow_pytorch(way):
    def promote(small, single, double, half, flags):
        return (
            small + 200,
            small / 2,
            small * 1.5,
            small + torch.tensor(1000),
            single * double[0],
            single + double,
            small > 2.5,
            half * 1.001 + single,
            torch.nn.functional.silu(half),
            flags + flags,
            flags.sum(),
            small.cumsum(0),
            small.long() ** -small.long().abs(),
            torch.div(small, -2, rounding_mode="trunc"),
            small.sin(),
        )

    small, reals = torch.tensor([100, -7, 1], dtype=torch.int8), torch.randn(3)
    agrees(way, promote, (small, reals, reals.double(), reals.bfloat16(), reals > 0))


def test_errors_are_raised_as_in_pytorch():
    table = torch.nn.Embedding(4, 2)
    compiled = through_export(lambda i, n: table(i // n), (torch.tensor([1]), torch.tensor(1)))
    for index in (4, -1):
        with pytest.raises(IndexError, match=r"out of range(.|\n)*test_memory.py"):
            compiled(torch.tensor([index]), torch.tensor(1))
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        compiled(torch.tensor([1]), torch.tensor(0))


@both_ways
def test_views_with_another_size_of_element(way):
    def repack(words, reals):
        octets = words.view(torch.uint8)
        octets[0, 1::4] = 200
        reals.view(torch.int64)[1] ^= -(2**63)
        return octets >> 4, words.view(torch.int64) + 0, reals.view(torch.bfloat16)[:, 1::2] * 2

    words = torch.randint(-(2**31), 2**31, (3, 4), dtype=torch.int32)
    agrees(way, repack, (words, torch.randn(2, 2)))


@pytest.mark.parametrize("writes", [False, True])
def test_a_view_that_only_pytorch_can_make(writes):
    def model(x):
        y = x * 2
        turned = y.t()
        if writes:
            turned[0] += 1
            y[1] *= 3
        return (turned + 1).sin(), y + 1, turned[1]

    x, options = torch.randn(2, 2), {"torch_executed_ops": ["aten.t"], "min_block_size": 1}
    with pytest.warns(UserWarning, match="aten.t.default"):
        close(through_dynamo(model, (), options=options)(x), model(x))
        close(treadle.torch.compile(model, (x,), **options)(x), model(x))


@pytest.mark.filterwarnings("ignore:Treadle")
def test_an_empty_out_is_resized():
    def double(x):
        out = torch.empty(0)
        torch.add(x, 1, out=out)
        return out * 2

    x = torch.randn(2, 3)
    close(torch.compile(double, backend="treadle")(x), double(x))
    close(treadle.torch.compile(double, (x,))(x), double(x))
