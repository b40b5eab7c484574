"""Running a group of nodes one tile at a time, so that what passes between them stays in cache.

The result is the same kind of loop as a user's tile kernel, and is threaded like one. A group is
a row's reductions with their consumers (softmax, norms), or a product that is much larger than
what is made from it (attention). `channels.py` does the like for a whole loop.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from treadle.graph import cost, ops, sizes
from treadle.graph.analysis import blocks_of, overwritten, readers_in
from treadle.graph.build import at_source, building
from treadle.graph.ir import Block, Node, Value
from treadle.graph.rewrite import Rewriter
from treadle.graph.sizes import Size
from treadle.graph.slicing import Slicer, operand_axes
from treadle.graph.window import Window
from treadle.passes.channels import Channels, bytes_of, split_channels

_REACH = 120  # How many nodes after its first a group may extend.


def first_axis(shape: sizes.Shape, limit: int) -> int | None:
    return next((axis for axis in range(limit) if shape[axis] != 1), None)


class Seed(NamedTuple):
    """How to tile a group that starts at some node."""

    axis: int  # Of the node's output.
    tile: int
    is_final: bool = False  # Whether a tile is not to be cut again, along another axis.


class Policy(Protocol):
    """What a target wants tiled."""

    def seed(self, node: Node) -> Seed | None: ...

    def channels(self, loop: Node) -> tuple[Channels, int] | None:
        """The channels to split a loop into, and how many make a tile."""


@dataclass(eq=False, repr=False)
class _Group:
    axes: dict[Value, int]  # The members' outputs, in order.
    outputs: list[Value]
    before: list[Node]  # The other nodes that it reaches past, by where they must now run.
    after: list[Node]
    seed: Seed


def _joining_axis(node: Node, axes: dict[Value, int], length: Size) -> int | None:
    if len(node.outputs) != 1 or node.op is ops.UPDATE:
        return None
    for axis, size in enumerate(node.output.shape):
        operands = operand_axes(node, axis) if size == length else None
        if operands is not None and all(axes.get(x, a) == a for x, a in zip(node.inputs, operands)):
            return axis
    return None


def _grow(
    nodes: list[Node], at: int, readers: dict[Value, list[Node | None]], policy: Policy
) -> tuple[_Group, int] | None:
    """The group that starts at `nodes[at]`, if it pays, and where the nodes after it resume."""
    first = nodes[at]
    if (seed := policy.seed(first)) is None:
        return None
    axes, length = {first.output: seed.axis}, first.output.shape[seed.axis]
    others: list[tuple[int, Node, bool]] = []
    late: set[Value] = set()
    needed, ordered, end = set(first.reads()), False, at
    for position, node in enumerate(nodes[at + 1 : at + _REACH], start=at + 1):
        reads = node.reads()
        depends, waits = not axes.keys().isdisjoint(reads), not late.isdisjoint(reads)
        axis = _joining_axis(node, axes, length) if depends and not waits else None
        if node.op is ops.MATMUL and (first.op is not ops.MATMUL or _has_weights(node)):
            axis = None
        if axis is not None:
            axes[node.output], end = axis, position
        else:
            waits = waits or depends or (ordered and bool(node.effect))
            waits = waits or not needed.isdisjoint(overwritten(node))
            others.append((position, node, waits))
            late.update(node.outputs if waits else ())
            ordered = ordered or (waits and bool(node.effect))
        if axis is not None or waits:
            needed.update(ops.unview(x)[0] for x in reads)

    def is_inside(value: Value) -> bool:
        return all(r is not None and r.outputs and r.outputs[0] in axes for r in readers[value])

    # Elementwise work that only the group uses joins it too.
    for node in reversed(nodes[max(at - _REACH, 0) : end]):
        if node.op.elementwise and node.output not in axes and is_inside(node.output):
            uses = {
                axis
                for reader in readers[node.output]
                if reader is not None
                for x, axis in zip(reader.inputs, operand_axes(reader, axes[reader.output]) or ())
                if x is node.output
            }
            if len(uses) == 1 and (axis := uses.pop()) is not None and node.output not in late:
                axes[node.output] = axis
    outputs = list({ops.unview(x)[0]: None for x in axes if not is_inside(x)})
    members = [
        node
        for node in nodes[max(at - _REACH, 0) : end + 1]
        if node.outputs and node.outputs[0] in axes
    ]
    if first.op is ops.MATMUL:
        shrinks = len(members) > 1 and sum(map(bytes_of, outputs)) < bytes_of(first.output)
        pays = shrinks or sum(node.op is ops.MATMUL for node in members) > 1
    else:
        pays = any(
            2 * bytes_of(node.output) >= bytes_of(first.inputs[0])
            for node in members[members.index(first) + 1 :]
            if node.op is not ops.VIEW
        )
    if not pays or not outputs:
        return None
    rest = [(node, waits) for position, node, waits in others if position < end]
    before, after = ([node for node, waits in rest if waits == w] for w in (False, True))
    ordered_axes = {node.output: axes[node.output] for node in members}
    return _Group(ordered_axes, outputs, before, after, seed), end + 1


def _has_weights(product: Node) -> bool:
    """Whether its right operand is one matrix for all, which small tiles would read too often."""
    base, _ = ops.unview(product.inputs[1])
    return base.rank <= 2 and (base.data is not None or product.output.rank > 2)


class _Tiler(Rewriter):
    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy = policy

    def inline(self, block: Block, arguments: Sequence[Value] = ()) -> list[Value]:
        self.replaced.update(zip(block.inputs, arguments, strict=True))
        nodes, readers, at = list(block.nodes), readers_in(block), 0
        while at < len(nodes):
            found = _grow(nodes, at, readers, self.policy)
            if found is None:
                self.run(nodes[at : (at := at + 1)])
                continue
            group, end = found
            self.run(group.before)
            with at_source(nodes[at].source):
                self._group(group)
            # What it has been moved past starts afresh, and nothing can join it any more.
            nodes, at = group.after + nodes[end:], 0
        return [self(x) for x in block.results]

    def _group(self, group: _Group) -> None:
        members = [value.node for value in group.axes if value.node is not None]

        axes = [group.axes[x] for x in group.outputs]
        total = self.size(group.outputs[0].shape[axes[0]])
        size = cost.even_tile(group.seed.tile, total)

        def step(index: Size, wholes: list[Value]) -> list[Value]:
            start, length = index * size, sizes.minimum(size, total - index * size)
            slicer = Slicer(self, group.axes, start, length)
            with building() as one:
                slicer.run(members)
                one.results = [slicer(x) for x in group.outputs]
            pieces = (Rewriter() if group.seed.is_final else _Tiler(self.policy)).inline(one)
            return [
                ops.update(whole, piece, Window.whole(whole.shape).slice(axis, start, length))
                for whole, piece, axis in zip(wholes, pieces, axes)
            ]

        empties = [ops.empty(self.shape(x.shape), x.dtype) for x in group.outputs]
        self.replaced.update(
            zip(group.outputs, ops.loop(sizes.ceildiv(total, size), empties, step))
        )
        self.run(n for n in members if n.op is ops.VIEW and n.inputs[0] in group.outputs)

    def node(self, node: Node) -> Sequence[Value]:
        found = self.policy.channels(node) if node.op is ops.LOOP else None
        return super().node(node) if found is None else split_channels(*found, self)


def tile(graph: Block, policy: Policy) -> Block:
    def has_work(block: Block) -> bool:
        loops = (node for node in block.nodes if node.op is ops.LOOP)
        seeded = any(policy.seed(node) for node in block.nodes)
        return seeded or any(policy.channels(loop) for loop in loops)

    return _Tiler(policy).graph(graph) if any(map(has_work, blocks_of(graph))) else graph
