"""Medians, quantiles and percentiles, by all of NumPy's methods."""

from __future__ import annotations

from typing import Any

import numpy as np

from treadle.errors import TraceError
from treadle.graph import ops, sizes
from treadle.graph.dtypes import FLOAT64, INT64, is_inexact, kind
from treadle.library.arguments import (
    as_array,
    as_inexact,
    numpy_allows,
    one_of,
    ordinary,
    refuse,
    require_at_least,
    with_axis,
)
from treadle.library.arranging.shapes import stack
from treadle.library.arranging.taking import taken_along
from treadle.library.creating.creation import empty
from treadle.library.elements.elementwise import clip, isnan, where
from treadle.library.order.sorting import partitioned, stable_order
from treadle.library.registry import implements
from treadle.library.summaries.reductions import restore_axes
from treadle.library.summaries.statistics import fitted_weights
from treadle.library.ufuncs import deliver
from treadle.tracing.operands import axes_of, broadcast_to, lift, require, value_of
from treadle.tracing.tracer import wrap

# The continuous methods of Hyndman and Fan, by their plotting positions (alpha, beta).
_CONTINUOUS = {
    "linear": (1, 1),
    "interpolated_inverted_cdf": (0, 1),
    "hazen": (1 / 2, 1 / 2),
    "weibull": (0, 0),
    "median_unbiased": (1 / 3, 1 / 3),
    "normal_unbiased": (3 / 8, 3 / 8),
}
_ROUNDED = {"lower": np.floor, "higher": np.ceil, "nearest": np.rint}
_METHODS = (
    *_CONTINUOUS,
    *_ROUNDED,
    "midpoint",
    "inverted_cdf",
    "averaged_inverted_cdf",
    "closest_observation",
)


class _Samples:
    """An array's reduced axes merged into a last one."""

    def __init__(self, a: Any, axis: Any, skip_nan: bool) -> None:
        self.original = x = as_array(a)
        self.axes = axes_of(axis, x.ndim)
        self.last = x.ndim - len(self.axes)
        self.values = self.merged(x)
        if len(self.axes) > 1 and not numpy_allows(np.median, np.ones((0, 1, 1)), (1, 2)):
            rows = sizes.product(self.values.shape[:-1])
            require_at_least(rows, 1, "cannot reduce several axes if another is empty", ValueError)
        nans = isnan(wrap(self.values)).sum(-1) if is_inexact(x.dtype) else as_array(0)
        self.count = wrap(self.values).shape[-1] - nans * skip_nan
        self.is_undefined = (self.count == 0) | (nans > 0) & (not skip_nan)

    def merged(self, x: Any) -> Any:
        rest = [k for k in range(x.ndim) if k not in self.axes]
        length = sizes.product(x.dims[k] for k in self.axes)
        moved = ops.transpose(x.value, [*rest, *self.axes])
        return ops.reshape(moved, (*moved.shape[: self.last], length))

    def at(self, *places: Any) -> list[Any]:
        """The samples of these ranks, brought into range. Axes of quantiles come first."""
        rows, indices, ranks = self.values.shape[:-1], [], []
        for given in places:
            index = np.maximum(np.minimum(as_array(given, INT64), self.count - 1), 0).value
            quantiles = index.shape[: max(index.rank - self.last, 0)]
            indices.append(index := broadcast_to(index, (*quantiles, *rows)))
            ranks.append(ops.reshape(index, (sizes.product(quantiles), *rows)))
        x = partitioned(self.values, self.last, ops.move_axis(ops.concat(ranks, 0), 0, self.last))
        # An empty row gets a sample, so that there is something to read.
        spare = with_axis(x.shape, self.last, sizes.positive(1 - x.shape[-1]))
        x = ops.concat([x, ops.full(spare, 0, x.dtype)], self.last)
        each = ([ops.iota(i.shape, k) for k in range(i.rank - self.last, i.rank)] for i in indices)
        return [wrap(ops.gather(x, [*row, index])) for row, index in zip(each, indices)]

    def finished(self, result: Any, out: Any, keepdims: bool, casting: str = "same_kind") -> Any:
        if is_inexact(result.dtype):
            result = where(self.is_undefined, as_array(np.nan, result.dtype), result)
        axes = tuple(k + result.ndim - self.last for k in self.axes)
        return deliver(restore_axes(result.value, axes, keepdims), out, casting)


def _median(a: Any, axis: Any, out: Any, keepdims: bool, skip_nan: bool) -> Any:
    samples = _Samples(a, axis, skip_nan)
    low, high = samples.at((samples.count - 1) // 2, samples.count // 2)
    dtype = None if out is None or skip_nan else lift(out).dtype
    mean, only = (
        x.mean(0, out=None if dtype is None else empty(low.shape, dtype))
        for x in (stack([low, high]), as_array(low)[None])
    )
    middle = where(samples.count % 2 == 1, only, mean)
    return samples.finished(middle, out, keepdims, "unsafe")


@implements(np.median)
def median(
    a: Any, axis: Any = None, out: Any = None, overwrite_input: bool = False, keepdims: bool = False
) -> Any:
    return _median(a, axis, out, keepdims, skip_nan=False)


@implements(np.nanmedian)
def nanmedian(
    a: Any, axis: Any = None, out: Any = None, overwrite_input: bool = False, keepdims: bool = False
) -> Any:
    return _median(a, axis, out, keepdims, skip_nan=True)


def _rank(method: str, n: Any, q: Any) -> Any:
    """Where a quantile lies among `n` sorted samples, counting from 0, maybe between two."""
    if method in _ROUNDED:
        return _ROUNDED[method]((n - 1) * q)
    if method == "midpoint":
        return (np.floor((n - 1) * q) + np.ceil((n - 1) * q)) / 2
    if method == "linear":
        return (n - 1) * q
    if method in _CONTINUOUS:
        alpha, beta = _CONTINUOUS[method]
        return n * q + (alpha + q * (1 - alpha - beta)) - 1
    # These jump at whole numbers, so the product is rounded before anything is added to it.
    below, above = np.floor(n * q), np.ceil(n * q)
    if method == "closest_observation":
        return np.rint(n * q) - 1
    return above - 1 + (below == above) * (0.5 if method == "averaged_inverted_cdf" else 0)


def _weighted_rank(samples: _Samples, weights: Any, axis: Any, q: Any) -> Any:
    """The first sample at which the weight so far reaches the fraction `q` of all."""
    given = fitted_weights(weights, samples.original, axis)
    require(value_of(given >= 0), ValueError, "weights must be non-negative")
    order = stable_order(samples.values, samples.last)
    shares = wrap(taken_along(samples.merged(as_array(given, FLOAT64)), order, samples.last))
    is_missing = isnan(wrap(taken_along(samples.values, order, samples.last)))
    running = where(is_missing, 0, shares).cumsum(-1)
    total = running.max(-1, keepdims=True, initial=0)
    return ((running / total < q[..., None]) | (running == 0)).sum(-1)


def _quantile(
    skip_nan: bool,
    whole: int,
    a: Any,
    q: Any,
    axis: Any = None,
    out: Any = None,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
    *,
    weights: Any = None,
) -> Any:
    one_of("method", method, _METHODS)
    if kind(lift(a).dtype) == "c":
        refuse("quantiles need an array of real numbers", TraceError)
    samples, q = _Samples(a, axis, skip_nan), lift(q)
    dtype = samples.original.dtype
    blend = ordinary(dtype) if q.weak and is_inexact(dtype) else as_inexact(q).dtype
    is_whole = kind(q.dtype) in "biu" and whole == 1 and method == "linear"
    q = as_array(q, FLOAT64) / whole
    require(value_of((q >= 0) & (q <= 1)), ValueError, f"quantiles must be between 0 and {whole}")
    q = as_array(q)[(..., *[None] * samples.last)]
    is_picked = is_whole or method in (*_ROUNDED, "inverted_cdf", "closest_observation")
    if not skip_nan or (is_picked and not is_inexact(dtype)):
        require(value_of(samples.count > 0), IndexError, "an empty array has no quantiles")
    if weights is not None:
        one_of("with weights, method", method, ["inverted_cdf"])
        rank = _weighted_rank(samples, weights, axis, q)
    else:
        rank = clip(_rank(method, samples.count, q), 0, samples.count - 1)
    if is_picked:
        (result,) = samples.at(rank)
    else:
        result, later = samples.at(rank, np.floor(rank) + 1)
        gap, t = later - result, (rank - np.floor(rank)).astype(blend)
        result = where(t < 0.5, result + gap * t, later - gap * (1 - t))
    return samples.finished(result, out, keepdims)


@implements(np.quantile)
def quantile(a: Any, q: Any, *args: Any, **options: Any) -> Any:
    return _quantile(False, 1, a, q, *args, **options)


@implements(np.percentile)
def percentile(a: Any, q: Any, *args: Any, **options: Any) -> Any:
    return _quantile(False, 100, a, q, *args, **options)


@implements(np.nanquantile)
def nanquantile(a: Any, q: Any, *args: Any, **options: Any) -> Any:
    return _quantile(True, 1, a, q, *args, **options)


@implements(np.nanpercentile)
def nanpercentile(a: Any, q: Any, *args: Any, **options: Any) -> Any:
    return _quantile(True, 100, a, q, *args, **options)
