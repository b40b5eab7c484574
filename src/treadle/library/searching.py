"""Functions that find elements. The sizes of their results come from data."""

from __future__ import annotations

from typing import Any

import numpy as np

from treadle.errors import ShapeError, located
from treadle.graph import ops, sizes
from treadle.graph.dtypes import BOOL, INT64
from treadle.graph.ir import Value
from treadle.graph.sizes import Size
from treadle.graph.window import Window
from treadle.library.registry import implements, method
from treadle.tracing.operands import value_of
from treadle.tracing.tracer import wrap


def true_positions(mask: Value) -> Value:
    """Where a vector of bools is true."""
    if (known := ops.known(mask)) is not None:
        return ops.constant(np.flatnonzero(known))
    (length,) = mask.shape

    def step(index: Size, state: list[Value]) -> list[Value]:
        # Every position is written and only the true ones are kept, so there is no branch.
        found, count = state
        place = Window.whole(found.shape).pick(0, ops.as_size(count))
        found = ops.update(found, ops.size_value(index), place)
        return [found, ops.add(count, ops.cast(ops.pick(mask, 0, index), dtype=INT64))]

    start = [ops.empty([length], INT64), ops.size_value(0)]
    found, count = ops.loop(length, start, step, hints=ops.Hints(scalar=True))
    return ops.narrow(found, 0, 0, sizes.positive(ops.as_size(count)))


@method("nonzero")
@implements(np.nonzero)
def nonzero(a: Any) -> Any:
    mask = value_of(a, BOOL)
    if not mask.rank:
        raise ShapeError(located("nonzero needs an array with at least one axis"))
    flat = true_positions(ops.reshape(mask, [sizes.product(mask.shape)]))
    coordinates = []
    for length in reversed(mask.shape[1:]):
        coordinates.append(ops.mod(flat, ops.size_value(length)))
        flat = ops.floordiv(flat, ops.size_value(length))
    return tuple(wrap(x) for x in [flat, *reversed(coordinates)])
