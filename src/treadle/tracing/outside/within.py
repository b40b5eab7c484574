"""The outside objects that a call of plain Python can come to, from those that it is handed."""

from __future__ import annotations

import gc
import logging
import sys
import types
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from treadle.tracing.dispatch import Inlined
from treadle.tracing.outside import purity
from treadle.tracing.outside.namespaces import names_by
from treadle.tracing.source import origins

_MOST_SEARCHED = 200_000  # Past this, the call is taken to reach everything.
_ATOMS = {type(None), bool, int, float, complex, str, bytes}
# Each of these leads to most of the process.
_ENDS = (type, types.ModuleType, types.FrameType, types.TracebackType, logging.Logger)


def memory_of(x: Any) -> Any:
    """What keeps the elements of a view. The collector does not follow that link."""
    while issubclass(type(x), np.ndarray | np.flatiter) and x.base is not None:
        x = x.base
    return x


def _held(x: Any) -> list[Any]:
    """What an object refers to, with the links that the collector does not see."""
    cls, found = type(x), gc.get_referents(x)
    if issubclass(cls, np.ndarray | np.flatiter):
        has_objects = issubclass(cls, np.ndarray) and x.dtype == object
        return [*found, memory_of(x), *(np.asarray(x).flat if has_objects else ())]
    if cls in (np.broadcast, np.nditer):
        return list(x.iters if cls is np.broadcast else x.operands)
    if issubclass(cls, weakref.ref):
        return [*found, weakref.ref.__call__(x)]
    if cls in weakref.ProxyTypes:
        try:
            return [x.__reduce_ex__.__self__]
        except (ReferenceError, AttributeError):
            return []
    return [x.__wrapped__] if issubclass(cls, Inlined) and hasattr(x, "__wrapped__") else found


def library_of(x: Any) -> str | None:
    """The package of a function or a class, if that may keep its users' objects in its globals."""
    space = origins.namespace_of(x)
    package = origins.package_of(name := space.get("__name__"))
    is_library = origins.is_library_code(str(space.get("__file__")), name)
    return package if is_library and package not in (*origins.FRAMEWORKS, "scipy") else None


def _state_of(package: str) -> Iterator[Any]:
    """The variables of a package's modules and classes."""
    for name, module in list(sys.modules.items()):
        for x in list(vars(module).values()) if origins.package_of(name) == package else ():
            if issubclass(type(x), type) and x.__module__ == name:
                yield from vars(x).values()
            yield x


class Within:
    """It follows what objects hold, the variables that the user's functions among them name, and
    the globals of the libraries that the rest come from."""

    def __init__(self, handed: list[Any]) -> None:
        self._found: dict[int, Any] = {}
        self._variables: set[tuple[int, str]] = set()
        self._packages: set[str | None] = {None}
        self._code: set[int] = set()  # The functions and classes whose package is known.
        waiting = list(handed)
        while waiting and len(self._found) < _MOST_SEARCHED:
            if id(x := waiting.pop()) not in self._found and not issubclass(type(x), _ENDS):
                self._found[id(x)] = x
                waiting += [y for y in self._next(x) if type(y) not in _ATOMS]
        self._is_cut_short = bool(waiting)

    def _next(self, x: Any) -> list[Any]:
        if type(x) is not types.FunctionType:
            return [*_held(x), *self._globals(type(x))]
        if not origins.is_users_function(x):
            return [] if purity.is_ours(x) else [x.__closure__, x.__defaults__, *self._globals(x)]
        names = names_by(x.__code__, "LOAD_GLOBAL") & (space := x.__globals__).keys()
        self._variables |= {(id(space), name) for name in names}
        return [x.__closure__, x.__defaults__, *map(space.get, names)]

    def _globals(self, code: Any) -> list[Any]:
        package = None if id(code) in self._code else library_of(code)
        self._code.add(id(code))
        if package in self._packages:
            return []
        self._packages.add(package)
        return list(_state_of(str(package)))

    def has(self, x: Any) -> bool:
        return self._is_cut_short or id(x) in self._found or id(memory_of(x)) in self._found

    def names(self, space: Any, name: Any) -> bool:
        """Whether one of the functions reads this variable of a module."""
        return type(name) is str and (id(space), name) in self._variables
