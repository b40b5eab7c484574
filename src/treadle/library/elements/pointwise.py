"""Elementwise functions that are not ufuncs in NumPy."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from treadle.errors import TraceError
from treadle.graph import formula as f
from treadle.graph import ops, sizes
from treadle.graph.dtypes import BOOL, FLOAT64, kind
from treadle.graph.formula import Term
from treadle.graph.ir import Value
from treadle.library.arguments import as_array, as_inexact, float_info, refuse
from treadle.library.creating.creation import zeros_like
from treadle.library.elements.elementwise import arctan2, isnan, trunc, where
from treadle.library.ndarray.reinterpreting import imag, real
from treadle.library.registry import implements, method
from treadle.library.ufuncs import deliver, laid_out
from treadle.tracing.operands import lift, result_type, value_of
from treadle.tracing.source.entry import convert
from treadle.tracing.trace import current
from treadle.tracing.tracer import Form, Tracer, python_int, wrap
from treadle.transforms.partials import with_slopes_of


@method("conj", "conjugate")
def _conjugate(self: Tracer) -> Any:
    if kind(self.dtype) != "c":
        return self
    return laid_out(wrap(np.conjugate(as_array(self)).value, self.form), "K", self)


@implements(np.angle)
def angle(z: Any, deg: bool = False) -> Any:
    z = as_array(z)
    radians = arctan2(imag(z) if kind(z.dtype) == "c" else 0, real(z))
    return (radians * (180 / np.pi)).astype(radians.dtype) if deg else radians


@implements(np.iscomplex)
def iscomplex(x: Any) -> Any:
    return imag(as_array(x)) != 0


@implements(np.isreal)
def isreal(x: Any) -> Any:
    return imag(as_array(x)) == 0


def _is_infinity(x: Any, infinity: float, out: Any) -> Any:
    if kind(lift(x).dtype) == "c":
        refuse("the sign of a complex infinity is ambiguous", TraceError)
    return deliver(as_inexact(x) == infinity, out)


@implements(np.isposinf)
def isposinf(x: Any, out: Any = None) -> Any:
    return _is_infinity(x, np.inf, out)


@implements(np.isneginf)
def isneginf(x: Any, out: Any = None) -> Any:
    return _is_infinity(x, -np.inf, out)


@implements(np.nan_to_num)
def nan_to_num(
    x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Any:
    def finite(part: Any) -> Value:
        largest = float(float_info(part.dtype).max)
        high = as_array(largest if posinf is None else posinf, part.dtype)
        low = as_array(-largest if neginf is None else neginf, part.dtype)
        bounded = where(part == np.inf, high, where(part == -np.inf, low, part))
        return value_of(where(isnan(part), as_array(nan, part.dtype), bounded))

    x = as_array(x)
    if kind(x.dtype) == "c":
        value = ops.make_complex(finite(real(x)), finite(imag(x)))
    else:
        value = finite(x) if x.dtype.kind == "f" else x.value  # NumPy leaves bfloat16 alone.
    return deliver(value, None if copy else x)


def _rounded(x: Value, decimals: Any) -> Value:
    """As in NumPy: scaled by a power of ten, rounded to even, and scaled back."""
    if kind(x.dtype) == "c":
        return ops.make_complex(*(_rounded(part(x), decimals) for part in (ops.real, ops.imag)))
    places = operator.index(decimals)
    if kind(x.dtype) != "f" and places >= 0:
        return x
    if kind(x.dtype) != "f":
        return ops.cast(_rounded(ops.cast(x, dtype=FLOAT64), places), dtype=x.dtype)
    scale = ops.cast(ops.constant(float(f"1e{abs(places)}")), dtype=x.dtype)
    there, back = (ops.mul, ops.div) if places >= 0 else (ops.div, ops.mul)
    return back(ops.rint(there(x, scale)), scale)


@method("round")
@implements(np.round, np.around)
def round(a: Any, decimals: Any = 0, out: Any = None) -> Any:
    x = value_of(a, np.dtype(np.float16) if lift(a).dtype == BOOL else None)
    return deliver(_rounded(x, decimals), out)


around = round


@implements(np.fix)
def fix(x: Any, out: Any = None) -> Any:
    return trunc(x, out=out)


@implements(np.sinc)
def sinc(x: Any) -> Any:
    angle = Term(value_of(np.pi * as_array(x)))
    near = abs(angle) < 1  # Where the derivatives of the quotient cancel.
    small, large = f.where(near, angle, 0), f.where(near, 1, angle)
    terms = [(-1) ** k / math.factorial(2 * k + 1) for k in reversed(range(11))]
    twin = f.where(near, f.polynomial(small * small, terms), f.sin(large) / large)
    return wrap(with_slopes_of(f.where(angle.eq(0), 1, f.sin(angle) / angle), twin).value)


@implements(np.i0)
def i0(x: Any) -> Any:
    """The power series up to 20, and beyond that the asymptotic one, both in float64."""
    x = as_inexact(x)
    if kind(x.dtype) == "c":
        refuse("i0 does not take complex numbers", TraceError)
    size = abs(as_array(x, FLOAT64))
    is_near = size < 20
    quarter, far = where(is_near, size, 0) ** 2 / 4, where(is_near, 20, size)
    near_sum: Any = 0.0
    far_sum: Any = 0.0
    for k in reversed(range(36)):
        near_sum = near_sum * quarter + 1 / math.factorial(k) ** 2
    inverse = 1 / far
    for k in reversed(range(24)):
        odd = math.prod(range(1, 2 * k, 2))
        far_sum = far_sum * inverse + odd**2 / (math.factorial(k) * 8**k)
    tail = np.exp(far) * far_sum / np.sqrt(2 * np.pi * far)
    return where(is_near, near_sum, tail).astype(x.dtype)


@implements(np.isclose)
def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    x: Any = lift(a)
    y: Any = b * 1.0 if lift(b).weak else as_inexact(b)
    close = (abs(x - y) <= atol + rtol * abs(y)) & np.isfinite(y) | (x == y)
    return deliver(close | (isnan(x) & isnan(y)) if equal_nan else close)


def _python_bool(x: Any) -> Any:
    return wrap(value_of(x), Form.PYTHON)


@implements(np.allclose)
def allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    return _python_bool(isclose(a, b, rtol, atol, equal_nan).all())


@implements(np.array_equal)
def array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> Any:
    x, y = as_array(a1), as_array(a2)
    if x.ndim != y.ndim:
        return False
    same = ops.constant(True)
    for axis, (m, n) in enumerate(zip(x.dims, y.dims)):
        same = ops.bit_and(same, ops.eq(ops.size_value(m), ops.size_value(n)))
        shared = sizes.minimum(m, n)
        x, y = (wrap(ops.narrow(z.value, axis, 0, shared)) for z in (x, y))
    equal = (x == y) | (isnan(x) & isnan(y)) if equal_nan else x == y
    return _python_bool(equal.all() & wrap(same))


@implements(np.array_equiv)
def array_equiv(a1: Any, a2: Any) -> Any:
    x, y = as_array(a1), as_array(a2)
    for m, n in zip(x.dims[::-1], y.dims[::-1]):
        lengths = python_int(m), python_int(n)
        if current().example(m - n) is not None and lengths[0] != lengths[1] and 1 not in lengths:
            return False
    return _python_bool((x == y).all())


@implements(np.select)
def select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    if len(condlist) != len(choicelist) or not len(condlist):
        refuse("select needs as many choices as conditions, and at least one", ValueError)
    if any(lift(condition).dtype != BOOL for condition in condlist):
        refuse("the conditions of select must be boolean arrays", TraceError)
    dtype = result_type(*choicelist, default)
    result = as_array(default, dtype)
    for condition, choice in reversed(list(zip(condlist, choicelist))):
        result = where(condition, as_array(choice, dtype), result)
    return result


@implements(np.piecewise)
def piecewise(x: Any, condlist: Any, funclist: Any, *args: Any, **kw: Any) -> Any:
    x = as_array(x)
    is_one = not isinstance(condlist, list | tuple) and lift(condlist).ndim == x.ndim
    masks = [as_array(mask, BOOL) for mask in ([condlist] if is_one else condlist)]
    if len(funclist) == len(masks) + 1:
        masks.append(~as_array(masks).any(0))
    if len(funclist) != len(masks):
        refuse("piecewise needs a function for each condition, and at most one more", ValueError)
    result = zeros_like(x)
    for mask, piece in zip(masks, funclist):
        result[mask] = convert(piece)(x[mask], *args, **kw) if callable(piece) else piece
    return result
