"""Sorting a few vectors' worth of numbers in registers, by Batcher's bitonic network.

Each lane of each register has a *label*: its wire in the network. Wires are compared only between
two registers, lane by lane, so a step first shuffles a pair of registers until partners face each
other. Nothing is shuffled back, and the labels say where everything is.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from treadle.graph import ops
from treadle.graph.dtypes import INT32, INT64, DType
from treadle.loops import code
from treadle.loops.code import Reg
from treadle.loops.ir import Function, Type


class _Wires(NamedTuple):
    register: Reg
    labels: list[int]


def largest(dtype: DType) -> Reg:
    return code.const(ops.identity("minimum", dtype)[()], dtype)


def _taken(a: _Wires, b: _Wires, labels: list[int]) -> _Wires:
    for own in (a, b):
        if labels == own.labels:
            return own
    places = [(a.labels + b.labels).index(label) for label in labels]
    return _Wires(code.shuffle(a.register, b.register, places), labels)


def _pairs(wires: Sequence[_Wires], difference: int) -> list[tuple[_Wires, _Wires]]:
    """The registers in pairs, whose labels differ by these bits."""
    home = {label: k for k, own in enumerate(wires) for label in own.labels}
    others = [home[own.labels[0] ^ difference] for own in wires]
    return [(wires[k], wires[other]) for k, other in enumerate(others) if k < other]


def _is_within(wires: Sequence[_Wires], difference: int) -> bool:
    return wires[0].labels[0] ^ difference in wires[0].labels


def _compared(wires: Sequence[_Wires], difference: int, spare: Sequence[int]) -> list[_Wires]:
    """One step. If partners share a register, it is paired by the first of `spare` that can."""
    apart = next(x for x in (difference, *spare) if not _is_within(wires, x))
    result = []
    for a, b in _pairs(wires, apart):
        # What can stay in its lane does, which gives the shuffles that processors have.
        incoming = (label for label in b.labels if label < label ^ difference)
        lows = [label if label < label ^ difference else next(incoming) for label in a.labels]
        low, high = _taken(a, b, lows), _taken(a, b, [label ^ difference for label in lows])
        # In this order of operands, 0.0 and -0.0 both come through.
        result.append(_Wires(code.minimum(low.register, high.register), low.labels))
        result.append(_Wires(code.maximum(high.register, low.register), high.labels))
    return result


def _in_order(wires: Sequence[_Wires]) -> list[Reg]:
    """Registers that hold the labels 0, 1, 2 and so on."""
    lanes = len(wires[0].labels)
    while varying := max(label ^ wires[0].labels[0] for label in wires[0].labels) // lanes:
        bit = lanes << varying.bit_length() - 1
        apart = next(x for x in (1, 2, 4, 8) if not _is_within(wires, x))
        wires = [
            _taken(a, b, sorted(x for x in a.labels + b.labels if x & bit == side))
            for a, b in _pairs(wires, apart)
            for side in (0, bit)
        ]
    wires = sorted(wires, key=lambda own: own.labels[0])
    return [_taken(own, own, sorted(own.labels)).register for own in wires]


def _sorted(registers: Sequence[Reg]) -> list[Reg]:
    count, lanes = len(registers), registers[0].lanes
    bits = [1 << k for k in range((count * lanes).bit_length() - 1)]
    steps = [x for k, bit in enumerate(bits) for x in (2 * bit - 1, *reversed(bits[:k]))]
    # The low bits of a label are compared most often, so they start as the register's number.
    wires = [_Wires(x, list(range(k, count * lanes, count))) for k, x in enumerate(registers)]
    for k, difference in enumerate(steps):
        ahead = [1 << x.bit_length() - 1 for x in steps[k + 1 :]] + bits[::-1]
        wires = _compared(wires, difference, sorted(bits, key=ahead.index, reverse=True))
    return _in_order(wires)


def network(name: str, dtype: DType, lanes: int, count: int) -> Function:
    """`(target, source, n)` sorts up to `count` vectors, at least two. It may work in place."""
    pointer = Type(dtype, 1, True)
    with code.function(name, pointer, pointer, Type(INT64)) as (function, (target, source, n)):
        starts, last = range(0, count * lanes, lanes), largest(dtype)
        masks = [code.ramp(lanes, INT32) < code.cast(n - start, INT32) for start in starts]
        registers = [
            code.select(mask, code.load(source + start, lanes, mask), last)
            for start, mask in zip(starts, masks)
        ]
        numbers = code.Variable(n)
        if dtype.kind == "f":  # NaN goes through as infinity, and is put back at the end.
            has_nan = registers[0].ne(registers[0])
            for x in registers[1:]:
                has_nan = has_nan | x.ne(x)
            with code.when(code.any_lane(has_nan), rare=True), code.loop(0, n) as k:
                numbers.set(numbers.get() - code.cast((x := source[k]).ne(x), INT64))
            registers = [code.minimum(x, last) for x in registers]
        for start, mask, x in zip(starts, masks, _sorted(registers)):
            code.store(target + start, x, mask)
        if dtype.kind == "f":
            with code.loop(numbers.get(), n) as k:
                target[k] = float("nan")
    return function
