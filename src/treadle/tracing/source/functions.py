"""The converted version of a function: the same globals and closure, with rewritten code."""

from __future__ import annotations

import importlib
import types
from typing import Any

from treadle.tracing.source import prelude
from treadle.tracing.source.compiling import converted_code
from treadle.tracing.source.jumps import RUNTIME
from treadle.tracing.source.origins import is_users_function
from treadle.tracing.trace import current


def converted(function: types.FunctionType) -> Any:
    """None if the function is a library's, or its source cannot be found."""
    if function.__globals__ is not vars(prelude):
        if not is_users_function(function):
            return None
        current().functions[function] = None
    code = converted_code(function.__code__, function.__globals__)
    if code is None:
        return None
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
    cells[RUNTIME] = types.CellType(importlib.import_module("treadle.tracing.source.runtime"))
    closure = tuple(cells[name] for name in code.co_freevars)
    made = types.FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    made.__kwdefaults__ = function.__kwdefaults__
    return made


def run_prelude(name: str, *args: Any, **kwargs: Any) -> Any:
    return converted(getattr(prelude, name))(*args, **kwargs)
