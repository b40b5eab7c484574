"""Products of vectors, matrices and tensors."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from treadle.errors import TraceError
from treadle.graph import ops, sizes
from treadle.graph.dtypes import BOOL, INT64, DType, kind
from treadle.graph.ir import Value
from treadle.library.arguments import (
    as_array,
    as_sequence,
    common_type,
    ordinary,
    refuse,
    with_axis,
)
from treadle.library.arranging.shapes import moveaxis, ravel, stack, with_rank
from treadle.library.elements.elementwise import conjugate, multiply
from treadle.library.registry import implements, method
from treadle.library.ufuncs import deliver
from treadle.tracing.operands import (
    axes_of,
    broadcast_shapes,
    broadcast_to,
    conform,
    describe,
    lift,
    supported,
    value_of,
)
from treadle.tracing.tracer import Form, wrap

Labels = Sequence[Hashable]


def factors(arrays: Sequence[Any], dtype: Any = None) -> tuple[list[Value], DType]:
    """The operands of a product in one type that can be summed, and the type of the result."""
    dtype = common_type(*arrays) if dtype is None else supported(dtype)
    values = [value_of(x, dtype) for x in arrays]
    return [ops.cast(x, dtype=INT64) for x in values] if dtype == BOOL else values, dtype


def contract(a: Value, first: Labels, b: Value, second: Labels, result: Labels) -> Value:
    """The product of two arrays with labelled axes, summed over the labels that `result` lacks.

    Axes with one label have one size. Each label is distinct in its array, and appears twice.
    """
    size = dict(zip([*first, *second], a.shape + b.shape))
    batch = [k for k in result if k in first and k in second]
    rows, columns = [k for k in first if k not in second], [k for k in second if k not in first]
    summed = [k for k in first if k not in result]
    # Only a matrix product keeps the products of 16-bit floats unrounded.
    is_narrow = kind(a.dtype) == "f" and a.dtype.itemsize == 2
    if not summed or not (rows or columns or is_narrow):
        every = [*result, *summed]
        a, b = (
            ops.broadcast(x, [size[k] for k in every], [every.index(k) for k in labels])
            for x, labels in ((a, first), (b, second))
        )
        return ops.reduce(ops.mul(a, b), "add", range(len(result), len(every)))

    def matrices(x: Value, labels: Labels, down: Labels, across: Labels) -> Value:
        x = ops.transpose(x, [labels.index(k) for k in (*batch, *down, *across)])
        sides = (sizes.product(size[k] for k in side) for side in (down, across))
        return ops.reshape(x, [*x.shape[: len(batch)], *sides])

    product = ops.matmul(matrices(a, first, rows, summed), matrices(b, second, summed, columns))
    made = [*batch, *rows, *columns]
    product = ops.reshape(product, [size[k] for k in made])
    return ops.transpose(product, [made.index(k) for k in result])


@implements(np.matmul)
def matmul(
    x1: Any, x2: Any, /, out: Any = None, *, dtype: Any = None, casting: Any = "same_kind"
) -> Any:
    x1, x2 = lift(x1), lift(x2)
    if not (x1.ndim and x2.ndim):
        refuse("matmul does not take scalars; use * instead")
    (a, b), dtype = factors([x1, x2], ordinary(common_type(x1, x2)) if dtype is None else dtype)
    a = ops.reshape(a, (1, *a.shape)) if x1.ndim == 1 else a
    b = ops.reshape(b, (*b.shape, 1)) if x2.ndim == 1 else b
    what = f"cannot multiply matrices of shapes {describe(x1.dims)} and {describe(x2.dims)}"
    inner = b.shape[-2] if isinstance(b.shape[-2], int) else a.shape[-1]
    a = conform(a, (*a.shape[:-1], inner), what)
    b = conform(b, (*b.shape[:-2], inner, b.shape[-1]), what)
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    product = ops.matmul(*(broadcast_to(x, (*batch, *x.shape[-2:])) for x in (a, b)))
    rows, columns = a.shape[-2:-1] * (x1.ndim > 1), b.shape[-1:] * (x2.ndim > 1)
    product = ops.cast(ops.reshape(product, (*batch, *rows, *columns)), dtype=dtype)
    return deliver(product, out, casting)


@implements(np.matvec)
def matvec(x1: Any, x2: Any, /, out: Any = None, *, dtype: Any = None) -> Any:
    if lift(x1).ndim < 2 or lift(x2).ndim < 1:
        refuse("matvec needs matrices and vectors")
    return deliver(matmul(x1, lift(x2)[..., None], dtype=dtype)[..., 0], out)


@implements(np.vecmat)
def vecmat(x1: Any, x2: Any, /, out: Any = None, *, dtype: Any = None) -> Any:
    if lift(x1).ndim < 1 or lift(x2).ndim < 2:
        refuse("vecmat needs vectors and matrices")
    return deliver(matmul(_conjugated(x1)[..., None, :], x2, dtype=dtype)[..., 0, :], out)


def _conjugated(x: Any) -> Any:
    return conjugate(x) if kind(lift(x).dtype) == "c" else lift(x)


@implements(np.vecdot)
def vecdot(
    x1: Any,
    x2: Any,
    /,
    out: Any = None,
    *,
    axis: Any = -1,
    keepdims: bool = False,
    dtype: Any = None,
) -> Any:
    dtype = ordinary(common_type(x1, x2)) if dtype is None else dtype
    (a, b), dtype = factors([moveaxis(x, axis, -1) for x in (_conjugated(x1), x2)], dtype)
    b = conform(b, (*b.shape[:-1], a.shape[-1]), "the vectors of a dot product need one length")
    shape = (*broadcast_shapes(a.shape[:-1], b.shape[:-1]), a.shape[-1])
    labels = range(len(shape))
    total = contract(broadcast_to(a, shape), labels, broadcast_to(b, shape), labels, labels[:-1])
    result = wrap(ops.cast(total, dtype=dtype))
    return deliver(np.expand_dims(result, axis) if keepdims else result, out)


@implements(np.tensordot)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    (x, y), dtype = factors([a, b])
    if not isinstance(axes, list | tuple) and not lift(axes).ndim:
        count = operator.index(axes)
        axes = range(-count, 0), range(count)
    left, right = (axes_of(as_sequence(k), z.rank) for k, z in zip(axes, (x, y)))
    if len(left) != len(right):
        refuse("tensordot must sum over as many axes of one array as of the other")
    what = f"cannot multiply arrays of shapes {describe(x.shape)} and {describe(y.shape)}"
    second = [x.rank + k for k in range(y.rank)]
    for i, j in zip(left, right):
        length = y.shape[j] if isinstance(y.shape[j], int) else x.shape[i]
        x = conform(x, with_axis(x.shape, i, length), what)
        y = conform(y, with_axis(y.shape, j, length), what)
        second[j] = i
    result = [k for k in (*range(x.rank), *second) if k not in left]
    return wrap(ops.cast(contract(x, range(x.rank), y, second, result), dtype=dtype), Form.ARRAY)


@method("dot")
@implements(np.dot)
def dot(a: Any, b: Any, out: Any = None) -> Any:
    x, y = as_array(a), as_array(b)
    if out is not None and lift(out).dtype != common_type(x, y):
        refuse("the output of dot must have the type of its result", TraceError)
    axes = ([-1], [-min(y.ndim, 2)]) if x.ndim and y.ndim else 0
    return deliver(tensordot(x, y, axes), out)


@implements(np.inner)
def inner(a: Any, b: Any, /) -> Any:
    return deliver(tensordot(a, b, (-1, -1) if lift(a).ndim and lift(b).ndim else 0))


@implements(np.vdot)
def vdot(a: Any, b: Any, /) -> Any:
    return dot(ravel(_conjugated(a)), ravel(b))


@implements(np.outer)
def outer(a: Any, b: Any, out: Any = None) -> Any:
    return multiply(ravel(a)[:, None], ravel(b), out=out)


@implements(np.kron)
def kron(a: Any, b: Any) -> Any:
    x, y = with_rank(a, lift(b).ndim), with_rank(b, lift(a).ndim)
    slow = x.reshaped(tuple(m for n in x.dims for m in (n, 1)))
    fast = y.reshaped(tuple(m for n in y.dims for m in (1, n)))
    return wrap(ops.reshape((slow * fast).value, [m * n for m, n in zip(x.dims, y.dims)]))


@implements(np.cross)
def cross(
    a: Any, b: Any, axisa: Any = -1, axisb: Any = -1, axisc: Any = -1, axis: Any = None
) -> Any:
    if axis is not None:
        axisa = axisb = axisc = axis
    dtype = common_type(a, b)
    x, y = (list(moveaxis(as_array(z, dtype), k, 0)) for z, k in ((a, axisa), (b, axisb)))
    if not {len(x), len(y)} <= {2, 3}:
        refuse("a cross product needs vectors of 2 or 3 elements")

    def minor(i: int, j: int) -> Any:
        """`x[i] * y[j] - x[j] * y[i]`, without the term of an element that a 2-vector lacks."""
        if j >= len(x) or i >= len(y):
            return x[i] * y[j]
        return -(x[j] * y[i]) if i >= len(x) or j >= len(y) else x[i] * y[j] - x[j] * y[i]

    if len(x) == len(y) == 2:
        return minor(0, 1)
    return stack([minor(1, 2), minor(2, 0), minor(0, 1)], axisc)
