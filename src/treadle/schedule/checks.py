"""Writing checks. That of an index costs one comparison, unless the index is negative."""

from __future__ import annotations

from typing import NamedTuple

from treadle.graph import ops, sizes
from treadle.graph.dtypes import INT64, UINT64
from treadle.graph.ir import Node, Value
from treadle.loops import code, services
from treadle.loops.code import Reg
from treadle.schedule.frame import Frame


class Index(NamedTuple):
    """An index whose `position` is `given + length if given < 0 else given`."""

    given: Value
    position: Value
    length: Value


def write_check(frame: Frame, node: Node) -> None:
    context, found = frame.context, index_behind(node.inputs[0])

    def fail_if(condition: Reg) -> None:
        with code.when(condition, rare=True):
            services.call_python(context.site(node), frame.describe(node.inputs[1:]))
            code.leave(1)

    context.scalars[node.output] = code.const(0)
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


def index_behind(holds: Value) -> Index | None:
    """The index that a condition is about, if it is `0 <= position < length`."""
    both = holds.made_by(ops.bit_and)
    if both is None:
        return None
    low, high = both.inputs[0].made_by(ops.le), both.inputs[1].made_by(ops.lt)
    if low is None or high is None or low.inputs[1] is not high.inputs[0]:
        return None
    position, length = high.inputs
    choice = position.made_by(ops.select)
    test = choice and choice.inputs[0].made_by(ops.lt)
    if choice is None or test is None or position.dtype != INT64:
        return None
    _, moved, index = choice.inputs
    zeros = ops.uniform(low.inputs[0]) == ops.uniform(test.inputs[1]) == 0
    size = ops.as_size(length)
    wraps = test.inputs[0] is index and ops.as_size(moved) == ops.as_size(index) + size
    return Index(index, position, length) if zeros and wraps and sizes.at_least(size, 0) else None
