"""Functions that rearrange arrays. Those that give views in NumPy give views here."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.errors import ShapeError, TraceError, located
from treadle.graph import ops, sizes
from treadle.graph.dtypes import DType
from treadle.graph.window import Window
from treadle.library.arguments import (
    as_array,
    as_sequence,
    common_type,
    is_listed,
    one_of,
    refuse,
    require_at_least,
    with_axis,
)
from treadle.library.registry import attribute, implements, method, unsupported
from treadle.library.ufuncs import contiguous, deliver
from treadle.tracing import operands
from treadle.tracing.operands import axes_of, axis_of, conform, describe, lift, value_of
from treadle.tracing.trace import current
from treadle.tracing.tracer import Form, Tracer, python_int, wrap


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
    x = lift(a)
    return python_int(sizes.product(x.dims[k] for k in axes_of(axis, x.ndim)))


def _is_column_order(x: Tracer, order: Any) -> bool:
    one_of("order", order, ("C", "F", "A", "K", None))
    if order in ("A", "K") and x.ndim > 1:  # A program serves arrays of any strides.
        unsupported(f"order={order!r}, which depends on how an array lies in memory,")
    return bool(order == "F")


def _or_scalar(given: Any, result: Tracer) -> Tracer:
    """One of NumPy's scalars stays one, unless it gains an axis."""
    is_scalar = isinstance(given, Tracer) and given.form is Form.SCALAR
    return given if is_scalar and not result.ndim else result


@implements(np.reshape)
def reshape(a: Any, /, shape: Any, order: str = "C", *, copy: bool | None = None) -> Any:
    x, given = as_array(a), as_sequence(shape)
    if _is_column_order(x, order):
        return transpose(reshape(transpose(x), given[::-1], copy=copy))
    wanted = [current().fix_steady(operands.size_of(n)) for n in given]
    given = [n if isinstance(n, int) else other for n, other in zip(wanted, given)]
    trace, count = current(), sizes.product(x.dims)
    free = [k for k, n in enumerate(wanted) if (trace.example(n) or 0) < 0 and trace.is_negative(n)]
    dims = [1 if k in free else operands.length_of(n) for k, n in enumerate(given)]
    what = f"cannot reshape an array of shape {describe(x.dims)} to {describe(tuple(wanted))}"
    if len(free) > 1 or (free and trace.example(sizes.product(dims)) == 0):
        raise ShapeError(located(what))
    if free:
        known = trace.fix_steady(count)
        exact = sizes.exact_quotient(known, sizes.product(dims))
        dims[free[0]] = known // sizes.product(dims) if exact is None else exact
    if sizes.product(dims) != count:
        x = x.reshaped((count,)).through(
            operands.conforming((count,), (sizes.product(dims),), what)
        )
    result = x.reshaped(tuple(dims))
    return _or_scalar(a, result.copy() if copy else result)


@method("reshape")
def _reshape(self: Tracer, *shape: Any, **options: Any) -> Any:
    return reshape(self, shape[0] if len(shape) == 1 else shape, **options)


@method("ravel")
@implements(np.ravel)
def ravel(a: Any, order: str = "C") -> Any:
    x = transpose(a) if _is_column_order(lift(a), order) else as_array(a)
    return contiguous(x, "C").reshaped((sizes.product(x.dims),))


@method("flatten")
def _flatten(self: Tracer, order: str = "C") -> Any:
    x = transpose(self) if _is_column_order(self, order) else self
    return wrap(ops.reshape(x.value, [sizes.product(x.dims)]))


@implements(np.transpose)
def transpose(a: Any, axes: Any = None) -> Any:
    x = lift(a)
    order = range(x.ndim)[::-1] if axes is None else axes_of(as_sequence(axes), x.ndim)
    if len(order) != x.ndim:
        raise ShapeError(located(f"axes {axes} do not match an array of {x.ndim} dimensions"))
    return _or_scalar(a, _arranged(x, order))


permute_dims = transpose


@method("transpose")
def _transpose(self: Tracer, *axes: Any) -> Any:
    return transpose(self, axes[0] if len(axes) == 1 else axes or None)


@method("swapaxes")
@implements(np.swapaxes)
def swapaxes(a: Any, axis1: Any, axis2: Any) -> Any:
    x = lift(a)
    i, j = axis_of(axis1, x.ndim), axis_of(axis2, x.ndim)
    return _arranged(x, [j if k == i else i if k == j else k for k in range(x.ndim)])


@implements(np.matrix_transpose)
def matrix_transpose(x: Any, /) -> Any:
    if lift(x).ndim < 2:
        refuse("a matrix transpose needs at least two axes")
    return swapaxes(x, -1, -2)


attribute("T", transpose)
attribute("mT", matrix_transpose)


@implements(np.moveaxis)
def moveaxis(a: Any, source: Any, destination: Any) -> Any:
    x = lift(a)
    sources, targets = (axes_of(as_sequence(k), x.ndim) for k in (source, destination))
    if len(sources) != len(targets):
        raise ShapeError(located("source and destination need the same number of axes"))
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for target, axis in sorted(zip(targets, sources)):
        order.insert(target, axis)
    return _arranged(x, order)


@implements(np.rollaxis)
def rollaxis(a: Any, axis: Any, start: Any = 0) -> Any:
    rank = lift(a).ndim
    axis, start = axis_of(axis, rank), rank if start == rank else axis_of(start, rank)
    return moveaxis(a, axis, start - (axis < start))


def with_rank(a: Any, rank: int) -> Any:
    """A view with leading axes of size 1, if it takes any to have `rank` axes."""
    x = as_array(a)
    return x if x.ndim >= rank else x.reshaped((1,) * (rank - x.ndim) + x.dims)


def _one_or_many(arrays: list[Any]) -> Any:
    return arrays[0] if len(arrays) == 1 else tuple(arrays)


@implements(np.atleast_1d)
def atleast_1d(*arys: Any) -> Any:
    return _one_or_many([with_rank(a, 1) for a in arys])


@implements(np.atleast_2d)
def atleast_2d(*arys: Any) -> Any:
    return _one_or_many([with_rank(a, 2) for a in arys])


@implements(np.atleast_3d)
def atleast_3d(*arys: Any) -> Any:
    planes = [with_rank(a, 2) for a in arys]
    return _one_or_many([x if x.ndim > 2 else expand_dims(x, 2) for x in planes])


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
    return _or_scalar(a, _arranged(x, [k for k in range(x.ndim) if k not in axes]))


@implements(np.broadcast_to)
def broadcast_to(array: Any, shape: Any, subok: bool = False) -> Any:
    x = lift(array)
    return x.through(operands.broadcasting(x.dims, operands.shape_of(shape)), read_only=True)


@implements(np.broadcast_arrays)
def broadcast_arrays(*args: Any, subok: bool = False) -> Any:
    arrays = [lift(x) for x in args]
    shape = operands.broadcast_shapes(*(x.dims for x in arrays))
    return tuple(x.through(operands.broadcasting(x.dims, shape)) for x in arrays)


@implements(np.broadcast_shapes)
def broadcast_shapes(*args: Any) -> Any:
    return tuple(map(python_int, operands.broadcast_shapes(*map(operands.shape_of, args))))


@implements(np.lib.stride_tricks.sliding_window_view)
def sliding_window_view(
    x: Any, window_shape: Any, axis: Any = None, *, subok: bool = False, writeable: bool = False
) -> Any:
    x, widths = lift(x), operands.shape_of(window_shape)
    axes = range(x.ndim) if axis is None else [axis_of(k, x.ndim) for k in as_sequence(axis)]
    if len(axes) != len(widths):
        refuse(f"window_shape has {len(widths)} lengths, for {len(axes)} axes")
    window = Window.whole(x.dims)
    for k, width in zip(axes, widths):
        length = window.shape[k]
        zero = require_at_least(length, width, "the window is larger than the array")
        step = Window.whole(x.dims).steps[k]
        window = window.slice(k, zero, length)
        shape = (*with_axis(window.shape, k, sizes.positive(length - width + 1)), width)
        steps = (*window.steps[:k], step, *window.steps[k + 1 :], step)
        window = Window(shape, window.starts, steps)
    return x.through(window, read_only=not writeable)


@implements(np.flip)
def flip(m: Any, axis: Any = None) -> Any:
    x = lift(m)
    window = Window.whole(x.dims)
    for k in axes_of(None if axis is None else as_sequence(axis), x.ndim):
        window = window.slice(k, x.dims[k] - 1, x.dims[k], -1)
    return _or_scalar(m, x.through(window))


@implements(np.fliplr)
def fliplr(m: Any) -> Any:
    return flip(m, 1)


@implements(np.flipud)
def flipud(m: Any) -> Any:
    return flip(m, 0)


@implements(np.rot90)
def rot90(m: Any, k: Any = 1, axes: Any = (0, 1)) -> Any:
    if len(axes) != 2:
        refuse("rot90 needs two axes")
    pair, turns = axes_of(tuple(axes), lift(m).ndim), operator.index(k % 4)
    flipped = flip(m, ((), pair[1], pair, pair[0])[turns])
    return swapaxes(flipped, *pair) if turns % 2 else flipped


def _joined_type(pieces: Sequence[Tracer], out: Any, dtype: Any, casting: Any) -> DType:
    if dtype is None:
        dtype = common_type(*pieces) if out is None else lift(out).dtype
    for x in pieces:
        if not np.can_cast(x.dtype, dtype, casting):
            refuse(f"cannot cast from {x.dtype} to {np.dtype(dtype)} under {casting!r}", TraceError)
    return operands.supported(dtype)


@implements(np.concatenate)
def concatenate(
    arrays: Any,
    /,
    axis: Any = 0,
    out: Any = None,
    *,
    dtype: Any = None,
    casting: Any = "same_kind",
) -> Any:
    if not is_listed(arrays):  # The rows of one array, however many there are.
        x = value_of(arrays, _joined_type([lift(arrays)], out, dtype, casting))
        if axis is None:
            return deliver(ops.reshape(x, [sizes.product(x.shape)]), out)
        axis, rest = axis_of(axis, x.rank - 1), x.shape[1:]
        shape = with_axis(rest, axis, x.shape[0] * rest[axis])
        return deliver(ops.reshape(ops.move_axis(x, 0, axis), shape), out)
    if axis is None and dtype is None and out is None and any(lift(x).weak for x in arrays):
        dtype = operands.result_type(*arrays)
        arrays = [as_array(x, dtype) for x in arrays]
    pieces = [as_array(x) if axis is not None else ravel(x) for x in arrays]
    if not pieces:
        refuse("need at least one array to concatenate")
    first = pieces[0].dims
    if not first:
        refuse("zero-dimensional arrays cannot be concatenated")
    axis = axis_of(0 if axis is None else axis, len(first))
    dtype = _joined_type(pieces, out, dtype, casting)
    what = f"arrays joined on axis {axis} must agree on the others"
    values = [
        conform(value_of(x, dtype), with_axis(first, axis, *x.dims[axis:][:1]), what)
        for x in pieces
    ]
    return deliver(ops.concat(values, axis), out)


concat = concatenate


@implements(np.stack)
def stack(
    arrays: Any, axis: Any = 0, out: Any = None, *, dtype: Any = None, casting: Any = "same_kind"
) -> Any:
    if not is_listed(arrays):
        rows = lift(arrays)
        value = value_of(rows, _joined_type([rows], out, dtype, casting))
        return deliver(ops.move_axis(value, 0, axis_of(axis, value.rank)), out)
    if not arrays:
        refuse("need at least one array to stack")
    pieces = [lift(x) for x in arrays]
    dtype, shape = _joined_type(pieces, out, dtype, casting), pieces[0].dims
    axis = axis_of(axis, len(shape) + 1)
    values = [conform(value_of(x, dtype), shape, "stacked arrays need one shape") for x in pieces]
    taller = (*shape[:axis], 1, *shape[axis:])
    return deliver(ops.concat([ops.reshape(x, taller) for x in values], axis), out)
