"""A few rows times a row-major matrix that is not packed, as weights passed to each call are.

Such a product takes about as long as reading the matrix, so packing it would double the time, and
going down its columns would defeat the processor's prefetching. Instead it is read in the order of
memory, a band of rows at a time, and each band is added to sums that stay in the cache.
A matrix whose columns are dense is read in that order too, as dot products.
"""

from __future__ import annotations

import itertools
from dataclasses import replace
from functools import partial

from treadle.backends.cpu import tuning
from treadle.backends.cpu.kernels import flipping, pairs, vectors
from treadle.backends.cpu.kernels.context import CpuContext
from treadle.backends.cpu.kernels.microkernels import panel_width, tile_rows
from treadle.backends.cpu.kernels.storage import four_columns, in_memory, load, suffix
from treadle.backends.cpu.kernels.vectors import multiply_add
from treadle.backends.cpu.kernels.walker import Walker
from treadle.graph import cost, sizes
from treadle.graph.dtypes import INT32, INT64, DType
from treadle.graph.quantized import PANEL, Format
from treadle.graph.sizes import Size
from treadle.loops import code
from treadle.loops.code import Reg
from treadle.loops.ir import Function, Machine, Type
from treadle.lower.memory import Ref
from treadle.lower.nest import Nest, Product, Storage

COLUMNS = 4096  # Done together, and the least that is worth handing to another thread.
_DOTTED_COLUMNS = 4  # The most that are done together as dot products.
_GROUPS = (4, 2, 1)  # The numbers of rows that take a band at once, if the total is not known.


def most_rows(machine: Machine, nest: Nest, products: list[Product]) -> int:
    """Up to how many rows this is quicker than packing; -1 if it cannot be done."""
    others = [p for p in products if not _is_dotted(p)]
    if any(p.right_step is None or nest.inputs[p.right].strides[-1] != 1 for p in others):
        return -1
    if not others:
        return dotted_rows(machine, min(cost.guess(p.depth) for p in products))
    column = sizes.total(p.depth * p.result.dtype.itemsize for p in products)
    # The further away the matrix is, the more it costs to pack.
    caches = cost.guess(column * nest.shape[-1]) / machine.l2_bytes
    return tile_rows(machine) - 1 if caches <= 1 else 16 if caches <= 32 else 32


def dotted_rows(machine: Machine, depth: int) -> int:
    """Adding up each dot product's lanes costs less than packing, up to so many rows."""
    return min(depth * 8 // machine.vector_bytes, tuning.DOTTED_ROWS)


def _is_dotted(product: Product) -> bool:
    return product.left_step == 1 and (product.right_step == 1 or product.turned)


def run_streamed(context: CpuContext, nest: Nest, products: list[Product], flips: bool) -> None:
    """Write a nest whose two axes are the products' rows and columns.

    If it `flips`, `flipping.py` takes the rows that suit it.
    """
    step: Size = COLUMNS
    flipped: dict[Product, Ref] = {}
    taken = flipping.count(context, products[0], nest.shape[0]) if flips else code.const(0)
    if taken.constant != 0:
        flipped = flipping.pack(context, nest, products)
        together = flipping.columns_together(products[0])
        step = context.symbol(code.select(taken > 0, together, code.const(step)), 1, step)
    with context.cut(nest.shape[1], step) as stretch:
        block = nest.narrowed(1, *stretch)
        inputs = dict(block.inputs)
        for p in products:
            left, right = inputs.pop(p.left), inputs.pop(p.right)
            if _is_dotted(p):
                first = 0 if p.column is None else inputs.pop(p.column).offset
                inputs[p.result] = _dot(context, p, left, right, first, flipped.get(p))
            else:
                inputs[p.result] = _multiply(context, p, left, right, flipped.get(p))
        epilogue = replace(block, inputs=inputs)
        Walker(context, epilogue, epilogue.vector_axis(context.machine)).run()
        for p in products:
            context.release(inputs[p.result].memory)
    for panels in flipped.values():
        context.release(panels.memory)


def _multiply(
    context: CpuContext, product: Product, left: Ref, right: Ref, panels: Ref | None
) -> Ref:
    machine, dtype = context.machine, product.result.dtype
    (rows, columns), width = left.shape, panel_width(machine, dtype)
    # A spare panel keeps the rows of sums out of each other's sets in the cache.
    pitch = (sizes.ceildiv(columns, width) + 1) * width
    spare, taken = tile_rows(machine) * tuning.STREAMED_ROWS, code.const(0)
    if panels is not None:
        pitch = sizes.maximum(pitch, flipping.pitch(product))
        spare, taken = width * flipping.pitch(product), flipping.count(context, product, rows)
    room = context.allocate(dtype, (rows * pitch + spare,))
    if panels is not None:
        flipping.multiply(context, product, panels, rows, right, context.address(room))
        context.spend(rows * columns * product.depth, rows * columns * product.depth)
    if not taken.constant:
        with code.when(taken.eq(0)):
            _by_bands(context, product, left, right, context.address(room), pitch)
    return replace(room, shape=left.shape, strides=(pitch, 1))


def _by_bands(
    context: CpuContext, product: Product, left: Ref, right: Ref, sums: Reg, pitch: Size
) -> None:
    assert product.right_step is not None
    machine, dtype, size = context.machine, product.result.dtype, context.size
    (rows, columns), width = left.shape, panel_width(machine, dtype)
    down, apart = size(left.strides[0]), size(product.right_step)
    with code.loop(0, size(rows * pitch), width) as j:
        code.store(sums + j, code.const(0, dtype, width))
    heights: tuple[int, ...] = _GROUPS
    if isinstance(rows, int) and 0 < rows <= tile_rows(machine):
        heights = (rows,)
    with context.cut(product.depth, tuning.STREAMED_ROWS) as (k, depth):
        a = context.address(left) + size(k * product.left_step)
        b = context.address(right) + size(k) * apart
        done: Size = 0
        for height in heights:
            start, done = done, rows // height * height
            if start == done:
                continue
            build = partial(_adder, machine, dtype, height, context.fuses_sums, product.storage)
            with code.loop(size(start), size(done), height) as row:
                context.call(
                    f"stream_{dtype.name}_{height}{suffix(product.storage)}",
                    build,
                    *(a + row * down, down, size(product.left_step), b, apart),
                    *(sums + row * size(pitch), size(pitch), sums + size(rows * pitch)),
                    *(size(depth), size(columns)),
                )
        context.spend(rows * columns * depth, rows * columns * product.depth)


def _adder(
    machine: Machine, dtype: DType, rows: int, fuses: bool, storage: Storage, name: str
) -> Function:
    """Adds `a @ b`, for one band of `b`, to `c`, whose rows are a whole number of panels long."""
    pointer, word, width = Type(dtype, 1, True), Type(INT64), panel_width(machine, dtype)
    stored = Type(in_memory(storage, dtype), 1, True)
    types = (pointer, word, word, stored, word, pointer, word, pointer, word, word)
    with code.function(name, *types) as (made, given):
        a, down, along, b, apart, c, pitch, spare, depth, columns = given
        # One row's factors stay in registers. More would spill, so they are read each time.
        factors = code.local(dtype, tuning.STREAMED_ROWS) if rows == 1 else spare
        whole = code.select(depth.eq(tuning.STREAMED_ROWS), columns & -width, 0)
        with code.when(whole > 0):
            for r, k in itertools.product(range(rows), range(tuning.STREAMED_ROWS)):
                factors[r * tuning.STREAMED_ROWS + k] = a[down * r + along * k]
            with code.loop(0, whole, width) as j:
                sums = [code.load(c + pitch * r + j, width) for r in range(rows)]
                for k in range(tuning.STREAMED_ROWS):
                    right = load(storage, machine, b + apart * k + j, width)
                    for r in range(rows):
                        sums[r] = multiply_add(
                            factors[r * tuning.STREAMED_ROWS + k], right, sums[r], fuses
                        )
                for r, total in enumerate(sums):
                    code.store(c + pitch * r + j, total)
        with code.loop(whole, columns, width) as j:  # A part of a panel, or of a band.
            mask = code.ramp(width, INT32) < code.cast(columns - j, INT32)
            totals = [code.Variable(code.load(c + pitch * r + j, width)) for r in range(rows)]
            with code.loop(0, depth) as step:
                right = load(storage, machine, b + apart * step + j, width, mask)
                for r, kept in enumerate(totals):
                    kept.set(multiply_add(a[down * r + along * step], right, kept.get(), fuses))
            for r, kept in enumerate(totals):
                code.store(c + pitch * r + j, kept.get())
    return made


def _dot(
    context: CpuContext, product: Product, left: Ref, right: Ref, first: Size, panels: Ref | None
) -> Ref:
    """`first` is the number of the first column, in a quantized matrix."""
    assert product.right_step is not None
    dtype, size, (rows, columns) = product.result.dtype, context.size, left.shape
    pitch = columns + _DOTTED_COLUMNS  # The kernel writes past the last row and column.
    pitch = pitch if panels is None else sizes.maximum(pitch, flipping.pitch(product))
    room, taken = context.allocate(dtype, (rows + 3, pitch)), code.const(0)
    if panels is not None:
        taken = flipping.count(context, product, rows)
        flipping.multiply(context, product, panels, rows, right, context.address(room))
    down, count = size(left.strides[0]), size(rows) - taken
    operands = context.address(left) + taken * down, down, context.address(right)
    apart = product.right_step if product.turned else right.strides[1]
    results = context.address(room) + taken * size(pitch), size(pitch)
    arguments = (*operands, *results, count, *map(size, (apart, first, product.depth, columns)))
    add = pairs.multiply_add_widened if product.paired else multiply_add
    # Three or four rows go together, whichever repeats fewer.
    by_three = (count + 2) / 3 * 3 < (count + 3) / 4 * 4
    chosen = code.select(count < 3, count, code.select(by_three, 3, 4))
    for height in range(1, 5):
        if chosen.constant in (None, height):
            options = (
                context.machine,
                dtype,
                height,
                partial(add, fuses=context.fuses_sums),
                product.storage,
            )
            name = f"dot_{dtype.name}_{height}{suffix(product.storage)}" + "_pairs" * product.paired
            with code.when(chosen.eq(height)):
                context.call(name, partial(_dotter, *options), *arguments)
    context.spend(rows * columns * product.depth, rows * columns * product.depth)
    return replace(room, shape=left.shape)


def _dotter(
    machine: Machine,
    dtype: DType,
    height: int,
    add: vectors.MultiplyAdd,
    storage: Storage,
    name: str,
) -> Function:
    """`c = a @ b`, for dense rows and columns. At the edges the last of either is repeated.

    The columns are `apart`, or for a quantized matrix its panels are.
    """
    pointer, word, lanes = Type(dtype, 1, True), Type(INT64), machine.lanes(dtype)
    stored = Type(in_memory(storage, dtype), 1, True)
    together = 3 if height > 2 and machine.vector_registers < 32 else _DOTTED_COLUMNS
    wide = lanes * (2 if height == 1 else 1)  # One row needs more sums to hide the latency.
    if isinstance(storage, Format):
        together, wide = 4, min(wide, PANEL)
    # Short columns that are neighbours would make only one stream, and memory is quicker with four.
    is_spread = height == 1 and storage is not None and not isinstance(storage, Format)
    with code.function(name, pointer, word, stored, pointer, *[word] * 6) as (made, given):
        a, down, b, c, pitch, rows, apart, start, depth, columns = given
        whole, passes = depth & -wide, (rows + (height - 1)) / height
        rest = code.ramp(wide, INT32) < code.cast(depth - whole, INT32)
        # Each pass over these columns prefetches its share of those after the next.
        pace = (passes + (together - 1)) / code.maximum(passes, 1)
        span = (columns + (together - 1)) / together
        firsts = code.loop(0, span) if is_spread else code.loop(0, columns, together)
        with firsts as j, code.loop(0, passes) as turn:
            i = turn * height
            lines = vectors.row_starts(a + i * down, down, rows - i, height)
            starts = vectors.row_starts(b + j * apart, apart, columns - j, together)
            if is_spread:
                chosen = [code.minimum(j + span * p, columns - 1) for p in range(together)]
                starts = [b + column * apart for column in chosen]
            upcoming = b + (j + 2 * together) * apart + together * apart * turn / passes
            sums = [[code.Variable(code.const(0, dtype, wide)) for _ in starts] for _ in lines]

            def read(k: Reg, mask: Reg | None) -> list[Reg]:
                if isinstance(storage, Format):
                    panel = b + k / PANEL * apart + (k & (PANEL - 1))
                    return four_columns(storage, panel, start + j, wide)
                count = -(-together * wide * stored.dtype.itemsize // 64)
                if is_spread:
                    places = [column + 2 * apart + k for column in starts]
                else:
                    places = [upcoming + k * pace + pace * (n * wide) / count for n in range(count)]
                for place in places if mask is None else ():
                    code.prefetch(place)
                return [load(storage, machine, column + k, wide, mask) for column in starts]

            def advance(k: Reg, mask: Reg | None) -> None:
                rights = read(k, mask)
                for line, row in zip(lines, sums):
                    left = code.load(line + k, wide, mask)
                    for right, total in zip(rights, row):
                        total.set(add(left, right, total.get()))

            with code.loop(0, whole, wide) as k:
                advance(k, None)
            if not isinstance(storage, Format):  # That has whole panels.
                with code.when(whole < depth):
                    advance(whole, rest)
            totals = [vectors.fold("add", x.get(), lanes) for row in sums for x in row]
            folded = [vectors.sums_of(totals[k : k + lanes]) for k in range(0, len(totals), lanes)]
            for r in range(height):
                first = r * together
                low, high = folded[first // lanes], folded[(first + together - 1) // lanes]
                own = code.shuffle(low, high, range(first % lanes, first % lanes + together))
                results = c + (i + r) * pitch
                if is_spread:
                    for p, column in enumerate(chosen):
                        results[column] = code.extract(own, p)
                else:
                    code.store(results + j, own)
    return made
