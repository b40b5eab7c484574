"""Rules that collapse rearrangements. The builder already does so for one node on another; these
reach the chains that mix views with reshapes, and those that appear when classes merge."""

from __future__ import annotations

from treadle.graph import ops, sizes
from treadle.graph.ir import Value
from treadle.graph.sizes import Shape, Size
from treadle.graph.window import Window
from treadle.optimize.patterns import rule
from treadle.optimize.region import Region
from treadle.optimize.rules.common import (
    can_squeeze,
    is_inside,
    operands,
    param,
    remake,
    repeated_axes,
    squeeze,
)


@rule("view-of-view", "(view inner:(view))", simplifies=True)
def view_of_view(g: Region, root: Value, inner: Value) -> Value:
    return remake(root, [inner])


@rule("reshape-of-reshape", "(reshape inner:(reshape))", simplifies=True)
def reshape_of_reshape(g: Region, root: Value, inner: Value) -> Value:
    return remake(root, [inner])


@rule("reshape-of-view", "(reshape inner:(view x))", simplifies=True)
def reshape_of_view(g: Region, root: Value, inner: Value, x: Value) -> Value | None:
    """Axes that walk `x` as one axis would are joined in the window, which copies nothing."""
    window = param(inner, "window")
    shape: list[Size] = []
    steps: list[Shape] = []
    for n, step in zip(window.shape, window.steps):
        if steps and steps[-1] == tuple(n * d for d in step):
            shape[-1], steps[-1] = shape[-1] * n, step
        elif n != 1:
            shape.append(n)
            steps.append(step)
    joined = Window(tuple(shape), window.starts, tuple(steps))
    if joined == Window.whole(x.shape) or ops.splitting(x.shape, window.shape) == window:
        return ops.reshape(x, root.shape)
    split = ops.splitting(joined.shape, root.shape)
    return None if split is None else ops.view(x, joined.then(split))


def _strides(shape: Shape) -> list[Size]:
    return [sizes.product(shape[k + 1 :]) for k in range(len(shape))]


def _reindex(index: Shape, old: Shape, new: Shape) -> Shape | None:
    """An index into `new` with the row-major offset that `index` has in `old`."""
    offset = sizes.total(i * stride for i, stride in zip(index, _strides(old)))
    digits: list[Size] = []
    for n, stride in zip(new, _strides(new)):
        digit: Size
        if n == 1 or stride == 0:
            digit = 0
        elif isinstance(offset, int) and isinstance(stride, int):
            digit = offset // stride if offset >= 0 else -(-offset // stride)
        else:
            digit = sizes.exact_quotient(offset, stride) or 0
        digits.append(digit)
        offset = offset - digit * stride
    return tuple(digits) if offset == 0 else None


@rule("view-of-reshape", "(view inner:(reshape x))", simplifies=True)
def view_of_reshape(g: Region, root: Value, inner: Value, x: Value) -> Value | None:
    """A window that never crosses the end of a merged axis can look at `x` itself."""
    window = param(root, "window")
    moved = (_reindex(index, inner.shape, x.shape) for index in (window.starts, *window.steps))
    indices = [index for index in moved if index is not None]
    if len(indices) <= root.rank:
        return None
    direct = Window(window.shape, indices[0], tuple(indices[1:]))
    return ops.view(x, direct) if is_inside(direct, x.shape) else None


@rule("slice-of-concat", "(view inner:(concat))", simplifies=True)
def slice_of_concat(g: Region, root: Value, inner: Value) -> Value | None:
    """A slice that lies in one piece. One that spans several is for `rules.slices`."""
    assert ops.VIEW.simplify is not None
    piece = ops.VIEW.simplify(inner, window=param(root, "window"))
    return piece if isinstance(piece, Value) else None


def _joined(g: Region, a: Value, b: Value, axis: int) -> Value | None:
    """One view that shows `a` and then `b`."""
    if not (a.made_by(ops.VIEW) and b.made_by(ops.VIEW)):
        return None
    (base, first), (other, second) = ops.unview(a), ops.unview(b)
    if not g.same(base, other):
        return None
    m, n = a.shape[axis], b.shape[axis]
    gap = tuple(q - p for p, q in zip(first.starts, second.starts))
    step = first.steps[axis] if m != 1 else second.steps[axis] if n != 1 else gap
    if sizes.static(step) is None:  # Two rows that are picked at run time are no stride.
        return None
    shape = (*a.shape[:axis], m + n, *a.shape[axis + 1 :])
    both = Window(shape, first.starts, (*first.steps[:axis], step, *first.steps[axis + 1 :]))
    adjacent = both.slice(axis, 0, m) == first and both.slice(axis, m, n) == second
    return ops.view(base, both) if adjacent else None


@rule("concat-of-slices", "(concat)", simplifies=True)
def concat_of_slices(g: Region, root: Value) -> Value | None:
    axis, (first, *rest) = param(root, "axis"), operands(root)
    pieces = [first]
    for piece in rest:
        joined = _joined(g, pieces[-1], piece, axis)
        pieces[-1:] = [pieces[-1], piece] if joined is None else [joined]
    return ops.concat(pieces, axis) if len(pieces) <= len(rest) else None


@rule("concat-of-concats", "(concat)")
def concat_of_concats(g: Region, root: Value) -> Value | None:
    """Only the outermost of a nest is flattened, so a long one takes one step and not one each."""
    axis, reader = param(root, "axis"), g.sole_reader(root)
    if reader is not None and reader.op is ops.CONCAT and reader.params["axis"] == axis:
        return None
    pieces, stack = [], list(reversed(operands(root)))
    while stack:
        piece = stack.pop()
        inner = g.made_by(piece, ops.CONCAT) if g.sole_reader(piece) else None
        if inner is not None and inner.output is piece and inner.params["axis"] == axis:
            stack += reversed(inner.inputs)
        else:
            pieces.append(piece)
    return ops.concat(pieces, axis) if len(pieces) > len(operands(root)) else None


@rule("compute-before-broadcast", "(elementwise)")
def compute_before_broadcast(g: Region, root: Value) -> Value | None:
    """Along an axis that every operand repeats, one element is enough."""
    inputs = [g.made_by(x, ops.VIEW) for x in operands(root)]
    views = [node.output for node in inputs if node is not None]
    if len(views) < len(inputs):
        return None
    axes = set.intersection(*map(repeated_axes, views))
    axes = {k for k in axes if root.shape[k] != 1}
    if not axes or not can_squeeze(views, axes):
        return None
    small = remake(root, [squeeze(x, axes) for x in views])
    return ops.broadcast(small, root.shape, [k for k in range(root.rank) if k not in axes])


RULES = [
    view_of_view,
    reshape_of_reshape,
    reshape_of_view,
    view_of_reshape,
    slice_of_concat,
    concat_of_slices,
    concat_of_concats,
    compute_before_broadcast,
]
