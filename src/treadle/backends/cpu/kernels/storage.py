"""Reading a product's right operand as it is stored: in small elements, or quantized.

Either becomes float32 in registers, unless `integers.py` multiplies it. See `graph/quantized.py`
for the layout of a quantized matrix.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from treadle.backends.cpu import tuning
from treadle.backends.cpu.kernels import vectors
from treadle.graph.dtypes import FLOAT32, INT32, INT64, DType, kind
from treadle.graph.quantized import INT16, PANEL, Format
from treadle.loops import code
from treadle.loops.code import Reg
from treadle.loops.ir import Function, Machine, Type
from treadle.lower.nest import Storage

_WORD, _FLOATS = Type(INT64), Type(FLOAT32, 1, True)


def in_memory(storage: Storage, dtype: DType) -> DType:
    """The type of the elements that are read for a product of `dtype`."""
    if storage is None or isinstance(storage, Format):
        return dtype if storage is None else INT16
    return np.dtype(np.uint16) if kind(storage) == "f" else storage


def most_rows(machine: Machine, storage: Storage) -> int:
    """Up to how many rows it is quicker to decode panels for each strip than once, ahead."""
    if not isinstance(storage, Format):
        return tuning.UNWIDENED_ROWS
    return tuning.UNDECODED_ROWS[machine.vector_bytes == 64]


def suffix(storage: Storage) -> str:
    """What tells a function for this storage from the others."""
    if isinstance(storage, Format):
        return f"_q{storage.bits}_{storage.group}"
    return "" if storage is None else f"_{storage.name}"


def load(storage: Storage, machine: Machine, at: Reg, lanes: int, mask: Reg | None = None) -> Reg:
    """Consecutive elements that are stored one by one, as the product's type."""
    assert not isinstance(storage, Format)
    x = code.load(at, lanes, mask)
    if storage is None or kind(storage) != "f":
        return x if storage is None else code.cast(x, FLOAT32)
    if storage != np.float16:
        return from_bfloat16(x)
    if has_avx2(machine):
        return code.pure("from_float16", Type(FLOAT32, lanes), x)
    word = code.cast(x, INT32)
    size = (word & 0x7FFF) << 13
    finite = code.bitcast(code.bitcast(size, FLOAT32) * 2.0**112, INT32)
    bits = code.select(size < 0x7C00 << 13, finite, size | 0xFF << 23)
    return code.bitcast(bits | ((word & 0x8000) << 16), FLOAT32)


def has_avx2(machine: Machine) -> bool:
    return machine.vector_bytes >= 32


def from_bfloat16(bits: Reg) -> Reg:
    return code.bitcast(code.cast(bits, INT32) << 16, FLOAT32)


def load_dealt(storage: Storage, machine: Machine, at: Reg, lanes: int) -> Reg:
    """`load`, with the lanes in whichever order is cheapest. `in_order` undoes that."""
    return (
        dealt_bfloat16(code.load(at, lanes))
        if _is_dealt(storage)
        else load(storage, machine, at, lanes)
    )


def in_order(storage: Storage, x: Reg) -> Reg:
    return undealt(x) if _is_dealt(storage) else x


def _is_dealt(storage: Storage) -> bool:
    return isinstance(storage, np.dtype) and storage.name == "bfloat16"


def dealt(x: Reg, even: Callable[[Reg], Reg], odd: Callable[[Reg], Reg]) -> Reg:
    """16-bit lanes widened, the even ones first, from the int32s that hold a pair of them each.

    Nothing then has to move across the vector.
    """
    pairs = code.pure("bitcast", Type(INT32, x.lanes // 2), x)
    return code.shuffle(even(pairs), odd(pairs), range(x.lanes))


def dealt_bfloat16(bits: Reg) -> Reg:
    return code.bitcast(dealt(bits, lambda x: x << 16, lambda x: x & -(1 << 16)), FLOAT32)


def undealt(x: Reg) -> Reg:
    return code.shuffle(x, x, [k // 2 + k % 2 * x.lanes // 2 for k in range(x.lanes)])


def _decoded(form: Format, words: Reg, scales: Reg) -> list[Reg]:
    """The elements in some words, one vector for each of their fields."""
    words, spare = code.cast(words, INT32), 32 - form.bits
    last = words >> (16 - form.bits)  # The cast has given it its sign.
    codes = [(words << (spare - shift)) >> spare for shift in form.shifts[:-1]]
    return [code.cast(x, FLOAT32) * scales for x in (*codes, last)]


def four_columns(form: Format, panel: Reg, column: Reg, lanes: int) -> list[Reg]:
    """Some rows of a quantized panel, in the columns from a multiple of 4 on."""
    number = column / form.group
    group = panel + number * ((1 + form.words) * PANEL)
    words = group + (column - number * form.group) * (PANEL // len(form.shifts)) + PANEL
    code.prefetch(words + tuning.TURNED_PREFETCH_BYTES // 2)
    scales = from_bfloat16(code.load(group, lanes))
    loaded = [code.load(words + k * PANEL, lanes) for k in range(4 // len(form.shifts))]
    return [x for each in loaded for x in _decoded(form, each, scales)]


def widener(name: str, machine: Machine, storage: Storage, width: int) -> Function:
    """Copies `columns` of stored panels into panels of float32, which are `width` wide."""
    stored, lanes = Type(in_memory(storage, FLOAT32), 1, True), min(width, PANEL)
    with code.function(name, stored, _FLOATS, _WORD, _WORD) as (made, (b, panels, depth, columns)):
        if not isinstance(storage, Format):
            with code.loop(0, ((columns + (width - 1)) & -width) * depth, width) as k:
                code.store(panels + k, load(storage, machine, b + k, width))
            return made
        groups, pitch = depth / storage.group, (1 + storage.words) * PANEL
        with code.loop(0, columns, lanes) as j, code.loop(0, groups) as g:
            group = b + (j / PANEL * groups + g) * pitch + (j & (PANEL - 1))
            target = panels + (j & -width) * depth + (j & (width - 1)) + g * (storage.group * width)
            scales = from_bfloat16(code.load(group, lanes))
            with code.loop(0, storage.words) as word:
                fields = _decoded(storage, code.load(group + (word + 1) * PANEL, lanes), scales)
                for field, x in enumerate(fields):
                    code.store(target + word * (len(fields) * width) + field * width, x)
    return made


def quantized_strip(
    machine: Machine, form: Format, rows: int, pitch: int, fuses: bool, name: str
) -> Function:
    """Multiplies dense rows of floats by some quantized panels, into rows `pitch` apart."""
    types = (_FLOATS, _WORD, _WORD, Type(INT16, 1, True), _FLOATS, _WORD, _WORD)
    with code.function(name, *types) as (made, (a, down, count, b, c, groups, panels)):
        lines = vectors.row_starts(a, down, count, rows)
        # Few rows need more sums to hide the latency.
        ways = 2 if rows * PANEL <= 4 * machine.lanes(FLOAT32) else 1
        with code.loop(0, panels) as panel:
            zero = code.const(0, FLOAT32, PANEL)
            sums = [[code.Variable(zero) for _ in range(ways)] for _ in lines]
            with code.loop(0, groups) as g:
                group = b + (panel * groups + g) * ((1 + form.words) * PANEL)
                scales = from_bfloat16(code.load(group, PANEL))
                with code.loop(0, form.words) as word:
                    place = group + (word + 1) * PANEL
                    first = g * form.group + word * len(form.shifts)
                    code.prefetch(place + tuning.QUANTIZED_PREFETCH_BYTES // 2)
                    for k, x in enumerate(_decoded(form, code.load(place, PANEL), scales)):
                        for line, row in zip(lines, sums):
                            left, total = (line + first)[k], row[k % ways]
                            total.set(vectors.multiply_add(left, x, total.get(), fuses))
            for r, (total, *others) in enumerate(sums):
                whole = total.get() + others[0].get() if others else total.get()
                code.store(c + panel * PANEL + r * pitch, whole)
    return made
