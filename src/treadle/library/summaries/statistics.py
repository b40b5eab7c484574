"""Weighted averages, covariance and correlation."""

from __future__ import annotations

from typing import Any

import numpy as np

from treadle.errors import TraceError
from treadle.graph import ops
from treadle.graph.dtypes import FLOAT64, is_inexact, kind
from treadle.library.arguments import as_array, as_vector, common_type, refuse, with_shape
from treadle.library.arranging.shapes import concatenate, with_rank
from treadle.library.creating.creation import full_like
from treadle.library.elements.elementwise import clip, maximum
from treadle.library.registry import implements
from treadle.tracing.operands import axes_of, conform, lift, require, value_of
from treadle.tracing.trace import current
from treadle.tracing.tracer import wrap


def fitted_weights(weights: Any, x: Any, axis: Any) -> Any:
    """Weights in the shape of `x`, from ones of that shape or of only the reduced axes."""
    given = value_of(weights)
    if given.rank != x.ndim and axis is None:
        refuse("an axis must be given when the shapes of the array and weights differ", TraceError)
    axes = range(x.ndim) if given.rank == x.ndim else axes_of(axis, x.ndim)
    given = conform(given, tuple(x.dims[k] for k in axes), "the weights must match the array")
    return wrap(ops.broadcast(given, x.dims, axes))


@implements(np.average)
def average(
    a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: bool = False
) -> Any:
    x = as_array(a)
    if weights is None:
        mean = x.mean(axis, keepdims=keepdims)
        total = full_like(mean, np.size(x, axis))[()]
    else:
        shares = fitted_weights(weights, x, axis)
        dtype = common_type(x, shares, *[1.0] * (not is_inexact(x.dtype)))
        total = shares.sum(axis, dtype, keepdims=keepdims)
        require(value_of(total != 0), ZeroDivisionError, "the weights sum to zero")
        mean = (as_array(x, dtype) * shares).sum(axis, keepdims=keepdims) / total
    return (mean, total) if returned else mean


def _covariance(
    m: Any, y: Any, rowvar: bool, ddof: Any, fweights: Any, aweights: Any, dtype: Any
) -> Any:
    """The covariance matrix, with two axes even for one variable."""
    arrays = [lift(x) for x in (m, y) if x is not None]
    if any(x.ndim > 2 for x in arrays):
        refuse("a covariance takes arrays of at most 2 dimensions")
    dtype = common_type(*arrays, 1.0) if dtype is None else dtype
    rows = [with_rank(x, 2) if rowvar or x.ndim < 2 else x.T for x in arrays]
    if y is not None and not rowvar and arrays[1].ndim == 2:
        spare = arrays[1].dims[0] - 1
        if current().example(spare) is not None and current().is_zero(spare):
            rows[1] = arrays[1]  # NumPy never turns a `y` of one row.
    x = concatenate(rows, dtype=dtype, casting="unsafe")

    def checked(weights: Any, name: str) -> Any:
        shares = as_vector(weights, name, FLOAT64)
        require(value_of(shares >= 0), ValueError, f"{name} cannot be negative")
        return with_shape(shares, x.dims[1:], f"{name} must have one for each sample")

    if fweights is None and aweights is None:
        centred = weighted = x - x.mean(1, keepdims=True)
        freedom = x.shape[1] - ddof
    else:
        counts = 1.0 if fweights is None else checked(fweights, "fweights")
        require(value_of(counts % 1 == 0), TypeError, "fweights must be integers")
        trust = 1.0 if aweights is None else checked(aweights, "aweights")
        mean, total = average(x, 1, counts * trust, returned=True, keepdims=True)
        centred = (x - mean).astype(dtype)
        weighted, total = centred * (counts * trust), np.sum(counts * trust)
        freedom = total - ddof * np.sum(counts * trust * trust) / total
    products = centred @ weighted.T.conj()
    return (products * (1 / maximum(freedom, 0.0))).astype(products.dtype)


def _squeezed(matrix: Any, m: Any, y: Any) -> Any:
    """A scalar, if the matrix is that of one variable."""
    return matrix.squeeze() if y is None and (lift(m).ndim < 2 or matrix.shape[0] == 1) else matrix


@implements(np.cov)
def cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: Any = None,
    fweights: Any = None,
    aweights: Any = None,
    *,
    dtype: Any = None,
) -> Any:
    ddof = int(not bias) if ddof is None else ddof
    return _squeezed(_covariance(m, y, rowvar, ddof, fweights, aweights, dtype), m, y)


@implements(np.corrcoef)
def corrcoef(x: Any, y: Any = None, rowvar: bool = True, *, dtype: Any = None) -> Any:
    matrix = _covariance(x, y, rowvar, 1, None, None, dtype)
    spread = np.sqrt(matrix.diagonal().real)
    matrix = matrix / spread[:, None] / spread
    matrix.real = clip(matrix.real, -1, 1)
    if kind(matrix.dtype) == "c":
        matrix.imag = clip(matrix.imag, -1, 1)
    return _squeezed(matrix, x, y)[()]
