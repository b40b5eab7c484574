"""float16 and bfloat16 as their bits in a uint16.

Arithmetic widens to float32 and rounds its result, as NumPy's does. Reductions and matrix
products round only once, at the end.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from treadle.graph import formula as f
from treadle.graph import ops
from treadle.graph.dtypes import FLOAT32, FLOAT64, INT32, UINT32, DType, kind
from treadle.graph.elementwise import is_large_widening
from treadle.graph.formula import Term
from treadle.graph.ir import Node, Value
from treadle.passes.legalize.common import OUTSIDE, UINT16, Retyper, scatter_in_turn

_REBIAS = (127 - 15) << 23  # From float16's exponent bias to float32's, in float32's bits.
_INFINITY = 0xFF << 23


def widen(bits: Value, dtype: DType, keep: bool = False) -> Value:
    """The float32 that is equal to a half. With `keep`, a large constant stays as it is stored."""
    if bits.data is not None and not (keep and is_large_widening(bits, FLOAT32)):
        return ops.constant(bits.data.view(dtype).astype(FLOAT32))
    if repeated := ops.unview(bits)[1].repeated_axes():  # Convert each element only once.
        kept = [k for k in range(bits.rank) if k not in repeated]
        return ops.broadcast(widen(ops.transpose(bits, kept), dtype, keep), bits.shape, kept)
    word = Term(bits).cast(INT32)
    if dtype != np.float16:
        return (word << 16).bits_as(FLOAT32).value
    size = word & 0x7FFF
    normal = (size << 13) + _REBIAS
    normal = f.where(size >= 0x7C00, normal + _REBIAS, normal)
    subnormal = (size.cast(FLOAT32) * 2.0**-24).bits_as(INT32)
    return (f.where(size < 0x400, subnormal, normal) | ((word ^ size) << 16)).bits_as(FLOAT32).value


def _nearest_even(bits: Term, dropped: int) -> Term:
    return (bits + ((1 << dropped - 1) - 1) + ((bits >> dropped) & 1)) >> dropped


def _rounded_to_odd(x: Term) -> Term:
    """A float64 as a float32 that rounds to the same half, which the nearest one may not."""
    near = x.cast(FLOAT32)
    back, bits = near.cast(FLOAT64), near.bits_as(INT32)
    toward_zero = bits - (abs(back) > abs(x)).cast(INT32)
    return f.where(back.eq(x), bits, toward_zero | 1).bits_as(FLOAT32)


def _as_double(x: Term) -> Term:
    """A number as a float64 that rounds to the same half."""
    if x.dtype.kind in "iu" and x.dtype.itemsize == 8:
        odd = ((x >> 11) | f.minimum(x & 0x7FF, 1)) << 11
        x = f.where(abs(x.cast(FLOAT64)) < 2.0**53, x, odd)
    return x.cast(FLOAT64)


def _rounds_once(bfloat16: DType) -> bool:
    """Older releases of ml_dtypes round to float32 first."""
    return bool(np.array(1 + 2**-8 + 2**-40).astype(bfloat16).astype(FLOAT64) > 1)


def narrow(value: Value, dtype: DType) -> Value:
    """The bits of the half nearest to a number of any real type."""
    x = Term(value)
    if dtype != np.float16:
        is_direct = x.dtype != FLOAT32 and x.dtype.itemsize > 2 and _rounds_once(dtype)
        x = _rounded_to_odd(_as_double(x)) if is_direct else x.cast(FLOAT32)
        bits = x.bits_as(UINT32)
        return f.where(f.is_nan(x), (bits >> 16) | 0x40, _nearest_even(bits, 16)).cast(UINT16).value
    bits = (_rounded_to_odd(x) if x.dtype == FLOAT64 else x.cast(FLOAT32)).bits_as(INT32)
    size = bits & 0x7FFFFFFF
    # Floats next to 0.5 are as far apart as float16's subnormals, so adding it rounds for us.
    subnormal = (size.bits_as(FLOAT32) + 0.5).bits_as(INT32) - (126 << 23)
    normal = f.minimum(_nearest_even(f.minimum(size, _INFINITY) - _REBIAS, 13), 0x7C00)
    half = f.where(size < _REBIAS + (1 << 23), subnormal, f.where(size > _INFINITY, 0x7E00, normal))
    return (half | ((bits >> 16) & 0x8000)).cast(UINT16).value


def _byte_type(x: Value) -> str | None:
    """That of the bytes which some floats are only casts of."""
    while kind(x.dtype) == "f" and (cast := ops.unview(x)[0].made_by(ops.cast)):
        if (x := cast.inputs[0]).dtype.itemsize == 1:
            return x.dtype.name
    return None


class Halves(Retyper):
    @staticmethod
    def replaces(dtype: DType) -> bool:
        return dtype.itemsize == 2 and kind(dtype) == "f"

    def __call__(self, value: Value) -> Value:
        if value.data is not None and self.replaces(value.dtype):
            return ops.constant(value.data.view(UINT16))
        return super().__call__(value)

    def fresh(self, inputs: Sequence[Value]) -> list[Value]:
        copies = super().fresh(inputs)
        for x in copies:
            x.dtype = UINT16 if self.replaces(x.dtype) else x.dtype
        return copies

    def wide(self, x: Value, keep: bool) -> Value:
        if not self.replaces(x.dtype):
            return self(x)
        base, window = ops.unview(x)
        if keep and x.shape and (exact := self._of_bytes(base)) is not None:
            return ops.view(exact, window.map(self.size))
        return widen(self(x), x.dtype, keep)

    def _of_bytes(self, x: Value) -> Value | None:
        """Bytes, or their difference, as float32. A half holds those, so nothing is rounded."""
        x, window = ops.unview(x)
        operands, made = x.node.inputs if x.node else (), None
        if x.made_by(ops.cast) and kind(x.dtype) == "f":
            if operands[0].dtype.itemsize == 1:
                made = ops.cast(self(operands[0]), dtype=FLOAT32)
            else:
                made = self._of_bytes(operands[0])
        elif x.made_by(ops.sub) and _byte_type(operands[0]) == _byte_type(operands[1]):
            a, b = map(self._of_bytes, operands) if _byte_type(operands[0]) else (None, None)
            made = a and b and ops.sub(a, b)
        return made and ops.view(made, window.map(self.size))

    def node(self, node: Node) -> Sequence[Value]:
        op, how = node.op, node.params.get("how")
        moves = not (op.elementwise or how or op is ops.MATMUL) or op in (ops.select, ops.copy)
        if not self.touches(node):
            return super().node(node)
        inputs = [self(x) for x in node.inputs]
        if op in OUTSIDE:
            return self.outside(node, inputs)
        if op is ops.EMPTY:
            return [ops.empty(self.shape(node.output.shape), UINT16)]
        if moves or how == "set":
            return super().node(node)
        dtype, params = node.output.dtype, self.params(node)
        if op is ops.bitcast:
            return [ops.bitcast(inputs[0], dtype=UINT16 if self.replaces(dtype) else dtype)]

        def combine(old: Sequence[Value], new: Sequence[Value]) -> list[Value]:
            return [
                narrow(getattr(ops, str(how))(widen(old[0], dtype), widen(new[0], dtype)), dtype)
            ]

        # These two convert only the elements that change, so that they stay in place.
        if op is ops.SCATTER:
            return scatter_in_turn(inputs[:1], inputs[1:2], inputs[2:], combine)
        if op is ops.UPDATE and (window := params["window"]).is_injective():
            (total,) = combine([ops.view(inputs[0], window)], inputs[1:])
            return [ops.update(inputs[0], total, window)]
        keep = op is ops.MATMUL or (op is ops.cast and dtype == FLOAT32)
        wide = [self.wide(x, keep) for x in node.inputs]
        if not self.replaces(dtype):
            return ops.emit(op, *wide, **params)
        return [narrow(wide[0] if op is ops.cast else ops.emit(op, *wide, **params)[0], dtype)]
