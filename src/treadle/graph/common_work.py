"""Work that every branch of a `cond` does alike, which is then done once, ahead of it.

`f(x) if forwards else -f(x)` is traced as two copies of `f`. Left so, both would be compiled, and a
gradient would keep the values of each.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from treadle.graph import ops
from treadle.graph.ir import Block, Node, Value
from treadle.graph.rewrite import Rewriter

_WRITES = (ops.EMPTY, ops.UPDATE, ops.SCATTER)  # Ahead of a branch, these might have to copy.
_WORTH_IT = (ops.MATMUL, ops.REDUCE)


def _numbered(branch: Block, numbers: dict[Any, int]) -> dict[int, Node]:
    """The nodes that run before anything can fail, by a number for what they compute."""
    found, names = {}, dict[Value, Any]()
    for node in itertools.takewhile(lambda node: not node.effect, branch.nodes):
        if not node.blocks and node.op not in _WRITES:
            key = node.op, *(names.get(x, x) for x in node.inputs), *node.params.items()
            found[number := numbers.setdefault(key, len(numbers))] = node
            names.update((x, (number, k)) for k, x in enumerate(node.outputs))
    return found


def _common(branches: Sequence[Block]) -> list[Node]:
    if not all(any(node.op in _WORTH_IT for node in branch.nodes) for branch in branches):
        return []
    numbers: dict[Any, int] = {}
    first, *others = (_numbered(branch, numbers) for branch in branches)
    nodes = [node for number, node in first.items() if all(number in x for x in others)]
    return nodes if any(node.op in _WORTH_IT for node in nodes) else []


class CommonWork(Rewriter):
    def node(self, node: Node) -> Sequence[Value]:
        if node.op is ops.COND:
            self.run(_common(node.blocks))  # The branches' own copies then find these.
        return super().node(node)
