"""The density of `scipy.stats.multivariate_normal`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import stats

from treadle.graph import formula as f
from treadle.graph.dtypes import FLOAT64
from treadle.graph.formula import Term
from treadle.library.arguments import as_array, refuse
from treadle.library.linalg import primitives as p
from treadle.library.linalg.matrices import all_finite, branch, demand, diagonal, eye, identity
from treadle.library.objects.base import Model, fixed, read
from treadle.tracing.dispatch import DECLINED, FUNCTIONS
from treadle.tracing.operands import conform, require, value_of
from treadle.tracing.tracer import wrap
from treadle.transforms.custom import stop_gradient

_NEGLIGIBLE = 1e6 * float(np.finfo(FLOAT64).eps)  # SciPy takes a smaller eigenvalue for zero.


def _factors(cov: Term, allow_singular: bool) -> list[Any]:
    """A matrix that whitens, and the logarithm of the density at the mean.

    If `allow_singular`, there follow a basis of the null space, and the distance from the support
    at which the density ends.
    """
    require(all_finite(cov).value, ValueError, "array must not contain infs or NaNs")
    (values,) = p.eigh(Term(stop_gradient(cov.value)), lower=True, vectors=False)
    least = _NEGLIGIBLE * abs(values).reduce("maximum", 0)
    require((values >= -least).value, ValueError, "the covariance must be positive semidefinite")
    kept = values > least

    def regular() -> list[Term]:  # Unlike eigenvectors, this factor has a derivative at ties.
        (factor,) = p.cholesky(cov)
        (inverse,) = p.solve_triangular(factor, identity(cov), lower=True, unit=False)
        return [inverse.mT, 2 * f.log(diagonal(factor)).reduce("add", 0), cov.like(0)]

    def singular() -> list[Term]:
        spectrum, vectors = p.eigh(cov, lower=True, vectors=True)
        spectrum = f.where(kept, spectrum, 1)
        whiten = f.where(kept, vectors, 0) / f.sqrt(spectrum)
        null = f.where(kept, 0, Term(stop_gradient(vectors.value)))
        return [whiten, f.log(spectrum).reduce("add", 0), null]

    if not allow_singular:
        demand(kept, "the covariance must be positive definite, unless allow_singular is true")
    whiten, log_det, null = branch(kept, regular, singular) if allow_singular else regular()
    peak = -0.5 * (kept.cast(FLOAT64).reduce("add", 0) * math.log(2 * math.pi) + log_det)
    reach = f.where(kept.reduce("bit_and", 0), math.inf, 1e3 * least)
    return [wrap(x.value) for x in (whiten, peak, null, reach)[: 4 if allow_singular else 2]]


def _parameters(mean: Any, cov: Any) -> tuple[Any, Term]:
    cov = as_array(1.0 if cov is None else cov, FLOAT64)
    if mean is None:
        mean = FUNCTIONS[np.zeros](cov.shape[0] if cov.ndim > 1 else 1)
    mean = as_array(mean, FLOAT64)
    if mean.ndim != 1 and mean.size == 1:
        mean = mean.reshape(1)
    if mean.ndim != 1 or cov.ndim > 2:
        refuse("the mean must be a vector, and the covariance have two axes at most", ValueError)
    (n,) = mean.dims
    matrix = Term(conform(cov.value, (n,) * cov.ndim, "the covariance must fit the mean"))
    return mean, matrix if cov.ndim == 2 else f.where(eye(n, n, FLOAT64).eq(1), matrix, 0)


def _log_density(x: Any, mean: Any, whiten: Any, peak: Any, *support: Any) -> Any:
    x = as_array(x, FLOAT64)
    if x.ndim < 2:
        x = x.reshape(-1, 1) if not x.ndim or mean.size == 1 else x[None]
    gap = x - mean
    found = peak - 0.5 * np.square(gap @ whiten).sum(-1)
    if support:
        null, reach = support
        away = np.linalg.norm(wrap(stop_gradient(value_of(gap @ null))), axis=-1)
        found = np.where((away < reach) | (reach == math.inf), found, -math.inf)
    found = found.squeeze()
    return found if found.ndim else found[()]


class Normal(Model):
    what = "a distribution"

    def __init__(self, mean: Any, cov: Any, allow_singular: bool, factors: Any) -> None:
        vars(self).update(mean=mean, cov=cov, allow_singular=allow_singular, factors=factors)

    def __reaches__(self) -> tuple[Any, ...]:
        return self.mean, self.cov, self.allow_singular, self.factors

    def __finished__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return stats.multivariate_normal, self.__reaches__()[:3]

    def __stands_for__(self) -> Any:
        return stats.multivariate_normal()

    def logpdf(self, x: Any) -> Any:
        return _log_density(x, self.mean, *self.factors)

    def pdf(self, x: Any) -> Any:
        return np.exp(self.logpdf(x))


def _freeze(
    _: Any, /, mean: Any = None, cov: Any = 1, allow_singular: Any = False, **options: Any
) -> Any:
    if isinstance(cov, stats.Covariance) or any(x is not None for x in options.values()):
        return DECLINED
    mean, matrix = _parameters(mean, cov)
    factors = tuple(_factors(matrix, bool(allow_singular)))
    return Normal(mean, wrap(matrix.value), bool(allow_singular), factors)


def _with_covariance(mean: Any, cov: Any) -> Normal:
    """For a `Covariance`, which holds its factors."""
    if fixed(cov, "bool({0}.rank < {0}.shape[-1])"):
        normal: Normal = _freeze(None, mean, read(cov, "{}.covariance"), True)
        return normal
    whiten = as_array(read(cov, "{0}.whiten(np.eye({0}.shape[-1]))"))
    peak = -0.5 * (whiten.shape[0] * math.log(2 * math.pi) + read(cov, "float({}.log_pdet)"))
    mean = np.broadcast_to(as_array(0 if mean is None else mean, FLOAT64), whiten.shape[:1])
    return Normal(mean, cov, False, (whiten, peak))


def _call(
    name: str, _: Any, /, x: Any, mean: Any = None, cov: Any = 1, allow_singular: Any = False
) -> Any:
    if isinstance(cov, stats.Covariance):
        return getattr(_with_covariance(mean, cov), name)(x)
    return getattr(_freeze(None, mean, cov, allow_singular), name)(x)


def _of_frozen(name: str, frozen: Any, /, x: Any) -> Any:
    return getattr(_with_covariance(frozen.mean, frozen.cov_object), name)(x)


def register() -> None:
    cls, frozen = type(stats.multivariate_normal), type(stats.multivariate_normal())
    FUNCTIONS[cls, "__call__"] = _freeze
    for name in ("pdf", "logpdf"):
        FUNCTIONS[cls, name] = functools.partial(_call, name)
        FUNCTIONS[frozen, name] = functools.partial(_of_frozen, name)
