"""The converted version of a function."""

from __future__ import annotations

import importlib
import types
from typing import Any

from treadle.tracing.source import prelude
from treadle.tracing.source.compiling import converted_code
from treadle.tracing.source.jumps import RUNTIME
from treadle.tracing.source.origins import is_users_function
from treadle.tracing.trace import current

_CONVERTED_MODULES = {
    prelude.__name__,
    "treadle.tracing.as_statements",
    *(f"treadle.tracing.draws.{name}" for name in ("legacy", "picking", "python")),
}


def with_code(
    function: Any, code: types.CodeType, space: dict[str, Any], cells: dict[str, Any]
) -> Any:
    """A function like this one, but for its code, its globals and its closure's cells."""
    runtime = types.CellType(importlib.import_module("treadle.tracing.source.runtime"))
    closure = tuple(runtime if name == RUNTIME else cells[name] for name in code.co_freevars)
    made = types.FunctionType(code, space, function.__name__, function.__defaults__, closure)
    made.__kwdefaults__, made.__doc__ = function.__kwdefaults__, function.__doc__
    return made


def converted(function: Any) -> Any:
    """What to call for a function of the user's, or of the traced code. None for a library's."""
    world, code, space = current().world, function.__code__, function.__globals__
    if world.ref_of(function) is not None and not world.knows(function):
        return function  # A shadow.
    if type(space) is dict and not _is_converted_module(space):
        if not is_users_function(function):
            return None
        return world.function(world.script.constant(function, function.__name__))
    if (new := converted_code(code, space)) is None:
        return function
    return with_code(function, new, space, dict(zip(code.co_freevars, function.__closure__ or ())))


def _is_converted_module(space: dict[str, Any]) -> bool:
    """Whether these are the globals of the part of Treadle that is written as a user's code is."""
    name = str(space.get("__name__"))
    return name in _CONVERTED_MODULES or name.startswith("treadle.tracing.source.containers.")


def special_method(x: Any, name: str) -> Any:
    """A method of `x`'s class, bound and converted. None if it has none that can be."""
    method = getattr(x.__class__, name, None)
    found = converted(method) if type(method) is types.FunctionType else None
    return found and types.MethodType(found, x)


def run_prelude(name: str, *args: Any, **kwargs: Any) -> Any:
    return converted(getattr(prelude, name))(*args, **kwargs)
