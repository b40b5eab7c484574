"""The objects that build arrays from subscripts: `r_`, `c_`, `mgrid` and `ogrid`."""

from __future__ import annotations

from typing import Any

import numpy as np

from treadle.graph.dtypes import kind
from treadle.library.arguments import as_array, common_type
from treadle.library.creation import arange
from treadle.library.grids import linspace, meshgrid
from treadle.library.registry import unsupported
from treadle.library.shapes import concatenate, stack, with_rank
from treadle.tracing.dispatch import FUNCTIONS
from treadle.tracing.operands import lift, result_type
from treadle.tracing.trace import is_tracing


def _range(item: slice) -> Any:
    """The numbers that a slice stands for. An imaginary step is a count, with the end included."""
    start, step = 0 if item.start is None else item.start, 1 if item.step is None else item.step
    if kind(lift(step).dtype) == "c":
        return linspace(start, item.stop, abs(as_array(step)).astype(int))
    return arange(start, item.stop, step)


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
        if isinstance(key, slice):
            return _range(key)
        ranges = [_range(item) for item in key]
        dtype, sparse = common_type(*ranges), self.original is np.ogrid
        grids = meshgrid(*(as_array(x, dtype) for x in ranges), sparse=sparse, indexing="ij")
        return grids if sparse else stack(grids)


r_, c_ = _Joiner(np.r_), _Joiner(np.c_)
mgrid, ogrid = _Grid(np.mgrid), _Grid(np.ogrid)
