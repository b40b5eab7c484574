"""The primitives that mean nothing to a result, and something to its derivative."""

from __future__ import annotations

from treadle.graph import ops
from treadle.graph.dtypes import is_inexact
from treadle.graph.ir import Block, Primitive, Value
from treadle.graph.rewrite import Rewriter


def alike(x: Value) -> Value:
    """A new value of the same type."""
    return Value(x.dtype, x.shape)


STOP_GRADIENT = Primitive(
    "stop_gradient",
    alike,
    simplify=lambda x: None if is_inexact(x.dtype) and x.data is None else x,
    expand=lambda x: x,
    elementwise=True,
)


def stop_gradient(x: Value) -> Value:
    """`x`, with a derivative of zero."""
    return ops.emit(STOP_GRADIENT, x)[0]


# A call of `primal`. A derivative calls `rule` instead, which ends in a `WITH_PULLBACK` node.
CUSTOM_VJP = Primitive(
    "custom_vjp",
    lambda *inputs, primal, rule: [alike(x) for x in primal.results],
    expand=lambda *inputs, primal, rule: Rewriter().inline(primal, inputs),
)


def _attached(*operands: Value, pullback: Block) -> list[Value]:
    return list(operands[len(pullback.results) :])


# The operands are (*arguments, *results), and the outputs are the results. `pullback` takes their
# cotangents and gives those of the arguments; its residuals are the values that it captures.
WITH_PULLBACK = Primitive(
    "with_pullback",
    lambda *operands, pullback: [alike(x) for x in _attached(*operands, pullback=pullback)],
    expand=_attached,
)

# Floats that the user's `view` made of bits. It is the identity, but no derivative can follow them.
FROM_BITS = Primitive("from_bits", alike, expand=lambda x: x, elementwise=True)

# A slice that was read from a buffer. It is the identity, but views do not look through it, so
# the reverse pass asks for the slice and never for the buffer.
READ = Primitive("read", alike, expand=lambda x: x)
