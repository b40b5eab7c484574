"""The outside objects that a call of plain Python can come to, from those that it is handed."""

from __future__ import annotations

import array
import ctypes
import gc
import logging
import mmap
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
_SMALL_BYTES = 1 << 20
_ATOMS = {type(None), bool, int, float, complex, str, bytes}
_FOUND = (np.ndarray, bytearray, array.array, mmap.mmap)  # Only their holders write to these.
_C_FUNCTION = type(ctypes.memset).__mro__[1]
# Each of these leads to most of the process.
_ENDS = (type, types.ModuleType, types.FrameType, types.TracebackType)


def memory_of(x: Any) -> Any:
    """What keeps the elements of a view. The collector does not follow that link."""
    while issubclass(type(x), np.ndarray | np.flatiter) and x.base is not None:
        x = x.base
    return memory_of(x.obj) if type(x) is memoryview else x


def is_small(x: Any) -> bool:
    """Whether an array is so quick to copy that every call is taken to write to it."""
    return type(x) is np.ndarray and x.nbytes <= _SMALL_BYTES


def _is_shared(x: Any) -> bool:
    """Whether an array's memory belongs to code in C, such as a simulator, where no search goes."""
    if type(x) is not np.ndarray or not x.flags.writeable:
        return False
    return not (isinstance(owner := memory_of(x), _FOUND) or purity.is_ours(owner))


def _held(x: Any) -> list[Any]:
    """What an object refers to, with the links that the collector does not see."""
    cls, found = type(x), gc.get_referents(x)
    if issubclass(cls, np.ndarray | np.flatiter):
        has_objects = issubclass(cls, np.ndarray) and x.dtype == object
        return [*found, memory_of(x), *(np.asarray(x).flat if has_objects else ())]
    if issubclass(cls, logging.Logger):  # The rest of it leads to most of the process.
        return purity.users_handlers(x)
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
        for x in (
            list(getattr(module, "__dict__", {}).values())
            if origins.package_of(name) == package
            else ()
        ):
            if issubclass(type(x), type) and x.__module__ == name:
                yield from vars(x).values()
            yield x


class Search:
    """It follows what objects hold, and the variables that the user's code among them names."""

    def __init__(self, handed: list[Any]) -> None:
        self._found: dict[int, Any] = {}
        self.variables: set[tuple[int, str]] = set()
        self.packages: set[str] = set()  # The libraries that it has met.
        self._code: set[int] = set()  # The functions and classes that have been looked behind.
        waiting = list(handed)
        while waiting and len(self._found) < _MOST_SEARCHED:
            if id(x := waiting.pop()) not in self._found and not issubclass(type(x), _ENDS):
                self._found[id(x)] = x
                waiting += [y for y in self._next(x) if type(y) not in _ATOMS]
        self._has_all = bool(waiting)

    def _next(self, x: Any) -> list[Any]:
        if type(x) is not types.FunctionType:
            return [*_held(x), *self._behind(type(x))]
        if not origins.is_users_function(x):
            return [] if purity.is_ours(x) else [x.__closure__, x.__defaults__, *self._behind(x)]
        names = names_by(x.__code__, "LOAD_GLOBAL") & (space := x.__globals__).keys()
        self.variables |= {(id(space), name) for name in names}
        found = list(map(space.get, names))
        for module in (y for y in found[:] if type(y) is types.ModuleType):
            if origins.is_users_module(module.__name__):
                found += map(vars(module).get, names_by(x.__code__, "LOAD_ATTR", "LOAD_METHOD"))
        return [x.__closure__, x.__defaults__, *found]

    def _behind(self, code: Any) -> list[Any]:
        """The user's methods in a class. The libraries of a class or a function are noted."""
        if id(code) in self._code:
            return []
        self._code.add(id(code))
        found: list[Any] = []
        for each in code.__mro__ if isinstance(code, type) else [code]:
            if isinstance(each, type) and origins.is_users_class(each):
                found += vars(each).values()
            elif (package := library_of(each)) is not None:
                self.packages.add(package)
        return found

    def has(self, x: Any) -> bool:
        return self._has_all or id(x) in self._found or id(memory_of(x)) in self._found


class Within:
    """All that a search finds from some objects, and from the globals of their libraries.

    Those take longest, so `libraries` keeps the search of each for other calls.
    """

    def __init__(self, handed: list[Any], libraries: dict[str, Search] | None = None) -> None:
        libraries = {} if libraries is None else libraries
        self._searches = [Search(handed)]
        # A function in C may be handed an address, or have kept one.
        self._is_in_c = any(issubclass(type(x), _C_FUNCTION) for x in handed)
        for search in self._searches:  # It grows.
            for name in search.packages:
                if name not in libraries:
                    libraries[name] = Search(list(_state_of(name)))
                self._searches += [libraries[name]] * (libraries[name] not in self._searches)

    def has(self, x: Any) -> bool:
        return any(search.has(x) for search in self._searches)

    def may_write(self, array: Any) -> bool:
        return self._is_in_c or _is_shared(array) or self.has(array)

    def names(self, space: Any, name: Any) -> bool:
        """Whether one of the functions reads this variable of a module."""
        return type(name) is str and any((id(space), name) in x.variables for x in self._searches)
