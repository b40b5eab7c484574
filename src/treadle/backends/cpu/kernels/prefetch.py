"""Fetching a loop's next tile while it computes on this one.

A row of softmax is read by one kernel, worked on by another and written by a third. Left alone,
the processor would wait for memory in the first and last, and leave it idle in between.
"""

from __future__ import annotations

from dataclasses import replace

from treadle.backends.cpu import tuning
from treadle.graph import cost, ops, sizes
from treadle.graph.analysis import origin
from treadle.graph.slicing import is_affine
from treadle.loops.ir import Machine
from treadle.lower.frame import Frame
from treadle.lower.fusion import Step
from treadle.lower.memory import Ref


def upcoming(frame: Frame, machine: Machine) -> list[Ref]:
    """The next trip's windows on large arrays, if this kernel has the most time for them."""
    body, context, step = frame.plan.block, frame.context, frame.step
    if not (frame.in_loop and body.inputs):
        return []
    alike = [other for other in frame.plan.steps if other.shape == step.shape]
    if len(alike) < 2 or step is not max(alike, key=_work):
        return []
    index, refs = body.inputs[0], []
    local = {*body.inputs[1:], *(x for node in body.nodes for x in node.outputs)}
    for node in body.nodes:
        if node.op not in (ops.VIEW, ops.UPDATE) or node.params["window"].shape != step.shape:
            continue
        array, window = origin(node.inputs[0], body), node.params["window"]
        tile = cost.guess(sizes.product(window.shape)) * array.dtype.itemsize
        large = cost.elements(array) * array.dtype.itemsize > machine.l2_bytes
        if (
            array in context.refs
            and large
            and tile in tuning.PREFETCHED_BYTES
            and window.is_injective()
        ):
            ref = context.refs[array].through(window)
            move, _ = sizes.split(ref.offset, index)
            if move != 0 and is_affine(window.starts, index, local):
                refs.append(replace(ref, offset=ref.offset + move * context.directions[index]))
    return refs


def _work(step: Step) -> int:
    return sum(cost.guess(cost.own_work(node)) for node in step.nodes)
