"""Reverse mode.

A block is walked backwards, and the nodes for its cotangents read the block's own values freely.
Only then is it decided, for each loop and branch, how those values get there (see `tape`); the
forward node is replaced by one that also saves them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from treadle.graph import ops
from treadle.graph.analysis import is_widened
from treadle.graph.build import at_source, building
from treadle.graph.ir import Block, Node, Value
from treadle.graph.rewrite import Rewriter, prune
from treadle.graph.window import Window
from treadle.transforms import flow
from treadle.transforms.cotangents import Addend, Cotangents, total
from treadle.transforms.custom import READ, WITH_PULLBACK, alike
from treadle.transforms.definitions import differentiable
from treadle.transforms.editing import (
    Copier,
    expansion,
    resized,
    zeros_like,
)
from treadle.transforms.partials import has_partials, is_finite_constant, scaled
from treadle.transforms.prepare import Preparer, needs_chunks, tidied
from treadle.transforms.products import flipped, product
from treadle.transforms.reverse_loop import ReverseLoop
from treadle.transforms.rules import JVPS, VJPS, Tangents
from treadle.transforms.tape import CondRecord, Tape


def split(
    block: Block, wrt: Sequence[int], count: int, *, is_loss: bool = False, rules: bool = True
) -> tuple[Block, Block]:
    """The forward block and the backward one, which captures values of the forward one.

    The backward block takes the cotangents of the first `count` results, and gives those of the
    inputs at the positions `wrt`. `is_loss` says that those cotangents are not zero. Without
    `rules`, a composite that has only a JVP rule is differentiated through its definition.
    """
    known = VJPS.keys() | {op for op in JVPS if rules or op.expand is None}
    block, active = differentiable(block, wrt, count, known)
    buffers = flow.buffers(block)
    if buffers or any(map(needs_chunks, block.walk())):
        block = prune(Preparer(buffers, active).block(block))
    block = tidied(block)
    inputs, results = [block.inputs[k] for k in wrt], block.results[:count]
    reverser = _Reverser(block, inputs, results, is_loss)
    with building([alike(x) for x in results]) as backward:
        cts = Cotangents(reverser.active)
        for x, ct in zip(results, backward.inputs):
            cts.add(x, ct)
        forward = reverser.block(block, cts)
        backward.results = [resized(cts.take_all(x), x.shape) for x in inputs]
    return forward, prune(backward)


class _Unmarker(Copier):
    """Copies without the nodes that meant something only to this one derivative."""

    def node(self, node: Node) -> Sequence[Value]:
        if node.op in (READ, WITH_PULLBACK):
            return expansion(node, [self(x) for x in node.inputs], node.params)
        if node.blocks and node.op not in (ops.LOOP, ops.COND):
            copy = Copier()
            copy.replaced = self.replaced
            return copy.node(node)
        return super().node(node)


class Pullback:
    """Emits a block's `results`. Calling it then emits the cotangents of its inputs."""

    def __init__(
        self,
        block: Block,
        arguments: Sequence[Value],
        wrt: Sequence[int],
        count: int,
        **options: bool,
    ) -> None:
        forward, self.backward = split(block, wrt, count, **options)
        self.copy = _Unmarker()
        self.results = self.copy.inline(forward, arguments)

    def __call__(self, cotangents: Sequence[Value]) -> list[Value]:
        return _Unmarker(self.copy.replaced).inline(self.backward, cotangents)


def transposed(
    function: Callable[[list[Value]], Sequence[Value]], like: Sequence[Value], cts: Sequence[Value]
) -> list[Value]:
    """The transpose of a linear function of values like these, applied to `cts`."""
    with building([alike(x) for x in like]) as block:
        block.results = list(function(block.inputs))
    with building() as both:
        zeros = [zeros_like(x) for x in like]
        pullback = Pullback(block, zeros, range(len(like)), len(cts), rules=False)
        both.results = pullback(cts)
    needed, nodes = set(both.results), []
    for node in reversed(both.nodes):  # The function itself must not run, even if it has checks.
        if not needed.isdisjoint(node.outputs):
            needed.update(node.reads())
            nodes.append(node)
    return Rewriter().inline(Block([], nodes[::-1], both.results))


class _Reverser:
    def __init__(
        self, block: Block, inputs: Sequence[Value], results: Sequence[Value], is_loss: bool
    ) -> None:
        self.active = flow.active_values(block, inputs, results)
        self.buffers = flow.buffers(block)
        losses = results if is_loss else []
        self.exposed = flow.exposed_values(block, losses)
        self.nan_exposed = flow.exposed_values(block, losses, nan_only=True)
        self.inputs = set(inputs)
        self.invariant: set[Value] = set()  # What the loops now being reversed capture.

    def block(self, block: Block, cts: Cotangents) -> Block:
        """Emit the reverse of the block's nodes. Returns the block that must run forward."""
        nodes, own = list(block.nodes), set(block.nodes)
        for k, node in reversed(list(enumerate(nodes))):
            if any(cts.terms.get(x) for x in node.outputs):
                with at_source(node.source):
                    if node.op is ops.LOOP:
                        nodes[k] = self.loop(node, cts)
                    elif node.op is ops.COND:
                        nodes[k] = self.cond(node, cts)
                    else:
                        self.node(node, cts, own)
                assert not any(cts.terms.get(x) for x in node.outputs), "a cotangent would be lost"
        return Block(block.inputs, nodes, block.results)

    def node(self, node: Node, cts: Cotangents, own: set[Node]) -> None:
        """`own` has the nodes of the block that this one is in."""
        op, inputs, out = node.op, node.inputs, node.outputs[0]
        if op is READ:
            cts.terms[inputs[0]] += cts.terms.pop(out)
            return
        if op is ops.VIEW:
            self.view(node, cts)
            return
        given = [cts.take(x) for x in node.outputs]
        if op not in (ops.UPDATE, ops.SCATTER):
            given = [ct and resized(ct, x.shape) for ct, x in zip(given, node.outputs)]
        ct = given[0]
        found: Tangents = []
        if op is ops.GATHER and ct and inputs[0].node in own:
            cts.add_at(inputs[0], inputs[1:], ct)
        elif op is ops.GATHER and ct:  # The block captures a view, and not the array under it.
            cts.terms[inputs[0]].append(Addend(ct, tuple(inputs[1:])))
        elif op is ops.MATMUL and ct:
            found = self.matmul(node, ct)
        elif has_partials(op, inputs) and ct:
            guard = op is not ops.mul or out not in self.exposed
            wanted = enumerate(x in self.active for x in inputs)
            found = [scaled(op, k, ct, out, inputs, guard) if w else None for k, w in wanted]
        elif op is WITH_PULLBACK:
            whole = [ct or zeros_like(x) for ct, x in zip(given, node.outputs)]
            found = Rewriter().inline(node.blocks[0], whole)
        elif op in VJPS:
            found = VJPS[op](inputs, node.outputs, given, **node.params)
        else:
            found = self.by_transposing(node, given)
        for x, ct in zip(inputs, found):
            cts.add(x, ct)

    def view(self, node: Node, cts: Cotangents) -> None:
        x, out, window = node.inputs[0], node.output, node.params["window"]
        terms = cts.products_apart(out)
        is_spread = window.repeated_axes() or not x.shape  # A scalar has no places.
        if is_spread and any(term.place is not None for term in terms):
            terms = [Addend(total(out, terms) or zeros_like(out))]
        for value, place in terms:
            if place is None:
                cts.add_through(x, window, resized(value, out.shape))
            elif isinstance(place, Window):
                cts.add_through(x, window.then(place), value)
            else:
                cts.add_at(out, place, value)

    def matmul(self, node: Node, ct: Value) -> Tangents:
        a, b = node.inputs
        left = right = None
        if a in self.active:
            left = product(ct, flipped(self.unpoisoned(node, b, ct, ct.rank - 2)))
        if b in self.active:
            right = product(flipped(self.unpoisoned(node, a, ct, ct.rank - 1)), ct)
        return [left, right]

    def unpoisoned(self, node: Node, x: Value, ct: Value, axis: int) -> Value:
        """An operand without the NaNs and infinities of rows or columns that were masked later.

        Weights are taken to be finite: a pass over them would cost as much as a thin product.
        """
        base = ops.unview(x)[0]
        if base.node is not None and is_widened(base):
            base = ops.unview(base.node.inputs[0])[0]
            if base.dtype.kind in "iu":  # Such as quantized blocks.
                return x
        is_weight = x in self.invariant or base in self.inputs
        if is_weight or node.output in self.nan_exposed or is_finite_constant(x):
            return x
        used = ops.reduce(ops.ne(ct, 0), "bit_or", [axis])
        used = ops.broadcast(used, x.shape, [a for a in range(x.rank) if a != axis])
        return ops.select(ops.bit_or(used, ops.lt(ops.absolute(x), float("inf"))), x, 0)

    def by_transposing(self, node: Node, given: Tangents) -> Tangents:
        wrt = [k for k, x in enumerate(node.inputs) if x in self.active]
        kept = [k for k, ct in enumerate(given) if ct is not None]

        def jvp(tangents: list[Value]) -> list[Value]:
            each = [*map(dict(zip(wrt, tangents)).get, range(len(node.inputs)))]
            made = JVPS[node.op](node.inputs, node.outputs, each, **node.params)
            return [made[k] or zeros_like(node.outputs[k]) for k in kept]

        found = transposed(jvp, [node.inputs[k] for k in wrt], [ct for ct in given if ct])
        return [*map(dict(zip(wrt, found)).get, range(len(node.inputs)))]

    def cond(self, node: Node, cts: Cotangents) -> Node:
        """The same choice, between the reverses. Each adds to the cotangents of what it read."""
        given = [cts.take(x) for x in node.outputs]
        read = [x for x in node.reads() if x in self.active]
        starts = [cts.take_whole(x) for x in read]
        tapes = []
        for branch in node.blocks:
            with building() as backward:
                inner = Cotangents(self.active)
                for x, ct in zip([*read, *branch.results], [*starts, *given]):
                    inner.add(x, ct)
                forward = self.block(branch, inner)
                backward.results = [inner.take_all(x) for x in read]
            tapes.append(Tape(forward, prune(backward), self.buffers))
        record = CondRecord(node, tapes)
        branches = [functools.partial(record.play, tape) for tape in tapes]
        for x, ct in zip(read, ops.cond(node.inputs[0], branches)):
            cts.add(x, ct)
        return record.node

    def loop(self, node: Node, cts: Cotangents) -> Node:
        outside, self.invariant = self.invariant, {*self.invariant, *node.blocks[0].captures()}
        recording = ReverseLoop(node, cts).emit(self.block, self.buffers)
        self.invariant = outside
        return recording
