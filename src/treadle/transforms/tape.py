"""What the reverse of a loop's body or of a branch gets from the forward pass, and how.

Cheap values are computed again from the ones before them. The rest are saved: a loop's carries,
what it read from buffers, and the outputs of products, reductions, composites and inner blocks.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Sequence

import numpy as np

from treadle.graph import ops, sizes
from treadle.graph.build import at_source, building
from treadle.graph.dtypes import kind
from treadle.graph.ir import Block, Node, Value, values_in
from treadle.graph.sizes import Shape, Size
from treadle.graph.window import Window
from treadle.transforms.custom import READ
from treadle.transforms.editing import Copier, appended, defined_in, extended, mentions, resized
from treadle.transforms.prepare import is_replayable

_PASSED = ops.Failure(AssertionError, "a check that held before has failed")
_BULKY = 4096  # Elements.
_LAYOUT = (ops.SIZE, ops.IOTA, ops.EMPTY, ops.CONCAT, ops.RESHAPE, ops.UPDATE, ops.SCATTER)


class Replay(Copier):
    """Copies code that has run before: without its hooks, and with checks only to order by."""

    def node(self, node: Node) -> Sequence[Value]:
        if node.op is ops.CALLBACK:
            return []
        if node.op in (ops.CHECK, ops.REQUIRE):
            return ops.emit(ops.REQUIRE, self(node.inputs[0]), failure=_PASSED)
        return super().node(node)


class Tape:
    """The plan for giving `backward` the values of `forward` that it reads."""

    def __init__(
        self, forward: Block, backward: Block, buffers: Container[Value], checkpoint: bool = False
    ) -> None:
        self.forward, self.backward, self.buffers = forward, backward, buffers
        self.local = defined_in(forward)
        self.checkpoint = checkpoint
        self.asked = set(backward.captures())
        self.replayed: set[Node] = set()
        self.passed: set[Value] = set()  # The zeros of checks that need not be made again.
        needed = set(forward.inputs[:1])  # The reverse loop has the same index.
        saved, stack = set(), list(self.asked)
        while stack:
            x = stack.pop()
            if x in needed or (x not in self.local and not self.is_bulky(x)):
                continue
            needed.add(x)
            node = x.node if x in self.local else None
            if node is not None and node.op in (ops.CHECK, ops.REQUIRE):
                # An access that changes with the trip cannot leave the loop, even with no check.
                if forward.inputs and node.inputs[0] in self.local:
                    self.passed.add(x)
                else:
                    self.replayed.add(node)
                    stack.append(node.inputs[0])
            elif node is not None and self.is_cheap(node):
                self.replayed.add(node)
                stack += node.reads()
            else:
                saved.add(x)
                stack += values_in(x.shape)
        self.saved = dict.fromkeys(sorted(saved, key=lambda x: x.key))

    def is_ragged(self, x: Value) -> bool:
        return mentions(x.shape, self.local)

    def is_bulky(self, x: Value) -> bool:
        """Whether a branch needs much of a buffer, which the trips that skip it must not save."""
        return not self.forward.inputs and self.is_large_buffer(x)

    def is_large_buffer(self, x: Value) -> bool:
        return x in self.buffers and not sizes.at_least(_BULKY, sizes.product(x.shape))

    def is_cheap(self, node: Node) -> bool:
        if node.op.elementwise:
            return not _is_decision(node)
        from_buffer = any(x in self.buffers for x in node.reads())
        if node.op is ops.VIEW:
            return not from_buffer or bool(node.output.shape)
        if node.op is ops.LOOP and self.forward.inputs and is_replayable(node):
            ragged = any(x in self.asked and self.is_ragged(x) for x in node.outputs)
            return self.checkpoint or (ragged and not any(map(self.is_large_buffer, node.reads())))
        return node.op in (ops.GATHER, *_LAYOUT) and not from_buffer

    def recording(self) -> Block:
        """The forward block, in which the slices to save are copied as they are read."""
        nodes = list(self.forward.nodes)
        for k, node in enumerate(nodes):
            if node.op is READ and node.output in self.saved:
                nodes[k] = node.output.node = Node(
                    ops.copy, node.inputs, {}, node.outputs, node.source
                )
        return Block(self.forward.inputs, nodes, self.forward.results)

    def play(
        self, known: dict[Value, Value], read: Callable[[Value, Shape], Value], *arguments: Value
    ) -> list[Value]:
        """Emit the backward block. `read` gives a saved value, in the shape that it has there."""
        replay = Replay(known | dict.fromkeys(self.passed, ops.size_value(0)))

        def restore(values: Sequence[Value]) -> None:
            for x in sorted((x for x in values if x in self.saved), key=lambda x: x.rank):
                value = read(x, replay.shape(x.shape))
                if isinstance(x.low, int):  # What was known of a size must hold for its copy.
                    value = ops.size_value(sizes.maximum(ops.as_size(value), x.low))
                replay.replaced[x] = value

        restore([x for x in self.saved if x not in self.local] + self.forward.inputs)
        for node in self.forward.nodes:
            replay.run([node] if node in self.replayed else [])
            restore(node.outputs)
        return Copier(replay.replaced).inline(self.backward, arguments)


def _is_decision(node: Node) -> bool:
    """Whether a node makes a jump from a float, which may end up as a branch or an index.

    Computed again it might round the other way, and the reverse must follow the path taken.
    """
    out, kinds = node.output, {kind(x.dtype) for x in node.inputs}
    if kind(out.dtype) == "b":
        return not out.shape and not kinds.isdisjoint("fc")
    if kind(out.dtype) in "iu":
        return "f" in kinds or ("b" in kinds and bool(out.shape))
    return node.op in (ops.floor, ops.ceil, ops.trunc, ops.rint, ops.floordiv, ops.mod, ops.fmod)


class LoopRecord:
    """A forward loop that also saves a tape's values for each trip.

    Those of one shape are stacked. One whose size changes goes to the end of a flat buffer that
    grows, and its offset there is stacked.
    """

    def __init__(self, loop: Node, tape: Tape) -> None:
        body, carried = tape.recording(), len(loop.inputs)
        ragged = [x for x in tape.saved if tape.is_ragged(x)]
        init = [ops.constant(x) for v in ragged for x in (np.zeros(0, v.dtype), 0, 0)]
        state = ops.carry_inputs(init, [(k, 0, k + 1) for k in range(0, len(init), 3)])
        triples = {x: state[3 * k : 3 * k + 3] for k, x in enumerate(ragged)}

        def pushes() -> list[Value]:
            with at_source(loop.source):
                return [y for x, (flat, _, used) in triples.items() for y in _pushed(flat, used, x)]

        pushed = appended(body, pushes)
        rows = [triples[x][2] if x in triples else x for x in tape.saved]
        results = body.results[:carried] + pushed.results[len(body.results) :]
        results += body.results[carried:] + rows
        places = [*range(carried), *range(carried + len(init), len(results) - len(rows))]
        body = Block(body.inputs + state, pushed.nodes, results)
        self.node = extended(loop, [*loop.inputs, *init], [*places, len(results)], body=body)
        self.stacks = dict(zip(tape.saved, self.node.outputs[len(results) - len(rows) :]))
        self.flats = dict(zip(ragged, self.node.outputs[carried::3]))

    def read(self, index: Size, x: Value, shape: Shape) -> Value:
        row = ops.pick(self.stacks[x], 0, index)
        if x not in self.flats:
            return resized(row, shape)
        steps = tuple((sizes.product(shape[axis + 1 :]),) for axis in range(len(shape)))
        return ops.view(self.flats[x], Window(shape, (ops.as_size(row),), steps))


def _pushed(flat: Value, used: Value, x: Value) -> list[Value]:
    """A flat buffer with `x` after what is used of it, its capacity, and how much is now used."""
    start, length = sizes.positive(used.expr), sizes.product(x.shape)
    end = start + length

    def grown() -> list[Value]:
        larger = ops.empty([2 * end], x.dtype)
        return [ops.update(larger, ops.narrow(flat, 0, 0, start), Window.whole((start,)))]

    is_full = ops.lt(ops.size_value(flat.shape[0]), ops.size_value(end))
    (roomy,) = ops.cond(is_full, [lambda: [flat], grown])
    place = Window.whole(roomy.shape).slice(0, start, length)
    roomy = ops.update(roomy, ops.reshape(x, [length]), place)
    return [roomy, ops.size_value(roomy.shape[0]), ops.size_value(end)]


class CondRecord:
    """A forward cond that also gives the saved values of each branch, or stand-ins for them."""

    def __init__(self, cond: Node, tapes: Sequence[Tape]) -> None:
        def results(taken: Tape) -> list[Value]:
            with at_source(cond.source):
                return [x if t is taken else _stand_in(x, t) for t in tapes for x in t.saved]

        branches = [appended(tape.recording(), functools.partial(results, tape)) for tape in tapes]
        with building(alone=True):  # This adds to the branches the sizes in which they differ.
            ops.cond_of(cond.inputs[0], branches)
        self.node = extended(cond, cond.inputs, branches=tuple(branches))
        saved = [(tape, x) for tape in tapes for x in tape.saved]
        self.outputs = dict(zip(saved, self.node.outputs[len(cond.outputs) :]))

    def play(self, tape: Tape) -> list[Value]:
        return tape.play({}, lambda x, shape: resized(self.outputs[tape, x], shape))


def _stand_in(x: Value, tape: Tape) -> Value:
    shape = [0 if tape.is_bulky(x) or mentions([n], tape.local) else n for n in x.shape]
    return ops.empty(shape, x.dtype)
