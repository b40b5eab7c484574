"""Loading, storing and folding vectors whose elements may be strided or masked."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from treadle.graph import ops
from treadle.graph.dtypes import BOOL
from treadle.loops import code, scalar
from treadle.loops.code import Reg

MultiplyAdd: TypeAlias = Callable[[Reg, Reg, Reg], Reg]


def load(pointer: Reg, stride: Reg, lanes: int, mask: Reg | None) -> Reg:
    """Elements a constant distance apart. With a stride of zero, just the one scalar."""
    if lanes == 1 or (stride.constant == 0 and mask is None):
        return code.load(pointer)
    if stride.constant == 1:
        return code.load(pointer, lanes, mask)
    if stride.constant == -1:
        turned = None if mask is None else _reversed(mask)
        return _reversed(code.load(pointer + (1 - lanes), lanes, turned))
    if mask is not None:
        return code.gather(pointer, code.ramp(lanes) * stride, mask)
    if stride.constant == 2:  # The second vector ends with the last element, and not after it.
        low, high = code.load(pointer, lanes), code.load(pointer + (lanes - 1), lanes)
        return code.shuffle(low, high, [k + (k >= lanes) for k in range(0, 2 * lanes, 2)])
    return code.vector([pointer[stride * lane] for lane in range(lanes)])


def store(pointer: Reg, stride: Reg, value: Reg, mask: Reg | None) -> None:
    if value.lanes == 1 or (stride.constant == 1 and mask is None):
        code.store(pointer, value, mask)
    elif stride.constant == 1 and mask is not None:  # A masked store can be slow.
        with code.when(code.any_lane(~mask)):
            code.store(pointer, value, mask)
        with code.otherwise():
            code.store(pointer, value)
    elif stride.constant == -1:
        turned = None if mask is None else _reversed(mask)
        store(pointer + (1 - value.lanes), code.const(1), _reversed(value), turned)
    elif mask is not None:
        code.scatter(pointer, code.ramp(value.lanes) * stride, value, mask)
    else:
        for lane in range(value.lanes):
            pointer[stride * lane] = code.extract(value, lane)


def store_interleaved(pointer: Reg, values: Sequence[Reg]) -> None:
    """The first lane of each vector, then the second of each, and so on."""
    for k, x in enumerate(_interleaved(values)):
        code.store(pointer + k * x.lanes, x)


def _interleaved(values: Sequence[Reg]) -> list[Reg]:
    count, lanes, made = len(values), values[0].lanes, []
    if count % 2 == 0:
        order = [k // 2 + k % 2 * lanes for k in range(2 * lanes)]
        for a, b in zip(_interleaved(values[0::2]), _interleaved(values[1::2])):
            made += [code.shuffle(a, b, order[:lanes]), code.shuffle(a, b, order[lanes:])]
        return made
    for start in range(0, count * lanes, lanes):
        x, places = values[start % count], [divmod(start + k, count) for k in range(lanes)]
        for own in sorted({own for _, own in places} if count > 1 else ()):
            order = [lanes + lane if j == own else k for k, (lane, j) in enumerate(places)]
            x = code.shuffle(x, values[own], order)
        made.append(x)
    return made


def _reversed(x: Reg) -> Reg:
    return code.shuffle(x, x, range(x.lanes)[::-1])


def neutral(how: str, x: Reg, lanes: int) -> Reg:
    return code.const(ops.identity(how, x.dtype)[()], x.dtype, lanes)


def fold(how: str, x: Reg, lanes: int, fuses: bool = False) -> Reg:
    """Combine the lanes of `x` pairwise, or pad them, until there are `lanes`: a power of two."""
    if (how, x.dtype, lanes) == ("bit_or", BOOL, 1):
        return code.any_lane(x)
    padded = max(lanes, 1 << (x.lanes - 1).bit_length())
    if x.lanes == 1 and padded > 1:
        x = code.vector([x] + [neutral(how, x, 1)] * (padded - 1))
    elif padded != x.lanes:
        x = code.shuffle(x, neutral(how, x, x.lanes), [min(k, x.lanes) for k in range(padded)])
    while x.lanes > lanes:
        half = x.lanes // 2
        low, high = (code.shuffle(x, x, range(k, k + half)) for k in (0, half))
        x = scalar.compute(how, low, high, fuses=fuses)
    return x


def fold_each(how: str, rows: Sequence[Reg]) -> Reg:
    """One lane for each row, as `fold` would give it. There are as many rows as lanes."""
    lanes = half = len(rows)
    while half := half // 2:
        # No lane moves further than `half`, so only the first shuffles cross a register's halves.
        low = [k if k & half == 0 else lanes + k - half for k in range(lanes)]
        high = [k + half for k in low]
        rows = [
            scalar.compute(how, code.shuffle(a, b, low), code.shuffle(a, b, high))
            for a, b in zip(rows[:half], rows[half:])
        ]
    return rows[0]


def multiply_add(a: Reg, b: Reg, c: Reg, fuses: bool) -> Reg:
    return code.apply("add", code.apply("mul", a, b, contract=fuses), c, contract=fuses)


def row_starts(a: Reg, down: Reg, rows: Reg, height: int) -> list[Reg]:
    """Past the last of the `rows`, it is repeated.

    If LLVM saw them to be evenly spaced, it would also compute their addresses in the loop.
    """
    return [a + down * code.minimum(rows - 1, r) for r in range(height)]


def sums_of(rows: list[Reg]) -> Reg:
    """A vector whose first lanes are the sums of these, which are no more than one has lanes.

    Adding the halves of two at once takes a third of the instructions of folding each alone.
    """
    lanes, size = rows[0].lanes, 1
    while size < lanes:
        low = [k if k & size == 0 else lanes + k - size for k in range(lanes)]
        high = [k + size if k & size == 0 else lanes + k for k in range(lanes)]
        pairs = zip(rows[::2], [*rows[1::2], rows[-1]])
        rows = [code.shuffle(a, b, low) + code.shuffle(a, b, high) for a, b in pairs]
        size *= 2
    return rows[0]
