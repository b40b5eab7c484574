"""The square of a root is smooth at zero, where the chain rule would find `0 * inf`."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence

from treadle.graph import formula as f
from treadle.graph import ops
from treadle.graph.dtypes import is_inexact, kind
from treadle.graph.formula import Term
from treadle.graph.ir import Block, Node, Primitive, Value
from treadle.graph.rewrite import Rewriter, prune
from treadle.transforms.custom import STOP_GRADIENT, stop_gradient
from treadle.transforms.partials import LENGTH, SLOPES_OF, length, with_slopes_of


def _sides(x: Value) -> list[Value]:
    """The numbers that `x` is the hypotenuse of, which is only `x` if it is no such thing."""
    if node := x.made_by(SLOPES_OF):  # A hypotenuse that has been smoothed already.
        inner = node.inputs[0].made_by(STOP_GRADIENT)
        return _sides(inner.inputs[0]) if inner and inner.inputs[0].made_by(ops.hypot) else [x]
    if node := x.made_by(ops.hypot):
        return [side for y in node.inputs for side in _sides(y)]
    if (node := x.made_by(ops.absolute)) and kind(node.inputs[0].dtype) == "c":
        return [ops.real(node.inputs[0]), ops.imag(node.inputs[0])]
    return [x]


def _sum_of_squares(sides: Iterable[Value]) -> Value:
    return functools.reduce(ops.add, (ops.mul(side, side) for side in sides))


def unit_for(size: Term) -> Term:
    """A constant to divide by, so that numbers of about this size can be squared."""
    return Term(stop_gradient(f.where((size > 0) & f.is_finite(size), size, 1).value))


def _under_root(x: Value) -> Value | None:
    """What `x` is the square root of, if it is a root, a modulus or a view of one."""
    node = x.node
    if node is None or not is_inexact(x.dtype):
        return None
    if node.op in (ops.sqrt, LENGTH):
        return node.inputs[0]
    if len(sides := _sides(x)) > 1:
        return _sum_of_squares(sides)
    if node.op is SLOPES_OF:
        return _under_root(node.inputs[1])
    moves = node.op in (ops.VIEW, ops.RESHAPE, ops.copy) or (
        node.op is ops.cast and kind(node.inputs[0].dtype) == "f"
    )
    if moves and (inner := _under_root(node.inputs[0])) is not None:
        return ops.emit(node.op, inner, **node.params)[0]
    return None


def _without_root(a: Value, b: Value) -> Value | None:
    """`a * b` in other terms, if it is `r * r` or `(c * r) * r` for a root `r`."""
    if a is b:
        return _under_root(a)
    for root, other in ((a, b), (b, a)):
        factors = node.inputs if (node := other.made_by(ops.mul)) else ()
        if root in factors and factors[0] is not factors[1] and (square := _under_root(root)):
            return ops.mul(factors[factors[0] is root], square)
    return None


def _even_series(op: Primitive, square: Term, far: Term) -> Term:
    """`cos` or `cosh` of a root. Near zero it is a series in what is rooted."""
    near, sign = (square >= 0) & (square < 0.25), -1 if op is ops.cos else 1
    series = [sign**k / math.factorial(2 * k) for k in reversed(range(10))]
    return f.where(near, f.polynomial(f.where(near, square, 0), series), far)


def _twin(node: Node, inputs: Sequence[Value], output: Value) -> Value | None:
    """The node's output, written without the roots that it squares."""
    if node.op is ops.mul:
        return _without_root(*inputs)
    if node.op is ops.power and kind(output.dtype) == "f" and (ops.uniform(inputs[1]) or 0) >= 2:
        return (square := _under_root(inputs[0])) and ops.power(square, ops.mul(inputs[1], 0.5))
    if node.op in (ops.cos, ops.cosh) and kind(output.dtype) == "f":
        square = _under_root(inputs[0])
        return square and _even_series(node.op, Term(square), Term(output)).value
    if node.op is ops.hypot and len(sides := _sides(output)) > 2:
        unit = unit_for(Term(output))
        return (unit * length(Term(_sum_of_squares(ops.div(x, unit.value) for x in sides)))).value
    return None


class _Smoother(Rewriter):
    def node(self, node: Node) -> Sequence[Value]:
        made = super().node(node)
        if node.op.elementwise and (twin := _twin(node, [self(x) for x in node.inputs], made[0])):
            return [with_slopes_of(Term(made[0]), Term(twin)).value]
        return made


def with_smooth_squares(block: Block) -> Block:
    """A private copy of a block, in which such a square has the derivatives of what was rooted."""
    return prune(_Smoother().block(block))
