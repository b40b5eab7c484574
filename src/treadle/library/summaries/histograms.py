"""Counting: `bincount` and the histograms."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from treadle.errors import TraceError
from treadle.graph import ops, sizes
from treadle.graph.dtypes import BOOL, FLOAT64, INT64, UINT8, is_inexact, kind
from treadle.graph.ir import Value
from treadle.library.arguments import (
    as_array,
    as_integers,
    as_sequence,
    common_type,
    one_of,
    refuse,
    require_at_least,
)
from treadle.library.arranging.shapes import ravel
from treadle.library.creating.grids import ix_, linspace
from treadle.library.elements.elementwise import clip, where
from treadle.library.order.searching import searchsorted, tally
from treadle.library.registry import implements, unsupported
from treadle.library.summaries.quantiles import nanpercentile
from treadle.tracing.operands import (
    conform,
    length_of,
    lift,
    python_number,
    require,
    result_type,
    size_of,
    value_of,
)
from treadle.tracing.tracer import python_int, wrap


@implements(np.bincount)
def bincount(x: Any, /, weights: Any = None, minlength: Any = 0) -> Any:
    places = as_integers(x, "the values to count")
    if places.rank != 1:
        refuse("bincount needs an array of one axis")
    message = "bincount cannot count negative values"
    zero = require(ops.le(0, ops.reduce(places, "minimum")), ValueError, message)
    largest = ops.as_size(ops.maximum(ops.reduce(places, "maximum"), -1))
    length = sizes.maximum(largest + 1, length_of(minlength))
    amounts = None if weights is None else value_of(weights, FLOAT64)
    return wrap(tally((length,), [ops.add(places, ops.size_value(zero))], amounts))


def _limits(x: Any, given: Any) -> tuple[Any, Any]:
    """The outer edges of the bins: the range that was given, or that of the samples."""
    if given is None:
        ends = (ops.reduce(x.value, how) for how in ("minimum", "maximum"))
        low, high = (where(x.size == 0, k, wrap(end))[()] for k, end in enumerate(ends))
    else:
        low, high = map(lift, given)
        require(value_of(~np.greater(low, high)), ValueError, "the range must not run backwards")
    message = "the range of a histogram must be finite"
    require(value_of(np.isfinite(low) & np.isfinite(high)), ValueError, message)
    margin = python_number(value_of(low == high, FLOAT64)) / 2
    return low - margin, high + margin


def _estimated_count(x: Any, rule: str, low: Any, high: Any) -> Any:
    """The number of bins, by one of NumPy's rules for their width."""
    inside = (x >= low) & (x <= high)
    samples, n = where(inside, as_array(x, FLOAT64), np.nan), inside.sum()
    span = np.nanmax(samples, initial=-np.inf) - np.nanmin(samples, initial=np.inf)

    def quartiles() -> Any:
        lower, upper = nanpercentile(samples, [25, 75])
        return 2 * (upper - lower) * n ** (-1 / 3)

    def skewed() -> Any:
        skew = np.nanmean(((samples - np.nanmean(samples)) / np.nanstd(samples)) ** 3)
        error = np.sqrt(6 * (n - 2) / ((n + 1.0) * (n + 3)))
        return where(n > 2, span / (1 + np.log2(n) + np.log2(1 + abs(skew) / error)), 0)

    widths: dict[str, Callable[[], Any]] = {
        "sqrt": lambda: span / np.sqrt(n),
        "sturges": lambda: span / (np.log2(n) + 1),
        "rice": lambda: span / (2 * n ** (1 / 3)),
        "scott": lambda: (24 * np.pi**0.5 / n) ** (1 / 3) * np.nanstd(samples),
        "fd": quartiles,
        "doane": skewed,
        "auto": lambda: np.minimum(
            np.maximum(quartiles(), widths["sqrt"]() / 2), widths["sturges"]()
        ),
    }
    if rule == "stone":
        unsupported("the rule 'stone' for the bins of a histogram")
    one_of("bins", rule, widths)
    width = widths[rule]()
    least = 0 if is_inexact(x.dtype) else 1
    return where(width > 0, np.ceil((high - low) / np.maximum(width, least)), 1).astype(INT64)


def _edges(x: Any, bins: Any, limits: Any) -> Any:
    if not isinstance(bins, str) and lift(bins).ndim:
        edges = as_array(bins)
        if edges.ndim != 1:
            refuse("the edges of the bins must have one axis")
        message = "the edges of the bins must increase monotonically"
        require(value_of(~(edges[:-1] > edges[1:])), ValueError, message)
        return edges
    low, high = _limits(x, limits)
    count = size_of(_estimated_count(x, bins, low, high) if isinstance(bins, str) else bins)
    require_at_least(count, 1, "the number of bins must be positive", ValueError)
    dtype = result_type(low, high, x)
    return linspace(low, high, python_int(sizes.maximum(count, 1) + 1), dtype=dtype)


def _slots(x: Any, edges: Any, is_even: bool) -> Value:
    """Each sample's bin, counting from 1. Those outside get 0, or one more than the last."""
    dtype = common_type(x, edges)
    x, edges, count = as_array(x, dtype), as_array(edges, dtype), edges.shape[0] - 1
    if not is_even:
        on_end = x == edges[-1:].sum()
        return value_of(searchsorted(edges, x, "right") - (on_end & (count > 0)))

    def edge(index: Any) -> Any:
        return wrap(ops.gather(edges.value, [index.value]))

    low, high = edges[0], edges[-1]
    inside = (x >= low) & (x <= high)
    fraction = (as_array(where(inside, x, low), FLOAT64) - low) / (as_array(high, FLOAT64) - low)
    guess = clip((fraction * count).astype(INT64), 0, count - 1)
    # The edges are rounded, so the guess may be one off.
    slot = guess + 1 - (x < edge(guess)) + ((x >= edge(guess + 1)) & (guess < count - 1))
    return value_of(where(inside, slot, 0))


def _samples(a: Any) -> Any:
    if kind(lift(a).dtype) == "c":
        refuse("a histogram needs real numbers", TraceError)
    return ravel(as_array(a, UINT8) if lift(a).dtype == BOOL else a)


def _counts(columns: list[Any], edges: list[Any], bins: list[Any], weights: Any) -> Any:
    is_even = (isinstance(x, str) or not lift(x).ndim for x in bins)
    places = list(map(_slots, columns, edges, is_even))
    places = [conform(x, places[0].shape, "the coordinates need one length") for x in places]
    amounts = None if weights is None else ravel(weights).value
    counts = tally(tuple(x.dims[0] + 1 for x in edges), places, amounts)
    for axis, x in enumerate(edges):
        counts = ops.narrow(counts, axis, 1, sizes.positive(x.dims[0] - 1))
    return wrap(counts)


def _density(counts: Any, edges: list[Any]) -> Any:
    total = counts.sum()
    for widths in ix_(*(as_array(np.diff(x), FLOAT64) for x in edges)):
        counts = counts / widths
    return counts / total


@implements(np.histogram_bin_edges)
def histogram_bin_edges(a: Any, bins: Any = 10, range: Any = None, weights: Any = None) -> Any:
    if isinstance(bins, str) and weights is not None:
        refuse("the number of bins cannot be estimated for weighted samples", TraceError)
    return _edges(_samples(a), bins, range)


@implements(np.histogram)
def histogram(
    a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> Any:
    edges = histogram_bin_edges(a, bins, range, weights)
    counts = _counts([_samples(a)], [edges], [bins], weights)
    return _density(counts, [edges]) if density else counts, edges


@implements(np.histogramdd)
def histogramdd(
    sample: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> Any:
    if not isinstance(sample, list | tuple):
        sample = lift(sample).T if lift(sample).ndim > 1 else [sample]
    elif not lift(sample[0]).ndim:
        sample = [sample]
    columns = [_samples(x) for x in sample]
    each = as_sequence(bins) if isinstance(bins, list | tuple) or lift(bins).ndim else None
    bins, limits = each or [bins] * len(columns), [None] * len(columns) if range is None else range
    if not len(columns) == len(bins) == len(limits):
        refuse("bins and range need an entry for each dimension of the sample")
    edges = list(map(_edges, columns, bins, limits))
    weights = None if weights is None else as_array(weights, FLOAT64)
    counts = as_array(_counts(columns, edges, bins, weights), FLOAT64)
    return _density(counts, edges) if density else counts, edges


@implements(np.histogram2d)
def histogram2d(
    x: Any, y: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> Any:
    bins = [bins, bins] if len(as_sequence(bins)) > 2 else bins  # One set of edges for both.
    counts, edges = histogramdd([x, y], bins, range, density, weights)
    return counts, *edges
