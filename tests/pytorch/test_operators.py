"""A seeded sample of PyTorch's operator database. `make torch-operators` runs all of it."""

import random

import operator_database
import pytest
import torch
import torch.nn.functional as F
from torch_support import agrees, close, through_export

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
    ],
)
def test_gradients_match(name):
    assert operator_database.judge(name, samples=1, gradients=True)[0] == "matches"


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
