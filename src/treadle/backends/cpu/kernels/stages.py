"""Cutting a kernel's innermost loop into stages, where a trip is one long chain of operations.

A processor overlaps the trips of a loop only as far as it can look ahead, which is about a hundred
instructions. Along a chain as long as that of `exp`, its units then stand idle half of the time.
So a few trips run the first part of the chain, into a buffer, and then those trips run the next.
Each stage also needs fewer constants, which can stay in registers.
"""

from __future__ import annotations

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, cast

from treadle.backends.cpu import tuning
from treadle.backends.cpu.kernels.context import CpuContext
from treadle.graph.dtypes import BOOL, INT64
from treadle.loops import code
from treadle.loops.code import Reg
from treadle.loops.ir import Instruction, Machine, Register, Type, walk

Body = list[Instruction]
_WORD = Type(INT64)

# In cycles, of the operations that only compute. Most take one on integers.
_LATENCIES = {
    **dict.fromkeys(("bitcast", "offset", "splat"), 0),
    **dict.fromkeys(("and", "or", "xor", "shl", "shr", "neg", "abs", "min", "max", "select"), 1),
    **dict.fromkeys(("lt", "le", "eq", "ne", "copysign", "shuffle"), 2),
    **dict.fromkeys(("add", "sub", "mul", "floor", "ceil", "trunc", "rint"), 3),
    **{"fma": 4, "cast": 4, "div": 12, "sqrt": 16},
}


def _latency(each: Instruction) -> int:
    if not (cycles := _LATENCIES.get(each.op, 0)) or each.args[0].type == _WORD:
        return 0  # An address is ready long before it is needed.
    return cycles if any(x.dtype.kind == "f" for x in each.args) else min(cycles, 1)


def _reads(each: Instruction) -> Iterable[Register]:
    return [x for inner in walk([each]) for x in inner.args] if each.bodies else each.args


def _ends(body: Body) -> dict[Instruction, int]:
    """When each instruction is done, if it starts as soon as its operands are."""
    ready: dict[Register | None, int] = {}
    ends = {}
    for each in body:
        own = _latency(each)
        ends[each] = ready[each.result] = max([0, *(ready.get(x, 0) for x in each.args)]) + own
    return ends


def _heights(body: Body) -> dict[Instruction, int]:
    """The length of the longest chain that starts with each instruction."""
    after: dict[Register | None, int] = {}
    heights = {}
    for each in reversed(body):
        heights[each] = after.get(each.result, 0) + _latency(each)
        for x in each.args:
            after[x] = max(after.get(x, 0), heights[each])
    return heights


def _kinds(body: Body) -> tuple[set[Instruction], set[Instruction]]:
    """The instructions that may run some trips early, and those of them that are best repeated.

    No trip of a kernel reads what another writes, so only a trip's own stores hold a load back.
    """
    makers = {each.result: each for each in body}
    movable, spare, has_stored = set[Instruction](), set[Instruction](), False
    for each in body:
        operands = {makers[x] for x in each.args if x in makers}
        is_free = each.op in _LATENCIES or (each.op == "load" and not has_stored)
        if each.result is None:
            has_stored |= any(x.op in ("store", "scatter") for x in walk([each]))
        if each.op == "prefetch" and operands <= spare:
            movable.add(each)
        elif is_free and each.result is not None and operands <= movable:
            movable.add(each)
            is_address = each.result.lanes == 1 and each.result.dtype.kind == "i"
            if operands <= spare and (is_address or not _latency(each)):
                spare.add(each)
    return movable, spare


def _readers(body: Body) -> dict[Register | None, set[Instruction]]:
    readers: dict[Register | None, set[Instruction]] = defaultdict(set)
    for each in body:
        for x in _reads(each):
            readers[x].add(each)
    return readers


def _crossing(early: Body, readers: dict[Register | None, set[Instruction]]) -> list[Reg]:
    """The values that later stages read."""
    inside = set(early)
    return [cast("Reg", x.result) for x in early if not readers[x.result] <= inside]


def _first_stage(body: Body, machine: Machine, longest: int) -> Body:
    """The early part of the chain, cut where the fewest values cross. It is empty if none pays."""
    ends = _ends(body)
    if (length := max(ends.values(), default=0)) <= longest:
        return []
    (movable, spare), heights, readers = _kinds(body), _heights(body), _readers(body)
    work = [x for x in body if x in movable and x not in spare and x.op != "prefetch"]
    wanted = length / math.ceil(length / tuning.STAGE_CHAIN)
    # The cycle by which each is done: if it runs as soon as it can, or as late as it may.
    timings = ends, {x: length - heights[x] + _latency(x) for x in work}
    cuts = range(int(wanted * 0.6), min(int(wanted * 2.2), length - 12))
    best, least = Body(), math.inf
    for cut in sorted(cuts, key=lambda cut: abs(cut - wanted)):
        if (lopsided := abs(cut - wanted) / 4) + 1 >= least:  # A value costs four cycles.
            break
        for done in timings:
            crossing = _crossing(early := [x for x in work if done[x] <= cut], readers)
            cost = lopsided + sum(x.lanes / machine.lanes(x.dtype) for x in crossing)
            # Many values fill the first cache, so they pay only after a much longer stage.
            is_cheap = 0 < len(crossing) * (len(crossing) + 1) <= len(early)
            if cost < least and is_cheap and all(x.dtype != BOOL for x in crossing):
                best, least = early, cost
    return best


def _pruned(body: Body, spare: set[Instruction]) -> Body:
    needed, kept = set[Register](), []
    for each in reversed(body):
        if each not in spare or each.result in needed:
            needed.update(_reads(each))
            kept.append(each)
    return kept[::-1]


def _renamed(body: Body, names: dict[Any, Register]) -> Body:
    """A flat body with registers of its own."""
    names |= {x.result: Reg(x.result.type) for x in body if x.result is not None}
    return [
        replace(x, args=tuple(names.get(y, y) for y in x.args), result=names.get(x.result))
        for x in body
    ]


def _staged(loop: Instruction, context: CpuContext) -> Body:
    """What to run in place of an innermost loop."""
    index, start, stop, step = cast("tuple[Reg, ...]", loop.binds + loop.args)
    (body,) = loop.bodies
    trips, machine = math.inf, context.machine
    if None not in (start.constant, stop.constant):
        trips = -((start.constant - stop.constant) // step.constant)
    is_tail = any(x.op == "load" and len(x.args) > 1 for x in body)
    if trips < tuning.FEWEST_STAGED or is_tail or len(body) > tuning.MOST_STAGED:
        return [loop]
    # Other work hides the wait for a division, which a stage of its own could not.
    work = [x.op for x in body if x.result is not None and x.result.lanes > 1 and _latency(x)]
    if len(work) < tuning.DIVISION_WORK * (work.count("div") + work.count("sqrt")):
        return [loop]
    if not (early := _first_stage(body, machine, tuning.LONG_CHAIN)):
        return [loop]
    made, together = Body(), int(min(trips, tuning.STAGED_TRIPS))
    span = together * step.constant
    with code.inside(made, sealed=True), contextlib.ExitStack() as outer:
        first, end = start, stop
        if trips > together:
            first = outer.enter_context(code.loop(start, stop, span))
            end = first + span if trips % together == 0 else code.minimum(first + span, stop)
        while early:
            movable, spare = _kinds(body)
            moved = {*early, *[x for x in body if x.op == "prefetch" and x in movable][::2]}
            head, tail = [x for x in body if x in moved or x in spare], Body()
            for x in _crossing(early, _readers(body)):
                # An index counts the elements of a vector, or else its trips.
                apart = -(-x.lanes // step.constant)
                buffer = code.local(x.dtype, span * apart)
                context.staged_bytes += span * apart * x.dtype.itemsize
                with code.inside(head, sealed=True):
                    code.store(buffer + (index - first) * apart, x)
                with code.inside(tail, sealed=True):
                    code.load(buffer + (index - first) * apart, x.lanes)
                tail[-1].result = x
            with code.loop(first, end, step) as own:
                code.here()[-1][0].extend(_renamed(_pruned(head, spare), {index: own}))
            body = _pruned(tail + [x for x in body if x not in moved], spare)
            early = _first_stage(body, machine, tuning.LAST_CHAIN)
        code.here()[-1][0].append(replace(loop, args=(first, end, step), bodies=(body,)))
    return made


def in_stages(kernel: Body, context: CpuContext) -> Body:
    """The same instructions, with the loops that gain by it cut. Each loop's step is a constant.

    A processor with 32 registers gets four vectors in each trip instead.
    """
    if context.machine.vector_registers >= 32 or context.staged_bytes > tuning.STAGED_TOTAL:
        return kernel
    made = Body()
    for each in kernel:
        if each.op == "for" and all(x.op != "for" for x in walk(each.bodies[0])):
            made += _staged(each, context)
        else:
            for body in each.bodies:
                body[:] = in_stages(body, context)
            made.append(each)
    return made
