"""The functions of `scipy.linalg`. They are registered once the user has imported it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from treadle.errors import ShapeError, UnsupportedError, located
from treadle.graph import formula as f
from treadle.graph import ops, sizes
from treadle.graph.dtypes import INT32, INT64, kind, real_of
from treadle.graph.formula import Term
from treadle.graph.ir import Value
from treadle.library.linalg import band_names, decompositions, matrices, norms, systems
from treadle.library.linalg import primitives as p
from treadle.library.linalg.arguments import Precision
from treadle.library.linalg.exponential import expm
from treadle.library.memory_order import with_numpys_order
from treadle.library.registry import unsupported
from treadle.tracing.dispatch import FUNCTIONS
from treadle.tracing.operands import conform, lift, require, size_of, value_of
from treadle.tracing.tracer import wrap
from treadle.transforms.partials import with_slopes_of

_single = functools.partial(Precision, double=False)


def _is_scipy_since(release: str) -> bool:
    import scipy

    return bool(np.lib.NumpyVersion(scipy.__version__) >= f"{release}.dev0")


def _solve(
    a: Any, b: Any, lower: bool = False, assume_a: str | None = None, transposed: bool = False
) -> Any:
    types = _single(a, b)
    matrix = types.square(a)
    if assume_a in ("lower triangular", "upper triangular"):
        return systems.solve_triangular(a, b, int(transposed), assume_a.startswith("lower"))
    if assume_a in ("pos", "positive definite"):
        factor = p.cholesky(matrix if lower else matrix.mH, upper=not lower)[0]
        factor = factor.conj() if transposed else factor
        return types.solution(systems.solve_factored(*types.system(factor, b)), b)
    side, method = "lower" if lower else "upper", "by structure" if assume_a is None else "general"
    if assume_a in ("her", "hermitian"):
        matrix, method = matrices.hermitian(matrix if lower else matrix.mH), f"{side} hermitian"
    elif assume_a in ("sym", "symmetric"):
        matrix = matrices.triangle(matrix, lower) + matrices.triangle(matrix, lower, strict=True).mT
        method = f"{side} symmetric"
    elif assume_a in ("diagonal", "tridiagonal"):
        away = abs(f.iota(matrix.shape, -1) - f.iota(matrix.shape, -2))
        matrix = f.where(away <= int(assume_a == "tridiagonal"), matrix, 0)
    elif assume_a not in (None, "gen", "general", "banded"):
        raise ValueError(located(f"{assume_a!r} is not a recognized matrix structure"))
    system = types.system(matrix.mT if transposed else matrix, b)
    return types.solution(p.solve(*system, checked=True, method=method)[0], b)


def _inv(a: Any, assume_a: str | None = None, lower: bool = False) -> Any:
    types = _single(a)
    matrix = types.square(a)
    return _solve(wrap(matrix.value), wrap(matrices.identity(matrix).value), lower, assume_a)


def _det(a: Any) -> Any:
    """The plain product of the pivots, where NumPy's adds their logarithms."""
    matrix = _single(a).square(a)
    wide = np.result_type(matrix.dtype, np.float64)
    packed, swaps = p.lu(matrix)
    product = matrices.diagonal(packed).cast(wide).reduce("mul", -1)
    is_odd = swaps.ne(f.iota(swaps.shape, -1)).reduce("bit_xor", -1)
    is_singular = matrices.diagonal(packed).eq(0).reduce("bit_or", -1)
    found = f.where(is_singular, 0, f.where(is_odd, -product, product))
    return wrap(with_slopes_of(found, p.det(matrix.cast(wide))[0]).value)


def _cholesky(a: Any, lower: bool = False) -> Any:
    types = _single(a)
    return types.give(decompositions.cholesky_factor(types.square(a), not lower))


def _cho_factor(a: Any, lower: bool = False) -> Any:
    if _is_scipy_since("1.18.0"):
        return _cholesky(a, lower), lower
    unread = matrices.triangle(_single(a).square(a), not lower, strict=True)
    return _cholesky(a, lower) + wrap(unread.value), lower


def _lu_factor(a: Any) -> Any:
    types = _single(a)
    packed, pivots = p.lu(types.matrix(a))
    return types.give(packed), types.give(pivots.cast(INT32))


def _lu_solve(lu_and_piv: Any, b: Any, trans: Any = 0) -> Any:
    types = _single(lu_and_piv[0], b)
    given = types.square(lu_and_piv[0])
    what = "there must be a pivot for each row"
    pivots = Term(conform(value_of(lu_and_piv[1], INT64), given.shape[:-1], what))
    last = f.size_term(given.shape[-1] - 1)
    require(((pivots >= 0) & (pivots <= last)).value, IndexError, "a pivot is out of range")
    order = matrices.row_order(f.maximum(f.minimum(pivots, last), 0), given.shape[-1])
    given, flipped = systems.transposed(given, trans)
    packed, x = types.system(given, b)
    x = x if flipped else f.take(x, order.new_axis(-1), -2)
    (x,) = p.solve_triangular(packed, x, lower=True, unit=not flipped)
    (x,) = p.solve_triangular(packed, x, lower=False, unit=flipped)
    x = f.take(x, decompositions.undone(order).new_axis(-1), -2) if flipped else x
    return types.solution(x, b)


# The routine whose vectors each driver gives, without `b` and with it. The default comes first.
_EIGH_DRIVERS = [
    {"evr": "evr", "evd": "evd", "ev": "ev", "evx": "ev"},
    {"gvd": "evd", "gv": "ev", "gvx": "ev"},
]


def _eigh(
    a: Any,
    b: Any = None,
    *,
    lower: bool = True,
    eigvals_only: bool = False,
    subset_by_index: Any = None,
    driver: str | None = None,
) -> Any:
    types = _single(*(x for x in (a, b) if x is not None))
    matrix, allowed = types.square(a), _EIGH_DRIVERS[b is not None]
    if driver is not None and driver not in allowed:
        raise ValueError(located(f"driver must be one of {[*allowed]} here, not {driver!r}"))
    if b is not None:
        matrix = matrices.hermitian(matrix if lower else matrix.mH)
        metric, matrix = types.system(types.square(b), wrap(matrix.value))
        (factor,) = p.cholesky(metric if lower else metric.mH, upper=not lower)
        for _ in range(2):
            matrix = p.solve_triangular(factor, matrix, lower=True, unit=False)[0].mH
    options = {"lower": bool(lower), "vectors": not eigvals_only}
    if subset_by_index is None:
        results = p.eigh(matrix, **options, driver=allowed[driver or next(iter(allowed))])
    elif driver in ("ev", "evd", "gv", "gvd"):
        raise ValueError(located(f"{driver!r} cannot compute subsets of eigenvalues"))
    else:
        low, high = map(size_of, subset_by_index)
        margins = map(f.size_term, (low, high - low, matrix.shape[-1] - 1 - high))
        inside = functools.reduce(f.minimum, margins) >= 0
        invalid = ops.Failure(ValueError, "the requested eigenvalue indices are not valid")
        count = sizes.positive(high - low + 1 + ops.check(inside.value, invalid))
        results = p.eigh_within(matrix, **options, start=low, count=count)
    if b is not None and not eigvals_only:
        (results[1],) = p.solve_triangular(factor.mH, results[1], lower=False, unit=False)
    arrays = [types.give(x) for x in results]
    return arrays[0] if eigvals_only else tuple(arrays)


def _eigvals(a: Any) -> Any:
    types = _single(a)
    return types.give(p.eig(types.square(a), vectors=False)[0])


def _eig(a: Any) -> Any:
    types = _single(a)
    values, vectors = p.eig(matrix := types.square(a), vectors=True)
    return types.give(values), decompositions.real_if_all_are(types, matrix, values, vectors)


def _svd(
    a: Any, full_matrices: bool = True, compute_uv: bool = True, lapack_driver: str = "gesdd"
) -> Any:
    if lapack_driver not in ("gesdd", "gesvd"):
        raise ValueError(
            located(f'lapack_driver must be "gesdd" or "gesvd", not {lapack_driver!r}')
        )
    types = _single(a)
    matrix = types.matrix(a)
    return decompositions.singular_factors(
        types, matrix, full_matrices, compute_uv, driver=lapack_driver
    )


def _qr(a: Any, mode: str = "full", lwork: Any = None) -> Any:
    if mode not in ("full", "economic", "r"):
        unsupported(f"scipy.linalg.qr with mode={mode!r}")
    types = _single(a)
    factors = tuple(map(types.give, p.qr(types.matrix(a), complete=mode != "economic")))
    return factors[1:] if mode == "r" else factors


def _pinv(a: Any, *, atol: Any = None, rtol: Any = None, return_rank: bool = False) -> Any:
    types = _single(a)
    matrix = types.matrix(a)
    rtol = systems.default_tolerance(matrix, types) if rtol is None else rtol
    limits = (types.real(x, matrix) for x in (rtol, 0 if atol is None else atol))
    inverse, _, rank = map(types.give, p.pinv(matrix, *limits))
    return (inverse, rank) if return_rank else inverse


def _lstsq(a: Any, b: Any, cond: Any = None, lapack_driver: str | None = None) -> Any:
    if lapack_driver not in (None, "gelsd", "gelss", "gelsy"):
        raise ValueError(located(f"LAPACK driver {lapack_driver!r} is not found"))
    types = _single(a, b)
    x, residuals, rank, s = systems.least_squares(
        types, a, b, types.epsilon if cond is None else cond
    )
    count = rank.astype(np.int64) if rank.ndim or _is_scipy_since("1.18.0") else rank.item()
    if lapack_driver == "gelsy":
        return x, wrap(ops.empty([0], x.dtype)), count, None
    if _is_scipy_since("1.18.0") and lift(a).shape[-2] > lift(a).shape[-1]:
        is_vector = lift(b).ndim == 1
        sides, found = (y[..., None] if is_vector else y for y in (lift(b), x))
        squares = (abs(sides - lift(a) @ found) ** 2).sum(-2).astype(x.dtype)
        residuals = np.where(rank[..., None] < found.shape[-2], np.nan, squares)
        residuals = residuals[..., 0] if is_vector else residuals
    elif _is_scipy_since("1.18.0"):
        residuals = wrap(ops.empty([*rank.dims, 0], x.dtype))
    elif x.ndim == 1 and lift(a).shape[0] > lift(a).shape[1]:
        # A rank cannot depend on data, so the empty array is refused, if it is ever looked at.
        message = (
            "scipy.linalg.lstsq of a vector gives an empty array of residuals where the matrix "
            "lacks full rank, and a number otherwise. Make the right-hand side a column, b[:, None]"
        )
        full = ops.require(value_of(rank == x.size), ops.Failure(UnsupportedError, message))
        misses = Term(value_of((abs(lift(b) - lift(a) @ x) ** 2).sum()))
        residuals = wrap((misses + f.size_term(full).cast(misses.dtype)).value)
    return x, residuals, count, s


def _norm(a: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    """NumPy's, but a Python float in the cases that SciPy hands to BLAS or LAPACK."""
    x = lift(a)
    direct = {1: (None, 2), 2: (1, np.inf)}.get(x.ndim, ())
    if axis is not None or keepdims or kind(x.dtype) not in "fc" or ord not in direct:
        return norms.norm(x, ord, axis, keepdims)
    return (_length(x) if x.ndim == 1 else norms.norm(x, ord)).item()


def _length(vector: Any) -> Any:
    """The 2-norm, scaled as BLAS does it so that the squares stay in range."""
    wide = Term(value_of(vector, Precision(vector).working))
    peak = f.maximum(abs(wide.real), abs(wide.imag)).reduce("maximum", 0)
    is_tiny = (peak > 0) & (peak < 2.0**-480)
    scale = f.where(peak > 2.0**480, 2.0**-600, f.where(is_tiny, 2.0**600, peak.like(1)))
    parts = f.concat([wide.real, wide.imag], 0) if wide.is_complex else wide
    found = norms.norm(wrap((parts * scale).value)) / wrap(scale.value)
    return found.astype(real_of(_single(vector).working))


def _block_diag(*arrs: Any) -> Any:
    blocks = [x.reshaped((1,) * (2 - x.ndim) + x.dims) for x in map(lift, arrs or (np.zeros(0),))]
    if any(x.ndim > 2 for x in blocks):
        unsupported("scipy.linalg.block_diag of stacks of matrices")
    dtype = np.result_type(*(x.dtype for x in blocks))
    starts = ops.offsets([x.value for x in blocks], 1)
    rows: list[Value] = []
    for x, start, end in zip(blocks, starts, starts[1:]):
        before, after = (ops.full((x.dims[0], n), 0, dtype) for n in (start, starts[-1] - end))
        rows.append(ops.concat([before, value_of(x, dtype), after], 1))
    return wrap(ops.concat(rows, 0))


def _toeplitz(c: Any, r: Any = None) -> Any:
    dtype = np.result_type(*(lift(x).dtype for x in (c, r) if x is not None))
    column = Term(value_of(c, dtype))
    row = column.conj() if r is None else Term(value_of(r, dtype))
    if (column.rank, row.rank) != (1, 1):
        raise ShapeError(located("toeplitz takes vectors"))
    shape = (*column.shape, *row.shape)
    offsets = f.iota(shape, 0) - f.iota(shape, 1)
    places = f.where(offsets >= 0, offsets, f.size_term(shape[0]) - offsets)
    return wrap(ops.gather(f.concat([column, row], 0).value, [places.value]))


def _scipy_style(original: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    """`ours`, called as `original` is. Like SciPy, it checks its arrays unless told not to."""
    theirs, known = inspect.signature(original), inspect.signature(ours).parameters
    first = next(iter(theirs.parameters))

    def call(*args: Any, **kwargs: Any) -> Any:
        given = dict(theirs.bind(*args, **kwargs).arguments)
        if given.pop("check_finite", "check_finite" in theirs.parameters):
            for x in (given.get("ab", given[first]), given.get("b")):
                _require_finite(x[0] if isinstance(x, tuple) and first != "a" else x)
        for name in [name for name in given if name not in known and name != first]:
            option = given.pop(name)
            if not name.startswith("overwrite") and option is not theirs.parameters[name].default:
                unsupported(f"scipy.linalg.{original.__name__} with {name}")
        return ours(given.pop(first), **given)

    return call


def _require_finite(x: Any) -> None:
    if x is not None and kind(lift(x).dtype) in "fc":
        term = Term(value_of(x))
        finite = f.is_finite(term.real) & f.is_finite(term.imag)
        require(finite.value, ValueError, "array must not contain infs or NaNs")


def _register() -> None:
    import scipy.linalg

    table: dict[str, Callable[..., Any]] = {
        "cho_factor": _cho_factor,
        "cho_solve": systems.cho_solve,
        "cholesky": _cholesky,
        "det": _det,
        "eig": _eig,
        "eigh": _eigh,
        "eigvals": _eigvals,
        "eigvalsh": functools.partial(_eigh, eigvals_only=True),
        "expm": expm,
        "inv": _inv,
        "lstsq": _lstsq,
        "lu": decompositions.lu,
        "lu_factor": _lu_factor,
        "lu_solve": _lu_solve,
        "norm": _norm,
        "pinv": _pinv,
        "qr": _qr,
        "solve": _solve,
        "solve_banded": band_names.solve_banded,
        "solveh_banded": band_names.solveh_banded,
        "solve_triangular": systems.solve_triangular,
        "svd": _svd,
        "svdvals": functools.partial(_svd, compute_uv=False),
        "toeplitz": _toeplitz,
    }
    for name, ours in table.items():
        original = getattr(scipy.linalg, name)
        FUNCTIONS[original] = with_numpys_order("scipy", _scipy_style(original, ours), False)
    FUNCTIONS[scipy.linalg.block_diag] = _block_diag
    band_names.register()


FUNCTIONS.when_imported("scipy.linalg", _register)
