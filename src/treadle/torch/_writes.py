"""Lending a module stand-ins for its tensors, finding what it then assigns, and undoing both."""

from __future__ import annotations

import collections
import contextlib
import copy
import random
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from treadle.torch._places import DERIVED, Place, Places, same, slots_of
from treadle.tracing.source.origins import is_users_class

ABSENT: Any = object()
_CHANGED_WHOLE = (set, collections.deque, np.ndarray)


class Write(NamedTuple):
    """An assignment to, or with `ABSENT` the deletion of, an item or attribute of `place`."""

    place: Place
    key: Any
    value: Any

    @property
    def name(self) -> str:
        name = self.place.name
        return name if self.key == "cell_contents" else f"{name}.{self.key}".removeprefix(".")


class Assignment(NamedTuple):
    """A write to repeat after each call. The graph gives the leaves at the `computed` positions."""

    write: Write
    structure: Any
    leaves: list[Any]
    computed: list[int]

    def repeat(self, holder: Any, results: Iterator[Any]) -> None:
        leaves = self.leaves.copy()
        for k in self.computed:
            leaves[k] = next(results)
        with contextlib.suppress(KeyError):  # What is to be deleted may be gone.
            store(holder, self.write.key, self.structure.unflatten(leaves))


def store(holder: Any, key: Any, value: Any) -> None:
    if not isinstance(holder, dict | list | collections.deque):
        return delattr(holder, key) if value is ABSENT else setattr(holder, key, value)
    return holder.__delitem__(key) if value is ABSENT else holder.__setitem__(key, value)


def holder_of(place: Place) -> Place:
    """What to store into, to change this place's contents. A class's table is read-only."""
    is_view = isinstance(place.value, types.MappingProxyType) and place.parent is not None
    return place.parent if is_view and place.parent else place


def _contents(x: Any) -> dict[Any, Any]:
    if isinstance(x, dict | types.MappingProxyType):
        return dict(x)
    if isinstance(x, list):
        return dict(enumerate(x))
    if isinstance(x, types.CellType):
        with contextlib.suppress(ValueError):
            return {"cell_contents": x.cell_contents}
    return {name: getattr(x, name) for name in slots_of(x)}


def _generator_state(x: Any) -> Any:
    if isinstance(x, np.random.Generator):
        return x.bit_generator.state
    return x.getstate() if isinstance(x, random.Random) else x.get_state()


def _rewind(x: Any, state: Any) -> None:
    if isinstance(x, np.random.Generator):
        x.bit_generator.state = state
    else:
        (x.setstate if isinstance(x, random.Random) else x.set_state)(state)


class Journal:
    """What the places held before a module ran.

    `undo` sets `writes` to the assignments that it undid. If there was a change of another kind,
    `other` describes it.
    """

    def __init__(self, places: Places) -> None:
        self.places, self.writes, self.other = places, list[Write](), ""
        self._before: dict[Place, dict[Any, Any]] = {}
        self._copies: dict[Place, Any] = {}
        self._generators: list[Any] = [(x, _generator_state(x)) for x in (random._inst, np.random)]
        self._count, self.consumes = 0, False
        self.extend()

    def extend(self) -> None:
        """Take in the places that have been found since."""
        for place in self.places.found[self._count :]:
            x = place.value
            if place.same_as is not None or isinstance(x, random.SystemRandom):
                continue
            if isinstance(x, random.Random | np.random.Generator | np.random.RandomState):
                self._generators.append((x, _generator_state(x)))
            elif isinstance(x, _CHANGED_WHOLE):
                self._copies[place] = copy.copy(x)
            elif isinstance(x, Iterator) and not hasattr(x, "write"):
                self.other, self.consumes = f"reads the iterator {place.name}", True
            elif (
                (contents := _contents(x)) or isinstance(x, dict | list) or is_users_class(type(x))
            ):
                self._before[place] = contents
        self._count = len(self.places.found)

    @contextlib.contextmanager
    def lending(self, stand_ins: Mapping[Place, Any]) -> Iterator[None]:
        """Put these in the tensors' places, and afterwards undo that and all other changes."""
        lent: dict[Place, Any] = {}
        for place in self.places.found:
            if (first := place.same_as or place) in stand_ins:
                _lend(place, stand_ins[first], lent)
        try:
            yield
        finally:
            self.undo({(place.parent, place.key): x for place, x in lent.items()})
            for place in lent:  # Some, such as a function's defaults, are in no record.
                if place.parent and place.is_attribute and place.parent not in self._before:
                    store(place.parent.value, place.key, place.value)

    def undo(self, lent: Mapping[tuple[Place | None, Any], Any]) -> None:
        for place, before in self._before.items():
            now, holder = _contents(place.value), holder_of(place).value
            if isinstance(holder, list) and len(now) != len(before):
                self.other, holder[:] = f"changes the length of {place.name}", before.values()
                continue
            for key in now | before:
                old, new = before.get(key, ABSENT), now.get(key, ABSENT)
                if place.is_namespace and str(key).startswith("__"):  # Python's own, or Dynamo's.
                    continue
                if new is not lent.get((place, key), old) and key not in DERIVED:
                    self.writes.append(Write(place, key, new))
                if new is not old:
                    store(holder, key, old)
        for place, before in self._copies.items():
            x = place.value
            if isinstance(x, np.ndarray):
                if not same(x, before):
                    self.other, x[...] = f"writes to the array {place.name}", before
            elif [*map(id, x)] != [*map(id, before)] and (not isinstance(x, set) or x != before):
                self.other = f"changes {place.name}"
                x.clear()
                (x.update if isinstance(x, set) else x.extend)(before)
        for x, state in self._generators:
            if not _same_state(_generator_state(x), state):
                self.other = "draws from a random number generator of Python's or NumPy's"
                _rewind(x, state)


def _same_state(a: Any, b: Any) -> bool:
    with np.printoptions(threshold=10_000):
        return same(a, b)


def _lend(place: Place, stand_in: Any, lent: dict[Place, Any]) -> None:
    """A tuple is replaced whole. What cannot be assigned keeps the real tensor."""
    if (parent := place.parent) is None or place.opener is not None:
        return
    if isinstance(parent.value, tuple):
        items = list(lent.get(parent, parent.value))
        items[place.key] = stand_in
        lent[place] = stand_in
        make = getattr(parent.value, "_make", type(parent.value))
        return _lend(parent, make(items), lent)
    with contextlib.suppress(AttributeError):
        store(holder_of(parent).value, place.key, stand_in)
        lent[place] = stand_in
