"""`//` and `%` of Python ints. The caller has checked that the divisor is not zero."""

from __future__ import annotations

import operator

from treadle.graph import ops, sizes
from treadle.graph.dtypes import INT64, UINT64
from treadle.graph.ir import Value
from treadle.graph.sizes import Compound, Expr, Size
from treadle.tracing.integers import expressions, ranges, words
from treadle.tracing.integers.arithmetic import EITHER_SIGN, apply, from_words, sign_of, within
from treadle.tracing.integers.evaluation import (
    KEPT,
    TOO_LARGE,
    checked,
    surely_fits,
    word_count,
)
from treadle.tracing.integers.expressions import ENDLESS, Int, constant, word
from treadle.tracing.integers.ranges import SIGNED, UNSIGNED, Range
from treadle.tracing.integers.values import compare, converted, fixed, quickly, settled

_POSITIVE = Range(1, SIGNED.high)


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
        return quotient if op == "floordiv" else within(rest, _rests(b.range))
    if b.range.low < 0 and b.size is not None and b.example is not None:
        b = _as_positive(b)
    sign = sign_of(b)
    if b.range.low < 0:  # Negating both keeps the quotient, and negates the remainder.
        size = within(apply("mul", b, sign), Range(0, b.range.most))
        result = _divide_long(op, apply("mul", a, sign), size)
        return result if op == "floordiv" else within(apply("mul", result, sign), _rests(b.range))
    return _divide_long(op, a, b)


def _as_positive(x: Int) -> Int:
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
        safe = surely_fits(a, EITHER_SIGN) or surely_fits(b, _POSITIVE)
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
    ranges.note(divisor, Range(0, b.range.high))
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

    quotient = from_words(quickly([a, b], short, long), a.unsigned)
    return within(quotient, a.range // (b.range & UNSIGNED) if a.is_bounded else ENDLESS)
