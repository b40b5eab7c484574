"""Tensors to and from Python's numbers and lists, and NumPy's arrays.

A list whose length the run decides stays one array throughout, so its length costs no compile.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch

from treadle.errors import TorchCheckError, UnsupportedError, located
from treadle.graph import ops, sizes
from treadle.graph.dtypes import kind
from treadle.torch._converters.arguments import demand
from treadle.torch._importer import as_array
from treadle.torch._metadata import dtype_of, torch_dtype
from treadle.torch._source.calling import call, constant, on_each_path
from treadle.torch._source.devices import for_operands
from treadle.torch._source.session import session
from treadle.torch._source.tensor import Tensor
from treadle.tracing.operands import PYTHON_TYPES, axis_of, lift
from treadle.tracing.source import builtin, choices, lists, mixed, state
from treadle.tracing.tensors import dressed, plain
from treadle.tracing.trace import current
from treadle.tracing.tracer import Form, Tracer, python_int
from treadle.transforms.custom import stop_gradient


def _same_memory(x: Tracer) -> Tracer:
    return Tracer(x.box, Form.ARRAY, x.path, x.copied, x.read_only)


def numpy(x: Tensor, *, force: bool = False) -> Tracer:
    session().world.keeps_arrays = True
    return _same_memory(x._array)


def from_numpy(array: Any) -> Any:
    return Tensor(_same_memory(lift(array)))


def _has_run_time_lists() -> bool:
    return not state.context().without_source


def tolist(x: Tensor) -> Any:
    array = x._array
    if array.ndim != 1:
        return [tolist(row) for row in x] if array.ndim else array.item()
    if not _has_run_time_lists() or sizes.at_least(16, array.dims[0]):
        return array.tolist()
    wide = ops.cast(stop_gradient(array.value), dtype=np.dtype(PYTHON_TYPES[kind(array.dtype)]))
    return [lists.rows_of(wide, Form.PYTHON)]


def item(x: Tensor) -> Any:
    return as_array(stop_gradient(x._array.value)).item()


def equal(input: Any, other: Any) -> Any:
    if input.ndim != other.ndim or not all(m == n for m, n in zip(input.shape, other.shape)):
        return False
    return item(call(torch.eq, input, other).all())


def allclose(*args: Any, **kwargs: Any) -> Any:
    return item(call(torch.isclose, *args, **kwargs).all())


def unbind(input: Any, dim: Any = 0) -> Any:
    array = lift(input)
    axis = axis_of(dim, array.ndim) if array.ndim else 0
    is_plain = not _has_run_time_lists() or current().world.habits.unbinds_views
    if not array.ndim or is_plain or sizes.at_least(16, array.dims[axis]):
        return call(torch.unbind, input, dim)
    current().unbound.append((box := array.box.owner, box.last_written()))
    rows = lift(call(torch.movedim, input, axis, 0)).value
    return (lists.rows_of(rows, is_tensor=True),)


def split(original: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    """`split`, of which `x.split(1)` is a way to loop over an axis."""
    length, dim = (*args, kwargs.get("dim", 0))[:2] if args else (None, 0)
    if type(length) is int and length == 1 and lift(x).ndim:
        axis = axis_of(dim, lift(x).ndim)
        if not isinstance(lift(x).dims[axis], int) and python_int(lift(x).dims[axis]) > 0:
            return unbind(call(torch.unsqueeze, x, axis + 1), axis)
    return call(original, x, *args, **kwargs)


def _stacked(rows: lists.Rows) -> Any:
    """The items of part of a list as the rows of one tensor."""
    return choices.apply(dressed, lists.widest_array([rows]))


def _pieces(tensors: Any, name: str) -> list[Any]:
    tensors = builtin.ALWAYS[list](tensors)
    if lists.is_growing(tensors):
        demand(python_int(lists.length_of(tensors)) > 0, f"{name} expects a non-empty list")
    return tensors  # type: ignore[no-any-return]


def stack(tensors: Any, dim: Any = 0, *, axis: Any = None, **options: Any) -> Any:
    tensors, dim = _pieces(tensors, "stack"), dim if axis is None else axis
    if not lists.is_growing(tensors):
        return call(torch.stack, tensors, dim, **options)
    parts = [
        call(torch.movedim, _stacked(x), 0, dim)
        if isinstance(x, lists.Rows)
        else call(torch.unsqueeze, x, dim)
        for x in tensors
    ]
    return _joined(parts, dim, options)


def _joined(parts: list[Any], dim: Any, options: dict[str, Any]) -> Any:
    if len(parts) > 1 or options:
        return call(torch.cat, parts, dim, **options)
    return call(torch.clone, parts[0], memory_format=torch.contiguous_format)


def _end_to_end(rows: lists.Rows, dim: Any) -> Any:
    if rows.pool is not None:
        return dressed(lists.to_join([rows], "concatenate", int(dim))[0])
    stacked = _stacked(rows)
    if stacked.ndim == 1:
        raise TorchCheckError(located("zero-dimensional tensors cannot be concatenated"))
    axis = axis_of(dim, stacked.ndim - 1)
    return call(torch.flatten, call(torch.movedim, stacked, 0, axis), axis, axis + 1)


def cat(tensors: Any, dim: Any = 0, *, axis: Any = None, **options: Any) -> Any:
    tensors, dim = _pieces(tensors, "cat"), dim if axis is None else axis
    if not lists.is_growing(tensors):
        return call(torch.cat, tensors, dim, **options)
    return _joined(
        [_end_to_end(x, dim) if isinstance(x, lists.Rows) else x for x in tensors], dim, options
    )


def _natural_dtype(data: Any) -> torch.dtype:
    """What `torch.tensor` infers: Python's floats have the default dtype."""
    default = torch.get_default_dtype()
    if isinstance(data, lists.Rows):
        return _natural_dtype(data.sample() if data.pool is None else data.pool)
    if isinstance(data, choices.Choice):
        data = choices.parts(data)[1]
    if isinstance(data, list | tuple):
        found = [_natural_dtype(x) for x in data]
        return functools.reduce(torch.promote_types, found) if found else default
    x = lift(data)
    if x.weak and kind(x.dtype) in "fc":
        return default if kind(x.dtype) == "f" else torch.promote_types(default, torch.complex64)
    return torch_dtype(x.dtype)


def _check_device(device: Any) -> None:
    if (told := for_operands(device)) is not None and torch.device(told).type != "cpu":
        raise UnsupportedError(located(f"a tensor cannot be on {device} in a compiled function"))


def tensor(
    data: Any, *, dtype: Any = None, device: Any = None, requires_grad: Any = False, **_: Any
) -> Any:
    if requires_grad:
        return choices.apply(lambda x: x._marked(True), tensor(data, dtype=dtype, device=device))
    _check_device(device)
    session()
    if not builtin.is_dynamic(data):
        return Tensor(constant(torch.tensor(data, dtype=dtype)))
    if not isinstance(data, list | tuple | Tracer | Tensor | choices.Choice):
        data = builtin.ALWAYS[list](data)
    wanted = dtype_of(dtype or _natural_dtype(data))
    if isinstance(data, list | tuple):  # An item may be any tensor of one element.
        data = [_as_item(x) for x in data]

    def made(data: Any) -> Tensor:
        return Tensor(as_array(stop_gradient(ops.cast(lift(data).value, dtype=wanted))))

    return choices.apply(made, mixed.widest(plain(data)) if not lists.is_growing(data) else data)


def _as_item(x: Any) -> Any:
    if isinstance(x, Tensor):
        return x._array.reshape(())
    return [_as_item(part) for part in x] if isinstance(x, list | tuple) else x


def as_tensor(data: Any, dtype: Any = None, device: Any = None) -> Any:
    def converted(data: Any) -> Any:
        is_array = isinstance(data, Tracer) and data.form is Form.ARRAY
        data = from_numpy(data) if is_array else data
        if not isinstance(data, Tensor):
            return tensor(data, dtype=dtype)
        return data if dtype is None else call(torch.Tensor.to, data, dtype)

    _check_device(device)
    return choices.apply(converted, data)


def asarray(obj: Any, *, dtype: Any = None, device: Any = None, copy: Any = None, **_: Any) -> Any:
    made = as_tensor(obj, dtype, device)
    return on_each_path(lambda x: call(torch.clone, x), (made,), {}) if copy else made


def legacy(dtype: torch.dtype | None, *args: Any, device: Any = None) -> Any:
    """`torch.Tensor(...)`, `torch.LongTensor(...)` and `x.new(...)`, which take data or sizes."""
    dtype = dtype or torch.get_default_dtype()
    first = args[0] if args else 0
    is_size = hasattr(first, "numel") and isinstance(first, tuple)
    if isinstance(first, Tensor):
        return call(torch.Tensor.to, first, dtype)
    if not is_size and (isinstance(first, list | tuple | range) or getattr(first, "ndim", None)):
        return tensor(first, dtype=dtype, device=device)
    return call(torch.empty, *(args or [0]), dtype=dtype, device=device)
