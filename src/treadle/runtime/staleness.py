"""Noticing when a variable or a static argument that a traced function read has changed."""

from __future__ import annotations

import functools
import sysconfig
import types
from collections.abc import Iterable
from itertools import chain
from typing import Any

import numpy as np

from treadle.errors import is_library_file
from treadle.tracing.source.origins import names_in
from treadle.tracing.source.state import slot_names

_MISSING = object()
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _same(old: Any, new: Any) -> bool:
    plain = type(old) is type(new) and type(old) in (int, float, str)
    return old is new or (plain and repr(old) == repr(new))


class _Identity:
    """Equal only for the same object, which it keeps alive so that its address is not reused."""

    def __init__(self, target: Any) -> None:
        self.target = target

    def __hash__(self) -> int:
        return id(self.target)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.target is self.target


def static_key(x: Any, depth: int = 3) -> Any:
    """What a static argument is known by. Setting one of its attributes makes it another."""
    if isinstance(x, float | complex | np.inexact):
        return type(x), repr(x)  # The zeros differ, and NaN is itself.
    if isinstance(x, slice):
        return slice, static_key((x.start, x.stop, x.step), depth)
    if depth and type(x) in (tuple, list, set, dict):
        items = chain.from_iterable(x.items()) if type(x) is dict else x
        return type(x), *(static_key(item, depth - 1) for item in items)
    try:
        hash(known := x)
    except TypeError:
        known = _Identity(x)
    has_state = depth and not callable(x) and not isinstance(x, types.ModuleType)
    state = getattr(x, "__dict__", None) if has_state else None
    if has_state and hasattr(x, "__slots__"):
        state = {name: getattr(x, name, None) for name in slot_names(type(x))} | (state or {})
    return type(x), known, static_key(state, depth) if state else None


class Bindings:
    """The variables that some functions, and the helpers that they name, could have read."""

    def __init__(self, functions: Iterable[Any]) -> None:
        self.globals: list[tuple[dict[str, Any], str, Any]] = []
        self.cells: list[tuple[types.CellType, str, Any]] = []
        seen: dict[Any, Any] = {}
        stack = [(function, True) for function in functions]
        while stack:
            found, called = stack.pop()
            if id(found) not in seen or called > seen[id(found)][1]:
                seen[id(found)] = found, called
                stack += [(x, False) for x in self._visit(found, called)]

    def _visit(self, function: Any, called: bool) -> list[Any]:
        """Record what one function reads, and return the objects that it leads to."""
        if isinstance(function, functools.partial):
            return [function.func, *function.args, *function.keywords.values()]
        if isinstance(function, types.MethodType):
            return [function.__func__]
        if not isinstance(function, types.FunctionType):
            inner = (
                vars(function).get("__wrapped__") if hasattr(function, "compile_count") else None
            )
            return [inner] if inner else []
        code, file = function.__code__, function.__code__.co_filename
        cells = [(c, n, _contents(c)) for c, n in zip(function.__closure__ or (), code.co_freevars)]
        if is_library_file(file) or (file.startswith(_INSTALLED) and not called):
            return [value for _, _, value in cells]
        self.cells += cells
        names = sorted(names_in(code))
        spaces = [function.__globals__]
        found = [value for _, _, value in cells]
        for space in spaces:
            for name in names:
                if (value := space.get(name, _MISSING)) is not _MISSING:
                    self.globals.append((space, name, value))
                    found.append(value)
                    if _is_users_module(value) and all(vars(value) is not s for s in spaces):
                        spaces.append(vars(value))
        return found

    def rebound(self) -> str | None:
        """The name of a variable that no longer has the value that was traced, if any."""
        for space, name, value in self.globals:
            if space.get(name) is not value and not _same(value, space.get(name, _MISSING)):
                return name
        for cell, name, value in self.cells:
            if (now := _contents(cell)) is not value and not _same(value, now):
                return name
        return None


def _is_users_module(x: Any) -> bool:
    file = vars(x).get("__file__") if isinstance(x, types.ModuleType) else None
    return file is not None and not file.startswith(_INSTALLED) and not is_library_file(file)
