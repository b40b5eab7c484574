"""Recognising operands that are stored in fewer bits than they are multiplied in."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from treadle.graph import cost, ops
from treadle.graph.dtypes import FLOAT32, DType
from treadle.graph.elementwise import SMALL_ARRAY
from treadle.graph.ir import Value
from treadle.graph.quantized import DEQUANTIZE, Format
from treadle.graph.window import Window
from treadle.passes.legalize.common import UINT16
from treadle.passes.legalize.halves import widen


class Small(NamedTuple):
    """An operand's elements as they are stored, and what they are. A half is in a uint16."""

    elements: Value
    dtype: DType

    def widened(self) -> Value:
        """The operand. If it is a constant, it is widened now."""
        base, window = ops.unview(self.elements)
        assert base.data is not None
        return ops.view(ops.constant(base.data.view(self.dtype).astype(FLOAT32)), window)


def small(x: Value) -> Small | None:
    """What a large float32 operand has been widened from, if anything. This may emit dead nodes."""
    wide, window = ops.unview(x)
    if x.dtype != FLOAT32 or cost.elements(wide) <= SMALL_ARRAY:
        return None
    if (cast := wide.made_by(ops.cast)) is not None:
        stored = cast.inputs[0]
        is_small = stored.dtype.kind in "iu" and stored.dtype.itemsize <= 2
        return Small(ops.view(stored, window), stored.dtype) if is_small else None
    bits = wide
    while bits.dtype != UINT16 and bits.node is not None and bits.node.op.elementwise:
        bits = next((y for y in bits.node.inputs if ops.splat(y) is None), bits.node.inputs[0])
    if bits.dtype != UINT16 or not wide.made_by(ops.bitcast):
        return None
    import ml_dtypes

    # Equal nodes are made only once, so widening the same bits again gives the same value.
    for dtype in (np.dtype(ml_dtypes.bfloat16), np.dtype(np.float16)):
        if widen(bits, dtype, keep=True) is wide:
            return Small(ops.view(bits, window), dtype)
    return None


class Rows(NamedTuple):
    """Some whole rows of a quantized matrix, as an operand."""

    blocks: Value
    form: Format
    first: int
    is_summed: bool  # Whether the product adds the rows up, instead of summing along each.


def quantized_rows(x: Value, summed: int) -> Rows | None:
    """`summed` is the axis of the operand that its product sums along: -1 or -2."""
    matrix, window = ops.unview(x)
    if (node := matrix.made_by(DEQUANTIZE)) is None:
        return None
    form, (row, column) = Format(**node.params), window.starts
    if column != 0 or not isinstance(row, int) or not 0 <= row < form.rows:
        return None
    for along, axes in ((-1, (0, 1)), (-2, (1, 0))):
        plain = Window.arrange(2, [*[None] * (x.rank - 2), *axes], x.shape)
        if window.steps == plain.steps and x.shape[along] == form.columns:
            return Rows(node.inputs[0], form, row, along != summed)
    return None
