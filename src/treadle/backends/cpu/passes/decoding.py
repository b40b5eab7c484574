"""Weights that the program decodes by itself are decoded a block at a time, beside their product.

`x @ ((codes - zeros) * scales).reshape(n, k).T` would otherwise write the whole wide matrix to
memory and read it back, which takes longer than float32 weights do.
"""

from __future__ import annotations

from collections.abc import Sequence

from treadle.backends.cpu import tuning
from treadle.graph import cost, ops, sizes
from treadle.graph.analysis import blocks_of, readers_in
from treadle.graph.build import emit
from treadle.graph.ir import Block, Node, Value
from treadle.graph.rewrite import Rewriter
from treadle.graph.sizes import Size
from treadle.graph.slicing import Slicer, operand_axes
from treadle.loops.ir import Machine
from treadle.passes.legalize.common import UINT16

Axes = dict[Value, int]
Moved = tuple[Value, list[Node]]


def _bytes(x: Value) -> int:
    return cost.elements(ops.unview(x)[0], 1) * x.dtype.itemsize


def _is_in(node: Node | None, axes: Axes) -> bool:
    return node is not None and any(x in axes for x in node.outputs)


def _decoding(product: Node, block: Block, readers: dict[Value, list[Node | None]]) -> Axes | None:
    """What to slice for some of a product's columns, if its right operand is worth that."""
    right, axes = product.inputs[1], {product.output: product.output.rank - 1}
    wanted, computes = {right: right.rank - 1}, False
    for node in reversed(block.nodes[: block.nodes.index(product)]):
        if len(node.outputs) != 1 or (axis := wanted.get(x := node.output)) is None:
            continue
        is_cheap = node.op.elementwise or node.op in (ops.VIEW, ops.RESHAPE)
        is_private = all(_is_in(y, axes) for y in readers[x])
        if not (is_cheap and is_private) or (inner := operand_axes(node, axis)) is None:
            continue
        needs = {y: k for y, k in zip(node.inputs, inner) if k is not None}
        if all(wanted.get(y, k) == k for y, k in needs.items()):
            axes[x], wanted = axis, wanted | needs
            computes |= node.op is ops.mul and x.dtype.kind == "f"
    stored = {ops.unview(x)[0] for x in wanted if x not in axes}
    if [x.dtype for x in stored if x.shape] == [UINT16]:  # The product reads halves as they are.
        return None
    return axes if computes and 0 < sum(map(_bytes, stored)) <= _bytes(right) // 2 else None


def _in_one_kernel(x: Value, made: dict[Value, Moved]) -> Moved:
    """`x` as a computed array, and the views and reshapes that follow.

    Work that came after one of those, such as rounding, would be another pass, perhaps transposed.
    """
    if (node := x.node) is None or x in made:
        return made.get(x, (x, []))
    made[x] = x, []
    if node.op in (ops.VIEW, ops.RESHAPE):
        source, moves = _in_one_kernel(node.inputs[0], made)
        is_computed = source.node is not None and source.node.op.elementwise
        if is_computed and sizes.at_least(sizes.product(x.shape), sizes.product(source.shape)):
            made[x] = source, [*moves, node]
    elif node.op.elementwise:
        parts = {y: _in_one_kernel(y, made) for y in node.inputs if ops.splat(y) is None}
        source, moves = next(iter(parts.values()), made[x])
        if moves and all(others == moves for _, others in parts.values()):
            operands = [
                parts[y][0] if y in parts else ops.broadcast(ops.unview(y)[0], source.shape)
                for y in node.inputs
            ]
            made[x] = emit(node.op, *operands, **node.params)[0], moves
    return made[x]


class _ByBlocks(Rewriter):
    def __init__(self, plans: dict[Node, tuple[Axes, list[Node]]]) -> None:
        super().__init__()
        self.plans = plans

    def node(self, node: Node) -> Sequence[Value]:
        if node not in self.plans:
            return super().node(node)
        (axes, nodes), (depth, columns) = self.plans[node], node.inputs[1].shape[-2:]
        assert isinstance(depth, int) and isinstance(columns, int)
        rows, last = cost.guess(sizes.product(node.output.shape[:-1])), node.output.rank - 1
        # A few rows read the block where it is. More rows need whole panels of it.
        width = tuning.DECODED_COLUMNS[rows > 2 * tuning.DOTTED_ROWS]

        def part(start: Size, length: Size) -> Value:
            (slicer := Slicer(self, axes, start, length)).run(nodes[:-1])
            block, moves = _in_one_kernel(slicer(node.inputs[1]), {})
            for move in moves:
                (block,) = emit(move.op, block, **move.params)
            return emit(node.op, self(node.inputs[0]), block, **node.params)[0]

        whole, rest = divmod(columns, width)
        (parts,) = ops.loop(whole, [], lambda k, _: [part(k * width, width)])
        shape = (*self.shape(node.output.shape[:-1]), whole * width)
        pieces = [ops.reshape(ops.move_axis(parts, 0, last), shape)]
        return [ops.concat(pieces + [part(whole * width, rest) for _ in range(bool(rest))], last)]


class _Unflattened(Rewriter):
    """A reshape with symbolic sizes was traced as a window on a flat array, which hides rows."""

    def node(self, node: Node) -> Sequence[Value]:
        if node.op is not ops.MATMUL or not _is_flat(right := self(node.inputs[1])):
            return super().node(node)
        (flat, window), (depth, columns) = ops.unview(right), right.shape[-2:]
        if window.steps[-2:] == ((1,), (depth,)):
            matrix = ops.transpose(ops.reshape(flat, (columns, depth)), (1, 0))
        else:
            matrix = ops.reshape(flat, (depth, columns))
        return emit(
            node.op, self(node.inputs[0]), ops.broadcast(matrix, right.shape), **node.params
        )


def _is_flat(x: Value) -> bool:
    (flat, window), (depth, columns) = ops.unview(x), x.shape[-2:]
    if not flat.made_by(ops.RESHAPE) or (flat.shape, window.starts) != ((depth * columns,), (0,)):
        return False
    is_dense = window.steps[-2:] in (((1,), (depth,)), ((columns,), (1,)))
    return is_dense and all(step == (0,) for step in window.steps[:-2])


def decode_by_blocks(graph: Block, machine: Machine) -> Block:
    def is_large(node: Node) -> bool:
        right = node.inputs[1]
        shape, base = sizes.static(right.shape[-2:]), ops.unview(right)[0]
        if shape is None or base.node is None or shape[1] < 2 * max(tuning.DECODED_COLUMNS):
            return False
        return _bytes(base) == shape[0] * shape[1] * right.dtype.itemsize > machine.l2_bytes

    if any(x.op is ops.MATMUL and is_large(x) and _is_flat(x.inputs[1]) for x in graph.walk()):
        graph = _Unflattened().graph(graph)
    plans = {}
    for block in blocks_of(graph):
        products = [node for node in block.nodes if node.op is ops.MATMUL and is_large(node)]
        readers = readers_in(block) if products else {}
        for product in products:
            if (axes := _decoding(product, block, readers)) is not None:
                plans[product] = axes, [node for node in block.nodes if _is_in(node, axes)]
    return _ByBlocks(plans).graph(graph) if plans else graph
