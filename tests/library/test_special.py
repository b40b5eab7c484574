"""`scipy.special` under `jit`."""

import subprocess
import sys

import numpy as np
import pytest
from scipy import special
from support import agrees, assert_same, normal

import treadle as td

SIZES = np.r_[
    np.geomspace(1e-300, 1e-3, 12), np.linspace(0.01, 3, 41), 4:25, 26.4, 60.5, 170.2, 1e5 + 0.5
]
LINE = np.r_[SIZES, -SIZES, 1 - 1e-12, 2 - 1e-9, 0.5, 1, -1, 0, np.inf, -np.inf, np.nan]
UNARY = """cbrt digamma entr erf erfc erfcinv erfcx erfinv exp10 exp2 expit expm1 exprel gamma
gammaln gammasgn log1p log_expit log_ndtr loggamma logit ndtr ndtri rgamma"""


def assert_close(got, want, relative, absolute=0):
    tiny = max(np.finfo(want.dtype).tiny, absolute)
    np.testing.assert_allclose(got, want, relative, tiny, strict=True)


@pytest.mark.parametrize("name", UNARY.split())
def test_functions_of_one_number(name):
    function = getattr(special, name)
    wide, narrow = td.jit(lambda x, y: (function(x), function(y)))(LINE, LINE.astype(np.float32))
    noise = 1e-15 if name in ("gammaln", "loggamma") else 0  # SciPy's own, beside 1 and 2.
    assert_close(wide, function(LINE), 2e-13, noise)
    assert_close(narrow, function(LINE.astype(np.float32)), 2e-6)


@pytest.mark.parametrize(
    ("names", "edges"),
    [
        ("xlogy xlog1py rel_entr kl_div huber boxcox boxcox1p", [0, -1, -2.5, np.nan]),
        ("beta betaln binom", [-2.3, np.nan]),
        ("gammainc gammaincc", [0, -1, np.inf, np.nan]),
    ],
)
def test_functions_of_two_numbers(names, edges):
    x = np.r_[1e-3, 0.4, 1, 2, 7.5, 12, 40, 300.2, 5000, edges]
    functions = [getattr(special, name) for name in names.split()]
    results = td.jit(lambda a, b: [function(a, b) for function in functions])(x[:, None], x)
    for got, function in zip(results, functions):
        assert_close(got, function(x[:, None], x), 1e-11)


def test_functions_that_are_not_ufuncs():
    def several(x, n):
        rows = special.softmax(x), special.log_softmax(x, 1), special.logsumexp(x, axis=0)
        return rows, special.softplus(x), special.factorial(n), special.comb(12, n)

    results = agrees(several, normal(3, 4), np.arange(-1, 15))(normal(3, 4), np.arange(-1, 15))
    assert results[2][-1] == 87178291200 and results[3][6] == 792


def test_erf_and_rsqrt():
    x = normal(9, dtype=np.float32)
    assert_same(td.erf(x), special.erf(x))
    assert_same(td.rsqrt(np.array([0, 4])), np.array([np.inf, 0.5]))
    with pytest.raises(td.UnsupportedError, match="erf of complex64"):
        td.jit(lambda x: special.erf(x))(x * 1j)


def test_scipy_is_found_when_it_is_imported_later():
    script = """
import sys, numpy, treadle
assert not {"scipy", "ml_dtypes"} & set(sys.modules)
from scipy.special import expit
assert treadle.jit(lambda x: expit(x), backend="reference")(numpy.zeros(1)) == 0.5
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_counts_and_betas_outside_the_usual_range():
    def outside(n):
        counts = special.comb(n, 1), special.comb(n, 0, repetition=True)
        return counts, special.beta(n - 3, 2), special.beta(3, n - 4), special.betaln(n - 3, 2)

    agrees(outside, np.array([-2.0, -1, 0, 1]), tolerance=1e-12, backend="reference")


@pytest.mark.parametrize(
    ("function", "point"),
    [
        (lambda n: special.binom(n, 2), 5.0),
        (lambda k: special.comb(5, k), 2.0),
        (lambda x: special.rgamma(x), 0.0),
        (lambda x: special.rgamma(x), -3.0),
        (lambda w: special.logsumexp(np.array([1.0, 2]), b=np.array([w, 1])), 0.0),
    ],
)
def test_slopes_at_whole_numbers(function, point):
    slope = (function(point + 1e-6) - function(point - 1e-6)) / 2e-6
    assert td.grad(td.jit(function, backend="reference"))(point) == pytest.approx(slope, 1e-6)
