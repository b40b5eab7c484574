"""The methods of pandas's objects. This module is imported once the user has imported pandas.

pandas itself does whatever needs no traced value. The rest works on the columns' arrays.
"""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from treadle.errors import TraceError, UnsupportedError, located
from treadle.graph.dtypes import kind
from treadle.library.arguments import as_array, refuse
from treadle.library.objects.base import (
    NotCompiled,
    fixed,
    is_untraced,
    item,
    left_to_numpy,
    read,
    register_sequence,
    require_unchanged,
    rows_of,
)
from treadle.library.objects.tables import (
    Frame,
    Picked,
    Positions,
    Series,
    aligned,
    array_of,
    ask,
    cannot,
    counts_from_zero,
    holds_numbers,
    is_series,
    kept,
    series,
)
from treadle.library.objects.times import is_time, times
from treadle.tracing.boxes import YES
from treadle.tracing.dispatch import DECLINED, FUNCTIONS
from treadle.tracing.operands import conform, lift, require, value_of
from treadle.tracing.outside import proxies, python_calls
from treadle.tracing.source.calls import callee
from treadle.tracing.trace import current
from treadle.tracing.tracer import Tracer, wrap


def _names(x: Any) -> tuple[Any, ...]:
    names: tuple[Any, ...] = fixed(x, "tuple({}.columns)")
    if not names or len(set(names)) < len(names) or fixed(x, "{}.columns.nlevels") > 1:
        raise cannot("a DataFrame whose columns lack distinct, simple names")
    return names


def _by_position(indexer: Any, key: Any) -> Any:
    owner = read(indexer, "{}.obj")
    require_unchanged(owner)
    if is_untraced(indexer, key):
        return DECLINED
    if is_series(owner):
        return series(owner).by_position(key)
    names = _names(owner)
    if type(key) is tuple and not isinstance(key[1], slice):
        if not current().can_decide(value_of(key[1])) and len(set(fixed(owner, _DTYPES))) == 1:
            return _matrix(owner)[key]
        return series(item(owner, names[key[1]])).by_position(key[0])
    rows, columns = key if type(key) is tuple else (key, slice(None))
    arrays = {name: array_of(item(owner, name)) for name in names[columns]}
    return Frame(arrays, owner.index).by_position(rows)


_DTYPES = "tuple({}.dtypes)"


def _matrix(frame: Any) -> Any:
    if not all(map(holds_numbers, fixed(frame, _DTYPES))):
        raise cannot("a table that holds more than numbers")
    return lift(read(frame, "{}.to_numpy()"))


def _by_label(indexer: Any, key: Any) -> Any:
    owner = read(indexer, "{}.obj")
    require_unchanged(owner)
    if is_untraced(indexer, key):
        return DECLINED
    if not is_series(owner) and type(key) is tuple and isinstance(key[1], str):
        owner, key = item(owner, key[1]), key[0]
    if not is_series(owner) or isinstance(key, slice):
        raise NotCompiled(located("this lookup by label cannot be compiled. Use .iloc."))
    return series(owner)[key]


def _column(frame: Any, key: Any) -> Any:
    if not isinstance(key, str):
        return _left_to_pandas(frame)
    require_unchanged(frame, or_parts=False)
    if (new := current().world.late.items.get((id(frame), key))) is None:
        return item(frame, key)
    return _new_series(None, new, frame.index, name=key)


def _set_column(frame: Any, key: Any, value: Any) -> Any:
    world, root = current().world, proxies.remote(frame).ref
    known = world.late.items
    is_traced = isinstance(value, Series | Tracer) and not is_untraced(value)
    if not is_traced or not isinstance(key, str) or not world.runs_once():
        known.clear()
        return _assign(frame, key, value)
    handed, changed = list(world.late.handed), list(world.late.changed)
    python_calls.call(frame.__setitem__, (key, value), {}, discarded=True)
    # The other columns stay as they are.
    part = root._replace(path=f"({root.path}[{key!r}])", value=object())
    world.late.handed, world.late.changed = [*handed, part], [*changed, part]
    known[id(frame), key] = _new_series(None, value) if type(value) is Series else value.copy()
    return None


def _assign(x: Any, key: Any, value: Any) -> Any:
    """pandas does it, from the native code. A loop must not go on reading what was there before."""
    world = current().world
    owner = x if hasattr(x.__class__, "to_numpy") else read(x, "{}.obj")
    root = proxies.remote(owner).ref
    if not world.runs_once() and world.has_read_array(root):
        problem = f"a compiled loop or branch cannot both read {root.name} and assign to it"
        raise TraceError(located(f"{problem}. Fill an array, and make the Series at the end."))
    if not is_untraced(key, value) or not world.runs_once():
        world.late.handed = [*world.late.handed, root]
    return DECLINED


def _elements(x: Any) -> Any:
    if type(x) is not Series and not holds_numbers(fixed(x, "{}.dtype")):
        return DECLINED
    array = series(x).numbers()
    return rows_of(array.size, lambda k: array[k].item())


def _tuples(frame: Any, index: bool = True, name: str | None = "Pandas") -> Any:
    """A row's label and its text can be used only if the loop is unrolled."""
    names, dtypes = _names(frame), fixed(frame, _DTYPES)
    labels = frame.index
    if not all(map(holds_numbers, dtypes)):
        return DECLINED
    arrays, counts = [array_of(item(frame, k)) for k in names], counts_from_zero(labels)
    fields = ["Index"] * index + list(names)
    cls: Any = name and collections.namedtuple(name, fields, rename=True)

    def row(k: Any) -> Any:
        label = k if counts else labels[k] if isinstance(k, int) else Picked(labels, k)
        values = [label] * index + [x[k].item() for x in arrays]
        return cls(*values) if cls else tuple(values)

    return rows_of(arrays[0].size, row)


def _elementwise(function: Callable[..., Any], *operands: Any) -> Series:
    if (choice := next((x for x in operands if hasattr(type(x), "__apply__")), None)) is not None:
        made: Series = choice.__apply__(
            lambda y: _elementwise(function, *(y if x is choice else x for x in operands))
        )
        return made
    first, *others = labelled = [series(x) for x in operands if is_series(x)]
    for other in others:
        aligned(first.index, other.index)
    arrays = []
    for x in operands:
        x = series(x).numbers() if is_series(x) else lift(x)
        if x.ndim:
            x = wrap(conform(x.value, first.array.dims, "a Series needs an operand of its length"))
        arrays.append(x if x.ndim or isinstance(function, np.ufunc) else x.item())
    name = first.name if len({x.name for x in labelled}) == 1 else None
    return Series(function(*arrays), first.index, name)


def _reflected(function: Callable[..., Any], x: Any, other: Any) -> Series:
    return _elementwise(function, other, x)


def _copies_on_write() -> bool:
    return int(pd.__version__.split(".")[0]) >= 3 or pd.options.mode.copy_on_write is True


def _in_place(function: Callable[..., Any], x: Series, other: Any) -> Series:
    if not _copies_on_write():
        problem = (
            "before pandas 3, `+=` and the like may also change the table that a Series is from"
        )
        advice = "Write `s = s + ...`, or set pd.options.mode.copy_on_write = True."
        raise UnsupportedError(located(f"{problem}. {advice}"))
    if (result := _elementwise(function, x, other)).dtype != x.dtype:
        x.refuse("an operator that changes the dtype in place")
    x.array[...] = result.array
    return x


def _dot(x: Any, other: Any) -> Any:
    if is_series(other):
        aligned(series(x).index, series(other).index)
    if (vector := lift(_plain(other))).ndim != 1:
        raise cannot("a product of a Series with a matrix")
    return series(x).numbers() @ vector


def _summary(name: str, x: Any, **options: Any) -> Any:
    """As pandas has it: NaNs are skipped, and a deviation is a sample's."""
    if options.keys() - {"ddof"}:
        raise cannot(f"Series.{name} with {', '.join(options)}")
    array = series(x).numbers()
    if name in ("min", "max"):
        if kind(array.dtype) == "f":  # With no number to find, the answer is NaN.
            return getattr(np, f"f{name}").reduce(array, initial=np.nan)
        return getattr(array, name)()
    defaults = {"ddof": 1} if name in ("std", "var") else {}
    return getattr(np, f"nan{name}")(array, **defaults | options)


_SUMMARIES = ("sum", "mean", "std", "var", "min", "max")
_METHODS: dict[str, Callable[..., Any]] = {k: functools.partial(_summary, k) for k in _SUMMARIES}
for _name in [
    "add",
    "sub",
    "mul",
    "truediv",
    "pow",
    "and",
    "or",
    "eq",
    "ne",
    "lt",
    "le",
    "gt",
    "ge",
    "neg",
    "abs",
    "invert",
]:
    _operator = getattr(operator, f"__{_name}__")
    _METHODS[f"__{_name}__"] = functools.partial(_elementwise, _operator)
    if hasattr(int, f"__r{_name}__"):
        _METHODS[f"__r{_name}__"] = functools.partial(_reflected, _operator)
_METHODS["abs"] = _METHODS["__abs__"]
_METHODS["dot"] = _METHODS["__matmul__"] = _METHODS["__rmatmul__"] = _dot

# These make plain arrays of their arguments, whatever those are.
_ON_ARRAYS = "array asarray concatenate column_stack dot hstack interp outer stack vstack where"
_UNLIKE_NUMPY = (np.floor_divide, np.remainder, np.divmod)


def _plain(x: Any) -> Any:
    if type(x) in (list, tuple):
        return type(x)(map(_plain, x))
    if type(x) is Frame:
        return x.to_numpy()
    if type(proxies.real(x)) is pd.DataFrame:
        return _matrix(x)
    return series(x).to_numpy() if is_series(x) else x


def _function(_: Any, function: Any, /, *args: Any, **options: Any) -> Any:
    """One of NumPy's functions, given a Series or a DataFrame."""
    name = function.__name__
    if name in _ON_ARRAYS.split() or name.endswith("_like"):
        return callee(function)(*_plain(args), **options)
    is_ufunc = isinstance(function, np.ufunc) and function.nout == 1 and not function.signature
    is_ufunc = is_ufunc and function not in _UNLIKE_NUMPY and len(args) == function.nin
    if is_ufunc and not options and any(map(is_series, args)):
        return _elementwise(function, *args)
    if name in _SUMMARIES and len(args) == 1 and is_series(args[0]):
        return _summary(name, args[0], **({"ddof": 0} if name in ("std", "var") else {}) | options)
    return left_to_numpy(function, args, options, "a Series or a DataFrame")


def _of_outside(name: str, x: Any, /, *args: Any, **options: Any) -> Any:
    require_unchanged(x)
    if is_untraced(x, args, options):
        return DECLINED
    return getattr(series(x), name)(*args, **options)


def _lent(data: Any, copy: Any) -> Any:
    """With `copy=False` pandas would see a later write, which our own copy would not."""
    if copy is False and isinstance(data, Tracer):
        data.box.owner.set_flag("locked", YES)
    return data


def _as_column(data: Any, dtype: Any) -> Any:
    array = times(data).copy() if is_time(data) else as_array(data).copy()
    return array if dtype is None else array.astype(dtype)


def _index_for(index: Any, length: Any) -> Any:
    if index is None:
        return Positions(None, length)
    if type(index) not in (Picked, Positions):
        fits = lift(callee(len)(index) == length)
        require(fits.value, ValueError, "the lengths of the values and the index differ")
    return index


def _new_series(
    _: Any,
    /,
    data: Any = None,
    index: Any = None,
    dtype: Any = None,
    name: Any = None,
    copy: Any = None,
) -> Any:
    if is_untraced(data, index, name):
        return DECLINED
    if isinstance(data, dict):
        if index is not None:
            raise cannot("a Series from both a dict and an index")
        data, index = list(data.values()), ask(pd.Index, list(data))
    if is_series(data):
        own = series(data)
        aligned(own.index, own.index if index is None else index)
        data, index, name = own.array, own.index, own.name if name is None else name
    array = _as_column(_lent(data, copy), dtype)
    if not array.ndim:
        array = np.broadcast_to(array, 1 if index is None else callee(len)(index)).copy()
    if array.ndim != 1:
        refuse(f"the data of a Series must have one axis, but has {array.ndim}", ValueError)
    return Series(array, _index_for(_labels(index), array.size), name)


def _labels(index: Any) -> Any:
    """An `index` argument as an index."""
    index = proxies.resolved(index)
    if index is None or type(index) in (Picked, Positions) or isinstance(index, pd.Index):
        return index
    return ask(pd.Index, index) if is_untraced(index) else kept(index)


def _new_frame(
    _: Any,
    /,
    data: Any = None,
    index: Any = None,
    columns: Any = None,
    dtype: Any = None,
    copy: Any = None,
) -> Any:
    if is_untraced(data, index, columns):
        return DECLINED
    index, data = _labels(index), proxies.resolved(data)
    if not isinstance(data, dict):
        table = as_array(_plain(data))
        if isinstance(data, list) or table.ndim not in (1, 2) or _plain(data) is not data:
            raise cannot("a DataFrame that is not made from a dict or an array")
        table = table if table.ndim == 2 else table[:, None]
        names = range(table.shape[1]) if columns is None else proxies.iterated(columns)
        if len(set(names)) != table.shape[1]:
            refuse("a DataFrame needs a distinct name for each column", ValueError)
        data = {name: table[:, k] for k, name in enumerate(names)}
    elif columns is not None:
        data = {name: data[name] for name in proxies.iterated(columns)}
    for own in map(series, filter(is_series, data.values())):
        aligned(index := own.index if index is None else index, own.index)
    arrays = {k: _as_column(_lent(_plain(x), copy), dtype) for k, x in data.items()}
    lengths = [x.size for x in arrays.values() if x.ndim]
    if any(x.ndim > 1 for x in arrays.values()) or not lengths:
        refuse("the columns of a DataFrame must have one axis", ValueError)
    for length in lengths[1:]:
        require(lift(length == lengths[0]).value, ValueError, "the columns differ in length")
    arrays = {k: x if x.ndim else np.broadcast_to(x, lengths[0]) for k, x in arrays.items()}
    return Frame(arrays, _index_for(index, lengths[0]))


def _as_method(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **options: function(*args, **options)


def _to_numpy(x: Any, /, *args: Any, **options: Any) -> Any:
    return _left_to_pandas(x) if args or options else read(x, "{}.to_numpy()")


def _left_to_pandas(x: Any, /, *_: Any, **__: Any) -> Any:
    """For a method that only looks, so that it can be called from inside a loop."""
    require_unchanged(x)
    return DECLINED


def register() -> None:
    for name, function in _METHODS.items():
        setattr(Series, name, _as_method(function))
        FUNCTIONS[Series, name] = function
    for name in ("add", "sub", "mul", "truediv", "pow", "and", "or"):
        change = functools.partial(_in_place, getattr(operator, f"__{name}__"))
        setattr(Series, f"__i{name}__", _as_method(change))
    for name in (*_METHODS, "__getitem__"):
        FUNCTIONS[pd.Series, name] = functools.partial(_of_outside, name)
    FUNCTIONS[pd.Series, "__iter__"] = FUNCTIONS[Series, "__iter__"] = _elements
    FUNCTIONS[Frame, "__iter__"] = lambda x: iter(x.arrays)
    FUNCTIONS[pd.Series, "__new__"], FUNCTIONS[pd.DataFrame, "__new__"] = _new_series, _new_frame
    FUNCTIONS[pd.DataFrame, "__getitem__"] = _column
    FUNCTIONS[pd.DataFrame, "__setitem__"] = _set_column
    FUNCTIONS[pd.Series, "__setitem__"] = _assign
    FUNCTIONS[pd.Series, "to_numpy"] = _to_numpy
    FUNCTIONS[pd.DataFrame, "to_numpy"] = _left_to_pandas
    FUNCTIONS[pd.DataFrame, "itertuples"] = _tuples
    for cls in (pd.Series, pd.DataFrame):
        FUNCTIONS[cls, "__array_function__"] = _function
    for model in (Series, Frame):
        FUNCTIONS[model, "__array_function__"] = _function
        register_sequence(model)
    for name in ("iloc", "iat", "loc", "at"):
        indexer = type(getattr(pd.Series(), name))
        FUNCTIONS[indexer, "__getitem__"] = _by_position if name[0] == "i" else _by_label
        FUNCTIONS[indexer, "__setitem__"] = _assign
