"""Kernels in a loop whose axes may turn out to be short, as a slice or a few states are.

Sharing work among threads and counting it for Ctrl-C would then take longer than the work.
"""

from __future__ import annotations

import operator
from dataclasses import replace
from functools import reduce

from treadle.backends.cpu import tuning
from treadle.backends.cpu.kernels.context import CpuContext
from treadle.backends.cpu.kernels.nests import run_nest
from treadle.graph import cost, sizes
from treadle.loops import code
from treadle.loops.ir import Machine
from treadle.lower.nest import Nest


def short_axes(nest: Nest, machine: Machine) -> dict[int, int]:
    """The axes of unknown length, each with the most that is short. Empty if there is no use."""
    unknown = [k for k, n in enumerate(nest.shape) if not isinstance(n, int)]
    if not 0 < len(unknown) <= 2:
        return {}
    longest = tuning.SHORT_VECTORS * machine.lanes(nest.element_type())
    is_bounded = len(nest.shape) == 1 and sizes.at_least(longest, nest.shape[0])
    if not is_bounded and cost.is_at_most(nest.work(), 2 * tuning.THREAD_WORK):
        return {}
    each = sizes.product(n for n in nest.shape if isinstance(n, int)) * nest.operations()
    is_light = sizes.at_least(tuning.SHORT_OPERATIONS, each)
    return (
        dict.fromkeys(unknown, longest if len(unknown) == 1 else tuning.SHORT_AXES)
        if is_light
        else {}
    )


def run_by_length(context: CpuContext, nest: Nest, most: dict[int, int]) -> tuple[int | None, bool]:
    """A plain loop in place if the axes are short, and else a call of the whole kernel."""
    if all(sizes.at_least(limit, nest.shape[axis]) for axis, limit in most.items()):
        return run_nest(context, replace(nest, is_short=True))
    short, tests = replace(nest, is_short=True, upcoming=[]), []
    for axis, limit in most.items():
        length = context.size(nest.shape[axis])
        tests.append(length > limit)
        short = short.narrowed(axis, 0, context.symbol(length, 0, limit))
    with code.when(reduce(operator.or_, tests), rare=True):
        report = run_nest(context, nest, outline=True)
    with code.otherwise():
        run_nest(context, short)
    return report
