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

# Each function, and about how many instructions it takes for float32. Float64 takes half as many
# again.
_FUNCTIONS: dict[str, tuple[Callable[..., Reg], int]] = {
    "exp": (exponentials.exp, 17),
    "exp_nonpositive": (exponentials.exp_nonpositive, 12),
    "exp2": (exponentials.exp2, 16),
    "expm1": (exponentials.expm1, 19),
    "sigmoid": (exponentials.sigmoid, 14),
    "sinh": (exponentials.sinh, 26),
    "cosh": (exponentials.cosh, 22),
    "tanh": (exponentials.tanh, 16),
    "log": (logarithms.log, 17),
    "log2": (logarithms.log2, 18),
    "log10": (logarithms.log10, 22),
    "log1p": (logarithms.log1p, 24),
    "asinh": (logarithms.asinh, 35),
    "acosh": (logarithms.acosh, 35),
    "atanh": (logarithms.atanh, 30),
    "sin": (trigonometry.sin, 25),
    "cos": (trigonometry.cos, 25),
    "tan": (trigonometry.tan, 25),
    "asin": (trigonometry.asin, 16),
    "acos": (trigonometry.acos, 20),
    "atan": (trigonometry.atan, 24),
    "atan2": (trigonometry.atan2, 33),
    "power": (powers.power, 85),
    "cbrt": (powers.cbrt, 25),
    "hypot": (powers.hypot, 20),
    "erf": (error_function.erf, 16),
    "erfc": (error_function.erfc, 52),
    "lgamma": (partial(from_c_library, "lgamma"), 800),
    "fmod": (partial(from_c_library, "fmod"), 300),
}
COST = {name: cost for name, (_, cost) in _FUNCTIONS.items()}


def evaluate(name: str, *operands: Reg) -> Reg:
    """The function that the elementwise primitive `name` stands for.

    There are two more: "sigmoid" is `1 / (1 + exp(-x))`, and "exp_nonpositive" is `exp` of what is
    known to be at most zero or NaN.
    """
    lanes = max(x.lanes for x in operands)
    return _FUNCTIONS[name][0](*(code.splat(x, lanes) for x in operands))
