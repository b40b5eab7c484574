"""The quantiles of distributions that have no formula for them, by Newton's method.

It works on the logarithm of the smaller tail, as a function of `u`, the logarithm or the logit of
the point. That is concave for these families, and nearly straight far out.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias, TypeVar

from treadle.graph import formula as f
from treadle.graph import ops
from treadle.graph.formula import Term, exp, log, where
from treadle.graph.ir import Value
from treadle.graph.sizes import Size
from treadle.library.nn.activations import logistic
from treadle.transforms.custom import stop_gradient

T = TypeVar("T")
Formula: TypeAlias = Callable[..., Term]
Pair: TypeAlias = Callable[..., tuple[Term, Term]]

_FARTHEST = 709.0  # No float has a larger logarithm.
_MOST_STEPS = 200


def _held(x: Term) -> Term:
    return Term(stop_gradient(x.value))


def _root(tails: Pair, log_slope: Formula, p: Term, q: Term, shapes: list[Term]) -> Term:
    """The `u` at which `tails(u, *shapes)` are `p` and `q`. `log_slope` is that of the first."""
    is_inside = (p > 0) & (q > 0)
    p, q = where(is_inside, p, 0.5), where(is_inside, q, 0.5)

    def miss(u: Term, p: Term, q: Term, shapes: list[Term]) -> tuple[Term, Term]:
        """How far past its goal the tail is, and Newton's step back."""
        lower, upper = tails(u, *shapes)
        tail = where(p <= q, lower, upper)
        past = where(p <= q, p.like(1), -1) * log(tail / where(p <= q, p, q))
        return past, past * exp(log(tail) - log_slope(u, *shapes))

    def search(_: Size, state: list[Value]) -> list[Value]:
        """Newton's step if it stays between the bounds and is shorter, and else a bisection."""
        u, low, high, last = map(Term, state[1:])
        past, step = miss(u, *known)
        low, high = where(past < 0, u, low), where(past > 0, u, high)
        is_good = (u - step >= low) & (u - step <= high) & (abs(step) <= 0.75 * last)
        step = where(is_good, step, u - 0.5 * (low + high))
        moving = past.eq(past) & (abs(step) > 1e-9) & (last > 1e-9)
        last = where(moving, abs(step), 0)
        going = Term(ops.reduce(moving.value, "bit_or"))
        return [x.value for x in (going, where(moving, u - step, u), low, high, last)]

    known = _held(p), _held(q), list(map(_held, shapes))
    start = (p.like(n).value for n in (0, -_FARTHEST, _FARTHEST, _FARTHEST))
    u = _held(Term(ops.loop(_MOST_STEPS, [ops.constant(True), *start], search, exits=True)[1]))

    def polish(_: Size, u: Term) -> list[Term]:
        """From the root, two steps have the root's first three derivatives."""
        step = miss(u, p, q, shapes)[1]
        return [u - where(abs(step) < 1e-3, step, 0)]

    (near,) = f.iterate(2, [u], polish)
    return where(abs(u) > _FARTHEST - 1e-3, u * 2, near)  # Which is zero or infinity in the end.


def positive_quantile(tails: Pair, log_density: Formula) -> Formula:
    """For a distribution of the positive numbers."""

    def log_slope(u: Term, *shapes: Term) -> Term:
        return log_density(exp(u), *shapes) + u

    return lambda p, q, *shapes: exp(
        _root(lambda u, *shapes: tails(exp(u), *shapes), log_slope, p, q, list(shapes))
    )


def unit_quantile(tails: Pair, log_slope: Formula) -> Formula:
    """For one between 0 and 1. The formulas take the point and its distance from 1."""

    def of_logit(formula: Callable[..., T]) -> Callable[..., T]:
        return lambda u, *shapes: formula(logistic(u), logistic(-u), *shapes)

    return lambda p, q, *shapes: logistic(
        _root(of_logit(tails), of_logit(log_slope), p, q, list(shapes))
    )
