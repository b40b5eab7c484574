"""Products of two bfloat16 matrices, on a processor that multiplies those two at a time.

Neighbours along the sum pass for one float32, so they are packed and loaded like any other. The
instruction flushes subnormals, so it is used only where no element is small enough to make one.
"""

from __future__ import annotations

import numpy as np

from treadle.backends.cpu.kernels import vectors
from treadle.graph.dtypes import FLOAT32, INT32, INT64, Array, DType
from treadle.loops import code
from treadle.loops.code import Reg
from treadle.loops.ir import Function, Type

_LANES = 16
_UINT16: DType = np.dtype(np.uint16)
_LEAST = (127 - 56) << 7  # The bits of 2**-56. Products of larger ones are multiples of 2**-126.


def multiply_add(a: Reg, b: Reg, total: Reg) -> Reg:
    def part(x: Reg, first: int) -> Reg:
        if x.lanes == 1:
            return code.splat(x, _LANES)
        return code.shuffle(x, x, range(first, first + _LANES))

    low, high = (
        code.pure("add_pair_products", Type(FLOAT32, _LANES), *(part(x, k) for x in (total, a, b)))
        for k in (0, _LANES)
    )
    return code.shuffle(low, high, range(2 * _LANES))


def multiply_add_widened(a: Reg, b: Reg, total: Reg, fuses: bool) -> Reg:
    """Half as quick, and right for any elements."""

    def halves(x: Reg) -> list[Reg]:
        bits = code.bitcast(x, INT32)
        return [code.bitcast(half, FLOAT32) for half in (bits << 16, bits & -(1 << 16))]

    for left, right in zip(halves(a), halves(b)):
        total = vectors.multiply_add(left, right, total, fuses)
    return total


def has_tiny(bits: Array) -> bool:
    """Whether the instruction may not be given one of these."""
    parts = np.array_split(bits.ravel("K"), (bits.size >> 18) + 1)  # Each stays in the cache.
    return any(((part & 0x7FFF) - 1).min(initial=_LEAST) < _LEAST - 1 for part in parts)


def tiny_finder(name: str) -> Function:
    """`has_tiny` for dense rows of pairs, as its status."""
    word = Type(INT64)
    with code.function(name, Type(FLOAT32, 1, True), word, word, word) as (made, given):
        start, down, rows, length = given
        least, whole = code.Variable(code.const(0xFFFF, _UINT16, 2 * _LANES)), length & -_LANES
        rest = code.ramp(_LANES, INT32) < code.cast(length - whole, INT32)

        def look(pairs: Reg) -> None:
            bits = code.pure("bitcast", least.cell.type, pairs)
            least.set(code.minimum(least.get(), (bits & 0x7FFF) - 1))  # A zero wraps around.

        with code.loop(0, rows) as r:
            with code.loop(0, whole, _LANES) as k:
                look(code.load(start + r * down + k, _LANES))
            look(code.load(start + r * down + whole, _LANES, rest))
        code.leave(code.cast(code.any_lane(least.get() < _LEAST - 1), INT64))
    return made
