"""Copying graphs, which is how every pass and transformation changes one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any, TypeVar

from treadle.graph import ops, sizes
from treadle.graph.build import at_source, building, emit
from treadle.graph.ir import Block, Effect, Node, Value, map_param, values_in
from treadle.graph.quantized import DEQUANTIZE
from treadle.graph.sizes import Expr, Shape, Size

T = TypeVar("T")


class Rewriter:
    """Emits a copy of each node into the open block, simplifying as it goes.

    A pass overrides `node`. Calling the rewriter gives an old value's replacement; a value that
    has none, such as one from outside the part being copied, stands for itself.
    """

    def __init__(self, replaced: dict[Value, Value] | None = None) -> None:
        self.replaced = dict(replaced or {})
        self._renamed_sizes: dict[Any, Size] = {}

    def __call__(self, value: Value) -> Value:
        return self.replaced.get(value, value)

    def size(self, size: Size) -> Size:
        if not isinstance(size, Expr):
            return size
        old = values_in([size])
        new = list(map(self, old))
        if new != old and (key := (size, *new)) not in self._renamed_sizes:
            self._renamed_sizes[key] = sizes.fold(size, lambda symbol: ops.as_size(self(symbol)))
        return size if new == old else self._renamed_sizes[key]

    def shape(self, shape: Shape) -> Shape:
        return tuple(map(self.size, shape))

    def params(self, node: Node) -> dict[str, Any]:
        if not node.params:
            return {}
        return {name: map_param(x, self.size, self.block) for name, x in node.params.items()}

    def node(self, node: Node) -> Sequence[Value]:
        """The replacements for the node's outputs."""
        inputs = list(map(self, node.inputs))
        if node.op is ops.COND:
            branches = [lambda b=b: self.inline(b) for b in node.blocks]
            return ops.cond(inputs[0], branches)
        counted = node.op is ops.LOOP and not node.params["exits"]
        if counted and self.size(node.params["count"]) == 1:
            results = self.inline(node.blocks[0], [ops.size_value(0), *inputs])
            stacked = [ops.broadcast(y, (1, *y.shape)) for y in results[len(inputs) :]]
            return results[: len(inputs)] + stacked
        return emit(node.op, *inputs, **self.params(node))

    def run(self, nodes: Iterable[Node]) -> None:
        for source, alike in groupby(nodes, attrgetter("source")):
            with at_source(source):
                for node in alike:
                    self.replaced.update(zip(node.outputs, self.node(node), strict=True))

    def inline(self, block: Block, arguments: Sequence[Value] = ()) -> list[Value]:
        """Copy a block's nodes into the open block, and return its results there."""
        self.replaced.update(zip(block.inputs, arguments, strict=True))
        self.run(block.nodes)
        return [self(x) for x in block.results]

    def fresh(self, inputs: Sequence[Value]) -> list[Value]:
        """New block inputs like these, which now replace them."""
        copies = [Value(x.dtype, name=x.name) for x in inputs]
        self.replaced.update(zip(inputs, copies))
        for old, new in zip(inputs, copies):
            new.low = None if old.low is None else self.size(old.low)
            new.high = None if old.high is None else self.size(old.high)
        for old, new in zip(inputs, copies):
            new.shape = self.shape(old.shape)
        return copies

    def block(self, block: Block, *, alone: bool = False) -> Block:
        """A copy of a block. A whole graph stands `alone`."""
        with building(self.fresh(block.inputs), alone=alone) as copy:
            copy.results = self.inline(block, copy.inputs)
        return copy

    def graph(self, graph: Block) -> Block:
        """A copy of a whole graph, without its dead code."""
        return prune(self.block(graph, alone=True))


class Expander(Rewriter):
    """Replaces composites by their definitions, but for those that it `keeps`."""

    def keeps(self, node: Node) -> bool:
        return node.op.late

    def node(self, node: Node) -> Sequence[Value]:
        if node.op.expand is None or self.keeps(node):
            return super().node(node)
        plain = Rewriter()  # A composite gets its blocks with their own composites still whole.
        plain.replaced = self.replaced
        with building() as parts:
            made = node.op.expand(*map(self, node.inputs), **plain.params(node))
            parts.results = made if isinstance(made, list) else [made]
        return type(self)().inline(parts)


class LateExpander(Expander):
    """For a back end, which then expands small weights, unless it can read what is stored."""

    def keeps(self, node: Node) -> bool:
        return node.op is DEQUANTIZE


def expand_composites(graph: Block, expander: Expander | None = None) -> Block:
    """The graph with its composite primitives replaced by their definitions."""
    expander = expander or Expander()
    if any(node.op.expand is not None and not expander.keeps(node) for node in graph.walk()):
        return expander.graph(graph)
    return graph


def spread(marked: frozenset[T], step: Callable[[frozenset[T]], Iterable[T]]) -> frozenset[T]:
    """Grow a set until `step` adds nothing: which of a loop's carries a property reaches."""
    while (grown := marked | frozenset(step(marked))) != marked:
        marked = grown
    return marked


def prune(graph: Block) -> Block:
    """The graph without the nodes, carries and outputs that its results and effects do not need.

    Values keep their identity but move to the new nodes, so the old graph must not be used again.
    """
    pruner = _Pruner()
    pruner.mark(graph, graph.results)
    return pruner.block(graph, graph.inputs, graph.results)


class _Pruner:
    def __init__(self) -> None:
        self.live: set[Value] = set()
        self.marked: set[Node] = set()

    def block(self, block: Block, inputs: list[Value], results: list[Value]) -> Block:
        nodes = [self.trimmed(node) for node in block.nodes if node in self.marked]
        return Block(inputs, nodes, results)

    def need(self, values: Iterable[Value]) -> None:
        for value in values:
            if value not in self.live:
                self.live.add(value)
                # Bounds are facts that later passes read, so their symbols must stay defined.
                self.need(values_in([*value.shape, value.low or 0, value.high or 0]))

    def mark(self, block: Block, results: Iterable[Value]) -> None:
        self.need(results)
        for node in reversed(block.nodes):
            if node.effect < Effect.CHECKS and self.live.isdisjoint(node.outputs):
                continue
            self.marked.add(node)
            if node.op is ops.LOOP:
                self.mark_loop(node)
            elif node.op is ops.COND:
                self.need(node.inputs)
                for branch in node.blocks:
                    self.mark(branch, [branch.results[k] for k in self.kept(node)])
            else:
                self.need(node.reads())

    def kept(self, node: Node) -> list[int]:
        """The positions of the block results that are needed."""
        positions = range(len(node.blocks[0].results))
        carries = node.blocks[0].inputs[1:]
        return [
            k
            for k in positions
            if node.outputs[k] in self.live or (k < len(carries) and carries[k] in self.live)
        ]

    def mark_loop(self, node: Node) -> None:
        body = node.blocks[0]
        self.need([*values_in([node.params["count"]]), *body.inputs[: 1 + node.params["exits"]]])
        kept = None
        while kept != (kept := self.kept(node)):
            self.need(body.inputs[1 + k] for k in kept if k < len(node.inputs))
            self.mark(body, [body.results[k] for k in kept])
        self.need(node.inputs[k] for k in kept if k < len(node.inputs))

    def trimmed(self, node: Node) -> Node:
        if node.op not in (ops.LOOP, ops.COND):
            return node
        kept = self.kept(node)
        outputs = [node.outputs[k] for k in kept]
        params: dict[str, Any]
        if node.op is ops.COND:
            branches = (self.block(b, [], [b.results[k] for k in kept]) for b in node.blocks)
            inputs, params = node.inputs, {"branches": tuple(branches)}
        else:
            body = node.blocks[0]
            carried = [k for k in kept if k < len(node.inputs)]
            arguments = [body.inputs[0], *(body.inputs[1 + k] for k in carried)]
            body = self.block(body, arguments, [body.results[k] for k in kept])
            inputs, params = tuple(node.inputs[k] for k in carried), node.params | {"body": body}
            outputs += node.outputs[-1:] * node.params["exits"]
        new = Node(node.op, inputs, params, outputs, node.source)
        for value in outputs:
            value.node = new
        return new
