"""Some dozens of rows times a large matrix with dense columns, as in `x @ w.T` with live weights.

That is too many for dot products, and too few to pay for packing the matrix. So the operands change
places: the rows are packed, and the matrix is read where it is. The run decides, since the number
of rows is often unknown. Rows after the last whole panel of them are left to `streaming.py`.
"""

from __future__ import annotations

from functools import partial

from treadle.backends.cpu import tuning
from treadle.backends.cpu.kernels import microkernels
from treadle.backends.cpu.kernels.context import CpuContext
from treadle.backends.cpu.kernels.microkernels import (
    BLOCK_COLUMNS,
    RATE_BITS,
    panel_width,
    tile_rows,
)
from treadle.backends.cpu.kernels.storage import in_memory, load, suffix
from treadle.backends.cpu.kernels.vectors import multiply_add
from treadle.graph.dtypes import INT32, INT64, UINT8, DType
from treadle.graph.quantized import Format
from treadle.graph.sizes import Size
from treadle.loops import code
from treadle.loops.code import Reg
from treadle.loops.ir import Function, Machine, Type
from treadle.lower.memory import Ref
from treadle.lower.nest import Nest, Product, Storage

COLUMNS = 48  # Done together: whole strips and whole vectors, on any processor.
_STRETCH = 256  # Of a strip of small weights that is widened, so that it stays in the first cache.
_PITCH = _STRETCH + 16


def most_rows(machine: Machine, nest: Nest, products: list[Product]) -> int:
    """Up to how many rows this is quicker than packing the matrix."""
    most, columns = tuning.FLIPPED_ROWS, nest.shape[-1]
    for p in products:
        is_plain = not (p.paired or p.upper or p.patches or isinstance(p.storage, Format))
        is_alike = p.result.dtype == products[0].result.dtype
        if not (is_plain and is_alike and p.left_step == p.right_step == 1):
            return 0
        if not (isinstance(p.depth, int) and isinstance(columns, int) and p.depth and columns):
            return 0
        cached = machine.l2_bytes // (p.depth * p.result.dtype.itemsize)
        if p.storage is not None:  # It is widened either way, so packing adds less.
            most = min(most, tuning.FLIPPED_ROWS // 2)
        # The rows and the results are transposed, in place of the matrix.
        most = min(most, cached, p.depth * columns // (tuning.FLIPPING_COST * (p.depth + columns)))
    return most if most > tuning.DOTTED_ROWS else 0


def _grain(machine: Machine, dtype: DType) -> int:
    """A tall strip is as quick on half a panel."""
    return panel_width(machine, dtype) // (2 if tile_rows(machine) >= 12 else 1)


def count(context: CpuContext, dtype: DType, rows: Size) -> Reg:
    """How many rows are packed, with some spare ones if the last panel is nearly full."""
    grain, given = _grain(context.machine, dtype), context.size(rows)
    return code.select(given > tuning.DOTTED_ROWS, (given + (grain // 4 - 1)) & -grain, 0)


def _stretch(storage: Storage, depth: Reg) -> Reg:
    return depth if storage is None else code.const(_STRETCH)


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
    taken, stretch = count(context, dtype, rows), _stretch(product.storage, depth)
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
    context: CpuContext, product: Product, panels: Ref, rows: Reg, right: Ref, target: Reg
) -> None:
    """For up to `COLUMNS`. The results' rows are `TURNED_COLUMNS` apart."""
    dtype, size, height = product.result.dtype, context.size, tile_rows(context.machine)
    room = context.allocate(dtype, (COLUMNS * BLOCK_COLUMNS + height * _PITCH,))
    with code.when(rows > 0):
        context.call(
            f"flipped_{dtype.name}{suffix(product.storage)}",
            partial(_multiplier, context, dtype, product.storage),
            *(context.address(panels), context.address(right), size(right.strides[1])),
            *(target, context.address(room), rows, size(product.depth), size(right.shape[1])),
        )
    context.release(room.memory)


def _multiplier(context: CpuContext, dtype: DType, storage: Storage, name: str) -> Function:
    machine, word, pointer = context.machine, Type(INT64), Type(dtype, 1, True)
    stored = Type(in_memory(storage, dtype), 1, True)
    height, width = tile_rows(machine), panel_width(machine, dtype)
    form = microkernels.Strip(dtype, height, "across", None)
    add, zero = partial(multiply_add, fuses=context.fuses_sums), code.const(0)
    types = (pointer, stored, word, pointer, pointer, word, word, word)
    with code.function(name, *types) as (made, (a, b, apart, c, sums, rows, depth, columns)):
        whole, panels = rows / width, (rows + (width - 1)) / width
        stretch, size = _stretch(storage, depth), stored.dtype.itemsize
        # Each panel prefetches its share of the next strip, if that is one piece of memory.
        pace = code.select(apart.eq(depth), (height * size + panels - 1) / panels, 0)
        with code.loop(0, columns, height) as j, code.loop(0, depth, stretch) as k:
            length, lines = code.minimum(stretch, depth - k), code.minimum(columns - j, height)
            strip, down = b + j * apart + k, apart
            if storage is not None:
                wide = sums + COLUMNS * BLOCK_COLUMNS
                _widen(machine, storage, strip, apart, wide, lines, length)
                strip, down = wide, code.const(_PITCH)
            upcoming = code.pointer_to(b + (j + height) * apart + k * height, UINT8)

            def call(form: microkernels.Strip, first: Reg, count: Reg) -> None:
                context.call(
                    f"product_{dtype.name}_{height}" + "_half" * form.is_half,
                    partial(microkernels.strip, machine, form, add),
                    *(strip, down, code.const(1), lines),
                    a + (k * panels + first * length) * width,
                    *(sums + j * BLOCK_COLUMNS + first * width, length, count, zero, k),
                    *(upcoming + first * length * pace, length * pace, pace),
                    *(code.const(1 << RATE_BITS), sums, zero, sums, zero),
                )

            call(form, zero, whole)
            if _grain(machine, dtype) < width:
                call(form._replace(is_half=True), whole, panels - whole)
        context.call(
            f"turn_{dtype.name}",
            lambda name: microkernels.turner(name, machine, dtype),
            *(sums, code.const(BLOCK_COLUMNS), c, rows, columns),
        )
    return made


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
