"""Small matrices of fixed size, as straight-line code with no branch.

Each element is a term with the shape of the batch. So one matrix stays in registers, and a batch
of them is one elementwise kernel, with a matrix in each vector lane.

This code rounds differently from LAPACK. That matters where rounding decides an outcome, such as
whether a pivot is zero. So each factorisation also says whether it is *sure*: that the matrix is
far from any such case, and that nothing left the range of its dtype.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import numpy as np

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


def _magnitude(x: Term) -> Term:
    return abs(x.real) + abs(x.imag) if x.is_complex else abs(x)


def _survives_rounding(shrinkages: Iterable[Term]) -> Term:
    """Whether no pivot can be mere rounding, given how far each falls short of its column.

    The shortfalls multiply, since the error in one pivot spreads to those after it. A pivot that
    is zero, infinite or too small to invert makes the product infinite or NaN.
    """
    product = functools.reduce(operator.mul, shrinkages)
    return product < 1 / (256 * float(np.finfo(product.dtype).eps))


def _pivot(rows: Rows, k: int) -> Term:
    """Swap row `k` with the first row below it that is largest in column `k`. Returns its index."""
    magnitudes = [_magnitude(row[k]) for row in rows]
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


def _over(row: Sequence[Term], divisor: Term, any_divisor: bool) -> list[Term]:
    """By one reciprocal. With `any_divisor` a subnormal one is first scaled up, as the row is."""
    if any_divisor:
        size, limits = _magnitude(divisor), np.finfo(divisor.dtype)
        scale = f.where(size < float(limits.tiny), 1 / float(limits.eps), size.like(1))
        row, divisor = [_scaled(x, _for(x, scale)) for x in row], _scaled(divisor, scale)
    return [x * _for(x, 1 / divisor) for x in row]


def _scaled(x: Term, by: Term) -> Term:
    return f.make_complex(x.real * by, x.imag * by) if x.is_complex else x * by


def _substitute(a: Rows, sides: Rows, lower: bool, unit: bool, any_divisor: bool) -> Rows:
    order = range(len(a)) if lower else range(len(a))[::-1]
    for done, i in enumerate(order):
        for j in order[:done]:
            sides[i] = _less(sides[i], a[i][j], sides[j])
        if not unit:
            sides[i] = _over(sides[i], a[i][i], any_divisor)
    return sides


def _factor(rows: Rows, count: int) -> tuple[list[Term], Term]:
    """Eliminate `count` columns in place. Returns the pivots' rows, and whether it is sure."""
    pivots, shrinkages = [], []
    for k in range(count):
        pivots.append(_pivot(rows, k))
        inverse = 1 / rows[k][k]  # Substitution finds this same quotient already made.
        _eliminate(rows, k, inverse)
        column = functools.reduce(operator.add, (_magnitude(row[k]) for row in rows[: k + 1]))
        shrinkages.append(column * _magnitude(inverse))
    return pivots, _survives_rounding(shrinkages)


def lu(a: Term) -> list[Term]:
    """Both factors, the pivots, and whether it is sure."""
    rows = _elements(a)
    pivots, sure = _factor(rows, min(len(rows), len(rows[0])))
    # A multiplier of about 1 means that rounding may have chosen between two rows.
    tie = 1 - float(np.finfo(a.dtype).eps) ** 0.5
    for k in range(1, len(pivots)):
        for row in rows[k + 1 :]:
            sure = sure & (abs(row[k]) < tie)
    return [_matrix(rows), f.stack(pivots, -1), sure]


def determinant_factors(a: Term) -> tuple[list[Term], Term]:
    """The pivots, each negated if it took a swap, and whether it is sure."""
    rows = _elements(a)
    pivots, sure = _factor(rows, len(rows))
    return [f.where(pivot.eq(k), rows[k][k], -rows[k][k]) for k, pivot in enumerate(pivots)], sure


def solve(a: Term, b: Term) -> list[Term]:
    """The solution, and whether it is sure."""
    rows = _elements(a)
    count = len(rows)
    sides = _Sides(b, count)
    rows = [row + side for row, side in zip(rows, sides.rows)]
    _, sure = _factor(rows, count)
    solved = _substitute(rows, [row[count:] for row in rows], False, unit=False, any_divisor=False)
    return [sides.joined(solved), sure]


def solve_triangular(a: Term, b: Term, lower: bool, unit: bool) -> Term:
    rows = _elements(a)
    sides = _Sides(b, len(rows))
    return sides.joined(_substitute(rows, sides.rows, lower, unit, any_divisor=True))


def cholesky(a: Term) -> list[Term]:
    """The factor, and whether it is sure, and so that the matrix is positive definite."""
    rows, shrinkages = _elements(a), []
    given = [row[k].real for k, row in enumerate(rows)]
    for k, row in enumerate(rows):
        root = f.sqrt(row[k].real)
        shrinkages.append(given[k] * ((1 / root) * (1 / root)))
        row[k:] = [root.cast(a.dtype), *(x.like(0) for x in row[k + 1 :])]
        for i in range(k + 1, len(rows)):
            rows[i][k] = rows[i][k] * (1 / root).cast(a.dtype)
            for j in range(k + 1, i + 1):
                rows[i][j] = rows[i][j] - rows[i][k] * rows[j][k].conj()
    return [_matrix(rows), _survives_rounding(shrinkages)]


def cofactors(a: Term) -> Term:
    """For a matrix of at most three rows."""
    m = _elements(a)
    if len(m) < 3:
        return a.like(1) if len(m) == 1 else _matrix([[m[1][1], -m[1][0]], [-m[0][1], m[0][0]]])
    return crossed(a, a)


def crossed(a: Term, b: Term) -> Term:
    """For matrices of three rows, the cross product of the next row of `a` and the last of `b`."""
    m, n, others = _elements(a), _elements(b), [(1, 2), (2, 0), (0, 1)]
    return _matrix([[m[i][p] * n[j][q] - m[i][q] * n[j][p] for p, q in others] for i, j in others])
