"""Turning a loop over single elements into operations on whole arrays, where that means the same.

It must have no checks left: see `bounds.py`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import islice
from typing import Any

from treadle.graph import cost, ops, sizes
from treadle.graph.analysis import readers_in
from treadle.graph.build import emit
from treadle.graph.ir import Block, Node, Value, values_in
from treadle.graph.rewrite import Rewriter
from treadle.graph.rounding import Rounding
from treadle.graph.sizes import Size
from treadle.graph.slicing import is_affine, over_trips
from treadle.graph.window import Window

_STRETCH = 1 << 22
_SMALL_NEST = 40  # In nodes. It is written twice, for a short and for a long inner loop.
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
        if params["hints"].as_is or not all(map(self._has_array_form, self.body.nodes)):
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

    def widened(self, outer: Rewriter, count: Size) -> list[Value]:
        """If no array limits the count, it runs in stretches, which bounds its temporaries."""
        init = list(map(outer, self.node.inputs))
        accesses = (n for n in self.body.nodes if n.op in (ops.VIEW, ops.UPDATE))
        slides = any(self.index in values_in(n.params["window"].starts) for n in accesses)
        if slides or len(self.body.results) > len(init) or sizes.at_least(_STRETCH, count):
            return self._stretch(outer, init, 0, count)

        def step(number: Size, state: list[Value]) -> list[Value]:
            done = number * _STRETCH
            return self._stretch(outer, state, done, sizes.minimum(_STRETCH, count - done))

        return ops.loop(sizes.ceildiv(count, _STRETCH), init, step)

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


def _most_scalar(loop: Node) -> int:
    """Up to how many trips are quicker one by one."""
    return max(_START_WORK // cost.guess(cost.work(loop.blocks[0])), 1)


class _Vectoriser(Rewriter):
    def __init__(self, loops: dict[Node, _Loop]) -> None:
        super().__init__()
        self.loops, self.depth = loops, 0
        self.most: dict[Size, int | None] = {}  # For counts that have been tested: None if long.

    def _by_length(self, inner: Node, write: Callable[[], Sequence[Value]]) -> list[Value]:
        """Write something twice, for when a loop is short and for when it is long."""
        count, most = inner.params["count"], _most_scalar(inner)

        def arm(limit: int | None) -> Sequence[Value]:
            self.most[count] = limit
            outputs = write()
            del self.most[count]
            return outputs

        is_long = ops.lt(most, ops.size_value(self.size(count)))
        return ops.cond(is_long, [lambda: arm(most), lambda: arm(None)])

    def _steady_inner(self, nest: Node) -> Node | None:
        """A small nest's only loop to widen, if it is equally long in all of the nest's trips."""
        nodes = list(islice(nest.blocks[0].walk(), _SMALL_NEST + 1))
        inner = [node for node in nodes if node in self.loops]
        if len(inner) != 1 or len(nodes) > _SMALL_NEST:
            return None
        count, outer = inner[0].params["count"], set(nest.reads())
        is_open = not isinstance(count, int) and count not in self.most
        return inner[0] if is_open and outer.issuperset(values_in([count])) else None

    def params(self, node: Node) -> dict[str, Any]:
        params = super().params(node)
        most = self.most.get(node.params["count"]) if node.op is ops.LOOP else None
        # The count is also in the shapes of what a loop stacks.
        if most is not None and len(node.outputs) == len(node.inputs):
            params["count"] = sizes.minimum(params["count"], most)
        return params

    def node(self, node: Node) -> Sequence[Value]:
        if node.op is not ops.LOOP:
            return super().node(node)
        if (loop := self.loops.get(node)) is None:
            if (inner := self._steady_inner(node)) is not None:
                return self._by_length(inner, lambda: self.node(node))
            self.depth += 1
            outputs = super().node(node)
            self.depth -= 1
            return outputs
        count = self.size(node.params["count"])
        if (own := node.params["count"]) in self.most:
            return loop.widened(self, count) if self.most[own] is None else super().node(node)
        if self.depth and not isinstance(count, int):  # A filter's few taps, say, at every sample.
            return self._by_length(node, lambda: self.node(node))

        def no_trips() -> list[Value]:
            stacked = node.outputs[len(node.inputs) :]
            return [*map(self, node.inputs), *(ops.empty([count], y.dtype) for y in stacked)]

        # An element that every trip would read need not exist if there is no trip.
        runs = ops.lt(0, ops.size_value(count))
        return ops.cond(runs, [no_trips, lambda: loop.widened(self, count)])


def vectorise(graph: Block, rounding: Rounding) -> Block:
    found = {node: _Loop(node, rounding) for node in graph.walk() if node.op is ops.LOOP}
    loops = {node: loop for node, loop in found.items() if loop.fits()}
    return _Vectoriser(loops).graph(graph) if loops else graph
