"""Copying on a GPU between a dense array and one with any strides, by a kernel of our own.

Programs take only dense arrays, and not every library that has views can copy one.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from treadle.backends.cuda.host import driver
from treadle.backends.cuda.host.device import OnDevice, Placement
from treadle.backends.executable import Executable
from treadle.graph import ops, sizes
from treadle.graph.build import building
from treadle.graph.dtypes import INT64, Array
from treadle.graph.ir import Value
from treadle.graph.rounding import Rounding
from treadle.graph.window import Window


@functools.cache
def _program(unit: int, signs: tuple[int, ...], writes: bool) -> Callable[..., list[Any]]:
    """It takes the lengths, the steps' sizes, the span's length, the span and the dense array."""
    numbers = [Value(INT64) for _ in range(2 * len(signs) + 1)]
    for number in numbers:
        number.low = 1
    shape, steps = (tuple(x.expr for x in numbers[k : k + len(signs)]) for k in (0, len(signs)))
    start = sizes.total((n - 1) * step for n, step, sign in zip(shape, steps, signs) if sign < 0)
    window = Window(shape, (start,), tuple((sign * step,) for sign, step in zip(signs, steps)))
    span, dense = (Value(np.dtype(f"u{unit}"), x) for x in ((numbers[-1].expr,), shape))
    with building([*numbers, span, *[dense] * writes], alone=True) as graph:
        graph.results = [ops.update(span, dense, window) if writes else ops.view(span, window)]
    return Executable(graph, "cuda", False, Rounding.EXACT, {0: len(numbers)} if writes else {}).run


def copy(target: Array, source: Array, placement: Placement) -> None:
    """The arrays' addresses are the device's. One of them is dense."""
    if not target.size:
        return
    if target.flags.c_contiguous and source.flags.c_contiguous:
        with driver.transfers(placement) as stream:
            stream.copy(target.ctypes.data, source.ctypes.data, target.nbytes)
        return
    writes = not target.flags.c_contiguous
    loose, dense = (target, source) if writes else (source, target)
    axes = [(n, step) for n, step in zip(loose.shape, loose.strides) if n > 1]
    # The widest word at which everything is aligned. A wider element is one more axis.
    unit = math.gcd(8, loose.itemsize, loose.ctypes.data, *(step for _, step in axes))
    axes = [(n, step // unit) for n, step in axes]
    axes += [(loose.itemsize // unit, 1)] * (unit < loose.itemsize)
    lowest = loose.ctypes.data + unit * sum((n - 1) * min(step, 0) for n, step in axes)
    length = 1 + sum((n - 1) * abs(step) for n, step in axes)
    numbers = [*(n for n, _ in axes), *(abs(step) or 1 for _, step in axes), length]
    run = _program(unit, tuple(int(np.sign(step)) for _, step in axes), writes)
    other = OnDevice(dense.ctypes.data, None)
    placement = placement._replace(new=lambda *_: other)
    run(*numbers, OnDevice(lowest, None), *[other] * writes, placement=placement)
