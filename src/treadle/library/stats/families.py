"""Each distribution in its standard form, as formulas of a point and the shape parameters.

They need to hold only inside the support. Where SciPy's logarithm is that of a density that has
underflowed, so is the one here.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from treadle.graph import formula as f
from treadle.graph.formula import Term, exp, expm1, lgamma, log, log1p, where
from treadle.library.nn.activations import log1p_exp, logistic
from treadle.library.special import formulas
from treadle.library.special.beta import (
    binomial,
    fisher,
    incomplete_beta,
    log_student,
    stdtr,
    together,
)
from treadle.library.special.formulas import INF, betaln, log_ndtr, ndtr, ndtri
from treadle.library.stats.inverses import Formula, Pair, positive_quantile, unit_quantile

_LOG_2, _LOG_PI = math.log(2), math.log(math.pi)


def _all_positive(*shapes: Term) -> Term:
    return functools.reduce(operator.and_, [x > 0 for x in shapes])


@dataclass(frozen=True)
class Family:
    log_density: Formula
    tails: Pair  # The CDF and its complement.
    support: Callable[..., tuple[Any, Any]] = lambda *_: (-INF, INF)
    quantile: Formula | None = None  # It takes the probability of each tail.
    log_tails: Pair | None = None  # These two are for where the plain way would lose digits.
    density: Formula | None = None
    valid: Formula = _all_positive
    is_open: bool = False  # The density is zero at the ends of the support.


def _from_zero(*_: Term) -> tuple[float, float]:
    return 0, INF


def _unit(*_: Term) -> tuple[float, float]:
    return 0, 1


def _xlogy(x: Term, y: Term) -> Term:
    return formulas.times_log(x, y, log, 1)


def _xlog1py(x: Term, y: Term) -> Term:
    return formulas.times_log(x, y, log1p, 0)


def log_of(p: Term, rest: Term) -> Term:
    """The logarithm of a probability, given its complement too."""
    return where(p < 0.5, log(p), log1p(-rest))


def _symmetric(function: Formula) -> Pair:
    return lambda x, *shapes: (function(x, *shapes), function(-x, *shapes))


def _mirrored(lower: Formula) -> Formula:
    """The quantile of a symmetric distribution, from that of its lower half."""
    return lambda p, q: where(p <= q, p.like(1), -1) * lower(where(p <= q, p, q))


def _by_hazard(log_density: Formula, hazard: Formula, inverse: Formula, **more: Any) -> Family:
    """A distribution whose upper tail is `exp(-hazard)`."""

    def tails(*given: Term) -> tuple[Term, Term]:
        return -expm1(-hazard(*given)), exp(-hazard(*given))

    def log_tails(*given: Term) -> tuple[Term, Term]:
        return log_of(*tails(*given)), -hazard(*given)

    def quantile(p: Term, q: Term, *shapes: Term) -> Term:
        return inverse(-log_of(q, p), *shapes)

    return Family(log_density, tails, _from_zero, quantile, log_tails, **more)


def _by_search(log_density: Formula, tails: Pair, **more: Any) -> Family:
    """A distribution of the positive numbers, with no formula for its quantile."""
    return Family(log_density, tails, _from_zero, positive_quantile(tails, log_density), **more)


def _student_quantile(p: Term, q: Term, df: Term) -> Term:
    """From that of its magnitude. Near zero it is a series, which has a slope there."""
    n, tail = where(df.eq(INF), 1, df), 2 * where(p <= q, p, q)

    def tails(x: Term, n: Term) -> tuple[Term, Term]:
        ratio = x * x / n
        return incomplete_beta(n.like(0.5), 0.5 * n, 1 / (1 + 1 / ratio), 1 / (1 + ratio))

    z = (p - q) * 0.5 * exp(-log_student(n.like(0), n))
    is_near = z * z * (n + 1) < 1e-7 * n
    tail = where(is_near, 0.5, tail)
    size = positive_quantile(tails, lambda x, n: log_student(x, n) + _LOG_2)(1 - tail, tail, n)
    found = where(is_near, z + z * z * z * ((n + 1) / (6 * n)), where(p <= q, -size, size))
    return where(df.eq(INF), _mirrored(ndtri)(p, q), found)


def _truncated_quantile(p: Term, q: Term, a: Term, b: Term) -> Term:
    """The normal's, of a mixture of the ends' tails. It takes logarithms, as those may be tiny."""

    def mixed(p: Term, q: Term, *ends: Term) -> Term:
        first, second = (log_ndtr(f.minimum(f.maximum(x, -1e50), 1e50)) for x in ends)
        return second + log(q * exp(first - second) + p)

    lower, upper = mixed(p, q, a, b), mixed(q, p, -b, -a)
    goal = where(lower <= upper, lower, upper)
    deep = f.minimum(goal, -600)
    x = -f.sqrt(-2 * deep - log(-4 * math.pi * deep))
    x = where(goal > -600, ndtri(exp(f.maximum(goal, -600))), x)
    for _ in range(2):
        x = x - (log_ndtr(x) - goal) * exp(log_ndtr(x) - _log_normal(x))
    return where(lower <= upper, x, -x)


def _gamma_tails(x: Term, a: Term) -> tuple[Term, Term]:
    return formulas.incomplete_gamma(*together(a, x))


def _log_gamma(x: Term, a: Term) -> Term:
    return _xlogy(a - 1, x) - x - lgamma(a)


def _log_normal(x: Term) -> Term:
    return -0.5 * (x * x) - 0.5 * math.log(2 * math.pi)


def _log_cauchy(x: Term) -> Term:
    is_near = abs(x) < 1
    far = where(is_near, 1, abs(x))
    small = where(is_near, x, 1 / far)
    return -_LOG_PI - (2 * log(far) + log1p(small * small))


def _log_f(x: Term, n: Term, m: Term) -> Term:
    rest = 0.5 * (n + m) * log(m + n * x) + betaln(0.5 * n, 0.5 * m)
    return 0.5 * m * log(m) + 0.5 * n * log(n) + _xlogy(0.5 * n - 1, x) - rest


def _log_mass(a: Term, b: Term) -> Term:
    """Of the normal distribution, between two points."""
    low, high = where(a > 0, -b, a), where(a > 0, -a, b)
    below = where(low.eq(-INF), -INF, log_ndtr(where(low.eq(-INF), 0, low)))
    top = log_ndtr(where(high > 0, 0, high))
    in_a_tail = top + log(-expm1(where(high > 0, -1, below - top)))
    return where(high > 0, log1p(-ndtr(low) - ndtr(-high)), in_a_tail)


def _truncated_logs(x: Term, a: Term, b: Term) -> tuple[Term, Term]:
    lower, upper = (_log_mass(*ends) - _log_mass(a, b) for ends in ((a, x), (x, b)))
    first, second = (
        where(p > -0.1, log1p(-exp(q)), p) for p, q in ((lower, upper), (upper, lower))
    )
    return first, second


def _gumbel_tails(x: Term) -> tuple[Term, Term]:
    return exp(-exp(-x)), -expm1(-exp(-x))


def _gumbel_logs(x: Term) -> tuple[Term, Term]:
    return -exp(-x), log_of(*_gumbel_tails(x)[::-1])


def _pareto_density(x: Term, b: Term) -> Term:
    return b * f.power(x, -b - 1)


def _laplace_cdf(x: Term) -> Term:
    half = 0.5 * exp(where(x > 0, -x, x))
    return where(x > 0, 1 - half, half)


CONTINUOUS = {
    "beta": Family(
        lambda x, a, b: _xlog1py(b - 1, -x) + _xlogy(a - 1, x) - betaln(a, b),
        lambda x, a, b: incomplete_beta(a, b, x, 1 - x),
        _unit,
        unit_quantile(
            lambda x, y, a, b: incomplete_beta(a, b, x, y),
            lambda x, y, a, b: a * log(x) + b * log(y) - betaln(a, b),
        ),
    ),
    "cauchy": Family(
        _log_cauchy,
        _symmetric(lambda x: f.atan2(1, -x) / math.pi),
        quantile=_mirrored(
            lambda p: where(p < 0.25, -1 / f.tan(math.pi * p), f.tan(math.pi * (p - 0.5)))
        ),
        density=lambda x: 1 / math.pi / (1 + x * x),
    ),
    "chi": _by_search(
        lambda x, k: _LOG_2 * (1 - 0.5 * k) - lgamma(0.5 * k) + _xlogy(k - 1, x) - 0.5 * (x * x),
        lambda x, k: _gamma_tails(0.5 * (x * x), 0.5 * k),
    ),
    "chi2": _by_search(
        lambda x, k: _log_gamma(0.5 * x, 0.5 * k) - _LOG_2,
        lambda x, k: _gamma_tails(0.5 * x, 0.5 * k),
    ),
    "expon": _by_hazard(lambda x: -x, lambda x: x, lambda h: h),
    "f": _by_search(_log_f, lambda x, n, m: fisher(n, m, x)),
    "gamma": _by_search(_log_gamma, _gamma_tails),
    "gumbel_l": Family(
        lambda x: x - exp(x),
        lambda x: _gumbel_tails(-x)[::-1],
        quantile=lambda p, q: log(-log_of(q, p)),
        log_tails=lambda x: _gumbel_logs(-x)[::-1],
    ),
    "gumbel_r": Family(
        lambda x: -x - exp(-x),
        _gumbel_tails,
        quantile=lambda p, q: -log(-log_of(p, q)),
        log_tails=_gumbel_logs,
    ),
    "halfcauchy": Family(
        lambda x: math.log(2 / math.pi) - log1p(x * x),
        lambda x: (2 / math.pi * f.atan2(x, 1), 2 / math.pi * f.atan2(1, x)),
        _from_zero,
        lambda p, q: where(p <= q, f.tan(math.pi / 2 * p), 1 / f.tan(math.pi / 2 * q)),
    ),
    "halfnorm": Family(
        lambda x: _log_normal(x) + _LOG_2,
        lambda x: (f.erf(x * math.sqrt(0.5)), 2 * ndtr(-x)),
        _from_zero,
        lambda p, q: math.sqrt(2) * where(p <= q, formulas.erfinv(p), formulas.erfcinv(q)),
    ),
    "invgamma": _by_search(
        lambda x, a: -(a + 1) * log(x) - lgamma(a) - 1 / x,
        lambda x, a: _gamma_tails(1 / x, a)[::-1],
        is_open=True,
    ),
    "laplace": Family(
        lambda x: log(0.5 * exp(-abs(x))),
        _symmetric(_laplace_cdf),
        quantile=_mirrored(lambda p: log(2 * p)),
        density=lambda x: 0.5 * exp(-abs(x)),
    ),
    "logistic": Family(
        lambda x: -log1p_exp(x) - log1p_exp(-x),
        _symmetric(logistic),
        quantile=_mirrored(formulas.logit),
        log_tails=_symmetric(lambda x: -log1p_exp(-x)),
    ),
    "lognorm": Family(
        lambda x, s: _log_normal(log(x) / s) - log(s * x),
        lambda x, s: _symmetric(ndtr)(log(x) / s),
        _from_zero,
        lambda p, q, s: exp(s * _mirrored(ndtri)(p, q)),
        lambda x, s: _symmetric(log_ndtr)(log(x) / s),
        is_open=True,
    ),
    "norm": Family(
        _log_normal,
        _symmetric(ndtr),
        quantile=_mirrored(ndtri),
        log_tails=_symmetric(log_ndtr),
        density=lambda x: exp(-0.5 * (x * x)) / math.sqrt(2 * math.pi),
    ),
    "pareto": Family(
        lambda x, b: log(_pareto_density(x, b)),
        lambda x, b: (-expm1(-b * log(x)), f.power(x, -b)),
        lambda b: (1, INF),
        lambda p, q, b: f.power(q, -1 / b),
        density=_pareto_density,
    ),
    "rayleigh": _by_hazard(
        lambda x: log(x) - 0.5 * (x * x),
        lambda x: 0.5 * (x * x),
        lambda h: f.sqrt(2 * h),
        is_open=True,
    ),
    "t": Family(log_student, _symmetric(lambda x, df: stdtr(df, x)), quantile=_student_quantile),
    "truncnorm": Family(
        lambda x, a, b: _log_normal(x) - _log_mass(a, b),
        lambda *given: (exp(_truncated_logs(*given)[0]), exp(_truncated_logs(*given)[1])),
        lambda a, b: (a, b),
        _truncated_quantile,
        log_tails=_truncated_logs,
        valid=operator.lt,
    ),
    "uniform": Family(lambda x: x.like(0), lambda x: (x, 1 - x), _unit, lambda p, q: p),
    "weibull_min": _by_hazard(
        lambda x, c: log(c) + _xlogy(c - 1, x) - f.power(x, c),
        f.power,
        lambda h, c: f.power(h, 1 / c),
        density=lambda x, c: c * f.power(x, c - 1) * exp(-f.power(x, c)),
    ),
}


def _is_whole(x: Term) -> Term:
    return f.floor(x).eq(x)


def _is_probability(p: Term) -> Term:
    return (p >= 0) & (p <= 1)


def _log_binomial(k: Term, n: Term, p: Term) -> Term:
    ways = lgamma(n + 1) - (lgamma(k + 1) + lgamma(n - k + 1))
    return ways + _xlogy(k, p) + _xlog1py(n - k, -p)


def _log_negative_binomial(k: Term, n: Term, p: Term) -> Term:
    return lgamma(n + k) - lgamma(k + 1) - lgamma(n) + n * log(p) + _xlog1py(k, -p)


DISCRETE = {
    "bernoulli": Family(
        lambda k, p: _xlogy(k, p) + _xlog1py(1 - k, -p),
        lambda k, p: (1 - p, p),
        _unit,
        density=lambda k, p: where(k.eq(0), 1 - p, p),
        valid=_is_probability,
    ),
    "binom": Family(
        _log_binomial,
        lambda k, n, p: incomplete_beta(n - k, k + 1, 1 - p, p),
        lambda n, p: (0, n),
        density=lambda k, n, p: binomial(k, n - k, p, 1 - p),
        valid=lambda n, p: (n >= 0) & _is_whole(n) & _is_probability(p),
    ),
    "geom": Family(
        lambda k, p: _xlog1py(k - 1, -p) + log(p),
        lambda k, p: (-expm1(k * log1p(-p)), exp(k * log1p(-p))),
        lambda p: (1, INF),
        log_tails=lambda k, p: (log(-expm1(k * log1p(-p))), k * log1p(-p)),
        density=lambda k, p: f.power(1 - p, k - 1) * p,
        valid=lambda p: (p > 0) & (p <= 1),
    ),
    "nbinom": Family(
        _log_negative_binomial,
        lambda k, n, p: incomplete_beta(n, k + 1, p, 1 - p),
        _from_zero,
        density=lambda k, n, p: n / (n + k) * binomial(n, k, p, 1 - p),
        valid=lambda n, p: (n > 0) & (p > 0) & (p <= 1),
    ),
    "poisson": Family(
        lambda k, mu: _xlogy(k, mu) - lgamma(k + 1) - mu,
        lambda k, mu: _gamma_tails(mu, k + 1)[::-1],
        _from_zero,
        density=formulas.poisson,
        valid=lambda mu: mu >= 0,
    ),
    "randint": Family(
        lambda k, low, high: -log(high - low),
        lambda k, low, high: ((k - low + 1) / (high - low), (high - k - 1) / (high - low)),
        lambda low, high: (low, high - 1),
        density=lambda k, low, high: 1 / (high - low),
        valid=lambda low, high: (high > low) & _is_whole(low) & _is_whole(high),
    ),
}
