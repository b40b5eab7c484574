"""Solving linear systems, inverses and determinants."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np
from numpy.linalg import _linalg

from treadle.errors import located
from treadle.graph import formula as f
from treadle.graph import ops, sizes
from treadle.graph.dtypes import INT32, INT64
from treadle.graph.formula import Term
from treadle.graph.sizes import Size
from treadle.library.linalg import primitives as p
from treadle.library.linalg.arguments import Precision
from treadle.library.linalg.matrices import demand, diagonal, identity
from treadle.library.linalg.matrices import hermitian as from_lower
from treadle.library.registry import compiled, implements
from treadle.tracing.dispatch import FUNCTIONS
from treadle.tracing.operands import lift, size_of, value_of
from treadle.tracing.tracer import python_int, wrap


@implements(np.linalg.solve)
def solve(a: Any, b: Any) -> Any:
    types = Precision(a, b)
    return types.solution(p.solve(*types.system(types.square(a), b), checked=True)[0], b)


@implements(np.linalg.inv)
def inv(a: Any) -> Any:
    types = Precision(a)
    return types.give(p.inverse(types.square(a), checked=True))


@implements(np.linalg.det)
def det(a: Any) -> Any:
    types = Precision(a)
    return types.give(p.det(types.square(a))[0])


@implements(np.linalg.slogdet)
def slogdet(a: Any) -> Any:
    types = Precision(a)
    return _linalg.SlogdetResult(*map(types.give, p.slogdet(types.square(a))))


def transposed(a: Term, trans: Any) -> tuple[Term, bool]:
    """The matrix that SciPy's `trans` argument means, and whether it has been flipped."""
    trans = trans if isinstance(trans, str) else operator.index(trans)
    if trans not in (0, 1, 2, "N", "T", "C"):
        raise ValueError(located(f'trans must be 0, 1, 2, "N", "T" or "C", not {trans!r}'))
    return (a, False) if trans in (0, "N") else (a.mT if trans in (1, "T") else a.mH, True)


@compiled
def solve_triangular(
    a: Any, b: Any, trans: Any = 0, lower: bool = False, unit_diagonal: bool = False
) -> Any:
    """Solve `a @ x = b`, reading only the upper triangle of `a`, or the `lower` one.

    `trans` is "T" (or 1) to solve with its transpose, and "C" (or 2) with its adjoint.
    """
    types = Precision(a, b, double=False)
    matrix, flipped = transposed(types.square(a), trans)
    if not unit_diagonal:
        demand(diagonal(matrix).ne(0), "Singular matrix: its diagonal holds a zero")
    options = {"lower": bool(lower) != flipped, "unit": bool(unit_diagonal)}
    return types.solution(p.solve_triangular(*types.system(matrix, b), **options)[0], b)


def solve_factored(factor: Term, sides: Term) -> Term:
    """Solve with the matrix whose lower Cholesky factor is given."""
    (half,) = p.solve_triangular(factor, sides, lower=True, unit=False)
    return p.solve_triangular(factor.mH, half, lower=False, unit=False)[0]


@compiled
def cho_solve(c_and_lower: tuple[Any, bool], b: Any) -> Any:
    """Solve `a @ x = b`, given a Cholesky factor of `a` and whether it is the lower one."""
    if not isinstance(c_and_lower, tuple | list) or len(c_and_lower) != 2:
        raise TypeError(located("cho_solve takes a pair first, such as (cholesky(a), True)"))
    c, lower = c_and_lower
    types = Precision(c, b, double=False)
    factor = types.square(c) if lower else types.square(c).mH
    return types.solution(solve_factored(*types.system(factor, b)), b)


def default_tolerance(a: Term, types: Precision) -> Any:
    """How far below the largest a singular value must be to count as zero."""
    return python_int(sizes.maximum(*a.shape[-2:])) * types.epsilon


@implements(np.linalg.pinv)
def pinv(a: Any, rcond: Any = None, hermitian: bool = False, *, rtol: Any = 1e-15) -> Any:
    types = Precision(a)
    matrix = from_lower(types.square(a)) if hermitian else types.matrix(a)
    rtol = (
        rcond if rcond is not None else default_tolerance(matrix, types) if rtol is None else rtol
    )
    return types.give(p.pinv(matrix, types.real(rtol, matrix), types.real(0, matrix))[0])


def least_squares(types: Precision, a: Any, b: Any, rcond: Any) -> tuple[Any, Any, Any, Any]:
    matrix, sides = types.system(types.matrix(a), b)
    cutoff = types.real(rcond, matrix)
    cutoff = f.where(cutoff < 0, float(np.finfo(types.working).eps) / 2, cutoff)
    # A system that is all but subnormal is scaled up, or its pseudo-inverse would overflow.
    limits, peak = np.finfo(types.working), abs(matrix).reduce("maximum", -2, -1, keep=True)
    is_tiny = (peak > 0) & (peak < float(limits.tiny / limits.eps))
    scale = f.where(is_tiny, float(limits.eps) ** -2, peak.like(1))
    scaled, targets = (y * scale.cast(y.dtype) for y in (matrix, sides))
    inverse, s, rank = p.pinv(scaled, cutoff, cutoff.like(0))
    x, s = inverse @ targets, s / scale.pick(-1, 0)
    x = x + inverse @ (targets - scaled @ x)  # Wins back what forming the inverse has rounded away.
    misses = sides - matrix @ x
    residuals = (misses * misses.conj()).real.reduce("add", -2)
    if matrix.rank == 2:
        m, n = map(f.size_term, matrix.shape)
        given = ops.as_size((rank.eq(n) & (m > n)).cast(INT64).value)
        columns = sides.shape[1]
        residuals = residuals.narrow(0, 0, sizes.positive(sizes.minimum(given * columns, columns)))
    return types.solution(x, b), types.give(residuals), types.give(rank.cast(INT32)), types.give(s)


@compiled
def lstsq(a: Any, b: Any, rcond: Any = None) -> tuple[Any, Any, Any, Any]:
    """The best `x` for `a @ x = b`, the squared residuals, and `a`'s rank and singular values.

    For one matrix the residuals are empty, as in NumPy, unless it is tall and of full rank. For a
    stack they are always given.
    """
    types = Precision(a, b)
    if rcond is None:  # Unlike `pinv`'s, NumPy's default is in double precision for any dtype.
        rcond = default_tolerance(types.matrix(a), Precision(1.0))
    return least_squares(types, a, b, rcond)


FUNCTIONS[np.linalg.lstsq] = lstsq


@implements(np.linalg.matrix_power)
def matrix_power(a: Any, n: Any) -> Any:
    types, exponent = Precision(a), size_of(n)
    types.working = lift(a).dtype
    base = types.square(a)
    if isinstance(exponent, int):
        return _fixed_power(lift(a) if exponent >= 0 else inv(a), abs(exponent))
    count = f.size_term(exponent)
    if types.result == base.dtype and not sizes.at_least(exponent, 0):
        choices = [lambda: [base.value], lambda: [value_of(inv(wrap(base.value)))]]
        base = Term(ops.cond((count < 0).value, choices)[0])
    elif not sizes.at_least(exponent, 0) and wrap((count < 0).value):
        base = Term(value_of(inv(a)))  # The sign decides the dtype, so it must be known by now.

    def step(bit: Size, result: Term, square: Term) -> list[Term]:
        def times(x: Term, y: Term) -> Term:
            return Term(value_of(np.matmul(wrap(x.value), wrap(y.value))))

        wanted = ((abs(count) >> f.size_term(bit)) & 1).eq(1)
        return [f.where(wanted, times(result, square), result), times(square, square)]

    bits = ((abs(count) >> f.iota([63])) > 0).cast(INT64).reduce("add", 0)
    return wrap(f.iterate(ops.as_size(bits.value), [identity(base), base], step)[0].value)


def _fixed_power(a: Any, n: int) -> Any:
    if n == 0:
        return wrap(identity(Term(a.value)).value)
    if n == 1:
        return a
    half = _fixed_power(a, n // 2)
    return half @ half @ a if n % 2 else half @ half


@implements(np.linalg.tensorsolve)
def tensorsolve(a: Any, b: Any, axes: Any = None) -> Any:
    a, b = lift(a), lift(b)
    if axes is not None:
        a = a.transpose([k for k in range(a.ndim) if k not in axes] + list(axes))
    unknowns = a.shape[b.ndim :]
    return solve(a.reshape(b.size, math.prod(unknowns)), b.reshape(-1)).reshape(unknowns)


@implements(np.linalg.tensorinv)
def tensorinv(a: Any, ind: int = 2) -> Any:
    a, ind = lift(a), operator.index(ind)
    if ind <= 0:
        raise ValueError(located(f"ind must be positive, but is {ind}"))
    first, last = a.shape[:ind], a.shape[ind:]
    return inv(a.reshape(math.prod(first), math.prod(last))).reshape(last + first)
