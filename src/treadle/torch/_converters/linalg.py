"""Linear algebra and Fourier transforms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import treadle as td
from treadle.graph.dtypes import kind
from treadle.graph.formula import Term
from treadle.library.linalg import matrices
from treadle.torch._converters.arguments import decline_if, with_workings, working
from treadle.torch._importer import current_node
from treadle.torch._metadata import example
from treadle.torch._registry import converts
from treadle.tracing.operands import conform
from treadle.tracing.tracer import Tracer, wrap
from treadle.transforms.partials import with_slopes_of

converts("linalg_det")(np.linalg.det)
converts("linalg_slogdet")(np.linalg.slogdet)
converts("linalg_inv inverse")(np.linalg.inv)
converts("linalg_cholesky cholesky")(lambda a, upper=False: _cholesky(a, upper))
converts("linalg_eigvalsh")(lambda a, UPLO="L": np.linalg.eigvalsh(_shared(a), UPLO.upper()))
converts("linalg_eigh")(lambda a, UPLO="L": np.linalg.eigh(_shared(a), UPLO.upper()))
converts("linalg_svdvals")(lambda a, **_: np.linalg.svdvals(a))
converts("linalg_svd")(lambda a, full_matrices=True, **_: np.linalg.svd(a, full_matrices))
converts("linalg_matrix_exp")(td.linalg.expm)
converts("linalg_matrix_power matrix_power")(np.linalg.matrix_power)


def _shared(a: Tracer) -> Any:
    """`a`, of which one triangle is read. PyTorch shares the gradient between the two."""
    matrix = Term(conform(a.value, (*a.dims[:-1], a.dims[-2]), "the matrix must be square"))
    return wrap(with_slopes_of(matrix, (matrix + matrix.mH) * 0.5).value)


def _cholesky(a: Tracer, upper: bool) -> Any:
    return np.linalg.cholesky(_shared(a), upper=upper)


converts("_linalg_det")(lambda a: with_workings(np.linalg.det(a)))
converts("_linalg_slogdet")(lambda a: with_workings(*np.linalg.slogdet(a)))
converts("linalg_inv_ex")(lambda a, **_: with_workings(np.linalg.inv(a)))
converts("linalg_cholesky_ex")(lambda a, upper=False, **_: with_workings(_cholesky(a, upper)))
converts("_linalg_check_errors")(lambda *_, **__: None)


@converts("linalg_pinv.atol_rtol_tensor")
def _pinv(a: Tracer, *, atol: Any = None, rtol: Any = None, hermitian: bool = False) -> Any:
    if atol is not None:
        rtol = td.where(atol > 0, 0, _default_rtol(a)) if rtol is None else rtol
        largest = td.max(np.linalg.svdvals(a), -1, initial=np.finfo(a.dtype).tiny)
        rtol = td.maximum(rtol, atol / largest)
    if hermitian:  # PyTorch reads one triangle, but differentiates as if it read both.
        a = wrap(with_slopes_of(matrices.hermitian(Term(a.value)), Term(a.value)).value)
    return td.linalg.pinv(a, rtol=_default_rtol(a) if rtol is None else rtol)


def _default_rtol(a: Tracer) -> Any:
    return td.maximum(*a.shape[-2:]) * np.finfo(a.dtype).eps


@converts("_linalg_svd")
def _svd(a: Tracer, full_matrices: bool = False, compute_uv: bool = True, **_: Any) -> Any:
    if compute_uv:
        return np.linalg.svd(a, full_matrices)
    return td.zeros(0), np.linalg.svdvals(a), td.zeros(0)


@converts("_linalg_eigh")
def _eigh(a: Any, UPLO: Any = "L", compute_v: bool = True) -> Any:
    if compute_v:
        return np.linalg.eigh(_shared(a), UPLO.upper())
    return np.linalg.eigvalsh(_shared(a), UPLO.upper()), td.zeros(0)


@converts("linalg_qr")
def _qr(a: Any, mode: Any = "reduced") -> Any:
    return (td.zeros(0), np.linalg.qr(a, "r")) if mode == "r" else np.linalg.qr(a, mode)


@converts("linalg_lu")
def _lu(a: Tracer, *, pivot: bool = True) -> Any:
    decline_if(not pivot, "pivot=False")
    return td.linalg.lu(a)


def _solved(solve: Any, a: Any, b: Any, left: bool) -> Any:
    return solve(a, b) if left else solve(a.mT, b.mT).mT


@converts("linalg_solve")
def _solve(a: Any, b: Any, *, left: bool = True) -> Any:
    matrix, sides = example(current_node().args)
    if b.ndim == 1 or (b.ndim == a.ndim - 1 and matrix.shape[:-1] == sides.shape):
        return _solved(np.linalg.solve, a, b[..., None], left)[..., 0]
    return _solved(np.linalg.solve, a, b, left)


converts("_linalg_solve_ex")(lambda a, b, left=True, **_: with_workings(_solve(a, b, left=left)))


@converts("linalg_solve_triangular")
def _solve_triangular(
    a: Any, b: Any, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Any:
    def solve(a: Any, b: Any) -> Any:
        return td.linalg.solve_triangular(a, b, lower=upper != left, unit_diagonal=unitriangular)

    return _solved(solve, a, b, left)


@converts("triangular_solve")
def _triangular_solve(
    b: Any, a: Any, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> Any:
    x = td.linalg.solve_triangular(a, b, int(transpose), not upper, unitriangular)
    return x, td.broadcast_to(a, (*x.shape[:-2], *a.shape[-2:])).copy()


@converts("cholesky_solve")
def _cholesky_solve(b: Any, factor: Any, upper: bool = False) -> Any:
    """PyTorch reads one triangle of the factor, but differentiates as if it read both."""
    whole = Term(factor.value)
    read = with_slopes_of(matrices.triangle(whole, lower=not upper), whole)
    lower = read.mH if upper else read
    twin = td.linalg.solve(wrap(lower.mH.value), td.linalg.solve(wrap(lower.value), b))
    found = td.linalg.cho_solve((factor, not upper), b)
    return wrap(with_slopes_of(Term(found.value), Term(twin.value)).value)


@converts("cholesky_inverse")
def _cholesky_inverse(factor: Any, upper: bool = False) -> Any:
    return _cholesky_solve(td.eye(factor.shape[-1], dtype=factor.dtype), factor, upper)


@converts("_cdist_forward")
def _cdist(a: Any, b: Any, p: float, compute_mode: Any) -> Any:
    gaps = td.abs(working(a)[..., :, None, :] - working(b)[..., None, :, :])
    if p in (0, math.inf):
        return td.sum(gaps != 0, -1) if p == 0 else td.max(gaps, -1, initial=0)
    total = td.sum(td.where(gaps == 0, 0, gaps**p), -1)
    return td.where(total == 0, 0, total ** (1 / p))


_FORWARD, _BACKWARD = ("backward", "ortho", "forward"), ("forward", "ortho", "backward")


@converts("_fft_c2c")
def _fft(x: Any, dim: Sequence[int], normalization: int, forward: bool) -> Any:
    transform: Any = np.fft.fftn if forward else np.fft.ifftn
    return transform(x, axes=dim, norm=(_FORWARD if forward else _BACKWARD)[normalization])


@converts("_fft_r2c")
def _rfft(x: Any, dim: Sequence[int], normalization: int, onesided: bool) -> Any:
    transform: Any = np.fft.rfftn if onesided else np.fft.fftn
    return transform(x, axes=dim, norm=_FORWARD[normalization])


@converts("_fft_c2r")
def _irfft(x: Any, dim: Sequence[int], normalization: int, last_dim_size: Any) -> Any:
    decline_if(kind(x.dtype) != "c", "a real spectrum")
    transform: Any = np.fft.irfftn
    lengths = [*(x.shape[axis] for axis in dim[:-1]), last_dim_size]
    return transform(x, lengths, dim, _BACKWARD[normalization])
