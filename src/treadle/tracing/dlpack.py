"""DLPack for memory that NumPy cannot read, such as a GPU's, or bfloat16s."""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

import numpy as np

from treadle.graph.dtypes import Array

CUDA, CUDA_MANAGED = 2, 13  # Kinds of device.
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
_UNSIGNED, _BFLOAT, _READ_ONLY = 1, 4, 1


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p * 2),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


class Borrowed(NamedTuple):
    capsule: Any  # It is never marked as used, so it keeps the memory and then releases it.
    address: int
    shape: list[int]
    strides: list[int] | None  # In bytes. None is row-major order.
    dtype: str
    writeable: bool  # As for NumPy, only if the capsule can say so.


def _opened(capsule: Any) -> tuple[_Tensor, bool]:
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    name = name_of(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    address = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name)
    if name == b"dltensor":
        return _Tensor.from_address(address), False
    if name != b"dltensor_versioned" or (whole := _Versioned.from_address(address)).version[0] != 1:
        raise BufferError("its capsule is not one of DLPack 1")
    return whole.tensor, not whole.flags & _READ_ONLY


class _Relabelled:
    """Offers another object's memory, with its bfloat16s called uint16s."""

    def __init__(self, owner: Any) -> None:
        self.owner, self.is_bfloat = owner, False

    def __dlpack__(self, **options: Any) -> Any:
        tensor, _ = _opened(capsule := self.owner.__dlpack__(**options))
        if (tensor.code, tensor.bits) == (_BFLOAT, 16):  # Each capsule has its own description.
            tensor.code, self.is_bfloat = _UNSIGNED, True
        return capsule


def on_host(x: Any) -> Array:
    """`np.from_dlpack`, for bfloat16s too."""
    array = np.from_dlpack(offer := _Relabelled(x))
    if not offer.is_bfloat:
        return array
    import ml_dtypes

    return np.asarray(array.view(ml_dtypes.bfloat16))


def borrow(x: Any, stream: int) -> Borrowed:
    """An object's memory. Its library makes `stream` wait for whatever is still writing there."""
    try:
        capsule = x.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:  # It is older than versions.
        capsule = x.__dlpack__(stream=stream)
    found, writeable = _opened(capsule)
    if found.code not in _KINDS or found.lanes != 1:
        raise BufferError(f"its elements have the type code {found.code}")
    dtype = _KINDS[found.code] + str(found.bits) * (_KINDS[found.code] != "bool")
    axes = range(found.ndim)
    strides = [found.strides[k] * found.bits // 8 for k in axes] if found.strides else None
    shape = [found.shape[k] for k in axes]
    return Borrowed(capsule, found.data + found.byte_offset, shape, strides, dtype, writeable)


def lend(layout: Array, ordinal: int, max_version: tuple[int, int] | None) -> Any:
    """A capsule for an array whose address is a GPU's.

    NumPy makes it, since its deleter is safe on any thread and at exit, as one in Python is not.
    """
    is_bfloat = layout.dtype.kind == "V"
    capsule = (layout.view(np.uint16) if is_bfloat else layout).__dlpack__(max_version=max_version)
    tensor, _ = _opened(capsule)
    tensor.device[:] = CUDA, ordinal
    tensor.code = _BFLOAT if is_bfloat else tensor.code
    tensor.data = tensor.data if layout.size else 0
    return capsule
