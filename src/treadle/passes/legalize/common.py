"""What the passes for complex numbers and for halves share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from treadle.errors import Source
from treadle.graph import ops, sizes
from treadle.graph.dtypes import Array, DType, real_of
from treadle.graph.ir import Node, Value
from treadle.graph.rewrite import Rewriter
from treadle.graph.sizes import Shape, Size
from treadle.graph.window import Window

UINT16: DType = np.dtype(np.uint16)


def stored_type(dtype: DType, shape: Shape) -> tuple[DType, Shape]:
    """The plain type that has the same memory as a complex or half array."""
    return (real_of(dtype), (*shape, 2)) if dtype.kind == "c" else (UINT16, shape)


def stored(array: Any, dtype: DType) -> Array:
    """A complex or half array as that plain type."""
    dense = np.asarray(array, dtype, order="C")
    plain, shape = stored_type(dtype, dense.shape)
    return dense.reshape(-1).view(plain).reshape(sizes.static(shape))


def restored(array: Array, dtype: DType) -> Array:
    """The inverse of `stored`."""
    whole = np.asarray(array, order="C").view(dtype)
    return whole[..., 0] if dtype.kind == "c" else whole


# For each of some arrays, the dtype that it stands for, or None if it is what it seems.
Disguises = tuple[DType | None, ...]


def _converted(
    convert: Callable[..., Array], arrays: Sequence[Array], types: Disguises
) -> list[Array]:
    return [x if dtype is None else convert(x, dtype) for x, dtype in zip(arrays, types)]


@dataclass(frozen=True)
class _Target:
    target: Callable[..., Sequence[Array]]
    inputs: Disguises
    results: Disguises

    def __call__(self, *arrays: Array) -> list[Array]:
        return _converted(
            stored, self.target(*_converted(restored, arrays, self.inputs)), self.results
        )


@dataclass(frozen=True, kw_only=True)
class _Failure(ops.Failure):
    failure: ops.Failure
    details: Disguises

    def exception(self, details: Sequence[Array], source: Source | None) -> BaseException:
        return self.failure.exception(_converted(restored, details, self.details), source)


class Retyper(Rewriter):
    """A pass that does away with some dtypes."""

    @staticmethod
    def replaces(dtype: DType) -> bool:
        raise NotImplementedError

    def touches(self, node: Node) -> bool:
        return any(self.replaces(x.dtype) for x in (*node.inputs, *node.outputs))

    def outside(self, node: Node, inputs: Sequence[Value]) -> list[Value]:
        """A callback, check or routine on stored values. Python still sees the old dtypes."""
        params = self.params(node)
        given, made = (
            tuple(x.dtype if self.replaces(x.dtype) else None for x in values)
            for values in (node.inputs, node.outputs)
        )
        if node.op is ops.CALLBACK:
            params["target"] = _Target(params["target"], given, made)
        if "results" in params:
            results = params["results"]
            params["results"] = tuple(
                stored_type(*r) if self.replaces(r[0]) else r for r in results
            )
        elif node.op is not ops.LAPACK:
            failure = params["failure"]
            params["failure"] = _Failure(
                failure.error, failure.message, failure=failure, details=given[1:]
            )
        return ops.emit(node.op, *inputs, **params)


OUTSIDE = (ops.CALLBACK, ops.CHECK, ops.REQUIRE, ops.LAPACK, ops.ROUTINE)


def scatter_in_turn(
    targets: Sequence[Value],
    news: Sequence[Value],
    indices: Sequence[Value],
    combine: Callable[[list[Value], list[Value]], Sequence[Value]],
) -> list[Value]:
    """A scatter with any way to combine, as a loop that updates its targets in place."""
    count = sizes.product(indices[0].shape)
    flat = [ops.reshape(x, [count]) for x in (*news, *indices)]

    def step(k: Size, arrays: list[Value]) -> list[Value]:
        row = [ops.pick(x, 0, k) for x in flat]
        place = Window((), tuple(map(ops.as_size, row[len(news) :])), ())
        combined = combine([ops.view(x, place) for x in arrays], row[: len(news)])
        return [ops.update(x, new, place) for x, new in zip(arrays, combined)]

    return ops.loop(count, targets, step, hints=ops.Hints(scalar=True))
