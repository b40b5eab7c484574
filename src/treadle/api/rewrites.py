"""`td.rewrite`: e-graph rules that users write as two NumPy functions.

The pattern is traced once, on examples, to learn which operations to look for. At each candidate
it is traced again on the values found there, and must give exactly what the program computes: so
axes, constants and dtypes are all checked without a language to describe them.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treadle.errors import TraceError, TreadleError, UnsupportedError, located, user_source
from treadle.graph import ops
from treadle.graph.build import building
from treadle.graph.ir import Block, Value
from treadle.graph.rewrite import Rewriter, expand_composites, prune
from treadle.optimize.patterns import Pattern, Rule
from treadle.optimize.pipeline import USER_RULES
from treadle.optimize.region import BUILDABLE, REWRITABLE, Region
from treadle.tracing.operands import value_of
from treadle.tracing.outside.world import unwatched_trace
from treadle.tracing.trace import tracing
from treadle.tracing.tracer import wrap


def _traced(function: Callable[..., Any], values: Sequence[Value]) -> Block | None:
    """A block that computes `function` from these values, unless that returns None."""
    with tracing(unwatched_trace()), building(alone=True) as block:
        result = function(*map(wrap, values))
        if result is None:
            return None
        block.results = [value_of(result)]
    return prune(expand_composites(block))


def _gives(g: Region, traced: Value, existing: Value) -> bool:
    """Whether a newly traced expression is one of the ways in which the e-graph has a value."""
    if traced in g or traced.node is None or existing not in g:
        return g.same(traced, existing) or _has_node(g, traced, [existing])
    return _has_node(g, traced, [member.value for member in g.find(existing).members])


def _has_node(g: Region, traced: Value, candidates: list[Value]) -> bool:
    ours = traced.node
    for theirs in (x.node for x in candidates):
        if ours and theirs and (ours.op, ours.params) == (theirs.op, theirs.params):
            orders = [theirs.inputs, theirs.inputs[::-1]][: 1 + (ours.op in (ops.add, ops.mul))]
            if len(ours.inputs) == len(theirs.inputs) and any(
                all(_gives(g, a, b) for a, b in zip(ours.inputs, order)) for order in orders
            ):
                return True
    return False


class Rewrite:
    """A rule that is in force until `remove()`, or until the end of a `with` block."""

    def __init__(
        self,
        pattern: Callable[..., Any],
        replacement: Callable[..., Any],
        name: str,
        exact: bool,
        like: Sequence[Any] | None,
    ) -> None:
        self.name, self._pattern, self._replacement = name, pattern, replacement
        self._source = user_source()
        self._count = len(inspect.signature(pattern).parameters)
        examples = [np.zeros((3, 3))] * self._count if like is None else list(map(np.asarray, like))
        if len(examples) != self._count:
            raise TypeError(self._located(f"needs {self._count} examples in `like`"))
        self._rule = Rule(name, self._shape(examples), self._build, exact)
        USER_RULES.append(self._rule)

    def _located(self, message: str) -> str:
        return located(f"the rewrite {self.name!r} {message}", self._source)

    def _shape(self, examples: Sequence[Any]) -> Pattern:
        variables = [Value(x.dtype, x.shape) for x in examples]
        block, used = _traced(self._pattern, variables), set()

        def visit(x: Value) -> Pattern:
            if x in variables:
                used.add(x)
                return Pattern(f"x{variables.index(x)}")
            if x.node is None or ops.known(x) is not None:
                return Pattern()
            if x.node.op not in REWRITABLE:
                raise UnsupportedError(self._located(f"cannot look for `{x.node.op.name}`"))
            return Pattern(None, (x.node.op,), tuple(map(visit, x.node.inputs)))

        pattern = visit(block.results[0]) if block else Pattern()
        if not pattern.ops or len(used) < len(variables):
            raise TraceError(self._located("needs a pattern that computes on all its arguments"))
        return pattern

    def _build(self, g: Region, root: Value, **bound: Value) -> Value | None:
        values = [bound[f"x{k}"] for k in range(self._count)]
        try:
            again = _traced(self._pattern, values)
        except (TreadleError, ValueError, TypeError, IndexError):
            return None  # These operands have ranks or dtypes that the pattern does not take.
        if again is None or not _gives(g, again.results[0], root):
            return None
        if (block := _traced(self._replacement, values)) is None:
            return None
        if others := [node.op.name for node in block.nodes if node.op not in BUILDABLE]:
            raise UnsupportedError(self._located(f"cannot use `{others[0]}` in its replacement"))
        (new,) = Rewriter().inline(block)
        if (new.dtype, new.shape) != (root.dtype, root.shape):
            raise TraceError(self._located(f"gives {new} in place of {root}"))
        return new

    def remove(self) -> None:
        """Stop using the rule. Programs that are already compiled stay as they are."""
        if self._rule in USER_RULES:
            USER_RULES.remove(self._rule)

    def __enter__(self) -> Rewrite:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()

    def __repr__(self) -> str:
        return f"<rewrite {self.name}>"


def rewrite(
    pattern: Callable[..., Any],
    *,
    name: str | None = None,
    exact: bool = False,
    like: Sequence[Any] | None = None,
) -> Callable[[Callable[..., Any]], Rewrite]:
    """Tell the optimiser that the decorated function computes the same as `pattern`.

    Both take the same arrays. The decorated one may return None where the rule does not hold.
    Functions compiled afterwards use whichever form is cheaper. `exact` promises that rounding is
    unchanged. `like` gives example arguments, if the pattern does not take float matrices.
    """

    def register(replacement: Callable[..., Any]) -> Rewrite:
        return Rewrite(pattern, replacement, name or replacement.__name__, exact, like)

    return register
