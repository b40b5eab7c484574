"""The matrix exponential, by scaling and squaring.

Scaling a stiff matrix leaves its slow rates so small that adding them to 1 would lose them. So the
squaring holds each element of the diagonal less 1 as well, for as long as it is near 1.
"""

from __future__ import annotations

import math
from typing import Any

from treadle.graph import formula as f
from treadle.graph import ops, sizes
from treadle.graph.dtypes import INT64
from treadle.graph.formula import Term
from treadle.graph.sizes import Size
from treadle.library.linalg import primitives as p
from treadle.library.linalg.arguments import Precision
from treadle.library.linalg.matrices import branch, diagonal, identity, triangle, with_diagonal
from treadle.library.registry import compiled
from treadle.transforms.custom import stop_gradient
from treadle.transforms.partials import with_slopes_of

# Up to this norm the Padé approximant of degree 7 and its derivative have double precision
# (Al-Mohy and Higham, 2009). Its denominator then needs no pivoting, which would mix scales.
_PADE_REACH = 0.78
_PADE = [math.comb(7, k) / math.perm(14, k) for k in range(8)]


def _halved(x: Term, times: Term) -> Term:
    return x * Term(ops.exp2((-times).cast(x.real.dtype).value)).cast(x.dtype)


def _less_identity(a: Term) -> Term:
    """`expm(a) - I`, for a small `a`."""
    powers = [identity(a), a @ a]
    powers.append(powers[1] @ powers[1])
    powers.append(powers[1] @ powers[2])
    even, odd = (
        sum((c * x for c, x in zip(_PADE[k + 2 :: 2], powers[1:])), _PADE[k] * powers[0])
        for k in (0, 1)
    )
    odd = a @ odd
    return p.solve(even - odd, 2 * odd, checked=False)[0]


@compiled
def expm(A: Any) -> Any:
    """The exponential of each matrix."""
    types = Precision(A)
    a = types.square(A)
    # The norm is found in units of 2**32, so that it cannot overflow.
    size = (abs(a) * 2.0**-32).reduce("add", -2, keep=True).reduce("maximum", -1, keep=True)
    halvings = Term(ops.ceil(ops.log2((size / _PADE_REACH).value))) + 32
    halvings = f.where(f.is_finite(halvings) & (halvings > 0), halvings, 0).cast(INT64)
    below, above = (
        triangle(a, lower, strict=True).ne(0).reduce("bit_or", -2, -1, keep=True)
        for lower in (True, False)
    )
    rates = diagonal(Term(stop_gradient(a.value))).new_axis(-1)

    def known(own: Term, left: Term) -> Term:
        """The diagonal, as a column. A triangular matrix has it exactly."""
        return with_slopes_of(f.where(below & above, own, f.exp(_halved(rates, left))), own)

    def square(index: Size, rest: Term, own: Term, less_one: Term) -> list[Term]:
        twice = rest @ rest
        round_trips, left = diagonal(twice).new_axis(-1), halvings - f.size_term(index) - 1
        small = less_one * (less_one + 2) + round_trips
        large = own * own + round_trips
        is_near = abs(small) < 0.5
        new = (
            with_diagonal(twice + rest * (own + own.mT), 0),
            known(f.where(is_near, small + 1, large), f.maximum(left, 0)),
            f.where(is_near, small, large - 1),
        )
        return [f.where(left >= 0, x, old) for x, old in zip(new, (rest, own, less_one))]

    first = _less_identity(_halved(a, halvings))
    less_one = diagonal(first).new_axis(-1)
    state = [with_diagonal(first, 0), known(less_one + 1, halvings), less_one]
    most = ops.as_size(ops.reduce(halvings.value, "maximum"))
    rest, own, _ = f.iterate(sizes.positive(most), state, square)
    # An empty triangle stays empty, even where an overflow has multiplied its zeros.
    filled = f.where(f.iota(a.shape, -2) > f.iota(a.shape, -1), below, above)
    found = with_diagonal(f.where(f.is_nan(rest) & ~filled, 0, rest), own)

    def plainly() -> list[Term]:
        """Holding the diagonal apart leaves zeros, which make NaN of an overflow."""

        def squared(index: Size, x: Term) -> list[Term]:
            return [f.where(halvings > f.size_term(index), x @ x, x)]

        (plain,) = f.iterate(sizes.positive(most), [first + identity(a)], squared)
        return [f.where(f.is_nan(found), plain, found)]

    (mended,) = branch(~f.is_nan(found), lambda: [found], plainly)
    return types.give(with_slopes_of(mended, found))
