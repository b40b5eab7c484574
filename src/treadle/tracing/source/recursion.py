"""When a function that calls itself is traced as the loop that `stacks` makes of it.

Recursion is first followed as Python would, which suits trees of Python objects. If it goes on and
on over numbers, or is refused, tracing starts over with the loop.
"""

from __future__ import annotations

import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

from treadle.tracing.dispatch import Inlined
from treadle.tracing.outside import proxies
from treadle.tracing.source import deferred, mixed, state
from treadle.tracing.trace import Again, current

_MOST_CALLS = 16  # That are followed, if only numbers change from one to the next.


def _function(callee: Any) -> Any:
    """The function behind a method, or behind `td.jit`."""
    callee = callee.__func__ if type(callee) is types.MethodType else callee
    while issubclass(type(callee), Inlined):
        callee = current().world.inside(callee.__wrapped__)
    return callee


def _key(code: types.CodeType) -> tuple[str, str]:
    return code.co_filename, code.co_qualname


def is_looped(callee: Callable[[], Any], varying: tuple[Any, ...]) -> bool:
    """Asked by each call of such a function. `callee` gives what its own name means there."""
    key, looped = _key(sys._getframe(1).f_code), current().world.habits.looped
    calls = state.context().recursive_calls
    if key not in looped:
        calls[key] += 1
        numbers = all(map(mixed.is_scalar, varying)) and deferred.is_traced(varying)
        if calls[key] <= _MOST_CALLS or not numbers or not _is_itself(callee, key):
            return False
        looped.add(key)
        raise Again
    return _is_itself(callee, key)


def _is_itself(callee: Callable[[], Any], key: tuple[str, str]) -> bool:
    """It is not if a decorator or a subclass comes between the calls."""
    function = _function(callee())
    return type(function) is types.FunctionType and _key(function.__code__) == key


def default_of(callee: Any, name: str) -> Any:
    default = inspect.signature(_function(callee)).parameters[name].default
    if default is inspect.Parameter.empty:
        raise TypeError(f"a recursive call is missing the argument {name!r}")
    return proxies.resolved(default)


def before_refusing() -> None:
    """Trace again, with loops for the functions that have called themselves."""
    looped = current().world.habits.looped
    if new := {key for key, count in state.context().recursive_calls.items() if count > 2} - looped:
        looped |= new
        raise Again
