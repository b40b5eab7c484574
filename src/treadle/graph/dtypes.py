"""The element types of the IR, which are NumPy's."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = np.ndarray[Any, Any]

BOOL: DType = np.dtype(np.bool_)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
UINT8: DType = np.dtype(np.uint8)
UINT32: DType = np.dtype(np.uint32)
UINT64: DType = np.dtype(np.uint64)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
COMPLEX128: DType = np.dtype(np.complex128)


def kind(dtype: DType) -> str:
    """NumPy's letter (b, i, u, f or c), but "f" for bfloat16, which NumPy files under "V"."""
    return "f" if dtype.kind == "V" and dtype.name == "bfloat16" else dtype.kind


def is_supported(dtype: DType) -> bool:
    return kind(dtype) in "biufc" and dtype.itemsize <= (16 if dtype.kind == "c" else 8)


def is_inexact(dtype: DType) -> bool:
    return kind(dtype) in "fc"


def real_of(dtype: DType) -> DType:
    """The type of a complex type's parts; any other type as it is."""
    return np.dtype(f"f{dtype.itemsize // 2}") if dtype.kind == "c" else dtype


def short_name(dtype: DType) -> str:
    if dtype.kind in "bV":
        return "bool" if dtype.kind == "b" else "bf16"
    return f"{dtype.kind}{dtype.itemsize * 8}"
