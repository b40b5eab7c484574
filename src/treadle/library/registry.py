"""How NumPy's functions and `ndarray`'s methods find their traced versions."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any, NoReturn, TypeVar, cast

import numpy as np

from treadle.errors import UnsupportedError, located
from treadle.library.memory_order import with_numpys_order
from treadle.runtime.compiled import always_compiled
from treadle.tracing.dispatch import FUNCTIONS, MEMBERS
from treadle.tracing.trace import is_tracing
from treadle.tracing.tracer import Tracer

F = TypeVar("F", bound=Callable[..., Any])

_NOT_GIVEN = inspect.signature(np.sum).parameters["initial"].default


def _in_place_of(original: Callable[..., Any], function: F) -> F:
    """`function`, for callers that spell out NumPy's placeholder for an argument not given."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        given = next((k for k, x in enumerate(args) if x is _NOT_GIVEN), None)
        if given is not None:
            kwargs.update(list(zip(inspect.signature(original).parameters, args))[given:])
        return function(*args[:given], **{k: x for k, x in kwargs.items() if x is not _NOT_GIVEN})

    return cast("F", call)


def implements(*originals: Callable[..., Any], extra: Collection[str] = ()) -> Callable[[F], F]:
    """Make a function the traced version of these NumPy functions.

    The decorated function is fit to be public: outside a trace it calls the first of them, unless
    it is given one of the `extra` keywords, which NumPy lacks.
    """

    def register(function: F) -> F:
        function = with_numpys_order(originals[0].__name__, function)
        for original in originals:
            FUNCTIONS[original] = _in_place_of(original, function)
        alone = compiled(function)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if is_tracing():
                return function(*args, **kwargs)
            ours = any(name in kwargs for name in extra)
            return (alone if ours else originals[0])(*args, **kwargs)

        call.__doc__ = function.__doc__ or f"`numpy.{originals[0].__name__}`, for tracers too."
        return cast("F", call)

    return register


def compiled(function: F) -> F:
    """Make public a function that NumPy does not have: outside a trace it is compiled."""
    alone = functools.cache(lambda: always_compiled(function))

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (function if is_tracing() else alone())(*args, **kwargs)

    return cast("F", call)


def method(*names: str) -> Callable[[F], F]:
    """Give tracers a function as a method."""

    def register(function: F) -> F:
        for name in names:
            MEMBERS[name] = function
        return function

    return register


def attribute(
    name: str, getter: Callable[[Any], Any], setter: Callable[[Any, Any], None] | None = None
) -> None:
    MEMBERS[name] = property(getter, setter)


def unsupported(what: str, error: type[UnsupportedError] = UnsupportedError) -> NoReturn:
    advice = "Write it with other functions, or call it through td.callback."
    raise error(located(f"{what} cannot be compiled. {advice}"))


@method("__array_function__")
def _array_function(self: Tracer, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    if function not in FUNCTIONS:
        unsupported(f"{function.__module__}.{function.__name__}")
    return FUNCTIONS[function](*args, **kwargs)
