"""A seeded sample of PyTorch's operator database. `make torch-operators` runs all of it."""

import random

import operator_database
import pytest
import torch
import torch.nn.functional as F
from torch_support import agrees, through_export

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
