"""The constructors that Python writes for dataclasses and named tuples.

They have no source and run as they are. But their defaults come from outside, and may have changed.
"""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

from treadle.tracing.outside import containers, proxies, purity
from treadle.tracing.source import state
from treadle.tracing.source.functions import with_code
from treadle.tracing.trace import current


def with_live_defaults(function: Any, cls: type, callee: Callable[[Any], Any]) -> Any:
    """A constructor of `cls` whose defaults are shadows, and whose factories are converted."""
    world, fields = current().world, getattr(cls, "__dataclass_fields__", {}).values()
    factories = {id(x.default_factory) for x in fields if callable(x.default_factory)}
    defaults = set(map(id, [*(x.default for x in fields), *(function.__defaults__ or ())]))

    def shadow(x: Any) -> Any:
        return world.value(world.script.constant(x, "a default")) if world.knows(cls) else x

    def live(x: Any) -> Any:
        if id(x) in factories and not (isinstance(x, type) and purity.is_pure(x)):
            return lambda: proxies.resolved(callee(shadow(x))())
        is_fixed = containers.is_plain(x) or purity.module_of(x) == "dataclasses"
        return shadow(x) if id(x) in defaults and not is_fixed else x

    code, held = function.__code__, map(state.contents, function.__closure__ or ())
    own = {name: types.CellType(live(x)) for name, x in zip(code.co_freevars, held)}
    made = with_code(function, code, function.__globals__, own)
    made.__qualname__ = function.__qualname__  # A wrong argument's error shows it.
    made.__defaults__ = tuple(map(live, function.__defaults__ or ()))
    made.__kwdefaults__ = {name: live(x) for name, x in (function.__kwdefaults__ or {}).items()}
    return made
