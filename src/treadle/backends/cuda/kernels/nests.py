"""Dividing a nest among the threads of a team."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from treadle.backends.cuda import instructions as gpu
from treadle.backends.cuda import tuning
from treadle.backends.cuda.extents import typical
from treadle.backends.cuda.instructions import Scope, Team
from treadle.backends.cuda.kernels.context import GpuContext
from treadle.backends.cuda.kernels.points import Index, Point, divided, offset, unravel
from treadle.graph import ops, sizes
from treadle.graph.dtypes import FLOAT32, FLOAT64, DType
from treadle.graph.ir import Value
from treadle.graph.rounding import Rounding
from treadle.graph.sizes import Size
from treadle.loops import code, scalar
from treadle.loops.code import Reg
from treadle.lower.memory import Ref
from treadle.lower.nest import Nest, Output

_LEAST_TERMS = 8  # A thread gets at least this many, before a sum is cut into more parts.
_MOST_PARTS = 2048


def run_nest(context: GpuContext, nest: Nest) -> None:
    if not nest.shape:  # Scalar code, which every thread runs.
        Point(context, nest, {}).write()
        return
    nest = nest.merged()
    if nest.reductions:
        _run_reductions(context, nest)
    elif 0 not in nest.shape:
        _run_stores(context, nest)


def _repeat(
    context: GpuContext, nest: Nest, start: Reg, count: Size, step: Reg, body: Callable[[Reg], None]
) -> None:
    """A small nest that one thread runs alone is unrolled, so that its arrays stay in registers."""
    if (start.constant, step.constant) == (0, 1) and isinstance(count, int):
        work = nest.work()
        if count <= 1 or (isinstance(work, int) and 0 < work <= tuning.UNROLLED_OPERATIONS):
            for k in range(count):
                body(code.const(k))
            return
    with code.loop(start, context.size(count), step) as index:
        body(index)


def _count(nest: Nest, axes: list[int]) -> Size:
    return sizes.product(nest.shape[axis] for axis in axes)


def _keeps_apart(nest: Nest, scatter: Output, axis: int) -> bool:
    """Whether one of its indices is just the position along an axis."""
    for ref in (nest.inputs[x] for x in scatter.indices if x in nest.inputs):
        moving = [k for k, stride in enumerate(ref.strides) if stride != 0]
        if ref.pointer is None and moving == [axis] and isinstance(ref.strides[axis], int):
            return True
    return False


def _run_stores(context: GpuContext, nest: Nest) -> None:
    """Writes that may meet are made by one thread, in order, unless they can be added at once."""
    is_alone = context.team is not None and context.team.scope is Scope.THREAD
    meeting = [*nest.scatters, *(nest.stores if nest.overlapping else ())]

    def is_atomic(output: Output) -> bool:
        dtype = output.value.dtype
        may_reorder = dtype.kind != "f" or context.rounding > Rounding.EXACT
        adds = output.how == "add" and dtype.itemsize >= 4 and may_reorder
        return adds and not is_alone and any(output is x for x in meeting)

    axes, ordered = list(range(len(nest.shape))), [x for x in meeting if not is_atomic(x)]
    spread = [k for k in axes if all(_keeps_apart(nest, x, k) for x in ordered)]
    in_turn = [k for k in axes if k not in spread]

    def job(flat: Reg) -> None:
        index = unravel(context, nest, spread, flat)

        def write(turn: Reg) -> None:
            Point(context, nest, index | unravel(context, nest, in_turn, turn)).write(is_atomic)

        _repeat(context, nest, code.const(0), _count(nest, in_turn), code.const(1), write)

    with context.together(_count(nest, spread)) as team:
        _repeat(context, nest, team.rank(), _count(nest, spread), team.size(), job)


def _power_of_two_below(n: int) -> int:
    return 1 << max(n, 1).bit_length() - 1


def _division(context: GpuContext, nest: Nest, kept: list[int]) -> tuple[int, int]:
    """How many lanes of a warp share a reduction, and into how many parts it is cut besides."""
    # Unlike a sum, a product of floats in another order soon overflows where NumPy's does not.
    multiplies = any(x.how == "mul" and x.value.dtype.kind == "f" for x in nest.reductions)
    if multiplies and context.rounding < Rounding.FAST:
        return 1, 1
    results = max(typical(nest.shape[k] for k in kept), 1)
    terms = typical(nest.shape[k] for k in nest.reduced)
    threads = tuning.DEVICE_THREADS if context.team is None else context.team.width
    if results == 1 and sizes.upper_bound(nest.reduced_count()) is None:
        terms = 1 << 20  # If it is in fact short, little is lost.
    if context.team is None and results * terms <= tuning.ONE_BLOCK:
        threads = tuning.BLOCK
    strides = [ref.strides for ref in nest.inputs.values() if ref.in_memory]
    along, across = (sum(s[k] == 1 for s in strides for k in axes) for axes in (nest.reduced, kept))
    # Neighbouring threads should read neighbouring elements.
    wanted = terms if along > across and terms >= tuning.WARP else min(terms, threads // results)
    is_coalesced = across > along and results >= tuning.WARP
    lanes = 1 if is_coalesced else _power_of_two_below(min(wanted, tuning.WARP, threads))
    parts = min(threads // (results * lanes), terms // (lanes * _LEAST_TERMS), _MOST_PARTS)
    return lanes, max(parts, 1)


def _sum_type(nest: Nest, output: Output, threads: int) -> DType:
    longest = tuning.NARROW_DOT if output.value.made_by(ops.mul) else tuning.NARROW_SUM
    is_short = sizes.at_least(longest * threads, nest.reduced_count())
    is_narrow = (output.value.dtype, output.how) == (FLOAT32, "add")
    return FLOAT64 if is_narrow and not is_short else output.value.dtype


def _run_reductions(context: GpuContext, nest: Nest) -> None:
    assert not (nest.scatters or nest.overlapping)
    kept = [k for k in range(len(nest.shape)) if k not in nest.reduced]
    lanes, parts = _division(context, nest, kept)
    if parts == 1:
        _Reducer(context, nest, lanes, 1, [(x.ref, 0) for x in nest.reductions]).run()
        return
    # Each part's result goes to memory, and a second nest combines those.
    shape = (parts, *(nest.shape[k] for k in kept))
    partials, combined, places = {}, [], []
    for output in nest.reductions:
        value = Value(_sum_type(nest, output, lanes * parts), shape)
        partials[value] = room = context.allocate(value.dtype, shape)
        strides = dict(zip(kept, room.strides[1:]))
        spread = tuple(strides.get(k, 0) for k in range(len(nest.shape)))
        places.append((replace(room, shape=nest.shape, strides=spread), room.strides[0]))
        ref = replace(output.ref, shape=shape, strides=(0, *(output.ref.strides[k] for k in kept)))
        combined.append(Output(value, ref, output.how))
    _Reducer(context, nest, lanes, parts, places).run()
    second = Nest(shape, partials, reductions=combined, reduced=frozenset([0]))
    lanes = _division(context, second, list(range(1, len(shape))))[0]
    _Reducer(context, second, lanes, 1, [(x.ref, 0) for x in combined]).run()
    for room in partials.values():
        context.release(room.memory)


class _Reducer:
    """A job is one part of one result. `places` has where results go, and the parts' stride."""

    def __init__(
        self,
        context: GpuContext,
        nest: Nest,
        lanes: int,
        parts: int,
        places: list[tuple[Ref, Size]],
    ) -> None:
        self.context, self.nest, self.places = context, nest, places
        self.lanes, self.parts = lanes, parts
        self.kept = [k for k in range(len(nest.shape)) if k not in nest.reduced]
        self.results = _count(nest, self.kept)

    def run(self) -> None:
        context, jobs = self.context, self.results * self.parts
        if jobs == 0:
            return
        with context.together(jobs * self.lanes) as team:
            if self.lanes == 1:
                _repeat(context, self.nest, team.rank(), jobs, team.size(), self._alone)
            else:
                self._in_groups(team, context.size(jobs))

    def _alone(self, job: Reg) -> None:
        index, part = self._split(job)
        totals = self._totals()
        self._accumulate(index, part, totals)
        self._store(index, part, [total.get() for total in totals])

    def _in_groups(self, team: Team, jobs: Reg) -> None:
        """A warp takes several jobs at a time. Lanes with none must still join the exchanges."""
        shift = self.lanes.bit_length() - 1
        lane, group = team.rank() & self.lanes - 1, (team.rank() & tuning.WARP - 1) >> shift
        with code.loop((team.rank() & -tuning.WARP) >> shift, jobs, team.size() >> shift) as first:
            index, part = self._split(first + group)
            totals = self._totals()
            with code.when(first + group < jobs):
                self._accumulate(index, part * self.lanes + lane, totals)
            results = [total.get() for total in totals]
            for bit in range(shift):
                results = [
                    scalar.compute(output.how, x, gpu.exchange(x, 1 << bit))
                    for output, x in zip(self.nest.reductions, results)
                ]
            with code.when((first + group < jobs) & lane.eq(0)):
                self._store(index, part, results)

    def _split(self, job: Reg) -> tuple[Index, Reg]:
        part, result = code.const(0), job
        if self.parts > 1:
            part, result = divided(job, self.context.size(self.results))
        return unravel(self.context, self.nest, self.kept, result), part

    def _totals(self) -> list[code.Variable]:
        outputs = self.nest.reductions
        types = (_sum_type(self.nest, x, self.lanes * self.parts) for x in outputs)
        return [
            code.Variable(code.const(ops.identity(output.how, dtype)[()], dtype))
            for output, dtype in zip(outputs, types)
        ]

    def _accumulate(self, index: Index, first: Reg, totals: list[code.Variable]) -> None:
        context, nest = self.context, self.nest

        def term(flat: Reg) -> None:
            point = Point(context, nest, index | unravel(context, nest, sorted(nest.reduced), flat))
            point.write()
            for output, total in zip(nest.reductions, totals):
                value = code.cast(point[output.value], total.cell.dtype)
                total.set(scalar.compute(output.how, value, total.get(), fuses=context.fuses_sums))

        if nest.reduced_count() != 0:
            step = code.const(self.lanes * self.parts)
            _repeat(context, nest, first, nest.reduced_count(), step, term)

    def _store(self, index: Index, part: Reg, results: list[Reg]) -> None:
        for (ref, distance), result in zip(self.places, results):
            assert ref.pointer is not None
            place = offset(self.context, ref, index) + part * self.context.size(distance)
            ref.pointer[place] = code.cast(result, ref.pointer.dtype)
