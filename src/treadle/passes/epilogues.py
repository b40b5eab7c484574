"""Doing elementwise work on a product's result before it is reshaped, so that the two can fuse.

A convolution or a projection onto heads splits an axis of its product. What follows is the same
on the unsplit array, if its other operands can be seen that way too.
"""

from __future__ import annotations

from collections.abc import Sequence

from treadle.graph import ops
from treadle.graph.build import emit
from treadle.graph.ir import Block, Node, Value
from treadle.graph.rewrite import Rewriter
from treadle.graph.sizes import Shape
from treadle.graph.window import Window, restrided


def _seen_as(x: Value, shape: Shape) -> Value | None:
    """`x` in another shape, if that takes no copy."""
    base, window = ops.unview(x)
    if base is x or ops.unsplit(x) is not None:
        is_fusable = base.node is not None and base.node.op.elementwise and base.shape != shape
        return None if is_fusable else ops.reshape(base, shape)
    columns = []
    for axis in range(base.rank):
        steps = restrided(x.shape, tuple(step[axis] for step in window.steps), shape)
        if steps is None:
            return None
        columns.append(steps)
    merged = tuple(tuple(column[k] for column in columns) for k in range(len(shape)))
    return ops.view(base, Window(shape, window.starts, merged))


class _Epilogues(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.moved: set[Value] = set()

    def node(self, node: Node) -> Sequence[Value]:
        inputs = [self(x) for x in node.inputs] if node.op.elementwise else []
        for base in map(ops.unsplit, inputs):
            if base is not None and (base.made_by(ops.MATMUL) or base in self.moved):
                flat = [x for x in (_seen_as(x, base.shape) for x in inputs) if x is not None]
                if len(flat) == len(inputs):
                    self.moved.add(result := emit(node.op, *flat, **node.params)[0])
                    return [ops.reshape(result, inputs[0].shape)]
        return super().node(node)


def fuse_epilogues(graph: Block) -> Block:
    operands = (x for node in graph.walk() if node.op.elementwise for x in node.inputs)
    views = (x for x in operands if x.shape and ops.unview(x)[0].made_by(ops.MATMUL))
    return _Epilogues().graph(graph) if any(map(ops.unsplit, views)) else graph
