"""Which values a derivative passes through, and what is known about them on the way."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import TypeAlias

from treadle.graph import ops
from treadle.graph.dtypes import BOOL, is_inexact
from treadle.graph.ir import Block, Node, Primitive, Value
from treadle.transforms.custom import FROM_BITS, READ, STOP_GRADIENT, WITH_PULLBACK
from treadle.transforms.partials import FLAT
from treadle.transforms.shifts import cancelling
from treadle.transforms.windows import shows_all

Edge: TypeAlias = tuple[Value, Value]


def reach(seeds: Iterable[Value], edges: Iterable[Edge]) -> set[Value]:
    """The seeds, and all that the edges lead to from them."""
    targets = defaultdict(list)
    for source, target in edges:
        targets[source].append(target)
    found = set(seeds)
    stack = list(found)
    while stack:
        for target in targets.pop(stack.pop(), ()):
            if target not in found:
                found.add(target)
                stack.append(target)
    return found


def passing(node: Node) -> Iterator[Edge]:
    """How values pass into, around and out of a loop or a cond."""
    for block in node.blocks:
        carries = block.inputs[1:]
        yield from zip(node.inputs, carries)
        yield from zip(block.results, carries)
        yield from zip([*carries, *block.results[len(carries) :]], node.outputs)


def _derivative_edges(block: Block, flat: Container[Primitive] = FLAT) -> Iterator[Edge]:
    idle = cancelling(block)
    for node in block.nodes:
        if node.op in (ops.LOOP, ops.COND):
            yield from passing(node)
            for inner in node.blocks:
                yield from _derivative_edges(inner, flat)
        elif node.op not in flat and node not in idle:
            sources: Sequence[Value] = node.reads() if node.blocks else node.inputs
            if node.op is WITH_PULLBACK:
                sources = node.inputs[: len(node.blocks[0].results)]
            yield from ((x, y) for y in node.outputs for x in sources)


def active_values(
    block: Block,
    inputs: Iterable[Value],
    results: Iterable[Value],
    flat: Container[Primitive] = FLAT,
) -> set[Value]:
    """The values, in inner blocks too, on a differentiable path from the inputs to the results."""
    edges = _derivative_edges(block, flat)
    floats = [(x, y) for x, y in edges if is_inexact(x.dtype) and is_inexact(y.dtype)]
    return reach(inputs, floats) & reach(results, ((y, x) for x, y in floats))


def connected_values(block: Block, inputs: Iterable[Value], results: Iterable[Value]) -> set[Value]:
    """The same, as PyTorch sees it: `floor` and its kin pass on a gradient, which is zero."""
    return active_values(block, inputs, results, (ops.bitcast, STOP_GRADIENT))


def lost_in_bits(block: Block, inputs: Iterable[Value], results: Iterable[Value]) -> Node | None:
    """A `view` as floats of bits that come from the inputs, if the results depend on it."""
    if not (views := [node for node in all_nodes(block) if node.op is FROM_BITS]):
        return None
    edges = [(x, y) for x, y in _derivative_edges(block) if BOOL not in (x.dtype, y.dtype)]
    edges = [(x, y) for x, y in edges if is_inexact(x.dtype) == is_inexact(y.dtype)]
    needed = reach(results, ((y, x) for x, y in edges))
    casts = [(node.inputs[0], node.output) for node in all_nodes(block) if node.op is ops.bitcast]
    moved = reach(inputs, edges + casts) & needed
    return next((node for node in views if node.output in moved), None)


def all_nodes(block: Block) -> Iterator[Node]:
    """Every node, with those in loops and branches but not those inside a composite."""
    for node in block.nodes:
        yield node
        if node.op in (ops.LOOP, ops.COND):
            for inner in node.blocks:
                yield from all_nodes(inner)


def buffers(block: Block) -> set[Value]:
    """The arrays inside loops that a trip may change only in part, or not at all.

    A gradient that kept one of these for each trip could cost far more than the trips did.
    """
    seeds: list[Value] = []
    edges: list[Edge] = []

    def visit(block: Block, in_loop: bool) -> None:
        for node in block.nodes:
            if node.op in (ops.LOOP, ops.COND):
                edges.extend(passing(node))
                for inner in node.blocks:
                    visit(inner, in_loop or node.op is ops.LOOP)
                    made = {x for n in inner.nodes for x in n.outputs}
                    count = len(node.inputs if node.op is ops.LOOP else node.outputs)
                    targets = inner.inputs[1:] if node.op is ops.LOOP else node.outputs
                    for result, target in zip(inner.results[:count], targets):
                        if ops.unview(result)[0] not in made:
                            seeds.append(target)
            elif node.op in (ops.UPDATE, ops.SCATTER):
                seeds.append(node.output)
            elif node.op in (ops.VIEW, ops.RESHAPE, READ):
                edges.append((node.inputs[0], node.output))
            if in_loop:
                inside.update(node.outputs)
            if node.op is ops.LOOP:
                inside.update(node.blocks[0].inputs)

    inside: set[Value] = set()
    visit(block, False)
    found = reach((x for x in seeds if x in inside), ((x, y) for x, y in edges if y in inside))
    return {x for x in found if x.shape}


_KEEP_INFINITY = {
    ops.add, ops.sub, ops.mul, ops.neg, ops.copy, ops.cast, ops.absolute, ops.sqrt, ops.log,
    ops.log1p, ops.sin, ops.cos, ops.MATMUL, ops.RESHAPE, ops.CONCAT, READ,
}  # fmt: skip
_KEEP_NAN = _KEEP_INFINITY | {
    ops.div, ops.exp, ops.expm1, ops.tanh, ops.erf, ops.maximum, ops.minimum, ops.REDUCE,
}  # fmt: skip


def exposed_values(block: Block, results: Iterable[Value], nan_only: bool = False) -> set[Value]:
    """The values of which any element that is not finite (or is NaN) shows in `results`.

    Nothing masks such an element, so there is no zero cotangent to keep it out of the gradient.
    """
    found = set(results)
    for node in reversed(block.nodes):
        if found.isdisjoint(node.outputs):
            continue
        if node.op in (ops.LOOP, ops.COND):
            for inner in node.blocks:
                shown = {
                    k for k, x in enumerate(node.outputs) if x in found and is_inexact(x.dtype)
                }
                while True:  # The result for a carry is exposed only if the next trip shows it too.
                    inside = exposed_values(inner, [inner.results[k] for k in shown], nan_only)
                    hidden = {k for k, x in enumerate(inner.inputs[1:]) if x not in inside}
                    if shown.isdisjoint(hidden):
                        break
                    shown -= hidden
                found |= inside - set(inner.captures())
        elif node.op is ops.VIEW:
            if shows_all(node.params["window"], node.inputs[0].shape):
                found.add(node.inputs[0])
        elif node.op in (_KEEP_NAN if nan_only else _KEEP_INFINITY):
            found.update(node.inputs)
        elif node.op is ops.div or (node.op is ops.REDUCE and node.params["how"] == "add"):
            found.add(node.inputs[0])
    return found
