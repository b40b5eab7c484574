"""Forward mode: a copy of the graph that carries a tangent beside each active value."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.graph import ops
from treadle.graph.ir import Block, Node, Value
from treadle.graph.rewrite import Rewriter
from treadle.graph.sizes import Size
from treadle.transforms.custom import WITH_PULLBACK
from treadle.transforms.definitions import differentiable
from treadle.transforms.editing import Copier, expansion, loop_options, resized, varying_places
from treadle.transforms.partials import elementwise_jvp, has_partials
from treadle.transforms.reverse import transposed
from treadle.transforms.rules import JVPS, Tangents, or_zeros


def jvp(
    block: Block, arguments: Sequence[Value], tangents: Tangents, count: int
) -> tuple[list[Value], list[Value]]:
    """Emit the block's results, and the tangents of the first `count` of them."""
    wrt = [k for k, tangent in enumerate(tangents) if tangent is not None]
    block, active = differentiable(block, wrt, count, JVPS)
    pusher = Pusher(active)
    pusher.tangents.update(zip(block.inputs, tangents))
    return pusher.inline(block, arguments), [pusher.whole(x) for x in block.results[:count]]


class Pusher(Copier):
    def __init__(self, active: set[Value]) -> None:
        super().__init__()
        self.active = active
        self.tangents: dict[Value, Value | None] = {}

    def tangent(self, x: Value) -> Value | None:
        tangent = self.tangents.get(x) if x in self.active else None
        return tangent and resized(tangent, self(x).shape)

    def whole(self, x: Value) -> Value:
        return or_zeros(self.tangent(x), self(x))

    def node(self, node: Node) -> Sequence[Value]:
        inputs = [self(x) for x in node.inputs]
        if node.op is WITH_PULLBACK:
            outputs: Sequence[Value] = expansion(node, inputs, node.params)
        elif node.op in (ops.LOOP, ops.COND):
            return self.loop(node) if node.op is ops.LOOP else self.cond(node)
        else:
            copy = Rewriter()  # The blocks of a composite keep their custom rules.
            copy.replaced = self.replaced
            outputs = copy.node(node)
        tangents = [self.tangent(x) for x in node.inputs]
        if self.active.isdisjoint(node.outputs) or not any(tangents):
            return outputs
        if node.op is WITH_PULLBACK:
            found = self.custom(node, outputs)
        elif has_partials(node.op, inputs):
            found = elementwise_jvp(node.op, inputs, outputs[0], tangents)
        else:
            found = JVPS[node.op](inputs, outputs, tangents, **self.params(node))
        self.tangents.update(zip(node.outputs, found))
        return outputs

    def custom(self, node: Node, outputs: Sequence[Value]) -> Tangents:
        """A custom rule is linear in the cotangents, so its transpose pushes tangents forward."""
        pullback = node.blocks[0]
        tangents = [self.whole(x) for x in node.inputs[: len(pullback.results)]]
        return transposed(
            lambda cts: Rewriter(self.replaced).inline(pullback, cts), outputs, tangents
        )

    def cond(self, node: Node) -> Sequence[Value]:
        moving = [k for k, x in enumerate(node.outputs) if x in self.active]

        def branch(block: Block) -> list[Value]:
            return self.inline(block) + [self.whole(block.results[k]) for k in moving]

        outputs = ops.cond(self(node.inputs[0]), [lambda b=b: branch(b) for b in node.blocks])
        self.tangents.update(zip((node.outputs[k] for k in moving), outputs[len(node.outputs) :]))
        return outputs[: len(node.outputs)]

    def loop(self, node: Node) -> Sequence[Value]:
        body, n = node.blocks[0], len(node.inputs)
        carried = [k for k, x in enumerate(body.inputs[1:]) if x in self.active]
        stacked = [k for k in range(n, len(body.results)) if node.outputs[k] in self.active]
        varying = varying_places(body)
        varying += [(n + carried.index(k), axis, j) for k, axis, j in varying if k in carried]

        def step(index: Size, state: list[Value]) -> list[Value]:
            self.tangents.update(zip((body.inputs[1 + k] for k in carried), state[n:]))
            results = self.inline(body, [ops.size_value(index), *state[:n]])
            more = [self.whole(body.results[k]) for k in carried + stacked]
            return results[:n] + more[: len(carried)] + results[n:] + more[len(carried) :]

        init = [self(x) for x in node.inputs] + [self.whole(node.inputs[k]) for k in carried]
        params = loop_options(node)
        outputs = ops.loop(self.size(node.params["count"]), init, step, varying=varying, **params)
        end = len(body.results) + len(carried)
        tangents = outputs[n : len(init)] + outputs[end : end + len(stacked)]
        self.tangents.update(zip((node.outputs[k] for k in carried + stacked), tangents))
        return outputs[:n] + outputs[len(init) : end] + outputs[end + len(stacked) :]
