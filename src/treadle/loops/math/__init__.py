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
from treadle.loops.math.floats import HAS_FMA, from_c_library, fusing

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
# These rest on the exact error of a product. Without fused multiply-add they are the C library's.
_NEED_FMA = {"power": "pow", **{name: name for name in ("sin", "cos", "tan", "log10", "erfc")}}


def evaluate(name: str, *operands: Reg) -> Reg:
    """The function that the elementwise primitive `name` stands for.

    There are two more: "sigmoid" is `1 / (1 + exp(-x))`, and "exp_nonpositive" is `exp` of what is
    known to be at most zero or NaN.
    """
    lanes = max(x.lanes for x in operands)
    is_own = HAS_FMA.get() or name not in _NEED_FMA
    function = FUNCTIONS[name] if is_own else partial(from_c_library, _NEED_FMA[name])
    return function(*(code.splat(x, lanes) for x in operands))
