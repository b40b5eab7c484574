"""Short chains of nodes that have a faster spelling on the machine."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.graph import ops, sizes
from treadle.graph.dtypes import INT32, INT64
from treadle.graph.ir import Block, Node, Value
from treadle.graph.rewrite import Rewriter
from treadle.graph.window import Window


def _operand(value: Value, op: ops.Elementwise) -> Value | None:
    node = value.made_by(op)
    return node.inputs[0] if node else None


def _is_never_positive(x: Value) -> bool:
    """Whether `x` is `-abs(y)`, or `y` less its own maximum along some axes."""
    if (negated := _operand(x, ops.neg)) is not None:
        return negated.made_by(ops.absolute) is not None
    difference = x.made_by(ops.sub)
    if difference is None:
        return False
    top, window = ops.unview(difference.inputs[1])
    found = top.made_by(ops.REDUCE)
    if not found or found.params["how"] != "maximum" or found.inputs[0] is not difference.inputs[0]:
        return False
    kept = iter(range(top.rank))
    axes = [None if k in found.params["axes"] else next(kept) for k in range(x.rank)]
    return window == Window.arrange(top.rank, axes, x.shape)


def _sigmoid_of(node: Node) -> Value | None:
    total = node.inputs[1].made_by(ops.add)
    if ops.uniform(node.inputs[0]) == 1 and total is not None:
        for one, other in (total.inputs, total.inputs[::-1]):
            power = _operand(other, ops.exp)
            if ops.uniform(one) == 1 and power is not None:
                return _operand(power, ops.neg)
    return None


def recognise(node: Node) -> tuple[str, tuple[Value, ...]]:
    """The operation that computes an elementwise node, and its operands."""
    if node.op is ops.exp and _is_never_positive(node.inputs[0]):
        return "exp_nonpositive", node.inputs
    if node.op is ops.div and (x := _sigmoid_of(node)) is not None:
        return "sigmoid", (x,)
    return node.op.name, node.inputs


def _chosen_positions(node: Node) -> Node | None:
    """The `select` of positions under the reduction that ends an argmax, if they fit in int32."""
    choice = node.inputs[0].made_by(ops.select) if node.op is ops.REDUCE else None
    if choice is None or choice.output.dtype != INT64 or node.params["how"] != "minimum":
        return None
    positions, _ = ops.unview(choice.inputs[1])
    fits = positions.made_by(ops.IOTA) and sizes.at_least(2**31, positions.shape[0])
    is_full = sizes.at_least(sizes.product(choice.output.shape), 1)
    other = ops.uniform(choice.inputs[2])
    return choice if fits and is_full and other is not None and 0 <= other < 2**31 else None


class _Narrower(Rewriter):
    def node(self, node: Node) -> Sequence[Value]:
        if (choice := _chosen_positions(node)) is None:
            return super().node(node)
        found, *options = map(self, choice.inputs)
        narrow = ops.select(found, *(ops.cast(x, dtype=INT32) for x in options))
        return [ops.cast(ops.reduce(narrow, "minimum", node.params["axes"]), dtype=INT64)]


def narrow_positions(graph: Block) -> Block:
    """Twice as many int32s fit in a vector, and AVX2 has no minimum of int64s."""
    return _Narrower().graph(graph) if any(map(_chosen_positions, graph.walk())) else graph
