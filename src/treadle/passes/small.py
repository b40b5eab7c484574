"""Large arrays of small elements stay as they are stored, if products and gathers read them.

Widening such a constant is not folded when it is traced, since nothing then knows what will read
it. This pass folds those that anything else reads, and has gathers widen only what they take.
"""

from __future__ import annotations

from collections.abc import Sequence

from treadle.graph import ops, quantized
from treadle.graph.analysis import blocks_of, is_widened
from treadle.graph.dtypes import FLOAT32
from treadle.graph.ir import Block, Node, Value
from treadle.graph.quantized import DEQUANTIZE, Format
from treadle.graph.rewrite import Expander, Rewriter
from treadle.graph.window import Window


def _is_constant(x: Value) -> bool:
    base = ops.unview(x)[0]
    cast = base.made_by(ops.cast)
    return (cast.inputs[0] if cast else base).data is not None


def _read_otherwise(graph: Block, products: bool) -> set[Value]:
    read = [x for block in blocks_of(graph) for x in block.results]
    for node in graph.walk():
        is_product = products and node.op is ops.MATMUL and node.output.dtype == FLOAT32
        is_product = is_product and not all(map(_is_constant, node.inputs))  # That is folded too.
        if not (is_product or (node.op is ops.VIEW and node.output.shape)):
            read += node.inputs[node.op is ops.GATHER :]
    return {ops.unview(x)[0] for x in read}


class _Small(Rewriter):
    def __init__(self, folded: set[Value]) -> None:
        super().__init__()
        self.folded = folded

    def node(self, node: Node) -> Sequence[Value]:
        if node.op is ops.cast and node.output in self.folded:
            if (array := ops.known(self(node.inputs[0]))) is not None:
                return [ops.constant(array.astype(node.output.dtype))]
        elif node.op is ops.GATHER:
            (table, window), indices = ops.unview(self(node.inputs[0])), node.inputs[1:]
            if is_widened(table):
                return [_gathered(table, window, list(map(self, indices)))]
        elif node.op is ops.VIEW and node.output.rank < 2 and node.inputs[0].made_by(DEQUANTIZE):
            window, shape = self.params(node)["window"], self.shape(node.output.shape)
            return [_gathered(self(node.inputs[0]), window, [ops.iota(shape)] if shape else [])]
        return super().node(node)


class _Decoder(Expander):
    def keeps(self, node: Node) -> bool:
        return False


def _gathered(table: Value, window: Window, indices: list[Value]) -> Value:
    """Some elements of a view of a widened table."""
    assert table.node is not None
    stored = table.node.inputs[0]
    if table.node.op is ops.cast:
        return ops.cast(ops.gather(ops.view(stored, window), indices), dtype=table.dtype)
    places = []
    for axis, start in enumerate(window.starts):
        place = ops.size_value(start)
        for index, step in zip(indices, window.steps):
            place = ops.add(place, ops.mul(index, ops.size_value(step[axis])))
        places.append(place if indices else ops.broadcast(place, [1]))
    taken = quantized.gather(stored, Format(**table.node.params), places)
    return taken if indices else ops.pick(taken, 0, 0)


def keep_small(graph: Block, products: bool = True) -> Block:
    """`products` says whether the back end's own read what is stored. Gathers always do."""
    widened = {x for node in graph.walk() for x in node.outputs if is_widened(x)}
    if not widened:
        return graph
    graph = _Small(widened & _read_otherwise(graph, products)).graph(graph)
    return graph if products else _Decoder().graph(graph)
