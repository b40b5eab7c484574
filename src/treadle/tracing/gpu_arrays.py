"""Arrays on a GPU: tensors, and whatever offers DLPack or the CUDA Array Interface.

A `GpuArray` stands where NumPy's view of an array on the CPU would. It has as much of `ndarray` as
tracing and calling need, and whatever reads its contents gets a copy on the host.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from treadle.backends.cuda.host.device import LEGACY_STREAM, OnDevice, Placement
from treadle.errors import UnsupportedError, located
from treadle.graph.dtypes import Array, DType, is_supported
from treadle.tracing import dlpack


def _driver() -> Any:
    from treadle.backends.cuda.host import driver  # Most processes never need it.

    return driver


class Origin:
    """An array's GPU, stream and library. This one is for a library that we know nothing of."""

    is_torch = False
    is_immutable = False  # Then a copy will do for a view, which such a library may not have.

    def __init__(self, ordinal: int, stream: int, adopt: Callable[[Any], Any] | None) -> None:
        self.ordinal, self.stream = ordinal, stream or LEGACY_STREAM
        self.adopt = adopt  # It makes one of the library's arrays from ours, with no copy.

    def new(self, shape: Sequence[int], dtype: DType) -> GpuArray:
        memory = _driver().Allocation(self.ordinal, math.prod(shape) * dtype.itemsize)
        return GpuArray(_layout(memory, memory.address, shape, None, dtype), self)

    @property
    def placement(self) -> Placement:
        return Placement(self.ordinal, self.stream, lambda *kind: self.new(*kind).operand())


class _Torch(Origin):
    is_torch = True

    def new(self, shape: Sequence[int], dtype: DType) -> GpuArray:
        torch = sys.modules["torch"]
        device = torch.device("cuda", self.ordinal)
        made = torch.empty(shape, dtype=getattr(torch, dtype.name), device=device)
        return GpuArray(_layout(made, made.data_ptr(), shape, None, dtype), self, made)


class _CuPy(Origin):
    def new(self, shape: Sequence[int], dtype: DType) -> GpuArray:
        with (cupy := sys.modules["cupy"]).cuda.Device(self.ordinal):
            made = cupy.empty(shape, dtype)
        return GpuArray(_layout(made, made.data.ptr, shape, None, dtype), self, made)


class _Layout(np.ndarray[Any, Any]):
    """An array at a GPU's address, for NumPy to work out views and overlaps. It is never read."""

    def __repr__(self) -> str:
        return f"<{self.dtype}{list(self.shape)} on a GPU>"

    __str__ = __repr__


def _layout(
    keeper: Any,
    address: int,
    shape: Sequence[int],
    strides: Sequence[int] | None,
    dtype: DType,
    writeable: bool = True,
) -> Array:
    if 0 in shape:
        return np.empty(shape, dtype).view(_Layout)
    repeats = strides is not None and any(n > 1 and not step for n, step in zip(shape, strides))
    interface = {
        "version": 3,
        "data": (address, repeats or not writeable),
        "shape": tuple(shape),
        "strides": tuple(strides) if strides else None,
        "typestr": f"|V{dtype.itemsize}",
    }
    described = SimpleNamespace(__array_interface__=interface, keeper=keeper)
    return np.asarray(described).view(dtype, _Layout)


class GpuArray:
    """An array on an NVIDIA GPU. Any library takes it by DLPack or the CUDA Array Interface."""

    def __init__(self, layout: Array, origin: Origin, owner: Any = None) -> None:
        self.layout, self.origin = layout, origin
        self.owner = owner  # The library's own object for exactly this array, if there is one.
        self.shape, self.strides, self.flags = layout.shape, layout.strides, layout.flags
        self.dtype, self.itemsize, self.ndim = layout.dtype, layout.itemsize, layout.ndim
        self.size, self.nbytes = layout.size, layout.nbytes

    @property
    def address(self) -> int:
        return int(self.layout.ctypes.data) if self.size else 0

    @property
    def requires_grad(self) -> bool:
        return self.origin.is_torch and self.owner is not None and self.owner.requires_grad

    def exported(self) -> Any:
        """The same array, of its library's kind."""
        if self.owner is not None:
            return self.owner
        if self.origin.adopt is None:
            return self
        # DLPack's older capsules cannot say that an array is read-only.
        return self.origin.adopt(self if self.flags.writeable else self.copy())

    def seen(self, look: Callable[[Array], Array]) -> GpuArray:
        """The view that a function of NumPy's arrays gives. It must not copy."""
        layout = look(self.layout).view(_Layout)
        if self.origin.is_immutable:
            layout.flags.writeable = False
        return GpuArray(layout, self.origin)

    def reshape(self, shape: Sequence[int]) -> GpuArray:
        try:
            return self.seen(lambda x: x.reshape(shape, copy=False))
        except ValueError:
            return self.copy().seen(lambda x: x.reshape(shape, copy=False))

    def __getitem__(self, index: Any) -> GpuArray:
        parts = index if type(index) is tuple else (index,)
        if not all(type(x) in (int, slice) or x is ... for x in parts):
            raise TypeError("only ints and slices index this. Hand it to an array library first.")
        return self.seen(lambda x: x[parts if ... in parts else (*parts, ...)])

    def __len__(self) -> int:
        return len(self.layout)

    def __iter__(self) -> Iterator[Any]:
        return (self[k].exported() for k in range(len(self)))

    def is_dense(self) -> bool:
        return bool(self.flags.c_contiguous and self.flags.aligned)

    def operand(self) -> OnDevice:
        """For a kernel. Its owner is a copy, unless this array is dense."""
        dense = self if self.is_dense() else self.copy()
        return OnDevice(dense.address, dense)

    def copy(self) -> GpuArray:
        from treadle.backends import strided

        made = self.origin.new(self.shape, self.dtype)
        strided.copy(made.layout, self.layout, self.origin.placement)
        return made

    def __setitem__(self, _: Any, new: Any) -> None:
        """Only as `x[...] = new`, with an array of the same shape and dtype."""
        from treadle.backends import strided

        if is_on_gpu(new):
            source = view(new).operand().owner
        else:
            source = self.origin.new(self.shape, self.dtype)
            with _driver().transfers(self.origin.placement) as stream:
                stream.upload(source.address, np.asarray(new, self.dtype, order="C"))
        assert (source.shape, source.dtype) == (self.shape, self.dtype)
        strided.copy(self.layout, source.layout, self.origin.placement)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("an array on a GPU can only be copied to NumPy")
        source, array = self.operand(), np.empty(self.shape, self.dtype)
        with _driver().transfers(self.origin.placement) as stream:
            stream.download(array, source.address)
        return np.asarray(array, dtype)

    def item(self) -> Any:
        return np.asarray(self).item()

    def number(self) -> Fetched:
        """An int64 or a float64 as an argument that is passed by value."""
        made = (_FetchedInt if self.dtype.kind == "i" else _FetchedFloat)(self.item())
        made.array = self
        return made

    def tolist(self) -> Any:
        return np.asarray(self).tolist()

    def __bool__(self) -> bool:
        return bool(np.asarray(self))

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    # Treadle's work on an array is over before anybody gets it. Only the caller's may be pending.

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {
            "version": 3,
            "data": (self.address, not self.flags.writeable),
            "shape": self.shape,
            "strides": None if self.flags.c_contiguous else self.strides,
            "typestr": self.dtype.str,
            "stream": None,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self.origin.ordinal

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: Any = None,
        dl_device: Any = None,
        copy: Any = None,
    ) -> Any:
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            raise BufferError("this array cannot be moved by DLPack")
        return dlpack.lend((self.copy() if copy else self).layout, self.origin.ordinal, max_version)

    def __repr__(self) -> str:
        return f"<{self.dtype}{list(self.shape)} on GPU {self.origin.ordinal}>"


class Fetched:
    """A number that came from a GPU. A call with no other argument there must still run there."""

    array: GpuArray


class _FetchedInt(Fetched, int):
    pass


class _FetchedFloat(Fetched, float):
    pass


def _is_tensor(x: Any) -> bool:
    return isinstance(x, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_cupys(x: Any) -> bool:
    return type(x) is getattr(sys.modules.get("cupy"), "ndarray", None)


def is_on_gpu(x: Any) -> bool:
    if isinstance(x, np.ndarray):
        return False
    if _is_tensor(x):
        return bool(x.is_cuda)
    if type(x) is GpuArray or is_cupys(x):
        return True
    if getattr(type(x), "__array_ufunc__", None) is not None:
        return False  # It is more than an array, as a column with missing values is.
    if hasattr(type(x), "__dlpack_device__"):
        try:
            return x.__dlpack_device__()[0] in (dlpack.CUDA, dlpack.CUDA_MANAGED)
        except (BufferError, TypeError):  # It is spread over devices, or DLPack lacks its dtype.
            return False
    try:  # A `__getattr__` is not asked: it may do anything.
        return type(object.__getattribute__(x, "__cuda_array_interface__")) is dict
    except AttributeError:
        return False


def view(x: Any) -> GpuArray:
    """An array on a GPU as ours. Anything else is an error."""
    if type(x) is GpuArray:
        return x
    try:
        if not is_on_gpu(x):
            raise BufferError("it is not there")
        if is_cupys(x):
            with x.device:
                cupy = sys.modules["cupy"]
                stream = cupy.cuda.get_current_stream().ptr
                return _by_protocol(x, _CuPy(x.device.id, stream, cupy.from_dlpack))
        return _of_tensor(x) if _is_tensor(x) else _by_protocol(x, None)
    except UnsupportedError:
        raise
    except (BufferError, TypeError, RuntimeError) as error:  # Sparse, sharded, float8...
        problem = f"this {type(x).__name__} on a GPU cannot be read: {error}"
        raise UnsupportedError(located(problem)) from None


def _dtype(name: str) -> DType:
    if name == "bfloat16":
        import ml_dtypes  # noqa: F401  # It tells NumPy of the name.
    if not is_supported(dtype := np.dtype(name)) or not dtype.isnative:
        raise TypeError(f"its dtype is {name}")
    return dtype


def _of_tensor(x: Any) -> GpuArray:
    torch, dtype = sys.modules["torch"], _dtype(str(x.dtype).removeprefix("torch."))
    origin = _Torch(
        x.device.index, torch.cuda.current_stream(x.device).cuda_stream, torch.from_dlpack
    )
    is_lazy = x.is_conj() or x.is_neg()  # Then this is a copy, and a write to it would be lost.
    stored = x.detach().resolve_conj().resolve_neg() if is_lazy else x
    strides = [step * dtype.itemsize for step in stored.stride()]
    return GpuArray(
        _layout(stored, stored.data_ptr(), x.shape, strides, dtype, not is_lazy), origin, x
    )


def _by_protocol(x: Any, origin: Origin | None) -> GpuArray:
    """The interface has no bfloat16, and says nothing of streams before its version 3."""
    interface = getattr(x, "__cuda_array_interface__", {})
    if interface.get("mask") is not None:
        raise BufferError("it has a mask")
    stream = origin.stream if origin else interface.get("stream") or LEGACY_STREAM
    is_enough = interface.get("version", 0) >= 3 and "V" not in interface["typestr"]
    if is_enough or not hasattr(x, "__dlpack__"):
        (address, is_read_only), dtype = interface["data"], _dtype(interface["typestr"])
        shape, strides = interface["shape"], interface.get("strides")
        layout = _layout(x, address, shape, strides, dtype, writeable := not is_read_only)
    else:
        capsule, address, shape, strides, name, writeable = dlpack.borrow(x, stream)
        writeable = not interface["data"][1] if interface else writeable
        layout = _layout(capsule, address, shape, strides, _dtype(name), writeable)
    if origin is None:
        is_told = hasattr(x, "__dlpack_device__")
        ordinal = x.__dlpack_device__()[1] if is_told else _driver().ordinal_of(address)
        origin = Origin(int(ordinal), stream, _adopter(x))
        origin.is_immutable = not writeable
    return GpuArray(layout, origin, x)


def _adopter(x: Any) -> Callable[[Any], Any] | None:
    """How the library of `x` takes another's array."""
    package = sys.modules.get(str(type(x).__module__).partition(".")[0])
    if hasattr(x, "__array_namespace__"):
        package = x.__array_namespace__()
    numbas = getattr(getattr(package, "cuda", None), "as_cuda_array", None)
    found: Callable[[Any], Any] | None = getattr(package, "from_dlpack", numbas)
    return found
