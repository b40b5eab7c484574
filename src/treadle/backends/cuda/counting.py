"""Counting a `while`'s trips before running it, where it keeps something from each.

A kernel cannot allocate, so otherwise the host would launch every trip of a loop that appends to a
list, or whose gradient is taken. This does the work twice, in two launches.
"""

from __future__ import annotations

from collections.abc import Sequence

from treadle.backends.cuda import extents
from treadle.backends.cuda.passes import NeedsHost, avoidable, is_for_host
from treadle.graph import ops
from treadle.graph.build import constant
from treadle.graph.dtypes import BOOL
from treadle.graph.ir import Block, Effect, Node, Value
from treadle.graph.rewrite import Rewriter
from treadle.graph.sizes import Size
from treadle.lower.context import Note


class _Outside:
    """The symbols that have their values before a loop starts."""

    def __init__(self, body: Block) -> None:
        inner = [body, *(block for node in body.walk() for block in node.blocks)]
        self._inside = {x for block in inner for x in block.inputs}
        self._inside |= {x for node in body.walk() for x in node.outputs}

    def __contains__(self, symbol: object) -> bool:
        return symbol not in self._inside


def _is_worth_counting(node: Node) -> bool:
    """Whether only its stacked outputs keep a loop out of a kernel."""
    if node.op is not ops.LOOP or not node.params["exits"] or not ops.loop_outputs(node)[1]:
        return False
    body = node.blocks[0]
    if ops.varying_sizes(body) or set(filter(is_for_host, body.walk())) - avoidable(body):
        return False
    known = _Outside(body)
    return not any(extents.why_not_in_kernel(inner, known) for inner in body.nodes)


class _Counter(Rewriter):
    def __init__(self, notes: list[Note]) -> None:
        super().__init__()
        self.notes = notes

    def node(self, node: Node) -> Sequence[Value]:
        if not _is_worth_counting(node):
            return super().node(node)
        self.notes.append(Note("the loop at {} runs twice, first to count its trips", node.source))
        body, init = node.blocks[0], list(map(self, node.inputs))
        most, hints = self.size(node.params["count"]), node.params["hints"]

        def trip(index: Size, carries: list[Value]) -> list[Value]:
            return self.inline(body, [ops.size_value(index), *carries])

        # The runs may add in different orders. If they end differently, the host takes over.
        def checked(index: Size, carries: list[Value]) -> list[Value]:
            ops.check(carries[0], ops.Failure(NeedsHost, None))
            return trip(index, [constant(True, BOOL), *carries[1:]])

        def counting(index: Size, carries: list[Value]) -> list[Value]:
            return trip(index, carries)[: len(init)]

        goes_on, *_, trips = ops.loop(most, init, counting, exits=True, hints=hints)
        outputs = ops.loop(ops.as_size(trips), init, checked, hints=hints)
        ops.check(ops.eq(outputs[0], goes_on), ops.Failure(NeedsHost, None))
        return [*outputs, trips]


def count_first(graph: Block, notes: list[Note]) -> Block:
    """Only for a program that can be started again."""
    calls = any(node.effect is Effect.CALLS for node in graph.nodes)
    has_any = not calls and any(map(_is_worth_counting, graph.walk()))
    return _Counter(notes).graph(graph) if has_any else graph
