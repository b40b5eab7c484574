"""A loop or a branch that gathers from a view which was made outside it."""

import numpy as np
import pytest

import treadle as td


def in_a_loop(table, tags):
    turned, total = table.T, 0.0
    for t in range(tags.shape[1] - 1):
        total = total + turned[tags[:, t + 1], tags[:, t]].sum()
    return total


def in_a_branch(table, tags):
    wider = table[..., None]
    return wider[tags[:, :-1], tags[:, 1:]].sum() if tags.sum() >= 0 else table.sum()


@pytest.mark.parametrize("score", [in_a_loop, in_a_branch])
def test_the_gradient_reaches_the_array_under_the_view(score):
    tags, counts = np.random.default_rng(0).integers(3, size=(4, 6)), np.zeros((3, 3))
    np.add.at(counts, (tags[:, :-1], tags[:, 1:]), 1)
    np.testing.assert_array_equal(td.grad(score)(np.ones((3, 3)), tags), counts)
