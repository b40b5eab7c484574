"""Laying Python values out as graph values, so that a loop can carry them or a branch give them.

A `Layout` is shown every value that one place can hold (`widen`). It then turns any of them into
the same list of graph values (`pack`), and such a list back into a Python value (`unpack`). What
is the same in every case is not packed at all.
"""

from __future__ import annotations

import collections
import copy
import enum
import operator
import types
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from treadle.errors import located
from treadle.graph import dtypes, ops, sizes
from treadle.graph.ir import Value
from treadle.graph.sizes import Size, Symbol
from treadle.graph.window import Window
from treadle.tracing import tensors
from treadle.tracing.boxes import YES, Box, serials
from treadle.tracing.integers import values as ints
from treadle.tracing.integers.carrying import Carried
from treadle.tracing.operands import describe, is_python_number, lift, value_of
from treadle.tracing.orders import Order
from treadle.tracing.regions import Slot
from treadle.tracing.source import choices, mixed, state
from treadle.tracing.source.state import NOTHING, Unmergeable
from treadle.tracing.trace import current
from treadle.tracing.tracer import Form, Tracer, joined_order, wrap


class Literal:
    """The base of our own objects that compare by value, and are never taken apart."""


_BY_VALUE = (str, bytes, type(None), range, frozenset, np.dtype, types.BuiltinFunctionType, Literal)
_LASTING = (*_BY_VALUE, state.Marker, enum.Enum, type, types.ModuleType, np.ufunc)
IN_LIST = "it is an item of a list whose length or index is known only at run time. Use a copy."


class Uneven(Unmergeable):
    """Arrays in a run-time list differ on their first axis."""


class Region:
    """A loop or a set of branches, as far as layouts need to know it."""

    def __init__(self, seen: dict[Any, Any], looping: bool = False) -> None:
        self.seen, self.looping = seen, looping  # `seen` has the objects that are older than it.
        self.serial, self.symbol = next(serials), Symbol().key
        self.version = 0  # Counts the changes to its layouts.

    def is_local(self, *shape: Size) -> bool:
        return any(symbol.key > self.symbol for symbol in sizes.symbols_of(shape))

    def outlasts(self, x: Any) -> bool:
        """Whether `x` itself can stand for its value after the region, and in every trip."""
        if isinstance(x, Tracer | tensors.TracedTensor):
            x = lift(x)
            parts = (step.sizes() if isinstance(step, Window) else step for step in x.path)
            return x.box.serial < self.serial and not any(self.is_local(*part) for part in parts)
        if isinstance(x, types.FunctionType) and "<locals>" not in x.__qualname__:
            return True
        if state.context().is_outside(x) or tensors.is_setting(x):
            return True
        return is_python_number(x) or isinstance(x, (*_LASTING, np.generic)) or id(x) in self.seen

    def update(self, owner: Any, name: str, value: Any) -> None:
        if getattr(owner, name) != value:
            setattr(owner, name, value)
            self.version += 1

    def joined(self, old: Size | None, new: Size, guarded: bool = False) -> Size | None:
        """The size that two have in common, or None. If `guarded`, being equal now is enough."""
        if old is None or self.is_local(new):
            return None
        return old if old == new or (guarded and current().example(old - new) == 0) else None


@dataclass(eq=False, repr=False)
class Packed:
    """Graph values, and what is known of the Python values that they came from or became."""

    values: list[Value] = field(default_factory=list)
    varying: list[tuple[int, int]] = field(default_factory=list)  # By position and axis.
    arrays: list[tuple[Numeric, Tracer]] = field(default_factory=list)
    containers: list[tuple[Option, Any]] = field(default_factory=list)
    kinds: dict[Layout, list[Any]] = field(default_factory=dict)  # Of the places that are choices.
    same: dict[Option, Option] = field(default_factory=dict)  # See `unpacked`.

    def add(self, value: Value, varying: Sequence[int] = ()) -> None:
        self.varying += [(len(self.values), axis) for axis in varying]
        self.values.append(value)


class Option(Protocol):
    """The layout of one kind of value. Packing NOTHING gives values of the right types."""

    def widen(self, x: Any) -> None: ...
    def pack(self, x: Any, out: Packed) -> None: ...
    def unpack(self, values: Iterator[Value], out: Packed) -> Any: ...
    def copy(self) -> Option: ...
    def key(self) -> Any: ...


def is_numeric(x: Any) -> bool:
    if issubclass(type(x), np.ndarray | np.generic):
        return dtypes.is_supported(x.dtype)
    is_traced = isinstance(x, Tracer | tensors.TracedTensor)
    return is_traced or (is_python_number(x) and not isinstance(x, enum.Enum))


def _identical(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, Tracer):
        fields = operator.attrgetter("box", "path", "form", "copied", "read_only")
        return bool(fields(a) == fields(b))
    return (is_python_number(a) or isinstance(a, str | np.generic)) and repr(a) == repr(b)


class Layout:
    """The values of one place. `listed` ones are the items of a run-time list."""

    def __init__(self, region: Region, name: str, listed: bool = False) -> None:
        self.region, self.name, self.listed = region, name, listed
        self.only: Any = NOTHING  # The one value seen so far, while there is just one.
        self.options: dict[Any, Option] = {}
        self.is_new = True
        self.of_fields = False  # Its dicts stand for an object's attributes, which have no order.
        self.is_outside = False  # The place outlives the call, and the caller can tell a copy.

    def child(self, suffix: str, listed: bool = False) -> Layout:
        made = Layout(self.region, self.name + suffix, self.listed or listed)
        made.is_outside = self.is_outside and not made.listed
        return made

    def widen(self, x: Any) -> None:
        if x is NOTHING or (self.only is not NOTHING and _identical(self.only, x)):
            return
        if self.is_new:
            self.is_new = False
            if not self.listed and self.region.outlasts(x):
                self.only = x
                self.region.version += 1
                return
        first, self.only = self.only, NOTHING
        if is_numeric(first):  # Others are shown again, as they are then.
            self.widen(first)
        options = _parts(x)[1]
        for kind, option in zip(self._kinds(options), options):
            if kind not in self.options:
                self.options[kind] = self._new_option(kind, option)
                self.region.version += 1
            self.options[kind].widen(option)

    def _kinds(self, options: Sequence[Any]) -> list[Any]:
        """An int beyond 64 bits is a number among Python ints, and else an option of its own."""
        number = self.options.get(("number",))
        takes_any = number.ints is not None if isinstance(number, Number) else not self.listed
        if takes_any and [type(x) for x in options] == [int]:
            return [("number",)]
        return [self._kind(x) for x in options]

    def _kind(self, x: Any) -> Any:
        if mixed.is_scalar(x):
            return ("number",)
        if isinstance(x, tensors.TracedTensor):
            return "array", lift(x).ndim, lift(x).dtype, "tensor"
        if is_numeric(x) and not is_python_number(x):
            return "array", x.ndim, x.dtype.newbyteorder("=")
        if self.is_outside and isinstance(x, list | dict) and state.context().is_outside(x):
            return "object", id(x)
        if self.listed and _changes_unseen(x, self.region):
            problem = f"{self.name} is a set, a deque or a dict that changes at run time"
            advice = "Use lists there, or one set or dict with tuples for keys."
            raise Unmergeable(located(f"{problem}. {advice}"))
        may_grow = self.region.looping and not self.listed
        if type(x) is list or (type(x) is tuple and (may_grow or _has_rows(x))):
            return "items", type(x)
        if (children := children_of(x)) is not None:
            ordered = isinstance(x, dict) and not self.of_fields
            return "parts", type(x), tuple(children) if ordered else frozenset(children)
        if self.region.looping and not self.region.outlasts(x):
            return "object", id(choices.FORGOTTEN)
        return (
            ("value", type(x), x) if isinstance(x, (*_BY_VALUE, int, float)) else ("object", id(x))
        )

    def _new_option(self, kind: Any, x: Any) -> Option:
        from treadle.tracing.source.lists import Items  # Lists hold layouts, and layouts lists.

        if len(self.options) >= (12 if self.region.looping else 256):
            advice = "Keep arrays, numbers, or containers of them with fixed keys."
            raise Unmergeable(located(f"{self.name} is a new Python value on every trip. {advice}"))
        if kind[0] in ("object", "value"):
            return Static(choices.FORGOTTEN if kind[1] == id(choices.FORGOTTEN) else x)
        if kind[0] == "number":
            return Number(self.region, mixed.Types(listed=self.listed))
        if kind[0] == "array":
            return Numeric(self, x)
        return Items(self, x) if kind[0] == "items" else Parts(self, x)

    def pack(self, x: Any, out: Packed) -> None:
        if self.only is not NOTHING:
            return
        tag, options = _parts(x)
        kinds = [] if x is NOTHING else self._kinds(options)
        if len(self.options) > 1:
            out.add(choices.renumbered(tag, [list(self.options).index(k) for k in kinds] or [0]))
            out.kinds[self] = kinds
        for kind, option in self.options.items():
            option.pack(options[kinds.index(kind)] if kind in kinds else NOTHING, out)

    def unpack(self, values: Iterator[Value], out: Packed) -> Any:
        if not self.options:
            return self.only
        tag = next(values) if len(self.options) > 1 else ops.size_value(0)
        return choices.choice(tag, [option.unpack(values, out) for option in self.options.values()])

    def copy(self) -> Layout:
        """The layout of list items as it is now, for rows that must not widen along with it."""
        made = copy.copy(self)
        made.options = {kind: option.copy() for kind, option in self.options.items()}
        return made

    def key(self) -> Any:
        """Equal for two layouts of list items that pack alike."""
        return tuple((kind, option.key()) for kind, option in self.options.items())


def _parts(x: Any) -> tuple[Value, tuple[Any, ...]]:
    """The tag and the options of a value, for which all numbers are of one kind."""
    return (ops.size_value(0), (x,)) if isinstance(x, mixed.Mixed) else choices.parts(x)


def _changes_unseen(x: Any, region: Region) -> bool:
    """Whether `x` is a container that a run-time list cannot hold."""
    if isinstance(x, set | collections.deque):
        return region.looping and not region.outlasts(x)
    return isinstance(x, state.Container) and not isinstance(x, state.Reference)


def _has_rows(x: tuple[Any, ...]) -> bool:
    return any(hasattr(type(item), "__rows__") for item in x)


@dataclass(eq=False)
class Static:
    """A Python object, which has no run-time part."""

    value: Any

    def widen(self, x: Any) -> None:
        pass

    def pack(self, x: Any, out: Packed) -> None:
        pass

    def unpack(self, values: Iterator[Value], out: Packed) -> Any:
        return self.value

    def copy(self) -> Static:
        return self

    def key(self) -> Any:
        return None


def children_of(x: Any) -> dict[Any, Any] | None:
    """The parts of a container that has a fixed set of them, by key."""
    if type(x) is not x.__class__:  # A proxy.
        return None
    if state.is_record(x):
        return dict(enumerate(x)) | getattr(x, "__dict__", {})  # SciPy's results have both.
    if isinstance(x, slice):
        return dict(enumerate((x.start, x.stop, x.step)))
    if isinstance(x, dict):
        return dict(x)
    if hasattr(type(x), "__rebuild__"):
        return dict(enumerate(x.__reaches__()))
    if not state.has_fields(x) or isinstance(x, enum.Enum | list | BaseException | Literal):
        return None
    fields: dict[Any, Any] = state.contents(x)
    return fields


def rebuilt(like: Any, children: dict[Any, Any]) -> Any:
    """The inverse of `children_of`."""
    if isinstance(like, tuple):
        items = [child for key, child in children.items() if type(key) is int]
        record = tuple.__new__(type(like), items)
        if len(items) < len(children):
            vars(record).update({key: x for key, x in children.items() if type(key) is str})
        return record
    if isinstance(like, slice):
        return slice(*children.values())
    if hasattr(type(like), "__rebuild__"):
        return like.__rebuild__(*children.values())
    cls: Any = type(like)
    is_standard = isinstance(like, dict) and cls.__module__ in ("builtins", "collections")
    made = like.copy() if is_standard else state.blank(cls)
    state.fill(made, children)
    return made


class Parts:
    """A tuple, a dict or an object, part by part."""

    def __init__(self, owner: Layout, like: Any) -> None:
        self.like, self.listed = like, owner.listed
        self.places: set[Any] = set()  # Those that may have made it.
        self.mutable = isinstance(like, dict) or state.has_fields(like)
        spelled = ".{}" if self.mutable and not isinstance(like, dict) else "[{!r}]"
        self.children = {key: owner.child(spelled.format(key)) for key in children_of(like) or ()}

    def widen(self, x: Any) -> None:
        for key, child in (children_of(x) or {}).items():
            self.children[key].widen(child)

    def pack(self, x: Any, out: Packed) -> None:
        given = {} if x is NOTHING else children_of(x) or {}
        for key, layout in self.children.items():
            layout.pack(given.get(key, NOTHING), out)
        if self.mutable and x is not NOTHING:
            note_container(self, x, self.listed, out)

    def unpack(self, values: Iterator[Value], out: Packed) -> Any:
        made = rebuilt(self.like, {k: x.unpack(values, out) for k, x in self.children.items()})
        return unpacked(self, made, self.listed, out) if self.mutable else made

    def copy(self) -> Parts:
        made = copy.copy(self)
        made.children = {key: child.copy() for key, child in self.children.items()}
        return made

    def key(self) -> Any:
        return tuple((key, child.key()) for key, child in self.children.items())


def note_container(option: Any, x: Any, listed: bool, out: Packed) -> None:
    """A container is passed by value, so a change to it would not be seen under another name."""
    option.places |= state.places_of(x)
    state.context().made[id(x)] = x, option.places
    if listed:
        state.context().shared[id(x)] = x
    else:
        out.containers.append((option, x))


def unpacked(option: Any, x: Any, listed: bool, out: Packed) -> Any:
    """A new container, or the one that another option has given if they are always the same."""
    if (other := out.same.get(option)) is not None:
        x = next((made for each, made in out.containers if each is other), x)
    note_container(option, x, listed, out)
    return x


_UNSIGNED = mixed.Type(Form.PYTHON, dtypes.UINT64)


def _is_int(x: Any) -> bool:
    return ints.is_int(x) and lift(x).dtype != dtypes.BOOL


class Number:
    """A Python number or a NumPy scalar, of any of some types.

    While all are Python ints, they take as many words as they need. In a list they take one, which
    is unsigned for all if it is for any.
    """

    def __init__(self, region: Region, types: mixed.Types) -> None:
        self.region, self.types = region, types
        self.ints = None if types.listed else Carried(region.looping)

    def _is_unsigned(self, x: Any) -> bool:
        """Whether `x` and all the others are Python ints, of which some are uint64s."""
        found = {*self.types.constants, mixed.type_of(x)} if _is_int(x) else set()
        return found - {mixed.Type(Form.PYTHON, dtypes.INT64)} == {_UNSIGNED}

    def widen(self, x: Any) -> None:
        before = self.key()
        if self.ints is not None and _is_int(x):
            self.ints.widen(ints.of(x))
        elif self._is_unsigned(x):
            self.types.constants = {_UNSIGNED: None}
        else:
            self.ints = None  # The ints are shown again, since the key changes.
            self.types.add(x)
        self.region.version += self.key() != before

    def pack(self, x: Any, out: Packed) -> None:
        if self.ints is not None:
            out.values += self.ints.pack(None if x is NOTHING else ints.of(x))
        elif self._is_unsigned(x):
            out.values += self.types.pack(wrap(value_of(x, dtypes.UINT64), Form.PYTHON))
        else:
            out.values += self.types.pack(x)

    def unpack(self, values: Iterator[Value], out: Packed) -> Any:
        if self.ints is None:
            return self.types.unpack(values)
        return ints.python(self.ints.unpack(values))

    def copy(self) -> Number:
        return Number(self.region, self.types.copy())

    def key(self) -> Any:
        return self.types.key() if self.ints is None else self.ints.key()


class Numeric:
    """An array of one rank and dtype.

    While every case is a view of one older array, with the same steps, only the place of the view
    is packed: it is still a view afterwards. Otherwise the contents are.
    """

    def __init__(self, owner: Layout, first: Any) -> None:
        self.owner, self.region, x = owner, owner.region, lift(first)
        self.dtype, self.is_tensor = x.dtype, isinstance(first, tensors.TracedTensor)
        self.order: Order = "C"
        self.order_decided = False
        self.dims: tuple[Size | None, ...] = x.dims
        window = None if owner.listed else self._window(x)
        self.base = None if window is None else (x.box, window.steps, x.read_only)
        self.place: tuple[Size | None, ...] = (*window.starts, *window.shape) if window else ()

    def _window(self, x: Tracer) -> Window | None:
        window = x.path[0] if len(x.path) == 1 else None if x.path else Window.whole(x.dims)
        if x.box.serial < self.region.serial and isinstance(window, Window):
            return None if any(self.region.is_local(*step) for step in window.steps) else window
        return None

    def widen(self, value: Any) -> None:
        x, region = lift(value), self.region
        region.update(self, "order", joined_order(self.order, x))
        self.order_decided |= x.box.owner.order_decided
        if x.ndim:
            dims = tuple(region.joined(a, b, guarded=True) for a, b in zip(self.dims, x.dims))
            if self.owner.listed and None in dims:
                shapes = f"shape {describe(x.dims)}, which is not that of the others"
                advice = "Only arrays that are items themselves may differ, on their first axis."
                error = Unmergeable if None in dims[1:] else Uneven
                raise error(located(f"{self.owner.name} has {shapes}. {advice}"))
            region.update(self, "dims", dims)
        window = self._window(x) if self.base else None
        if window is None or self.base != (x.box, window.steps, x.read_only):
            region.update(self, "base", None)
        else:
            pairs = zip(self.place, (*window.starts, *window.shape))
            region.update(self, "place", tuple(region.joined(a, b) for a, b in pairs))

    def fitted(self, x: Tracer) -> Value:
        # An outdated array is an error only if it is read, so its flag is passed on instead.
        sure = self.owner.listed or x.copied is not None
        value = x.value if sure else x.seen_in(x.box.recovered()[0])
        varying = frozenset(axis for axis, n in enumerate(self.dims) if n is None)
        slot = Slot(self.dtype, tuple(n or 0 for n in self.dims), Form.ARRAY, varying)
        return slot.fit(wrap(value, x.form), self.owner.name)

    def pack(self, value: Any, out: Packed) -> None:
        if value is NOTHING:
            self.region.update(self, "base", None)
            packed = ops.empty([n or 0 for n in self.dims], self.dtype)
        elif self.base is not None:
            window = self._window(lift(value))
            assert window is not None
            for old, new in zip(self.place, (*window.starts, *window.shape)):
                out.values += [ops.size_value(new)] * (old is None)
            return
        else:
            packed = self.fitted(x := lift(value))
            if self.owner.listed:
                x.box.owner.set_flag("locked", YES)
            else:
                out.arrays.append((self, x))
        out.add(packed, [axis for axis, n in enumerate(self.dims) if n is None])

    def unpack(self, values: Iterator[Value], out: Packed) -> Any:
        return tensors.dressed(self._unpacked(values, out), self.is_tensor)

    def _unpacked(self, values: Iterator[Value], out: Packed) -> Tracer:
        if self.base is not None:
            box, steps, read_only = self.base
            place = [ops.as_size(next(values)) if n is None else n for n in self.place]
            starts, shape = place[: box.value.rank], place[box.value.rank :]
            window = Window(tuple(map(sizes.positive, shape)), tuple(starts), steps)
            return Tracer(box, Form.ARRAY, (window,), read_only=read_only)
        x = Tracer(Box(next(values), IN_LIST if self.owner.listed else None, self.order))
        x.box.order_decided = self.order_decided
        out.arrays.append((self, x))
        return x

    def copy(self) -> Numeric:
        return copy.copy(self)

    def key(self) -> Any:
        return self.dtype, self.dims
