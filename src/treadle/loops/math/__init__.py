"""Math functions on scalars and vectors of float32 and float64, written in the loop IR."""

from __future__ import annotations

from treadle.loops import code
from treadle.loops.code import Reg


def evaluate(name: str, *operands: Reg) -> Reg:
    """The function that the elementwise primitive `name` stands for."""
    return code.libm("pow" if name == "power" else name, *operands)
