"""Rules that move a slice into its producer, so that only what is read is computed.

Slices could move through nearly anything, which is how e-graphs of tensor programs explode. So one
pass from the results back first finds the axes on which every reader takes only a part, and a
slice moves only along those.
"""

from __future__ import annotations

from collections import Counter
from typing import TypeAlias

from treadle.graph import ops, sizes
from treadle.graph.ir import Effect, Node, Value, values_in
from treadle.graph.sizes import Size
from treadle.graph.window import Window
from treadle.optimize.patterns import Rule, parse, rule
from treadle.optimize.region import Region
from treadle.optimize.rules.common import is_filled, operands, param, remake

Range: TypeAlias = tuple[Size, Size, Size]  # Start, length and step.
_WHOLE: frozenset[int] = frozenset()


def _sources(node: Node, axis: int) -> list[int | None] | None:
    """For each operand, its axis that becomes this one of the output. None if it cannot be cut."""
    out = node.output
    if node.op is ops.MATMUL:
        return [None if axis == out.rank - 1 else axis, None if axis == out.rank - 2 else axis]
    if node.op is ops.REDUCE:
        return [[k for k in range(node.inputs[0].rank) if k not in node.params["axes"]][axis]]
    if node.op is ops.RESHAPE:
        old, before = node.inputs[0].shape, sizes.product(out.shape[:axis])
        for k, n in enumerate(old):
            if n == out.shape[axis] and sizes.product(old[:k]) == before:
                return [k]
        return None
    return [axis] * len(node.inputs)


def _range(window: Window, axis: int, size: Size) -> Range | None:
    """The part of an axis, of this size, that a window reads; None if that may be all of it."""
    walks = [(n, step[axis]) for n, step in zip(window.shape, window.steps) if step[axis] != 0]
    start = window.starts[axis]
    length, step = walks[0] if walks else (1, 1)
    if len(walks) > 1:
        if sizes.static(x for walk in walks for x in walk) is None:
            return None
        start, last = window.span(axis)
        length, step = last - start + 1, 1
    if length == size or 0 in window.shape:
        return None
    # An empty window may lie anywhere, so the range must be known to exist in some other way.
    ends = (start, start + (length - 1) * step)
    exists = (
        is_filled(window.shape)
        or any(x.node and x.node.effect > Effect.NONE for x in values_in([start]))
        or (len(walks) == 1 and is_filled(tuple(n for n in window.shape if n != length)))
        or all(sizes.at_least(end, 0) and sizes.at_least(size - 1, end) for end in ends)
    )
    return (start, length, step) if exists else None


def partial_axes(g: Region, x: Value) -> frozenset[int]:
    """The axes of which the program as given reads only a part."""
    if g.partial is None:
        g.partial = _find_partial(g)
    first = g.find(x).members[0]
    return g.partial.get(first.value if first.subsumed else x, _WHOLE)


def _find_partial(g: Region) -> dict[Value, frozenset[int]]:
    partial = dict.fromkeys(g.roots, _WHOLE)
    read: Counter[Value] = Counter()  # Slices that together cover their base gain nothing.

    def reads(x: Value, axes: set[int]) -> None:
        partial[x] = partial[x] & axes if x in partial else frozenset(axes)

    for node in reversed(g.block.nodes):
        if node in g.fixed:
            continue
        out = node.output
        if read[out] >= max(g.estimates.count(out.shape), 1):
            partial[out] = _WHOLE
        wanted = partial.get(out, _WHOLE)
        if node.op is ops.VIEW:
            x, window = node.inputs[0], node.params["window"]
            if x.node is not None and x.shape:
                cut = {a: r for a, n in enumerate(x.shape) if (r := _range(window, a, n))}
                reads(x, {*cut, *(a for k in wanted for a, d in enumerate(window.steps[k]) if d)})
                if cut and not wanted:
                    lengths = (cut[a][1] if a in cut else n for a, n in enumerate(x.shape))
                    read[x] += g.estimates.count(lengths)
            continue
        sources = [found for axis in wanted if (found := _sources(node, axis))]
        for k, x in enumerate(node.inputs):
            reads(x, {axis for found in sources if (axis := found[k]) is not None})
    return partial


def _cut_pieces(pieces: list[Value], axis: int, part: Range) -> list[Value] | None:
    start, length, step = part
    if step != 1:
        return None
    kept = []
    for piece, offset in zip(pieces, ops.offsets(pieces, axis)):
        end = offset + piece.shape[axis]
        if sizes.at_least(start, end) or sizes.at_least(offset, start + length):
            continue
        low, high = sizes.maximum(start, offset), sizes.minimum(start + length, end)
        if not sizes.at_least(high, low):
            return None
        kept.append(ops.narrow(piece, axis, low - offset, high - low))
    return kept or None


def _move_slice(g: Region, root: Value, whole: Value) -> Value | None:
    window, node = param(root, "window"), whole.node
    assert node is not None
    parts = {a: part for a, n in enumerate(whole.shape) if (part := _range(window, a, n))}
    partial = partial_axes(g, whole) if parts else _WHOLE
    parts = {a: part for a, part in parts.items() if a in partial and _sources(node, a)}
    inputs, shape = list(node.inputs), list(whole.shape)
    starts, steps = list(window.starts), [list(step) for step in window.steps]
    for axis, (start, length, stride) in parts.items():
        if node.op is ops.CONCAT and axis == node.params["axis"]:
            if (pieces := _cut_pieces(inputs, axis, parts[axis])) is None:
                continue
            inputs = pieces
        else:
            inputs = [
                x if source is None else ops.narrow(x, source, start, length, stride)
                for x, source in zip(inputs, _sources(node, axis) or ())
            ]
        shape[axis], starts[axis] = length, starts[axis] - start
        for step in steps if stride != 1 else ():
            step[axis] = int(step[axis] != 0)
    if tuple(shape) == whole.shape:
        return None
    small = ops.reshape(inputs[0], shape) if node.op is ops.RESHAPE else remake(whole, inputs)
    return ops.view(small, Window(window.shape, tuple(starts), tuple(map(tuple, steps))))


@rule("diagonal-of-product", "(view product:(matmul a b))", exact=False)
def diagonal_of_product(g: Region, root: Value, product: Value, a: Value, b: Value) -> Value | None:
    """Each element that is read is one dot product, and a diagonal (or a trace) reads few."""
    window = param(root, "window")
    if not any(step[-2] != 0 and step[-1] != 0 for step in window.steps):
        return None
    inner, rank = operands(product)[0].shape[-1], product.rank

    def spread(x: Value, summed: int) -> Value:
        def without(index: tuple[Size, ...], instead: int = 0) -> tuple[Size, ...]:
            return (*index[:summed], instead, *index[summed + 1 :])

        steps = (*map(without, window.steps), without((0,) * rank, 1))
        return ops.view(x, Window((*window.shape, inner), without(window.starts), steps))

    return ops.reduce(ops.mul(spread(a, rank - 1), spread(b, rank - 2)), "add", [root.rank])


# A smaller sum or product may be done in another order, so those two can change rounding.
RULES = [
    Rule(f"slice-into-{name}", parse(f"(view whole:({name}))"), _move_slice, exact)
    for name, exact in [
        ("elementwise", True),
        ("reshape", True),
        ("concat", True),
        ("reduce", False),
        ("matmul", False),
    ]
] + [diagonal_of_product]
