"""Random numbers. They are drawn by PyTorch before the native call, and passed in as inputs.

So `torch.manual_seed` gives the numbers that it gives without compiling, and a gradient sees the
same ones as its forward pass.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import fx

from treadle.torch._metadata import (
    SYMBOLIC,
    aten,
    example,
    first,
    inputs_of,
    is_random,
    memory_order,
    operators,
    sizes_of,
    tensors_in,
    written_by,
)
from treadle.torch._passes import insert, replace
from treadle.torch._symbols import expression, is_symbol

_SHAPED_LIKE = operators("rand_like randn_like randint_like")


def input_symbols(graph: fx.Graph) -> set[Any]:
    """The symbols whose values a call gives directly."""
    return {
        expression(n) for node in inputs_of(graph) for n in sizes_of(example(node)) if is_symbol(n)
    }


def can_draw_ahead(node: fx.Node, known: set[Any]) -> bool:
    """Whether this is a random operator that needs nothing but sizes made of known symbols."""
    if not is_random(node.target):
        return False
    target: Any = node.target
    others = node.all_input_nodes
    if target.overloadpacket in _SHAPED_LIKE or written_by(node) == [first(node)]:
        others = others[1:]
    numbers = [*example(others), *(n for x in tensors_in(example(node)) for n in x.shape)]
    if not all(isinstance(n, int | torch.SymInt) for n in numbers):
        return False
    return all(sympy.sympify(expression(n)).free_symbols <= known for n in numbers)


def hoist_draws(graph: fx.Graph) -> None:
    """Make each such operator one more input, whose `meta["draw"]` computes it."""
    for node in [node for node in graph.nodes if node.meta.get("drawn_ahead")]:
        with graph.inserting_before(next(n for n in graph.nodes if n.op != "placeholder")):
            drawn = graph.placeholder(f"random_{node.name}")
        drawn.meta.update(val=example(node), source=node.meta["source"], draw=_Draw(node))
        if written_by(node):
            insert(node, aten.copy_.default, first(node), drawn).meta["no_grad"] = False
        replace(node, drawn)


class _Draw:
    def __init__(self, node: fx.Node) -> None:
        self.target: Any = node.target
        self.arguments = example((node.args, node.kwargs))

    def __call__(self, symbols: dict[Any, Any]) -> Any:
        def real(x: Any) -> Any:
            if isinstance(x, torch.Tensor):  # Numbers are drawn in the order of memory.
                order = memory_order(x) or range(x.ndim)
                return torch.empty_permuted(
                    [real(n) for n in x.shape], list(order), dtype=x.dtype, device=x.device
                )
            return (
                int(sympy.sympify(expression(x)).xreplace(symbols))
                if isinstance(x, SYMBOLIC)
                else x
            )

        args, kwargs = fx.node.map_aggregate(self.arguments, real)
        return self.target(*args, **kwargs)


def with_draws(graph: fx.Graph, given: Sequence[Any]) -> list[Any]:
    """The graph's inputs: those that were given, and then fresh random ones."""
    nodes, symbols = inputs_of(graph), dict[Any, Any]()
    for node, x in zip(nodes, given):
        pairs = zip(sizes_of(example(node)), sizes_of(x))
        symbols |= {expression(n): sympy.Integer(size) for n, size in pairs if is_symbol(n)}
    return [*given, *(node.meta["draw"](symbols) for node in nodes[len(given) :])]
