"""Gradients through `torch.compile`, and through `td.jit` functions called on tensors."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch_support import Reversed, close, gradients, through_dynamo

import treadle as td

pytestmark = pytest.mark.filterwarnings("error:Treadle")


def test_a_network_trains_step_for_step_with_eager():
    layers = [nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2)]
    ours = nn.Sequential(*layers, nn.Flatten(), nn.Dropout(0.3), nn.Linear(36, 3, bias=False))
    theirs, x, labels = copy.deepcopy(ours), torch.randn(8, 1, 8, 8), torch.randint(3, (8,))
    losses = []
    for model, call in ((ours, through_dynamo(ours, ())), (theirs, theirs)):
        torch.manual_seed(1)
        optimiser = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
        for _ in range(4):
            optimiser.zero_grad()
            losses.append(F.cross_entropy(call(x), labels))
            losses[-1].backward()
            optimiser.step()
    close(losses[:4], losses[4:])
    close(ours.state_dict(), theirs.state_dict())


def test_a_transformer_layer_trains_with_dropout_at_any_size():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.2, batch_first=True)
    compiled = through_dynamo(layer, (), dynamic=True)
    for shape in ((3, 5, 8), (4, 7, 8)):
        x, found = torch.randn(shape), []
        for function in (compiled, layer):
            torch.manual_seed(2)
            found.append(gradients(function, [x], layer.parameters()))
        close(*found, tolerance=1e-4)


def test_gradients_at_kinks_are_pytorchs():
    def kinks(x):
        pooled = F.max_pool1d(x[None] * 0 + x[None].clamp(max=0), 2)
        return x.relu(), x.abs(), x.clamp(0, 1), F.relu6(x), x[:2].norm(), pooled, x.max(0).values

    x = torch.tensor([0.0, 0.0, 1.0, 6.0, 6.0, -1.0])
    close(gradients(through_dynamo(kinks, ()), [x]), gradients(kinks, [x]))


def test_what_autograd_does_not_see_has_no_gradient():
    table, unused = nn.Embedding(3, 2, padding_idx=1), nn.Parameter(torch.ones(1))

    def model(x, ids):
        with torch.no_grad():
            scale = x.sum()
        y = x * 2
        y.detach().clamp_(max=1)
        return y * scale + x.detach() * table(ids), (x * unused).detach()

    args, parameters = (torch.randn(2), torch.tensor([0, 1, 1])), [table.weight, unused]
    got, want = (gradients(f, args, parameters) for f in (through_dynamo(model, ()), model))
    close(got, want)
    assert not got[0][1].requires_grad and got[1][-1] is None


def test_a_graph_break_inside_no_grad():
    def model(x):
        y = x * 2
        with torch.no_grad():
            z = y + 1
            torch._dynamo.graph_break()
            z = z * y
        return y * z

    x = torch.randn(3)
    close(gradients(torch.compile(model, backend="treadle"), [x]), gradients(model, [x]))
    assert torch.is_grad_enabled()


def test_a_custom_backward_and_checkpointing_are_kept():
    conv = nn.Conv1d(2, 3, 2)

    def model(x):
        return torch.utils.checkpoint.checkpoint(conv, Reversed.apply(x), use_reentrant=False)

    args, compiled = [torch.randn(1, 2, 5)], through_dynamo(model, ())
    close(gradients(compiled, args, conv.parameters()), gradients(model, args, conv.parameters()))


def test_autocast():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)), torch.randn(2, 4)
    with torch.autocast("cpu"), torch.no_grad():
        close(through_dynamo(model, ())(x), model(x), tolerance=2e-2)


@td.jit
def smooth(xs, alpha):
    return td.scan(lambda level, x: (np.tanh(alpha * x + level),) * 2, xs[0] * 0, xs)[1]


def test_a_compiled_function_passes_gradcheck_twice_over():
    xs = torch.randn(4, 2, dtype=torch.float64, requires_grad=True)
    alpha = torch.tensor(0.3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(smooth, (xs, alpha))
    assert torch.autograd.gradgradcheck(smooth, (xs, alpha))
    assert torch.autograd.gradcheck(lambda xs: smooth(xs[:3], 0.5), (xs,))


def test_complex_gradients_follow_pytorch():
    z = torch.randn(3, dtype=torch.complex128, requires_grad=True)
    assert torch.autograd.gradcheck(td.jit(lambda z: (z * z * 1j, np.abs(z))), (z,))


def test_trees_arrays_and_sizes_from_data_mix_with_tensors():
    @td.jit
    def pick(inputs, gain):
        kept = inputs["x"][inputs["x"] > 0]
        return {"kept": kept**2 * gain[0], "count": len(kept), "name": "positive"}

    x, gain = torch.tensor([1.0, -2.0, 3.0], requires_grad=True), np.array([2.0], np.float32)
    result = pick({"x": x}, gain)
    gain[0] = 100
    result["kept"].sum().backward()
    assert (result["count"], result["name"], x.grad.tolist()) == (2, "positive", [4, 0, 12])


def test_the_forward_pass_runs_once():
    seen, x = [], torch.ones(2, requires_grad=True)
    td.jit(lambda x: td.hook("x", np.exp(x)).sum(), hooks={"x": seen.append})(x).backward()
    assert len(seen) == 1
    close(x.grad, x.detach().exp())


def test_a_write_to_an_argument_is_differentiated():
    @td.jit
    def square(x):
        x[1:] *= x[1:]
        return x.sum()

    def outer(x):
        y = x * 1
        return square(y) + y

    assert torch.autograd.gradcheck(outer, (torch.randn(3, dtype=torch.float64).requires_grad_(),))


def test_an_argument_changed_before_the_backward_pass_is_an_error():
    x, other = torch.ones(2, requires_grad=True), torch.ones(2)
    y = td.jit(lambda a, b: (a * b).sum())(x, other)
    td.jit(lambda b: b.fill(3))(other)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


def test_tensors_of_every_kind_cross():
    double = td.jit(lambda x: x + x)
    for x in (
        torch.randn(3).bfloat16(),
        torch.randn(3, 4).t()[::2],
        torch.tensor(2),
        torch.randn(2, dtype=torch.complex64).conj(),
    ):
        close(double(x), x + x)
    with pytest.raises(td.UnsupportedError, match=r"meta.*CPU"):
        double(torch.ones(2, device="meta"))
    with pytest.raises(td.UnsupportedError, match="cannot be read"):
        double(torch.ones(2).to_sparse())
