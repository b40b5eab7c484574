"""The traced code's own arrays that a library's object has kept, as a sparse matrix does its data.

The object holds a copy, so neither would see what is written to the other. What a later call writes
to the copy is taken back. After any other write, using the one that has missed it is refused.
If the native code made the call, only the run knows what was kept: see `lend_late`.
"""

from __future__ import annotations

import gc
import itertools
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from treadle.errors import TraceError, located
from treadle.graph import ops
from treadle.graph.dtypes import BOOL
from treadle.graph.ir import Value
from treadle.tracing.boxes import NO, YES, Box
from treadle.tracing.operands import conform, value_of
from treadle.tracing.outside.exports import CALL
from treadle.tracing.outside.script import Ref
from treadle.tracing.outside.within import Within, memory_of
from treadle.tracing.tracer import Tracer

if TYPE_CHECKING:
    from treadle.tracing.outside.world import World


class Loan(NamedTuple):
    array: Tracer
    copy: Ref
    keeper: str  # The call that was given it.
    mark: Box  # It stands for the copy, and so is outdated by a write to the array.
    holders: list[Any]  # What the call was handed, which outlasts the compiled function's own call.
    shown: list[Box]  # The outside arrays that are views of the copy.


def note(
    world: World, given: list[tuple[Tracer, Ref]], handed: list[Any], result: Any, keeper: str
) -> None:
    """After a call, which was given these arrays as these copies."""
    within = Within([result, *handed] if given else [])
    for x, copy in given:
        if within.has(copy.value):
            world.loans.append(Loan(x, copy, keeper, mark := Box(NO), handed, []))
            mark.may_be_part_of(x.box.owner)


def conclude(world: World, leaving: list[Any]) -> None:
    """The caller must not be left with a copy that has missed a write."""
    for loan in world.loans:
        is_outdated = loan.mark.flag("outdated") is not NO
        if is_outdated and Within([*leaving, *loan.holders]).has(loan.copy.value):
            require_current(loan)
        for box in loan.shown:  # What is left of them is the copy as it was, and nobody reads it.
            box.set_flag("outdated", NO)


def require_current(loan: Loan) -> None:
    """Before Python is given what holds the copy."""
    if (outdated := loan.mark.flag("outdated")) is not NO:
        problem = f"an array is written to after {loan.keeper} has kept it, in an object that is"
        message = f"{problem} still in use. Make that call after the write, or give it a copy."
        if outdated is YES:
            raise TraceError(located(message))
        ops.check(ops.invert(outdated), ops.Failure(TraceError, message))


def link(world: World, box: Box | None, array: Any) -> None:
    """An outside array that traced code comes to may be one of the copies, or a view of one.

    It has no `box` if it is taken as a constant.
    """
    for loan in world.loans:
        if memory_of(array) is memory_of(loan.copy.value):
            require_current(loan)
            if box is None:
                forbid_writes(loan.array, loan.keeper)
            else:
                box.may_be_part_of(loan.array.box.owner)
                loan.shown.append(box)


def forbid_writes(x: Tracer, keeper: str) -> None:
    """Where the uses of a copy cannot be followed."""
    why = f"{keeper} has kept it, and would not see the change. Give that a copy."
    x.box.owner.frozen = x.box.owner.frozen or why


def take_back(world: World, loan: Loan) -> None:
    """After a call that may have written to the copy. It outdates nothing that shows the copy."""
    x, now = loan.array, world.script.read("{}.copy()", loan.copy.name, loan.copy)
    if x.read_only or x.box.owner.frozen or x.copied:
        return
    flags = {box: box.flag("outdated") for box in (loan.mark, *loan.shown)}
    x.assign(conform(value_of(world.value(now)), x.dims, "a call changed the shape of an array"))
    for box, flag in flags.items():
        box.set_flag("outdated", flag)


class Kept:
    """The copies that callees have kept in one call. A write to one would not reach its array."""

    def __init__(self) -> None:
        self._copies: list[tuple[Any, int, str]] = []
        self._most = 16

    def add(self, copy: Any, refusal: str) -> None:
        self._copies.append((copy, hash(copy.tobytes()), refusal))
        if len(self._copies) > self._most:  # A stream's items must not pile up here.
            alone, *counts = (sys.getrefcount(x[0]) for x in [(np.empty(0),), *self._copies])
            self.check()
            self._copies = [x for x, count in zip(self._copies, counts) if count > alone]
            self._most = 2 * len(self._copies) + 16

    def check(self) -> None:
        for copy, contents, refusal in self._copies:
            if hash(copy.tobytes()) != contents:
                raise TraceError(refusal)


def lend_late(
    world: World,
    call: Callable[[Sequence[Any]], None],
    values: list[Value],
    copies: dict[int, Tracer],
    keeper: str,
) -> None:
    """Have the native code make a call, and lock each array whose copy the callee then holds.

    `copies` has those arrays, by their places in `values`. Only the run can tell which are kept.
    """
    places, boxes = list(copies), [x.box.owner for x in copies.values()]
    if copies and world.late.kept is None:
        made = world.script.read("{}()", "the kept arrays", world.script.constant(Kept))
        world.late.kept = world.script.hand(made)
    problem = f"an array or a tensor is changed after {keeper} has kept it"
    kept, refusal = world.late.kept or 0, located(f"{problem}. Give that a copy.")

    def target(*arrays: Any) -> list[Any]:
        def holders() -> list[int]:
            return [sys.getrefcount(arrays[k]) for k in places]

        before, collections = holders(), gc.get_count()[1:]
        call(arrays)
        if holders() != before:  # What the call has left in a cycle does not count.
            gc.collect(0 if gc.get_count()[1:] == collections else 1)
        are_kept = [now > then for now, then in zip(holders(), before)]
        for k in itertools.compress(places, are_kept):
            arrays[k].flags.writeable = False  # A tensor's write takes no notice of this.
            CALL.get()[kept].add(arrays[k], refusal)
        return list(map(np.asarray, are_kept))

    written = world.written()
    for box, is_kept in zip(boxes, ops.callback(target, values, [(BOOL, ())] * len(boxes))):
        if box in written:  # The next call may write to it, with no word of this lock.
            message = f"{keeper} keeps {world.arrays[box].name}, and would miss later writes to it."
            ops.check(ops.invert(is_kept), ops.Failure(TraceError, f"{message} Give it a copy."))
        else:
            box.set_flag("locked", ops.bit_or(box.flag("locked"), is_kept))
