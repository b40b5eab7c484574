"""Where Python ints meet floats: `/`, `int(x)` and comparisons, all as exact as in Python."""

from __future__ import annotations

import sys

from treadle.graph import ops
from treadle.graph.build import current_source
from treadle.graph.dtypes import FLOAT64
from treadle.graph.ir import Value
from treadle.tracing.integers import words
from treadle.tracing.integers.arithmetic import from_words
from treadle.tracing.integers.evaluation import (
    Evaluation,
    checked,
    surely_fits,
    word_count,
)
from treadle.tracing.integers.expressions import ENDLESS, Int, constant, expression
from treadle.tracing.integers.ranges import Range
from treadle.tracing.integers.values import compare, converted, fixed, settled
from treadle.tracing.trace import current

_FLOATS = Range(-(2**53), 2**53)  # Every int in here is a float.
_ROUNDINGS = (ops.floor, ops.ceil, ops.rint)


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
        pair = [from_words(parts), constant(0)]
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
