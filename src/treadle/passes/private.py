"""Storing an array tile by tile, if it is written and read only a tile of channels at a time.

A gradient's tape is such an array. Stored by rows, each thread would have a part of every row, and
the processor's prefetching would keep taking lines from its neighbour.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from treadle.graph import cost, ops, sizes
from treadle.graph.analysis import blocks_of
from treadle.graph.ir import Block, Node, Value
from treadle.graph.rewrite import Rewriter
from treadle.graph.sizes import Shape
from treadle.graph.window import Window


class _Tiles(NamedTuple):
    axis: int
    size: int

    def shape(self, old: Shape) -> Shape:
        count = sizes.ceildiv(old[self.axis], self.size)
        return count, *old[: self.axis], self.size, *old[self.axis + 1 :]

    def holds(self, window: Window) -> bool:
        """Whether a window starts where a tile does, and stays in it."""
        start, (low, high) = window.starts[self.axis], window.span(self.axis)
        is_aligned = low == start == start // self.size * self.size
        return is_aligned and sizes.at_least(self.size - 1, high - start)

    def window(self, old: Window) -> Window:
        starts = [0 if k == self.axis else n for k, n in enumerate(old.starts)]
        steps = tuple((0, *step) for step in old.steps)
        return Window(old.shape, (old.starts[self.axis] // self.size, *starts), steps)


def _filled(graph: Block) -> Iterator[tuple[tuple[Value, ...], _Tiles]]:
    """Each new array that a loop fills with an inner loop's rows: its four values, in order."""
    for node in graph.walk():
        if node.op is not ops.LOOP or node.params["exits"]:
            continue
        body = node.blocks[0]
        for values in zip(node.inputs, body.inputs[1:], body.results, node.outputs):
            first, carry, write = *values[:2], values[2].made_by(ops.UPDATE)
            if not (first.made_by(ops.EMPTY) and write and write.inputs[1].made_by(ops.LOOP)):
                continue
            for axis, start in enumerate(write.params["window"].starts):
                size, _ = sizes.split(start, body.inputs[0])
                is_cut = axis and isinstance(size, int) and size > 1 and write.inputs[0] is carry
                if is_cut and (tiles := _Tiles(axis, cost.guess(size))).holds(
                    write.params["window"]
                ):
                    yield values, tiles


class _ByTiles(Rewriter):
    def __init__(self, arrays: dict[Value, _Tiles]) -> None:
        super().__init__()
        self.arrays = arrays

    def fresh(self, inputs: Sequence[Value]) -> list[Value]:
        copies = super().fresh(inputs)
        for old, new in zip(inputs, copies):
            new.shape = self.arrays[old].shape(new.shape) if old in self.arrays else new.shape
        return copies

    def node(self, node: Node) -> Sequence[Value]:
        if node.op is ops.EMPTY and (tiles := self.arrays.get(node.output)):
            return [ops.empty(tiles.shape(self.shape(node.output.shape)), node.output.dtype)]
        if node.op in (ops.VIEW, ops.UPDATE) and (tiles := self.arrays.get(node.inputs[0])):
            window, operands = tiles.window(self.params(node)["window"]), map(self, node.inputs)
            if node.op is ops.VIEW:
                return [ops.view(next(operands), window)]
            return [ops.update(next(operands), next(operands), window, node.params["how"])]
        return super().node(node)


def store_by_tiles(graph: Block) -> Block:
    if not (found := list(_filled(graph))):
        return graph
    readers: dict[Value, list[Node | None]] = defaultdict(list)
    for block in blocks_of(graph):
        for node, values in [*((x, x.inputs) for x in block.nodes), (None, block.results)]:
            for x in values:
                readers[x].append(node)
    arrays: dict[Value, _Tiles] = {}
    for (*before, last), tiles in found:
        views = [x.params["window"] if x and x.op is ops.VIEW else None for x in readers[last]]
        if all(len(readers[x]) == 1 for x in before) and all(w and tiles.holds(w) for w in views):
            arrays |= dict.fromkeys((*before, last), tiles)
    return _ByTiles(arrays).graph(graph) if arrays else graph
