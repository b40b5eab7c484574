"""`treadle.torch.quantize`, and PyTorch's own small dtypes."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import treadle as td
import treadle.torch


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.hidden = nn.Embedding(50, 32), nn.Linear(32, 32)
        self.head = nn.Linear(32, 50, bias=False)
        self.head.weight = self.table.weight

    def forward(self, ids):
        return self.head(self.hidden(self.table(ids)).tanh())


IDS = torch.tensor([[1, 49, 7], [0, 0, 3]])


@pytest.fixture
def programs(monkeypatch, tmp_path):
    """The loop IR's functions and the kernels' shapes of everything that is compiled."""
    from treadle.backends.cpu import pipeline

    names, write_main = [], pipeline.write_main

    def recording(context, *args):
        write_main(context, *args)
        names.extend([*context.functions, *(kernel.shape for kernel in context.kernels)])

    monkeypatch.setattr(pipeline, "write_main", recording)
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path))
    return names


@pytest.mark.parametrize(("bits", "freeze"), [(8, False), (4, True)])
def test_weights_mean_what_td_quantize_gives_and_are_read_as_stored(bits, freeze, programs):
    small, wide = treadle.torch.quantize(Tied(), bits), Tied()
    with torch.no_grad():
        for weight in (wide.table.weight, wide.hidden.weight):
            weight.copy_(torch.from_numpy(np.asarray(td.quantize(weight, bits))))
        assert small(IDS).equal(wide(IDS)) and copy.deepcopy(small)(IDS).equal(wide(IDS))
        compiled = treadle.torch.compile(small, (IDS,), freeze=freeze)
        torch.testing.assert_close(compiled(IDS), wide(IDS))
    assert [x.dtype for x in small.parameters()].count(torch.int16) == 2
    assert any(f"_q{bits}_" in name for name in programs)
    assert all(name.count(",") < 4 for name in programs)  # Decoding a matrix takes five axes.


def test_gradients_reach_the_input_and_the_bias(programs):
    torch.manual_seed(0)
    layer = treadle.torch.quantize(nn.Linear(40, 24), activations=8)
    x = torch.randn(3, 40, requires_grad=True)
    got, wanted = (
        torch.autograd.grad(f(x).sin().sum(), [x, layer.bias])
        for f in (torch.compile(layer, backend="treadle"), layer)
    )
    torch.testing.assert_close(got, wanted, atol=0.03, rtol=0.03)
    assert all(name.count(",") < 4 for name in programs)


def test_a_product_of_bytes_is_exact_and_reads_them_as_stored(programs):
    """torchao's weights become this if its activations are quantized too."""
    torch.manual_seed(0)
    x, w = (torch.randint(-128, -120, (n, 1500), dtype=torch.int8) for n in (3, 40))
    got = torch.compile(lambda x, w: torch._int_mm(x, w.t()), backend="treadle")(x, w)
    assert got.equal(x.int() @ w.int().T)
    assert any(name.endswith("_int8") for name in programs)


def test_a_module_that_is_refused_is_left_as_it_was():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4).bfloat16())
    with pytest.raises(td.UnsupportedError, match=r"1 has torch.bfloat16 weights.*\.float\(\)"):
        treadle.torch.quantize(model)
    assert type(model[0]) is nn.Linear


@pytest.mark.parametrize("freeze", [False, True])
def test_bfloat16_weights_are_read_as_stored(freeze, programs):
    torch.manual_seed(0)
    layer, x = nn.Linear(128, 200).bfloat16(), torch.randn(2, 128).bfloat16()
    with torch.no_grad():
        compiled = treadle.torch.compile(layer, (x,), freeze=freeze)
        torch.testing.assert_close(compiled(x), layer(x))
    assert any(name.endswith(("_bfloat16", "_pairs")) for name in programs)


def test_td_jit_takes_a_quantized_module(programs):
    small = treadle.torch.quantize(Tied(), 8)
    with torch.no_grad():
        torch.testing.assert_close(td.jit(small)(IDS), small(IDS))
    assert any("_q8_" in name for name in programs)
