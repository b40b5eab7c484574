"""Lists that are items of run-time lists or dicts, and `array.array`.

All the lists that one line makes keep their items in one *pool*, and each is known by a number.
So they can differ in length, and a change to one is seen under all its names.
"""

from __future__ import annotations

import array
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from treadle.tracing.source import state
from treadle.tracing.source.storage import StandIn, as_int, at, part, put


class _Sequence(StandIn):
    """What a list can do, by way of a plain copy of it. Subclasses do the quick things in place."""

    def __traced__(self) -> Any:
        return self._items()

    def __iter__(self) -> Any:
        k = 0
        while k < len(self):  # It may grow meanwhile.
            yield self._at(k)
            k += 1

    def __reversed__(self) -> Any:
        k = len(self) - 1
        while 0 <= k < len(self):
            yield self._at(k)
            k -= 1

    def _checked(self, k: Any, message: str) -> int:
        size, k = len(self), as_int(k)
        if not -size <= k < size:
            raise IndexError(f"{self.like.__name__} {message} out of range")
        return k + size if k < 0 else k  # type: ignore[no-any-return]

    def __getitem__(self, k: Any) -> Any:
        if isinstance(k, slice):
            return self._like(self._items()[k])
        return self._at(self._checked(k, "index"))

    def __setitem__(self, k: Any, item: Any) -> None:
        if isinstance(k, slice):
            items = self._items()
            items[k] = item
            self._store(items)
        else:
            self._put(self._checked(k, "assignment index"), item)

    def __delitem__(self, k: Any) -> None:
        items = self._items()
        del items[k]
        self._store(items)

    def pop(self, k: Any = -1) -> Any:
        if not len(self):
            raise IndexError(f"pop from empty {self.like.__name__}")
        if type(k) is int and k == -1:
            item = self._at(len(self) - 1)
            self._shorten(len(self) - 1)
            return item
        items = self._items()
        item = items.pop(k)
        self._store(items)
        return item

    def extend(self, items: Any) -> None:
        for item in list(items):
            self.append(item)

    def __iadd__(self, items: Any) -> Any:
        self.extend(items)
        return self

    def _store(self, items: Any) -> None:
        self._shorten(0)
        self.extend(items)

    def insert(self, k: Any, item: Any) -> None:
        items = self._items()
        items.insert(k, item)
        self._store(items)

    def remove(self, item: Any) -> None:
        self.pop(self.index(item))

    def reverse(self) -> None:
        self._store(self._items()[::-1])

    def index(self, item: Any) -> Any:
        return self._items().index(item)

    def count(self, item: Any) -> Any:
        return self._items().count(item)

    def __contains__(self, wanted: Any) -> bool:
        return any(item == wanted for item in self)

    def __add__(self, other: Any) -> Any:
        if not isinstance(other, self.like):
            return NotImplemented
        return self._like(self._items() + list(other))

    def __radd__(self, other: Any) -> Any:
        if not isinstance(other, self.like):
            return NotImplemented
        return self._like(list(other) + self._items())

    def __mul__(self, times: Any) -> Any:
        return self._like(self._items() * times)

    __rmul__ = __mul__

    def __imul__(self, times: Any) -> Any:
        self._store(self._items() * times)
        return self

    def __eq__(self, other: Any) -> Any:
        return self._items() == (list(other) if isinstance(other, self.like) else other)

    def __ne__(self, other: Any) -> Any:
        return self._items() != (list(other) if isinstance(other, self.like) else other)


@dataclass(eq=False, repr=False)
class Pool:
    """By a list's number: where its items start, how many there are, and how many there can be."""

    items: list[Any] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    capacities: list[int] = field(default_factory=list)


class TracedList(_Sequence, state.Reference):
    """Each pool has a subclass of its own."""

    like = list
    pool: ClassVar[Pool]

    def __init__(self, number: int) -> None:
        self.number = number

    def __reaches__(self) -> tuple[Any, ...]:
        return (self.number,)

    def __rebuild__(self, number: int) -> TracedList:
        return type(self)(number)

    def _start_with(self, items: list[Any]) -> Any:
        pool = self.pool
        self.number = len(pool.starts)
        pool.starts.append(len(pool.items))
        pool.lengths.append(len(items))
        pool.capacities.append(len(items))
        pool.items.extend(items)
        return self

    def _span(self) -> tuple[int, int]:
        return at(self.pool.starts, self.number), len(self)

    def __len__(self) -> int:
        return at(self.pool.lengths, self.number)  # type: ignore[no-any-return]

    def _items(self) -> list[Any]:
        return part(self.pool.items, *self._span())

    def _like(self, items: list[Any]) -> Any:
        return items

    def _at(self, k: int) -> Any:
        return at(self.pool.items, at(self.pool.starts, self.number) + k)

    def _put(self, k: int, item: Any) -> None:
        put(self.pool.items, at(self.pool.starts, self.number) + k, item)

    def _shorten(self, length: int) -> None:
        put(self.pool.lengths, self.number, length)

    def append(self, item: Any) -> None:
        pool, (start, length) = self.pool, self._span()
        if length == at(pool.capacities, self.number):
            put(pool.starts, self.number, len(pool.items))
            put(pool.capacities, self.number, 2 * length + 4)
            for k in range(2 * length + 4):
                pool.items.append(at(pool.items, start + k) if k < length else item)
        self._put(length, item)
        put(pool.lengths, self.number, length + 1)

    def clear(self) -> None:
        self._shorten(0)

    def copy(self) -> Any:
        return self._items()

    __copy__ = copy

    def sort(self, *, key: Any = None, reverse: bool = False) -> None:
        self._store(sorted(self._items(), key=key, reverse=reverse))


def as_matrix(rows: Any) -> Any:
    """Lists of one length, as NumPy takes them."""
    width, flat = len(rows[0]) if rows else 0, []
    for row in rows:
        if len(row) != width:
            raise state.Unmergeable("NumPy cannot be given lists of unlike lengths here")
        flat.extend(row)
    made = np.array(flat)
    return made.reshape((len(rows), width, *made.shape[1:]))


@dataclass(eq=False, repr=False)
class TracedArray(_Sequence):
    typecode: str
    items: list[Any] = field(default_factory=list)
    like = array.array

    def __finished__(self) -> Any:
        return array.array, (self.typecode, self.items)

    def __stands_for__(self) -> Any:
        return array.array(self.typecode)

    def __traced__(self) -> Any:
        return np.broadcast_to(np.array(self.items, self.typecode), len(self))  # Read-only.

    def _stored(self, x: Any) -> Any:
        if self.typecode in "fd":
            return float(np.float32(float(x))) if self.typecode == "f" else float(x)
        if not isinstance(x, int | np.integer):
            raise TypeError("an array of integers cannot take this number")
        limits = np.iinfo(self.typecode)
        if not limits.min <= int(x) <= limits.max:
            raise OverflowError("the number does not fit in the array")
        return int(x)

    def __len__(self) -> int:
        return len(self.items)

    def _items(self) -> list[Any]:
        return list(self.items)

    tolist = _items

    def _like(self, items: list[Any]) -> Any:
        return TracedArray(self.typecode, items)

    def _at(self, k: int) -> Any:
        return at(self.items, k)

    def _put(self, k: int, item: Any) -> None:
        put(self.items, k, self._stored(item))

    def _shorten(self, length: int) -> None:
        self.items[:] = self.items[:length]

    def append(self, item: Any) -> None:
        self.items.append(self._stored(item))
