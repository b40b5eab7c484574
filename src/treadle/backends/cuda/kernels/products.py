"""Matrix products, with the rest of their nest as an epilogue."""

from __future__ import annotations

from treadle.backends.cuda import instructions as gpu
from treadle.backends.cuda import tuning
from treadle.backends.cuda.instructions import Scope, Team
from treadle.backends.cuda.kernels.context import GpuContext
from treadle.backends.cuda.kernels.points import (
    Index,
    Point,
    divided,
    factor,
    multiply_add,
    unravel,
)
from treadle.backends.cuda.tuning import TILE
from treadle.graph import sizes
from treadle.loops import code
from treadle.loops.code import Reg
from treadle.lower.nest import Nest, Product

_SIDE = TILE // 2  # A block's threads form a square, and each computes two rows of two columns.
_CORNERS = [(down, across) for down in (0, _SIDE) for across in (0, _SIDE)]
_PITCH = TILE + 1  # So that a column of a tile is in as many banks as a row.
assert _SIDE * _SIDE == tuning.BLOCK


def run_products(context: GpuContext, nest: Nest, products: list[Product]) -> None:
    if 0 in nest.shape:
        return
    if context.team is not None and context.team.scope < Scope.BLOCK:
        _one_by_one(context, nest, products)
        return
    *batch, rows, columns = nest.shape
    down, across = sizes.ceildiv(rows, TILE), sizes.ceildiv(columns, TILE)
    count = sizes.product(batch) * down * across
    with context.together(count * tuning.BLOCK, is_heavy=True) as team:
        first, step = Team(Scope.BLOCK, team.block_threads).among(team.scope)
        with code.loop(first, context.size(count), step) as number:
            number, left = divided(number, context.size(across))
            number, top = divided(number, context.size(down))
            index = unravel(context, nest, range(len(batch)), number)
            _Tile(context, nest, index, top * TILE, left * TILE).run(products)


def _one_by_one(context: GpuContext, nest: Nest, products: list[Product]) -> None:
    count = sizes.product(nest.shape)
    with context.together(count) as team:
        with code.loop(team.rank(), context.size(count), team.size()) as flat:
            index, given = unravel(context, nest, range(len(nest.shape)), flat), {}
            for product in products:
                total = code.Variable(code.const(0, product.result.dtype))
                with code.loop(0, context.size(product.depth)) as k:
                    a, b = (factor(context, nest, product, side, index, k) for side in (0, 1))
                    multiply_add(context, a, b, total)
                given[product.result] = total.get()
            Point(context, nest, index, given).write()


class _Tile:
    """One square of the result, for one block. The operands pass through shared memory."""

    def __init__(self, context: GpuContext, nest: Nest, batch: Index, top: Reg, left: Reg) -> None:
        self.context, self.nest, self.batch, self.starts = context, nest, batch, (top, left)
        self.axes = len(nest.shape) - 2, len(nest.shape) - 1
        self.lengths = [context.size(nest.shape[axis]) for axis in self.axes]
        self.row, self.column = divided(gpu.thread(), code.const(_SIDE))

    def run(self, products: list[Product]) -> None:
        totals = [self._multiply(product) for product in products]
        for corner, (down, across) in enumerate(_CORNERS):
            row, column = self.starts[0] + self.row + down, self.starts[1] + self.column + across
            with code.when((row < self.lengths[0]) & (column < self.lengths[1])):
                index = self.batch | dict(zip(self.axes, (row, column)))
                given = {p.result: total[corner].get() for p, total in zip(products, totals)}
                Point(self.context, self.nest, index, given).write()

    def _multiply(self, product: Product) -> list[code.Variable]:
        context, zero = self.context, code.const(0, product.result.dtype)
        tiles = [context.tiles(zero.dtype) + side * TILE * _PITCH for side in (0, 1)]
        totals = [code.Variable(zero) for _ in _CORNERS]
        with code.loop(0, context.size(product.depth), TILE) as start:
            for side, tile in enumerate(tiles):
                self._load(product, side, start, tile)
            gpu.barrier(Scope.BLOCK)
            # Summing each tile by itself keeps the error of a long product small.
            sums = [code.Variable(zero) for _ in _CORNERS]
            with code.loop(0, TILE, unroll=8) as k:
                a = {down: tiles[0][k * _PITCH + self.row + down] for down in (0, _SIDE)}
                b = {across: tiles[1][k * _PITCH + self.column + across] for across in (0, _SIDE)}
                for (down, across), total in zip(_CORNERS, sums):
                    multiply_add(context, a[down], b[across], total)
            for total, part in zip(totals, sums):
                total.set(total.get() + part.get())
            gpu.barrier(Scope.BLOCK)
        return totals

    def _load(self, product: Product, side: int, start: Reg, tile: Reg) -> None:
        """Beyond an operand's edge a tile is zero."""
        is_along_depth = (product.left_step, product.right_step)[side] == 1
        slow, fast = divided(gpu.thread(), code.const(TILE))
        for turn in range(0, TILE, tuning.BLOCK // TILE):
            line, k = (slow + turn, fast) if is_along_depth else (fast, slow + turn)
            position, value = self.starts[side] + line, code.Variable(code.const(0, tile.dtype))
            is_inside = start + k < self.context.size(product.depth)
            with code.when(is_inside & (position < self.lengths[side])):
                index = self.batch | {self.axes[side]: position}
                value.set(factor(self.context, self.nest, product, side, index, start + k))
            tile[k * _PITCH + line] = value.get()
