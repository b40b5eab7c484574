"""Arrays of other libraries, which are read without a copy."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from treadle.errors import UnsupportedError, located
from treadle.graph.dtypes import Array


def is_tensor(x: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, torch.Tensor)


def as_numpy(x: Any) -> Array | None:
    """A NumPy view of a tensor or of a DLPack or buffer object. None for anything else."""
    if is_tensor(x):
        if x.device.type != "cpu":
            raise UnsupportedError(located(f"a tensor is on {x.device}; move it to the CPU"))
        return np.asarray(x.detach().resolve_conj().resolve_neg().numpy())
    if isinstance(x, np.generic | str | bytes | type):
        return None
    if hasattr(x, "__array__") or hasattr(x, "__array_interface__"):
        return np.asarray(x)
    if hasattr(x, "__dlpack__"):
        return np.from_dlpack(x)
    try:
        return np.asarray(memoryview(x))
    except TypeError:
        return None


def as_tensor(array: Any) -> Any:
    return sys.modules["torch"].from_numpy(np.asarray(array))


def call_on_tensors(function: Any, leaves: list[Any], structure: Any) -> Any:
    """Call a compiled function whose `(args, kwargs)` hold a tensor, so that it returns tensors."""
    return function._run(leaves, structure, as_tensor)
