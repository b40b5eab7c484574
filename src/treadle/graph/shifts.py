"""Running a stencil on part of its grid, as if that part were the whole.

Along one axis, every array of a stencil is about as long as the grid, and every view is a shift. So
the same nodes, with all those lengths cut by one amount, compute a stretch of each array. A cut end
is then treated as a boundary, which spoils a margin that grows with each step, and must be dropped.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from enum import Enum
from typing import NamedTuple

from treadle.graph import ops, sizes
from treadle.graph.build import emit
from treadle.graph.ir import Node, Value
from treadle.graph.rewrite import Rewriter
from treadle.graph.sizes import Shape, Size
from treadle.graph.window import Window

REACH = 24  # The most by which a shift moves, or lengths differ, or a boundary is deep.


class End(Enum):
    LOW = 0
    HIGH = 1


class _Shift(NamedTuple):
    """What a window does along the axis: it leaves out a few at each end, or takes only a few."""

    kind: int | End  # The window's own axis, or the end that it is at.
    low: int
    high: int


def gap(a: Size, b: Size) -> int | None:
    """How much longer `a` is, if both are about as long."""
    difference = sizes.unclamped(a) - sizes.unclamped(b)
    return difference if isinstance(difference, int) and abs(difference) <= REACH else None


def _shift(window: Window, shape: Shape, axis: int) -> _Shift | None:
    start, walking = window.starts[axis], [k for k, step in enumerate(window.steps) if step[axis]]
    if len(walking) == 1 and window.steps[walking[0]] == Window.whole(shape).steps[axis]:
        left = gap(shape[axis], window.shape[walking[0]])
        if left is not None and isinstance(start, int) and 0 <= start <= left:
            return _Shift(walking[0], start, left - start)
    if (known := sizes.static([*window.span(axis), shape[axis]])) is None:
        return None
    first, last, length = known
    if last < REACH:
        return _Shift(End.LOW, last + 1, 0)
    return _Shift(End.HIGH, 0, length - first) if length - first <= REACH else None


class Axis:
    """One axis of a grid, as it runs through some nodes. `fits` says whether they are a stencil."""

    def __init__(
        self, grid: Shape, axis: int, nodes: Sequence[Node], state: Sequence[Value]
    ) -> None:
        self.grid, self.axis, self.nodes = grid, axis, nodes
        # Each value's own axis, or the end that it comes from. Any other is the same in every part.
        self.kinds: dict[Value, int | End] = dict.fromkeys(state, axis)
        self.shifts: dict[Node, _Shift] = {}
        self.fits = all(map(self._is_like_grid, state)) and all(map(self._follow, nodes))

    def _is_like_grid(self, x: Value) -> bool:
        return (
            x.rank == len(self.grid) and gap(x.shape[self.axis], self.grid[self.axis]) is not None
        )

    def _follow(self, node: Node) -> bool:
        found = {self.kinds[x] for x in node.reads() if x in self.kinds}
        is_update, kind = node.op is ops.UPDATE, None
        if not (node.op.elementwise or is_update or node.op is ops.VIEW):
            return not found
        if node.op.elementwise:
            found = found or ({self.axis} if self._is_like_grid(node.output) else set())
            kind = found.pop() if len(found) == 1 else None
        elif is_update and node.inputs[0] not in self.kinds and self._is_like_grid(node.output):
            kind = self.axis
        else:
            kind = self.kinds.get(node.inputs[0])
        if kind is None:
            return not found
        if not node.op.elementwise:
            inner = kind
            if isinstance(kind, int):
                if (shift := _shift(node.params["window"], node.inputs[0].shape, kind)) is None:
                    return False
                self.shifts[node], inner = shift, shift.kind
            if is_update and self.kinds.get(node.inputs[1], inner) != inner:
                return False
            kind = kind if is_update else inner
        self.kinds[node.output] = kind
        return bool(node.output.shape) or kind in (End.LOW, End.HIGH)

    def margins(self, given: dict[Value, tuple[int, int]]) -> dict[Value, tuple[int, int]]:
        """How many elements at each cut end are spoilt, from those of the state."""
        margins = dict(given)
        for node in self.nodes:
            if not node.outputs or not isinstance(self.kinds.get(node.outputs[0]), int):
                continue
            found, shift = [margins.get(x, (0, 0)) for x in node.inputs], self.shifts.get(node)
            if shift is not None:
                sign, (low, high) = 1 if node.op is ops.UPDATE else -1, found[-1]
                found[-1] = low + sign * shift.low, high + sign * shift.high
            lows, highs = zip((0, 0), *found)
            margins[node.output] = max(lows), max(highs)
        return margins

    def has_ends(self) -> bool:
        return any(isinstance(shift.kind, End) for shift in self.shifts.values())

    def lengths(self, values: Iterable[Value]) -> list[int]:
        """How much longer than the grid each of these is, of those that run along the axis."""
        own = ((x, self.kinds.get(x)) for x in values)
        return [gap(x.shape[k], self.grid[self.axis]) or 0 for x, k in own if isinstance(k, int)]


class Part(NamedTuple):
    """The stretch of an axis from `origin`, in which every array is shorter by `cut`."""

    axis: Axis
    origin: Size
    cut: Size


class Cropper(Rewriter):
    """Copies a stencil's nodes for one part of the grid."""

    def __init__(self, outer: Rewriter, parts: Sequence[Part]) -> None:
        super().__init__(outer.replaced)
        self.parts = parts

    def _shortened(self, length: Size, part: Part) -> Size:
        return self.size(sizes.unclamped(length)) - part.cut

    def cropped(self, value: Value, axes: Sequence[int | End | None], given: bool = False) -> Value:
        """An operand, cut on these axes if it is not yet. What is `given` never is."""
        copy = self(value)
        window = Window.whole(copy.shape)
        for part, axis in zip(self.parts, axes):
            if isinstance(axis, int) and (given or value not in part.axis.kinds):
                window = window.slice(axis, part.origin, self._shortened(value.shape[axis], part))
        is_blank = copy.made_by(ops.EMPTY) and window.shape != copy.shape
        return ops.empty(window.shape, copy.dtype) if is_blank else ops.view(copy, window)

    def node(self, node: Node) -> Sequence[Value]:
        own = [part.axis.kinds.get(node.outputs[0]) for part in self.parts] if node.outputs else []
        if all(kind is None for kind in own):
            return super().node(node)
        if node.op.elementwise:
            return emit(node.op, *(self.cropped(x, own) for x in node.inputs), **node.params)
        old = node.params["window"]
        window, shifts = old.map(self.size), [part.axis.shifts.get(node) for part in self.parts]
        for part, shift, kind in zip(self.parts, shifts, own):
            if shift is not None and isinstance(shift.kind, int):
                length = self._shortened(old.shape[shift.kind], part)
                window = window.slice(shift.kind, 0, length)
            elif shift is not None and shift.kind is End.HIGH:
                axis = part.axis.kinds.get(node.inputs[0], kind)
                starts = (s - part.cut * (k == axis) for k, s in enumerate(window.starts))
                window = replace(window, starts=tuple(starts))
        if node.op is ops.VIEW:
            return [ops.view(self(node.inputs[0]), window)]
        new = self.cropped(node.inputs[1], [shift and shift.kind for shift in shifts])
        return [ops.update(self.cropped(node.inputs[0], own), new, window, node.params["how"])]
