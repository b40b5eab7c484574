"""Fetching a loop's next tile while it computes on this one.

A row of softmax is read by one kernel, worked on by another and written by a third. Left alone,
the processor would wait for memory in the first and last, and leave it idle in between.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from treadle.backends.cpu import tuning
from treadle.graph import cost, ops, sizes
from treadle.graph.analysis import origin
from treadle.graph.slicing import is_affine
from treadle.loops.ir import Machine
from treadle.lower.frame import Frame
from treadle.lower.fusion import Step
from treadle.lower.memory import Ref
from treadle.lower.nest import Nest


def fetching(nest: Nest, frame: Frame, machine: Machine) -> Nest:
    """With the next trip's windows on large arrays, if this kernel has the most time for them."""
    body, context, shape = frame.plan.block, frame.context, frame.step.shape

    def rivals(axes: sizes.Shape) -> list[Step]:
        """A kernel can fetch a window whose axes are its own first ones."""
        return [step for step in frame.plan.steps if (step.shape or ())[: len(axes)] == axes]

    if not (frame.in_loop and body.inputs and shape == nest.shape and shape):
        return nest
    if frame.step is not max(rivals(shape), key=_work):
        return nest
    index, refs = body.inputs[0], []
    for ref, to_write in _moving(frame, machine):
        tile = ref.pointer.dtype.itemsize if ref.pointer is not None else 0
        if cost.guess(sizes.product(ref.shape)) * tile not in tuning.PREFETCHED_BYTES:
            continue
        if ref.shape == shape[: len(ref.shape)]:
            (move, _), alike = sizes.split(ref.offset, index), rivals(ref.shape)
            has_time = len(alike) > 1 or nest.operations() >= tuning.FETCHING_OPERATIONS
            if move != 0 and has_time and frame.step is max(alike, key=_work):
                offset = ref.offset + move * context.directions[index]
                strides = ref.strides + (0,) * (len(shape) - len(ref.shape))
                refs.append((replace(ref, shape=shape, strides=strides, offset=offset), to_write))
    made = replace(nest, upcoming=list(dict.fromkeys(refs)))
    return made if refs and made.merged().shape == nest.merged().shape else nest


def _moving(frame: Frame, machine: Machine) -> Iterator[tuple[Ref, bool]]:
    """A trip's windows on large arrays, and its rows of the loop's results, as `Nest.upcoming`."""
    body, context = frame.plan.block, frame.context
    index, local = body.inputs[0], {*body.inputs[1:], *(x for y in body.nodes for x in y.outputs)}
    for node in body.nodes:
        if node.op in (ops.VIEW, ops.UPDATE) and (window := node.params["window"]).shape:
            array = origin(node.inputs[0], body)
            large = cost.elements(array) * array.dtype.itemsize > machine.l2_bytes
            is_plain = large and window.is_injective() and is_affine(window.starts, index, local)
            if is_plain and array in context.refs:
                yield context.refs[array].through(window), node.op is ops.UPDATE
    for home in frame.homes[len(body.inputs) - 1 :]:
        if home is not None and home.shape and is_affine([home.offset], index, local):
            yield home, True


def _work(step: Step) -> int:
    return sum(cost.guess(cost.own_work(node)) for node in step.nodes)
