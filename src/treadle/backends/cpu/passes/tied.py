"""A table that is packed for a product is indexed there too, so that it need not be held twice.

A language model's embedding is often its last layer's matrix as well, and a fifth of its weights.
"""

from __future__ import annotations

from collections.abc import Sequence

from treadle.backends.cpu import constants
from treadle.graph import ops
from treadle.graph.build import key_by_address
from treadle.graph.ir import Block, Node, Value
from treadle.graph.rewrite import Rewriter

_LEAST_BYTES = 1 << 22  # A smaller table is better read by whole rows.

Tables = dict[Value, tuple[Value, bool]]  # Each one's panels, and whether they hold its transpose.


class _FromPanels(Rewriter):
    def __init__(self, tables: Tables) -> None:
        super().__init__()
        self.tables = tables

    def node(self, node: Node) -> Sequence[Value]:
        if node.op is not ops.GATHER or node.inputs[0] not in self.tables:
            return super().node(node)
        panels, is_turned = self.tables[node.inputs[0]]
        row, column = map(self, node.inputs[:0:-1] if is_turned else node.inputs[1:])
        width = panels.shape[-1]
        assert isinstance(width, int)
        panel, lane = (
            ops.shift_right(column, width.bit_length() - 1),
            ops.bit_and(column, width - 1),
        )
        return [ops.gather(panels, [panel, row, lane])]


def index_panels(graph: Block, packs: list[tuple[Value, int]]) -> Block:
    packed = {
        key_by_address(b.data.T if is_turned else b.data): (constants.pack(b, width), is_turned)
        for b, width in packs
        if b.data is not None and b.rank == 2 and b.data.nbytes >= _LEAST_BYTES
        for is_turned in (False, True)
    }
    read = [node.inputs[0] for node in graph.walk() if node.op is ops.GATHER] if packed else []
    keys = {x: key_by_address(x.data) for x in read if x.data is not None}
    tables = {x: packed[key] for x, key in keys.items() if key in packed}
    return _FromPanels(tables).graph(graph) if tables else graph
