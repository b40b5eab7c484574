"""Draws of real numbers."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from treadle.errors import ShapeError, located
from treadle.graph import formula as f
from treadle.graph.dtypes import FLOAT32, FLOAT64, DType, kind, real_of
from treadle.graph.formula import Term
from treadle.graph.sizes import Shape
from treadle.library.linalg import primitives
from treadle.library.random.keys import checked, pair, raw_bits
from treadle.library.registry import compiled
from treadle.library.special import formulas
from treadle.tracing.operands import (
    broadcast_shapes,
    broadcast_to,
    conform,
    describe,
    lift,
    shape_of,
    supported,
    value_of,
)
from treadle.tracing.trace import current
from treadle.tracing.tracer import wrap
from treadle.transforms.custom import stop_gradient


def fraction_bits(dtype: DType) -> int:
    return 7 if dtype.name == "bfloat16" else int(np.finfo(dtype).nmant)


def _float_type(dtype: Any, name: str) -> DType:
    found = supported(FLOAT32 if dtype is None else dtype)
    if kind(found) != "f":
        raise ValueError(located(f"the dtype of {name} must be a real floating type, not {found}"))
    return found


def drawing_type(*parameters: Any) -> DType:
    """The dtype that a distribution's parameters call for. Python's numbers call for float32."""
    own = [x.dtype for x in map(lift, parameters) if not x.weak and kind(x.dtype) in "fc"]
    return np.result_type(*own) if own else FLOAT32


def fitted(parameter: Any, dtype: DType, shape: Shape) -> Term:
    what = "a parameter must broadcast to the shape of the draw: cannot broadcast"
    return Term(broadcast_to(value_of(parameter, dtype), shape, what))


def unit(key: Term, shape: Shape, dtype: DType) -> Term:
    """Uniform on [0, 1): random bits as the fraction of a number between 1 and 2, less 1."""
    fraction, word = fraction_bits(dtype), np.dtype(f"u{dtype.itemsize}")
    drawn = np.dtype(np.uint8) if fraction < 8 else word
    bits = raw_bits(key, shape, drawn).cast(word) >> 8 * drawn.itemsize - fraction
    return (bits | f.number(1, dtype).bits_as(word)).bits_as(dtype) - 1


def _between(key: Term, shape: Shape, low: Term, high: Term) -> Term:
    # JAX 0.10 rounds this once. In float64 so do we, whether or not multiply and add are fused.
    wide = FLOAT64 if low.dtype == FLOAT32 else low.dtype
    x = (unit(key, shape, low.dtype).cast(wide) * (high - low).cast(wide) + low.cast(wide)).cast(
        low.dtype
    )
    return f.where(x < low, low, x)


def _symmetric(key: Term, shape: Shape, dtype: DType) -> Term:
    """Uniform on (-1, 1)."""
    return unit(key, shape, dtype) * 2 + (2.0 ** -(fraction_bits(dtype) + 1) - 1)


@compiled
def uniform(
    key: Any, shape: Any = (), dtype: Any = None, minval: Any = 0.0, maxval: Any = 1.0
) -> Any:
    """Uniform on `[minval, maxval)`."""
    dtype, shape = _float_type(dtype, "uniform"), shape_of(shape)
    low, high = (fitted(x, dtype, shape) for x in (minval, maxval))
    return wrap(_between(checked(key), shape, low, high).value)


# Giles, "Approximating the erfinv function" (2011), which is what JAX's float32 normals come from.
_CENTRE = [
    2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06, 0.00021858087,
    -0.00125372503, -0.00417768164, 0.246640727, 1.50140941,
]  # fmt: skip
_TAIL = [
    -0.000200214257, 0.000100950558, 0.00134934322, -0.00367342844, 0.00573950773,
    -0.0076224613, 0.00943887047, 1.00167406, 2.83297682,
]  # fmt: skip


def _quantile(u: Term) -> Term:
    """The normal number at which `erf(x / sqrt(2))` is `u`."""
    if u.dtype == FLOAT64:
        return formulas.erfinv(u) * math.sqrt(2)
    x = u.cast(FLOAT32)
    w = -f.log1p(-x * x)
    slope = f.where(w < 5, f.polynomial(w - 2.5, _CENTRE), f.polynomial(f.sqrt(w) - 3, _TAIL))
    return (slope * x).cast(u.dtype) * math.sqrt(2)


@compiled
def normal(key: Any, shape: Any = (), dtype: Any = None) -> Any:
    """The standard normal distribution, real or complex."""
    key, shape = checked(key), shape_of(shape)
    if dtype is None or kind(supported(dtype)) != "c":
        return wrap(_quantile(_symmetric(key, shape, _float_type(dtype, "normal"))).value)
    parts = (_quantile(_symmetric(k, shape, real_of(supported(dtype)))) for k in pair(key))
    return wrap(f.make_complex(*(x / math.sqrt(2) for x in parts)).value)


@compiled
def truncated_normal(key: Any, lower: Any, upper: Any, shape: Any = None, dtype: Any = None) -> Any:
    """The standard normal distribution, held strictly between `lower` and `upper`."""
    dtype = _float_type(dtype, "truncated_normal")
    shape = (
        broadcast_shapes(lift(lower).dims, lift(upper).dims) if shape is None else shape_of(shape)
    )
    low, high = (fitted(x, dtype, shape) for x in (lower, upper))
    drawn = _quantile(
        _between(checked(key), shape, *(f.erf(x / math.sqrt(2)) for x in (low, high)))
    )
    ends: list[Any] = [wrap(stop_gradient(x.value)) for x in (low, high)]
    return np.clip(wrap(drawn.value), np.nextafter(*ends), np.nextafter(*ends[::-1]))


@compiled
def exponential(key: Any, shape: Any = (), dtype: Any = None) -> Any:
    """The exponential distribution with mean 1."""
    u = unit(checked(key), shape_of(shape), _float_type(dtype, "exponential"))
    return wrap((-f.log1p(-u)).value)


@compiled
def laplace(key: Any, shape: Any = (), dtype: Any = None) -> Any:
    """The Laplace distribution with scale 1."""
    u = _symmetric(checked(key), shape_of(shape), _float_type(dtype, "laplace"))
    return wrap(f.copysign(f.log1p(-abs(u)), -u).value)


def is_high(mode: str | None) -> bool:
    """Whether a draw takes a second number, to reach probabilities below the dtype's spacing."""
    if mode not in (None, "low", "high"):
        raise ValueError(located(f'mode must be "low" or "high", not {mode!r}'))
    return mode == "high"


def gumbel_noise(key: Term, shape: Shape, dtype: DType, mode: str | None) -> Term:
    tiny = float(np.finfo(FLOAT32 if dtype.name == "bfloat16" else dtype).tiny)
    if not is_high(mode):
        return -f.log(-f.log(unit(key, shape, dtype) + tiny))
    coarse, fine = (unit(key, (2, *shape), dtype).pick(0, k) for k in (0, 1))
    u = f.where(coarse >= 0.5, coarse, coarse + 2.0 ** -fraction_bits(dtype) * fine + tiny)
    return -f.log(-f.log1p(-u))


@compiled
def gumbel(key: Any, shape: Any = (), dtype: Any = None, mode: str | None = None) -> Any:
    """The standard Gumbel distribution."""
    return wrap(
        gumbel_noise(checked(key), shape_of(shape), _float_type(dtype, "gumbel"), mode).value
    )


def _root(cov: Term, method: str) -> Term:
    """A matrix whose product with its own transpose is the covariance."""
    cov = (cov + cov.mT) * 0.5
    if method == "cholesky":
        return primitives.cholesky(cov)[0]
    if method == "eigh":
        variances, axes = primitives.eigh(cov, lower=True, vectors=True)
    else:
        variances, axes, _ = primitives.svd(cov, mode="reduced")
    # Rounding takes the zero eigenvalues of a singular covariance a little below zero.
    return axes * f.sqrt(f.where(variances <= 0, 0, variances)).new_axis(-2)


@compiled
def multivariate_normal(
    key: Any, mean: Any, cov: Any, shape: Any = None, dtype: Any = None, method: str = "cholesky"
) -> Any:
    """An array `(*shape, n)` of normal vectors with `mean[..., n]` and `cov[..., n, n]`.

    `method` is how `cov` is factored: "cholesky", or "eigh" or "svd", which take a singular one.
    """
    mean, cov, name = lift(mean), lift(cov), "multivariate_normal"
    if method not in ("cholesky", "eigh", "svd"):
        raise ValueError(located(f'method must be "cholesky", "eigh" or "svd", not {method!r}'))
    given = drawing_type(mean, cov)
    if kind(given) == "c":
        raise ValueError(located(f"{name} needs a real mean and covariance, not {given}"))
    dtype = _float_type(given if dtype is None else dtype, name)
    for label, x, rank in (("mean", mean, 1), ("covariance", cov, 2)):
        if x.ndim < rank:
            raise ShapeError(located(f"the {label} must have rank {rank} or more, not {x.ndim}"))
    n, example = mean.dims[-1], current().example
    if example(cov.dims[-1] - cov.dims[-2]):
        raise ShapeError(located(f"the covariance must be square, not {describe(cov.dims)}"))
    working = np.result_type(given, dtype, FLOAT32)
    sizes = f"{describe(mean.dims)} and {describe(cov.dims)}"
    what = f"the sizes of the mean and the covariance must match, but are {sizes}"
    root = _root(Term(conform(value_of(cov, working), (*cov.dims[:-2], n, n), what)), method)
    shape = broadcast_shapes(mean.dims[:-1], cov.dims[:-2]) if shape is None else shape_of(shape)
    noise = _quantile(_symmetric(checked(key), (*shape, n), dtype)).cast(working)
    if root.rank == 2 and shape:
        moved = noise @ root.mT
    else:
        moved = (fitted(wrap(root.value), working, (*shape, n, n)) @ noise.new_axis(-1)).pick(-1, 0)
    return wrap((fitted(mean, working, (*shape, n)) + moved).cast(dtype).value)
