"""The reductions that leave out NaN."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from treadle.errors import TraceError
from treadle.graph.dtypes import BOOL, is_inexact
from treadle.library.arguments import as_array, refuse
from treadle.library.elements.elementwise import fmax, fmin, isnan, where
from treadle.library.registry import implements
from treadle.library.summaries import reductions
from treadle.library.ufuncs import deliver
from treadle.tracing.operands import require, value_of


def _replaced(a: Any, stand_in: float) -> Any:
    x = as_array(a)
    return where(isnan(x), as_array(stand_in, x.dtype), x) if is_inexact(x.dtype) else x


def _counted(a: Any, mask: Any) -> Any:
    """A `where` argument that also leaves out the NaNs of `a`."""
    x = as_array(a)
    return ~isnan(x) & as_array(mask, BOOL) if is_inexact(x.dtype) else mask


@implements(np.nansum)
def nansum(a: Any, *args: Any, **options: Any) -> Any:
    return reductions.sum(_replaced(a, 0), *args, **options)


@implements(np.nanprod)
def nanprod(a: Any, *args: Any, **options: Any) -> Any:
    return reductions.prod(_replaced(a, 1), *args, **options)


@implements(np.nancumsum)
def nancumsum(a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
    return reductions.cumsum(_replaced(a, 0), axis, dtype, out)


@implements(np.nancumprod)
def nancumprod(a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
    return reductions.cumprod(_replaced(a, 1), axis, dtype, out)


@implements(np.nanmax)
def nanmax(a: Any, axis: Any = None, out: Any = None, *args: Any, **options: Any) -> Any:
    return fmax.reduce(a, axis, None, out, *args, **options)


@implements(np.nanmin)
def nanmin(a: Any, axis: Any = None, out: Any = None, *args: Any, **options: Any) -> Any:
    return fmin.reduce(a, axis, None, out, *args, **options)


def _position(find: Callable[..., Any], worst: float, a: Any, axis: Any, **options: Any) -> Any:
    found = find(_replaced(a, worst), axis, **options)
    require(value_of(~isnan(a).all(axis)), ValueError, "All-NaN slice encountered")
    return found


@implements(np.nanargmax)
def nanargmax(a: Any, axis: Any = None, out: Any = None, *, keepdims: bool = False) -> Any:
    return _position(reductions.argmax, -np.inf, a, axis, out=out, keepdims=keepdims)


@implements(np.nanargmin)
def nanargmin(a: Any, axis: Any = None, out: Any = None, *, keepdims: bool = False) -> Any:
    return _position(reductions.argmin, np.inf, a, axis, out=out, keepdims=keepdims)


@implements(np.nanmean)
def nanmean(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    *,
    where: Any = True,
) -> Any:
    _require_room_for_nan(a, dtype, out)
    return reductions.mean(a, axis, dtype, out, keepdims, where=_counted(a, where))


def _require_room_for_nan(a: Any, dtype: Any, out: Any) -> None:
    for given in (dtype, None if out is None else as_array(out).dtype):
        if given is not None and is_inexact(as_array(a).dtype) and not is_inexact(np.dtype(given)):
            refuse("if the array is inexact, then dtype and out must be inexact", TraceError)


def _spread(
    measure: Callable[..., Any],
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: Any = 0,
    keepdims: bool = False,
    **options: Any,
) -> Any:
    _require_room_for_nan(a, dtype, out)
    mask = options["where"] = _counted(a, options.get("where", True))
    result = measure(_replaced(a, 0), axis, dtype, out, ddof, keepdims, **options)
    if is_inexact(as_array(a).dtype):
        lost = ddof if options.get("correction") is None else options["correction"]
        is_defined = mask.sum(axis, keepdims=keepdims) > lost
        result = where(is_defined, result, as_array(np.nan, result.dtype))
    return deliver(result, out)


@implements(np.nanvar)
def nanvar(a: Any, *args: Any, **options: Any) -> Any:
    return _spread(reductions.var, a, *args, **options)


@implements(np.nanstd)
def nanstd(a: Any, *args: Any, **options: Any) -> Any:
    return _spread(reductions.std, a, *args, **options)
