"""Computing just a slice of a value, along one axis, from slices of its operands."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from treadle.graph import ops, sizes
from treadle.graph.build import emit
from treadle.graph.ir import Block, Node, Value, values_in
from treadle.graph.rewrite import Rewriter
from treadle.graph.sizes import Shape, Size
from treadle.graph.window import Window

Axes = list[int | None]


def _walks(window: Window, shape: Shape, k: int, axis: int) -> bool:
    """Whether axis `k` of a window is all of the array's `axis`, and nothing else is."""
    column = [step[axis] for step in window.steps]
    alone = (
        column == [int(j == k) for j in range(len(column))] and sum(map(bool, window.steps[k])) == 1
    )
    return alone and window.starts[axis] == 0 and window.shape[k] == shape[axis]


def operand_axes(node: Node, axis: int) -> Axes | None:
    """For a slice of a node's output: the axis on which each operand is sliced alike, or None for
    one that is needed whole. No list at all if the node cannot be sliced there."""
    op, count = node.op, len(node.inputs)
    if op.elementwise or (op is ops.CONCAT and node.params["axis"] != axis):
        return [axis] * count
    if op is ops.GATHER:
        return [None] + [axis] * (count - 1)
    if op is ops.EMPTY:
        return []
    if op is ops.REDUCE:
        return [[k for k in range(node.inputs[0].rank) if k not in node.params["axes"]][axis]]
    if op is ops.MATMUL:
        rank = node.output.rank
        return [None if axis == rank - 1 else axis, None if axis == rank - 2 else axis]
    if op is ops.VIEW:
        window, shape = node.params["window"], node.inputs[0].shape
        return [next((a for a in range(len(shape)) if _walks(window, shape, axis, a)), None)]
    if op is ops.UPDATE:
        window, shape = node.params["window"], node.output.shape
        found = [k for k in range(len(window.shape)) if _walks(window, shape, k, axis)]
        return [axis, found[0]] if found else None
    if op is ops.RESHAPE:
        old, new = node.inputs[0].shape, node.output.shape
        for a, n in enumerate(old):
            if n == new[axis] and sizes.product(old[:a]) == sizes.product(new[:axis]):
                return [a]
    return None


def body_axes(
    body: Block, carries: list[Value], results: list[Value], axes: Axes, length: Size
) -> dict[Value, int] | None:
    """What to slice in a loop's body, for slices of `results` that depend on no other slice.

    The first results are the next `carries`. One with no axis must be a reduction over the sliced
    axis, of `length`, and becomes a partial one. None if a channel needs another, or if much would
    be computed again for every slice.
    """
    demands: dict[Value, set[int | None]] = {}
    partial: dict[Value, int] = {}
    for result, axis in zip(results, axes):
        if axis is None:
            total = result.made_by(ops.REDUCE)
            over = (
                [k for k in total.params["axes"] if total.inputs[0].shape[k] == length]
                if total
                else []
            )
            if total is None or not over or total.params["how"] == "mul":  # That keeps its order.
                return None
            result, axis = total.inputs[0], over[0]
            partial[result] = axis
        demands.setdefault(result, set()).add(axis)
    sliced: dict[Value, int] = {}
    for node in reversed(body.nodes):
        wanted = {axis for output in node.outputs for axis in demands.get(output, ())}
        operands = None
        if not wanted and not node.effect:
            continue
        if len(wanted) == 1 == len(node.outputs) and (chosen := wanted.pop()) is not None:
            operands = operand_axes(node, chosen)
            sliced |= {} if operands is None else {node.output: chosen}
        is_view = node.op in (ops.VIEW, ops.IOTA)
        if operands is None and not is_view and any(map(_is_large, node.outputs)):
            return None
        for value, how in zip(node.inputs, operands or ()):
            demands.setdefault(value, set()).add(how)
        for value in node.reads():
            if operands is None or value not in node.inputs:
                demands.setdefault(value, set()).add(None)
    for carry, axis in zip(carries, axes):
        if axis is None or demands.get(carry, {axis}) != {axis}:
            return None
        sliced[carry] = axis
    return sliced if all(sliced.get(x) == axis for x, axis in partial.items()) else None


def is_affine(parts: Iterable[Size], index: Value, local: set[Value]) -> bool:
    """Whether each size is `a * index + b`, where `a` and `b` are the same on every trip."""
    symbols = values_in(n for part in parts for n in sizes.split(part, index))
    return index not in symbols and local.isdisjoint(symbols)


def over_trips(window: Window, index: Value, start: Size, length: Size) -> Window:
    """A window that slides with a loop's index, with a new first axis for some of the trips."""
    parts = [sizes.split(first, index) for first in window.starts]
    starts = tuple(move * start + rest for move, rest in parts)
    return Window((length, *window.shape), starts, (tuple(m for m, _ in parts), *window.steps))


def _is_large(value: Value) -> bool:
    return not sizes.at_least(256, sizes.product(value.shape))


class Slicer(Rewriter):
    """Copies nodes. One whose output is in `axes` is made for `start : start + length` alone."""

    def __init__(self, outer: Rewriter, axes: dict[Value, int], start: Size, length: Size) -> None:
        super().__init__(outer.replaced)
        self.axes, self.start, self.length = dict(axes), start, length

    def cut(self, shape: Shape, axis: int) -> Shape:
        return (*self.shape(shape[:axis]), self.length, *self.shape(shape[axis + 1 :]))

    def slice_of(self, value: Value, axis: int | None) -> Value:
        if axis is None or value in self.axes:
            return self(value)
        if value.made_by(ops.EMPTY):
            return ops.empty(self.cut(value.shape, axis), value.dtype)
        return ops.narrow(self(value), axis, self.start, self.length)

    def node(self, node: Node) -> Sequence[Value]:
        if len(node.outputs) != 1 or node.output not in self.axes:
            return super().node(node)
        axis, params = self.axes[node.output], self.params(node)
        operands = operand_axes(node, axis)
        assert operands is not None
        if node.op is ops.VIEW and node.inputs[0] not in self.axes:
            window = params["window"].slice(axis, self.start, self.length)
            return [ops.view(self(node.inputs[0]), window)]
        if node.op is ops.EMPTY:
            return [ops.empty(self.cut(node.output.shape, axis), node.output.dtype)]
        if "window" in params:
            own = operands[1] if node.op is ops.UPDATE else axis
            assert own is not None
            params["window"] = replace(
                params["window"], shape=self.cut(node.params["window"].shape, own)
            )
        elif "shape" in params:
            params["shape"] = self.cut(node.output.shape, axis)
        return emit(node.op, *map(self.slice_of, node.inputs, operands), **params)
