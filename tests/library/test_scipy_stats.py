"""The distributions of `scipy.stats`, against SciPy and finite differences."""

import subprocess
import sys

import numpy as np
import pytest
from helpers import raises_at
from scipy import special, stats
from support import agrees, assert_same, assert_slopes, normal

import treadle as td
from treadle.library.stats.families import CONTINUOUS, DISCRETE

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

POINTS = np.r_[-40, -3, -0.04, 0, 1e-9, 0.03, 0.3, 0.5, 0.99, 1, 1.5, 2, 7, 30, np.nan]
COUNTS = np.r_[-1, 0, 1, 2, 2.5, 5, 12, 13, 300, np.nan]
CHANCES = np.r_[-0.1, 0, 1e-12, 0.1, 0.5, 0.7, 1 - 1e-4, 1, np.nan]
SHAPES = {
    "truncnorm": [[-1, 2, -np.inf, -5, 1], [2, 9, 0.5, -2, 0]],
    "t": [[0.6, 2, 4.5, 1e7, np.inf, -1]],
    "bernoulli": [[0, 0.3, 1, 2]],
    "geom": [[0.02, 0.3, 1, 0]],
    "binom": [[12, 12, 12, 1000, 0, 2.5], [0, 0.3, 1, 0.29, 0.5, 0.5]],
    "nbinom": [[3, 0.4, 200, 2, 2], [0.3, 0.9, 0.4, 1, 0]],
    "poisson": [[0, 0.2, 4, 310, -1]],
    "randint": [[0, -3, 4], [6, 13, 4]],
}


def shapes_of(name):
    usual = [[0.6, 1, 4.5, 120, -1], [2.5, 1, 0.3, 90, 1]][: getattr(stats, name).numargs]
    return [np.array(x, float)[:, None] for x in SHAPES.get(name, usual)]


def assert_close(got, want, label):
    np.testing.assert_allclose(got, want, 2e-11, 1e-300, strict=True, err_msg=label)


@pytest.mark.parametrize("name", [*CONTINUOUS, *DISCRETE])
def test_every_method_matches(name):
    dist, shapes = getattr(stats, name), shapes_of(name)
    density = "pdf" if name in CONTINUOUS else "pmf"
    methods = [density, f"log{density}", "cdf", "sf", "logcdf", "logsf"]
    methods += ["ppf", "isf"] * (name in CONTINUOUS)
    where = (1.0, 2.0) if name in CONTINUOUS else (1,)
    points = 1 + (2 * POINTS if name in CONTINUOUS else COUNTS)

    def everything(x, q, shapes, where):
        given = (*shapes, *where)
        return [getattr(dist, m)(q if m in ("ppf", "isf") else x, *given) for m in methods]

    found = td.jit(everything, backend="reference")(points, CHANCES, shapes, where)
    for method, got, want in zip(methods, found, everything(points, CHANCES, shapes, where)):
        # SciPy takes some logarithms of a probability that has been rounded to nearly 1.
        is_rounded = (np.abs(got - want) < 1e-15) & method.startswith("log")
        if method == "isf" and name in ("f", "truncnorm"):  # And it starts these from `1 - q`.
            is_rounded = np.isclose(dist.sf(got, *shapes, *where), CHANCES, 1e-12, 0)
        assert_close(np.where(is_rounded, want, got), want, method)


@pytest.mark.parametrize("name", ["norm", "t", "gamma", "beta", "weibull_min", "lognorm"])
def test_slopes_by_points_and_parameters(name):
    dist = getattr(stats, name)

    def loss(x, p):
        frozen = dist(*p[2 : 2 + dist.numargs], loc=p[0], scale=p[1])
        return frozen.logpdf(x[1:]).sum() + frozen.cdf(x).sum()

    start = 0.25 if name in ("norm", "t") else -1.0  # The centre, or outside the support.
    assert_slopes(
        loss,
        np.array([start, 0.4, 1.1, 1.9]),
        np.array([0.25, 2, 3, 2]),
        modes="r",
        backend="reference",
    )


def test_slopes_of_counts():
    def loss(p):
        k = np.arange(5)
        tails = stats.binom.cdf(k, 7, p[0]) + stats.poisson.sf(k, p[1])
        return (tails + stats.nbinom.logpmf(k, p[1], p[0]) + stats.binom.pmf(k, 4, p[0])).sum()

    assert_slopes(loss, np.array([0.3, 2.0]), modes="r", backend="reference")


def test_one_program_serves_every_number_and_size():
    pdf = stats.gamma.pdf

    def price(s, x):
        total = stats.norm.cdf(s) + stats.norm(0, 2).sf(s)
        for y in x:
            total += stats.t(df=4, scale=s).logcdf(y) + pdf(y, a=s) + stats.norm.ppf(s / 4)
        return total

    compiled = agrees(price, 0.5, normal(5), tolerance=1e-12)
    assert_same(compiled(1.5, normal(9)), price(1.5, normal(9)), 1e-12)
    assert compiled.compile_count == 1


@pytest.mark.parametrize("name", ["gamma", "t", "truncnorm"])
def test_slopes_of_quantiles(name):
    dist = getattr(stats, name)
    given = np.array([0.02, 0.5, 0.9]), np.array([0.7, 2.5][: dist.numargs])
    assert_slopes(lambda p, s: dist.ppf(p, *s).sum(), *given, modes="r", backend="reference")


def test_frozen_distributions_from_outside_are_live():
    class Model:
        prior = stats.norm(1.0, scale=2.0)
        noise = stats.multivariate_normal([0, 1], [[2, 0.3], [0.3, 1]])

    def score(model, x):
        return model.prior.logpdf(x) + model.noise.pdf(x) + model.prior.mean()

    model, compiled, x = Model(), td.jit(score), normal(2)
    assert_same(compiled(model, x), score(model, x))
    model.prior, model.noise = stats.norm(3.0, scale=0.5), stats.multivariate_normal([1, 1], 3)
    assert_same(compiled(model, x), score(model, x))
    assert compiled.compile_count == 1
    model.prior = stats.laplace(3.0, scale=0.5)
    assert_same(compiled(model, x), score(model, x))


def test_what_has_no_traced_version_is_left_to_scipy_or_refused():
    def width(s, x):
        return x * stats.poisson.ppf(0.975, s) + stats.norm(s, 2.0).std(), stats.norm(s)

    got, frozen = td.jit(width)(3.0, normal(3))
    assert_same(got, width(3.0, normal(3))[0])
    assert frozen.mean() == 3
    with raises_at(td.TreadleError, "entropy"):
        td.jit(lambda x: stats.norm(x.sum()).entropy())(normal(3))
    with raises_at(TypeError, "gamma", "missing"):
        td.jit(lambda x: stats.gamma.pdf(x))(normal(3))


def test_multivariate_normal():
    mvn = stats.multivariate_normal

    def densities(x, mean, cov):
        spread = [mvn.logpdf(x, mean, c) for c in (cov, cov[0, 0], np.diag(cov))]
        return spread, mvn(mean, cov).pdf(x[0]), mvn.pdf(x[:, 0], 0.5, 2), mvn.logpdf(x, cov=cov)

    root = normal(3, 3)
    cov = root @ root.T + np.eye(3)
    compiled = agrees(densities, normal(4, 3), normal(3), cov, tolerance=1e-12, backend="reference")
    with pytest.raises(np.linalg.LinAlgError, match="positive definite"):
        compiled(normal(4, 3), normal(3), np.ones((3, 3)))
    with pytest.raises(ValueError, match="semidefinite"):
        compiled(normal(4, 3), normal(3), -cov)
    x = np.array([[1.0, 1], [1, 2]])
    singular = agrees(lambda x, c: mvn.logpdf(x, None, c, allow_singular=True), x, np.ones((2, 2)))
    assert_same(singular(x, np.eye(2)), mvn.logpdf(x, None, np.eye(2)))

    def loss(mean, root):  # Its eigenvalues are tied.
        return mvn.logpdf(x, mean, root @ root.T, True).sum()

    assert_slopes(loss, normal(2), 2 * np.eye(2), modes="r", backend="reference")


def test_the_special_functions_behind_them():
    a = np.r_[0, 0.02, 1, 3.5, 400, 2e4, np.inf, -1, np.nan]
    x = np.r_[-1, 0, 1e-8, 0.01, 0.4999, 0.9, 1, 5, np.nan]

    def all_of_them(a, b, x):
        names = ("chdtr", "chdtrc", "pdtr", "pdtrc", "stdtr")
        found = {name: getattr(special, name)(b[1:6], 3 * x) for name in names}
        found |= {name: getattr(special, name)(a, b, x) for name in ("betainc", "betaincc")}
        return found | {k: getattr(special, k)(a[1:5], b[1:5], x) for k in ("fdtr", "fdtrc")}

    given = a[:, None, None], a[:, None], x
    found = td.jit(all_of_them, backend="reference")(*given)
    for name, want in all_of_them(*given).items():
        np.testing.assert_allclose(found[name], want, 1e-9, 1e-300, err_msg=name)


def test_importing_treadle_imports_none_of_them():
    script = "import sys, treadle; assert not {'scipy', 'pandas'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


SUMMARIES = {
    "gmean": lambda x: stats.gmean(x, axis=0),
    "gmean of some": lambda x: stats.gmean(x[x > 1.2]),
    "entropy": stats.entropy,
    "sem": stats.sem,
    "linregress": lambda x: stats.linregress(x[0], x[1]).intercept_stderr,
}


@pytest.mark.parametrize("name", SUMMARIES)
def test_summaries_behind_scipys_handling_of_axes_and_nans(name):
    compiled, x = td.jit(SUMMARIES[name], backend="reference"), np.abs(normal(7, 5)) + 0.5
    x = x.astype(float)
    for given in (x, np.where(x > 2, np.nan, x)):
        np.testing.assert_allclose(compiled(given), SUMMARIES[name](given), 1e-12)


def test_an_array_that_is_cut_at_the_running_lengths_of_others_has_their_sizes():
    def f(a, b):
        parts = np.split(np.concatenate([a, b]) * 2, np.cumsum([len(a), len(b)]))
        assert parts[0].shape == a.shape
        return parts[0] + a, parts[1] + np.ones((3, 1)), parts[2]

    compiled = td.jit(f, dynamic=True, backend="reference")
    for sizes in ((2, 3), (4, 1), (0, 5)):
        assert_same(compiled(*map(np.ones, sizes)), f(*map(np.ones, sizes)))
    assert compiled.compile_count == 1
