"""The masked arrays that libraries make of their plain inputs, in which nothing is masked.

Only what cannot mask an element is allowed. A division, a logarithm or a mean can, and is refused.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from treadle.errors import UnsupportedError, located
from treadle.tracing.dispatch import FUNCTIONS
from treadle.tracing.operands import lift
from treadle.tracing.tracer import Form, Tracer


def _refuse(what: str) -> NoReturn:
    advice = "Use np.asarray of it, or its data."
    raise UnsupportedError(located(f"{what} of a masked array cannot be compiled. {advice}"))


class Unmasked:
    """`mask` is "full" for an array of False, "none" for `nomask`, or "either"."""

    __array_ufunc__ = None

    def __init__(self, data: Tracer, mask: str) -> None:
        self.data, self._mask = data, mask

    def __reaches__(self) -> tuple[Any, ...]:
        return self.data, self._mask

    def __rebuild__(self, data: Tracer, mask: Any) -> Unmasked:
        return Unmasked(data, mask if isinstance(mask, str) else "either")

    def __finished__(self) -> Any:
        return np.ma.MaskedArray, (self.data, False if self._mask == "full" else np.ma.nomask)

    def __stands_for__(self) -> Any:
        return np.ma.empty((0,) * self.data.ndim, self.data.dtype)

    def __bool__(self) -> bool:
        return bool(self.data)

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: Any) -> Any:
        return _like(self.data[index], self._mask)

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "ndim", "size", "dtype"):
            return getattr(self.data, name)
        if name == "T":
            return Unmasked(self.data.T, self._mask)
        if name == "mask":
            return _getmask(self)
        if name.startswith("_") or not hasattr(np.ma.MaskedArray, name):
            raise AttributeError(name)
        _refuse(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if "_mask" in vars(self):
            _refuse(f"setting the {name}")
        object.__setattr__(self, name, value)

    def __array__(self, *args: Any, **options: Any) -> NoReturn:
        _refuse("this function")


def data_of(x: Any) -> Any:
    return x.data if isinstance(x, Unmasked) else x


def _like(result: Any, mask: str = "either") -> Any:
    return Unmasked(result, mask) if result.form is Form.ARRAY else result


def _operator(name: str, reflected: bool) -> Callable[..., Any]:
    def apply(self: Unmasked, other: Any) -> Any:
        if name not in ("add", "sub", "mul"):
            _refuse(f"the operator {name}")
        if hasattr(type(other), "__apply__"):
            return NotImplemented
        pair = self.data, FUNCTIONS[np.asarray](data_of(other))
        return _like(getattr(operator, name)(*(pair[::-1] if reflected else pair)))

    return apply


for _name in ("add", "sub", "mul", "truediv", "pow", "matmul", "eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Unmasked, f"__{_name}__", _operator(_name, False))
    setattr(Unmasked, f"__r{_name}__", _operator(_name, True))


def call(plain: Any, traced: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """A NumPy function's traced version, for arguments among which may be one of these."""
    is_plain = not any(isinstance(x, Unmasked) for x in (*args, *options.values()))
    if is_plain or str(getattr(plain, "__module__", "")).startswith("numpy.ma"):
        return traced(*args, **options)
    if plain not in (np.dot, np.asarray, np.shape, np.ndim, np.size):
        _refuse(f"np.{getattr(plain, '__name__', '')}")
    result = traced(*map(data_of, args), **options)
    return _like(result) if plain is np.dot else result


def _getmask(a: Any) -> Any:
    mask = a._mask if isinstance(a, Unmasked) else "none"
    if mask == "either":
        _refuse("the mask of a result")
    return _getmaskarray(a) if mask == "full" else np.ma.nomask


def _getmaskarray(arr: Any) -> Any:
    mask = FUNCTIONS[np.zeros](lift(data_of(arr)).shape, bool)
    mask.read_only = isinstance(arr, Unmasked)  # A write would mask an element.
    return mask


def _asarray(a: Any, dtype: Any = None, order: Any = None) -> Unmasked:
    mask = a._mask if isinstance(a, Unmasked) else "none"
    return Unmasked(FUNCTIONS[np.asarray](data_of(a), dtype), mask)


def _at_least(function: Any, a: Any) -> Unmasked:
    return Unmasked(FUNCTIONS[function](data_of(a)), "full")


def _register() -> None:
    FUNCTIONS[np.ma.asarray] = FUNCTIONS[np.ma.asanyarray] = _asarray
    FUNCTIONS[np.ma.getmask], FUNCTIONS[np.ma.getmaskarray] = _getmask, _getmaskarray
    FUNCTIONS[np.ma.getdata] = lambda a: FUNCTIONS[np.asarray](data_of(a))
    FUNCTIONS[np.ma.filled] = lambda a, fill_value=None: FUNCTIONS[np.asarray](data_of(a))
    FUNCTIONS[np.ma.is_masked] = lambda x: False
    FUNCTIONS[np.ma.isMaskedArray] = lambda x: isinstance(x, Unmasked)
    for name in ("atleast_1d", "atleast_2d", "atleast_3d"):
        FUNCTIONS[getattr(np.ma, name)] = functools.partial(_at_least, getattr(np, name))


FUNCTIONS.when_imported("numpy.ma", _register)
