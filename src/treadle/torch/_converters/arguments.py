"""PyTorch's conventions for dtypes, axes and errors, which many converters share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from treadle.errors import TorchCheckError, UnsupportedError
from treadle.graph import ops
from treadle.graph.dtypes import BOOL, FLOAT32, INT64, DType, kind
from treadle.graph.ir import Value
from treadle.graph.sizes import Size
from treadle.torch._importer import as_array, current_node, expected, result_dtype
from treadle.torch._metadata import dtype_of, example, used_results
from treadle.tracing.operands import axes_of, axis_of, lift, require
from treadle.tracing.tracer import Tracer


def converted(x: Any, dtype: DType) -> Any:
    """A tensor or a number in another dtype. Integers wrap, as they do in PyTorch."""
    return as_array(ops.cast(lift(x).value, dtype=dtype))


def working_dtype() -> DType:
    """The dtype to compute the result in. Halves work in float32, and are rounded once."""
    dtype = result_dtype()
    return FLOAT32 if kind(dtype) == "f" and dtype.itemsize == 2 else dtype


def working(x: Any) -> Any:
    """An operand, which may be None, promoted to compute the result."""
    if x is None:
        return None
    return as_array(ops.cast(ops.cast(lift(x).value, dtype=result_dtype()), dtype=working_dtype()))


def factor(x: Any) -> Any:
    """What a tensor is multiplied or divided by. Only here is a scalar not rounded to a half."""
    return working(x) if lift(x).ndim else converted(x, working_dtype())


def promoted(a: Any, b: Any) -> tuple[Any, Any]:
    """The running converter's first two arguments, in the dtype that PyTorch compares them in."""
    dtype = dtype_of(torch.result_type(*map(_stand_in, example(current_node().args[:2]))))
    return converted(a, dtype), converted(b, dtype)


def _stand_in(x: Any) -> Any:
    """Something real that promotes as an example does."""
    if isinstance(x, torch.Tensor):
        with torch.utils._python_dispatch._disable_current_modes():
            return torch.empty([0] * x.ndim, dtype=x.dtype)
    return {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}.get(type(x), x)


def is_constant(x: Any, number: float) -> bool:
    return not isinstance(x, Tracer) and x == number


def scaled(x: Any, scale: Any) -> Any:
    return working(x) if is_constant(scale, 1) else working(x) * factor(scale)


def with_axis(x: Tracer, dim: Any) -> tuple[Any, int]:
    """A tensor and an axis of it. PyTorch lets a scalar pass for a vector."""
    return (x, axis_of(dim, x.ndim)) if x.ndim else (x[None], 0)


def reduced_axes(x: Tracer, dim: Any) -> tuple[int, ...]:
    """The axes that a reduction's `dim` means. An empty list is all of them."""
    everything = not x.ndim or dim is None or (isinstance(dim, Sequence) and not dim)
    return axes_of(None if everything else dim, x.ndim)


def along(axis: int, item: Any) -> tuple[Any, ...]:
    """An index that applies `item` to one axis, and always gives an array."""
    return (*[slice(None)] * axis, item, ...)


def positions(index: Tracer, length: Size) -> Value:
    """Indices, checked to be in range. Those of most operators do not count from the end."""
    value, limit = ops.cast(index.value, dtype=INT64), ops.size_value(length)
    low, high = ops.reduce(value, "minimum"), ops.reduce(value, "maximum")
    failure = ops.Failure(IndexError, "index {} is out of range for a dimension of size {}")
    inside = ops.bit_and(ops.le(0, low), ops.lt(high, limit))
    zero = ops.check(inside, failure, ops.select(ops.le(0, low), high, low), limit)
    return ops.add(value, ops.size_value(zero))


def demand(holds: Any, message: str) -> None:
    """One of PyTorch's own checks, at run time."""
    truth = ops.cast(lift(holds).value, dtype=BOOL)
    require(truth, TorchCheckError, message.replace("{", "{{").replace("}", "}}"))


def decline_if(condition: Any, what: str) -> None:
    """Leave the node to a decomposition, or else to PyTorch."""
    if condition:
        raise UnsupportedError(f"{what} is not supported")


def with_workings(*results: Any) -> list[Any]:
    """An operator's first results, and stand-ins for the rest, which nothing may read."""
    decline_if(max(used_results(current_node()), default=0) >= len(results), "reading its workings")
    shapes = [[n if isinstance(n, int) else 0 for n in x.shape] for x in expected()[len(results) :]]
    return [*results, *(ops.full(shape, 0, INT64) for shape in shapes)]
