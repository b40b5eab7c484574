"""Matching a call's arguments with a function's parameters.

Defaults are filled in and keywords put in their places, so that calls which are spelled differently
share a program. A decorator's wrapper can tell those spellings apart, and may take other arguments
than it claims to. So it gets them as they were given, and its signature only lends them names.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
import types
from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple

import numpy as np

from treadle.tracing import tensors
from treadle.tracing.dispatch import Inlined
from treadle.tracing.outside.purity import is_ours

_Parameter = inspect.Parameter
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Argument(NamedTuple):
    name: str
    value: Any
    is_keyword: bool  # It could not have been passed by position.
    default: Any


def _anything(*args: Any, **kwargs: Any) -> None:
    pass


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """The signature that a function claims to have."""
    if tensors.is_module(function):
        return _without_defaults(signature_of(function.forward))  # type: ignore[attr-defined]
    with contextlib.suppress(ValueError):
        if not isinstance(function, np.ufunc):  # A ufunc refuses its own defaults.
            return inspect.signature(function)
    return inspect.signature(_anything)


def own_signature(function: Callable[..., Any]) -> inspect.Signature:
    """`signature_of`, unless it is a wrapper that names all its parameters itself."""
    open_ended = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
    if type(function) is types.FunctionType and not function.__code__.co_flags & open_ended:
        return inspect.signature(function, follow_wrapped=False)
    return signature_of(function)


def _without_defaults(signature: inspect.Signature) -> inspect.Signature:
    """The parameters that every call passes."""
    named = [p for p in _positional(signature) if p.default is p.empty]
    rest = [
        _Parameter("_args", _Parameter.VAR_POSITIONAL),
        _Parameter("_kwargs", _Parameter.VAR_KEYWORD),
    ]
    return signature if len(named) == len(signature.parameters) else inspect.Signature(named + rest)


def _positional(signature: inspect.Signature) -> list[inspect.Parameter]:
    return [p for p in signature.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]


def _is_ours(function: Any) -> bool:
    return is_ours(function) or issubclass(type(function), Inlined)


def _layers(function: Any) -> list[Any] | None:
    """A callable, and all that it passes its arguments on to. None if one of them may not."""
    if type(function) is types.MethodType:
        return _layers(function.__func__)
    claims = hasattr(function, "__wrapped__") or getattr(function, "__signature__", None)
    if tensors.is_module(function) or (claims and not _is_ours(function)):  # A module has hooks.
        return None
    if type(function) is functools.partial or hasattr(function, "__wrapped__"):
        inner = _layers(getattr(function, "__wrapped__", None) or function.func)
    elif claims or type(function) is types.FunctionType:
        inner = []
    else:
        is_class = isinstance(function, type)
        call = function.__init__ if is_class else type(function).__call__
        inner = _layers(call) if type(call) is types.FunctionType else []
    return None if inner is None else [function, *inner]


def _definition(layers: list[Any]) -> list[Any]:
    """What a signature is made from. Reloading a module in place changes it."""
    found: list[Any] = []
    for x in layers:
        if type(x) is functools.partial:
            found += x.keywords.values()
        elif type(x) is types.FunctionType:
            found += x.__code__, x.__defaults__, *(x.__kwdefaults__ or {}).values()
    return found


class Parameters:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._read()

    def _read(self) -> None:
        self.signature, layers = signature_of(self._function), _layers(self._function)
        self._layers, self._defined = layers, _definition(layers or [])
        plain = _positional(self.signature)
        is_plain = layers is not None and len(plain) == len(self.signature.parameters)
        # How many positional arguments fill every parameter; negative if no number does.
        self.count = len(plain) if is_plain else -1
        self._defaults = tuple(p.default for p in plain if p.default is not p.empty)
        is_python = layers and type(layers[-1]) is types.FunctionType
        self._innermost: Any = layers[-1] if layers and is_python else _anything
        self._its_defaults = self._innermost.__defaults__

    def with_defaults(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """The quick part of `bound`, for a call with no keywords."""
        if self._innermost.__defaults__ is not self._its_defaults:
            self._read()
        missing = self.count - len(args)
        return args + self._defaults[-missing:] if 0 < missing <= len(self._defaults) else args

    def bound(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        """The arguments to trace the function with. Raises `TypeError` if they do not fit."""
        if not kwargs and len(filled := self.with_defaults(args)) == self.count:
            return filled, kwargs
        if self._layers is None:
            return self._as_given(args, kwargs)
        now = _definition(self._layers)
        if len(now) != len(self._defined) or any(map(operator.is_not, now, self._defined)):
            self._read()
        bound = self.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return bound.args, bound.kwargs

    def _as_given(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        if kwargs and _is_ours(self._function):  # `argnums` and `in_axes` count positions.
            with contextlib.suppress(TypeError):
                bound = _without_defaults(self.signature).bind(*args, **kwargs)
                return bound.args, bound.kwargs
        return args, kwargs

    def names(self, count: int, keywords: Container[str], extra: str = "arg{}") -> list[str]:
        """A name for each positional argument, which none of the keywords has."""
        names = [p.name for p in _positional(self.signature)][:count]
        names += map(extra.format, range(count - len(names)))
        return [f"{name}_" if name in keywords else name for name in names]

    def spelled_out(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Argument]:
        """Each of a call's arguments, in the order of their leaves."""
        args, kwargs = self.bound(args, kwargs)
        names = [*self.names(len(args), kwargs, "input_{}"), *kwargs]
        claimed = [p.name for p in _positional(self.signature)]
        own = self.signature.parameters if self._layers is not None else {}
        for k, (name, value) in enumerate(zip(names, [*args, *kwargs.values()])):
            is_keyword = k >= len(args) and names[: k + 1] != claimed[: k + 1]
            default = own[name].default if name in own else _Parameter.empty
            yield Argument(name, value, is_keyword, default)
