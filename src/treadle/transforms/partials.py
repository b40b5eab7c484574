"""The derivatives of the elementwise primitives.

A partial derivative is written as `partial(g, out, *inputs)`: `g` times the slope. That is its own
transpose, so it serves tangents and cotangents alike. Ties and kinks follow JAX.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from treadle.graph import formula as f
from treadle.graph import ops
from treadle.graph.dtypes import FLOAT64, kind
from treadle.graph.formula import Term, where
from treadle.graph.ir import Primitive, Value
from treadle.transforms.custom import STOP_GRADIENT, alike, stop_gradient
from treadle.transforms.rules import Tangents, jvp_rule, linear, sum_of, vjp_rule

Partial: TypeAlias = Callable[..., Term]

# Primitives from floats to floats whose derivative is zero.
FLAT = {ops.floor, ops.ceil, ops.trunc, ops.rint, ops.floordiv, ops.bitcast, STOP_GRADIENT}


def _simplify_unless_zero(g: Value, scaled: Value) -> Value | None:
    number = ops.uniform(g)
    return scaled if g is scaled or number else None if number is None else g


# `scaled`, which is a multiple of `g`, but zero where `g` is, whatever the factor was. A plain
# `select` would also have a derivative of zero there, and so a wrong second derivative.
UNLESS_ZERO = Primitive(
    "unless_zero",
    lambda g, scaled: alike(scaled),
    simplify=_simplify_unless_zero,
    expand=lambda g, scaled: ops.select(ops.eq(g, 0), 0, scaled),
    elementwise=True,
)


SLOPES_OF = Primitive(
    "slopes_of", lambda x, twin: alike(x), expand=lambda x, twin: x, elementwise=True
)


def with_slopes_of(x: Term, twin: Term) -> Term:
    """`x`, with the derivatives of `twin`: the same function, written to be differentiated.

    A program that takes no derivative does not compute `twin`.
    """
    return Term(ops.emit(SLOPES_OF, stop_gradient(x.value), twin.value)[0])


# The root of a sum of squares. At zero that has a kink, not an infinite slope.
LENGTH = Primitive("length", alike, expand=ops.sqrt, elementwise=True)


def length(squares: Term) -> Term:
    return Term(ops.emit(LENGTH, squares.value)[0])


def is_finite_constant(x: Value) -> bool:
    data = ops.unview(x)[0].data
    return data is not None and bool(np.isfinite(data).all())


def _share(g: Term, out: Term, own: Term, other: Term) -> Term:
    """The part of `g` that goes to one operand of a maximum or minimum: half of it in a tie."""
    return where(own.eq(out), where(other.eq(out), g * 0.5, g), 0)


def _unless_masked(t: Term, out: Term, g: Term, scaled: Term) -> Term:
    """`t`, but for the NaN that a zero `g` makes of a first or second derivative."""
    return where(g.eq(0) & (f.is_nan(scaled) | f.is_nan(t)), 0, t)


def _by_base(g: Term, out: Term, x: Term, y: Term) -> Term:
    # `x ** 0` is flat, even where the negative powers that its zero multiplies overflow.
    x = where(y.eq(0) & ~f.is_finite(1 / (x * x)), Term(stop_gradient(x.value)), x)
    return g * (y * f.power(x, where(y.eq(0) & ~f.is_finite(1 / x), 1, y - 1)))


def _by_exponent(g: Term, out: Term, x: Term, y: Term) -> Term:
    return g * (out * f.log(where(x.eq(0) | (out.eq(0) & f.is_inf(x)), 1, x)))


def _cosine(side: Term, hypotenuse: Term) -> Term:
    """Their ratio, or its limit if the side is infinite."""
    return where(f.is_inf(side), f.copysign(1, side), side / hypotenuse)


def _turn(g: Term, side: Term, y: Term, x: Term) -> Term:
    """`g * side / (x * x + y * y)`, whose squares could overflow or vanish."""
    return g * (_cosine(side, f.hypot(y, x)) / f.hypot(y, x))


def _same(g: Term, *_: Term) -> Term:
    return g


def _opposite(g: Term, *_: Term) -> Term:
    return -g


_LN2, _LN10, _ERF = math.log(2), math.log(10), 2 / math.sqrt(math.pi)

# One entry for each operand; None where the derivative is zero.
PARTIALS: dict[Primitive, Sequence[Partial | None]] = {
    ops.add: [_same, _same],
    ops.sub: [_same, _opposite],
    ops.neg: [_opposite],
    ops.copy: [_same],
    ops.mul: [lambda g, out, a, b: g * b, lambda g, out, a, b: g * a],
    ops.div: [lambda g, out, a, b: g / b, lambda g, out, a, b: -(g / b) * out],
    ops.mod: [_same, lambda g, out, a, b: -g * (a // b)],
    ops.fmod: [_same, lambda g, out, a, b: -g * f.rint((a - out) / b)],
    ops.power: [_by_base, _by_exponent],
    ops.maximum: [_share, lambda g, out, a, b: _share(g, out, b, a)],
    ops.minimum: [_share, lambda g, out, a, b: _share(g, out, b, a)],
    ops.select: [
        None,
        lambda g, out, c, a, b: where(c, g, 0),
        lambda g, out, c, a, b: where(c, 0, g),
    ],
    UNLESS_ZERO: [None, _unless_masked],
    SLOPES_OF: [None, _same],
    ops.absolute: [lambda g, out, x: where(x >= 0, g, -g)],
    ops.copysign: [lambda g, out, x, y: g * f.copysign(1, x) * f.copysign(1, y), None],
    ops.sqrt: [lambda g, out, x: g * 0.5 / out],
    ops.cbrt: [lambda g, out, x: g / (3 * out * out)],
    ops.hypot: [
        lambda g, out, a, b: g * where(out.eq(0), 0.5, _cosine(a, out)),
        lambda g, out, a, b: g * where(out.eq(0), 0.5, _cosine(b, out)),
    ],
    ops.exp: [lambda g, out, x: g * out],
    ops.exp2: [lambda g, out, x: g * out * _LN2],
    ops.expm1: [lambda g, out, x: g * f.exp(x)],
    ops.log: [lambda g, out, x: g / x],
    ops.log2: [lambda g, out, x: g / (x * _LN2)],
    ops.log10: [lambda g, out, x: g / (x * _LN10)],
    ops.log1p: [lambda g, out, x: g / (1 + x)],
    ops.sin: [lambda g, out, x: g * f.cos(x)],
    ops.cos: [lambda g, out, x: -g * f.sin(x)],
    ops.tan: [lambda g, out, x: g * (1 + out * out)],
    ops.asin: [lambda g, out, x: g / f.sqrt((1 - x) * (1 + x))],
    ops.acos: [lambda g, out, x: -g / f.sqrt((1 - x) * (1 + x))],
    ops.atan: [lambda g, out, x: g / (1 + x * x)],
    ops.atan2: [
        lambda g, out, y, x: _turn(g, x, y, x),
        lambda g, out, y, x: _turn(-g, y, y, x),
    ],
    ops.sinh: [lambda g, out, x: g * f.cosh(x)],
    ops.cosh: [lambda g, out, x: g * f.sinh(x)],
    ops.tanh: [lambda g, out, x: g * ((1 - out) * (1 + out))],
    ops.asinh: [lambda g, out, x: g / (f.sqrt(1 + x * x) if x.is_complex else f.hypot(x, 1))],
    ops.acosh: [lambda g, out, x: g / (f.sqrt(x - 1) * f.sqrt(x + 1))],
    ops.atanh: [lambda g, out, x: g / ((1 - x) * (1 + x))],
    ops.erf: [lambda g, out, x: g * (_ERF * f.exp(-(x * x)))],
    ops.erfc: [lambda g, out, x: g * (-_ERF * f.exp(-(x * x)))],
    ops.lgamma: [lambda g, out, x: g * digamma(x)],
}

# These only pass `g` on, or choose between it and zero.
_NO_FACTOR = (
    ops.add, ops.sub, ops.neg, ops.copy, ops.maximum, ops.minimum, ops.select, ops.absolute,
    ops.copysign, UNLESS_ZERO, SLOPES_OF,
)  # fmt: skip


def with_partials(*partials: Partial) -> Callable[[Callable[..., Term]], Callable[..., Term]]:
    """Make an elementwise formula a primitive of its name, which has these derivatives."""

    def define(formula: Callable[..., Term]) -> Callable[..., Term]:
        op = Primitive(
            formula.__name__,
            lambda *xs: alike(xs[0]),
            expand=lambda *xs: formula(*map(Term, xs)).value,
            elementwise=True,
        )
        PARTIALS[op] = partials
        return lambda *xs: Term(ops.emit(op, *(x.value for x in xs))[0])

    return define


def _trigamma(argument: Term) -> Term:
    """The derivative of each step of `digamma`."""
    x = argument.cast(FLOAT64)
    reflected = x < 0.5
    y = where(reflected, 1 - x, x)
    inverse = 1 / (y + 10)
    bernoulli = [7 / 6, -691 / 2730, 5 / 66, -1 / 30, 1 / 42, -1 / 30, 1 / 6]
    result = inverse * (1 + inverse * (0.5 + inverse * f.polynomial(inverse * inverse, bernoulli)))
    for k in range(10):
        result = result + 1 / (y + k) / (y + k)
    pole = math.pi / f.sin(math.pi * where(reflected, x - f.rint(x), 0.25))
    return where(reflected, pole * pole - result, result).cast(argument.dtype)


@with_partials(lambda g, out, x: g * _trigamma(x))
def digamma(argument: Term) -> Term:
    """By reflection to the right of 1/2, ten steps of the recurrence, and Stirling's series."""
    x = argument.cast(FLOAT64)
    reflected = x < 0.5
    y = where(reflected, 1 - x, x)
    far = y + 10
    inverse = 1 / (far * far)
    bernoulli = [1 / 12, -691 / 32760, 1 / 132, -1 / 240, 1 / 252, -1 / 120, 1 / 12]
    result = f.log(far) - 0.5 / far - inverse * f.polynomial(inverse, bernoulli)
    for k in range(10):
        result = result - 1 / (y + k)
    angle = math.pi * where(reflected, x - f.rint(x), 0.25)
    return where(reflected, result - math.pi / f.tan(angle), result).cast(argument.dtype)


def has_partials(op: Primitive, inputs: Sequence[Value]) -> bool:
    return op in PARTIALS and not (op is ops.absolute and kind(inputs[0].dtype) == "c")


def scaled(
    op: Primitive, k: int, g: Value, out: Value, inputs: Sequence[Value], guard: bool = True
) -> Value | None:
    """`g` times the derivative by operand `k`. With `guard`, a zero stays zero at any slope."""
    if (partial := PARTIALS[op][k]) is None:
        return None
    result = partial(Term(g), Term(out), *map(Term, inputs)).value
    if op is ops.mul:
        guard = guard and not is_finite_constant(inputs[1 - k])
    elif op is ops.div and k == 0:
        guard = guard and not abs(ops.uniform(inputs[1]) or 0) > 0
    if not guard or op in _NO_FACTOR:
        return result
    return ops.emit(UNLESS_ZERO, g, result)[0]


# These may be finite and flat where their last operand has overflowed, and its tangent with it.
_SATURATING = (ops.div, ops.exp, ops.exp2, ops.expm1, ops.tanh, ops.atan, ops.erf, ops.erfc)


def elementwise_jvp(op: Primitive, inputs: Sequence[Value], out: Value, ts: Tangents) -> Tangents:
    if op in _SATURATING and (last := ts[-1]) is not None:
        is_flat = f.is_inf(Term(inputs[-1])) & f.is_finite(Term(out))
        ts = [*ts[:-1], where(is_flat, 0, Term(last)).value]
    return [sum_of(*(scaled(op, k, t, out, inputs) for k, t in enumerate(ts) if t is not None))]


# What follows is linear over the reals only, so a rule and its transpose differ.


linear(ops.cast, ops.real, ops.imag, ops.make_complex)


@vjp_rule(ops.cast, ops.real)
def _cast_back(inputs: Sequence[Value], outputs: Any, cts: Sequence[Value], **_: Any) -> Tangents:
    return [ops.cast(cts[0], dtype=inputs[0].dtype)]


@vjp_rule(ops.imag)
def _imag_back(inputs: Any, outputs: Any, cts: Sequence[Value]) -> Tangents:
    return [ops.make_complex(0, ops.neg(cts[0]))]


@vjp_rule(ops.make_complex)
def _parts_back(inputs: Any, outputs: Any, cts: Sequence[Value]) -> Tangents:
    return [ops.real(cts[0]), ops.neg(ops.imag(cts[0]))]


@jvp_rule(ops.absolute)
def _modulus(inputs: Sequence[Value], outputs: Sequence[Value], ts: Sequence[Value]) -> Tangents:
    """Complex numbers only."""
    z, modulus, t = Term(inputs[0]), Term(outputs[0]), Term(ts[0])
    modulus = where(modulus.eq(0), 1, modulus)
    pairs = ((t.real, z.real), (t.imag, z.imag))
    terms = (ops.emit(UNLESS_ZERO, d.value, (d * (x / modulus)).value)[0] for d, x in pairs)
    return [sum_of(*terms)]
