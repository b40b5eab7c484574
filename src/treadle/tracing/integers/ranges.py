"""What is known of the least and the greatest that an integer scalar can be."""

from __future__ import annotations

import weakref
from dataclasses import dataclass

import numpy as np

from treadle.graph import ops, sizes
from treadle.graph.dtypes import BOOL, INT64, kind
from treadle.graph.ir import Value
from treadle.graph.sizes import Compound, Expr, Size
from treadle.tracing.trace import current

# No array is this long, and no loop lives to count this far. It is no power of two, so that
# nothing but a count is ever bounded by just this.
COUNT = 3 << 50


@dataclass(frozen=True)
class Range:
    """Both ends are included."""

    low: int
    high: int

    @property
    def most(self) -> int:
        return max(-self.low, self.high)

    def __contains__(self, other: Range | int) -> bool:
        other = _range(other)
        return self.low <= other.low and other.high <= self.high

    def __add__(self, other: Range | int) -> Range:
        other = _range(other)
        return Range(self.low + other.low, self.high + other.high)

    def __mul__(self, other: Range | int) -> Range:
        other = _range(other)
        ends = [a * b for a in (self.low, self.high) for b in (other.low, other.high)]
        return Range(min(ends), max(ends))

    def __floordiv__(self, other: Range | int) -> Range:
        other = _range(other)
        if other.low < 0:
            return Range(-self.most, self.most)
        ends = [a // max(b, 1) for a in (self.low, self.high) for b in (other.low, other.high)]
        return Range(min(ends), max(ends)) | Range(0, 0)

    def __or__(self, other: Range) -> Range:
        return Range(min(self.low, other.low), max(self.high, other.high))

    def __and__(self, other: Range) -> Range:
        return Range(max(self.low, other.low), min(self.high, other.high))


SIGNED, UNSIGNED = Range(-(2**63), 2**63 - 1), Range(0, 2**64 - 1)
_known: weakref.WeakKeyDictionary[Value, Range] = weakref.WeakKeyDictionary()


def _range(x: Range | int) -> Range:
    return x if isinstance(x, Range) else Range(x, x)


def note(value: Value, bounds: Range) -> None:
    """Remember a fact that the graph does not show."""
    size = size_of(value)  # What guards have shown of the arguments may yet be taken back.
    if value.data is None and (size is None or current().example(size) is None):
        _known[value] = of_value(value) & bounds


def of_value(value: Value) -> Range:
    if value.data is not None:
        return _range(int(value.data))
    if value not in _known:
        limits = np.iinfo(value.dtype) if value.dtype != BOOL else None
        own = Range(int(limits.min), int(limits.max)) if limits else Range(0, 1)
        _known[value] = own & _derived(value, own)
    return _known[value]


def _derived(value: Value, own: Range) -> Range:
    if value.low is not None:  # A length, or a loop's index.
        high = COUNT if value.high is None else min(COUNT, of_size(value.high).high)
        return Range(of_size(value.low).low, max(high, 0))
    if (node := value.node) is None:
        return own
    if node.op is ops.SIZE:
        return of_size(node.params["size"])
    if node.op is ops.cast and kind(node.inputs[0].dtype) in "biu":
        inner = of_value(node.inputs[0])
        return inner if inner in own else own
    if node.op in (ops.bit_and, ops.mod) and (last := ops.uniform(node.inputs[1])) and last > 0:
        return Range(0, int(last))
    return own


def of_size(size: Size) -> Range:
    def clamp(x: Range) -> Range:
        return Range(max(x.low, 0), max(x.high, 0))

    return _range(sizes.fold(size, of_value, clamp, lambda a, b: _range(a) // b))


def _reach(size: Size) -> Size | None:
    """A bound on a size's magnitude, in terms of the call's own sizes and ints."""
    trace, total = current(), sizes.total([])
    for atoms, coefficient in size.terms if isinstance(size, Expr) else [((), size)]:
        factors: list[Size | None] = []
        for atom in atoms:
            if isinstance(atom, Compound):
                factors.append(_reach(atom.operand))
                continue
            assert isinstance(atom, Value)
            if atom in trace.examples:
                factors.append(2 * sizes.positive(atom.expr) - atom.expr)
            else:
                high = None if atom.high is None or atom.low != 0 else _reach(atom.high)
                near = high is not None and (trace.example(high) or 0) < of_value(atom).most
                factors.append(high if near else of_value(atom).most)
        known = [n for n in factors if n is not None]
        # A guard on a size that multiplies something so large would fail at ordinary sizes.
        large = any(isinstance(n, int) and n > 2**32 for n in known)
        if len(known) < len(factors) or (large and sizes.static(known) is None):
            return None
        total += abs(coefficient) * sizes.product(known)
    return total


def assure(size: Size, wanted: Range) -> bool:
    """Whether a size is sure to lie in a range. If the arguments decide that, a guard is added.

    Only "yes" needs a guard, since the code that is written after "no" is right for any number.
    """
    trace, known = current(), of_size(size)
    if known in wanted:
        return True
    if (example := trace.example(size)) is not None:
        if example not in wanted:
            return False
        rooms = [size - wanted.low] * (known.low < wanted.low)
        rooms += [wanted.high - size] * (known.high > wanted.high)
    else:
        above = known.low >= wanted.low or sizes.at_least(size, wanted.low)
        limit = wanted.high if above else min(wanted.high, -wanted.low)
        if (reach := _reach(size)) is None or (trace.example(reach) or 0) > limit:
            return False
        rooms = [limit - reach]
    return not any(map(trace.is_negative, rooms))


def size_of(value: Value) -> Size | None:
    return ops.as_size(value) if value.dtype == INT64 else None
