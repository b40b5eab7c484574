"""One thread's share of a product, with the rest of its kernel as an epilogue.

For each block of columns whose panels fit in the second cache, every strip of rows is multiplied
into a small buffer, and the kernel's other nodes then read it from the first cache. The left
operand is never packed: each of its elements is broadcast straight from where it is.

A right operand that is stored small is widened as it is loaded (`storage.py`). For many rows each
block is widened first, so that this is done only once.

The rows of a large right operand are far apart, and a whole column of them crowds into a few of
the cache's sets, so it cannot be prefetched. If there are few rows on the left, the sums are then
taken a *stretch* at a time, in a buffer for all those rows.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from treadle.backends.cpu import tuning
from treadle.backends.cpu.kernels import integers, microkernels, pairs, patches, storage
from treadle.backends.cpu.kernels.context import CpuContext
from treadle.backends.cpu.kernels.microkernels import (
    BLOCK_COLUMNS,
    RATE_BITS,
    Ahead,
    Tile,
    panel_width,
    tile_rows,
)
from treadle.backends.cpu.kernels.vectors import MultiplyAdd, multiply_add
from treadle.backends.cpu.kernels.walker import Walker
from treadle.graph import cost, sizes
from treadle.graph.dtypes import BOOL, INT64, UINT8
from treadle.graph.ir import Value
from treadle.graph.quantized import PANEL, Format
from treadle.graph.sizes import Shape, Size
from treadle.loops import code
from treadle.loops.code import Reg
from treadle.loops.ir import Machine
from treadle.lower.memory import Ref
from treadle.lower.nest import Nest, Product, Storage


class _Columns(NamedTuple):
    """A block of the right operand: some columns in panels, then `loose` ones that are dense."""

    panels: Reg
    paneled: Reg
    loose: Reg
    room: Reg | None = None  # Where both kinds are packed.
    stored: Reg | None = None  # The panels as they are stored, which few rows read instead.
    has_tiny: Reg | None = None  # For pairs that are not constants: see `pairs.py`.


class _Stretch(NamedTuple):
    """The part of the sums that is being taken."""

    start: Size
    is_last: Reg


def is_widened(context: CpuContext, product: Product, rows: Size) -> Reg:
    """Whether there are so many rows that its stored panels are best widened ahead."""
    if product.storage is None or _stays_in_integers(context.machine, product):
        return code.const(False, BOOL)
    return context.size(rows) > storage.most_rows(context.machine, product.storage)


def in_integers(product: Product) -> bool:
    form = product.storage
    is_rounded = isinstance(form, Format) and form.rounds and integers.largest_code(form) >= 127
    return is_rounded and not product.turned


def _stays_in_integers(machine: Machine, product: Product) -> bool:
    form = product.storage
    return (
        isinstance(form, Format) and in_integers(product) and integers.beats_floats(machine, form)
    )


def most_loose(machine: Machine, product: Product) -> int:
    """Up to how many columns after the last whole panel are done as dot products."""
    is_plain = product.storage is None and not product.paired
    if product.left_step != 1 or product.right_step is None or not is_plain:
        return 0
    return microkernels.most_loose(machine, product.result.dtype, cost.guess(product.depth))


def has_half_panel(machine: Machine, product: Product, columns: Size) -> bool:
    """Whether the last panel is taken as half a one. A few columns may then follow that."""
    is_plain, loose = product.storage is None and not product.paired, most_loose(machine, product)
    return is_plain and microkernels.ends_in_half(machine, product.result.dtype, columns, loose)


class Matrix:
    """One thread's share of one matrix."""

    def __init__(
        self,
        context: CpuContext,
        nest: Nest,
        products: list[Product],
        width: int,
        whole: Shape,
        rounded: dict[Product, Value],
    ) -> None:
        self.all_rows, self.all_columns = whole  # Those of every share.
        self.rounded = rounded
        self.context, self.nest, self.products, self.width = context, nest, products, width
        self.rows, self.columns = nest.shape
        self.strip = tile_rows(context.machine)
        self.is_widened = {p: is_widened(context, p, self.all_rows) for p in products}
        self.is_cut, self.depth = self._stretch_length()
        self.block = self._block_columns()
        self.stretch = _Stretch(0, code.const(True, BOOL))
        self.tiles: dict[Value, list[Ref | None]] = {}  # By the result whose product fetches them.

    def _stretch_length(self) -> tuple[Reg, Size | None]:
        """Whether the sums are cut into stretches, and the length of one, if they may be."""
        context, depth, never = self.context, self.products[0].depth, code.const(False, BOOL)
        if not isinstance(depth, int) or depth < 2 * tuning.STRETCH:
            return never, None
        for p in self.products:
            is_plain = p.right_step is not None and not (p.turned or p.paired or p.upper)
            has_rows = p.patches is None and self.nest.inputs[p.right].strides[1] == 1
            size = cost.guess(self.all_columns) * depth * p.result.dtype.itemsize
            if not (is_plain and has_rows and p.depth == depth and size > context.machine.l2_bytes):
                return never, None
        length = sizes.ceildiv(depth, sizes.ceildiv(depth, tuning.STRETCH) * 8) * 8
        is_cut = context.size(self.all_rows) <= tuning.STRETCHED_ROWS
        if is_cut.constant is not None:
            return is_cut, length if is_cut.constant else None
        return is_cut, context.symbol(code.select(is_cut, *map(context.size, (length, depth))), 1)

    def _block_columns(self) -> Size:
        machine = self.context.machine
        column = sizes.total(
            (self.depth or p.depth)
            * (1 if _stays_in_integers(machine, p) else p.result.dtype.itemsize)
            for p in self.products
        )
        room = min(max(tuning.BLOCK_BYTES, machine.l2_bytes // 4), machine.l2_bytes // 2)
        room = tuning.STRETCH_BYTES if isinstance(self.depth, int) else room
        panels = (room // self.width) // sizes.maximum(column, 1)
        if isinstance(panels, int) and panels > 4:
            panels -= panels % 4
        is_narrow = sizes.at_least(machine.l2_bytes // 2, column * self.all_columns)
        if is_narrow and isinstance(self.all_columns, int) and isinstance(panels, int):
            panels = sizes.ceildiv(self.all_columns, self.width)  # The left operand is read once.
        size, most = self.context.size, BLOCK_COLUMNS // self.width
        # With few rows a block is soon done, so a small one lets fetching the next overlap with it.
        count = code.minimum(size(panels), size(self.rows // 16 * 2))
        # A short strip takes four panels at once.
        least = code.select(size(self.rows) < self.strip, 4, 1 if self.strip > 6 else 2)
        count = code.minimum(code.maximum(count, least), most)
        if all(p.right_step is None for p in self.products):  # One strip reads nothing twice.
            is_lone = size(self.rows) <= self.strip
            for is_wide in self.is_widened.values():
                is_lone &= ~is_wide
            count = code.select(is_lone, most, count)
        return self.context.symbol(count, 1, most) * self.width

    def run(self, trip: Reg | None, work: Size) -> None:
        context, backwards = self.context, None
        is_packed = all(p.right_step is None for p in self.products)
        if trip is not None and is_packed and sizes.at_least(self.strip - 1, self.rows):
            # A few rows wait for their panels, so start with those that the last trip left cached.
            backwards = (trip & 1).ne(0)
        rooms = {
            p: context.allocate(
                p.result.dtype, (self.block + self.width * self._halves(p), self.depth or p.depth)
            )
            for p in self.products
            if p.right_step is not None or self.is_widened[p].constant != 0
        }
        self.offsets = {
            p: patches.row_offsets(context, p.patches) for p in self.products if p.patches
        }
        kept = (sizes.minimum(self.rows, tuning.STRETCHED_ROWS) + self.strip, BLOCK_COLUMNS)
        sums = [context.allocate(p.result.dtype, kept) for p in self.products if self.depth]
        buffers = list(map(context.address, sums)) or [
            code.local(p.result.dtype, self.strip * BLOCK_COLUMNS) for p in self.products
        ]
        with ExitStack() as loops:
            column, across = loops.enter_context(context.cut(self.columns, self.block, backwards))
            block = self.nest.narrowed(1, column, across)
            block, products = loops.enter_context(self._stretches(block))
            packed = [self._packed(p, block, rooms.get(q)) for p, q in zip(products, self.products)]
            row, down = loops.enter_context(context.cut(self.rows, self.strip))
            if all(p.upper for p in products) and (number := products[0].column):
                end = context.size(block.inputs[number].offset + across)
                loops.enter_context(code.when(context.size(row) < end))
            if sums:
                place = code.select(self.is_cut, context.size(row * BLOCK_COLUMNS), 0)
                buffers = [buffer + place for buffer in buffers]
            tile = block.narrowed(0, row, down)
            inputs, self.tiles = dict(tile.inputs), {products[-1].result: self._large_arrays(tile)}
            for product, columns, buffer in zip(products, packed, buffers):
                left, right = inputs.pop(product.left), inputs.pop(product.right)
                ahead = self._prefetching(product, left, right, row)
                own = tile.inputs[self.rounded.get(product, product.left)]
                inputs.pop(self.rounded.get(product, product.left), None)
                self._multiply(product, left, own, columns, buffer, ahead, backwards)
                inputs[product.result] = Ref(buffer, tile.shape, (BLOCK_COLUMNS, 1))
            epilogue = replace(tile, inputs=inputs)
            with code.when(self.stretch.is_last):
                Walker(context, epilogue, epilogue.vector_axis(context.machine)).run()
            depth = sizes.total(p.depth for p in products)
            context.spend(down * across * depth // 2 + epilogue.work(), work)
        for room in (*rooms.values(), *self.offsets.values(), *sums):
            context.release(room.memory)

    @contextmanager
    def _stretches(self, block: Nest) -> Iterator[tuple[Nest, list[Product]]]:
        """A loop over the stretches of the sums. Yields each as products of its own."""
        if self.depth is None:
            yield block, self.products
            return
        whole, inputs = self.products[0].depth, dict(block.inputs)
        with self.context.cut(whole, self.depth) as (start, depth):
            self.stretch = _Stretch(start, self.context.size(whole - start - depth).eq(0))
            for p in self.products:
                for key, step in ((p.left, p.left_step), (p.right, p.right_step or 0)):
                    ref = block.inputs[key]
                    inputs[key] = replace(ref, offset=ref.offset + start * step)
            yield replace(block, inputs=inputs), [replace(p, depth=depth) for p in self.products]

    def _large_arrays(self, tile: Nest) -> list[Ref | None]:
        """One that the epilogue writes, and one that it reads, such as a residual.

        The last product prefetches them, since the epilogue is too short to hide the wait.
        """
        dtype = self.products[-1].result.dtype
        size = cost.guess(self.all_rows * self.all_columns) * dtype.itemsize
        operands = {x for p in self.products for x in (p.left, p.right)}
        read = [ref for x, ref in tile.inputs.items() if x not in operands]

        def is_large(ref: Ref) -> bool:
            is_alike = ref.in_memory and ref.pointer is not None and ref.pointer.dtype == dtype
            is_whole = ref.strides[0] != 0 and ref.strides[1] == 1
            return is_alike and is_whole and size >= tuning.FETCHED_RESULT_BYTES

        return [next(filter(is_large, refs), None) for refs in ([x.ref for x in tile.stores], read)]

    def _halves(self, product: Product) -> bool:
        return has_half_panel(self.context.machine, product, self.all_columns)

    def _packed(self, product: Product, block: Nest, room: Ref | None) -> _Columns:
        """A block of columns, after packing them if they were not and that pays."""
        context, dtype, size = self.context, product.result.dtype, self.context.size
        right, columns, nothing = block.inputs[product.right], size(block.shape[1]), code.const(0)
        if room is None:
            return _Columns(context.address(right), columns, nothing)
        if product.right_step is None:
            stored, wide = context.address(right), context.address(room)
            width = panel_width(context.machine, dtype)
            with code.when(self.is_widened[product]):
                context.call(
                    f"widen{storage.suffix(product.storage)}",
                    lambda name: storage.widener(name, context.machine, product.storage, width),
                    *(stored, wide, size(product.depth), columns),
                )
            return _Columns(wide, columns, nothing, stored=stored)
        down, across = size(product.right_step), size(right.strides[1])
        source, target, depth = context.address(right), context.address(room), size(product.depth)
        if product.turned:
            assert isinstance(product.storage, Format) and product.column is not None
            build = partial(microkernels.quantized_packer, context.machine, product.storage)
            first = size(block.inputs[product.column].offset)
            name = f"pack{storage.suffix(product.storage)}"
            context.call(name, build, source, down, first, target, depth, columns)
            return _Columns(target, columns, nothing)
        width, most = panel_width(context.machine, dtype), most_loose(self.context.machine, product)
        odd, known, loose = columns & (width - 1), self.all_columns % width, nothing
        if self._halves(product):
            loose = code.maximum(odd - width // 2, 0)
            loose = nothing if sizes.at_least(width // 2, known) else loose
        elif most and (not isinstance(known, int) or 0 < known <= most):
            loose = code.select(odd <= most, odd, 0)
        columns -= loose
        if product.patches is not None and product.column is not None:
            first, table = size(block.inputs[product.column].offset), self.offsets[product]
            patches.pack(context, product.patches, source, table, target, first, columns, loose)
            return _Columns(target, columns, loose, target)
        if loose.constant != 0:
            after = target + ((columns + (width - 1)) & -width) * depth
            context.call(
                f"pack_columns_{dtype.name}",
                lambda name: microkernels.column_packer(name, dtype),
                *(source + columns * across, down, across, after, depth, loose),
            )
        unit = "across" if across.constant == 1 else "down" if down.constant == 1 else "neither"
        context.call(
            f"pack_{dtype.name}_{unit}{storage.suffix(product.storage)}",
            lambda name: microkernels.packer(name, context.machine, dtype, unit, product.storage),
            *(source, down, across, target, depth, columns),
        )
        if not product.paired:
            return _Columns(target, columns, loose, target)
        length = ((columns + (self.width - 1)) & -self.width) * depth
        found = self._has_tiny(target, nothing, code.const(1), length)
        return _Columns(target, columns, loose, has_tiny=found)

    def _has_tiny(self, *rows: Reg) -> Reg:
        return self.context.call("find_tiny", pairs.tiny_finder, *rows).ne(0)

    def _prefetching(self, product: Product, left: Ref, right: Ref, row: Size) -> Ahead:
        """A strip's share of the next block, if there is one and it has dense rows or columns.

        A lone strip fetches its own panels instead, and any other the next strip.
        """
        context, size, dtype = self.context, self.context.size, product.result.dtype
        height, depth, rows = size(left.shape[0]), size(product.depth), size(self.rows)
        form, width = product.storage, panel_width(context.machine, dtype)
        panels = size(sizes.ceildiv(left.shape[1], width))

        def place(ref: Ref, offset: Size) -> Reg:
            return code.address(context.address(ref) + size(offset))

        def either(wanted: Reg, chosen: Ahead, other: Ahead) -> Ahead:
            return Ahead(*(code.select(wanted, *pair) for pair in zip(chosen, other)))

        pace = (self.strip * dtype.itemsize + panels - 1) / panels
        pace *= int(left.strides[0] == product.depth)
        whole = code.const(1 << RATE_BITS)
        ahead = Ahead(place(left, self.strip * left.strides[0]), depth * pace, pace, whole)
        line = width * storage.in_memory(form, dtype).itemsize
        start = place(right, self.block * right.strides[1])
        is_wanted = size(self.all_columns) > size(self.block)
        if self.depth is not None and product.right_step is not None:
            is_last, step = self.stretch.is_last, product.right_step
            after = place(right, self.block - self.stretch.start * step)
            start = code.select(is_last, after, place(right, product.depth * step))
            is_wanted |= ~is_last
        # The last strips take some rows of each panel.
        is_whole = product.right_step is None or right.strides[1] == product.depth
        strips = code.const(tuning.FETCHING_STRIPS)
        strips = code.select(self.is_cut | is_whole, strips, tuning.FETCHING_ROWS_STRIPS)
        sharing = code.maximum(code.minimum(rows, strips * self.strip), 1)
        before, share = size(row) - (rows - sharing), (height << RATE_BITS) / sharing
        is_wanted, before = is_wanted & (before + height > 0), code.maximum(before, 0)
        if is_whole:
            if isinstance(form, Format):
                line = -(-line * (1 + form.words) // form.group)
            leap, pace = depth * line, code.const(line)
            start += leap * panels * before / sharing
            ahead = either(is_wanted, Ahead(start, leap * share >> RATE_BITS, pace, share), ahead)
            if product.right_step is None:
                # A full strip of six fetches only two pieces for every four rows. Such gaps
                # put off the processor's own prefetching, which does better alone.
                pace *= 1 - code.cast(rows.eq(6), INT64) * int(self.strip == 6)
                own = Ahead(place(right, 0) + tuning.PREFETCH_BYTES * 2, leap, pace, whole)
                ahead = either(rows <= self.strip, own, ahead)
        elif right.strides[1] == 1 and product.right_step is not None:
            # Of a line that two panels share, the first fetches it.
            down = size(product.right_step) * (line // width)
            start += depth * before / sharing * down + min(line, 64) - 1
            ahead = either(is_wanted, Ahead(start, code.const(line), down, share), ahead)
        return ahead._replace(start=code.pointer_to(ahead.start, UINT8))

    def _multiply(
        self,
        product: Product,
        left: Ref,
        rounded: Ref,
        right: _Columns,
        buffer: Reg,
        ahead: Ahead,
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
        elif self.is_widened[product].constant == 1:
            multiply(right.panels, None)
        else:
            with code.when(self.is_widened[product]):
                multiply(right.panels, None)
            with code.otherwise():
                multiply(right.stored, product.storage)

    def _heights(self, rows: Size) -> Iterator[int]:
        """Opens a branch for each height of strip that may be wanted for these rows."""
        heights: Sequence[int] = microkernels.strip_heights(self.context.machine)
        if isinstance(rows, int):
            heights = [rows]
        elif isinstance(self.rows, int):
            heights = [height for height in (self.rows % self.strip, self.strip) if height]
        count = self.context.size(rows)
        for below, height in zip((0, *heights), heights):
            with code.when((count > below) & (count <= height)):
                yield height

    def _multiply_quantized(
        self, product: Product, left: Ref, right: _Columns, buffer: Reg
    ) -> None:
        context, form, size = self.context, product.storage, self.context.size
        assert isinstance(form, Format)
        strip, lines = storage.quantized_strip, [left.strides[0], left.shape[0]]
        if in_integers(product):
            strip = integers.strip_for(context.machine, form)
            lines = [self.all_rows * integers.rounded_words(context.machine, form)]
        arguments = [context.address(left), *map(size, lines), right.panels, buffer]
        arguments += [size(form.groups), (right.paneled + (PANEL - 1)) / PANEL]
        for height in self._heights(left.shape[0]):
            build = partial(strip, context.machine, form, height, BLOCK_COLUMNS, context.fuses_sums)
            context.call(f"{strip.__name__}_{height}{storage.suffix(form)}", build, *arguments)

    def _multiply_panels(
        self,
        product: Product,
        left: Ref,
        right: _Columns,
        buffer: Reg,
        ahead: Ahead,
        backwards: Reg | None,
        stored: Storage,
    ) -> None:
        context, dtype, size = self.context, product.result.dtype, self.context.size
        rows, usual = left.shape[0], "across" if product.left_step == 1 else "neither"
        width, depth = panel_width(context.machine, dtype), size(product.depth)
        lines = [context.address(left), size(left.strides[0])]
        panels = (right.paneled + (width - 1)) / width
        back = code.const(0) if backwards is None else code.cast(backwards, INT64)
        reread = self.all_columns * product.depth * dtype.itemsize * tuning.CACHED_PANELS
        is_cached = backwards is not None and sizes.at_least(context.machine.l2_bytes, reread)
        is_half = code.const(False, BOOL)
        if self._halves(product):
            is_half = (right.paneled & (width - 1)).ne(0)
        whole = panels - code.cast(is_half, INT64) if self._halves(product) else panels

        done, tiles = size(self.stretch.start), self.tiles.get(product.result, [None, None])

        def tile(ref: Ref | None, first: Reg) -> Tile:
            if ref is None:
                return Tile(buffer, code.const(0))
            pitch = code.select(self.stretch.is_last, size(ref.strides[0]), 0)
            return Tile(context.address(ref) + first * width, pitch)

        def multiply(height: int, add: MultiplyAdd, kind: str, unit: str = usual) -> None:
            def call(form: microkernels.Strip, first: Reg, count: Reg) -> None:
                name = f"product_{dtype.name}_{height}{kind}" + f"_{unit}" * (unit != "across")
                context.call(
                    "cached_" * form.is_cached + name + "_half" * form.is_half,
                    partial(microkernels.strip, context.machine, form, add),
                    *(*lines, size(product.left_step), size(rows)),
                    *(right.panels + first * width * depth, buffer + first * width),
                    *(depth, count, back, done),
                    *ahead._replace(start=ahead.start + first * ahead.leap),
                    *(x for ref in tiles for x in tile(ref, first)),
                )

            form = microkernels.Strip(dtype, height, unit, stored, is_cached=is_cached)
            if not (self._halves(product) and sizes.at_least(width - 1, self.all_columns)):
                call(form, code.const(0), whole)
            if self._halves(product):
                with code.when(is_half):
                    call(form._replace(is_half=True), whole, code.const(1))

        if product.paired:
            found = self._has_tiny(*lines, size(rows), depth)
            with code.when(found if right.has_tiny is None else found | right.has_tiny, rare=True):
                widened = partial(pairs.multiply_add_widened, fuses=context.fuses_sums)
                multiply(self.strip, widened, "_tiny_pairs")
            with code.otherwise():
                for height in self._heights(rows):
                    multiply(height, pairs.multiply_add, "_pairs")
        elif self._halves(product) or not sizes.at_least(
            most_loose(self.context.machine, product), self.all_columns
        ):
            plain = partial(multiply_add, fuses=context.fuses_sums)
            for height in self._heights(rows):
                with ExitStack() as branches:
                    if height == self.strip and usual != "across" and left.strides[0] == 1:
                        with code.when(size(rows).eq(height)):
                            multiply(height, plain, storage.suffix(stored), "down")
                        branches.enter_context(code.otherwise())
                    multiply(height, plain, storage.suffix(stored))
        # These come last, since a short strip writes past its panels.
        if right.room is not None and right.loose.constant != 0:
            known, machine = self.all_columns % width, context.machine
            together = 1 if known == 1 + width // 2 * self._halves(product) else 2
            with code.when(right.loose > 0):
                context.call(
                    f"dots_{dtype.name}_{together}",
                    lambda name: microkernels.dots(
                        name, machine, dtype, together, context.fuses_sums
                    ),
                    *(*lines, size(rows), right.room + panels * width * depth),
                    *(buffer + right.paneled, depth, right.loose, done),
                )
