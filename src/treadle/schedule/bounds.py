"""Taking the bounds checks out of a loop over single elements.

A comparison of sizes that are affine in the loop's index holds on every trip if it holds on the
first and the last. If all such do, and no such index counts from the end, a copy of the loop runs
without them. If not, the loop runs as it was written, and fails where it should.
"""

from __future__ import annotations

from collections.abc import Sequence

from treadle.graph import ops, sizes
from treadle.graph.dtypes import INT64
from treadle.graph.ir import Block, Node, Value
from treadle.graph.rewrite import Rewriter
from treadle.graph.sizes import Size
from treadle.schedule.checks import index_behind
from treadle.schedule.slicing import is_affine

_MOST_NODES = 600
_MOST_TRIPS, _LONGEST_STEP = 2**40, 2**22  # Within these, no index wraps around on the way.

Comparison = tuple[ops.Elementwise, Size, Size]


class _Assumptions:
    """What a loop's copy takes for granted, and the values that this decides."""

    def __init__(self, body: Block) -> None:
        self.index = body.inputs[0]
        self.local = {*body.inputs[1:], *(x for node in body.walk() for x in node.outputs)}
        self.known: dict[Value, Size] = {}  # Local integers, in terms of the index.
        self.positional: set[Value] = set()  # Conditions on nothing but the index.
        self.comparisons: dict[Comparison, None] = {}
        self.flags: dict[Value, None] = {}  # Conditions that are the same on every trip.
        self.decided: dict[Node, Value | None] = {}  # By an operand, or None for a check.
        self._visit(body)

    def _size(self, value: Value) -> Size | None:
        if value.dtype != INT64 or value.shape:
            return None
        size = sizes.substitute(ops.as_size(value), self.known)
        return size if is_affine([size], self.index, self.local) else None

    def _parts(self, condition: Value) -> list[Comparison | Value] | None:
        """What must all hold for a condition to, if the first and last trips settle each."""
        node = condition.node
        if node is not None and node.op is ops.bit_and:
            left, right = map(self._parts, node.inputs)
            if left is not None and right is not None:
                return left + right
        if node is not None and node.op in (ops.lt, ops.le) and condition in self.local:
            a, b = map(self._size, node.inputs)
            return (
                None
                if a is None or b is None
                else [(ops.lt if node.op is ops.lt else ops.le, a, b)]
            )
        return None if condition in self.local else [condition]

    def _visit(self, block: Block) -> None:
        for node in block.nodes:
            if node.op in (ops.CHECK, ops.REQUIRE):
                self._assume(node)
            elif node.op is ops.COND:
                # A test of the index is likely there to keep an access in bounds.
                for branch in node.blocks if node.inputs[0] not in self.positional else ():
                    self._visit(branch)
            elif node.op.elementwise and not node.output.shape:
                operands = [self._size(x) for x in node.inputs]
                pairs = zip(node.inputs, operands)
                if all(n is not None or x in self.positional for x, n in pairs):
                    self.positional.add(node.output)
                a, b, *_ = *operands, None, None
                if node.op in (ops.add, ops.sub) and a is not None and b is not None:
                    self.known[node.output] = a + b if node.op is ops.add else a - b

    def _assume(self, check: Node) -> None:
        found = index_behind(check.inputs[0])
        size = self._size(found.given) if found and found.position in self.local else None
        if found is not None and found.position.node is not None and size is not None:
            self.known[found.position], self.decided[found.position.node] = size, found.given
            self.comparisons[ops.le, 0, size] = None
        if (parts := self._parts(check.inputs[0])) is not None:
            self.known[check.output], self.decided[check] = 0, None
            self.flags.update((x, None) for x in parts if isinstance(x, Value))
            self.comparisons.update((x, None) for x in parts if not isinstance(x, Value))

    def hold(self, outer: Rewriter, count: Size) -> Value:
        tests = [(ops.lt, 0, count), (ops.le, count, _MOST_TRIPS)]
        for op, *sides in self.comparisons:
            (a, first), (b, second) = (
                map(outer.size, sizes.split(side, self.index)) for side in sides
            )
            tests += [(op, a * trip + first, b * trip + second) for trip in (0, count - 1)]
            tests += [(ops.le, n, _LONGEST_STEP) for n in (a, -a, b, -b)]
        holds = ops.constant(True)
        for op, low, high in dict.fromkeys(tests):
            holds = ops.bit_and(holds, op(ops.size_value(low), ops.size_value(high)))
        for flag in self.flags:
            holds = ops.bit_and(holds, outer(flag))
        return holds


def _assumptions(node: Node) -> _Assumptions | None:
    if node.op is not ops.LOOP or sizes.at_least(3, count := node.params["count"]):
        return None
    inner = list(node.blocks[0].walk())
    if sizes.at_least(count, _MOST_TRIPS) or len(inner) > _MOST_NODES:
        return None
    for each in inner:
        arrays = each.inputs[1:] if each.op in (ops.UPDATE, ops.COND) else each.outputs
        if each.op is ops.LOOP or any(x.shape for x in arrays):
            return None
    found = _Assumptions(node.blocks[0])
    return found if found.decided else None


class _Unchecker(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.decided: dict[Node, Value | None] = {}

    def node(self, node: Node) -> Sequence[Value]:
        if node in self.decided:
            operand = self.decided[node]
            return [ops.size_value(0) if operand is None else self(operand)]
        if (found := _assumptions(node)) is None:
            return super().node(node)

        def copy(decided: dict[Node, Value | None]) -> Sequence[Value]:
            self.decided = decided
            return Rewriter.node(self, node)

        holds = found.hold(self, self.size(node.params["count"]))
        return ops.cond(holds, [lambda: copy({}), lambda: copy(found.decided)])


def hoist_checks(graph: Block) -> Block:
    return _Unchecker().graph(graph) if any(map(_assumptions, graph.walk())) else graph
