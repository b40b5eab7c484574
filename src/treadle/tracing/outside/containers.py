"""The shadows of lists, dicts and their kin.

Each starts as a proxy, through which single items are read and a list is appended to. So a history
may grow, and the rest of a dict may change, with no new compile. Any other use reads the container
whole, into a real one of shadows.
"""

from __future__ import annotations

import collections
import copy
import enum
import marshal
import operator
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle.graph import dtypes
from treadle.tracing.outside import rechecks
from treadle.tracing.outside.namespaces import Namespace, globals_of
from treadle.tracing.outside.proxies import Remote, resolved
from treadle.tracing.outside.script import Ref
from treadle.tracing.source import lists, origins, state
from treadle.tracing.trace import Again
from treadle.tracing.tracer import form_of

if TYPE_CHECKING:
    from treadle.tracing.outside.world import World

_DICTS = (dict, collections.OrderedDict, collections.defaultdict, collections.Counter)
KINDS = (list, collections.deque, set, *_DICTS)
_MANY = 16  # A list of more numbers than this is one input, and not an input for each.
_LARGE = 64  # Plain data of more items than this is a constant, with one guard for all of it.
_ATOMS = (bool, int, float, complex, str, bytes, type(None))


def shadow(world: World, ref: Ref) -> Any:
    world.script.guard(ref, "type({0}) is {1}", type(ref.value))
    kind = Mapping if type(ref.value) in _DICTS else Container
    return world.remember(ref, kind(world, ref).proxy)


def is_taken_apart(x: Any) -> bool:
    """Whether it cannot change itself, but its parts are read as any outside values are."""
    if type(x) is slice:
        return not is_plain((x.start, x.stop, x.step))
    if type(x) is frozenset:
        return not is_plain(x)
    if type(x) is tuple or (isinstance(x, tuple) and hasattr(x, "_make")):
        return True
    return isinstance(x, tuple) and origins.is_users_class(type(x)) and not is_plain(tuple(x))


def shadow_immutable(world: World, ref: Ref) -> Any:
    script, x = world.script, ref.value
    if isinstance(x, tuple):
        return _shadow_tuple(world, ref)
    script.guard(ref, "type({0}) is {1}", type(x))
    if type(x) is frozenset:
        return frozenset(_listed(world, ref, live=False))
    return slice(*(world.value(script.attribute(ref, n)) for n in ("start", "stop", "step")))


def _shadow_tuple(world: World, ref: Ref) -> Any:
    script, x = world.script, ref.value
    if _is_constant(world, ref) and not _holds_containers(x):
        return _fixed(world, ref)
    script.guard(ref, f"type({{0}}) is {{1}} and len({{0}}) == {len(x)}", type(x))
    items = [world.value(script.item(ref, k)) for k in range(len(x))]
    made = x._make(items) if hasattr(x, "_make") else tuple.__new__(type(x), items)
    if not hasattr(x, "__dict__"):
        return made
    for name in script.fix(script.read("tuple(vars({}))", ref.name, ref)):
        vars(made)[name] = world.value(script.attribute(ref, name))
    return world.remember(ref, made)


def _count(x: Any) -> float:
    """How many atoms some nested tuples, lists, sets and dicts hold. NaN if they hold more."""
    if type(x) in _ATOMS:
        return 1
    if type(x) not in (tuple, list, set, frozenset, dict):
        return float("nan")
    return sum(map(_count, (*x, *x.values()) if type(x) is dict else x))


def _holds_containers(x: Any) -> bool:
    parts = x.values() if type(x) is dict else x
    return any(type(y) in KINDS or (type(y) is tuple and _holds_containers(y)) for y in parts)


def _is_constant(world: World, ref: Ref) -> bool:
    try:
        return _count(ref.value) > _LARGE
    except RecursionError:  # It holds itself.
        return False


def _fixed(world: World, ref: Ref) -> Any:
    """Guard all of some plain data at once. Version 2 of the format writes equal data alike."""
    found = world.script.read("dumps({}, 2)", ref.name, ref)
    world.script.guard(found, "{0} == {1}", marshal.dumps(ref.value, 2))
    return ref.value


def _listed(world: World, ref: Ref, live: bool) -> list[Any]:
    """What iterating gives. Keys and members of sets are hashed, so they cannot be tracers."""
    script = world.script
    listed = script.read("list({})", ref.name, ref)
    if not live and _count(listed.value) >= 0:
        return list(_fixed(world, listed))
    script.guard(listed, f"len({{0}}) == {len(listed.value)}")
    refs = [script.item(listed, k) for k in range(len(listed.value))]
    return [script.fix(x) if not live and is_plain(x.value) else world.value(x) for x in refs]


def _as_table(items: Sequence[Any], cls: type) -> Any:
    """Numbers of one type, or arrays of one shape and dtype, as one array. Else None."""
    if set(map(type, items)) != {cls}:
        return None
    if cls is np.ndarray and len({(x.shape, x.dtype) for x in items}) > 1:
        return None
    return np.array(items, np.int64 if cls is int else None)


class Container(Remote):
    """A list, a deque or a set. `added` has what was appended before it was read `whole`."""

    def __init__(self, world: World, ref: Ref) -> None:
        super().__init__(world, ref)
        self.whole: Any = None
        self.before: Any = None  # What `whole` holds outside.
        self.added: list[Any] | None = None
        world.stores.append(self)

    @property
    def is_lazy(self) -> bool:
        return self.whole is None and self.ref.path not in self.world.habits.whole

    def is_changed(self) -> bool:
        """Whether it has been changed through the proxy."""
        return self.added is not None

    def resolved(self) -> Any:
        rechecks.note(self.world, self.ref, rechecks.contents)
        if self.whole is None:
            if self.is_changed():
                self.world.habits.whole.add(self.ref.path)
                raise Again
            self.read_whole()
        return self.whole

    def read_whole(self, known: bool = False) -> None:
        """`known` says that a guard on a container around this one covers it."""
        world, script, x = self.world, self.world.script, self.ref.value
        is_new = self.whole is None
        if is_new:
            self.whole = world.remember(self.ref, self._empty())
        if not known and (table := self._table()) is not None:
            items = [table]
        elif known or _is_constant(world, self.ref):
            items = self._constant(x if known else _fixed(world, self.ref))
        elif type(x) is list:
            script.fix(script.read("len({})", f"len({self.ref.name})", self.ref))
            items = [world.value(script.item(self.ref, k)) for k in range(len(x))]
        else:
            items = self._items()
        state.fill(self.whole, items)
        self.before = state.contents(self.whole)
        if is_new:
            world.watch(self.whole)

    def _empty(self) -> Any:
        if self.cls is collections.deque:
            script = self.world.script
            return collections.deque(maxlen=script.fix(script.attribute(self.ref, "maxlen")))
        return self.cls()

    def _items(self) -> Any:
        return _listed(self.world, self.ref, live=self.cls is not set)

    def _constant(self, x: Any) -> Any:
        """The items of plain data. The containers among them have shadows, to be changed."""

        def inner(ref: Ref) -> Any:
            if type(ref.value) is tuple and _holds_containers(ref.value):
                return tuple(inner(item(ref, k)) for k in range(len(ref.value)))
            if type(ref.value) not in KINDS:
                return ref.value
            if self.world.knows(ref.value):
                return self.world.value(ref)
            made = (Mapping if type(ref.value) is dict else Container)(self.world, ref)
            self.world.remember(ref, made.proxy)
            made.read_whole(known=True)
            return made.whole

        def item(ref: Ref, key: Any) -> Ref:
            code = f"{ref.code}[{self.world.script.constant(key).code}]"
            return Ref(code, f"({ref.path}[{key!r}])", f"{ref.name}[{key!r}]", ref.value[key])

        if type(x) is set or not _holds_containers(x):
            return x
        if type(x) is dict:
            return {key: inner(item(self.ref, key)) for key in x}
        return [inner(item(self.ref, k)) for k in range(len(x))]

    def _table(self) -> lists.Rows | None:
        """As one input: a long list of numbers, or a list of numbers or arrays that has grown."""
        world, script, x = self.world, self.world.script, self.ref.value
        if self.cls is not list or world.declare is None or state.context().without_source:
            return None
        grows = not world.habits.is_steady((self.ref.path, 0), len(x))
        cls = type(x[0]) if x else None
        wanted = grows if cls is np.ndarray else grows or len(x) > _MANY
        if not x or not wanted or form_of(x[0]) is None:
            return None
        try:
            table = _as_table(x, type(x[0]))
        except OverflowError:
            return None
        if table is None or not dtypes.is_supported(table.dtype):
            return None
        helpers = map(script.constant, (_as_table, cls))
        ref = script.read("{0}({2}, {1})", self.ref.name, *helpers, self.ref)
        script.guard(ref, "{0}.dtype == {1}", table.dtype)
        column = world.array_input(ref._replace(path=self.ref.path)).value
        return lists.rows_of(column, form_of(x[0]))

    def get(self, name: str, raw: bool = False) -> Any:
        if not (self.is_lazy and name in ("append", "extend")):
            return getattr(self.resolved(), name)
        if self.added is None:
            self.added = []
            self.world.watch(self.added)
        return getattr(self.added, name)

    def special(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        script = self.world.script
        if self.is_lazy and not self.is_changed():
            if name == "__len__":
                rechecks.note(self.world, self.ref, len)
                return self.world.enter(script.read("len({})", f"len({self.ref.name})", self.ref))
            if name == "__getitem__" and self.cls is not set and type(args[0]) is int:
                item = script.item(self.ref, args[0])
                rechecks.note(self.world, self.ref, operator.getitem, args[0])
                return self.world.enter(item)
        if name == "__deepcopy__":
            return copy.deepcopy(self.resolved(), *args)
        if lists.is_growing(self.resolved()) and name not in ("__setitem__", "__iadd__"):
            return getattr(lists.expanded(self.whole), "copy" if name == "__copy__" else name)(
                *args
            )
        return super().special("copy" if name == "__copy__" else name, *args, **kwargs)

    def handles(self, name: str, key: Any = None) -> bool:
        wanted = name == "__len__" or (name == "__getitem__" and type(key) is int)
        return wanted and self.is_lazy and not self.is_changed()


def _is_key(x: Any) -> bool:
    if type(x) is tuple:
        return all(map(_is_key, x))
    return type(x) in _ATOMS or isinstance(x, enum.Enum)


def is_plain(x: Any) -> bool:
    """Whether nothing in it can change."""
    if type(x) in (tuple, frozenset):
        return all(map(is_plain, x))
    return _is_key(x) or isinstance(x, np.number | np.bool_ | np.datetime64 | np.character)


class Mapping(Container):
    def __init__(self, world: World, ref: Ref) -> None:
        super().__init__(world, ref)
        name = ref.value.get("__name__")
        if type(name) is str and name in sys.modules and vars(sys.modules[name]) is ref.value:
            world.script.guard(ref, "{0} is {1}", ref.value)
            self.space: Namespace = globals_of(world, ref.value)
        else:
            self.space = Namespace(world, ref)

    def is_changed(self) -> bool:
        return bool(self.space.before)

    def _empty(self) -> Any:
        if self.cls is not collections.defaultdict:
            return self.cls()
        factory = self.world.script.attribute(self.ref, "default_factory")
        return collections.defaultdict(self.world.value(factory))

    def _items(self) -> Any:
        script, keys = self.world.script, _listed(self.world, self.ref, live=False)
        values = script.read("list({}.values())", self.ref.name, self.ref)
        refs = (
            script.item(self.ref, real) if _is_key(real) else script.item(values, k)
            for k, real in enumerate(self.ref.value)
        )
        return dict(zip(keys, map(self.world.value, refs)))

    def get(self, name: str, raw: bool = False) -> Any:
        return self._get if self.is_lazy and name == "get" else getattr(self.resolved(), name)

    def _get(self, key: Any, default: Any = None, /) -> Any:
        from treadle.tracing.source.functions import run_prelude

        mapping = self.proxy if self.handles("__getitem__", key) else self.resolved()
        return resolved(run_prelude("get", mapping, key, default))

    def handles(self, name: str, key: Any = None) -> bool:
        by_key = name in ("__getitem__", "__setitem__", "__contains__") and _is_key(key)
        may_grow = self.is_changed() or self.cls is collections.defaultdict  # By a mere look.
        return self.is_lazy and (by_key or (name == "__len__" and not may_grow))

    def special(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if name == "__len__" or not self.handles(name, *args[:1]):
            if name != "__len__" or self.cls is collections.defaultdict:
                self.resolved()
            return super().special(name, *args, **kwargs)
        if name == "__contains__":
            return self.space.holds(*args)
        return self.space.load(*args) if name == "__getitem__" else self.space.store(*args)
