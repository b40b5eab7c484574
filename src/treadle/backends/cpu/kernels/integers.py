"""Multiplying by a quantized matrix in integers, after rounding the left operand group by group.

A processor that adds up products of bytes in 32 bits gets bytes. On any other it is rounded to 16
bits, which is as quick as 8 when the sums of pairs need 32 bits anyway. Only a short group of 4-bit
codes has sums that fit 16 bits, and so gains from bytes there.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

import numpy as np

from treadle.backends.cpu import tuning
from treadle.backends.cpu.kernels import storage, vectors
from treadle.backends.cpu.kernels.context import CpuContext
from treadle.backends.cpu.kernels.microkernels import tile_rows
from treadle.backends.cpu.kernels.storage import from_bfloat16, has_avx2
from treadle.graph import sizes
from treadle.graph.dtypes import FLOAT32, INT32, INT64, DType
from treadle.graph.quantized import INT16, PANEL, Format
from treadle.graph.window import Window
from treadle.loops import code
from treadle.loops.code import Reg
from treadle.loops.ir import Function, Machine, Type
from treadle.lower.memory import Ref

_WORD, _FLOATS = Type(INT64), Type(FLOAT32, 1, True)
_STRIP = (Type(INT32, 1, True), _WORD, Type(INT16, 1, True), _FLOATS, _WORD, _WORD)
_INT8: DType = np.dtype(np.int8)
_BYTE_SUMS = "llvm.x86.avx2.pmadd.ub.sw"
_QUAD_SUMS = "llvm.x86.avx512.vpdpbusd.512"
_HEAD = 2  # The int32s before a rounded group's codes: its scale, and where a sum of bytes starts.


def _uses_quads(machine: Machine, form: Format) -> bool:
    return machine.byte_dots and form.words % 2 == 0


def uses_bytes(machine: Machine, form: Format) -> bool:
    is_short = has_avx2(machine) and form.bits == 4 and form.group * 8 * 127 < 2**15
    return is_short or _uses_quads(machine, form)


def beats_floats(machine: Machine, form: Format) -> bool:
    """For any number of rows. Pairs of 16 bits do only if floats have no longer vectors."""
    return uses_bytes(machine, form) or machine.vector_bytes == 32


def strip_for(machine: Machine, form: Format) -> Callable[..., Function]:
    if _uses_quads(machine, form):
        return quad_strip
    return byte_strip if uses_bytes(machine, form) else integer_strip


def largest_code(form: Format) -> int:
    """To what a group of the left operand may be scaled, so that its sum fits an int32."""
    return min(2**15 - 1, (2**31 - 1) // (form.group << form.bits - 1))


def rounded_words(machine: Machine, form: Format) -> int:
    """The int32s in a group of the left operand: its head, and one for each two or four codes."""
    return _HEAD + form.group // (4 if _uses_quads(machine, form) else 2)


def rounded(context: CpuContext, left: Ref, form: Format, is_wanted: Reg) -> Ref:
    """A product's left operand for the strips, given as a nest has it: see `Product`."""
    *batch, rows, _ = left.shape
    machine, size, words = context.machine, context.size, rounded_words(context.machine, form)
    room = context.allocate(INT32, (*batch, rows * form.groups + tile_rows(machine), words))
    result = room = replace(room, shape=left.shape, strides=(*room.strides[:-1], 0))
    work = sizes.product([*batch, rows, form.groups * form.group * 16])
    parts = context.parts(work, rows)
    with ExitStack() as opened:
        opened.enter_context(code.when(is_wanted))
        part, count = opened.enter_context(code.task(parts))
        window = Window.whole(left.shape).slice(len(batch), *context.share(rows, part, count))
        for n in batch:
            window = window.pick(0, context.symbol(opened.enter_context(code.loop(0, size(n)))))
        left, room = left.through(window), room.through(window)
        context.call(
            f"round{storage.suffix(form)}",
            partial(_rounder, machine, form),
            *(context.address(left), size(left.strides[0]), context.address(room)),
            *map(size, (rows * words, left.shape[0], form.groups)),
        )
    return result


def _rounder(machine: Machine, form: Format, name: str) -> Function:
    """Rounds dense rows of floats for the strips. A group that is not finite becomes NaN.

    The rows of a group are neighbours, so that one pointer serves a strip. The next is `onward`.
    """
    lanes = next(n for n in (machine.lanes(FLOAT32), 8, 4) if form.group % n == 0)
    in_bytes, in_quads = uses_bytes(machine, form), _uses_quads(machine, form)
    limit = 127 if in_bytes else largest_code(form)
    # Each group is a long chain of instructions, so first come the scales of all, then the codes.
    types = (_FLOATS, _WORD, Type(INT32, 1, True), _WORD, _WORD, _WORD)
    with code.function(name, *types) as (made, (a, down, rounded, onward, rows, groups)):

        def places(r: Reg, g: Reg) -> tuple[Reg, Reg]:
            words = rounded_words(machine, form)
            return a + r * down + g * form.group, rounded + g * onward + r * words

        with code.loop(0, rows) as r:
            with code.loop(0, groups) as g:
                source, target = places(r, g)
                most = code.Variable(code.const(0, INT32, lanes))  # By its bits, NaN is largest.
                with code.loop(0, form.group, lanes) as k:
                    size = code.bitcast(abs(code.load(source + k, lanes)), INT32)
                    most.set(code.maximum(most.get(), size))
                largest = code.bitcast(vectors.fold("maximum", most.get(), 1), FLOAT32)
                scale = code.maximum(2.0**-126, largest / limit + (largest - largest))
                target[0], target[1] = (code.bitcast(x, INT32) for x in (scale, 1.0 / scale))
            with code.loop(0, groups) as g:
                source, target = places(r, g)
                inverse = code.bitcast(target[1], FLOAT32)
                total = code.Variable(code.const(0, INT32, lanes))
                with code.loop(0, form.group, lanes) as k:
                    scaled = code.load(source + k, lanes) * inverse
                    codes = code.cast(code.apply("rint", scaled), INT32)
                    total.set(total.get() + codes)
                    codes = _as_pairs(codes, form, in_quads) if in_bytes else codes
                    place = code.pointer_to(target + _HEAD, INT16) + (k >> int(in_quads))
                    code.store(place, code.cast(codes, INT16))
                start = vectors.fold("add", total.get(), 1) * -(1 << form.bits - 1)
                if in_quads:
                    target[1] = start
                elif in_bytes:
                    twice = code.splat(code.cast(start, INT16), 2)
                    code.store(code.pointer_to(target + 1, INT16), twice)
    return made


def _as_pairs(codes: Reg, form: Format, in_quads: bool) -> Reg:
    """Codes as bytes, two to an int16, in the order that their strip takes them."""
    pairs = code.pure("bitcast", Type(INT16, codes.lanes // 2), code.cast(codes, _INT8))
    if not in_quads:  # Each pair comes twice, since an int32 is quicker to broadcast.
        return code.shuffle(pairs, pairs, [lane // 2 for lane in range(codes.lanes)])
    if form.bits == 8:
        return pairs
    return code.shuffle(pairs, pairs, [k & -4 | (0, 2, 1, 3)[k % 4] for k in range(pairs.lanes)])


def _heads(machine: Machine, form: Format, first: Reg, rows: int) -> list[Reg]:
    """One rounded group of each row. A strip with rows to spare reads whatever comes next."""
    return [first + r * rounded_words(machine, form) for r in range(rows)]


def _pair_sums(machine: Machine, pair: Reg, codes: Reg) -> Reg:
    """For 8 pairs of int16 `codes`, the dot product of each with the pair in an int32."""
    if has_avx2(machine):
        pairs = code.pure("bitcast", codes.type, code.splat(pair, 8))
        sums: Reg = code.call("llvm.x86.avx2.pmadd.wd", Type(INT32, 8), pairs, codes)
        return sums
    even, odd = (code.cast(code.shuffle(codes, codes, range(k, 16, 2)), INT32) for k in (0, 1))
    return even * ((pair << 16) >> 16) + odd * (pair >> 16)


def _streams(rows: int) -> int:
    """How many panels a strip reads at once, where few rows would wait for memory."""
    return 4 if rows == 1 else 2 if rows <= 3 else 1


def _ahead(streams: int) -> int:
    return tuning.QUANTIZED_PREFETCH_BYTES // min(streams, 2)


@contextmanager
def _far_apart(panels: Reg, together: int) -> Iterator[list[Reg]]:
    """A loop that takes some panels at once, one from each stretch of them.

    Memory is quicker with several streams to fetch, but neighbours would make only one.
    """
    span = (panels + (together - 1)) / together
    with code.loop(0, span) as first:
        yield [first + span * p for p in range(together)]


def _groups(b: Reg, form: Format, groups: Reg, panels: Reg, chosen: list[Reg], g: Reg) -> list[Reg]:
    """Where a group of each chosen panel is. The last is repeated, into the buffer's spare room."""
    read = [chosen[0], *(code.minimum(panel, panels - 1) for panel in chosen[1:])]
    return [b + (panel * groups + g) * ((1 + form.words) * PANEL) for panel in read]


def integer_strip(
    machine: Machine, form: Format, rows: int, pitch: int, fuses: bool, name: str
) -> Function:
    """`storage.quantized_strip` for rows that are `rounded`."""
    pairs, together = len(form.shifts) // 2, _streams(rows)  # The pairs in a word.
    most, ahead = 12 // (pairs * rows * together), _ahead(together)
    step = next(n for n in (4, 2, 1) if form.words % n == 0 and (n <= most or n == 1))
    halves = list(itertools.product(range(together), (0, 8)))  # A panel, and a half of it.
    with code.function(name, *_STRIP) as (made, (a, onward, b, c, groups, panels)):
        with _far_apart(panels, together) as chosen:
            places = {
                (r, p, h): c + chosen[p] * PANEL + (r * pitch + h)
                for r in range(rows)
                for p, h in halves
            }
            for place in places.values():
                code.store(place, code.const(0, FLOAT32, 8))
            with code.loop(0, groups) as g:
                group = _groups(b, form, groups, panels, chosen, g)
                heads = _heads(machine, form, a + g * onward, rows)
                sums = {place: code.Variable(code.const(0, INT32, 8)) for place in places}
                with code.loop(0, form.words, step) as word:
                    stored = [code.pointer_to(x + (word + 1) * PANEL, _INT8) for x in group]
                    for x, line in itertools.product(stored, range(0, step * 2 * PANEL, 64)):
                        code.prefetch(x + (ahead + line))
                    for k in range(step * pairs):
                        at = k // pairs * 2 * PANEL
                        codes = [_codes(form, stored[p] + at + 2 * h, k % pairs) for p, h in halves]
                        for r in range(rows):
                            pair = (heads[r] + word * pairs)[_HEAD + k]
                            for (p, h), x in zip(halves, codes):
                                total = sums[r, p, h]
                                total.set(total.get() + _pair_sums(machine, pair, x))
                scales = {(p, h): from_bfloat16(code.load(group[p] + h, 8)) for p, h in halves}
                for (r, p, h), place in places.items():
                    scale = scales[p, h] * code.bitcast(heads[r][0], FLOAT32)
                    part = code.cast(sums[r, p, h].get(), FLOAT32)
                    code.store(place, vectors.multiply_add(part, scale, code.load(place, 8), fuses))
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
    pairs, together = Type(INT16, PANEL), _streams(rows)
    places = list(itertools.product(range(rows), range(together)))
    most, ahead = 8 // len(places), _ahead(together)
    step = next(n for n in (4, 2, 1) if form.words % n == 0 and (n <= most or n == 1))

    def spread(word: Reg, kind: Type) -> Reg:
        return code.pure("bitcast", kind, code.splat(word, PANEL // 2))

    with code.function(name, *_STRIP) as (made, (a, onward, b, c, groups, panels)):
        with _far_apart(panels, together) as chosen:
            totals = {place: code.Variable(code.const(0, FLOAT32, PANEL)) for place in places}
            with code.loop(0, groups) as g:
                group = _groups(b, form, groups, panels, chosen, g)
                heads = _heads(machine, form, a + g * onward, rows)
                sums = {(r, p): code.Variable(spread(heads[r][1], pairs)) for r, p in places}
                with code.loop(0, form.words, step) as first:
                    stored = [x + (first + 1) * PANEL for x in group]
                    for x, line in itertools.product(stored, range(0, step * PANEL, 32)):
                        code.prefetch(x + (ahead // 2 + line))
                    for k in range(2 * step):
                        codes = [_nibbles(x + k // 2 * PANEL, k % 2) for x in stored]
                        for (r, p), part in sums.items():
                            pair = spread((heads[r] + first * 2)[_HEAD + k], codes[p].type)
                            part.set(part.get() + code.call(_BYTE_SUMS, pairs, codes[p], pair))
                scales = [storage.dealt_bfloat16(code.load(x, PANEL)) for x in group]
                for (r, p), total in totals.items():
                    wide = storage.dealt(
                        sums[r, p].get(), lambda x: x << 16 >> 16, lambda x: x >> 16
                    )
                    scale = scales[p] * code.bitcast(heads[r][0], FLOAT32)
                    total.set(
                        vectors.multiply_add(code.cast(wide, FLOAT32), scale, total.get(), fuses)
                    )
            for (r, p), total in totals.items():
                code.store(c + chosen[p] * PANEL + r * pitch, storage.undealt(total.get()))
    return made


def _nibbles(at: Reg, high: int) -> Reg:
    """The low or high halves of a panel's words, as unsigned bytes."""
    words = code.load(at, PANEL) ^ -0x7778  # 0x8888
    return code.pure("bitcast", Type(_INT8, 2 * PANEL), (words >> 4 if high else words) & 0x0F0F)


def quad_strip(
    machine: Machine, form: Format, rows: int, pitch: int, fuses: bool, name: str
) -> Function:
    """`byte_strip` for a processor that adds four products of bytes to each int32.

    Two panels go together if there are enough rows, which halves the loads of their codes.
    """
    together, size = 1 if rows < 4 else 2, (1 + form.words) * PANEL
    height = rows if rows <= 8 else -(-rows // 2)  # More sums would not stay in registers.
    step = next(n for n in (8, 4, 2) if form.words % n == 0 and (n * rows <= 16 or n == 2))
    per_pair = len(form.shifts) // 2  # Quads in two words.
    places = list(itertools.product(range(height), range(together)))

    def add_group(heads: list[Reg], stored: list[Reg], totals: Reg, ahead: Reg) -> None:
        parts = {(r, p): code.Variable(code.splat(heads[r][1], PANEL)) for r, p in places}
        with code.loop(0, form.words // 2, step // 2) as first:
            for pair in range(step // 2):
                words = [group + first * (2 * PANEL) + (1 + 2 * pair) * PANEL for group in stored]
                for place in words:
                    code.prefetch(place + ahead)
                for k, codes in enumerate(zip(*(_quads(form, place) for place in words))):
                    fours = [(x + first * per_pair)[_HEAD + pair * per_pair + k] for x in heads]
                    for (r, p), part in parts.items():
                        four = code.pure("bitcast", codes[p].type, code.splat(fours[r], PANEL))
                        part.set(code.call(_QUAD_SUMS, part.cell.type, part.get(), codes[p], four))
        scales = [from_bfloat16(code.load(group, PANEL)) for group in stored]
        for (r, p), part in parts.items():
            scale, place = code.bitcast(heads[r][0], FLOAT32), totals + (r * pitch + p * PANEL)
            terms = code.cast(part.get(), FLOAT32), scales[p] * scale, code.load(place, PANEL)
            code.store(place, vectors.multiply_add(*terms, fuses))

    with code.function(name, *_STRIP) as (made, (a, onward, b, c, groups, panels)):
        ahead = groups * size * 2 if together > 1 else tuning.QUANTIZED_PREFETCH_BYTES // 2
        with code.loop(0, panels, together) as panel, code.loop(0, rows, height) as row:
            chosen = [panel + p for p in range(together)]
            totals, lefts = c + panel * PANEL + row * pitch, a + row * rounded_words(machine, form)
            for r, p in places:
                code.store(totals + (r * pitch + p * PANEL), code.const(0, FLOAT32, PANEL))
            with code.loop(0, groups) as g:
                stored = _groups(b, form, groups, panels, chosen, g)
                heads = _heads(machine, form, lefts + g * onward, height)
                add_group(heads, stored, totals, code.integer(ahead))
    return made


def _quads(form: Format, words: Reg) -> list[Reg]:
    """Two words of each row of a panel as unsigned bytes, four to a row."""
    both = code.load(words, 2 * PANEL)
    both = code.shuffle(both, both, [k // 2 + k % 2 * PANEL for k in range(2 * PANEL)])
    both = code.pure("bitcast", Type(INT32, PANEL), both)
    if form.bits == 8:
        found = [both ^ -0x7F7F7F80]  # 0x80808080
    else:
        found = [x & 0x0F0F0F0F ^ 0x08080808 for x in (both, both >> 4)]
    return [code.pure("bitcast", Type(_INT8, 4 * PANEL), x) for x in found]
