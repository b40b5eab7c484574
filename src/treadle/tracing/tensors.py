"""Traced tensors, as far as tracing knows them, and the table by which it reaches their meaning.

A traced tensor is a tracer in PyTorch's dress: `treadle.torch._source` gives it PyTorch's methods
and operators. Loops, branches and NumPy's functions work on the tracer inside.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle.tracing import trees
from treadle.tracing.dispatch import TORCH
from treadle.tracing.tracer import Form, Tracer, wrap

# The parts of PyTorch that are converted like the user's code. The rest is operators.
_CONVERTED = (
    "torch.nn.modules.", "torch.nn.utils.", "torch.distributions.", "torch.utils._contextlib",
    "torch.optim.swa_utils",
)  # fmt: skip
_NDARRAY = frozenset(dir(np.ndarray))
_SETTINGS = ("dtype", "device", "layout", "memory_format", "finfo", "iinfo")
# NumPy gives a tensor for a tensor from these, as it does from a ufunc.
_BY_METHOD = {
    np.argmax, np.argmin, np.argsort, np.clip, np.cumprod, np.cumsum, np.moveaxis, np.repeat,
    np.reshape, np.round, np.squeeze, np.swapaxes, np.take, np.transpose,
}  # fmt: skip


class TracedTensor:
    """What stands for a tensor. The one subclass is also a `torch.Tensor`."""

    _array: Tracer
    _is_leaf = False  # The function has made it, and asked for its gradient.

    def __traced__(self) -> Tracer:
        return self._array

    def __reaches__(self) -> list[Tracer]:
        return [self._array]

    if TYPE_CHECKING:

        def __getitem__(self, index: Any) -> Any: ...

    def __has__(self, name: str) -> bool:
        """False for what only `ndarray` has. Those work, but `hasattr` must not find them."""
        return name[0] == "_" or hasattr(sys.modules["torch"].Tensor, name) or name not in _NDARRAY


def is_converted(module: str | None) -> bool:
    """Whether this is a module of PyTorch's whose source is converted."""
    return str(module).startswith(_CONVERTED) and module != "torch.nn.modules.module"


def is_setting(x: Any) -> bool:
    """Whether `x` is a dtype, a device or another of PyTorch's small immutable values."""
    return type(x).__name__ in _SETTINGS and type(x).__module__ == "torch"


def is_from_torch(cls: type) -> bool:
    """Whether a class is PyTorch's, or derives from one that is."""
    return any(str(base.__module__).partition(".")[0] == "torch" for base in cls.__mro__)


def is_module(x: Any) -> bool:
    cls = getattr(sys.modules.get("torch.nn"), "Module", None)
    return cls is not None and issubclass(type(x), cls)


def dressed(x: Any, is_tensor: bool = True) -> Any:
    """A tensor that shares a tracer's memory. Python numbers and all else stay as they are."""
    if not is_tensor or not isinstance(x, Tracer) or x.weak:
        return x
    return TORCH["tensor"](x if x.form is Form.ARRAY else wrap(x.value, Form.ARRAY))


def like(model: Any, x: Any) -> Any:
    """`x`, as a tensor if the model is one."""
    return dressed(x, isinstance(model, TracedTensor))


def mapped(function: Callable[[Any], Any], x: Any) -> Any:
    """`x` with a function applied to what its containers hold. They are copied only if need be."""
    parts, cls = x, type(x)
    if cls is dict or cls is slice:
        parts = x.values() if cls is dict else (x.start, x.stop, x.step)
    elif not (cls is tuple or cls is list or (issubclass(cls, tuple) and hasattr(x, "_make"))):
        return function(x)
    if not parts or all(map(operator.is_, new := [mapped(function, y) for y in parts], parts)):
        return x
    if cls is dict or cls is slice:
        return dict(zip(x, new)) if cls is dict else slice(*new)
    return trees.with_items(x, new) if hasattr(x, "_make") else cls(new)


def _bare(x: Any) -> Any:
    if isinstance(x, TracedTensor):
        return x._array
    return TORCH["dtype"](x) if is_setting(x) and type(x).__name__ == "dtype" else x


def plain(x: Any) -> Any:
    """`x` for code that works on tracers: with arrays for tensors, and NumPy's dtypes."""
    return mapped(_bare, x) if "torch" in sys.modules else x


def found_in(x: Any) -> list[TracedTensor]:
    found: list[TracedTensor] = []

    def note(part: Any) -> Any:
        found.extend([part] if isinstance(part, TracedTensor) else [])
        return part

    if "torch" in sys.modules:
        mapped(note, x)
    return found


def through_numpy(original: Any, traced: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call the traced version of one of NumPy's functions, or one of ours, on some tensors."""
    result = traced(*plain(args), **plain(kwargs))
    is_ours = str(getattr(original, "__module__", "")).startswith("treadle")
    of_tracer = isinstance(getattr(original, "__self__", None), Tracer)
    keeps_kind = isinstance(original, np.ufunc) or is_ours or original in _BY_METHOD
    if not keeps_kind or of_tracer or not (given := found_in((args, kwargs))):
        return result
    if (out := kwargs.get("out")) is not None:
        return out[0] if type(out) is tuple and len(out) == 1 else out
    same = {id(x._array): x for x in given}
    return mapped(lambda y: same[id(y)] if id(y) in same else dressed(y), result)
