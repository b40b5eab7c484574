"""Short chains of elementwise nodes that the math library does faster as one."""

from __future__ import annotations

from treadle.graph import ops
from treadle.graph.ir import Node, Value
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
