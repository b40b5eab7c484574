"""Keeping in registers the elements that a loop writes and reads again a few trips later.

`y[n] = x[n] - a * y[n - 1]` would otherwise wait on every trip for a store to reach a load.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from treadle.graph import ops, sizes
from treadle.graph.build import emit
from treadle.graph.ir import Block, Node, Value, values_in
from treadle.graph.rewrite import Rewriter
from treadle.graph.sizes import Shape, Size
from treadle.passes.elements import element_or_zero, place_of, tokens

_FARTHEST = 4


@dataclass(eq=False, repr=False)
class _Recurrence:
    carry: int
    write: Node
    place: Shape  # Of the write.
    reads: dict[Node, int]  # How many trips ago each was written.


def _recurrences(loop: Node) -> list[_Recurrence]:
    body, found = loop.blocks[0], []
    index, carries = body.inputs[0], body.inputs[1:]
    local = {*carries, *(x for node in body.nodes for x in node.outputs)}
    for k, carry in enumerate(carries if not loop.params["reverse"] else ()):
        write = body.results[k].made_by(ops.UPDATE)
        if not write or write.inputs[0] is not carry or write.inputs[1].shape:
            continue
        place = place_of(write)
        moves = [sizes.split(start, index)[0] for start in place]
        if write.params["how"] != "set" or not local.isdisjoint(values_in((*place, *carry.shape))):
            continue
        if sizes.static(moves) is None or index in values_in(
            sizes.split(n, index)[1] for n in place
        ):
            continue
        earlier = {
            tuple(start - move * ago for start, move in zip(place, moves)): ago
            for ago in range(_FARTHEST, 0, -1)
        }
        views = (n for n in body.nodes if n.op is ops.VIEW and n.inputs[0] is carry)
        reads = {
            n: earlier[place_of(n)] for n in views if not n.output.shape and place_of(n) in earlier
        }
        if reads:
            found.append(_Recurrence(k, write, place, reads))
    return found


class _Forwarder(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.registers: dict[Node, Value] = {}
        self.checks: set[Node | None] = set()

    def node(self, node: Node) -> Sequence[Value]:
        if node in self.registers:
            return [self.registers[node]]
        if node in self.checks:  # The access that needed it has gone, but it must still fail.
            return emit(ops.CHECK, *map(self, node.inputs), **node.params)
        found = _recurrences(node) if node.op is ops.LOOP else []
        if not found or ops.varying_sizes(node.blocks[0]):
            return super().node(node)
        body, init = node.blocks[0], [self(x) for x in node.inputs]
        kept = [(r, ago) for r in found for ago in range(1, max(r.reads.values()) + 1)]
        for recurrence, ago in kept:
            place = [sizes.substitute(n, {body.inputs[0]: -ago}) for n in recurrence.place]
            init.append(element_or_zero(init[recurrence.carry], self.shape(tuple(place))))
        own = len(node.inputs)

        def step(index: Size, state: list[Value]) -> list[Value]:
            following = []
            for k, (recurrence, ago) in enumerate(kept, start=own):
                reads = [read for read, distance in recurrence.reads.items() if distance == ago]
                self.registers |= dict.fromkeys(reads, state[k])
                self.checks.update(x.made_by(ops.REQUIRE) for read in reads for x in tokens(read))
            results = self.inline(body, [ops.size_value(index), *state[:own]])
            for k, (recurrence, ago) in enumerate(kept, start=own):
                following.append(self(recurrence.write.inputs[1]) if ago == 1 else state[k - 1])
            return [*results[:own], *following, *results[own:]]

        options = {name: node.params[name] for name in ("exits", "hints")}
        outputs = ops.loop(self.size(node.params["count"]), init, step, **options)
        return outputs[:own] + outputs[len(init) :]


def forward_stores(graph: Block) -> Block:
    if not any(node.op is ops.LOOP and _recurrences(node) for node in graph.walk()):
        return graph
    return _Forwarder().graph(graph)
