"""Bringing a graph down to primitives that have derivative rules."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from typing import Any

from treadle.errors import UnsupportedError, located
from treadle.graph import ops
from treadle.graph.ir import Block, Node, Primitive, Value
from treadle.graph.rewrite import Rewriter
from treadle.transforms import structure
from treadle.transforms.custom import CUSTOM_VJP, WITH_PULLBACK
from treadle.transforms.editing import expanded, expansion
from treadle.transforms.flow import active_values, all_nodes, lost_in_bits
from treadle.transforms.partials import PARTIALS
from treadle.transforms.rules import REWRITES
from treadle.transforms.squares import with_smooth_squares
from treadle.transforms.undefined import MARKERS, with_refusals

_PRODUCTS: dict[Primitive, Callable[..., Value]] = {
    ops.REDUCE: structure.running_product,
    ops.SCATTER: structure.scattered_product,
}


def _is_product(node: Node) -> bool:
    return node.op in _PRODUCTS and node.params["how"] == "mul"


def _define(node: Node, inputs: Sequence[Value], params: dict[str, Any]) -> Sequence[Value]:
    if node.op is CUSTOM_VJP:
        return Rewriter().inline(params["rule"], inputs)
    if _is_product(node):
        return [_PRODUCTS[node.op](*inputs, **params)]
    return expansion(node, inputs, params)


def _refuse(node: Node, active: Container[Value]) -> None:
    if node.op is CUSTOM_VJP and any(x in active for x in node.params["primal"].captures()):
        message = (
            "this custom_vjp function closes over a value that is being differentiated, "
            "and its rule gives no gradient for that. Pass the value as an argument."
        )
    elif node.op.expand is None and not _is_product(node):
        what = "a callback" if node.op is ops.CALLBACK else node.params.get("routine", node.op.name)
        message = (
            f"cannot differentiate through {what}, which has no derivative rule. "
            "Give it one with td.custom_vjp, or pass its arguments through td.stop_gradient."
        )
    else:
        return
    raise UnsupportedError(located(message, node.source))


def differentiable(
    block: Block, wrt: Sequence[int], count: int, rules: Container[Primitive]
) -> tuple[Block, set[Value]]:
    """A private copy of the block in which every active node has a rule, and its active values.

    The derivative is of the first `count` results, by the inputs at the positions `wrt`.
    """
    if node := lost_in_bits(block, [block.inputs[k] for k in wrt], block.results[:count]):
        message = (
            "cannot differentiate through a view of floats as another type and back. "
            "Give it a rule with td.custom_vjp, or pass the floats through td.stop_gradient."
        )
        raise UnsupportedError(located(message, node.source))

    def activity(block: Block) -> set[Value]:
        return active_values(block, [block.inputs[k] for k in wrt], block.results[:count])

    block, active = _defined(block, activity, rules)
    passed = dict.fromkeys(n.op for n in all_nodes(block) if not active.isdisjoint(n.outputs))
    for rewrite in dict.fromkeys(REWRITES[op] for op in passed if op in REWRITES):
        block = rewrite(block, active)
        active = activity(block)
    if not MARKERS.keys().isdisjoint(passed):
        block = with_refusals(block, active, count)
        active = activity(block)
    return block, active


def _defined(
    block: Block, activity: Callable[[Block], set[Value]], rules: Container[Primitive]
) -> tuple[Block, set[Value]]:
    block = with_smooth_squares(block)
    while True:
        active = activity(block)
        lacking = {
            node: None
            for node in all_nodes(block)
            if not active.isdisjoint(node.outputs)
            and node.op not in (ops.LOOP, ops.COND, WITH_PULLBACK)
            and (_is_product(node) or (node.op not in rules and node.op not in PARTIALS))
        }
        if not lacking:
            return block, active
        # Composites go first: once they are defined, the others may no longer be active.
        composites = [node for node in lacking if node.op.expand is not None or _is_product(node)]
        for node in composites or lacking:
            _refuse(node, active)
        block = expanded(block, lacking.keys() & composites, _define)
