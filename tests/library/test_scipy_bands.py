"""Banded and tridiagonal solves."""

import numpy as np
import pytest
from helpers import raises_at
from scipy import linalg
from scipy.linalg import lapack
from support import agrees, assert_same, assert_slopes, normal

import treadle as td


def random(*shape, dtype, seed=0):
    x = normal(*shape, seed=seed)
    return (x + 1j * normal(*shape, seed=seed + 9) if np.dtype(dtype).kind == "c" else x).astype(
        dtype
    )


def definite(half, row):
    half = half.copy()
    half[row] = 9 + abs(half[row])
    return half


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex128])
def test_solves_at_any_size(dtype):
    def solves(ab, b):
        general = linalg.solve_banded((2, 1), ab, b), linalg.solve_banded((1, 1), ab[:3], b[:, 0])
        upper = [linalg.solveh_banded(definite(ab[:k], -1), b) for k in (2, 3)]
        return general, upper, linalg.solveh_banded(definite(ab, 0), b[:, 1], lower=True)

    compiled = td.jit(solves, shapes={"ab": "4 n", "b": "n 2"})
    for n in (7, 2, 300):
        given = random(4, n, dtype=dtype), random(n, 2, dtype=dtype, seed=1)
        assert_same(compiled(*given), solves(*given))
    assert compiled.compile_count == 1


@pytest.mark.parametrize("dtype", [np.float64, np.complex64])
def test_lapacks_own_routines(dtype):
    def routines(ab, b):
        gtsv, gbsv, ptsv, pbsv = lapack.get_lapack_funcs(("gtsv", "gbsv", "ptsv", "pbsv"), (ab,))
        lu, pivots, x, info = gbsv(1, 1, ab, b)
        tridiagonal = gtsv(ab[0, 1:], ab[1], ab[2, 1:], b), ptsv(9 + abs(ab[0]), ab[1, 1:], b[:, 0])
        halves = pbsv(definite(ab, -1), b), pbsv(definite(ab, 0), b, lower=1)
        return lu[:, 2:-1], pivots, x, info, tridiagonal, halves

    agrees(routines, random(4, 6, dtype=dtype), random(6, 2, dtype=dtype))


def test_arguments_are_overwritten_where_scipy_does_so():
    def in_place(dl, d, du, b):
        lapack.dgtsv(dl, d, du, b, overwrite_d=True, overwrite_b=True)

    agrees(in_place, normal(4), normal(5, seed=1), normal(4, seed=2), normal(5, seed=3))


def test_failures():
    ab = np.zeros((3, 4))
    with raises_at(np.linalg.LinAlgError, "solve_banded", "singular"):
        td.jit(lambda ab: linalg.solve_banded((1, 1), ab, ab[0]))(ab)
    with raises_at(np.linalg.LinAlgError, "solveh_banded", "positive definite"):
        td.jit(lambda ab: linalg.solveh_banded(ab, ab[0]))(ab)
    with raises_at(ValueError, "solve_banded", "each diagonal"):
        td.jit(lambda ab: linalg.solve_banded((2, 1), ab, ab[0]))(ab)
    assert td.jit(lambda d: lapack.dgtsv(d[1:], d, d[1:], d)[-1])(ab[0]) == 1


def test_slopes():
    def loss(ab, b):
        x = linalg.solve_banded((2, 1), ab, b)
        y = linalg.solveh_banded(definite(ab[:3], -1) + 0j, x * (1 + 2j))
        *_, z, _ = lapack.dgtsv(ab[0, 1:], ab[1] + 4, ab[2, 1:], abs(y[:, 0]))
        return z @ z

    assert_slopes(loss, normal(4, 6), normal(6, 2, seed=1))


def test_batches_and_saved_files(tmp_path):
    def solve(ab, b):
        return linalg.solve_banded((1, 2), ab, b)

    ab, b = normal(3, 4, 6), normal(3, 6)
    assert_same(td.vmap(solve)(ab, b), np.array(list(map(solve, ab, b))))
    td.save(tmp_path / "f", td.jit(solve), ab[0], b[0])
    assert_same(td.load(tmp_path / "f")(ab[1], b[1]), solve(ab[1], b[1]))
