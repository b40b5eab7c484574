"""What the traced code has changed in its shadows, and making those changes in the real objects."""

from __future__ import annotations

import collections
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from treadle.errors import TraceError, located
from treadle.tracing import foreign
from treadle.tracing.boxes import Box
from treadle.tracing.outside.containers import Container
from treadle.tracing.outside.exports import Builder, Exporter, Run
from treadle.tracing.outside.namespaces import Attributes, Globals, Namespace, Variable
from treadle.tracing.outside.script import Raised, Ref, caught
from treadle.tracing.source import lists, state
from treadle.tracing.source.state import UNBOUND
from treadle.tracing.tracer import Form, python_int, wrap

if TYPE_CHECKING:
    from treadle.tracing.outside.world import World


class Change(NamedTuple):
    owner: Ref
    name: str
    new: Any  # What is stored, in shadows.
    make: Callable[..., None]  # Takes the real owner, then `new`.
    made: Callable[[], None]  # Notes that a script has made it.
    repeats: bool = True  # Making it twice is harmless.
    read: Callable[[Any], Any] | None = None  # Gives what the real owner has in that place.
    key: Any = None  # Of that place, if it is not the whole owner.


def _nothing() -> None:
    pass


def _replace_tail(owner: Any, tail: tuple[int, list[Any]]) -> None:
    owner[tail[0] :] = tail[1]


def _extend(owner: Any, items: list[Any]) -> None:
    owner.extend(items)


def _of_container(store: Container) -> Iterator[Change]:
    ref, whole, before = store.ref, store.whole, store.before
    if store.added:
        yield Change(ref, ref.name, list(store.added), _extend, store.added.clear, repeats=False)
    elif before is not None and state.differs(whole, before, now := state.contents(whole)):
        if type(whole) is list and not state.differs(whole, before, now[: len(before)]):
            tail = python_int(lists.length_of(before)), now[len(before) :]
            yield Change(ref, ref.name, tail, _replace_tail, store.read_whole)
        else:
            yield Change(ref, ref.name, now, state.fill, store.read_whole)


def pending(world: World) -> list[Change]:
    """The changes that have not been made yet."""
    found = []
    for store in world.stores:
        if isinstance(store, Namespace):
            for key, before in store.before.items():
                if (new := store.get(key, UNBOUND)) is not before:
                    put, reread = store.putter(key), functools.partial(store.reread, key)
                    name, get = store.describe(key), store.getter(key)
                    found.append(Change(store.owner, name, new, put, reread, read=get, key=key))
        elif not isinstance(store, Variable):
            found += _of_container(store)
        elif (new := state.contents(store.cell)) is not store.before:
            found.append(Change(store.owner, store.owner.name, new, state.fill, _nothing))
    return found


def _storage(store: Any) -> Any:
    """The dict in which an outside object keeps what a store shows, if it has one."""
    x = (store.ref if isinstance(store, Container) else store.owner).value
    if isinstance(store, Attributes) and not isinstance(x, type):
        read = getattr if type(x) in weakref.ProxyTypes else object.__getattribute__
        return caught(lambda: read(x, "__dict__"))
    is_shown = store.whole is not None if isinstance(store, Container) else bool(store)
    return x if is_shown and isinstance(x, dict) else None


def refuse_shared(world: World) -> None:
    """A change through one shadow is not seen through another, as of `x` and of `vars(x)`."""
    changed = {id(change.owner.value): change.name for change in pending(world)}
    owners: dict[int, dict[Any, Any]] = collections.defaultdict(dict)
    for store in world.stores if changed else ():
        if not isinstance(store, Variable) and isinstance(storage := _storage(store), dict):
            ref = store.ref if isinstance(store, Container) else store.owner
            owners[id(storage)][id(ref.value), isinstance(store, Globals)] = ref
    for refs in (x.values() for x in owners.values() if len(x) > 1):
        for name in filter(None, (changed.get(id(ref.value)) for ref in refs)):
            problem = f"the function changes {name}, and also reaches that through a shared dict"
            raise TraceError(located(f"{problem}. Use only one way to it."))


def _write(array: Any, new: Any) -> None:
    foreign.in_place(array)[...] = new


def write(world: World, box: Box) -> Change:
    """What has been written to one of the caller's arrays, for Python to store ahead of time."""
    ref = world.arrays[box]
    return Change(ref, ref.name, wrap(box.recovered()[0], Form.ARRAY), _write, _nothing)


def watching(exporter: Exporter, changes: list[Change]) -> Builder:
    """A function that gives what the real objects hold where these changes are made."""
    places = [(exporter.outside(x.owner), x.read) for x in changes if x.repeats]

    def held(owner: Any, read: Callable[[Any], Any] | None) -> list[Any]:
        if read is not None:
            return [UNBOUND if isinstance(found := caught(lambda: read(owner)), Raised) else found]
        return [] if foreign.is_array(owner) else state.parts(owner)

    return lambda run: [x for owner, read in places for x in held(owner(run), read)]


def making(exporter: Exporter, changes: list[Change]) -> Builder:
    """A function that makes these changes. Every value is built before the first is stored."""
    owners = [exporter.outside(change.owner) for change in changes]
    values = [exporter.add(change.new) for change in changes]
    makers = [change.make for change in changes]

    def make(run: Run) -> None:
        for maker, owner, value in zip(makers, owners, [build(run) for build in values]):
            maker(owner(run), value)

    return make
