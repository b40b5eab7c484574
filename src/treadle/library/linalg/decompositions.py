"""Factoring matrices."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.linalg import _linalg

from treadle.errors import located
from treadle.graph import formula as f
from treadle.graph import ops, sizes
from treadle.graph.dtypes import INT32, INT64, real_of
from treadle.graph.formula import Term
from treadle.library.linalg import matrices
from treadle.library.linalg import primitives as p
from treadle.library.linalg.arguments import Precision
from treadle.library.order.sorting import stable_order
from treadle.library.registry import compiled, implements, unsupported
from treadle.tracing.source import choices


def cholesky_factor(a: Term, upper: bool) -> Term:
    return p.cholesky(a.mT, upper=True)[0].mT if upper else p.cholesky(a)[0]


@implements(np.linalg.cholesky)
def cholesky(a: Any, /, *, upper: bool = False) -> Any:
    types = Precision(a)
    return types.give(cholesky_factor(types.square(a), upper))


def _hermitian_spectrum(a: Any, triangle: str, vectors: bool) -> list[Any]:
    if triangle.upper() not in ("L", "U"):
        raise ValueError(located(f"UPLO must be 'L' or 'U', not {triangle!r}"))
    types, lower = Precision(a), triangle.upper() == "L"
    return [types.give(x) for x in p.eigh(types.square(a), lower=lower, vectors=vectors)]


@implements(np.linalg.eigh)
def eigh(a: Any, UPLO: str = "L") -> Any:
    return _linalg.EighResult(*_hermitian_spectrum(a, UPLO, vectors=True))


@implements(np.linalg.eigvalsh)
def eigvalsh(a: Any, UPLO: str = "L") -> Any:
    return _hermitian_spectrum(a, UPLO, vectors=False)[0]


def real_if_all_are(types: Precision, a: Term, values: Term, x: Term) -> Any:
    """A result of `eig` that is real if the matrices and all their eigenvalues are."""
    if a.is_complex:
        return types.give(x)
    tag = ops.cast(ops.reduce(values.imag.eq(0).value, "bit_and"), dtype=INT64)
    return choices.choice(tag, [types.give(x), types.give(x.real)])


def _spectrum(a: Any, vectors: bool) -> list[Any]:
    types = Precision(a)
    found = p.eig(matrix := types.square(a), vectors=vectors)
    if np.lib.NumpyVersion(np.__version__) >= "2.5.0.dev0":  # These are always complex.
        return list(map(types.give, found))
    return [real_if_all_are(types, matrix, found[0], x) for x in found]


@implements(np.linalg.eig)
def eig(a: Any) -> Any:
    return _linalg.EigResult(*_spectrum(a, vectors=True))


@implements(np.linalg.eigvals)
def eigvals(a: Any) -> Any:
    return _spectrum(a, vectors=False)[0]


def singular_factors(
    types: Precision, a: Term, full_matrices: bool, compute_uv: bool, **options: str
) -> Any:
    if not compute_uv:
        return types.give(p.svd(a, mode="values")[0])
    s, u, vh = map(types.give, p.svd(a, mode="complete" if full_matrices else "reduced", **options))
    return u, s, vh


def _hermitian_factors(types: Precision, a: Term, compute_uv: bool) -> Any:
    w, *vectors = p.eigh(a, lower=True, vectors=bool(compute_uv))
    n = w.shape[-1]
    order = Term(stable_order(abs(w).value, w.rank - 1)).narrow(-1, n - 1, n, -1)
    w = f.take(w, order, -1)
    if not compute_uv:
        return types.give(abs(w))
    u = f.take(vectors[0], order.new_axis(-2), -1)
    return tuple(map(types.give, (u, abs(w), f.where((w < 0).new_axis(-2), -u, u).mH)))


@implements(np.linalg.svd)
def svd(
    a: Any, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Any:
    types = Precision(a)
    if hermitian:
        result = _hermitian_factors(types, types.square(a), compute_uv)
    else:
        result = singular_factors(types, types.matrix(a), full_matrices, compute_uv)
    return _linalg.SVDResult(*result) if compute_uv else result


@implements(np.linalg.svdvals)
def svdvals(x: Any, /) -> Any:
    return svd(x, compute_uv=False)


@implements(np.linalg.qr)
def qr(a: Any, mode: str = "reduced") -> Any:
    if mode == "raw":
        unsupported('qr with mode="raw"')
    if mode not in ("reduced", "complete", "r"):
        raise ValueError(located(f'mode must be "reduced", "complete" or "r", not {mode!r}'))
    types = Precision(a)
    q, r = map(types.give, p.qr(types.matrix(a), complete=mode == "complete"))
    return r if mode == "r" else _linalg.QRResult(q, r)


def undone(order: Term) -> Term:
    """The inverse of each permutation along the last axis."""
    places = [ops.iota(order.shape, k) for k in range(order.rank)]
    blank = ops.empty(order.shape, order.dtype)
    return Term(ops.scatter(blank, places[-1], [*places[:-1], order.value]))


@compiled
def lu(a: Any, permute_l: bool = False, *, p_indices: bool = False) -> Any:
    """`(p, l, u)` such that `a == p @ l @ u`, with partial pivoting.

    With `p_indices`, `p` is the indices such that `a == l[p] @ u`. With `permute_l`, the result
    is `(p @ l, u)`.
    """
    types = Precision(a, double=False)
    packed, pivots = p.lu(types.matrix(a))
    rows, short = packed.shape[-2], sizes.minimum(*packed.shape[-2:])
    lower = matrices.with_diagonal(matrices.triangle(packed.narrow(-1, 0, short), lower=True), 1)
    upper = types.give(matrices.triangle(packed.narrow(-2, 0, short), lower=False))
    places = undone(matrices.row_order(pivots, rows))
    if permute_l:
        return types.give(f.take(lower, places.new_axis(-1), -2)), upper
    matrix = places.new_axis(-1).eq(f.iota([rows])).cast(real_of(packed.dtype))
    return types.give(places.cast(INT32) if p_indices else matrix), types.give(lower), upper
