"""Running a nest: divided among threads, and in blocks where its order would defeat the caches."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from treadle.backends.cpu import tuning
from treadle.backends.cpu.kernels.context import CpuContext
from treadle.backends.cpu.kernels.transposes import run_turned, turning_axis
from treadle.backends.cpu.kernels.walker import UNROLLED_OPERATIONS, Walker
from treadle.graph import cost, ops, sizes
from treadle.graph.dtypes import FLOAT32, FLOAT64
from treadle.graph.ir import Value
from treadle.graph.rounding import Rounding
from treadle.graph.window import Window
from treadle.loops import code, scalar, services
from treadle.loops.code import Reg
from treadle.lower.memory import Ref, byte_count
from treadle.lower.nest import Nest, Output

_MOST_THREADS = 256


def run_nest(context: CpuContext, nest: Nest, *, outline: bool = False) -> tuple[int | None, bool]:
    """Write a nest, on threads if it may be worth it. Returns its vector axis and whether so."""
    # Unlike a sum, a product of floats in another order soon overflows where NumPy's does not.
    multiplies = any(r.how == "mul" and r.value.dtype.kind == "f" for r in nest.reductions)
    nest = replace(nest.merged(), in_order=multiplies and context.rounding < Rounding.FAST)
    vector, axis = nest.vector_axis(context.machine), nest.thread_axis()
    work = nest.work()
    grain = 64 if axis == vector else 1
    parts = None if axis is None else context.parts(work, sizes.ceildiv(nest.shape[axis], grain))
    if axis is None or parts is None:
        least = UNROLLED_OPERATIONS * (1 if context.body_steps > tuning.CROWDED_BODY else 4)
        with _maybe_task(outline and cost.guess(work) > least):
            _in_blocks(context, nest, vector)
        return vector, False
    if _copy_bytes(context, nest, parts):
        return vector, True
    # With nothing but reduced axes, each thread's result goes to a place of its own.
    totals = nest.reductions if axis in nest.reduced else []
    buffers = [context.allocate(total.value.dtype, (_MOST_THREADS,)) for total in totals]
    partials = [context.address(buffer) for buffer in buffers]
    most = 1 if totals else nest.shape[axis] // (1024 if axis == vector else 1)
    with code.task(parts, context.pieces(work, most, parts)) as (part, count):
        share = nest.narrowed(axis, *context.share(nest.shape[axis], part, count, grain))
        if totals:
            still = (0,) * len(nest.shape)
            places = [Ref(partial + part, share.shape, still) for partial in partials]
            share = replace(share, reductions=[replace(t, ref=r) for t, r in zip(totals, places)])
        _in_blocks(context, share, vector)
    for total, partial in zip(totals, partials):
        result = code.Variable(partial[0])
        with code.loop(1, parts) as k:
            result.set(scalar.compute(total.how, partial[k], result.get()))
        code.store(context.address(total.ref), result.get())
    for buffer in buffers:
        context.release(buffer.memory)
    return vector, True


def _copy_bytes(context: CpuContext, nest: Nest, parts: Reg) -> bool:
    """If a nest is a dense copy or writes zeros, call shared code in place of a kernel."""
    if len(nest.shape) != 1 or len(nest.stores) != 1 or nest.reductions or nest.scatters:
        return False
    if len(nest.inputs) != 1 or any(node.op is not ops.copy for node in nest.members):
        return False
    (source,), (store,) = nest.inputs.values(), nest.stores
    if store.how != "set" or not store.ref.is_dense or source.pointer is None:
        return False
    target, is_zero = context.address(store.ref), repr(source.pointer.constant) in ("0", "0.0")
    if source.pointer.dtype != target.dtype or not (source.is_dense or is_zero):
        return False
    size = context.size(byte_count(target.dtype, nest.shape))
    services.copy_bytes(target, None if is_zero else context.address(source), size, parts)
    return True


@contextmanager
def _maybe_task(wanted: bool) -> Iterator[None]:
    if wanted:
        with code.task():
            yield
    else:
        yield


def _in_blocks(context: CpuContext, nest: Nest, vector: int | None) -> None:
    lengths = [cost.guess(n) for n in nest.shape]
    large = math.prod(lengths) * nest.element_type().itemsize > context.machine.l2_bytes
    may_block = large and not (nest.scatters or nest.in_order)
    if vector is not None and (axis := turning_axis(nest, vector)) is not None:
        run_turned(context, nest, vector, axis)
    elif vector is None or not may_block or lengths[vector] < 2 * tuning.BAND_COLUMNS:
        Walker(context, nest, vector).run()
    elif (
        nest.reduced
        and vector not in nest.reduced
        and lengths[max(nest.reduced)] > 4 * tuning.BAND_ROWS
    ):
        _sum_by_rows(context, nest, vector)
    elif not nest.reduced and any(
        s not in (0, 1, -1, 2, None) for s, _ in nest.strides_along(vector)
    ):
        # With other strides, a narrow band uses the whole of each cache line before it is evicted.
        with _bands(context, nest, vector, tuning.BAND_COLUMNS) as band:
            Walker(context, band, vector).run()
    else:
        Walker(context, nest, vector).run()


@contextmanager
def _bands(context: CpuContext, nest: Nest, axis: int, width: int) -> Iterator[Nest]:
    with context.cut(nest.shape[axis], width) as stretch:
        yield (band := nest.narrowed(axis, *stretch))
        context.spend(band.work(), nest.work())


def _sum_by_rows(context: CpuContext, nest: Nest, vector: int) -> None:
    """Reduce long columns a few rows at a time: going down each one would miss every cache."""
    rank = len(nest.shape)
    kept = [axis for axis in range(rank) if axis not in nest.reduced]
    shape = tuple(nest.shape[axis] for axis in kept)
    spread = Window.arrange(
        len(kept), [kept.index(k) if k in kept else None for k in range(rank)], nest.shape
    )

    def copy(source: Ref, element: Value, target: Ref) -> None:
        plain = Nest(shape, {element: source}, stores=[Output(element, target)])
        Walker(context, plain, kept.index(vector)).run()

    totals = []
    for output in nest.reductions:
        dtype = output.value.dtype
        element = Value(FLOAT64 if (dtype, output.how) == (FLOAT32, "add") else dtype)
        totals.append((element, context.allocate(element.dtype, shape)))
        start = code.const(ops.identity(output.how, element.dtype)[()], element.dtype)
        copy(Ref(start, shape, (0,) * len(shape)), *totals[-1])
    into = [
        replace(o, ref=buffer.through(spread)) for o, (_, buffer) in zip(nest.reductions, totals)
    ]
    continuing = replace(nest, reductions=into, continues=True)
    with _bands(context, continuing, max(nest.reduced), tuning.BAND_ROWS) as band:
        Walker(context, band, vector).run()
    for output, (element, buffer) in zip(nest.reductions, totals):
        copy(buffer, element, output.ref.through(Window.arrange(rank, kept, shape)))
        context.release(buffer.memory)
