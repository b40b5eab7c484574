"""The primitive that draws from a random generator outside the graph.

A generator is an int64 input: the address of NumPy's `bitgen_t`, which holds the address of its
state and the functions that advance it. A draw's routine is one of:

- `random_*`: a distribution that NumPy exports, which takes the generator first.
- `next_double`, `next_uint32`: the generator's own functions.
- A function of `C_MATH`. NumPy's and Python's distributions are defined by the C library's last
  bits, which Treadle's own functions do not share.
- `read` and `write`, of one number at an address. A generator keeps a spare normal there.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle import system
from treadle.errors import UnsupportedError, located
from treadle.graph.build import emit
from treadle.graph.dtypes import Array, DType
from treadle.graph.ir import Effect, Node, Primitive, Value, ensure
from treadle.graph.sizes import Shape

C_MATH = ("cos", "exp", "log", "log1p", "pow", "sin")
OWN_FUNCTIONS = {"next_uint32": 2, "next_double": 3}  # Each one's word in a `bitgen_t`.
BINOMIAL_WORDS = 32  # Room for the `binomial_t` in which these routines keep their set-up.


def takes_scratch(routine: str) -> bool:
    return routine.startswith("random_binomial")


@functools.cache
def numpy_routine(name: str) -> int:
    """Where one of NumPy's distributions is."""
    from numpy.random import _generator

    try:
        return ctypes.cast(ctypes.CDLL(_generator.__file__)[name], ctypes.c_void_p).value or 0
    except AttributeError:
        message = f"this build of NumPy does not export {name}, which a compiled draw needs"
        raise UnsupportedError(located(message)) from None


def _evaluate(*operands: Array, routine: str, dtype: DType, shape: tuple[int, ...]) -> Array:
    result, *kinds = map(np.ctypeslib.as_ctypes_type, [dtype, *(x.dtype for x in operands)])
    if routine in ("read", "write"):
        place: Any = result.from_address(int(operands[0]))
        if routine == "write":
            place.value = operands[1].item()
        return np.array(place.value, dtype)
    if routine in OWN_FUNCTIONS:
        words = (ctypes.c_int64 * 4).from_address(int(operands[0]))
        address, operands = words[OWN_FUNCTIONS[routine]], (np.array(words[0]),)
    else:
        address = system.c_address(routine) if routine in C_MATH else numpy_routine(routine)
    scratch = [(ctypes.c_int64 * BINOMIAL_WORDS)()] * takes_scratch(routine)
    function = ctypes.CFUNCTYPE(result, *kinds, *[ctypes.c_void_p] * len(scratch))(address)
    columns = (np.broadcast_to(x, shape).ravel().tolist() for x in operands)
    return np.array([function(*row, *scratch) for row in zip(*columns)], dtype).reshape(shape)


def _infer(*operands: Value, routine: str, dtype: DType, shape: Shape) -> Value:
    ensure(all(x.shape in ((), shape) for x in operands), routine, operands)
    return Value(dtype, shape)


DRAW = Primitive("draw", _infer, _evaluate, effect=Effect.CALLS)


def draw(routine: str, operands: Sequence[Value], dtype: DType, shape: Shape = ()) -> Value:
    """Call a routine for each element, in row-major order. An operand is a scalar or that shape."""
    return emit(DRAW, *operands, routine=routine, dtype=dtype, shape=tuple(shape))[0]


def can_fail(node: Node) -> bool:
    """Whether a node has any effect but its draws."""
    if node.effect < Effect.CALLS or not node.blocks:
        return bool(node.effect) and node.op is not DRAW
    return any(can_fail(inner) for block in node.blocks for inner in block.nodes)
