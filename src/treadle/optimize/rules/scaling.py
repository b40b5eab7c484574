"""Rules that move constant scales and shifts into weights, and that cheapen constant operands."""

from __future__ import annotations

import math

import numpy as np

from treadle.graph import ops
from treadle.graph.dtypes import Array
from treadle.graph.ir import Node, Value
from treadle.graph.window import Window
from treadle.optimize.patterns import rule
from treadle.optimize.region import Region
from treadle.optimize.rules.common import LARGEST_WEIGHT, remake, repeated_axes

_AFFINE = (ops.add, ops.sub, ops.mul, ops.div)
_DEEPEST = 12  # Nodes between a product and the last of its scales.
_MODERATE = 2.0**20  # A scale outside 1/this to this could well overflow in its new place.


def _compact(x: Value) -> Array | None:
    """A constant's contents, with one element along each axis that only repeats."""
    if x.data is not None or not x.made_by(ops.VIEW):
        return x.data
    base, window = ops.unview(x)
    if base.data is None:
        return None
    repeated = repeated_axes(x)
    shape = tuple(1 if k in repeated else n for k, n in enumerate(x.shape))
    return ops.known(ops.view(base, Window(shape, window.starts, window.steps)))


def _along(x: Value, axis: int) -> Array | None:
    """A finite constant that varies at most along one axis, as a float64 vector."""
    data = _compact(x)
    if data is None or data.size != data.shape[axis] or not np.isfinite(data).all():
        return None
    return data.reshape(-1).astype(np.float64)


def _is_moderate(scale: Array | float) -> bool:
    return bool(np.all((np.abs(scale) >= 1 / _MODERATE) & (np.abs(scale) <= _MODERATE)))


def _scaled(weights: Value, scale: Array, limit: int) -> Value | None:
    """Constant weights times a scale, unless one of them would overflow or lose its precision."""
    data = _compact(weights)
    if data is None or data.size > limit or not _is_moderate(scale):
        return None
    try:
        with np.errstate(all="raise"):
            scaled = data * scale.astype(data.dtype)
    except FloatingPointError:
        return None
    return ops.broadcast(ops.constant(scaled), weights.shape)


def _constant_step(node: Node) -> tuple[Value, Value] | None:
    """The variable and the constant of a node that shifts or scales."""
    if node.op in _AFFINE:
        for x, constant in (node.inputs, node.inputs[::-1])[: 1 + (node.op in (ops.add, ops.mul))]:
            if ops.unview(constant)[0].data is not None:
                return x, constant
    return None


def _channel_axis(node: Node, axis: int) -> int | None:
    """The operand's axis that a view or reshape shows, whole and in order, as this one."""
    x, out = node.inputs[0], node.output
    if node.op is ops.RESHAPE:
        return x.rank - 1 if axis == out.rank - 1 and x.shape[-1] == out.shape[-1] else None
    window = node.params["window"]
    walked = [a for a, d in enumerate(window.steps[axis]) if d != 0]
    if len(walked) != 1 or window.steps[axis][walked[0]] != 1:
        return None
    alone = sum(step[walked[0]] != 0 for step in window.steps) == 1
    return walked[0] if alone and x.shape[walked[0]] == out.shape[axis] else None


@rule("fold-into-weights", "(add|sub|mul|div)", exact=False, fast=True, late=True)
def fold_into_weights(g: Region, root: Value) -> Value | None:
    """Scales and shifts after `x @ W`, as in batch norm, become a new `W` and one shift."""
    assert root.node is not None
    reader = g.sole_reader(root)
    if root.dtype.kind != "f" or root.rank < 1 or _constant_step(root.node) is None:
        return None
    following = _constant_step(reader) if reader else None
    if following and any(_along(following[1], k) is not None for k in range(root.rank)):
        return None  # The last of a run folds it all.
    path: list[Node] = []
    x = root
    while (product := g.made_by(x, ops.MATMUL)) is None or x is root:
        node = g.made_by(x, x.node.op) if x.node and x is not root else root.node
        if node is None or len(path) == _DEEPEST or (x is not root and g.is_shared(x)):
            return None
        step = _constant_step(node)
        if step is None and node.op not in (ops.VIEW, ops.RESHAPE):
            return None
        path.append(node)
        x = step[0] if step else node.inputs[0]
    if g.is_shared(x) or not any(node.op in (ops.mul, ops.div) for node in path):
        return None
    folded = (_fold(path, product, axis) for axis in reversed(range(root.rank)))
    return next((value for value in folded if value is not None), None)


def _fold(path: list[Node], product: Node, channels: int) -> Value | None:
    """`path` leads from the result, which has its `channels` on that axis, down to the product."""
    root, axis = path[0].output, channels
    scale, shift = np.ones(1), np.zeros(1)
    for node in path:
        if (step := _constant_step(node)) is None:
            if (inner := _channel_axis(node, axis)) is None:
                return None
            axis = inner
        elif (constant := _along(step[1], axis)) is None:
            return None
        elif node.op in (ops.add, ops.sub):
            shift = shift + scale * (constant if node.op is ops.add else -constant)
        elif _is_moderate(constant):
            scale = scale * constant if node.op is ops.mul else scale / constant
        else:
            return None
    # A product's zero is +0.0. A negative scale makes it -0.0, unless a shift then hides the sign.
    if ((shift == 0) & (scale < 0)).any() or np.abs(shift).max(initial=0) > _MODERATE**2:
        return None
    side, (a, b) = axis - (product.output.rank - 2), product.inputs
    if side < 0:
        return None
    weights = (
        _scaled(b, scale, LARGEST_WEIGHT) if side else _scaled(a, scale[:, None], LARGEST_WEIGHT)
    )
    if weights is None:
        return None
    value = ops.matmul(a, weights) if side else ops.matmul(weights, b)
    for node in reversed(path):
        value = value if node.op in _AFFINE else remake(node.output, [value])
    if not shift.any():
        return value
    return ops.add(value, ops.broadcast(ops.constant(shift, root.dtype), root.shape, [channels]))


@rule("fold-input-scale", "(matmul scaled:(mul x gain) w)", exact=False, fast=True)
def fold_input_scale(
    g: Region, root: Value, scaled: Value, x: Value, gain: Value, w: Value
) -> Value | None:
    """`(x * gain) @ W`, as after a norm. It saves little, so large weights are not copied."""
    scale = _along(gain, -1) if root.dtype.kind == "f" and not g.is_shared(scaled) else None
    weights = None if scale is None else _scaled(w, scale[:, None], LARGEST_WEIGHT >> 3)
    return None if weights is None else ops.matmul(x, weights)


@rule("scale-smaller-operand", "(mul (matmul a b) factor)", exact=False, fast=True)
def scale_smaller_operand(
    g: Region, root: Value, a: Value, b: Value, factor: Value
) -> Value | None:
    """`(q @ k.T) * scale`, when the scores are much larger than `q` or `k`."""
    number = ops.uniform(factor) if root.dtype.kind == "f" else None
    if number is None or number <= 0 or not _is_moderate(number):
        return None
    counts = [g.estimates.count(x.shape) for x in (a, b, root)]
    if 8 * min(counts[:2]) >= counts[2]:
        return None
    if counts[0] <= counts[1]:
        return ops.matmul(ops.mul(a, number), b)
    return ops.matmul(a, ops.mul(b, number))


@rule("divide-by-power-of-two", "(div x divisor)", simplifies=True)
def divide_by_power_of_two(g: Region, root: Value, x: Value, divisor: Value) -> Value | None:
    """No other reciprocal is exact, and `6.0 / 3.0` must stay 2."""
    number = ops.uniform(divisor) if root.dtype.kind == "f" and root.dtype.itemsize >= 4 else None
    if number is None or abs(math.frexp(number)[0]) != 0.5 or not _is_moderate(number):
        return None
    return ops.mul(x, 1 / number)


RULES = [fold_into_weights, fold_input_scale, scale_smaller_operand, divide_by_power_of_two]
