"""Expanding composites, but for those that the processor has a routine of its own for."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from treadle.backends.cpu.kernels import fourier, sorting
from treadle.graph import ops
from treadle.graph.dtypes import FLOAT32, INT32
from treadle.graph.ir import Node, Value
from treadle.graph.rewrite import LateExpander


def _sorted(x: Value, *ranks: Value) -> Value:
    wide = x
    if x.dtype.itemsize < 4:
        wide = ops.cast(x, dtype=INT32 if x.dtype.kind in "biu" else FLOAT32)
    result = ops.routine(sorting.sort_rows, [wide, *ranks], wide.dtype, x.shape, sorting.WORK)
    return ops.cast(result, dtype=x.dtype)


def _transformed(x: Value, like: Value, inverse: bool, real: bool) -> Value | None:
    length = (like if inverse else x).shape[-1]
    if isinstance(length, int) and not fourier.is_quickest(length, real):
        return None
    return ops.routine(fourier.Fourier(inverse, real), [x], like.dtype, like.shape, fourier.WORK)


# By the composite's name. Each is given a value like the result, then the operands and parameters.
_ROUTINES: dict[str, Callable[..., Value | None]] = {
    "sort": lambda like, x: _sorted(x),
    "sort_words": lambda like, words, *bits: _sorted(words),
    "partition": lambda like, x, ranks: _sorted(x, ranks),
    "fft": lambda like, x, inverse: _transformed(x, like, inverse, real=False),
    "rfft": lambda like, x: _transformed(x, like, inverse=False, real=True),
    "irfft": lambda like, x, count: _transformed(x, like, inverse=True, real=True),
}


class Routines(LateExpander):
    def node(self, node: Node) -> Sequence[Value]:
        if (routine := _ROUTINES.get(node.op.name)) is not None:
            like = Value(node.output.dtype, self.shape(node.output.shape))
            if (made := routine(like, *map(self, node.inputs), **self.params(node))) is not None:
                return [made]
        return super().node(node)
