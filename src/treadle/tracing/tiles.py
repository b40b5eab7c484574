"""`td.tiles` and `td.steps`: the slices that block a range, as a loop that says how to run it."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable
from typing import Any

from treadle.errors import ShapeError, located
from treadle.graph import ops, sizes
from treadle.graph.sizes import Size
from treadle.tracing.operands import size_of
from treadle.tracing.source.sequences import Indexed, product
from treadle.tracing.trace import is_tracing
from treadle.tracing.tracer import python_int

# Small enough to give every thread several tiles; long enough to keep a product's kernel busy.
_TILE, _STEP = 48, 256


def tiles(n: Any, size: Any = None) -> Iterable[Any]:
    """The slices of `size` that cover `range(n)`; with tuples, tuples of slices.

    A compiled loop over them runs on all threads if its iterations are proved independent.

    Examples:
        >>> [(tile.start, tile.stop) for tile in td.tiles(10, 4)]
        [(0, 4), (4, 8), (8, 10)]
    """
    return _blocks(n, size, _TILE, ops.Hints(tiles=True))


def steps(n: Any, size: Any = None) -> Iterable[Any]:
    """The same slices as `tiles`, in order: for a loop that accumulates."""
    return _blocks(n, size, _STEP, ops.NO_HINTS)


def _blocks(n: Any, size: Any, default: int, hints: ops.Hints) -> Iterable[Any]:
    if not isinstance(n, tuple | list):
        return _slices(n, default if size is None else size, hints)
    widths = size if isinstance(size, tuple | list) else [size] * len(n)
    if len(widths) != len(n):
        raise ShapeError(located(f"{len(n)} lengths need as many tile sizes, not {len(widths)}"))
    axes = [_blocks(length, width, default, hints) for length, width in zip(n, widths)]
    made: Iterable[Any] = product(*axes) if is_tracing() else itertools.product(*axes)
    return made


def _slices(n: Any, size: Any, hints: ops.Hints) -> Iterable[slice]:
    width = operator.index(size)  # A tile's size shapes the code, so it is never a run-time value.
    if width < 1:
        raise ValueError(located(f"the size of a tile must be positive, but is {width}"))
    if not is_tracing():
        return (slice(start, min(start + width, n)) for start in range(0, n, width))
    length = size_of(n)

    def tile(k: Size) -> slice:
        return slice(python_int(k * width), python_int(sizes.minimum((k + 1) * width, length)))

    return Indexed(sizes.positive(sizes.ceildiv(length, width)), tile, hints=hints)
