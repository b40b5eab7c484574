"""Sums, extremes, running totals and softmax."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

import treadle as td
from treadle.graph.dtypes import BOOL, FLOAT32, kind
from treadle.library.nn import rows
from treadle.torch._converters.arguments import (
    converted,
    decline_if,
    is_constant,
    reduced_axes,
    with_axis,
    working,
    working_dtype,
)
from treadle.torch._registry import converts
from treadle.tracing.tracer import Tracer


def _reduction(function: Any, x: Any, dim: Any = None, keepdim: bool = False, **_: Any) -> Any:
    return function(working(x), axis=reduced_axes(x, dim), keepdims=keepdim)


converts("sum")(functools.partial(_reduction, td.sum))
converts("prod")(functools.partial(_reduction, td.prod))
converts("mean")(functools.partial(_reduction, td.mean))
converts("amax max.default")(functools.partial(_reduction, td.max))
converts("amin min.default")(functools.partial(_reduction, td.min))
converts("logsumexp")(functools.partial(_reduction, rows.plain_logsumexp))


def _logical(function: Any, x: Tracer, dim: Any = None, keepdim: bool = False) -> Any:
    axes = () if dim == [] else reduced_axes(x, dim)
    return function(converted(x, BOOL), axis=axes, keepdims=keepdim)


converts("any.default any.dim any.dims _is_any_true")(functools.partial(_logical, td.any))
converts("all.default all.dim all.dims _is_all_true")(functools.partial(_logical, td.all))


def _position(function: Any, x: Tracer, dim: Any = None, keepdim: bool = False) -> Any:
    return function(x, dim if x.ndim else None, keepdims=keepdim)


converts("argmax")(functools.partial(_position, td.argmax))
converts("argmin")(functools.partial(_position, td.argmin))


def _spread(
    function: Any, x: Any, dim: Any = None, *, correction: Any = None, keepdim: bool = False
) -> Any:
    x = converted(x, FLOAT32) if x.dtype.itemsize == 2 else x
    lost = 1 if correction is None else correction
    return function(x, reduced_axes(x, dim), ddof=lost, keepdims=keepdim)


converts("var.correction")(functools.partial(_spread, td.var))
converts("std.correction")(functools.partial(_spread, td.std))


@converts("linalg_vector_norm")
def _norm(x: Tracer, ord: Any = 2, dim: Any = None, keepdim: bool = False, **_: Any) -> Any:
    decline_if(not is_constant(ord, 2) or kind(x.dtype) == "c", "this norm")
    squares = td.sum(td.square(working(x)), reduced_axes(x, dim), keepdims=keepdim)
    return td.where(squares == 0, 0, td.sqrt(squares))  # So that its gradient there is zero.


def _along_one_axis(function: Callable[..., Any]) -> Callable[..., Any]:
    def convert(x: Tracer, dim: int, *_: Any, **__: Any) -> Any:
        vector, axis = with_axis(working(x), dim)
        result = function(vector, axis)
        return result if x.ndim else result[0]

    return convert


def _safe_softmax(x: Any, axis: int) -> Any:
    return td.where(td.all(x == -math.inf, axis, keepdims=True), 0, rows.softmax(x, axis))


def _log_cumsum_exp(x: Any, axis: int) -> Any:
    return td.associative_scan(np.logaddexp, x, axis=axis)


converts("softmax.int _softmax")(_along_one_axis(rows.softmax))
converts("log_softmax.int _log_softmax")(_along_one_axis(rows.log_softmax))
converts("_safe_softmax")(_along_one_axis(_safe_softmax))
converts("cumsum")(_along_one_axis(lambda x, axis: td.cumsum(x, axis, working_dtype())))
converts("cumprod")(_along_one_axis(lambda x, axis: td.cumprod(x, axis, working_dtype())))
converts("logcumsumexp")(_along_one_axis(_log_cumsum_exp))
