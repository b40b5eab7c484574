"""Derivatives of `linalg`, `fft`, `nn` and the special functions, against central differences."""

import numpy as np
import pytest
from numpy import linalg as la
from scipy import special
from support import assert_same, normal

import treadle as td
from treadle import nn
from treadle.tracing import trees


def scalar(function, complex_input):
    """A real number that depends on every element of the function's results."""

    def loss(x):
        leaves = trees.flatten(function(x[0] + 1j * x[1] if complex_input else x))[0]
        return sum(
            (y.real * np.cos(np.arange(y.size) + k).reshape(y.shape) + 0.3 * y.imag).sum()
            for k, y in enumerate(leaves)
        )

    return loss


def slope(function, x, direction, step=1e-6):
    return (function(x + step * direction) - function(x - step * direction)) / (2 * step)


def check(function, x, complex_input=False, backend="reference"):
    """The rules are graph to graph, so most are run by the interpreter, which starts at once."""
    loss, direction = scalar(function, complex_input), normal(*x.shape, seed=5)

    @td.jit(backend=backend, optimize=backend == "cpu")
    def derivatives(x):
        return td.jvp(td.value_and_grad(loss), (x,), (direction,))

    (_, gradient), (forward, curvature) = derivatives(x)
    want = slope(lambda x: derivatives(x)[0][0], x, direction)
    assert_same((gradient * direction).sum(), want, 1e-6)
    assert_same(forward, want, 1e-6)
    assert_same(curvature, slope(lambda x: derivatives(x)[0][1], x, direction), 1e-5)


def shifted(a):
    return a + 6 * np.eye(a.shape[-1])


def reconstructed(u, s, vh):
    k = s.shape[-1]
    return (
        (u[..., :k] * s[..., None, :] ** 2) @ vh[..., :k, :],
        abs(u[..., :k]) ** 2,
        u @ u.conj().mT,
    )


SQUARE = {
    "solve": lambda a: la.solve(shifted(a), a[..., :2]),
    "det": lambda a: (la.det(a), la.slogdet(a)),
    "cholesky": lambda a: la.cholesky(shifted(a)),
    "triangular": lambda a: (
        td.linalg.solve_triangular(shifted(a), a, "C"),
        td.linalg.solve_triangular(a, a, lower=True, unit_diagonal=True),
    ),
    "eigh": lambda a: (la.eigvalsh(a, "U"), abs(la.eigh(a)[1]) ** 2),
    "eig": lambda a: (la.eigvals(a), la.eig(a)[1] ** 2),  # The sign of a vector may jump.
    "expm": lambda a: td.linalg.expm(2 * a),
}
ANY_SHAPE = {
    "lu": td.linalg.lu,
    "qr": lambda a: (la.qr(a), la.qr(a, "complete")[1]),
    "svd": lambda a: (la.svdvals(a), reconstructed(*la.svd(a))),
    "pinv": lambda a: (la.pinv(a), td.linalg.lstsq(a, a[..., :1] ** 2)[0]),
}


@pytest.mark.parametrize("complex_input", [False, True])
@pytest.mark.parametrize("name", SQUARE)
def test_square_matrices(name, complex_input):
    check(SQUARE[name], normal(2, 4, 4), complex_input)


@pytest.mark.parametrize(("shape", "complex_input"), [((5, 3), False), ((2, 4), True)])
@pytest.mark.parametrize("name", ANY_SHAPE)
def test_rectangular_matrices(name, shape, complex_input):
    check(ANY_SHAPE[name], normal(2, *shape), complex_input)


@pytest.mark.parametrize("n", [2, 8])
def test_natively(n):
    def likelihood(a):
        cov = a @ a.T + np.eye(n)
        return la.solve(cov, a[0]), la.cholesky(cov), la.slogdet(cov)[1]

    check(likelihood, normal(n, n), backend="cpu")


@pytest.mark.parametrize("n", [3, 5])
def test_the_determinant_of_a_singular_matrix(n):
    a = normal(2, n, n)
    a[0, :, 1] = 0
    gradient, direction = td.grad(lambda a: la.det(a).sum())(a), normal(2, n, n, seed=1)
    assert_same((gradient * direction).sum(), slope(lambda a: la.det(a).sum(), a, direction), 1e-6)


def test_the_pseudo_inverse_where_singular_values_repeat():
    check(la.pinv, np.eye(4, 3))


def test_fft():
    check(
        lambda z: (np.fft.fft(z, 7), np.fft.irfft(z), np.fft.rfft2(z.real)), normal(2, 3, 6), True
    )


def test_network_layers():
    def layers(x):
        image = nn.conv(x, x[:, :, :3, :2], x[:, 0, 0, 0], stride=(2, 1), padding=1)
        rows = nn.attention(x, x[:, :2], x[:, 2:], is_causal=True), nn.layer_norm(x, x[0, 0, 0])
        states = nn.gru(x[0], None, x[1, :3].reshape(15, 5), x[0, 1:].reshape(15, 5))
        pools = nn.max_pool(image, 2), nn.avg_pool(image, 2, 1, 1, count_include_pad=False)
        return (
            pools,
            rows,
            states,
            nn.log_softmax(x),
            nn.logsumexp(x, 1),
            nn.gelu(x),
            nn.softplus(x),
        )

    check(layers, normal(2, 4, 5, 5))


def test_activations_at_zero_and_far_out():
    x = np.array([-1000.0, 0, 1000])
    slopes = td.jit(lambda x: [td.vmap(td.grad(f))(x) for f in (nn.relu, nn.sigmoid, nn.softplus)])
    assert_same(np.array(slopes(x)), np.array([[0, 0, 1], [0, 0.25, 0], [0, 0.5, 1]]))


@pytest.mark.parametrize(
    "name", ["erfinv", "ndtri", "gamma", "digamma", "log_ndtr", "logit", "entr"]
)
def test_special_functions(name):
    check(getattr(special, name), np.array([0.02, 0.3, 0.5, 0.97]))


def test_samples_in_their_parameters():
    key = td.random.key(0)
    check(lambda a: td.random.multivariate_normal(key, a[0], a @ a.T, (3,)), shifted(normal(3, 3)))


@pytest.mark.parametrize("n", [3, 8])
def test_vmap(n):
    a, b = shifted(normal(5, n, n)), normal(5, n)

    def several(a, b):
        one_matrix = td.vmap(la.solve, (None, 0))(a[0], b)
        return td.vmap(la.solve)(a, b), one_matrix, td.vmap(la.eigvalsh)(a), td.vmap(np.fft.fft)(b)

    each = la.solve(a, b[..., None])[..., 0]
    want = each, la.solve(a[0], b.T).T, la.eigvalsh(a), np.fft.fft(b)
    assert_same(td.jit(several)(a, b), want)


def test_a_singular_matrix_in_a_branch_not_taken():
    def guarded(a):
        return td.cond(la.det(a) != 0, la.inv, np.zeros_like, a)

    a = np.array([2 * np.eye(2), np.ones((2, 2))])
    assert_same(td.vmap(guarded)(a), np.array([np.eye(2) / 2, np.zeros((2, 2))]))
