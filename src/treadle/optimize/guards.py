"""Falling back on the written order where regrouped products have left the range of floats.

Regrouping keeps a product's error bound as long as nothing on the way overflows or underflows. An
overflow always reaches the product's result. An underflow does no harm to an element that is still
a normal number, and is impossible unless the smallest elements of two operands would meet in one.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from treadle.graph import ops
from treadle.graph.ir import Block, Primitive, Value
from treadle.graph.rewrite import Rewriter


def may_underflow(factors: Sequence[Value]) -> bool:
    """Whether multiplying the constants among these while compiling could."""
    constants = [data for x in factors if (data := ops.unview(x)[0].data) is not None]
    if len(constants) < 2 or constants[0].dtype.kind not in "fc":
        return False
    least = [float(np.abs(x).min(initial=1, where=x != 0)) for x in constants]
    return not np.prod(least) >= np.finfo(constants[0].dtype).tiny


def _least(x: Value) -> Value:
    """The smallest magnitude but zero."""
    size = ops.absolute(x)
    return ops.reduce(ops.select(ops.eq(size, 0), np.inf, size), "minimum")


def _has_not_underflowed(product: Value, a: Value, b: Value) -> Value:
    tiny = float(np.finfo(product.dtype).tiny)

    def cannot() -> list[Value]:  # Exact zeros are common, and must not cost the whole gain.
        return [ops.le(tiny, ops.mul(_least(a), _least(b)))]

    is_normal = ops.reduce(ops.le(tiny, ops.absolute(product)), "bit_and")
    return ops.cond(is_normal, [cannot, lambda: [ops.constant(True)]])[0]


def _expand(value: Value, *tested: Value, results: int, written: Block) -> list[Value]:
    tests = [ops.reduce(ops.lt(ops.absolute(x), np.inf), "bit_and") for x in tested[:results]]
    tests += [_has_not_underflowed(*tested[k : k + 3]) for k in range(results, len(tested), 3)]
    in_range = functools.reduce(ops.bit_and, tests, ops.constant(True))
    return ops.cond(in_range, [lambda: Rewriter().inline(written), lambda: [value]])


# Its first operand if all is in range, and else what the block `written` gives. The next `results`
# operands must be finite. The rest are triples: a product that feeds another, and its operands.
IF_IN_RANGE = Primitive(
    "if_in_range", lambda value, *tested, **_: Value(value.dtype, value.shape), expand=_expand
)
