"""Calls that repeat are copied from one tracing, and must mean what each would have."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch_support import close, gradients

import treadle as td


def test_each_copy_has_its_own_operands_and_memory():
    def run(a, b):
        results = [a * b, b * a, a * a, b * b, a * b, a * b]
        results[4] += 1
        return results

    args = torch.randn(3, 2), torch.randn(3, 2)
    close(gradients(td.jit(run, backend="reference"), args), gradients(run, args))


def test_the_modes_are_part_of_the_call():
    def run(x, w):
        results = []
        for k in range(4):
            results.append(F.linear(x + k, w))
            with torch.no_grad():
                results.append(F.linear(x + k, w) * 1)
            with torch.autocast("cpu", torch.bfloat16):
                results.append(F.linear(x + k, w))
        return results

    args = torch.ones(3, 2), torch.arange(8.0).reshape(4, 2)
    close(gradients(td.jit(run, backend="reference"), args), gradients(run, args), 0.02)


def test_numbers_of_other_types_are_other_calls():
    def run(x):
        return [x * n for n in (1, 1, 1, 1.0)], [(x + 0.0) * n for n in (0.0, 0.0, 0.0, -0.0)]

    got, want = td.jit(run, backend="reference")(torch.arange(3)), run(torch.arange(3))
    close(got, want)
    assert got[1][3].signbit().all()


def test_writes_and_draws_are_made_every_time():
    class Again(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(3)

        def forward(self, x):
            return [F.dropout(self.norm(x + k)) for k in range(4)]

    module, x = Again(), torch.randn(5, 3)
    twin = copy.deepcopy(module)
    torch.manual_seed(0)
    got = td.jit(module, backend="reference")(x)
    torch.manual_seed(0)
    close((got, module.state_dict()), (twin(x), twin.state_dict()))


def test_a_copied_check_names_its_own_line():
    def run(table, a, b, c):
        first = F.embedding(a, table)
        second = F.embedding(b, table)
        return first, second, F.embedding(c, table)

    compiled, good = td.jit(run, backend="reference"), torch.arange(3)
    with pytest.raises(IndexError, match="return first, second"):
        compiled(torch.randn(3, 2), good, good + 0, good + 1)


@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
def test_a_convolution_keeps_the_order_of_its_images(order):
    def run(x, w):
        return F.conv2d(x, w, stride=2).is_contiguous(), F.conv2d(x, w, stride=2)

    args = torch.randn(2, 3, 9, 9).contiguous(memory_format=order), torch.randn(4, 3, 3, 3)
    close(td.jit(run, backend="reference")(*args), run(*args))
    with pytest.raises((RuntimeError, ValueError), match="channels"):
        td.jit(run, backend="reference")(args[0], torch.randn(4, 2, 3, 3))


def test_large_operands_keep_their_order_and_their_errors():
    def run(x, y):
        total = x + y
        return total, total.is_contiguous(), total.permute(2, 0, 1).is_contiguous()

    x = torch.randn(70, 30, 20).permute(1, 2, 0)
    close(td.jit(run, backend="reference")(x, x[:1, :1]), run(x, x[:1, :1]))
    with pytest.raises((RuntimeError, ValueError), match="70"):
        td.jit(run, backend="reference")(x, torch.randn(69))
