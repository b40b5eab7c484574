"""Ways of copying and extending graphs that all the transformations share."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

from treadle.graph import ops, sizes
from treadle.graph.build import at_source, building
from treadle.graph.ir import Block, Node, Value, values_in
from treadle.graph.rewrite import Rewriter, prune
from treadle.graph.sizes import Shape, Size
from treadle.graph.window import Window


def resized(x: Value, shape: Shape) -> Value:
    """`x` with other names for its sizes, which are known to be equal at run time."""
    return x if x.shape == shape else ops.view(x, Window.whole(shape))


def zeros_like(x: Value) -> Value:
    return ops.full(x.shape, 0, x.dtype)


class Copier(Rewriter):
    """A rewriter for copies in which less is known about the symbols than in the original.

    A primitive may then infer `max(n, 0)` where it once inferred `n`. Each copy is given the shape
    that its users expect.
    """

    def expected(self, x: Value) -> Shape:
        return self.shape(x.shape)

    def run(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            with at_source(node.source):
                self.replaced.update(zip(node.outputs, self.node(node), strict=True))
                for x in node.outputs:
                    if x.shape:
                        self.replaced[x] = resized(self.replaced[x], self.expected(x))


class _Expander(Rewriter):
    def __init__(self, chosen: Container[Node], define: Callable[..., Sequence[Value]]) -> None:
        super().__init__()
        self.chosen, self.define = chosen, define

    def node(self, node: Node) -> Sequence[Value]:
        if node not in self.chosen:
            return super().node(node)
        return self.define(node, [self(x) for x in node.inputs], self.params(node))


def expansion(node: Node, inputs: Sequence[Value], params: dict[str, Any]) -> list[Value]:
    """A composite's definition, on these operands."""
    assert node.op.expand is not None
    made = node.op.expand(*inputs, **params)
    return made if isinstance(made, list) else [made]


def expanded(
    block: Block,
    chosen: Container[Node] = (),
    define: Callable[..., Sequence[Value]] = expansion,
) -> Block:
    """A private copy of a block, in which `define` has replaced the chosen nodes."""
    return prune(_Expander(chosen, define).block(block))


def defined_in(block: Block) -> set[Value]:
    """The block's inputs and the outputs of its own nodes."""
    return {*block.inputs, *(x for node in block.nodes for x in node.outputs)}


def mentions(some: Iterable[Size], values: Container[Value]) -> bool:
    """Whether any of these values is a symbol in the sizes."""
    return any(symbol in values for symbol in values_in(some))


def loop_options(loop: Node) -> dict[str, Any]:
    """The keywords of `ops.loop` that a transformed copy keeps as they are."""
    return {key: loop.params[key] for key in ("reverse", "exits", "hints")}


def varying_places(body: Block) -> list[tuple[int, int, int]]:
    """The `varying` argument that a loop with this body was made with."""
    carries = body.inputs[1:]
    position: dict[Size, int] = {carries[j].expr: j for j in ops.varying_sizes(body)}
    shapes = enumerate(carry.shape for carry in carries)
    return [
        (k, a, position[n]) for k, shape in shapes for a, n in enumerate(shape) if n in position
    ]


def appended(block: Block, more: Callable[[], Sequence[Value]]) -> Block:
    """The block with more results, which `more` builds after the block's own nodes."""
    with building(alone=True) as ending:
        results = more()
    return Block(block.inputs, block.nodes + ending.nodes, [*block.results, *results])


def extended(
    node: Node, inputs: Sequence[Value], places: Iterable[int] | None = None, **changed: Any
) -> Node:
    """A node that takes over this one's outputs, by default as its first ones, and may add more."""
    params = node.params | changed
    made = node.op.infer(*inputs, **params)
    outputs = made if isinstance(made, list) else [made]
    kept = dict(zip(range(len(outputs)) if places is None else places, node.outputs))
    renamed: dict[Value, Size] = {outputs[k]: x.expr for k, x in kept.items()}
    for x in outputs:
        x.shape = tuple(sizes.substitute(n, renamed) for n in x.shape)
    outputs = [kept.get(k, x) for k, x in enumerate(outputs)]
    new = Node(node.op, tuple(inputs), params, outputs, node.source)
    for x in outputs:
        x.node = new
    return new
