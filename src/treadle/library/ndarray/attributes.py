"""The methods and attributes of `ndarray` that are not also functions."""

from __future__ import annotations

import operator
import sys
from collections.abc import Iterator
from typing import Any

from treadle.errors import UnsupportedError
from treadle.graph import ops, sizes
from treadle.library.arguments import on_cpu, one_of, refuse
from treadle.library.arranging.shapes import ravel
from treadle.library.ndarray.datatypes import API_VERSIONS
from treadle.library.registry import attribute, method, unsupported
from treadle.library.storing import stored
from treadle.library.ufuncs import deliver
from treadle.tracing.operands import lift
from treadle.tracing.tracer import Tracer, wrap

# What only an array in memory has.
UNSUPPORTED = (
    "base", "byteswap", "ctypes", "data", "dump", "dumps", "getfield", "resize",
    "setfield", "setflags", "strides", "tobytes", "tofile",
)  # fmt: skip


class _Missing(UnsupportedError, AttributeError):
    """Also an `AttributeError`, so that `hasattr` has an answer."""


for _name in UNSUPPORTED:
    attribute(_name, lambda _, name=_name: unsupported(f"ndarray.{name}", _Missing))  # type: ignore[misc]

attribute("itemsize", lambda x: x.dtype.itemsize)
attribute("nbytes", lambda x: x.size * x.dtype.itemsize)
attribute("device", lambda x: "cpu")


@method("to_device")
def _to_device(self: Tracer, device: Any, /, *, stream: Any = None) -> Tracer:
    on_cpu(device)
    return self


@method("__array_namespace__")
def _array_namespace(self: Tracer, /, *, api_version: str | None = None) -> Any:
    one_of("api_version", api_version, (None, *API_VERSIONS))
    return sys.modules["treadle"]


@method("fill")
def _fill(self: Tracer, value: Any) -> None:
    if lift(value).ndim:
        refuse("an array can only be filled with a scalar")
    deliver(stored(value, self.dtype, as_item=True), self)


@method("tolist")
def _tolist(self: Tracer) -> Any:
    return [row.tolist() for row in self] if self.ndim else self.item()


class _Flat:
    """`x.flat`: the elements in row-major order, to read, write or iterate over."""

    def __init__(self, array: Tracer) -> None:
        self.base = array

    def __traced__(self) -> Any:
        return ravel(self.base)

    def copy(self) -> Any:
        return self.base.flatten()

    def __getitem__(self, index: Any) -> Any:
        return self.__traced__()[index].copy()

    def __setitem__(self, index: Any, new: Any) -> None:
        places = wrap(ops.iota([sizes.product(self.base.dims)]))[index]
        self.base.put(places, wrap(stored(new, self.base.dtype, as_item=not places.ndim)))

    def __len__(self) -> int:
        return int(self.base.size)

    def __iter__(self) -> Iterator[Any]:
        yield from self.__traced__()

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self.base.__array_function__(function, types, args, kwargs)

    def __array_ufunc__(self, *args: Any, **options: Any) -> Any:
        return self.base.__array_ufunc__(*args, **options)


for _name in ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__"):
    setattr(_Flat, _name, lambda x, y, name=_name: getattr(operator, name)(ravel(x.base), y))


attribute("flat", _Flat, lambda x, new: _Flat(x).__setitem__(slice(None), new))
