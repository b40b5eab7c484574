"""A tensor that the function makes, and asks a gradient for."""

import pytest
import torch

import treadle as td

LEAVES = {
    "method": lambda x: (x * 2).requires_grad_(),
    "keyword": lambda x: torch.zeros(2, requires_grad=True),
    "data": lambda x: torch.tensor([1.0, 2.0], requires_grad=True),
    "parameter": lambda x: torch.nn.Parameter(x * 2),
    "variable": lambda x: torch.autograd.Variable(x * 2, requires_grad=True),
}


@pytest.fixture(params=LEAVES)
def leaf(request):
    return LEAVES[request.param]


def test_it_says_so_and_computes_as_any_other(leaf):
    def f(x):
        made = leaf(x)
        return made.requires_grad, (made + weight).requires_grad, (made + weight).tolist()

    weight = torch.ones(2, requires_grad=True)
    assert td.jit(f, backend="reference")(torch.ones(2)) == f(torch.ones(2))


def test_it_cannot_leave_the_function(leaf):
    with pytest.raises(td.TraceError, match="a leaf that requires a gradient cannot leave"):
        td.jit(leaf, backend="reference")(torch.ones(2))


def test_what_is_made_from_it_is_not_said_to_need_no_gradient(leaf):
    with pytest.raises(td.UnsupportedError, match="requires_grad cannot be told"):
        td.jit(lambda x: (leaf(x) + 1).requires_grad, backend="reference")(torch.ones(2))


def test_a_first_state_that_is_one_goes_through_an_averaged_cell():
    cell = torch.nn.GRUCell(3, 4)
    averaged = torch.optim.swa_utils.AveragedModel(cell)

    def f(xs):
        h = torch.zeros(1, 4, requires_grad=True)
        for x in xs:
            h = averaged(x[None], h)
        return h

    compiled = td.jit(f, backend="reference")
    for length in (5, 9):
        torch.testing.assert_close(compiled(xs := torch.randn(length, 3)), f(xs))
        cell.weight_hh.data *= 2
        averaged.update_parameters(cell)
