"""Between the tracers that user code holds, their expressions, and plain graph values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from treadle.errors import located
from treadle.graph import ops
from treadle.graph.dtypes import BOOL, FLOAT64, INT64, UINT64, DType, kind
from treadle.graph.ir import Value
from treadle.tracing.boxes import Box
from treadle.tracing.integers import expressions, words
from treadle.tracing.integers.evaluation import Evaluation, checked, is_large, surely_fits
from treadle.tracing.integers.expressions import Int, constant
from treadle.tracing.integers.ranges import SIGNED, UNSIGNED
from treadle.tracing.trace import current
from treadle.tracing.tracer import Form, Tracer


class IntBox(Box):
    """A Python int's box. Reading it gives one word, after a check if that may not hold it."""

    __slots__ = ("number",)

    def __init__(self, number: Int) -> None:
        dtype = UINT64 if number.unsigned else INT64
        super().__init__(number.values[0] if number.op == "word" else Value(dtype))
        self.number = number

    def get(self) -> Value:
        return converted(self.visible(), self.value.dtype)

    def visible(self) -> Int:
        if self.number.op != "constant":
            super().get()
        return self.number


def is_int(x: Any) -> bool:
    """Whether `x` is a Python int or bool, traced or not."""
    if isinstance(x, Tracer):
        return x.weak and kind(x.dtype) in "biu"
    return isinstance(x, int)


def of(x: Any) -> Int:
    """The expression for an int, or for a traced scalar of any integer type."""
    if not isinstance(x, Tracer):
        return constant(int(x))
    return x.box.visible() if isinstance(x.box, IntBox) else expressions.word(x.value)


def python(x: Int) -> Any:
    """As user code sees it."""
    return x.example if x.op == "constant" else Tracer(IntBox(x), Form.PYTHON)


def settled(x: Int) -> Int:
    """A number that is too large, as a constant, if the arguments can be fixed to make it one."""
    if x.example is None or x.example in (UNSIGNED if x.unsigned else SIGNED):
        return x
    return fixed(x)


def fixed(x: Int) -> Int:
    """A number that has an example, as that constant. A guard holds the arguments to it."""
    assert x.example is not None
    stack, seen = [x], set()
    while stack:
        if (part := stack.pop()) not in seen:
            seen.add(part)
            if part.op == "float" or (part.op == "word" and has_example(part)):
                current().concrete(part.values[0])
            else:
                stack += part.args
    return constant(x.example)


def has_example(x: Int) -> bool:
    """Whether a number is a polynomial in the arguments, so that a guard can bound it."""
    return x.size is not None and current().example(x.size) is not None


def is_ordinary(x: Int) -> bool:
    """Whether a number is best taken as an int64, with a check if it needs one."""
    fits = x.example is None or x.example in SIGNED
    return fits and not x.unsigned and (x.is_linear or surely_fits(x))


def quickly(
    operands: list[Int], narrow: Callable[..., list[Value]], wide: Callable[[], list[Value]]
) -> list[Value]:
    """`narrow(*operands)` on int64s if they all fit those, as they mostly do, and else `wide()`."""
    if any(map(is_large, operands)):
        return wide()
    evaluation = Evaluation()
    given = [evaluation.int64(x) for x in operands]
    return ops.cond(evaluation.holds(), [wide, lambda: narrow(*given)])


def converted(x: Int, dtype: DType) -> Value:
    """The number as a bool, a float or a word. For a narrower integer type it is an int64."""
    if kind(dtype) in "fc":
        return ops.cast(_as_float(x), dtype=dtype)
    if dtype == BOOL and x.op == "word":
        return ops.cast(x.values[0], dtype=BOOL)
    if dtype == BOOL:
        return ops.invert(compare("eq", x, constant(0)))
    if dtype == UINT64:
        return checked(lambda evaluation: evaluation.uint64(x))
    x.mark_checked()
    return checked(lambda evaluation: evaluation.int64(x))


def either_word(x: Int) -> tuple[Value, Value, Value]:
    """Which of an int64 and a uint64 holds the number, and both of those."""
    low, high = (evaluation := Evaluation()).fitted(x, 2)
    evaluation.need(ops.bit_or(ops.eq(high, 0), ops.eq(high, words.sign(low))), x)
    evaluation.check()
    return words.signed(ops.eq(high, 0)), words.signed(low), low


def _as_float(x: Int) -> Value:
    """The number as a float64, or as a word that can be cast to one."""
    x = x if x.is_bounded else settled(x)
    if x.op == "constant":
        try:
            return ops.constant(float(x.example or 0))
        except OverflowError as error:
            raise OverflowError(located(str(error))) from None
    if x.op == "word":
        return x.values[0]
    if x.is_linear and x.op != "float":
        return converted(x, INT64)

    def wide() -> list[Value]:
        return [checked(lambda evaluation: evaluation.float64(x))]

    if x.op == "float":
        return wide()[0]
    return quickly([x], lambda value: [ops.cast(value, dtype=FLOAT64)], wide)[0]


def compare(name: str, a: Int, b: Int) -> Value:
    """`a == b`, `a < b` or `a <= b`, by name."""
    a, b = (x if x.is_bounded else settled(x) for x in (a, b))
    if a.op == b.op == "constant":
        return ops.constant(getattr(a.example, f"__{name}__")(b.example))
    below, above = a.range.high < b.range.low, b.range.high < a.range.low
    if (below or above) and (a.range | b.range) not in SIGNED:
        return ops.constant(below and name != "eq")
    test: ops.Elementwise = getattr(ops, name)
    if is_ordinary(a) and is_ordinary(b):
        return test(converted(a, INT64), converted(b, INT64))
    for part in (y for x in (a, b) if x.op == "words" for y in x.args):
        part.mark_checked()  # A loop's state that is compared is a quantity, and not a hash.

    def wide() -> list[Value]:
        x, y = checked(lambda evaluation: (evaluation.whole(a), evaluation.whole(b)))
        x, y = (words.resized(z, max(len(x), len(y))) for z in (x, y))
        if name == "le":
            return [ops.invert(words.less(y, x))]
        return [words.equal(x, y) if name == "eq" else words.less(x, y)]

    if a.is_bounded and b.is_bounded:
        return wide()[0]
    return quickly([a, b], lambda x, y: [test(x, y)], wide)[0]
