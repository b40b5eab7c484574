"""Activation functions, gated units and the feed-forward block."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from treadle.errors import ShapeError, located
from treadle.graph import formula as f
from treadle.graph.formula import Term
from treadle.library.nn.arguments import finished, float_type, working
from treadle.library.registry import compiled
from treadle.tracing.operands import axis_of, broadcast_all, conform, lift, value_of
from treadle.tracing.trace import current
from treadle.tracing.tracer import wrap


def _decay(x: Term) -> Term:
    """`exp(-|x|)`, with the derivatives of `exp(-x)` at zero. It cannot overflow."""
    return f.exp(f.where(x >= 0, -x, x))


def logistic(x: Term) -> Term:
    return f.where(x >= 0, 1, _decay(x)) / (1 + _decay(x))


def log1p_exp(x: Term) -> Term:
    return f.where(x >= 0, x, 0) + f.log1p(_decay(x))


def _swish(x: Term) -> Term:
    return x * logistic(x)


def _gaussian_unit(approximate: bool | str) -> Callable[[Term], Term]:
    if approximate not in (True, False, "tanh", "none"):
        choices = 'True, False, "tanh" or "none"'
        raise ValueError(located(f"approximate must be {choices}, not {approximate!r}"))
    if approximate in (False, "none"):
        return lambda x: 0.5 * x * (1 + f.erf(x * math.sqrt(0.5)))
    scale = math.sqrt(8 / math.pi)  # (1 + tanh(u)) / 2 is logistic(2u), which does not cancel.
    # It is saturated long before the bound, which keeps an infinity out of its derivative.
    return lambda x: x * logistic(x * (scale + 0.044715 * scale * f.minimum(x * x, 1e4)))


def _applied(function: Callable[[Term], Term], x: Any) -> Any:
    dtype = float_type(x)
    return finished(function(working(x, dtype)), dtype)


@compiled
def relu(x: Any) -> Any:
    """`max(x, 0)`. Its derivative at 0 is 0."""
    term = Term(value_of(x))
    return wrap(f.where(term <= 0, 0, term).value)


@compiled
def sigmoid(x: Any) -> Any:
    """`1 / (1 + exp(-x))`."""
    return _applied(logistic, x)


@compiled
def softplus(x: Any, beta: Any = None) -> Any:
    """`log(1 + exp(beta * x)) / beta`, without overflow. `beta` is 1 by default."""
    if beta is None:
        return _applied(log1p_exp, x)
    sharpness = working(beta, float_type(x))
    return _applied(lambda y: log1p_exp(y * sharpness) / sharpness, x)


@compiled
def silu(x: Any) -> Any:
    """`x * sigmoid(x)`."""
    return _applied(_swish, x)


@compiled
def gelu(x: Any, approximate: bool | str = True) -> Any:
    """`x` times the normal distribution function: the tanh form, unless `approximate` is False."""
    return _applied(_gaussian_unit(approximate), x)


def _gated(activation: Callable[[Term], Term], x: Any, other: Any, axis: Any) -> Any:
    dtype = float_type(x, other)
    first = working(x, dtype)
    if other is not None:
        first, second = map(Term, broadcast_all([first.value, working(other, dtype).value]))
        return finished(activation(first) * second, dtype)
    axis = axis_of(axis, first.rank)
    length, what = first.shape[axis], "a gated unit splits an axis in two, so its size must be even"
    if (current().example(length) or 0) % 2:
        raise ShapeError(located(f"{what}, not {current().example(length)}"))
    half = length // 2
    both = Term(
        conform(first.value, (*first.shape[:axis], 2 * half, *first.shape[axis + 1 :]), what)
    )
    return finished(activation(both.narrow(axis, 0, half)) * both.narrow(axis, half, half), dtype)


@compiled
def swiglu(x: Any, other: Any = None, *, axis: int = -1) -> Any:
    """`silu(x) * other`. Without `other`, the two are the halves of `x` along `axis`."""
    return _gated(_swish, x, other, axis)


@compiled
def geglu(x: Any, other: Any = None, *, axis: int = -1, approximate: bool | str = True) -> Any:
    """`gelu(x) * other`. Without `other`, the two are the halves of `x` along `axis`."""
    return _gated(_gaussian_unit(approximate), x, other, axis)


_ACTIVATIONS = {x.__name__: x for x in (relu, sigmoid, silu, gelu, swiglu, geglu)}


@compiled
def ffn(
    x: Any,
    w_in: Any,
    w_out: Any,
    *,
    activation: str | Callable[[Any], Any] | None = None,
    w_gate: Any = None,
    b_in: Any = None,
    b_out: Any = None,
) -> Any:
    """The feed-forward block `activation(x @ w_in + b_in) @ w_out + b_out`.

    With `w_gate` the hidden layer is `activation(x @ w_gate) * (x @ w_in + b_in)`. `activation` is
    a function, or the name of one in this module: by default "gelu", or "silu" with a gate.
    """
    if activation is None:
        activation = "gelu" if w_gate is None else "silu"
    if isinstance(activation, str):
        if activation not in _ACTIVATIONS:
            names = ", ".join(_ACTIVATIONS)
            raise ValueError(located(f"activation must be one of {names}, not {activation!r}"))
        activation = _ACTIVATIONS[activation]
    dtype = float_type(x, w_in, w_out, w_gate, b_in, b_out)

    def dense(x: Any, weight: Any, bias: Any = None) -> Any:
        product = lift(x) @ weight
        return (product if bias is None else product + bias).astype(dtype, copy=False)

    hidden = dense(x, w_in, b_in)
    if w_gate is None:
        hidden = activation(hidden)
    elif activation in (swiglu, geglu):
        hidden = activation(dense(x, w_gate), hidden)
    else:
        hidden = activation(dense(x, w_gate)) * hidden
    return dense(hidden, w_out, b_out)
