"""Computing as much of a Python int's expression as one use of it needs."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeVar

from treadle.errors import Limit, Source
from treadle.graph import ops
from treadle.graph.build import at_source
from treadle.graph.dtypes import FLOAT64, INT64
from treadle.graph.ir import Value
from treadle.tracing.integers import expressions, ranges, words
from treadle.tracing.integers.expressions import Int, constant, expression
from treadle.tracing.integers.ranges import SIGNED, Range
from treadle.tracing.integers.words import ZERO, Words, signed, unsigned

T = TypeVar("T")

KEPT = 3  # The words that are kept of a number whose range has no end.

TOO_LARGE = ops.Failure(
    OverflowError,
    Limit("this Python int does not fit in 64 bits. Reduce it with % or &, or compute in floats."),
)
_PLAIN = {
    "add": ops.add,
    "sub": ops.sub,
    "mul": ops.mul,
    "and": ops.bit_and,
    "or": ops.bit_or,
    "xor": ops.bit_xor,
    "lshift": ops.shift_left,
    "rshift": ops.shift_right,
    "pow": ops.power,
}
_FITS = {"add": ops.add_fits, "sub": ops.sub_fits, "mul": ops.mul_fits}


def word_count(bounds: Range) -> int:
    return max(~bounds.low, bounds.high, 0).bit_length() // 64 + 1


def surely_fits(x: Int, bounds: Range = SIGNED) -> bool:
    """Whether a number needs no check to be in a range. See `ranges.assure`."""
    return x.range in bounds or (x.size is not None and ranges.assure(x.size, bounds))


class Evaluation:
    """The values that it gives are right if all its `conditions` hold."""

    def __init__(self) -> None:
        self.conditions: dict[Value, Source | None] = {}
        self._done: dict[tuple[Int, object], Words] = {}
        self._source: Source | None = None  # Of the expression, for operands that have none.

    def need(self, holds: Value, x: Int) -> None:
        self.conditions.setdefault(holds, x.source or self._source)

    def holds(self) -> Value:
        return functools.reduce(ops.bit_and, self.conditions, ops.constant(True))

    def check(self) -> None:
        for holds, source in self.conditions.items():
            with at_source(source):
                ops.check(holds, TOO_LARGE)

    def _once(self, x: Int, what: object, compute: Callable[[], Words]) -> Words:
        if (x, what) not in self._done:
            outer, self._source = self._source, x.source or self._source
            self._done[x, what] = compute()
            self._source = outer
        return list(self._done[x, what])

    def int64(self, x: Int) -> Value:
        """The number in one word, by the machine's own arithmetic. Each step has to fit."""
        return self._once(x, "int64", lambda: [self._int64(x)])[0]

    def _int64(self, x: Int) -> Value:
        if x.op == "word" and x.range in SIGNED:
            return x.values[0]
        if x.op == "float":
            self.need(ops.lt(ops.absolute(x.values[0]), 2.0**63), x)
            return ops.cast(x.values[0], dtype=INT64)
        if not _is_stepwise(x):
            return signed((self.words(x, 1) if x.range in SIGNED else self.fitted(x, 1))[0])
        sure = surely_fits(x)
        size = x.size if x.size is not None and expressions.is_short(x.size, 2**40) else None
        if sure and size is not None:
            return ops.size_value(size)
        if sure and not all(y.range in SIGNED for y in x.args):
            return signed(self.words(x, 1)[0])
        a, b = map(self.int64, x.args)
        result = _PLAIN[x.op](a, b) if size is None else ops.size_value(size)
        if not sure and x.op not in ("or", "xor"):
            self.need(self._fits(x, a, b, result), x)
        return result

    def _fits(self, x: Int, a: Value, b: Value, result: Value) -> Value:
        if x.op in _FITS:
            return _FITS[x.op](a, b)
        base, count = x.args
        if base.op == "constant" and base.range.most > (x.op == "pow"):
            step = expressions.OPERATORS[x.op]
            limit = next(k for k in range(65) if step(base.example, k + 1) not in SIGNED)
            if surely_fits(count, Range(SIGNED.low, limit)):
                return ops.constant(True)
            return ops.le(b, limit)
        if x.op == "lshift":
            return ops.eq(ops.shift_right(result, b), a)
        # A power that has wrapped is at least 2**64 from the truth, which floats cannot miss.
        gap = ops.sub(_rough_power(a, b), ops.cast(result, dtype=FLOAT64))
        return ops.lt(ops.absolute(gap), 2.0**62)

    def uint64(self, x: Int) -> Value:
        if x.range in ranges.UNSIGNED:
            return self.words(x, 1)[0]
        low, *rest = self.whole(x)
        self.need(words.equal(rest or [words.sign(low)], [ZERO] * max(len(rest), 1)), x)
        return low

    def fitted(self, x: Int, count: int) -> Words:
        """The whole number, in so many words."""
        parts = self.whole(x)
        kept = words.resized(parts, count)
        self.need(words.equal(parts, words.resized(kept, len(parts))), x)
        return kept

    def whole(self, x: Int) -> Words:
        """The whole number, in as many words as it may take."""
        if x.is_bounded:
            return self.words(x, word_count(x.range))
        return self._once(x, "whole", lambda: self._endless(x))

    def _endless(self, x: Int) -> Words:
        if x.op == "words":
            self.need(x.values[-1], x)
            return list(x.values[:-1])
        if x.op == "pow":
            return self._power(x)
        if x.op == "rshift":
            return words.shifted_right(self.whole(x.args[0]), self.uint64(x.args[1]))
        if x.op == "constant":
            self.need(ops.constant(False), x)
        elif x.op == "float":
            self.need(ops.lt(ops.absolute(x.values[0]), 2.0 ** (64 * KEPT - 1)), x)
        elif x.op == "lshift":
            room = 64 * KEPT - 2 - x.args[0].range.most.bit_length()
            if room < 126:  # The power of two alone can be bounded, and then the product.
                scale = expression("lshift", constant(1), x.args[1])
                return self.whole(expression("mul", x.args[0], scale))
            self.need(ops.le(self.uint64(x.args[1]), room), x)
        else:
            a, b = (self.whole(y) for y in x.args)
            count = len(a) + len(b) if x.op == "mul" else max(len(a), len(b)) + 1
            parts = _applied(x.op, words.resized(a, count), words.resized(b, count))
            kept = words.resized(parts, KEPT)
            self.need(words.equal(parts, words.resized(kept, count)), x)
            return kept
        return self.words(x, KEPT)

    def _power(self, x: Int) -> Words:
        """A power in two words, of which floats tell the upper."""
        (low,), (base, exponent) = self.words(x, 1), x.args
        rough = _rough_power(ops.cast(self.int64(base), dtype=FLOAT64), self.int64(exponent))
        self.need(ops.lt(ops.absolute(rough), 2.0**100), x)
        high = ops.rint(ops.mul(ops.sub(rough, ops.cast(low, dtype=FLOAT64)), 2.0**-64))
        return [low, unsigned(ops.cast(high, dtype=INT64))]

    def words(self, x: Int, count: int) -> Words:
        """The lowest words of the number, which most operations give however large it is."""
        if x.is_bounded and x.range.low >= 0:
            if count > (needed := max(-(-x.range.high.bit_length() // 64), 1)):
                return self.words(x, needed) + [ZERO] * (count - needed)
        elif x.is_bounded and count > word_count(x.range):
            return words.resized(self.whole(x), count)
        return self._once(x, count, lambda: self._words(x, count))

    def _words(self, x: Int, count: int) -> Words:
        if x.op == "constant":
            assert x.example is not None
            return [words.word(x.example >> 64 * k) for k in range(count)]
        if x.op == "word":
            return [unsigned(x.values[0])]
        if x.op == "words":
            parts = list(x.values) if x.is_bounded or count <= KEPT else self.whole(x)
            return words.resized(parts, count)
        if x.op == "float":
            return self.words(_expanded(x.values[0]), count)
        if count > 1 and x.size is not None and surely_fits(x):
            return words.resized([unsigned(self.int64(x))], count)
        a, b = x.args
        if x.op == "pow" and count > 1:
            return words.resized(self._power(x), count)
        if x.op == "pow":
            return [ops.power(self.words(a, 1)[0], self.words(b, 1)[0])]
        if x.op == "rshift":
            more = -(-b.range.high // 64)
            parts = self.words(a, count + more) if more <= KEPT else self.whole(a)
            return words.resized(words.shifted_right(parts, self.uint64(b)), count)
        if x.op != "lshift":
            return _applied(x.op, self.words(a, count), self.words(b, count))
        distance = self.uint64(b)
        if count == 1:
            return [ops.shift_left(self.words(a, 1)[0], distance)]
        scale = [ops.shift_left(1, ops.sub(distance, 64 * k)) for k in range(count)]
        return words.multiply(self.words(a, count), scale)

    def remainder(self, x: Int, modulus: Value) -> Value:
        """`x % modulus`, for a uint64. The operands of a very long expression are reduced first."""
        return self._once(x, modulus, lambda: [self._remainder(x, modulus)])[0]

    def _remainder(self, x: Int, modulus: Value) -> Value:
        if x.op == "constant":
            assert x.example is not None
            count = x.example.bit_length() // 64 + 1
            if modulus.data is not None:
                return words.word(x.example % (int(modulus.data) or 1))
            return words.divide(self._words(x, count), modulus, abs(x.example))[1]
        if x.op == "float":
            return self.remainder(_expanded(x.values[0]), modulus)
        if x.op == "pow":
            base, exponent = self.remainder(x.args[0], modulus), self.words(x.args[1], 1)[0]
            return _modular_power(base, exponent, modulus)
        if x.is_bounded and not any(y.op == "pow" for y in x.args):
            return words.divide(self.whole(x), modulus, x.range.most)[1]
        if x.op == "lshift":
            scale = expression("pow", constant(2), x.args[1])
            return self.remainder(expression("mul", x.args[0], scale), modulus)
        if x.op in _FITS:
            below = Range(0, ranges.of_value(modulus).high)
            a, b = (expressions.word(self.remainder(y, modulus), below) for y in x.args)
            return self.remainder(expression(x.op, a, b), modulus)
        # The lowest word is enough for a modulus that turns out to be a power of two.
        (low,), rest = self.words(x, 1), Evaluation()
        general, mask = words.divide(rest.whole(x), modulus)[1], ops.sub(modulus, 1)
        is_power = ops.eq(ops.bit_and(modulus, mask), 0)
        self.need(ops.bit_or(is_power, rest.holds()), x)
        return ops.select(is_power, ops.bit_and(low, mask), general)

    def float64(self, x: Int) -> Value:
        if x.op == "float":
            return ops.add(ops.trunc(x.values[0]), 0.0)  # An int has no negative zero.
        return words.to_float(self.whole(x))


def checked(compute: Callable[[Evaluation], T]) -> T:
    """What an evaluation gives, once the run has raised an error if it would be wrong."""
    result = compute(evaluation := Evaluation())
    evaluation.check()
    return result


def is_large(x: Int) -> bool:
    """Whether a number is likely not to fit an int64."""
    return x.unsigned or (x.op == "constant" and x.range not in SIGNED)


def _is_stepwise(x: Int) -> bool:
    """Whether an int64 is best computed from int64 operands, which then have to fit too."""
    if x.op not in _PLAIN or any(map(is_large, (x, *x.args))):
        return False
    shrinks = x.range in SIGNED or x.op in ("and", "rshift")
    return not shrinks or all(y.range in SIGNED for y in x.args)


def _applied(op: str, a: Words, b: Words) -> Words:
    if op == "mul":
        return words.multiply(a, b)
    if op in ("add", "sub"):
        return words.add(a, b, subtract=op == "sub")
    return [_PLAIN[op](x, y) for x, y in zip(a, b)]


def _rough_power(base: Value, exponent: Value) -> Value:
    """A power in floats, whose sign is right even if the exponent is too large for one."""
    base = ops.cast(base, dtype=FLOAT64)
    result = ops.power(ops.absolute(base), ops.cast(exponent, dtype=FLOAT64))
    return ops.select(ops.eq(ops.bit_and(exponent, 1), 0), result, ops.copysign(result, base))


def _expanded(whole: Value) -> Int:
    """The whole part of a float, as one word shifted left."""
    exponent = ops.bit_and(ops.shift_right(ops.bitcast(whole, dtype=INT64), 52), 2047)
    distance = ops.maximum(ops.sub(exponent, 1023 + 52), 0)
    scale = ops.bitcast(ops.shift_left(ops.sub(1023, distance), 52), dtype=FLOAT64)
    mantissa = ops.cast(ops.mul(whole, scale), dtype=INT64)
    most = Range(-(2**53), 2**53), Range(0, 1023)
    return expression("lshift", *map(expressions.word, (mantissa, distance), most))


def _modular_power(base: Value, exponent: Value, modulus: Value) -> Value:
    def product(a: Value, b: Value) -> Value:
        high, low = ops.mul_high(a, b), ops.mul(a, b)
        long = [lambda: [ops.mod(low, modulus)], lambda: [words.divide_pair(high, low, modulus)[1]]]
        return ops.cond(ops.ne(high, 0), long)[0]

    def step(_: object, state: list[Value]) -> list[Value]:
        _, total, square, bits = state
        total = ops.select(ops.eq(ops.bit_and(bits, 1), 0), total, product(total, square))
        bits = ops.shift_right(bits, 1)
        return [ops.ne(bits, 0), total, product(square, square), bits]

    first = [ops.ne(exponent, 0), ops.mod(1, modulus), base, exponent]
    return ops.loop(64, first, step, exits=True)[1]
