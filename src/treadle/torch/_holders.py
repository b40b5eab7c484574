"""Looking into objects that keep what they hold in C, and not in attributes."""

from __future__ import annotations

import array
import contextvars
import ctypes
import functools
import gc
import operator
import types
import weakref
from collections.abc import Callable
from typing import Any

Opener = Callable[[Any], tuple[Any, ...]]


def _referents(x: Any) -> tuple[Any, ...]:
    return tuple(gc.get_referents(x))


_VIEWS: Any = (types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))
_CALLABLES = (operator.itemgetter, operator.methodcaller, type(functools.cmp_to_key(max)))
_BUFFERS = (bytearray, memoryview, array.array, ctypes.Array, ctypes.c_int.__base__)
_OPENERS: list[tuple[Any, Opener]] = [
    ((*_VIEWS, *_CALLABLES), _referents),
    (_BUFFERS, lambda x: (bytes(x),)),
    (contextvars.ContextVar, lambda x: (x.get(None), x in contextvars.copy_context())),
    (weakref.ref, lambda x: (x(),)),
    (slice, lambda x: (x.start, x.stop, x.step)),
    (BaseException, lambda x: x.args),
]


def opener_of(x: Any) -> Opener | None:
    """A function that gives what such an object holds now."""
    if type(x) is types.BuiltinMethodType and isinstance(x.__self__, list | dict | set):
        return lambda method: (method.__self__,)
    return next((opener for classes, opener in _OPENERS if issubclass(type(x), classes)), None)
