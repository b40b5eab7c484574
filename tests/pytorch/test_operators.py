"""A seeded sample of PyTorch's operator database. `make torch-operators` runs all of it."""

import random
import subprocess
import sys

import operator_database
import pytest
import torch
import torch.nn.functional as F
from torch_support import agrees, both_ways, close, gradients, through_dynamo, through_export

import treadle as td

SAMPLE = random.Random(0).sample(sorted(operator_database.ENTRIES), 50)


def test_every_entry_matches_or_is_refused():
    verdicts = {name: operator_database.judge(name, samples=1) for name in SAMPLE}
    assert {name: v for name, v in verdicts.items() if v[0] in ("wrong", "error")} == {}
    assert sum(verdict == "matches" for verdict, _ in verdicts.values()) >= 38


@pytest.mark.parametrize(
    "name",
    [
        "nn.functional.max_pool2d",
        "nn.functional.adaptive_avg_pool2d",
        "scatter_reduce.mean",
        "topk",
        "linalg.solve",
        "linalg.cholesky",
        "cholesky_solve",
        "cholesky_inverse",
    ],
)
def test_gradients_match(name):
    assert operator_database.judge(name, samples=1, gradients=True)[0] == "matches"


def test_the_gradient_of_a_hermitian_pseudo_inverse_fills_both_triangles():
    def inverse(a):
        return torch.linalg.pinv(a, hermitian=True)

    a = torch.tensor([[2.0, 1, 0.5], [1, 3, 0], [0.5, 0, -1]])
    close(gradients(through_dynamo(inverse, None), [a]), gradients(inverse, [a]))


def test_a_padding_index_of_a_bag_may_count_from_the_end():
    def bags(ids, table):
        offsets = torch.tensor([0, 3])
        return [F.embedding_bag(ids, table, offsets, padding_idx=k) for k in (None, -1, 1)]

    agrees(through_export, bags, (torch.tensor([4, 1, 1, 0, 4, 4]), torch.randn(5, 2)))


def test_searches_compare_in_pytorchs_dtype():
    def search(edges, large):
        found = torch.searchsorted(edges, 0.1, right=True), torch.bucketize(0.7, edges)
        return found, torch.bucketize(large, edges)

    agrees(through_export, search, (torch.tensor([0.1, 0.7, 2**24]), torch.tensor([2**24 + 1])))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_halves_meet_scalars_as_in_pytorch(dtype):
    def mixed(x, large):
        return x * 1e-3 * large, x / large, x // 0.1, x % 0.1, x + 0.1, x.nextafter(-x)

    args = torch.arange(1, 9).to(dtype) * 0.1, torch.tensor(1e5)
    close(through_export(mixed, args)(*args), mixed(*args), tolerance=0)


def test_a_power_of_a_half_is_a_root_only_where_pytorch_takes_one():
    def powers(x):
        found = x**0.5, x[0] ** 0.5, x[0] ** -0.5, x ** torch.tensor(0.5), x[0] ** torch.tensor(0.5)
        return [y.nan_to_num(-1) for y in found]

    agrees(through_export, powers, (torch.tensor([-torch.inf, 0, 4]),))


def test_round_of_an_item_is_pythons():
    def rounded(x):
        return torch.full((1,), round(x.item(), 2))

    agrees(through_export, rounded, (torch.tensor(1.115, dtype=torch.float64),))


def test_a_squeeze_is_refused_where_data_would_change_its_rank():
    compiled = agrees(through_export, lambda x: x[x > 0].squeeze(), (torch.tensor([1, 2, 0]),))
    with pytest.raises(td.ShapeError, match="squeeze"):
        compiled(torch.tensor([1, 0, 0]))


def test_operators_that_pytorch_has_dropped_do_not_break_the_import():
    script = """
import torch, torch._dynamo, torch._ops
gone = {"relu", "lstm", "dropout", "rand_like", "multinomial", "where", "iota"}
lookup = torch._ops._OpNamespace.__getattribute__
def without(space, name):
    return lookup(space, "no_such_operator" if name in gone else name)
def refuse(space, name, find=torch._ops._OpNamespace.__getattr__):
    return find(space, "no_such_operator" if name in gone else name)
torch._ops._OpNamespace.__getattribute__, torch._ops._OpNamespace.__getattr__ = without, refuse
import treadle.torch
from treadle.torch._metadata import operators
assert operators("relu max.no_such_overload max.dim") == [torch.ops.aten.max.dim]
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@both_ways
def test_the_gradient_of_clamp_at_a_bound_is_that_of_this_pytorch(way):
    def clamps(x, low, high):
        by_numbers = x.clamp(0, 1), x.clamp(min=0), x.clamp_max(1), x.clamp(1, 1), x.clip(1, 0)
        return *by_numbers, x.clamp(low, high), x.clamp_min(low), x.clamp(max=high)

    x = torch.tensor([-1.0, 0, 0.5, 1, 2, 1, 2, 0, 1])
    args = x, torch.tensor([0.0] * 5 + [1] * 4), torch.tensor([1.0] * 7 + [0] * 2)
    close(gradients(way(clamps, args), args), gradients(clamps, args))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("size", [2, 8])
def test_a_factor_of_zero_hides_a_nan_where_it_does_in_pytorch(size, dtype):
    def products(good, bad):
        cases = [(good, bad, {"alpha": 0}), (bad, good, {"beta": 0})]
        return [
            (
                torch.addmm(c[0], a[0], good[0], **factor),
                torch.addmv(c[0, 0], a[0], good[0, 0], **factor),
                torch.addbmm(c[0], a, good, **factor),
                torch.baddbmm(c, a, good, **factor),
                torch.addr(c[0], a[0, 0], good[0, 0], **factor),
            )
            for c, a, factor in cases
        ]

    good = torch.ones(2, size, size, dtype=dtype)
    agrees(through_export, products, (good, good * torch.nan))


@both_ways
def test_a_reduction_works_in_the_dtype_of_its_out(way):
    def reduce(x, small, whole, wide):
        torch.cumsum(x, 0, out=whole[0])
        torch.cumprod(x + 1, 0, out=whole[1])
        torch.sum(x.expand(3, 3), 1, out=whole[2])
        torch.prod(x.expand(3, 3) + 1, 1, out=whole[3])
        large = (x * 1e38).expand(3, 3)
        torch.sum(large * 1.5, 1, out=wide[0])
        torch.mean(large * 1.5, 1, out=wide[1])
        torch.var(large, 1, out=wide[2])
        torch.add(small, small, out=wide[3])  # This one wraps first.

    x, small = torch.tensor([0.75, 0.75, 1.75]), torch.full((3,), 100, dtype=torch.int8)
    agrees(way, reduce, (x, small, torch.zeros(4, 3).int(), torch.zeros(4, 3).double()))


def test_data_is_the_tensor_without_its_gradient():
    def model(x):
        y = x * 2
        y.data.add_(1)
        return y.data * x + y

    x = torch.randn(3)
    close(gradients(through_dynamo(model, ()), [x]), gradients(model, [x]))
