"""The register-tiled matrix product, with the rest of its kernel as an epilogue.

For each block of columns whose packed panels fit in the second cache, every strip of rows is
multiplied into a small buffer, and the kernel's other nodes then read it from the first cache.
The left operand is never packed: each of its elements is broadcast straight from where it is.
"""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass, replace

from treadle.graph import sizes
from treadle.graph.dtypes import INT64, DType
from treadle.graph.ir import Value
from treadle.graph.sizes import Size
from treadle.graph.window import Window
from treadle.loops import code
from treadle.loops.code import Reg
from treadle.loops.ir import Function, Machine, Type
from treadle.schedule import cost
from treadle.schedule.context import Context
from treadle.schedule.kernels import Walker
from treadle.schedule.memory import Ref
from treadle.schedule.nest import Nest
from treadle.schedule.products import panel_width, tile_rows

_BLOCK_COLUMNS = 256


@dataclass(frozen=True)
class Product:
    """One product of a kernel. `left` and `right` are keys of the nest's inputs, which give the
    start of a row and of a packed matrix; the nest then follows them as it is merged and cut."""

    result: Value
    left: Value
    right: Value
    depth: Size
    step: Size  # Between the elements of a row of the left operand.


def run_products(context: Context, nest: Nest, products: list[Product]) -> bool:
    """Write a nest whose last two axes are the products' rows and columns. Whether threaded."""
    nest = nest.merged(kept=1)
    rank = len(nest.shape)
    if rank == 1 or any(nest.inputs[p.right].strides[-2] != 0 for p in products):
        axes = [*range(rank - 1), None, rank - 1]
        nest = nest.through(Window.arrange(rank, axes, (*nest.shape[:-1], 1, nest.shape[-1])))
    *batch, rows, columns = nest.shape
    width = max(panel_width(context.machine, p.result.dtype) for p in products)
    depth = sizes.total(p.depth for p in products)
    # A row or two take as long as three, since the right operand still has to be read.
    work = sizes.product(batch) * (rows + 2) * columns * (depth // 2 + nest.operations())
    long = [axis for axis, n in enumerate(batch) if isinstance(n, int) and n >= 4]
    if long or (batch and cost.guess(rows * columns * depth) < cost.THREAD_WORK * 8):
        axis, grain = (long or [0])[0], 1
    elif cost.guess(columns) >= min(8 * width, cost.guess(rows)):
        axis, grain = len(batch) + 1, width
    else:
        axis, grain = len(batch), tile_rows(context.machine)
    parts = context.parts(work, sizes.ceildiv(nest.shape[axis], grain))
    with code.task(parts) as (part, count):
        first_column: Size = 0
        if parts is not None:
            start, length = context.share(nest.shape[axis], part, count, grain)
            first_column = start if axis == len(batch) + 1 else 0
            nest = nest.narrowed(axis, start, length)
        with ExitStack() as loops:
            for n in nest.shape[:-2]:
                index = context.symbol(loops.enter_context(code.loop(0, context.size(n))))
                nest = nest.through(Window.whole(nest.shape).pick(0, index))
            _Matrix(context, nest, products, width, first_column).run()
    return parts is not None


class _Matrix:
    """One thread's share of one matrix."""

    def __init__(
        self, context: Context, nest: Nest, products: list[Product], width: int, first: Size
    ) -> None:
        self.context, self.nest, self.products = context, nest, products
        self.width, self.first_column = width, first
        self.strip = tile_rows(context.machine)
        count = self.strip * _BLOCK_COLUMNS
        self.buffers = [code.local(product.result.dtype, count) for product in products]

    def _block_columns(self) -> Size:
        column = sizes.total(p.depth * p.result.dtype.itemsize for p in self.products)
        panels = (self.context.machine.l2_bytes // 2 // self.width) // sizes.maximum(column, 1)
        few_rows = sizes.at_least(self.strip, self.nest.shape[0])  # Nothing is read twice.
        most = _BLOCK_COLUMNS // self.width
        panels = most if few_rows else sizes.minimum(sizes.maximum(panels, 1), most)
        if isinstance(panels, int) and panels > 4:
            panels -= panels % 4
        return panels * self.width

    def run(self) -> None:
        context, (rows, columns) = self.context, self.nest.shape
        block = self._block_columns()
        with ExitStack() as loops:
            column, across = self._cut(loops, columns, block)
            row, down = self._cut(loops, rows, self.strip)
            tile = self.nest.through(Window((down, across), (row, column), ((1, 0), (0, 1))))
            inputs = dict(tile.inputs)
            for product, buffer in zip(self.products, self.buffers):
                left = self.nest.inputs[product.left]
                a = context.address(inputs.pop(product.left))
                b = context.address(inputs.pop(product.right))
                b = b + context.size((self.first_column + column) * product.depth)
                operands = (a, context.size(left.strides[0]), context.size(product.step), b, buffer)
                self._multiply(product, down, across, operands)
                inputs[product.result] = Ref(buffer, tile.shape, (_BLOCK_COLUMNS, 1))
            epilogue = replace(tile, inputs=inputs)
            Walker(context, epilogue, epilogue.vector_axis(context.machine)).run()

    def _cut(self, loops: ExitStack, length: Size, step: Size) -> tuple[Size, Size]:
        """Open a loop over `length` in steps, and give the start and size of its piece."""
        if sizes.at_least(step, length) and isinstance(length, int):
            return 0, length
        size = self.context.size
        start = loops.enter_context(code.loop(0, size(length), size(step)))
        if isinstance(length, int) and isinstance(step, int) and length % step == 0:
            return self.context.symbol(start, 0), step
        piece = code.minimum(size(length) - start, size(step))
        return self.context.symbol(start, 0), self.context.symbol(piece, 1, step)

    def _multiply(
        self, product: Product, rows: Size, columns: Size, operands: tuple[Reg, ...]
    ) -> None:
        context, dtype = self.context, product.result.dtype
        total = self.nest.shape[0]
        if isinstance(rows, int):
            heights = [rows]
        elif isinstance(total, int):
            heights = [self.strip, total % self.strip] if total % self.strip else [self.strip]
        else:
            heights = list(range(self.strip, 0, -1))
        panels = context.size(sizes.ceildiv(columns, panel_width(context.machine, dtype)))
        for height in heights:
            name = f"product_{dtype.name}_{height}" + "_strided" * (product.step != 1)
            if name not in context.functions:
                kernel = _strip(
                    name, context.machine, dtype, height, product.step == 1, context.exact
                )
                context.functions[name] = kernel
            with code.when(context.size(rows).eq(height)):
                code.call(name, Type(INT64), *operands, context.size(product.depth), panels)


def _strip(
    name: str, machine: Machine, dtype: DType, rows: int, dense: bool, exact: bool
) -> Function:
    """A function that multiplies `rows` rows by some panels, with every sum in a register."""
    pointer, word = Type(dtype, 1, True), Type(INT64)
    width = panel_width(machine, dtype)
    with code.function(name, pointer, word, word, pointer, pointer, word, word) as (made, given):
        a, down, along, b, c, depth, panels = given
        along = code.const(1) if dense else along

        def tile(first: Reg, count: int) -> None:
            zero = code.const(0, dtype, width)
            sums = [[code.Variable(zero) for _ in range(count)] for _ in range(rows)]
            starts = [b + (first + p) * depth * width for p in range(count)]
            with code.loop(0, depth, unroll=4 if rows > 2 else 2) as k:
                right = [code.load(start + k * width, width) for start in starts]
                for r, row in enumerate(sums):
                    left = (a + down * r)[k * along]
                    for x, total in zip(right, row):
                        total.set(left * x + total.get() if exact else _fused(left, x, total.get()))
                for start in starts:
                    code.prefetch(start + (k * width + 1024 // dtype.itemsize))
            for r, row in enumerate(sums):
                for p, total in enumerate(row):
                    code.store(c + ((first + p) * width + r * _BLOCK_COLUMNS), total.get())

        # With few rows, several panels at once give enough independent sums to hide the latency.
        together = min(tile_rows(machine) // rows, 4 if rows == 1 else 2)
        main = panels - panels % together
        with code.loop(0, main, together) as first:
            tile(first, together)
        if together > 1:
            with code.loop(main, panels) as first:
                tile(first, 1)
    return made


def _fused(a: Reg, b: Reg, c: Reg) -> Reg:
    """One instruction where the processor has it, and two where it does not."""
    return code.apply("add", code.apply("mul", a, b, contract=True), c, contract=True)
