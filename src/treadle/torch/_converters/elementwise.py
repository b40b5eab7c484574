"""Operators that work element by element. Their gradients at kinks are PyTorch's."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import treadle as td
from treadle.graph import formula, ops
from treadle.graph.dtypes import BOOL, INT64, kind
from treadle.library.elements.elementwise import scalar_power
from treadle.library.nn import activations
from treadle.torch._converters.arguments import (
    along,
    converted,
    decline_if,
    demand,
    factor,
    promoted,
    scaled,
    working,
)
from treadle.torch._importer import current_node, result_dtype
from treadle.torch._metadata import example, operators, tensors_in
from treadle.torch._registry import converts
from treadle.tracing.dispatch import FUNCTIONS
from treadle.tracing.operands import axis_of
from treadle.tracing.tracer import Tracer

Formula = Callable[..., Any]


def _operators(names: str) -> list[Any]:
    """These ATen operators, and the primitives of the same names that decompositions use."""
    return [op for name in names.split() for op in operators(f"{name} prims::{name}")]


def _promoting(names: str, function: Formula) -> None:
    """All operands take the result's dtype."""
    converts(*_operators(names))(lambda *operands: function(*map(working, operands)))


_AS_IN_NUMPY = (
    "acos acosh asin asinh atan atanh atan2 ceil floor trunc cos cosh sin sinh tan tanh exp exp2 "
    "expm1 log log2 log10 log1p sqrt hypot copysign maximum minimum bitwise_and bitwise_or "
    "bitwise_xor bitwise_not"
)
for _name in _AS_IN_NUMPY.split():
    _promoting(_name, getattr(td, _name))
for _name in ("fmax", "fmin", "gcd", "lcm", "logaddexp", "logaddexp2"):
    _promoting(_name, getattr(np, _name))
_promoting("neg", td.negative)
_promoting("__and__", td.bitwise_and)
_promoting("__or__", td.bitwise_or)
_promoting("__xor__", td.bitwise_xor)
_promoting("__lshift__ bitwise_left_shift", td.left_shift)
_promoting("__rshift__ bitwise_right_shift", td.right_shift)
_promoting("reciprocal", lambda x: 1 / x)
_promoting("rsqrt", lambda x: 1 / td.sqrt(x))
_promoting("sigmoid", activations.sigmoid)
_promoting("silu", activations.silu)
_promoting("relu", activations.relu)
_promoting("conj_physical _conj_physical", np.conjugate)
_promoting("erf", lambda x: ops.erf(x.value))
_promoting("erfc", lambda x: ops.erfc(x.value))
_promoting("lgamma", lambda x: ops.lgamma(x.value))
converts(*_operators("mul"))(lambda a, b: working(a) * factor(b))
converts("max.other")(lambda a, b: td.maximum(working(a), working(b)))
converts("min.other")(lambda a, b: td.minimum(working(a), working(b)))
converts("add")(lambda a, b, alpha=1: working(a) + scaled(b, alpha))
converts("sub")(lambda a, b, alpha=1: working(a) - scaled(b, alpha))
converts("rsub")(lambda a, b, alpha=1: working(b) - scaled(a, alpha))
converts("round.default")(lambda x: x if kind(x.dtype) in "biu" else td.rint(x))
converts("gelu")(lambda x, approximate="none": activations.gelu(x, approximate))
converts("isnan")(td.isnan)
converts("isinf")(td.isinf)
converts("isfinite")(td.isfinite)
converts("signbit")(np.signbit)
converts("angle")(lambda x: np.angle(x) if kind(x.dtype) == "c" else _real_angle(working(x)))
converts("complex")(lambda a, b: formula.make_complex(*_terms(a, b)).value)
for _name in ("logical_and", "logical_or", "logical_xor", "logical_not"):
    converts(_name)(getattr(td, _name))


def _terms(*operands: Tracer) -> list[formula.Term]:
    return [formula.Term(x.value) for x in td.broadcast_arrays(*operands)]


def _real_angle(x: Any) -> Any:
    return td.where(td.isnan(x), x, td.where(x < 0, math.pi, 0.0))


def _special(name: str, *operands: Any) -> Any:
    import scipy.special

    function = getattr(scipy.special, name)
    decline_if(function not in FUNCTIONS, f"the function {name}")
    return FUNCTIONS[function](*operands)


for _name, _scipy in {
    "digamma": "digamma",
    "erfinv": "erfinv",
    "i0": "i0",
    "igamma": "gammainc",
    "igammac": "gammaincc",
    "special_erfcx": "erfcx",
    "special_i0e": "i0e",
    "special_i1": "i1",
    "special_i1e": "i1e",
    "special_log_ndtr": "log_ndtr",
    "special_ndtri": "ndtri",
}.items():
    _promoting(_name, functools.partial(_special, _scipy))


def _compare(function: Formula, a: Any, b: Any) -> Any:
    return function(*promoted(a, b))


for _name, _function in {
    "eq": td.equal,
    "ne": td.not_equal,
    "lt": td.less,
    "le": td.less_equal,
    "gt": td.greater,
    "ge": td.greater_equal,
}.items():
    converts(*_operators(_name))(functools.partial(_compare, _function))


@converts(*_operators("abs"))
def _abs(x: Any) -> Any:
    return td.where(x == 0, 0, td.abs(x)) if kind(x.dtype) in "fc" else td.abs(x)


@converts(*_operators("nextafter"))
def _nextafter(a: Any, b: Any) -> Any:
    """Not in the working dtype: a step of float32 would round back to the same half."""
    return np.nextafter(converted(a, result_dtype()), converted(b, result_dtype()))


def _divisor(b: Any) -> Any:
    if kind(b.dtype) in "iu":
        demand(b != 0, "ZeroDivisionError")
    return b


@converts("div")
def _div(a: Any, b: Any, *, rounding_mode: str | None = None) -> Any:
    a, b = working(a), _divisor(factor(b))
    if rounding_mode == "floor":
        return a // b
    if kind(a.dtype) in "iu":
        return (a - td.fmod(a, b)) // b
    return a / b if rounding_mode is None else td.trunc(a / b)


converts("floor_divide")(lambda a, b: working(a) // _divisor(factor(b)))
converts("remainder")(lambda a, b: working(a) % _divisor(working(b)))
converts("fmod")(lambda a, b: td.fmod(working(a), _divisor(working(b))))


@converts("pow")
def _pow(base: Any, exponent: Any) -> Any:
    base, power = working(base), working(exponent)
    if kind(base.dtype) == "i":  # A negative power truncates to 0, unless the base is 1 or -1.
        result = base ** td.abs(power)
        return td.where((power < 0) & (td.abs(base) != 1), 0, result)
    if isinstance(exponent, Tracer):  # PyTorch takes a root only for a Python number.
        return scalar_power(base, power)
    if exponent in (0.5, -0.5):
        return td.sqrt(base) if exponent > 0 else 1 / td.sqrt(base)
    return 1 / base**2 if exponent == -2 else base**power


@converts("where.self where.Scalar where.ScalarSelf where.ScalarOther prims::where")
def _where(condition: Any, a: Any, b: Any) -> Any:
    return td.where(converted(condition, BOOL), working(a), working(b))


converts("masked_fill")(lambda x, mask, value: _where(mask, value, x))


@functools.cache
def _share_at_bound(is_tensor: bool) -> float:
    """The gradient of `clamp` where it meets its bound. PyTorch's releases differ on it."""
    with torch.utils._python_dispatch._disable_current_modes():
        with torch.inference_mode(False), torch.enable_grad():
            x = torch.zeros((), requires_grad=True, device="cpu")
            y = x.clamp(min=torch.zeros_like(x) if is_tensor else 0.0)
            return float(torch.autograd.grad(y, x)[0])


@converts("clamp clamp_min")
def _clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    share = _share_at_bound(bool(tensors_in(example(current_node().args[1:]))))
    x, low, high = map(working, (x, min, max))
    below, above = (td.less, td.greater) if share else (td.less_equal, td.greater_equal)
    kept = x
    for bound, beyond in ((low, below), (high, above)):
        if bound is not None:
            kept = td.where(beyond(kept, bound) | td.isnan(bound), bound, kept)
    if share != 0.5:
        return kept
    shared = x if low is None else td.maximum(x, low)
    shared = shared if high is None else td.minimum(shared, high)
    return shared if low is None or high is None else td.where(low == high, kept, shared)


converts("clamp_max")(lambda x, max: _clamp(x, None, max))


@converts("hardtanh")
def _hardtanh(x: Any, min_val: Any = -1, max_val: Any = 1) -> Any:
    x, low, high = map(working, (x, min_val, max_val))
    x = td.where(x <= low, low, x)
    return td.where(x >= high, high, x)


# PyTorch has rules for the rest, but they import Dynamo, which takes longer than most compiles.


@converts("softplus")
def _softplus(x: Any, beta: Any = 1, threshold: Any = 20) -> Any:
    x, beta = working(x), factor(beta)
    is_linear = x * beta > factor(threshold)
    return td.where(is_linear, x, td.log1p(td.exp(td.where(is_linear, 0, x * beta))) / beta)


@converts("elu")
def _elu(x: Any, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Any:
    x = working(x)
    curve = td.expm1(td.where(x > 0, 0, x) * factor(input_scale)) * factor(alpha * scale)
    return td.where(x > 0, x * factor(scale), curve)


@converts("leaky_relu")
def _leaky_relu(x: Any, negative_slope: Any = 0.01) -> Any:
    return td.where(x > 0, working(x), working(x) * factor(negative_slope))


@converts("log_sigmoid")
def _log_sigmoid(x: Any) -> Any:
    x = working(x)
    return td.where(x < 0, x, 0) - td.log1p(td.exp(td.where(x < 0, x, -x)))


@converts("hardsigmoid")
def _hardsigmoid(x: Any) -> Any:
    x = working(x)
    return td.where(x <= -3, 0, td.where(x >= 3, 1, (x + 3) / 6))


@converts("glu")
def _glu(x: Any, dim: int = -1) -> Any:
    axis = axis_of(dim, x.ndim)
    demand(x.shape[axis] % 2 == 0, "glu halves a dimension, so its size must be even")
    x, half = working(x), x.shape[axis] // 2
    gate = x[along(axis, slice(x.shape[axis] - half, None))]
    return x[along(axis, slice(half))] * activations.sigmoid(gate)


@converts("lerp")
def _lerp(a: Any, b: Any, weight: Any) -> Any:
    a, b, weight = working(a), working(b), factor(weight)
    return td.where(td.abs(weight) < 0.5, a + weight * (b - a), b - (b - a) * (1 - weight))


@converts("xlogy")
def _xlogy(x: Any, y: Any) -> Any:
    x, y = working(x), working(y)
    is_flat = (x == 0) & (y <= 0)  # Elsewhere the slope in `x` is `log(y)`, even where it is 0.
    return td.where((x == 0) & (y == math.inf), 0, x * td.log(td.where(is_flat, 1, y)))


@converts("sign sgn")
def _sign(x: Any) -> Any:
    decline_if(kind(x.dtype) == "c", "a complex number")
    steps = converted(x > 0, INT64) - converted(x < 0, INT64)
    # In eager it has a gradient, of zero, so the result must depend on `x`.
    return td.where(x == 0, x - x, working(steps)) if kind(x.dtype) == "f" else steps


converts("celu")(lambda x, alpha=1.0: _elu(x, alpha, 1, 1 / alpha))
converts("mish")(lambda x: working(x) * td.tanh(_softplus(x)))
converts("hardswish")(lambda x: working(x) * _hardsigmoid(x))
converts("threshold")(lambda x, bound, new: _where(working(x) <= working(bound), new, x))
converts("addcmul")(lambda x, a, b, value=1: working(x) + scaled(a, value) * working(b))
converts("addcdiv")(lambda x, a, b, value=1: working(x) + scaled(a, value) / working(b))
converts("isposinf")(lambda x: td.isinf(x) & (x > 0))
converts("isneginf")(lambda x: td.isinf(x) & (x < 0))
