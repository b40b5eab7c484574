"""Matrix products."""

from __future__ import annotations

from typing import Any

import numpy as np

from treadle.errors import ShapeError, located
from treadle.graph import ops
from treadle.graph.dtypes import BOOL, INT64
from treadle.library.registry import implements
from treadle.library.ufuncs import deliver
from treadle.tracing.operands import (
    broadcast_shapes,
    broadcast_to,
    conform,
    describe,
    lift,
    result_type,
    supported,
    value_of,
)


@implements(np.matmul)
def matmul(x1: Any, x2: Any, /, out: Any = None, *, dtype: Any = None) -> Any:
    x1, x2 = lift(x1), lift(x2)
    if not (x1.ndim and x2.ndim):
        raise ShapeError(located("matmul does not take scalars; use * instead"))
    dtype = result_type(x1, x2) if dtype is None else supported(dtype)
    a, b = (value_of(x, INT64 if dtype == BOOL else dtype) for x in (x1, x2))
    a = ops.reshape(a, (1, *a.shape)) if x1.ndim == 1 else a
    b = ops.reshape(b, (*b.shape, 1)) if x2.ndim == 1 else b
    what = f"cannot multiply matrices of shapes {describe(x1.dims)} and {describe(x2.dims)}"
    inner = b.shape[-2] if isinstance(b.shape[-2], int) else a.shape[-1]
    a = conform(a, (*a.shape[:-1], inner), what)
    b = conform(b, (*b.shape[:-2], inner, b.shape[-1]), what)
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    product = ops.matmul(*(broadcast_to(x, (*batch, *x.shape[-2:])) for x in (a, b)))
    rows, columns = a.shape[-2:-1] * (x1.ndim > 1), b.shape[-1:] * (x2.ndim > 1)
    return deliver(ops.cast(ops.reshape(product, (*batch, *rows, *columns)), dtype=dtype), out)
