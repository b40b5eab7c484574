"""A matrix in 8 or 4 bits, with a scale for each group of elements along its rows.

It is stored as products read it, in int16 `blocks` of shape `[panels, groups * (1 + words), 16]`.
A panel is 16 rows of the matrix, side by side on the last axis. Each of its groups is the scale, as
a bfloat16, and then the words, each of which holds the signed codes of two or four neighbours.
An element is its code times its scale, which is exact in float32. Spare codes are 0.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from treadle.graph import compute, layout
from treadle.graph import elementwise as each
from treadle.graph.build import constant, emit
from treadle.graph.dtypes import FLOAT32, INT32, INT64, Array, DType
from treadle.graph.ir import Primitive, Value, ensure

PANEL = 16
INT16: DType = np.dtype(np.int16)


class Format(NamedTuple):
    rows: int
    columns: int
    bits: int
    group: int  # A multiple of 4.
    rounds: bool  # Whether a product may round its other operand.

    @property
    def shifts(self) -> tuple[int, ...]:
        """Where a word's codes are. Its bytes' low halves are neighbours, and so are the high."""
        return (0, 8) if self.bits == 8 else (0, 8, 4, 12)

    @property
    def words(self) -> int:
        return self.group // len(self.shifts)

    @property
    def groups(self) -> int:
        return -(-self.columns // self.group)

    @property
    def stored_shape(self) -> tuple[int, int, int]:
        return -(-self.rows // PANEL), self.groups * (1 + self.words), PANEL


def encode(codes: Array, scales: Array, form: Format) -> Array:
    """The blocks for whole panels of `codes[rows, groups, group]` and `scales[rows, groups]`."""
    fields = codes.astype(INT32).reshape(*scales.shape, form.words, -1) & (2**form.bits - 1)
    words = sum(fields[..., k] << shift for k, shift in enumerate(form.shifts))
    joined = np.concatenate([scales.view(INT32)[..., None] >> 16, words], -1).astype(INT16)
    return joined.reshape(len(codes) // PANEL, PANEL, -1).swapaxes(1, 2)


def decode(blocks: Array, **params: Any) -> Array:
    form = Format(**params)
    by_row = np.ascontiguousarray(blocks.swapaxes(1, 2)).reshape(-1, form.groups, 1 + form.words)
    scales = (by_row[..., :1].astype(INT32) << 16).view(FLOAT32)
    matrix = np.empty((len(by_row), form.groups, form.words, len(form.shifts)), FLOAT32)
    with np.errstate(all="ignore"):
        for k, shift in enumerate(form.shifts):
            codes = by_row[..., 1:] << (16 - form.bits - shift) >> (16 - form.bits)
            np.multiply(codes, scales, out=matrix[..., k])
    return np.ascontiguousarray(matrix.reshape(len(by_row), -1)[: form.rows, : form.columns])


def _infer(blocks: Value, **params: Any) -> Value:
    form = Format(**params)
    ensure(all(type(n) is int and n > 0 for n in form[:4]) and type(form.rounds) is bool, form)
    ensure(form.bits in (4, 8) and form.group % 4 == 0, form)
    ensure((blocks.dtype, blocks.shape) == (INT16, form.stored_shape), blocks, form)
    return Value(FLOAT32, (form.rows, form.columns))


def _elements(words: Value, scales: Value, shifts: Value, form: Format) -> Value:
    raised = each.shift_left(each.cast(words, dtype=INT32), each.sub(32 - form.bits, shifts))
    codes = each.cast(each.shift_right(raised, 32 - form.bits), dtype=FLOAT32)
    scales = each.bitcast(each.shift_left(each.cast(scales, dtype=INT32), 16), dtype=FLOAT32)
    return each.mul(codes, scales)


def _expand(blocks: Value, **params: Any) -> Value:
    """It is made transposed, so that vectors run across a panel as they do in the blocks."""
    form = Format(**params)
    panels, shifts = blocks.shape[0], constant(form.shifts, INT32)
    shape = (form.groups, form.words, len(form.shifts), panels, PANEL)
    split = layout.reshape(blocks, (panels, form.groups, 1 + form.words, PANEL))
    words = layout.broadcast(layout.narrow(split, 2, 1, form.words), shape, [3, 0, 1, 4])
    scales = layout.broadcast(layout.pick(split, 2, 0), shape, [3, 0, 4])
    matrix = _elements(words, scales, layout.broadcast(shifts, shape, [2]), form)
    matrix = layout.reshape(matrix, (form.groups * form.group, panels * PANEL))
    matrix = layout.narrow(layout.narrow(matrix, 0, 0, form.columns), 1, 0, form.rows)
    return layout.transpose(matrix, [1, 0])


# A composite that stays whole until a back end has seen what reads it: see `passes/small.py`.
DEQUANTIZE = Primitive("dequantize", _infer, decode, expand=_expand, late=True)


def dequantize(blocks: Value, form: Format) -> Value:
    return emit(DEQUANTIZE, blocks, **form._asdict())[0]


def gather(blocks: Value, form: Format, indices: Sequence[Value]) -> Value:
    """`dequantize(blocks, form)[indices]`, which decodes nothing else."""
    row, column = indices
    panel, lane = each.shift_right(row, PANEL.bit_length() - 1), each.bit_and(row, PANEL - 1)
    group = each.floordiv(column, form.group)
    first, within = each.mul(group, 1 + form.words), each.sub(column, each.mul(group, form.group))
    word = each.add(each.add(first, 1), each.shift_right(within, len(form.shifts) // 2))
    field = each.bit_and(within, len(form.shifts) - 1)
    shifts = each.cast(compute.gather(constant(form.shifts, INT64), [field]), dtype=INT32)
    words, scales = (compute.gather(blocks, [panel, k, lane]) for k in (word, first))
    return _elements(words, scales, shifts, form)
