"""Proving that the trips of a loop can run in any order, and so on several threads."""

from __future__ import annotations

from treadle.graph import ops, sizes
from treadle.graph.analysis import origin, source
from treadle.graph.ir import Block, Effect, Node, Value
from treadle.graph.window import Window


def why_not_parallel(loop: Node) -> str:
    """Empty if every carry is an array that each trip touches only within a band of its own."""
    body = loop.blocks[0]
    if loop.params["exits"]:
        return "the loop can stop early"
    if loop.effect is Effect.CALLS:
        return "it draws or calls Python, which must happen in order"
    for carry, result in zip(body.inputs[1:], body.results):
        if not carry.shape:
            return "a number is carried from one trip to the next"
        windows: list[Window] = []
        chain = _trace(body, carry, windows)
        others = [x for x in body.results if x is not result and ops.unview(x)[0] in (chain or ())]
        if chain is None or origin(result, body) is not carry or body.results.count(result) > 1:
            return "an array is carried from one trip to the next, and used whole"
        if any(x in chain for x in others) or not _is_one_line(body, carry, result, chain):
            return "more than one version of an array is alive at once"
        if not any(_in_bands(windows, axis, body) for axis in range(carry.rank)):
            return "one trip may write what another reads or writes"
    return ""


def is_updated_in_turn(body: Block, k: int) -> bool:
    """Whether a loop changes its carry `k` through windows, with one version alive at a time."""
    carry, result = body.inputs[1 + k], body.results[k]
    chain = _trace(body, carry, [])
    if chain is None or [ops.unview(x)[0] in chain for x in body.results].count(True) != 1:
        return False
    return _is_one_line(body, carry, result, chain)


def _trace(block: Block, array: Value, windows: list[Window]) -> set[Value] | None:
    """The versions of an array in a block, noting each window on one. None if it is used whole."""
    versions = {array}
    for node in block.nodes:
        touched = [x for x in node.reads() if x in versions]
        if not touched:
            continue
        if node.op in (ops.VIEW, ops.UPDATE) and all(x not in versions for x in node.inputs[1:]):
            windows.append(node.params["window"])
        elif not node.blocks:
            return None
        for inner in node.blocks:
            carries = dict(zip(inner.inputs[1:], node.inputs))
            starts = [x for x in inner.captures() if x in versions]
            for start in starts + [carry for carry, x in carries.items() if x in versions]:
                found = _trace(inner, start, windows)
                if found is None:
                    return None
                for k, result in enumerate(inner.results):
                    handed_on = source(node.outputs[k]) in versions
                    kept = origin(result, inner) is start and _is_one_line(
                        inner, start, result, found
                    )
                    if (result in found) != handed_on or (handed_on and not kept):
                        return None
        versions.update(x for x in node.outputs if source(x) in versions)
    return versions


def _is_one_line(block: Block, first: Value, last: Value, versions: set[Value]) -> bool:
    """Whether each version is made from the one before, which is then dead, so none is copied."""
    current = first
    views: dict[Value, Value] = {}
    for node in block.nodes:
        if any(views.get(x, x if x in versions else current) is not current for x in node.reads()):
            return False
        if node.op is ops.VIEW and node.inputs[0] is current and node.output.shape:
            views[node.output] = current
        current = next((x for x in node.outputs if x in versions), current)
    return current is last and all(views.get(x, last) is last for x in block.results)


def _in_bands(windows: list[Window], axis: int, body: Block) -> bool:
    """Whether trip `i` stays within `start + i * width` and the next trip's start, on an axis."""
    index = body.inputs[0]
    local = {index, *(x for node in body.walk() for x in node.outputs)}
    local.update(x for node in body.walk() for block in node.blocks for x in block.inputs)
    spans = [window.span(axis) for window in windows]
    for low, _ in spans:
        width, start = sizes.split(low, index)
        start = sizes.substitute(start, {s: 0 for s in sizes.symbols_of([start]) if s in local})
        if width == 0 or not local.isdisjoint(sizes.symbols_of([width, start])):
            continue
        first = start + width * index.expr
        last = first + (width if sizes.at_least(width, 0) else -width) - 1
        signed = sizes.at_least(width, 0) or sizes.at_least(0, width)
        if signed and all(sizes.at_least(a, first) and sizes.at_least(last, b) for a, b in spans):
            return True
    return not windows
