"""Stand-ins for pandas's Series and DataFrame: arrays, and the index that they came with."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from treadle.errors import located
from treadle.graph.dtypes import is_supported, kind
from treadle.library.arguments import refuse
from treadle.library.objects.base import (
    Model,
    NotCompiled,
    fixed,
    is_untraced,
    read,
)
from treadle.library.objects.times import is_time, times
from treadle.tracing.dispatch import FUNCTIONS
from treadle.tracing.operands import holds_tracer, lift, require, value_of
from treadle.tracing.outside import proxies, python_calls
from treadle.tracing.tracer import Form, Tracer


def cannot(what: str) -> NotCompiled:
    return NotCompiled(located(f"{what} cannot be compiled. Work on the array from .to_numpy()."))


def holds_numbers(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and is_supported(dtype)


def ask(function: Callable[..., Any], *args: Any) -> Any:
    """Have Python answer a question about labels, in every call."""
    if not is_untraced(args):
        raise cannot("this use of labels that traced values have picked")
    return python_calls.call(function, args, {}, query=True)


class Picked(Model):
    """Some of the labels of an index, or one."""

    what = "an index"

    def __init__(self, index: Any, key: Any) -> None:
        vars(self).update(index=index, key=key)

    def __reaches__(self) -> tuple[Any, ...]:
        return self.index, self.key

    def __finished__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return operator.getitem, self.__reaches__()

    def __stands_for__(self) -> Any:
        self.refuse("asking for the type")

    def __eq__(self, other: Any) -> Any:
        return self.real("`==`") == other


class Positions(Picked):
    """The default index. Its `key` is its length."""

    def __finished__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return pd.RangeIndex, (self.key,)

    def __stands_for__(self) -> Any:
        return pd.RangeIndex(0)


def _are_positions(index: Any) -> bool:
    return bool(index.equals(pd.RangeIndex(len(index))))


def counts_from_zero(index: Any) -> bool:
    return type(index) is Positions or (is_untraced(index) and ask(_are_positions, index))


def _are_equal(a: Any, b: Any) -> bool:
    return bool(a.equals(b))


def _position(index: Any, label: Any) -> Any:
    found = index.get_loc(label)
    return found if isinstance(found, int) else None


def aligned(a: Any, b: Any) -> None:
    """Make sure of two indexes being equal, which spares pandas's alignment."""
    if a is b or (counts_from_zero(a) and type(b) is Positions):
        return
    if type(a) is type(b) is Picked and _is_same_key(a.key, b.key):
        return aligned(a.index, b.index)
    if not (type(a) is Positions and counts_from_zero(b)) and not ask(_are_equal, a, b):
        raise cannot("aligning two different indexes beside traced values")


def _is_same_key(a: Any, b: Any) -> bool:
    if type(a) is type(b) is slice:
        return all(map(_is_same_key, (a.start, a.stop, a.step), (b.start, b.stop, b.step)))
    return a is b or (type(a) is type(b) is Tracer and a.value is b.value)


class _ByPosition:
    """The `iloc` of a model."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner

    def __reaches__(self) -> tuple[Any, ...]:
        return (self.owner,)

    def __getitem__(self, key: Any) -> Any:
        return self.owner.by_position(key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.owner.refuse("assigning through `iloc`")


class _Table(Model):
    iloc = iat = property(_ByPosition)
    values = property(lambda self: self.to_numpy())

    def real(self, action: str) -> Any:
        self.refuse(action)  # A method could change the real object, which would be a copy.

    def __setitem__(self, key: Any, value: Any) -> None:
        self.refuse("assigning to an item")

    def __bool__(self) -> bool:
        refuse("the truth value of a Series or a DataFrame is ambiguous", ValueError)

    def __array_ufunc__(self, ufunc: np.ufunc, name: str, *args: Any, **options: Any) -> Any:
        function = ufunc if name == "__call__" else getattr(ufunc, name)
        return self.__array_function__(function, (), args, options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        return FUNCTIONS[type(self), "__array_function__"](self, function, *args, **options)


def kept(key: Any) -> Any:
    """An index into an array, safe from later writes."""
    if is_series(key):
        return series(key).array.copy()
    return key.copy() if isinstance(key, Tracer) and key.form is Form.ARRAY else key


class Series(_Table):
    what, ndim = "a Series", 1

    def __init__(self, array: Any, index: Any, name: Any) -> None:
        vars(self).update(array=array, index=index, name=name)
        vars(self).update(dtype=array.dtype, shape=array.shape, size=array.size)

    def __reaches__(self) -> tuple[Any, ...]:
        return self.array, self.index, self.name

    def __finished__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return lambda array, index, name: pd.Series(array, index, name=name), self.__reaches__()

    def __stands_for__(self) -> Any:
        return pd.Series([], dtype=self.dtype)

    def __count__(self) -> Any:
        return self.size

    def numbers(self) -> Any:
        if is_time(self.array):
            raise cannot("this use of a Series of times")
        return self.array

    def to_numpy(self, dtype: Any = None, copy: bool = False) -> Any:
        if copy or is_time(self.array) or dtype not in (None, self.dtype):
            return self.array.astype(dtype or self.dtype)
        return Tracer(self.array.copy().box, read_only=True)

    def by_position(self, key: Any) -> Any:
        found = self.numbers()[key := kept(key)]
        return Series(found.copy(), Picked(self.index, key), self.name) if found.ndim else found

    def __getitem__(self, key: Any) -> Any:
        if is_series(key) and series(key).dtype == bool:
            aligned(self.index, series(key).index)
            return self.by_position(key)
        if isinstance(key, str) and (place := ask(_position, self.index, key)) is not None:
            return self.by_position(place)
        if isinstance(key, slice) or (isinstance(key, Tracer) and key.ndim and key.dtype == bool):
            return self.by_position(key)
        is_int = (
            isinstance(key, int | Tracer) and kind(lift(key).dtype) in "iu" and not np.ndim(key)
        )
        if not is_int or not counts_from_zero(self.index):
            raise NotCompiled(located("this lookup by label cannot be compiled. Use .iloc."))
        label: Any = lift(key)
        require(value_of((label >= 0) & (label < self.size)), KeyError, "{}", label.value)
        return self.by_position(key)

    def __getattr__(self, name: str) -> Any:
        may_be_label = not name.startswith("_") and not hasattr(pd.Series, name)
        if may_be_label and is_untraced(self.index) and ask(operator.contains, self.index, name):
            return self[name]
        return super().__getattr__(name)


class Frame(_Table):
    what, ndim = "a DataFrame", 2

    def __init__(self, arrays: dict[Any, Any], index: Any) -> None:
        shape = (next(iter(arrays.values())).size, len(arrays))
        vars(self).update(arrays=arrays, index=index, shape=shape)

    def __reaches__(self) -> tuple[Any, ...]:
        return self.arrays, self.index

    def __finished__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return pd.DataFrame, self.__reaches__()

    def __stands_for__(self) -> Any:
        return pd.DataFrame()

    def __count__(self) -> Any:
        return self.shape[0]

    @property
    def columns(self) -> Any:
        return ask(pd.Index, list(self.arrays))

    def __getitem__(self, name: Any) -> Series:
        if holds_tracer(name) or not isinstance(name, str | int):
            self.refuse("an index that is not a column's name")
        return Series(self.arrays[name].copy(), self.index, name)

    def __getattr__(self, name: str) -> Any:
        is_column = name in self.arrays and not hasattr(pd.DataFrame, name)
        return self[name] if is_column else super().__getattr__(name)

    def to_numpy(self, dtype: Any = None, copy: bool = False) -> Any:
        columns = [self[name].numbers() for name in self.arrays]
        if dtype is None and len({x.dtype == bool for x in columns}) > 1:
            raise cannot("a table of both bools and numbers, which pandas holds as objects,")
        return np.stack(columns, 1).astype(dtype or np.result_type(*(x.dtype for x in columns)))

    def by_position(self, key: Any) -> Any:
        rows, column = key if type(key) is tuple else (key, slice(None))
        if not isinstance(column, slice):
            return self[list(self.arrays)[column]].by_position(rows)
        names, rows = list(self.arrays)[column], kept(rows)
        if isinstance(rows, slice) or lift(rows).ndim:
            return Frame({k: self.arrays[k][rows].copy() for k in names}, Picked(self.index, rows))
        row = Frame({k: self.arrays[k][rows, None] for k in names}, None)
        return Series(row.to_numpy()[0], row.columns, Picked(self.index, rows))


def is_series(x: Any) -> bool:
    return type(proxies.real(x)) in (Series, pd.Series)


def array_of(x: Any) -> Any:
    dtype = fixed(x, "{}.dtype")
    if not holds_numbers(dtype) and not (isinstance(dtype, np.dtype) and dtype.kind in "Mm"):
        raise cannot(f"a column of dtype {dtype}")
    found = read(x, "{}.to_numpy()")
    return times(found) if is_time(found) else lift(found)


def series(x: Any) -> Series:
    return x if type(x) is Series else Series(array_of(x), x.index, fixed(x, "{}.name"))
