"""The methods, operators and attributes of a traced tensor.

Nearly all are PyTorch's own, called through `calling`. `SPECIAL` has the functions that deal in
Python's values, which never reach an operator.
"""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch

from treadle.errors import UnsupportedError, located
from treadle.torch._metadata import torch_dtype
from treadle.torch._source import conversions, devices, gradients, indexing
from treadle.torch._source.calling import call
from treadle.torch._source.session import session
from treadle.torch._source.tensor import Size, Tensor
from treadle.tracing import foreign, tensors
from treadle.tracing.operands import lift
from treadle.tracing.outside import rechecks
from treadle.tracing.outside.purity import ARITHMETIC
from treadle.tracing.source import branches, calls
from treadle.tracing.trace import current, is_tracing
from treadle.tracing.tracer import Form, Lens, Tracer, python_int

SPECIAL: dict[Any, Callable[..., Any]] = {
    torch.tensor: conversions.tensor,
    torch.as_tensor: conversions.as_tensor,
    torch.asarray: conversions.asarray,
    torch.from_numpy: conversions.from_numpy,
    torch.stack: conversions.stack,
    torch.unbind: conversions.unbind,
    torch.split: functools.partial(conversions.split, torch.split),
    torch.numel: lambda input: lift(input).size,
    torch.equal: conversions.equal,
    torch.allclose: conversions.allclose,
    torch.is_nonzero: branches.truth,
    **dict.fromkeys([torch.cat, torch.concat, torch.concatenate], conversions.cat),
}
_REFUSED = (
    "backward data_ptr register_hook register_post_accumulate_grad_hook retain_grad share_memory_ "
    "storage storage_offset untyped_storage __dlpack__ __reduce_ex__"
)
_REFUSED_ATTRIBUTES = "grad_fn is_leaf _base _version"
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_BY_UFUNC = {
    np.add: "__radd__", np.subtract: "__rsub__", np.multiply: "__rmul__", np.divide: "__rtruediv__",
    np.floor_divide: "__rfloordiv__", np.remainder: "__rmod__", np.power: "__rpow__",
}  # fmt: skip


def meaning(function: Any) -> Callable[..., Any]:
    """What to call for one of PyTorch's operators or methods."""
    name = getattr(function, "__name__", "")
    if function in SPECIAL:
        return SPECIAL[function]
    if getattr(torch.Tensor, name, None) is function and name in vars(Tensor):
        return vars(Tensor)[name]  # type: ignore[no-any-return]
    return functools.partial(call, function)


def _refuse(name: str, *_: Any, **__: Any) -> NoReturn:
    advice = "Do it outside the compiled function; for a gradient inside it, use td.grad."
    raise UnsupportedError(located(f"Tensor.{name} cannot be compiled. {advice}"))


def _method(function: Callable[..., Any], *first: Any) -> Callable[..., Any]:
    return lambda self, /, *args, **kwargs: function(*first, self, *args, **kwargs)


def _operator(name: str) -> Callable[..., Any]:
    def apply(self: Tensor, *others: Any) -> Any:
        is_array = any(
            isinstance(x, np.ndarray) or (isinstance(x, Tracer) and x.form is Form.ARRAY)
            for x in others
        )
        if not is_array:
            return call(getattr(torch.Tensor, name), self, *others)
        # With one of NumPy's arrays it is NumPy that computes, in PyTorch too.
        result = getattr(self._array, name)(*others)
        return self if result is self._array else tensors.dressed(result)

    return apply


def _size(self: Tensor, dim: Any = None) -> Any:
    shape = Size(self._array.shape)
    if dim is not None and not -len(shape) <= (dim := operator.index(dim)) < len(shape):
        raise IndexError(located(f"dimension {dim} is out of range for {len(shape)} dimensions"))
    return shape if dim is None else shape[dim]


def _stride(self: Tensor, dim: Any = None) -> Any:
    current().order_matters = True
    array, order = self._array, self._array.box.order
    has_gaps = isinstance(order, tuple) and any(factor != 1 for _, factor in order)
    if has_gaps or (strides := array.known_strides()) is None:
        _refuse("stride() of this view")
    found = tuple(map(python_int, strides))
    return found if dim is None else found[dim]


def _is_contiguous(self: Tensor, **options: Any) -> Any:
    current().order_matters = True
    return call(torch.Tensor.is_contiguous, self, **options)


def _to(self: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = devices.for_move(self, args, kwargs)
    return call(torch.Tensor.to, self, *args, **kwargs)


def _set_data(self: Tensor, new: Any) -> None:
    array = lift(new)
    if not (isinstance(array.box, Lens) and array.box.array is self._array and not array.path):
        self._rebind(lift(call(torch.detach, new)))  # Else it is the end of `x.data -= y`.


def _outside_attribute(self: Tensor, name: str) -> Any:
    world, ref = session().world, self._ref
    if ref is None or not isinstance(foreign.original(ref.value), torch.Tensor):
        raise AttributeError(f"'Tensor' object has no attribute {name!r}")
    rechecks.note(world, owner := world.original(ref), getattr, name)
    return world.value(world.script.attribute(owner, name))


def _grad(self: Tensor) -> Any:
    if self._ref is not None and not isinstance(self._ref.value, torch.Tensor):
        _refuse("grad of an argument")
    return None if self._ref is None else _outside_attribute(self, "grad")


def _getattr(self: Tensor, name: str) -> Any:
    """What only `ndarray` has keeps NumPy's meaning, and gives tensors."""
    if name.startswith("__") or not is_tracing():
        raise AttributeError(name)
    if self.__has__(name):
        return _outside_attribute(self, name)
    if not callable(found := getattr(self._array, name)):
        return found
    return lambda *a, **k: tensors.mapped(tensors.dressed, calls.callee(found)(*a, **k))


def _setattr(self: Tensor, name: str, value: Any) -> None:
    if name == "data":
        _set_data(self, value)
    elif name == "requires_grad":
        gradients.set_requires_grad(self, value)
    elif name in ("real", "imag"):
        getattr(self, name)[...] = value
    else:
        _refuse(f"{name} = ...")


def _array_ufunc(self: Tensor, ufunc: np.ufunc, name: str, *args: Any, **options: Any) -> Any:
    if name == "__call__" and ufunc in _BY_UFUNC and isinstance(args[0], np.generic):
        return getattr(self, _BY_UFUNC[ufunc])(args[0].item())  # It is the operator that asks.
    traced = functools.partial(self._array.__array_ufunc__, ufunc, name)
    return tensors.through_numpy(ufunc if name == "__call__" else None, traced, args, options)


def _array_function(self: Tensor, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    def traced(*args: Any, **kwargs: Any) -> Any:
        return self._array.__array_function__(function, types, args, kwargs)

    return tensors.through_numpy(function, traced, args, kwargs)


def _torch_function(cls: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    return meaning(function)(*args, **(kwargs or {}))


def _members() -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name in dir(torch.Tensor):
        member = inspect.getattr_static(torch.Tensor, name)
        if name[0] != "_" and (
            inspect.isfunction(member) or type(member) is type(torch.Tensor.add)
        ):
            found[name] = _method(call, member)
    arithmetic = [f"__{side}{name}__" for name in ARITHMETIC for side in ("", "r", "i")]
    others = [f"__{name}__" for name in (*_COMPARISONS, "neg", "pos", "abs", "invert")]
    found |= {name: _operator(name) for name in arithmetic + others if hasattr(torch.Tensor, name)}
    found |= {name: _method(_refuse, name) for name in _REFUSED.split()}
    found |= {name: property(_method(_refuse, name)) for name in _REFUSED_ATTRIBUTES.split()}
    for name in ("bool", "int", "float", "complex", "index", "len", "array"):
        found[f"__{name}__"] = _method(lambda n, x, *a, **k: _protocol(n, x, *a, **k), name)
    return found | {
        "shape": property(_size),
        "dtype": property(lambda x: torch_dtype(x._array.dtype)),
        "device": property(devices.device_of),
        "is_cpu": property(lambda x: x.device.type == "cpu"),
        "is_cuda": property(lambda x: x.device.type == "cuda"),
        "get_device": lambda x: x.device.index if x.is_cuda else -1,
        "to": _to,
        "cpu": lambda x, **k: _to(x, "cpu", **k),
        "cuda": lambda x, device=None, **k: _to(x, "cuda" if device is None else device, **k),
        "ndim": property(lambda x: x._array.ndim),
        "nbytes": property(lambda x: x._array.nbytes),
        "data": property(lambda x: call(torch.detach, x)),
        "grad": property(_grad),
        "requires_grad": property(gradients.requires_grad),
        "requires_grad_": gradients.set_requires_grad,
        "size": _size,
        "stride": _stride,
        "is_contiguous": _is_contiguous,
        "dim": lambda x: x._array.ndim,
        "numel": lambda x: x._array.size,
        "nelement": lambda x: x._array.size,
        "equal": conversions.equal,
        "allclose": conversions.allclose,
        "is_nonzero": lambda x: branches.truth(x),
        "item": conversions.item,
        "tolist": conversions.tolist,
        "numpy": conversions.numpy,
        "unbind": conversions.unbind,
        "split": _method(conversions.split, torch.Tensor.split),
        "new": lambda x, *a, **k: conversions.legacy(x.dtype, *a, **k),
        "new_tensor": lambda x, data, **k: conversions.tensor(data, **{"dtype": x.dtype} | k),
        "detach_": lambda x: x._rebind(lift(call(torch.detach, x))) or x,
        "__getitem__": indexing.getitem,
        "__setitem__": indexing.setitem,
        "__iter__": lambda x: iter([x[k] for k in range(len(x))]),
        "__reversed__": lambda x: x.flip(0),
        "__contains__": lambda x, y: bool((x == y).any()),
        "__hash__": lambda x: id(x),
        "__repr__": lambda x: f"<traced tensor {repr(x._array).removeprefix('<traced ')}",
        "__format__": lambda x, spec: format(x._array, spec),
        "__copy__": lambda x: Tensor(x._array),
        "__deepcopy__": lambda x, memo: x.detach().clone(),
        "__getattr__": _getattr,
        "__setattr__": _setattr,
        "__array_ufunc__": _array_ufunc,
        "__array_function__": _array_function,
        "__torch_function__": classmethod(_torch_function),
    }


def _protocol(name: str, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Python itself wants the contents. A tensor of one element will do for a number."""
    array = x._array if name in ("len", "array") or not x.ndim else x._array.reshape(())
    return getattr(array, f"__{name}__")(*args, **kwargs)


for _name, _member in _members().items():
    setattr(Tensor, _name, _member)
