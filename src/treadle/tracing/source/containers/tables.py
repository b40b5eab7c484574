"""Dicts and sets: entries in the order that they were added, and a table of slots to find them."""

from __future__ import annotations

import collections
from dataclasses import dataclass, field
from typing import Any

from treadle.tracing.source.storage import (
    StandIn,
    as_int,
    at,
    filled,
    hashed,
    in_any_order,
    is_set,
    put,
    refuse,
    shorten,
)

# A slot holds the high half of a key's hash and the position of its entry, or one of these.
_FREE, _VACATED = -1, -2
_LOW = 2**32 - 1
_MISSING: Any = ...


@dataclass(eq=False, repr=False)
class _Table(StandIn):
    like: Any
    slots: list[int] = field(default_factory=lambda: filled(8, _FREE))
    hashes: list[int] = field(default_factory=list)  # Negative for an entry that was removed.
    found: list[Any] = field(default_factory=list)  # The keys.
    held: list[Any] = field(default_factory=list)  # The values.
    count: int = 0
    taken: int = 0  # How many slots are not free.
    first: int = 0  # The entries before this one were removed.

    def _find(self, key: Any) -> tuple[int, int]:
        """The slot that a key has or would have, and its entry or a negative number."""
        code, mask = hashed(key), len(self.slots) - 1
        slot = code & mask
        word = at(self.slots, slot)
        while word != _FREE and not (
            (word ^ code) >> 32 == 0 and at(self.found, word & _LOW) == key
        ):
            slot = (slot + 1) & mask
            word = at(self.slots, slot)
        return slot, word & _LOW if word >= 0 else -1

    def _add(self, slot: int, key: Any, value: Any) -> None:
        code = hashed(key)
        put(self.slots, slot, code & ~_LOW | len(self.hashes))
        self.hashes.append(code)
        self.found.append(key)
        self.held.append(value)
        self.count += 1
        self.taken += 1
        if 2 * self.taken > len(self.slots):
            self._new_slots()

    def _new_slots(self) -> None:
        size = 8
        while size < 3 * self.count:
            size *= 2
        slots = filled(size := as_int(size), _FREE)
        for entry in range(len(self.hashes)):
            code = at(self.hashes, entry)
            if code >= 0:
                slot = code & (size - 1)
                while at(slots, slot) != _FREE:
                    slot = (slot + 1) & (size - 1)
                put(slots, slot, code & ~_LOW | entry)
        self.slots[:] = slots
        self.taken = self.count

    def _remove(self, slot: int, entry: int) -> None:
        put(self.slots, slot, _VACATED)
        put(self.hashes, entry, -1)
        self.count -= 1
        if len(self.hashes) > 2 * self.count + 8:
            self._close_gaps()

    def _close_gaps(self) -> None:
        kept = 0
        for entry in range(len(self.hashes)):
            if at(self.hashes, entry) >= 0:
                for column in (self.hashes, self.found, self.held):
                    put(column, kept, at(column, entry))
                kept += 1
        self._shorten(kept)
        self.first = 0
        self._new_slots()

    def _shorten(self, length: int) -> None:
        for column in (self.hashes, self.found, self.held):
            shorten(column, length)

    def _entries(self) -> Any:
        count, entry = self.count, self.first
        while entry < len(self.hashes):
            if at(self.hashes, entry) >= 0:
                yield entry
                if self.count != count:
                    raise RuntimeError("dictionary changed size during iteration")
            entry += 1

    def _keys(self) -> Any:
        for entry in self._entries():
            yield at(self.found, entry)

    def _pairs(self) -> Any:
        for entry in self._entries():
            yield at(self.found, entry), at(self.held, entry)

    def _copy_to(self, other: Any) -> Any:
        other.slots[:], other.hashes[:] = self.slots, self.hashes
        other.found[:], other.held[:] = self.found, self.held
        other.count, other.taken, other.first = self.count, self.taken, self.first
        return other

    def __len__(self) -> int:
        return self.count

    def __contains__(self, key: Any) -> bool:
        return self._find(key)[1] >= 0

    def __ne__(self, other: Any) -> Any:
        return not self == other

    def clear(self) -> None:
        self._shorten(0)
        self.slots[:] = filled(8, _FREE)
        self.count = self.taken = self.first = 0


def _real_dict(like: Any, factory: Any, hashes: Any, keys: Any, values: Any) -> Any:
    made = like(factory) if like is collections.defaultdict else like()
    for code, key, value in zip(hashes, keys, values):
        if code >= 0:
            made[key] = value
    return made


@dataclass(eq=False, repr=False)
class TracedDict(_Table):
    """A `dict`, a `defaultdict` or an `OrderedDict`."""

    default_factory: Any = None
    new_value: Any = None  # What to call in place of that.

    def __finished__(self) -> Any:
        return _real_dict, (self.like, self.default_factory, self.hashes, self.found, self.held)

    def __getitem__(self, key: Any) -> Any:
        entry = self._find(key)[1]
        if entry < 0:
            if self.new_value is None:
                raise KeyError(key)
            self[key] = self.new_value()
            entry = len(self.held) - 1
        return at(self.held, entry)

    def __setitem__(self, key: Any, value: Any) -> None:
        slot, entry = self._find(key)
        if entry >= 0:
            put(self.held, entry, value)
        else:
            self._add(slot, key, value)

    def __delitem__(self, key: Any) -> None:
        self.pop(key)

    def get(self, key: Any, default: Any = None, /) -> Any:
        entry = self._find(key)[1]
        return at(self.held, entry) if entry >= 0 else default

    def setdefault(self, key: Any, default: Any = None, /) -> Any:
        slot, entry = self._find(key)
        if entry < 0:
            entry = len(self.held)
            self._add(slot, key, default)
        return at(self.held, entry)

    def pop(self, key: Any, default: Any = _MISSING, /) -> Any:
        slot, entry = self._find(key)
        if entry >= 0:
            value = at(self.held, entry)
            self._remove(slot, entry)
            return value
        if default is _MISSING:
            raise KeyError(key)
        return default

    def popitem(self, last: bool = True) -> Any:
        if not self.count:
            raise KeyError("popitem(): dictionary is empty")
        entry = len(self.hashes) - 1 if last else self.first
        while at(self.hashes, entry) < 0:
            entry += -1 if last else 1
        if last:
            self._shorten(entry + 1)
        else:
            self.first = entry
        key = at(self.found, entry)
        return key, self.pop(key)

    def move_to_end(self, key: Any, last: bool = True) -> None:
        if last is not True:
            refuse("`move_to_end` can be compiled only with last=True")
        slot, entry = self._find(key)
        if entry < 0:
            raise KeyError(key)
        key, value = at(self.found, entry), at(self.held, entry)
        self._remove(slot, entry)
        self[key] = value

    def update(self, other: Any = (), /, **named: Any) -> None:
        for key, value in list(other.items()) if isinstance(other, dict) else other:
            self[key] = value
        for key, value in named.items():
            self[key] = value

    def copy(self) -> Any:
        made = self.__class__(self.like)
        made.default_factory, made.new_value = self.default_factory, self.new_value
        return self._copy_to(made)

    __copy__ = copy

    def __iter__(self) -> Any:
        return self._keys()

    def __reversed__(self) -> Any:
        return reversed(list(self))

    def keys(self) -> Any:
        return TracedView(self, "keys")

    def values(self) -> Any:
        return TracedView(self, "values")

    def items(self) -> Any:
        return TracedView(self, "items")

    def __eq__(self, other: Any) -> Any:
        if not isinstance(other, dict):
            return False
        if self.like is type(other) and self.like in (collections.OrderedDict, collections.Counter):
            refuse(f"comparing one {self.like.__name__} with another cannot be compiled")
        if len(self) != len(other):
            return False
        return all(key in self and self[key] == value for key, value in other.items())

    def __ior__(self, other: Any) -> Any:
        self.update(other)
        return self

    def __or__(self, other: Any) -> Any:
        return self.copy().__ior__(other)


@dataclass(eq=False, repr=False)
class TracedCounter(TracedDict):
    def __getitem__(self, key: Any) -> Any:
        return self.get(key, 0)

    def __delitem__(self, key: Any) -> None:
        self.pop(key, None)

    def _count(self, items: Any, named: Any, sign: int) -> None:
        if isinstance(items, dict):
            for key, count in list(items.items()):
                self[key] += sign * count
        else:
            for key in items:
                self[key] += sign
        for key, count in named.items():
            self[key] += sign * count

    def update(self, other: Any = (), /, **named: Any) -> None:
        self._count(other, named, 1)

    def subtract(self, other: Any = (), /, **named: Any) -> None:
        self._count(other, named, -1)

    def total(self) -> Any:
        return sum(self.values())

    def most_common(self, n: Any = None) -> Any:
        pairs = sorted(self.items(), key=lambda pair: pair[1], reverse=True)
        return pairs if n is None else pairs[: max(n, 0)]

    def elements(self) -> Any:
        for key, count in self.items():
            for _ in range(count):
                yield key

    def __ior__(self, other: Any) -> Any:
        refuse("`|` of Counters cannot be compiled. Write it as a loop.")


@dataclass(eq=False, repr=False)
class TracedView(StandIn):
    """A dict's `keys`, `values` or `items`."""

    table: TracedDict
    part: str
    like = type(dict[Any, Any]().keys())

    def __finished__(self) -> Any:
        return lambda table, part: getattr(table, part)(), (self.table, self.part)

    def __stands_for__(self) -> Any:
        return getattr({}, self.part)()

    def __len__(self) -> int:
        return len(self.table)

    def __iter__(self) -> Any:
        for key, value in self.table._pairs():
            yield key if self.part == "keys" else value if self.part == "values" else (key, value)

    def __reversed__(self) -> Any:
        return reversed(list(self))

    def __contains__(self, wanted: Any) -> bool:
        return wanted in self.table if self.part == "keys" else any(x == wanted for x in self)

    def __eq__(self, other: Any) -> Any:
        refuse("comparing a dict's view cannot be compiled. Make a set or a list of it.")


def _real_set(hashes: Any, keys: Any) -> Any:
    return {key for code, key in zip(hashes, keys) if code >= 0}


@dataclass(eq=False, repr=False)
class TracedSet(_Table):
    def __finished__(self) -> Any:
        return _real_set, (self.hashes, self.found)

    def __iter__(self) -> Any:
        refuse(
            "the order of a set that changes at run time cannot be compiled. "
            "Use sorted(...) of it, or a dict, which keeps the order that keys are added in."
        )

    pop = __iter__

    def add(self, key: Any) -> None:
        slot, entry = self._find(key)
        if entry < 0:
            self._add(slot, key, None)

    def discard(self, key: Any) -> None:
        slot, entry = self._find(key)
        if entry >= 0:
            self._remove(slot, entry)

    def remove(self, key: Any) -> None:
        slot, entry = self._find(key)
        if entry < 0:
            raise KeyError(key)
        self._remove(slot, entry)

    def update(self, *others: Any) -> None:
        for other in others:
            for key in in_any_order(other):
                self.add(key)

    def difference_update(self, *others: Any) -> None:
        for other in others:
            for key in list(in_any_order(other)):
                self.discard(key)

    def intersection_update(self, other: Any) -> None:
        self.intersection(other)._copy_to(self)

    def copy(self) -> Any:
        return self._copy_to(TracedSet(set))

    __copy__ = copy

    def union(self, *others: Any) -> Any:
        made = self.copy()
        made.update(*others)
        return made

    def difference(self, *others: Any) -> Any:
        made = self.copy()
        made.difference_update(*others)
        return made

    def intersection(self, other: Any) -> Any:
        made = TracedSet(set)
        made.update(key for key in in_any_order(other) if key in self)
        return made

    def symmetric_difference(self, other: Any) -> Any:
        return self.difference(other := _as_set(other)).union(other.difference(self))

    def issuperset(self, other: Any) -> bool:
        return all(key in self for key in in_any_order(other))

    def issubset(self, other: Any) -> bool:
        return _as_set(other).issuperset(self)

    def isdisjoint(self, other: Any) -> bool:
        return not any(key in self for key in in_any_order(other))

    def __eq__(self, other: Any) -> Any:
        return isinstance(other, set | frozenset) and len(self) == len(other) and self >= other

    def __lt__(self, other: Any) -> Any:
        return len(self) < len(other) and self <= other

    def __gt__(self, other: Any) -> Any:
        return len(self) > len(other) and self >= other

    def __rsub__(self, other: Any) -> Any:
        return _as_set(other).difference(self)

    def __ror__(self, other: Any) -> Any:
        return _as_set(other).union(self)

    def __ior__(self, other: Any) -> Any:  # type: ignore[misc]
        self.update(other)
        return self

    def __isub__(self, other: Any) -> Any:  # type: ignore[misc]
        self.difference_update(other)
        return self

    def __iand__(self, other: Any) -> Any:  # type: ignore[misc]
        self.intersection_update(other)
        return self

    def __ixor__(self, other: Any) -> Any:  # type: ignore[misc]
        return self.symmetric_difference(other)._copy_to(self)

    __or__, __sub__, __le__, __ge__ = union, difference, issubset, issuperset
    __and__ = __rand__ = intersection
    __xor__ = __rxor__ = symmetric_difference


def _as_set(items: Any) -> TracedSet:
    if is_set(items):
        return items  # type: ignore[no-any-return]
    made = TracedSet(set)
    made.update(items)
    return made
