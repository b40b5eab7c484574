"""Python numbers in a graph: sizes, `.item()`, arithmetic on them, and run-time asserts."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import torch

import treadle as td
from treadle.errors import TorchCheckError
from treadle.graph import ops, sizes
from treadle.graph.dtypes import FLOAT64, INT64, kind
from treadle.torch._converters.arguments import demand, promoted
from treadle.torch._registry import converts
from treadle.tracing.operands import lift, python_number, require, size_of, truth, value_of
from treadle.tracing.source import maths
from treadle.tracing.tracer import Tracer, python_int

_OPERATORS = "add sub mul truediv floordiv mod pow neg pos abs lshift rshift and_ or_ xor"
for _name in f"{_OPERATORS} eq ne lt le gt ge getitem".split():
    converts(getattr(operator, _name))(getattr(operator, _name))

converts("sym_size.int size.int")(lambda x, dim: x.shape[dim])
converts("sym_numel")(lambda x: x.size)
converts("item")(lambda x: x.item())
converts("is_nonzero")(lambda x: python_number(truth(x)))
converts(torch.sym_not, operator.not_)(lambda x: python_number(ops.invert(truth(x))))
converts(torch.sym_float)(lambda x: python_number(value_of(x, FLOAT64)))
converts(torch.sym_ite)(lambda test, a, b: td.where(test, a, b).item())


@converts("_local_scalar_dense")
def _first_element(x: Tracer) -> Any:
    return x[(0,) * x.ndim].item()


@converts("equal")
def _equal(a: Tracer, b: Tracer) -> Any:
    if a.ndim != b.ndim or not all(m == n for m, n in zip(a.shape, b.shape)):
        return False
    return td.all(td.equal(*promoted(a, b))).item()


@converts(torch.sym_sum)
def _sum(*terms: Any) -> Any:
    return sum(terms[0] if isinstance(terms[0], tuple | list) else terms)


def _extreme(of_sizes: Any, of_floats: Any, a: Any, b: Any) -> Any:
    if all(kind(lift(x).dtype) == "i" for x in (a, b)):
        return python_int(of_sizes(size_of(a), size_of(b)))
    return python_number(of_floats(value_of(a, FLOAT64), value_of(b, FLOAT64)))


converts(torch.sym_max, max)(functools.partial(_extreme, sizes.maximum, ops.maximum))
converts(torch.sym_min, min)(functools.partial(_extreme, sizes.minimum, ops.minimum))


converts(round)(maths.round_)
converts(torch.sym_int)(maths.to_int)
for _name in ("floor", "ceil", "trunc"):
    converts(getattr(math, _name))(maths.MATH[getattr(math, _name)])
for _name in ("sqrt", "cos", "cosh", "sin", "sinh", "tan", "tanh", "asin", "acos", "atan", "log2"):
    _function = getattr(math, _name)
    converts(_function, getattr(torch, f"_sym_{_name}", _function))(maths.MATH[_function])


@converts("_assert_scalar _assert_async.msg _assert_async.default")
def _assert(holds: Any, message: str = "an assertion failed") -> None:
    demand(holds, message)


@converts("sym_constrain_range")
def _constrain(size: Any, *, min: int | None = None, max: int | None = None) -> None:
    value = value_of(size, INT64)
    low, high = -(2**63) if min is None else min, 2**63 - 1 if max is None else max
    inside = ops.bit_and(ops.le(low, value), ops.le(value, high))
    require(inside, TorchCheckError, f"{{}} is outside the range [{min}, {max}]", value)


@converts("sym_constrain_range_for_size")
def _constrain_size(size: Any, *, min: int | None = None, max: int | None = None) -> None:
    _constrain(size, min=min or 0, max=max)
