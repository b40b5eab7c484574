"""Numbers on their way into an array of another type.

An array is always cast, whatever it holds. A Python number goes through `int()` and must fit. So
must a NumPy scalar, if it is stored as an item and the type is signed.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from treadle.errors import TraceError
from treadle.graph import ops
from treadle.graph.dtypes import FLOAT64, DType, kind
from treadle.graph.ir import Value
from treadle.library.arguments import is_listed, refuse
from treadle.tracing.operands import holds_tracer, lift, require, value_of
from treadle.tracing.tracer import Form, wrap


def require_to_fit(x: Value, dtype: DType) -> None:
    """Raise as NumPy does, unless `int()` of each element is in the range of an integer type."""
    if kind(dtype) not in "iu" or kind(x.dtype) == "c" or np.can_cast(x.dtype, dtype):
        return
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    if kind(x.dtype) == "f":
        x = ops.cast(x, dtype=FLOAT64)
        require(ops.eq(x, x), ValueError, "cannot convert float NaN to integer")
        below = min(low - 1.0, np.nextafter(float(low), -np.inf))
        fits = ops.bit_and(ops.lt(below, x), ops.lt(x, float(high + 1)))
    else:
        own = np.iinfo(x.dtype)
        fits = ops.bit_and(ops.le(max(low, own.min), x), ops.le(x, min(high, own.max)))
    shown = [] if x.shape else [x]
    number = "{}" if shown else "an item"
    require(fits, OverflowError, f"{number} is out of bounds for {dtype}", *shown)


def stored(x: Any, dtype: DType, as_item: bool = False) -> Value:
    """A number, an array or nested lists of them, in `dtype`."""
    if isinstance(x, list | tuple | range) and not holds_tracer(x):
        return value_of(np.array(x, dtype))
    if is_listed(x):  # Each item by itself, so that none is promoted or wraps on the way.
        return value_of([wrap(stored(item, dtype, as_item=True)) for item in x])
    if hasattr(type(x), "__apply__"):  # Its type depends on the path.
        return value_of(x.__apply__(lambda option: wrap(stored(option, dtype, as_item))))
    given = lift(x)
    if given.weak and kind(given.dtype) == "c" and kind(dtype) not in "bc":
        refuse(f"a Python complex number cannot be stored as {dtype}", TraceError)
    is_item = as_item and given.form is Form.SCALAR
    holds_items = isinstance(x, list) and given.ndim == 1  # A list that grows at run time.
    if (given.weak and kind(given.dtype) == "f") or (
        (is_item or holds_items) and kind(dtype) == "i"
    ):
        require_to_fit(given.value, dtype)
    return value_of(given, dtype)
