"""Pooling over windows of a fixed size, and over windows that adapt to the output's size."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any

import numpy as np

import treadle as td
from treadle.graph import ops
from treadle.graph.dtypes import INT64
from treadle.library.nn import windows
from treadle.torch._converters.arguments import along, converted, decline_if, working
from treadle.torch._importer import as_array, current_node
from treadle.torch._registry import converts
from treadle.tracing.tracer import Tracer


def _each(given: Any, rank: int) -> tuple[int, ...]:
    numbers = [given] if isinstance(given, int) else list(given)
    return tuple(numbers * (rank // len(numbers)))


def _avg_pool(rank: int, x: Tracer, kernel: Any, stride: Any = (), *settings: Any) -> Any:
    decline_if(x.dtype == INT64, "the average of integers")
    return windows.avg_pool(x, _each(kernel, rank), stride or None, *settings)


def _max_pool(rank: int, x: Tracer, kernel: Any, stride: Any = (), *settings: Any) -> Any:
    if current_node().meta["trains"]:  # Of equal elements, the first takes the whole gradient.
        return _max_pool_with_indices(rank, x, kernel, stride, *settings)[0]
    return windows.max_pool(x, _each(kernel, rank), stride or None, *settings)


def _max_pool_with_indices(
    rank: int,
    x: Any,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    *ceil: bool,
) -> Any:
    settings = [_each(given, rank) for given in (kernel, stride or kernel, padding, dilation)]
    kernel, stride, padding, dilation = settings
    counts = windows.max_pool(x, kernel, stride, padding, dilation, *ceil).dims[-rank:]
    widths = [(pad, pad + step) for pad, step in zip(padding, stride)]  # Room for `ceil_mode`.
    lowest = ops.identity("maximum", x.dtype)
    numbered = td.arange(math.prod(x.shape[-rank:])).reshape(x.shape[-rank:])
    padded = [
        td.pad(x, [(0, 0)] * (x.ndim - rank) + widths, value=lowest).value,
        td.pad(numbered, widths, value=-1).value,
    ]
    best, place = as_array(lowest), as_array(-1)
    for offsets in itertools.product(*map(range, kernel)):
        taps = []
        for value in padded:
            for k, axis in enumerate(range(value.rank - rank, value.rank)):
                value = ops.narrow(value, axis, offsets[k] * dilation[k], counts[k], stride[k])
            taps.append(as_array(value))
        better = (taps[0] > best) | td.isnan(taps[0]) | (place < 0)
        best, place = td.where(better, taps[0], best), td.where(better, taps[1], place)
    return best, place


def _adaptive_windows(x: Any, axis: int, count: int) -> tuple[Any, Any]:
    """For each of `count` windows along an axis, its positions and whether each is really in it."""
    length, steps = x.shape[axis], td.arange(count)[:, None]
    starts, ends = steps * length // count, -(-(steps + 1) * length // count)
    places = starts + td.arange(-(-length // count) + 1)
    return td.minimum(places, ends - 1), places < ends


def _adaptive_avg_pool(rank: int, x: Any, output_size: Any) -> Any:
    x, counts = working(x), _each(output_size, rank)
    if set(counts) == {1}:
        return td.mean(x, tuple(range(-rank, 0)), keepdims=True)
    for axis, count in enumerate(counts, x.ndim - rank):
        places, inside = _adaptive_windows(x, axis, count)
        inside = inside.reshape(*inside.shape, *[1] * (x.ndim - axis - 1))
        total = td.sum(td.where(inside, x[along(axis, places)], 0), axis + 1)
        x = total / converted(td.sum(inside, 1), x.dtype)
    return x


def _adaptive_max_pool(rank: int, x: Any, output_size: Any) -> Any:
    found = td.broadcast_to(td.arange(math.prod(x.shape[-rank:])).reshape(x.shape[-rank:]), x.shape)
    for axis, count in reversed(list(enumerate(_each(output_size, rank), x.ndim - rank))):
        index = along(axis, _adaptive_windows(x, axis, count)[0])
        best = td.argmax(x[index], axis + 1, keepdims=True)
        x, found = (
            np.take_along_axis(y[index], best, axis + 1).squeeze(axis + 1) for y in (x, found)
        )
    return x, found


for _rank in (1, 2, 3):
    converts(f"avg_pool{_rank}d")(functools.partial(_avg_pool, _rank))
    converts(f"max_pool{_rank}d")(functools.partial(_max_pool, _rank))
    converts(f"max_pool{_rank}d_with_indices")(functools.partial(_max_pool_with_indices, _rank))
    converts(f"adaptive_avg_pool{_rank}d")(functools.partial(_adaptive_avg_pool, _rank))
    converts(f"adaptive_max_pool{_rank}d")(functools.partial(_adaptive_max_pool, _rank))
for _rank in (2, 3):
    converts(f"_adaptive_avg_pool{_rank}d")(functools.partial(_adaptive_avg_pool, _rank))
