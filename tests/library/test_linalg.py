"""`np.linalg`, `scipy.linalg` and `td.linalg` under `jit`, against NumPy and SciPy."""

import numpy as np
import pytest
import scipy.linalg as sl
from numpy import linalg as la
from support import agrees, assert_same, normal

import treadle as td
import treadle.linalg

CLOSE = 1e-10
# For tests of how arguments are read, which add nothing to what others run natively.
INTERPRETED = {"backend": "reference"}


def matrix(*shape, dtype=np.float64, seed=0):
    real = normal(*shape, seed=seed)
    return (
        real + 1j * normal(*shape, seed=seed + 9) if np.dtype(dtype).kind == "c" else real
    ).astype(dtype)


def definite(a):
    return a @ a.conj().mT + np.eye(a.shape[-1], dtype=a.dtype)


def solving(a, spd, b, v):
    return (
        la.solve(a, b),
        la.solve(a, v),
        la.inv(a),
        la.det(a),
        la.slogdet(a),
        la.cholesky(spd),
        la.cholesky(spd, upper=True),
    )


@pytest.mark.parametrize(
    ("batch", "n", "dtype"),
    [
        ((), 1, np.float64),
        ((), 3, np.float64),
        ((), 4, np.float32),
        ((11,), 3, np.float64),
        ((3,), 2, np.complex128),
        ((2, 2), 9, np.float64),
        ((), 12, np.complex64),
        ((0,), 2, np.float64),
        ((2,), 0, np.float64),
    ],
)
def test_solving(batch, n, dtype):
    a = matrix(*batch, n, n, dtype=dtype)
    arguments = a, definite(a), matrix(*batch, n, 2, dtype=dtype, seed=1), normal(n, dtype="f")
    agrees(solving, *arguments, tolerance=max(CLOSE, 10 * np.finfo(dtype).eps))


def factoring(a, square):
    return (
        la.qr(a),
        la.qr(a, "complete"),
        la.svd(a),
        la.svd(a, full_matrices=False),
        la.svdvals(a),
        la.pinv(a),
        la.eigh(square),
        la.eigvalsh(square, "U"),
    )


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_factoring_any_size_from_one_compile(dtype):
    compiled = td.jit(factoring, dynamic=True)
    for batch, m, n in [(2, 5, 3), (1, 3, 7), (2, 1, 1), (1, 40, 40), (0, 2, 2), (2, 3, 0)]:
        arguments = matrix(batch, m, n, dtype=dtype), matrix(batch, n, n, dtype=dtype)
        assert_same(compiled(*arguments), factoring(*arguments), CLOSE)
    assert compiled.compile_count == 1


def test_solving_any_size_from_one_compile():
    compiled = td.jit(solving, dynamic=True)
    for n in (4, 1, 70, 0):
        arguments = matrix(n, n), definite(matrix(n, n)), matrix(n, 3), normal(n)
        assert_same(compiled(*arguments), solving(*arguments), CLOSE)
    assert compiled.compile_count == 1


def test_pivoting():
    tiny = [[1e-20, 1, 0], [1, 1, 0], [0, 0, 1]]
    orders = [(0, 1, 2), (0, 2, 1), (1, 0, 2), (1, 2, 0), (2, 0, 1), (2, 1, 0)]
    a = np.array([np.array(m)[list(rows)] for m in (np.eye(3), tiny) for rows in orders])
    agrees(lambda a, b: (la.solve(a, b), la.det(a)), a, normal(3, 12))


def test_systems_that_share_a_matrix():
    agrees(la.solve, matrix(2, 1, 8, 8), matrix(3, 8, 2), tolerance=CLOSE)
    agrees(la.solve, np.array([[2, 1], [1, 3]]), np.array([1, 2], np.int8))


@pytest.mark.parametrize("n", [2, 9])
def test_singular_and_indefinite_matrices_raise(n):
    good, bad = np.stack([np.eye(n)] * 3), np.stack([np.eye(n), np.ones((n, n)), np.eye(n)])
    for function, message in [(la.inv, "Singular"), (la.cholesky, "not positive definite")]:
        compiled = td.jit(lambda a, function=function: function(a))
        with pytest.raises(la.LinAlgError, match=f"(?s){message}.*test_linalg.py"):
            compiled(bad)
        assert_same(compiled(good), good)
        assert np.isnan(compiled(good * np.nan)[:, 0, 0]).all()
    agrees(lambda a: (la.det(a), la.slogdet(a), la.cond(a, 1), la.matrix_rank(a)), bad)
    with pytest.raises(la.LinAlgError, match="Singular"):
        td.linalg.solve_triangular(np.diag(np.arange(n)), np.ones(n))


@pytest.mark.parametrize(
    ("function", "argument", "message"),
    [
        (la.inv, np.ones((2, 3)), "must be square"),
        (la.det, np.ones(3), "at least two-dimensional"),
        (lambda a: la.solve(a, a[0, :2]), np.eye(3), "as many rows"),
        (lambda a: la.norm(a, "nuc"), np.ones(3), "for vectors"),
        (lambda a: la.qr(a, "full"), np.eye(2), "mode must be"),
        (la.svd, np.array([[1, np.inf], [0, 1]]), "did not converge"),
        (la.eigvals, np.array([[1, np.nan], [0, 1]]), "infs or NaNs"),
    ],
)
def test_bad_arguments(function, argument, message):
    with pytest.raises(ValueError, match=message):
        td.jit(lambda a: function(a), **INTERPRETED)(argument)


def test_complex_determinants_and_adjoints_keep_signed_zeros():
    a = np.array(
        [
            [[1, 2], [3, 4]],
            [[1j, 0], [0, 1j]],
            [[0, 1j], [1, 0]],
            [[1, 2], [2, 4]],
            [[-1, 0], [0, -1]],
        ]
    )
    for got, want in [(td.jit(la.det)(a), la.det(a)), (td.linalg.adjoint(a), a.conj().mT.copy())]:
        assert_same(got, want)
        assert_same(np.signbit(got.view(float)), np.signbit(want.view(float)))


def test_eigenvalues_of_any_matrix():
    def eig(a):
        """Two builds of LAPACK may give a vector opposite signs."""
        values, vectors = la.eig(a)
        return values, vectors * np.sign(vectors.real.sum(-2, keepdims=True))

    agrees(
        lambda a, z: (eig(a), la.eigvals(a), eig(z)),
        matrix(3, 5, 5),
        matrix(4, 4, dtype="D"),
        tolerance=CLOSE,
    )
    assert_same(td.jit(la.eigvals)(np.diag([1.0, 2.0])), la.eigvals(np.diag([1.0, 2.0])))


@pytest.mark.parametrize("dtype", [np.float32, np.complex128, np.int64])
def test_norms(dtype):
    def norms(x):
        vectors = [la.norm(x, ord, 1) for ord in (None, 0, 1, 3, -1.5, np.inf, -np.inf)]
        orders = ("fro", "nuc", 1, -1, 2, -2, np.inf, -np.inf)
        others = la.norm(x), la.vector_norm(x, axis=(0, 1), ord=1), la.matrix_norm(x)
        return vectors, [la.norm(x, ord, (2, 0), True) for ord in orders], others

    x = (4 * matrix(2, 3, 4, dtype="D" if dtype == np.complex128 else "d")).astype(dtype)
    agrees(norms, x, **({} if dtype == np.float32 else INTERPRETED))


def test_hermitian_shortcuts():
    def several(a):
        return la.svd(a, hermitian=True), la.pinv(a, hermitian=True), la.matrix_rank(a, 1.0, True)

    agrees(several, matrix(2, 4, 4, dtype="D"), tolerance=CLOSE, **INTERPRETED)


def test_least_squares():
    compiled = td.jit(la.lstsq, dynamic=True)
    for a in [matrix(7, 3), matrix(3, 7), matrix(6, 2) @ matrix(2, 4), np.vander(normal(30), 8)]:
        b = normal(len(a), 2, seed=3)
        assert_same(compiled(a, b), la.lstsq(a, b), 1e-9)
    a, b = matrix(2, 6, 3, dtype="D"), normal(6)
    assert_same([x[1] for x in td.linalg.lstsq(a, b)], list(la.lstsq(a[1], b)), CLOSE)


def test_powers_and_tensors():
    def several(a, n):
        fixed = [la.matrix_power(a, k) for k in (0, 1, 5, -2)]
        tensor = (np.eye(4) + 0.1 * a[0, 0]).reshape(2, 2, 4)
        chain = la.multi_dot([a[0], a, a.T, a[1]])
        return (
            fixed,
            la.matrix_power(a, n),
            la.tensorinv(tensor),
            la.tensorsolve(tensor, a[:2, :2]),
            chain,
            la.cond(a),
        )

    compiled = agrees(several, matrix(3, 3), 6, tolerance=CLOSE)
    for n in (0, -3):
        assert_same(compiled(matrix(3, 3), n), several(matrix(3, 3), n), CLOSE)
    assert compiled.compile_count == 1
    assert td.jit(la.matrix_power)(np.array([[1, 1], [1, 0]]), 90)[0, 1] == 2880067194370816120


def test_products():
    def products(a, b):
        views = la.diagonal(a, offset=1), la.trace(a), la.matrix_transpose(a)
        return (
            views,
            la.cross(a, b),
            la.outer(b, b),
            la.vecdot(a, b),
            la.matmul(a, b),
            la.tensordot(a, b, axes=1),
        )

    agrees(products, matrix(2, 3, 3), normal(3))


@pytest.mark.parametrize(("n", "dtype"), [(3, np.float64), (7, np.complex128)])
def test_functions_named_after_scipys(n, dtype):
    a, b = matrix(n, n, dtype=dtype) + 3 * np.eye(n), matrix(n, 2, dtype=dtype)
    cases = [{}, {"lower": True, "trans": "C"}, {"trans": 1, "unit_diagonal": True}]

    def several(linalg, a, b):
        solved = [linalg.solve_triangular(a, b, **options) for options in cases]
        factors = linalg.lu(a[:, 1:]), linalg.lu(a[1:], True), linalg.lu(a, p_indices=True)
        return (
            solved,
            factors,
            linalg.cho_solve((la.cholesky(definite(a)), True), b[:, 0]),
            linalg.expm(a),
        )

    assert_same(td.jit(several)(td.linalg, a, b), several(sl, a, b), CLOSE)


@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
def test_scipy_linalg(dtype):
    def several(a, spd, b):
        w, v = sl.eigh(a, spd, subset_by_index=(1, 3))
        return (
            [sl.solve(a, b, assume_a=kind) for kind in (None, "sym", "her", "upper triangular")],
            sl.solve(spd, b, assume_a="pos", check_finite=False, overwrite_a=False),
            sl.cho_solve(sl.cho_factor(spd), b),
            [sl.lu_solve(sl.lu_factor(a), b, trans) for trans in (0, 2)],
            (sl.inv(a), sl.det(a), sl.cholesky(spd), sl.norm(a, 1), sl.pinv(b), sl.expm(a)),
            (w, abs(v), sl.eigvalsh(spd), sl.svdvals(b), sl.qr(b, mode="economic")),
            (sl.lstsq(b, a[0])[:2], sl.block_diag(b, a[0], 2), sl.toeplitz(a[0], b[0])),
        )

    a = matrix(7, 7, dtype=dtype)
    agrees(
        several,
        a,
        definite(a),
        matrix(7, 2, dtype=dtype, seed=1),
        tolerance=2e-4 if dtype == np.float32 else CLOSE,
        **INTERPRETED,
    )


def test_single_precision_routines():
    def several(a, z):
        return [(sl.solve(x, x.T), sl.svdvals(x), sl.eigvalsh(x), sl.qr(x)) for x in (a, z)]

    agrees(several, matrix(7, 7, dtype="f"), matrix(7, 7, dtype="F"), tolerance=1e-4)


def test_scipy_linalg_checks_its_arguments():
    with pytest.raises(ValueError, match="infs or NaNs"):
        td.jit(lambda a: sl.inv(a))(np.full((2, 2), np.inf))
    with pytest.raises(td.UnsupportedError, match="qr with pivoting"):
        td.jit(lambda a: sl.qr(a, pivoting=True))(np.eye(2))


def test_lstsq_keeps_the_small_singular_values_of_float32():
    a, b = np.diag(np.array([1, 1e-8], np.float32)), np.ones(2, np.float32)
    agrees(lambda a, b: la.lstsq(a, b), a, b, **INTERPRETED)


@pytest.mark.parametrize("scale", [1e200, 1e-200, 1e200j, np.float32(1e30), np.float32(1e-30)])
def test_scipys_vector_norm_does_not_overflow(scale):
    v = np.array([3, -4], np.float32).astype(np.result_type(scale)) * scale
    agrees(lambda v: sl.norm(v), v, tolerance=1e-6, **INTERPRETED)
