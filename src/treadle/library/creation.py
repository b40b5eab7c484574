"""Functions that make new arrays. Their sizes may be traced."""

from __future__ import annotations

from typing import Any

import numpy as np

from treadle.graph import ops, sizes
from treadle.graph.dtypes import FLOAT64, INT64, kind
from treadle.library.registry import implements, method
from treadle.tracing.operands import (
    broadcast_to,
    holds_tracer,
    length_of,
    lift,
    require,
    shape_of,
    size_of,
    supported,
    value_of,
)
from treadle.tracing.tracer import Form, Tracer, wrap


@implements(np.full)
def full(shape: Any, fill_value: Any, dtype: Any = None, order: str = "C", **_: Any) -> Any:
    fill = value_of(fill_value, None if dtype is None else supported(dtype))
    made = wrap(broadcast_to(fill, shape_of(shape)), Form.ARRAY)
    made.box.row_major = order != "F"
    return made


@implements(np.zeros)
def zeros(shape: Any, dtype: Any = None, order: str = "C", **_: Any) -> Any:
    return full(shape, 0, supported(dtype), order)


@implements(np.ones)
def ones(shape: Any, dtype: Any = None, order: str = "C", **_: Any) -> Any:
    return full(shape, 1, supported(dtype), order)


@implements(np.empty)
def empty(shape: Any, dtype: Any = None, order: str = "C", **_: Any) -> Any:
    made = wrap(ops.empty(shape_of(shape), supported(dtype)), Form.ARRAY)
    made.box.row_major = order != "F"
    return made


def _like(a: Any, dtype: Any, order: str, shape: Any) -> tuple[Any, Any, str]:
    a = lift(a)
    order = "C" if order == "C" or (order != "F" and a.is_row_major()) else "F"
    return a.shape if shape is None else shape, a.dtype if dtype is None else dtype, order


@implements(np.full_like)
def full_like(
    a: Any, fill_value: Any, dtype: Any = None, order: str = "K", shape: Any = None, **_: Any
) -> Any:
    shape, dtype, order = _like(a, dtype, order, shape)
    return full(shape, fill_value, dtype, order)


@implements(np.zeros_like)
def zeros_like(a: Any, dtype: Any = None, order: str = "K", shape: Any = None, **_: Any) -> Any:
    return zeros(*_like(a, dtype, order, shape))


@implements(np.ones_like)
def ones_like(a: Any, dtype: Any = None, order: str = "K", shape: Any = None, **_: Any) -> Any:
    return ones(*_like(a, dtype, order, shape))


@implements(np.empty_like)
def empty_like(a: Any, dtype: Any = None, order: str = "K", shape: Any = None, **_: Any) -> Any:
    return empty(*_like(a, dtype, order, shape))


@implements(np.array)
def array(
    object: Any, dtype: Any = None, *, copy: bool | None = True, ndmin: int = 0, **_: Any
) -> Any:
    plain = isinstance(object, list | tuple) and not holds_tracer(object)
    x = lift(np.array(object, dtype) if plain else object)
    dtype = x.dtype if dtype is None else supported(dtype)
    if copy or plain or x.dtype != dtype or x.form is not Form.ARRAY:
        value = value_of(x, dtype)
        x = wrap(ops.copy(value) if x.path and x.dtype == dtype else value, Form.ARRAY)
    return x.reshaped((1,) * (ndmin - x.ndim) + x.dims) if ndmin > x.ndim else x


@implements(np.asarray, np.asanyarray, np.ascontiguousarray)
def asarray(a: Any, dtype: Any = None, order: Any = None, *, copy: Any = None, **_: Any) -> Any:
    return array(a, dtype, copy=copy)


@method("copy", "__copy__")
@implements(np.copy)
def copy(a: Any, order: str = "K", subok: bool = False) -> Any:
    return a if isinstance(a, Tracer) and a.form is not Form.ARRAY else array(a)


@implements(np.arange)
def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None, **_: Any) -> Any:
    start, stop = (0, start) if stop is None else (start, stop)
    bounds = [lift(x) for x in (start, stop, 1 if step is None else step)]
    require(ops.ne(bounds[2].value, 0), ZeroDivisionError, "the step of arange is zero")
    if all(kind(x.dtype) in "iu" for x in bounds):
        first, last, stride = map(size_of, bounds)
        count = sizes.positive(-((first - last) // stride))
        scaled = ops.mul(ops.iota([count]), ops.size_value(stride))
        value = ops.add(scaled, ops.size_value(first))
    else:
        a, b, d = (value_of(x, FLOAT64) for x in bounds)
        count = sizes.positive(
            ops.as_size(ops.cast(ops.ceil(ops.div(ops.sub(b, a), d)), dtype=INT64))
        )
        delta = ops.sub(ops.add(a, d), a)  # NumPy steps by the first difference, as rounded.
        value = ops.add(ops.mul(ops.cast(ops.iota([count]), dtype=FLOAT64), delta), a)
    return wrap(value if dtype is None else ops.cast(value, dtype=supported(dtype)))


@implements(np.eye)
def eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = None, **_: Any) -> Any:
    shape = (length_of(N), length_of(N if M is None else M))
    diagonal = ops.eq(ops.add(ops.iota(shape, 0), ops.size_value(size_of(k))), ops.iota(shape, 1))
    return wrap(ops.cast(diagonal, dtype=supported(dtype)))
