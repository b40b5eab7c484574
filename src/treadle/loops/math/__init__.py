"""Math functions on scalars and vectors of float32 and float64, written in the loop IR.

Each is within 4 ulp, and treats NaN, infinities, signed zeros and subnormals as NumPy does. A
result depends on nothing but its own arguments: not on the other lanes, nor on their number.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from treadle.loops import code
from treadle.loops.code import Reg
from treadle.loops.math import error_function, exponentials, logarithms, powers, trigonometry
from treadle.loops.math.floats import from_c_library

FUNCTIONS: dict[str, Callable[..., Reg]] = {
    "exp": exponentials.exp,
    "exp_nonpositive": exponentials.exp_nonpositive,
    "exp2": exponentials.exp2,
    "expm1": exponentials.expm1,
    "sigmoid": exponentials.sigmoid,
    "sinh": exponentials.sinh,
    "cosh": exponentials.cosh,
    "tanh": exponentials.tanh,
    "log": logarithms.log,
    "log2": logarithms.log2,
    "log10": logarithms.log10,
    "log1p": logarithms.log1p,
    "asinh": logarithms.asinh,
    "acosh": logarithms.acosh,
    "atanh": logarithms.atanh,
    "sin": trigonometry.sin,
    "cos": trigonometry.cos,
    "tan": trigonometry.tan,
    "asin": trigonometry.asin,
    "acos": trigonometry.acos,
    "atan": trigonometry.atan,
    "atan2": trigonometry.atan2,
    "power": powers.power,
    "cbrt": powers.cbrt,
    "hypot": powers.hypot,
    "erf": error_function.erf,
    "erfc": error_function.erfc,
    "lgamma": partial(from_c_library, "lgamma"),
    "fmod": partial(from_c_library, "fmod"),
}


def evaluate(name: str, *operands: Reg) -> Reg:
    """The function that the elementwise primitive `name` stands for.

    There are two more: "sigmoid" is `1 / (1 + exp(-x))`, and "exp_nonpositive" is `exp` of what is
    known to be at most zero or NaN.
    """
    lanes = max(x.lanes for x in operands)
    return FUNCTIONS[name](*(code.splat(x, lanes) for x in operands))
