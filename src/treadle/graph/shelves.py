"""Giving back the memory of a constant whose contents a back end keeps in a layout of its own.

Graphs outlive their compile, and would hold every weight a second time. So a constant that can be
made again is *shelved*, with all its views: they let go of their memory. Reading the `data` of one
brings them back, as the next compile does. Whoever holds an array of that memory still keeps it.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from treadle.graph.build import CONSTANTS, key_by_address
from treadle.graph.dtypes import UINT8, Array
from treadle.graph.ir import Value
from treadle.pages import aligned_empty, sealed

_LEAST_BYTES = 1 << 17
_SLOT = vars(Value)["data"]
_lock = threading.RLock()
_shelves: weakref.WeakKeyDictionary[Value, _Shelf] = weakref.WeakKeyDictionary()


class _Layout(NamedTuple):
    """An array without its memory, as `np.ndarray` takes it."""

    shape: tuple[int, ...]
    dtype: Any
    offset: int
    strides: tuple[int, ...]

    @staticmethod
    def of(array: Array) -> _Layout:
        offset = array.ctypes.data - _owner(array).ctypes.data
        return _Layout(array.shape, array.dtype, offset, array.strides)

    def on(self, memory: Array) -> Array:
        return np.ndarray(self.shape, self.dtype, memory.ravel("K").view(UINT8), *self[2:])


def _owner(array: Array) -> Array:
    """The array that keeps the memory, of which this one may be a view."""
    x: Any = array
    while (x := getattr(x, "base", None)) is not None:
        array = x if isinstance(x, np.ndarray) else array
    return array


class _Shelf:
    def __init__(self, array: Array, refill: Callable[[Array], None]) -> None:
        self.layout, self.size, self.refill = _Layout.of(array), array.nbytes, refill
        self.memory = weakref.ref(_owner(array))
        self.held: list[tuple[weakref.ref[Value], _Layout]] = []

    def take(self, value: Value, array: Array) -> None:
        CONSTANTS.pop(key_by_address(array), None)
        self.held.append((weakref.ref(value), _Layout.of(array)))
        value.__class__ = _Shelved
        _SLOT.__set__(value, self)

    def bring_back(self) -> None:
        if (memory := self.memory()) is None:
            memory = aligned_empty((self.size,), UINT8)
            self.refill(self.layout.on(memory))
            self.memory = weakref.ref(_owner(sealed(memory)))
        for ref, layout in self.held:
            if (value := ref()) is not None:
                _SLOT.__set__(value, array := layout.on(memory))
                value.__class__ = Value
                CONSTANTS[key_by_address(array)] = value
        self.held = []


class _Shelved(Value):
    """A constant whose slot holds its shelf. It changes class, so that no other value pays."""

    __slots__ = ()

    @property
    def data(self) -> Array:  # type: ignore[override]
        with _lock:
            if isinstance(shelf := _SLOT.__get__(self), _Shelf):
                shelf.bring_back()
            return _SLOT.__get__(self)  # type: ignore[no-any-return]


def can_remake(constant: Value, refill: Callable[[Array], None]) -> None:
    """Say that a function writes a constant's contents into an array. It must not hold either."""
    with _lock:
        array = constant.data
        assert array is not None
        owner = _owner(array)
        is_dense = array.transpose(np.argsort(array.strides)).flags.f_contiguous
        if is_dense and owner.flags.forc and owner.nbytes == array.nbytes >= _LEAST_BYTES:
            _shelves[constant] = _Shelf(array, refill)


def put_away() -> None:
    """Shelve every constant that can be made again."""
    with _lock:
        out = [(x, shelf) for x, shelf in _shelves.items() if type(x) is Value]
        by_owner = {}
        for x, shelf in out:
            owner = _owner(_SLOT.__get__(x))
            shelf.memory, by_owner[id(owner)] = weakref.ref(owner), shelf
        for ref in CONSTANTS.valuerefs() if out else ():
            if type(value := ref()) is Value:
                array = _SLOT.__get__(value)
                if (own := by_owner.get(id(_owner(array)))) is not None:
                    own.take(value, array)
