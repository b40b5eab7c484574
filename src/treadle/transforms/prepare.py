"""Reshaping a private graph so that its reverse is cheap. Nodes are replaced; values stay."""

from __future__ import annotations

from collections.abc import Container, Sequence

from treadle.graph import ops, sizes
from treadle.graph.dtypes import FLOAT64, INT64
from treadle.graph.ir import Block, Effect, Node, Value
from treadle.graph.sizes import Size
from treadle.graph.window import Window
from treadle.transforms.custom import READ
from treadle.transforms.editing import Copier, extended, varying_places
from treadle.transforms.windows import compact


def is_replayable(node: Node) -> bool:
    """Whether the node, less its hooks, can run again without drawing or calling Python."""
    nodes = [node, *(inner for block in node.blocks for inner in block.walk())]
    return not any(n.op in (ops.CALLBACK, ops.DRAW) and n.outputs for n in nodes)


def needs_chunks(node: Node) -> bool:
    if node.op is not ops.LOOP or not node.params["hints"].checkpoint:
        return False
    return not node.params["exits"] and is_replayable(node)


class Preparer(Copier):
    """Marks the reads of buffers, and cuts checkpointed loops into chunks."""

    def __init__(self, buffers: Container[Value], active: set[Value]) -> None:
        super().__init__()
        self.buffers, self.active = buffers, active

    def node(self, node: Node) -> Sequence[Value]:
        if node.op is ops.VIEW and node.inputs[0] in self.buffers:
            window = node.params["window"].map(self.size)
            once, axes = compact(window)
            read = ops.view(self(node.inputs[0]), once)
            read = ops.emit(READ, read)[0] if read.shape else read
            return [ops.broadcast(read, window.shape, axes)]
        if needs_chunks(node) and not self.active.isdisjoint(node.outputs):
            return self.chunked(node)
        return super().node(node)

    def chunked(self, node: Node) -> list[Value]:
        """A loop of about sqrt(count) trips, which keeps the hint, around one of as many."""
        body, reverse, hints = node.blocks[0], node.params["reverse"], node.params["hints"]
        count, carried = self.size(node.params["count"]), len(node.inputs)
        root = ops.ceil(ops.sqrt(ops.cast(ops.size_value(count), dtype=FLOAT64)))
        # These are values, not sizes: nothing is proved about them, and trying to would be slow.
        length = ops.maximum(ops.cast(root, dtype=INT64), 1)
        chunks = ops.floordiv(ops.add(ops.size_value(count - 1), length), length)
        varying = varying_places(body)

        def chunk(index: Size, state: list[Value]) -> list[Value]:
            start = ops.as_size(ops.mul(ops.size_value(index), length))
            trips = sizes.positive(ops.as_size(ops.minimum(length, ops.size_value(count - start))))
            outputs = ops.loop(
                trips,
                state[:carried],
                lambda i, carries: self.inline(body, [ops.size_value(start + i), *carries]),
                reverse=reverse,
                varying=varying,
                hints=hints._replace(checkpoint=False),
            )
            return outputs[:carried] + [
                ops.update(stack, ys, Window.whole(stack.shape).slice(0, start, trips))
                for stack, ys in zip(state[carried:], outputs[carried:])
            ]

        init = [self(x) for x in node.inputs]
        init += [ops.empty((count, *self.shape(y.shape)), y.dtype) for y in body.results[carried:]]
        outer = ops.Hints(checkpoint=True)
        return ops.loop(
            ops.as_size(chunks), init, chunk, reverse=reverse, varying=varying, hints=outer
        )


def tidied(block: Block) -> Block:
    """The block with loop invariants moved out, and with every bounds check made to run.

    The cotangent of an invariant is then summed over the trips before it goes on, once. And the
    reverse pass can rely on a check even if nothing needs the value that was read under it.
    """
    nodes: list[Node] = []
    for node in block.nodes:
        if node.op is ops.REQUIRE:
            node = Node(ops.CHECK, node.inputs, node.params, node.outputs, node.source)
            node.output.node = node
        elif node.op is ops.COND:
            node = extended(node, node.inputs, branches=tuple(map(tidied, node.blocks)))
        elif node.op is ops.LOOP:
            body = tidied(node.blocks[0])
            local, staying = set(body.inputs), []
            for inner in body.nodes:
                movable = inner.effect == Effect.NONE and not inner.blocks
                if movable and inner.op is not ops.EMPTY and local.isdisjoint(inner.reads()):
                    nodes.append(inner)
                else:
                    staying.append(inner)
                    local.update(inner.outputs)
            node = extended(node, node.inputs, body=Block(body.inputs, staying, body.results))
        nodes.append(node)
    return Block(block.inputs, nodes, block.results)
