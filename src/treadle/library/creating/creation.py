"""Functions that make new arrays. Their sizes may be traced."""

from __future__ import annotations

import enum
from typing import Any

import numpy as np

from treadle.errors import TraceError
from treadle.graph import ops, sizes
from treadle.graph.dtypes import FLOAT32, FLOAT64, INT64, is_inexact, kind
from treadle.library.arguments import as_array, is_listed, on_cpu, refuse
from treadle.library.arranging.shapes import with_rank
from treadle.library.ndarray.indexing import assigned
from treadle.library.registry import implements, method
from treadle.library.storing import stored
from treadle.library.ufuncs import contiguous, deliver, laid_out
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
from treadle.tracing.orders import UNSURE
from treadle.tracing.tracer import Form, Tracer, wrap


@implements(np.full)
def full(
    shape: Any,
    fill_value: Any,
    dtype: Any = None,
    order: str = "C",
    *,
    device: Any = None,
    like: Any = None,
) -> Any:
    on_cpu(device)
    fill = value_of(fill_value, None if dtype is None else supported(dtype))
    return laid_out(wrap(broadcast_to(fill, shape_of(shape)), Form.ARRAY), order)


@implements(np.zeros)
def zeros(
    shape: Any, dtype: Any = None, order: str = "C", *, device: Any = None, like: Any = None
) -> Any:
    return full(shape, 0, supported(dtype), order, device=device)


@implements(np.ones)
def ones(
    shape: Any, dtype: Any = None, order: str = "C", *, device: Any = None, like: Any = None
) -> Any:
    return full(shape, 1, supported(dtype), order, device=device)


@implements(np.empty)
def empty(
    shape: Any, dtype: Any = None, order: str = "C", *, device: Any = None, like: Any = None
) -> Any:
    on_cpu(device)
    return laid_out(wrap(ops.empty(shape_of(shape), supported(dtype)), Form.ARRAY), order)


def _like(a: Any, dtype: Any, order: str, shape: Any) -> tuple[Any, Any, str]:
    a = lift(a)
    if order not in ("C", "F"):
        order = "C" if a.is_row_major() else UNSURE
    return a.shape if shape is None else shape, a.dtype if dtype is None else dtype, order


@implements(np.full_like)
def full_like(
    a: Any,
    fill_value: Any,
    dtype: Any = None,
    order: str = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: Any = None,
) -> Any:
    shape, dtype, order = _like(a, dtype, order, shape)
    return full(shape, fill_value, dtype, order, device=device)


@implements(np.zeros_like)
def zeros_like(
    a: Any,
    dtype: Any = None,
    order: str = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: Any = None,
) -> Any:
    return zeros(*_like(a, dtype, order, shape), device=device)


@implements(np.ones_like)
def ones_like(
    a: Any,
    dtype: Any = None,
    order: str = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: Any = None,
) -> Any:
    return ones(*_like(a, dtype, order, shape), device=device)


@implements(np.empty_like)
def empty_like(
    prototype: Any,
    /,
    dtype: Any = None,
    order: str = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: Any = None,
) -> Any:
    return empty(*_like(prototype, dtype, order, shape), device=device)


@implements(np.array)
def array(
    object: Any,
    dtype: Any = None,
    *,
    copy: bool | None = True,
    order: Any = "K",
    subok: bool = False,
    ndmin: int = 0,
    ndmax: int = 0,
    like: Any = None,
) -> Any:
    if isinstance(copy, enum.Enum):  # NumPy's older way to say it, which SciPy uses.
        copy = {"ALWAYS": True, "NEVER": False}.get(copy.name)
    is_new = is_listed(object) or isinstance(object, range)
    if dtype is not None and (is_new or isinstance(object, list) or lift(object).weak):
        object, is_new = wrap(stored(object, supported(dtype))), True
    x = lift(object)
    dtype = x.dtype if dtype is None else supported(dtype)
    if ndmax and x.ndim > ndmax:
        refuse(f"the array would have more than {ndmax} dimensions")
    must_copy = is_new or x.dtype != dtype or x.form is not Form.ARRAY
    if copy is False and (must_copy or (order in ("C", "F") and x.lies_in(order) is False)):
        refuse("unable to avoid a copy while making the array", ValueError)
    if copy or must_copy:
        value = value_of(x, dtype)
        value = ops.copy(value) if x.path and x.dtype == dtype else value
        x = laid_out(wrap(value, Form.ARRAY), order, x)
    else:
        x = contiguous(x, order)
    return with_rank(x, ndmin)


@implements(np.asarray, np.asanyarray)
def asarray(
    a: Any,
    dtype: Any = None,
    order: Any = None,
    *,
    device: Any = None,
    copy: Any = None,
    like: Any = None,
) -> Any:
    on_cpu(device)
    return array(a, dtype, copy=copy, order=order)


asanyarray = asarray


@implements(np.ascontiguousarray)
def ascontiguousarray(a: Any, dtype: Any = None, *, like: Any = None) -> Any:
    return array(a, dtype, copy=None, order="C", ndmin=1)


@implements(np.asfortranarray)
def asfortranarray(a: Any, dtype: Any = None, *, like: Any = None) -> Any:
    return array(a, dtype, copy=None, order="F", ndmin=1)


@implements(np.asarray_chkfinite)
def asarray_chkfinite(a: Any, dtype: Any = None, order: Any = None) -> Any:
    x = asarray(a, dtype, order)
    require(value_of(np.isfinite(x)), ValueError, "array must not contain infs or NaNs")
    return x


@implements(np.from_dlpack)
def from_dlpack(x: Any, /, *, device: Any = None, copy: Any = None) -> Any:
    return asarray(x, device=device, copy=copy)


@implements(np.fromiter)
def fromiter(iter: Any, dtype: Any, count: Any = -1, *, like: Any = None) -> Any:
    x = array(iter if holds_tracer(iter) else list(iter), dtype)
    if count < 0:
        return x
    require(value_of(x.shape[0] >= count), ValueError, "the iterator is too short")
    return x[:count]


@implements(np.copy)
def copy(a: Any, order: str = "K", subok: bool = False) -> Any:
    return array(a, order=order)


@method("copy")
def _copy(self: Tracer, order: str = "C") -> Any:
    return array(self, order=order) if self.form is Form.ARRAY else self


method("__copy__")(lambda self: _copy(self, "K"))
method("__deepcopy__")(lambda self, memo: _copy(self, "K"))


@implements(np.copyto)
def copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    source, dtype = lift(src), lift(dst).dtype
    if source.weak and kind(source.dtype) in "iu" and kind(dtype) != "b":
        source = as_array(source, dtype)
    deliver(assigned(source, source, lift(dst).dims), dst, casting, where)


@implements(np.arange)
def arange(
    start: Any = 0,
    stop: Any = None,
    step: Any = 1,
    dtype: Any = None,
    *,
    device: Any = None,
    like: Any = None,
) -> Any:
    on_cpu(device)
    start, stop = (0, start) if stop is None else (start, stop)
    bounds = [lift(x) for x in (start, stop, 1 if step is None else step)]
    if any(x.ndim or kind(x.dtype) == "c" for x in bounds):
        refuse("the bounds and the step of arange must be real scalars", TraceError)
    dtype = np.result_type(INT64, *(x.dtype for x in bounds)) if dtype is None else supported(dtype)
    require(ops.ne(bounds[2].value, 0), ZeroDivisionError, "the step of arange is zero")
    if all(kind(x.dtype) in "iu" for x in bounds):
        first, last, stride = map(size_of, bounds)
        count = sizes.positive(-((first - last) // stride))
        scaled = ops.mul(ops.iota([count]), ops.size_value(stride))
        return wrap(ops.cast(ops.add(scaled, ops.size_value(first)), dtype=dtype))
    begin: Any = bounds[0]  # The bounds' own arithmetic decides the length and the second element.
    steps = ops.ceil(value_of((bounds[1] - begin) / bounds[2], FLOAT64))
    require(ops.lt(ops.absolute(steps), 2.0**62), ValueError, "arange cannot compute its length")
    count = sizes.positive(ops.as_size(ops.cast(steps, dtype=INT64)))
    # NumPy steps by the first difference, as the result's type has rounded it.
    inner = FLOAT32 if is_inexact(dtype) and dtype.itemsize == 2 else dtype
    a, second = (ops.cast(stored(x, dtype), dtype=inner) for x in (begin, begin + bounds[2]))
    value = ops.add(ops.mul(ops.cast(ops.iota([count]), dtype=inner), ops.sub(second, a)), a)
    return wrap(ops.cast(ops.select(ops.eq(ops.iota([count]), 1), second, value), dtype=dtype))


def _from_diagonal(compare: ops.Elementwise, rows: Any, columns: Any, k: Any, dtype: Any) -> Any:
    shape = (length_of(rows), length_of(rows if columns is None else columns))
    diagonal = ops.add(ops.iota(shape, 0), ops.size_value(size_of(k)))
    return wrap(ops.cast(compare(ops.iota(shape, 1), diagonal), dtype=supported(dtype)))


@implements(np.eye)
def eye(
    N: Any,
    M: Any = None,
    k: Any = 0,
    dtype: Any = None,
    order: str = "C",
    *,
    device: Any = None,
    like: Any = None,
) -> Any:
    on_cpu(device)
    return laid_out(_from_diagonal(ops.eq, N, M, k, dtype), order)


@implements(np.identity)
def identity(n: Any, dtype: Any = None, *, like: Any = None) -> Any:
    return eye(n, dtype=dtype)


@implements(np.tri)
def tri(N: Any, M: Any = None, k: Any = 0, dtype: Any = None, *, like: Any = None) -> Any:
    return _from_diagonal(ops.le, N, M, k, dtype)
