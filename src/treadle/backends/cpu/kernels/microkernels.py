"""The innermost functions of products and transposes: packing panels, and multiplying by them.

A panel is a few columns of the right operand, stored row after row. Each function is written once
for a program, however many products use it.
"""

from __future__ import annotations

import itertools
from functools import partial
from typing import NamedTuple

from treadle.backends.cpu import tuning
from treadle.backends.cpu.kernels import vectors
from treadle.backends.cpu.kernels.storage import four_columns, in_memory, in_order, load, load_dealt
from treadle.backends.cpu.kernels.vectors import MultiplyAdd, multiply_add, row_starts
from treadle.graph.dtypes import FLOAT32, INT32, INT64, UINT8, DType
from treadle.graph.quantized import INT16, PANEL, Format
from treadle.graph.sizes import Size
from treadle.loops import code
from treadle.loops.code import Reg
from treadle.loops.ir import Function, Machine, Type
from treadle.lower.nest import Storage

BLOCK_COLUMNS = 256  # The length of a row in the buffer that a strip's results go to.
TURNED_COLUMNS = 64
RATE_BITS = 16
_WORD = Type(INT64)


def panel_width(machine: Machine, dtype: DType) -> int:
    count = 2 if machine.vector_bytes >= 32 else machine.vector_registers // 8
    return machine.lanes(dtype) * count


def most_loose(machine: Machine, dtype: DType, depth: int) -> int:
    """Up to how many columns `dots` is quicker than a panel."""
    lanes, width = machine.lanes(dtype), panel_width(machine, dtype)
    return min(depth * width // (depth + depth // 4 + 24 * lanes), width * 3 // 4)


def ends_in_half(machine: Machine, dtype: DType, columns: Size, loose: int) -> bool:
    """Whether half a panel is the quickest way to the last of a few `columns`, with up to `loose`
    more as dot products. It needs the many sums of a tall strip to hide the latency."""
    width = panel_width(machine, dtype)
    if not isinstance(columns, int) or columns > 8 * width or tile_rows(machine) < 12:
        return False
    return min(loose, width // 4) < columns % width <= width // 2 + min(loose, width // 8)


def paid_columns(width: int, columns: int) -> float:
    """How many columns of whole panels take as long as these, which end in half of one."""
    return columns // width * width + width * 0.55 + max(columns % width - width // 2, 0) * 1.5


def tile_rows(machine: Machine) -> int:
    """The most rows whose sums fit in three quarters of the registers."""
    return 12 if machine.vector_bytes == 64 else 6


def strip_heights(machine: Machine) -> tuple[int, ...]:
    """Those that are written for an unknown number of rows. Each serves down to the one before."""
    return (1, 2, 3, 4, 6, 8, 12) if tile_rows(machine) == 12 else (1, 2, 3, 4, 5, 6)


class Ahead(NamedTuple):
    """What a strip prefetches for those after it: pieces the size of a panel's row."""

    start: Reg
    leap: Reg  # In bytes, from one of its panels to the next,
    pace: Reg  # and from one piece to the next.
    rate: Reg  # How many pieces for each row of a panel, with `RATE_BITS` after the point.


class Tile(NamedTuple):
    """A strip's rows of an array that its epilogue will use. With a `pitch` of 0 there is none."""

    start: Reg
    pitch: Reg  # In elements.


class Strip(NamedTuple):
    dtype: DType
    rows: int  # At most.
    unit: str  # As for `packer`, of the left operand. Only exactly `rows` may be "down".
    storage: Storage
    is_half: bool = False  # Whether it takes only the first half of a panel.
    is_cached: bool = False  # Whether its panels are so near that prefetches would only cost.


def strip(machine: Machine, form: Strip, add: MultiplyAdd, name: str) -> Function:
    """Multiplies a few rows by some panels, with every sum in a register.

    A strip that is not full takes the panels from last to first if `back` is 1. Unless `resumes`
    is 0, it goes on with the sums that are in `c`. Its last arguments are an `Ahead`, and a `Tile`
    each for what the epilogue writes and reads.
    """
    dtype, rows, unit, storage, is_half, is_cached = form
    pointer, width = Type(dtype, 1, True), panel_width(machine, dtype)
    stored, is_full = Type(in_memory(storage, dtype), 1, True), rows == tile_rows(machine)
    used = width // 2 if is_half else width
    lines = range(0, width * stored.dtype.itemsize, 64)
    # Rows of a panel in a trip of the innermost loop, which makes 48 multiply-adds.
    steps = 24 * width // (rows * used) if is_full else 1
    every = max(12 // rows, 1) if is_full else 1  # One of so many prefetches.
    types = (pointer, *[_WORD] * 3, stored, pointer, *[_WORD] * 4, Type(UINT8, 1, True))
    with code.function(name, *types, *[_WORD] * 3, *[pointer, _WORD] * 2) as (made, given):
        a, down, along, count, b, c, depth, panels, back, resumes = given[:10]
        ahead, along = Ahead(*given[10:14]), code.const(1) if unit == "across" else along
        written, read = Tile(*given[14:16]), Tile(*given[16:])
        # With few rows, several panels at once give enough independent sums to hide the latency.
        # Past the last panel they repeat it.
        together = min(tile_rows(machine) // rows, 4 if rows == 1 else 2 if rows < 4 else 1)
        together = 1 if is_half else together
        lefts = row_starts(a, down, count, rows)
        with code.loop(0, panels, together) as first:
            if not is_full:
                first = code.select(back.eq(0), first, (panels - 1 & -together) - first)
            zero = code.const(0, dtype, used)
            sums = [[code.Variable(zero) for _ in range(together)] for _ in range(rows)]
            chosen = [code.minimum(first + p, panels - 1) for p in range(together)]
            starts = [b + panel * (depth * width) for panel in chosen]
            upcoming = ahead.start + first * ahead.leap
            homes = [
                (total, c + panel * width + r * BLOCK_COLUMNS)
                for r, row in enumerate(sums)
                for panel, total in zip(chosen, row)
            ]
            if storage is None and not is_cached:  # Only such sums come in stretches.
                with code.when(resumes.ne(0)):
                    for total, home in homes:
                        total.set(code.load(home, used))
            if is_full:
                _fetch(written, first * width, rows, width, to_write=True)
                _fetch(read, first * width, rows, width, to_write=False)

            def advance(k: Reg, offset: int) -> None:
                places = [start + k * width + width * offset for start in starts]
                right = [load_dealt(storage, machine, place, used) for place in places]
                for r, row in enumerate(sums):
                    if unit == "down":
                        left = (a + (k + offset) * along)[r]
                    else:
                        left = (lefts[r] + k * along)[along * offset]
                    for x, total in zip(right, row):
                        total.set(add(left, x, total.get()))
                if rows < 4:  # These are bound by reading their own panels.
                    for place, byte in itertools.product(places, () if is_cached else lines):
                        code.prefetch(code.pointer_to(place, UINT8) + tuning.PREFETCH_BYTES + byte)
                elif offset % every == 0:
                    piece = upcoming + (k * ahead.rate >> RATE_BITS) * ahead.pace
                    for byte in lines:
                        code.prefetch(piece + ahead.pace * (offset // every) + byte)

            with code.loop(0, depth & -steps, steps) as k:
                for offset in range(steps):
                    advance(k, offset)
            if steps > 1:
                with code.loop(depth & -steps, depth) as k:
                    advance(k, 0)
            for total, home in homes:
                code.store(home, in_order(storage, total.get()))
    return made


def _fetch(tile: Tile, column: Reg, rows: int, width: int, to_write: bool) -> None:
    with code.when(tile.pitch.ne(0)):
        for r in range(rows):
            for line in range(0, width, 64 // tile.start.dtype.itemsize):
                code.prefetch(tile.start + column + tile.pitch * r + line, to_write)


def dots(name: str, machine: Machine, dtype: DType, together: int, fuses: bool) -> Function:
    """Multiplies a strip of dense rows by a few dense columns, with vectors along the sum.

    This is for the columns after the last whole panel, which would leave most lanes of one empty.
    It takes them one or two `together`; an odd one out is repeated, into spare room in the buffer.
    """
    pointer, lanes, height = Type(dtype, 1, True), machine.lanes(dtype), tile_rows(machine)
    types = (pointer, _WORD, _WORD, pointer, pointer, _WORD, _WORD, _WORD)
    with code.function(name, *types) as (made, (a, down, rows, b, c, depth, columns, resumes)):
        lines = row_starts(a, down, rows, height)
        whole = depth & -lanes
        rest = code.ramp(lanes, INT32) < code.cast(depth - whole, INT32)
        with code.loop(0, columns, together) as j:
            zero = code.const(0, dtype, lanes)
            sums = [[code.Variable(zero) for _ in range(together)] for _ in lines]
            starts = [b + code.minimum(j + p, columns - 1) * depth for p in range(together)]

            def advance(k: Reg, mask: Reg | None) -> None:
                right = [code.load(start + k, lanes, mask) for start in starts]
                for line, row in zip(lines, sums):
                    left = code.load(line + k, lanes, mask)
                    for x, total in zip(right, row):
                        total.set(multiply_add(left, x, total.get(), fuses))

            # Later passes find these rows cached, so each fetches a part of the next strip.
            # A single pass is better left to the processor.
            share = (columns + (together - 1)) / together
            upcoming = a + down * height + down * height * (j / together) / share
            pace = code.select(share > 1, (share + (height - 1)) / share, 0)
            with code.loop(0, whole, lanes) as k:
                advance(k, None)
                for part in range(2 * (together - 1)):
                    code.prefetch(upcoming + k * pace + pace * (part * lanes // 2))
            with code.when(whole < depth):
                advance(whole, rest)
            for r, row in enumerate(sums):
                for p, total in enumerate(row):
                    home = c + j + (p + r * BLOCK_COLUMNS)
                    before = code.select(resumes.ne(0), home[0], code.const(-0.0, dtype))
                    home[0] = before + vectors.fold("add", total.get(), 1)
    return made


def column_packer(name: str, dtype: DType) -> Function:
    """Copies a `depth` by `columns` matrix so that each column is dense."""
    pointer = Type(dtype, 1, True)
    with code.function(name, pointer, _WORD, _WORD, pointer, _WORD, _WORD) as (made, given):
        b, down, across, packed, depth, columns = given
        with code.loop(0, columns) as j, code.loop(0, depth) as k:
            packed[j * depth + k] = b[k * down + j * across]
    return made


def packer(name: str, machine: Machine, dtype: DType, unit: str, storage: Storage) -> Function:
    """Copies a `depth` by `columns` matrix into panels. `unit` says which of its strides is 1:
    "across" a row, "down" a column, or neither. Spare columns get zeros or repeat the last."""
    pointer, width, lanes = Type(dtype, 1, True), panel_width(machine, dtype), machine.lanes(dtype)
    stored, read = Type(in_memory(storage, dtype), 1, True), partial(load, storage, machine)
    with code.function(name, stored, _WORD, _WORD, pointer, _WORD, _WORD) as (made, given):
        b, down, across, packed, depth, columns = given
        if unit == "across":
            whole = columns & -width
            rest = code.ramp(width, INT32) < code.cast(columns - whole, INT32)
            with code.loop(0, depth) as k:
                row, target = b + k * down, packed + k * width
                with code.loop(0, whole, width) as j:
                    code.prefetch(row + 8 * down + j)
                    code.store(target + j * depth, read(row + j, width))
                with code.when(whole < columns):
                    code.store(target + whole * depth, read(row + whole, width, rest))
            return made
        with code.loop(0, (columns + (width - 1)) & -width, lanes) as j:
            lines = [b + code.minimum(j + lane, columns - 1) * across for lane in range(lanes)]
            target = packed + (j & -width) * depth + (j & (width - 1))
            done = depth & -lanes if unit == "down" else code.const(0)
            with code.loop(0, done, lanes) as k:
                for row_number, x in enumerate(_transposed([read(p + k, lanes) for p in lines])):
                    code.store(target + k * width + row_number * width, x)
                    code.prefetch(lines[row_number] + lanes * across + k)
            with code.loop(done, depth) as k:
                row = code.vector([read(line + k * down, 1) for line in lines])
                code.store(target + k * width, row)
    return made


def quantized_packer(machine: Machine, form: Format, name: str) -> Function:
    """`packer` for a quantized matrix's columns from `first` on. Its panels are `down` apart."""
    width, lanes = panel_width(machine, FLOAT32), machine.lanes(FLOAT32)
    types = (Type(INT16, 1, True), _WORD, _WORD, Type(FLOAT32, 1, True), _WORD, _WORD)
    with code.function(name, *types) as (made, (b, down, first, packed, depth, columns)):
        with code.loop(0, (columns + (width - 1)) & -width, lanes) as j:
            fours = [first + code.minimum(j + n, columns - 1 & -4) for n in range(0, lanes, 4)]
            target = packed + (j & -width) * depth + (j & (width - 1))
            with code.loop(0, depth, lanes) as k:
                panel = b + k / PANEL * down + (k & (PANEL - 1))
                decoded = [x for n in fours for x in four_columns(form, panel, n, lanes)]
                for row_number, x in enumerate(_transposed(decoded)):
                    code.store(target + k * width + row_number * width, x)
    return made


def turner(name: str, machine: Machine, dtype: DType, pitch: int = TURNED_COLUMNS) -> Function:
    """Copies a tile whose columns are dense into rows that are `pitch` apart."""
    pointer, lanes = Type(dtype, 1, True), machine.lanes(dtype)
    with code.function(name, pointer, _WORD, pointer, _WORD, _WORD) as (made, given):
        tile, across, turned, rows, columns = given
        with code.loop(0, columns, lanes) as j:
            lines = [tile + code.minimum(j + lane, columns - 1) * across for lane in range(lanes)]
            with code.loop(0, rows & -lanes, lanes) as k:
                for r, x in enumerate(_transposed([code.load(p + k, lanes) for p in lines])):
                    code.store(turned + j + k * pitch + r * pitch, x)
            with code.loop(rows & -lanes, rows) as k:
                code.store(turned + j + k * pitch, code.vector([p[k] for p in lines]))
    return made


def _transposed(rows: list[Reg]) -> list[Reg]:
    """Swap ever larger blocks across the diagonal, which keeps most shuffles within 128 bits."""
    count, rows, size = len(rows), list(rows), 1
    while size < count:
        low = [k if k & size == 0 else count + k - size for k in range(count)]
        high = [k + size if k & size == 0 else count + k for k in range(count)]
        for r in (r for r in range(count) if r & size == 0):
            a, b = rows[r], rows[r + size]
            rows[r], rows[r + size] = code.shuffle(a, b, low), code.shuffle(a, b, high)
        size *= 2
    return rows
