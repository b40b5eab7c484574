"""The control-flow functions as plain Python, for `TREADLE_DISABLE=1`."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treadle.errors import ShapeError, located
from treadle.tracing import trees


def is_disabled() -> bool:
    return os.environ.get("TREADLE_DISABLE", "0") not in ("", "0")


def _own(state: Any) -> Any:
    """A copy, since a body may write to its state."""
    return trees.tree_map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, state)


def _stacked(rows: Sequence[Any], axis: int) -> Any:
    def stack(column: Sequence[Any]) -> Any:
        y = np.stack(column)
        return np.moveaxis(y, 0, axis) if -y.ndim <= axis < y.ndim else y

    structure = trees.flatten(rows[0])[1]
    return structure.unflatten(stack(x) for x in zip(*(structure.flatten_up_to(r) for r in rows)))


def _slices(xs: Any, axis: int, length: Any = None) -> tuple[list[Any], int]:
    leaves, structure = trees.flatten(xs)
    axis = axis + np.ndim(leaves[0]) if leaves and axis < 0 else axis
    arrays = [np.moveaxis(np.asarray(x), axis, 0) for x in leaves]
    lengths = {len(x) for x in arrays} | ({int(length)} if length is not None else set())
    if len(lengths) != 1:
        raise ShapeError(located(f"the scanned arrays need one length, not {sorted(lengths)}"))
    return [structure.unflatten(x[k] for x in arrays) for k in range(lengths.pop())], axis


def scan(
    fn: Callable[[Any, Any], Any],
    init: Any,
    xs: Any = None,
    *,
    length: Any = None,
    axis: int = 0,
    reverse: bool = False,
    dim: int | None = None,
    **_: Any,
) -> Any:
    slices, axis = _slices(xs, axis if dim is None else dim, length)
    if not slices:
        return NotImplemented  # Only tracing can say what the outputs would have been.
    order, carry, ys = slice(None, None, -1 if reverse else 1), _own(init), []
    for x in slices[order]:
        carry, y = fn(carry, x)
        ys.append(_own(y))
    return carry, _stacked(ys[order], axis)


def associative_scan(
    fn: Callable[[Any, Any], Any],
    xs: Any,
    *,
    axis: int = 0,
    reverse: bool = False,
    dim: int | None = None,
) -> Any:
    slices, axis = _slices(xs, axis if dim is None else dim)
    if not slices:
        return _own(xs)
    order = slice(None, None, -1 if reverse else 1)
    totals = slices[order][:1]
    for x in slices[order][1:]:
        totals.append(fn(_own(totals[-1]), x))
    return _stacked(totals[order], axis)


def while_loop(cond: Callable[[Any], Any], body: Callable[[Any], Any], init: Any) -> Any:
    state = _own(init)
    while cond(state):
        state = body(state)
    return state


def fori_loop(start: Any, stop: Any, body: Callable[[Any, Any], Any], init: Any, **_: Any) -> Any:
    state = _own(init)
    for index in range(start, stop):
        state = body(index, state)
    return state


def cond(pred: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *args: Any) -> Any:
    return (if_true if pred else if_false)(*args)


def switch(index: Any, branches: Sequence[Callable[..., Any]], *operands: Any) -> Any:
    return branches[min(max(int(index), 0), len(branches) - 1)](*operands)


def map(fn: Callable[[Any], Any], xs: Any) -> Any:
    result = scan(lambda _, x: (None, fn(x)), None, xs)
    return result if result is NotImplemented else result[1]
