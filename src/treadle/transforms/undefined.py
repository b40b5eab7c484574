"""Raising an error where a derivative needs an element that has none.

A primitive marks such elements of its outputs, such as the vectors of a repeated eigenvalue. The
marks follow the elements through views, indexing and elementwise work, and are checked where the
elements are first mixed with others. So an element that is sliced or masked away raises nothing.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple, TypeAlias

from treadle.graph import formula as f
from treadle.graph import ops
from treadle.graph.build import at_source, building
from treadle.graph.dtypes import BOOL, is_inexact
from treadle.graph.formula import Term
from treadle.graph.ir import Block, Node, Primitive, Value
from treadle.graph.rewrite import Rewriter, prune
from treadle.transforms.custom import alike
from treadle.transforms.partials import UNLESS_ZERO
from treadle.transforms.rules import Tangents, jvp_rule, vjp_rule


class Mark(NamedTuple):
    """Which elements of a value have no derivative, and the error for using one."""

    mask: Value
    failure: ops.Failure


Marker: TypeAlias = Callable[..., Sequence[Mark | None]]

# `marker(inputs, outputs, **params)` gives a mark, or None, for each output.
MARKERS: dict[Primitive, Marker] = {}


def refuse(mark: Mark) -> None:
    ops.check(ops.invert(ops.reduce(mark.mask, "bit_or")), mark.failure)


# A result and its mask. The caller may have no use for the marked elements, which then shows in
# their cotangents.
MARKED_RESULT = Primitive(
    "marked_result", lambda x, mask, failure: alike(x), expand=lambda x, mask, failure: x
)


@jvp_rule(MARKED_RESULT)
def _forward(inputs: Sequence[Value], _: Any, tangents: Tangents, failure: ops.Failure) -> Tangents:
    refuse(Mark(inputs[1], failure))
    return tangents[:1]


@vjp_rule(MARKED_RESULT)
def _back(inputs: Sequence[Value], _: Any, cts: Sequence[Value], failure: ops.Failure) -> Tangents:
    refuse(Mark(ops.bit_and(inputs[1], ops.ne(cts[0], 0)), failure))
    return [cts[0], None]


def with_refusals(block: Block, active: Container[Value], count: int) -> Block:
    """A copy of a block that checks what the derivative of its first `count` results uses."""
    follower = _Follower(active)
    with building(follower.fresh(block.inputs)) as copy:
        follower.run(block.nodes)
        copy.results = [follower.result(x) for x in block.results[:count]]
        copy.results += map(follower, block.results[count:])
    return prune(copy)


class _Follower(Rewriter):
    def __init__(self, active: Container[Value]) -> None:
        super().__init__()
        self.active = active
        self.marks: dict[Value, Mark] = {}

    def use(self, values: Sequence[Value]) -> None:
        for x in values:
            if x in self.marks and x.node is not None:
                with at_source(x.node.source):
                    refuse(self.marks[x])

    def result(self, x: Value) -> Value:
        if x not in self.marks or x.node is None:
            return self(x)
        with at_source(x.node.source):
            mask, failure = self.marks[x]
            return ops.emit(MARKED_RESULT, self(x), mask, failure=failure)[0]

    def inline(self, block: Block, arguments: Sequence[Value] = ()) -> list[Value]:
        results = super().inline(block, arguments)
        self.use(block.results)
        return results

    def node(self, node: Node) -> Sequence[Value]:
        outputs = super().node(node)
        if not any(x in self.active for x in node.outputs):
            return outputs
        if marks := [self.marks[x] for x in node.inputs if x in self.marks]:
            if (mask := self.followed(node, outputs[0])) is None:
                self.use(node.inputs)
            else:
                self.marks[node.output] = Mark(mask, marks[0].failure)
        if node.op in MARKERS:
            found = MARKERS[node.op]([self(x) for x in node.inputs], outputs, **self.params(node))
            for x, mark in zip(node.outputs, found):
                if mark is not None and x in self.active:
                    self.use([x])
                    self.marks[x] = mark
        return outputs

    def mask(self, x: Value) -> Value:
        return self.marks[x].mask if x in self.marks else ops.full(self(x).shape, False, BOOL)

    def followed(self, node: Node, output: Value) -> Value | None:
        """The marked elements of the node's output, unless it mixes elements."""
        op = node.op
        moves = op in (ops.VIEW, ops.RESHAPE, ops.GATHER, ops.CONCAT, ops.select)
        if moves or (op in (ops.UPDATE, ops.SCATTER) and node.params["how"] == "set"):
            operands = (self.mask(x) if is_inexact(x.dtype) else self(x) for x in node.inputs)
            return ops.emit(op, *operands, **self.params(node))[0]
        if not op.elementwise:
            return None
        values, masks = ([Term(get(x)) for x in node.inputs] for get in (self, self.mask))
        if op in (ops.maximum, ops.minimum):
            masks = [mask & x.eq(Term(output)) for mask, x in zip(masks, values)]
        elif op is UNLESS_ZERO:
            masks[1] = masks[1] & values[0].ne(0)
        elif op is ops.mul:  # A constant factor of zero masks an element.
            for k, other in enumerate(node.inputs[::-1]):
                if other not in self.active:
                    masks[k] = f.where(Term(self(other)).eq(0), False, masks[k])
        return functools.reduce(ops.bit_or, (mask.value for mask in masks))
