"""Calls whose arguments are on a GPU: PyTorch's CUDA tensors and CuPy's arrays.

Tracing and choosing a program look only at an array's type and shape. So a blank NumPy array stands
in for each of these, and is exchanged for the device's address just before the run.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from treadle.backends.cuda.host.device import OnDevice, Placement
from treadle.errors import TraceError, UnsupportedError, located
from treadle.graph.dtypes import DType
from treadle.runtime.program import Program, running
from treadle.tracing import foreign


class _Torch:
    def __init__(self, x: Any) -> None:
        self.x, self.torch = x, sys.modules["torch"]

    def dtype(self) -> DType:
        import ml_dtypes  # noqa: F401  # It tells NumPy of bfloat16.

        return np.dtype(str(self.x.dtype).removeprefix("torch."))

    def dense(self) -> OnDevice:
        x = self.x.resolve_conj().resolve_neg().contiguous()
        return OnDevice(x.data_ptr(), x)

    def span(self) -> range:
        last = sum((n - 1) * stride for n, stride in zip(self.x.shape, self.x.stride()))
        size = (last + 1) * self.x.element_size() if self.x.numel() else 0
        return range(self.x.data_ptr(), self.x.data_ptr() + size)

    def placement(self) -> Placement:
        device = self.x.device
        return Placement(device.index, self.torch.cuda.current_stream(device).cuda_stream, self.new)

    def new(self, shape: Sequence[int], dtype: DType) -> OnDevice:
        return _Torch(self.x.new_empty(shape, dtype=getattr(self.torch, dtype.name))).dense()


class _CuPy:
    def __init__(self, x: Any) -> None:
        self.x, self.cupy = x, sys.modules["cupy"]

    def dtype(self) -> DType:
        return np.dtype(str(self.x.dtype))

    def dense(self) -> OnDevice:
        with self.x.device:
            x = self.x if self.x.flags.c_contiguous else self.x.copy(order="C")
        return OnDevice(x.data.ptr, x)

    def span(self) -> range:
        x = self.x
        reaches = [(n - 1) * stride for n, stride in zip(x.shape, x.strides)]
        low, high = (x.data.ptr + sum(pick(r, 0) for r in reaches) for pick in (min, max))
        return range(low, high + x.itemsize if x.size else low)

    def placement(self) -> Placement:
        with self.x.device as device:
            return Placement(device.id, self.cupy.cuda.get_current_stream().ptr, self.new)

    def new(self, shape: Sequence[int], dtype: DType) -> OnDevice:
        with self.x.device:
            return _CuPy(self.cupy.empty(shape, dtype)).dense()


def _library(x: Any) -> _Torch | _CuPy | None:
    if foreign.is_tensor(x):
        return _Torch(x) if x.is_cuda else None
    return _CuPy(x) if isinstance(x, getattr(sys.modules.get("cupy"), "ndarray", ())) else None


def is_on_device(x: Any) -> bool:
    return _library(x) is not None


def stand_in(x: Any) -> Any:
    """An array that is never touched, so it takes no memory. A scalar's value is fetched."""
    library = _library(x)
    assert library is not None
    dtype = library.dtype()
    return np.empty(tuple(x.shape), dtype) if x.ndim else np.array(x.item(), dtype)


def _refuse(what: str) -> NoReturn:
    raise UnsupportedError(located(f"with arguments on a GPU, {what} is not supported yet"))


def call(program: Program, leaves: Sequence[Any], given: Sequence[Any]) -> Any:
    """`leaves` are what the program found, with stand-ins for those of `given` on the device."""
    traced = program.traced
    libraries = {k: found for k, x in enumerate(given) if (found := _library(x))}
    placement, *others = (library.placement() for library in libraries.values())
    if any(other[:2] != placement[:2] for other in others):
        raise UnsupportedError(located("the arguments are on different GPUs, or different streams"))
    if traced.assemble is not None:
        _refuse("returning an argument, a view or an object, or changing an outside object,")
    originals = [*given, *leaves[len(given) :]]
    if "torch" in sys.modules and foreign.needs_gradient(originals):
        _refuse("autograd (td.grad works, under torch.no_grad())")
    arguments, first = list(program.bind(leaves)), len(traced.axes)
    placed: dict[int, OnDevice] = {}  # By parameter.
    for k, parameter in enumerate(traced.parameters):
        if (library := libraries.get(parameter.leaf)) is None:
            continue
        if parameter.shape:
            arguments[first + k] = placed[k] = library.dense()
        if k in traced.written and not (k in placed and placed[k].owner is library.x):
            _refuse(f"writing to {parameter.name}, which is not a contiguous array,")
    program.refuse_unsafe_writes(leaves)
    _refuse_overlaps(program, libraries)
    if "torch" in sys.modules:
        foreign.note_writes(originals[traced.parameters[k].leaf] for k in traced.written)
    with running(traced, originals):
        results = program.run(*arguments, placement=placement)
    for k, result in zip(traced.written, results[program.returned :]):
        if k not in placed:
            leaves[traced.parameters[k].leaf][...] = result if result.ndim else result.item()
    return traced.result(results[: program.returned], leaves, lambda x: x)


def _refuse_overlaps(program: Program, libraries: dict[int, _Torch | _CuPy]) -> None:
    parameters = program.traced.parameters
    for target, other in itertools.product(
        (parameters[k] for k in program.traced.written), parameters
    ):
        if other is not target and target.leaf in libraries and other.leaf in libraries:
            a, b = libraries[target.leaf].span(), libraries[other.leaf].span()
            if max(a.start, b.start) < min(a.stop, b.stop):
                text = (
                    f"the function writes to {target.name}, which overlaps {other.name} in memory"
                )
                raise TraceError(located(f"{text}. Pass a copy of one of them."))
