"""Arrays of other libraries, which are read without a copy.

Nothing here imports PyTorch: if there is a tensor, the caller has.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from treadle.errors import UnsupportedError, located
from treadle.graph.dtypes import Array


def is_tensor(x: Any) -> bool:
    tensor = getattr(sys.modules.get("torch"), "Tensor", None)
    return tensor is not None and isinstance(x, tensor)


def as_numpy(x: Any) -> Array | None:
    """A NumPy view of a tensor or of a DLPack or buffer object. None for anything else."""
    if is_tensor(x):
        return _tensor_as_numpy(x)
    if isinstance(x, np.generic | str | bytes | type):
        return None
    if isinstance(x, np.matrix | getattr(sys.modules.get("numpy.ma"), "MaskedArray", np.matrix)):
        message = (
            f"a {type(x).__name__} computes differently from an ndarray, and cannot be compiled"
        )
        raise UnsupportedError(located(f"{message}. Pass plain arrays, such as its data and mask."))
    if hasattr(x, "__array__") or hasattr(x, "__array_interface__"):
        return np.asarray(x)
    if hasattr(x, "__dlpack__"):
        return np.from_dlpack(x)
    try:
        return np.asarray(memoryview(x))
    except TypeError:
        return None


def _tensor_as_numpy(x: Any) -> Array:
    torch = sys.modules["torch"]
    if not x.is_cpu:
        message = f"a tensor is on {x.device}, and Treadle runs on the CPU only"
        raise UnsupportedError(located(f"{message}. Move it with .cpu()."))
    try:
        if x.dtype is torch.bfloat16:
            import ml_dtypes

            bits: Array = x.detach().resolve_neg().view(torch.int16).numpy()
            return np.asarray(bits.view(ml_dtypes.bfloat16))
        array: Array = x.numpy(force=True)
    except (TypeError, RuntimeError) as error:  # Sparse, float8, or wrapped by `torch.func`.
        raise UnsupportedError(located(f"this tensor cannot be read: {error}")) from None
    if x.is_conj() or x.is_neg():  # Then this is a copy, and a write to it would be lost.
        array.flags.writeable = False
    return array


def as_tensor(array: Any) -> Any:
    torch, array = sys.modules["torch"], np.asarray(array)
    if array.dtype.kind == "V":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def needs_gradient(leaves: Iterable[Any]) -> bool:
    """Whether autograd must record a call with these arguments."""
    torch = sys.modules["torch"]
    return torch.is_grad_enabled() and any(is_tensor(x) and x.requires_grad for x in leaves)


def note_writes(tensors: Iterable[Any]) -> None:
    """Tell autograd that these have changed, so that it refuses to use values that it had saved."""
    written = [x for x in tensors if is_tensor(x)]
    sys.modules["torch"].autograd.graph.increment_version(written)


def call_on_tensors(function: Any, leaves: list[Any], structure: Any) -> Any:
    """Call a compiled function whose `(args, kwargs)` hold a tensor, so that it returns tensors."""
    arrays = [x if (array := as_numpy(x)) is None else array for x in leaves]
    program = function._program(arrays, structure)
    if needs_gradient(leaves):
        from treadle.runtime.autograd import call_recorded

        return call_recorded(program, program.options, leaves, arrays)
    if program.traced.written:
        note_writes(leaves[program.traced.parameters[k].leaf] for k in program.traced.written)
    return program(arrays, as_tensor)
