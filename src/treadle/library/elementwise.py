"""NumPy's elementwise functions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from treadle.graph import ops
from treadle.graph.dtypes import BOOL, INT64, UINT64, kind
from treadle.graph.ir import Value
from treadle.library.registry import implements, method
from treadle.library.ufuncs import Ufunc, deliver
from treadle.tracing.operands import (
    broadcast_all,
    lift,
    require,
    result_type,
    supported,
    value_of,
)
from treadle.tracing.tracer import Form, wrap

Build = Callable[..., Value]


def _on_bools(logical: Build, otherwise: Build) -> Build:
    return lambda *xs: (logical if xs[0].dtype == BOOL else otherwise)(*xs)


def _on_floats(build: Build) -> Build:
    """A rounding function, which leaves integers as they are."""
    return lambda x: build(x) if kind(x.dtype) == "f" else x


def _as_bools(build: Build) -> Build:
    return lambda *xs: build(*(ops.cast(x, dtype=BOOL) for x in xs))


def _comparison(build: Build, swap: bool = False) -> Build:
    def compare(a: Value, b: Value) -> Value:
        a, b = (b, a) if swap else (a, b)
        if a.dtype == b.dtype:
            return build(a, b)
        # An int64 and a uint64: a negative one is the smaller, whatever its bits.
        negative = ops.lt(a if a.dtype == INT64 else b, 0)
        then = build(*(ops.constant(int(x.dtype == UINT64)) for x in (a, b)))
        return ops.select(negative, then, build(*(ops.cast(x, dtype=UINT64) for x in (a, b))))

    return compare


def _power(base: Value, exponent: Value) -> Value:
    number = ops.uniform(exponent)
    if kind(base.dtype) == "i":
        message = "Integers to negative integer powers are not allowed."
        require(ops.le(0, exponent), ValueError, message)
    if number in (1, 2, 3, 4):
        half = base if number == 1 else ops.mul(base, base)
        return half if number < 3 else ops.mul(half, base if number == 3 else half)
    if number == 0.5:
        return ops.sqrt(base)
    if number == -1 and kind(base.dtype) == "f":
        return ops.div(1, base)
    return ops.power(base, exponent)


def _sign(x: Value) -> Value:
    steps = ops.sub(ops.cast(ops.lt(0, x), dtype=x.dtype), ops.cast(ops.lt(x, 0), dtype=x.dtype))
    return ops.select(ops.ne(x, x), x, steps) if kind(x.dtype) == "f" else steps


def _is_infinite(x: Value) -> Value:
    return ops.eq(ops.absolute(x), np.inf) if kind(x.dtype) == "f" else ops.full(x.shape, 0, BOOL)


def _is_finite(x: Value) -> Value:
    return ops.lt(ops.absolute(x), np.inf) if kind(x.dtype) == "f" else ops.full(x.shape, 1, BOOL)


add = Ufunc(np.add, _on_bools(ops.bit_or, ops.add))
subtract = Ufunc(np.subtract, ops.sub)
multiply = Ufunc(np.multiply, _on_bools(ops.bit_and, ops.mul))
divide = true_divide = Ufunc(np.divide, ops.div)
floor_divide = Ufunc(np.floor_divide, ops.floordiv)
remainder = mod = Ufunc(np.remainder, ops.mod)
fmod = Ufunc(np.fmod, ops.fmod)
divmod = Ufunc(np.divmod, lambda a, b: (ops.floordiv(a, b), ops.mod(a, b)))
power = pow = Ufunc(np.power, _power)
square = Ufunc(np.square, lambda x: ops.mul(x, x))
negative = Ufunc(np.negative, ops.neg)
positive = Ufunc(np.positive, ops.copy)
absolute = abs = Ufunc(np.absolute, _on_bools(ops.copy, ops.absolute))
sign = Ufunc(np.sign, _sign)
maximum = Ufunc(np.maximum, _on_bools(ops.bit_or, ops.maximum))
minimum = Ufunc(np.minimum, _on_bools(ops.bit_and, ops.minimum))

equal = Ufunc(np.equal, _comparison(ops.eq))
not_equal = Ufunc(np.not_equal, _comparison(ops.ne))
less = Ufunc(np.less, _comparison(ops.lt))
less_equal = Ufunc(np.less_equal, _comparison(ops.le))
greater = Ufunc(np.greater, _comparison(ops.lt, swap=True))
greater_equal = Ufunc(np.greater_equal, _comparison(ops.le, swap=True))
isnan = Ufunc(np.isnan, lambda x: ops.ne(x, x))
isinf = Ufunc(np.isinf, _is_infinite)
isfinite = Ufunc(np.isfinite, _is_finite)

logical_and = Ufunc(np.logical_and, _as_bools(ops.bit_and))
logical_or = Ufunc(np.logical_or, _as_bools(ops.bit_or))
logical_xor = Ufunc(np.logical_xor, _as_bools(ops.bit_xor))
logical_not = Ufunc(np.logical_not, _as_bools(ops.invert))
bitwise_and = Ufunc(np.bitwise_and, ops.bit_and)
bitwise_or = Ufunc(np.bitwise_or, ops.bit_or)
bitwise_xor = Ufunc(np.bitwise_xor, ops.bit_xor)
invert = bitwise_invert = bitwise_not = Ufunc(np.invert, ops.invert)
left_shift = bitwise_left_shift = Ufunc(np.left_shift, ops.shift_left)
right_shift = bitwise_right_shift = Ufunc(np.right_shift, ops.shift_right)

floor = Ufunc(np.floor, _on_floats(ops.floor))
ceil = Ufunc(np.ceil, _on_floats(ops.ceil))
trunc = Ufunc(np.trunc, _on_floats(ops.trunc))
rint = Ufunc(np.rint, ops.rint)
copysign = Ufunc(np.copysign, ops.copysign)
sqrt = Ufunc(np.sqrt, ops.sqrt)
cbrt = Ufunc(np.cbrt, ops.cbrt)
hypot = Ufunc(np.hypot, ops.hypot)
exp = Ufunc(np.exp, ops.exp)
exp2 = Ufunc(np.exp2, ops.exp2)
expm1 = Ufunc(np.expm1, ops.expm1)
log = Ufunc(np.log, ops.log)
log2 = Ufunc(np.log2, ops.log2)
log10 = Ufunc(np.log10, ops.log10)
log1p = Ufunc(np.log1p, ops.log1p)
sin = Ufunc(np.sin, ops.sin)
cos = Ufunc(np.cos, ops.cos)
tan = Ufunc(np.tan, ops.tan)
arcsin = asin = Ufunc(np.arcsin, ops.asin)
arccos = acos = Ufunc(np.arccos, ops.acos)
arctan = atan = Ufunc(np.arctan, ops.atan)
arctan2 = atan2 = Ufunc(np.arctan2, ops.atan2)
sinh = Ufunc(np.sinh, ops.sinh)
cosh = Ufunc(np.cosh, ops.cosh)
tanh = Ufunc(np.tanh, ops.tanh)
arcsinh = asinh = Ufunc(np.arcsinh, ops.asinh)
arccosh = acosh = Ufunc(np.arccosh, ops.acosh)
arctanh = atanh = Ufunc(np.arctanh, ops.atanh)


@implements(np.where)
def where(condition: Any, x: Any = None, y: Any = None, /) -> Any:
    if x is None and y is None:
        return np.nonzero(lift(condition))
    dtype = result_type(x, y)
    operands = [value_of(condition, BOOL), value_of(x, dtype), value_of(y, dtype)]
    return wrap(ops.select(*broadcast_all(operands)), Form.ARRAY)


@method("clip")
@implements(np.clip)
def clip(
    a: Any,
    a_min: Any = None,
    a_max: Any = None,
    out: Any = None,
    *,
    min: Any = None,
    max: Any = None,
) -> Any:
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    clipped = a if low is None else maximum(a, low)
    return deliver(value_of(clipped if high is None else minimum(clipped, high)), out)


@method("astype")
@implements(np.astype)
def astype(x: Any, dtype: Any, /, *, copy: bool = True, **_: Any) -> Any:
    x, dtype = lift(x), supported(dtype)
    if x.dtype == dtype and not copy:
        return x
    value = ops.cast(x.value, dtype=dtype) if x.dtype != dtype else ops.copy(x.value)
    return wrap(value, Form.ARRAY if x.form is Form.ARRAY else None)
