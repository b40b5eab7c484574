"""Functions of the bits of numbers: the parts of a float, divisors, and packing."""

from __future__ import annotations

from typing import Any

import numpy as np

from treadle.errors import TraceError
from treadle.graph import ops, sizes
from treadle.graph.dtypes import FLOAT64, INT32, INT64, UINT8, UINT64, kind
from treadle.graph.formula import Term
from treadle.graph.ir import Value
from treadle.graph.sizes import Size
from treadle.library.arguments import along, float_info, one_of, refuse, with_axis
from treadle.library.elements.elementwise import in_float32, is_nan
from treadle.library.registry import implements
from treadle.library.ufuncs import Ufunc
from treadle.tracing.operands import lift, size_of
from treadle.tracing.tracer import wrap
from treadle.transforms.partials import with_slopes_of


def _bits(x: Value) -> Value:
    return ops.bitcast(x, dtype=np.dtype(f"i{x.dtype.itemsize}"))


def _power_of_two(exponent: Value) -> Value:
    """As a float64, for int64 exponents from -1022 to 1023."""
    return ops.bitcast(ops.shift_left(ops.add(exponent, 1023), 52), dtype=FLOAT64)


def _ldexp(x: Value, exponent: Value) -> Value:
    """Scales in three steps, the smallest first, so that only the last can round."""
    left = ops.minimum(ops.maximum(ops.cast(exponent, dtype=INT64), -2200), 2200)
    steps = []
    for _ in range(3):
        steps.append(ops.minimum(ops.maximum(left, -1022), 1023))
        left = ops.sub(left, steps[-1])
    # The copies of the sign change nothing, but keep the factors from being regrouped.
    scaled = ops.cast(x, dtype=FLOAT64)
    scaled = ops.copysign(scaled, scaled)
    for step in reversed(steps):
        scaled = ops.copysign(ops.mul(scaled, _power_of_two(step)), scaled)
    return ops.cast(scaled, dtype=x.dtype)


def _frexp(x: Value) -> tuple[Value, Value]:
    size = ops.absolute(ops.cast(x, dtype=FLOAT64))
    is_tiny = ops.lt(size, 2.0**-1022)
    field = ops.shift_right(_bits(ops.select(is_tiny, ops.mul(size, 2.0**64), size)), 52)
    exponent = ops.select(is_tiny, ops.sub(field, 1022 + 64), ops.sub(field, 1022))
    exponent = ops.select(ops.bit_and(ops.lt(0, size), ops.lt(size, np.inf)), exponent, 0)
    return _ldexp(x, ops.neg(exponent)), ops.cast(exponent, dtype=INT32)


def _modf(x: Value) -> tuple[Value, Value]:
    whole = ops.trunc(x)
    # A zero fraction takes the sign of `x` from a negation, which keeps its slope of 1.
    is_negative = ops.lt(_bits(x), 0)
    size = ops.select(is_negative, ops.neg(x), x)
    fraction = ops.select(ops.eq(size, np.inf), 0, ops.sub(size, ops.trunc(size)))
    return ops.select(is_negative, ops.neg(fraction), fraction), whole


def _nextafter(x: Value, goal: Value) -> Value:
    outwards = ops.eq(ops.lt(x, goal), ops.lt(0, x))
    bits = ops.select(outwards, ops.add(_bits(x), 1), ops.sub(_bits(x), 1))
    least = ops.copysign(ops.constant(float_info(x.dtype).smallest_subnormal, x.dtype), goal)
    moved = ops.select(ops.eq(x, 0), least, ops.bitcast(bits, dtype=x.dtype))
    # Between the two zeros, older releases of NumPy leave a float16 where it is.
    stays = np.signbit(np.nextafter(*np.array([-0.0, 0.0], x.dtype)))
    moved = ops.select(ops.eq(x, goal), x if stays else goal, moved)
    moved = ops.select(ops.bit_or(is_nan(x), is_nan(goal)), np.nan, moved)
    return with_slopes_of(Term(moved), Term(x)).value


def _spacing(x: Value) -> Value:
    up = ops.full(x.shape, np.inf, x.dtype)
    # NumPy measures away from zero, but a float16 always upwards.
    goal = up if x.dtype == np.float16 else ops.select(ops.lt(x, 0), ops.neg(up), up)
    return ops.select(ops.lt(ops.absolute(x), np.inf), ops.sub(_nextafter(x, goal), x), np.nan)


def _magnitude(x: Value) -> Value:
    return ops.bitcast(ops.absolute(x), dtype=np.dtype(f"u{x.dtype.itemsize}"))


def _gcd(a: Value, b: Value) -> Value:
    """Euclid's algorithm, on all elements until the last is done."""

    def unfinished(b: Value) -> Value:
        return ops.reduce(ops.ne(b, 0), "bit_or")

    def step(_: Size, state: list[Value]) -> list[Value]:
        _more, a, b = state
        rest = ops.mod(a, b)  # Zero where `b` is.
        return [unfinished(rest), ops.select(ops.eq(b, 0), a, b), rest]

    start = [unfinished(b), _magnitude(a), _magnitude(b)]
    return ops.bitcast(ops.loop(ops.FOREVER, start, step, exits=True)[1], dtype=a.dtype)


def _lcm(a: Value, b: Value) -> Value:
    x, y = _magnitude(a), _magnitude(b)
    return ops.bitcast(ops.mul(ops.floordiv(x, _gcd(x, y)), y), dtype=a.dtype)


def _bit_count(x: Value) -> Value:
    """Sums neighbouring fields of 1, 2 and 4 bits, and then all the bytes."""
    count = ops.cast(_magnitude(x), dtype=UINT64)
    for width in (1, 2, 4):
        mask = (2**64 - 1) // (2**width + 1)
        count = ops.add(ops.bit_and(count, mask), ops.bit_and(ops.shift_right(count, width), mask))
    return ops.cast(ops.shift_right(ops.mul(count, 0x0101010101010101), 56), dtype=UINT8)


signbit = Ufunc(np.signbit, lambda x: ops.lt(_bits(x), 0))
ldexp = Ufunc(np.ldexp, _ldexp)
frexp = Ufunc(np.frexp, _frexp)
modf = Ufunc(np.modf, in_float32(_modf))
nextafter = Ufunc(np.nextafter, _nextafter)
spacing = Ufunc(np.spacing, _spacing)
gcd = Ufunc(np.gcd, _gcd)
lcm = Ufunc(np.lcm, _lcm)
bitwise_count = Ufunc(np.bitwise_count, _bit_count)


def _resized(x: Value, axis: int, length: Size) -> Value:
    """`x` cut, or filled up with zeros, to a length along an axis."""
    missing = with_axis(x.shape, axis, sizes.positive(length - x.shape[axis]))
    return ops.narrow(ops.concat([x, ops.full(missing, 0, x.dtype)], axis), axis, 0, length)


def _shifts(shape: sizes.Shape, axis: int, bitorder: str) -> Value:
    one_of("bitorder", bitorder, ("big", "little"))
    places = np.arange(8)[:: -1 if bitorder == "big" else 1]
    return ops.broadcast(ops.constant(places, UINT8), shape, [axis + 1])


@implements(np.packbits)
def packbits(a: Any, /, axis: Any = None, bitorder: str = "big") -> Any:
    if kind(lift(a).dtype) not in "biu":
        refuse("packbits needs an array of integers or bools", TraceError)
    x, k = along(a, axis)
    count = sizes.ceildiv(x.shape[k], 8)
    shape = with_axis(x.shape, k, count, 8)
    bits = ops.reshape(_resized(ops.cast(ops.ne(x, 0), dtype=UINT8), k, 8 * count), shape)
    return wrap(ops.reduce(ops.shift_left(bits, _shifts(shape, k, bitorder)), "bit_or", [k + 1]))


@implements(np.unpackbits)
def unpackbits(a: Any, /, axis: Any = None, count: Any = None, bitorder: str = "big") -> Any:
    if lift(a).dtype != UINT8:
        refuse("unpackbits needs an array of uint8", TraceError)
    x, k = along(a, axis)
    shape, length = with_axis(x.shape, k, x.shape[k], 8), 8 * x.shape[k]
    spread = ops.broadcast(x, shape, [j + (j > k) for j in range(x.rank)])
    bits = ops.bit_and(ops.shift_right(spread, _shifts(shape, k, bitorder)), 1)
    bits = ops.reshape(bits, with_axis(x.shape, k, length))
    if count is not None:
        bits = _resized(bits, k, sizes.positive(size_of(count) + length * bool(count < 0)))
    return wrap(bits)
