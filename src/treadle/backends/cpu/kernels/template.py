"""The register-tiled matrix product, with the rest of its kernel as an epilogue.

For each block of columns whose panels fit in the second cache, every strip of rows is multiplied
into a small buffer, and the kernel's other nodes then read it from the first cache. The left
operand is never packed: each of its elements is broadcast straight from where it is.

A right operand that is stored small is widened as it is loaded (`storage.py`). For many rows each
block is widened first, so that this is done only once.
"""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from treadle.backends.cpu import tuning
from treadle.backends.cpu.kernels import integers, microkernels, storage, streaming
from treadle.backends.cpu.kernels.context import CpuContext
from treadle.backends.cpu.kernels.microkernels import BLOCK_COLUMNS, STEPS, panel_width, tile_rows
from treadle.backends.cpu.kernels.walker import Walker
from treadle.graph import cost, sizes
from treadle.graph.dtypes import BOOL, INT32, INT64, UINT8
from treadle.graph.quantized import PANEL, Format
from treadle.graph.sizes import Size
from treadle.graph.window import Window
from treadle.loops import code
from treadle.loops.code import Reg
from treadle.loops.ir import Function, Machine
from treadle.lower.memory import Ref
from treadle.lower.nest import Nest, Product, Storage


class _Columns(NamedTuple):
    """A block of the right operand: some columns in panels, then `loose` ones that are dense."""

    panels: Reg
    paneled: Reg
    loose: Reg
    room: Reg | None = None  # Where both kinds are packed.
    stored: Reg | None = None  # The panels as they are stored, which few rows read instead.


def run_products(
    context: CpuContext, nest: Nest, products: list[Product], trip: Reg | None
) -> bool:
    """Write a nest whose last two axes are the products' rows and columns. Whether threaded.

    `trip` is the index of the loop that it is in.
    """
    nest = nest.merged(kept=1)
    rank = len(nest.shape)
    has_rows = rank > 1 and all(nest.inputs[p.right].strides[-2] == 0 for p in products)
    if not has_rows:
        axes = [*range(rank - 1), None, rank - 1]
        nest = nest.through(Window.arrange(rank, axes, (*nest.shape[:-1], 1, nest.shape[-1])))
    *batch, rows, columns = nest.shape
    width = max(panel_width(context.machine, p.result.dtype) for p in products)
    width = max(width, PANEL * any(isinstance(p.storage, Format) for p in products))
    depth = sizes.total(p.depth for p in products)
    # One row or column takes as long as three, since the other operand still has to be read.
    work = sizes.product(batch) * (rows + 2) * (columns + 2) * (depth // 2 + nest.operations())
    long = [axis for axis, n in enumerate(batch) if isinstance(n, int) and n >= 4]
    if long or (batch and cost.guess(rows * columns * depth) < tuning.THREAD_WORK * 8):
        axis, grain, least = (long or [0])[0], 1, 1
    elif _prefers_columns(context.machine, cost.guess(rows), cost.guess(columns), width):
        axis, grain, least = len(batch) + 1, width, tuning.PIECE_COLUMNS
    else:
        axis, grain, least = len(batch), tile_rows(context.machine), tuning.PIECE_ROWS
    if axis > len(batch) and any(_in_bytes(context.machine, p) for p in products):
        least *= 4  # Each piece also rounds all of the other operand.
    most = streaming.most_rows(context.machine, nest, products)
    if sizes.at_least(most, rows) and axis >= len(batch):
        axis, grain, least = len(batch) + 1, width, streaming.COLUMNS
    parts = context.parts(work, sizes.ceildiv(nest.shape[axis], grain))
    pieces = context.pieces(work, nest.shape[axis] // least, parts)
    with code.task(parts, pieces) as (part, count):
        if parts is not None:
            nest = nest.narrowed(axis, *context.share(nest.shape[axis], part, count, grain))
        with ExitStack() as loops:
            for n in nest.shape[:-2]:
                index = context.symbol(loops.enter_context(code.loop(0, context.size(n))))
                nest = nest.through(Window.whole(nest.shape).pick(0, index))
            if not sizes.at_least(rows, most + 1):
                with code.when(context.size(rows) <= most):
                    streaming.run_streamed(context, nest, products)
                loops.enter_context(code.otherwise())
            if not sizes.at_least(most, rows):
                _Matrix(context, nest, products, width, columns).run(trip, work)
    return parts is not None


def _in_integers(product: Product) -> bool:
    form = product.storage
    return isinstance(form, Format) and form.rounds and integers.largest_code(form) >= 127


def _in_bytes(machine: Machine, product: Product) -> bool:
    """Only this is quicker than floats for any number of rows."""
    form = product.storage
    return isinstance(form, Format) and form.rounds and integers.uses_bytes(machine, form)


def _prefers_columns(machine: Machine, rows: int, columns: int, width: int) -> bool:
    """Whether the busiest thread has less to do with a share of the columns than of the rows.

    Each thread also has to fetch all of the other operand, which costs like a few more of them.
    """
    strip, cores = tile_rows(machine), machine.cores
    own_columns = -(-columns // (width * cores)) * width
    own_rows = -(-rows // (strip * cores)) * strip
    return (own_columns + 2) * (rows + 8) <= (own_rows + 8) * (-(-columns // width) * width + 2)


class _Matrix:
    """One thread's share of one matrix."""

    def __init__(
        self,
        context: CpuContext,
        nest: Nest,
        products: list[Product],
        width: int,
        all_columns: Size,
    ) -> None:
        self.all_columns = all_columns  # Those of every share.
        self.context, self.nest, self.products, self.width = context, nest, products, width
        self.rows, self.columns = nest.shape
        self.strip = tile_rows(context.machine)
        self.block = self._block_columns()
        self.is_tall = context.size(self.rows) > tuning.WIDENING_STRIPS * self.strip

    def _block_columns(self) -> Size:
        machine = self.context.machine
        column = sizes.total(
            p.depth * (1 if _in_bytes(machine, p) else p.result.dtype.itemsize)
            for p in self.products
        )
        panels = (machine.l2_bytes // 2 // self.width) // sizes.maximum(column, 1)
        if isinstance(panels, int) and panels > 4:
            panels -= panels % 4
        size, most = self.context.size, BLOCK_COLUMNS // self.width
        # With few rows a block is soon done, so a small one lets fetching the next overlap with it.
        count = code.minimum(size(panels), size(self.rows // 16 * 2))
        least = code.select(size(self.rows) < self.strip, 4, 2)  # A short strip takes 4 at once.
        count = code.minimum(code.maximum(count, least), most)
        if all(p.right_step is None for p in self.products):  # One strip reads nothing twice.
            count = code.select(size(self.rows) <= self.strip, most, count)
        return self.context.symbol(count, 1, most) * self.width

    def run(self, trip: Reg | None, work: Size) -> None:
        context, backwards = self.context, None
        is_packed = all(p.right_step is None for p in self.products)
        if trip is not None and is_packed and sizes.at_least(self.strip - 1, self.rows):
            # A few rows wait for their panels, so start with those that the last trip left cached.
            backwards = (trip & 1).ne(0)
        buffers = [code.local(p.result.dtype, self.strip * BLOCK_COLUMNS) for p in self.products]
        rooms = {
            p: context.allocate(p.result.dtype, (self.block, p.depth))
            for p in self.products
            if p.right_step is not None or self._may_widen(p)
        }
        rounded = {p: self._rounded(p) for p in self.products if _in_integers(p)}
        with ExitStack() as loops:
            column, across = loops.enter_context(context.cut(self.columns, self.block, backwards))
            block = self.nest.narrowed(1, column, across)
            packed = [self._packed(p, block.inputs[p.right], rooms.get(p)) for p in self.products]
            row, down = loops.enter_context(context.cut(self.rows, self.strip))
            tile = block.narrowed(0, row, down)
            inputs = dict(tile.inputs)
            for product, columns, buffer in zip(self.products, packed, buffers):
                left, right = inputs.pop(product.left), inputs.pop(product.right)
                ahead = self._prefetching(product, left, right, row)
                own = rounded.get(product, left)
                if product in rounded:
                    own = own.through(Window.whole(own.shape).slice(0, row, down))
                self._multiply(product, left, own, columns, buffer, ahead, backwards)
                inputs[product.result] = Ref(buffer, tile.shape, (BLOCK_COLUMNS, 1))
            epilogue = replace(tile, inputs=inputs)
            Walker(context, epilogue, epilogue.vector_axis(context.machine)).run()
            depth = sizes.total(p.depth for p in self.products)
            context.spend(down * across * depth // 2 + epilogue.work(), work)
        for room in (*rooms.values(), *rounded.values()):
            context.release(room.memory)

    def _may_widen(self, product: Product) -> bool:
        is_widened = product.storage is not None and not _in_bytes(self.context.machine, product)
        return is_widened and self.is_tall.constant != 0

    def _rounded(self, product: Product) -> Ref:
        """The left operand, rounded for a product in integers."""
        context, form, left = self.context, product.storage, self.nest.inputs[product.left]
        assert isinstance(form, Format)
        pitch = form.groups * integers.rounded_words(form)
        room = context.allocate(INT32, (self.rows, pitch))
        with code.when(~self.is_tall if self._may_widen(product) else code.const(True, BOOL)):
            context.call(
                f"round{storage.suffix(form)}",
                lambda name: integers.rounder(name, context.machine, form),
                *(context.address(left), context.size(left.strides[0]), context.address(room)),
                *map(context.size, (self.rows, form.groups)),
            )
        return room

    def _most_loose(self, product: Product) -> int:
        """Up to how many columns after the last whole panel are done as dot products."""
        if product.left_step != 1 or product.right_step is None or product.storage is not None:
            return 0
        depth = cost.guess(product.depth)
        return microkernels.most_loose(self.context.machine, product.result.dtype, depth)

    def _packed(self, product: Product, right: Ref, room: Ref | None) -> _Columns:
        """A block of columns, after packing them if they were not and that pays."""
        context, dtype, size = self.context, product.result.dtype, self.context.size
        columns, nothing = size(right.shape[1]), code.const(0)
        if room is None:
            return _Columns(context.address(right), columns, nothing)
        if product.right_step is None:
            stored, wide = context.address(right), context.address(room)
            width = panel_width(context.machine, dtype)
            with code.when(self.is_tall):
                context.call(
                    f"widen{storage.suffix(product.storage)}",
                    lambda name: storage.widener(name, context.machine, product.storage, width),
                    *(stored, wide, size(product.depth), columns),
                )
            return _Columns(wide, columns, nothing, stored=stored)
        down, across = size(product.right_step), size(right.strides[1])
        source, target, depth = context.address(right), context.address(room), size(product.depth)
        odd, loose = columns & (panel_width(context.machine, dtype) - 1), nothing
        most = self._most_loose(product)
        known = self.all_columns % panel_width(context.machine, dtype)
        if most and (not isinstance(known, int) or 0 < known <= most):
            loose = code.select(odd <= most, odd, 0)
            columns -= loose
            context.call(
                f"pack_columns_{dtype.name}",
                lambda name: microkernels.column_packer(name, dtype),
                *(source + columns * across, down, across, target + columns * depth, depth, loose),
            )
        unit = "across" if across.constant == 1 else "down" if down.constant == 1 else "neither"
        context.call(
            f"pack_{dtype.name}_{unit}{storage.suffix(product.storage)}",
            lambda name: microkernels.packer(name, context.machine, dtype, unit, product.storage),
            *(source, down, across, target, depth, columns),
        )
        return _Columns(target, columns, loose, target)

    def _prefetching(self, product: Product, left: Ref, right: Ref, row: Size) -> list[Reg]:
        """What a strip should fetch for those after it, as `microkernels.strip` takes it.

        That is its share of the next block, if there is one and it has dense rows or columns, and
        otherwise the next strip.
        """
        context, size, itemsize = self.context, self.context.size, product.result.dtype.itemsize
        panels, depth = size(sizes.ceildiv(left.shape[1], self.width)), size(product.depth)

        def straight(start: Reg, pace: Reg) -> list[Reg]:
            return [start, depth * pace, pace, pace * (STEPS // 2)]

        def place(ref: Ref, offset: Size) -> Reg:
            return code.address(context.address(ref) + size(offset))

        pace = (self.strip * itemsize + panels - 1) / panels * int(left.strides[0] == product.depth)
        ahead = straight(place(left, self.strip * left.strides[0]), pace)
        strips, number = code.maximum(size(self.rows // self.strip), 1), size(row // self.strip)
        next_block, wanted = place(right, self.block * right.strides[1]), code.const(False, BOOL)
        several, share = size(self.all_columns) > size(self.block), ahead
        form = product.storage
        itemsize = storage.in_memory(form, product.result.dtype).itemsize
        if isinstance(form, Format):
            pace = (strips + self.width * itemsize * (1 + form.words) // form.group) / strips
            wanted, share = several, straight(next_block + number * depth * panels * pace, pace)
        elif right.strides[1] == product.depth:
            pace = (strips + (self.width * itemsize - 1)) / strips
            wanted, share = several, straight(next_block + number * depth * panels * pace, pace)
        elif right.strides[1] == 1 and product.right_step is not None:
            # The last strips take some rows each. A panel's last byte suits any alignment.
            down, line = size(product.right_step * itemsize), code.const(self.width * itemsize)
            turn = number - code.maximum(strips - STEPS, 0)
            start = next_block + turn * (depth / STEPS) * down + (line - 1)
            wanted, share = (
                several & (turn >= 0),
                [start, line, down / STEPS, code.minimum(64 - line, 0)],
            )
        start, *rest = (code.select(wanted, *pair) for pair in zip(share, ahead))
        return [code.pointer_to(start, UINT8), *rest]

    def _multiply(
        self,
        product: Product,
        left: Ref,
        rounded: Ref,
        right: _Columns,
        buffer: Reg,
        ahead: list[Reg],
        backwards: Reg | None,
    ) -> None:
        """`rounded` is the left operand as quantized panels take it."""

        def multiply(panels: Reg, stored: Storage) -> None:
            columns = right._replace(panels=panels)
            if isinstance(stored, Format):
                self._multiply_quantized(product, rounded, columns, buffer)
            else:
                self._multiply_panels(product, left, columns, buffer, ahead, backwards, stored)

        if right.stored is None:
            multiply(right.panels, product.storage if product.right_step is None else None)
        elif self.is_tall.constant == 1:
            multiply(right.panels, None)
        else:
            with code.when(self.is_tall):
                multiply(right.panels, None)
            with code.otherwise():
                multiply(right.stored, product.storage)

    def _heights(self, rows: Size) -> list[int]:
        """How many rows a strip may have."""
        if isinstance(rows, int):
            return [rows]
        if isinstance(self.rows, int):
            return [height for height in (self.strip, self.rows % self.strip) if height]
        return list(range(self.strip, 0, -1))

    def _multiply_quantized(
        self, product: Product, left: Ref, right: _Columns, buffer: Reg
    ) -> None:
        context, form, size = self.context, product.storage, self.context.size
        assert isinstance(form, Format)
        arguments = [context.address(left), size(left.strides[0]), right.panels, buffer]
        arguments += [size(form.groups), (right.paneled + (PANEL - 1)) / PANEL]
        strip = integers.integer_strip if _in_integers(product) else storage.quantized_strip
        strip = integers.byte_strip if _in_bytes(context.machine, product) else strip
        for height in self._heights(left.shape[0]):
            build = partial(strip, context.machine, form, height, BLOCK_COLUMNS, context.fuses_sums)
            with code.when(size(left.shape[0]).eq(height)):
                context.call(f"{strip.__name__}_{height}{storage.suffix(form)}", build, *arguments)

    def _multiply_panels(
        self,
        product: Product,
        left: Ref,
        right: _Columns,
        buffer: Reg,
        ahead: list[Reg],
        backwards: Reg | None,
        stored: Storage,
    ) -> None:
        context, dtype, size = self.context, product.result.dtype, self.context.size
        rows, dense, heights = left.shape[0], product.left_step == 1, self._heights(left.shape[0])
        width, depth = panel_width(context.machine, dtype), size(product.depth)
        lines = [context.address(left), size(left.strides[0])]
        arguments = [*lines, size(product.left_step), right.panels, buffer, *ahead]
        arguments += [depth, (right.paneled + (width - 1)) / width]
        arguments.append(code.const(0) if backwards is None else code.cast(backwards, INT64))

        def multiply(height: int) -> None:
            def build(name: str) -> Function:
                return microkernels.strip(
                    name, context.machine, dtype, height, dense, context.fuses_sums, stored
                )

            name = f"product_{dtype.name}_{height}{storage.suffix(stored)}"
            context.call(name + "_strided" * (not dense), build, *arguments)

        for height in (
            () if sizes.at_least(self._most_loose(product), self.all_columns) else heights
        ):
            with code.when(size(rows).eq(height)):
                multiply(height)
        # These come last, since a short strip writes past its panels.
        if right.room is not None and right.loose.constant != 0:
            known, machine = self.all_columns % width, context.machine
            together = 1 if known == 1 else 2
            with code.when(right.loose > 0):
                context.call(
                    f"dots_{dtype.name}_{together}",
                    lambda name: microkernels.dots(
                        name, machine, dtype, together, context.fuses_sums
                    ),
                    *(*lines, size(rows), right.room + right.paneled * depth),
                    *(buffer + right.paneled, depth, right.loose),
                )
