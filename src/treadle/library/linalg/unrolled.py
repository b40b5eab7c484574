"""Small matrices of fixed size, as straight-line code with no branch.

Each element is a term with the shape of the batch. So one matrix stays in registers, and a batch
of them is one elementwise kernel, with a matrix in each vector lane.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from treadle.graph import formula as f
from treadle.graph import sizes
from treadle.graph.dtypes import BOOL, INT64
from treadle.graph.formula import Term

Rows: TypeAlias = list[list[Term]]


def is_small(a: Term) -> bool:
    """Whether to unroll. Past these sizes the code grows faster than LAPACK's overhead shrinks."""
    shape = sizes.static(a.shape[-2:])
    return shape is not None and 0 < min(shape) <= max(shape) <= (3 if a.is_complex else 6)


def _elements(a: Term) -> Rows:
    rows, columns = sizes.static(a.shape[-2:]) or ()
    return [[a.pick(-2, i).pick(-1, j) for j in range(columns)] for i in range(rows)]


def _matrix(rows: Rows) -> Term:
    return f.stack([f.stack(row, -1) for row in rows], -2)


class _Sides:
    """The right-hand sides of a system. Whole rows of them are vectors, unless the batch is."""

    def __init__(self, b: Term, count: int) -> None:
        columns = b.shape[-1]
        self.split = isinstance(columns, int) and 0 < columns <= (8 if b.rank > 2 else 1)
        self.rows = _elements(b) if self.split else [[b.pick(-2, i)] for i in range(count)]

    def joined(self, rows: Rows) -> Term:
        return _matrix(rows) if self.split else f.stack([row for (row,) in rows], -2)


def _for(x: Term, element: Term) -> Term:
    """An element of the matrix, ready to combine with `x`, which may be a whole row."""
    return element.new_axis(-1) if x.rank > element.rank else element


def _less(row: Sequence[Term], factor: Term, other: Sequence[Term]) -> list[Term]:
    return [x - _for(x, factor) * y for x, y in zip(row, other)]


def _chosen(test: Term, row: Sequence[Term], other: Sequence[Term]) -> list[Term]:
    return [f.where(_for(x, test), x, y) for x, y in zip(row, other)]


def _pivot(rows: Rows, k: int) -> Term:
    """Swap row `k` with the first row below it that is largest in column `k`. Returns its index."""
    magnitudes = [
        abs(x.real) + abs(x.imag) if x.is_complex else abs(x) for x in (r[k] for r in rows)
    ]
    old, best, leads = rows[k], magnitudes[k], {}
    index = f.number(k, INT64).broadcast(*best.shape)
    for i in range(k + 1, len(rows)):
        leads[i] = magnitudes[i] > best
        best, index = f.where(leads[i], magnitudes[i], best), f.where(leads[i], i, index)
        rows[k] = _chosen(leads[i], rows[i], rows[k])
    overtaken = f.number(False, BOOL)
    for i, lead in reversed(leads.items()):
        rows[i] = _chosen(lead & ~overtaken, old, rows[i])
        overtaken = overtaken | lead
    return index


def _eliminate(rows: Rows, k: int, inverse: Term) -> None:
    """Clear column `k` below the pivot, leaving the multipliers there."""
    for row in rows[k + 1 :]:
        row[k] = row[k] * inverse
        row[k + 1 :] = _less(row[k + 1 :], row[k], rows[k][k + 1 :])


def _substitute(a: Rows, sides: Rows, lower: bool, unit: bool) -> Rows:
    order = range(len(a)) if lower else range(len(a))[::-1]
    for done, i in enumerate(order):
        for j in order[:done]:
            sides[i] = _less(sides[i], a[i][j], sides[j])
        if not unit:
            sides[i] = [x * _for(x, 1 / a[i][i]) for x in sides[i]]
    return sides


def _factored(a: Term) -> tuple[Rows, list[Term]]:
    rows, pivots = _elements(a), []
    for k in range(min(len(rows), len(rows[0]))):
        pivots.append(_pivot(rows, k))
        _eliminate(rows, k, 1 / f.where(rows[k][k].eq(0), 1, rows[k][k]))
    return rows, pivots


def lu(a: Term) -> tuple[Term, Term]:
    rows, pivots = _factored(a)
    return _matrix(rows), f.stack(pivots, -1)


def determinant_factors(a: Term) -> list[Term]:
    """The pivots, each negated if it took a swap."""
    rows, pivots = _factored(a)
    return [f.where(pivot.eq(k), rows[k][k], -rows[k][k]) for k, pivot in enumerate(pivots)]


def solve(a: Term, b: Term) -> tuple[Term, Term]:
    """The solution, and whether there is one."""
    rows = _elements(a)
    count, solvable = len(rows), f.number(True, BOOL)
    sides = _Sides(b, count)
    rows = [row + side for row, side in zip(rows, sides.rows)]
    for k in range(count):
        _pivot(rows, k)
        solvable = solvable & rows[k][k].ne(0)
        _eliminate(rows, k, 1 / rows[k][k])  # Substitution finds this same quotient already made.
    solved = _substitute(rows, [row[count:] for row in rows], lower=False, unit=False)
    return sides.joined(solved), solvable


def solve_triangular(a: Term, b: Term, lower: bool, unit: bool) -> Term:
    rows = _elements(a)
    sides = _Sides(b, len(rows))
    return sides.joined(_substitute(rows, sides.rows, lower, unit))


def cholesky(a: Term) -> tuple[Term, Term]:
    """The factor, and whether the matrix is positive definite."""
    rows, definite = _elements(a), f.number(True, BOOL)
    for k, row in enumerate(rows):
        square = row[k].real
        definite = definite & ~(square <= 0)
        row[k:] = [f.sqrt(square).cast(a.dtype), *(x.like(0) for x in row[k + 1 :])]
        for i in range(k + 1, len(rows)):
            rows[i][k] = rows[i][k] * (1 / f.sqrt(square)).cast(a.dtype)
            for j in range(k + 1, i + 1):
                rows[i][j] = rows[i][j] - rows[i][k] * rows[j][k].conj()
    return _matrix(rows), definite


def cofactors(a: Term) -> Term:
    """For a matrix of at most three rows."""
    m = _elements(a)
    if len(m) < 3:
        return a.like(1) if len(m) == 1 else _matrix([[m[1][1], -m[1][0]], [-m[0][1], m[0][0]]])
    others = [(1, 2), (2, 0), (0, 1)]
    return _matrix([[m[i][p] * m[j][q] - m[i][q] * m[j][p] for p, q in others] for i, j in others])
