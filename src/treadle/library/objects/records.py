"""Structured arrays, as an array for each field."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from treadle.errors import located
from treadle.graph.dtypes import is_supported
from treadle.library.arguments import refuse
from treadle.library.objects.arrays import ArrayModel
from treadle.library.objects.base import (
    NotCompiled,
    fixed,
    is_untraced,
    item,
    left_to_numpy,
    register_sequence,
    rows_of,
)
from treadle.library.objects.times import Times, is_time, times
from treadle.tracing.dispatch import DECLINED, FUNCTIONS
from treadle.tracing.operands import lift, shape_of
from treadle.tracing.outside import proxies
from treadle.tracing.tracer import python_int


def _is_record(dtype: Any) -> bool:
    return dtype.names is not None


def _can_hold(dtype: Any) -> bool:
    dtype = dtype.base
    return _is_record(dtype) or dtype.kind in "Mm" or is_supported(dtype)


def _assembled(dtype: Any, is_recarray: bool, rank: int, fields: tuple[Any, ...]) -> Any:
    made = np.zeros(np.shape(fields[0])[:rank], dtype)
    for name, values in zip(dtype.names, fields):
        made[name] = values
    made = made.view(np.recarray) if is_recarray else made
    return made if rank else made[()]


class Records(ArrayModel):
    """The fields are views, also for one record. One of text or of objects is None."""

    what = "a structured array"

    def __init__(self, dtype: Any, is_recarray: bool, fields: tuple[Any, ...]) -> None:
        name, first = next(pair for pair in zip(dtype.names, fields) if pair[1] is not None)
        shape = first.shape[: first.ndim - dtype[name].ndim]
        vars(self).update(dtype=dtype, is_recarray=is_recarray, fields=fields, shape=shape)

    def __reaches__(self) -> tuple[Any, ...]:
        return self.dtype, self.is_recarray, self.fields

    def __finished__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        fields = tuple(map(self.field, self.dtype.names))
        return functools.partial(_assembled, self.dtype, self.is_recarray, self.ndim), (fields,)

    def __stands_for__(self) -> Any:
        example = np.zeros((1,) * self.ndim, self.dtype)
        return (example.view(np.recarray) if self.is_recarray else example)[()]

    def field(self, name: str) -> Any:
        if name not in self.dtype.names:
            refuse(f"no field of name {name}", ValueError)
        if (found := self.fields[self.dtype.names.index(name)]) is None:
            message = f"the field {name!r} is of dtype {self.dtype[name]}, which cannot be compiled"
            raise NotCompiled(located(message))
        return found

    def mapped(self, change: Callable[[Any], Any]) -> Records:
        fields = tuple(x if x is None else change(x) for x in self.fields)
        return Records(self.dtype, self.is_recarray, fields)

    def _place(self, key: Any) -> tuple[Any, ...]:
        """An index that leaves a field's own axes alone, and gives a view if it can."""
        key = key if type(key) is tuple else (key,)
        if not any(x is ... for x in key):
            return (*key, ...)
        if any(self.dtype[name].ndim for name in self.dtype.names):
            self.refuse("an index with `...`")
        return (*key,)

    def _name(self, key: Any) -> str | None:
        if isinstance(key, str):
            return key
        if isinstance(key, list) and key and isinstance(key[0], str):
            self.refuse("a list of fields")
        is_whole = self.ndim or key is ... or (type(key) is tuple and not key)
        return None if is_whole else self.dtype.names[key]

    def __getitem__(self, key: Any) -> Any:
        if (name := self._name(key)) is None:
            return self.mapped(lambda x: x[self._place(key)])
        found = self.field(name)
        return found if found.ndim or type(found) is Records else found[()]

    def __setitem__(self, key: Any, value: Any) -> None:
        if (name := self._name(key)) is not None:
            self.field(name)[...] = value
            return
        names, value = self.dtype.names, proxies.resolved(value)
        if is_records(value):  # Fields go by position. They are all read before any is written.
            value = tuple(map(records(value).copy().field, records(value).dtype.names))
        elif type(value) is not tuple:
            if isinstance(value, list) or (not is_time(value) and lift(value).ndim):
                self.refuse("assigning a list or a plain array to records")
            value = (value,) * len(names)
        if len(value) != len(names):
            refuse(f"cannot assign {len(value)} values to {len(names)} fields", ValueError)
        for name, x in zip(names, value):
            self.field(name)[self._place(key)] = x

    def __getattr__(self, name: str) -> Any:
        if self.is_recarray and name in self.dtype.names:
            return self[name]
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if not self.is_recarray or name not in self.dtype.names:
            self.refuse(f"assigning to `{name}`")
        self[name] = value

    def __count__(self) -> Any:
        return self.shape[0] if self.ndim else len(self.fields)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        return _function(None, function, *args, **options)

    def __eq__(self, other: Any) -> Any:
        return self.real("`==`") == other

    def copy(self) -> Records:
        return self.mapped(lambda x: x.copy())


def is_records(x: Any) -> bool:
    x = proxies.real(x)
    return isinstance(x, Records | np.ndarray | np.void) and _is_record(x.dtype)


def _field_of(x: Any, name: str) -> Any:
    found = item(x, name)
    return records(found) if is_records(found) else times(found) if is_time(found) else lift(found)


def records(x: Any) -> Records:
    """Any structured array. One from outside is live, and can be written to."""
    if type(x) is Records:
        return x
    dtype = fixed(x, "{}.dtype")
    if not any(_can_hold(dtype[name]) for name in dtype.names):
        raise NotCompiled(located(f"no field of {dtype} can be compiled"))
    fields = tuple(_field_of(x, name) if _can_hold(dtype[name]) else None for name in dtype.names)
    return Records(dtype, isinstance(x, np.recarray | np.record), fields)


def _zeros(shape: tuple[Any, ...], dtype: Any) -> Any:
    shape, dtype = (*shape, *dtype.shape), dtype.base
    if _is_record(dtype):
        return Records(dtype, False, tuple(_zeros(shape, dtype[name]) for name in dtype.names))
    if dtype.kind in "Mm":
        return Times(dtype, _zeros(shape, np.dtype(np.int64)))
    return FUNCTIONS[np.zeros](shape, dtype)


def _is_held_whole(dtype: Any) -> bool:
    if _is_record(dtype := dtype.base):
        return bool(dtype.names) and all(_is_held_whole(dtype[name]) for name in dtype.names)
    return _can_hold(dtype) and not (dtype.kind in "Mm" and np.datetime_data(dtype)[0] == "generic")


def _fill(function: Any, shape: Any, *args: Any, **options: Any) -> Any:
    """`np.zeros` and its kin, for a dtype that is not a number's."""
    given = dict(zip(("fill_value", "dtype")[function is not np.full :], args)) | options
    if function not in (np.zeros, np.empty, np.full) or not _is_held_whole(
        dtype := np.dtype(given.get("dtype"))
    ):
        return function(shape, *args, **options)
    made = _zeros(tuple(map(python_int, shape_of(shape))), dtype)
    if function is np.full:
        made[...] = given["fill_value"]
    return made


def _function(_: Any, function: Any, /, *args: Any, **options: Any) -> Any:
    if len(args) == 1 and not options and is_records(args[0]):
        x = records(args[0])
        if function in (np.zeros_like, np.empty_like) and _is_held_whole(x.dtype):
            return Records(x.dtype, x.is_recarray, _zeros(x.shape, x.dtype).fields)
        if function in (np.copy, np.array, np.asarray) and x.ndim and not x.is_recarray:
            return x if function is np.asarray else x.copy()
    return left_to_numpy(function, args, options, Records.what)


def _get(x: Any, key: Any) -> Any:
    if not is_records(x) or (isinstance(key, list) and is_untraced(x, key)):
        return DECLINED
    if isinstance(key, str):
        return item(x, key)
    has_text = not _is_held_whole(fixed(x, "{}.dtype"))
    return DECLINED if has_text and is_untraced(x, key) else records(x)[key]


def _set(x: Any, key: Any, value: Any) -> Any:
    if not is_records(x):
        return DECLINED
    dtype = fixed(x, "{}.dtype")
    if not _is_held_whole(dtype[key] if isinstance(key, str) and key in dtype.names else dtype):
        return DECLINED
    records(x)[key] = value
    return None


def _rows(x: Any) -> Any:
    if not is_records(x) or not any(_can_hold(x.dtype[name]) for name in x.dtype.names):
        return DECLINED
    return rows_of(records(x).__count__(), x.__getitem__)


def _copy(x: Any, *args: Any, **options: Any) -> Any:
    is_whole = is_records(x) and _is_held_whole(fixed(x, "{}.dtype"))
    return records(x).copy() if is_whole and not args and not options else DECLINED


for _cls in (np.dtypes.VoidDType, np.recarray):
    FUNCTIONS[_cls, "__getitem__"], FUNCTIONS[_cls, "__setitem__"] = _get, _set
    FUNCTIONS[_cls, "__iter__"], FUNCTIONS[_cls, "copy"] = _rows, _copy
    FUNCTIONS[_cls, "__array_function__"] = _function
FUNCTIONS[Records, "__array_function__"] = _function
FUNCTIONS[np.dtype, "fill"] = _fill
register_sequence(Records)
