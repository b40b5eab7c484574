"""Lists whose length or index is known only at run time.

Such a list is still a Python list, so that all its names see it. A stretch of its items is
replaced by one `Rows`, which holds them as arrays and never changes. Python's own `append`, `+`
and `copy` therefore mean the right thing; converted code does the rest through this module.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from treadle.errors import TraceError, located
from treadle.graph import ops, sizes
from treadle.graph.dtypes import FLOAT64, INT64, UINT64, DType
from treadle.graph.ir import Value
from treadle.graph.sizes import Size
from treadle.graph.window import Window
from treadle.tracing.boxes import YES, Box
from treadle.tracing.integers.values import is_int
from treadle.tracing.operands import lift, size_of
from treadle.tracing.source import choices, mixed, state
from treadle.tracing.source.layouts import (
    IN_LIST,
    Layout,
    Number,
    Numeric,
    Packed,
    Region,
    Uneven,
    is_numeric,
    note_container,
    unpacked,
)
from treadle.tracing.source.state import NOTHING, Unmergeable
from treadle.tracing.tensors import dressed, found_in, like
from treadle.tracing.trace import current
from treadle.tracing.tracer import Form, Tracer, UnknownValue, python_int, wrap

MOST_EXPANDED = 4096
_MOST_RANKED = 4  # The items of one list whose ranks may each depend on another branch.


class Ragged(Unmergeable, UnknownValue):
    """Lists in a run-time list differ in length. Unrolling the outer loop keeps them apart."""


class Rows:
    """`length` items, packed by `layout` into the first rows of some arrays.

    Arrays of unequal lengths lie end to end in a `pool`; what is packed is each one's span in it.
    """

    def __init__(
        self, layout: Layout, columns: Sequence[Value], length: Size, pool: Rows | None = None
    ) -> None:
        self.pool = pool
        self.layout, self._columns, self._length = layout, list(columns), length
        self.is_read = False  # A loop that only appends need not carry the list.

    @property
    def columns(self) -> list[Value]:
        self.is_read = True
        return self._columns

    @property
    def length(self) -> Size:
        self.is_read = True
        return self._length

    def item(self, index: Size, own: bool = False) -> Any:
        parts = (ops.pick(x, 0, index) for x in self.columns)
        item = self.layout.unpack(map(ops.copy, parts) if own else parts, Packed())
        if self.pool is None:
            return item
        start, length = map(size_of, item)
        part = ops.narrow(self.pool.columns[0], 0, start, sizes.positive(length))
        return like(self.pool.sample(), Tracer(Box(part, IN_LIST)))

    def spans(self) -> Rows:
        return Rows(self.layout, self.columns, self.length)

    def sample(self) -> Any:
        """A value with the type of an item."""
        # An empty scalar would be a constant, and so be taken for the only value.
        parts = (ops.pick(ops.empty((1, *x.shape[1:]), x.dtype), 0, 0) for x in self._columns)
        return self.layout.unpack(parts, Packed())

    def mapped(self, function: Callable[[Any], Sequence[Value]]) -> list[Value]:
        """The graph values that `function` gives for each item, stacked."""
        self.refuse_uneven("take apart")
        return ops.loop(self.length, [], lambda index, _: function(self.item(index)))

    def narrowed(self, start: Size, length: Size, step: Size = 1) -> Rows:
        columns = [ops.narrow(x, 0, start, length, step) for x in self.columns]
        return Rows(self.layout, columns, length, self.pool)

    def __rows__(self, items: Sequence[Any]) -> Tracer:
        """One array of a list that holds these rows, whatever its length and its items' types."""
        return widest_array(items)

    def __dtypes__(self) -> dict[DType, Value]:
        """Whether each dtype is among the items."""
        self.refuse_uneven("make one array of")
        flags = mixed.present(self.sample())
        unsure = [
            dtype for dtype, flag in flags.items() if flag is not YES and flags.keys() - {dtype}
        ]
        flags = dict.fromkeys(flags, ops.lt(0, ops.size_value(self.length)))
        if unsure:
            columns = self.mapped(lambda item: [mixed.present(item)[dtype] for dtype in unsure])
            flags.update(zip(unsure, (ops.reduce(x, "bit_or") for x in columns)))
        return flags

    def refuse_uneven(self, action: str) -> None:
        if self.pool is not None:
            advice = "np.concatenate can join them on their first axis."
            raise Unmergeable(
                located(f"cannot {action} a list of arrays of unlike shapes. {advice}")
            )

    def __traced__(self) -> Any:
        raise _unknown_items()

    def __deepcopy__(self, memo: Any) -> Rows:
        return self  # Neither it nor its items can change.

    def __hash__(self) -> int:
        raise _unknown_items()  # In a set, all these items would count as one.

    def __repr__(self) -> str:
        return "<items made at run time>"


def _samples(items: Sequence[Any]) -> list[Any]:
    return [x.sample() if isinstance(x, Rows) else x for x in items]


def is_flat(x: Any) -> bool:
    """Whether `x` is a list of nothing but numbers."""
    return type(x) in (list, tuple) and all(map(mixed.is_scalar, _samples(x)))


def _array(items: Sequence[Any], dtype: DType) -> Tracer:
    if not is_growing(items):
        return wrap(ops.cast(lift(mixed.cast_all(items, dtype)).value, dtype=dtype))
    if len(items) > 1 and is_flat(items):
        return wrap(ops.concat([_array([x], dtype).value for x in items], 0))
    rows = as_rows(items)
    rows.refuse_uneven("make one array of")
    option, *others = rows.layout.options.values()
    if not others and isinstance(option, Number) and dtype in option.types.dtypes:
        place = option.types.is_mixed + option.types.dtypes.index(dtype)
        return wrap(rows.narrowed(0, rows.length).columns[place])
    if not others and isinstance(option, Numeric):
        return wrap(ops.cast(rows.narrowed(0, rows.length).columns[0], dtype=dtype))

    def row(item: Any) -> list[Value]:
        return [ops.cast(lift(mixed.cast_all(item, dtype)).value, dtype=dtype)]

    return wrap(rows.mapped(row)[0])


def _dtype_of(items: Sequence[Any]) -> Any:
    return choices.settled(mixed.array_dtype(mixed.present(items) or {FLOAT64: YES}))


def _in_one_word(items: Sequence[Any]) -> Sequence[Any]:
    """Python ints that are held in both int64s and uint64s must not be promoted to floats."""
    samples = _samples(items)
    both = all(map(is_int, samples)) and {INT64, UINT64} == {lift(x).dtype for x in samples}
    return [as_rows(items)] if both else items


def widest_array(items: Sequence[Any]) -> Tracer:
    """A list as an array of a dtype that holds whatever its items may be."""
    items = _in_one_word(items)
    return _array(items, np.result_type(*mixed.present(items) or [FLOAT64]))


def _as_array(items: Sequence[Any]) -> Any:
    """A run-time list as an array, or a choice of arrays. An empty one has no dtype, so stays."""
    items = _in_one_word(items)

    def filled() -> Any:
        return choices.apply(lambda dtype: _array(items, dtype), _dtype_of(items))

    has_items = ops.lt(0, ops.size_value(length_of(items)))
    if is_flat(items) and list(mixed.present(_samples(items))) == [FLOAT64]:
        return _array(items, FLOAT64)
    makers = choices.choice(ops.select(has_items, ops.size_value(0), 1), [filled, type(items)])
    return choices.apply(lambda make: make(), choices.settled(makers))


def with_pieces_as_arrays(pieces: Any) -> Any:
    """What is to be joined. A run-time list among it is float64 if it turns out to be empty."""
    if type(pieces) not in (list, tuple) or is_growing(pieces):
        return pieces
    return type(pieces)(choices.apply(lift, _as_array(x)) if is_growing(x) else x for x in pieces)


def for_numpy(items: Any) -> Any:
    """An argument of a NumPy function. If it is a list, the run decides nothing inside it."""
    if is_growing(items):
        return _as_array(items)
    if type(items) not in (list, tuple) or not any(map(choices.holds_numbers, mixed.leaves(items))):
        return items
    ranked = {x._tag: x for x in mixed.leaves(items) if choices.has_several_ranks(x)}
    if 0 < len(ranked) <= _MOST_RANKED:  # No array can stand for such an item.
        tag, options = choices.parts(next(iter(ranked.values())))
        each = [for_numpy(choices.picked(items, tag, k)) for k in range(len(options))]
        return choices.choice(tag, each)
    tag, dtypes = choices.parts(_dtype_of(items))
    return choices.choice(tag, [mixed.cast_all(items, dtype) for dtype in dtypes])


def _unknown_items() -> UnknownValue:
    return UnknownValue(
        located(
            "Python needs the items of this list one by one, but it grows at run time. "
            "Loop over it with `for`, or make it an array with np.array."
        )
    )


def is_growing(x: Any) -> bool:
    return type(x) in (list, tuple) and Rows in map(type, x)


def length_of(items: Sequence[Any]) -> Size:
    return sizes.total(x.length if isinstance(x, Rows) else 1 for x in items)


def _is_pooled(x: Any) -> bool:
    return isinstance(x, Rows) and x.pool is not None


def _widen(layout: Layout, items: Sequence[Any]) -> None:
    for x in items:
        if _is_pooled(x):
            raise Uneven(located(f"{layout.name} is an array of unknown length among other things"))
        if not isinstance(x, Rows):
            layout.widen(x)
        elif x.layout.key() != layout.key():
            layout.widen(x.sample())


def _are_arrays(items: Sequence[Any]) -> bool:
    samples = (x.sample() if isinstance(x, Rows) else x for x in items if not _is_pooled(x))
    return all(is_numeric(x) and getattr(x, "ndim", 0) for x in samples)


def rows_of(array: Value, form: Form | None = None, is_tensor: bool = False) -> Rows:
    item = dressed(wrap(ops.empty(array.shape[1:], array.dtype), form), is_tensor)
    layout = as_rows([item]).layout
    return Rows(layout, [array], array.shape[0])


def _pooled(items: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """A list of arrays as two lists: the span of each, and all their rows."""
    spans: list[Any] = []
    pool: list[Any] = []
    samples = [(x.pool or x).sample() if isinstance(x, Rows) else x for x in items]
    if len(mixed.present(samples)) > 1:
        problem = "the arrays in a run-time list differ in both length and dtype"
        raise Unmergeable(located(f"{problem}. Give them one dtype with astype."))
    is_tensor = bool(found_in(samples))
    for x in items:
        start = length_of(pool)
        if not isinstance(x, Rows):
            (x := lift(x)).box.owner.set_flag("locked", YES)
            spans.append((python_int(start), python_int(x.dims[0])))
            pool.append(rows_of(x.value, None, is_tensor))
            continue
        if x.pool is None:
            stacked = lift([x]).value
            length = ops.size_value(stacked.shape[1])
            places = [ops.mul(ops.iota([x.length]), length), ops.broadcast(length, [x.length])]
            joined = ops.reshape(stacked, (x.length * stacked.shape[1], *stacked.shape[2:]))
            pool.append(rows_of(joined, None, is_tensor))
        else:
            places = x.columns
            pool.append(x.pool)
        moved = [ops.add(places[0], ops.size_value(start)), places[1]]
        spans.append(Rows(as_rows([(0, 0)]).layout, moved, x.length))
    return spans, pool


def packed(layout: Layout, x: Any) -> list[Value]:
    layout.pack(x, out := Packed())
    return out.values


def _gathered(layout: Layout, items: Sequence[Any], spare: bool) -> list[Value]:
    """The columns of a list. With `spare` they may be longer than it, and grow in place."""
    pieces: list[list[Value]] = []
    for x in items:
        if not isinstance(x, Rows):
            pieces.append([ops.broadcast(y, (1, *y.shape)) for y in packed(layout, x)])
        elif x.layout.key() != layout.key():
            pieces.append(x.mapped(lambda item: packed(layout, item)))
        else:
            whole = spare and not pieces
            pieces.append(x.columns if whole else x.narrowed(0, x.length).columns)
    if not pieces:
        return [ops.empty((0, *x.shape), x.dtype) for x in packed(layout, NOTHING)]
    if not (spare and isinstance(items[0], Rows) and pieces[1:]):
        return [ops.concat(column, 0) for column in zip(*pieces)]
    used = items[0].length
    return [_pushed(first, used, ops.concat(rest, 0)) for first, *rest in zip(*pieces)]


def _pushed(buffer: Value, used: Size, new: Value) -> Value:
    needed = used + new.shape[0]

    def doubled() -> list[Value]:
        larger = ops.empty((2 * needed + 8, *new.shape[1:]), new.dtype)
        old = ops.narrow(buffer, 0, 0, used)
        return [ops.update(larger, old, Window.whole(larger.shape).slice(0, 0, used))]

    full = ops.lt(ops.size_value(buffer.shape[0]), ops.size_value(needed))
    (roomy,) = ops.cond(full, [lambda: [buffer], doubled])
    return ops.update(roomy, new, Window.whole(roomy.shape).slice(0, used, new.shape[0]))


def as_rows(items: Sequence[Any], *others: Any, spare: bool = False) -> Rows:
    """A whole list as one `Rows`, in a layout that can hold `others` too."""
    if len(items) == 1 and isinstance(items[0], Rows) and not others:
        return items[0]
    region = Region({})
    region.symbol = (float("inf"),)  # Nothing here is local to anything.
    layout = Layout(region, "an item of this list", listed=True)
    try:
        _widen(layout, [*items, *others])
    except Uneven:
        if others or not _are_arrays(items):
            raise
        spans, pool = (as_rows(part, spare=spare) for part in _pooled(items))
        return Rows(spans.layout, spans.columns, spans.length, pool)
    return Rows(layout, _gathered(layout, items, spare), length_of(items))


def position(index: Any, length: Size, message: str = "list index out of range") -> Size:
    """An index as a checked position from the start."""
    size = size_of(index)
    value, limit = ops.size_value(size), ops.size_value(length)
    size = ops.as_size(ops.select(ops.lt(value, 0), ops.size_value(size + length), value))
    inside = ops.bit_and(ops.le(0, ops.size_value(size)), ops.lt(ops.size_value(size), limit))
    if ops.uniform(inside) is False:
        raise IndexError(message)
    return size + ops.check(inside, ops.Failure(IndexError, message, verbatim=True))


def item_at(items: Sequence[Any], index: Any) -> Any:
    if isinstance(index, int):  # An item that is still itself is found from the nearer end.
        passed = items[: index + 1] if index >= 0 else items[index:]
        if not is_growing(passed):
            return items[index]
        if (
            index < 0
            and isinstance(items[-1], Rows)
            and len(items) > 1
            and sizes.at_least(items[-1].length, -index)
        ):
            return item_at(items[-1:], index)
    if not (rows := as_rows(items, spare=True)).layout.options:  # It has never had an item.
        raise IndexError("list index out of range")
    return rows.item(position(index, rows.length))


def set_item(items: list[Any], index: Any, new: Any) -> None:
    if isinstance(index, int) and not is_growing(
        items[: index + 1] if index >= 0 else items[index:]
    ):
        items[index] = new
        return
    rows = as_rows(items, new, spare=True)
    at = position(index, rows.length, "list assignment index out of range")
    pairs = zip(rows.columns, packed(rows.layout, new))
    columns = [ops.update(x, y, Window.whole(x.shape).pick(0, at)) for x, y in pairs]
    items[:] = [Rows(rows.layout, columns, rows.length)]


def sliced(items: Sequence[Any], which: slice) -> Any:
    rows = as_rows(items)
    like = wrap(ops.iota([rows.length]))[which]
    (window,) = like.path
    return type(items)([rows.narrowed(window.starts[0], window.shape[0], window.steps[0][0])])  # type: ignore[call-arg]


def pop(items: list[Any], index: Any = -1) -> Any:
    last = isinstance(index, int) and index == -1
    if last and items and not isinstance(items[-1], Rows):
        return items.pop()
    rows = as_rows(items, spare=last)
    at = position(index, rows.length, "pop from empty list" if last else "pop index out of range")
    left = sizes.positive(rows.length - 1)
    if last:
        items[:] = [Rows(rows.layout, rows.columns, left, rows.pool)]
    else:
        before = (
            [] if isinstance(index, int) and index == 0 else [rows.narrowed(0, sizes.positive(at))]
        )
        items[:] = [*before, rows.narrowed(at + 1, sizes.positive(left - at))]
    return rows.item(at, own=True)  # The list may be pushed to in place while it is still in use.


def repeated(items: Sequence[Any], times: Size) -> Any:
    """`items * times`."""
    rows, times = as_rows(items), sizes.positive(times)
    stacks = [ops.broadcast(x, (times, *x.shape)) for x in rows.narrowed(0, rows.length).columns]
    columns = [ops.reshape(x, (times * rows.length, *x.shape[2:])) for x in stacks]
    return type(items)([Rows(rows.layout, columns, times * rows.length, rows.pool)])  # type: ignore[call-arg]


def expanded(items: Sequence[Any], length: int | None = None) -> list[Any]:
    """The items one by one, for Python's sake. The arguments must decide how many there are."""
    count = length_of(items)
    if length is not None and current().example(count) is None:
        failure = ops.Failure(ValueError, f"expected {length} values to unpack, but got {{}}")
        zero = ops.check(ops.eq(ops.size_value(count), length), failure, ops.size_value(count))
        rows = as_rows(items)
        return [rows.item(k + zero) for k in range(length)]
    if not current().can_decide(ops.size_value(count)) or python_int(count) > MOST_EXPANDED:
        raise _unknown_items()
    parts = (
        [x.item(k) for k in range(python_int(x.length))] if isinstance(x, Rows) else [x]
        for x in items
    )
    return [item for part in parts for item in part]


class Items:
    """The layout of a list: item by item while its length is fixed, and else as columns."""

    def __init__(self, owner: Layout, like: Sequence[Any]) -> None:
        self.owner, self.region, self.type = owner, owner.region, type(like)
        self.fixed: list[Layout] | None = [owner.child(f"[{k}]") for k in range(len(like))]
        self.item = Layout(owner.region, f"an item of {owner.name}", listed=True)
        self.length: Size | None = None
        self.capacity: Size | None = None
        self.places: set[Any] = set()  # Those that may have made it.
        self._fresh = {"length", "capacity"}
        self.pooled: tuple[Items, Items] | None = None  # For arrays of unequal lengths.

    def _join(self, name: str, size: Size) -> None:
        old = size if name in self._fresh else getattr(self, name)
        self._fresh.discard(name)
        self.region.update(self, name, self.region.joined(old, size))

    def widen(self, items: Sequence[Any]) -> None:
        self.places |= state.places_of(items)
        if self.fixed is not None and (is_growing(items) or len(items) != len(self.fixed)):
            self.region.update(self, "fixed", None)
        self._join("length", sizes.total(x._length if isinstance(x, Rows) else 1 for x in items))
        if self.fixed is None:
            if self.owner.listed and self.length is None:
                state.want_stand_ins(self.places, at_once=True)
                advice = "Keep one flat list, and the positions where its parts start."
                raise Ragged(located(f"{self.owner.name} has no fixed length. {advice}"))
            self._widen_items(items)
        for layout, x in zip(self.fixed or (), items):
            layout.widen(x)

    def _widen_items(self, items: Sequence[Any]) -> None:
        if self.pooled is None:
            try:
                return _widen(self.item, items)
            except Uneven:
                if self.owner.listed or not _are_arrays(items):
                    raise
            self.region.update(self, "pooled", (Items(self.owner, ()), Items(self.owner, ())))
        if not _are_arrays(items):
            raise Unmergeable(
                located(f"{self.owner.name} mixes arrays of unlike shapes with other things")
            )
        for part, given in zip(self.pooled or (), _pooled(items)):
            part.fixed = None
            part.widen(given)
        return None

    def pack(self, items: Any, out: Packed) -> None:
        if items is not NOTHING and self.type is list:
            note_container(self, items, self.owner.listed, out)
        if self.fixed is not None:
            for k, layout in enumerate(self.fixed):
                layout.pack(items if items is NOTHING else items[k], out)
            return
        if self.pooled is not None:
            for part, given in zip(
                self.pooled, [items] * 2 if items is NOTHING else _pooled(items)
            ):
                part.pack(given, out)
            return
        if items is NOTHING:
            # A result is read for all its options, so there must be room for a fixed length.
            size = (None if self.owner.listed else self.capacity) or self.length or 0
            columns = [ops.empty((size, *x.shape), x.dtype) for x in packed(self.item, NOTHING)]
        else:
            columns = _gathered(self.item, items, spare=not self.owner.listed)
        for column in columns:
            self._join("capacity", column.shape[0])
        for column in columns:
            out.add(column, [0] * (self.capacity is None))
        if self.length is None:
            out.add(ops.size_value(0 if items is NOTHING else length_of(items)))

    def unpack(self, values: Iterator[Value], out: Packed) -> Any:
        if self.fixed is not None:
            made = self.type([layout.unpack(values, out) for layout in self.fixed])  # type: ignore[call-arg]
        elif self.pooled is not None:
            (spans,), (pool,) = (part.unpack(values, out) for part in self.pooled)
            made = self.type([Rows(spans.layout, spans.columns, spans.length, pool)])  # type: ignore[call-arg]
        else:
            columns = [next(values) for _ in packed(self.item, NOTHING)]
            length = (
                sizes.positive(ops.as_size(next(values))) if self.length is None else self.length
            )
            made = self.type([Rows(self.item.copy(), columns, length)])  # type: ignore[call-arg]
        return unpacked(self, made, self.owner.listed, out) if self.type is list else made

    def copy(self) -> Items:
        made = copy.copy(self)
        made.fixed = self.fixed and [layout.copy() for layout in self.fixed]
        made.item, made._fresh = self.item.copy(), set(self._fresh)
        return made

    def key(self) -> Any:
        return (
            [x.key() for x in self.fixed]
            if self.fixed is not None
            else (self.item.key(), self.length)
        )


def to_join(items: Sequence[Any], function: str, axis: Any) -> Any:
    """A list as the argument of `np.stack`, `np.concatenate` or their kin: an array of rows."""
    failure = ops.Failure(ValueError, f"need at least one array to {function}")
    ops.check(ops.lt(0, ops.size_value(length_of(items))), failure)
    rows = as_rows(items)
    if rows.pool is None:
        return choices.apply(lambda dtype: _array([rows], dtype), _dtype_of(items))
    pool = rows.pool.columns[0]
    along = {"hstack": pool.rank == 1, "vstack": pool.rank > 1}
    if not along.get(function, function.startswith("concat") and axis in (0, -pool.rank, None)):
        rows.refuse_uneven(function)

    def step(index: Size, state: list[Value]) -> list[Value]:
        joined, start, part = state[0], ops.as_size(state[1]), rows.item(index).value
        place = Window.whole(joined.shape).slice(0, start, part.shape[0])
        return [ops.update(joined, part, place), ops.size_value(start + part.shape[0])]

    total = ops.as_size(ops.reduce(rows.narrowed(0, rows.length).columns[1], "add"))
    room = ops.empty((sizes.positive(total), *pool.shape[1:]), pool.dtype)
    return [wrap(ops.loop(rows.length, [room, ops.size_value(0)], step)[0])]


def refuse_growth() -> None:
    advice = "Use `while`, with an index."
    raise TraceError(
        located(f"a list cannot change its length while a `for` runs over it. {advice}")
    )


def parts_of(item: Any) -> Any:
    return expanded(item) if is_growing(item) else item


def column(rows: Rows, k: int) -> Rows:
    """Part `k` of every item."""
    layout = as_rows([parts_of(rows.sample())[k]]).layout
    return Rows(layout, rows.mapped(lambda item: packed(layout, parts_of(item)[k])), rows.length)
