"""Moving work out of a reverse loop: what every trip adds to an array is added once, afterwards.

A product for each trip becomes one product of the stacked operands. That is how the gradient of a
weight, and that of an input which only a weight multiplies, leave the loop.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from typing import TypeAlias

from treadle.graph import ops, sizes
from treadle.graph.ir import Block, Node, Value
from treadle.graph.sizes import Size
from treadle.transforms.editing import defined_in, mentions
from treadle.transforms.products import product, product_under
from treadle.transforms.windows import on_each_row, over_trips, shows_all

# Builds a value for all trips at once, given the loop's stacked outputs.
Later: TypeAlias = Callable[[Sequence[Value]], Value]


def is_worth_stacking(x: Value, local: Container[Value]) -> bool:
    """Whether `x` is a product whose operands are less to store than it is to add up."""
    node = product_under(x)
    if node is None or mentions(node.inputs[0].shape, local):
        return False
    known = sizes.static([*node.inputs[0].shape[-2:], node.output.shape[-1]])
    return known is None or known[1] * (known[0] + known[2]) < known[0] * known[2]


class Stacker:
    """Chooses the outputs to stack, for the body under construction."""

    def __init__(self, body: Block, count: Size, carried: Iterable[Value]) -> None:
        self.index, self.count, self.local = body.inputs[0], count, defined_in(body)
        self.outputs: dict[Value, int] = {}
        self.staying = set(carried)  # What the loop computes in any case.
        for node in reversed(body.nodes):
            if not self.staying.isdisjoint(node.outputs):
                self.staying.update(node.reads())

    def stack(self, x: Value, summed: bool = False) -> Later:
        """`x` for each trip. If it is to be `summed`, a product is left for `summed` to find."""
        base, window = ops.unview(x)
        if base not in self.local:
            if (whole := over_trips(window, self.index, self.count, self.local)) is not None:
                return lambda _: ops.view(base, whole)
        elif base is not x:
            if not mentions([*window.sizes(), *base.shape], self.local) and shows_all(
                window, base.shape
            ):
                inner = self.stack(base, summed)
                return lambda ys: ops.view(inner(ys), on_each_row(window, self.count))
        elif (node := x.made_by(ops.MATMUL)) and (summed or self.is_batchable(node)):
            a, b = map(self.stack, node.inputs)
            return lambda ys: (ops.matmul if summed else product)(a(ys), b(ys))
        position = self.outputs.setdefault(x, len(self.outputs))
        return lambda ys: ys[position]

    def is_batchable(self, node: Node) -> bool:
        shared = any(x not in self.local or self.is_invariant_view(x) for x in node.inputs)
        is_even = not mentions(node.inputs[0].shape, self.local)
        return shared and is_even and node.output not in self.staying

    def is_invariant_view(self, x: Value) -> bool:
        node = x.made_by(ops.VIEW)
        return node is not None and self.local.isdisjoint(node.reads())
