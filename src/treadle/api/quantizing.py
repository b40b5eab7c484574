"""`td.quantize`: choosing a matrix's scales and codes."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from treadle.errors import ShapeError, UnsupportedError, located
from treadle.graph.dtypes import FLOAT32, UINT32, Array, kind
from treadle.graph.quantized import INT16, PANEL, Format, encode
from treadle.pages import aligned_empty
from treadle.tracing import foreign
from treadle.tracing.operands import holds_tracer
from treadle.tracing.quantized import Quantized

_CHUNK = 1 << 16  # Elements that are quantized at a time, so that the work stays in the cache.
_LARGEST = 1e38  # A scale is rounded up, and its multiples must stay finite.
# The codes that a group's largest element is tried at. Past -8, it is clipped to spare the rest.
_TRIED = {8: (127,), 4: (-8, -7, -7.5, -8.5, -9)}


def quantize(
    w: Any, bits: int = 8, *, group: int = 32, activations: int | None = None
) -> Quantized:
    """A matrix stored in 8 or 4 bits, which stands wherever the float32 `np.asarray(q)` would.

    Args:
        w: A matrix of real numbers. Products that sum along its last axis, as `x @ q.T` does,
            and indexing such as `q[ids]`, read it as it is stored.
        bits: 8 or 4.
        group: How many neighbours along the last axis share a scale: a multiple of 4.
        activations: 8 lets a product round its other operand too, to no fewer bits than that.
    """
    if holds_tracer(w):
        message = "td.quantize takes a finished matrix. Call it outside the compiled function."
        raise UnsupportedError(located(message))
    bits, group = operator.index(bits), operator.index(group)
    if bits not in _TRIED:
        raise ValueError(located(f"bits must be 8 or 4, not {bits}"))
    if activations not in (None, 8):
        raise ValueError(located(f"activations must be None or 8, not {activations!r}"))
    found = foreign.on_host(w)
    matrix = np.asarray(w if found is None else found)
    if kind(matrix.dtype) not in "iuf":
        raise TypeError(located(f"td.quantize takes real numbers, not {matrix.dtype}"))
    if matrix.ndim != 2 or not matrix.size:
        raise ShapeError(located(f"td.quantize takes a matrix with elements, not {matrix.shape}"))
    rows, columns = matrix.shape
    if group < 1 or (group % 4 and group < columns):
        raise ValueError(located(f"group must be a multiple of 4, or a whole row, not {group}"))
    group = -(-min(group, columns) // 4) * 4
    form = Format(rows, columns, bits, group, activations is not None)
    blocks = aligned_empty(form.stored_shape, INT16)
    panels = max(_CHUNK // (PANEL * columns), 1)
    for first in range(0, len(blocks), panels):
        part = matrix[first * PANEL : (first + panels) * PANEL]
        padded = np.zeros((len(part) + -len(part) % PANEL, form.groups * form.group), FLOAT32)
        with np.errstate(over="ignore"):
            padded[: len(part), :columns] = part
        groups = padded.reshape(len(padded), form.groups, form.group)
        blocks[first : first + panels] = encode(*_fitted(groups, bits), form)
    return Quantized(blocks, form)  # type: ignore[abstract]  # Ufuncs convert it by `__array__`.


def _fitted(groups: Array, bits: int) -> tuple[Array, Array]:
    """The codes, and the scale of each group, that leave the least squared error."""
    peaks = np.take_along_axis(groups, np.abs(groups).argmax(-1, keepdims=True), -1)
    if not (np.abs(peaks) <= _LARGEST).all():
        raise ValueError(located(f"td.quantize takes finite numbers, up to {_LARGEST} in size"))
    tries = [_as_bfloat16(peaks / np.float32(code)) for code in _TRIED[bits]]
    scales = tries[0]
    if len(tries) > 1:
        units = np.where(peaks == 0, np.float32(1), peaks)  # So that no square overflows.
        misses = ((_codes(groups, x, bits) * x - groups) / units for x in tries)
        errors = [np.einsum("...k,...k", miss, miss) for miss in misses]
        scales = np.choose(np.argmin(errors, 0)[..., None], tries)
    return _codes(groups, scales, bits), scales[..., 0]


def _codes(groups: Array, scales: Array, bits: int) -> Array:
    codes: Array = np.rint(groups / np.where(scales == 0, np.float32(1), scales))
    return np.clip(codes, -(2 ** (bits - 1)), 2 ** (bits - 1) - 1, out=codes)


def _as_bfloat16(x: Array) -> Array:
    """Rounded away from zero, and still a float32."""
    return np.asarray((x.view(UINT32) + 0xFFFF) & 0xFFFF0000).view(FLOAT32)
