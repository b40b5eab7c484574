"""Second derivatives of functions of a 2-norm, where that is zero."""

import numpy as np
import pytest
import scipy.linalg
from numpy.linalg import norm
from support import assert_same, normal

import treadle as td

INTERPRETED = {"backend": "reference"}


def in_a_loop(w):
    total = 0.0
    for row in w:
        if row[0] < 5:
            total += np.cosh(norm(row))
    return total


# Each with its Hessian at zero, as a multiple of the identity.
SMOOTH = {
    "square": (lambda w: norm(w) ** 2, 2),
    "product": (lambda w: 0.5 * norm(w) * norm(w), 1),
    "rows": (lambda w: (norm(w, axis=1, keepdims=True) ** 2).sum(), 2),
    "frobenius": (lambda w: np.linalg.matrix_norm(w) ** 2, 2),
    "complex": (lambda w: norm(w * (1 + 2j)) ** 2, 10),
    "scipy's": (lambda w: scipy.linalg.norm(w.ravel()) ** 2 + scipy.linalg.norm(w, "fro") ** 2, 4),
    "cube": (lambda w: norm(w) ** 3 + norm(w) ** 2.5, 0),
    "gaussian": (lambda w: np.exp(-((norm(w) / 2) ** 2)), -0.5),
    "cosine": (lambda w: np.cos(norm(w)), -1),
    "matern": (lambda w: (1 + 3**0.5 * norm(w)) * np.exp(-(3**0.5) * norm(w)), -3),
    "huber": (lambda w: np.where(norm(w) < 1, norm(w) ** 2 / 2, norm(w) - 0.5), 1),
    "nested": (lambda w: np.cos(norm(norm(w, axis=1))), -1),
    "loop": (in_a_loop, 1),
}


@pytest.mark.parametrize("name", SMOOTH)
def test_the_hessian_at_zero_and_elsewhere(name):
    function, curvature = SMOOTH[name]

    @td.jit(**INTERPRETED, dynamic=True)
    def derivatives(w):
        return td.grad(function)(w), td.hessian(function)(w), td.jacrev(td.grad(function))(w)

    gradient, *hessians = derivatives(np.zeros((2, 3)))
    assert not gradient.any()
    assert_same(hessians, [curvature * np.eye(6).reshape(2, 3, 2, 3)] * 2)
    w, step = normal(2, 3), 1e-6 * normal(2, 3, seed=1)
    change = (derivatives(w + step)[0] - derivatives(w - step)[0]) / 2
    assert_same([(x * step).sum((2, 3)) for x in derivatives(w)[1:]], [change] * 2, 1e-6)


def test_the_distances_of_points_from_themselves_add_nothing():
    def stress(points):
        distances = norm(points[:, None] - points, axis=-1)
        return ((distances - 1) ** 2 + np.sqrt(distances)).sum()

    def apart(points):
        distances = norm(points[[0, 0, 1]] - points[[1, 2, 2]], axis=-1)
        return 2 * ((distances - 1) ** 2 + np.sqrt(distances)).sum()

    assert_same(td.hessian(stress)(normal(3, 2)), td.hessian(apart)(normal(3, 2)))


def test_a_custom_rule_beside_a_gradient_is_kept():
    steep = td.custom_vjp(lambda w: w * 1)
    steep.defvjp(lambda w: (w * 1, None), lambda _, g: (5 * g,))
    outer = td.grad(lambda w: steep(td.grad(SMOOTH["cosine"][0])(w)).sum())
    assert_same(outer(np.zeros(2)), np.full(2, -5.0))


def test_forward_mode_twice_is_right_or_raises():
    def twice(name):
        return td.jit(td.jacfwd(td.jacfwd(SMOOTH[name][0])), **INTERPRETED)

    assert_same(twice("square")(np.zeros(2)), 2 * np.eye(2))
    assert_same(twice("cosine")(np.ones(2)), td.hessian(SMOOTH["cosine"][0])(np.ones(2)))
    with pytest.raises(td.UnsupportedError, match=r"(?s)norm is zero.*test_lengths.py"):
        twice("matern")(np.zeros(2))
