"""What the open branches say about a condition inside them.

An arm that can never run need not be traced. Libraries test the same thing at several levels, and
often their dead arms cannot be compiled at all, or call back to where they came from.
"""

from __future__ import annotations

from collections.abc import Iterator

from treadle.graph import ops, sizes
from treadle.graph.build import open_blocks
from treadle.graph.dtypes import INT64
from treadle.graph.ir import Value, values_in
from treadle.graph.sizes import Size
from treadle.tracing.source import state
from treadle.tracing.trace import current

_DEEPEST = 6  # How far a condition is taken apart.


def assume(condition: Value, truth: bool) -> None:
    """Note that the open block runs only if `condition` has this truth."""
    state.context().facts[open_blocks()[-1]] = dict(_implied(condition, truth, _DEEPEST))


def decided(condition: Value) -> bool | None:
    """The truth that `condition` must have in the open block, if the branches around show it."""
    noted = state.context().facts
    known = {x: truth for block in open_blocks() for x, truth in noted.get(block, {}).items()}
    return _truth(condition, known, _DEEPEST) if known else None


def _implied(x: Value, truth: bool, depth: int) -> Iterator[tuple[Value, bool]]:
    yield x, truth
    if x.node is None or not depth:
        return
    op, inputs = x.node.op, x.node.inputs
    follows: list[tuple[Value, bool]] = []
    if op is ops.invert:
        follows = [(inputs[0], not truth)]
    elif op is (ops.bit_and if truth else ops.bit_or):
        follows = [(y, truth) for y in inputs]
    elif op is ops.select:  # This is what `and` and `or` become.
        test, yes, no = inputs
        if ops.uniform(no) == (not truth):
            follows = [(test, True), (yes, truth)]
        elif ops.uniform(yes) == (not truth):
            follows = [(test, False), (no, truth)]
    for y, own in follows:
        yield from _implied(y, own, depth - 1)


def _truth(x: Value, known: dict[Value, bool], depth: int) -> bool | None:
    if x.data is not None:
        return bool(x.data)
    if x in known or x.node is None or not depth:
        return known.get(x)
    op = x.node.op
    if op not in (ops.invert, ops.bit_and, ops.bit_or, ops.select):
        return _compared(x, known)
    found = [_truth(y, known, depth - 1) for y in x.node.inputs]
    if op is ops.invert:
        return None if found[0] is None else not found[0]
    if op is ops.select:
        test, yes, no = found
        return yes if test or yes == no else None if test is None else no
    absorbing = op is ops.bit_or
    return absorbing if absorbing in found else None if None in found else not absorbing


def _compared(x: Value, known: dict[Value, bool]) -> bool | None:
    """The truth of a comparison of sizes."""
    for truth in (True, False):
        for margin in _margins(x, truth):
            given = (_margins(y, own) for y, own in known.items())
            if any(all(_is_at_least(margin, n) for n in found) for found in given if found):
                return truth
    return None


def _is_at_least(a: Size, b: Size) -> bool:
    """A library's limits are ints from outside. They are fixed here, if that gives the proof."""
    if sizes.at_least(a, b):
        return True
    trace = current()
    limits = {x: int(trace.examples[x]) for x in values_in([a - b]) if x in trace.steady}
    if not state.context().libraries or not sizes.at_least(sizes.substitute(a - b, {**limits}), 0):
        return False
    trace.fix_steady(a - b)
    return True


def _margins(x: Value, truth: bool) -> list[Size]:
    """Sizes of which one is at least 0 just if a comparison has this truth. Few have any."""
    if x.node is None or x.node.op not in (ops.lt, ops.le, ops.eq, ops.ne):
        return []
    op, (a, b) = x.node.op, x.node.inputs
    if a.dtype != INT64:
        return []
    lead = ops.as_size(b) - ops.as_size(a)
    if op in (ops.lt, ops.le):
        margin = lead - int(op is ops.lt)
        return [margin if truth else -margin - 1]
    if truth == (op is ops.eq):
        return []
    return [n for n in (lead - 1, -lead - 1) if not sizes.at_least(-1, n)]
