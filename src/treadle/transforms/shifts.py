"""Finding the maximum that a softmax or a log-sum-exp subtracts only for safety.

Such a value cancels, so the derivative through it is zero. Leaving it out saves the passes that
find its position and count its ties. The proof follows a change `d` in it through the block: each
value moves by a multiple of `d`, or is scaled by a power of `exp(d)`, until none is left.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from treadle.graph import ops
from treadle.graph.dtypes import is_inexact
from treadle.graph.ir import Block, Node, Value
from treadle.graph.window import Window


class _Change(NamedTuple):
    scales: bool  # Whether the value is multiplied by `exp(times * d)`, or has `times * d` added.
    times: int
    window: Window  # Which element of `d` each element of the value sees.


_SIGNS = {ops.add: (False, 1), ops.sub: (False, -1), ops.mul: (True, 1), ops.div: (True, -1)}


def _follow(node: Node, changes: Sequence[_Change | None]) -> _Change | None:
    """How a node's output changes, if that is one of the two ways."""
    first = next(change for change in changes if change is not None)
    if node.op is ops.VIEW:
        return first._replace(window=first.window.then(node.params["window"]))
    if node.op is (ops.log if first.scales else ops.exp):
        return first._replace(scales=not first.scales)
    if node.op is ops.neg:
        return first if first.scales else first._replace(times=-first.times)
    if node.op is ops.REDUCE and node.params["how"] == "add" and first.scales:
        window = first.window
        for axis in reversed(node.params["axes"]):
            if any(window.steps[axis]):
                return None
            window = window.pick(axis, 0)
        return first._replace(window=window)
    if node.op in _SIGNS:
        scales, sign = _SIGNS[node.op]
        a, b = (change or first._replace(times=0) for change in changes)
        if a.scales == b.scales == scales and a.window == b.window:
            return first._replace(times=a.times + sign * b.times)
    return None


def _cancels(maximum: Value, readers: Mapping[Value, Sequence[Node | None]]) -> bool:
    changes = {maximum: _Change(False, 1, Window.whole(maximum.shape))}
    waiting = set(readers.get(maximum, ()))
    while waiting:
        nodes = [node for node in waiting if node is not None and not node.blocks and node.outputs]
        if len(nodes) < len(waiting):
            return False
        node = min(nodes, key=lambda node: node.outputs[0].key)
        waiting.remove(node)
        if (change := _follow(node, [changes.get(x) for x in node.inputs])) is None:
            return False
        if change.times:
            changes[node.output] = change
            waiting.update(readers.get(node.output, ()))
    return True


def cancelling(block: Block) -> set[Node]:
    """The block's own maximum reductions that none of its results depends on."""
    maxima = [n for n in block.nodes if n.op is ops.REDUCE and n.params["how"] == "maximum"]
    maxima = [node for node in maxima if is_inexact(node.output.dtype)]
    readers: dict[Value, list[Node | None]] = {x: [None] for x in block.results}
    for node in block.nodes if maxima else ():
        for x in node.reads():
            readers.setdefault(x, []).append(node)
    return {node for node in maxima if _cancels(node.output, readers)}
