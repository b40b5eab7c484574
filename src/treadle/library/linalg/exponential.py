"""The matrix exponential, by scaling and squaring."""

from __future__ import annotations

import math
from typing import Any

from treadle.graph import formula as f
from treadle.graph import ops, sizes
from treadle.graph.dtypes import INT64
from treadle.graph.formula import Term
from treadle.library.linalg import matrices
from treadle.library.linalg import primitives as p
from treadle.library.linalg.arguments import Precision
from treadle.library.registry import compiled

# The Padé approximant of degree 13 is accurate to double precision up to this norm (Higham, 2005).
_PADE_REACH = 5.37
_PADE = [math.comb(13, k) / math.perm(26, k) for k in range(14)]


@compiled
def expm(A: Any) -> Any:
    """The exponential of each matrix."""
    types = Precision(A)
    a = types.square(A)
    size = abs(a).reduce("add", -2, keep=True).reduce("maximum", -1, keep=True)
    halvings = f.where(f.is_finite(size) & (size > _PADE_REACH), size / _PADE_REACH, 1)
    halvings = Term(ops.ceil(ops.log2(halvings.value))).cast(INT64)
    a = a * Term(ops.exp2(ops.cast((-halvings).value, dtype=size.dtype))).cast(a.dtype)
    powers = [matrices.identity(a), a @ a]
    powers.append(powers[1] @ powers[1])
    powers.append(powers[1] @ powers[2])

    def series(c: list[float]) -> Term:
        """The sum of `c[k] * a ** (2 * k)`."""
        high = c[4] * powers[1] + c[5] * powers[2] + c[6] * powers[3]
        return sum((x * y for x, y in zip(c, powers)), powers[3] @ high)

    even, odd = series(_PADE[::2]), a @ series(_PADE[1::2])
    most = ops.as_size(ops.reduce(halvings.value, "maximum"))
    (result,) = f.iterate(
        sizes.positive(most),
        p.solve(even - odd, even + odd, checked=False),
        lambda index, x: [f.where(f.size_term(index) < halvings, x @ x, x)],
    )
    return types.give(result)
