"""Python's operators on ints. The caller has checked for zero divisors and negative shifts."""

from __future__ import annotations

import dataclasses
import operator
import sys

from treadle.graph import ops, sizes
from treadle.graph.build import current_source
from treadle.graph.dtypes import FLOAT64, INT64, UINT64
from treadle.graph.ir import Value
from treadle.graph.sizes import Compound, Expr, Size
from treadle.tracing.integers import expressions, ranges, words
from treadle.tracing.integers.evaluation import (
    KEPT,
    TOO_LARGE,
    Evaluation,
    checked,
    surely_fits,
    word_count,
)
from treadle.tracing.integers.expressions import ENDLESS, HUGE, Int, constant, expression, word
from treadle.tracing.integers.ranges import SIGNED, UNSIGNED, Range
from treadle.tracing.integers.values import compare, converted, fixed, is_ordinary, quickly, settled
from treadle.tracing.trace import current

_DEEPEST = 16  # A longer chain of operations is computed, which bounds the work of each use.
_FLOATS = Range(-(2**53), 2**53)  # Every int in here is a float.
_EITHER_SIGN = Range(-SIGNED.high, SIGNED.high)
_POSITIVE = Range(1, SIGNED.high)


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
    return _from_words(low + [ops.select(positive, words.ZERO, part) for part in whole[1:]])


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


def _sign(x: Int) -> Int:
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
        if not surely_fits(x, _EITHER_SIGN):
            ops.check(ops.lt(SIGNED.low, value), TOO_LARGE)
        return word(ops.absolute(value), Range(0, x.range.most))
    return _within(apply("mul", x, _sign(x)), Range(0, x.range.most))


def _within(x: Int, bounds: Range) -> Int:
    """A number, of which more is known than its expression shows."""
    if x.op == "constant" or x.range in bounds:
        return x
    known = dataclasses.replace(x, range=x.range & bounds)
    if known.range in SIGNED or known.range in UNSIGNED:
        return word(checked(lambda evaluation: evaluation.words(x, 1))[0], known.range)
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
        if short and (a.range + b.range * -1 in _EITHER_SIGN or ranges.assure(x - y, _EITHER_SIGN)):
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
    return _within(_from_words(chosen[:4], a.unsigned or b.unsigned), bounds)


def _from_words(parts: words.Words, unsigned: bool = False) -> Int:
    end = min(1 << 64 * len(parts) - 1, HUGE - 1)
    bounds = Range(-end, end - 1)
    return Int("words", bounds, values=tuple(parts), unsigned=unsigned, source=current_source())


def divide(op: str, a: Int, b: Int) -> Int:
    """`a // b` or `a % b`, for an `op` of "floordiv" or "mod"."""
    b = settled(b)
    if op == "floordiv" and not a.is_bounded:
        a = settled(a)
    if b.op == "constant" and b.range.most >= 2**64 and b.range.most.bit_count() > 1:
        a = a if a.example is None else fixed(a)
    if op == "floordiv" and (a.example, b.example) == (SIGNED.low, -1):
        a, b = fixed(a), fixed(b)
    if a.op == b.op == "constant":
        return constant(getattr(operator, op)(a.example, b.example or 1))
    is_power = b.op == "constant" and (b.example or 0) > 0 and (b.example or 0).bit_count() == 1
    is_hash = is_power and a.range not in SIGNED and not a.is_linear
    if not is_hash and surely_fits(a) and surely_fits(b):
        return _divide_words(op, a, b)
    if is_power or (b.op == "lshift" and b.args[0].range == Range(1, 1)):
        distance = constant((b.example or 0).bit_length() - 1) if is_power else b.args[1]
        if op == "floordiv":
            return apply("rshift", a, distance)
        if is_power:
            return apply("and", a, constant((b.example or 0) - 1))
        ops.check(compare("le", distance, constant(64)), TOO_LARGE)
        mask = ops.sub(ops.shift_left(1, converted(distance, UINT64)), 1)
        return apply("and", a, word(mask))
    if a.is_bounded and a.range.most < b.range.low:
        quotient = apply("rshift", a, constant(a.range.most.bit_length()))
        rest = apply("sub", a, apply("mul", quotient, b))
        return quotient if op == "floordiv" else _within(rest, _rests(b.range))
    if b.range.low < 0 and b.size is not None and b.example is not None:
        b = _within_guard(b)
    sign = _sign(b)
    if b.range.low < 0:  # Negating both keeps the quotient, and negates the remainder.
        size = _within(apply("mul", b, sign), Range(0, b.range.most))
        result = _divide_long(op, apply("mul", a, sign), size)
        return result if op == "floordiv" else _within(apply("mul", result, sign), _rests(b.range))
    return _divide_long(op, a, b)


def _within_guard(x: Int) -> Int:
    if not surely_fits(x, _POSITIVE):
        return x
    return word(converted(x, INT64), _POSITIVE)


def _rests(divisor: Range) -> Range:
    return Range(min(divisor.low + 1, 0), max(divisor.high - 1, 0))


def _divide_words(op: str, a: Int, b: Int) -> Int:
    """Division of two int64s. It gives a size if it can, so that indices can be proved in range."""
    x, y = checked(lambda evaluation: (evaluation.int64(a), evaluation.int64(b)))
    left, right = a.range & SIGNED, b.range & SIGNED
    if op == "floordiv" and left.low == SIGNED.low and -1 in right:
        safe = surely_fits(a, _EITHER_SIGN) or surely_fits(b, _POSITIVE)
        if not safe:
            ops.check(ops.bit_or(ops.ne(x, SIGNED.low), ops.ne(y, -1)), TOO_LARGE)
    bounds = left // right if op == "floordiv" else _rests(right)
    if op == "mod" and left.low >= 0 and right.low >= 0:
        bounds &= Range(0, left.high)
    if sizes.at_least(divisor := ops.as_size(y), 0):
        size = getattr(operator, op)(whole := ops.as_size(x), divisor)
        if expressions.is_short(size, 2**40) and _divides_safely(size, whole):
            return word(ops.size_value(size), bounds & SIGNED)
    return word(getattr(ops, op)(x, y), bounds & SIGNED)


def _divides_safely(size: Size, whole: Size) -> bool:
    """The normal form of a quotient may divide just a part of `whole`, which has to fit too."""
    older = whole.atoms() if isinstance(whole, Expr) else []
    atoms = size.atoms() if isinstance(size, Expr) else []
    parts = [x.operand for x in atoms if isinstance(x, Compound) and x not in older]
    return all(part == whole or ranges.assure(part, SIGNED) for part in parts)


def _divide_long(op: str, a: Int, b: Int) -> Int:
    """Division by a positive number that fits one word."""
    divisor = converted(b, UINT64)
    ranges.note(divisor, b.range)
    bounds = _rests(b.range & UNSIGNED)
    if op == "mod":

        def wide() -> list[Value]:
            return [checked(lambda evaluation: evaluation.remainder(a, divisor))]

        def narrow(x: Value, y: Value) -> list[Value]:
            return [words.unsigned(ops.mod(x, y))]

        large = (b.example or 0) > 2**48  # Then the test would mostly fail.
        (rest,) = wide() if large else quickly([a, b], narrow, wide)
        return word(rest, bounds)
    count = word_count(a.range) if a.is_bounded else KEPT

    def long() -> list[Value]:
        parts = checked(lambda evaluation: evaluation.fitted(a, count))
        return words.divide(parts, divisor, a.range.most if a.is_bounded else None)[0]

    def short(x: Value, y: Value) -> list[Value]:
        return words.resized([words.unsigned(ops.floordiv(x, y))], count)

    quotient = _from_words(quickly([a, b], short, long), a.unsigned)
    return _within(quotient, a.range // (b.range & UNSIGNED) if a.is_bounded else ENDLESS)


def true_divide(a: Int, b: Int) -> Value:
    """`a / b`, which is rounded once however large they are."""
    if a.example is not None and b.example and max(abs(a.example), abs(b.example)) >= 2**64:
        return ops.constant((fixed(a).example or 0) / (fixed(b).example or 1))
    is_power = b.op == "constant" and abs(b.example or 0).bit_count() == 1
    if (is_power or _is_float(b)) and (is_power or _is_float(a)):
        return ops.div(converted(a, FLOAT64), converted(b, FLOAT64))

    def wide() -> list[Value]:
        return [checked(lambda evaluation: words.ratio(evaluation.whole(a), evaluation.whole(b)))]

    if a.unsigned or b.unsigned:
        return wide()[0]
    evaluation = Evaluation()
    x, y = (evaluation.int64(z) for z in (a, b))
    for value in (x, y):
        evaluation.need(ops.le(words.unsigned(ops.add(value, 2**53)), 2**54), a)
    x, y = (ops.cast(z, dtype=FLOAT64) for z in (x, y))
    return ops.cond(evaluation.holds(), [wide, lambda: [ops.div(x, y)]])[0]


def _is_float(x: Int) -> bool:
    if x.op == "constant":
        return x.is_bounded and float(x.range.low) == x.example
    return x.op == "float" or surely_fits(x, _FLOATS)


def from_float(whole: Value) -> Int:
    """A finite float with no fraction, or whose fraction is to be dropped."""
    made = Int("float", ENDLESS, values=(whole,), checked=True, source=current_source())
    if whole.data is not None:
        return constant(int(whole.data))
    given = whole.node.inputs[0] if whole.node and whole.node.op in _ROUNDINGS else whole
    if abs(example := current().examples.get(given, 0.0)) >= 2**63 and abs(example) < float("inf"):
        made.example = int(example)
    return made


_ROUNDINGS = (ops.floor, ops.ceil, ops.rint)


def compare_float(name: str, a: Int, b: Value, reflected: bool) -> Value:
    """`a == b`, `a < b` or `a <= b` for a float64 `b`, or the same with the two exchanged."""
    test: ops.Elementwise = getattr(ops, name)
    a = a if a.is_bounded else settled(a)
    if a.op == "constant":
        return _compare_constant(name, a.example or 0, b, reflected)
    nearest = converted(a, FLOAT64)
    rough = test(b, nearest) if reflected else test(nearest, b)
    if (b.data is not None and not abs(b.data) >= 2**53) or _is_float(a):
        return rough

    def exact() -> list[Value]:
        # The int rounds to the float, so they differ only in their lower bits.
        gap = expression("sub", a, Int("float", ENDLESS, values=(b,)))
        count = word_count(Range(0, a.range.most >> 52))
        parts = checked(lambda evaluation: evaluation.words(gap, count))
        pair = [_from_words(parts), constant(0)]
        return [compare(name, *(pair[::-1] if reflected else pair))]

    tied = ops.bit_and(ops.eq(nearest, b), ops.le(2.0**53, ops.absolute(b)))
    return ops.cond(tied, [lambda: [rough], exact])[0]


def _compare_constant(name: str, a: int, b: Value, reflected: bool) -> Value:
    largest = int(sys.float_info.max)
    nearest = float(max(-largest, min(a, largest)))
    if nearest != a:  # No float lies between the two.
        if name == "eq":
            return ops.constant(False)
        name = "le" if (a < nearest) != reflected else "lt"
    test: ops.Elementwise = getattr(ops, name)
    return test(b, nearest) if reflected else test(nearest, b)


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
