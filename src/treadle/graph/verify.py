"""Checking that a graph is well formed, so that a fault is blamed on the pass that made it."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.graph import sizes
from treadle.graph.ir import Block, Node, Value, ensure, values_in


class InvalidGraph(Exception):
    """A fault in Treadle, or a damaged file; never the user's program."""


def verify(graph: Block, blame: str = "the graph's author") -> None:
    """Every value is defined once, before its uses, with the type that its primitive infers."""
    try:
        _block(graph, set())
    except AssertionError as error:
        raise InvalidGraph(f"{blame} made an invalid graph: {error}") from error


def _block(block: Block, visible: set[Value]) -> None:
    def define(values: list[Value]) -> None:
        ensure(visible.isdisjoint(values), values, "are defined twice")
        visible.update(values)
        use(values_in(n for value in values for n in value.shape))
        ensure(all(sizes.at_least(n, 0) for x in values for n in x.shape if isinstance(n, int)))

    def use(values: Sequence[Value]) -> None:
        for value in values:
            ensure(value.data is not None or value in visible, value.node or value, "is undefined")

    define(block.inputs)
    for node in block.nodes:
        use(node.reads())
        for inner in node.blocks:
            _block(inner, visible)
        _types(node)
        define(node.outputs)
    use(block.results)
    visible.difference_update(block.inputs, *(node.outputs for node in block.nodes))


def _types(node: Node) -> None:
    made = node.op.infer(*node.inputs, **node.params)
    inferred = made if isinstance(made, list) else [made]
    ensure(len(inferred) == len(node.outputs), node, "has the wrong number of outputs")
    own: dict[Value, sizes.Size] = {a: b.expr for a, b in zip(inferred, node.outputs)}
    for want, have in zip(inferred, node.outputs):
        shape = tuple(sizes.substitute(n, own) for n in want.shape)
        ensure((want.dtype, shape, node) == (have.dtype, have.shape, have.node), node, want)
