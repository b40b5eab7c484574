"""Planning a batch: which values differ between rows, and which nodes must run row by row."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from treadle.graph import ops
from treadle.graph.ir import Block, Node, Value, values_in
from treadle.transforms.custom import CUSTOM_VJP, WITH_PULLBACK
from treadle.transforms.editing import defined_in, expanded, mentions
from treadle.transforms.flow import Edge, passing, reach
from treadle.transforms.rules import TAKE_LEADING_AXES

# Besides the elementwise ones, the primitives that `lanes` and `batching` know themselves.
BUILT_IN = {
    ops.SIZE, ops.IOTA, ops.EMPTY, ops.VIEW, ops.RESHAPE, ops.CONCAT, ops.REDUCE, ops.MATMUL,
    ops.UPDATE, ops.GATHER, ops.SCATTER, ops.LOOP, ops.COND, ops.CHECK, ops.REQUIRE, CUSTOM_VJP,
    WITH_PULLBACK,
}  # fmt: skip


def has_batch_rule(node: Node) -> bool:
    return node.op.elementwise or node.op in BUILT_IN or node.op in TAKE_LEADING_AXES


def _nodes(block: Block) -> Iterator[Node]:
    for node in block.nodes:
        yield node
        if node.op in BUILT_IN:
            for inner in node.blocks:
                yield from _nodes(inner)


class Plan:
    """The plan for a private copy of a block, whose inputs at the positions `mapped` are batched.

    A size that differs between rows has no place in one array. The stretch of nodes from such a
    value to its last use runs in a loop over the rows, as does a node that cannot be batched. The
    exception is the stacked output of a loop that rows leave at different trips: if it is only
    indexed, as a gradient's tape is, it is `padded` to the longest.
    """

    def __init__(self, block: Block, mapped: Sequence[int]) -> None:
        self.by_rows: set[Node] = set()
        self.block = expanded(block)
        while True:
            self.edges = [edge for node in _nodes(self.block) for edge in self._edges(node)]
            self.batched = reach((self.block.inputs[k] for k in mapped), self.edges)
            nodes = [node for node in _nodes(self.block) if self.touches(node)]
            lacking = {node for node in nodes if node.op.expand and not has_batch_rule(node)}
            if not lacking:
                break
            self.block = expanded(self.block, lacking)
        self.padded = self._only_indexed()
        while True:
            before = len(self.by_rows)
            self._find_rows(self.block)
            if len(self.by_rows) == before:
                break
            outputs = {x for node in self.by_rows for x in node.outputs}
            self.padded -= outputs
            self.batched = reach(self.batched | outputs, self.edges)

    def touches(self, node: Node) -> bool:
        return not self.batched.isdisjoint(node.reads())

    def is_ragged(self, x: Value) -> bool:
        return mentions(x.shape[x in self.padded :], self.batched)

    def diverges(self, node: Node) -> bool:
        """Whether rows may take different branches of this node, or different numbers of trips."""
        return not self.batched.isdisjoint(_deciders(node))

    def origin(self, block: Block, x: Value) -> Value | None:
        """The input or captured value of which `x` is a later version, written only in place.

        Rows that are masked off leave all such versions alike.
        """
        local = defined_in(block)
        while x in local and (node := x.node) is not None:
            k = node.outputs.index(x)
            found: Value | None = None
            if node.op in (ops.UPDATE, ops.SCATTER):
                found = node.inputs[0]
            elif node.op is ops.COND:
                found = self.common_origin(node, k)
            elif node.op is ops.LOOP and k < len(node.inputs) and self.is_in_place(node, k):
                found = node.inputs[k]
            if found is None or node in self.by_rows:
                return None
            x = found
        return x if x.shape else None

    def common_origin(self, cond: Node, k: int) -> Value | None:
        first, *others = (self.origin(branch, branch.results[k]) for branch in cond.blocks)
        return first if all(other is first for other in others) else None

    def is_in_place(self, loop: Node, k: int) -> bool:
        body = loop.blocks[0]
        return self.origin(body, body.results[k]) is body.inputs[1 + k]

    def _edges(self, node: Node) -> Iterator[Edge]:
        inputs = [x for block in node.blocks for x in block.inputs]
        if node.op in (ops.LOOP, ops.COND):
            yield from passing(node)
            # Rows go in step, so a carry such as a counter is the same for all that still run.
            apart = node.outputs[: len(node.inputs)] if node.op is ops.LOOP else node.outputs
            if node.op is ops.LOOP:
                late = node.params["reverse"]  # Rows then start at different trips.
                apart += [x for k, x in enumerate(inputs[1:]) if late or self.is_in_place(node, k)]
                apart += node.outputs[-1:] * node.params["exits"]
            yield from ((x, y) for x in _deciders(node) for y in apart)
            yield from ((n, x) for x in inputs + node.outputs for n in values_in(x.shape))
        elif node.op not in (ops.CHECK, ops.REQUIRE):
            yield from ((x, y) for x in node.reads() for y in node.outputs + inputs)

    def _only_indexed(self) -> set[Value]:
        stacks, used = set(), set(self.block.results)
        for node in _nodes(self.block):
            if node.op is ops.LOOP and self.diverges(node):
                stacks.update(ops.loop_outputs(node)[1])
            used.update(node.inputs[node.op in (ops.VIEW, ops.GATHER) :])
            used.update(x for block in node.blocks for x in block.results)
        return stacks - used

    def _fits(self, node: Node) -> bool:
        if not has_batch_rule(node) or (node.op is ops.LOOP and node.params["hints"].scalar):
            return False
        if node.op not in BUILT_IN and not self.batched.isdisjoint(
            {*node.reads()} - {*node.inputs}
        ):
            return False
        inner = (x for block in node.blocks for x in block.inputs + block.results)
        return not any(map(self.is_ragged, (*node.reads(), *node.outputs, *inner)))

    def _find_rows(self, block: Block) -> None:
        last = {x: k for k, node in enumerate(block.nodes) for x in node.reads()}
        until = -1
        for k, node in enumerate(block.nodes):
            if not self.touches(node):
                continue
            if k <= until or node in self.by_rows or not self._fits(node):
                self.by_rows.add(node)
                ragged = (x for x in node.outputs if mentions(x.shape, self.batched))
                until = max([until, *(last.get(x, k) for x in ragged)])
            else:
                for inner in node.blocks:
                    self._find_rows(inner)

    def stretches(self, nodes: Iterable[Node]) -> Iterator[list[Node]]:
        """The nodes in the order to emit them: alone, or in groups that run row by row.

        A node that all rows share goes ahead of the group that it interrupts.
        """
        group: list[Node] = []
        for node in nodes:
            if node in self.by_rows:
                group.append(node)
                continue
            if group and (self.touches(node) or not any(self._is_open(n) for n in group)):
                yield group
                group = []
            yield [node]
        if group:
            yield group

    def _is_open(self, node: Node) -> bool:
        return any(map(self.is_ragged, node.outputs))


def _deciders(node: Node) -> list[Value]:
    """The values that choose a branch or end a loop."""
    if node.op is ops.COND:
        return list(node.inputs)
    return values_in([node.params["count"]]) + node.blocks[0].inputs[1 : 1 + node.params["exits"]]
