"""Linear algebra on singular matrices, at the ends of the range, and at LAPACK's limits."""

import os
import subprocess
import sys
import tracemalloc

import mpmath
import numpy as np
import pytest
import scipy.linalg as sl
from numpy import linalg as la
from support import agrees, assert_same, normal

import treadle as td
from treadle.graph import ops
from treadle.graph.build import building
from treadle.graph.effects import lapack_integer

pytestmark = pytest.mark.filterwarnings("ignore")
INTERPRETED = {"backend": "reference"}
SWEEP = bool(os.environ.get("TREADLE_TEST_ALL"))


def singular(n, dtype, count, hermitian=False):
    """Products of small integer matrices, of a rank one or two short of `n`."""
    rng = np.random.default_rng(n)

    def integers(*shape):
        real, imag = rng.integers(-4, 5, (2, *shape))
        return real + 1j * imag if np.dtype(dtype).kind == "c" else real

    for rank in rng.integers(max(n - 2, 0), n, count):
        left = integers(n, rank)
        yield (left @ (left.conj().T if hermitian else integers(rank, n))).astype(dtype)


def raises(function, a):
    try:
        function(a)
    except la.LinAlgError:
        return True
    return False


FAILING = {
    "inv": (lambda a: la.inv(a), False),
    "solve": (lambda a: la.solve(a, a[0] + 1), False),
    "cholesky": (lambda a: la.cholesky(a), True),
    "upper cholesky": (lambda a: la.cholesky(a, upper=True), True),
    "scipy solve": (lambda a: sl.solve(a, a[0] + 1), False),
    "scipy solve, finding symmetry": (lambda a: sl.solve(a, a[0] + 1), True),
    "scipy solve, hermitian": (lambda a: sl.solve(a, a[0] + 1, assume_a="her"), True),
    "scipy solve, definite": (lambda a: sl.solve(a, a[0] + 1, assume_a="pos"), True),
}
EVERY = [(name, n, dtype) for name in FAILING for n in range(1, 8) for dtype in "fdFD"]
SOME = [("inv", 2, "d"), ("solve", 5, "f"), ("inv", 3, "D"), ("cholesky", 4, "d")]
SOME += [(name, 3, "d") for name in list(FAILING)[3:]]


@pytest.mark.parametrize(("name", "n", "dtype"), EVERY if SWEEP else SOME)
def test_singular_matrices_raise_where_lapack_finds_them(name, n, dtype):
    function, hermitian = FAILING[name]
    compiled = td.jit(function)
    for a in singular(n, dtype, 500 if SWEEP else 200, hermitian):
        assert raises(compiled, a) == raises(function, a), a


def test_a_stack_has_numpys_zeros_and_pivots():
    a = np.array([*singular(3, "d", 300), *normal(50, 3, 3)])
    zero, sign, order = td.jit(
        lambda a: (la.det(a) == 0, la.slogdet(a)[0], td.linalg.lu(a, p_indices=True)[0])
    )(a)
    assert_same((zero, sign), (la.det(a) == 0, la.slogdet(a)[0]))
    np.testing.assert_array_equal(order, [sl.lu(x, p_indices=True)[0] for x in a])


@pytest.mark.parametrize("n", [2, 8])
@pytest.mark.parametrize("function", [la.cholesky, la.inv, lambda a: la.solve(a, a[0]), sl.inv])
def test_an_unused_result_still_raises(function, n):
    def tested(a):
        for k in range(len(a)):
            function(a[k])
        return a.sum()

    good = np.stack([np.eye(n)] * 2)
    for compiled in (td.jit(tested), td.jit(td.grad(tested), **INTERPRETED)):
        compiled(good)
        with pytest.raises(la.LinAlgError, match="test_linalg_extremes"):
            compiled(good * [[[1]], [[0]]])


def test_determinants_whose_partial_products_leave_the_range():
    rows = [[200, 200, -200, -200], [-200, -200, 200, 200], [-160, -160, 150, 0], [-310, 300, 0, 1]]
    a = np.array([np.diag(10.0 ** np.array(x)) for x in [*rows, [200] * 4, [-200] * 4]])
    got = td.jit(lambda a: (la.det(a), *la.slogdet(a)))(a)
    np.testing.assert_allclose(got[0], la.det(a), rtol=1e-12)
    np.testing.assert_allclose(got[1:], la.slogdet(a), atol=1e-12)


@pytest.mark.parametrize("n", [2, 8])
def test_subnormal_pivots(n):
    d = np.array([1e-310, *range(1, n)])
    agrees(lambda a, b: (la.solve(a, b), sl.solve_triangular(a, b), la.cholesky(a)), np.diag(d), d)


def test_least_squares_of_subnormal_numbers():
    a = np.array([[1e-310, 0], [0, 2e-310], [1e-310, 0]])
    agrees(lambda a: la.lstsq(a, a[:, 0] + a[:, 1]), a, tolerance=1e-12, **INTERPRETED)


def test_norms_of_halves_overflow_as_numpys_do():
    compiled = td.jit(lambda x: (la.norm(x), la.norm(x, 1)), **INTERPRETED)
    for x in np.float16([[300, 400], [3, 4.1], [1e-4, 1e-4]]):
        assert compiled(x) == (la.norm(x), la.norm(x, 1))


def test_norms_at_the_ends_of_the_range():
    def norms(x):
        matrices = [la.norm(x, ord) for ord in (None, "nuc", 2, 1)]
        return matrices, [la.norm(x[0], ord) for ord in (None, 1, 3, np.inf)], la.cond(x)

    compiled = td.jit(norms, **INTERPRETED)
    for scale in (1e300, 1e150, 1e-150, 1e-300, np.float32(1e25), np.float32(1e-25)):
        x = np.array([[3, -4], [1, 2]], np.result_type(scale)) * scale
        assert_same(compiled(x), norms(x))


EXPONENTS = {
    "a stiff decay": [[-1e17, 0], [1e17, -1]],
    "a decay chain out of order": [[-1, 1e12, 0], [0, -1e12, 1e-3], [0, 0, -1e-3]],
    "a stiff cycle": [[-1e10, 0, 2], [1e10, -1, 0], [0, 1, -2]],
    "a large corner": [[1, 1e17], [0, -1]],
    "all but vanished": [[-600, 1], [2, -601]],
    "a large angle": [[1e9j, 1], [0, -2e9j]],
    "a norm that overflows": [[-1.5e308, 0], [1e308, -1]],
    "a rotation": [[0, 30], [-30, 0]],
}


@pytest.mark.parametrize("name", EXPONENTS)
def test_every_element_of_an_exponential(name):
    a = np.array(EXPONENTS[name]) * 1.0
    with mpmath.workdps(400):
        want = np.array(mpmath.expm(mpmath.matrix(a.tolist())).tolist(), a.dtype)
    np.testing.assert_allclose(td.jit(lambda a: sl.expm(a), **INTERPRETED)(a), want, rtol=5e-13)


def test_an_exponential_that_overflows():
    agrees(lambda a: sl.expm(a), np.array([np.diag([5000.0, 1]), np.zeros((2, 2)), np.eye(2)]))


@pytest.mark.parametrize("shape", [(200_000, 2), (2, 200_000)])
def test_a_thin_matrix_needs_little_workspace(shape):
    a, compiled = normal(*shape), td.jit(lambda a: (la.qr(a), la.svd(a, False)), **INTERPRETED)
    tracemalloc.start()  # It sees the interpreter's arrays, whose sizes are the native ones.
    try:
        got, peak = compiled(a), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_same(got, (la.qr(a), la.svd(a, False)), 1e-10)
    assert peak < 25 * a.nbytes


@pytest.mark.skipif(lapack_integer().itemsize > 4, reason="this LAPACK counts in 64 bits")
def test_a_length_that_lapack_cannot_count():
    compiled = td.jit(lambda x, n: la.qr(np.broadcast_to(x, (n, 1)), "r"))
    assert_same(abs(compiled(np.ones(1), 4)), np.array([[2.0]]))
    with pytest.raises(OverflowError, match=r"(?s)counts only to.*test_linalg_extremes.py"):
        compiled(np.ones(1), 2**32 + 4)


def test_lapacks_integers_are_scipys():
    assert lapack_integer() == sl.lapack.dgetrf(np.eye(2))[1].dtype
    with building(alone=True), pytest.raises(td.UnsupportedError, match="integers are not"):
        ops.lapack("ilaver", [ops.constant(np.zeros(1, np.int16))] * 3, [0])


def test_a_small_solve_does_not_import_scipy_linalg():
    program = (
        "import sys, numpy as np, treadle as td\n"
        "td.jit(np.linalg.inv, backend='reference')(np.diag([1e-308, 1]))\n"
        "assert 'scipy.linalg' not in sys.modules\n"
        "import scipy.linalg\n"
        "assert scipy.linalg.cython_lapack.__pyx_capi__ and scipy.linalg.det(np.eye(2)) == 1"
    )
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)


@pytest.mark.parametrize("dtype", ["d", "D"])
def test_scipys_drivers_give_their_own_vectors(dtype):
    def several(a, b):
        return (
            [sl.eigh(a, driver=driver) for driver in (None, "ev", "evd", "evx")],
            [sl.eigh(a, b, lower=False, driver=driver) for driver in (None, "gv")],
            [sl.eigh(a, metric, subset_by_index=(2, 5)) for metric in (None, b)],
            sl.svd(a, lapack_driver="gesvd"),
            sl.lstsq(a[:, :3], b[0], lapack_driver="gelsy"),
        )

    a = (normal(30, 30) + (1j * normal(30, 30, seed=1) if dtype == "D" else 0)).astype(dtype)
    agrees(several, a, a @ a.conj().T + 30 * np.eye(30), tolerance=1e-9)


def test_the_residual_that_scipy_leaves_empty_is_refused_only_if_used():
    a, b = np.ones((4, 2)), np.arange(4.0)
    agrees(lambda a, b: sl.lstsq(a, b, 1e-9)[0], a, b, **INTERPRETED)
    if np.isnan(sl.lstsq(a, b, 1e-9)[1]).any():  # As it is since SciPy 1.18.
        for given in [(a, b), (a, np.outer(b, b)), (a.T + 0j, b[:2]), (a + np.eye(4, 2), b + 1j)]:
            agrees(lambda a, b: sl.lstsq(a, b, 1e-9)[:3], *given, tolerance=1e-9, **INTERPRETED)
        return
    with pytest.raises(td.UnsupportedError, match="lacks full rank"):
        td.jit(lambda a, b: sl.lstsq(a, b, 1e-9)[1])(a, b)
