"""The square of a root is smooth at zero, where the chain rule would find `0 * inf`."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.graph import ops
from treadle.graph.dtypes import is_inexact, kind
from treadle.graph.formula import Term
from treadle.graph.ir import Block, Node, Value
from treadle.graph.rewrite import Rewriter, prune
from treadle.transforms.partials import LENGTH, with_slopes_of


def _under_root(x: Value) -> Value | None:
    """What `x` is the square root of, if it is a root, a modulus or a view of one."""
    node = x.node
    if node is None or not is_inexact(x.dtype):
        return None
    if node.op in (ops.sqrt, LENGTH):
        return node.inputs[0]
    if node.op is ops.hypot:
        return ops.add(*(ops.mul(side, side) for side in node.inputs))
    if node.op is ops.absolute and kind(node.inputs[0].dtype) == "c":
        return ops.add(*(ops.mul(*[part(node.inputs[0])] * 2) for part in (ops.real, ops.imag)))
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


class _Smoother(Rewriter):
    def node(self, node: Node) -> Sequence[Value]:
        made = super().node(node)
        if node.op is ops.mul and (twin := _without_root(*map(self, node.inputs))):
            return [with_slopes_of(Term(made[0]), Term(twin)).value]
        return made


def with_smooth_squares(block: Block) -> Block:
    """A private copy of a block, in which such a square has the derivatives of what was rooted."""
    return prune(_Smoother().block(block))
