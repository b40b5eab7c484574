"""Two thin products with one large matrix, as in `a.T @ f(a @ v)`, in one pass over memory.

One sums along the matrix's rows and the other down its columns, so both can be done for a few rows
at a time, while those are cached. Each span of rows has sums of its own, so threads can share them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from treadle.backends.cpu import tuning
from treadle.graph import cost, ops, sizes
from treadle.graph.analysis import blocks_of, is_widened, readers_in
from treadle.graph.build import at_source
from treadle.graph.ir import Block, Node, Value
from treadle.graph.rewrite import Rewriter
from treadle.graph.sizes import Size
from treadle.graph.slicing import Slicer, operand_axes
from treadle.graph.window import Window
from treadle.loops.ir import Machine


class _Thin(NamedTuple):
    """A product of a large matrix and a few vectors."""

    node: Node
    matrix: tuple[Value, Window]  # With dense rows.
    side: int  # Which operand that is.
    sums_rows: bool  # Whether it adds the rows up, instead of summing along each.


class _Pair(NamedTuple):
    axes: dict[Value, int]  # The product along the rows, and what leads from it to the other.
    summing: _Thin
    before: list[Node]  # The other nodes between the two, by where they must now run.
    after: list[Node]


def _thin(node: Node, machine: Machine) -> _Thin | None:
    if node.op is not ops.MATMUL or node.output.rank != 2 or node.output.dtype.kind != "f":
        return None
    for side in (0, 1):
        base, window = ops.unview(node.inputs[side])
        size = cost.elements(node.inputs[side]) * base.dtype.itemsize
        is_thin = sizes.at_least(tuning.THIN_VECTORS, node.output.shape[1 - side])
        if not is_thin or size <= 2 * machine.cores * machine.l2_bytes or is_widened(base):
            continue
        dense = tuple(int(axis == base.rank - 1) for axis in range(base.rank))
        if dense in window.steps and base.data is None:  # A constant is packed instead.
            order = [1 - window.steps.index(dense), window.steps.index(dense)]
            rows = window.then(Window.arrange(2, order, [window.shape[k] for k in order]))
            return _Thin(node, (base, rows), side, order[0] != side)
    return None


def _pair(nodes: list[Node], along: _Thin, summing: _Thin) -> _Pair | None:
    """`nodes` run from one of the products to the other."""
    needed = {summing.node.inputs[1 - summing.side], along.node.output}
    for node in reversed(nodes[1:-1]):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.reads())
    axes, late = {along.node.output: along.side}, {summing.node.output}
    before, after, rows = list[Node](), list[Node](), along.matrix[1].shape[0]
    for node in nodes[1:-1]:
        reads = node.reads()
        if late.isdisjoint(reads) and axes.keys().isdisjoint(reads):
            before.append(node)
        elif needed.isdisjoint(node.outputs):
            after.append(node)
            late.update(node.outputs)
        elif (axis := _row_axis(node, axes, rows)) is not None and late.isdisjoint(reads):
            axes[node.output] = axis
        else:
            return None
    is_sliced_alike = axes.get(summing.node.inputs[1 - summing.side], summing.side) == summing.side
    if not is_sliced_alike or not late.isdisjoint(along.node.reads()):
        return None
    return None if any(node.effect for node in after) else _Pair(axes, summing, before, after)


def _row_axis(node: Node, axes: dict[Value, int], rows: Size) -> int | None:
    for axis, length in enumerate(node.output.shape if len(node.outputs) == 1 else ()):
        operands = operand_axes(node, axis) if length == rows else None
        if operands and all(axes.get(x, own) == own for x, own in zip(node.inputs, operands)):
            return axis
    return None


def _find(nodes: list[Node], machine: Machine) -> tuple[int, int, _Pair] | None:
    waiting: dict[object, tuple[int, _Thin]] = {}
    for last, node in enumerate(nodes):
        if (thin := _thin(node, machine)) is None:
            continue
        if (thin.matrix, not thin.sums_rows) in waiting:
            first, other = waiting[thin.matrix, not thin.sums_rows]
            along, summing = (other, thin) if thin.sums_rows else (thin, other)
            if pair := _pair(nodes[first : last + 1], along, summing):
                return first, last, pair
        waiting[thin.matrix, thin.sums_rows] = last, thin
    return None


class _OnePass(Rewriter):
    def __init__(self, machine: Machine) -> None:
        super().__init__()
        self.machine = machine

    def inline(self, block: Block, arguments: Sequence[Value] = ()) -> list[Value]:
        self.replaced.update(zip(block.inputs, arguments, strict=True))
        nodes, readers = list(block.nodes), readers_in(block)
        while found := _find(nodes, self.machine):
            first, last, pair = found
            self.run(nodes[:first] + pair.before)
            inside = {pair.summing.node, *(x.node for x in pair.axes)}
            with at_source(pair.summing.node.source):
                self._both(pair, [x for x in pair.axes if not inside.issuperset(readers[x])])
            nodes = pair.after + nodes[last + 1 :]
        self.run(nodes)
        return [self(x) for x in block.results]

    def _both(self, pair: _Pair, kept: list[Value]) -> None:
        """`kept` are the values by row that something else reads too."""
        (a, b), total = pair.summing.node.inputs, pair.summing.node.output
        order = [0, 1] if pair.summing.side else [1, 0]  # Sums have dense rows, as the matrix has.
        rows, columns = self.shape(pair.summing.matrix[1].shape)
        row_bytes = cost.guess(columns) * total.dtype.itemsize
        tile = max(self.machine.l2_bytes // 4 // row_bytes // 8, 1) * 8
        tiles = cost.guess(rows) // (tile * 4 * self.machine.cores)
        span = tile * min(max(tiles, 1), 32)

        def empties(length: Size) -> list[Value]:
            shapes = (
                Window.whole(self.shape(x.shape)).slice(pair.axes[x], 0, length) for x in kept
            )
            return [ops.empty(window.shape, x.dtype) for x, window in zip(kept, shapes)]

        def placed(wholes: list[Value], parts: list[Value], start: Size) -> list[Value]:
            return [
                ops.update(whole, part, Window.whole(whole.shape).slice(k, start, part.shape[k]))
                for whole, part, k in zip(wholes, parts, map(pair.axes.__getitem__, kept))
            ]

        def one_span(number: Size, wholes: list[Value]) -> list[Value]:
            length = sizes.minimum(span, rows - number * span)

            def one_tile(index: Size, state: list[Value]) -> list[Value]:
                start, count = index * tile, sizes.minimum(tile, length - index * tile)
                slicer = Slicer(self, pair.axes, number * span + start, count)
                slicer.run([x.node for x in pair.axes if x.node is not None])
                operands = slicer.slice_of(a, 1), slicer.slice_of(b, 0)
                part = ops.matmul(*(ops.transpose(operands[k], order) for k in order))
                return [*placed(state, list(map(slicer, kept)), start), ops.add(state[-1], part)]

            zeros = ops.full([self.size(total.shape[k]) for k in order], 0, total.dtype)
            *parts, sums = ops.loop(
                sizes.ceildiv(length, tile), [*empties(length), zeros], one_tile
            )
            return [*placed(wholes, parts, number * span), sums]

        *wholes, stacked = ops.loop(sizes.ceildiv(rows, span), empties(rows), one_span)
        self.replaced.update(zip(kept, wholes))
        self.replaced[total] = ops.transpose(ops.reduce(stacked, "add", [0]), order)


def share_passes(graph: Block, machine: Machine) -> Block:
    has_work = any(_find(block.nodes, machine) for block in blocks_of(graph))
    return _OnePass(machine).graph(graph) if has_work else graph
