"""How NumPy's functions and `ndarray`'s methods find their traced versions."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar, cast

from treadle.errors import UnsupportedError, located
from treadle.tracing.dispatch import FUNCTIONS
from treadle.tracing.trace import Outer, is_tracing
from treadle.tracing.tracer import Tracer

F = TypeVar("F", bound=Callable[..., Any])


def implements(*originals: Callable[..., Any]) -> Callable[[F], F]:
    """Make a function the traced version of these NumPy functions.

    The decorated function is fit to be public: outside a trace it calls the first of them.
    """

    def register(function: F) -> F:
        for original in originals:
            FUNCTIONS[original] = function

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            return (function if is_tracing() else originals[0])(*args, **kwargs)

        return cast("F", call)

    return register


def compiled(function: F) -> F:
    """Make public a function that NumPy does not have: outside a trace it is compiled."""
    alone = functools.cache(lambda: Outer.jit(function))

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (function if is_tracing() else alone())(*args, **kwargs)

    return cast("F", call)


def method(*names: str) -> Callable[[F], F]:
    """Give tracers a function as a method."""

    def register(function: F) -> F:
        for name in names:
            setattr(Tracer, name, function)
        return function

    return register


def attribute(name: str, getter: Callable[[Any], Any]) -> None:
    setattr(Tracer, name, property(getter))


def unsupported(what: str) -> NoReturn:
    advice = "Write it with other functions, or call it through td.callback."
    raise UnsupportedError(located(f"{what} cannot be compiled. {advice}"))


@method("__array_function__")
def _array_function(self: Tracer, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    if function not in FUNCTIONS:
        unsupported(f"{function.__module__}.{function.__name__}")
    return FUNCTIONS[function](*args, **kwargs)
