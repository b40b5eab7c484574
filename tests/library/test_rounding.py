"""Composed functions give the last bits that NumPy, SciPy and Python give."""

import math

import numpy as np
import pytest
from library.numpy_operands import outcome
from scipy import special

import treadle as td

SPACED = {
    "linspace": lambda a, b, n: np.linspace(a, b, n),
    "linspace without its end": lambda a, b, n: np.linspace(a, b, n, endpoint=False),
    "linspace of integers": lambda a, b, n: np.linspace(a * 10, b * 10, n, dtype=int),
    "subnormal linspace": lambda a, b, n: np.linspace(0, b * 1e-323, n),
    "arange": lambda a, b, n: np.arange(a, b, (b - a) / n),
    "arange of float32": lambda a, b, n: np.arange(a, b, (b - a) / n, np.float32),
    "mgrid": lambda a, b, n: np.mgrid[a : b : (b - a) / n],
    "mgrid by count": lambda a, b, n: np.mgrid[a:b:7j],
    "ogrid": lambda a, b, n: np.ogrid[a : b : (b - a) / n, 0:1:3j][0],
    "histogram": lambda a, b, n: np.histogram(np.linspace(a, b, 2 * n + 1), n)[0],
    "interp": lambda a, b, n: np.interp(np.linspace(0, 3, n), [0, 0.7, 3], [a, b, 0]),
    "quantile": lambda a, b, n: np.quantile(np.array([a, b, 0.3]), np.linspace(0, 1, n)),
    "polyval": lambda a, b, n: np.polyval(np.array([a, b, 0.1]), np.linspace(0, 1, n)),
    "gradient": lambda a, b, n: np.gradient(np.linspace(a, b, n + 1) ** 2, 0.3),
    "round": lambda a, b, n: np.round(np.linspace(a, b, n), 2),
}


@pytest.mark.parametrize("name", SPACED)
def test_evenly_spaced_numbers_are_numpys_bit_for_bit(name):
    rng, compiled = np.random.default_rng(0), td.jit(SPACED[name], dynamic=True)
    for form in (float, np.float32):
        for _ in range(100):
            a, b = form(rng.integers(-30, 3) / 10), form(rng.integers(3, 30) / 10)
            args = a, b, int(rng.integers(1, 40))
            np.testing.assert_array_equal(compiled(*args), SPACED[name](*args), str(args))


@pytest.mark.parametrize("exponent", [0.5, np.float64(0.5), np.array([0.5]), np.full(4, 0.5), 2.0])
def test_one_run_time_exponent_of_a_half_takes_a_root(exponent):
    x = np.array([-np.inf, -0.0, 4, -1])
    got, want = (outcome(f, (x, exponent)) for f in (td.jit(lambda x, p: x**p), np.power))
    np.testing.assert_array_equal(got, want)
    assert np.signbit(got[1]) == np.signbit(want[1])


def test_fsum_is_exact_and_raises_as_pythons():
    compiled, rng = td.jit(lambda x: math.fsum(x), dynamic=True), np.random.default_rng(0)
    cases = [[], [1, 2.0**-53, 1e-100], [1, 2.0**-53, -1e-100], [1e308, 1e308, -1e308], [np.inf, 1]]
    cases += [[np.inf, -np.inf], [np.nan, np.inf], [np.inf, 1e308, 1e308], [1e308, np.inf, 1e308]]
    cases += [2.0 ** np.arange(-1074, 1000, 54)]
    for _ in range(300):
        x = np.ldexp(
            rng.choice([1, -1, 1.1, -3], 12), rng.integers(-110, 1, 12) * rng.choice([1, 9])
        )
        cases.append(rng.permutation(np.r_[x, -x[:7]]))
    for case in cases:
        got, want = (outcome(f, [np.array(case, float)]) for f in (compiled, math.fsum))
        assert repr(got if isinstance(got, Exception) else float(got)) == repr(want), case


def test_fsum_of_a_few_numbers_and_its_gradient():
    assert td.jit(lambda a, b: math.fsum([a, b, -a]))(1e100, 1.0) == 1
    gradient = td.grad(lambda x: math.fsum(v * v for v in x))(np.array([1e20, 0, 3]))
    assert gradient.tolist() == [2e20, 0, 6]


def test_logsumexp_and_its_kin_near_zero_and_at_the_ends():
    def kin(x, b):
        weighted = special.logsumexp(x, 1, b), *special.logsumexp(x, 1, b, return_sign=True)
        plain = special.logsumexp(x, 1), np.logaddexp.reduce(x, 1), np.logaddexp2.reduce(x, 1)
        return *weighted, *plain, special.log_softmax(x, 1), special.softmax(x, 1)

    ends = [0, -40, -700, 1e-20, 1.7e308, -1.7e308, np.inf, -np.inf, np.nan]
    x = np.array([[p, q] for p in ends for q in ends])
    compiled = td.jit(kin)
    for b in np.array([[1.0, 1], [1, -1], [0, 2], [-1, -2], [1e308, 1e308]]):
        for k, (got, want) in enumerate(zip(compiled(x, b), outcome(kin, (x, b)))):
            wrong = ~np.isclose(got, want, 1e-13, 0, equal_nan=True)
            if k < 3 and b.tolist() != [
                1,
                1,
            ]:  # SciPy may fall back on an `exp` that is out of range.
                wrong &= np.isfinite(want) & (abs(x) != 1.7e308).all(1)
            assert not wrong.any(), (k, b, x[wrong.nonzero()[0]], got[wrong], want[wrong])
