"""Reading the kinds of argument that many of NumPy's functions share."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any, NoReturn

import numpy as np

from treadle.errors import ShapeError, TraceError, located
from treadle.graph import ops, sizes
from treadle.graph.dtypes import FLOAT32, FLOAT64, INT64, DType, kind
from treadle.graph.ir import Value
from treadle.graph.sizes import Size
from treadle.tracing.operands import axis_of, conform, lift, require, supported, value_of
from treadle.tracing.tracer import Form, wrap


def refuse(message: str, error: type[Exception] = ShapeError) -> NoReturn:
    raise error(located(message))


def one_of(name: str, given: Any, options: Collection[Any]) -> None:
    if given not in options:
        refuse(f"{name} must be one of {', '.join(map(repr, options))}, not {given!r}", ValueError)


def on_cpu(device: Any) -> None:
    one_of("device", device, (None, "cpu"))


def as_array(x: Any, dtype: Any = None) -> Any:
    """`np.asarray`: a tracer that is never weakly typed, and `x` itself if it can be."""
    x = lift(x)
    dtype = x.dtype if dtype is None else supported(dtype)
    return x if x.form is Form.ARRAY and x.dtype == dtype else wrap(value_of(x, dtype), Form.ARRAY)


def as_inexact(x: Any) -> Any:
    """An array of floats or complex numbers. As in NumPy, all else is float64, bfloat16 too."""
    x = as_array(x)
    return x if x.dtype.kind in "fc" else as_array(x, FLOAT64)


def as_vector(x: Any, name: str, dtype: Any = None) -> Any:
    """An array of exactly one axis. A scalar gets one."""
    x = as_array(x, dtype)
    if x.ndim > 1:
        refuse(f"{name} must have one axis, but has {x.ndim}")
    return x if x.ndim else x.reshaped((1,))


def as_integers(x: Any, name: str = "indices") -> Value:
    """An array of indices or counts, as int64."""
    is_empty = isinstance(x, list | tuple) and not x
    if not is_empty and kind(lift(x).dtype) not in "biu":
        refuse(f"{name} must be integers, not {lift(x).dtype}", TraceError)
    return ops.cast(value_of(x), dtype=INT64)


def is_listed(x: Any) -> bool:
    """Whether `x` is a list or tuple whose items are all there now, not added at run time."""
    return isinstance(x, list | tuple) and not any(hasattr(type(row), "__rows__") for row in x)


def as_sequence(x: Any) -> list[Any]:
    """An argument that is one number or several."""
    return list(x) if isinstance(x, list | tuple | range) or lift(x).ndim else [x]


def common_type(*arrays: Any) -> DType:
    """The promotion of arguments that NumPy makes arrays of first, so that none is weak."""
    dtypes = [lift(x).dtype for x in arrays]
    try:
        return supported(np.result_type(*dtypes))
    except np.exceptions.DTypePromotionError:
        return supported(np.result_type(*map(ordinary, dtypes)))


def ordinary(dtype: DType) -> DType:
    """float32 for bfloat16, which NumPy's functions widen when they have no code for it."""
    return FLOAT32 if dtype.kind == "V" else dtype


def float_info(dtype: DType) -> Any:
    if dtype.kind != "V":
        return np.finfo(dtype)
    import ml_dtypes

    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]


def flat(x: Value) -> Value:
    return ops.reshape(x, [sizes.product(x.shape)])


def along(a: Any, axis: Any, dtype: DType | None = None) -> tuple[Value, int]:
    """The operand and the axis of a function of one axis, which flattens if that is None."""
    x = value_of(a, dtype)
    x = flat(x) if axis is None or not x.rank else x
    return x, axis_of(0 if axis is None else axis, x.rank)


def with_axis(shape: sizes.Shape, axis: int, *lengths: Size) -> sizes.Shape:
    """`shape` with one axis replaced by any number of others."""
    return (*shape[:axis], *lengths, *shape[axis + 1 :])


def with_shape(x: Any, shape: sizes.Shape, what: str) -> Any:
    """`x`, which must have this shape; `what` begins the error if it has not."""
    return wrap(conform(value_of(x), shape, what))


def require_at_least(a: Size, b: Size, message: str, error: type[Exception] = ShapeError) -> Size:
    """Check that `a >= b`. Returns the zero that ties an access to the check."""
    return require(ops.le(ops.size_value(b), ops.size_value(a)), error, message)


def numpy_allows(function: Callable[..., Any], *args: Any) -> bool:
    """For a corner that only some releases of NumPy refuse."""
    try:
        function(*args)
    except ValueError:
        return False
    return True


def long_enough(
    x: Value, axis: int, least: Size, message: str, error: type[Exception] = ShapeError
) -> Value:
    """`x`, to be read only once an axis is known to have this many elements."""
    zero = require_at_least(x.shape[axis], least, message, error)
    return ops.narrow(x, axis, zero, x.shape[axis])


def clamped(size: Size, high: Size) -> Size:
    """`size`, brought between 0 and `high`, which is not negative."""
    return sizes.minimum(sizes.positive(size), high)
