"""Stencils, masked loops and loops over columns get other schedules, and the same results."""

import numpy as np
import pytest
from fuzz import grids
from support import agrees, normal, schedule_of

from treadle.graph import ops


@pytest.mark.parametrize("seed", range(20))
def test_random_programs(seed, tmp_path):
    grids.check(seed, tmp_path)


def depth(block):
    """Of the deepest nest of loops."""
    inner = ((node.op is ops.LOOP) + depth(x) for node in block.nodes for x in node.blocks)
    return max(inner, default=0)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_stencil_of_a_stencil_is_tiled(dynamic):
    def twice(u):
        v = u[2:, 1:-1] + u[:-2, 1:-1] - u[1:-1, 2:]
        return v[1:, 1:] - v[:-1, :-1]

    compiled = agrees(twice, x := normal(1400, 1000), dynamic=dynamic)
    assert depth(schedule_of(compiled, x).graph) > 0
    for shape in [(3, 9), (4, 4), (2, 0), (5, 3000)] * dynamic:
        np.testing.assert_array_equal(compiled(x := normal(*shape)), twice(x))


def test_lines_are_kept_for_as_long_as_they_are_read():
    def bands(u):
        v = u[:-1] * u[1:]
        w = v[3:, 1:] - v[:-3, :-1]
        return (change := w[1:] - w[:-1] + v[2:-2, 1:]), change > 0

    compiled = agrees(bands, x := normal(301, 700), tolerance=0, dynamic=True)
    assert depth(schedule_of(compiled, x).graph) == 2
    for shape in [(0, 5), (5, 5), (6, 1), (6, 2), (7, 9), (133, 3), (134, 3), (400, 17)]:
        np.testing.assert_equal(compiled(x := normal(*shape)), bands(x))


@pytest.mark.parametrize(("source", "loops"), [(lambda u: u[-2], 3), (lambda u: u[0], 1)])
def test_sweeps_are_blocked_in_time_unless_they_wrap_around(source, loops):
    def sweeps(u):
        for t in range(45):
            u[1:-1] = 0.5 * (u[2:] + u[:-2])
            u[0], u[-1] = t, source(u)

    compiled = agrees(sweeps, x := normal(2_000_000), tolerance=0)
    assert depth(schedule_of(compiled, x).graph) == loops


def test_masked_work_lists_no_places():
    def step(x, rows, z):
        alive = rows[:, 0] > 0
        rows[alive] += x[alive][:, None] * 2
        z[z.real < 0] *= 1j
        return x[alive].mean(), rows[:4, np.array([True, False, True]) | (x[:3] > 9)].max(1)

    args = normal(50), normal(50, 3, seed=1), normal(4, 9) + 1j
    assert depth(schedule_of(agrees(step, *args), *args).graph) == 0


def test_elements_outside_a_mask_keep_their_bits():
    def halve(x, n):
        x[x > 0] += 1
        n[n != 0] = 100 // n[n != 0]
        return np.signbit(x), x[x > 0].sum(), x[x > 9].prod()

    agrees(halve, np.array([-0.0, np.nan, -np.inf, 2]), np.array([0, 7, -3]))


def test_each_tile_of_a_masked_loop_stops_when_it_has_settled():
    def halved(x):
        for _ in range(10**12):
            if (small := x < 1).all():
                break
            x = np.where(small, x, x / 2)
        return x

    def counted(x):
        count = 0
        while (large := x >= 1).any():
            x[large] /= 2
            count += 1
        return count

    x = np.abs(normal(7, 99)) * 100
    assert depth(schedule_of(agrees(halved, x), x).graph) == 2
    agrees(counted, x)


def test_a_loop_over_columns_is_taken_whole():
    def substitute(lower, b):
        x = np.empty_like(b)
        for i in range(b.shape[0]):
            for j in range(b.shape[1]):
                x[i, j] = b[i, j] - np.dot(lower[i, :i], x[:i, j])
        return x

    lower, b = normal(20, 20) / 9, normal(20, 37, seed=1)
    compiled = agrees(substitute, lower, b)
    assert depth(schedule_of(compiled, lower, b).graph) == 1
    assert compiled(lower[:3], b[:, :0]).shape == (20, 0)
    with pytest.raises(IndexError):
        compiled(lower[:3], b)
