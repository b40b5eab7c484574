"""`collections.deque`, and the functions of `heapq`, which leave a list as Python's own do."""

from __future__ import annotations

import collections
from dataclasses import dataclass, field
from typing import Any

from treadle.tracing.source.storage import StandIn, as_int, at, put

_ANY_PLACE = 2**48 - 1  # A mask that changes no index, but shows that one word holds it.


@dataclass(eq=False, repr=False)
class TracedDeque(StandIn):
    """`size` items of a ring, from `head` on."""

    maxlen: Any = None
    ring: list[Any] = field(default_factory=list)
    head: int = 0
    size: int = 0
    changes: int = 0
    like = collections.deque

    def __finished__(self) -> Any:
        def real(ring: Any, head: int, size: int, maxlen: Any) -> Any:
            return collections.deque((ring[head:] + ring[:head])[:size], maxlen)

        return real, (self.ring, self.head, self.size, self.maxlen)

    def __traced__(self) -> Any:
        return list(self)

    def _place(self, k: int) -> int:
        place = self.head + k
        return place - len(self.ring) if place >= len(self.ring) else place

    def _checked(self, k: int) -> int:
        k = as_int(k)
        if not -self.size <= k < self.size:
            raise IndexError("deque index out of range")
        return self._place(k + self.size if k < 0 else k)

    def _make_room(self, item: Any) -> None:
        if self.size == len(self.ring):  # In two rings end to end, the items follow the head.
            self.ring[:] = [*self.ring, *self.ring, item]
        self.size += 1
        self.changes += 1

    def append(self, item: Any) -> None:
        self._make_room(item)
        put(self.ring, self._place(self.size - 1), item)
        if self.maxlen is not None and self.size > self.maxlen:
            self.popleft()

    def appendleft(self, item: Any) -> None:
        self._make_room(item)
        self.head = self._place(len(self.ring) - 1)
        put(self.ring, self.head, item)
        if self.maxlen is not None and self.size > self.maxlen:
            self.pop()

    def pop(self) -> Any:
        if not self.size:
            raise IndexError("pop from an empty deque")
        self.size -= 1
        self.changes += 1
        return at(self.ring, self._place(self.size))

    def popleft(self) -> Any:
        if not self.size:
            raise IndexError("pop from an empty deque")
        item = at(self.ring, self.head)
        self.head = self._place(1)
        self.size -= 1
        self.changes += 1
        return item

    def extend(self, items: Any) -> None:
        for item in list(items) if items is self else items:
            self.append(item)

    def extendleft(self, items: Any) -> None:
        for item in list(items) if items is self else items:
            self.appendleft(item)

    def __iadd__(self, items: Any) -> Any:
        self.extend(items)
        return self

    def rotate(self, n: int = 1) -> None:
        if self.size > 1:
            n %= self.size
            if 2 * n <= self.size:
                for _ in range(n):
                    self.appendleft(self.pop())
            else:
                for _ in range(self.size - n):
                    self.append(self.popleft())

    def clear(self) -> None:
        self.size = 0
        self.changes += 1

    def copy(self) -> Any:
        return TracedDeque(self.maxlen, list(self.ring), self.head, self.size)

    __copy__ = copy

    def count(self, wanted: Any) -> int:
        return list(self).count(wanted)

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, k: int) -> Any:
        return at(self.ring, self._checked(k))

    def __setitem__(self, k: int, item: Any) -> None:
        put(self.ring, self._checked(k), item)

    def _walk(self, backwards: bool) -> Any:
        changes, size = self.changes, self.size
        for k in range(size):
            yield at(self.ring, self._place(size - 1 - k if backwards else k))
            if self.changes != changes:
                raise RuntimeError("deque mutated during iteration")

    def __iter__(self) -> Any:
        return self._walk(False)

    def __reversed__(self) -> Any:
        return self._walk(True)

    def __contains__(self, wanted: Any) -> bool:
        return any(item == wanted for item in self)

    def __eq__(self, other: Any) -> Any:
        return isinstance(other, collections.deque) and list(self) == list(other)

    def __ne__(self, other: Any) -> Any:
        return not self == other


def _rise(heap: Any, top: int, place: int, item: Any) -> None:
    """Put an item at a vacant place, or above it, moving larger parents down."""
    place &= _ANY_PLACE
    while place > top:
        above = ((place - 1) & _ANY_PLACE) >> 1
        parent = at(heap, above)
        if not item < parent:
            break
        put(heap, place, parent)
        place = above
    put(heap, place, item)


def _sink(heap: Any, top: int, item: Any) -> None:
    """Put an item at a vacant place, or below it. The vacancy first goes all the way down."""
    size, place, child = len(heap), top & _ANY_PLACE, (2 * top + 1) & _ANY_PLACE
    while child < size:
        if child + 1 < size:
            child += not at(heap, child) < at(heap, child + 1)
        put(heap, place, at(heap, child))
        place, child = child & _ANY_PLACE, (2 * child + 1) & _ANY_PLACE
    _rise(heap, top, place, item)


def heappush(heap: Any, item: Any, /) -> None:
    heap.append(item)
    _rise(heap, 0, len(heap) - 1, item)


def heappop(heap: Any, /) -> Any:
    if not heap:
        raise IndexError("index out of range")
    least, last = at(heap, 0), heap.pop()
    if heap:
        _sink(heap, 0, last)
    return least


def heapreplace(heap: Any, item: Any, /) -> Any:
    if not heap:
        raise IndexError("index out of range")
    least = at(heap, 0)
    _sink(heap, 0, item)
    return least


def heappushpop(heap: Any, item: Any, /) -> Any:
    return heapreplace(heap, item) if heap and at(heap, 0) < item else item


def heapify(heap: Any, /) -> None:
    for top in range(len(heap) // 2 - 1, -1, -1):
        _sink(heap, top, at(heap, top))


def nsmallest(n: Any, iterable: Any, key: Any = None) -> Any:
    return sorted(iterable, key=key)[: max(n, 0)]


def nlargest(n: Any, iterable: Any, key: Any = None) -> Any:
    return sorted(iterable, key=key, reverse=True)[: max(n, 0)]
