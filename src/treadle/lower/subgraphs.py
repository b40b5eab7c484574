"""Subgraphs: graphs that are written once, as functions, and called from many places."""

from __future__ import annotations

from dataclasses import dataclass

from treadle.graph.ir import Block, Effect, Primitive, Value
from treadle.graph.sizes import Shape


@dataclass(eq=False, repr=False)
class Subgraph:
    """A whole graph, which passes over its callers do not see into."""

    name: str
    graph: Block

    def __repr__(self) -> str:
        return self.name


def _infer(*_: Value, subgraph: Subgraph, shapes: tuple[Shape, ...], writes: object) -> list[Value]:
    return [Value(x.dtype, shape) for x, shape in zip(subgraph.graph.results, shapes, strict=True)]


# The operands are the graph's inputs, and `shapes` are those of its results in the caller's terms.
# `writes` has, for each result, the position of the input whose memory it replaces, or None.
SUBGRAPH = Primitive("subgraph", _infer, effect=Effect.CHECKS)
