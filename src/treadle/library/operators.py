"""The operators of tracers. Between Python numbers they are Python's; otherwise NumPy's."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from treadle.graph import ops, sizes
from treadle.graph.dtypes import BOOL, FLOAT64, INT64, UINT64, kind
from treadle.graph.sizes import Compound, Expr, Size, Symbol
from treadle.library.registry import method
from treadle.tracing.dispatch import FUNCTIONS
from treadle.tracing.operands import (
    is_python_number,
    lift,
    only_element,
    python_number,
    require,
    size_of,
)
from treadle.tracing.trace import current
from treadle.tracing.tracer import Form, Tracer, python_int, wrap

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


def _is_modest(size: Size) -> bool:
    """Whether a polynomial is worth keeping as one. Hashes and the like are not."""
    terms = size.terms if isinstance(size, Expr) else (((), size),)
    return len(terms) <= 12 and all(len(atoms) <= 4 and abs(c) < 2**40 for atoms, c in terms)


def _reach(size: Size) -> Size | None:
    """A bound on a size's magnitude in terms of the call's own sizes, if it has one."""
    total: Size = 0
    for atoms, coefficient in size.terms if isinstance(size, Expr) else [((), size)]:
        term: Size = abs(coefficient)
        for atom in atoms:
            bound: Size | None
            if isinstance(atom, Compound):
                bound = _reach(atom.operand)
            elif isinstance(atom, Symbol) and atom.low is not None and sizes.at_least(atom.low, 0):
                bound = atom.expr if atom in current().examples else atom.high
                known = bound is None or current().example(bound) is not None
                bound = bound if known or bound is None else _reach(bound)
            else:
                bound = None
            if bound is None:
                return None
            term *= bound
        total += term
    return total


def _may_overflow(size: Size) -> bool:
    """A size is taken to be exact, so one that wrapped around could pass for a valid index."""
    if not isinstance(size, Expr) or all(len(a) < 2 and abs(c) < 2**14 for a, c in size.terms):
        return False
    if any(abs(c) >= 2 ** (32 if len(atoms) < 2 else 24) for atoms, c in size.terms if atoms):
        return True  # A hash, which may be meant to wrap.
    if (reach := _reach(size)) is None:
        # Only the run knows these, so keep just such products as flatten an index.
        return any(len(a) > 3 or (len(a) > 1 and abs(c) >= 2**14) for a, c in size.terms)
    # Only "no" needs a guard, since a plain integer is right for any size.
    return (current().example(reach) or 0) >= 2**63 or current().is_negative(2**63 - 1 - reach)


def _size_arithmetic(name: str, a: Size, b: Size = 0) -> Size | None:
    """The result as a symbolic size, so that indices can be proved to be in range."""
    result: Size | None = None
    if name in ("add", "sub", "mul") or (
        name in ("floordiv", "mod") and (sizes.at_least(b, 0) and b != 0)
    ):
        result = getattr(operator, name)(a, b)
    elif name == "neg":
        result = -a
    if result is None or not _is_modest(result) or (name == "mul" and _may_overflow(result)):
        return None
    return result


def _may_be_negative(exponent: Size) -> bool:
    """Whether a power of integers is a float. If only the run can tell, it is taken not to be."""
    if current().example(exponent) is not None:
        return current().is_negative(exponent)
    return sizes.at_least(0, exponent)


def _python_arithmetic(name: str, ufunc: np.ufunc, *operands: Tracer) -> Any:
    values = [x.value for x in operands]
    if name not in _COMPARISONS and name not in ("and", "or", "xor"):
        values = [ops.cast(x, dtype=INT64) if x.dtype == BOOL else x for x in values]
    first, last = values[0], values[-1]
    if name in ("truediv", "floordiv", "mod"):
        require(ops.ne(last, 0), ZeroDivisionError, "division by zero")
    elif name in ("lshift", "rshift"):
        require(ops.le(0, last), ValueError, "negative shift count")
    elif name == "pow" and kind(first.dtype) != "c" != kind(last.dtype):
        message = "zero cannot be raised to a negative power"
        require(ops.bit_or(ops.ne(first, 0), ops.le(0, last)), ZeroDivisionError, message)
        if kind(last.dtype) == "f":
            whole = ops.bit_or(ops.eq(ops.floor(last), last), ops.ne(last, last))
            message = "a negative number to a fractional power is complex; convert it first"
            require(ops.bit_or(ops.invert(ops.lt(first, 0)), whole), ValueError, message)
        elif last.dtype == INT64 and _may_be_negative(ops.as_size(last)):
            values = [ops.cast(x, dtype=FLOAT64) for x in values]
    if all(x.dtype == INT64 for x in values):
        size = _size_arithmetic(name, *map(ops.as_size, values))
        if size is not None:
            return python_int(size)
    result = FUNCTIONS[ufunc](*(wrap(x, Form.PYTHON) for x in values)).value
    if name == "pow" and result.dtype == FLOAT64:
        base, power = (ops.lt(ops.absolute(ops.cast(x, dtype=FLOAT64)), np.inf) for x in values)
        overflows = ops.bit_and(ops.bit_and(base, power), ops.eq(ops.absolute(result), np.inf))
        require(ops.invert(overflows), OverflowError, "the power is too large for a float")
    return python_number(result)


def _operator(name: str, ufunc: np.ufunc, reflected: bool = False) -> Callable[..., Any]:
    def apply(*operands: Any) -> Any:
        other = operands[-1]
        if other is None and name in ("eq", "ne") and operands[0].ndim:
            return wrap(ops.full(operands[0].dims, name == "ne", BOOL))
        if other is None or isinstance(other, str | bytes | dict | slice | type | type(...)):
            return NotImplemented
        if getattr(type(other), "__array_ufunc__", True) is None:
            return NotImplemented  # NumPy's sign that the other operand wants to answer.
        if hasattr(type(other), "__apply__"):
            return NotImplemented  # Its type depends on the path, so it answers for each.
        if operands[0].weak and isinstance(other, list | tuple):
            return NotImplemented  # `n * [0]` and `n == (1, 2)` are the sequence's business.
        squares = name == "pow" and not reflected and type(other) is int and other == 2
        if squares and operands[0].form is Form.ARRAY:  # As in NumPy, where bools then give int8.
            return FUNCTIONS[np.square](operands[0])
        operands = operands[::-1] if reflected else operands
        if all(is_python_number(x) or getattr(x, "form", None) is Form.PYTHON for x in operands):
            return _python_arithmetic(name, ufunc, *map(lift, operands))
        return FUNCTIONS[ufunc](*operands)

    return apply


def _in_place(name: str, ufunc: np.ufunc) -> Callable[..., Any]:
    def apply(self: Tracer, other: Any) -> Any:
        if self.form is not Form.ARRAY:
            return getattr(self, f"__{name}__")(other)
        if hasattr(type(other), "__apply__"):
            other.__apply__(lambda option: apply(self, option) is None)
            return self
        return FUNCTIONS[ufunc](self, other, out=self)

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


@method("bit_length")
def _bit_length(self: Tracer) -> Any:
    magnitude = ops.cast(ops.absolute(ops.size_value(size_of(self))), dtype=UINT64)
    reached = ops.le(ops.constant(1 << np.arange(64, dtype=UINT64)), magnitude)
    return python_number(ops.reduce(ops.cast(reached, dtype=INT64), "add"))
