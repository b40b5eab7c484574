"""Derivatives where eigenvalues or singular values are equal: right, or an error."""

import numpy as np
import pytest
import scipy.linalg as sl
from numpy import linalg as la
from support import normal

import treadle as td

INTERPRETED = {"backend": "reference", "optimize": False}
GAPS = [0, 1e-15, 1e-11, 1e-8, 3e-7, 1e-3]


def basis(n, seed=0, dtype="d"):
    return la.qr(normal(n, n, seed=seed) + (1j * normal(n, n, seed=7) if dtype == "D" else 0))[0]


def with_values(values, shape=None, dtype="d"):
    """A matrix with these singular values. If it is square, they are its eigenvalues too."""
    m, n = shape or (len(values),) * 2
    left, right = (basis(k, dtype=dtype)[:, : len(values)] for k in (m, n))
    return (left * values) @ right.conj().T


def weighted(function):
    def loss(a):
        y = function(a)
        return (y.real * np.cos(np.arange(y.size)).reshape(y.shape) + 0.3 * y.imag).sum()

    return loss


def difference(function, a, direction, h=1e-3):
    far, near = (
        (function(a + k * direction) - function(a - k * direction)) / k for k in (2 * h, h)
    )
    return (4 * near - far) / 6


def both_modes(function, **options):
    loss = weighted(function)

    def slopes(a, direction):
        return (td.grad(loss)(a) * direction).real.sum(), td.jvp(loss, (a,), (direction,))[1]

    return td.jit(slopes, **(options or INTERPRETED))


def check(function, matrices, tolerance=2e-7, **options):
    slopes = both_modes(function, **options)
    for a in matrices:
        direction = normal(*a.shape, seed=3) + (1j * normal(*a.shape) if a.dtype.kind == "c" else 0)
        want = difference(weighted(function), a.astype(direction.dtype), direction / 4) * 4
        got = slopes(a, direction.astype(a.dtype))
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance)


def by_eigh(function):
    return lambda a: function(*la.eigh(a))


def by_svd(function, full=False):
    return lambda a: function(*la.svd(a, full))


SMOOTH = {
    "sum of eigenvalues": lambda a: np.exp(la.eigvalsh(a)).sum(),
    "sum of any eigenvalues": lambda a: (la.eigvals(a) ** 3).sum(),
    "nuclear norm": lambda a: la.norm(a, "nuc"),
    "lstsq": lambda a: la.lstsq(a, np.arange(4.0))[0],
    "truncated pinv": lambda a: la.pinv(a, 0.4),
    "a lone vector": by_eigh(lambda w, v: v[:, 0] ** 2 * w[0]),
    "a lone vector, sorted": by_eigh(lambda w, v: (v[:, np.argsort(-w)] ** 2)[:, :1]),
    "a lone vector of a subset": lambda a: sl.eigh(a, subset_by_index=(0, 0))[1] ** 2,
    "a lone singular vector": by_svd(lambda u, s, vt: np.outer(u[:, 0], vt[0]), True),
    "logarithm": by_eigh(lambda w, v: (v * np.log(w / 2)) @ v.T),
    "whitening": by_eigh(lambda w, v: (v / np.sqrt(w)) @ v.T),
    "softmax": by_eigh(lambda w, v: v @ np.diag(np.exp(w) / np.exp(w).sum()) @ v.T),
    "propagator": by_eigh(lambda w, v: v @ (np.exp(-1j * w)[:, None] * v.T)),
    "projector": by_eigh(lambda w, v: v[:, 1:] @ v[:, 1:].T),
    "product": by_svd(lambda u, s, vt: (u * s) @ vt, True),
    "nearest rotation": by_svd(lambda u, s, vt: u @ vt),
    "inverse": by_svd(lambda u, s, vt: vt.T @ np.diag(1 / s) @ u.T),
    "low rank": by_svd(lambda u, s, vt: (u[:, :3] * s[:3]) @ vt[:3]),
    "shrinkage": by_svd(lambda u, s, vt: (u * np.maximum(s - 1.5, 0)) @ vt),
    "reflected": by_svd(lambda u, s, vt: u @ np.diag(np.array([1, 1, 1, -1.0])) @ vt),
}


@pytest.mark.parametrize("name", SMOOTH)
def test_functions_that_are_smooth_at_a_tie(name):
    tied = [with_values([1, 2, 2 + gap, 3]) for gap in GAPS]
    check(SMOOTH[name], [*tied, np.diag([1.0, 2, 2, 3])])


@pytest.mark.parametrize(("shape", "dtype"), [((5, 3), "d"), ((3, 5), "D"), ((3, 3), "D")])
def test_oblong_and_complex_products(shape, dtype):
    def several(u, s, vh):
        return (u * s**3) @ vh + ((vh.conj().T * np.sin(s)) @ u.conj().T).T

    values = [[2, 2, 1], [2, 1, 0], [1, 0, 0], [3, 2, 1]]
    check(by_svd(several), [with_values(s, shape, dtype) for s in values])


def test_a_stack_in_single_precision_natively():
    root = by_eigh(lambda w, v: (v * np.sqrt(w)[:, None]) @ v.conj().mT)
    a = np.array([with_values([1, 2, 2 + gap], dtype="D") for gap in GAPS], np.complex64)
    check(root, [a], 2e-3, backend="cpu")


def test_every_row_of_the_logarithms_jacobian_at_the_identity():
    logarithm = lambda a: by_eigh(lambda w, v: (v * np.log(w)) @ v.T)((a + a.T) / 2)  # noqa: E731
    same = np.eye(9).reshape(3, 3, 3, 3)
    got = td.jit(td.jacobian(logarithm), **INTERPRETED)(np.eye(3))
    np.testing.assert_allclose(got, (same + same.mT) / 2, atol=1e-14)


def test_null_spaces():
    check(by_svd(lambda u, s, vt: vt[-1] ** 2), [with_values([2, 2, 0], (5, 3))])
    check(by_svd(lambda u, s, vt: vt[2:].T @ vt[2:], True), [with_values([3, 2], (2, 5))])
    check(lambda a: la.qr(a, "complete")[0][:, -1], [normal(3, 2)])


def test_tied_vectors_that_are_returned_raise_only_if_they_get_a_cotangent():
    (w, v), pullback = td.vjp(lambda a: tuple(la.eigh(a)), np.diag([1.0, 2, 2]))
    np.testing.assert_allclose(pullback((w, v * [1, 0, 0]))[0], np.diag(w))
    with pytest.raises(la.LinAlgError, match="equal"):
        pullback((w, v))


def test_phases_are_lapacks():
    a = normal(4, 4) + 1j * normal(4, 4, seed=1)
    for function in (lambda a: la.eigh(a)[1], lambda a: la.eigh(a, "U")[1]):
        check(lambda a, function=function: function(a) ** 2, [a])
    for shape in [(4, 3), (9, 2), (3, 4), (2, 9)]:
        a = normal(*shape) + 1j * normal(*shape, seed=1)
        check(by_svd(lambda u, s, vh: np.concatenate([u, vh.T]) ** 2), [a])


UNDEFINED = {
    "a vector": by_eigh(lambda w, v: v[:, 1] ** 2),
    "half of a tie": by_eigh(lambda w, v: v[:, :2] @ v[:, :2].T),
    "unlike factors": by_eigh(lambda w, v: (v * np.arange(4.0)) @ v.T),
    "running sums": by_eigh(lambda w, v: (v * np.cumsum(w)) @ v.T),
    "reversed values": by_eigh(lambda w, v: (v * w[::-1]) @ v.T),
    "in a loop": by_eigh(lambda w, v: td.scan(lambda c, x: (c + x**2, c), w, v.T)[0]),
    "eig": lambda a: la.eig(a)[1] ** 2,
    "svd": by_svd(lambda u, s, vt: vt**2),
    "a subset": lambda a: sl.eigh(a, subset_by_index=(0, 1))[1] ** 2,
}


@pytest.mark.parametrize("name", UNDEFINED)
def test_the_vectors_of_a_tie_raise(name):
    loss = weighted(UNDEFINED[name])
    check(UNDEFINED[name], [with_values([1, 2, 2.5, 3])], 1e-6)
    for derivative in (td.grad(loss), lambda a: td.jvp(loss, (a,), (a * a,))):
        compiled = td.jit(derivative, **INTERPRETED)
        for gap in GAPS[:4]:
            with pytest.raises(la.LinAlgError, match=r"(?s)equal.*test_linalg_ties.py"):
                compiled(with_values([1, 2, 2 + gap, 3]))


@pytest.mark.parametrize(
    ("function", "a", "message"),
    [
        (lambda a: la.eigvals(a) ** 2, np.array([[1.0, 1], [0, 1]]), "defective"),
        (lambda a: la.qr(a, "complete")[0], normal(4, 2), "extra columns"),
        (by_svd(lambda u, s, vt: u @ vt), with_values([1, 0], (3, 2)), "equal"),
        (by_svd(lambda u, s, vt: u), with_values([1, 0], (3, 2)), "equal"),
        (td.grad(lambda a: np.exp(la.eigvalsh(a)).sum()), np.eye(2), "equal"),
        (td.grad(weighted(SMOOTH["logarithm"])), np.eye(2), "equal"),
    ],
)
def test_other_derivatives_that_raise(function, a, message):
    with pytest.raises(la.LinAlgError, match=message):
        td.jit(td.grad(weighted(function)), **INTERPRETED)(a)


@pytest.mark.parametrize("name", ["logarithm", "low rank", "truncated pinv", "nuclear norm"])
def test_second_derivatives_away_from_ties(name):
    gradient = td.jit(td.grad(weighted(SMOOTH[name])), **INTERPRETED)
    check(gradient, [with_values([1, 2, 2.5, 3])], 1e-6)


@pytest.mark.parametrize(("n", "dtype"), [(2, "d"), (3, "d"), (4, "d"), (4, "D")])
def test_the_hessian_of_a_determinant_at_singular_matrices(n, dtype):
    gradient = td.jit(td.grad(weighted(la.det)), **INTERPRETED)
    values = [np.arange(n) + low for low in (0, 1e-12, 1)] + [np.maximum(np.arange(n) - 1, 0)]
    check(gradient, [with_values(s, dtype=dtype) for s in values] + [np.zeros((n, n), dtype)])
