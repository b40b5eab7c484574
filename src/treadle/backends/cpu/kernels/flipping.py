"""Some dozens of rows times a large matrix that is not packed, as live weights are.

That is too many rows for `streaming.py`, and too few to pay for packing the matrix. So the operands
change places: the rows are packed, and the matrix is read where it is. The run decides, since the
number of rows is often unknown.

A matrix with dense columns, as in `x @ w.T`, is read a strip of them at a time. Rows after the last
whole panel are left to dot products. One with dense rows is read in tiles, along a band of them.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from treadle.backends.cpu import tuning
from treadle.backends.cpu.kernels import microkernels
from treadle.backends.cpu.kernels.context import CpuContext
from treadle.backends.cpu.kernels.microkernels import (
    BLOCK_COLUMNS,
    RATE_BITS,
    TURNED_COLUMNS,
    Ahead,
    panel_width,
    tile_rows,
)
from treadle.backends.cpu.kernels.storage import in_memory, load, suffix
from treadle.backends.cpu.kernels.vectors import multiply_add
from treadle.graph import sizes
from treadle.graph.dtypes import BOOL, INT32, INT64, UINT8, DType
from treadle.graph.quantized import Format
from treadle.graph.sizes import Size
from treadle.loops import code
from treadle.loops.code import Reg
from treadle.loops.ir import Function, Machine, Type
from treadle.lower.memory import Ref
from treadle.lower.nest import Nest, Product, Storage

_TILE = 48  # So many columns are whole strips and whole vectors, on any processor.
_STRETCH = 256  # The most terms of a strip that is copied, or read in tiles: it must stay cached.
_PITCH = _STRETCH + 16


def _has_columns(product: Product) -> bool:
    return product.right_step == 1


def most_rows(machine: Machine, nest: Nest, products: list[Product]) -> int:
    """Up to how many rows this can be quicker than packing the matrix."""
    most, columns = tuning.FLIPPED_ROWS, nest.shape[-1]
    reads_tiles = tile_rows(machine) >= 12  # A shorter strip would wait for each of their rows.
    if len({(p.result.dtype, _has_columns(p)) for p in products}) > 1:
        return 0
    for p in products:
        is_plain = not (p.paired or p.upper or p.patches or isinstance(p.storage, Format))
        if not (is_plain and p.left_step == 1 and p.right_step is not None):
            return 0
        if not (isinstance(p.depth, int) and isinstance(columns, int) and p.depth and columns):
            return 0
        cached = machine.l2_bytes // (p.depth * p.result.dtype.itemsize)
        if _has_columns(p):
            most = min(most, cached)
        elif not reads_tiles or nest.inputs[p.right].strides[-1] != 1 or columns <= cached:
            return 0
        if p.storage is not None or not _has_columns(p):  # Packing then adds less.
            most = min(most, tuning.FLIPPED_ROWS // 2)
        # The rows and the results are transposed, in place of the matrix.
        most = min(most, p.depth * columns // (tuning.FLIPPING_COST * (p.depth + columns)))
    return most if most > tuning.DOTTED_ROWS else 0


def columns_together(product: Product) -> int:
    return _TILE if _has_columns(product) else tuning.BAND_TILES * _TILE


def pitch(product: Product) -> int:
    """How far apart the rows of their results are."""
    return TURNED_COLUMNS if _has_columns(product) else columns_together(product) + 32


def _grain(machine: Machine, dtype: DType) -> int:
    """A tall strip is as quick on half a panel."""
    return panel_width(machine, dtype) // (2 if tile_rows(machine) >= 12 else 1)


def count(context: CpuContext, product: Product, rows: Size) -> Reg:
    """How many rows are packed, with some spare ones if the last panel is nearly full."""
    machine, dtype, given = context.machine, product.result.dtype, context.size(rows)
    grain = _grain(machine, dtype)
    if _has_columns(product):
        taken = (given + (grain // 4 - 1)) & -grain
    else:  # All of them or none, since a second pass over the matrix would cost too much.
        width = panel_width(machine, dtype)
        taken = code.select(given <= grain, grain, (given + (width - 1)) & -width)
        taken = code.select(taken - given < grain // 4, taken, 0)
    is_few = sizes.at_least(tuning.DOTTED_ROWS, rows)
    return code.const(0) if is_few else code.select(given > tuning.DOTTED_ROWS, taken, 0)


def suits(context: CpuContext, product: Product, rows: Size) -> Reg:
    """Whether what `count` leaves of so many rows is few enough to be streamed."""
    return code.const(True, BOOL) if _has_columns(product) else count(context, product, rows) > 0


def _stretch(product: Product, rows: Reg) -> Reg:
    """How much of the sums is taken at a time."""
    if not _has_columns(product):  # Few rows wait for memory, which is slower for a tall tile.
        return code.minimum(rows * 4, _STRETCH // (1 if product.storage is None else 4))
    assert isinstance(product.depth, int)
    return code.const(product.depth if product.storage is None else _STRETCH)


def pack(context: CpuContext, nest: Nest, products: list[Product]) -> dict[Product, Ref]:
    """Each product's rows in panels, stretch after stretch. Those that can, share them."""
    keys = {p: (nest.inputs[p.left], p.depth, p.storage is None) for p in products}
    alike = {key: p for p, key in keys.items()}
    made = {key: _packed(context, p, key[0]) for key, p in alike.items()}
    return {p: made[key] for p, key in keys.items()}


def _packed(context: CpuContext, product: Product, left: Ref) -> Ref:
    machine, dtype, size, rows = context.machine, product.result.dtype, context.size, left.shape[0]
    width, depth = panel_width(machine, dtype), size(product.depth)
    room = context.allocate(dtype, (rows + width, product.depth))
    taken = count(context, product, rows)
    stretch = _stretch(product, taken)
    with code.when(taken > 0), code.loop(0, depth, stretch) as k:
        context.call(
            f"pack_{dtype.name}_down",
            lambda name: microkernels.packer(name, machine, dtype, "down", None),
            *(context.address(left) + k, code.const(1), size(left.strides[0])),
            context.address(room) + k * ((taken + (width - 1)) & -width),
            *(code.minimum(stretch, depth - k), code.minimum(taken, size(rows))),
        )
    return room


def multiply(
    context: CpuContext, product: Product, panels: Ref, rows: Size, right: Ref, target: Reg
) -> None:
    """For up to `columns_together`, and as many of these rows as `count` says."""
    dtype, size, taken = product.result.dtype, context.size, count(context, product, rows)
    wide = tile_rows(context.machine) * _PITCH if _has_columns(product) else _STRETCH * _TILE
    room = context.allocate(dtype, (columns_together(product) * BLOCK_COLUMNS + wide,))
    kind, apart = ("", right.strides[1]) if _has_columns(product) else ("_rows", product.right_step)
    assert apart is not None
    with code.when(taken > 0):
        context.call(
            f"flipped{kind}_{dtype.name}{suffix(product.storage)}",
            partial(_multiplier, context, product),
            *(context.address(panels), context.address(right), size(apart), target),
            *(context.address(room), taken, size(product.depth), size(right.shape[1])),
            _stretch(product, taken),
        )
    context.release(room.memory)


class _Block(NamedTuple):
    """Some columns of the matrix, and the packed rows that they are multiplied by."""

    panels: Reg
    matrix: Reg
    apart: Reg  # Its dense columns or rows.
    sums: Reg  # Transposed, in rows of `BLOCK_COLUMNS`.
    wide: Reg  # Room for a copy of a part of the matrix.
    rows: Reg
    depth: Reg
    columns: Reg
    stretch: Reg


def _multiplier(context: CpuContext, product: Product, name: str) -> Function:
    dtype, word = product.result.dtype, Type(INT64)
    pointer, stored = Type(dtype, 1, True), Type(in_memory(product.storage, dtype), 1, True)
    with code.function(name, pointer, stored, word, pointer, pointer, *[word] * 4) as (made, given):
        a, b, apart, c, sums, rows, depth, columns, stretch = given
        wide = sums + columns_together(product) * BLOCK_COLUMNS
        block = _Block(a, b, apart, sums, wide, rows, depth, columns, stretch)
        (_by_strips if _has_columns(product) else _by_tiles)(context, product.storage, block)
        context.call(
            f"turn_{dtype.name}" + "_band" * (not _has_columns(product)),
            lambda name: microkernels.turner(name, context.machine, dtype, pitch(product)),
            *(sums, code.const(BLOCK_COLUMNS), c, rows, columns),
        )
    return made


def _panel_count(machine: Machine, block: _Block) -> Reg:
    width = panel_width(machine, block.sums.dtype)
    return (block.rows + (width - 1)) / width


def _by_strips(context: CpuContext, storage: Storage, block: _Block) -> None:
    machine, height = context.machine, tile_rows(context.machine)
    _, b, apart, _, wide, _, depth, columns, stretch = block
    panels = _panel_count(machine, block)
    # Each panel prefetches its share of the next strip, if that is one piece of memory.
    pace = code.select(apart.eq(depth), (height * b.dtype.itemsize + panels - 1) / panels, 0)
    with code.loop(0, columns, height) as j, code.loop(0, depth, stretch) as k:
        length, lines = code.minimum(stretch, depth - k), code.minimum(columns - j, height)
        strip, down = b + j * apart + k, apart
        if storage is not None:
            _widen(machine, storage, strip, apart, wide, lines, length)
            strip, down = wide, code.const(_PITCH)
        upcoming = code.pointer_to(b + (j + height) * apart + k * height, UINT8)
        ahead = Ahead(upcoming, length * pace, pace, code.const(1 << RATE_BITS))
        _strip(context, block, "across", (strip, down, code.const(1), lines), j, k, length, ahead)


def _by_tiles(context: CpuContext, storage: Storage, block: _Block) -> None:
    machine, height = context.machine, tile_rows(context.machine)
    _, b, apart, _, wide, _, depth, columns, stretch = block
    panels, pace = _panel_count(machine, block), apart * b.dtype.itemsize
    with code.loop(0, depth, stretch) as k, code.loop(0, columns, _TILE) as first:
        length, across = code.minimum(stretch, depth - k), code.minimum(columns - first, _TILE)
        start = b + k * apart + first
        is_copied = (across % height).ne(0) if storage is None else code.const(True, BOOL)
        with code.when(is_copied):
            _copy_tile(machine, storage, start, apart, wide, length, across)
        tile, along = wide, code.const(_TILE)
        if storage is None:
            chosen = code.select(is_copied, code.address(wide), code.address(start))
            tile, along = code.pointer_to(chosen, wide.dtype), code.select(is_copied, along, apart)
        # The next tile is beside this one, or starts the next band, or the next block.
        below = code.select(k + stretch < depth, (k + stretch) * apart, columns)
        after = b + code.select(first + _TILE < columns, k * apart + first + _TILE, below)
        with code.loop(0, across, height) as j:
            upcoming = code.pointer_to(after + j, UINT8)
            ahead = Ahead(upcoming, stretch / panels * pace, pace, (1 << RATE_BITS) / panels)
            strip = (tile + j, code.const(1), along, code.const(height))
            _strip(context, block, "down", strip, first + j, k, length, ahead)


def _strip(
    context: CpuContext,
    block: _Block,
    unit: str,
    strip: tuple[Reg, Reg, Reg, Reg],
    column: Reg,
    k: Reg,
    length: Reg,
    ahead: Ahead,
) -> None:
    """Adds `length` terms from `k` on to the sums of a few columns. `strip` is where those are,
    their two strides and their number."""
    machine, dtype, sums, zero = context.machine, block.sums.dtype, block.sums, code.const(0)
    width, panels = panel_width(machine, dtype), _panel_count(machine, block)
    form = microkernels.Strip(dtype, tile_rows(machine), unit, None)
    add, whole = partial(multiply_add, fuses=context.fuses_sums), block.rows / width

    def call(form: microkernels.Strip, first: Reg, count: Reg) -> None:
        kind = f"_{unit}" * (unit != "across") + "_half" * form.is_half
        context.call(
            f"product_{dtype.name}_{form.rows}{kind}",
            partial(microkernels.strip, machine, form, add),
            *(*strip, block.panels + (k * panels + first * length) * width),
            *(sums + column * BLOCK_COLUMNS + first * width, length, count, zero, k),
            *ahead._replace(start=ahead.start + first * ahead.leap),
            *(sums, zero, sums, zero),
        )

    call(form, zero, whole)
    if _grain(machine, dtype) < width:
        call(form._replace(is_half=True), whole, panels - whole)


def _copy_tile(
    machine: Machine, storage: Storage, b: Reg, apart: Reg, wide: Reg, lines: Reg, length: Reg
) -> None:
    lanes, places = machine.lanes(wide.dtype), range(0, _TILE, machine.lanes(wide.dtype))
    masks = [code.ramp(lanes, INT32) < code.cast(length - j, INT32) for j in places]
    with code.loop(0, lines) as line:
        for j, mask in zip(places, masks):
            x = load(storage, machine, b + line * apart + j, lanes, mask)
            code.store(wide + line * _TILE + j, x)


def _widen(
    machine: Machine, storage: Storage, b: Reg, apart: Reg, wide: Reg, lines: Reg, length: Reg
) -> None:
    step = 4 * machine.lanes(wide.dtype)
    whole = length & -step
    rest = code.ramp(step, INT32) < code.cast(length - whole, INT32)
    with code.loop(0, lines) as line:
        source, target = b + line * apart, wide + line * _PITCH
        with code.loop(0, whole, step) as k:
            code.store(target + k, load(storage, machine, source + k, step))
        with code.when(whole < length):
            code.store(target + whole, load(storage, machine, source + whole, step, rest))
