"""The Python state that a compiled loop or branch can reach: finding it, and undoing changes.

A place is a variable's cell, a container, or the attributes of an object. A snapshot holds a
shallow copy of every place that some functions can reach, and of the shadows of the outside world,
so that what a block changed is found afterwards, however it was changed and under whatever name.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import operator
import os
import types
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import numpy as np

from treadle.errors import TraceError, is_library_file, located
from treadle.tracing.dispatch import Inlined
from treadle.tracing.source import origins
from treadle.tracing.source.jumps import RESULT
from treadle.tracing.trace import Again, current
from treadle.tracing.tracer import Tracer, UnknownValue

# Where the conversion's own code is.
FOLDERS = tuple(
    os.path.join(os.path.dirname(os.path.dirname(__file__)), name, "")
    for name in ("source", "outside")
)
_ATOMS = {int, float, bool, str, type(None), types.ModuleType, type}
_WITHOUT_FIELDS = {*_ATOMS, dict, list, types.CellType, types.FunctionType, Tracer}


class Marker:
    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return self.name


UNBOUND = Marker("<unbound>")  # The value of a variable that has none.
NOTHING = Marker("<nothing>")  # A value that no run can read, such as a result not yet returned.


class Container:
    """The base of the stand-ins for containers."""


class Reference:
    """The base of those that are no more than a number, and so can be items of run-time lists."""


class Unmergeable(TraceError):
    """State differs between branches or trips in a way that no run-time value can express."""


class ChangesState(TraceError):
    """A function that is traced once, and runs many times, changes a variable or an object."""


@dataclasses.dataclass(eq=False, repr=False)
class Context:
    """What the conversion of statements keeps during one trace."""

    # The shadows that can change, each with what it held when it was made.
    outside: list[tuple[Any, Any]] = dataclasses.field(default_factory=list)
    without_source: list[Any] = dataclasses.field(default_factory=list)  # Code objects.
    regions: list[Snapshot] = dataclasses.field(default_factory=list)  # Those that are open.
    # For each open loop, the errors in its branches that may vanish once its state has widened.
    held_errors: list[list[Exception]] = dataclasses.field(default_factory=list)
    # The bodies, within the outermost open loop, that proved too long for Python to run.
    long_loops: set[Any] | None = None
    sites: list[Any] = dataclasses.field(default_factory=list)  # The `if`s that are open.
    facts: dict[Any, Any] = dataclasses.field(default_factory=dict)  # By block: see `facts`.
    shared: dict[int, Any] = dataclasses.field(default_factory=dict)  # These must not change.
    unnamed: set[Any] = dataclasses.field(default_factory=set)  # See `parts.dropped`.
    raised: BaseException | None = None  # The last exception that the program itself raised.
    handling: list[Any] = dataclasses.field(default_factory=list)  # In the open `except` blocks.
    exits: Any = None  # See `catching`, whose variables are `failure`.
    failure: dict[Any, types.CellType] = dataclasses.field(default_factory=dict)
    # The calls of libraries that are being converted, with whether each is of Numba's function.
    libraries: list[bool] = dataclasses.field(default_factory=list)
    filters: list[tuple[int, list[Any]]] = dataclasses.field(default_factory=list)  # Of warnings.
    # For `standins`: each container with the places that may have made it; the places whose
    # stand-ins, or whose `[x] * n` if unrolled, might cure a refusal; and the lists' pools.
    made: dict[int, tuple[Any, set[Any]]] = dataclasses.field(default_factory=dict)
    wanted: list[set[Any]] = dataclasses.field(default_factory=list)
    repeats: set[Any] = dataclasses.field(default_factory=set)
    pools: dict[Any, Any] = dataclasses.field(default_factory=dict)
    positions: dict[int, Any] = dataclasses.field(default_factory=dict)  # Of each code's steps.
    recursive_calls: collections.Counter[Any] = dataclasses.field(
        default_factory=collections.Counter
    )
    copies: int = 1  # How many times the unrolled loops around this point repeat it.

    @contextlib.contextmanager
    def in_library(self, by_numba: bool = False) -> Iterator[None]:
        self.libraries.append(by_numba)
        try:
            yield
        finally:
            self.libraries.pop()

    def is_outside(self, x: Any) -> bool:
        """Whether an object stands for one that outlives the call."""
        return current().world.ref_of(x) is not None


def context() -> Context:
    trace = current()
    trace.statements = found = trace.statements or Context()
    return found


class Unseen(UnknownValue):
    """A change that tracing could not undo. As an `UnknownValue`, it lets a loop be unrolled."""


def _refuse_unseen(x: Any) -> None:
    """Refuse a change to an object whose insides are not in the snapshots, which must undo it."""
    older = (s for s in context().regions if id(x) in s.seen or isinstance(x, type))
    is_ours = str(type(x).__module__).startswith("treadle.")
    if (
        not is_ours
        and any(id(x) not in s.places for s in older)
        and not current().world.runs_once()
    ):
        refuse_change(f"this {type(x).__name__}")


def refuse_change(what: str) -> NoReturn:
    problem = f"a compiled loop or branch cannot change {what}"
    raise Unseen(located(f"{problem}. Use an array of numbers, a list or a dict."))


def places_of(container: Any) -> set[Any]:
    return context().made.get(id(container), (None, set()))[1]


def needs_stand_in(container: Any, at_once: bool) -> None:
    """Trace again with a stand-in for a container: `at_once`, or if this trace is refused."""
    want_stand_ins(places_of(container), at_once)


def want_stand_ins(places: set[Any], at_once: bool) -> None:
    known = current().world.habits.stand_ins
    if not at_once:
        context().wanted.append(places)
    elif new := places - known.keys():
        known.update(dict.fromkeys(new, min(new, key=repr)))
        raise Again


def before_refusing() -> None:
    """Trace again, if other containers could do what has been refused."""
    for places in context().wanted[::-1]:
        want_stand_ins(places, at_once=True)
    if not context().repeats <= (known := current().world.habits.repeats):
        known |= context().repeats
        raise Again


def before_change(container: Any) -> None:
    _refuse_unseen(container)
    if id(container) in context().shared:
        if type(container) is list:
            needs_stand_in(container, at_once=True)
        raise Unmergeable(
            located(
                f"cannot change this {type(container).__name__}: it is in a list that grows at run "
                "time, or has two names that a loop or a branch may have parted. Change a copy of "
                "it; for a table of numbers, use an array."
            )
        )


def before_advancing(iterator: Any) -> None:
    if isinstance(iterator, Iterator) and any(id(iterator) in s.seen for s in context().regions):
        raise Unmergeable(
            located(
                "a compiled loop or branch cannot advance an iterator that was made outside it. "
                "Index an array or a list instead."
            )
        )


@dataclasses.dataclass(eq=False)
class Entry:
    """One name in a namespace of the outside world, as a place."""

    space: dict[Any, Any]
    name: Any
    label: str = ""


@functools.lru_cache(maxsize=1024)
def slot_names(cls: type) -> tuple[str, ...]:
    members = (item for base in cls.__mro__ for item in vars(base).items())
    return tuple(name for name, x in members if isinstance(x, types.MemberDescriptorType))


def has_fields(x: Any) -> bool:
    """Whether `x` is an object whose attributes are state."""
    if (cls := type(x)) in _WITHOUT_FIELDS or cls is not x.__class__ or isinstance(x, type | tuple):
        return False
    plain = cls is types.SimpleNamespace or dataclasses.is_dataclass(cls)
    return plain or origins.is_open_class(cls)


def is_record(x: Any) -> bool:
    """Whether `x` is a tuple that its items, and its attributes if it has any, make up."""
    if not issubclass(cls := type(x), tuple):
        return False
    is_open = cls.__dictoffset__ or "__slots__" in vars(cls)  # Not if it is written in C.
    is_foreign = is_open and not str(cls.__module__).startswith("treadle.")
    return bool(cls is tuple or is_foreign or hasattr(cls, "_make"))


def contents(place: Any) -> Any:
    """The value of a variable, or a shallow copy of what is in any other place."""
    if isinstance(place, types.CellType):
        try:
            return place.cell_contents
        except ValueError:
            return UNBOUND
    if isinstance(place, Entry):
        return place.space.get(place.name, UNBOUND)
    if isinstance(place, dict):
        return dict(place)
    if isinstance(place, list | set | collections.deque):
        return list(place)
    cls: Any = type(place)
    slots = {name: getattr(place, name) for name in slot_names(cls) if hasattr(place, name)}
    slots.pop("__dict__", None)
    return slots | getattr(place, "__dict__", {})


def fill(place: Any, new: Any) -> None:
    """The inverse of `contents`."""
    if isinstance(place, types.CellType):
        place.cell_contents = new
    elif isinstance(place, Entry):
        place.space[place.name] = new
        if new is UNBOUND:
            del place.space[place.name]
    elif isinstance(place, collections.OrderedDict):  # A subclass may forbid these.
        collections.OrderedDict.clear(place)
        collections.OrderedDict.update(place, new)
    elif isinstance(place, dict | list | set | collections.deque):
        place.clear()
        place.update(new) if isinstance(place, dict | set) else place.extend(new)
    else:
        for name in contents(place).keys() - new.keys():
            object.__delattr__(place, name)
        for name, value in new.items():
            object.__setattr__(place, name, value)


def parts(place: Any) -> list[Any]:
    """All that a place holds, keys included."""
    held = contents(place)
    if is_variable(place):
        return [held]
    return [*held, *held.values()] if isinstance(held, dict) else held


def blank(cls: Any) -> Any:
    """An empty object, made without running any of its class's Python."""
    makers = (vars(base).get("__new__") for base in cls.__mro__)
    return next(x for x in makers if isinstance(x, types.BuiltinFunctionType))(cls)


def is_variable(place: Any) -> bool:
    return isinstance(place, types.CellType | Entry)


def differs(place: Any, old: Any, new: Any) -> bool:
    if is_variable(place):
        return old is not new
    if len(old) != len(new) or any(map(operator.is_not, old, new)):
        return True
    return isinstance(old, dict) and any(map(operator.is_not, old.values(), new.values()))


class Snapshot:
    """The places that can be reached from some objects, and what they hold now."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.seen: dict[Any, Any] = {}
        self.places: dict[int, tuple[Any, Any]] = {}
        self.names: dict[int, str] = {}  # Of variables, by their cell's id.
        self.arrays: list[tuple[Any, Any]] = []  # Those that cannot be traced, each with a copy.
        self.has_tracers = False
        self._walk(roots)
        has_tracers, outside = self.has_tracers, context().outside
        self._walk(place for place, _ in outside)
        self.has_tracers, self._known = has_tracers, len(outside)

    def _walk(self, roots: Iterable[Any]) -> None:
        stack, world = list(roots), current().world
        while stack:
            x = stack.pop()
            if type(x) not in _ATOMS and id(x) not in self.seen:
                self.seen[id(x)] = x
                is_real = world.knows(x) or (callable(x) and world.ref_of(x) is not None)
                stack += () if is_real or type(x) is not x.__class__ else self._visit(x)

    def _visit(self, x: Any) -> Iterable[Any]:
        if isinstance(x, Tracer):
            self.has_tracers = True
            return ()
        if isinstance(x, np.ndarray) and x.flags.writeable:
            self.arrays.append((plain := np.ndarray.view(x, np.ndarray), plain.copy()))
        if isinstance(x, types.FunctionType):
            if type(x.__globals__) is dict and not is_library_file(x.__code__.co_filename):
                return ()  # Only its shadow runs.
            self.names.update(zip(map(id, x.__closure__ or ()), x.__code__.co_freevars))
            return *(x.__closure__ or ()), x.__defaults__
        if isinstance(x, tuple):
            return x if type(x) is tuple else (*x, *getattr(x, "__dict__", {}).values())
        if isinstance(x, types.MethodType | types.BuiltinMethodType):
            return x.__self__, getattr(x, "__func__", None)
        if isinstance(x, functools.partial):
            return x.func, *x.args, *x.keywords.values()
        if hasattr(type(x), "__reaches__"):  # One of the runtime's own objects.
            return list(x.__reaches__())
        if issubclass(type(x), Inlined):
            return [x.__wrapped__]
        if is_variable(x) or isinstance(x, dict | list | set | collections.deque) or has_fields(x):
            held = contents(x)
            self.places[id(x)] = x, held
            if is_variable(x):
                return [held]
            inner = held.values() if isinstance(held, dict) else held
            is_object = has_fields(x)
            if isinstance(x, dict | list) and is_object and type(x).__dictoffset__:
                inner = [*inner, vars(x)]  # A subclass's attributes.
            methods = vars(type(x)).values() if is_object else ()
            return [*inner, *(m for m in methods if isinstance(m, types.FunctionType))]
        return ()

    def changes(self) -> dict[int, Any]:
        """What each place that has changed holds now."""
        outside = context().outside
        for place, first in outside[self._known :]:  # It was there all along, though unread.
            self.seen[id(place)] = place
            self.places.setdefault(id(place), (place, first))
        self._known = len(outside)
        now = ((key, place, old, contents(place)) for key, (place, old) in self.places.items())
        return {key: new for key, place, old, new in now if differs(place, old, new)}

    def apply(self, changes: dict[int, Any]) -> None:
        for key, new in changes.items():
            fill(self.places[key][0], new)

    def restore(self) -> dict[int, Any]:
        """Put every place back as it was, and return the changes that this undid."""
        self.undo(changes := self.changes())
        return changes

    def restore_arrays(self) -> bool:
        """Undo the writes to real arrays, such as those of objects. Whether there were any."""
        written = [(x, old) for x, old in self.arrays if x.tobytes() != old.tobytes()]
        for x, old in written:
            x[...] = old
        return bool(written)

    def undo(self, changes: dict[int, Any]) -> None:
        self.apply({key: self.places[key][1] for key in changes})

    def describe(self, key: int) -> str:
        """A place as the user knows it."""
        place = self.places[key][0]
        if isinstance(place, Entry):
            return f"`{place.label}`"
        if (ref := current().world.ref_of(place)) is not None:
            return f"`{ref.name}`"
        if key in self.names:
            return "the result" if self.names[key] == RESULT else f"`{self.names[key]}`"
        for other, (owner, held) in self.places.items():
            if is_variable(owner) and held is place:
                return self.describe(other)
        return "the result" if is_variable(place) else f"a {type(place).__name__}"
