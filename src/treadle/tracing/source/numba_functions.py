"""What Numba has made of a Python function, which is converted from that function."""

from __future__ import annotations

import dis
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from treadle.errors import UnsupportedError, located
from treadle.tracing.dispatch import FUNCTIONS
from treadle.tracing.operands import lift, python_number
from treadle.tracing.source import mixed
from treadle.tracing.tracer import Form, Tracer

# By the name of its class, the way from such an object to its function.
_WAYS = {"CPUDispatcher": "py_func", "DUFunc": "_dispatcher.py_func"}


def way_to_python(x: Any) -> str | None:
    """The attributes that lead to the function, if `x` is from Numba's `jit` or `vectorize`."""
    return _WAYS.get(type(x).__name__) if str(type(x).__module__).startswith("numba.") else None


def as_called(real: Any, function: Callable[..., Any], from_numba: bool) -> Callable[..., Any]:
    """The converted `function` of `real`, with the results that Numba would give its caller."""
    if type(real).__name__ == "DUFunc":
        return lambda *args: _elementwise(real, function, args)
    return function if from_numba else lambda *args, **kwargs: _boxed(function(*args, **kwargs))


def _elementwise(real: Any, function: Callable[..., Any], args: Any) -> Any:
    arrays, otypes = list(map(lift, args)), None
    if real._frozen:  # It was given its signatures.
        *inputs, output = real.ufunc.resolve_dtypes((*(x.dtype for x in arrays), None))
        arrays, otypes = [x.astype(dtype) for x, dtype in zip(arrays, inputs)], [output]
    result = FUNCTIONS[np.vectorize](np.vectorize(function, otypes), *arrays)
    return result if result.ndim else result[()]


def _boxed(x: Any) -> Any:
    """A result with Python's numbers for NumPy's."""
    if isinstance(x, tuple):
        return getattr(x, "_make", tuple)(map(_boxed, x))
    if isinstance(x, np.generic):
        return x.item()
    if isinstance(x, mixed.Mixed) or (isinstance(x, Tracer) and x.form is Form.SCALAR):
        return python_number(lift(x).value)
    return x


def refuse_stub(function: types.FunctionType) -> None:
    """Numba may be given another body for a function, which then needs none in Python."""
    steps = {step.opname for step in dis.get_instructions(function)}
    if steps <= {"RESUME", "NOP", "LOAD_CONST", "RETURN_VALUE", "RETURN_CONST"}:
        problem = f"{function.__qualname__} has no body in Python, only one that Numba is given"
        raise UnsupportedError(located(problem))
