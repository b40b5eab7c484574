"""Transformations as composite nodes, so that they are carried out once the sizes are final.

By then it is known which arrays are small and which sizes are equal, and the composites inside
can choose their methods.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from treadle.graph import ops
from treadle.graph.ir import Block, Primitive, Value
from treadle.graph.sizes import Size
from treadle.transforms import batching, forward, lengths  # noqa: F401 (it registers rules)
from treadle.transforms.custom import alike
from treadle.transforms.editing import defined_in, mentions
from treadle.transforms.reverse import Pullback


def _gradient(*primals: Value, body: Block) -> list[Value]:
    pullback = Pullback(body, primals, range(len(primals)), 1, is_loss=True)
    return pullback.results + pullback([ops.constant(1, body.results[0].dtype)])


# The body's results, then the gradient of the first by each operand.
GRADIENT = Primitive(
    "gradient",
    lambda *primals, body: [alike(x) for x in (*body.results, *primals)],
    expand=_gradient,
)


def _jvp(*operands: Value, body: Block, count: int) -> list[Value]:
    n = len(body.inputs)
    results, tangents = forward.jvp(body, operands[:n], operands[n:], count)
    return results + tangents


# From the body's arguments and their tangents to its results and those of the first `count`.
JVP = Primitive(
    "jvp",
    lambda *operands, body, count: [alike(x) for x in body.results + body.results[:count]],
    expand=_jvp,
)

# The body's results for each of `size` rows of the operands.
VMAP = Primitive(
    "vmap",
    lambda *operands, body, size: [Value(x.dtype, (size, *x.shape)) for x in body.results],
    expand=lambda *operands, body, size: batching.batch(body, operands, range(len(operands)), size),
)


def has_own_sizes(body: Block) -> bool:
    """Whether the sizes of a block's results are found only as it runs."""
    return mentions((n for x in body.results for n in x.shape), defined_in(body))


def apply(op: Primitive, operands: Sequence[Value], body: Block, **params: Size) -> list[Value]:
    """Emit a transformation of `body`: at once, if its shapes cannot be told beforehand."""
    if not has_own_sizes(body):
        return ops.emit(op, *operands, body=body, **params)
    expand: Any = op.expand
    return list(expand(*operands, body=body, **params))
