"""Functions that rearrange arrays. Those that give views in NumPy give views here."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.errors import ShapeError, located
from treadle.graph import ops, sizes
from treadle.graph.window import Window
from treadle.library.registry import attribute, implements, method
from treadle.library.ufuncs import deliver
from treadle.tracing import operands
from treadle.tracing.operands import axes_of, axis_of, conform, describe, lift, value_of
from treadle.tracing.trace import current
from treadle.tracing.tracer import Tracer


def _arranged(x: Tracer, axes: Sequence[int | None]) -> Any:
    """The view whose axes are these axes of `x`, with a new one of size 1 for each None."""
    shape = [1 if axis is None else x.dims[axis] for axis in axes]
    return x.through(Window.arrange(x.ndim, axes, shape))


@implements(np.shape)
def shape(a: Any) -> Any:
    return lift(a).shape


@implements(np.ndim)
def ndim(a: Any) -> int:
    return lift(a).ndim


@implements(np.size)
def size(a: Any, axis: Any = None) -> Any:
    return lift(a).size if axis is None else lift(a).shape[axis]


@implements(np.reshape)
def reshape(a: Any, /, shape: Any, order: str = "C", *, copy: bool | None = None) -> Any:
    x = lift(a)
    given = list(shape) if isinstance(shape, tuple | list) or np.ndim(shape) else [shape]
    if order == "F":
        return transpose(reshape(transpose(x), given[::-1], copy=copy))
    wanted = [operands.size_of(n) for n in given]
    trace, count = current(), sizes.product(x.dims)
    free = [k for k, n in enumerate(wanted) if (trace.example(n) or 0) < 0 and trace.is_negative(n)]
    dims = [1 if k in free else operands.length_of(n) for k, n in enumerate(given)]
    what = f"cannot reshape an array of shape {describe(x.dims)} to {describe(tuple(wanted))}"
    if len(free) > 1 or (free and trace.example(sizes.product(dims)) == 0):
        raise ShapeError(located(what))
    if free:
        exact = sizes.exact_quotient(count, sizes.product(dims))
        dims[free[0]] = count // sizes.product(dims) if exact is None else exact
    if sizes.product(dims) != count:
        x = x.reshaped((count,)).through(
            operands.conforming((count,), (sizes.product(dims),), what)
        )
    result = x.reshaped(tuple(dims))
    return result.copy() if copy else result


@method("reshape")
def _reshape(self: Tracer, *shape: Any, **options: Any) -> Any:
    return reshape(self, shape[0] if len(shape) == 1 else shape, **options)


@method("ravel")
@implements(np.ravel)
def ravel(a: Any, order: str = "C") -> Any:
    x = lift(a)
    return reshape(x, -1, order, copy=not x.is_row_major(whole=True))


@method("flatten")
def _flatten(self: Tracer, order: str = "C") -> Any:
    return reshape(self, -1, order, copy=True)


@implements(np.transpose)
def transpose(a: Any, axes: Any = None) -> Any:
    x = lift(a)
    order = range(x.ndim)[::-1] if axes is None else axes_of(tuple(axes), x.ndim)
    if len(order) != x.ndim:
        raise ShapeError(located(f"axes {axes} do not match an array of {x.ndim} dimensions"))
    return _arranged(x, order)


permute_dims = transpose


@method("transpose")
def _transpose(self: Tracer, *axes: Any) -> Any:
    several = len(axes) != 1 or isinstance(axes[0], int)
    return transpose(self, (axes or None) if several else axes[0])


@method("swapaxes")
@implements(np.swapaxes)
def swapaxes(a: Any, axis1: Any, axis2: Any) -> Any:
    x = lift(a)
    i, j = axis_of(axis1, x.ndim), axis_of(axis2, x.ndim)
    return _arranged(x, [j if k == i else i if k == j else k for k in range(x.ndim)])


@implements(np.matrix_transpose)
def matrix_transpose(x: Any, /) -> Any:
    return swapaxes(x, -1, -2)


attribute("T", transpose)
attribute("mT", matrix_transpose)


@implements(np.moveaxis)
def moveaxis(a: Any, source: Any, destination: Any) -> Any:
    x = lift(a)
    sources, targets = axes_of(source, x.ndim), axes_of(destination, x.ndim)
    if len(sources) != len(targets):
        raise ShapeError(located("source and destination need the same number of axes"))
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for target, axis in sorted(zip(targets, sources)):
        order.insert(target, axis)
    return _arranged(x, order)


@implements(np.expand_dims)
def expand_dims(a: Any, axis: Any = 0) -> Any:
    x = lift(a)
    rank = x.ndim + (len(axis) if isinstance(axis, tuple | list) else 1)
    new, old = axes_of(axis, rank), iter(range(x.ndim))
    return _arranged(x, [None if k in new else next(old) for k in range(rank)])


@method("squeeze")
@implements(np.squeeze)
def squeeze(a: Any, axis: Any = None) -> Any:
    x, trace = lift(a), current()
    axes = axes_of(axis, x.ndim)
    if axis is None:
        known = [k for k in axes if trace.example(x.dims[k]) is not None]
        axes = tuple(k for k in known if trace.is_zero(x.dims[k] - 1))
    ones = tuple(1 if k in axes else n for k, n in enumerate(x.dims))
    x = x.through(operands.conforming(x.dims, ones, "only an axis of size 1 can be squeezed"))
    return _arranged(x, [k for k in range(x.ndim) if k not in axes])


@implements(np.broadcast_to)
def broadcast_to(array: Any, shape: Any, subok: bool = False) -> Any:
    x = lift(array)
    return x.through(operands.broadcasting(x.dims, operands.shape_of(shape)))


@implements(np.flip)
def flip(m: Any, axis: Any = None) -> Any:
    x = lift(m)
    window = Window.whole(x.dims)
    for k in axes_of(axis, x.ndim):
        window = window.slice(k, x.dims[k] - 1, x.dims[k], -1)
    return x.through(window)


@implements(np.concatenate)
def concatenate(arrays: Any, /, axis: Any = 0, out: Any = None, *, dtype: Any = None) -> Any:
    pieces = [lift(x) if axis is not None else reshape(x, -1) for x in arrays]
    if not pieces:
        raise ShapeError(located("need at least one array to concatenate"))
    first = pieces[0].dims
    axis = axis_of(axis or 0, len(first))
    dtype = np.result_type(*(x.dtype for x in pieces)) if dtype is None else np.dtype(dtype)
    what = f"arrays joined on axis {axis} must agree on the others"
    values = [
        conform(value_of(x, dtype), first[:axis] + x.dims[axis:][:1] + first[axis + 1 :], what)
        for x in pieces
    ]
    return deliver(ops.concat(values, axis), out)


concat = concatenate


@implements(np.stack)
def stack(arrays: Any, axis: Any = 0, out: Any = None, *, dtype: Any = None) -> Any:
    rows = arrays
    if isinstance(arrays, list | tuple):
        if not arrays:
            raise ShapeError(located("need at least one array to stack"))
        rows = [lift(x) for x in arrays]
    value = value_of(rows, None if dtype is None else np.dtype(dtype))
    return deliver(ops.move_axis(value, 0, axis_of(axis, value.rank)), out)
