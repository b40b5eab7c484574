"""How NumPy would lay an array out in memory.

It has no bearing on the generated code. It decides whether `reshape`, `ravel` and
`ascontiguousarray` copy, and so whether a write to their result reaches the original.
"""

from __future__ import annotations

from typing import Final, Literal

from treadle.graph.dtypes import Array
from treadle.graph.sizes import Shape, Size

ROWS: Final = "rows"  # The axes are in C order, but there may be gaps.
UNSURE: Final = "unsure"

# From the innermost axis outwards: the axis, and its stride over the least that it could be. All
# gaps count as a factor of 2, since no view can close one.
Spacing = tuple[tuple[int, int], ...]
Order = Literal["C", "F", "rows", "unsure"] | Spacing


def order_of(array: Array) -> Order:
    if array.flags.forc:
        return "C" if array.flags.c_contiguous else "F"
    spacing, least = [], array.itemsize
    for axis in sorted(range(array.ndim), key=lambda k: (abs(array.strides[k]), -k)):
        stride = array.strides[axis]
        spacing.append((axis, (1 if abs(stride) == least else 2) * (-1 if stride < 0 else 1)))
        least = abs(stride) * array.shape[axis]
    return tuple(spacing)


def is_row_major(order: Order) -> bool:
    """Whether the axes are surely in C order."""
    if isinstance(order, str):
        return order in ("C", ROWS)
    return list(order) == sorted(order, reverse=True)


def strides_of(order: Order, shape: Shape) -> Shape | None:
    """In elements, if they are known."""
    if order in (ROWS, UNSURE):
        return None
    if isinstance(order, str):
        order = tuple((axis, 1) for axis in range(len(shape))[:: -1 if order == "C" else 1])
    strides: list[Size] = [0] * len(shape)
    least: Size = 1
    for axis, factor in order:
        strides[axis] = least * factor
        least = least * abs(factor) * shape[axis]
    return tuple(strides)
