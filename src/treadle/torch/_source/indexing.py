"""`x[index]` for tensors. Unlike NumPy, PyTorch takes the integers before the index tensors."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from treadle.errors import located
from treadle.graph import ops, sizes
from treadle.graph.dtypes import BOOL, UINT8, kind
from treadle.torch._importer import as_array
from treadle.torch._source.calling import call, on_each_path
from treadle.torch._source.operators import detached
from treadle.torch._source.session import session
from treadle.torch._source.tensor import Tensor
from treadle.tracing.operands import lift, size_of
from treadle.tracing.source import lists, mixed
from treadle.tracing.tensors import plain
from treadle.tracing.trace import current
from treadle.tracing.tracer import Tracer, python_int


def _items(index: Any) -> list[Any]:
    """The parts of an index, with tracers for all that are not None, slices or an ellipsis."""
    if type(index) is list and len(index) < 32 and not lists.is_growing(index):
        nested = (list, tuple, slice, torch.Tensor, np.ndarray, type(None), type(...))
        index = tuple(index) if any(isinstance(x, nested) for x in index) else index
    items = []
    for item in plain(index if isinstance(index, tuple) else (index,)):
        if not (item is None or item is ... or isinstance(item, slice)):
            item = lift(np.zeros(0, np.int64) if type(item) is list and not item else item)
            if kind(item.dtype) not in "biu":
                raise IndexError(located("tensors used as indices must hold integers or bools"))
            is_mask = item.dtype == UINT8 and not item.weak
            item = as_array(ops.cast(item.value, dtype=BOOL)) if is_mask else item
        elif isinstance(item, slice):
            item = slice(_signed(item.start), _signed(item.stop), item.step)
        items.append(item)
    return items


def _signed(bound: Any) -> Any:
    """A bound with its sign under a guard, so that the slice has a size that can broadcast."""
    if not isinstance(bound, Tracer) or current().example(size := size_of(bound)) is None:
        return bound
    is_negative = current().is_negative(size)
    return python_int(-sizes.maximum(-size, 1) if is_negative else sizes.positive(size))


def _split(x: Tracer, index: Any) -> tuple[Tracer, Any]:
    """The view that the slices and integers give, and the index that remains for it, if any."""
    items, first, then = _items(index), list[Any](), list[Any]()
    for item in items:
        is_array = isinstance(item, Tracer) and (item.ndim > 0 or item.dtype == BOOL)
        if isinstance(item, Tracer) and not is_array and not item.weak:
            item = item[()]  # As a number, it gives a view.
        first += [slice(None)] * (item.ndim if item.dtype == BOOL else 1) if is_array else [item]
        if is_array or item is ...:
            then.append(item)
        elif not isinstance(item, Tracer):
            then.append(slice(None))
    view = x[tuple(first) if any(item is ... for item in items) else (*first, ...)]
    if not any(isinstance(item, Tracer) for item in then):
        return view, None
    return view, then[0] if len(then) == 1 else tuple(then)


def _get(x: Tensor, index: Any) -> Tensor:
    view, rest = _split(x._array, index)
    found = view if rest is None else view[rest]
    return Tensor(detached(found) if session().stops_gradients else found)


def _set(x: Tensor, index: Any, new: Any) -> None:
    array = detached(x._array) if session().stops_gradients else x._array
    view, rest = _split(array, index)
    new = lift(plain(new))
    if rest is None and new.ndim <= view.ndim:
        call(torch.Tensor.fill_ if new.weak else torch.Tensor.copy_, Tensor(view), _operand(new))
    else:
        view[... if rest is None else rest] = as_array(ops.cast(new.value, dtype=view.dtype))


def _operand(x: Tracer) -> Any:
    return x if x.weak else Tensor(x if x.ndim else as_array(x))


def getitem(x: Tensor, index: Any) -> Any:
    return on_each_path(_get, (x, mixed.as_index(index)), {})


def setitem(x: Tensor, index: Any, new: Any) -> None:
    on_each_path(_set, (x, mixed.as_index(index), new), {})
