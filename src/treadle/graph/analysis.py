"""Questions about a graph that passes and lowering both ask."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from treadle.graph import ops, sizes
from treadle.graph.dtypes import INT64
from treadle.graph.elementwise import is_large_widening
from treadle.graph.ir import Block, Node, Value, values_in
from treadle.graph.quantized import DEQUANTIZE
from treadle.graph.window import Window


def blocks_of(graph: Block) -> list[Block]:
    return [graph, *(block for node in graph.walk() for block in node.blocks)]


def readers_in(block: Block) -> dict[Value, list[Node | None]]:
    """The nodes of a block that read each value, with None for being one of its results."""
    readers: dict[Value, list[Node | None]] = defaultdict(list)
    for node in block.nodes:
        for value in node.reads():
            readers[value].append(node)
    for value in block.results:
        readers[value].append(None)
    return readers


def is_widened(x: Value) -> bool:
    """Whether this is a large array that is made from a smaller stored form."""
    cast = x.made_by(ops.cast)
    return is_large_widening(cast.inputs[0], x.dtype) if cast else bool(x.made_by(DEQUANTIZE))


def is_scalar(node: Node) -> bool:
    """Whether a node works on single elements, and is no loop."""
    arrays = node.inputs[1:] if node.op in (ops.UPDATE, ops.COND) else node.outputs
    return node.op is not ops.LOOP and not any(x.shape for x in arrays)


def source(value: Value) -> Value | None:
    """The value whose memory this one would like to take over."""
    node = value.node
    if node is None:
        return None
    if node.op in (ops.UPDATE, ops.SCATTER, ops.RESHAPE):
        return node.inputs[0]
    k = node.outputs.index(value)
    if node.op is ops.LOOP and k < len(node.inputs):
        return node.inputs[k]
    if "writes" in node.params:  # A call of LAPACK or of a subgraph.
        written = node.params["writes"][k]
        return None if written is None else node.inputs[int(written)]
    if node.op is ops.COND and value.shape:
        found = [origin(branch.results[k], branch) for branch in node.blocks]
        changed = [x for x, b in zip(found, node.blocks) if x is not b.results[k]]
        resized = any(symbol in node.outputs for symbol in values_in(value.shape))
        for candidate in changed + found:
            inside = any(candidate.node in branch.nodes for branch in node.blocks)
            fits = candidate.shape == value.shape or resized
            if fits and not inside and candidate.data is None and not candidate.made_by(ops.VIEW):
                return candidate
    return None


def origin(value: Value, block: Block) -> Value:
    """Where a chain of updates in `block`, which ends in `value`, starts."""
    own = set(block.nodes)
    while value.node in own and (earlier := source(value)) is not None:
        value = earlier
    return value


def overwritten(node: Node) -> list[Value]:
    """The arrays that a node will change in place, if nothing needs them afterwards."""
    if node.op not in (ops.UPDATE, ops.SCATTER, ops.LOOP, ops.COND) and "writes" not in node.params:
        return []
    return [x for output in node.outputs if output.shape and (x := source(output)) is not None]


def under(value: Value) -> tuple[Value, Window]:
    return ops.unview(value) if value.shape else (value, Window((), (), ()))


def harmless(read: Window | None, written: Window | None) -> bool:
    """Whether one kernel may read an array through one window and write it through the other."""
    if read is None or written is None:
        return False
    return (read == written and written.is_injective()) or read.avoids(written)


class Index(NamedTuple):
    """An index whose `position` is `given + length if given < 0 else given`."""

    given: Value
    position: Value
    length: Value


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
