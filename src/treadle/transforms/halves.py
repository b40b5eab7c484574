"""The backward half of reverse mode as a graph of its own, for callers that run it later."""

from __future__ import annotations

from treadle.graph import ops
from treadle.graph.analysis import is_widened
from treadle.graph.ir import Block, Node, Value, values_in
from treadle.transforms.editing import Copier

_FREE = (ops.VIEW, ops.RESHAPE, ops.SIZE, ops.IOTA, ops.EMPTY)  # Cheaper to redo than to save.


def _is_redone(node: Node, x: Value) -> bool:
    """Small weights are widened again too, since products read them as they are stored."""
    return is_widened(x) or (node.op in _FREE and bool(x.shape or node.op is ops.SIZE))


def standing_alone(backward: Block) -> tuple[Block, list[Value]]:
    """A block that captures forward values as a graph, and the residuals that it must be given.

    The graph takes those residuals, sizes first, and then the block's own inputs.
    """
    residuals: set[Value] = set()
    redone: set[Node] = set()
    stack = backward.captures()
    while stack:
        x = stack.pop()
        if x.data is not None or x in residuals or x.node in redone:
            continue
        if x.node is not None and _is_redone(x.node, x):
            redone.add(x.node)
            stack += x.node.reads()
        else:
            residuals.add(x)
            stack += values_in([*x.shape, x.low or 0, x.high or 0])
    ordered = sorted(residuals, key=lambda x: (bool(x.shape), x.key))
    nodes = sorted(redone, key=lambda node: node.output.key) + backward.nodes
    return Copier().graph(Block(ordered + backward.inputs, nodes, backward.results)), ordered
