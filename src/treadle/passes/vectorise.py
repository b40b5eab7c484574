"""Turning a loop over single elements into operations on whole arrays, where that means the same.

It must have no checks left: see `bounds.py`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

from treadle.graph import cost, ops, sizes
from treadle.graph.analysis import readers_in
from treadle.graph.build import emit
from treadle.graph.ir import Block, Node, Value, values_in
from treadle.graph.rewrite import Rewriter
from treadle.graph.rounding import Rounding
from treadle.graph.sizes import Size
from treadle.graph.slicing import is_affine, over_trips
from treadle.graph.window import Window

_STRETCH, _PIECE = 1 << 22, 512
_START_WORK = 128  # What it costs to start a kernel whose length is not known, and to end it.


class _Loop:
    """What is needed to widen one loop. `fits` says whether it can be."""

    def __init__(self, node: Node, rounding: Rounding) -> None:
        self.node, self.body, self.rounding = node, node.blocks[0], rounding
        self.index, *self.carries = self.body.inputs
        self.local = {*self.carries, *(x for n in self.body.nodes for x in n.outputs)}
        self.totals: dict[Node, Value] = {}  # Each node that adds to a carry, and what it adds.

    def fits(self) -> bool:
        params = self.node.params
        if params["exits"] or params["reverse"] or sizes.at_least(7, params["count"]):
            return False
        if not all(map(self._has_array_form, self.body.nodes)):
            return False
        readers = readers_in(self.body)
        return all(
            self._is_streamed(carry, result) if carry.shape else self._sums(carry, result, readers)
            for carry, result in zip(self.carries, self.body.results)
        ) and not any(y.shape for y in self.body.results[len(self.carries) :])

    def _is_affine(self, *parts: Size) -> bool:
        return is_affine(parts, self.index, self.local)

    def _has_array_form(self, node: Node) -> bool:
        if node.op is ops.SIZE:
            return self._is_affine(node.params["size"])
        if node.op in (ops.VIEW, ops.UPDATE):
            window = node.params["window"]
            return not window.shape and self._is_affine(*window.starts)
        return node.op.elementwise and not node.output.shape

    def _sums(self, carry: Value, result: Value, readers: dict[Value, list[Node | None]]) -> bool:
        """Whether a scalar carry is only a running total, which nothing looks at on the way."""
        node = result.node
        if node is None or readers[carry] != [node] or readers[result] != [None]:
            return False
        others = [x for x in node.inputs if x is not carry]
        needed = Rounding.FAST if node.op is ops.mul else Rounding.DEFAULT
        reorders = self.rounding < needed and carry.dtype.kind == "f"
        combines = node.op.name in ops.COMBINERS or (node.op is ops.sub and node.inputs[0] is carry)
        if not combines or len(others) != 1 or reorders:
            return False
        self.totals[node] = others[0]
        return True

    def _is_streamed(self, carry: Value, result: Value) -> bool:
        """Whether no trip touches an element of this array that another trip writes."""
        current, accesses = carry, []
        versions = {carry}
        for node in self.body.nodes:
            if node.op in (ops.VIEW, ops.UPDATE) and node.inputs[0] in versions:
                count = self.node.params["count"]
                accesses.append((node.op, over_trips(node.params["window"], self.index, 0, count)))
                if node.op is ops.UPDATE:
                    if node.inputs[0] is not current:
                        return False
                    versions.add(current := node.output)
        writes = [window for op, window in accesses if op is ops.UPDATE]
        moving = all(any(isinstance(d, int) and d for d in w.steps[0]) for w in writes)
        apart = all(w == other or w.avoids(other) for w in writes for _, other in accesses)
        return (
            current is result and moving and apart and self.local.isdisjoint(values_in(carry.shape))
        )

    def in_pieces(self, outer: Rewriter, count: Size) -> list[Value]:
        """Deep in a nest, it runs in pieces so short that they need no code for threads."""
        if len(self.body.results) > len(self.carries):
            return self.widened(outer, count)
        return self._stretches(outer, count, _PIECE)

    def widened(self, outer: Rewriter, count: Size) -> list[Value]:
        """If no array limits the count, it runs in stretches, which bounds its temporaries."""
        init = list(map(outer, self.node.inputs))
        accesses = (n for n in self.body.nodes if n.op in (ops.VIEW, ops.UPDATE))
        slides = any(self.index in values_in(n.params["window"].starts) for n in accesses)
        if slides or len(self.body.results) > len(init) or sizes.at_least(_STRETCH, count):
            return self._stretch(outer, init, 0, count)
        return self._stretches(outer, count, _STRETCH)

    def _stretches(self, outer: Rewriter, count: Size, length: int) -> list[Value]:
        def step(number: Size, state: list[Value]) -> list[Value]:
            done = number * length
            return self._stretch(outer, state, done, sizes.minimum(length, count - done))

        return ops.loop(sizes.ceildiv(count, length), list(map(outer, self.node.inputs)), step)

    def _stretch(self, outer: Rewriter, init: list[Value], done: Size, count: Size) -> list[Value]:
        made = dict(zip(self.carries, init))
        made[self.index] = ops.add(ops.iota([count]), ops.size_value(done))

        def wide(value: Value) -> Value:
            return made[value] if value in made else ops.broadcast(outer(value), [count])

        def sliding(window: Window) -> Window:
            whole = over_trips(window, self.index, 0, self.node.params["count"])
            return whole.map(outer.size).slice(0, done, count)

        reordered: dict[Node, Value] = {}  # Sums of floats, with their terms.
        for node in self.body.nodes:
            base = node.inputs and made.get(node.inputs[0], outer(node.inputs[0]))
            if node in self.totals:
                terms = wide(self.totals[node])
                if terms.made_by(ops.mul) and self.rounding < Rounding.FAST:
                    terms = ops.copy(terms)  # The loop rounds each product, as a sum need not.
                result = ops.reduce(terms, "add" if node.op is ops.sub else node.op.name)
                is_sum = node.op in (ops.add, ops.sub) and terms.dtype.kind == "f"
                reordered |= {node: terms} if is_sum and self.rounding < Rounding.FAST else {}
            elif node.op is ops.SIZE:
                size = node.params["size"]
                step, start = (ops.size_value(outer.size(n)) for n in sizes.split(size, self.index))
                result = ops.add(ops.mul(made[self.index], step), start)
            elif node.op is ops.VIEW and base:
                result = ops.copy(ops.view(base, sliding(node.params["window"])))
            elif node.op is ops.UPDATE and base:
                window = sliding(node.params["window"])
                result = ops.update(base, wide(node.inputs[1]), window, node.params["how"])
            else:
                result = emit(node.op, *map(wide, node.inputs), **node.params)[0]
            made[node.output] = result
        for node in self.totals:  # Only now, so that the reductions can share a kernel.
            first = next(made[x] for x in node.inputs if x in self.carries)
            (made[node.output],) = emit(node.op, first, made[node.output])

        def again() -> list[Value]:
            return [self._in_order(n, outer, init, done, x)[0] for n, x in reordered.items()]

        if sums := [made[node.output] for node in reordered]:
            is_finite = reduce(ops.bit_and, (ops.lt(ops.absolute(x), math.inf) for x in sums))
            made.update(zip((n.output for n in reordered), ops.cond(is_finite, [again, sums.copy])))
        return [wide(x) for x in self.body.results]

    def _in_order(
        self, total: Node, outer: Rewriter, init: list[Value], done: Size, terms: Value
    ) -> list[Value]:
        """A running total, trip by trip, since partial sums may overflow where it does not."""
        place = self.body.results.index(total.output)
        needed = {self.totals[total]}
        for node in reversed(self.body.nodes):
            needed.update(node.reads() if node.output in needed else ())

        def step(k: Size, carries: list[Value]) -> list[Value]:
            copy = Rewriter(outer.replaced | {self.index: ops.size_value(done + k)})
            if needed.isdisjoint(self.carries):
                copy.run(node for node in self.body.nodes if node.output in needed)
            else:  # What they came from has been overwritten by now, so the terms are kept.
                copy.replaced[self.totals[total]] = ops.pick(terms, 0, k)
            return emit(total.op, carries[0], copy(self.totals[total]))

        return ops.loop(terms.shape[0], [init[place]], step, hints=ops.SELDOM)


def can_vectorise(loop: Node, rounding: Rounding) -> bool:
    return _Loop(loop, rounding).fits()


class _Vectoriser(Rewriter):
    def __init__(self, rounding: Rounding) -> None:
        super().__init__()
        self.rounding, self.depth = rounding, 0

    def node(self, node: Node) -> Sequence[Value]:
        if node.op is not ops.LOOP:
            return super().node(node)
        if not (loop := _Loop(node, self.rounding)).fits():
            self.depth += 1
            outputs = super().node(node)
            self.depth -= 1
            return outputs
        count = self.size(node.params["count"])
        if self.depth and not isinstance(count, int):  # A filter's few taps, say, at every sample.
            most = max(_START_WORK // cost.guess(cost.work(loop.body)), 1)
            wide = loop.in_pieces if self.depth > 1 else loop.widened
            arms = [lambda: self._short(node, count, most), lambda: wide(self, count)]
            return ops.cond(ops.lt(most, ops.size_value(count)), arms)

        def no_trips() -> list[Value]:
            stacked = node.outputs[len(node.inputs) :]
            return [*map(self, node.inputs), *(ops.empty([count], y.dtype) for y in stacked)]

        # An element that every trip would read need not exist if there is no trip.
        runs = ops.lt(0, ops.size_value(count))
        return ops.cond(runs, [no_trips, lambda: loop.widened(self, count)])

    def _short(self, node: Node, count: Size, most: int) -> Sequence[Value]:
        """The loop as it is, for a count that is known to be at most `most`."""
        if len(node.outputs) > len(node.inputs):  # The count is in the shapes of what it stacks.
            return Rewriter.node(self, node)
        params = self.params(node) | {"count": sizes.minimum(count, most)}
        return emit(ops.LOOP, *map(self, node.inputs), **params)


def vectorise(graph: Block, rounding: Rounding) -> Block:
    if not any(node.op is ops.LOOP and _Loop(node, rounding).fits() for node in graph.walk()):
        return graph
    return _Vectoriser(rounding).graph(graph)
