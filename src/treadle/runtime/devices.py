"""Running a program on arrays that are on a GPU: on which stream, and with what results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treadle.backends.cuda.host import driver
from treadle.errors import UnsupportedError, located
from treadle.runtime.signature import Traced, is_passed_by_value
from treadle.tracing import foreign
from treadle.tracing.gpu_arrays import Fetched, GpuArray, Origin


def _origin(arrays: Sequence[GpuArray]) -> Origin:
    """That of the first tensor, or else of the first array. The others' work is waited for."""
    origin = min(arrays, key=lambda x: (not x.origin.is_torch, not x.size)).origin
    places = {(x.origin.ordinal, x.origin.stream): x.origin for x in arrays if x.size}
    places.pop((origin.ordinal, origin.stream), None)
    for other in places.values():
        if other.ordinal != origin.ordinal:
            problem = f"some arrays are on GPU {origin.ordinal}, and some on GPU {other.ordinal}"
            raise UnsupportedError(located(f"{problem}. Move them to one."))
        with driver.transfers(other.placement):
            pass
    return origin


def running(run: Callable[..., list[Any]], traced: Traced) -> Callable[..., list[Any]]:
    """A program's `run` for arguments that may be `GpuArray`s. It gives those, or tensors."""
    targets = [len(traced.axes) + k for k in traced.written]
    returned = len(traced.graph.results) - len(targets)

    def call(*arguments: Any) -> list[Any]:
        given = [x.array if isinstance(x, Fetched) else x for x in arguments]
        if not (arrays := [x for x in given if type(x) is GpuArray]):
            return run(*arguments)
        placement = _origin(arrays).placement
        operands = [x.operand() if type(x) is GpuArray else x for x in arguments]
        results = run(*operands, placement=placement)
        # What has been written goes back to wherever its argument is.
        pairs = zip(results[returned:], map(given.__getitem__, targets))
        written = [new if type(old) is GpuArray else np.asarray(new) for new, old in pairs]
        return [x.owner if x.origin.is_torch else x for x in results[:returned]] + written

    return call


def on_tensors(
    run: Callable[..., list[Any]], traced: Traced
) -> Callable[[Sequence[Any]], list[Any]]:
    """`running`, as a function from a list of tensors, arrays and numbers to tensors."""
    run = running(run, traced)
    by_value = list(map(is_passed_by_value, traced.graph.inputs))

    def passed(x: Any, as_number: bool) -> Any:
        if isinstance(x, int | float):
            return x
        x = foreign.as_argument(x)
        return x if not as_number else x.number() if type(x) is GpuArray else x.item()

    return lambda given: [foreign.as_tensor(x) for x in run(*map(passed, given, by_value))]
