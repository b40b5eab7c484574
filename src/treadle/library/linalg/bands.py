"""Solving with a band matrix, as composites.

A band is stored as LAPACK stores it: `band[above + i - j, j]` is element `(i, j)`, where `above`
counts the diagonals above the main one. Its two corners are outside the matrix, and are not read.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from treadle.graph import formula as f
from treadle.graph import ops, sizes
from treadle.graph.dtypes import INT64, real_of
from treadle.graph.formula import Term
from treadle.graph.ir import Effect, Value
from treadle.graph.sizes import Size
from treadle.library.linalg import lapack
from treadle.library.linalg.matrices import each
from treadle.library.linalg.primitives import Composite
from treadle.transforms.rules import Tangents, batches_leading_axes, jvp_rule, vjp_rule

_TRIDIAGONAL = ("gtsv", "ptsv")


def places(band: Term, offset: Size) -> tuple[Term, Term]:
    """For each `(d, j)` of a band: `j + d - offset`, brought into range, and whether it was."""
    shape = band.shape[-2:]
    place = f.iota(shape, 1) + f.iota(shape, 0) - f.size_term(offset)
    inside = (place >= 0) & (place < f.size_term(shape[1]))
    return f.where(inside, place, 0), inside


def transposed(band: Term, above: Size) -> Term:
    """The band of the transposed matrix."""
    width = band.shape[-2]
    place, inside = places(band, width - 1 - above)
    return f.where(inside, f.take(band.narrow(-2, width - 1, width, -1), place, -1), 0)


def _shifted(x: Term, band: Term, offset: Size) -> Term:
    """`x[j + d - offset]` for each `(d, j)` of a band, or zero. Its columns are the last axis."""
    place, inside = places(band, offset)
    spread = x.new_axis(-3).broadcast(*band.shape, x.shape[-1])
    return f.where(inside.new_axis(-1), f.take(spread, place.new_axis(-1), -2), 0)


def _run(band: Term, b: Term, routine: str, above: Size) -> list[Term]:
    width = f.size_term(band.shape[0])
    fits = (f.size_term(above) >= 0) & (f.size_term(above) < width)
    if routine in _TRIDIAGONAL:
        fits = f.size_term(above).eq(1) & width.eq(3)
    above += ops.check(fits.value, ops.Failure(ValueError, "the band has the wrong width"))
    return lapack.BAND_SOLVERS[routine](band, b, above)


def _solve_types(band: Value, b: Value, **_: Any) -> list[Value]:
    return [Value(b.dtype, b.shape), Value(INT64, b.shape[:-2])]


def _solve(band: Value, b: Value, *, routine: str, above: Size) -> list[Value]:
    found = each(lambda x, y: _run(x, y, routine, above)[:2], Term(band), Term(b))
    return [x.value for x in found]


# The solution and LAPACK's `info`. "pbsv" reads the upper half of the band, and "ptsv" the lower.
solve = Composite("band_solve", _solve_types, expand=_solve, effect=Effect.MAY_FAIL)


def _factor_types(band: Value, *, routine: str, above: Size) -> list[Value]:
    *stack, width, n = band.shape
    short = (*stack, sizes.positive(n - 1))
    if routine == "gbsv":
        packed = (*stack, width + sizes.positive(width - 1 - above), n)
        return [Value(band.dtype, packed), Value(INT64, (*stack, n))]
    if routine == "pbsv":
        return [Value(band.dtype, (*stack, sizes.positive(above) + 1, n))]
    if routine == "ptsv":
        return [Value(real_of(band.dtype), (*stack, n)), Value(band.dtype, short)]
    return [Value(band.dtype, shape) for shape in (short, (*stack, n), short)]


def _factors(band: Value, *, routine: str, above: Size) -> list[Value]:
    def one(x: Term) -> list[Term]:
        return _run(x, Term(ops.full((x.shape[1], 1), 0, x.dtype)), routine, above)[2:]

    return [x.value for x in each(one, Term(band))]


# What the routine leaves in place of the matrix. Few callers look, and it has no derivative.
factors = Composite("band_factors", _factor_types, expand=_factors, effect=Effect.MAY_FAIL)
batches_leading_axes(solve, factors)


@jvp_rule(solve)
def _forward(
    inputs: Sequence[Value], outputs: Sequence[Value], ts: Tangents, *, routine: str, above: Size
) -> Tangents:
    band, x = Term(inputs[0]), Term(outputs[0])
    change = x.like(0) if ts[1] is None else Term(ts[1])
    if ts[0] is not None:
        rows = transposed(Term(ts[0]), above).new_axis(-1)
        change = change - (rows * _shifted(x, band, band.shape[-2] - 1 - above)).reduce("add", -3)
    return [solve(band, change, routine=routine, above=above)[0].value, None]


@vjp_rule(solve)
def _backward(
    inputs: Sequence[Value], outputs: Sequence[Value], cts: Tangents, *, routine: str, above: Size
) -> Tangents:
    assert cts[0] is not None
    band, x = Term(inputs[0]), Term(outputs[0])
    lower = band.shape[-2] - 1 - above
    by_b = solve(transposed(band, above), Term(cts[0]), routine=routine, above=lower)[0]
    return [(-(_shifted(by_b, band, above) * x.new_axis(-3)).reduce("add", -1)).value, by_b.value]
