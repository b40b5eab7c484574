"""Where a primitive's derivative and batching rules are kept.

A composite needs none: its `expand` is transformed instead. Rules are written with graph
operations, take the node's parameters by keyword, and use None for a tangent that is zero.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Sequence
from typing import Any, TypeAlias, TypeVar

from treadle.graph import ops
from treadle.graph.dtypes import is_inexact
from treadle.graph.ir import Block, Primitive, Value

Tangents: TypeAlias = Sequence[Value | None]
Rule: TypeAlias = Callable[..., Tangents]
R = TypeVar("R", bound=Rule)

JVPS: dict[Primitive, Rule] = {}
VJPS: dict[Primitive, Rule] = {}
TAKE_LEADING_AXES: set[Primitive] = set()
# `rewrite(block, active)` prepares a block for a derivative that passes through the primitive.
REWRITES: dict[Primitive, Callable[[Block, Container[Value]], Block]] = {}


def _registrar(table: dict[Primitive, Rule], primitives: Sequence[Primitive]) -> Callable[[R], R]:
    def register(rule: R) -> R:
        table.update(dict.fromkeys(primitives, rule))
        return rule

    return register


def jvp_rule(*primitives: Primitive) -> Callable[[R], R]:
    """Register `rule(inputs, outputs, tangents, **params)`, which gives the outputs' tangents.

    At least one of the inputs' tangents is not None. The rule must be linear in them, and reverse
    mode follows by transposing it.
    """
    return _registrar(JVPS, primitives)


def vjp_rule(*primitives: Primitive) -> Callable[[R], R]:
    """Register `rule(inputs, outputs, cotangents, **params)`, which gives the inputs' cotangents.

    A primitive needs one if a JVP rule applies it to a tangent, as the rules of a solve or an FFT
    do. Cotangents that nobody wants are dropped as dead code. As in JAX, a complex rule is the
    plain transpose of the JVP, with no conjugate.
    """
    return _registrar(VJPS, primitives)


def linear(*primitives: Primitive) -> None:
    """Declare primitives that are linear in their float operands, and so their own JVP rule."""

    def rule(
        op: Primitive, inputs: Sequence[Value], _: Any, ts: Tangents, **params: Any
    ) -> Tangents:
        operands = (or_zeros(t, x) if is_inexact(x.dtype) else x for x, t in zip(inputs, ts))
        return ops.emit(op, *operands, **params)

    JVPS.update({op: functools.partial(rule, op) for op in primitives})


def batches_leading_axes(*primitives: Primitive) -> None:
    """Declare primitives that take any number of leading axes, the same on every operand."""
    TAKE_LEADING_AXES.update(primitives)


def or_zeros(tangent: Value | None, like: Value) -> Value:
    return ops.full(like.shape, 0, like.dtype) if tangent is None else tangent


def sum_of(*terms: Value | None) -> Value | None:
    """The sum of the terms that are not None."""
    total = None
    for term in terms:
        total = total if term is None else term if total is None else ops.add(total, term)
    return total
