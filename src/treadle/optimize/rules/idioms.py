"""Softmax, norms and attention, found in hand-written code and brought to their cheapest form.

The scheduler tiles these chains as they are, so there is no node for them. Knowing one gives the
range of its divisor, without which a reciprocal could overflow where the division does not.
"""

from __future__ import annotations

from treadle.graph import ops
from treadle.graph.ir import Node, Value
from treadle.graph.window import Window
from treadle.optimize.patterns import rule
from treadle.optimize.region import Region
from treadle.optimize.rules.common import operands


def _kept(reduction: Node) -> list[int]:
    return [k for k in range(reduction.inputs[0].rank) if k not in reduction.params["axes"]]


def _row_statistic(g: Region, spread: Value, how: str, x: Value) -> Node | None:
    """The reduction of `x` that `spread` repeats along the axes that it reduced."""
    view = g.made_by(spread, ops.VIEW)
    node = g.made_by(view.inputs[0], ops.REDUCE) if view else None
    if view is None or node is None or node.params["how"] != how or not g.same(node.inputs[0], x):
        return None
    kept = _kept(node)
    walked = [kept.index(k) if k in kept else None for k in range(x.rank)]
    return node if view.params["window"] == Window.arrange(len(kept), walked, x.shape) else None


def _softmax_sum(g: Region, e: Value, divisor: Value) -> Node | None:
    """The sum in `e / divisor`, if `e` is `exp(x - max(x))`: it is at least 1, or NaN, or empty."""
    total = _row_statistic(g, divisor, "add", e) if e.dtype.kind == "f" else None
    power = g.made_by(e, ops.exp) if total else None
    gap = g.made_by(power.inputs[0], ops.sub) if power else None
    top = _row_statistic(g, gap.inputs[1], "maximum", gap.inputs[0]) if gap else None
    return total if top and total and top.params["axes"] == total.params["axes"] else None


def _reciprocal(total: Node, like: Value) -> Value:
    """`1 / total`, repeated to the shape of `like`. An empty sum scales nothing but zeros."""
    inverse = ops.div(1, ops.maximum(total.output, 1))
    return ops.broadcast(inverse, like.shape, _kept(total))


@rule("softmax", "(div e:(exp) divisor)", exact=False)
def softmax(g: Region, root: Value, e: Value, divisor: Value) -> Value | None:
    """The one more rounding fits in what `exp` is allowed, since ours is within 2 ulp."""
    if _row_statistic(g, divisor, "add", e) is None:
        return None
    g.found["softmax"] += g.is_original(root)
    total = _softmax_sum(g, e, divisor)
    return None if total is None else ops.mul(e, _reciprocal(total, root))


@rule("attention", "(matmul (div e:(exp) divisor) v)", exact=False, fast=True)
def attention(g: Region, root: Value, e: Value, divisor: Value, v: Value) -> Value | None:
    """The weights are normalised after their product with `v`, which has fewer elements."""
    total = _softmax_sum(g, e, divisor)
    if total is None or total.params["axes"] != (e.rank - 1,):
        return None
    g.found["attention"] += g.is_original(root)
    return ops.mul(ops.matmul(e, v), _reciprocal(total, root))


def _mean_of(g: Region, x: Value) -> Value | None:
    """What is summed to give `x`, looking through views and division by a count."""
    for _ in range(4):
        if (total := g.made_by(x, ops.REDUCE)) is not None:
            return total.inputs[0] if total.params["how"] == "add" else None
        node = g.made_by(x, ops.VIEW) or g.made_by(x, ops.div) or g.made_by(x, ops.mul)
        if node is None or not all(ops.splat(other) for other in node.inputs[1:]):
            return None
        x = node.inputs[0]
    return None


def _norm_name(g: Region, spread: Value) -> str | None:
    """The name of a norm that divides by the root of `spread`."""
    squares = _mean_of(g, spread)
    square = g.made_by(squares, ops.mul) if squares else None
    if square is None or not g.same(*square.inputs):
        return None
    gap = g.made_by(square.inputs[0], ops.sub)
    centred = gap and (mean := _mean_of(g, gap.inputs[1])) and g.same(mean, gap.inputs[0])
    return "layer_norm" if centred else "rms_norm"


@rule("norm", "(div x divisor:(view (sqrt (add spread epsilon))))", exact=False, fast=True)
def norm(
    g: Region, root: Value, x: Value, divisor: Value, spread: Value, epsilon: Value
) -> Value | None:
    """A root is never subnormal or huge, so its reciprocal is as good as dividing by it."""
    name = _norm_name(g, spread) if root.dtype.kind == "f" and ops.splat(epsilon) else None
    if name is None:
        return None
    g.found[name] += g.is_original(root)
    return ops.mul(x, ops.view(ops.div(1, operands(divisor)[0]), ops.unview(divisor)[1]))


RULES = [softmax, attention, norm]
