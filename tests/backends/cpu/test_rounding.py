"""Elementwise arithmetic has NumPy's bits. Only sums of products, and `fast_math`, may fuse."""

import numpy as np
import pytest
from support import normal

import treadle as td


def gap(x, y):
    return x * x - y * y


def scalar_dot(x, y):
    total = x.dtype.type(0)
    for i in range(len(x)):
        total += x[i] * y[i]
    return total


def accumulated(x, y):
    out = -(x * y)
    out[1:] += x[1:] * y[1:]
    np.add.at(out, np.arange(1), x[:1] * y[:1])
    return out


def recurrence(x, y):
    out = np.zeros_like(x)
    for i in range(1, len(x)):
        out[i] = x[i] * out[i - 1] + y[i]
    return out


ELEMENTWISE = [
    gap,
    accumulated,
    recurrence,
    lambda x, y: x[0] * y[0] + x[1],
    lambda x, y: (x * y) * 2 - x,
    lambda x, y: ((x * y).sum(), x * y + x)[1],
    lambda x, y: gap(x, x + 0).sum(),
    lambda x, y: (np.eye(len(x), dtype=x.dtype) * x @ np.diag(y)) * x + y,
]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("function", ELEMENTWISE)
def test_a_product_is_rounded_before_it_is_added(function, dtype):
    x, y = (normal(67, seed=k).astype(dtype) for k in range(2))
    np.testing.assert_array_equal(td.jit(function)(x, y), function(x, y))


def test_a_loop_that_becomes_a_sum_still_rounds_each_product():
    x, y = np.zeros((2, 1024))
    x[[0, 512]], y[[0, 512]] = 0.1, (0.3, -0.3)
    assert td.jit(scalar_dot)(x, y) == 0


def test_a_semicircle_ends_at_zero():
    assert td.jit(lambda r, x: np.sqrt(r**2 - x**2))(0.7, np.array([-0.7, 0.7])).tolist() == [0, 0]


@pytest.mark.parametrize(
    ("function", "options", "fuses"),
    [
        (gap, {}, False),
        (gap, {"fast_math": True}, True),
        (scalar_dot, {"fast_math": True}, True),
        (lambda x, y: x @ y, {}, True),
        (lambda x, y: (x * y).sum(), {}, True),
        (lambda x, y: x @ y, {"exact": True}, False),
    ],
)
def test_what_may_fuse(function, options, fuses):
    text = td.jit(function, **options).explain(normal(64), normal(64)).llvm
    assert ("fmul contract" in text) == fuses


def test_fast_math_is_saved(tmp_path):
    x = normal(64)
    td.save(tmp_path / "gap", td.jit(gap, fast_math=True), x, x)
    assert "fmul contract" in td.load(tmp_path / "gap").explain(x, x).llvm


def test_exact_and_fast_math_exclude_each_other():
    with pytest.raises(ValueError, match="choose one"):
        td.jit(gap, exact=True, fast_math=True)
