"""Taking windows apart, and putting axes into them."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence

from treadle.graph import ops, sizes
from treadle.graph.ir import Value, values_in
from treadle.graph.sizes import Shape, Size
from treadle.graph.window import Window
from treadle.transforms.editing import mentions


def compact(window: Window) -> tuple[Window, list[int]]:
    """The window without the axes that it only repeats, and the axes that are left."""
    kept = [k for k, step in enumerate(window.steps) if any(step)]
    shape, steps = (tuple(part[k] for k in kept) for part in (window.shape, window.steps))
    return Window(shape, window.starts, steps), kept  # type: ignore[arg-type]


def walked_axes(window: Window) -> dict[int, int] | None:
    """The view's axis for each axis of the array that it walks, if it only slices and permutes."""
    walkers: dict[int, int] = {}
    for k, step in enumerate(window.steps):
        axes = [a for a, d in enumerate(step) if d != 0]
        if len(axes) > 1 or any(step[a] != 1 or a in walkers for a in axes):
            return None
        walkers.update(dict.fromkeys(axes, k))
    return walkers


def box_lengths(window: Window) -> Shape | None:
    """The lengths of the box that the window covers, if it only slices and permutes."""
    if (walkers := walked_axes(window)) is None:
        return None
    return tuple(window.shape[walkers[a]] if a in walkers else 1 for a in range(len(window.starts)))


def shows_all(window: Window, shape: Shape) -> bool:
    """Whether the window shows every element of an array of this shape."""
    return box_lengths(window) == shape or ops.splitting(shape, window.shape) == window


def on_each_row(window: Window, length: Size, last: bool = False) -> Window:
    """The same window on each row of an array that has one more axis, in front or `last`."""
    rank = len(window.starts)
    if last:
        steps = (*((*step, 0) for step in window.steps), (*[0] * rank, 1))
        return Window((*window.shape, length), (*window.starts, 0), steps)
    steps = ((1, *[0] * rank), *((0, *step) for step in window.steps))
    return Window((length, *window.shape), (0, *window.starts), steps)


def over_trips(window: Window, index: Value, count: Size, local: Container[Value]) -> Window | None:
    """One window for a window of each trip of a loop, if it moves evenly with the index.

    The zeros that checks give are dropped from a window that moves, so it may be used only once
    the loop has run.
    """
    zeros: dict[Value, Size] = {
        x: 0 for x in values_in(window.starts) if x in local and x.low == 0 == x.high
    }
    steps, starts = zip(
        *(sizes.split(sizes.substitute(n, zeros), index) for n in window.starts or [0])
    )
    rank = len(window.starts)
    whole = Window((count, *window.shape), starts[:rank], (steps[:rank], *window.steps))
    return None if mentions(whole.sizes(), local) or (zeros and not any(steps)) else whole


def indices_under(
    window: Window, lengths: Shape, indices: Sequence[Value], shape: Shape
) -> list[Value]:
    """Indices of a view as indices of the array under it, whose axes have these lengths."""
    found = []
    for length, start, *steps in zip(lengths, window.starts, *window.steps):
        terms = [(ops.unview(index), d) for index, d in zip(indices, steps) if d != 0]
        if all(base.made_by(ops.IOTA) for (base, _), _ in terms):  # The scheduler can stride these.
            start += sizes.total(walk.starts[0] * d for (_, walk), d in terms)
            along = (
                sizes.total(w.steps[k][0] * d for (_, w), d in terms) for k in range(len(shape))
            )
            found.append(ops.view(ops.iota([length]), Window(shape, (start,), tuple(zip(along)))))
        else:
            found.append(affine(ops.size_value(start), indices, map(ops.size_value, steps), shape))
    return found


def affine(start: Value, indices: Sequence[Value], steps: Iterable[Value], shape: Shape) -> Value:
    """`start` plus each index times its step."""
    for index, step in zip(indices, steps):
        if ops.uniform(step) != 0:
            start = ops.add(start, ops.mul(index, step))
    return ops.broadcast(start, shape)
