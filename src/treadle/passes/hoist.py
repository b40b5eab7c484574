"""Moving work that is the same on every trip out of its loop."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from treadle.graph import ops, sizes
from treadle.graph.build import emit, open_blocks
from treadle.graph.ir import Block, Node, Value
from treadle.graph.rewrite import Rewriter


def is_safe_anywhere(node: Node) -> bool:
    """Whether a node ends and stays in bounds, even where the loop would not have run."""
    if node.op in (ops.GATHER, ops.SCATTER, ops.LAPACK) or node.blocks:
        return False
    if node.op not in (ops.VIEW, ops.UPDATE):
        return True
    spans = zip(map(node.params["window"].span, range(node.inputs[0].rank)), node.inputs[0].shape)
    return all(sizes.at_least(low, 0) and sizes.at_least(n - 1, high) for (low, high), n in spans)


def invariants(body: Block, surely_runs: bool) -> list[Node]:
    changing, found = set(body.inputs), []
    for node in body.nodes:
        movable = not node.effect and changing.isdisjoint(node.reads())
        if movable and (surely_runs or is_safe_anywhere(node)):
            found.append(node)
        else:
            changing.update(node.outputs)
    return found


def _surely_runs(params: dict[str, Any]) -> bool:
    return not params["exits"] and sizes.at_least(params["count"], 1)


class _Hoister(Rewriter):
    def node(self, node: Node) -> Sequence[Value]:
        if node.op is not ops.LOOP:
            return super().node(node)
        params = self.params(node)
        body = params["body"]
        moved = invariants(body, _surely_runs(params))
        open_blocks()[-1].nodes += moved
        gone = set(moved)
        body.nodes = [inner for inner in body.nodes if inner not in gone]
        return emit(ops.LOOP, *map(self, node.inputs), **params)


def hoist(graph: Block) -> Block:
    loops = [node for node in graph.walk() if node.op is ops.LOOP]
    if not any(invariants(loop.blocks[0], _surely_runs(loop.params)) for loop in loops):
        return graph
    return _Hoister().graph(graph)
