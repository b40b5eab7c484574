"""No default rewrite loses a result to an overflow or underflow that the program does not have."""

import itertools

import numpy as np
import pytest
from optimize.rule_cases import softmax
from support import normal

import treadle as td

N = 48


def in_a_loop(a, b, c):
    return td.scan(lambda _, row: (0, (a * np.sign(row)) @ b @ c[0]), 0, a[:4])[1]


# Each with the rule that it must reach.
PROGRAMS = [
    ("regroup-products", lambda a, b, c: a @ b @ c[:, 0]),
    ("regroup-products", lambda a, b, c: a[0] @ (b @ c)),
    ("regroup-products", lambda a, b, c: (a @ b).T @ c[:, :2]),
    ("regroup-products", lambda a, b, c: np.sign(a @ b @ c[:, :3])[1:, 0]),
    ("regroup-products", lambda a, b, c: (1j * a) @ (1j * b) @ (1j * c[:, 0])),
    ("reuse-right-product", lambda a, b, c: np.stack([a @ b @ c, b @ c])),
    ("factor-products", lambda a, b, c: a @ b + a @ c),
    ("factor-vectors", lambda a, b, c: a @ b @ c[0] + a @ b[0]),
    ("sum-before-product", lambda a, b, c: (a @ b).sum(axis=0)),
    ("find-weighted-matmul", lambda a, b, c: (a[:, None] * b[None] * c[0]).sum(axis=2)),
]
SCALES = [1e-30, 1e-20, 1, 1e20, 2e38]


def agree_where_numpy_is_in_range(function, compiled):
    rng, compared = np.random.default_rng(0), 0
    for scales in itertools.product(SCALES, repeat=3):
        args = [(rng.uniform(0.9, 1, (N, N)) * scale).astype(np.float32) for scale in scales]
        with np.errstate(all="ignore"):
            want, truth = function(*args), function(*(x.astype(np.float64) for x in args))
            right = np.isclose(want, truth, rtol=1e-5, atol=0)
        np.testing.assert_allclose(compiled(*args)[right], want[right], 1e-4, err_msg=str(scales))
        compared += right.any()
    assert compared > 10


@pytest.mark.parametrize(("name", "function"), PROGRAMS)
def test_rearranged_products_at_the_ends_of_the_range(name, function):
    compiled = td.jit(function)
    search = compiled.explain(*[np.ones((N, N), np.float32)] * 3).egraph
    assert name in search.applied and search.chosen
    agree_where_numpy_is_in_range(function, compiled)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_product_that_is_regrouped_in_a_loop(backend):
    compiled = td.jit(in_a_loop, backend=backend)
    assert "regroup-products" in compiled.explain(*[np.ones((N, N), np.float32)] * 3).egraph.chosen
    agree_where_numpy_is_in_range(lambda a, b, c: np.tile(a @ b @ c[0], (4, 1)), compiled)


@pytest.mark.parametrize(("given", "weight"), [(1e30, 1e-25), (1e-30, 1e25)])
def test_constant_factors_are_not_multiplied_out_of_range(given, weight):
    def function(x):
        return x @ np.full((N, N), weight, np.float32) @ np.full((N, 4), weight, np.float32)

    x = np.full((N, N), given, np.float32)
    np.testing.assert_allclose(td.jit(function)(x), function(x), rtol=1e-5)


def test_exact_zeros_do_not_cost_the_written_order():
    report = td.jit(lambda a, b, v: a @ b @ v).explain(normal(N, N), normal(N, N), np.zeros(N))
    ran = [k.shape for k, seconds in zip(report.kernels, report.profile()) if seconds]
    skipped = [k for k, seconds in zip(report.kernels, report.profile()) if not seconds]
    assert ran and any(k.kind == "matmul" and k.shape == f"[{N}, {N}]" for k in skipped)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x @ np.ones((N, N)) / 49,
        lambda x: (x * 0.1) @ (np.eye(N) * 0.7),
        lambda x: x[:, :2] @ x[:2] * 0.1,
        lambda x: x / np.sqrt((x * x).mean(axis=1, keepdims=True) + 1e-30),
    ],
)
def test_scales_stay_where_they_are_written(function):
    x = np.random.default_rng(0).integers(0, 50, (N, N)).astype(float)  # Its sums are exact.
    np.testing.assert_array_equal(td.jit(function)(x), function(x))


def test_attention_averages_huge_values():
    q, v = np.zeros((N, 8), np.float32), np.full((N, 8), 1e38, np.float32)
    np.testing.assert_allclose(td.jit(lambda q, v: softmax(q @ q.T) @ v)(q, v), v, rtol=1e-5)


def running_sum(x):
    total = 0.0
    for i in range(len(x)):
        total += x[i]
    return total


def sum_while_clearing(x):
    total, x = 1.0, x.copy()
    for i in range(len(x)):
        total -= x[i] / 2
        x[i] = 0
    return total + x.sum()


def running_product(x):
    total = 1.0
    for i in range(len(x)):
        total *= x[i]
    return total


@pytest.mark.parametrize(
    ("function", "pair"),
    [
        (running_sum, [1e308, -1e308]),
        (sum_while_clearing, [1e308, -1e308]),
        (running_product, [1e200, 1e-200]),
        (lambda x: x.prod(), [1e200, 1e-200]),
        (lambda x: np.stack([x] * 130, axis=1).prod(axis=0), [1e200, 1e-200]),
    ],
)
def test_a_running_total_that_stays_in_range(function, pair):
    x = np.tile(pair, 5000)
    np.testing.assert_array_equal(td.jit(function)(x), function(x))
