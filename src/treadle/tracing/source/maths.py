"""The `math` module on traced numbers. It gives Python numbers, and raises as Python does."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from treadle.errors import TraceError, located
from treadle.graph import ops
from treadle.graph.dtypes import FLOAT64, INT64, kind
from treadle.graph.ir import Value
from treadle.tracing.dispatch import FUNCTIONS
from treadle.tracing.integers import expressions, floats
from treadle.tracing.integers import values as ints
from treadle.tracing.integers.evaluation import surely_fits
from treadle.tracing.integers.ranges import SIGNED, Range
from treadle.tracing.operands import lift, only_element, python_number, size_of, value_of
from treadle.tracing.source import choices, mixed
from treadle.tracing.source.functions import run_prelude
from treadle.tracing.tracer import Tracer, wrap

_DOMAIN = ops.Failure(ValueError, "math domain error", verbatim=True)
_RANGE = ops.Failure(OverflowError, "math range error", verbatim=True)
_LARGEST_EXPONENT = 709.782712893384  # Of which `exp` is finite.
_FEW = Range(SIGNED.low, 20)  # The numbers whose factorials fit an int64.


def scalar(x: Any) -> Value:
    """The one element of an array, or a number."""
    value = lift(mixed.widest(x)).value
    message = "only an array of one element can be converted to a Python number"
    return only_element(value, message) if value.shape else value


def real(x: Any) -> Value:
    if ints.is_int(x):
        return value_of(x, FLOAT64)
    value = scalar(x)
    if kind(value.dtype) == "c":
        raise TraceError(located("a real number is needed here, not a complex one"))
    return ops.cast(value, dtype=FLOAT64)


def _is_finite(x: Value) -> Value:
    return ops.lt(ops.absolute(x), np.inf)


def to_int(x: Any, rounding: Callable[[Value], Value] = lambda value: value) -> Any:
    """`int(x)`, after rounding it if it is a float."""
    if isinstance(x, choices.Choice) and not mixed.has_one_dtype(x):
        return x.__apply__(lambda option: to_int(option, rounding))
    if ints.is_int(x):
        return ints.python(ints.of(x))
    if kind((value := scalar(x)).dtype) in "biu":
        return ints.python(expressions.word(value))
    value = real(x)

    def refuse() -> list[Value]:
        failure = ops.Failure(ValueError, "cannot convert float NaN to integer", verbatim=True)
        ops.check(ops.eq(value, value), failure)
        message = "cannot convert float infinity to integer"
        ops.check(_is_finite(value), ops.Failure(OverflowError, message, verbatim=True))
        return []

    ops.cond(ops.lt(ops.absolute(value), 2.0**63), [refuse, list])  # One test, for what fits.
    return ints.python(floats.from_float(rounding(value)))


def index(x: Any) -> Any:
    """An integer of any type as a Python int."""
    if isinstance(x, choices.Choice):
        return x.__apply__(index)
    if not isinstance(x, Tracer):
        return size_of(x)
    if x.ndim or kind(x.dtype) not in ("biu" if x.weak else "iu"):
        raise TraceError(located(f"{x!r} cannot be interpreted as an integer"))
    return to_int(x)


def _of_integers(name: str) -> Callable[..., Any]:
    return lambda *args: run_prelude(name, *map(index, args))


def _counting(name: str) -> Callable[..., Any]:
    """A function that grows fast. If the arguments make it too large, they are fixed."""

    def apply(*args: Any) -> Any:
        numbers = [index(x) for x in args if x is not None]
        parts = [ints.of(x) for x in numbers if ints.is_int(x)]
        examples = [x.example for x in parts if x.example is not None and x.example >= 0]
        few = name == "factorial" and all(surely_fits(x, _FEW) for x in parts)
        known = len(examples) == len(numbers) and not few
        if known and (answer := getattr(math, name)(*examples)) not in SIGNED:
            for part in parts:
                ints.fixed(part)
            return answer
        return run_prelude(name, *numbers)

    return apply


def round_(number: Any, ndigits: Any = None) -> Any:
    x = lift(number)
    if x.ndim:
        raise TraceError(located("round() does not take an array; use np.round"))
    if ndigits is None:
        return to_int(x, ops.rint)
    if ints.is_int(x):
        return run_prelude("round_int", to_int(x), index(ndigits))
    if not x.weak or kind(x.dtype) != "f":
        rounded = FUNCTIONS[np.round](x, ndigits)
        return python_number(rounded.value) if x.weak else rounded
    # Python rounds the exact decimal value, so a tie that scaling made is no tie.
    digits = int(ndigits)
    scale = 10.0 ** min(abs(digits), 300)
    up, down = (ops.mul, ops.div) if digits >= 0 else (ops.div, ops.mul)
    scaled = up(x.value, scale)
    lost = _product_error(x.value, scale, scaled) if digits > 0 else ops.constant(0.0)
    tie = ops.bit_and(ops.eq(ops.sub(scaled, ops.floor(scaled)), 0.5), ops.ne(lost, 0))
    whole = ops.select(tie, ops.add(scaled, ops.copysign(0.5, lost)), ops.rint(scaled))
    return python_number(
        ops.select(ops.lt(ops.absolute(scaled), 2.0**52), down(whole, scale), x.value)
    )


def _product_error(x: Value, scale: float, product: Value) -> Value:
    """`x * scale - product`, with the right sign: halves of 26 bits multiply exactly."""

    def halves(y: Value) -> tuple[Value, Value]:
        high = ops.bitcast(ops.bit_and(ops.bitcast(y, dtype=INT64), -(2**27)), dtype=FLOAT64)
        return high, ops.sub(y, high)

    terms = [ops.mul(a, b) for a in halves(x) for b in halves(ops.constant(scale))]
    return functools.reduce(ops.add, terms, ops.neg(product))


def _function(
    build: Callable[..., Value], outside: Callable[..., Value] | None = None, grows: bool = False
) -> Callable[..., Any]:
    """A function of floats, with the test for being `outside` its domain."""

    def apply(*args: Any) -> Any:
        values = [real(x) for x in args]
        if outside is not None:
            ops.check(ops.invert(outside(*values)), _DOMAIN)
        result = build(*values)
        if grows and build is ops.exp:  # Its argument tells, which need not wait for the result.
            is_large = ops.lt(_LARGEST_EXPONENT, values[0])
            ops.check(ops.invert(ops.bit_and(is_large, ops.lt(values[0], math.inf))), _RANGE)
        elif grows:
            finite = functools.reduce(ops.bit_and, map(_is_finite, values))
            ops.check(ops.bit_or(ops.invert(finite), _is_finite(result)), _RANGE)
        return python_number(result)

    return apply


def _is_infinite(x: Value) -> Value:
    return ops.eq(ops.absolute(x), np.inf)


def _is_pole(x: Value) -> Value:
    return ops.bit_and(ops.le(x, 0), ops.eq(ops.floor(x), x))


def _gamma(x: Value) -> Value:
    import scipy.special

    value: Value = FUNCTIONS[scipy.special.gamma](wrap(x)).value
    return value


def _log_gamma(x: Value) -> Value:
    return ops.select(_is_infinite(x), np.inf, ops.lgamma(x))


def _scaled(x: Value, exponent: Value) -> Value:
    value: Value = FUNCTIONS[np.ldexp](wrap(x), wrap(ops.cast(exponent, dtype=INT64))).value
    return value


def _bad_remainder(x: Value, y: Value) -> Value:
    numbers = ops.bit_and(ops.eq(x, x), ops.eq(y, y))
    return ops.bit_and(numbers, ops.bit_or(_is_infinite(x), ops.eq(y, 0)))


def _power(x: Value, y: Value) -> Value:
    # NumPy's power takes a square root for 0.5, which C's does not at minus infinity.
    return ops.power(ops.select(ops.bit_and(ops.eq(y, 0.5), _is_infinite(x)), np.inf, x), y)


def _bad_power(x: Value, y: Value) -> Value:
    complex_result = ops.bit_and(ops.bit_and(ops.lt(x, 0), _is_finite(x)), ops.lt(ops.floor(y), y))
    return ops.bit_or(
        complex_result, ops.bit_and(ops.bit_and(ops.eq(x, 0), ops.lt(y, 0)), _is_finite(y))
    )


def _log(x: Any, base: Any = None) -> Any:
    log = _function(ops.log, lambda x: ops.le(x, 0))
    return log(x) if base is None else log(x) / log(base)


def _is_close(a: Any, b: Any, *, rel_tol: Any = 1e-9, abs_tol: Any = 0.0) -> Any:
    x, y = real(a), real(b)
    room = ops.mul(ops.maximum(ops.absolute(x), ops.absolute(y)), real(rel_tol))
    near = ops.le(ops.absolute(ops.sub(x, y)), ops.maximum(room, real(abs_tol)))
    finite = ops.bit_and(_is_finite(x), _is_finite(y))
    return python_number(ops.bit_or(ops.eq(x, y), ops.bit_and(finite, near)))


def _integer_root(n: Any) -> Any:
    if not ints.is_int(n := index(n)) or not surely_fits(ints.of(n)):
        return run_prelude("isqrt", n)
    value = value_of(n, INT64)
    failure = ops.Failure(ValueError, "isqrt() argument must be nonnegative", verbatim=True)
    ops.check(ops.le(0, value), failure)
    root = ops.cast(ops.sqrt(ops.cast(value, dtype=FLOAT64)), dtype=INT64)
    root = ops.sub(root, ops.cast(ops.lt(value, ops.mul(root, root)), dtype=INT64))
    return ints.python(expressions.word(root, Range(0, math.isqrt(SIGNED.high))))


def _parts(x: Any) -> Any:
    value = real(x)
    whole = ops.trunc(value)
    fraction = ops.select(_is_infinite(value), 0.0, ops.sub(value, whole))
    return python_number(ops.copysign(fraction, value)), python_number(whole)


def _hypot(*values: Value) -> Value:
    return functools.reduce(ops.hypot, values[1:], ops.absolute(values[0]))


MATH: dict[Any, Callable[..., Any]] = {
    **{getattr(math, name): _function(getattr(ops, name)) for name in
       ("atan", "atan2", "tanh", "asinh", "erf", "erfc", "cbrt", "copysign")},
    **{getattr(math, name): _function(getattr(ops, name), grows=True) for name in
       ("exp", "exp2", "expm1", "sinh", "cosh")},
    **{getattr(math, name): _function(getattr(ops, name), _is_infinite) for name in
       ("sin", "cos", "tan")},
    **{getattr(math, name): functools.partial(run_prelude, name) for name in
       ("prod", "fsum")},
    **{getattr(math, name): _of_integers(name) for name in ("gcd", "lcm")},
    math.isqrt: _integer_root,
    **{getattr(math, name): _counting(name) for name in ("factorial", "comb", "perm")},
    math.sqrt: _function(ops.sqrt, lambda x: ops.lt(x, 0)),
    math.log: _log,
    math.log2: _function(ops.log2, lambda x: ops.le(x, 0)),
    math.log10: _function(ops.log10, lambda x: ops.le(x, 0)),
    math.log1p: _function(ops.log1p, lambda x: ops.le(x, -1)),
    math.asin: _function(ops.asin, lambda x: ops.lt(1, ops.absolute(x))),
    math.acos: _function(ops.acos, lambda x: ops.lt(1, ops.absolute(x))),
    math.acosh: _function(ops.acosh, lambda x: ops.lt(x, 1)),
    math.atanh: _function(ops.atanh, lambda x: ops.le(1, ops.absolute(x))),
    math.pow: _function(_power, _bad_power, grows=True),
    math.fmod: _function(ops.fmod, _bad_remainder),
    math.lgamma: _function(_log_gamma, lambda x: ops.bit_and(_is_pole(x), _is_finite(x)), True),
    math.gamma: _function(_gamma, _is_pole, grows=True),
    math.hypot: _function(_hypot),
    math.dist: lambda p, q: MATH[math.hypot](*(a - b for a, b in zip(p, q, strict=True))),
    math.fabs: _function(ops.absolute),
    math.degrees: _function(lambda x: ops.mul(x, 180 / math.pi)),
    math.radians: _function(lambda x: ops.mul(x, math.pi / 180)),
    math.isnan: _function(lambda x: ops.ne(x, x)),
    math.isinf: _function(_is_infinite),
    math.isfinite: _function(_is_finite),
    math.isclose: _is_close,
    math.floor: lambda x: to_int(x, ops.floor),
    math.ceil: lambda x: to_int(x, ops.ceil),
    math.trunc: to_int,
    math.modf: _parts,
    math.ldexp: _function(_scaled, grows=True),
    math.frexp: lambda x: tuple(python_number(y.value) for y in FUNCTIONS[np.frexp](wrap(real(x)))),
}  # fmt: skip
