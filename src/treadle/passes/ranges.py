"""Finding what must hold, before some loops start, for the checks inside them to pass.

A comparison of sizes is a *gap* that must not be negative. If a gap is affine in a loop's index, it
is least on the first trip or the last, so the index can be taken out. That is sound only while
nothing wraps around, so every factor of a gap also gets a limit.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import NamedTuple

from treadle.graph import ops, sizes
from treadle.graph.analysis import index_behind
from treadle.graph.dtypes import BOOL, INT64
from treadle.graph.ir import Block, Node, Primitive, Value, values_in
from treadle.graph.sizes import Atom, Expr, Size

_TERM_BITS, _MOST_TERMS = 58, 8  # A difference of two sums of such terms fits a word.
_LEAST_BITS = 16  # A limit below this would too often be passed.
FITS: dict[Primitive, Callable[[Size, Size], Size]] = {
    ops.add_fits: operator.add,
    ops.sub_fits: operator.sub,
    ops.mul_fits: operator.mul,
}

Comparison = tuple[Size, Size]  # The first is at most the second.


class Gap(NamedTuple):
    """`size` is not negative, unless one of some loops has no trip."""

    size: Size
    counts: tuple[Size, ...] = ()


def both(condition: Value) -> Sequence[Value]:
    """The operands of `a & b`, or of an `a and b` that needs no branch."""
    if choice := condition.made_by(ops.select):
        first, second, otherwise = choice.inputs
        return (first, second) if otherwise is first or ops.uniform(otherwise) is False else ()
    return found.inputs if (found := condition.made_by(ops.bit_and)) else ()


def counters(loop: Node) -> dict[Value, Size]:
    """The carries that move by the same step on every trip, in terms of the index."""
    body, found = loop.blocks[0], {}
    index, *carries = body.inputs
    local = {*body.inputs, *(x for node in body.nodes for x in node.outputs)}
    for first, carry, result in zip(loop.inputs, carries, body.results):
        if carry.dtype == INT64 and not carry.shape and not loop.params["reverse"]:
            step = ops.as_size(result) - carry.expr
            if (node := result.node) and node.op in (ops.add, ops.sub) and node.inputs[0] is carry:
                step = ops.as_size(node.inputs[1]) * (1 if node.op is ops.add else -1)
            if local.isdisjoint(values_in([step])):
                found[carry] = ops.as_size(first) + step * index.expr
    return found


def _terms(size: Size) -> Sequence[tuple[tuple[Atom, ...], int]]:
    return size.terms if isinstance(size, Expr) else (((), size),)


class Ranges:
    """What decides the checks of a block. Its gaps are over outer values, and perhaps `index`."""

    def __init__(self, block: Block, index: Value | None = None) -> None:
        self.index = index
        self.local = {x for node in block.walk() for x in node.outputs}
        self.local.update(x for node in block.walk() for b in node.blocks for x in b.inputs)
        self.known: dict[Value, Size] = {}  # Local integers, in terms of the indices.
        self.counts: dict[Value, Size] = {}  # Of the inner loops that are open, by index.
        self.gaps: dict[Gap, None] = {}
        self.limits: dict[Atom, int] = {}  # Of magnitudes.
        self.flags: dict[Value, None] = {}  # Conditions from outside that must be true.
        self.decided: dict[Node, Value | None] = {}  # By a value, or None for a check.

    def affine(self, size: Size) -> Size | None:
        """A size in terms of outer values and the indices, if each index is only a plain factor."""
        size = sizes.substitute(size, self.known)
        for symbol in dict.fromkeys(values_in([size])):
            if symbol is self.index or symbol in self.counts:
                if symbol in values_in(sizes.split(size, symbol)):
                    return None
            elif symbol in self.local:
                return None
        return size

    def size(self, value: Value) -> Size | None:
        is_size = value.dtype == INT64 and not value.shape
        return self.affine(ops.as_size(value)) if is_size else None

    def parts(self, condition: Value) -> list[Comparison | Value] | None:
        """What must all hold for a condition to."""
        node = condition.node
        if operands := both(condition):
            left, right = map(self.parts, operands)
            if left is not None and right is not None:
                return left + right
        if node is None or condition not in self.local:
            return None if condition in self.local else [condition]
        if node.op not in (ops.lt, ops.le, *FITS):
            return None
        a, b = map(self.size, node.inputs)
        if a is None or b is None:
            return None
        if node.op in FITS:  # The limits on the factors see to it.
            result = self.affine(FITS[node.op](a, b))
            return None if result is None else [(x, x) for x in (a, b, result)]
        return [(a + (node.op is ops.lt), b)]

    def rely_on(self, parts: Sequence[Comparison | Value] | None) -> bool:
        """Add some parts of a condition to what must hold, if they all can be."""
        if parts is None:
            return False
        gaps: list[Gap] = []
        limits = dict(self.limits)
        if not all(self._add(*x, (), gaps, limits) for x in parts if not isinstance(x, Value)):
            return False
        self.gaps.update(dict.fromkeys(gaps))
        self.flags.update((x, None) for x in parts if isinstance(x, Value))
        self.limits = limits
        return True

    def _add(
        self,
        low: Size,
        high: Size,
        counts: tuple[Size, ...],
        gaps: list[Gap],
        limits: dict[Atom, int],
    ) -> bool:
        """Take the inner loops' indices out of a comparison, the innermost first."""
        if max(len(_terms(low)), len(_terms(high))) > _MOST_TERMS:
            return False
        for atoms, coefficient in (*_terms(low), *_terms(high)):
            bits = (_TERM_BITS - (abs(coefficient) - 1).bit_length()) // max(len(atoms), 1)
            if bits < (_LEAST_BITS if atoms else 0):
                return False
            for atom in atoms:
                if 2**bits < limits.get(atom, 2**63):
                    limits[atom] = 2**bits
                    count = self.counts.get(atom) if isinstance(atom, Value) else None
                    if count is not None and not self._add(count, 2**bits, (), gaps, limits):
                        return False
        gap = high - low
        used = values_in([gap])
        index = next((x for x in reversed(self.counts) if x in used), None)
        if index is None:
            gaps.append(Gap(gap, counts))
            return self.affine(gap) is not None
        (slope, rest), count = sizes.split(gap, index), self.counts[index]
        if {self.index, *self.counts}.isdisjoint(values_in([count])):
            counts = (*counts, count)
        return index not in values_in([slope, rest]) and all(
            self._add(0, rest + slope * trip, counts, gaps, limits) for trip in ends(slope, count)
        )

    def magnitudes(self) -> Iterator[Size]:
        """The gaps that keep each outer factor within its limit."""
        for atom, limit in self.limits.items():
            if atom is not self.index and atom not in self.local:
                factor = Expr((((atom,), 1),))
                yield from (limit - factor, limit + factor)

    def visit(self, block: Block) -> None:
        for node in block.nodes:
            if node.op in (ops.CHECK, ops.REQUIRE):
                self._check(node)
            elif node.op is ops.LOOP:
                self._loop(node)
            elif node.op is ops.COND:
                self.branch(node)
            else:
                self.other(node)

    def branch(self, node: Node) -> None:
        for arm in node.blocks:
            self.visit(arm)

    def other(self, node: Node) -> None:
        if node.op in (ops.add, ops.sub, ops.mul):
            a, b = map(self.size, node.inputs)
            if a is not None and b is not None:
                self.known[node.output] = getattr(operator, node.op.name)(a, b)

    def _check(self, check: Node) -> None:
        found = index_behind(check.inputs[0])
        size = self.size(found.given) if found and found.position in self.local else None
        if found and found.position.node and size is not None and self.rely_on([(0, size)]):
            self.known[found.position], self.decided[found.position.node] = size, found.given
        if self.rely_on(self.parts(check.inputs[0])):
            self.known[check.output], self.decided[check] = 0, None

    def note_counters(self, loop: Node) -> None:
        index, *carries = loop.blocks[0].inputs
        for carry, formula in counters(loop).items():
            if (size := self.affine(formula)) is not None and self.rely_on([(size, size)]):
                self.known[carry] = size
                final = self.affine(sizes.substitute(size, {index: loop.params["count"]}))
                if final is not None and not loop.params["exits"]:
                    self.known[loop.outputs[carries.index(carry)]] = final

    def _loop(self, loop: Node) -> None:
        body, count = loop.blocks[0], loop.params["count"]
        index = body.inputs[0]
        if count != ops.FOREVER and (known := self.affine(sizes.unclamped(count))) is not None:
            self.counts[index] = known
            self.note_counters(loop)
        self.visit(body)
        self.counts.pop(index, None)


def none_negative(gaps: Iterable[Size]) -> Value:
    """One test of the signs of all. The oldest come first, so that their part can be hoisted."""
    least: dict[Size, int] = {}
    for gap in gaps:
        constant = sum(c for atoms, c in _terms(gap) if not atoms)
        least[gap - constant] = min(constant, least.get(gap - constant, constant))
    needed = [n + c for n, c in least.items() if not sizes.at_least(n + c, 0)]
    bits = ops.size_value(0)
    for k, gap in enumerate(sorted(needed, key=lambda n: [x.key for x in values_in([n])[:1]])):
        bits = ops.bit_or(bits, ops.size_value(gap)) if k else ops.size_value(gap)
    return ops.le(0, bits)


def ends(slope: Size, count: Size, first: Size = 0) -> list[Size]:
    """The trips on which a gap with this slope may be least."""
    if sizes.at_least(slope, 0):
        return [first]
    return [count - 1] if sizes.at_least(0, slope) else [first, count - 1]


class _EveryPath(Ranges):
    """Knows in each arm of a branch what its test has shown."""

    def __init__(self, graph: Block) -> None:
        super().__init__(graph)
        self.shown: list[Size] = []

    def branch(self, node: Node) -> None:
        test, gaps = node.inputs[0].node, [list[Size](), list[Size]()]
        if test is not None and test.op in (ops.lt, ops.le):
            a, b = map(self.size, test.inputs)
            # The test means what it says only if neither side wraps around.
            if a is not None and b is not None and super().rely_on([(a, a), (b, b)]):
                gap = b - a - (test.op is ops.lt)
                gaps = [[-gap - 1], [gap]]
        shown, known = self.shown, self.known
        for k, arm in enumerate(node.blocks):
            self.shown, self.known = shown + gaps[k > 0], dict(known)
            self.visit(arm)
        self.shown, self.known = shown, known

    def rely_on(self, parts: Sequence[Comparison | Value] | None) -> bool:
        def is_shown(part: Comparison | Value) -> bool:
            return not isinstance(part, Value) and part[1] - part[0] in self.shown

        return parts is not None and super().rely_on([x for x in parts if not is_shown(x)])


def safe_gaps(graph: Block, ignored: Container[Node] = ()) -> list[Gap] | None:
    """Gaps over a graph's inputs. If they hold, in exact arithmetic, nothing in it can fail."""
    found = _EveryPath(graph)
    found.visit(graph)
    failing = (node for node in graph.walk() if node.effect and not node.blocks)
    if found.flags or any(node not in found.decided and node not in ignored for node in failing):
        return None
    return [*found.gaps, *map(Gap, found.magnitudes())]


def conjuncts(condition: Value) -> list[Value]:
    """What must all be true for a condition to be."""
    if operands := both(condition):
        return [part for x in operands for part in conjuncts(x)]
    if (branch := condition.made_by(ops.COND)) and branch.inputs[0].dtype == BOOL:
        otherwise, then = (b.results[branch.outputs.index(condition)] for b in branch.blocks)
        if otherwise is branch.inputs[0] or ops.uniform(otherwise) is False:
            return conjuncts(branch.inputs[0]) + conjuncts(then)
    return [condition]
