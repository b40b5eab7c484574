"""NVIDIA's matrix products. The library is loaded when a program first needs one."""

from __future__ import annotations

import ctypes
import functools
from ctypes import c_int, c_int64, c_void_p
from typing import Any

from treadle.backends.cuda.record import Gemm
from treadle.errors import UnsupportedError, how_to_install, located

_MATRIX = [c_void_p, c_int64, c_int64]
_GEMM = [
    c_void_p,
    c_int,
    c_int,
    *[c_int64] * 3,
    c_void_p,
    *_MATRIX * 2,
    c_void_p,
    *_MATRIX,
    c_int64,
]
SIGNATURES: dict[str, list[Any]] = {
    "cublasCreate_v2": [c_void_p],
    "cublasSetStream_v2": [c_void_p, c_void_p],
    "cublasSgemmStridedBatched_64": _GEMM,
    "cublasDgemmStridedBatched_64": _GEMM,
}
_STATUSES = {
    1: "NOT_INITIALIZED. The driver may be for an older CUDA than cuBLAS is", 3: "ALLOC_FAILED",
    7: "INVALID_VALUE", 8: "ARCH_MISMATCH", 13: "EXECUTION_FAILED", 15: "NOT_SUPPORTED",
}  # fmt: skip


@functools.cache
def _library() -> Any:
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        library = ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
        for name, arguments in SIGNATURES.items():
            getattr(library, name).argtypes = arguments
    except (ImportError, RuntimeError, AttributeError, OSError) as error:
        message = f"a large matrix product needs cuBLAS 12 or later. {how_to_install('cuda')}"
        raise UnsupportedError(located(message)) from error
    return library


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), name)(*arguments):
        reason = _STATUSES.get(status, f"status {status}")
        error = MemoryError if reason == "ALLOC_FAILED" else RuntimeError
        raise error(located(f"{name} failed with {reason}"))


class Handle:
    """It belongs to the context that is current, and to one stream at a time.

    It is never destroyed, which would need that context and wait for the whole device.
    """

    def __init__(self) -> None:
        self.pointer = c_void_p()
        _call("cublasCreate_v2", ctypes.byref(self.pointer))

    def multiply(self, x: Gemm, stream: int) -> None:
        """In the default math mode, which keeps all of float32's precision."""
        number = ctypes.c_float if x.itemsize == 4 else ctypes.c_double
        _call("cublasSetStream_v2", self.pointer, stream)
        _call(
            f"cublas{'S' if x.itemsize == 4 else 'D'}gemmStridedBatched_64",
            *(self.pointer, x.a_is_flipped, x.b_is_flipped, x.m, x.n, x.k),
            *(ctypes.byref(number(1)), x.a, x.a_stride, x.a_apart, x.b, x.b_stride, x.b_apart),
            *(ctypes.byref(number(0)), x.c, x.c_stride, x.c_apart, x.batch),
        )
