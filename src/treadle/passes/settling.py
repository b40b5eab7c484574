"""Loops that step whole arrays under a mask, run to their end a few elements at a time.

Such a tile stays in registers, and stops as soon as its own elements have settled. That needs a
mask for which a trip is seen to change nothing, wherever that mask was false on the trip before.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from treadle.graph import ops, sizes
from treadle.graph.build import building
from treadle.graph.dtypes import BOOL, INT64
from treadle.graph.ir import Block, Node, Value
from treadle.graph.rewrite import Rewriter
from treadle.graph.sizes import Shape, Size

_MOST_GUESSES = 6


@dataclass(frozen=True)
class _Settling:
    """An element has settled once `mask` is `idle` there. The loop may ask if all have: `poll`."""

    mask: Value
    idle: bool
    poll: Node | None


class _Assuming(Rewriter):
    """Copies a trip, given some of its values. What equals one of those is known too."""

    def __init__(self, given: dict[Value, bool], facts: dict[Value, Value]) -> None:
        super().__init__()
        self.given, self.facts = given, facts

    def known(self, old: Value, new: Value) -> Value:
        if old in self.given:
            truth = ops.full(new.shape, self.given[old], BOOL)
            return self.facts.setdefault(new, truth) if old.shape else truth
        return self.facts.get(new, new)

    def node(self, node: Node) -> Sequence[Value]:
        return list(map(self.known, node.outputs, super().node(node)))

    def arrays(self, body: Block, state: Sequence[Value]) -> list[Value]:
        """Those after a trip from these, whatever its index and its other carries are."""
        left = iter(state)
        inputs = [self.known(x, next(left)) if x.shape else Value(x.dtype) for x in body.inputs]
        return [x for x in self.inline(body, inputs) if x.shape]


def _settles(body: Block, found: _Settling) -> bool:
    polls = [{found.poll.output: answer} for answer in (False, True)] if found.poll else [{}]
    state = [x for x in body.inputs if x.shape]
    with building(alone=True):
        facts: dict[Value, Value] = {}
        idle = [_Assuming({found.mask: found.idle} | x, facts).arrays(body, state) for x in polls]
        copies = [_Assuming(x, facts) for x in polls]
        later = [copy.arrays(body, idle[0]) for copy in copies]
    stays_idle = all(ops.uniform(copy(found.mask)) == found.idle for copy in copies)
    return stays_idle and all(arrays == idle[0] for arrays in idle + later)


def _guesses(carry: Value, result: Value) -> Iterator[tuple[Value, bool]]:
    """Masks that might keep a carry as it is, with the value that would."""

    def causes(mask: Value, idle: bool) -> Iterator[tuple[Value, bool]]:
        yield mask, idle
        if node := mask.made_by(ops.invert):
            yield from causes(node.inputs[0], not idle)
        elif node := mask.made_by(ops.bit_or if idle else ops.bit_and):
            for x in node.inputs:
                yield from causes(x, idle)

    while choice := result.made_by(ops.select):
        mask, chosen, result = choice.inputs
        if carry in (chosen, result):
            yield from causes(mask, chosen is carry)
            return


def _is_elementwise(node: Node, shape: Shape) -> bool:
    if node.op is ops.VIEW:
        return not node.inputs[0].shape and node.output.shape in ((), shape)
    fits = node.op.elementwise or node.op in (ops.SIZE, ops.COND)
    return fits and all(x.shape in ((), shape) for x in node.outputs)


def _settling(loop: Node, tile: int) -> _Settling | None:
    body = loop.blocks[0]
    shapes = {x.shape for x in body.inputs if x.shape}
    if len(shapes) != 1 or loop.effect or len(body.results) > len(loop.inputs):
        return None
    (shape,) = shapes
    is_small = sizes.at_least(tile, sizes.product(shape)) or sizes.at_least(3, loop.params["count"])
    if is_small or loop.params["reverse"] or ops.varying_sizes(body):
        return None
    others = list(islice((node for node in body.walk() if not _is_elementwise(node, shape)), 2))
    if not others:
        pairs = zip(body.inputs[1:], body.results)
        guesses = dict.fromkeys(x for pair in pairs if pair[0].shape for x in _guesses(*pair))
        options = [_Settling(*guess, None) for guess in islice(guesses, _MOST_GUESSES)]
    else:
        poll, how = others[0], others[0].params.get("how")
        is_poll = poll.op is ops.REDUCE and how in ("bit_or", "bit_and") and poll in body.nodes
        if len(others) > 1 or not is_poll or poll.output.dtype != BOOL or poll.output.shape:
            return None
        (mask,) = poll.inputs
        options = [_Settling(mask, how == "bit_and", poll)] if mask.shape == shape else []
    return next((found for found in options if _settles(body, found)), None)


class _Tile(Rewriter):
    """Copies a trip for some elements, as if others were still busy."""

    def __init__(self, replaced: dict[Value, Value], found: _Settling, length: int) -> None:
        super().__init__(replaced)
        self.found, self.length = found, length

    def node(self, node: Node) -> Sequence[Value]:
        if node is self.found.poll:
            return [ops.constant(not self.found.idle)]
        if node.op is ops.VIEW and node.output.shape:
            return [ops.broadcast(self(node.inputs[0]), [self.length])]
        return super().node(node)


class _Scalars(Rewriter):
    """Copies the loop for the sake of its scalars, given for how many trips anything is busy."""

    def __init__(self, outer: Rewriter, found: _Settling, index: Value, trips: Value) -> None:
        super().__init__(outer.replaced)
        self.found, self.index, self.trips = found, index, trips

    def node(self, node: Node) -> Sequence[Value]:
        if node is not self.found.poll:
            return super().node(node)
        is_busy = ops.lt(self(self.index), self.trips)
        return [ops.invert(is_busy) if self.found.idle else is_busy]


class _Elements(Rewriter):
    def __init__(self, loops: dict[Node, _Settling], length: int) -> None:
        super().__init__()
        self.loops, self.length = loops, length

    def node(self, node: Node) -> Sequence[Value]:
        if (found := self.loops.get(node)) is None:
            return super().node(node)
        body, length, exits = node.blocks[0], self.length, node.params["exits"]
        shape, count = self.shape(found.mask.shape), self.size(node.params["count"])
        total, arrays = sizes.product(shape), [*node.inputs, *body.captures()]
        flat = {x: ops.reshape(self(x), [total]) for x in arrays if x.shape}

        def tile(number: Size, _: list[Value]) -> list[Value]:
            # The last tile repeats the last element.
            places = ops.add(ops.iota([length]), ops.size_value(number * length))
            places = ops.minimum(places, ops.size_value(total - 1))
            replaced = self.replaced | {x: _taken(whole, places) for x, whole in flat.items()}

            def trip(index: Size, state: list[Value]) -> list[Value]:
                copy = _Tile(replaced, found, length)
                results = copy.inline(body, [ops.size_value(index), *state[not exits : -1]])
                busy = ops.invert(copy(found.mask)) if found.idle else copy(found.mask)
                more = ops.reduce(busy, "bit_or")
                flag = ops.bit_and(more, results[0]) if exits else more
                return [flag, *results[exits:], ops.add(state[-1], ops.cast(more, dtype=INT64))]

            first = [ops.constant(True)] * (not exits) + [replaced.get(x, x) for x in node.inputs]
            last = ops.loop(count, [*first, ops.size_value(0)], trip, exits=True)
            return [ops.copy(x) for x in last if x.shape] + last[-2:-1]

        def whole(tiles: Value) -> Value:
            padded = ops.reshape(tiles, [sizes.product(tiles.shape)])
            return ops.reshape(ops.narrow(padded, 0, 0, total), shape)

        *stacked, busy_trips = ops.loop(sizes.ceildiv(total, length), [], tile)
        others = _Scalars(self, found, body.inputs[0], ops.reduce(busy_trips, "maximum")).node(node)
        return [whole(stacked.pop(0)) if x.shape else x for x in others]


def _taken(whole: Value, places: Value) -> Value:
    scalar = ops.splat(whole)
    return ops.gather(whole, [places]) if scalar is None else ops.broadcast(scalar, places.shape)


def _selects(body: Block) -> bool:
    return any(node.op is ops.select and node.output.shape for node in body.walk())


def settle_elements(graph: Block, length: int) -> Block:
    """`length` is that of a tile."""
    masked = [node for node in graph.walk() if node.op is ops.LOOP and _selects(node.blocks[0])]
    found = {loop: how for loop in masked if (how := _settling(loop, length))}
    return _Elements(found, length).graph(graph) if found else graph
