"""The state of one tracing: what it knows about the arguments, and what it has assumed.

Every axis and every Python number among the arguments is a symbol with an example value. Where
Python needs a concrete answer about them, the trace takes the example's and records a guard; the
program is then used only for calls that pass its guards.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from treadle.errors import Source, TraceError, located, user_source
from treadle.graph import ops, sizes
from treadle.graph.build import building
from treadle.graph.dtypes import BOOL, INT64, Array
from treadle.graph.interpret import interpret
from treadle.graph.ir import Effect, Node, Value, values_in
from treadle.graph.rewrite import LateExpander, Rewriter, expand_composites, prune
from treadle.graph.sizes import Expr, Size

if TYPE_CHECKING:
    from treadle.tracing.outside.world import World


class Guard(NamedTuple):
    """`size` stands in this relation to zero."""

    size: Expr
    relation: Literal["==", "!=", ">="]
    source: Source | None


class Again(BaseException):
    """Tracing has learnt something that it needed earlier, and must start over."""


class Trace:
    world: World  # What is outside the function. Whoever starts a trace sets it.

    def __init__(self) -> None:
        self.examples: dict[Value, Any] = {}  # Of sizes, numbers, and the arrays from outside.
        self.guards: list[Guard] = []
        self.equal: dict[Value, Size] = {}  # What the guards have shown some symbols to be.
        self.pinned: dict[Value, Any] = {}  # Other inputs whose exact value Python has used.
        self.loop_lengths: set[Value] = set()  # These are never specialised.
        self.steady: set[Value] = set()  # Ints from outside that have not been seen to change.
        self.journals: list[Any] = []  # See `boxes.journal`.
        self.links: list[tuple[Any, Any]] = []  # The pairs of boxes that may be one array.
        self.hooks: dict[str, Any] = {}  # The `hooks=` of the compiled functions being inlined.
        self.alias_reads = 0  # How many reads have had to look for an array under another name.
        self.is_drafting = False  # Whether this trace of a loop's body is a draft: see `looping`.
        self.drafted_loops = 0  # How many inner loops the drafts have cut short.
        self.may_refuse_a_write = False  # The run may find that its target is a constant.
        self.unbound: list[tuple[Any, Any]] = []  # Boxes whose rows a list took, as they were then.
        self.swaps_bytes = False  # An array from outside has the other byte order.
        self.order_matters = False  # Whether the arguments' orders decide what a write reaches.
        self.packages: set[str] = set()  # Installed ones that are the user's own.
        self.statements: Any = None  # See `source.state.Context`.
        self.torch: Any = None  # See `treadle.torch._source.session`.
        self.fallbacks = 0  # See `source.branches.with_fallback`.
        self.is_wrong = False  # An earlier trace met an error of type or shape, as Python would.
        # Errors that were being handled when it, or a `try`, began. They caused none that follow.
        self.handling = [sys.exception()]
        self.asked: list[Size] = []  # The sizes whose examples have been looked at.

    def resolve(self, size: Size) -> Size:
        return sizes.substitute(size, self.equal)

    def example(self, size: Size) -> int | None:
        """The size in the call being traced, or None if it depends on data or on a loop's index."""
        size = self.resolve(size)
        if not all(symbol in self.examples for symbol in sizes.symbols_of([size])):
            return None
        self.asked.append(size)
        return int(sizes.fold(size, lambda symbol: int(self.examples[symbol])))

    def fix_steady(self, size: Size) -> Size:
        """A length with its steady ints as constants, as they would become in the end anyway.

        Left as symbols, they make each reshape or slice of a slice a larger expression.
        """
        found = {x: int(self.examples[x]) for x in values_in([size]) if x in self.steady}
        self.guard_examples([x.expr for x in found])
        return sizes.substitute(size, dict(found))

    def with_fixed(self, size: Size) -> Size:
        """A size, with constants for the steady ints that have been fixed already."""
        fixed = (x for x in values_in([size]) if x in self.steady)
        found = {x: n for x in fixed if isinstance(n := self.equal.get(x), int)}
        return sizes.substitute(size, dict(found)) if found else size

    def guard_examples(self, found: list[Size]) -> None:
        """Make sure of these sizes being what they are in the call being traced."""
        for size in dict.fromkeys(found):
            self.is_zero(size - (self.example(size) or 0))

    def is_zero(self, size: Size) -> bool:
        """Whether a size that has an example is zero. Guards the answer."""
        size = self.resolve(size)
        answer = self.example(size) == 0
        if isinstance(size, Expr):
            self.guards.append(Guard(size, "==" if answer else "!=", user_source()))
            if answer:
                self._learn(size)
        return answer

    def is_negative(self, size: Size) -> bool:
        """Whether a size that has an example is below zero. Guards the answer."""
        size, example = self.resolve(size), self.example(size)
        assert example is not None
        never_negative = -size - 1 if example < 0 else size
        if isinstance(never_negative, Expr) and not sizes.at_least(never_negative, 0):
            self.guards.append(Guard(never_negative, ">=", user_source()))
        return example < 0

    def _learn(self, zero: Expr) -> None:
        """Solve `zero == 0` for a symbol if that is easy: an integer argument before an axis."""
        for symbol in sorted(values_in([zero]), key=lambda s: (s.low is not None, -s.key[0])):
            factor, rest = sizes.split(zero, symbol)
            if symbol in values_in([rest]):
                continue
            solution = sizes.exact_quotient(-rest, factor) if isinstance(factor, int) else None
            if solution is not None and (symbol.low is None or sizes.at_least(solution, 0)):
                step = {symbol: solution}
                self.equal = {s: sizes.substitute(n, step) for s, n in self.equal.items()} | step
                return

    def concrete(self, value: Value) -> Array | None:
        """The contents of a value that the inputs with examples decide, under guards."""
        if (array := ops.known(value)) is not None:
            return array
        if not self.can_evaluate(value):
            return None
        node = value.node
        if (value.dtype, value.shape) == (INT64, ()):
            size = ops.as_size(value)
            if (example := self.example(size)) is not None:
                self.is_zero(size - example)
                return np.asarray(example)
        elif (value.dtype, value.shape) == (BOOL, ()) and node and node.op.elementwise:
            return np.asarray(self._decide(node))
        return self._evaluate(value)

    def can_decide(self, value: Value) -> bool:
        """Whether `concrete` would have an answer, with a guard on no array's contents."""
        return self._sources([value], arrays=False) is not None

    def can_evaluate(self, value: Value) -> bool:
        """Whether `concrete` would have an answer."""
        return self._sources([value]) is not None

    def evaluator(self, values: Sequence[Value]) -> tuple[list[Value], Callable[..., list[Array]]]:
        """The inputs that some values follow from, and a function that computes them with NumPy."""
        needed = self._sources(values)
        assert needed is not None
        inputs = [x for x in needed if x.node is None and x.data is None]
        copy, inputs = Rewriter(), sorted(inputs, key=lambda x: bool(x.shape))
        with building(copy.fresh(inputs), alone=True) as block:
            copy.run({x.node: None for x in needed if x.node is not None})
            block.results = [copy(x) for x in values]
        graph = expand_composites(prune(block), LateExpander())
        return inputs, lambda *given: [np.array(x) for x in interpret(graph, given)]

    def rewind_point(self) -> Callable[[], None]:
        """A function that forgets all that is assumed from now on."""
        guards, links = len(self.guards), len(self.links)
        equal, pinned = dict(self.equal), dict(self.pinned)

        def rewind() -> None:
            for a, b in self.links[links:]:
                a.aliases.pop(b, None)
                b.aliases.pop(a, None)
            del self.guards[guards:], self.links[links:]
            self.equal, self.pinned = equal, pinned

        return rewind

    def _decide(self, node: Node) -> bool:
        """A condition's truth, guarding the comparisons in it rather than their operands."""
        first = node.inputs[0]
        if first.dtype == BOOL and node.op.evaluate is not None:
            return bool(node.op.evaluate(*map(self.concrete, node.inputs), **node.params))
        if first.dtype == INT64 and len(node.inputs) == 2:
            gap = ops.as_size(first) - ops.as_size(node.inputs[1])
            if self.example(gap) is not None:
                if node.op in (ops.eq, ops.ne):
                    return self.is_zero(gap) == (node.op is ops.eq)
                return self.is_negative(gap if node.op is ops.lt else gap - 1)
        return bool(self._evaluate(node.output))

    def _sources(self, values: Sequence[Value], arrays: bool = True) -> list[Value] | None:
        """All that some values are computed from, oldest first, unless that includes data."""
        found, stack = set(values), list(values)
        while stack:
            value = stack.pop()
            if value.node is not None and value.node.effect < Effect.CALLS:
                reads = value.node.reads()
            elif value.data is not None or (value in self.examples and (arrays or not value.shape)):
                reads = tuple(values_in(value.shape))
            else:
                return None
            new = [x for x in dict.fromkeys(reads) if x not in found]
            found.update(new)
            stack += new
        return sorted(found, key=lambda x: x.key)

    def _evaluate(self, value: Value) -> Array:
        inputs, evaluate = self.evaluator([value])
        for x in inputs:
            if (x.dtype, x.shape) == (INT64, ()):
                self.is_zero(x.expr - int(self.examples[x]))
            else:
                self.pinned[x] = np.array(self.examples[x]) if x.shape else self.examples[x]
                self.world.habits.pinned_at[str(x.name)] = user_source()
        return evaluate(*(self.examples[x] for x in inputs))[0]


class _Active(threading.local):
    trace: Trace | None = None


active = _Active()


def is_tracing() -> bool:
    return active.trace is not None


def current() -> Trace:
    if active.trace is None:
        raise TraceError(
            located(
                "a traced value was used after its compiled function had been traced. "
                "Return it from the function instead of keeping it elsewhere."
            )
        )
    return active.trace


@contextmanager
def tracing(trace: Trace | None) -> Iterator[None]:
    outer, active.trace = active.trace, trace
    try:
        yield
    finally:
        active.trace = outer
