"""Operators that make tensors from sizes and numbers."""

from __future__ import annotations

from typing import Any

import treadle as td
from treadle.graph import ops
from treadle.graph.dtypes import FLOAT64, INT64, kind
from treadle.graph.ir import Value
from treadle.torch._converters.arguments import converted
from treadle.torch._importer import result_dtype
from treadle.torch._registry import converts
from treadle.tracing.operands import lift, shape_of
from treadle.tracing.tracer import Tracer


@converts("full.default")
def _full(size: Any, fill_value: Any, **_: Any) -> Value:
    return ops.broadcast(converted(fill_value, result_dtype()).value, shape_of(list(size)))


@converts("empty.memory_format empty_strided empty_permuted prims::empty_strided")
def _empty(size: Any, *_: Any, **__: Any) -> Value:
    return ops.empty(shape_of(list(size)), result_dtype())


converts("zeros.default _efficientzerotensor")(lambda size, **_: _full(size, 0))
converts("ones.default")(lambda size, **_: _full(size, 1))
converts("scalar_tensor")(lambda value, **_: _full([], value))
converts("empty_like")(lambda x, **_: _empty(x.shape))
converts("zeros_like zero")(lambda x, **_: _full(x.shape, 0))
converts("ones_like")(lambda x, **_: _full(x.shape, 1))
converts("full_like fill")(lambda x, value, **_: _full(x.shape, value))
converts("new_empty new_empty_strided")(lambda x, size, *_, **__: _empty(size))
converts("new_zeros")(lambda x, size, **_: _full(size, 0))
converts("new_ones")(lambda x, size, **_: _full(size, 1))
converts("new_full")(lambda x, size, value, **_: _full(size, value))
converts("tril")(lambda x, diagonal=0: td.where(_offsets(x) <= diagonal, x, td.zeros_like(x)))
converts("triu")(lambda x, diagonal=0: td.where(_offsets(x) >= diagonal, x, td.zeros_like(x)))
converts("eye")(lambda n, m=None, **_: td.eye(n, m, dtype=result_dtype()))


def _offsets(x: Tracer) -> Any:
    """How far each element of a matrix is above the diagonal."""
    return td.arange(x.shape[-1]) - td.arange(x.shape[-2])[:, None]


@converts("arange")
def _arange(*bounds: Any, step: Any = 1, **_: Any) -> Any:
    start, end, step = (0, *bounds, step) if len(bounds) == 1 else (*bounds, step)[:3]
    if all(kind(lift(x).dtype) == "i" for x in (start, end, step)):
        return td.arange(start, end, step)
    if result_dtype() == INT64:  # Then PyTorch cuts the bounds down to integers first.
        return td.arange(*(converted(x, INT64).item() for x in (start, end, step)))
    start, end, step = (converted(x, FLOAT64) for x in (start, end, step))
    return start + td.arange(converted(td.ceil((end - start) / step), INT64).item()) * step


@converts("prims::iota")
def _iota(length: Any, *, start: Any, step: Any, **_: Any) -> Any:
    return start + td.arange(length) * step
