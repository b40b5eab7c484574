"""Keeping in registers the single elements that have just been written or read.

`y[t] += ...` in an inner loop becomes a number that the loop carries, and is stored once.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from treadle.graph import ops, sizes
from treadle.graph.analysis import source
from treadle.graph.build import building
from treadle.graph.independence import is_updated_in_turn
from treadle.graph.ir import Block, Node, Value, values_in
from treadle.graph.rewrite import Rewriter
from treadle.graph.sizes import Shape, Size
from treadle.graph.window import Window

_MOST_KNOWN = 6  # Elements of one array.


def tokens(node: Node) -> list[Value]:
    """The zeros that tie an access to its bounds checks."""
    return [x for x in values_in(node.params["window"].starts) if (x.low, x.high) == (0, 0)]


def place_of(node: Node) -> Shape:
    zeros: dict[Value, Size] = dict.fromkeys(tokens(node), 0)
    return tuple(sizes.substitute(start, zeros) for start in node.params["window"].starts)


def is_access(node: Node) -> bool:
    """Whether a node reads or sets one element of an array."""
    if node.op not in (ops.VIEW, ops.UPDATE) or node.params.get("how") == "add":
        return False
    return not node.params["window"].shape and bool(node.inputs[0].shape)


def _element(place: Shape) -> Window:
    return Window((), place, ())


def _exists(array: Value, place: Shape) -> Value:
    inside = ops.constant(True)
    for start, length in zip(map(ops.size_value, place), map(ops.size_value, array.shape)):
        inside = ops.bit_and(inside, ops.bit_and(ops.le(0, start), ops.lt(start, length)))
    return inside


def element_or_zero(array: Value, place: Shape) -> Value:
    arms = [lambda: [ops.constant(0, array.dtype)], lambda: [ops.view(array, _element(place))]]
    return ops.cond(_exists(array, place), arms)[0]


class _Cell(NamedTuple):
    """An element of a carried array that no write in the loop can reach, but those meant for it."""

    carry: int
    place: Shape
    versions: Collection[Value] = ()  # Of the array, in the loop and those inside it.
    waiting: Collection[Node] = ()  # The writes that can wait until the loop ends.


def _accesses(block: Block, versions: set[Value]) -> Iterator[Node]:
    """What is done with an array, whose later versions are added to `versions` on the way."""
    for node in block.nodes:
        if not versions.isdisjoint(node.reads()):
            yield from () if node.blocks else (node,)
            for inner in node.blocks:
                versions.update([x for x, y in zip(inner.inputs[1:], node.inputs) if y in versions])
                yield from _accesses(inner, versions)
            versions.update([x for x in node.outputs if x.shape and source(x) in versions])


def _cells(loop: Node) -> list[_Cell]:
    body, found = loop.blocks[0], []
    writes = [node for node in body.walk() if node.op is ops.UPDATE and is_access(node)]
    inner = [block for node in body.walk() for block in node.blocks]
    if not writes or any(map(ops.varying_sizes, (body, *inner))):
        return []
    local = {x for node in body.walk() for x in node.outputs}
    local.update(body.inputs, *(block.inputs for block in inner))
    fixed = {place for place in map(place_of, writes) if local.isdisjoint(values_in(place))}
    for k, carry in enumerate(body.inputs[1:] if fixed else ()):
        versions = {carry}
        accesses = list(_accesses(body, versions)) if carry.shape else []
        if not (accesses and all(map(is_access, accesses)) and is_updated_in_turn(body, k)):
            continue
        places = {node: place_of(node) for node in accesses}
        for place in dict.fromkeys(p for p in places.values() if p in fixed):
            same = [node for node, other in places.items() if other == place]
            near = [n for n, p in places.items() if p != place and not _differ(p, place)]
            if {n.op for n in same} == {ops.VIEW, ops.UPDATE} and set(near).isdisjoint(writes):
                waiting = [] if near or loop.effect else [n for n in same if n.op is ops.UPDATE]
                found.append(_Cell(k, place, versions, waiting))
    return found[:_MOST_KNOWN]


def _differ(a: Shape, b: Shape) -> bool:
    return _element(a).avoids(_element(b))


class _Keeper(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.known: dict[Value, dict[Shape, Value]] = {}  # By the old graph's arrays and places.
        self.waiting: set[Node] = set()
        self.held: set[tuple[Value, Shape]] = set()  # What the open loops carry.

    def node(self, node: Node) -> Sequence[Value]:
        if node.op is ops.COND:
            return self._branch(node)
        if node.op is ops.LOOP:
            return self._loop(node)
        if node.op is ops.REQUIRE:  # The access that needs it may go, but it must still fail.
            return ops.emit(ops.CHECK, *map(self, node.inputs), **node.params)
        if not is_access(node):
            return super().node(node)
        array, place = node.inputs[0], place_of(node)
        known = self.known.get(array, {})
        if node.op is ops.VIEW:
            if place not in known:
                self.known[array] = known = known | {place: super().node(node)[0]}
            return [known[place]]
        recent = [*known][-_MOST_KNOWN:]
        kept = (p for p in known if (p in recent or (array, p) in self.held) and _differ(p, place))
        self.known[node.output] = {p: known[p] for p in kept} | {place: self(node.inputs[1])}
        return [self(array)] if node in self.waiting else super().node(node)

    def _branch(self, node: Node) -> Sequence[Value]:
        outer, arms, ends = self.known, [], []
        if (taken := self(node.inputs[0]).data) is not None:
            results = self.inline(only := node.blocks[int(taken)])
            outer.update((x, outer.get(y, {})) for x, y in zip(node.outputs, only.results))
            return results
        for old in node.blocks:
            self.known = dict(outer)
            with building() as arm:
                arm.results = self.inline(old)
            arms.append(arm)
            ends.append([self.known.get(x, {}) for x in old.results])
        self.known, chosen = outer, []
        inner = {x for arm in node.blocks for n in arm.nodes for x in n.outputs}
        for x, elements in zip(node.outputs, zip(*ends)):
            for place, first in elements[0].items():
                if all(known.get(place) is first for known in elements):
                    self._note(x, place, first)
                elif all(place in e for e in elements) and inner.isdisjoint(values_in(place)):
                    chosen.append((x, place))
                    for arm, known in zip(arms, elements):
                        arm.results.append(known[place])
        outputs = ops.cond_of(self(node.inputs[0]), arms)
        for (x, place), element in zip(chosen, outputs[len(node.outputs) :]):
            self._note(x, place, element)
        return outputs[: len(node.outputs)]

    def _note(self, array: Value, place: Shape, element: Value) -> None:
        self.known[array] = self.known.get(array, {}) | {place: element}

    def _loop(self, node: Node) -> Sequence[Value]:
        body, own = node.blocks[0], len(node.inputs)
        outer, held, waiting = self.known, self.held, self.waiting
        carried = ((k, p) for k, x in enumerate(node.inputs) for p in outer.get(x, ()))
        cells = {(k, p): _Cell(k, p) for k, p in carried if (node.inputs[k], p) in held}
        cells |= {cell[:2]: cell for cell in _cells(node)}
        # To know more of the arrays outside would only tie up registers.
        self.known = {x: {p: e for p, e in outer[x].items() if (x, p) in held} for x in outer}
        if not cells:
            outputs = super().node(node)
            self.known = outer
            return outputs
        init = [self(x) for x in node.inputs]
        for k, place in cells:
            first = outer.get(node.inputs[k], {}).get(place)
            init.append(first or element_or_zero(init[k], self.shape(place)))
        self.held = held | {(x, cell.place) for cell in cells.values() for x in cell.versions}
        self.waiting = waiting.union(*(cell.waiting for cell in cells.values()))

        def step(index: Size, state: list[Value]) -> list[Value]:
            for (k, place), element in zip(cells, state[own:]):
                self._note(body.inputs[1 + k], place, element)
            results = self.inline(body, [ops.size_value(index), *state[:own]])
            last = [self.known[body.results[k]][place] for k, place in cells]
            return [*results[:own], *last, *results[own:]]

        options = {name: node.params[name] for name in ("reverse", "exits", "hints")}
        outputs = ops.loop(self.size(node.params["count"]), init, step, **options)
        self.known, self.held, self.waiting = outer, held, waiting
        for (k, place, _, writes), element in zip(cells.values(), outputs[own:]):
            self._note(node.outputs[k], place, element)
            if writes and waiting.isdisjoint(writes):
                outputs[k] = _stored(outputs[k], element, self.shape(place))
        return outputs[:own] + outputs[len(init) :]


def _stored(array: Value, element: Value, place: Shape) -> Value:
    arms = [lambda: [array], lambda: [ops.update(array, element, _element(place))]]
    return ops.cond(_exists(array, place), arms)[0]


def keep_elements(graph: Block) -> Block:
    for loop in (node for node in graph.walk() if node.op is ops.LOOP):
        accesses = [node for node in loop.blocks[0].walk() if is_access(node)]
        written = {place_of(node) for node in accesses if node.op is ops.UPDATE}
        later = (n for n in accesses if n.op is ops.VIEW and source(n.inputs[0]) is not None)
        if written and (any(place_of(node) in written for node in later) or _cells(loop)):
            return _Keeper().graph(graph)
    return graph
