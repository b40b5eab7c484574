"""The factorisations and solvers, as composites over stacks of matrices.

Operands have one dtype, which LAPACK has, and equal leading axes. Calling one emits it.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from treadle.graph import formula as f
from treadle.graph import ops, sizes
from treadle.graph.dtypes import COMPLEX128, FLOAT64, INT64, DType, real_of
from treadle.graph.formula import Term
from treadle.graph.ir import Effect, Primitive, Value
from treadle.graph.sizes import Shape, Size
from treadle.graph.window import Window
from treadle.library.linalg import lapack, unrolled
from treadle.library.linalg.matrices import branch, demand, diagonal, each, identity, with_diagonal
from treadle.transforms.rules import batches_leading_axes

# From a matrix's dtype and shape, and the parameters, to the type of each result for one matrix.
Types: TypeAlias = Callable[..., list[tuple[DType, Shape]]]


class Composite(Primitive):
    def __call__(self, *operands: Term, **params: Any) -> list[Term]:
        return [Term(x) for x in ops.emit(self, *(x.value for x in operands), **params)]


def _composite(
    types: Types, like: int = 0, effect: Effect = Effect.NONE
) -> Callable[[Callable[..., Sequence[Term]]], Composite]:
    """Define a composite by its expansion. `types` is given the operand at position `like`."""

    def define(expansion: Callable[..., Sequence[Term]]) -> Composite:
        def infer(*operands: Value, **params: Any) -> list[Value]:
            x = operands[like]
            results = types(x.dtype, *x.shape[-2:], **params)
            return [Value(dtype, (*x.shape[:-2], *shape)) for dtype, shape in results]

        def expand(*operands: Value, **params: Any) -> list[Value]:
            return [x.value for x in expansion(*map(Term, operands), **params)]

        op = Composite(expansion.__name__, infer, expand=expand, effect=effect)
        batches_leading_axes(op)
        return op

    return define


def _same(dtype: DType, m: Size, n: Size, **_: Any) -> list[tuple[DType, Shape]]:
    return [(dtype, (m, n))]


def _systems(solver: Callable[[Term, Term], list[Term]], a: Term, b: Term) -> list[Term]:
    """Solve each system. Those that share a matrix are solved as one, with more columns."""
    shared = [k for k in ops.unview(a.value)[1].repeated_axes() if k < a.rank - 2]
    if not shared:
        return each(solver, a, b)
    axis, b = shared[0], b.moved(shared[0], -2)
    wide = b.reshape(*b.shape[:-2], b.shape[-2] * b.shape[-1])
    x, *rest = _systems(solver, a.pick(axis, 0), wide)
    return [x.reshape(*b.shape).moved(-2, axis), *rest]


# Its operand: whether LAPACK need not be asked. Where there is no LAPACK, this becomes a check.
NO_DOUBT = Primitive("no_doubt", lambda x: Value(x.dtype), expand=lambda x: x)


def _confirmed(
    found: Sequence[Term], careful: Callable[..., Sequence[Term]], *stacks: Term
) -> list[Term]:
    """What straight-line code has found. The last of that says for which matrices it is sure.

    The others go to `careful`, one at a time. That calls LAPACK as NumPy does, so a matrix is
    singular here exactly when it is there.
    """
    *quick, sure = found
    all_sure = Term(*ops.emit(NO_DOUBT, ops.reduce(sure.value, "bit_and")))
    if not sure.rank:
        return branch(all_sure, lambda: quick, lambda: careful(*stacks))

    def mend(place: tuple[Size, ...], results: Sequence[Term]) -> list[Term]:
        """The results, with those of the doubtful matrices under this index replaced in place."""
        if len(place) < sure.rank:
            count = sure.shape[len(place)] if place else trips
            return f.iterate(count, results, lambda k, *state: mend((*place, k), state))

        def window(x: Term) -> Window:
            return functools.reduce(lambda w, k: w.pick(0, k), place, Window.whole(x.shape))

        def replaced() -> list[Term]:
            better = careful(*(Term(ops.view(x.value, window(x))) for x in stacks))
            return [Term(ops.update(x.value, y.value, window(x))) for x, y in zip(results, better)]

        return branch(Term(ops.view(sure.value, window(sure))), lambda: results, replaced)

    trips = sizes.positive(ops.as_size(f.where(all_sure, 0, f.size_term(sure.shape[0])).value))
    return mend((), quick)


def _checked(results: list[Term], message: str) -> list[Term]:
    demand(results[-1], message)
    return results[:-1]


@_composite(_same, like=1, effect=Effect.CHECKS)
def solve(a: Term, b: Term, *, checked: bool, method: str = "general") -> list[Term]:
    """`x` such that `a @ x == b`. A singular `a` raises if `checked`, and else gives no number.

    `method` is one of `lapack.SOLVERS`, whose rounding decides which matrices are singular.
    """

    def by_lapack(a: Term, b: Term) -> list[Term]:
        if checked:
            return _checked(_systems(lapack.SOLVERS[method], a, b), "Singular matrix")
        x, fine = each(lapack.SOLVERS[method], a, b)
        return [f.where(fine.new_axis(-1).new_axis(-1), x, np.nan)]

    if unrolled.is_small(a):
        return _confirmed(unrolled.solve(a, b), by_lapack, a, b)
    return by_lapack(a, b)


@_composite(_same, like=1)
def solve_triangular(a: Term, b: Term, *, lower: bool, unit: bool) -> list[Term]:
    """The same, reading one triangle of `a`, and with `unit` taking its diagonal to be ones."""
    if unrolled.is_small(a):
        return [unrolled.solve_triangular(a, b, lower, unit)]
    return _systems(functools.partial(lapack.solve_triangular, lower=lower, unit=unit), a, b)


@_composite(_same, effect=Effect.CHECKS)
def cholesky(a: Term, *, upper: bool = False) -> list[Term]:
    """The lower factor, from the lower triangle. See `lapack.cholesky` for `upper`."""

    def by_lapack(a: Term) -> list[Term]:
        factors = each(lambda x: lapack.cholesky(x, upper), a)
        return _checked(factors, "Matrix is not positive definite")

    return _confirmed(unrolled.cholesky(a), by_lapack, a) if unrolled.is_small(a) else by_lapack(a)


def _unrolls_lu(a: Term) -> bool:
    # Only LAPACK's own arithmetic gives the zeros in a complex determinant NumPy's signs.
    return unrolled.is_small(a) and not a.is_complex


@_composite(lambda dtype, m, n: [(dtype, (m, n)), (INT64, (sizes.minimum(m, n),))])
def lu(a: Term) -> Sequence[Term]:
    """Both factors in one matrix, and the row that each row was swapped with in turn."""
    return _confirmed(unrolled.lu(a), lapack.lu, a) if _unrolls_lu(a) else each(lapack.lu, a)


def _sign_and_logarithm(a: Term) -> tuple[Term, Term]:
    """Of the determinant, in double precision."""
    wide = COMPLEX128 if a.is_complex else FLOAT64
    packed, swaps = each(lapack.lu, a)
    factors, odd = diagonal(packed).cast(wide), swaps.ne(f.iota(swaps.shape, -1))
    size = abs(factors)
    flips = odd if a.is_complex else odd ^ (factors < 0)
    sign = f.where(flips.reduce("bit_xor", -1), f.number(-1, wide), 1)
    if a.is_complex:  # The order of a complex product decides the signs of its zeros.
        phases = f.make_complex(factors.real / size, factors.imag / size)
        (sign,) = f.iterate(a.shape[-1], [sign], lambda k, x: [x * phases.pick(-1, k)])
    singular = factors.eq(0).reduce("bit_or", -1)
    return f.where(singular, 0, sign), f.where(singular, -np.inf, f.log(size).reduce("add", -1))


@_composite(lambda dtype, m, n: [(dtype, ()), (real_of(dtype), ())])
def slogdet(a: Term) -> list[Term]:
    found: Sequence[Term]
    if _unrolls_lu(a):
        factors, sure = unrolled.determinant_factors(a)
        pivots = [x.cast(FLOAT64) for x in factors]
        sign = functools.reduce(operator.mul, [f.where(x < 0, -1, x.like(1)) for x in pivots])
        logarithm = functools.reduce(operator.add, [f.log(abs(x)) for x in pivots])
        found = _confirmed([sign, logarithm, sure], _sign_and_logarithm, a)
    else:
        found = _sign_and_logarithm(a)
    return [found[0].cast(a.dtype), found[1].cast(real_of(a.dtype))]


@_composite(lambda dtype, m, n: [(dtype, ())])
def det(a: Term) -> list[Term]:
    def by_logarithm(a: Term) -> list[Term]:  # A product could overflow on its way.
        sign, logarithm = _sign_and_logarithm(a)
        return [(sign * f.exp(logarithm).cast(sign.dtype)).cast(a.dtype)]

    if not _unrolls_lu(a):
        return by_logarithm(a)
    pivots, sure = unrolled.determinant_factors(a)
    products = list(itertools.accumulate((x.cast(FLOAT64) for x in pivots), operator.mul))
    for product in products[1:-1]:
        sure = sure & (abs(product) >= np.finfo(FLOAT64).tiny)
    sure = sure & f.is_finite(products[-1])
    return _confirmed([products[-1].cast(a.dtype), sure], by_logarithm, a)


def inverse(a: Term, checked: bool = False) -> Term:
    return solve(a, identity(a), checked=checked)[0]


@_composite(_same)
def cofactors(a: Term) -> list[Term]:
    """The derivative of the determinant in each element. A singular matrix has one too."""
    if a.shape[-1] in (1, 2, 3):
        return [unrolled.cofactors(a)]
    scale = det(a)[0].new_axis(-1).new_axis(-1)
    singular = scale.eq(0)
    regular = scale * inverse(a).mT

    def by_singular_values() -> list[Term]:
        s, u, vh = svd(f.where(singular, a, 0), mode="reduced")
        others = with_diagonal(s.new_axis(-2).broadcast(*a.shape), 1).reduce("mul", -1)
        turn = (det(u)[0] * det(vh)[0]).new_axis(-1).new_axis(-1)
        found = turn * ((u * others.cast(a.dtype).new_axis(-2)) @ vh).conj()
        return [f.where(singular, found, regular)]

    return branch(~singular, lambda: [regular], by_singular_values)


def _eigh_types(dtype: DType, m: Size, n: Size, vectors: bool, **_: Any) -> Any:
    return [(real_of(dtype), (n,)), *[(dtype, (n, n))] * vectors]


@_composite(_eigh_types, effect=Effect.CHECKS)
def eigh(a: Term, *, lower: bool, vectors: bool, driver: str = "evd") -> list[Term]:
    found = each(lambda x: lapack.eigh(x, lower, vectors, driver), a)
    return _checked(found, "Eigenvalues did not converge")


def _within_types(dtype: DType, m: Size, n: Size, vectors: bool, count: Size, **_: Any) -> Any:
    return [(real_of(dtype), (count,)), *[(dtype, (n, count))] * vectors]


@_composite(_within_types, effect=Effect.CHECKS)
def eigh_within(a: Term, *, lower: bool, vectors: bool, start: Size, count: Size) -> list[Term]:
    """`count` of the eigenpairs, from the one at `start`."""
    found = each(lambda x: lapack.eigh_within(x, lower, vectors, start, count), a)
    return _checked(found, "Eigenvalues did not converge")


def _eig_types(dtype: DType, m: Size, n: Size, vectors: bool) -> Any:
    dtype = np.result_type(dtype, np.complex64)
    return [(dtype, (n,)), *[(dtype, (n, n))] * vectors]


@_composite(_eig_types, effect=Effect.CHECKS)
def eig(a: Term, *, vectors: bool) -> list[Term]:
    message = "Eigenvalues did not converge; the array must not contain infs or NaNs"
    return _checked(each(lambda x: lapack.eig(x, vectors), a), message)


def _svd_types(dtype: DType, m: Size, n: Size, mode: str, **_: Any) -> Any:
    short = sizes.minimum(m, n)
    shapes = {"values": [], "reduced": [(m, short), (short, n)], "complete": [(m, m), (n, n)]}
    return [(real_of(dtype), (short,)), *((dtype, shape) for shape in shapes[mode])]


@_composite(_svd_types, effect=Effect.CHECKS)
def svd(a: Term, *, mode: str, driver: str = "gesdd") -> list[Term]:
    """`s`, then `u` and `vh` if `mode` is "reduced" or "complete", and not "values"."""
    return _checked(each(lambda x: lapack.svd(x, mode, driver), a), "SVD did not converge")


def _qr_types(dtype: DType, m: Size, n: Size, complete: bool) -> Any:
    width = m if complete else sizes.minimum(m, n)
    return [(dtype, (m, width)), (dtype, (width, n))]


@_composite(_qr_types)
def qr(a: Term, *, complete: bool) -> list[Term]:
    return each(lambda x: lapack.qr(x, complete), a)


def _pinv_types(dtype: DType, m: Size, n: Size) -> Any:
    return [(dtype, (n, m)), (real_of(dtype), (sizes.minimum(m, n),)), (INT64, ())]


@_composite(_pinv_types, effect=Effect.CHECKS)
def pinv(a: Term, relative: Term, absolute: Term) -> list[Term]:
    """The pseudo-inverse, the singular values and the rank, given each matrix's tolerances.

    It is a primitive because its derivative exists where singular values repeat.
    """
    s, u, vh = svd(a, mode="reduced")
    kept = s > (relative * s.reduce("maximum", -1) + absolute).new_axis(-1)
    scales = f.where(kept, 1 / s, 0).cast(a.dtype)
    return [(vh.mH * scales.new_axis(-2)) @ u.mH, s, kept.cast(INT64).reduce("add", -1)]
