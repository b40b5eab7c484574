"""Arrays of other libraries, which are read without a copy.

Nothing here imports PyTorch: if there is a tensor, the caller has.
"""

from __future__ import annotations

import array
import ctypes
import functools
import inspect
import mmap
import sys
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

import numpy as np

from treadle.errors import UnsupportedError, located
from treadle.graph.dtypes import Array, is_supported
from treadle.tracing import dlpack, gpu_arrays
from treadle.tracing.gpu_arrays import GpuArray, is_on_gpu

_BUFFERS = (bytearray, array.array, memoryview, mmap.mmap, ctypes.Array)
# A subclass of `ndarray` may define these, and still compute as any array does.
_HARMLESS = {
    "__array_finalize__", "__array_priority__", "__doc__", "__init__", "__new__", "__reduce__",
    "__reduce_ex__", "__repr__", "__setstate__", "__str__", "__module__", "__dict__",
}  # fmt: skip


class TensorView(np.ndarray[Any, Any]):
    """NumPy's view of an argument that is a tensor."""

    tensor: Any = None


class TrackedView(TensorView):
    """The same, of one that requires a gradient."""


def as_argument(x: Any) -> Any:
    """`in_place`, with a type that remembers a tensor."""
    if not is_tensor(x):
        return in_place(x)
    refuse_subclass(x, "an argument")
    if x.is_cuda:
        return gpu_arrays.view(x)
    view = tensor_as_numpy(x).view(TrackedView if x.requires_grad else TensorView)
    view.tensor = x
    return view


def original(leaf: Any) -> Any:
    """The caller's own object, of which `as_argument` may have made a view."""
    return leaf.tensor if isinstance(leaf, TensorView) and leaf.tensor is not None else leaf


def in_place(x: Any) -> Any:
    """`as_numpy`, or a `GpuArray` for an array that is on a GPU."""
    return gpu_arrays.view(x) if is_on_gpu(x) else as_numpy(x)


def on_host(x: Any) -> Array | None:
    """`as_numpy`, or a copy of an array that is on a GPU."""
    return np.asarray(gpu_arrays.view(x)) if is_on_gpu(x) else as_numpy(x)


def stands_for_tensor(leaf: Any) -> bool:
    return isinstance(leaf, TensorView) or (type(leaf) is GpuArray and leaf.origin.is_torch)


def refuse_subclass(x: Any, name: str) -> None:
    torch = sys.modules["torch"]
    if type(x) is not torch.Tensor and type(x) is not torch.nn.Parameter:
        own = getattr(x.__torch_function__, "__func__", x.__torch_function__)
        plain = torch.Tensor.__torch_function__.__func__, torch._C._disabled_torch_function_impl
        if own not in plain:
            problem = f"{name} is a {type(x).__name__}, which computes differently from a tensor"
            raise UnsupportedError(located(f"{problem}, and cannot be compiled"))


def is_tensor(x: Any) -> bool:
    tensor = getattr(sys.modules.get("torch"), "Tensor", None)
    return tensor is not None and isinstance(x, tensor)


def wraps_tensors(x: Any) -> bool:
    """Whether `x` is a tensor of a subclass that can give the plain ones that it is made of."""
    return is_tensor(x) and hasattr(type(x), "__tensor_flatten__") and not x.is_nested


def computes_differently(cls: type) -> bool:
    """Whether NumPy's functions or an operator may mean something else for this kind of array."""
    if cls is np.ndarray:
        return False
    if not issubclass(cls, np.ndarray):
        return getattr(cls, "__array_ufunc__", None) is not None
    own = {name for base in cls.__mro__[: cls.__mro__.index(np.ndarray)] for name in vars(base)}
    return cls is not np.memmap and any(hasattr(np.ndarray, name) for name in own - _HARMLESS)


def is_array(x: Any) -> bool:
    """Whether a tracer can stand for `x`."""
    if isinstance(x, np.ndarray):
        return is_supported(x.dtype) and not computes_differently(type(x))
    if type(x) in (int, float, bool, str) or isinstance(x, np.generic):  # These offer DLPack too.
        return False
    is_plain = is_tensor(x) or (_offers(x, "__dlpack__") and not computes_differently(type(x)))
    return is_plain or is_on_gpu(x)


def is_array_like(x: Any) -> bool:
    """Whether NumPy can read an object as an array, whatever its own methods mean."""
    return _offers(x, "__array_interface__") or _offers(x, "__array__") or isinstance(x, _BUFFERS)


def _offers(x: Any, name: str) -> bool:
    """`hasattr`, without running the object's own code."""
    return not isinstance(x, type) and inspect.getattr_static(x, name, None) is not None


def as_numpy(x: Any) -> Array | None:
    """A NumPy view of a tensor or of a DLPack or buffer object. None for anything else."""
    if is_tensor(x):
        return tensor_as_numpy(x)
    if isinstance(x, np.generic | str | bytes | type):
        return None
    if type(x) is not np.ndarray and is_on_gpu(x):
        raise UnsupportedError(located("an array is on a GPU, and this needs it on the CPU"))
    if computes_differently(type(x)):
        message = (
            f"a {type(x).__name__} computes differently from an ndarray, and cannot be compiled"
        )
        raise UnsupportedError(located(f"{message}. Pass plain arrays, such as its data and mask."))
    if hasattr(x, "__array__") or hasattr(x, "__array_interface__"):
        return np.asarray(x)
    if hasattr(x, "__dlpack__"):
        try:
            return dlpack.on_host(x)
        except (BufferError, RuntimeError) as error:  # As for float8.
            message = f"a {type(x).__name__} cannot be read: {error}"
            raise UnsupportedError(located(message)) from None
    try:
        return np.asarray(memoryview(x))
    except TypeError:
        return None


def tensor_as_numpy(x: Any) -> Array:
    torch = sys.modules["torch"]
    if not x.is_cpu:
        message = f"a tensor is on {x.device}, and this runs on the CPU only. Move it with .cpu()."
        raise UnsupportedError(located(message))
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


def by_address(x: Any, array: Array) -> Array | None:
    """A tensor's view again, but one that keeps nothing alive. None if `array` is a copy."""
    if not array.size or array.ctypes.data != x.data_ptr():
        return None
    bits = array.view(np.int16) if array.dtype.kind == "V" else array
    loose = np.asarray(SimpleNamespace(__array_interface__=bits.__array_interface__))
    return loose.view(array.dtype)


def weight_viewer() -> Callable[[Any, Any], Array]:
    """`tensor_as_numpy` for one weight, which gives the last view again if that has not moved.

    The view must not keep an old weight alive, so the memory is held by each call's `Log`.
    """
    last: tuple[Any, Any] = None, None

    def view(x: Any, log: Any) -> Array:
        nonlocal last
        if log is None or not x.is_cpu or x.is_neg():
            return tensor_as_numpy(x)
        log.held.append(x.untyped_storage())
        place = x.data_ptr(), x.shape, x.stride(), x.dtype
        if place != (found := last)[0]:
            array = tensor_as_numpy(x)
            if array.dtype.kind == "c" or (loose := by_address(x, array)) is None:
                return array
            last = found = place, loose
        return found[1]  # type: ignore[no-any-return]

    return view


def as_tensor(array: Any) -> Any:
    if isinstance(array, (torch := sys.modules["torch"]).Tensor):
        return array
    if type(array) is not np.ndarray and is_on_gpu(array):
        return torch.from_dlpack(array)
    if not (array := np.asarray(array)).flags.writeable:  # PyTorch has no read-only tensors.
        array = array.copy()
    if array.dtype.kind == "V":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


@functools.cache
def torch_linalg_error() -> type[Exception]:
    """A handler of either library's `LinAlgError` catches it."""

    class LinAlgError(np.linalg.LinAlgError, sys.modules["torch"].linalg.LinAlgError):  # type: ignore[misc]
        def __reduce__(self) -> Any:
            return np.linalg.LinAlgError, self.args, vars(self)

    return LinAlgError


def make_torchs(error: Exception) -> None:
    """Give an error from a call on tensors the class that PyTorch's users catch."""
    if type(error) is np.linalg.LinAlgError:
        error.__class__ = torch_linalg_error()  # type: ignore[assignment]


def needs_gradient(leaves: Iterable[Any]) -> bool:
    """Whether autograd must record a call with these arguments."""
    if (torch := sys.modules.get("torch")) is None:
        return False
    return bool(torch.is_grad_enabled()) and any(
        x.requires_grad if isinstance(x, (torch.Tensor, GpuArray)) else type(x) is TrackedView
        for x in leaves
    )


def refuse_recording(leaves: Iterable[Any]) -> None:
    """PyTorch's tracers and its forward mode cannot see native code, and would skip it silently."""
    torch = sys.modules["torch"]
    state, dual = torch._C, torch.autograd.forward_ad
    records = state._len_torch_dispatch_stack() and any(
        map(state._get_dispatch_mode, state._TorchDispatchModeKey.__members__.values())
    )
    if records or state._is_tracing():
        problem = "PyTorch is recording a graph, and cannot record a compiled function"
        raise UnsupportedError(located(f"{problem}. Give it the original, or use td.save."))
    if dual._current_level >= 0 and any(
        is_tensor(x) and dual.unpack_dual(x).tangent is not None for x in leaves
    ):
        problem = "a compiled function cannot take a dual tensor of forward_ad"
        raise UnsupportedError(located(f"{problem}. Use td.jvp."))


def stamp(x: Any, with_writes: bool) -> tuple[Any, ...]:
    """What differs once a tensor has been changed in place, in any way but through `.data`."""
    version = x._version if with_writes and not x.is_inference() else None
    return x.data_ptr(), x.dtype, x.shape, x.requires_grad, version


def note_writes(tensors: Iterable[Any]) -> None:
    """Tell autograd that these have changed, so that it refuses to use values that it had saved."""
    written = [x for x in tensors if is_tensor(x)]
    sys.modules["torch"].autograd.graph.increment_version(written)


def tensor_through(tensor: Any, window: Any) -> Any:
    """The view of a tensor that a window of plain integers describes."""
    own = tensor.stride()
    strides = [sum(d * s for d, s in zip(step, own)) for step in window.steps]
    offset = tensor.storage_offset() + sum(k * s for k, s in zip(window.starts, own))
    backwards = [axis for axis, stride in enumerate(strides) if stride < 0]
    offset += sum(strides[axis] * max(window.shape[axis] - 1, 0) for axis in backwards)
    view = tensor.as_strided(
        window.shape, list(map(abs, strides)), 0 if 0 in window.shape else offset
    )
    return view.flip(backwards) if backwards else view  # PyTorch has no view that runs backwards.
