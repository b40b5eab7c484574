"""Finding the checks in loops that cannot fail, given the tests that are passed on the way to them.

In `while j >= 0 and x[j] > y`, or after `if k >= len(x): break`, the program has checked its index
itself. What holds of a loop's carries is guessed, and kept if each trip hands it on to the next.

The machine wraps sizes around, so one counts as a number only where it is known to fit in a word.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from treadle.graph import ops, sizes
from treadle.graph.analysis import index_behind
from treadle.graph.dtypes import BOOL, INT64
from treadle.graph.ir import Block, Node, Value, values_in
from treadle.graph.sizes import Atom, Compound, Expr, Size
from treadle.passes.ranges import FITS, conjuncts

Span = tuple[int, int]

_WORD: Span = -(2**63), 2**63 - 1
_MOST = 2**52  # No axis is longer, and no `while` lives for more trips.
_STEP = 512  # The most by which a counter moves in a trip.
_MOST_NODES = 600
_MOST_FACTS = 16
_DEEPEST = 6  # Choices within choices.


def _fits(span: Span | None) -> bool:
    return span is not None and _WORD[0] <= span[0] and span[1] <= _WORD[1]


def _hull(spans: list[Span | None]) -> Span:
    lows, highs = zip(*(span or _WORD for span in spans))
    return min(lows), max(highs)


def _is_word(x: Value) -> bool:
    return x.dtype == INT64 and not x.shape


def _options(x: Value) -> list[tuple[Value, bool, Value]]:
    """If a value is chosen: the test, its answer, and what it then is."""
    if choice := x.made_by(ops.select):
        test, yes, no = choice.inputs
        return [(test, False, no), (test, True, yes)]
    if (branch := x.made_by(ops.COND)) and branch.inputs[0].dtype == BOOL:
        test, k = branch.inputs[0], branch.outputs.index(x)
        return [(test, bool(side), arm.results[k]) for side, arm in enumerate(branch.blocks)]
    return []


@dataclass(eq=False, repr=False)
class _Facts:
    """What is known at one place in the program."""

    limits: dict[Atom, Span]
    gaps: tuple[Expr, ...] = ()  # None is negative.
    _spans: dict[Atom, Span | None] = field(init=False, default_factory=dict)

    def span(self, size: Size) -> Span | None:
        """The least and the most that it can be, unless a part that is clamped or divided wraps."""
        if isinstance(size, int):
            return size, size
        low = high = 0
        for atoms, coefficient in size.terms:
            least = most = coefficient
            for atom in atoms:
                if atom not in self._spans:
                    self._spans[atom] = None  # For bounds that lead back to it.
                    self._spans[atom] = self._atom_span(atom)
                if (own := self._spans[atom]) is None:
                    return None
                ends = least * own[0], least * own[1], most * own[0], most * own[1]
                least, most = min(ends), max(ends)
            low, high = low + least, high + most
        return low, high

    def _atom_span(self, atom: Atom) -> Span | None:
        if isinstance(atom, Compound):
            span, divisor = self.span(atom.operand), atom.divisor
            if span is None or not _fits(span) or isinstance(divisor, Expr):
                return None
            low, high = (max(n, 0) if divisor is None else n // divisor for n in span)
            return low, high
        assert isinstance(atom, Value)
        low, high = self.limits.get(atom, _WORD)
        if atom.low is not None and (span := self.span(atom.low)):
            low = max(low, span[0])
        if atom.high is not None and (span := self.span(atom.high)):
            high = min(high, span[1])
        return low, high

    def exact(self, x: Value, depth: int = _DEEPEST) -> Size:
        """A value as a formula, if that does not wrap, and else as a symbol."""
        size = ops.as_size(x)
        if depth and x.node is not None and x.node.op in (ops.add, ops.sub):
            a, b = (self.exact(y, depth - 1) for y in x.node.inputs)
            size = getattr(operator, x.node.op.name)(a, b)
        return size if _fits(self.span(size)) else x.expr

    def with_gap(self, gap: Size) -> _Facts:
        span = self.span(gap)
        if isinstance(gap, int) or span is None or span[0] >= 0:
            return self
        limits = dict(self.limits)
        for atoms, coefficient in gap.terms:
            if len(atoms) == 1 and isinstance(x := atoms[0], Value) and (own := self._spans[x]):
                room = span[1] // abs(coefficient)  # How far it can be from its better end.
                low, high = own
                ends = (high - room, high) if coefficient > 0 else (low, low + room)
                limits[x] = max(low, ends[0]), min(high, ends[1])
        return _Facts(limits, (gap, *self.gaps[:_MOST_FACTS]))

    def given(self, test: Value, truth: bool = True) -> _Facts:
        facts = self
        for part in conjuncts(test) if truth else [test]:
            if opposite := part.made_by(ops.invert):
                facts = facts.given(opposite.inputs[0], not truth)
            elif (node := part.node) and node.op in (ops.lt, ops.le) and _is_word(node.inputs[0]):
                a, b = map(facts.exact, node.inputs)
                gap = b - a - (node.op is ops.lt)
                facts = facts.with_gap(gap if truth else -1 - gap)
        return facts

    def shows(self, gap: Size, depth: int = _DEEPEST) -> bool:
        """Whether a gap is sure not to be negative."""
        span = self.span(gap)
        if span is None or span[0] >= 0 or span[1] < 0 or isinstance(gap, int):
            return span is not None and span[0] >= 0
        symbols = values_in([gap])
        related: list[Size] = [x for x in self.gaps if not set(x.symbols).isdisjoint(symbols)]
        for fact in (0, *related):
            low, high = self.span(rest := gap - fact) or (-1, -1)
            if low >= 0 or (high >= 0 and sizes.at_least(rest, 0)):
                return True
        chosen = max(symbols, key=lambda x: x.key)
        if not depth or not (options := _options(chosen)):
            return False
        cases = ((self.given(test, truth), x) for test, truth, x in options)
        return all(
            facts.shows(sizes.substitute(gap, {chosen: facts.exact(x)}), depth - 1)
            for facts, x in cases
        )

    def holds(self, test: Value) -> bool:
        node = test.node
        if node is None or not node.op.elementwise:
            return False
        if node.op in (ops.bit_and, ops.bit_or):
            return (all if node.op is ops.bit_and else any)(map(self.holds, node.inputs))
        if node.op not in (ops.lt, ops.le, ops.ne, *FITS) or not _is_word(node.inputs[0]):
            return False
        a, b = map(self.exact, node.inputs)
        if node.op in FITS:
            return _fits(self.span(FITS[node.op](a, b)))
        if node.op is ops.ne:
            return self.shows(a - b - 1) or self.shows(b - a - 1)
        return self.shows(b - a - (node.op is ops.lt))

    def after(self, node: Node) -> _Facts:
        """With the limits of a node's integers."""
        found: dict[Atom, Span] = {}
        for x in filter(_is_word, node.outputs):
            if node.op is ops.cast and (old := node.inputs[0].dtype).kind in "iu":
                count = 2 ** (8 * old.itemsize)
                if count < _MOST:
                    found[x] = (0, count - 1) if old.kind == "u" else (-count // 2, count // 2 - 1)
            elif options := _options(x):
                found[x] = _hull([self.span(self.exact(y)) for *_, y in options])
        return replace(self, limits=self.limits | found) if found else self


def _guesses(loop: Node, facts: _Facts) -> Iterator[Size]:
    """Gaps over a loop's index and carries, that may hold at the start of every trip."""
    body = loop.blocks[0]
    index, *carries = body.inputs
    earlier: dict[Value, Size] = {}  # What a trip hands on, in terms of the next one's carries.
    for first, carry, result in zip(loop.inputs, carries, body.results):
        if _is_word(carry):
            moved = carry.expr - facts.exact(first)
            yield from (carry.expr, -moved)
            if not loop.params["reverse"]:
                yield from (_STEP * index.expr - moved, _STEP * index.expr + moved)
            size = ops.as_size(result)
            for x in values_in([size])[:1]:
                if isinstance(step := size - x.expr, int):
                    earlier[x] = carry.expr - step
    local = {index, *carries, *(x for node in body.walk() for x in node.outputs)}
    for test in (x.node for x in conjuncts(body.results[0])) if loop.params["exits"] else ():
        if test is not None and test.op in (ops.lt, ops.le) and _is_word(test.inputs[0]):
            a, b = map(ops.as_size, test.inputs)
            if all(x in earlier or x not in local for x in values_in([a, b])):
                yield sizes.substitute(b - a - (test.op is ops.lt), earlier)


class _Prover:
    def __init__(self) -> None:
        self.proved: dict[Node, bool] = {}
        self.wrong: set[tuple[Node, Size]] = set()  # Guesses, which are not tried again.

    def visit(self, block: Block, facts: _Facts) -> _Facts:
        """Returns what is known at the end."""
        for node in block.nodes:
            if node.op in (ops.CHECK, ops.REQUIRE):
                facts = self._check(node, facts)
            elif node.op is ops.LOOP:
                self.loop(node, facts)
            elif node.op is ops.COND:
                facts = self._branch(node, facts)
            elif node.op in (ops.select, ops.cast):
                facts = facts.after(node)
        return facts

    def _branch(self, branch: Node, facts: _Facts) -> _Facts:
        test, arms = branch.inputs[0], branch.blocks
        ends = [
            self.visit(arm, facts.given(test, side > 0) if test.dtype == BOOL else facts)
            for side, arm in enumerate(arms)
        ]
        found: dict[Atom, Span] = {
            x: _hull([end.span(end.exact(arm.results[k])) for end, arm in zip(ends, arms)])
            for k, x in enumerate(branch.outputs)
            if _is_word(x)
        }
        return replace(facts, limits=facts.limits | found) if found else facts

    def _check(self, check: Node, facts: _Facts) -> _Facts:
        self.proved.pop(check, None)
        if (found := index_behind(check.inputs[0])) is None:
            if not facts.holds(check.inputs[0]):
                return facts.given(check.inputs[0])
            self.proved[check] = True
            return facts
        index, length = facts.exact(found.given), facts.exact(found.length)
        if not facts.shows(index):
            return facts.with_gap(length - 1 - index).with_gap(length + index)
        self.proved[check] = facts.shows(length - 1 - index)
        return facts if self.proved[check] else facts.with_gap(length - 1 - index)

    def loop(self, loop: Node, facts: _Facts) -> None:
        body, exits = loop.blocks[0], loop.params["exits"]
        if not loop.effect or not loop.params["hints"].unroll:
            return
        index, *carries = body.inputs
        if exits:
            facts = replace(facts, limits=facts.limits | {index: (0, _MOST)})

        def kept(guesses: list[Size], there: _Facts, trip: Size, state: list[Value]) -> list[Size]:
            there = there.given(state[0]) if exits and guesses else there
            values = {x: there.exact(y) for x, y in zip(carries, state) if _is_word(x)}
            for guess in guesses:
                if not there.shows(sizes.substitute(guess, values | {index: trip})):
                    self.wrong.add((loop, guess))
            return [guess for guess in guesses if (loop, guess) not in self.wrong]

        guesses = [x for x in dict.fromkeys(_guesses(loop, facts)) if (loop, x) not in self.wrong]
        guesses = kept(guesses, facts, 0, list(loop.inputs))
        while True:
            inner = facts
            for guess in guesses:
                inner = inner.with_gap(guess)
            left = kept(guesses, self.visit(body, inner), index.expr + 1, body.results)
            if len(left) == len(guesses):
                return
            guesses = left


def prove_checks(graph: Block) -> dict[Node, bool]:
    """True for each check that always holds, and False for one whose index is never negative.

    The proofs rest on the order of the nodes, so no pass may follow.
    """
    prover = _Prover()
    facts = _Facts({x: (0, _MOST) for x in graph.inputs if x.low == 0})

    def search(block: Block) -> None:
        for node in block.nodes:
            if node.op is ops.LOOP and sum(1 for _ in node.blocks[0].walk()) <= _MOST_NODES:
                prover.loop(node, facts)
            elif node.op in (ops.LOOP, ops.COND) and node.effect:
                for inner in node.blocks:
                    search(inner)

    search(graph)
    return prover.proved
