"""Windows: affine maps from the indices of a view to the indices of the array under it."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from treadle.graph.sizes import Expr, Shape, Size, at_least, positive, total


@dataclass(frozen=True, slots=True)
class Window:
    """Element `i` of the view is element `starts + sum(i[k] * steps[k])` of the array.

    That covers slices, transposes, broadcasts, diagonals and sliding windows, and any chain of
    them. Whoever makes a window sees to it that its elements exist; nothing checks later.
    """

    shape: Shape
    starts: Shape
    steps: tuple[Shape, ...]
    _symbolic: tuple[Expr, ...] | None = field(default=None, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if 1 in self.shape:  # An axis of one element takes no step, so that equal maps are equal.
            still = (0,) * len(self.starts)
            steps = tuple(still if n == 1 else step for n, step in zip(self.shape, self.steps))
            object.__setattr__(self, "steps", steps)

    @staticmethod
    def arrange(rank: int, axes: Sequence[int | None], shape: Sequence[Size]) -> Window:
        """Axis `k` of the view walks axis `axes[k]` of the array, or repeats if that is None."""
        return Window(tuple(shape), *_arranged(rank, tuple(axes)))

    @staticmethod
    def whole(shape: Shape) -> Window:
        return Window.arrange(len(shape), range(len(shape)), shape)

    def slice(self, axis: int, start: Size, length: Size, step: Size = 1) -> Window:
        """This window, narrowed along one of its own axes."""
        along = self.steps[axis]
        return Window(
            (*self.shape[:axis], length, *self.shape[axis + 1 :]),
            tuple(s + start * d for s, d in zip(self.starts, along)),
            (*self.steps[:axis], tuple(d * step for d in along), *self.steps[axis + 1 :]),
        )

    def pick(self, axis: int, index: Size) -> Window:
        """This window at one index of an axis, which goes away."""
        return Window(
            self.shape[:axis] + self.shape[axis + 1 :],
            tuple(s + index * d for s, d in zip(self.starts, self.steps[axis])),
            self.steps[:axis] + self.steps[axis + 1 :],
        )

    def then(self, outer: Window) -> Window:
        """The one window that equals looking through this one with `outer`."""

        def carry(offsets: Shape) -> Shape:
            moves = [(o, step) for o, step in zip(offsets, self.steps) if o != 0]
            return tuple(
                total([o * step[a] for o, step in moves if step[a] != 0])
                for a in range(len(self.starts))
            )

        starts = tuple(a + b for a, b in zip(self.starts, carry(outer.starts)))
        return Window(outer.shape, starts, tuple(map(carry, outer.steps)))

    def map(self, change: Callable[[Size], Size]) -> Window:
        def each(sizes: Shape) -> Shape:
            new = tuple(map(change, sizes))
            return sizes if all(map(operator.is_, new, sizes)) else new  # Graphs then share it.

        return Window(each(self.shape), each(self.starts), tuple(map(each, self.steps)))

    def sizes(self) -> list[Size]:
        return [*self.shape, *self.starts, *itertools.chain(*self.steps)]

    def symbolic(self) -> tuple[Expr, ...]:
        """The sizes that are no constants. Every copy of a graph asks, and most have none."""
        if (found := self._symbolic) is None:
            found = tuple([n for n in self.sizes() if type(n) is Expr])
            object.__setattr__(self, "_symbolic", found)
        return found

    def repeated_axes(self) -> tuple[int, ...]:
        """The axes along which the view is a broadcast."""
        return tuple(k for k, n in enumerate(self.shape) if n != 1 and not any(self.steps[k]))

    def owns(self, axis: int) -> bool:
        """Whether elements at different indices of this axis are always different elements."""
        return any(
            d != 0 and not any(step[a] for k, step in enumerate(self.steps) if k != axis)
            for a, d in enumerate(self.steps[axis])
        )

    def is_injective(self) -> bool:
        return all(n == 1 or self.owns(k) for k, n in enumerate(self.shape))

    def span(self, axis: int) -> tuple[Size, Size]:
        """The lowest and highest index reached on an axis of the array, if the view has any."""
        low = high = self.starts[axis]
        for n, step in zip(self.shape, self.steps):
            if step[axis] != 0:
                low = low - (n - 1) * positive(-step[axis])
                high = high + (n - 1) * positive(step[axis])
        return low, high

    def avoids(self, other: Window) -> bool:
        """Whether the two windows provably share no element."""
        spans = ((self.span(a), other.span(a)) for a in range(len(self.starts)))
        return any(at_least(b[0], a[1] + 1) or at_least(a[0], b[1] + 1) for a, b in spans)


@functools.lru_cache(maxsize=1024)
def _arranged(rank: int, axes: tuple[int | None, ...]) -> tuple[Shape, tuple[Shape, ...]]:
    return (0,) * rank, tuple(tuple(int(a == axis) for a in range(rank)) for axis in axes)


def restrided(shape: Shape, steps: Shape, new: Shape) -> Shape | None:
    """The strides that reach the same elements in a new shape, if any do."""
    old = [(n, s) for n, s in zip(shape, steps) if n != 1]
    runs: list[tuple[Size, Size]] = []  # The longest stretches with one stride.
    for n, stride in old:
        if runs and runs[-1][1] == n * stride:
            n = n * runs.pop()[0]
        runs.append((n, stride))
    strides: list[Size] = []
    left = list(new)
    for length, stride in reversed(runs):
        covered: Size = 1
        while covered != length:
            if not left:
                return None
            strides.append(stride * covered)
            covered = covered * left.pop()
    return (*[0] * len(left), *reversed(strides))
