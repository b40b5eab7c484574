"""Nests that read an array across its rows, a tile at a time.

Each tile is first turned in registers, into a small buffer. Reading it element by element instead
takes several times as long, and far longer still if its rows share their places in the cache.
"""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace

from treadle.backends.cpu import tuning
from treadle.backends.cpu.kernels import microkernels
from treadle.backends.cpu.kernels.context import CpuContext
from treadle.backends.cpu.kernels.microkernels import TURNED_COLUMNS
from treadle.backends.cpu.kernels.walker import Walker
from treadle.graph import cost
from treadle.graph.ir import Value
from treadle.graph.window import Window
from treadle.loops import code
from treadle.lower.memory import Ref
from treadle.lower.nest import Nest


def _strided(nest: Nest, vector: int) -> list[Value]:
    inputs = nest.inputs.items()
    return [x for x, ref in inputs if ref.in_memory and ref.strides[vector] not in (0, 1, -1, 2)]


def turning_axis(nest: Nest, vector: int) -> int | None:
    """An axis along which the inputs that are strided for the vectors are dense, if tiles pay."""
    strided, lengths = _strided(nest, vector), [cost.guess(n) for n in nest.shape]
    if (
        nest.reduced
        or nest.scatters
        or nest.overlapping
        or not 0 < len(strided) <= tuning.MOST_TURNED
    ):
        return None
    if any(x.dtype.itemsize < 4 for x in strided):
        return None
    for axis, n in enumerate(lengths):
        roomy = min(n, lengths[vector]) >= 8 and n * lengths[vector] >= tuning.LEAST_TURNED
        if roomy and all(nest.inputs[x].strides[axis] == 1 for x in strided):
            return axis
    return None


def run_turned(context: CpuContext, nest: Nest, vector: int, axis: int) -> None:
    strided, rank, work = _strided(nest, vector), len(nest.shape), nest.work()
    order = [*(k for k in range(rank) if k not in (axis, vector)), axis, vector]
    nest = nest.through(Window.arrange(rank, order, tuple(nest.shape[k] for k in order)))
    with ExitStack() as loops:
        for n in nest.shape[:-2]:
            index = context.symbol(loops.enter_context(code.loop(0, context.size(n))))
            nest = nest.through(Window.whole(nest.shape).pick(0, index))
        for k, step in ((1, TURNED_COLUMNS), (0, tuning.TURNED_ROWS)):
            nest = nest.narrowed(k, *loops.enter_context(context.cut(nest.shape[k], step)))
        turned = {x: _turned(context, x, nest.inputs[x]) for x in strided}
        Walker(context, replace(nest, inputs=nest.inputs | turned), 1).run()
        context.spend(nest.work(), work)


def _turned(context: CpuContext, x: Value, tile: Ref) -> Ref:
    buffer = code.local(x.dtype, tuning.TURNED_ROWS * TURNED_COLUMNS)
    context.call(
        f"turn_{x.dtype.name}",
        lambda name: microkernels.turner(name, context.machine, x.dtype),
        *(context.address(tile), context.size(tile.strides[1]), buffer),
        *map(context.size, tile.shape),
    )
    return Ref(buffer, tile.shape, (TURNED_COLUMNS, 1))
