"""Corners where NumPy's or SciPy's answer depends on the data, or on the order of its steps."""

import ml_dtypes
import numpy as np
import pytest
import scipy.linalg
from helpers import equal
from support import agrees, assert_same, normal

import treadle as td

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def test_eigenvalues_are_real_where_numpys_are():
    def spectra(a):
        return np.linalg.eig(a), np.sort(np.linalg.eigvals(a)).max(), scipy.linalg.eig(a)

    compiled = agrees(spectra, np.array([[2.0, 1], [0.5, 3]]))
    turn = np.array([[0.0, -1], [2, 0.5]])
    assert_same(compiled(turn), spectra(turn))
    assert compiled.compile_count == 1


@pytest.mark.parametrize("cache", [False, True])
def test_vectorize_takes_its_type_from_the_first_element(cache):
    ramp = np.vectorize(lambda x: (0 if x < 0 else x, x > 1), cache=cache)
    compiled = agrees(lambda x: ramp(x), np.array([[-1.0, 2.5], [0.5, 3]]))
    x = np.array([[1.5, -2.5], [0.5, 3]])
    assert_same(compiled(x), ramp(x))


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_powers_of_a_half(backend):
    def powers(x, p):
        forms = (x[0], x[1], x[0, ...], x)
        return [[np.power(y, q), y**q] for y in forms for q in (0.5, p)]

    arrays = [np.array([-np.inf, -0.0], dtype) for dtype in "dfe"]
    results = td.jit(lambda xs, p: [powers(x, p) for x in xs], backend=backend)(arrays, 0.5)
    for x, found in zip(arrays, results):
        for got, want in zip(found, powers(x, 0.5)):
            equal(got, want)


def test_halves():
    x = np.float16([-300, 300, 1])
    agrees(lambda x: (x.var(), x.std(), (x / 8).var(ddof=1)), x, tolerance=2e-3)
    odd = np.array([np.nan, np.inf, 1], ml_dtypes.bfloat16)
    assert td.jit(lambda x: np.nan_to_num(x))(odd).tobytes() == np.nan_to_num(odd).tobytes()


def test_overflows_in_scipys_functions():
    agrees(lambda a: scipy.linalg.expm(a), np.array([[4000.0, 1], [1, 2]]))
    stack = np.array([np.diag([1e200, 1e200, 1e-200]), normal(3, 3), np.diag([1e300, 1e300, 0])])
    agrees(lambda a: scipy.linalg.det(a), stack)


def test_einsum_overflows_only_where_a_term_does():
    def products(a, b, c):
        return np.einsum("ij,jk,k->i", a, b, c)

    agrees(products, np.full((4, 5), 1e-200), np.full((5, 6), 1e200), np.full(6, 1e200))


@pytest.mark.parametrize("differentiate", [td.grad, td.jacfwd])
def test_even_functions_of_a_root_have_a_slope_at_zero(differentiate):
    def waves(x):
        return (np.cos(np.sqrt(x)) + 3 * np.cosh(np.sqrt(x))).sum()

    x = np.array([0, 0.2, 4])
    r = np.sqrt(x[1:])
    assert_same(differentiate(waves)(x), np.r_[1, (3 * np.sinh(r) - np.sin(r)) / (2 * r)])


def test_a_product_of_two_norms_has_no_hessian_at_zero():
    hessian = td.hessian(lambda w: np.linalg.norm(w) * np.linalg.norm(2 * w))
    assert_same(hessian(np.array([1.0, 2])), 4 * np.eye(2))
    with pytest.raises(td.UnsupportedError, match="two norms that are zero"):
        hessian(np.zeros(2))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint64])
@pytest.mark.parametrize("number", [1000, -1, 7])
def test_where_wraps_or_refuses_a_python_int_as_the_installed_numpy_does(number, dtype):
    def choose(x, n):
        return np.where(x > 1, x, n), np.where(x > 1, number, x)

    x = np.arange(4, dtype=dtype)
    try:
        choose(x, number)
    except OverflowError:
        with pytest.raises(OverflowError, match=r"out of bounds for uint|does not fit"):
            td.jit(choose)(x, number)
    else:
        agrees(choose, x, number)
