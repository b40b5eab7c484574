"""A seeded sample of PyTorch's operator database. `make torch-operators` runs all of it."""

import random

import operator_database
import pytest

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
        "nn.functional.embedding_bag",
        "scatter_reduce.mean",
        "topk",
        "linalg.solve",
    ],
)
def test_gradients_match(name):
    assert operator_database.judge(name, samples=1, gradients=True)[0] == "matches"
