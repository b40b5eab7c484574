"""Questions about types, and the Array API's inspection namespace."""

from __future__ import annotations

from typing import Any

import numpy as np

from treadle.errors import TraceError
from treadle.graph.dtypes import kind
from treadle.library.arguments import float_info, refuse
from treadle.library.registry import implements
from treadle.tracing import operands
from treadle.tracing.operands import lift
from treadle.tracing.tracer import Form, Tracer

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12")
__array_api_version__ = API_VERSIONS[-1]


def _dtype_of(x: Any) -> Any:
    """A dtype, from one or from an array."""
    return np.dtype(x.dtype if isinstance(x, Tracer | np.ndarray | np.generic) else x)


@implements(np.result_type)
def result_type(*arrays_and_dtypes: Any) -> Any:
    return operands.result_type(*arrays_and_dtypes)


@implements(np.can_cast)
def can_cast(from_: Any, to: Any, casting: Any = "safe") -> Any:
    if isinstance(from_, Tracer) and from_.weak:
        refuse("can_cast does not take Python numbers", TraceError)
    return np.can_cast(_dtype_of(from_), to, casting)


@implements(np.common_type)
def common_type(*arrays: Any) -> Any:
    return np.common_type(*(np.empty(0, lift(x).dtype) for x in arrays))


def finfo(type: Any, /) -> Any:
    """The limits of a floating-point type, or of an array's."""
    return float_info(_dtype_of(type))


def iinfo(type: Any, /) -> Any:
    """The limits of an integer type, or of an array's."""
    return np.iinfo(_dtype_of(type))


def isdtype(dtype: Any, kind: Any) -> bool:
    """`numpy.isdtype`, which also knows bfloat16 as a real floating type."""
    if isinstance(kind, tuple):
        return any(isdtype(dtype, one) for one in kind)
    if not isinstance(kind, str):
        return bool(np.dtype(dtype) == np.dtype(kind))
    return np.isdtype(np.float32 if np.dtype(dtype).name == "bfloat16" else np.dtype(dtype), kind)


@implements(np.iscomplexobj)
def iscomplexobj(x: Any) -> bool:
    return kind(lift(x).dtype) == "c"


@implements(np.isrealobj)
def isrealobj(x: Any) -> bool:
    return kind(lift(x).dtype) != "c"


@implements(np.isscalar)
def isscalar(element: Any) -> bool:
    return element.form is not Form.ARRAY if isinstance(element, Tracer) else np.isscalar(element)


@implements(np.iterable)
def iterable(y: Any) -> bool:
    return y.ndim > 0 if isinstance(y, Tracer) else np.iterable(y)


def __array_namespace_info__() -> Any:
    """The Array API's description of devices, types and capabilities, which are NumPy's."""
    return np.__array_namespace_info__()
