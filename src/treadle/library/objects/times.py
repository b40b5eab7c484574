"""`datetime64` and `timedelta64`, as int64 ticks. The least of those means NaT."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from treadle.errors import TraceError
from treadle.graph.dtypes import INT64, kind
from treadle.library.arguments import refuse
from treadle.library.objects.arrays import ArrayModel, as_scalar
from treadle.library.objects.base import (
    fixed,
    is_untraced,
    left_to_numpy,
    read,
    register_sequence,
    rows_of,
)
from treadle.library.objects.calendar import NAT, converted
from treadle.library.registry import unsupported
from treadle.tracing.dispatch import DECLINED, FUNCTIONS
from treadle.tracing.operands import lift
from treadle.tracing.outside import proxies
from treadle.tracing.tracer import Form


class Times(ArrayModel):
    what = "a date or a duration"

    def __init__(self, dtype: Any, ticks: Any) -> None:
        vars(self).update(dtype=dtype, ticks=lift(ticks))

    def __reaches__(self) -> tuple[Any, ...]:
        return self.dtype, self.ticks

    def __finished__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return lambda dtype, ticks: ticks.view(dtype), self.__reaches__()

    def __stands_for__(self) -> Any:
        example = np.zeros((1,) * self.ndim, self.dtype)
        return example if self.ticks.form is Form.ARRAY else example[()]

    shape = property(lambda self: self.ticks.shape)
    size = property(lambda self: self.ticks.size)
    T = property(lambda self: Times(self.dtype, self.ticks.T))

    def __getitem__(self, key: Any) -> Times:
        return Times(self.dtype, self.ticks[key])

    def __setitem__(self, key: Any, value: Any) -> None:
        self.ticks[key] = _ticks_in(self.dtype, value)

    def __bool__(self) -> bool:
        return bool(self.ticks)

    def __iadd__(self, other: Any) -> Any:
        return self._stored(_compute(np.add, self, other))

    def __isub__(self, other: Any) -> Any:
        return self._stored(_compute(np.subtract, self, other))

    def __imul__(self, other: Any) -> Any:
        return self._stored(_compute(np.multiply, self, other))

    def __itruediv__(self, other: Any) -> Any:
        return self._stored(_compute(np.divide, self, other))

    def __ifloordiv__(self, other: Any) -> Any:
        return self._stored(_compute(np.floor_divide, self, other))

    def __imod__(self, other: Any) -> Any:
        return self._stored(_compute(np.remainder, self, other))

    def _stored(self, result: Any) -> Any:
        if self.ticks.form is not Form.ARRAY:
            return result
        if result.dtype.kind != self.dtype.kind:
            refuse(f"cannot store a result of {result.dtype} in {self.dtype}", TraceError)
        self[...] = result
        return self

    def __array_ufunc__(self, ufunc: np.ufunc, name: str, *args: Any, **options: Any) -> Any:
        return _function(
            None, ufunc if name == "__call__" else getattr(ufunc, name), *args, **options
        )

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        return _function(None, function, *args, **options)

    def astype(self, dtype: Any, copy: bool = True) -> Any:
        if (dtype := np.dtype(dtype)).kind not in "Mm":
            return self.ticks.astype(dtype)
        dtype = dtype if np.datetime_data(dtype)[0] != "generic" else _like(dtype.kind, self.dtype)
        if dtype == self.dtype and not copy:
            return self
        ticks = _ticks_in(dtype, self).copy()
        return Times(dtype, ticks if self.ticks.form is Form.ARRAY else as_scalar(ticks))

    def reshape(self, *args: Any, **options: Any) -> Times:
        return Times(self.dtype, self.ticks.reshape(*args, **options))

    def view(self, dtype: Any) -> Any:
        is_time = np.dtype(dtype).kind in "Mm"
        return Times(np.dtype(dtype), self.ticks) if is_time else self.ticks.view(dtype)


def is_time(x: Any) -> bool:
    x = proxies.real(x)
    return isinstance(x, Times | np.ndarray | np.generic) and x.dtype.kind in "Mm"


def times(x: Any) -> Times:
    """Any array or scalar of times. One from outside is live, and can be written to."""
    if type(x) is Times:
        return x
    if not (dtype := fixed(x, "{}.dtype")).isnative:
        unsupported("an array of times in the other byte order")
    return Times(dtype, read(x, "{}.view(np.int64)"))


def from_numbers(x: Any, dtype: Any) -> Times:
    """`x.astype(dtype)`."""
    x = lift(x)
    ticks = np.where(np.isfinite(x), x.astype(INT64), NAT) if kind(x.dtype) == "f" else x
    ticks = ticks.astype(INT64)
    return Times(dtype, ticks if x.form is Form.ARRAY else as_scalar(ticks))


def _like(letter: str, dtype: Any) -> Any:
    """A dtype of dates ("M") or durations ("m") that has another's unit."""
    unit, count = np.datetime_data(dtype)
    return np.dtype(f"{letter}8" if unit == "generic" else f"{letter}8[{count}{unit}]")


def _ticks_in(dtype: Any, x: Any) -> Any:
    if isinstance(x, str):
        x = np.array(x, dtype)[()]
    if is_time(x):
        return converted(times(x).ticks, times(x).dtype, dtype)
    if kind(lift(x).dtype) not in "biu":
        refuse(f"cannot convert {lift(x).dtype} to {dtype}", ValueError)
    return lift(x).astype(INT64)


def _example(x: Any) -> Any:
    return np.zeros(0, times(x).dtype if is_time(x) else lift(x).dtype)


def _truncated(x: Any) -> Any:
    return from_numbers(x, None).ticks


def _scaled(ufunc: np.ufunc, ticks: Any, number: Any) -> Any:
    """A duration times or over a number. NumPy rounds either towards zero."""
    if kind(number.dtype) == "f":
        number = number.astype(np.float64)
        return _truncated(ticks * number if ufunc is np.multiply else ticks / number)
    number = number.astype(INT64)
    if ufunc is np.multiply:
        return ticks * number
    return np.where(number == 0, NAT, (ticks - np.fmod(ticks, number)) // number)


_SCALINGS = (np.multiply, np.divide, np.floor_divide)
_COMPARISONS = {
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater,
    "ge": np.greater_equal,
}  # fmt: skip
_UNARY = {"neg": np.negative, "pos": np.positive, "abs": np.absolute}
_BINARY = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide,
    "floordiv": np.floor_divide, "mod": np.remainder,
}  # fmt: skip
_UFUNCS = {*_COMPARISONS.values(), *_UNARY.values(), *_BINARY.values(), np.minimum, np.maximum}


def _compute(ufunc: np.ufunc, *operands: Any) -> Any:
    try:
        examples = [_example(x) for x in operands]
        result = ufunc(*examples).dtype
    except TypeError as error:
        refuse(str(error), TraceError)
    if ufunc in _SCALINGS and not all(map(is_time, operands)):
        duration, number = operands if is_time(operands[0]) else operands[::-1]
        ticks = times(duration).ticks
        found = np.where(ticks == NAT, NAT, _scaled(ufunc, ticks, lift(number)))
        return Times(result, as_scalar(found))
    unit = result if result.kind in "Mm" else np.result_type(*filter(is_time, examples))
    ticks = [_ticks_in(unit, x) for x in operands]
    missing = functools.reduce(operator.or_, (x == NAT for x in ticks))
    if ufunc is np.remainder:
        missing = missing | (ticks[1] == 0)
    instead = {"b": ufunc is np.not_equal, "f": np.nan, "i": 0}.get(result.kind, NAT)
    found = as_scalar(np.where(missing, instead, ufunc(*ticks)))
    return Times(result, found) if result.kind in "Mm" else found


def _last(x: Times) -> Any:
    """Ticks in which NaT is the greatest, as it is in a sort: one less wraps around."""
    return x.ticks - 1


def _in_common(items: Any) -> tuple[Any, list[Any]]:
    dtype = np.result_type(*(times(x).dtype for x in items if is_time(x)))
    return dtype, [_ticks_in(dtype, x) for x in items]


def _joined(function: Any, items: Any, *args: Any, **options: Any) -> Times:
    dtype, ticks = _in_common(items)
    return Times(dtype, function(ticks, *args, **options))


def _where(condition: Any, *options: Any) -> Times:
    dtype, ticks = _in_common(options)
    return Times(dtype, np.where(condition, *ticks))


def _searchsorted(a: Any, v: Any, side: Any = "left") -> Any:
    _, (table, wanted) = _in_common((a, v))
    return np.searchsorted(table - 1, wanted - 1, side)


def _diff(a: Any, n: int = 1, axis: int = -1) -> Times:
    x = times(a)
    before = (slice(None),) * (axis % x.ndim)
    for _ in range(n):
        x = _compute(np.subtract, x[*before, 1:], x[*before, :-1])
    return x


def _total(function: Any, a: Any, axis: Any = None) -> Times:
    if (x := times(a)).dtype.kind != "m":
        refuse("dates cannot be added to each other", TraceError)
    found = np.where(function(x.ticks == NAT, axis) > 0, NAT, function(x.ticks, axis))
    return Times(x.dtype, as_scalar(found))


def _mean(a: Any, axis: Any = None) -> Any:
    return _compute(np.divide, _total(np.sum, a, axis), np.size(times(a).ticks, axis))


def _moved(function: Any, a: Any, *args: Any, **options: Any) -> Times:
    return Times(times(a).dtype, function(times(a).ticks, *args, **options))


def _by_order(function: Any, a: Any, *args: Any, **options: Any) -> Any:
    found = function(_last(times(a)), *args, **options)
    return found if function in (np.argmax, np.argsort) else Times(times(a).dtype, found + 1)


def _of_ticks(function: Any, a: Any, *args: Any, **options: Any) -> Any:
    return function(times(a).ticks, *args, **options)


def _as_array(function: Any, a: Any, dtype: Any = None) -> Any:
    x = (_joined if isinstance(a, list | tuple) else _moved)(FUNCTIONS[function], a)
    return x if dtype is None else x.astype(dtype, copy=False)


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.diff: _diff,
    np.isnat: lambda x: times(x).ticks == NAT,
    np.mean: _mean,
    np.searchsorted: _searchsorted,
    np.where: _where,
}
for _way, _names in [
    (_moved, "copy flip min ravel repeat reshape roll squeeze take transpose"),
    (_by_order, "argmax argsort max sort"),
    (_of_ticks, "argmin ndim shape size"),
    (_joined, "concatenate hstack stack vstack"),
    (_total, "cumsum sum"),
    (_as_array, "array asarray"),
]:
    for _plain in (getattr(np, name) for name in _names.split()):
        _FUNCTIONS[_plain] = functools.partial(_way, _plain)


def _function(_: Any, function: Any, /, *args: Any, **options: Any) -> Any:
    """One of NumPy's functions, given some times."""
    if function in _UFUNCS and len(args) == function.nin and not options:
        return _compute(function, *args)
    if function in (np.zeros_like, np.empty_like):
        x = times(args[0])
        dtype = args[1] if args[1:] else options.get("dtype", x.dtype)
        return FUNCTIONS[np.dtype, "fill"](np.zeros, options.get("shape", x.shape), dtype)
    if function in _FUNCTIONS and options.keys().isdisjoint(("out", "initial")):
        return _FUNCTIONS[function](*args, **options)
    return left_to_numpy(function, args, options, Times.what)


def _operator(ufunc: np.ufunc, reflected: bool = False) -> Callable[..., Any]:
    def apply(*operands: Any) -> Any:
        if hasattr(type(operands[-1]), "__apply__"):  # Its type depends on the path.
            return operands[-1].__apply__(lambda other: apply(operands[0], other))
        return _compute(ufunc, *(operands[::-1] if reflected else operands))

    return apply


def _as_method(function: Any) -> Callable[..., Any]:
    return lambda *args, **options: _function(None, function, *args, **options)


_METHODS = {f"__{name}__": _operator(f) for name, f in (_COMPARISONS | _UNARY | _BINARY).items()}
_METHODS |= {f"__r{name}__": _operator(f, reflected=True) for name, f in _BINARY.items()}
for _name in [
    "argmax",
    "argmin",
    "argsort",
    "copy",
    "cumsum",
    "max",
    "mean",
    "min",
    "ravel",
    "searchsorted",
    "sum",
    "take",
]:
    _METHODS[_name] = _as_method(getattr(np, _name))
for _name, _method in _METHODS.items():
    setattr(Times, _name, _method)
    FUNCTIONS[Times, _name] = _method
setattr(Times, "__hash__", None)  # noqa: B010


def _of_outside(name: str, x: Any, /, *args: Any, **options: Any) -> Any:
    """Python does all that it can in time, as it does more than the compiled code."""
    if name != "__setitem__" and is_untraced(x, args, options):
        return DECLINED
    return getattr(times(x), name)(*args, **options)


def _change_outside(name: str, x: Any, other: Any) -> Any:
    getattr(times(x), name)(other)
    return x


def _construct(cls: Any, x: Any = 0, unit: Any = None) -> Any:
    if is_untraced(x, unit):
        return DECLINED
    dtype = (cls("NaT") if unit is None else cls(0, unit)).dtype
    return times(x).astype(dtype) if is_time(x) else Times(dtype, _ticks_in(dtype, x))


for _cls in (np.datetime64, np.timedelta64):
    FUNCTIONS[_cls, "__new__"] = _construct
    FUNCTIONS[type(np.dtype(_cls)), "astype_from"] = from_numbers
    FUNCTIONS[type(np.dtype(_cls)), "__iter__"] = lambda x: rows_of(
        times(x).shape[0], x.__getitem__
    )
    for _name in ("__iadd__", "__isub__"):
        FUNCTIONS[type(np.dtype(_cls)), _name] = functools.partial(_change_outside, _name)
    for _key in (_cls, type(np.dtype(_cls))):
        FUNCTIONS[_key, "__array_function__"] = _function
        for _name in (*_METHODS, "astype", "view", "__getitem__", "__setitem__"):
            FUNCTIONS[_key, _name] = functools.partial(_of_outside, _name)
FUNCTIONS[Times, "__array_function__"] = _function
FUNCTIONS[Times, "__bool__"] = lambda x: x.ticks
register_sequence(Times)
