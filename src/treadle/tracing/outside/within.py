"""The outside objects that a call of plain Python can come to, from those that it is handed."""

from __future__ import annotations

import collections
import gc
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from treadle.tracing.outside import purity
from treadle.tracing.outside.namespaces import names_by
from treadle.tracing.source import origins

_MOST_SEARCHED = 2000


def memory_of(x: Any) -> Any:
    """What keeps the elements of a view. The collector does not follow that link."""
    while issubclass(type(x), np.ndarray | np.flatiter) and x.base is not None:
        x = x.base
    return x


def _operands(x: Any) -> tuple[Any, ...]:
    """Nor does it see what NumPy's iterators hold."""
    return x.iters if type(x) is np.broadcast else x.operands if type(x) is np.nditer else ()


def _will_run(x: Any) -> bool:
    """Whether handing it over is likely to run the user's functions that it holds."""
    cls = type(x)
    return cls is types.FunctionType or purity.is_memoised(x) or issubclass(cls, Iterator)


class Within:
    """Only the nearest objects are searched."""

    def __init__(self, handed: list[Any]) -> None:
        self._found: dict[int, Any] = {}
        self._variables: set[tuple[int, str]] = set()
        waiting, runs_code = collections.deque(handed), any(map(_will_run, handed))
        while waiting and len(self._found) < _MOST_SEARCHED:
            cls = type(x := waiting.popleft())
            if id(x) in self._found or issubclass(cls, type | types.ModuleType):
                continue
            if cls is not types.FunctionType:
                self._found[id(x)] = x
                waiting += (*gc.get_referents(x)[:_MOST_SEARCHED], memory_of(x), *_operands(x))
            elif runs_code and origins.is_users_function(x):
                self._found[id(x)], space = x, x.__globals__
                names = names_by(x.__code__, "LOAD_GLOBAL") & space.keys()
                self._variables |= {(id(space), name) for name in names}
                waiting += (x.__closure__, x.__defaults__, *map(space.get, names))

    def has(self, x: Any) -> bool:
        return id(x) in self._found or id(memory_of(x)) in self._found

    def names(self, space: Any, name: Any) -> bool:
        """Whether one of the functions reads this variable of a module."""
        return type(name) is str and (id(space), name) in self._variables
