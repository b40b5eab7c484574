"""The dtypes that network functions compute in."""

from __future__ import annotations

from typing import Any

from treadle.errors import TraceError, located
from treadle.graph.dtypes import FLOAT32, FLOAT64, DType, kind
from treadle.graph.formula import Term
from treadle.tracing.operands import result_type, value_of
from treadle.tracing.tracer import Tracer, wrap


def float_type(*operands: Any) -> DType:
    """The dtype of a result: that of the operands which are not None, or float64 for integers."""
    dtype = result_type(*(x for x in operands if x is not None))
    if kind(dtype) == "c":
        raise TraceError(located(f"this function takes real numbers, not {dtype}"))
    return dtype if kind(dtype) == "f" else FLOAT64


def working(x: Any, dtype: DType) -> Term:
    """An operand of a result of `dtype`. Halves work in float32, and are rounded only once."""
    return Term(value_of(x, FLOAT32 if dtype.itemsize == 2 else dtype))


def finished(x: Term, dtype: DType) -> Tracer:
    return wrap(x.cast(dtype).value)
