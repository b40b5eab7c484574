"""Multiplying by a quantized matrix in integers, after rounding the left operand group by group.

It is rounded to 16 bits, which is as quick as 8 when the sums of pairs need 32 bits anyway. Only a
short group of 4-bit codes has sums that fit 16 bits, and so gains from bytes.
"""

from __future__ import annotations

import itertools

import numpy as np

from treadle.backends.cpu import tuning
from treadle.backends.cpu.kernels import storage, vectors
from treadle.backends.cpu.kernels.storage import from_bfloat16, has_avx2
from treadle.graph.dtypes import FLOAT32, INT32, INT64, DType
from treadle.graph.quantized import INT16, PANEL, Format
from treadle.loops import code
from treadle.loops.code import Reg
from treadle.loops.ir import Function, Machine, Type

_WORD, _FLOATS = Type(INT64), Type(FLOAT32, 1, True)
_STRIP = (Type(INT32, 1, True), _WORD, Type(INT16, 1, True), _FLOATS, _WORD, _WORD)
_INT8: DType = np.dtype(np.int8)
_HEAD = 2  # The int32s before a rounded group's codes: its scale, and where a sum of bytes starts.


def uses_bytes(machine: Machine, form: Format) -> bool:
    return has_avx2(machine) and form.bits == 4 and form.group * 8 * 127 < 2**15


def largest_code(form: Format) -> int:
    """To what a group of the left operand may be scaled, so that its sum fits an int32."""
    return min(2**15 - 1, (2**31 - 1) // (form.group << form.bits - 1))


def rounded_words(form: Format) -> int:
    """The int32s in a group of the left operand: its head, and one for each pair of codes."""
    return _HEAD + form.group // 2


def rounder(name: str, machine: Machine, form: Format) -> Function:
    """Rounds dense rows of floats for the strips. A group that is not finite becomes NaN."""
    lanes = machine.lanes(FLOAT32) if form.group % machine.lanes(FLOAT32) == 0 else 4
    in_bytes = uses_bytes(machine, form)
    limit = 127 if in_bytes else largest_code(form)
    types = (_FLOATS, _WORD, Type(INT32, 1, True), _WORD, _WORD)
    with code.function(name, *types) as (made, (a, down, rounded, rows, groups)):
        with code.loop(0, rows) as r, code.loop(0, groups) as g:
            source = a + r * down + g * form.group
            target = rounded + (r * groups + g) * rounded_words(form)
            most = code.Variable(code.const(0, INT32, lanes))  # By their bits, a NaN is largest.
            with code.loop(0, form.group, lanes) as k:
                size = code.bitcast(abs(code.load(source + k, lanes)), INT32)
                most.set(code.maximum(most.get(), size))
            largest = code.bitcast(vectors.fold("maximum", most.get(), 1), FLOAT32)
            scale = code.maximum(2.0**-126, largest / limit + (largest - largest))
            target[0] = code.bitcast(scale, INT32)
            inverse, total = 1.0 / scale, code.Variable(code.const(0, INT32, lanes))
            with code.loop(0, form.group, lanes) as k:
                codes = code.cast(code.apply("rint", code.load(source + k, lanes) * inverse), INT32)
                if in_bytes:  # Each pair comes twice, since an int32 is quicker to broadcast.
                    total.set(total.get() + codes)
                    pairs = code.pure("bitcast", Type(INT16, lanes // 2), code.cast(codes, _INT8))
                    codes = code.shuffle(pairs, pairs, [lane // 2 for lane in range(lanes)])
                code.store(code.pointer_to(target + _HEAD, INT16) + k, code.cast(codes, INT16))
            if in_bytes:
                start = code.cast(vectors.fold("add", total.get(), 1) * -8, INT16)
                code.store(code.pointer_to(target + 1, INT16), code.splat(start, 2))
    return made


def _pair_sums(machine: Machine, pair: Reg, codes: Reg) -> Reg:
    """For 8 pairs of int16 `codes`, the dot product of each with the pair in an int32."""
    if has_avx2(machine):
        pairs = code.pure("bitcast", codes.type, code.splat(pair, 8))
        sums: Reg = code.call("llvm.x86.avx2.pmadd.wd", Type(INT32, 8), pairs, codes)
        return sums
    even, odd = (code.cast(code.shuffle(codes, codes, range(k, 16, 2)), INT32) for k in (0, 1))
    return even * ((pair << 16) >> 16) + odd * (pair >> 16)


def integer_strip(
    machine: Machine, form: Format, rows: int, pitch: int, fuses: bool, name: str
) -> Function:
    """`storage.quantized_strip` for rows that `rounder` has made."""
    pairs = len(form.shifts) // 2  # In a word.
    step = next(n for n in (4, 2, 1) if form.words % n == 0 and (n * pairs * rows <= 12 or n == 1))
    with code.function(name, *_STRIP) as (made, (a, down, b, c, groups, panels)):
        lines = [a + code.minimum(down * r, 2**60) for r in range(rows)]
        places = list(itertools.product(range(rows), (0, 8)))  # A row, and a half of a panel.
        with code.loop(0, panels) as panel:
            totals = c + panel * PANEL
            for r, half in places:
                code.store(totals + (r * pitch + half), code.const(0, FLOAT32, 8))
            with code.loop(0, groups) as g:
                group = b + (panel * groups + g) * ((1 + form.words) * PANEL)
                first = g * rounded_words(form)
                sums = {place: code.Variable(code.const(0, INT32, 8)) for place in places}
                with code.loop(0, form.words, step) as word:
                    stored = code.pointer_to(group + (word + 1) * PANEL, _INT8)
                    for line in range(0, step * 2 * PANEL, 64):
                        code.prefetch(stored + (tuning.QUANTIZED_PREFETCH_BYTES + line))
                    for k in range(step * pairs):
                        at = stored + k // pairs * 2 * PANEL
                        codes = {h: _codes(form, at + 2 * h, k % pairs) for h in (0, 8)}
                        for r in range(rows):
                            pair = (lines[r] + (first + word * pairs))[_HEAD + k]
                            for half, x in codes.items():
                                total = sums[r, half]
                                total.set(total.get() + _pair_sums(machine, pair, x))
                scales = {half: from_bfloat16(code.load(group + half, 8)) for half in (0, 8)}
                for r, half in places:
                    scale = scales[half] * code.bitcast(lines[r][first], FLOAT32)
                    place, part = totals + (r * pitch + half), sums[r, half].get()
                    part, before = code.cast(part, FLOAT32), code.load(place, 8)
                    code.store(place, vectors.multiply_add(part, scale, before, fuses))
    return made


def _codes(form: Format, words: Reg, pair: int) -> Reg:
    """The first or second pair of codes in each of 8 words, as int16."""
    both = code.cast(code.load(words, 16), INT16)
    return both if form.bits == 8 else both >> 4 if pair else (both << 12) >> 12


def byte_strip(
    machine: Machine, form: Format, rows: int, pitch: int, fuses: bool, name: str
) -> Function:
    """`integer_strip` for rows that are rounded to bytes.

    The instruction takes unsigned codes, so 8 is added to each, and a sum starts at minus what
    that adds to it. It may wrap around on the way, and still ends right.
    """
    pairs = Type(INT16, PANEL)
    step = next(n for n in (4, 2, 1) if form.words % n == 0 and (n * rows <= 8 or n == 1))

    def spread(word: Reg, kind: Type) -> Reg:
        return code.pure("bitcast", kind, code.splat(word, PANEL // 2))

    with code.function(name, *_STRIP) as (made, (a, down, b, c, groups, panels)):
        lines = [a + code.minimum(down * r, 2**60) for r in range(rows)]
        with code.loop(0, panels) as panel:
            totals = [code.Variable(code.const(0, FLOAT32, PANEL)) for _ in lines]
            with code.loop(0, groups) as g:
                group = b + (panel * groups + g) * ((1 + form.words) * PANEL)
                heads = [line + g * rounded_words(form) for line in lines]
                sums = [code.Variable(spread(head[1], pairs)) for head in heads]
                with code.loop(0, form.words, step) as first:
                    stored = group + (first + 1) * PANEL
                    for line in range(0, step * PANEL, 32):
                        code.prefetch(stored + (tuning.QUANTIZED_PREFETCH_BYTES // 2 + line))
                    for k in range(2 * step):
                        words = code.load(stored + k // 2 * PANEL, PANEL) ^ -0x7778  # 0x8888
                        codes = (words >> 4 if k % 2 else words) & 0x0F0F
                        codes = code.pure("bitcast", Type(_INT8, 2 * PANEL), codes)
                        for head, total in zip(heads, sums):
                            pair = spread((head + first * 2)[_HEAD + k], codes.type)
                            products = code.call("llvm.x86.avx2.pmadd.ub.sw", pairs, codes, pair)
                            total.set(total.get() + products)
                scales = storage.dealt_bfloat16(code.load(group, PANEL))
                for head, part, total in zip(heads, sums, totals):
                    wide = storage.dealt(part.get(), lambda x: x << 16 >> 16, lambda x: x >> 16)
                    scale = scales * code.bitcast(head[0], FLOAT32)
                    total.set(
                        vectors.multiply_add(code.cast(wide, FLOAT32), scale, total.get(), fuses)
                    )
            for r, total in enumerate(totals):
                code.store(c + panel * PANEL + r * pitch, storage.undealt(total.get()))
    return made
