"""The two ways into Treadle from PyTorch, and comparison with eager."""

import copy
import warnings

import pytest
import torch

import treadle.torch


def through_dynamo(module, args, **options):
    return torch.compile(module, backend="treadle", fullgraph=True, **options)


def through_export(module, args):
    compiled = treadle.torch.compile(module, args)
    assert compiled.report.native_calls == 1 and not compiled.report.in_torch
    return compiled


both_ways = pytest.mark.parametrize("way", [through_dynamo, through_export])


def close(got, want, tolerance=1e-5):
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance, equal_nan=True)


def agrees(way, module, *calls):
    """Compile for the first tuple of arguments, and compare results and writes on all of them."""
    with warnings.catch_warnings(), torch.no_grad():
        warnings.filterwarnings("error", "Treadle")  # Nothing may fall back.
        compiled = way(module, copy.deepcopy(calls[0]))
        for args in calls:
            ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
            close(compiled(*ours), module(*theirs))
            close(ours, theirs)
    return compiled


def gradients(function, inputs, parameters=()):
    """The result, and the gradients of a weighted sum of it."""
    inputs = [x.detach().clone().requires_grad_(x.is_floating_point()) for x in inputs]
    result = function(*inputs)
    leaves = [y for y in torch.utils._pytree.tree_leaves(result) if y.requires_grad]
    loss = sum((y * torch.arange(y.numel()).reshape(y.shape).cos()).sum() for y in leaves)
    wanted = [x for x in (*inputs, *parameters) if x.requires_grad]
    return result, torch.autograd.grad(loss, wanted, allow_unused=True)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return -2 * gradient
