"""The products and views that `np.linalg` names, most of them NumPy's own with other defaults."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.errors import ShapeError, located
from treadle.graph.formula import Term
from treadle.library.linalg.arguments import Precision
from treadle.library.registry import compiled, implements
from treadle.tracing.dispatch import FUNCTIONS
from treadle.tracing.operands import axis_of, conform, describe, lift
from treadle.tracing.trace import current
from treadle.tracing.tracer import wrap


@compiled
def adjoint(x: Any) -> Any:
    """The conjugate transpose of each matrix."""
    Precision(x).matrix(x)
    return wrap(Term(lift(x).value).mH.value)


@implements(np.linalg.matmul)
def matmul(x1: Any, x2: Any, /) -> Any:
    return np.matmul(lift(x1), x2)


@implements(np.linalg.matrix_transpose)
def matrix_transpose(x: Any, /) -> Any:
    return lift(x).mT


@implements(np.linalg.diagonal)
def diagonal(x: Any, /, *, offset: int = 0) -> Any:
    return np.diagonal(lift(x), offset, -2, -1)


@implements(np.linalg.trace)
def trace(x: Any, /, *, offset: int = 0, dtype: Any = None) -> Any:
    return diagonal(x, offset=offset).sum(-1, dtype)


@implements(np.linalg.tensordot)
def tensordot(x1: Any, x2: Any, /, *, axes: Any = 2) -> Any:
    return np.tensordot(lift(x1), x2, axes)


@implements(np.linalg.vecdot)
def vecdot(x1: Any, x2: Any, /, *, axis: int = -1) -> Any:
    return FUNCTIONS[np.vecdot](x1, x2, axis=axis)


@implements(np.linalg.outer)
def outer(x1: Any, x2: Any, /) -> Any:
    x1, x2 = lift(x1), lift(x2)
    if (x1.ndim, x2.ndim) != (1, 1):
        shapes = f"{describe(x1.dims)} and {describe(x2.dims)}"
        raise ShapeError(located(f"outer takes two vectors, not arrays of shapes {shapes}"))
    return x1[:, None] * x2


@implements(np.linalg.cross)
def cross(x1: Any, x2: Any, /, *, axis: int = -1) -> Any:
    def vectors(x: Any) -> Any:
        k = axis_of(axis, x.ndim)
        shape = (*x.dims[:k], 3, *x.dims[k + 1 :])
        return wrap(conform(x.value, shape, "cross takes vectors of three elements"))

    return np.cross(vectors(lift(x1)), vectors(lift(x2)), axis=axis)


@implements(np.linalg.multi_dot)
def multi_dot(arrays: Sequence[Any], *, out: Any = None) -> Any:
    chain: list[Any] = [lift(x) for x in arrays]
    if len(chain) < 2:
        raise ShapeError(located("multi_dot needs at least two arrays"))
    if len(chain) == 2:
        return np.dot(chain[0], chain[1], out=out)
    if any(x.ndim != 2 for x in chain[1:-1]) or not {chain[0].ndim, chain[-1].ndim} <= {1, 2}:
        raise np.linalg.LinAlgError(located("multi_dot takes matrices, or vectors at the ends"))
    edges = [x.dims[0] if x.ndim == 2 else 1 for x in chain[:1]] + [x.dims[-1] for x in chain[:-1]]
    edges.append(chain[-1].dims[1] if chain[-1].ndim == 2 else 1)
    # The sizes of the call being traced choose the order; any order is right for other sizes.
    lengths = [current().example(n) or 1 for n in edges]

    @functools.cache
    def best(first: int, end: int) -> tuple[int, int]:
        """The least cost of multiplying `chain[first:end]`, and where to split it for that."""
        costs = (
            (best(first, k)[0] + best(k, end)[0] + lengths[first] * lengths[k] * lengths[end], k)
            for k in range(first + 1, end)
        )
        return min(costs, default=(0, first))

    def product(first: int, end: int, out: Any = None) -> Any:
        k = best(first, end)[1]
        return chain[k] if k == first else np.matmul(product(first, k), product(k, end), out=out)

    return product(0, len(chain), out)
