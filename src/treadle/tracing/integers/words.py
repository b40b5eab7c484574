"""Arithmetic on integers of several words: uint64 scalars, lowest first, in two's complement."""

from __future__ import annotations

import functools

from treadle.graph import ops
from treadle.graph.dtypes import FLOAT64, INT64, UINT64
from treadle.graph.ir import Value

Words = list[Value]


def word(number: int) -> Value:
    return ops.constant(number % 2**64, UINT64)


ZERO = word(0)


def signed(x: Value) -> Value:
    """The same bits as an int64, or a bool as 0 or 1."""
    source = node.inputs[0] if (node := x.made_by(ops.cast)) else x
    return source if source.dtype == INT64 and x.dtype == UINT64 else ops.cast(x, dtype=INT64)


def unsigned(x: Value) -> Value:
    source = node.inputs[0] if (node := x.made_by(ops.cast)) else x
    return source if source.dtype == UINT64 and x.dtype == INT64 else ops.cast(x, dtype=UINT64)


def sign(x: Value) -> Value:
    """All ones if the word's top bit is set, and else zero."""
    return unsigned(ops.shift_right(signed(x), 63))


def resized(x: Words, count: int) -> Words:
    return x[:count] if count <= len(x) else x + [sign(x[-1])] * (count - len(x))


def add(a: Words, b: Words, subtract: bool = False) -> Words:
    """`a + b` or `a - b`, in as many words as each has."""

    def step(x: Value, y: Value) -> tuple[Value, Value]:
        result = ops.sub(x, y) if subtract else ops.add(x, y)
        if y is ZERO or (x is ZERO and not subtract):
            return result, ZERO
        return result, unsigned(ops.lt(x, y) if subtract else ops.lt(result, x))

    total, carry = [], ZERO
    for x, y in zip(a[:-1], b[:-1]):
        part, first = step(x, y)
        part, second = step(part, carry)
        total.append(part)
        carry = ops.add(first, second)
    top = ops.sub if subtract else ops.add
    return [*total, top(top(a[-1], b[-1]), carry)]


def multiply(a: Words, b: Words) -> Words:
    def product(op: ops.Elementwise, x: Value, y: Value) -> Value:
        return ZERO if x is ZERO or y is ZERO else op(x, y)

    total = [ZERO] * len(a)
    for k, x in enumerate(a):
        lows = [product(ops.mul, x, y) for y in b[: len(a) - k]]
        highs = [product(ops.mul_high, x, y) for y in b[: len(a) - k - 1]]
        total[k:] = add(total[k:], add(lows, [ZERO, *highs]))
    return total


def flipped(x: Words, mask: Value) -> Words:
    return x if mask is ZERO else [ops.bit_xor(part, mask) for part in x]


def shifted_right(x: Words, distance: Value) -> Words:
    """`x >> distance`, for any uint64 distance. A shift by a wrapped count gives zero."""
    negative = sign(x[-1])
    parts, result = flipped(x, negative), []
    for k in range(len(x)):
        moves = [
            (shift, part, count)
            for j, part in enumerate(parts[k:])
            for shift, count in [
                (ops.shift_right, ops.sub(distance, 64 * j)),
                (ops.shift_left, ops.sub(64 * j, distance)),
            ][: 1 + bool(j)]
            if part is not ZERO and (ops.uniform(count) or 0) < 64
        ]
        pieces = [shift(part, count) for shift, part, count in moves]
        result.append(functools.reduce(ops.bit_or, pieces or [ZERO]))
    return flipped(result, negative)


def equal(a: Words, b: Words) -> Value:
    tests = [ops.eq(x, y) for x, y in zip(a, b) if x is not y]
    return functools.reduce(ops.bit_and, tests, ops.constant(True))


def less(a: Words, b: Words) -> Value:
    below = ops.constant(False)
    for x, y in zip([*a[:-1], signed(a[-1])], [*b[:-1], signed(b[-1])]):
        if x is not y:
            below = ops.bit_or(ops.lt(x, y), ops.bit_and(ops.eq(x, y), below))
    return below


def magnitude(x: Words) -> Words:
    """`abs(x)`, as unsigned words."""
    negative = sign(x[-1])
    return add(flipped(x, negative), [negative] * len(x), subtract=True)


def bit_length(x: Value) -> Value:
    # With no two neighbouring bits set, the conversion cannot round up to the next power of two.
    sparse = ops.bit_and(x, ops.invert(ops.shift_right(x, 1)))
    exponent = ops.shift_right(ops.bitcast(ops.cast(sparse, dtype=FLOAT64), dtype=UINT64), 52)
    return ops.sub(ops.maximum(exponent, 1022), 1022)


def _shifted_in(high: Value, low: Value, distance: Value) -> Value:
    """The upper word of two that are shifted left together."""
    return ops.bit_or(ops.shift_left(high, distance), ops.shift_right(low, ops.sub(64, distance)))


def _reciprocal(divisor: Value) -> Value:
    """`(2**128 - 1) // divisor - 2**64`, for a divisor whose top bit is set.

    This is long division in digits of 32 bits (Knuth's algorithm D), in which a digit that is
    guessed from the divisor's upper half is at most two too large.
    """
    quotient, rest = ZERO, ops.invert(divisor)
    upper, lower = ops.shift_right(divisor, 32), ops.bit_and(divisor, 2**32 - 1)
    for _ in range(2):
        guess = ops.floordiv(rest, upper)
        have = ops.bit_or(ops.shift_left(ops.sub(rest, ops.mul(guess, upper)), 32), 2**32 - 1)
        owed = ops.mul(guess, lower)
        once = ops.lt(have, owed)
        twice = ops.bit_and(once, ops.lt(divisor, ops.sub(owed, have)))
        excess = ops.add(unsigned(once), unsigned(twice))
        rest = ops.add(ops.sub(have, owed), ops.mul(excess, divisor))
        quotient = ops.add(ops.shift_left(quotient, 32), ops.sub(guess, excess))
    return quotient


def divide_pair(high: Value, low: Value, divisor: Value) -> tuple[Value, Value]:
    """The quotient and remainder of two words by one that is greater than `high`.

    It multiplies by a reciprocal, after Moeller and Granlund, so the slow part depends on the
    divisor alone and is mostly folded or hoisted.
    """
    distance = ops.sub(64, bit_length(divisor))
    divisor = ops.shift_left(divisor, distance)
    high, low = _shifted_in(high, low, distance), ops.shift_left(low, distance)
    inverse = _reciprocal(divisor)
    product = [ops.mul(inverse, high), ops.mul_high(inverse, high)]
    fraction, guess = add(product, [low, ops.add(high, 1)])
    rest = ops.sub(low, ops.mul(guess, divisor))
    over = unsigned(ops.lt(fraction, rest))
    rest = ops.add(rest, ops.bit_and(ops.neg(over), divisor))
    under = ops.le(divisor, rest)
    rest = ops.select(under, ops.sub(rest, divisor), rest)
    return ops.add(ops.sub(guess, over), unsigned(under)), ops.shift_right(rest, distance)


def divide(x: Words, divisor: Value, most: int | None = None) -> tuple[Words, Value]:
    """`divmod(x, divisor)`, for one unsigned word. `most` is a known bound on `abs(x)`."""
    negative = sign(x[-1])  # Flipping the bits mirrors the range, and its floors.
    quotient, rest = [], ZERO
    for k, part in reversed(list(enumerate(flipped(x, negative)))):
        if most is not None and most >> 64 * k < (ops.uniform(divisor) or 1):
            digit, rest = ZERO, part if most >> 64 * k else ZERO
        elif rest is ZERO:
            digit, rest = ops.floordiv(part, divisor), ops.mod(part, divisor)
        else:
            digit, rest = divide_pair(rest, part, divisor)
        quotient.append(digit)
    if negative is not ZERO:
        rest = ops.add(ops.bit_xor(rest, negative), ops.bit_and(divisor, negative))
    return flipped(quotient[::-1], negative), rest


def _trimmed(x: Words) -> Words:
    return _trimmed(x[:-1]) if len(x) > 1 and x[-1] is ZERO else x


def normalised(x: Words) -> tuple[Words, Value]:
    """Unsigned words, shifted left until their top bit is set, and their bit length before."""
    place = word(64 * (len(x) - 1))
    for _ in x[1:]:
        empty = ops.eq(x[-1], 0)
        x = [ops.select(empty, lower, own) for lower, own in zip([ZERO, *x], x)]
        place = ops.select(empty, ops.sub(place, 64), place)
    distance = ops.sub(64, length := bit_length(x[-1]))
    return [_shifted_in(own, lower, distance) for lower, own in zip([ZERO, *x], x)], ops.add(
        place, length
    )


def _rounded(bits: Value, more: Value, exponent: Value, negative: Value) -> Value:
    """The nearest float to `bits * 2**exponent`, or to a little `more`, with a sign."""
    scale = ops.bit_or(ops.shift_left(ops.add(exponent, 1023), 52), ops.shift_left(negative, 63))
    mantissa = ops.cast(ops.bit_or(bits, unsigned(more)), dtype=FLOAT64)
    return ops.mul(mantissa, ops.bitcast(scale, dtype=FLOAT64))


def _any(x: Words) -> Value:
    return ops.ne(functools.reduce(ops.bit_or, x, ZERO), 0)


def to_float(x: Words) -> Value:
    (*rest, top), length = normalised(_trimmed(magnitude(x)))
    return _rounded(top, _any(rest), ops.sub(length, 64), sign(x[-1]))


def ratio(x: Words, y: Words) -> Value:
    """`x / y`, rounded once."""
    a, b = (_trimmed(magnitude(z)) for z in (x, y))
    count = max(len(a), len(b))
    (a, above), (b, below) = (normalised(z + [ZERO] * (count - len(z))) for z in (a, b))
    # With `a` 63 bits further up, the quotient fills a word. The top words give it, or two more.
    a = shifted_right([ZERO, *a, ZERO], word(1))
    quotient, left = divide_pair(a[-2], a[-3], b[-1])
    rest = [left]
    if count > 1:
        b += [ZERO, ZERO]
        rest = add(a, multiply([quotient] + [ZERO] * (count + 1), b), subtract=True)
        for _ in range(2):
            short = sign(rest[-1])
            quotient = ops.add(quotient, short)
            rest = add(rest, [ops.bit_and(part, short) for part in b])
    exponent = ops.sub(ops.sub(above, below), 63)
    return _rounded(quotient, _any(rest), exponent, ops.bit_xor(sign(x[-1]), sign(y[-1])))
