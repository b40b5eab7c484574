"""Loops over single elements: vectorised where trips are independent, in registers where not."""

import numpy as np
import pytest
from support import agrees, assert_same, normal

import treadle as td


def stencil(out, x):
    for i in range(1, len(x) - 1):
        out[i] = x[i - 1] - 2 * x[i] + x[i + 1] + i


def accumulates(out, x):
    total, top = 1.0, -np.inf
    for i in range(len(x) // 2):
        out[2 * i] += x[i]
        out[2 * i] *= out[2 * i]
        total += x[i] ** 2
        top = np.maximum(top, x[len(x) - 1 - i])
    return np.float64(total), np.float64(top)


def reads_ahead(out, x):
    for i in range(len(x) - 1):
        out[i] = out[i + 1] + x[i]


def second_order(out, x):
    for i in range(3, len(x)):
        out[i] = x[i] + 0.5 * out[i - 1] - 0.25 * out[i - 3]


def backwards(out, x):
    for i in range(len(x) - 2, -1, -1):
        out[i] = x[i] - 0.5 * out[i + 1]


def one_cell(out, x):
    for i in range(len(x)):
        out[0] = 0.5 * out[0] + x[i]


def running_total(out, x):
    total = 0.0
    for i in range(len(x)):
        total += x[i]
        out[i] = total


@pytest.mark.parametrize(
    "function",
    [stencil, accumulates, reads_ahead, second_order, backwards, one_cell, running_total],
)
def test_any_length(function):
    compiled = td.jit(function)
    for length in (50, 0, 1, 2, 3, 4, 9, 333):
        x, ours, theirs = normal(length), normal(length, seed=1), normal(length, seed=1)
        assert_same((compiled(ours, x), ours), (function(theirs, x), theirs))
    assert compiled.compile_count == 1 + (function is one_cell)  # Its `out` is not walked.
    kernels = compiled._program_for(x * 1, x)[0].native.kernels
    assert bool(kernels) == (function in (stencil, accumulates))


@pytest.mark.parametrize("function", [stencil, second_order, reads_ahead])
def test_an_index_still_fails_where_it_should(function):
    with pytest.raises(IndexError, match="index 20 is out of bounds"):
        td.jit(function)(np.zeros(20), normal(40))


def test_a_grid_with_swapped_buffers():
    def diffuse(u, steps):
        u, v = u.copy(), u.copy()
        for _ in range(steps):
            for i in range(1, u.shape[0] - 1):
                for j in range(1, u.shape[1] - 1):
                    v[i, j] = (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1]) / 4
            u, v = v, u
        return u

    agrees(diffuse, normal(23, 37), 3)
