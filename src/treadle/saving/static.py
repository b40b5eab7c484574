"""Knowing a saved function's static argument again, in another process and with no pickle.

The file holds a digest of the value. A call's argument is digested in the same way, so only the
caller's own objects are ever looked into.
"""

from __future__ import annotations

import copyreg
import enum
import functools
import hashlib
import inspect
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from treadle.tracing import foreign

PLAIN = (type(None), bool, int, float, complex, str, bytes)
_CODE = ("co_code", "co_consts", "co_names", "co_varnames", "co_freevars", "co_exceptiontable")
_NOTES = ("__module__", "__doc__", "__annotations__", "__firstlineno__", "__slotnames__")


class Fixed:
    """A static argument, which is now part of the graph. `text` is for people to read."""

    def __init__(self, text: str, digest: str | None = None) -> None:
        """`digest` is empty if the value had none, and None if the file is too old to hold one."""
        self.text, self.digest = str(text), digest
        self.is_plain = self.text in ("True", "False") or self.text.startswith(("'", '"'))

    @staticmethod
    def of(x: Any) -> Fixed:
        return x if isinstance(x, Fixed) else Fixed(_describe(x), _digest(x))

    def objection(self, x: Any) -> str | None:
        """What `x` is instead, unless it is surely the value that was saved."""
        if x is self:
            return None
        if type(x) in PLAIN and self.digest is None:
            return None if repr(x) == self.text else repr(x)
        if self.digest:
            same = self.digest == (x.digest if isinstance(x, Fixed) else _digest(x))
        else:
            named = isinstance(x, np.dtype | np.ufunc | np.generic | enum.Enum) or _is_importable(x)
            same = self.digest is None and named and _describe(x) == self.text
        if same:
            return None
        if (text := _describe(x)) != self.text:
            return text
        return "one that cannot be shown to be the same. Leave it out to use the saved one."

    def __repr__(self) -> str:
        return self.text


def _describe(x: Any) -> str:
    named = getattr(x, "__qualname__", None)
    by_address = inspect.getattr_static(type(x), "__repr__") is object.__repr__
    return str(named or (f"a {type(x).__qualname__}" if by_address else repr(x)))


def _digest(x: Any) -> str:
    """Equal only for equal values. Empty if some part of `x`, such as a lock, cannot be read."""
    try:
        return _Digests().of(x).hex()
    except Exception:  # `__reduce_ex__` may raise anything.
        return ""


def _is_importable(x: Any) -> bool:
    """Whether its module and name find `x` in any process. A script's names do not."""
    module, name = getattr(x, "__module__", None), getattr(x, "__qualname__", None)
    if not isinstance(module, str) or not isinstance(name, str) or module == "__main__":
        return False
    found = sys.modules.get(module)
    return functools.reduce(lambda a, b: getattr(a, b, None), name.split("."), found) is x


class _Digests:
    def __init__(self) -> None:
        self._depth = 0
        self._seen: dict[int, tuple[Any, bytes]] = {}  # Each is kept, so that its id stays its own.

    def of(self, x: Any) -> bytes:
        if type(x) in PLAIN:
            return hashlib.sha256((hex(x) if type(x) is int else ascii(x)).encode()).digest()
        if id(x) not in self._seen:
            self._seen[id(x)] = x, b"%32d" % self._depth  # For a part that leads back to it.
            self._depth += 1
            digest = hashlib.sha256(f"<{type(x).__name__}>".encode())
            for part in self._parts(x):
                raw = type(part) is memoryview
                digest.update(hashlib.sha256(part).digest() if raw else self.of(part))
            self._depth -= 1
            self._seen[id(x)] = x, digest.digest()
        return self._seen[id(x)][1]

    def _parts(self, x: Any) -> Iterator[Any]:
        """What tells `x` from others of its type."""
        if type(x) in (tuple, list):
            yield from x
        elif type(x) in (dict, types.MappingProxyType):
            yield from x.items()
        elif type(x) in (set, frozenset):  # Their order differs between processes.
            yield from sorted(map(self.of, x))
        elif isinstance(x, np.dtype):
            yield repr(x)
        elif isinstance(x, np.ufunc | types.ModuleType):
            yield x.__name__
        elif isinstance(x, enum.Enum):
            yield from (type(x).__module__, type(x).__qualname__, x.name, x.value)
        elif type(x) is np.ndarray or isinstance(x, np.generic) or foreign.is_tensor(x):
            array = np.asarray(foreign.on_host(x) if foreign.is_tensor(x) else x)
            yield from (array.dtype, array.shape)
            yield array.tolist() if array.dtype.hasobject else array.ravel().view(np.uint8).data
        elif _is_importable(x):
            yield from (x.__module__, x.__qualname__)
        else:
            yield from _definition(x)


def _definition(x: Any) -> Iterator[Any]:
    """What an object was made from, as `copy` would ask it, or a function or class written."""
    if isinstance(x, types.FunctionType):
        yield from (x.__module__, x.__qualname__, x.__code__, x.__defaults__, x.__kwdefaults__)
        yield from ([cell.cell_contents for cell in x.__closure__ or ()], vars(x))
    elif isinstance(x, types.CodeType):
        yield from (getattr(x, field) for field in _CODE)
    elif isinstance(x, type):
        own = {k: v for k, v in vars(x).items() if k not in _NOTES and not _is_bookkeeping(k, v)}
        yield from (x.__qualname__, x.__bases__, own)
    elif isinstance(x, types.MethodType):
        yield from (x.__func__, x.__self__)
    elif type(x) is functools.partial:
        yield from (x.func, x.args, x.keywords, vars(x))
    elif isinstance(x, staticmethod | classmethod):
        yield x.__func__
    elif isinstance(x, property):
        yield x.fget
    elif isinstance(x, functools.cached_property):
        yield x.func
    else:
        reduce: Any = copyreg.dispatch_table.get(type(x))
        recipe = reduce(x) if reduce else x.__reduce_ex__(4)
        yield type(x)
        if isinstance(recipe, str):  # A global, by its name.
            yield from (recipe, getattr(x, "__wrapped__", None))
            return
        yield from (list(part) if isinstance(part, Iterator) else part for part in recipe)
        # Its own `__getstate__` may have left something out.
        if inspect.getattr_static(x, "__getstate__") is not object.__getstate__:
            yield getattr(x, "__dict__", None)


def _is_bookkeeping(name: str, member: Any) -> bool:
    """Whether Python put this in a class for its own use."""
    slots = (types.GetSetDescriptorType, types.MemberDescriptorType)
    dunder = name.startswith("__") and not callable(member)
    return dunder or name == "_abc_impl" or isinstance(member, slots)
