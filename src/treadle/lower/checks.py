"""Writing checks. That of an index costs one comparison, unless the index is negative."""

from __future__ import annotations

from treadle.graph.analysis import index_behind
from treadle.graph.dtypes import UINT64
from treadle.graph.ir import Node
from treadle.loops import code
from treadle.loops.code import Reg
from treadle.lower.frame import Frame


def write_check(frame: Frame, node: Node) -> None:
    context, found = frame.context, index_behind(node.inputs[0])

    def fail_if(condition: Reg) -> None:
        with code.when(condition, rare=True):
            context.fail(node, frame)

    context.scalars[node.output] = code.const(0)
    if found is not None and node in context.proved:  # Its index does not count from the end.
        index, length = context.scalar(found.given), context.scalar(found.length)
        if not context.proved[node]:
            fail_if(index >= length)
        if found.position.node in frame.plan.step_of:
            context.scalars[found.position] = index
        return
    if context.proved.get(node):
        return
    if found is None or found.position.node not in frame.plan.step_of:
        fail_if(~context.scalar(node.inputs[0]))
        return
    # Counting from the end happens out of line, so that no address waits for a choice.
    index, length = context.scalar(found.given), context.scalar(found.length)
    position = code.Variable(index)
    with code.when(code.bitcast(index, UINT64) >= code.bitcast(length, UINT64), rare=True):
        position.set(index + length)
        fail_if((index >= 0) | (position.get() < 0))
    context.scalars[found.position] = position.get()
