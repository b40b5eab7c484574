"""Noticing writes inside the arrays and objects that a function closes over."""

from __future__ import annotations

import collections
import functools
import operator
import sys
import types
from collections.abc import Iterable
from typing import Any

import numpy as np

from treadle.errors import is_library_file
from treadle.graph.dtypes import Array
from treadle.runtime import foreign

_LIMIT = 20_000  # Past this many objects, looking would be slower than tracing again.
_SEQUENCES = (list, tuple, set, frozenset, collections.deque)


def _is_users(cls: type) -> bool:
    module = sys.modules.get(cls.__module__)
    if is_library_file(getattr(module, "__file__", None) or ""):
        return False
    return cls.__module__.partition(".")[0] not in sys.stdlib_module_names or module is None


def _parts(x: Any) -> list[Any] | None:
    """The objects that `x` holds, or None if it is nothing to look into."""
    if isinstance(x, dict):
        return [*x, *x.values()]
    if isinstance(x, _SEQUENCES):
        return list(x)
    if isinstance(x, functools.partial):
        return [x.func, x.args, x.keywords]
    if isinstance(x, types.MethodType):
        return [x.__self__, x.__func__]
    if isinstance(x, types.FunctionType):
        return [x.__defaults__, x.__kwdefaults__, vars(x).get("__wrapped__")]
    if isinstance(x, type):
        own = vars(x).items() if _is_users(x) else None
        return None if own is None else [*x.__bases__, *(v for n, v in own if n[:2] != "__")]
    if isinstance(x, types.SimpleNamespace) or _is_users(type(x)):
        names = (n for cls in type(x).__mro__ for n in getattr(cls, "__slots__", ()))
        slots = [getattr(x, name, None) for name in names if not name.startswith("__")]
        return [type(x), *slots, *getattr(x, "__dict__", {}).values()]
    is_wrapper = callable(x) and hasattr(x, "__wrapped__")  # Compiled functions are among these.
    return [x.__wrapped__] if is_wrapper else None


def _contents(x: Any) -> Array | None:
    array = foreign.as_numpy(x) if foreign.is_tensor(x) else x
    return array if isinstance(array, np.ndarray) and not array.dtype.hasobject else None


def _same_bits(a: Array | None, b: Array) -> bool:
    if a is None or (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    if a.nbytes < 1 << 14 or a.itemsize not in (1, 2, 4, 8):
        return a.tobytes() == b.tobytes()
    return np.array_equal(a.view(f"u{a.itemsize}"), b.view(f"u{a.itemsize}"))


class Watch:
    """A record of all that can be reached from some objects."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.holders: list[tuple[Any, list[Any]]] = []
        self.arrays: list[tuple[Any, Array]] = []
        seen, stack = set[int](), list(roots)
        while stack and len(seen) < _LIMIT:
            x = stack.pop()
            if id(x) in seen:
                continue
            seen.add(id(x))
            if (array := _contents(x)) is not None:
                if array.flags.writeable or isinstance(array.base, np.ndarray):
                    self.arrays.append((x, array.copy()))
            elif (parts := _parts(x)) is not None:
                self.holders.append((x, parts))
                stack += parts
        self.is_complete = not stack

    def has_changed(self) -> bool:
        for holder, parts in self.holders:
            now = _parts(holder) or []
            if len(now) != len(parts) or not all(map(operator.is_, now, parts)):
                return True
        return not self.is_complete or not all(_same_bits(_contents(x), a) for x, a in self.arrays)
