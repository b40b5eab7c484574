"""The form in which a loop carries a Python int, or a branch gives one."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from treadle.graph import ops
from treadle.graph.build import current_source
from treadle.graph.dtypes import BOOL, INT64, UINT64, DType
from treadle.graph.ir import Value
from treadle.tracing.integers import ranges
from treadle.tracing.integers.arithmetic import stored
from treadle.tracing.integers.evaluation import KEPT, checked, is_large, surely_fits, word_count
from treadle.tracing.integers.expressions import ENDLESS, HUGE, Int, word
from treadle.tracing.integers.ranges import COUNT, SIGNED, UNSIGNED, Range
from treadle.tracing.integers.values import converted, has_example

_STEP = 2**9  # The most that a counter moves in a trip.
COUNTER = Range(-COUNT, COUNT)
# The ranges that a loop's state is tried in, each with how far a trip may pass its ends. Python
# would need years of such steps to leave the words that hold them, so these need no check.
_TRIED = [
    (COUNTER, _STEP),
    (SIGNED, 0),
    (Range(-(2**64), 2**64 - 1), 0),
    (Range(-COUNT << 64, COUNT << 64), _STEP << 64),
    (Range(-COUNT << 128, COUNT << 128), _STEP << 128),
]


@dataclasses.dataclass
class _Extent:
    """A range that holds all that it has been shown. In a loop it widens in few steps."""

    looping: bool
    range: Range | None = None
    slack: int = 0

    def holds(self, bounds: Range) -> bool:
        if self.range is None:
            return False
        return bounds in self.range + Range(-self.slack if self.range.low else 0, self.slack)

    def widen(self, bounds: Range) -> None:
        if self.holds(bounds):
            return
        bounds |= self.range or bounds
        sign = Range(0, HUGE) if bounds.low >= 0 else ENDLESS
        if self.looping:
            # What outgrows a wide sum is no sum, and would outgrow more words too.
            outgrown = self.slack > _STEP and bounds.most > (self.range or bounds).most + self.slack
            for tried, self.slack in () if outgrown else _TRIED:
                self.range = tried & sign
                if self.holds(bounds):
                    return
        self.range, self.slack = sign if self.looping else bounds, 0


def is_count(x: Int, stepped: bool) -> bool:
    """Whether a number can start a counter, or if `stepped` be one after another trip."""
    return x.range in (COUNTER + Range(-_STEP, _STEP) if stepped else COUNTER)


class Carried:
    """Shown every int that one place can hold, it turns any of them into the same graph values."""

    def __init__(self, looping: bool) -> None:
        self.looping = looping
        # What holds for any call, and what holds under guards that the arguments are small,
        # and that they are not negative either.
        self.sure, self.small, self.positive = (_Extent(looping) for _ in range(3))
        self.is_checked = False  # Whether what does not fit an int64 is an error anyway.
        self.any_unsigned = self.any_below = self.any_large = self.any_count = False
        self.shown: dict[Int, None] = {}
        self.inside: Int | None = None  # What the last `unpack` gave.

    def key(self) -> object:
        return self.range, self.unsigned

    @property
    def unsigned(self) -> bool:
        return self.any_unsigned and not self.any_below

    @property
    def range(self) -> Range:
        sure = self.sure.range or SIGNED
        hoped = (self.positive if self.any_unsigned else self.small).range or SIGNED
        bounds = sure if (sure in SIGNED or sure in UNSIGNED) and not self.any_count else hoped
        return bounds & SIGNED if self.is_checked and not self.any_large else bounds

    def widen(self, x: Int) -> None:
        self.shown[x] = None
        self.any_unsigned |= x.unsigned
        self.any_large |= is_large(x)
        self.any_count |= x.range.high in Range(COUNT, COUNT + _STEP) and x.example is None
        self.any_count |= x.range not in SIGNED and has_example(x) and x.is_linear
        # A counter that a branch sets back to an argument is still a counter.
        self.any_count |= not self.looping and x.op != "constant" and has_example(x) and x.is_linear
        self.any_below |= not x.unsigned and x.range.low < SIGNED.low and x.op != "float"
        self.is_checked |= self.looping and self.inside is not None and self.inside.checked
        bounds = x.range & SIGNED if x.checked and not is_large(x) else x.range
        self.sure.widen(bounds)
        example = x.example if x.op != "constant" and has_example(x) else None
        hopes = [hope for hope in (COUNTER, SIGNED) if example is not None and example in hope]
        self.small.widen(bounds := bounds & hopes[0] if hopes else bounds)
        self.positive.widen(bounds & UNSIGNED if hopes and (example or 0) >= 0 else bounds)

    def pack(self, x: Int | None) -> list[Value]:
        """None gives a zero, which passes the check that a result gets on every path."""
        bounds = self.range
        if x is None:
            return [ops.constant(int(dtype == BOOL), dtype) for dtype in self._dtypes()]
        is_inside = x.range in bounds or (has_example(x) and surely_fits(x, bounds))
        if not is_inside and x.checked and not is_large(x):
            x = word(converted(x, INT64), x.range)
        if bounds in SIGNED:
            return [checked(lambda evaluation: evaluation.int64(x))]
        if bounds in UNSIGNED:
            return [converted(x, UINT64)]
        return stored(x, word_count(bounds) if bounds.most < HUGE else None)

    def _dtypes(self) -> list[DType]:
        if (bounds := self.range) in SIGNED or bounds in UNSIGNED:
            return [INT64 if bounds in SIGNED else UINT64]
        return [UINT64] * word_count(bounds) if bounds.most < HUGE else [UINT64] * KEPT + [BOOL]

    def unpack(self, values: Iterator[Value]) -> Int:
        parts, bounds = tuple(next(values) for _ in self._dtypes()), self.range
        if len(parts) > 1:
            source = next((x.source for x in reversed(self.shown) if x.source), current_source())
            made = Int("words", bounds, values=parts, unsigned=self.unsigned, source=source)
        else:
            ranges.note(parts[0], bounds)
            made = word(parts[0], bounds)
        if made.op != "constant" and not self.looping:
            made.args, made.example = tuple(self.shown), None
        self.inside = made
        return made
