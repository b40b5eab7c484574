"""The control-flow functions as `for`, `while` and `if`, which are converted like a user's code."""

from __future__ import annotations

from typing import Any

import numpy as np

from treadle.errors import ShapeError
from treadle.tracing import trees
from treadle.tracing.tensors import TracedTensor

_ARRAYS: Any = (np.ndarray, TracedTensor)


def _own(state: Any) -> Any:
    """A copy, since a body may write to its state."""
    leaves, structure = trees.flatten(state)
    return structure.unflatten([x.copy() if isinstance(x, _ARRAYS) else x for x in leaves])


def scan(
    fn: Any,
    init: Any,
    xs: Any = None,
    *,
    length: Any = None,
    axis: int = 0,
    reverse: bool = False,
    dim: int | None = None,
    **_: Any,
) -> Any:
    axis = axis if dim is None else dim
    leaves, structure = trees.flatten(xs)
    axis = axis + np.ndim(leaves[0]) if leaves and axis < 0 else axis
    arrays = [np.moveaxis(x, axis, 0) for x in leaves]
    count = len(arrays[0]) if length is None else length
    if any(len(x) != count for x in arrays):
        raise ShapeError("the scanned arrays need one length")
    carry, rows, shapes = _own(init), [], _Shapes()
    for k in range(count):
        at = count - 1 - k if reverse else k
        carry, y = fn(carry, structure.unflatten([x[at] for x in arrays]))
        rows.append(tuple(_own(shapes.leaves(y))))
    columns = [np.array([row[j] for row in rows]) for j in range(shapes.structure.num_leaves)]
    columns = [y[::-1] if reverse else y for y in columns]
    columns = [np.moveaxis(y, 0, axis) if -y.ndim <= axis < y.ndim else y for y in columns]
    return carry, shapes.structure.unflatten(columns)


class _Shapes:
    """Keeps the structure of a scan's outputs. As one of Treadle's objects, it is not carried."""

    structure = trees.flatten(None)[1]

    def leaves(self, y: Any) -> list[Any]:
        leaves, self.structure = trees.flatten(y)
        return leaves


def while_loop(cond: Any, body: Any, init: Any) -> Any:
    state = _own(init)
    while cond(state):
        state = body(state)
    return state


def fori_loop(start: Any, stop: Any, body: Any, init: Any, **_: Any) -> Any:
    state = _own(init)
    for index in range(start, stop):
        state = body(index, state)
    return state


def cond(pred: Any, if_true: Any, if_false: Any, *operands: Any) -> Any:
    return if_true(*operands) if pred else if_false(*operands)


def switch(index: Any, branches: Any, *operands: Any) -> Any:
    for k, branch in enumerate(branches[:-1]):
        if index <= k:
            return branch(*operands)
    return branches[-1](*operands)
