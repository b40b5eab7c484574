"""Running a group of nodes one tile at a time, so that what passes between them stays in cache.

The result is the same kind of loop as a user's tile kernel, and is threaded like one. A group is
a row's reductions with their consumers (softmax, norms), or a product that is much larger than
what is made from it (attention). `channels.py` does the like for a whole loop.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from treadle.backends.cpu import tuning
from treadle.backends.cpu.passes.channels import find_channels, split_channels
from treadle.graph import cost, ops, sizes
from treadle.graph.analysis import blocks_of, overwritten, readers_in
from treadle.graph.build import at_source, building
from treadle.graph.ir import Block, Node, Value
from treadle.graph.rewrite import Rewriter
from treadle.graph.sizes import Size
from treadle.graph.slicing import Slicer, operand_axes
from treadle.graph.window import Window
from treadle.loops.ir import Machine


def _bytes(value: Value) -> int:
    return cost.elements(value, tuning.LONG_AXIS) * value.dtype.itemsize


def _first_axis(shape: sizes.Shape, limit: int) -> int | None:
    return next((axis for axis in range(limit) if shape[axis] != 1), None)


def _seed(node: Node, machine: Machine) -> tuple[int, int] | None:
    """If a group may start at this node: the axis of its output to tile, and the tile's size."""
    if node.op is ops.REDUCE and _bytes(node.inputs[0]) > machine.l2_bytes // 4:
        axis = _first_axis(node.output.shape, node.params["axes"][0])
        if (
            axis is not None
            and (length := cost.guess(node.output.shape[axis], tuning.LONG_AXIS)) > 1
        ):
            return axis, max(1, tuning.ROW_TILE_BYTES * length // _bytes(node.inputs[0]))
    if node.op is ops.MATMUL and _bytes(node.output) > machine.l2_bytes // 2:
        m, n = (cost.guess(size, tuning.LONG_AXIS) for size in node.output.shape[-2:])
        k = cost.guess(node.inputs[0].shape[-1], 64)
        axis = _first_axis(node.output.shape, node.output.rank - 1)
        base, window = ops.unview(node.inputs[1])
        if axis is not None and axis < node.output.rank - 2:
            shared = base.data is not None or axis in window.repeated_axes()
            return None if shared and base.rank <= 2 else (axis, 1)
        cached = k * n * node.output.dtype.itemsize <= machine.l2_bytes or base.data is None
        if axis is not None and m > 2 * tuning.PRODUCT_TILE_ROWS and min(m, n) >= 4 * k and cached:
            return axis, tuning.PRODUCT_TILE_ROWS
    return None


@dataclass(eq=False, repr=False)
class _Group:
    axes: dict[Value, int]  # The members' outputs, in order.
    outputs: list[Value]
    before: list[Node]  # The other nodes that it reaches past, by where they must now run.
    after: list[Node]
    tile: int


def _joining_axis(node: Node, axes: dict[Value, int], length: Size) -> int | None:
    if len(node.outputs) != 1 or node.op is ops.UPDATE:
        return None
    for axis, size in enumerate(node.output.shape):
        operands = operand_axes(node, axis) if size == length else None
        if operands is not None and all(axes.get(x, a) == a for x, a in zip(node.inputs, operands)):
            return axis
    return None


def _grow(
    nodes: list[Node], at: int, readers: dict[Value, list[Node | None]], machine: Machine
) -> tuple[_Group, int] | None:
    """The group that starts at `nodes[at]`, if it pays, and where the nodes after it resume."""
    first = nodes[at]
    if (seed := _seed(first, machine)) is None:
        return None
    axes, length = {first.output: seed[0]}, first.output.shape[seed[0]]
    others: list[tuple[int, Node, bool]] = []
    late: set[Value] = set()
    needed, ordered, end = set(first.reads()), False, at
    for position, node in enumerate(nodes[at + 1 : at + tuning.GROUP_REACH], start=at + 1):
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
    for node in reversed(nodes[max(at - tuning.GROUP_REACH, 0) : end]):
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
        for node in nodes[max(at - tuning.GROUP_REACH, 0) : end + 1]
        if node.outputs and node.outputs[0] in axes
    ]
    if first.op is ops.MATMUL:
        shrinks = len(members) > 1 and sum(map(_bytes, outputs)) < _bytes(first.output)
        pays = shrinks or sum(node.op is ops.MATMUL for node in members) > 1
    else:
        pays = any(
            2 * _bytes(node.output) >= _bytes(first.inputs[0])
            for node in members[members.index(first) + 1 :]
            if node.op is not ops.VIEW
        )
    if not pays or not outputs:
        return None
    rest = [(node, waits) for position, node, waits in others if position < end]
    before, after = ([node for node, waits in rest if waits == w] for w in (False, True))
    ordered_axes = {node.output: axes[node.output] for node in members}
    return _Group(ordered_axes, outputs, before, after, seed[1]), end + 1


def _has_weights(product: Node) -> bool:
    """Whether its right operand is one matrix for all, which small tiles would read too often."""
    base, _ = ops.unview(product.inputs[1])
    return base.rank <= 2 and (base.data is not None or product.output.rank > 2)


class _Tiler(Rewriter):
    def __init__(self, machine: Machine) -> None:
        super().__init__()
        self.machine = machine

    def inline(self, block: Block, arguments: Sequence[Value] = ()) -> list[Value]:
        self.replaced.update(zip(block.inputs, arguments, strict=True))
        nodes, readers, at = list(block.nodes), readers_in(block), 0
        while at < len(nodes):
            found = _grow(nodes, at, readers, self.machine)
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
        size = cost.even_tile(group.tile, total)

        def step(index: Size, wholes: list[Value]) -> list[Value]:
            start, length = index * size, sizes.minimum(size, total - index * size)
            slicer = Slicer(self, group.axes, start, length)
            with building() as one:
                slicer.run(members)
                one.results = [slicer(x) for x in group.outputs]
            # A tile of a product's rows already fits in cache. Any other may have more axes.
            is_final = group.tile == tuning.PRODUCT_TILE_ROWS
            pieces = (Rewriter() if is_final else _Tiler(self.machine)).inline(one)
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
        found = find_channels(node, self.machine) if node.op is ops.LOOP else None
        return super().node(node) if found is None else split_channels(found, self)


def tile(graph: Block, machine: Machine) -> Block:
    def has_work(block: Block) -> bool:
        loops = (node for node in block.nodes if node.op is ops.LOOP)
        seeded = any(_seed(node, machine) for node in block.nodes)
        return seeded or any(find_channels(loop, machine) for loop in loops)

    return _Tiler(machine).graph(graph) if any(map(has_work, blocks_of(graph))) else graph
