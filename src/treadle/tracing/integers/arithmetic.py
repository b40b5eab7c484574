"""Python's operators on ints, but for division. The caller has checked for negative shifts."""

from __future__ import annotations

import dataclasses

from treadle.graph import ops, sizes
from treadle.graph.build import current_source
from treadle.graph.dtypes import INT64, UINT64
from treadle.graph.ir import Value
from treadle.graph.sizes import Expr
from treadle.tracing.integers import ranges, words
from treadle.tracing.integers.evaluation import (
    KEPT,
    TOO_LARGE,
    Evaluation,
    checked,
    surely_fits,
    word_count,
)
from treadle.tracing.integers.expressions import HUGE, Int, constant, expression, word
from treadle.tracing.integers.ranges import SIGNED, UNSIGNED, Range
from treadle.tracing.integers.values import compare, converted, fixed, is_ordinary, settled

_DEEPEST = 16  # A longer chain of operations is computed, which bounds the work of each use.
EITHER_SIGN = Range(-SIGNED.high, SIGNED.high)


def apply(op: str, a: Int, b: Int) -> Int:
    """One of `expressions.OPERATORS`. It is computed now if it surely fits one word."""
    if op == "and":
        a, b = _as_mask(a, b), _as_mask(b, a)
    x = expression(op, a, b)
    if a.op == b.op == "constant" and x.example is not None:
        return constant(x.example)
    if op == "and" and not x.is_bounded and (masks := [y for y in (a, b) if y.op == "word"]):
        return _masked(x, masks[0])
    if x.range in SIGNED or (x.unsigned and x.range in UNSIGNED):
        compute = Evaluation.uint64 if x.unsigned else Evaluation.int64
        return _result(checked(lambda evaluation: compute(evaluation, x)), x)
    return x if x.depth < _DEEPEST else _computed(x)


def _result(value: Value, x: Int) -> Int:
    # A mask ends a chain: that its result is an index says nothing about its operands.
    made = word(value, x.range, x.args)
    if made.op == "word":
        made.checked = x.op == "and"
        made.example = x.example if made.example is None else made.example
    return made


def _computed(x: Int) -> Int:
    parts = stored(x, word_count(x.range) if x.is_bounded else None)
    return dataclasses.replace(x, op="words", values=tuple(parts), size=None, depth=0)


def stored(x: Int, count: int | None) -> list[Value]:
    """The values of an `Int` in so many words, or with None of one whose range has no end."""
    parts = checked(lambda evaluation: evaluation.words(x, count or KEPT))
    if count is not None:
        return parts
    (evaluation := Evaluation()).fitted(x, KEPT)
    return [*parts, evaluation.holds()]


def _as_mask(x: Int, other: Int) -> Int:
    """An operand of `&`, with its sign if that is what keeps the result in one word."""
    if other.range in SIGNED or other.range in UNSIGNED or x.op == "constant":
        return x
    if x.op == "word" and surely_fits(x, Range(0, SIGNED.high)):
        return dataclasses.replace(x, range=x.range & UNSIGNED, args=(x,))
    return x


def _masked(x: Int, mask: Int) -> Int:
    """`x`, which is a number with no known end under a mask of unknown sign."""
    whole = (evaluation := Evaluation()).fitted(x, KEPT)
    positive = ops.le(0, mask.values[0])
    ops.check(ops.bit_or(positive, evaluation.holds()), TOO_LARGE)
    low = checked(lambda evaluation: evaluation.words(x, 1))
    return from_words(low + [ops.select(positive, words.ZERO, part) for part in whole[1:]])


def _count(x: Int) -> Int:
    """A shift's count or an exponent, in one word. The caller has seen to its sign."""
    if x.op == "constant":
        return x
    if x.op != "word":
        x = word(converted(x, UINT64 if x.unsigned else INT64))
    return dataclasses.replace(x, range=(x.range | Range(0, 0)) & UNSIGNED, args=(x,))


def shift(op: str, a: Int, count: Int) -> Int:
    count = _count(count)
    if op == "lshift" and a.op == "constant" and count.op == "word":
        # Masks and moduli are made this way, and are far cheaper in one word or as constants.
        room = Range(SIGNED.low, 63 - a.range.most.bit_length())
        if room.high >= 0 and surely_fits(count, room):
            count.range &= room
        elif count.example is not None and 0 <= count.example <= 64 * KEPT:
            count = fixed(count)
    if count.range.low < 0:  # The run fails before it gets here.
        return a
    if op == "lshift" and count.op == "constant" and count.range.high < 40:
        return apply("mul", a, constant(1 << count.range.high)) if a.size else apply(op, a, count)
    return apply(op, a, count)


def power(base: Int, exponent: Int) -> Int:
    """A power whose exponent is not negative."""
    exponent = _count(exponent)
    if exponent.op == "constant" and exponent.range.high <= 16:
        if not (count := exponent.range.high):
            return constant(1)
        half = power(base, constant(count // 2))
        square = apply("mul", half, half)
        return apply("mul", square, base) if count % 2 else square
    if base.op == "constant" and base.example == 2:
        return shift("lshift", constant(1), exponent)
    return apply("pow", base, exponent)


def sign_of(x: Int) -> Int:
    """-1 if a number is negative, and else 1."""
    if x.range.low >= 0 or x.range.high < 0:
        return constant(1 if x.range.low >= 0 else -1)
    negative = compare("lt", x, constant(0))
    return word(ops.select(negative, ops.size_value(-1), ops.size_value(1)), Range(-1, 1))


def absolute(x: Int) -> Int:
    if x.range.low >= 0:
        return x
    if x.example is not None and abs(x.example) not in SIGNED:
        return constant(abs(fixed(x).example or 0))
    if x.is_linear:
        value = converted(x, INT64)
        if not surely_fits(x, EITHER_SIGN):
            ops.check(ops.lt(SIGNED.low, value), TOO_LARGE)
        return word(ops.absolute(value), Range(0, x.range.most))
    return within(apply("mul", x, sign_of(x)), Range(0, x.range.most))


def within(x: Int, bounds: Range) -> Int:
    """A number, of which more is known than its expression shows."""
    if x.op == "constant" or x.range in bounds:
        return x
    known = dataclasses.replace(x, range=x.range & bounds)
    if known.range in SIGNED or known.range in UNSIGNED:
        (low,) = checked(lambda evaluation: evaluation.words(x, 1))
        return word(words.signed(low) if known.range in SIGNED else low, known.range)
    return known


def extreme(name: str, a: Int, b: Int) -> Int:
    """`min(a, b)` or `max(a, b)`."""
    a, b = (x if x.is_bounded else settled(x) for x in (a, b))
    pick = min if name == "min" else max
    bounds = Range(pick(a.range.low, b.range.low), pick(a.range.high, b.range.high))
    if is_ordinary(a) and is_ordinary(b):
        x, y = (ops.as_size(converted(z, INT64)) for z in (a, b))
        short = sum(len(n.terms) for n in (x, y) if isinstance(n, Expr)) <= 8
        # As a size it lets bounds be proved, but is computed from the difference.
        if short and (a.range + b.range * -1 in EITHER_SIGN or ranges.assure(x - y, EITHER_SIGN)):
            value = ops.size_value((sizes.minimum if name == "min" else sizes.maximum)(x, y))
        else:
            value = (ops.minimum if name == "min" else ops.maximum)(*map(ops.size_value, (x, y)))
        return word(value, bounds)
    better = compare("lt", b, a) if name == "min" else compare("lt", a, b)
    if better.data is not None:
        return b if better.data else a
    parts = checked(lambda evaluation: [evaluation.whole(x) for x in (b, a)])
    count = max(map(len, parts))
    chosen = [ops.select(better, x, y) for x, y in zip(*(words.resized(z, count) for z in parts))]
    return within(from_words(chosen[:4], a.unsigned or b.unsigned), bounds)


def from_words(parts: words.Words, unsigned: bool = False) -> Int:
    end = min(1 << 64 * len(parts) - 1, HUGE - 1)
    bounds = Range(-end, end - 1)
    return Int("words", bounds, values=tuple(parts), unsigned=unsigned, source=current_source())


def bit_length(x: Int) -> Int:
    x = x if x.is_bounded else settled(x)
    if x.op == "constant":
        return constant((x.example or 0).bit_length())
    parts = checked(lambda evaluation: evaluation.whole(x))
    return word(words.normalised(words.magnitude(parts))[1], Range(0, 64 * len(parts)))


def bit_count(x: Int) -> Int:
    x = x if x.is_bounded else settled(x)
    if x.op == "constant":
        return constant((x.example or 0).bit_count())
    total = words.ZERO
    for part in words.magnitude(checked(lambda evaluation: evaluation.whole(x))):
        for width in (1, 2, 4):  # Add neighbouring fields, until each byte holds its own count.
            mask = (2**64 - 1) // (2**width + 1)
            part = ops.add(ops.bit_and(part, mask), ops.bit_and(ops.shift_right(part, width), mask))
        total = ops.add(total, ops.shift_right(ops.mul(part, (2**64 - 1) // 255), 56))
    return word(total, Range(0, 256))
