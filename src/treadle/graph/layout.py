"""Primitives that make arrays or rearrange them, with no arithmetic."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.graph import sizes
from treadle.graph.build import constant, emit
from treadle.graph.dtypes import INT64, Array, DType
from treadle.graph.ir import Primitive, Value, ensure
from treadle.graph.sizes import Expr, Shape, Size
from treadle.graph.window import Window

FOLD_LIMIT = 4096  # Constant folding makes no array larger than this, unless an operand is.
_tags = itertools.count()


def wrap_int64(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


def _simplify_size(*, size: Size) -> Value | None:
    if isinstance(size, int):
        return constant(wrap_int64(size), INT64)
    first = size.symbols[0]
    return first if isinstance(first, Value) and first.expr == size else None


SIZE = Primitive(
    "size", lambda *, size: Value(INT64), lambda *, size: wrap_int64(size), _simplify_size
)


def size_value(size: Size) -> Value:
    """A size as an int64 scalar."""
    return emit(SIZE, size=size)[0]


def as_size(value: Value) -> Size:
    """An int64 scalar as a size."""
    assert value.dtype == INT64 and not value.shape, value
    if value.data is not None:
        return int(value.data)
    node = value.made_by(SIZE)
    size: Size = node.params["size"] if node else value.expr
    return size


IOTA = Primitive(
    "iota",
    lambda *, length: Value(INT64, (length,)),
    lambda *, length: np.arange(length),
    lambda *, length: full((length,), 0, INT64) if length in (0, 1) else None,
)


def iota(shape: Sequence[Size], axis: int = 0) -> Value:
    """Each element's own index along `axis`, as int64."""
    return broadcast(emit(IOTA, length=shape[axis])[0], shape, [axis])


EMPTY = Primitive(
    "empty",
    lambda *, shape, dtype, tag: Value(dtype, shape),
    lambda *, shape, dtype, tag: np.zeros(shape, dtype),
    lambda *, shape, dtype, tag: None if shape else constant(0, dtype),
)


def empty(shape: Sequence[Size], dtype: DType) -> Value:
    """An array of unspecified contents. The tag keeps two of them from being merged."""
    return emit(EMPTY, shape=tuple(shape), dtype=dtype, tag=next(_tags))[0]


def full(shape: Sequence[Size], fill: Any, dtype: DType) -> Value:
    return broadcast(constant(fill, dtype), shape)


def through(array: Array, window: Window) -> Array:
    """The NumPy view of `array` that a window of plain integers describes."""
    shape: Any = window.shape
    if 0 in shape:
        return np.zeros(shape, array.dtype)
    if not shape:  # Loops over single elements spend most of their time here.
        place: Any = window.starts
        assert all(0 <= k < n for k, n in zip(place, array.shape)), "a window is out of range"
        return array[(*place, ...)]
    for axis, n in enumerate(array.shape):
        low, high = window.span(axis)
        assert sizes.at_least(low, 0) and sizes.at_least(n - 1, high), "a window is out of range"
    where: Any = (*(slice(start, None) for start in window.starts), ...)
    corner = array[where]
    strides: Any = [sum(d * s for d, s in zip(step, array.strides)) for step in window.steps]
    if array.dtype.kind != "V":
        return np.lib.stride_tricks.as_strided(corner, shape, strides)
    bits = corner.view(f"u{array.itemsize}")  # `as_strided` forgets what bfloat16 is.
    return np.lib.stride_tricks.as_strided(bits, shape, strides).view(array.dtype)


def is_concrete(window: Window, shape: Shape) -> bool:
    """Whether the window has no symbols, and lies inside `shape` (in dead code it may not)."""
    if any(isinstance(n, Expr) for n in window.sizes()):
        return False
    spans = (window.span(axis) for axis in range(len(shape)))
    inside = (sizes.at_least(a, 0) and sizes.at_least(n - 1, b) for (a, b), n in zip(spans, shape))
    return 0 in window.shape or all(inside)


def _infer_view(x: Value, *, window: Window) -> Value:
    ensure(len(window.starts) == x.rank, x, window)
    return Value(x.dtype, window.shape)


def _simplify_view(x: Value, *, window: Window) -> Value | None:
    if window.shape == x.shape and window == Window.whole(x.shape):
        return x
    if x.shape and (inner := x.made_by(VIEW)):  # A scalar was read when its node ran.
        return view(inner.inputs[0], inner.params["window"].then(window))
    if x.data is not None and x.shape:
        if x.data.size == 1:
            return broadcast(constant(x.data.reshape(())), window.shape)
        if is_concrete(window, x.shape) and window.is_injective():
            return constant(through(x.data, window))
    if x.made_by(IOTA) and not any(step[0] for step in window.steps):
        return broadcast(size_value(window.starts[0]), window.shape)
    if (joined := x.made_by(CONCAT)) is not None:
        axis = joined.params["axis"]
        low, high = window.span(axis)
        for piece, start in zip(joined.inputs, offsets(joined.inputs, axis)):
            if sizes.at_least(low, start) and sizes.at_least(start + piece.shape[axis] - 1, high):
                starts = tuple(s - start if a == axis else s for a, s in enumerate(window.starts))
                return view(piece, Window(window.shape, starts, window.steps))
    return None


VIEW = Primitive("view", _infer_view, lambda x, *, window: through(x, window), _simplify_view)


def view(x: Value, window: Window) -> Value:
    return emit(VIEW, x, window=window)[0]


def unview(x: Value) -> tuple[Value, Window]:
    """`x` as a window on a value that is not itself a view."""
    node = x.made_by(VIEW)
    return (node.inputs[0], node.params["window"]) if node else (x, Window.whole(x.shape))


def broadcast(x: Value, shape: Sequence[Size], axes: Sequence[int] | None = None) -> Value:
    """`x` repeated to `shape`. Its axes become `axes` (by default the last); a 1 stretches."""
    shape = tuple(shape)
    if axes is None:
        if x.shape == shape:
            return x
        axes = range(len(shape) - x.rank, len(shape))
    walked: list[int | None] = [None] * len(shape)
    for own, axis in enumerate(axes):
        assert x.shape[own] in (1, shape[axis]), (x, shape)
        walked[axis] = None if x.shape[own] == 1 else own
    return view(x, Window.arrange(x.rank, walked, shape))


def transpose(x: Value, order: Sequence[int]) -> Value:
    return view(x, Window.arrange(x.rank, order, [x.shape[axis] for axis in order]))


def move_axis(x: Value, source: int, target: int) -> Value:
    order = [axis for axis in range(x.rank) if axis != source]
    order.insert(target, source)
    return transpose(x, order)


def narrow(x: Value, axis: int, start: Size, length: Size, step: Size = 1) -> Value:
    return view(x, Window.whole(x.shape).slice(axis, start, length, step))


def pick(x: Value, axis: int, index: Size) -> Value:
    return view(x, Window.whole(x.shape).pick(axis, index))


def _infer_reshape(x: Value, *, shape: Shape) -> Value:
    ensure(sizes.product(shape) == sizes.product(x.shape), x, shape)
    return Value(x.dtype, shape)


def _simplify_reshape(x: Value, *, shape: Shape) -> Value | None:
    if inner := x.made_by(RESHAPE):
        return reshape(inner.inputs[0], shape)
    if (scalar := splat(x)) is not None:
        return broadcast(scalar, shape)
    if 0 in shape:
        return full(shape, 0, x.dtype)
    if x.data is not None and (known_shape := sizes.static(shape)) is not None:
        return constant(x.data.reshape(known_shape))
    window = splitting(x.shape, shape)
    return None if window is None else view(x, window)


def splitting(old: Shape, new: Shape) -> Window | None:
    """The window that does a reshape, if that only splits axes or adds and drops 1s."""
    steps: list[Shape] = []
    left = list(new)
    for axis in reversed(range(len(old))):
        stride: Size = 1
        while stride != old[axis]:
            if not left:
                return None
            steps.append(tuple(stride if a == axis else 0 for a in range(len(old))))
            stride = stride * left.pop()
    if any(n != 1 for n in left):
        return None
    steps += [(0,) * len(old)] * len(left)
    return Window(new, (0,) * len(old), tuple(reversed(steps)))


def unsplit(x: Value) -> Value | None:
    """The array that `x` is just a reshape of, if it is a view."""
    base, window = unview(x)
    return base if base is not x and window == splitting(base.shape, x.shape) else None


RESHAPE = Primitive(
    "reshape", _infer_reshape, lambda x, *, shape: x.reshape(shape), _simplify_reshape
)


def reshape(x: Value, shape: Sequence[Size]) -> Value:
    """The same elements in row-major order. The products of the shapes must be equal sizes."""
    return emit(RESHAPE, x, shape=tuple(shape))[0]


def offsets(pieces: Sequence[Value], axis: int) -> list[Size]:
    """Where each piece of a concatenation starts, and where the last one ends."""
    start: Size = 0
    return list(itertools.accumulate((piece.shape[axis] for piece in pieces), initial=start))


def _infer_concat(*pieces: Value, axis: int) -> Value:
    first = pieces[0]
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    for x in pieces:
        ensure((x.dtype, x.shape[:axis], x.shape[axis + 1 :]) == (first.dtype, before, after))
    return Value(first.dtype, (*before, offsets(pieces, axis)[-1], *after))


def _simplify_concat(*pieces: Value, axis: int) -> Value | None:
    kept = [piece for piece in pieces if piece.shape[axis] != 0] or [pieces[0]]
    if len(kept) == 1:
        return kept[0]
    if len(kept) < len(pieces):
        return concat(kept, axis)
    arrays = foldable(pieces)
    return None if arrays is None else constant(np.concatenate(arrays, axis))


CONCAT = Primitive(
    "concat", _infer_concat, lambda *pieces, axis: np.concatenate(pieces, axis), _simplify_concat
)


def concat(pieces: Sequence[Value], axis: int) -> Value:
    return emit(CONCAT, *pieces, axis=axis)[0]


def splat(x: Value) -> Value | None:
    """The scalar that every element of `x` is, if `x` is a scalar or a broadcast of one."""
    base = x.node.inputs[0] if x.node is not None and x.node.op is VIEW and x.shape else x
    return None if base.shape else base


def known(x: Value) -> Array | None:
    """The contents of `x`, if it is a constant or a view of one. It may be a broadcast view."""
    if x.data is not None:
        return x.data
    if x.made_by(IOTA) and isinstance(x.shape[0], int) and x.shape[0] <= FOLD_LIMIT:
        return np.arange(x.shape[0])
    if node := x.made_by(VIEW):
        base = known(node.inputs[0])
        if base is not None and is_concrete(node.params["window"], base.shape):
            return through(base, node.params["window"])
    return None


def foldable(operands: Sequence[Value]) -> list[Array] | None:
    """The operands' contents, if all are known and using them now makes nothing much larger."""
    arrays = []
    for x in operands:
        if (array := known(x)) is None:
            return None
        arrays.append(array)
    largest = max([FOLD_LIMIT] + [x.data.size for x in operands if x.data is not None])
    return arrays if all(array.size <= largest for array in arrays) else None
