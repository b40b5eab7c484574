"""Diagonals and triangles."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from treadle.graph import ops, sizes
from treadle.graph.window import Window
from treadle.library.arguments import as_array, clamped, flat, refuse
from treadle.library.arranging.joining import resize
from treadle.library.creating.creation import arange, array, ones, tri, zeros
from treadle.library.elements.elementwise import where
from treadle.library.registry import implements, method
from treadle.tracing.operands import axes_of, equate, lift, size_of, value_of
from treadle.tracing.source.entry import convert
from treadle.tracing.tracer import Tracer, python_int, wrap


def _matrices(a: Any) -> Tracer:
    if (x := lift(a)).ndim < 2:
        refuse("a diagonal needs an array of at least two dimensions")
    return x


def _below(k: Any, pick: Callable[[Any], Any]) -> Any:
    """The number of the diagonal under `k`. For an unsigned 0, newer releases of NumPy wrap.

    `pick` is NumPy's own function on a matrix of one element, which it then loses.
    """
    if getattr(k, "dtype", np.dtype(int)).kind == "u":
        with np.errstate(over="ignore"):
            if not np.any(pick(np.uint8(0))):
                return k - 1
    return python_int(size_of(k) - 1)


@method("diagonal")
@implements(np.diagonal)
def diagonal(a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> Any:
    x, k = _matrices(a), size_of(offset)
    rows, columns = axes_of((axis1, axis2), x.ndim)
    starts = {rows: sizes.positive(-k), columns: sizes.positive(k)}
    length = sizes.minimum(*(sizes.positive(x.dims[axis] - starts[axis]) for axis in starts))
    others = [axis for axis in range(x.ndim) if axis not in starts]
    walked = [*([axis] for axis in others), [rows, columns]]
    steps = tuple(tuple(int(axis in axes) for axis in range(x.ndim)) for axes in walked)
    corner = tuple(starts.get(axis, 0) for axis in range(x.ndim))
    shape = (*(x.dims[axis] for axis in others), length)
    return x.through(Window(shape, corner, steps), read_only=True)


@method("trace")
@implements(np.trace)
def trace(
    a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1, dtype: Any = None, out: Any = None
) -> Any:
    return diagonal(a, offset, axis1, axis2).sum(-1, dtype, out)


@implements(np.diag)
def diag(v: Any, k: Any = 0) -> Any:
    if lift(v).ndim not in (1, 2):
        refuse("diag needs an array of one or two dimensions")
    return diagflat(v, k) if lift(v).ndim == 1 else diagonal(v, k)


@implements(np.diagflat)
def diagflat(v: Any, k: Any = 0) -> Any:
    x, offset = flat(value_of(v)), size_of(k)
    starts = (sizes.positive(-offset), sizes.positive(offset))
    side = x.shape[0] + starts[0] + starts[1]
    window = Window(x.shape, starts, ((1, 1),))
    return wrap(ops.update(ops.full((side, side), 0, x.dtype), x, window))


@implements(np.fill_diagonal)
def fill_diagonal(a: Any, val: Any, wrap: bool = False) -> None:
    x = _matrices(a)
    if x.ndim > 2:
        equate(x.dims, x.dims[:1] * x.ndim, "all axes must be of one length")
    if wrap and x.ndim == 2:
        places = arange(0, x.size, x.shape[1] + 1)
        x.put(places, val)
        return
    length = clamped(x.dims[0], x.dims[1]) if x.ndim == 2 else x.dims[0]
    target = x.through(Window((length,), (0,) * x.ndim, ((1,) * x.ndim,)))
    new = array(val, x.dtype)
    target[...] = resize(new, python_int(length)) if new.ndim else new


def _lower(m: Any, k: Any) -> Any:
    if not m.ndim:
        refuse("a triangle needs an array of at least one dimension")
    return tri(m.shape[-2:][0], m.shape[-1], k, bool)


@implements(np.tril)
def tril(m: Any, k: Any = 0) -> Any:
    x = as_array(m)
    return where(_lower(x, k), x, zeros((), x.dtype))


@implements(np.triu)
def triu(m: Any, k: Any = 0) -> Any:
    x = as_array(m)
    below = _below(k, lambda zero: np.triu([[1]], zero))
    return where(_lower(x, below), zeros((), x.dtype), x)


@implements(np.diag_indices)
def diag_indices(n: Any, ndim: int = 2) -> Any:
    return (arange(n),) * int(ndim)


@implements(np.diag_indices_from)
def diag_indices_from(arr: Any) -> Any:
    x = _matrices(arr)
    equate(x.dims, x.dims[:1] * x.ndim, "all axes must be of one length")
    return diag_indices(x.shape[0], x.ndim)


@implements(np.tril_indices)
def tril_indices(n: Any, k: Any = 0, m: Any = None) -> Any:
    return tri(n, m, k, bool).nonzero()


@implements(np.triu_indices)
def triu_indices(n: Any, k: Any = 0, m: Any = None) -> Any:
    below = _below(k, lambda zero: np.triu_indices(1, zero)[0].size)
    return (~tri(n, m, below, bool)).nonzero()


def _rows_and_columns(arr: Any) -> Any:
    if lift(arr).ndim != 2:
        refuse("the array must have two dimensions")
    return lift(arr).shape


@implements(np.tril_indices_from)
def tril_indices_from(arr: Any, k: Any = 0) -> Any:
    rows, columns = _rows_and_columns(arr)
    return tril_indices(rows, k, columns)


@implements(np.triu_indices_from)
def triu_indices_from(arr: Any, k: Any = 0) -> Any:
    rows, columns = _rows_and_columns(arr)
    return triu_indices(rows, k, columns)


@implements(np.mask_indices)
def mask_indices(n: Any, mask_func: Callable[..., Any], k: Any = 0) -> Any:
    return lift(convert(mask_func)(ones((n, n), int), k)).nonzero()
