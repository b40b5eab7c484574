"""The error function and its complement."""

from __future__ import annotations

import math

from treadle.loops import code
from treadle.loops.code import Reg, select
from treadle.loops.math.exponentials import exp_of_sum
from treadle.loops.math.floats import Format, clamp, exact_product, fma, odd_series, polynomial


def erf(x: Reg) -> Reg:
    """One formula for the whole range. It never passes 1, and hides u's error where u is large."""
    limit = Format(x).pick(4.0, 6.0)
    u = odd_series(clamp(x, -limit, limit), "erf")
    return u / code.apply("sqrt", fma(u, u, math.pi / 4))


def erfc(x: Reg) -> Reg:
    f = Format(x)
    size = code.minimum(f.pick(10.25, 27.5), abs(x))
    bell = exp_of_sum(*exact_product(-size, size))
    t = size / (size + 3)
    tail = fma(bell, t * polynomial(t - 0.5, f.polynomials["erfc"]), bell) / fma(size, 2, 1)
    return select(x < 0, 2 - tail, tail)
