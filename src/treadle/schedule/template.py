"""The register-tiled matrix product, with the rest of its kernel as an epilogue.

For each block of columns whose packed panels fit in the second cache, every strip of rows is
multiplied into a small buffer, and the kernel's other nodes then read it from the first cache.
The left operand is never packed: each of its elements is broadcast straight from where it is.
"""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass, replace

from treadle.graph import sizes
from treadle.graph.dtypes import INT64, UINT8, DType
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
_UNROLL = 4
_PREFETCH_BYTES = 1024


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
        if isinstance(panels, int) and panels > 4:
            panels -= panels % 4
        size, most = self.context.size, _BLOCK_COLUMNS // self.width
        cached = code.minimum(code.maximum(size(panels), 1), most)
        read_once = size(self.nest.shape[0]) <= self.strip
        return self.context.symbol(code.select(read_once, most, cached), 1, most) * self.width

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
                # Each strip fetches its share of the next block, which is then cached in time.
                size, each = context.size, self.width * product.result.dtype.itemsize
                strips = size(sizes.ceildiv(rows, self.strip))
                pace = (strips + (each - 1)) / code.maximum(strips, 1)
                ahead = code.pointer_to(b + size(block * product.depth), UINT8)
                ahead = (
                    ahead + size(row // self.strip * (block // self.width) * product.depth) * pace
                )
                operands = (a, size(left.strides[0]), size(product.step), b, buffer, ahead, pace)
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
    with code.function(
        name, pointer, word, word, pointer, pointer, Type(UINT8, 1, True), word, word, word
    ) as (made, given):
        a, down, along, b, c, ahead, pace, depth, panels = given
        along = code.const(1) if dense else along

        # With few rows, several panels at once give enough independent sums to hide the latency.
        # Past the last panel they repeat it, into spare room in the buffer.
        together = min(tile_rows(machine) // rows, 4 if rows == 1 else 2)
        lines = [a + down * r for r in range(rows)]
        with code.loop(0, panels, together) as first:
            zero = code.const(0, dtype, width)
            sums = [[code.Variable(zero) for _ in range(together)] for _ in range(rows)]
            chosen = [code.minimum(first + p, panels - 1) for p in range(together)]
            starts = [b + panel * depth * width for panel in chosen]

            def advance(k: Reg, offset: int) -> None:
                places = [start + k * width + offset * width for start in starts]
                right = [code.load(place, width) for place in places]
                for line, row in zip(lines, sums):
                    left = (line + k * along)[along * offset]
                    for x, total in zip(right, row):
                        total.set(_multiply_add(left, x, total.get(), exact))
                for place in places * (rows < 4):  # These are bound by reading the panels.
                    code.prefetch(place + _PREFETCH_BYTES // dtype.itemsize)

            done = code.const(0)
            if rows == tile_rows(machine):
                done = depth & -_UNROLL
                upcoming = ahead + first * depth * pace
                with code.loop(0, done, _UNROLL) as k:
                    for offset in range(_UNROLL):
                        advance(k, offset)
                    code.prefetch(upcoming + k * pace)
            with code.loop(done, depth) as k:
                advance(k, 0)
            for r, row in enumerate(sums):
                for p, total in enumerate(row):
                    code.store(c + first * width + (p * width + r * _BLOCK_COLUMNS), total.get())
    return made


def _multiply_add(a: Reg, b: Reg, c: Reg, exact: bool) -> Reg:
    return code.apply("add", code.apply("mul", a, b, contract=not exact), c, contract=not exact)
