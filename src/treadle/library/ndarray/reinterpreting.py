"""Views that show an array's memory as another type: `.real`, `.imag` and `.view(dtype)`."""

from __future__ import annotations

from typing import Any

import numpy as np

from treadle.errors import ShapeError, UnsupportedError
from treadle.graph import ops
from treadle.graph.dtypes import BOOL, UINT8, DType, is_inexact, kind, real_of
from treadle.graph.ir import Value
from treadle.library.arguments import refuse
from treadle.library.registry import attribute, implements, method
from treadle.library.ufuncs import deliver, laid_out
from treadle.tracing.operands import conform, lift, require, supported
from treadle.tracing.trace import current
from treadle.tracing.tracer import Box, Tracer
from treadle.transforms.custom import FROM_BITS


@implements(np.real)
def real(val: Any) -> Any:
    z = lift(val)
    if kind(z.dtype) != "c":
        return z
    return z.seen_as(
        ops.real, lambda new: ops.make_complex(new, ops.imag(z.value)), lambda x: x.real
    )


@implements(np.imag)
def imag(val: Any) -> Any:
    z = lift(val)
    if kind(z.dtype) != "c":
        reason = "it is the imaginary part of real numbers."
        return laid_out(Tracer(Box(ops.full(z.dims, 0, z.dtype), reason), z.form), "A", z)
    return z.seen_as(
        ops.imag, lambda new: ops.make_complex(ops.real(z.value), new), lambda x: x.imag
    )


attribute("real", real, lambda z, new: deliver(new, real(z), "unsafe"))
attribute("imag", imag, lambda z, new: deliver(new, imag(z), "unsafe"))


def _unsigned(itemsize: int) -> Any:
    return np.dtype(f"u{itemsize}")


def _words(x: Value, word: DType) -> Value:
    """`x` in pieces on a new last axis: its own floats, or unsigned integers no wider than they."""
    if kind(x.dtype) == "c":
        return ops.concat([_words(part(x), word) for part in (ops.real, ops.imag)], x.rank)
    if x.dtype == word:
        return ops.reshape(x, (*x.shape, 1))
    own = _unsigned(x.dtype.itemsize)
    bits = ops.cast(x, dtype=UINT8) if x.dtype == BOOL else ops.bitcast(x, dtype=own)
    shifts = ops.constant(np.arange(0, 8 * own.itemsize, 8 * word.itemsize), own)
    shape = (*x.shape, *shifts.shape)
    spread = ops.shift_right(
        ops.broadcast(bits, shape, range(x.rank)), ops.broadcast(shifts, shape)
    )
    return ops.cast(spread, dtype=word)


def _from_words(words: Value, dtype: Any) -> Value:
    """The inverse of `_words`."""
    last, count = words.rank - 1, dtype.itemsize // words.dtype.itemsize
    if kind(dtype) == "c":
        halves = (ops.narrow(words, last, k, count // 2) for k in (0, count // 2))
        return ops.make_complex(*(_from_words(half, real_of(dtype)) for half in halves))
    if dtype == words.dtype:
        return ops.pick(words, last, 0)
    own = _unsigned(dtype.itemsize)
    shifts = ops.constant(np.arange(count) * 8 * words.dtype.itemsize, own)
    placed = ops.shift_left(ops.cast(words, dtype=own), ops.broadcast(shifts, words.shape))
    bits = ops.reduce(placed, "bit_or", [last])
    return ops.cast(bits, dtype=BOOL) if dtype == BOOL else ops.bitcast(bits, dtype=dtype)


def _reinterpreted(x: Value, dtype: DType) -> Value:
    old, itemsize = x.dtype, min(real_of(x.dtype).itemsize, real_of(dtype).itemsize)
    # Between complex numbers and their parts the floats stay floats, and keep their derivatives.
    words = _words(x, real_of(old) if real_of(old) == real_of(dtype) else _unsigned(itemsize))
    if old.itemsize != dtype.itemsize:
        *rest, length = x.shape
        total, count = length * (old.itemsize // itemsize), dtype.itemsize // itemsize
        message = f"the last axis is not a whole number of {dtype}"
        require(ops.eq(ops.size_value(total % count), 0), ShapeError, message)
        whole = ops.narrow(ops.reshape(words, (*rest, total)), len(rest), 0, total // count * count)
        words = ops.reshape(whole, (*rest, total // count, count))
    made = _from_words(words, dtype)
    is_from_bits = is_inexact(dtype) and not is_inexact(words.dtype)
    return ops.emit(FROM_BITS, made)[0] if is_from_bits else made


@method("view")
def _view(self: Tracer, dtype: Any = None, type: Any = None) -> Any:
    if dtype is None or dtype is np.ndarray:
        return self[...]
    if current().swaps_bytes:
        problem = "a function that reads an array of the other byte order cannot view any bits"
        refuse(f"{problem}. Convert that array with astype before the call.", UnsupportedError)
    if supported(dtype) == self.dtype:
        return self[...]
    if not self.ndim and np.dtype(dtype).itemsize != self.dtype.itemsize:
        refuse("a scalar can only be viewed as a type of the same size")
    return self.seen_as(
        lambda old: _reinterpreted(old, supported(dtype)),
        lambda new: conform(_reinterpreted(new, self.dtype), self.dims, "a view of another type"),
        lambda x: np.asarray(x).view(dtype),
    )
