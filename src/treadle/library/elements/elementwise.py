"""NumPy's elementwise functions."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from treadle.errors import TraceError
from treadle.graph import formula, ops
from treadle.graph.dtypes import BOOL, FLOAT32, INT64, UINT64, DType, kind
from treadle.graph.formula import Term
from treadle.graph.ir import Value
from treadle.library.arguments import as_array, on_cpu, ordinary, refuse
from treadle.library.registry import implements, method
from treadle.library.ufuncs import Ufunc, contiguous, deliver, laid_out
from treadle.tracing.dispatch import FUNCTIONS
from treadle.tracing.operands import (
    broadcast_all,
    lift,
    require,
    result_type,
    supported,
    value_of,
)
from treadle.tracing.tracer import Form, Tracer, wrap
from treadle.transforms.partials import with_slopes_of

Build = Callable[..., Value]


def _on_bools(logical: Build, otherwise: Build) -> Build:
    return lambda *xs: (logical if xs[0].dtype == BOOL else otherwise)(*xs)


def _on_floats(build: Build) -> Build:
    """A rounding function, which leaves integers as they are."""
    return lambda x: build(x) if kind(x.dtype) == "f" else x


def _as_bools(build: Build) -> Build:
    return lambda *xs: build(*(ops.cast(x, dtype=BOOL) for x in xs))


def in_float32(build: Callable[..., Any]) -> Callable[..., Any]:
    """A function of several steps, which rounds 16-bit floats only at its end."""

    def widened(*xs: Value) -> Any:
        dtype = xs[0].dtype
        if dtype.itemsize > 2 or kind(dtype) != "f":
            return build(*xs)

        def narrow(y: Value) -> Value:
            return ops.cast(y, dtype=dtype) if y.dtype == FLOAT32 else y

        made = build(*(ops.cast(x, dtype=FLOAT32) if x.dtype == dtype else x for x in xs))
        return tuple(map(narrow, made)) if isinstance(made, tuple) else narrow(made)

    return widened


def is_nan(x: Value) -> Value:
    return ops.ne(x, x) if kind(x.dtype) in "fc" else ops.full(x.shape, False, BOOL)


def _comparison(build: Build, swap: bool = False) -> Build:
    def compare(a: Value, b: Value) -> Value:
        a, b = (b, a) if swap else (a, b)
        if kind(a.dtype) == "c" and build in (ops.lt, ops.le):  # By real part, then imaginary.
            (p, q), (r, s) = ((ops.real(x), ops.imag(x)) for x in (a, b))
            smaller = ops.bit_and(ops.lt(p, r), ops.bit_and(ops.eq(q, q), ops.eq(s, s)))
            return ops.bit_or(smaller, ops.bit_and(ops.eq(p, r), build(q, s)))
        if a.dtype == b.dtype:
            return build(a, b)
        # An int64 and a uint64: a negative one is the smaller, whatever its bits.
        negative = ops.lt(a if a.dtype == INT64 else b, 0)
        then = build(*(ops.constant(int(x.dtype == UINT64)) for x in (a, b)))
        return ops.select(negative, then, build(*(ops.cast(x, dtype=UINT64) for x in (a, b))))

    return compare


def _extreme(largest: bool, skip_nan: bool = False) -> Build:
    def build(a: Value, b: Value) -> Value:
        if a.dtype == BOOL:
            return (ops.bit_or if largest else ops.bit_and)(a, b)
        if kind(a.dtype) == "c":
            first = _comparison(ops.le, swap=largest)(a, b)
            return ops.select(ops.bit_or(first, is_nan(b if skip_nan else a)), a, b)
        if skip_nan:
            a, b = ops.select(is_nan(a), b, a), ops.select(is_nan(b), a, b)
        return (ops.maximum if largest else ops.minimum)(a, b)

    return build


def _power(base: Value, exponent: Value) -> Value:
    number = ops.uniform(exponent)
    if kind(base.dtype) == "i":
        message = "Integers to negative integer powers are not allowed."
        require(ops.le(0, exponent), ValueError, message)
    if number in (1, 2):
        return base if number == 1 else ops.mul(base, base)
    if number in (3, 4) and kind(base.dtype) != "c":
        squared = ops.mul(base, base)
        return ops.mul(squared, base if number == 3 else squared)
    if number == 0.5 and kind(base.dtype) == "f":  # A bare root differs at -inf and -0.0.
        root = Term(ops.sqrt(base))
        return with_slopes_of(formula.where(Term(base).eq(-np.inf), np.inf, root + 0), root).value
    if number == -1 and kind(base.dtype) == "f":
        return ops.div(1, base)
    return ops.power(base, exponent)


class _Power(Ufunc):
    """NumPy takes a square root if the exponent is the one number 0.5, in some dtypes."""

    def __init__(self, dtypes: str) -> None:
        super().__init__(np.power, _power)
        self.dtypes = dtypes

    def builder(self, values: list[Value]) -> Callable[..., Any]:
        base, exponent = values
        spread = broadcast_all(values)[1]
        varies = spread.shape == exponent.shape or any(map(any, ops.unview(spread)[1].steps))
        if base.dtype.char not in self.dtypes or (exponent.shape and varies):
            return self.build
        if ops.uniform(exponent) == 0.5:
            return lambda base, _: ops.sqrt(base)
        return (
            _root_at_half
            if kind(base.dtype) == "f" and ops.uniform(exponent) is None
            else self.build
        )


def _root_at_half(base: Value, exponent: Value) -> Value:
    """A power, but for the two bases whose square root is something else."""
    x, power = Term(base), Term(ops.power(base, exponent))
    root = formula.where(x.eq(-np.inf), np.nan, formula.copysign(power, x))
    return with_slopes_of(formula.where(Term(exponent).eq(0.5), root, power), power).value


def _reciprocal(x: Value) -> Value:
    if kind(x.dtype) in "fc":
        return ops.div(1, x)
    return ops.select(ops.eq(ops.absolute(x), 1), x, ops.constant(0, x.dtype))


def _sign(x: Value) -> Value:
    if kind(x.dtype) == "c":
        return _direction(ops.real(x), ops.imag(x))
    steps = ops.sub(ops.cast(ops.lt(0, x), dtype=x.dtype), ops.cast(ops.lt(x, 0), dtype=x.dtype))
    if kind(x.dtype) != "f":
        return steps
    steps = ops.copysign(steps, x) if x.dtype.kind == "V" else steps  # bfloat16 keeps a -0.0.
    return ops.select(is_nan(x), np.nan, steps)


def _direction(re: Value, im: Value) -> Value:
    """`z / abs(z)`, which is 0 at 0, and lies on an axis if one part is infinite."""
    length, far_re, far_im = ops.hypot(re, im), _is_infinite(re), _is_infinite(im)
    length = ops.select(ops.eq(length, 0), 1, length)
    on_axis = ops.bit_xor(far_re, far_im)
    parts = (
        ops.select(on_axis, ops.select(far, _sign(x), 0), ops.div(x, length))
        for x, far in ((re, far_re), (im, far_im))
    )
    return ops.make_complex(*parts)


def _is_infinite(x: Value) -> Value:
    if kind(x.dtype) == "c":
        return ops.bit_or(_is_infinite(ops.real(x)), _is_infinite(ops.imag(x)))
    return ops.eq(ops.absolute(x), np.inf) if kind(x.dtype) == "f" else ops.full(x.shape, 0, BOOL)


def _is_finite(x: Value) -> Value:
    if kind(x.dtype) == "c":
        return ops.bit_and(_is_finite(ops.real(x)), _is_finite(ops.imag(x)))
    return ops.lt(ops.absolute(x), np.inf) if kind(x.dtype) == "f" else ops.full(x.shape, 1, BOOL)


def _conjugate(x: Value) -> Value:
    if kind(x.dtype) != "c":
        return ops.copy(x)
    return ops.make_complex(ops.real(x), ops.neg(ops.imag(x)))


def _rint(x: Value) -> Value:
    if kind(x.dtype) != "c":
        return ops.rint(x)
    return ops.make_complex(ops.rint(ops.real(x)), ops.rint(ops.imag(x)))


def _log_of_sum(exp: Build, scale: float) -> Build:
    def build(a: Value, b: Value) -> Value:
        # Selects, where `maximum` and `abs` would do, give the right derivative at a tie.
        ordered = ops.le(b, a)
        large, small = ops.select(ordered, a, b), ops.select(ordered, b, a)
        same_infinity = ops.bit_and(ops.eq(a, b), _is_infinite(a))
        gap = ops.select(same_infinity, 0, ops.sub(small, large))
        return ops.add(large, ops.mul(ops.log1p(exp(gap)), scale))

    return in_float32(build)


def _heaviside(x: Value, at_zero: Value) -> Value:
    return ops.select(ops.eq(x, 0), at_zero, ops.maximum(_sign(x), 0))


def _scaled(factor: float) -> Build:
    return in_float32(lambda x: ops.mul(x, factor))


add = Ufunc(np.add, _on_bools(ops.bit_or, ops.add))
subtract = Ufunc(np.subtract, ops.sub)
multiply = Ufunc(np.multiply, _on_bools(ops.bit_and, ops.mul))
divide = true_divide = Ufunc(np.divide, ops.div)
floor_divide = Ufunc(np.floor_divide, ops.floordiv)
remainder = mod = Ufunc(np.remainder, ops.mod)
fmod = Ufunc(np.fmod, ops.fmod)
divmod = Ufunc(np.divmod, lambda a, b: (ops.floordiv(a, b), ops.mod(a, b)))
scalar_power = _Power("")  # `**` between scalars, which is C's `pow`.
array_power = _Power("efdFD")  # An array `**` a Python number.
power = pow = _Power("fdFD")  # The last one is the one that NumPy's name finds.
square = Ufunc(np.square, lambda x: ops.mul(x, x))
negative = Ufunc(np.negative, ops.neg)
positive = Ufunc(np.positive, ops.copy)
absolute = abs = Ufunc(np.absolute, _on_bools(ops.copy, ops.absolute))
sign = Ufunc(np.sign, _sign)
maximum = Ufunc(np.maximum, _extreme(True))
minimum = Ufunc(np.minimum, _extreme(False))
fmax = Ufunc(np.fmax, _extreme(True, skip_nan=True))
fmin = Ufunc(np.fmin, _extreme(False, skip_nan=True))
fabs = Ufunc(np.fabs, ops.absolute)
float_power = Ufunc(np.float_power, ops.power)
reciprocal = Ufunc(np.reciprocal, _reciprocal)
conjugate = conj = Ufunc(np.conjugate, _conjugate)
heaviside = Ufunc(np.heaviside, _heaviside)

equal = Ufunc(np.equal, _comparison(ops.eq))
not_equal = Ufunc(np.not_equal, _comparison(ops.ne))
less = Ufunc(np.less, _comparison(ops.lt))
less_equal = Ufunc(np.less_equal, _comparison(ops.le))
greater = Ufunc(np.greater, _comparison(ops.lt, swap=True))
greater_equal = Ufunc(np.greater_equal, _comparison(ops.le, swap=True))
isnan = Ufunc(np.isnan, is_nan)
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
rint = Ufunc(np.rint, _rint)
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
logaddexp = Ufunc(np.logaddexp, _log_of_sum(ops.exp, 1))
logaddexp2 = Ufunc(np.logaddexp2, _log_of_sum(ops.exp2, 1 / np.log(2)))
deg2rad = Ufunc(np.deg2rad, _scaled(np.pi / 180))
radians = Ufunc(np.radians, deg2rad.build)
rad2deg = Ufunc(np.rad2deg, _scaled(180 / np.pi))
degrees = Ufunc(np.degrees, rad2deg.build)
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
    if x is None or y is None:
        refuse("either both or neither of x and y should be given", ValueError)
    operands = [lift(condition), lift(x), lift(y)]
    dtype = result_type(*operands[1:])
    values = [value_of(operands[0], BOOL), *(_choice(z, dtype) for z in operands[1:])]
    return laid_out(wrap(ops.select(*broadcast_all(values)), Form.ARRAY), "K", *operands)


@functools.cache
def _where_wraps() -> bool:
    """Newer releases refuse a Python int that does not fit."""
    try:
        return bool(np.where(False, np.uint8(0), 257) == 1)
    except OverflowError:
        return False


def _choice(x: Tracer, dtype: DType) -> Value:
    if x.weak and x.dtype == INT64 and kind(dtype) in "iu" and _where_wraps():
        if dtype == UINT64:  # The number may need all 64 bits.
            return value_of(x + (x < 0) * 2**64, dtype)
        return ops.cast(value_of(x, INT64), dtype=dtype)
    return value_of(x, dtype)


def _bound(a: Tracer, bound: Any, is_low: bool) -> Any:
    """A bound for `clip`. A Python int beyond the end of an integer type clips nothing."""
    if bound is None or kind(a.dtype) not in "iu":
        return bound
    end = np.iinfo(a.dtype).min if is_low else np.iinfo(a.dtype).max
    if type(bound) is int:
        return None if (bound <= end if is_low else bound >= end) else bound
    if isinstance(bound, Tracer) and bound.weak and bound.dtype == INT64 and end < 2**63:
        return wrap((ops.maximum if is_low else ops.minimum)(bound.value, end), Form.PYTHON)
    return bound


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
    dtype: Any = None,
    casting: Any = "same_kind",
    where: Any = True,
) -> Any:
    a = as_array(a)
    low = _bound(a, min if a_min is None else a_min, True)
    high = _bound(a, max if a_max is None else a_max, False)
    bounds = [(f, lift(x)) for f, x in ((maximum, low), (minimum, high)) if x is not None]
    own = ordinary(a.dtype) if len(bounds) == 2 else a.dtype
    dtype = result_type(own, *(x for _, x in bounds)) if dtype is None else supported(dtype)
    value = value_of(a, dtype)
    for function, bound in bounds:
        value = function.build(*broadcast_all([value, value_of(bound, dtype)]))
    return laid_out(wrap(value), "K", a) if out is None else deliver(value, out, casting, where)


@implements(np.astype)
def astype(x: Any, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Any:
    on_cpu(device)
    return _astype(lift(x), dtype, copy=copy)


@method("astype")
def _astype(
    x: Tracer,
    dtype: Any,
    order: str = "K",
    casting: Any = "unsafe",
    subok: bool = True,
    copy: bool = True,
) -> Any:
    if (convert := FUNCTIONS.get((type(np.dtype(dtype)), "astype_from"))) is not None:
        return convert(x, np.dtype(dtype))
    dtype = supported(dtype)
    if not np.can_cast(x.dtype, dtype, casting):
        refuse(f"cannot cast from {x.dtype} to {dtype} with casting rule {casting!r}", TraceError)
    if x.dtype == dtype and not copy and not x.weak:
        return contiguous(x, order)
    value = ops.cast(x.value, dtype=dtype) if x.dtype != dtype else ops.copy(x.value)
    return laid_out(wrap(value, Form.ARRAY if x.form is Form.ARRAY else None), order, x)
