"""Elementwise primitives. Operands have equal shapes and dtypes: nothing here promotes."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from treadle.graph import layout, sizes
from treadle.graph.build import constant, emit
from treadle.graph.dtypes import BOOL, INT64, Array, DType, kind, real_of
from treadle.graph.ir import Primitive, Value, ensure

# The kinds of dtype that each primitive takes, by name.
KINDS: dict[str, str] = {}
SMALL_ARRAY = 1 << 14  # Up to so many elements, reading them in fewer bytes saves no time.


class Elementwise(Primitive):
    """Calling one builds a node. Scalars, and Python numbers, stretch to the other operands."""

    def __call__(self, *operands: Value | complex, **params: Any) -> Value:
        values = [x for x in operands if isinstance(x, Value)]
        shape = max((x.shape for x in values), key=len)
        dtype = values[-1].dtype
        inputs = [x if isinstance(x, Value) else constant(x, dtype) for x in operands]
        inputs = [x if x.shape else layout.broadcast(x, shape) for x in inputs]
        return emit(self, *inputs, **params)[0]


def _define(
    name: str,
    function: Callable[..., Any],
    kinds: str = "biufc",
    result: Callable[..., DType] = lambda dtype: dtype,
    shortcut: Callable[..., Value | None] | None = None,
) -> Elementwise:
    def infer(*operands: Value, **params: Any) -> Value:
        last = operands[-1]
        ensure(kind(last.dtype) in kinds, name, "does not take", last.dtype)
        for k, x in enumerate(operands[:-1]):
            has_dtype = x.dtype == last.dtype or (name == "select" and not k)
            ensure(has_dtype and x.shape == last.shape, name, "of", operands)
        return Value(result(last.dtype, *params.values()), last.shape)

    def evaluate(*arrays: Array, **params: Any) -> Array:
        with np.errstate(all="ignore"):
            dtype = result(arrays[-1].dtype, *params.values())
            return np.asarray(function(*arrays, **params)).astype(dtype, copy=False)

    def simplify(*operands: Value, **params: Any) -> Value | None:
        if shortcut is not None and (short := shortcut(*operands, **params)) is not None:
            return short
        if operands[0].shape:
            scalars = [scalar for x in operands if (scalar := layout.splat(x)) is not None]
            if len(scalars) == len(operands):
                return layout.broadcast(emit(op, *scalars, **params)[0], operands[0].shape)
        if name == "cast" and is_large_widening(operands[0], params["dtype"]):
            return None  # A product may read it as it is: see `passes/small.py`.
        arrays = layout.foldable(operands)
        return None if arrays is None else constant(evaluate(*arrays, **params))

    op = Elementwise(name, infer, evaluate, simplify, elementwise=True)
    KINDS[name] = kinds
    return op


def is_large_widening(x: Value, dtype: DType) -> bool:
    """Whether a cast makes 32-bit numbers of a large matrix of smaller ones."""
    if x.rank < 2 or x.dtype.itemsize > 2 or x.dtype == BOOL or dtype.itemsize != 4:
        return False
    return not sizes.at_least(SMALL_ARRAY, sizes.product(x.shape))


def uniform(x: Value) -> Any:
    """The Python number that every element of `x` is known to be, or None."""
    scalar = layout.splat(x)
    return None if scalar is None or scalar.data is None else scalar.data.item()


def _neutral(number: int, kinds: str, either: bool = True) -> Callable[..., Value | None]:
    """The shortcut for an operand that changes nothing. A float plus zero is not one: -0.0."""

    def shortcut(a: Value, b: Value) -> Value | None:
        if kind(a.dtype) not in kinds:
            return None
        return a if uniform(b) == number else b if either and uniform(a) == number else None

    return shortcut


def _logic(absorbing: bool) -> Callable[..., Value | None]:
    def shortcut(a: Value, b: Value) -> Value | None:
        for x, other in ((a, b), (b, a)):
            if x.dtype == BOOL and (truth := uniform(x)) is not None:
                return x if truth == absorbing else other
        return a if a is b else None

    return shortcut


def _select(condition: Value, a: Value, b: Value) -> Value | None:
    truth = uniform(condition)
    if truth is None and condition in (a, b):  # As from `p and q`: there its value is known.
        return select(condition, True if a is condition else a, False if b is condition else b)
    return a if a is b or truth else None if truth is None else b


def _proved(gap: int | None, equal: bool = True) -> Callable[..., Value | None]:
    """The shortcut for comparing sizes: `a + gap <= b`, or with no gap `(a == b) == equal`."""

    def shortcut(a: Value, b: Value) -> Value | None:
        if a is b and gap is None and (made := a.made_by(cast)) and made.inputs[0].dtype == INT64:
            return layout.broadcast(constant(equal), a.shape)  # An integer never becomes a NaN.
        if a.shape or a.dtype != INT64:
            return None
        lead = layout.as_size(b) - layout.as_size(a)
        if gap is None:
            apart = sizes.at_least(lead, 1) or sizes.at_least(-1, lead)
            return constant((lead == 0) == equal) if apart or lead == 0 else None
        holds = sizes.at_least(lead, gap)
        return constant(holds) if holds or sizes.at_least(gap - 1, lead) else None

    return shortcut


def _undo_invert(x: Value) -> Value | None:
    return x.node.inputs[0] if x.node is not None and x.node.op is invert else None


def _power(base: Array, exponent: Array) -> Any:
    if base.dtype.kind == "i":  # A negative exponent is refused before it gets here.
        exponent = np.maximum(exponent, 0)
    if base.dtype.kind == "f":  # NumPy may take a square root, which differs at -inf and -0.0.
        base = np.where((exponent == 0.5) & ((base == 0) | np.isinf(base)), np.abs(base), base)
    return np.power(base, exponent)


def _exactly(function: Callable[[int, int], Any]) -> Callable[[Array, Array], Any]:
    """A function of Python's ints, which never wrap, as one of arrays."""
    return lambda a, b: np.asarray(np.frompyfunc(function, 2, 1)(a, b), object)


def _fitting(name: str) -> Elementwise:
    """Whether an operation on int64s gives the true result."""
    fits = _exactly(lambda a, b: -(2**63) <= getattr(operator, name)(a, b) < 2**63)
    return _define(f"{name}_fits", fits, "i", _truth)


def _special(name: str) -> Callable[[Array], Any]:
    def function(x: Array) -> Any:
        import scipy.special

        return getattr(scipy.special, name)(x.astype(np.float64))

    return function


def _cast(x: Array, *, dtype: DType) -> Array:
    return (x.real if x.dtype.kind == "c" and dtype.kind not in "bc" else x).astype(dtype)


def _complex(real: Array, imag: Array) -> Array:
    joined = real.astype(f"c{2 * real.itemsize}")
    joined.imag = imag
    return joined


def _same_type(x: Value, *, dtype: DType) -> Value | None:
    return x if x.dtype == dtype else None


def _truth(dtype: DType) -> DType:
    return BOOL


def _given(old: DType, new: DType) -> DType:
    return new


add = _define("add", np.add, "iufc", shortcut=_neutral(0, "iu"))
sub = _define("sub", np.subtract, "iufc", shortcut=_neutral(0, "iu", either=False))
mul = _define("mul", np.multiply, "iufc", shortcut=_neutral(1, "iuf"))
div = _define("div", np.divide, "fc", shortcut=_neutral(1, "f", either=False))
floordiv = _define("floordiv", np.floor_divide, "iuf")
mod = _define("mod", np.remainder, "iuf")  # The sign of the divisor.
fmod = _define("fmod", np.fmod, "iuf")  # The sign of the dividend.
power = _define("power", _power, "iufc")
neg = _define("neg", np.negative, "iufc")
absolute = _define("absolute", np.absolute, "iufc", real_of)
maximum = _define("maximum", np.maximum, "iuf")  # A NaN wins.
minimum = _define("minimum", np.minimum, "iuf")
mul_high = _define("mul_high", _exactly(lambda a, b: a * b >> 64), "u")  # Of uint64s alone.
add_fits, sub_fits, mul_fits = map(_fitting, ("add", "sub", "mul"))

eq = _define("eq", np.equal, result=_truth, shortcut=_proved(None))
ne = _define("ne", np.not_equal, result=_truth, shortcut=_proved(None, False))
lt = _define("lt", np.less, "biuf", _truth, _proved(1))
le = _define("le", np.less_equal, "biuf", _truth, _proved(0))
select = _define("select", np.where, shortcut=_select)

bit_and = _define("bit_and", np.bitwise_and, "biu", shortcut=_logic(False))
bit_or = _define("bit_or", np.bitwise_or, "biu", shortcut=_logic(True))
bit_xor = _define("bit_xor", np.bitwise_xor, "biu")
invert: Elementwise = _define("invert", np.invert, "biu", shortcut=_undo_invert)
shift_left = _define("shift_left", np.left_shift, "iu")  # Any count is defined, as in NumPy.
shift_right = _define("shift_right", np.right_shift, "iu")

cast = _define("cast", _cast, result=_given, shortcut=_same_type)
bitcast = _define("bitcast", lambda x, *, dtype: x.view(dtype), "iuf", _given, _same_type)
# The identity. It keeps later views from looking through to an array that is about to be updated.
copy = _define("copy", lambda x: x, shortcut=lambda x: None if x.shape else x)

real = _define("real", np.real, "c", real_of)
imag = _define("imag", np.imag, "c", real_of)
make_complex = _define("make_complex", _complex, "f", lambda t: np.dtype(f"c{2 * t.itemsize}"))

floor = _define("floor", np.floor, "f")
ceil = _define("ceil", np.ceil, "f")
trunc = _define("trunc", np.trunc, "f")
rint = _define("rint", np.rint, "f")
copysign = _define("copysign", np.copysign, "f")
sqrt = _define("sqrt", np.sqrt, "fc")
cbrt = _define("cbrt", np.cbrt, "f")
hypot = _define("hypot", np.hypot, "f")
exp = _define("exp", np.exp, "fc")
exp2 = _define("exp2", np.exp2, "fc")
expm1 = _define("expm1", np.expm1, "fc")
log = _define("log", np.log, "fc")
log2 = _define("log2", np.log2, "fc")
log10 = _define("log10", np.log10, "fc")
log1p = _define("log1p", np.log1p, "fc")
sin = _define("sin", np.sin, "fc")
cos = _define("cos", np.cos, "fc")
tan = _define("tan", np.tan, "fc")
asin = _define("asin", np.arcsin, "fc")
acos = _define("acos", np.arccos, "fc")
atan = _define("atan", np.arctan, "fc")
atan2 = _define("atan2", np.arctan2, "f")
sinh = _define("sinh", np.sinh, "fc")
cosh = _define("cosh", np.cosh, "fc")
tanh = _define("tanh", np.tanh, "fc")
asinh = _define("asinh", np.arcsinh, "fc")
acosh = _define("acosh", np.arccosh, "fc")
atanh = _define("atanh", np.arctanh, "fc")
erf = _define("erf", _special("erf"), "f")
erfc = _define("erfc", _special("erfc"), "f")
lgamma = _define("lgamma", _special("gammaln"), "f")
