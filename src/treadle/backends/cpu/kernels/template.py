"""The register-tiled matrix product, with the rest of its kernel as an epilogue.

For each block of columns whose panels fit in the second cache, every strip of rows is multiplied
into a small buffer, and the kernel's other nodes then read it from the first cache. The left
operand is never packed: each of its elements is broadcast straight from where it is.

A right operand that is stored small is widened as it is loaded (`storage.py`). For many rows each
block is widened first, so that this is done only once.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from treadle.backends.cpu import tuning
from treadle.backends.cpu.kernels import integers, microkernels, pairs, patches, storage, streaming
from treadle.backends.cpu.kernels.context import CpuContext
from treadle.backends.cpu.kernels.microkernels import (
    BLOCK_COLUMNS,
    RATE_BITS,
    Ahead,
    panel_width,
    tile_rows,
)
from treadle.backends.cpu.kernels.vectors import MultiplyAdd, multiply_add
from treadle.backends.cpu.kernels.walker import Walker
from treadle.graph import cost, sizes
from treadle.graph.dtypes import BOOL, FLOAT64, INT32, INT64, UINT8
from treadle.graph.ir import Value
from treadle.graph.quantized import PANEL, Format
from treadle.graph.sizes import Shape, Size
from treadle.graph.window import Window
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
    # Packed weights that no loop keeps cached take longer still.
    reading = 4 if trip is None and all(p.right_step is None for p in products) else 2
    work = sizes.product([*batch, rows + reading, columns + 2, depth // 2 + nest.operations()])
    is_upper = all(p.upper for p in products)
    long = [axis for axis, n in enumerate(batch) if isinstance(n, int) and n >= 4]
    if long or (batch and cost.guess(rows * columns * depth) < tuning.THREAD_WORK * 8):
        axis, grain, least = (long or [0])[0], 1, 1
    elif is_upper or _prefers_columns(
        context.machine, cost.guess(rows), cost.guess(columns), width
    ):
        axis, grain, least = len(batch) + 1, width, tuning.PIECE_COLUMNS
    else:
        axis, grain, least = len(batch), tile_rows(context.machine), tuning.PIECE_ROWS
    most = streaming.most_rows(context.machine, nest, products)
    if sizes.at_least(most, rows) and axis >= len(batch):
        axis, grain, least = len(batch) + 1, width, streaming.COLUMNS
    parts = context.parts(work, sizes.ceildiv(nest.shape[axis], grain))
    pieces = context.pieces(work, nest.shape[axis] // least, parts)
    rounded = _round_lefts(context, nest, products)
    nest = replace(nest, inputs=nest.inputs | dict(rounded.values()))
    with code.task(parts, pieces) as (part, count):
        if parts is not None and is_upper and axis > len(batch):
            nest = nest.narrowed(axis, *_equal_area(context, columns, part, count, grain))
        elif parts is not None:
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
                keys = {product: key for product, (key, _) in rounded.items()}
                _Matrix(context, nest, products, width, (rows, columns), keys).run(trip, work)
    for _, room in rounded.values():
        context.release(room.memory)
    return parts is not None


def _equal_area(
    context: CpuContext, columns: Size, part: Reg, parts: Reg, grain: int
) -> tuple[Size, Size]:
    """`context.share` for the columns of a triangle."""

    def edge(k: Reg) -> Reg:
        share = code.apply("sqrt", code.cast(k, FLOAT64) / code.cast(parts, FLOAT64))
        grains = code.cast(context.size(sizes.ceildiv(columns, grain)), FLOAT64)
        return code.minimum(code.cast(grains * share + 0.5, INT64) * grain, context.size(columns))

    return context.symbol(edge(part), 0), context.symbol(edge(part + 1) - edge(part), 0, columns)


def _is_widened(context: CpuContext, product: Product, rows: Size) -> Reg:
    """Whether there are so many rows that its stored panels are best widened ahead."""
    if product.storage is None or _stays_in_integers(context.machine, product):
        return code.const(False, BOOL)
    return context.size(rows) > storage.most_rows(context.machine, product.storage)


def _round_lefts(
    context: CpuContext, nest: Nest, products: list[Product]
) -> dict[Product, tuple[Value, Ref]]:
    """A further input of the nest for each product in integers. Those that can, share one."""
    made: dict[object, tuple[Value, Ref]] = {}
    rounded = {}
    for product in filter(_in_integers, products):
        left, form = nest.inputs[product.left], product.storage
        assert isinstance(form, Format)
        if (key := (left, form._replace(rows=0))) not in made:
            is_wanted = ~_is_widened(context, product, nest.shape[-2])
            made[key] = Value(INT32), integers.rounded(context, left, form, is_wanted)
        rounded[product] = made[key]
    return rounded


def _in_integers(product: Product) -> bool:
    form = product.storage
    is_rounded = isinstance(form, Format) and form.rounds and integers.largest_code(form) >= 127
    return is_rounded and not product.turned


def _stays_in_integers(machine: Machine, product: Product) -> bool:
    form = product.storage
    return (
        isinstance(form, Format) and _in_integers(product) and integers.beats_floats(machine, form)
    )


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
        whole: Shape,
        rounded: dict[Product, Value],
    ) -> None:
        self.all_rows, self.all_columns = whole  # Those of every share.
        self.rounded = rounded
        self.context, self.nest, self.products, self.width = context, nest, products, width
        self.rows, self.columns = nest.shape
        self.strip = tile_rows(context.machine)
        self.is_widened = {p: _is_widened(context, p, self.all_rows) for p in products}
        self.block = self._block_columns()

    def _block_columns(self) -> Size:
        machine = self.context.machine
        column = sizes.total(
            p.depth * (1 if _stays_in_integers(machine, p) else p.result.dtype.itemsize)
            for p in self.products
        )
        room = min(max(tuning.BLOCK_BYTES, machine.l2_bytes // 4), machine.l2_bytes // 2)
        panels = (room // self.width) // sizes.maximum(column, 1)
        if isinstance(panels, int) and panels > 4:
            panels -= panels % 4
        size, most = self.context.size, BLOCK_COLUMNS // self.width
        # With few rows a block is soon done, so a small one lets fetching the next overlap with it.
        count = code.minimum(size(panels), size(self.rows // 16 * 2))
        # A short strip takes four panels at once.
        least = code.select(size(self.rows) < self.strip, 4, 1 if self.strip > 6 else 2)
        count = code.minimum(code.maximum(count, least), most)
        if all(p.right_step is None for p in self.products):  # One strip reads nothing twice.
            is_lone = size(self.rows) <= self.strip
            for is_widened in self.is_widened.values():
                is_lone &= ~is_widened
            count = code.select(is_lone, most, count)
        return self.context.symbol(count, 1, most) * self.width

    def run(self, trip: Reg | None, work: Size) -> None:
        context, backwards = self.context, None
        is_packed = all(p.right_step is None for p in self.products)
        if trip is not None and is_packed and sizes.at_least(self.strip - 1, self.rows):
            # A few rows wait for their panels, so start with those that the last trip left cached.
            backwards = (trip & 1).ne(0)
        buffers = [code.local(p.result.dtype, self.strip * BLOCK_COLUMNS) for p in self.products]
        rooms = {
            p: context.allocate(
                p.result.dtype, (self.block + self.width * self._halves(p), p.depth)
            )
            for p in self.products
            if p.right_step is not None or self.is_widened[p].constant != 0
        }
        self.offsets = {
            p: patches.row_offsets(context, p.patches) for p in self.products if p.patches
        }
        with ExitStack() as loops:
            column, across = loops.enter_context(context.cut(self.columns, self.block, backwards))
            block = self.nest.narrowed(1, column, across)
            packed = [self._packed(p, block, rooms.get(p)) for p in self.products]
            row, down = loops.enter_context(context.cut(self.rows, self.strip))
            if all(p.upper for p in self.products) and (number := self.products[0].column):
                end = context.size(block.inputs[number].offset + across)
                loops.enter_context(code.when(context.size(row) < end))
            tile = block.narrowed(0, row, down)
            inputs = dict(tile.inputs)
            for product, columns, buffer in zip(self.products, packed, buffers):
                left, right = inputs.pop(product.left), inputs.pop(product.right)
                ahead = self._prefetching(product, left, right, row)
                own = tile.inputs[self.rounded.get(product, product.left)]
                inputs.pop(self.rounded.get(product, product.left), None)
                self._multiply(product, left, own, columns, buffer, ahead, backwards)
                inputs[product.result] = Ref(buffer, tile.shape, (BLOCK_COLUMNS, 1))
            epilogue = replace(tile, inputs=inputs)
            Walker(context, epilogue, epilogue.vector_axis(context.machine)).run()
            depth = sizes.total(p.depth for p in self.products)
            context.spend(down * across * depth // 2 + epilogue.work(), work)
        for room in (*rooms.values(), *self.offsets.values()):
            context.release(room.memory)

    def _halves(self, product: Product) -> bool:
        """Whether the last panel is taken as half a one. A few columns may then follow that."""
        is_plain = product.storage is None and not product.paired
        machine, dtype = self.context.machine, product.result.dtype
        return is_plain and microkernels.ends_in_half(
            machine, dtype, self.all_columns, self._most_loose(product)
        )

    def _most_loose(self, product: Product) -> int:
        """Up to how many columns after the last whole panel are done as dot products."""
        is_plain = product.storage is None and not product.paired
        if product.left_step != 1 or product.right_step is None or not is_plain:
            return 0
        depth = cost.guess(product.depth)
        return microkernels.most_loose(self.context.machine, product.result.dtype, depth)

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
        width, most = panel_width(context.machine, dtype), self._most_loose(product)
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
        # The last strips take some rows of each panel.
        is_whole = product.right_step is None or right.strides[1] == product.depth
        strips = tuning.FETCHING_STRIPS if is_whole else tuning.FETCHING_ROWS_STRIPS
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
                # A full strip of six fetches only two pieces for every four rows.
                skip = code.cast(rows.eq(6), INT64) * int(self.strip == 6)
                start = place(right, 0) + tuning.PREFETCH_BYTES * 2
                own = Ahead(start, leap, pace << skip, whole >> skip)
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
        if _in_integers(product):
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

        def multiply(height: int, add: MultiplyAdd, kind: str, unit: str = usual) -> None:
            def call(form: microkernels.Strip, first: Reg, count: Reg) -> None:
                name = f"product_{dtype.name}_{height}{kind}" + f"_{unit}" * (unit != "across")
                context.call(
                    "cached_" * form.is_cached + name + "_half" * form.is_half,
                    partial(microkernels.strip, context.machine, form, add),
                    *(*lines, size(product.left_step), size(rows)),
                    *(right.panels + first * width * depth, buffer + first * width),
                    *(depth, count, back, *ahead._replace(start=ahead.start + first * ahead.leap)),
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
            self._most_loose(product), self.all_columns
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
                    *(buffer + right.paneled, depth, right.loose),
                )
