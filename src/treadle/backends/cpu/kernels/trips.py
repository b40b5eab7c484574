"""Running a loop's trips: on threads if they are independent, and in stretches for Ctrl-C."""

from __future__ import annotations

from itertools import islice

from treadle.backends.cpu import tuning
from treadle.backends.cpu.kernels.context import CpuContext
from treadle.graph import cost, ops, sizes
from treadle.graph.analysis import is_scalar
from treadle.graph.ir import Effect, values_in
from treadle.loops import code, services
from treadle.loops.code import Reg
from treadle.lower.control import LoopWriter

_FOR_CHECKS = (ops.SIZE, ops.lt, ops.le, ops.bit_and, ops.select, ops.invert)


def run_trips(context: CpuContext, loop: LoopWriter, independent: bool) -> None:
    work = cost.work(loop.body)
    parts = context.parts(work * loop.count, loop.count) if independent else None
    if parts is None:
        _trips(context, loop, 0, loop.count)
    elif _is_tiny(loop) and not loop.node.effect:
        # A short run of these takes less time than sharing it out.
        with code.when(parts.eq(1)):
            _trips(context, loop, 0, loop.count)
        with code.otherwise():
            _shared_trips(context, loop, parts, work)
    else:
        _shared_trips(context, loop, parts, work)


def _shared_trips(context: CpuContext, loop: LoopWriter, parts: Reg, work: sizes.Size) -> None:
    # Trips that may fail stay in order, so that the earliest failure is the one reported.
    most = loop.count if loop.node.effect is Effect.NONE else 1
    with code.task(parts, context.pieces(work * loop.count, most, parts)) as (part, count):
        _trips(context, loop, *context.share(loop.count, part, count))


def _is_tiny(loop: LoopWriter) -> bool:
    """Whether a trip is so few scalar instructions that counting it costs as much again."""
    nodes = list(islice(loop.body.walk(), 4 * tuning.TINY_NODES))
    checks = sum(node.op in (ops.CHECK, ops.REQUIRE) for node in nodes)
    # The comparisons behind a check become one, and a size becomes part of an address.
    steps = [node for node in nodes if not (checks and node.op in _FOR_CHECKS)]
    most = tuning.TINY_NODES + checks + 3 * sum(node.op is ops.COND for node in nodes[:16])
    if len(steps) > most or len(nodes) == 4 * tuning.TINY_NODES:
        return False
    if loop.node.effect is Effect.CALLS or checks > 1 or not loop.node.params["hints"].unroll:
        return False
    stacked = loop.body.results[len(loop.carries) :]
    is_light = all(cost.guess(cost.own_work(node)) <= tuning.TINY_NODES for node in nodes)
    return is_light and all(map(is_scalar, nodes)) and not any(x.shape for x in stacked)


def _is_short(loop: LoopWriter) -> bool:
    """Whether its count is small, or is read from an array for each run, as a sparse row's is."""
    makers = (x.node.op for x in values_in([loop.count]) if x.node is not None)
    if loop.frame.in_loop and not {ops.VIEW, ops.cast}.isdisjoint(makers):
        return True
    return not isinstance(loop.count, int) and sizes.at_least(4 * tuning.UNROLL, loop.count)


def _trips(context: CpuContext, loop: LoopWriter, start: sizes.Size, count: sizes.Size) -> None:
    """The loop itself. A quick body runs in stretches, to look for Ctrl-C only between them."""
    work = cost.settled(cost.work(loop.body), context.scalars.__contains__, tuning.COUNTED_AS)
    first, stop = context.size(start), context.size(start + count)
    brief, few = services.POLL_WORK // 16, 4 * tuning.UNROLL  # The prover is weak on products.
    if cost.is_at_most(work * count, brief) or (
        sizes.at_least(few, count) and sizes.at_least(brief // few, work)
    ):
        _stretch(context, loop, first, stop)
        return
    amount = min(work, 2**40) if isinstance(work, int) else work
    # Counting each trip takes the least code, and the least time to begin.
    if not loop.node.params["hints"].unroll or (loop.frame.in_loop and not isinstance(work, int)):
        _stretch(context, loop, first, stop, code.maximum(context.size(amount), 8))
        return
    is_innermost = not any(node.op is ops.LOOP for node in loop.body.walk())
    if isinstance(work, int) and is_innermost and count == ops.FOREVER and not _is_tiny(loop):
        _until_ended(loop, work)
        return
    if isinstance(work, int) and work <= tuning.QUICK_TRIP and is_innermost:
        trips = tuning.QUICK_STRETCH if loop.done is None else tuning.QUICK_STRETCH // 4
        with services.stretches(first, stop, trips, work) as ends:
            _stretch(context, loop, *ends)
            loop.test()
        return
    each = code.maximum(context.size(amount), 8)
    stretch = code.maximum(services.POLL_WORK / each, 1)
    with code.loop(first, stop, stretch) as begin:
        loop.test()
        length = code.minimum(stop - begin, stretch)
        _stretch(context, loop, begin, begin + length)
        # An outer loop has already counted this one, if it is as short as it was taken to be.
        taken = length if loop.done is None else loop.done.get() - begin
        usual = tuning.COUNTED_AS if loop.done is None else cost.TRIPS
        with code.when(taken >= code.minimum(usual, stretch)):
            services.spend(taken * each)


def _until_ended(loop: LoopWriter, work: int) -> None:
    """A `while` has no count to test, so it tests whether another power of two of trips is done."""
    trips = 1 << (services.POLL_WORK // 16 // work).bit_length()
    number = code.Variable(code.const(0))
    with code.when(loop.variables[0].get()), code.forever():
        loop.trip(index := number.get())
        loop.test()
        number.set(index + 1)
        with code.when((index + 1 & trips - 1).eq(0), rare=True):
            services.spend(trips * min(work, 2**40))


def _stretch(
    context: CpuContext, loop: LoopWriter, first: Reg, stop: Reg, spent: Reg | None = None
) -> None:
    """Some of the trips, each of which may count as so much work `spent`."""

    def run(trip: Reg) -> None:
        loop.trip(context.size(loop.count - 1) - trip if loop.node.params["reverse"] else trip)
        if spent is not None:
            services.spend(spent)
        loop.test()

    def unless_ended() -> Reg:
        return stop if loop.done is None else code.select(loop.variables[0].get(), stop, first)

    copies = tuning.UNROLL if _is_tiny(loop) and not _is_short(loop) else 1
    stop = unless_ended()
    if copies > 1 and (loop.done is not None or loop.node.effect):
        # LLVM would test the count in every copy of a body that has a way out.
        with code.loop(first, stop - (copies - 1), copies) as trip:
            for k in range(copies):
                run(trip + k)
        first = first + (code.maximum(stop - first, 0) & -copies)
        stop, copies = unless_ended(), 1
    with code.loop(first, stop, unroll=max(loop.node.params["hints"].unroll, copies)) as trip:
        run(trip)
