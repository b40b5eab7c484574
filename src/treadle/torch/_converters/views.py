"""Operators that show a tensor's memory in another way, copy it, or write to it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

import treadle as td
from treadle.errors import ShapeError
from treadle.graph import formula, ops, sizes
from treadle.graph.dtypes import DType, is_inexact, kind
from treadle.graph.formula import Term
from treadle.graph.ir import Value
from treadle.graph.window import Window
from treadle.torch._converters.arguments import along, converted, decline_if, with_axis
from treadle.torch._importer import as_array, current_node, expected, result_dtype
from treadle.torch._metadata import example, first, hint, memory_order
from treadle.torch._registry import converts
from treadle.tracing.operands import (
    axes_of,
    axis_of,
    broadcast_to,
    broadcasting,
    length_of,
    require,
)
from treadle.tracing.tracer import Tracer, python_int
from treadle.transforms.custom import stop_gradient


def untracked(old: Value, new: Value, trains: bool) -> Value:
    """`new`, with the gradient of `old`: what a write leaves when autograd does not see it."""
    if kind(old.dtype) != "f" or not trains:
        return stop_gradient(new) if is_inexact(new.dtype) else new
    before = Term(old)
    zero = formula.where(formula.is_finite(before), Term(stop_gradient(old)) - before, 0)
    return (Term(stop_gradient(new)) - zero).value


@converts("detach")
def _detach(x: Tracer) -> Any:
    if not is_inexact(x.dtype):
        return x
    return x.seen_as(
        stop_gradient, lambda new: untracked(x.value, new, current_node().meta["trains"])
    )


@converts("view.dtype")
def _bitcast(x: Tracer, dtype: torch.dtype) -> Any:
    old, new = x.dtype, result_dtype()
    if old == new:
        return x
    decline_if({kind(old), kind(new)} & {"b", "c"}, "a view of bools or complex numbers")
    return x.seen_as(lambda v: _reinterpreted(v, new), lambda v: _reinterpreted(v, old))


def _reinterpreted(x: Value, dtype: DType) -> Value:
    """The same bytes as elements of another type. The lowest bytes of an element come first."""
    old, new = x.dtype.itemsize, dtype.itemsize
    if old == new:
        return ops.bitcast(x, dtype=dtype)
    bits, wide = as_array(ops.bitcast(x, dtype=np.dtype(f"u{old}"))), f"u{max(old, new)}"
    shifts = np.arange(0, 8 * max(old, new), 8 * min(old, new), dtype=wide)
    *outer, length = bits.shape
    if new < old:
        bits = (bits[..., None] >> shifts).reshape(*outer, length * len(shifts))
    else:
        parts = bits.reshape(*outer, length // len(shifts), len(shifts))
        bits = td.sum(converted(parts, shifts.dtype) << shifts, -1)
    return ops.bitcast(converted(bits, np.dtype(f"u{new}")).value, dtype=dtype)


def _to_pairs(x: Value) -> Value:
    return formula.stack([Term(x).real, Term(x).imag], -1).value


def _from_pairs(x: Value) -> Value:
    return formula.make_complex(Term(x).pick(-1, 0), Term(x).pick(-1, 1)).value


def _conjugate(x: Value) -> Value:
    return Term(x).conj().value


converts("view_as_real")(lambda x: x.seen_as(_to_pairs, _from_pairs))
converts("view_as_complex")(lambda x: x.seen_as(_from_pairs, _to_pairs))
converts("_conj")(lambda x: x.seen_as(_conjugate, _conjugate))
converts("_neg_view")(lambda x: x.seen_as(ops.neg, ops.neg))

# The importer casts these, and gives each memory of its own unless PyTorch would share it.
converts(
    "alias contiguous to _to_copy lift_fresh lift_fresh_copy resolve_conj resolve_neg",
    "prims::convert_element_type prims::view_of",
)(lambda x, *_, **__: x)
converts("clone prims::clone")(lambda x, **_: td.copy(x))


@converts("copy.default")
def _copy(x: Tracer, source: Any, non_blocking: bool = False) -> Value:
    return broadcast_to(converted(source, x.dtype).value, x.dims)


@converts("copy_.default")
def _copy_into(x: Tracer, source: Any, non_blocking: bool = False) -> Any:
    new = _copy(x, source)
    meta = current_node().meta
    x.assign(untracked(x.value, new, meta["trains"]) if meta["no_grad"] else new)
    return x


@converts("view.default reshape _unsafe_view _reshape_alias")
def _reshape(x: Tracer, shape: Sequence[Any], *_: Any) -> Any:
    result = td.reshape(x, list(shape))
    result.copied = None  # PyTorch has decided whether it is a view, and the importer follows it.
    return result


@converts("flatten.using_ints")
def _flatten(x: Tracer, start_dim: int = 0, end_dim: int = -1) -> Any:
    x, start = with_axis(x, start_dim)
    stop = axis_of(end_dim, x.ndim) + 1
    merged = python_int(sizes.product(x.dims[start:stop]))
    return _reshape(x, [*x.shape[:start], merged, *x.shape[stop:]])


converts("permute")(lambda x, dims: td.transpose(x, list(dims)))
converts("transpose.int")(lambda x, a, b: td.swapaxes(x, a, b) if x.ndim else x)
converts("t")(td.transpose)
converts("unsqueeze")(td.expand_dims)
converts("flip")(lambda x, dims: td.flip(x, tuple(dims)) if x.ndim else x)


@converts("squeeze.default squeeze.dim squeeze.dims")
def _squeeze(x: Tracer, dim: Any = None) -> Any:
    shape = example(first(current_node())).shape
    axes = axes_of(dim if x.ndim else None, x.ndim)
    ones = [axis for axis in axes if hint(shape[axis]) == 1]
    for axis in [axis for axis in axes if axis not in ones]:  # The result's rank cannot change.
        message = "this squeeze would remove an axis that PyTorch traced as longer than 1"
        require(ops.ne(ops.size_value(x.dims[axis]), 1), ShapeError, message)
    return td.squeeze(x, tuple(ones))


@converts("expand")
def _expand(x: Tracer, size: Sequence[Any], *, implicit: bool = False) -> Any:
    shape = [
        x.dims[axis] if isinstance(n, int) and n == -1 else length_of(n)
        for axis, n in enumerate(size, -len(size))
    ]
    return x.through(broadcasting(x.dims, tuple(shape)))


@converts("prims::broadcast_in_dim")
def _broadcast_in_dim(x: Tracer, shape: Sequence[Any], kept: Sequence[int]) -> Any:
    return _expand(td.expand_dims(x, [k for k in range(len(shape)) if k not in kept]), shape)


@converts("select.int")
def _select(x: Tracer, dim: int, index: Any) -> Any:
    return x[along(axis_of(dim, x.ndim), index)]


@converts("slice.Tensor")
def _slice(x: Tracer, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Any:
    end = None if isinstance(end, int) and end >= 2**62 else end
    return x[along(axis_of(dim, x.ndim), slice(start, end, step))]


@converts("split_with_sizes")
def _split_with_sizes(x: Tracer, lengths: Sequence[Any], dim: int = 0) -> Any:
    ends = list(itertools.accumulate(lengths, initial=0))
    td.check(ends[-1] == x.shape[dim], "the sizes of a split must add up to the tensor's")
    return [_slice(x, dim, start, end) for start, end in itertools.pairwise(ends)]


@converts("split.Tensor")
def _split(x: Tracer, length: Any, dim: int = 0) -> Any:
    return [_slice(x, dim, k * length, (k + 1) * length) for k in range(len(expected()))]


@converts("unbind.int")
def _unbind(x: Tracer, dim: int = 0) -> Any:
    return [_select(x, dim, k) for k in range(len(expected()))]


@converts("diagonal.default")
def _diagonal(x: Tracer, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Any:
    x = td.moveaxis(x, (dim1, dim2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    *steps, down, across = Window.whole(x.dims).steps
    steps.append(tuple(a + b for a, b in zip(down, across)))
    shape = (*x.dims[:-2], sizes.minimum(*x.dims[-2:]))
    return x.through(Window(shape, (0,) * x.ndim, tuple(steps)))


@converts("unfold")
def _unfold(x: Tracer, dimension: int, size: int, step: int) -> Any:
    if not x.ndim:
        return x[None][:size]
    axis, whole = axis_of(dimension, x.ndim), Window.whole(x.dims)
    td.check(x.shape[axis] >= size, "the window of unfold is longer than the tensor")
    starts = whole.slice(axis, 0, sizes.positive((x.dims[axis] - size) // step + 1), step)
    return x.through(
        Window((*starts.shape, size), whole.starts, (*starts.steps, whole.steps[axis]))
    )


@converts("as_strided")
def _as_strided(x: Tracer, size: Any, stride: Any, storage_offset: Any = None) -> Any:
    like = example(first(current_node()))
    order, own = memory_order(like), like.storage_offset()
    start = 0 if storage_offset is None else storage_offset - own
    known = all(isinstance(n, int) for n in (*size, *stride, start, *like.shape))
    decline_if(order is None or not known, "a tensor with gaps or symbolic sizes")
    last = start + sum((n - 1) * step for n, step in zip(size, stride))
    decline_if(0 not in size and (start < 0 or last >= like.numel()), "a view beyond the tensor")
    flat = _reshape(td.transpose(x, order), [like.numel()])
    return flat.through(Window(tuple(size), (start,), tuple((step,) for step in stride)))


def _scattered(view: Callable[..., Any]) -> Callable[..., Any]:
    """The operator that gives a copy of a tensor with one of its views replaced."""

    def scatter(x: Tracer, source: Any, *args: Any) -> Any:
        result = as_array(x)
        part = view(result, *args)
        part.assign(_copy(part, source))
        return result

    return scatter


converts("slice_scatter")(_scattered(_slice))
converts("select_scatter")(_scattered(_select))
converts("as_strided_scatter")(_scattered(_as_strided))
converts("diagonal_scatter")(_scattered(_diagonal))


@converts("cat.default prims::cat")
def _cat(tensors: Sequence[Tracer], dim: int = 0) -> Any:
    kept = [x for x in tensors if x.ndim == expected().ndim]  # An empty vector joins anything.
    return td.concatenate([converted(x, result_dtype()) for x in kept], dim)


@converts("stack")
def _stack(tensors: Sequence[Tracer], dim: int = 0) -> Any:
    return td.stack([converted(x, result_dtype()) for x in tensors], dim)


@converts("repeat")
def _repeat(x: Tracer, repeats: Sequence[Any]) -> Any:
    return np.tile(x, list(repeats))


@converts("constant_pad_nd")
def _pad(x: Any, pad: Sequence[Any], value: Any = 0) -> Any:
    widths = [*zip(pad[::2], pad[1::2]), *[(0, 0)] * (x.ndim - len(pad) // 2)]
    return td.pad(x, widths[::-1], value=converted(value, x.dtype)) if pad else x
