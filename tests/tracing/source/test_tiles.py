"""`td.tiles` and `td.steps`."""

import numpy as np
import pytest
from support import normal

import treadle as td


def test_outside_jit_they_yield_plain_slices():
    assert list(td.tiles(5, 2)) == list(td.steps(5, 2)) == [slice(0, 2), slice(2, 4), slice(4, 5)]
    assert list(td.tiles((1, 3), 2)) == [(slice(0, 1), slice(0, 2)), (slice(0, 1), slice(2, 3))]
    assert list(td.tiles(0)) == []
    with pytest.raises(ValueError, match="positive"):
        td.tiles(5, 0)
    with pytest.raises(td.ShapeError, match="tile sizes"):
        td.tiles((5, 5), (2,))


def by_rows(x):
    out = td.empty_like(x)
    for r in td.tiles(len(x)):
        out[r] = x[r] - x[r].mean(axis=1, keepdims=True)
    return out


def in_place(x):
    for r, c in td.tiles(x.shape, (8, 3)):
        x[r, c] *= x[r, c].max()


def partial_sums(x, size=16):
    sums = td.zeros((len(x) + size - 1) // size)
    for k, r in enumerate(td.tiles(len(x), size)):
        sums[k] = x[r].sum()
    return sums


def sums_by_start(x):
    sums = td.zeros((len(x) + 63) // 64)
    for r in td.tiles(len(x), 64):
        sums[r.start // 64] = x[r].sum()
    return sums


def from_data(x):
    kept = x[x[:, 0] > 0]
    return by_rows(kept)


def shifted(x):
    for r in td.tiles(len(x) - 1, 8):
        x[r.start + 1 : r.stop + 1] += x[r]


def summed(x):
    total = 0.0
    for r in td.tiles(len(x), 8):
        total = total * 0.5 + x[r].sum()
    return total


def stops(x):
    for r in td.tiles(len(x), 8):
        if x[r].max() > 3:
            break
        x[r] = 0


@pytest.mark.parametrize("kernel", [by_rows, in_place, partial_sums, sums_by_start, from_data])
def test_independent_tiles_run_in_parallel(same, kernel):
    compiled = same(kernel, *[normal(n, 7) for n in (100, 0, 1, 48, 20_001)])
    assert compiled.compile_count == 1 + (kernel is from_data)  # Its rows are no loop's length.
    assert "run in order" not in str(compiled.explain(normal(100, 7)))


@pytest.mark.parametrize("kernel", [shifted, summed, stops])
def test_dependent_tiles_run_in_order_and_say_why(same, kernel):
    compiled = same(kernel, normal(100, 7), normal(20_001, 7))
    assert "run in order" in str(compiled.explain(normal(100, 7)))


def test_the_gradient_of_a_kernel():
    x, weights = normal(50, 3), normal(50, 3, seed=1)
    got = td.grad(lambda x: (by_rows(x) * weights).sum())(x)
    np.testing.assert_allclose(got, weights - weights.mean(axis=1, keepdims=True), atol=1e-12)
