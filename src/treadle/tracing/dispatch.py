"""What tracing knows of the layers above it: tables that they fill, and a class to extend."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from treadle import system


class Inlined:
    """A callable of Treadle's own around a user's function. Traced code calls it as it is."""

    __wrapped__: Any

    def inlining_reads(self) -> list[str]:
        """What such a call depends on, as expressions of a script with `{}` for this object."""
        raise NotImplementedError


class _Table(dict[Any, Callable[..., Any]]):
    """A dict that takes in another package's functions only once the user has imported it."""

    def __init__(self) -> None:
        self._waiting: dict[str, Callable[[], object]] = {}
        self._started: set[str] = set()
        self._lock = threading.RLock()
        system.hold_while_forking(self._lock)

    def when_imported(self, module: str, register: Callable[[], object]) -> None:
        self._waiting[module] = register

    def __contains__(self, key: object) -> bool:
        for module in [name for name in list(self._waiting) if name in sys.modules]:
            with self._lock:  # Another thread must not find the table half filled.
                if module in self._waiting and module not in self._started:
                    self._started.add(module)
                    self._waiting[module]()
                    del self._waiting[module]
        return super().__contains__(key)

    def __missing__(self, key: Any) -> Callable[..., Any]:
        if key not in self:
            raise KeyError(key)
        return self[key]

    def get(self, key: Any, default: Any = None, /) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


# NumPy's and SciPy's functions and ufuncs, each with the version to call while tracing.
FUNCTIONS = _Table()

# An array's methods, operators and properties, by name. A tracer looks its own up here.
MEMBERS: dict[str, Any] = {}


# What a traced method gives to leave the call to the library itself.
DECLINED: Any = object()


def traced_method(x: Any, name: str) -> Callable[..., Any] | None:
    """The traced version of a method of a library's object, which takes the object first.

    `FUNCTIONS` has it under the class and the name. For an array, the class is its dtype's. A call
    of a class is its "__new__", and "__array_function__" answers all of NumPy's functions.
    """
    cls = type(x.dtype) if type(x) is np.ndarray else type(x)
    if name == "__call__" and issubclass(cls, type):
        cls, name = x, "__new__"
    found: Callable[..., Any] | None = FUNCTIONS.get((cls, name))
    return found


# What PyTorch's things mean, from `treadle.torch._source`. It is looked at only once one is met.
#   "tensor"(tracer): a tensor with that memory.      "dtype"(dtype): NumPy's, for one of PyTorch's.
#   "callee"(function, discarded): what to call for one of PyTorch's callables, or None.
#   "shadow"(world, ref): the shadow of a module or of another of PyTorch's objects, or None.
#   "given"(tracer, ref): the tensor for an argument, or for one from outside.
TORCH = _Table()
