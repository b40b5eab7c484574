"""Packing a convolution's patches straight from its input, so that they are never all in memory.

Their columns are the positions of a plane, row after row. A vector of those is a few runs of
evenly spaced elements, each of which is one masked load.
"""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial

from treadle.backends.cpu.kernels.context import CpuContext
from treadle.backends.cpu.kernels.microkernels import panel_width
from treadle.graph import sizes
from treadle.graph.dtypes import INT32, INT64, DType
from treadle.graph.sizes import Size
from treadle.loops import code
from treadle.loops.code import Reg
from treadle.loops.ir import Function, Machine, Type
from treadle.lower.memory import Ref

_MOST_RUNS = 4
_STEPS = (1, 2, 4)


def _runs(lanes: int, length: int) -> int:
    return 1 if length % lanes == 0 else (lanes - 2) // length + 2


def can_pack(lanes: int, length: Size, step: Size) -> bool:
    """For a plane whose rows have so many positions, so far apart."""
    if not isinstance(length, int) or length < 2 or step not in _STEPS:
        return False
    return _runs(lanes, length) <= _MOST_RUNS


def row_offsets(context: CpuContext, patches: Ref) -> Ref:
    """Where each row of the matrix starts, in a table."""
    table = context.allocate(INT64, (sizes.product(patches.shape[:-2]),))
    row = offset = code.const(0)
    with ExitStack() as loops:
        for n, stride in zip(patches.shape[:-2], patches.strides):
            index = loops.enter_context(code.loop(0, context.size(n)))
            row, offset = row * context.size(n) + index, offset + index * context.size(stride)
        context.address(table)[row] = offset
    return table


def pack(
    context: CpuContext, patches: Ref, source: Reg, table: Ref, target: Reg, *columns: Reg
) -> None:
    """`columns` are the number of the first, how many go in panels, and how many more are dense."""
    length, (pitch, step), dtype = patches.shape[-1], patches.strides[-2:], target.dtype
    assert isinstance(length, int) and isinstance(step, int)
    runs = _runs(context.machine.lanes(dtype), length)
    context.call(
        f"pack_patches_{dtype.name}_{runs}_{step}",
        partial(_packer, context.machine, dtype, runs, step),
        *(source, context.address(table), target),
        *map(context.size, (table.shape[0], length, pitch)),
        *columns,
    )


def _packer(machine: Machine, dtype: DType, runs: int, step: int, name: str) -> Function:
    pointer, word = Type(dtype, 1, True), Type(INT64)
    width, lanes = panel_width(machine, dtype), machine.lanes(dtype)
    bits = INT32 if dtype.itemsize == 4 else INT64
    with code.function(name, pointer, Type(INT64, 1, True), pointer, *[word] * 6) as (made, given):
        b, offsets, packed, depth, length, pitch, first, columns, loose = given
        whole, places = (columns + (width - 1)) & -width, code.ramp(lanes * step, INT32)

        def pieces_of(j: Reg) -> list[tuple[Reg, Reg]]:
            """Where each run of a vector would start if it filled it, and which lanes it has."""
            row, pieces = (first + j) / length, []
            for run in range(runs):
                low = (row + run) * length - (first + j)  # The lane in which this row starts.
                high = code.minimum(code.minimum(low + length, columns - j), lanes)
                start, stop = (code.cast(n, INT32) for n in (low * step, high * step - (step - 1)))
                mask = (places >= start) & (places < stop)
                pieces.append((b + (row + run) * pitch + low * -step, mask))
            return pieces

        with code.loop(0, whole, width) as j:
            vectors = [pieces_of(j + lane) for lane in range(0, width, lanes)]
            target = packed + j * depth
            with code.loop(0, depth) as k:
                offset = offsets[k]
                for n, pieces in enumerate(vectors):
                    joined = code.const(0, bits, lanes * step)
                    for origin, mask in pieces:
                        joined |= code.bitcast(code.load(origin + offset, lanes * step, mask), bits)
                    joined = code.shuffle(joined, joined, range(0, lanes * step, step))
                    code.store(target + k * width + lanes * n, code.bitcast(joined, dtype))
        with code.loop(0, loose) as j:
            position = first + columns + j
            column = b + position / length * pitch + position % length * step
            with code.loop(0, depth) as k:
                packed[(whole + j) * depth + k] = column[offsets[k]]
    return made
