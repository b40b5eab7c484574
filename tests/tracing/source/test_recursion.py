"""Recursion that ends on data becomes a loop with a stack."""

import numpy as np
import pytest

import treadle as td

RNG = np.random.default_rng(0)
CALLS = [RNG.integers(0, n, n) for n in (5, 12, 40, 41)]


def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


def quicksort(a, low=0, high=None):
    high = len(a) - 1 if high is None else high
    if low >= high:
        return
    pivot, k = a[high], low
    for j in range(low, high):
        if a[j] < pivot:
            a[k], a[j] = a[j], a[k]
            k += 1
    a[k], a[high] = a[high], a[k]
    quicksort(a, low, k - 1)
    quicksort(a, high=high, low=k + 1)


class Forest:
    def __init__(self, n):
        self.parent = np.arange(n)

    def root(self, k):
        if self.parent[k] != k:
            self.parent[k] = self.root(self.parent[k])
        return self.parent[k]


def unions(links):
    forest = Forest(len(links))
    for k, other in enumerate(links):
        forest.parent[forest.root(k)] = forest.root(other)
    return forest.parent


def depth_first(links):
    seen, order, steps = np.zeros(len(links), bool), [], 0

    def visit(node):
        nonlocal steps
        seen[node] = True
        for other in (links[node], links[-node]):
            steps += 1
            if seen[other]:
                continue
            visit(other)
        order.append(node)

    visit(0)
    return order, steps


def subtree(links, node=0):
    return 1 + sum(subtree(links, k) for k in range(node + 1, len(links)) if links[k] % k == node)


def halved(x):
    return x if x.max() < 0.1 else halved(x / 2) + 1


def reaches(links, node=0, fuel=6):
    for other in links[:2]:
        if other == node + 1:
            return True
    return fuel > links[node] % 3 and reaches(links, links[node], fuel - 1)


@pytest.mark.parametrize(
    "function", [quicksort, unions, depth_first, subtree, reaches, lambda x: halved(x / 1)]
)
def test_recursion_on_data(same, function):
    assert same(function, *CALLS, dynamic=True).compile_count == 1


def test_recursion_on_an_argument(same):
    assert same(fibonacci, 20, 3, 0, 15).compile_count == 1


def test_a_gradient():
    def power(x, n):
        return 1.0 if n[0] * x < 1e-3 else x * power(x / 2, n)

    slope = (power(1.5 + 1e-6, [1]) - power(1.5 - 1e-6, [1])) / 2e-6
    np.testing.assert_allclose(td.grad(power)(1.5, np.ones(1)), slope, 1e-6)


def test_endless_recursion_fails():
    def endless(x):
        return 0 if x[0] < 0 else endless(x) + 1

    with pytest.raises(RecursionError):
        td.jit(endless)(np.ones(1))
