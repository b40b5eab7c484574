"""Operators that compare elements and say where they were: sorting, extremes and searches."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import treadle as td
from treadle.graph import formula
from treadle.graph.dtypes import INT64
from treadle.torch._converters.arguments import (
    along,
    converted,
    decline_if,
    demand,
    promoted,
    with_axis,
)
from treadle.torch._importer import as_array, expected
from treadle.torch._registry import converts
from treadle.tracing.tracer import Tracer

# From a tensor and an axis to the positions, along that axis, of the elements to return.
Chooser = Callable[[Any, int], Any]


def _values_and_places(x: Tracer, dim: int, choose: Chooser) -> list[Any]:
    """The values are read from their places, so that a gradient goes to those alone."""
    vector, axis = with_axis(x, dim)
    places = choose(vector, axis)
    values = formula.take(formula.Term(vector.value), formula.Term(places.value), axis)
    both = [as_array(values.value), places]
    return both if expected()[0].ndim == vector.ndim else [y[along(axis, 0)] for y in both]


def _order(x: Any, axis: int, descending: bool = False) -> Any:
    """A stable order, in which NaN is the largest."""
    if not descending:
        return np.argsort(x, axis, stable=True)
    return x.shape[axis] - 1 - td.flip(np.argsort(td.flip(x, axis), axis, stable=True), axis)


@converts("max.dim")
def _max(x: Tracer, dim: int, keepdim: bool = False) -> Any:
    return _values_and_places(x, dim, functools.partial(td.argmax, keepdims=True))


@converts("min.dim")
def _min(x: Tracer, dim: int, keepdim: bool = False) -> Any:
    return _values_and_places(x, dim, functools.partial(td.argmin, keepdims=True))


@converts("sort.default sort.stable")
def _sort(x: Tracer, dim: int = -1, descending: bool = False, stable: Any = None) -> Any:
    return _values_and_places(x, dim, functools.partial(_order, descending=descending))


@converts("topk")
def _topk(x: Tracer, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    def choose(x: Any, axis: int) -> Any:
        demand((k >= 0) & (k <= x.shape[axis]), "selected index k out of range")
        return _order(x, axis, largest)[along(axis, slice(k))]

    if not x.ndim:
        return [x, 0]
    return _values_and_places(x, dim, choose)


@converts("kthvalue.default")
def _kthvalue(x: Tracer, k: Any, dim: int = -1, keepdim: bool = False) -> Any:
    demand((k >= 1) & (k <= with_axis(x, dim)[0].shape[dim]), "selected number k out of range")
    return _values_and_places(x, dim, lambda x, axis: _order(x, axis)[along(axis, slice(k - 1, k))])


def _middle(skip_nan: bool, x: Any, axis: int) -> Any:
    """Where the lower median is. Unless they are skipped, the first NaN is the median."""
    numbers = td.sum(~td.isnan(x), axis, keepdims=True)
    rank = td.maximum(numbers - 1, 0) // 2
    rank = rank if skip_nan else td.where(numbers < x.shape[axis], numbers, rank)
    return np.take_along_axis(_order(x, axis), rank, axis)


def _median(skip_nan: bool, x: Tracer, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is not None:
        return _values_and_places(x, dim, functools.partial(_middle, skip_nan))
    decline_if(0 in x.dims, "the median of nothing")
    flat = x.reshape(-1)
    middle = flat[_middle(skip_nan, flat, 0)[0]]
    ties = (flat == middle) & td.isfinite(middle)  # They share the gradient.
    gaps = td.sum(td.where(ties, flat - middle, 0)) / td.maximum(td.sum(ties), 1)
    return middle + converted(gaps, x.dtype)


converts("median.default median.dim")(functools.partial(_median, False))
converts("nanmedian.default nanmedian.dim")(functools.partial(_median, True))


@converts("mode.default")
def _mode(x: Tracer, dim: int = -1, keepdim: bool = False) -> Any:
    def choose(x: Any, axis: int) -> Any:  # The last place of the least of the commonest values.
        order = _order(x, axis)
        ranked, steps = np.take_along_axis(x, order, axis), _steps(x, axis)
        starts = td.where(ranked != np.roll(ranked, 1, axis), steps, 0)
        runs = steps - np.maximum.accumulate(starts, axis)
        return np.take_along_axis(order, td.argmax(runs, axis, keepdims=True), axis)

    return _values_and_places(x, dim, choose)


def _steps(x: Any, axis: int) -> Any:
    return as_array(formula.iota(x.dims, axis).value)


def _running(extreme: Any, x: Tracer, dim: int) -> Any:
    def choose(x: Any, axis: int) -> Any:  # The latest element that equals the extreme so far.
        leads = (x == extreme.accumulate(x, axis)) | td.isnan(x)
        return np.maximum.accumulate(td.where(leads, _steps(x, axis), 0), axis)

    return _values_and_places(x, dim, choose)


converts("cummax.default")(functools.partial(_running, np.maximum))
converts("cummin.default")(functools.partial(_running, np.minimum))


@converts("searchsorted.Tensor searchsorted.Scalar")
def _searchsorted(
    ranked: Any, x: Any, *, right: bool = False, side: Any = None, sorter: Any = None, **_: Any
) -> Any:
    side = side or ("right" if right else "left")
    ranked, x = promoted(ranked, x)
    ranked = ranked if sorter is None else np.take_along_axis(ranked, sorter, -1)

    def search(pair: Any) -> Any:
        row, wanted = pair
        return np.searchsorted(row, wanted, side) if row.ndim == 1 else td.map(search, pair)

    return search((ranked, x))


@converts("bucketize")
def _bucketize(x: Any, boundaries: Tracer, *, right: bool = False, **_: Any) -> Any:
    return _searchsorted(boundaries, x, right=right)


def _runs(x: Any, ranked: Any, order: Any, inverse: bool, counts: bool) -> list[Any]:
    """What `unique` gives, from the runs of equal elements in `ranked`: `x` in this order."""
    begins = (ranked != np.roll(ranked, 1)) | (td.arange(ranked.size) == 0)
    (starts,), groups = td.nonzero(begins), td.zeros(ranked.size, INT64)
    groups[order] = td.cumsum(begins) - 1
    lengths = td.concatenate([starts, [ranked.size]])[1:] - starts
    wanted = expected()
    return [
        ranked[starts],
        groups.reshape(x.shape) if inverse else td.zeros(list(wanted[1].shape)),
        lengths if counts else td.zeros(list(wanted[2].shape)),
    ]


@converts("_unique2")
def _unique(x: Tracer, sorted: bool = True, inverse: bool = False, counts: bool = False) -> Any:
    order = _order(x.reshape(-1), 0)
    return _runs(x, x.reshape(-1)[order], order, inverse, counts)


@converts("unique_consecutive")
def _unique_consecutive(
    x: Any, inverse: bool = False, counts: bool = False, dim: Any = None
) -> Any:
    decline_if(dim is not None, "dim")
    return _runs(x, x.reshape(-1), td.arange(x.size), inverse, counts)


@converts("histc")
def _histc(x: Any, bins: int = 100, min: Any = 0, max: Any = 0) -> Any:
    x, low, high = x.reshape(-1), converted(min, x.dtype), converted(max, x.dtype)
    if min == max and 0 not in x.dims:
        low, high = td.min(x), td.max(x)
    low, high = td.where(low == high, low - 1, low), td.where(low == high, high + 1, high)
    demand(td.isfinite(high - low), "the range of the histogram is not finite")
    inside = x[(x >= low) & (x <= high)]
    places = td.minimum(converted((inside - low) * bins / (high - low), INT64), bins - 1)
    return np.bincount(places, minlength=bins)[:bins]
