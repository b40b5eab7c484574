"""SciPy's banded and tridiagonal solvers, and its wrappers of the LAPACK routines behind them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treadle.graph import formula as f
from treadle.graph import ops, sizes
from treadle.graph.dtypes import INT32, DType, real_of
from treadle.graph.formula import Term
from treadle.graph.sizes import Size
from treadle.library.arguments import as_array, as_vector, long_enough, refuse
from treadle.library.linalg import bands
from treadle.library.linalg.arguments import Precision
from treadle.library.linalg.matrices import demand
from treadle.library.registry import unsupported
from treadle.tracing.dispatch import FUNCTIONS
from treadle.tracing.operands import conform, length_of, lift, python_number, value_of
from treadle.tracing.tracer import Tracer, wrap

_PREFIXES = {"s": np.float32, "d": np.float64, "c": np.complex64, "z": np.complex128}


def _band(ab: Any, dtype: DType, width: Size | None = None) -> Term:
    band = value_of(ab, dtype)
    if band.rank < 2:
        refuse(f"a band must have two axes, but has {band.rank}", ValueError)
    if width is None:
        return Term(long_enough(band, band.rank - 2, 1, "a band needs a diagonal", ValueError))
    shape = (*band.shape[:-2], width, band.shape[-1])
    return Term(conform(band, shape, "a band needs a row for each diagonal"))


def _solved(band: Term, b: Any, routine: str, upper: Size) -> tuple[Any, Term]:
    types = Precision(wrap(band.value), double=False)
    columns, sides = types.system(band.mT, b)
    x, info = bands.solve(columns.mT, sides, routine=routine, above=upper)
    return types.solution(x, b), info


def _whole(half: Term, lower: bool) -> tuple[Term, Size]:
    """The band of a Hermitian matrix, from half of it, and its number of diagonals on a side."""
    side = sizes.positive(half.shape[-2] - 1)
    other = bands.transposed(half, 0 if lower else side).conj()
    above, below = (other, half) if lower else (half, other)
    middle = below.narrow(-2, 0, 1).real.cast(half.dtype)
    return f.concat([above.narrow(-2, 0, side), middle, below.narrow(-2, 1, side)], -2), side


def solve_banded(l_and_u: Any, ab: Any, b: Any) -> Any:
    lower, upper = l_and_u
    routine = "gtsv" if lower == 1 and upper == 1 else "gbsv"
    lower, upper = (1, 1) if routine == "gtsv" else map(length_of, (lower, upper))
    band = _band(ab, Precision(ab, b, double=False).working, lower + upper + 1)
    x, info = _solved(band, b, routine, upper)
    demand(info.eq(0), "singular matrix")
    return x


def solveh_banded(ab: Any, b: Any, lower: bool = False) -> Any:
    band, side = _whole(_band(ab, Precision(ab, b, double=False).working), bool(lower))
    x, info = _solved(band, b, "ptsv" if lift(ab).shape[-2] == 2 else "pbsv", side)
    demand(info.eq(0), "the matrix is not positive definite")
    return x


def _from_diagonals(dtype: DType, below: Any, middle: Any, above: Any) -> Term:
    main = Term(value_of(as_vector(middle, "the diagonal"), dtype))
    short, what = (sizes.positive(main.shape[0] - 1),), "a side needs one less than the diagonal"
    low, high = (Term(conform(value_of(x, dtype), short, what)) for x in (below, above))
    zero = Term(ops.full([1], 0, dtype))
    rows = f.concat([zero, high], 0), main, f.concat([low, zero], 0)
    return f.stack([x.narrow(0, 0, main.shape[0]) for x in rows], 0)


def _left_in(given: Any, overwrite: Any, result: Any) -> Any:
    """A result, written over its argument if SciPy could hand that to LAPACK as it is."""
    result = result if isinstance(result, Tracer) else wrap(result.value)
    result.box.order = "F" if result.ndim > 1 else "C"
    if not overwrite or not isinstance(given, Tracer) or given.dtype != result.dtype:
        return result
    given.box.owner.order_decided = True
    if not given.lies_in("F"):
        return result
    given.assign(conform(result.value, given.dims, "an argument that is overwritten"))
    return given


def _wrapped(
    band: Term, routine: str, upper: Size, given: Sequence[Any], overwrite: Sequence[Any]
) -> list[Any]:
    """The factors, the solution and `info`. The arguments in `given` end with `b`."""
    if band.rank != 2 or lift(given[-1]).ndim not in (1, 2):
        refuse(f"{routine} takes one system at a time", ValueError)
    x, info = _solved(band, given[-1], routine, upper)
    results = [*bands.factors(band, routine=routine, above=upper), x]
    return [*map(_left_in, given, overwrite, results), python_number(info.value)]


def _gtsv(
    dtype: DType,
    dl: Any,
    d: Any,
    du: Any,
    b: Any,
    overwrite_dl: Any = 0,
    overwrite_d: Any = 0,
    overwrite_du: Any = 0,
    overwrite_b: Any = 0,
) -> Any:
    overwrite = overwrite_dl, overwrite_d, overwrite_du, overwrite_b
    return tuple(_wrapped(_from_diagonals(dtype, dl, d, du), "gtsv", 1, (dl, d, du, b), overwrite))


def _ptsv(
    dtype: DType,
    d: Any,
    e: Any,
    b: Any,
    overwrite_d: Any = 0,
    overwrite_e: Any = 0,
    overwrite_b: Any = 0,
) -> Any:
    band = _from_diagonals(dtype, e, as_array(d, real_of(dtype)), as_array(e, dtype).conj())
    return tuple(_wrapped(band, "ptsv", 1, (d, e, b), (overwrite_d, overwrite_e, overwrite_b)))


def _gbsv(
    dtype: DType, kl: Any, ku: Any, ab: Any, b: Any, overwrite_ab: Any = 0, overwrite_b: Any = 0
) -> Any:
    lower, upper = length_of(kl), length_of(ku)
    band = _band(ab, dtype, 2 * lower + upper + 1).narrow(-2, lower, lower + upper + 1)
    packed, pivots, x, info = _wrapped(
        band, "gbsv", upper, (ab, None, b), (overwrite_ab, 0, overwrite_b)
    )
    return packed, pivots.astype(INT32), x, info


def _pbsv(
    dtype: DType,
    ab: Any,
    b: Any,
    lower: Any = 0,
    ldab: Any = None,
    overwrite_ab: Any = 0,
    overwrite_b: Any = 0,
) -> Any:
    if ldab is not None:
        unsupported("pbsv with ldab")
    half = _band(ab, dtype)
    band, side = _whole(half, bool(lower))
    factor, x, info = _wrapped(band, "pbsv", side, (None, b), (0, overwrite_b))
    found = Term(conform(factor.value, half.shape, "the factor"))
    found = bands.transposed(found, side).conj() if lower else found
    is_read = bands.places(half, 0 if lower else side)[1]
    return _left_in(ab, overwrite_ab, f.where(is_read, found, half)), x, info


def _chooser(original: Callable[..., Any]) -> Callable[..., Any]:
    """`get_lapack_funcs`, which looks only at the types of the arrays."""

    def choose(names: Any, arrays: Any = (), *args: Any, **kwargs: Any) -> Any:
        examples = [np.empty((0,) * x.ndim, x.dtype) for x in map(lift, arrays)]
        return original(names, examples, *args, **kwargs)

    return choose


def register() -> None:
    from scipy.linalg import lapack

    FUNCTIONS[lapack.get_lapack_funcs] = _chooser(lapack.get_lapack_funcs)
    routines: list[Callable[..., Any]] = [_gtsv, _ptsv, _gbsv, _pbsv]
    for prefix, dtype in _PREFIXES.items():
        for ours in routines:
            original = getattr(lapack, prefix + ours.__name__[1:])
            FUNCTIONS[original] = functools.partial(ours, np.dtype(dtype))
