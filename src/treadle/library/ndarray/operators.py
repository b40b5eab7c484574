"""The operators of tracers. Between Python numbers they are Python's; otherwise NumPy's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from treadle.errors import Limit, TraceError, located
from treadle.graph import ops
from treadle.graph.dtypes import BOOL, FLOAT64, kind
from treadle.graph.ir import Value
from treadle.library.elements.elementwise import array_power, scalar_power
from treadle.library.registry import method
from treadle.tracing.boxes import NO
from treadle.tracing.dispatch import FUNCTIONS
from treadle.tracing.integers import arithmetic, division, floats
from treadle.tracing.integers import values as ints
from treadle.tracing.integers.expressions import Int
from treadle.tracing.operands import (
    is_python_number,
    lift,
    only_element,
    python_number,
    require,
    value_of,
)
from treadle.tracing.source import mixed
from treadle.tracing.source.calls import traced_special
from treadle.tracing.tensors import TracedTensor
from treadle.tracing.trace import current
from treadle.tracing.tracer import Form, Tracer, wrap

_BINARY: dict[str, np.ufunc] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "pow": np.power,
    "matmul": np.matmul,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
}
_COMPARISONS: dict[str, np.ufunc] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_UNARY: dict[str, np.ufunc] = {
    "neg": np.negative,
    "pos": np.positive,
    "abs": np.absolute,
    "invert": np.invert,
}
_EXCHANGED = {"gt": "lt", "ge": "le"}
_MIRRORS = {**_EXCHANGED, "lt": "gt", "le": "ge", "eq": "eq", "ne": "ne"}


def _is_negative(exponent: Int) -> Value:
    """Whether a power of ints is a float. Guards decide it if they can."""
    if ints.has_example(exponent):
        return ops.constant(current().is_negative(exponent.size or 0))
    return NO if exponent.range.low >= 0 else ints.compare("lt", exponent, ints.of(0))


def _compare(name: str, a: Any, b: Any) -> Value:
    """A comparison of an int with an int or a float, which is exact in Python."""
    if name == "ne":
        return _compare_unequal(a, b)
    if name in _EXCHANGED:
        return _compare(_EXCHANGED[name], b, a)
    if ints.is_int(a) and ints.is_int(b):
        return ints.compare(name, ints.of(a), ints.of(b))
    whole, real = (a, b) if ints.is_int(a) else (b, a)
    return floats.compare_float(name, ints.of(whole), lift(real).value, whole is b)


def _compare_unequal(a: Any, b: Any) -> Value:
    same = _compare("eq", a, b)
    return ops.ne(*node.inputs) if (node := same.made_by(ops.eq)) else ops.invert(same)


def _int_arithmetic(name: str, a: Int, b: Int) -> Any:
    """`b` is `a` again for an operator that takes one operand."""
    if name == "truediv":
        return python_number(floats.true_divide(a, b))
    if name in ("floordiv", "mod"):
        result = division.divide(name, a, b)
    elif name in ("lshift", "rshift"):
        result = arithmetic.shift(name, a, b)
    elif name in ("neg", "invert"):
        result = arithmetic.apply("sub", ints.of(0 if name == "neg" else -1), a)
    elif name in ("pos", "abs"):
        result = a if name == "pos" else arithmetic.absolute(a)
    else:
        result = arithmetic.power(a, b) if name == "pow" else arithmetic.apply(name, a, b)
    return ints.python(result)


def _test(name: str, x: Tracer, number: int) -> Value:
    if ints.is_int(x):
        return _compare(name, x, number)
    return value_of(FUNCTIONS[_COMPARISONS[name]](x, number))


def _python_arithmetic(name: str, ufunc: np.ufunc, *operands: Tracer) -> Any:
    first, last = operands[0], operands[-1]
    kinds = {kind(x.dtype) for x in operands}
    if name == "matmul" or (kinds == {"b"} and name in (*_COMPARISONS, "and", "or", "xor")):
        return python_number(FUNCTIONS[ufunc](*operands).value)
    if name in _COMPARISONS and "c" not in kinds and kinds != {"f"}:
        return python_number(_compare(name, first, last))
    are_ints = kinds <= set("biu")
    if name in ("truediv", "floordiv", "mod"):
        require(_test("ne", last, 0), ZeroDivisionError, "division by zero")
    elif name in ("lshift", "rshift") and are_ints:
        require(_test("ge", last, 0), ValueError, "negative shift count")
    elif name == "pow" and "c" not in kinds:
        negative = _is_negative(ints.of(last)) if are_ints else _test("lt", last, 0)
        if negative is not NO:
            message = "zero cannot be raised to a negative power"
            holds = ops.bit_or(_test("ne", first, 0), ops.invert(negative))
            require(holds, ZeroDivisionError, message)
        if kind(last.dtype) == "f":
            power = last.value
            whole = ops.bit_or(ops.eq(ops.floor(power), power), ops.ne(power, power))
            message = Limit("a negative number to a fractional power is complex; convert it first")
            require(ops.bit_or(ops.invert(_test("lt", first, 0)), whole), ValueError, message)
        if are_ints and negative.data is None:
            exponent = arithmetic.extreme("max", ints.of(last), ints.of(0))
            base, power = value_of(first, FLOAT64), ops.minimum(value_of(last, FLOAT64), 0)
            fraction = python_number(ops.power(base, power))
            return mixed.selected(negative, fraction, first ** ints.python(exponent))
        are_ints = are_ints and negative is NO
    if are_ints:
        return _int_arithmetic(name, ints.of(first), ints.of(last))
    values = [value_of(x, FLOAT64) if ints.is_int(x) else x.value for x in operands]
    function = scalar_power if name == "pow" else FUNCTIONS[ufunc]
    result = function(*(wrap(x, Form.PYTHON) for x in values)).value
    if name == "pow" and result.dtype == FLOAT64:
        base, power = (ops.lt(ops.absolute(x), np.inf) for x in values)
        overflows = ops.bit_and(ops.bit_and(base, power), ops.eq(ops.absolute(result), np.inf))
        require(ops.invert(overflows), OverflowError, "the power is too large for a float")
    return python_number(result)


def _operator(name: str, ufunc: np.ufunc, reflected: bool = False) -> Callable[..., Any]:
    mirror = f"__{_MIRRORS.get(name, name if reflected else f'r{name}')}__"

    def apply(*operands: Any) -> Any:
        other = operands[-1]
        if other is None and name in ("eq", "ne") and operands[0].ndim:
            return wrap(ops.full(operands[0].dims, name == "ne", BOOL))
        if other is None or isinstance(other, str | bytes | dict | slice | type | type(...)):
            return NotImplemented
        if getattr(type(other), "__array_ufunc__", True) is None:
            return NotImplemented  # NumPy's sign that the other operand wants to answer.
        if not isinstance(other, Tracer) and (answer := traced_special(other, mirror)):
            return answer(operands[0])
        if hasattr(type(other), "__apply__"):
            return NotImplemented  # Its type depends on the path, so it answers for each.
        if isinstance(other, TracedTensor):
            return NotImplemented  # The result is a tensor, so PyTorch's rules decide.
        if operands[0].weak and isinstance(other, list | tuple):
            return NotImplemented  # `n * [0]` and `n == (1, 2)` are the sequence's business.
        squares = name == "pow" and not reflected and type(other) is int and other == 2
        if squares and operands[0].form is Form.ARRAY:  # As in NumPy, where bools then give int8.
            return FUNCTIONS[np.square](operands[0])
        operands = operands[::-1] if reflected else operands
        if all(is_python_number(x) or getattr(x, "form", None) is Form.PYTHON for x in operands):
            return _python_arithmetic(name, ufunc, *map(lift, operands))
        return (_power_for(*operands) if name == "pow" else FUNCTIONS[ufunc])(*operands)

    return apply


def _power_for(base: Any, exponent: Any) -> Callable[..., Any]:
    """The three powers differ where the exponent is 0.5."""
    forms = lift(base).form, lift(exponent).form
    if Form.ARRAY not in forms:
        return scalar_power
    return array_power if forms == (Form.ARRAY, Form.PYTHON) else FUNCTIONS[np.power]


def _in_place(name: str, ufunc: np.ufunc) -> Callable[..., Any]:
    def apply(self: Tracer, other: Any) -> Any:
        if self.form is not Form.ARRAY:
            return getattr(self, f"__{name}__")(other)
        if hasattr(type(other), "__apply__"):
            other.__apply__(lambda option: apply(self, option) is None)
            return self
        function = _power_for(self, other) if name == "pow" else FUNCTIONS[ufunc]
        return function(self, other, out=self)

    return apply


for _name, _ufunc in (_BINARY | _COMPARISONS | _UNARY).items():
    method(f"__{_name}__")(_operator(_name, _ufunc))
for _name, _ufunc in _BINARY.items():
    method(f"__r{_name}__")(_operator(_name, _ufunc, reflected=True))
    method(f"__i{_name}__")(_in_place(_name, _ufunc))
method("__divmod__")(lambda a, b: (a // b, a % b))
method("__rdivmod__")(lambda b, a: (a // b, a % b))


@method("item")
def _item(self: Tracer, *index: Any) -> Any:
    index = index[0] if len(index) == 1 and isinstance(index[0], tuple) else index
    if index:
        self = self.reshape(-1)[index[0]] if len(index) == 1 else self[index]
    message = "item() needs an array with exactly one element"
    return python_number(only_element(self.value, message))


@method("is_integer")
def _is_integer(self: Tracer) -> Any:
    value = ops.cast(self.value, dtype=FLOAT64)
    return python_number(ops.eq(ops.sub(value, ops.floor(value)), 0))


def _integer(x: Tracer) -> Int:
    if x.ndim or kind(x.dtype) not in ("biu" if x.weak else "iu"):
        raise TraceError(located(f"{x!r} cannot be interpreted as an integer"))
    return ints.of(x)


method("bit_length")(lambda self: ints.python(arithmetic.bit_length(_integer(self))))
method("bit_count")(lambda self: ints.python(arithmetic.bit_count(_integer(self))))
