"""The objects that build arrays from subscripts: `r_`, `c_`, `mgrid` and `ogrid`."""

from __future__ import annotations

from typing import Any

import numpy as np

from treadle.graph.dtypes import kind
from treadle.library.arguments import as_array
from treadle.library.arranging.shapes import concatenate, stack, with_rank
from treadle.library.creating.creation import arange
from treadle.library.creating.grids import linspace, meshgrid
from treadle.library.registry import unsupported
from treadle.tracing.dispatch import FUNCTIONS
from treadle.tracing.operands import lift, result_type
from treadle.tracing.trace import is_tracing


def _bounds(item: slice) -> tuple[Any, Any, Any]:
    return 0 if item.start is None else item.start, item.stop, 1 if item.step is None else item.step


def _is_counted(item: slice) -> bool:
    """Whether the step is imaginary: a count, with the end included."""
    return kind(lift(_bounds(item)[2]).dtype) == "c"


def _range(item: slice) -> Any:
    """The numbers that a slice stands for in `r_`."""
    start, stop, step = _bounds(item)
    if _is_counted(item):
        return linspace(start, stop, abs(as_array(step)).astype(int))
    return arange(start, stop, step)


def _ticks(item: slice, dtype: Any) -> Any:
    """The same numbers as a grid rounds them: multiples of the step, from the start."""
    start, stop, step = _bounds(item)
    count = _range(item).shape[0]
    if _is_counted(item):
        step = (stop - start) / (count - 1 + (count == 1))
    return arange(count, dtype=dtype) * step + start


class _Subscripted:
    def __init__(self, original: Any) -> None:
        self.original = original
        FUNCTIONS[original] = self.build

    def __getitem__(self, key: Any) -> Any:
        return self.build(key) if is_tracing() else self.original[key]

    def build(self, key: Any) -> Any:
        raise NotImplementedError


class _Joiner(_Subscripted):
    def build(self, key: Any) -> Any:
        items = key if isinstance(key, tuple) else (key,)
        if isinstance(items[0], str):
            unsupported("a string directive in numpy.r_ or numpy.c_")
        parts = [_range(item) if isinstance(item, slice) else lift(item) for item in items]
        dtype = result_type(*parts)
        parts = [with_rank(as_array(x, dtype), 1) for x in parts]
        if self.original is np.r_:
            return concatenate(parts)
        return concatenate([x[:, None] if x.ndim == 1 else x for x in parts], -1)


class _Grid(_Subscripted):
    def build(self, key: Any) -> Any:
        if isinstance(key, slice) and not _is_counted(key):
            return _range(key)
        items = [key] if isinstance(key, slice) else key
        numbers = [abs(x) for item in items for x in _bounds(item)]
        ticks = [_ticks(item, result_type(*numbers)) for item in items]
        if isinstance(key, slice):
            return ticks[0]
        sparse = self.original is np.ogrid
        grids = meshgrid(*ticks, sparse=sparse, indexing="ij")
        return grids if sparse else stack(grids)


r_, c_ = _Joiner(np.r_), _Joiner(np.c_)
mgrid, ogrid = _Grid(np.mgrid), _Grid(np.ogrid)
