"""The register-tiled matrix product: how threads share it, and which routine each one runs."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace

from treadle.backends.cpu import tuning
from treadle.backends.cpu.kernels import flipping, integers, streaming
from treadle.backends.cpu.kernels.context import CpuContext
from treadle.backends.cpu.kernels.matrix import (
    Matrix,
    has_half_panel,
    in_integers,
    is_widened,
    most_loose,
)
from treadle.backends.cpu.kernels.microkernels import (
    paid_columns,
    panel_width,
    tile_rows,
)
from treadle.graph import cost, sizes
from treadle.graph.dtypes import BOOL, FLOAT64, INT32, INT64
from treadle.graph.ir import Value
from treadle.graph.quantized import PANEL, Format
from treadle.graph.sizes import Size
from treadle.graph.window import Window
from treadle.loops import code
from treadle.loops.code import Reg
from treadle.loops.ir import Machine
from treadle.lower.memory import Ref
from treadle.lower.nest import Nest, Product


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
    # A very few columns after the last panel are too little work to count as another.
    odd = columns % width if isinstance(columns, int) and columns > width else 0
    odd *= 2 * odd <= min(most_loose(context.machine, p) for p in products)
    if long or (batch and cost.guess(rows * columns * depth) < tuning.THREAD_WORK * 8):
        axis, grain, least = (long or [0])[0], 1, 1
    elif is_upper or _prefers_columns(
        context.machine, products[0], cost.guess(rows), cost.guess(columns) - odd, width
    ):
        axis, grain, least = len(batch) + 1, width, tuning.PIECE_COLUMNS
    else:
        axis, grain, least = len(batch), tile_rows(context.machine), tuning.PIECE_ROWS
    flipped = flipping.most_rows(context.machine, nest, products)
    most = streaming.most_rows(context.machine, nest, products)

    def is_unpacked(own_rows: Size) -> Reg:
        """Whether the right operand is read where it is, by a thread that has these rows."""
        if sizes.at_least(most, rows) or sizes.at_least(rows, max(most, flipped or most) + 1):
            return code.const(sizes.at_least(most, rows), BOOL)
        found = context.size(rows) <= most
        if flipped:
            found |= (context.size(rows) <= flipped) & flipping.suits(
                context, products[0], own_rows
            )
        return found

    if is_unpacked(rows).constant and axis >= len(batch):
        axis, grain, least = len(batch) + 1, width, streaming.COLUMNS
    parts = context.parts(work, sizes.ceildiv(nest.shape[axis], grain))
    pieces = context.pieces(work, nest.shape[axis] // least, parts)
    if max(most, flipped) > tuning.DOTTED_ROWS and pieces.constant != 1:
        pieces = code.select(is_unpacked(rows), 1, pieces)  # Each would pack the rows again.
    rounded = _round_lefts(context, nest, products)
    nest = replace(nest, inputs=nest.inputs | dict(rounded.values()))
    with code.task(parts, pieces) as (part, count):
        if parts is not None and is_upper and axis > len(batch):
            nest = nest.narrowed(axis, *_equal_area(context, columns, part, count, grain))
        elif parts is not None:
            spare = odd if axis > len(batch) else 0
            start, length = context.share(nest.shape[axis] - spare, part, count, grain)
            if spare:
                more = code.cast(part.eq(count - 1), INT64) * spare
                length = context.symbol(context.size(length) + more, 0, columns)
            nest = nest.narrowed(axis, start, length)
        with ExitStack() as loops:
            for n in nest.shape[:-2]:
                index = context.symbol(loops.enter_context(code.loop(0, context.size(n))))
                nest = nest.through(Window.whole(nest.shape).pick(0, index))
            is_streamed = is_unpacked(nest.shape[0])
            if is_streamed.constant != 0:
                with code.when(is_streamed):
                    streaming.run_streamed(context, nest, products, flipped > 0)
                loops.enter_context(code.otherwise())
            if is_streamed.constant != 1:
                keys = {product: key for product, (key, _) in rounded.items()}
                Matrix(context, nest, products, width, (rows, columns), keys).run(trip, work)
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


def _round_lefts(
    context: CpuContext, nest: Nest, products: list[Product]
) -> dict[Product, tuple[Value, Ref]]:
    """A further input of the nest for each product in integers. Those that can, share one."""
    made: dict[object, tuple[Value, Ref]] = {}
    rounded = {}
    for product in filter(in_integers, products):
        left, form = nest.inputs[product.left], product.storage
        assert isinstance(form, Format)
        if (key := (left, form._replace(rows=0))) not in made:
            is_wanted = ~is_widened(context, product, nest.shape[-2])
            made[key] = Value(INT32), integers.rounded(context, left, form, is_wanted)
        rounded[product] = made[key]
    return rounded


def _prefers_columns(
    machine: Machine, product: Product, rows: int, columns: int, width: int
) -> bool:
    """Whether the busiest thread has less to do with a share of the columns than of the rows.

    Each thread also has to fetch all of the other operand, which costs like a few more of them.
    """
    strip, cores = tile_rows(machine), machine.cores
    own_columns = -(-columns // (width * cores)) * width
    own_rows = -(-rows // (strip * cores)) * strip
    paid: float = -(-columns // width) * width
    if has_half_panel(machine, product, columns):
        paid = paid_columns(width, columns)
    return (own_columns + 2) * (rows + 8) <= (own_rows + 8) * (paid + 2)
