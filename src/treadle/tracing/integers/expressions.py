"""A Python int as an expression, with the range that its value must lie in."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any

from treadle.errors import Source
from treadle.graph import ops
from treadle.graph.build import current_source
from treadle.graph.dtypes import BOOL, INT64, UINT64
from treadle.graph.ir import Value
from treadle.graph.sizes import Expr, Size
from treadle.tracing.integers import ranges
from treadle.tracing.integers.ranges import SIGNED, UNSIGNED, Range
from treadle.tracing.trace import current

HUGE = 2**255  # A range that gets this far stands for one with no end.
ENDLESS = Range(-HUGE, HUGE)
_LONGEST = 1 << 16  # The bits of the largest example that is worked out.

OPERATORS: dict[str, Any] = {
    name: getattr(operator, f"__{name}__")
    for name in ("add", "sub", "mul", "and", "or", "xor", "lshift", "rshift", "pow")
}


@dataclass(eq=False, repr=False)
class Int:
    """`op` is one of `OPERATORS`, or says how a number that is no expression is held:

    constant  in `example`
    word      in one int64 or uint64
    words     in several; if the range has no end, then a last bool says whether they are all of it
    float     as the whole part of a float
    """

    op: str
    range: Range
    args: tuple[Int, ...] = ()  # For one that is no expression: those that it was made from.
    values: tuple[Value, ...] = ()
    size: Size | None = None  # The same number as a polynomial, if it is a short one.
    example: int | None = None  # Its value in the call being traced, if the arguments decide it.
    unsigned: bool = False  # Whether it is more likely to fit a uint64 than an int64.
    checked: bool = False  # Whether some use has needed it to fit an int64.
    depth: int = 0
    source: Source | None = None

    @property
    def is_bounded(self) -> bool:
        return self.range.most < HUGE

    @property
    def is_linear(self) -> bool:
        """Whether it is the kind of sum that indexes and counts, and is not meant to be large."""
        terms = self.size.terms if isinstance(self.size, Expr) else None
        small = terms is not None and all(len(a) < 2 and abs(c) < 2**14 for a, c in terms if a)
        return (small and not self.unsigned) or self.op == "float" or self.range in SIGNED

    def mark_checked(self) -> None:
        stack = [self]
        while stack:
            if not (x := stack.pop()).checked:
                x.checked = True
                stack += x.args


def constant(number: int) -> Int:
    bounds = _clamped(Range(number, number))
    unsigned = number in UNSIGNED and number not in SIGNED
    size = number if number in SIGNED else None
    source = None if number in SIGNED else current_source()
    return Int("constant", bounds, size=size, example=number, unsigned=unsigned, source=source)


def word(value: Value, bounds: Range | None = None, args: tuple[Int, ...] = ()) -> Int:
    """The number in a scalar of any integer type, of which `bounds` may say more."""
    if value.data is not None:
        return constant(int(value.data))
    known = ranges.of_value(value)
    bounds = known if bounds is None else known & bounds
    if value.dtype in (BOOL, UINT64) or value.dtype.itemsize < 8:
        value = ops.cast(value, dtype=INT64 if bounds in SIGNED else UINT64)
    size = ranges.size_of(value)
    example = None if size is None else current().example(size)
    return Int("word", bounds, args, (value,), size, example, value.dtype == UINT64)


def expression(op: str, a: Int, b: Int) -> Int:
    """An operation, of which nothing is computed yet. No count or exponent is negative."""
    bounds = _clamped(_bounds(op, a, b))
    size = None
    if op in ("add", "sub", "mul") and a.size is not None and b.size is not None:
        size = OPERATORS[op](a.size, b.size)
        size = size if is_short(size, HUGE) else None
    if op in ("and", "or", "xor") and bounds in UNSIGNED:
        unsigned = True
    else:
        unsigned = (a.unsigned or b.unsigned) and (op != "sub" or bounds.low >= 0)
    example, depth = _example(op, a.example, b.example), 1 + max(a.depth, b.depth)
    unsigned = unsigned and bounds not in SIGNED
    return Int(op, bounds, (a, b), (), size, example, unsigned, False, depth, current_source())


def is_short(size: Size, limit: int) -> bool:
    """Whether a polynomial is worth keeping as one. Its coefficients are below a limit."""
    terms = size.terms if isinstance(size, Expr) else ()
    return len(terms) <= 12 and all(len(atoms) <= 4 and abs(c) < limit for atoms, c in terms)


def _clamped(bounds: Range) -> Range:
    return bounds if bounds.most < HUGE else (bounds | Range(0, 0)) & ENDLESS


def _example(op: str, a: int | None, b: int | None) -> int | None:
    if a is None or b is None or (op in ("lshift", "rshift", "pow") and b < 0):
        return None
    more = b if op == "lshift" else (a.bit_length() - 1) * b if op == "pow" else b.bit_length()
    if op != "rshift" and a.bit_length() + more > _LONGEST:
        return None
    return int(OPERATORS[op](a, b))


def _bounds(op: str, a: Int, b: Int) -> Range:
    x, y = a.range, b.range
    if op == "and" and (masks := [r.high for r in (x, y) if r.low >= 0]):
        return Range(0, min(masks))
    sign = Range(0, HUGE) if op != "sub" and min(x.low, y.low) >= 0 else ENDLESS
    if not (a.is_bounded and b.is_bounded):
        return sign
    if op in ("add", "sub", "mul"):
        return x * y if op == "mul" else x + y * (1 if op == "add" else -1)
    if op == "rshift":
        return x // Range(1 << min(max(y.low, 0), 256), 1 << min(max(y.high, 0), 256))
    if op == "lshift":
        return x * Range(1 << min(max(y.low, 0), 256), 1 << min(max(y.high, 0), 256))
    if op == "pow":
        if (x.most.bit_length() - 1) * y.high >= 256:
            return Range(0, HUGE) if x.low >= 0 else ENDLESS
        most = max(x.most, 1) ** y.high
        return Range(0 if x.low >= 0 else -most, most)
    end = 1 << max(max(~r.low, r.high, 0).bit_length() for r in (x, y))
    return Range(-end, end - 1) & sign
