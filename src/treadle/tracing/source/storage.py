"""What the classes of `containers` are built on: their base, items by position, and hashing."""

from __future__ import annotations

import functools
import types
import zlib
from typing import Any

import numpy as np

from treadle.errors import Limit, TraceError, UnsupportedError, WrongType, located
from treadle.graph import ops, sizes
from treadle.graph.dtypes import FLOAT64, INT64, UINT64, kind
from treadle.graph.ir import Value
from treadle.graph.sizes import Size
from treadle.graph.window import Window
from treadle.tracing.boxes import NO
from treadle.tracing.operands import python_number, size_of, value_of
from treadle.tracing.source import choices, failures, lists, state
from treadle.tracing.source.functions import converted
from treadle.tracing.tracer import Form, Tracer, python_int, wrap

_OUTSIDE = ops.Failure(AssertionError, Limit("a container was read outside its items"))
_NAN = ops.Failure(
    TraceError,
    "a NaN cannot be a key of a compiled dict or set: Python finds it only by its identity. "
    "Leave it out, or replace it.",
)


def _call(function: types.FunctionType, /, *args: Any, **kwargs: Any) -> Any:
    return converted(function)(*args, **kwargs)


class _Method:
    """A method that is converted whoever calls it, Python's operators too."""

    def __init__(self, function: types.FunctionType) -> None:
        self.function = function

    def __get__(self, owner: Any, cls: Any = None) -> Any:
        return self if owner is None else functools.partial(_call, self.function, owner)


class StandIn(state.Container):
    """Takes the place of a container of the class `like`."""

    like: Any
    __hash__ = None  # type: ignore[assignment]
    _PLAIN = ("__finished__", "__reaches__", "__rebuild__", "__stands_for__", "__init__")

    def __init_subclass__(cls) -> None:
        for name, x in list(vars(cls).items()):
            if type(x) is types.FunctionType and name not in cls._PLAIN:
                setattr(cls, name, _Method(x))

    def __stands_for__(self) -> Any:
        return self.like()

    def __length__(self) -> Size:
        return size_of(self.__len__())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "like" or not hasattr(self.like, name):
            raise AttributeError(name)
        problem = f"`{name}` cannot be compiled for a {self.like.__name__} that changes at run time"
        raise UnsupportedError(located(f"{problem}. Write it as a loop."))

    def __repr__(self) -> str:
        return f"<traced {self.like.__name__}>"


def is_set(x: Any) -> bool:
    return isinstance(x, StandIn) and x.like is set


def in_any_order(items: Any) -> Any:
    """Items for a use in which their order does not count."""
    return items._keys() if is_set(items) else items


def as_int(index: Any) -> Any:
    return python_int(size_of(index))


def refuse(problem: str) -> None:
    raise TraceError(located(problem))


def _whole(items: list[Any], *others: Any) -> lists.Rows:
    """A list as one `Rows`. What was appended goes into the buffers once, and not at each read."""
    rows = lists.as_rows(items, *others, spare=True)
    if len(items) > 1 and lists.is_growing(items):
        items[:] = [rows]
    return rows


def _place(index: Any, rows: lists.Rows) -> Size:
    size = size_of(index)
    inside = ops.lt(*(ops.cast(ops.size_value(n), dtype=UINT64) for n in (size, rows.length)))
    return size + ops.require(inside, _OUTSIDE)


def at(items: Any, index: Any) -> Any:
    """`items[index]`, for an index that is inside. No guard is ever put on it."""
    if type(items) is not list or (type(index) is int and not lists.is_growing(items) and items):
        return items[index]
    if not items or not (rows := _whole(items)).layout.options:
        ops.check(NO, _OUTSIDE)  # Nothing has been put in it so far.
        raise failures.Unreachable
    return rows.item(_place(index, rows), own=True)


def put(items: Any, index: Any, new: Any) -> None:
    """`items[index] = new`, likewise."""
    state.before_change(items)
    if type(items) is not list or (type(index) is int and not lists.is_growing(items) and items):
        items[index] = new
        return
    rows = lists.as_rows(items, new, spare=True)
    place, pairs = _place(index, rows), zip(rows.columns, lists.packed(rows.layout, new))
    columns = [ops.update(x, y, Window.whole(x.shape).pick(0, place)) for x, y in pairs]
    items[:] = [lists.Rows(rows.layout, columns, rows.length)]


def part(items: list[Any], start: Any, length: Any) -> list[Any]:
    """A copy of `items[start : start + length]`, which is inside."""
    if not items:
        return []
    rows, count = _whole(items), sizes.positive(size_of(length))
    inside = ops.le(ops.size_value(size_of(start) + count), ops.size_value(rows.length))
    rows = rows.narrowed(size_of(start) + ops.require(inside, _OUTSIDE), count)
    return [lists.Rows(rows.layout, list(map(ops.copy, rows.columns)), count, rows.pool)]


def shorten(items: list[Any], length: Any) -> None:
    if items:
        rows = _whole(items)
        items[:] = [
            lists.Rows(rows.layout, rows.columns, sizes.positive(size_of(length)), rows.pool)
        ]


def filled(length: Any, number: int) -> list[Any]:
    """`[number] * length`, as a run-time list even if the length is known."""
    return [lists.rows_of(ops.full((sizes.positive(size_of(length)),), number, INT64), Form.PYTHON)]


def hashed(key: Any) -> Any:
    """An int that is not negative, with its bits well mixed, and is the same for equal keys."""
    word = _word(key)
    word = ops.mul(ops.bit_xor(word, ops.shift_right(word, 32)), 0x9E3779B97F4A7C15)
    word = ops.shift_right(ops.bit_xor(word, ops.shift_right(word, 32)), 1)
    return python_number(ops.cast(word, dtype=INT64))


def _word(key: Any) -> Value:
    if isinstance(key, choices.Choice):
        return value_of(choices.apply(lambda x: wrap(_word(x)), key))
    if isinstance(key, tuple):
        word = ops.constant(len(key := lists.parts_of(key)), UINT64)
        for x in key:
            word = ops.add(ops.mul(word, 0xD6E8FEB86659FD93), _word(x))
        return word
    if isinstance(key, np.ndarray) or (isinstance(key, Tracer) and key.form is Form.ARRAY):
        raise WrongType(located("unhashable type: 'numpy.ndarray'"))
    if not isinstance(key, Tracer | int | float | complex | np.number | np.bool_):
        # The hash of a string differs between processes, which would defeat the disk cache.
        known = zlib.crc32(ascii(key).encode()) if type(key) is str or key is None else hash(key)
        return ops.constant(known % 2**64, UINT64)
    value = value_of(key)
    if kind(value.dtype) == "c":
        raise UnsupportedError(
            located("a complex number cannot be a key of a compiled dict or set")
        )
    if kind(value.dtype) != "f":
        return ops.cast(value, dtype=UINT64)
    value = ops.cast(value, dtype=FLOAT64)
    ops.check(ops.eq(value, value), _NAN)
    fits = ops.bit_and(ops.le(-(2.0**63), value), ops.lt(value, 2.0**64))
    is_whole = ops.bit_and(fits, ops.eq(ops.floor(value), value))
    signed = ops.select(ops.lt(value, 2.0**63), value, ops.sub(value, 2.0**64))
    whole = ops.cast(ops.select(is_whole, signed, 0.0), dtype=INT64)
    return ops.select(is_whole, ops.cast(whole, dtype=UINT64), ops.bitcast(value, dtype=UINT64))
