"""Each method, in a loop, gives the generator's own draws and leaves it in its own state."""

import linecache
import os
import pickle
import random
import re
import warnings
from pathlib import Path

import numpy as np
import pytest
from fuzz.statements import templates

import treadle as td
from treadle.graph.draws import OWN_FUNCTIONS, numpy_routine
from treadle.tracing.draws import distributions

# `x` is a float from 0.2 to 2.6, `n` an int from 0 to 8, and `v` three floats, all from data.
NUMPY = templates("""
    random() | random(n) | random((2, 3)) | random(()) | standard_normal() | standard_normal(3)
    normal(x, 2) | normal(v, x) | normal(size=(2, 3), loc=v) | normal(0, x - 1) | normal([0, 9], x)
    uniform(-1, x) | uniform(v, 9, 3) | uniform(1, x) | uniform(0, x * np.inf) | lognormal(x, 0.5)
    lognormal(v) | exponential(x) | standard_exponential(2) | gamma(x, 2) | gamma(v) | gamma(n)
    standard_gamma(x, 2) | beta(x, 0.5) | beta(v, 2) | beta(x / 1e4, 1e-4) | beta(x - 1, 1)
    chisquare(x) | f(x, 3) | standard_t(x, 2) | standard_cauchy() | laplace(x, v) | gumbel(1, x)
    logistic(x, 2) | rayleigh(x) | weibull(n) | pareto(x) | power(x) | triangular(0, x, 2)
    vonmises(x, v) | wald(x, 2) | noncentral_chisquare(x, 2) | noncentral_f(3, 4, x) | poisson(v)
    poisson(x * 30) | poisson(x - 1) | binomial(n, x / 3) | binomial(n * 100, v / 9)
    binomial(9, x) | negative_binomial(x, 0.3) | geometric(x / 3) | zipf(1 + x) | logseries(x / 3)
    hypergeometric(9, 5, n + 1) | choice(n + 1) | choice(n) | choice(v) | choice(v, (2, 2))
    choice(3, p=v / v.sum()) | choice(v, n, p=[0.2, 0.3, 0.5]) | choice(3, p=v)
    choice(9, n, replace=False) | choice(v, n, False) | choice(10_001, 198 + n, False)
    choice(4, 3, False, [0.7, 0.2, 0.05, 0.05]) | choice([-1, 1]) | choice(['a', 'b']) == 'a'
    permutation(n) | permutation(v) | permutation(np.outer(v, [1, 2])) | shuffle(v)
    shuffle(v[1:]) | shuffle(table) | shuffle(items) | multinomial(n, v / v.sum())
    multinomial(50, [0.5, 0, 0.5], 2)
""")
# These add or multiply in an order of their own.
CLOSE = templates("""
    dirichlet(v) | dirichlet(v / 99, 2) | multivariate_normal(v, np.outer(v, v) + np.diag(v))
    multivariate_normal([0, x], [[2, 0.5], [0.5, 1]], (n, 2))
""")
GENERATOR = templates("""
    integers(n) | integers(-5, n, 3) | integers(n, endpoint=True) | integers(2**40 + n, dtype=int)
    integers([1, 2], n + 3) | integers(n + 1, size=5, dtype=np.int8) | integers(2**63)
    integers(2**64, dtype=np.uint64) | integers(0, 2**31 + n, dtype=np.int32) | integers(n, size=0)
    integers(2, dtype=bool) | random(2, np.float32) | random(dtype='float32') | random(out=v)
    standard_normal(3, np.float32) | standard_gamma(x, 2, np.float32) | choice(table, 2, axis=1)
    standard_exponential(2, method='inv') | choice(9, n, False, shuffle=False) | permuted(table)
    permuted(table, axis=0) | shuffle(table, axis=1) | multinomial([n, 3], v / v.sum())
""")
LEGACY = templates("""
    rand() | rand(2, n) | randn() | randn(3) | random_sample(2) | randint(n) | randint(-5, n, 3)
    randint(2**40 + n) | randint(n + 1, size=5, dtype=np.uint8) | permutation(np.int64(n))
""")
PYTHON = templates("""
    random() | uniform(1, x) | uniform(np.float32(x), 2) | randint(1, n) | randrange(n)
    randrange(9, n, -2) | randrange(2**40 + n) | getrandbits(n) | getrandbits(64) | choice(v)
    choice([1, 2.5]) | choice('ab') == 'a' | choice(range(n)) | choice([(0, 1), (1, 0)])
    shuffle(items) | shuffle(v) | sample(items, 2) | sample(range(n * 20), n) | sample(items, n)
    sample(items, 4, counts=[2, 3, 1]) | choices(items, k=n) | choices(items, v, k=2)
    choices(v, cum_weights=[1, 2, 5]) | gauss(x, 2) | normalvariate(1, x) | lognormvariate(x, 1)
    expovariate(n) | triangular(0, 3, x) | triangular() | gammavariate(x, 2) | gammavariate(n, 1)
    betavariate(x, 0.5) | paretovariate(x) | weibullvariate(2, x) | vonmisesvariate(x, 2)
""")
CASES = [
    *((np.random.default_rng, call) for call in NUMPY + CLOSE + GENERATOR),
    *((np.random.RandomState, call) for call in NUMPY + CLOSE + LEGACY),
    *((random.Random, call) for call in PYTHON),
]
TEXT = """\
import numpy as np
def f(rng, xs, ns, v, table, items):
    last = None
    for x, n in zip(xs, ns):
        x, n = float(x), int(n)
        last = rng.{}
    return last, v, table, items
"""
EVERYWHERE = bool(os.environ.get("TREADLE_TEST_ALL"))


def _function(call):
    text, space, name = TEXT.format(call), {"__name__": "__main__"}, f"<rng.{call}>"
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
    exec(compile(text, name, "exec"), space)
    return space["f"]


def _outcomes(function, rng):
    data = np.random.default_rng(1)
    for length in (1, 1, 1, 1, 1, 3, 12, 3):
        xs, ns = data.uniform(0.2, 2.6, length), data.integers(9, size=length)
        given = data.uniform(0.2, 2.6, 3), np.arange(12.0).reshape(3, 4), [1.5, 2.5, 3.5]
        try:
            yield function(rng, xs, ns, *given)
        except (ValueError, ArithmeticError, IndexError) as error:
            yield next(x for x in type(error).__mro__ if x.__module__ == "builtins").__name__
        yield pickle.dumps(rng.getstate() if isinstance(rng, random.Random) else rng)


def _compare(got, want, tolerance):
    assert type(got) is type(want), (got, want)
    if isinstance(want, list | tuple):
        for a, b in zip(got, want, strict=True):
            _compare(a, b, tolerance)
    elif tolerance and isinstance(want, np.ndarray):
        np.testing.assert_allclose(got, want, tolerance, tolerance, strict=True)
    elif isinstance(want, bytes):
        assert got == want, "the generator is left in another state"
    else:
        np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("make", "call"),
    CASES if EVERYWHERE else CASES[::4],
    ids=lambda x: getattr(x, "__name__", x),
)
def test_a_method_draws_as_in_python(make, call, backend):
    if backend == "reference" and "10_001" in call:
        pytest.skip("a shuffle of so many takes the interpreter too long")
    function = _function(call)
    with warnings.catch_warnings(action="ignore"):
        got = list(_outcomes(td.jit(function, backend=backend), make(7)))
        _compare(got, list(_outcomes(function, make(7))), 1e-12 * (call in CLOSE))


# Each takes every branch of its algorithm, in so many draws. A rare one may change with NumPy.
LONG = templates("""
    binomial([[9], [70], [500], [10**5]], [0, 0.02, 0.45, 0.9, 1], (20_000, 4, 5))
    multinomial(900, [0.3, 0, 0.4, 0.3, 0, 0], 20_000) | multinomial(2, [0.5, 0.3, 0.1, 0.1], 99)
    poisson([0.5, 40], (5000, 2)) | geometric([0.01, 0.6], (5000, 2))
""")


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState])
@pytest.mark.parametrize("call", LONG)
def test_many_counts_are_numpys(make, call):
    function, given = _function(call), (np.ones(2), np.ones(2), 0, 0, 0)
    ours, theirs = make(3), make(3)
    _compare(td.jit(function)(ours, *given)[0], function(theirs, *given)[0], 0)
    assert ours.random() == theirs.random()


def test_numpy_exports_every_routine_that_a_draw_calls():
    """What it exports differs between releases, and between Linux and Windows."""
    text = "".join(path.read_text() for path in Path(distributions.__file__).parent.glob("*.py"))
    names = set(re.findall(r'\b(?:draw|routine)\("(\w+)"', text)) - {"read", "write"}
    assert {"beta", "interval", "geometric_search"} <= names
    for name in ("normal", "exponential", "gamma", "uniform"):
        names |= {f"standard_{name}", f"standard_{name}_f"}
    names |= {"standard_normal_fill", "standard_exponential_fill"}
    assert all(numpy_routine(f"random_{name}") for name in names - OWN_FUNCTIONS.keys())
