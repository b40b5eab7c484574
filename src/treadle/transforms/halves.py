"""Reverse mode as two graphs, for callers that run the backward half later."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from treadle.graph import ops
from treadle.graph.build import building
from treadle.graph.dtypes import is_inexact
from treadle.graph.ir import Block, Node, Value, values_in
from treadle.graph.rewrite import Rewriter, prune
from treadle.transforms.custom import alike
from treadle.transforms.editing import Copier
from treadle.transforms.reverse import Pullback


def backward_graph(pullback: Pullback, count: int) -> tuple[Block, list[Value]]:
    """The pullback as a graph that stands alone, and what it needs from the forward pass.

    It takes those residuals, sizes first, and then the cotangents of the first `count` results.
    """
    with building([alike(x) for x in pullback.results[:count]]) as block:
        block.results = pullback(block.inputs)
    block = prune(block)
    residuals: set[Value] = set()
    views: set[Node] = set()  # To make again, since a view that is a result would be copied.
    stack = block.captures()
    while stack:
        x = stack.pop()
        if x.node is not None and x.shape and x.node.op is ops.VIEW:
            views.add(x.node)
            stack += x.node.reads()
        elif x.data is None and x not in residuals:
            residuals.add(x)
            stack += values_in([*x.shape, x.low or 0, x.high or 0])
    ordered = sorted(residuals, key=lambda x: (bool(x.shape), x.key))
    nodes = sorted(views, key=lambda node: node.output.key) + block.nodes
    return Copier().graph(Block(ordered + block.inputs, nodes, block.results)), ordered


class Halves(NamedTuple):
    """`forward` gives the graph's results, and then whatever else `backward` needs.

    `backward` takes the values at the positions `residuals` of `forward.inputs + forward.results`,
    then a cotangent for each of the results `differentiable`, and gives the gradients.
    """

    forward: Block
    backward: Block
    residuals: list[int]
    differentiable: list[int]


def pullback_graph(graph: Block, wrt: Sequence[int], count: int | None = None) -> Halves:
    """The halves for the inputs at `wrt`, and for the floats among the first `count` results."""
    floats = [k for k, x in enumerate(graph.results[:count]) if is_inexact(x.dtype)]
    ordered = Block(graph.inputs, graph.nodes, [graph.results[k] for k in floats] + graph.results)
    with building(Rewriter().fresh(graph.inputs), alone=True) as forward:
        pullback = Pullback(ordered, forward.inputs, wrt, len(floats))
        backward, residuals = backward_graph(pullback, len(floats))
        forward.results = pullback.results[len(floats) :]
        forward.results += [x for x in residuals if x not in forward.inputs]
    # A result that the caller holds may be written to, so a residual is never one of those.
    places = {x: k for k, x in enumerate(forward.inputs + forward.results)}
    places |= {x: k for k, x in enumerate(forward.inputs)}
    return Halves(prune(forward), backward, [places[x] for x in residuals], floats)
