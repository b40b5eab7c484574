"""Powers and roots. Each is exact where the answer is a float: `10.0 ** 3`, `cbrt(27.0)`."""

from __future__ import annotations

import math

import numpy as np

from treadle.loops import code
from treadle.loops.code import Reg, select
from treadle.loops.math.exponentials import exp_of_sum
from treadle.loops.math.floats import Format, exact_product, flip_sign, fma, unless_rare
from treadle.loops.math.logarithms import log_as_sum


def power(x: Reg, y: Reg) -> Reg:
    size = abs(x)
    high, low = log_as_sum(size)
    product, lost = exact_product(high, y)
    usual = exp_of_sum(product, fma(low, y, lost))

    def corners() -> list[Reg]:
        limit = select((size > 1) ^ (y < 0), Format(x).constant(math.inf), 0)
        extreme = size.eq(0) | size.eq(math.inf)
        result = select(extreme & y.eq(y), limit, usual)
        result = select(y.eq(0) | x.eq(1) | (size.eq(1) & abs(y).eq(math.inf)), 1, result)
        whole = code.apply("trunc", y).eq(y)
        odd = whole & code.apply("trunc", y * 0.5).ne(y * 0.5)
        result = select(odd, flip_sign(result, x), result)
        return [select((x < 0) & ~extreme & ~whole, math.nan, result)]

    # The logarithm of zero or infinity has come out as NaN, and so has `0 * inf`.
    return unless_rare((x < 0) | product.ne(product), [usual], corners)[0]


def cbrt(x: Reg) -> Reg:
    f = Format(x)
    small = abs(x) < 1
    size = abs(x) * select(small, f.constant(2.0**60), 2.0**-60)  # Clear of both ends of the range.
    # A float's bits are nearly its logarithm, so a third of them is within 4% of the root.
    shift = f.pick(0, 32)
    top = code.cast(code.cast(f.bits(size) >> shift, np.dtype(np.int32)), np.dtype(np.float32))
    guess = fma(top, 1 / 3, (2 * f.bias / 3 - 0.0337) * 2.0 ** (f.fraction_bits - shift))
    root = f.from_bits(code.cast(code.cast(guess, np.dtype(np.int32)), f.unsigned) << shift)
    for _ in range(f.pick(1, 2)):  # Halley's steps, then Newton's.
        cube = root * root * root
        root = root * (fma(size, 2, cube) / fma(cube, 2, size))
    square = root * root
    root = fma(fma(square, root, -size) / square, -1 / 3, root)
    root = root * select(small, f.constant(2.0**-20), 2.0**20)
    return select((x + x).eq(x), x, flip_sign(root, x))


def hypot(x: Reg, y: Reg) -> Reg:
    f = Format(x)
    a, b = abs(x), abs(y)
    edge, factor = f.pick((2.0**40, 2.0**90), (2.0**400, 2.0**700))
    total = a + b
    scale = select(total > edge, 1 / factor, select(total < 1 / edge, f.constant(factor), 1))
    inverse = f.from_bits(f.bits(1.0) * 2 - f.bits(scale))
    # With the larger first, the order of the arguments does not matter.
    large, small = select(a < b, b, a) * scale, select(a < b, a, b) * scale
    length = code.apply("sqrt", fma(large, large, small * small)) * inverse
    return select(a.eq(math.inf) | b.eq(math.inf), math.inf, length)
