"""The reverse of a loop: the same trips in the other order, carrying the carries' cotangents.

The cotangent of a captured array is stacked, where each trip has a part of its own or adds a large
product. Otherwise it is one more carry, to which the trips add in place.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Container
from typing import NamedTuple

from treadle.graph import ops
from treadle.graph.build import building, open_blocks
from treadle.graph.ir import Block, Node, Value
from treadle.graph.rewrite import prune
from treadle.graph.sizes import Size
from treadle.graph.window import Window
from treadle.transforms.cotangents import Addend, Cotangents, total
from treadle.transforms.custom import alike
from treadle.transforms.editing import defined_in, resized, varying_places, zeros_like
from treadle.transforms.stacking import Later, Stacker, is_worth_stacking
from treadle.transforms.tape import LoopRecord, Tape
from treadle.transforms.windows import over_trips


class _Stacked(NamedTuple):
    """A term that each trip has for a captured array, and the window for those of all trips."""

    array: Value
    window: Window
    value: Value


class ReverseLoop:
    """Takes the cotangents of a loop's outputs from `cts`; `emit` adds those of what it read."""

    def __init__(self, node: Node, cts: Cotangents) -> None:
        self.node, self.cts, self.body = node, cts, node.blocks[0]
        self.index, *self.carries = self.body.inputs
        finals, stacks, trips = ops.loop_outputs(node)
        self.count = node.params["count"] if trips is None else trips.expr
        self.carried = [k for k, x in enumerate(self.carries) if x in cts.active]
        self.init = [cts.take_all(finals[k]) for k in self.carried]
        self.rows = [cts.take(x) for x in stacks]
        self.starts = {x: cts.take_whole(x) for x in self.body.captures() if x in cts.active}
        # The cotangent of a carry whose size changes has a size carry of its own.
        places = [(k, axis) for k, axis, _ in varying_places(self.body) if k in self.carried]
        self.places = [(self.carried.index(k), axis) for k, axis in places]
        self.varying = [(k, a, len(self.init) + j) for j, (k, a) in enumerate(self.places)]
        self.init += [ops.size_value(self.init[k].shape[axis]) for k, axis in self.places]
        self.stacked: list[_Stacked] = []
        self.summed: list[Value] = []  # The captured arrays whose cotangents are carried.

    def emit(
        self, reverse_block: Callable[[Block, Cotangents], Block], buffers: Container[Value]
    ) -> Node:
        """Emit the reverse loop. Returns the loop that must run forward."""
        hints = self.node.params["hints"]
        tape = Tape(*self._bodies(reverse_block), buffers, hints.checkpoint)
        record = LoopRecord(self.node, tape)
        later: list[Later] = []

        def step(index: Size, state: list[Value]) -> list[Value]:
            read = functools.partial(record.read, index)
            results = tape.play({self.index: ops.size_value(index)}, read, *state)
            stacker = Stacker(open_blocks()[-1], self.count, results[: len(state)])
            for term, y in zip(self.stacked, results[len(state) :]):
                later.append(stacker.stack(y, summed=0 in term.window.repeated_axes()))
            return [*results[: len(state)], *stacker.outputs]

        init = self.init + [self.starts[x] or zeros_like(x) for x in self.summed]
        reverse, hints = not self.node.params["reverse"], hints._replace(checkpoint=False)
        outputs = ops.loop(
            self.count, init, step, reverse=reverse, varying=self.varying, hints=hints
        )
        sums = self.starts | dict(zip(self.summed, outputs[len(self.init) :]))
        for x, ct in [*sums.items(), *zip((self.node.inputs[k] for k in self.carried), outputs)]:
            self.cts.add(x, ct)
        for (x, window, _), build in zip(self.stacked, later):
            self.cts.add_through(x, window, resized(build(outputs[len(init) :]), window.shape))
        return record.node

    def _bodies(self, reverse_block: Callable[[Block, Cotangents], Block]) -> tuple[Block, Block]:
        """The forward body, and a reverse one that captures its values and its index."""
        body, cts = self.body, Cotangents(self.cts.active)
        state = ops.carry_inputs(self.init, self.varying)
        sums = {x: alike(start or x) for x, start in self.starts.items()}
        with building([*state, *sums.values()]) as scratch:
            for x, ct in [*zip((body.results[k] for k in self.carried), state), *sums.items()]:
                cts.add(x, ct)
            for y, rows in zip(body.results[len(self.carries) :], self.rows):
                cts.add(y, rows and ops.pick(rows, 0, self.index.expr))
            forward = reverse_block(body, cts)
            results = [self._fitted(cts, k, state[k]) for k in range(len(self.carried))]
            results += [ops.size_value(results[k].shape[axis]) for k, axis in self.places]
            local = defined_in(forward) | defined_in(scratch)
            for x, carry in sums.items():
                kept = [t for t in cts.products_apart(x) if not self._stacks(x, t, local)]
                if (new := total(x, kept) or carry) is not carry:
                    self.summed.append(x)
                    results.append(resized(new, carry.shape))
        inputs = state + [sums[x] for x in self.summed]
        results += [term.value for term in self.stacked]
        return forward, prune(Block(inputs, scratch.nodes, results))

    def _fitted(self, cts: Cotangents, k: int, like: Value) -> Value:
        """The next value of the reverse loop's carry `k`."""
        ct = cts.take_all(self.carries[self.carried[k]])
        shape = (ct.shape[a] if (k, a) in self.places else n for a, n in enumerate(like.shape))
        return resized(ct, tuple(shape))

    def _stacks(self, x: Value, term: Addend, local: Container[Value]) -> bool:
        """Note the term as one to stack, if it is. The chunks of a checkpoint stack nothing."""
        if isinstance(term.place, tuple) or self.node.params["hints"].checkpoint:
            return False
        place = term.place or Window.whole(term.value.shape)
        if (window := over_trips(place, self.index, self.count, local)) is None:
            return False
        is_shared = 0 in window.repeated_axes()
        if window.owns(0) or (is_shared and is_worth_stacking(term.value, local)):
            self.stacked.append(_Stacked(x, window, term.value))
            return True
        return False
