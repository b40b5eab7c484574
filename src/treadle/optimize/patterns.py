"""Rules, and the patterns that say where they apply.

A pattern is written `(add (matmul a b) p:(matmul|mul a c))`. A name stands for any value, and for
equal values if it is repeated. `p:` names the value that a sub-pattern matched, whose `node` is
the matching node. Operands left off the end match anything, and so does `_`. The operands of
`add` and `mul` match in either order. Parameters, such as windows, are for the rule to test.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from treadle.graph import ops
from treadle.graph.ir import PRIMITIVES, Primitive, Value
from treadle.optimize.egraph import EGraph, ENode

Bound: TypeAlias = dict[str, Value]
# The value that the match equals, or several pairs of equal values, or None if it does not apply.
Outcome: TypeAlias = Value | list[tuple[Value, Value]] | None

ELEMENTWISE = tuple(op for op in PRIMITIVES.values() if op.elementwise and op is not ops.copy)


@dataclass(frozen=True)
class Pattern:
    name: str | None = None
    ops: tuple[Primitive, ...] = ()  # A variable has none.
    operands: tuple[Pattern, ...] = ()

    @property
    def depth(self) -> int:
        return 1 + max((x.depth for x in self.operands), default=0) if self.ops else 0


def parse(text: str) -> Pattern:
    tokens = re.findall(r"\w+:\(|[()]|[\w|]+", text)[::-1]

    def term() -> Pattern:
        token = tokens.pop()
        if not token.endswith("("):
            return Pattern(None if token == "_" else token)
        names, operands = tokens.pop(), []
        while tokens[-1] != ")":
            operands.append(term())
        tokens.pop()
        heads = (
            ELEMENTWISE if names == "elementwise" else map(PRIMITIVES.__getitem__, names.split("|"))
        )
        return Pattern(token[:-2] or None, tuple(heads), tuple(operands))

    return term()


def matches(graph: EGraph, pattern: Pattern, member: ENode, bound: Bound) -> Iterator[Bound]:
    """Each way in which an e-node matches, given the names that are bound already."""
    node = member.node
    if node is None or member.subsumed or node.op not in pattern.ops:
        return
    if pattern.name is not None:
        bound = {**bound, pattern.name: member.value}
    yield from _operands(graph, pattern.operands, node.inputs, bound)
    if node.op in (ops.add, ops.mul) and pattern.operands and node.inputs[0] is not node.inputs[1]:
        yield from _operands(graph, pattern.operands, node.inputs[::-1], bound)


def _operands(
    graph: EGraph, patterns: Sequence[Pattern], values: Sequence[Value], bound: Bound
) -> Iterator[Bound]:
    if not patterns:
        yield bound
        return
    pattern, eclass = patterns[0], graph.find(values[0])
    if pattern.ops:
        for member in eclass.members:
            for inner in matches(graph, pattern, member, bound):
                yield from _operands(graph, patterns[1:], values[1:], inner)
        return
    if pattern.name is not None:
        if pattern.name not in bound:
            bound = {**bound, pattern.name: eclass.constant or values[0]}
        elif graph.find(bound[pattern.name]) is not eclass:
            return
    yield from _operands(graph, patterns[1:], values[1:], bound)


@dataclass(frozen=True, eq=False)
class Rule:
    """`build(region, root, **names)` tests the rule's conditions and makes its outcome."""

    name: str
    pattern: Pattern
    build: Callable[..., Outcome]
    exact: bool = True  # It changes no rounding.
    simplifies: bool = False  # The outcome is never worse, so it takes the place of the match.
    late: bool = False  # It looks deeper than its pattern, so it waits until the others are done.
    guarded: bool = False  # It may overflow or underflow where the match does not: see `guards`.
    fast: bool = False  # It changes elementwise results, so it needs `fast_math`.


def rule(name: str, pattern: str, **traits: bool) -> Callable[[Callable[..., Outcome]], Rule]:
    return lambda build: Rule(name, parse(pattern), build, **traits)
