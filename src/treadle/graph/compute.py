"""Primitives that combine elements: reductions, products, indexed reads and writes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.graph import elementwise, layout
from treadle.graph.build import constant, emit
from treadle.graph.dtypes import INT64, Array, DType, kind
from treadle.graph.ir import Primitive, Value, ensure
from treadle.graph.sizes import Shape, Size
from treadle.graph.window import Window

# The operations that `reduce` and `scatter` combine with, under their primitives' names.
COMBINERS: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "bit_and": np.bitwise_and,
    "bit_or": np.bitwise_or,
    "bit_xor": np.bitwise_xor,
}


def identity(how: str, dtype: DType) -> Array:
    """What a reduction over no elements gives."""
    if how == "bit_and":
        return np.asarray(~np.zeros((), dtype))
    if how not in ("maximum", "minimum"):
        return np.asarray(how == "mul").astype(dtype)
    low, high = (
        (-np.inf, np.inf) if kind(dtype) == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    )
    return np.asarray(low if how == "maximum" else high, dtype)


def _infer_reduce(x: Value, *, how: str, axes: tuple[int, ...]) -> Value:
    ensure(kind(x.dtype) in elementwise.KINDS[how] and how in COMBINERS, how, x)
    ensure(list(axes) == sorted(set(axes)) and all(0 <= axis < x.rank for axis in axes))
    return Value(x.dtype, [n for axis, n in enumerate(x.shape) if axis not in axes])


def _reduce(x: Array, *, how: str, axes: tuple[int, ...]) -> Array:
    wide = np.result_type(np.float64, x.dtype) if how == "add" and kind(x.dtype) in "fc" else None
    with np.errstate(all="ignore"):
        start = identity(how, x.dtype)
        result = COMBINERS[how].reduce(x, axes, dtype=wide or x.dtype, initial=start)
        return np.asarray(result).astype(x.dtype)


def _simplify_reduce(x: Value, *, how: str, axes: tuple[int, ...]) -> Value | None:
    if not axes:
        return x
    if ones := [axis for axis in axes if x.shape[axis] == 1]:
        left = [axis for axis in range(x.rank) if axis not in ones]
        rest = [left.index(axis) for axis in axes if axis not in ones]
        squeezed = layout.transpose(x, left)
        # A sum starts from +0.0, so even a sum of one -0.0 is +0.0.
        return reduce(squeezed if rest or how != "add" else elementwise.add(squeezed, 0), how, rest)
    arrays = layout.foldable([x])
    return None if arrays is None else constant(_reduce(arrays[0], how=how, axes=axes))


REDUCE = Primitive("reduce", _infer_reduce, _reduce, _simplify_reduce)


def reduce(x: Value, how: str, axes: Sequence[int] | None = None) -> Value:
    """Combine along `axes` (by default all), which go away, in an unspecified order."""
    return emit(REDUCE, x, how=how, axes=tuple(sorted(range(x.rank) if axes is None else axes)))[0]


def _infer_matmul(a: Value, b: Value) -> Value:
    ensure(a.dtype == b.dtype and kind(a.dtype) in "iufc" and a.rank == b.rank >= 2, a, b)
    ensure(a.shape[:-2] == b.shape[:-2] and a.shape[-1] == b.shape[-2], a, b)
    return Value(a.dtype, (*a.shape[:-1], b.shape[-1]))


def _matmul(a: Array, b: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(np.matmul(a, b)).astype(a.dtype, copy=False)


def _simplify_matmul(a: Value, b: Value) -> Value | None:
    arrays = layout.foldable([a, b])
    if arrays is None:
        return None
    count = arrays[0].size // max(arrays[0].shape[-1], 1) * arrays[1].shape[-1]
    fits = count <= max(layout.FOLD_LIMIT, arrays[0].size + arrays[1].size)
    return constant(_matmul(*arrays)) if fits else None


MATMUL = Primitive("matmul", _infer_matmul, _matmul, _simplify_matmul)


def matmul(a: Value, b: Value) -> Value:
    """`[..., m, k] @ [..., k, n]`, with equal leading shapes."""
    return emit(MATMUL, a, b)[0]


def _infer_update(x: Value, new: Value, *, window: Window, how: str) -> Value:
    ensure(how in ("set", "add") and len(window.starts) == x.rank)
    ensure((new.dtype, new.shape) == (x.dtype, window.shape), x, new, window)
    return Value(x.dtype, x.shape)


def _update(x: Array, new: Array, *, window: Window, how: str) -> Array:
    result = x.copy()
    if how == "set":
        layout.through(result, window)[...] = new
        return result
    places = layout.through(np.arange(x.size).reshape(x.shape), window)
    with np.errstate(all="ignore"):
        np.add.at(result.reshape(-1), places, new)
    return result


def _simplify_update(x: Value, new: Value, *, window: Window, how: str) -> Value | None:
    if 0 in window.shape:
        return x
    if how == "add" and (repeated := window.repeated_axes()):
        for axis in reversed(repeated):
            window = window.pick(axis, 0)
        return update(x, reduce(new, "add", repeated), window, how)
    if not x.shape:
        new = layout.reshape(new, ()) if all(n == 1 for n in new.shape) else new
        window = Window.whole(new.shape) if not new.shape else window
    if window == Window.whole(x.shape):
        return new if how == "set" else elementwise.add(x, new)
    if how == "set" and new.made_by(layout.VIEW) and layout.unview(new) == (x, window):
        return x
    if layout.is_concrete(window, x.shape) and (arrays := layout.foldable([x, new])):
        small = arrays[0].size <= layout.FOLD_LIMIT
        return constant(_update(*arrays, window=window, how=how)) if small else None
    return None


UPDATE = Primitive("update", _infer_update, _update, _simplify_update)


def update(x: Value, new: Value, window: Window, how: str = "set") -> Value:
    """`x` with the elements in `window` set to `new`, or with `new` added to them.

    Only a window that is added to may show an element twice. The scheduler does this in place
    when `x` is not needed afterwards.
    """
    return emit(UPDATE, x, new, window=window, how=how)[0]


def _check_indices(x: Value, indices: Sequence[Value]) -> None:
    ensure(len(indices) == x.rank > 0, x, indices)
    ensure(all((i.dtype, i.shape) == (INT64, indices[0].shape) for i in indices), indices)


def _infer_gather(x: Value, *indices: Value) -> Value:
    _check_indices(x, indices)
    return Value(x.dtype, indices[0].shape)


def _gather(x: Array, *indices: Array) -> Array:
    assert all((index >= 0).all() for index in indices), "an index is out of range"
    return np.asarray(x[indices])


def _as_window(indices: Sequence[Value]) -> Window | None:
    """The window that the indices trace out, if each is a scalar or a view of an iota."""
    starts: list[Size] = []
    columns: list[Shape] = []
    for index in indices:
        base, window = layout.unview(index)
        if (scalar := layout.splat(index)) is not None:
            starts.append(layout.as_size(scalar))
            columns.append((0,) * index.rank)
        elif base.made_by(layout.IOTA):
            starts.append(window.starts[0])
            columns.append(tuple(step[0] for step in window.steps))
        else:
            return None
    return Window(indices[0].shape, tuple(starts), tuple(zip(*columns)))


def _simplify_gather(x: Value, *indices: Value) -> Value | None:
    if (window := _as_window(indices)) is not None:
        return layout.view(x, window)
    arrays = layout.foldable([x, *indices])
    if arrays and all(((i >= 0) & (i < n)).all() for i, n in zip(arrays[1:], arrays[0].shape)):
        return constant(_gather(*arrays))
    return None


GATHER = Primitive("gather", _infer_gather, _gather, _simplify_gather)


def gather(x: Value, indices: Sequence[Value]) -> Value:
    """`x[indices]`, with one int64 array, all of one shape, for every axis. They are in range.

    An axis that is taken whole gets an `iota`, which costs nothing.
    """
    return emit(GATHER, x, *indices)[0]


def _infer_scatter(x: Value, new: Value, *indices: Value, how: str) -> Value:
    _check_indices(x, indices)
    ensure((new.dtype, new.shape) == (x.dtype, indices[0].shape), x, new, indices)
    ensure(how == "set" or kind(x.dtype) in elementwise.KINDS[how])
    return Value(x.dtype, x.shape)


def _without_whole_axes(shape: tuple[int, ...], indices: Sequence[Array]) -> Sequence[Array]:
    """The indices, less the last ones if they only count along their axes, as slices would."""
    while len(indices) > 1 and indices[0].ndim and indices[0].size:
        *others, last = indices
        if any(index.strides[-1] for index in others) or any(last.strides[:-1]):
            break
        if not np.array_equal(last[(0,) * (last.ndim - 1)], np.arange(shape[len(others)])):
            break
        indices = [index[..., 0] for index in others]
    return indices


def _scatter(x: Array, new: Array, *indices: Array, how: str) -> Array:
    where: Any = tuple(index.ravel() for index in _without_whole_axes(x.shape, indices))
    assert all((index >= 0).all() for index in where), "an index is out of range"
    result, new = x.copy(), new.reshape(len(where[0]), *x.shape[len(where) :])
    if how == "set":
        result[where] = new
    else:
        with np.errstate(all="ignore"):
            COMBINERS[how].at(result, where, new)
    return result


def _simplify_scatter(x: Value, new: Value, *indices: Value, how: str) -> Value | None:
    window = _as_window(indices)
    if window is not None and (how == "add" or (how == "set" and window.is_injective())):
        return update(x, new, window, how)
    return None


SCATTER = Primitive("scatter", _infer_scatter, _scatter, _simplify_scatter)


def scatter(x: Value, new: Value, indices: Sequence[Value], how: str = "set") -> Value:
    """`x` with `new` written or combined at `indices` (as in `gather`), in row-major order."""
    return emit(SCATTER, x, new, *indices, how=how)[0]
