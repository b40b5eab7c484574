"""One matrix at a time through LAPACK, with sizes that may be symbolic.

Our arrays are row-major, so a routine sees the transpose of what it is given. Where that changes
nothing, we use it to save a copy. Where it would change pivots or the signs of vectors, we
transpose first, and get NumPy's. Where a routine can fail on a matrix, the function's last result
says whether it succeeded.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.linalg import LinAlgError

from treadle.graph import formula as f
from treadle.graph import ops, sizes
from treadle.graph.dtypes import BOOL, FLOAT64, INT64, UINT8, DType, real_of
from treadle.graph.effects import lapack_integer
from treadle.graph.formula import Term
from treadle.graph.sizes import Shape, Size
from treadle.library.linalg.matrices import all_finite, branch, diagonal, eye, padded, triangle

_PREFIXES = {"float32": "s", "float64": "d", "complex64": "c", "complex128": "z"}
_SPARE = 1 << 16  # Workspace that is too little to be worth saving.


@dataclass(eq=False, repr=False)
class _Written:
    """An argument that the routine writes to. After the call, `term` is what it left there."""

    term: Term


@dataclass(frozen=True)
class _Work:
    """Two arguments: a workspace and its length, which the routine chooses. `least` is enough."""

    dtype: DType
    least: Size


_Argument: TypeAlias = "Term | _Written | str | Size"


def _space(dtype: DType, *shape: Size) -> _Written:
    return _Written(Term(ops.empty(shape, dtype)))


def _integers(length: Size) -> _Written:
    return _space(lapack_integer(), length)


def _check_fits(*lengths: Size) -> None:
    """Raise unless LAPACK can count this far. It would otherwise be given what wrapped around."""
    limit = int(np.iinfo(lapack_integer()).max)
    message = f"this matrix needs a length of {{}}, and SciPy's LAPACK counts only to {limit}"
    for length in map(f.size_term, lengths):
        ops.check((length <= limit).value, ops.Failure(OverflowError, message), length.value)


def _call(name: str, dtype: DType, *arguments: _Argument) -> None:
    values = []
    for x in arguments:
        if isinstance(x, str):
            x = f.number(ord(x), UINT8)
        elif not isinstance(x, Term | _Written):
            x = f.size_term(x).cast(lapack_integer())
        values.append((x.term if isinstance(x, _Written) else x).value)
    written = {k: x for k, x in enumerate(arguments) if isinstance(x, _Written)}
    outputs = ops.lapack(_PREFIXES[dtype.name] + name, values, list(written))
    for argument, value in zip(written.values(), outputs):
        argument.term = Term(value)


def _info(name: str, dtype: DType, *arguments: _Argument) -> Term:
    """Call a routine whose last argument is `info`, and return that."""
    written = _integers(1)
    _call(name, dtype, *arguments, written)
    info = written.term.pick(0, 0)
    message = f"LAPACK's {_PREFIXES[dtype.name]}{name} refused its argument number {{}}"
    ops.check((info >= 0).value, ops.Failure(LinAlgError, message), (-info).value)
    return info.cast(INT64)


def _run(name: str, dtype: DType, *arguments: _Argument) -> Term:
    """The same, but return whether all is well."""
    return _info(name, dtype, *arguments).eq(0)


def _run_with_work(name: str, a: Term, *arguments: _Argument | _Work) -> Term:
    """Ask a routine how much workspace it wants for the matrix `a`, and then run it with that."""
    answers = {k: _space(x.dtype, 1) for k, x in enumerate(arguments) if isinstance(x, _Work)}
    question: list[_Argument] = []
    for k, x in enumerate(arguments):
        if isinstance(x, _Work):
            _check_fits(x.least)
            question += [answers[k], -1]
        elif isinstance(x, Term | _Written):  # A query reads no array, so none is copied for it.
            term = x if isinstance(x, Term) else x.term
            question.append(_space(term.dtype, 1) if term.rank else term)
        else:
            question.append(x)
    _run(name, a.dtype, *question)
    given: list[_Argument] = []
    for k, x in enumerate(arguments):
        if isinstance(x, _Work):
            length = _granted(answers[k].term.pick(0, 0), x.least, sizes.product(a.shape))
            given += [_space(x.dtype, length), length]
        else:
            given.append(x)
    return _run(name, a.dtype, *given)


def _granted(wanted: Term, least: Size, elements: Size) -> Size:
    """A workspace's length. The answer to a query may have overflowed, or been rounded down, and
    for a thin matrix it counts blocks that are far larger than the matrix."""
    limit = min(int(np.iinfo(lapack_integer()).max), 2**53)
    most = f.minimum(f.size_term(least + 2 * elements + _SPARE), limit).cast(FLOAT64)
    length = f.minimum(wanted.real.cast(FLOAT64), most).cast(INT64)
    return sizes.positive(ops.as_size(f.maximum(length, f.size_term(least)).value))


def _stride(length: Size) -> Size:
    return sizes.maximum(length, 1)


def _lengths(a: Term) -> Shape:
    _check_fits(*a.shape)
    return a.shape


def lu(a: Term) -> list[Term]:
    m, n = _lengths(a)
    packed, pivots = _Written(a.mT), _integers(sizes.minimum(m, n))
    _run("getrf", a.dtype, m, n, packed, _stride(m), pivots)  # A zero pivot is no failure here.
    return [packed.term.mT, pivots.term.cast(INT64) - 1]


def solve(a: Term, b: Term) -> list[Term]:
    n, columns = _lengths(b)
    x, pivots = _Written(b.mT), _integers(n)
    fine = _run("gesv", a.dtype, n, columns, _Written(a.mT), _stride(n), pivots, x, _stride(n))
    return [x.term.mT, fine]


def _solve_symmetric(a: Term, b: Term, lower: bool, conjugate: bool) -> list[Term]:
    n, columns = _lengths(b)
    x, name = _Written(b.mT), "hesv" if conjugate and a.is_complex else "sysv"
    system = (n, columns, _Written(a.mT), _stride(n), _integers(n), x, _stride(n))
    fine = _run_with_work(name, a, "L" if lower else "U", *system, _Work(a.dtype, 1))
    return [x.term.mT, fine]


def _solve_by_structure(a: Term, b: Term) -> list[Term]:
    """As SciPy does when it is told nothing: by the best method for what it sees in the matrix."""
    (n, columns), always = _lengths(b), f.number(True, BOOL)

    def lower_triangular() -> list[Term]:  # An upper one comes through `solve` with no swap.
        x = solve_triangular(a, b, lower=True, unit=False)[0]
        return [x, diagonal(a).ne(0).reduce("bit_and", 0)]

    def self_adjoint() -> list[Term]:
        x = _Written(b.mT)
        fine = _run("posv", a.dtype, "U", n, columns, _Written(a.mT), _stride(n), x, _stride(n))
        return branch(
            fine, lambda: [x.term.mT, always], lambda: _solve_symmetric(a, b, False, True)
        )

    def general() -> list[Term]:
        if not a.is_complex:
            return solve(a, b)
        symmetric = functools.partial(_solve_symmetric, a, b, lower=False, conjugate=False)
        return branch(a.eq(a.mT), symmetric, lambda: solve(a, b))

    def other() -> list[Term]:
        return branch(a.eq(a.mH), self_adjoint, general)

    return branch(triangle(a, lower=False, strict=True).eq(0), lower_triangular, other)


SOLVERS: dict[str, Callable[[Term, Term], list[Term]]] = {
    "general": solve,
    "by structure": _solve_by_structure,
    "lower symmetric": functools.partial(_solve_symmetric, lower=True, conjugate=False),
    "upper symmetric": functools.partial(_solve_symmetric, lower=False, conjugate=False),
    "lower hermitian": functools.partial(_solve_symmetric, lower=True, conjugate=True),
    "upper hermitian": functools.partial(_solve_symmetric, lower=False, conjugate=True),
}


def solve_triangular(a: Term, b: Term, lower: bool, unit: bool) -> list[Term]:
    """Solves `x.T @ a.T = b.T`, so nothing is copied to transpose it. It cannot fail."""
    n, columns = _lengths(b)
    _, window = ops.unview(a.value)
    flipped = window.steps[0] < window.steps[1] if sizes.static(sum(window.steps, ())) else False
    x, one = _Written(b), f.number(1, a.dtype)
    side, ones = "U" if lower != flipped else "L", "U" if unit else "N"
    matrix = (a.mT if flipped else a, _stride(n))
    if columns == 1:  # This one divides, where the other takes reciprocals that may overflow.
        _call("trsv", a.dtype, side, "N" if flipped else "T", ones, n, *matrix, x, 1)
    else:
        options = ("R", side, "T" if flipped else "N", ones)
        _call("trsm", a.dtype, *options, columns, n, one, *matrix, x, _stride(columns))
    return [x.term]


def cholesky(a: Term, upper: bool) -> list[Term]:
    """The lower factor. With `upper` it is rounded as the upper factor of the transpose is."""
    n, half = _lengths(a)[0], triangle(a, lower=True)
    factor = _Written(half if upper else half.mT)
    fine = _run("potrf", a.dtype, "U" if upper else "L", n, factor, _stride(n))
    return [factor.term if upper else factor.term.mT, fine]


def eigh(a: Term, lower: bool, vectors: bool, driver: str) -> list[Term]:
    """By the routine that SciPy calls `driver`: each gives the vectors signs of its own."""
    if driver == "evr":
        return eigh_within(a, lower, vectors, 0, a.shape[0])
    n, real = _lengths(a)[0], real_of(a.dtype)
    matrix, values = _Written(a.mT), _space(real, n)
    spaces: list[_Argument | _Work]
    if driver == "evd":
        square = n * n if vectors else 0
        spaces = [_Work(a.dtype, (1 if a.is_complex else 2) * square + 6 * n + 1)]
        spaces += [_Work(real, 2 * square + 5 * n + 1)] * a.is_complex
        spaces += [_Work(lapack_integer(), 5 * n + 3)]
    else:
        spaces = [_Work(a.dtype, 3 * n + 1), *[_space(real, 3 * n + 1)] * a.is_complex]
    options = ("V" if vectors else "N", "L" if lower else "U")
    name = ("he" if a.is_complex else "sy") + ("evd" if driver == "evd" else "ev")
    fine = _run_with_work(name, a, *options, n, matrix, _stride(n), values, *spaces)
    return [values.term, *[matrix.term.mT] * vectors, fine]


def eigh_within(a: Term, lower: bool, vectors: bool, start: Size, count: Size) -> list[Term]:
    """`count` eigenpairs, from the one at `start`."""
    n, real = _lengths(a)[0], real_of(a.dtype)
    _check_fits(start + count, -start, count)
    matrix, finite = _finite(triangle(a, lower))
    values, rows = _space(real, n), _space(a.dtype, count if vectors else 1, n)
    zero = f.number(0, real)
    options = ("V" if vectors else "N", "I", "L" if lower else "U")
    inputs: list[_Argument] = [n, matrix, _stride(n), zero, zero, start + 1, start + count, zero]
    outputs: list[_Argument] = [_integers(1), values, rows, _stride(n), _integers(2 * n + 2)]
    spaces: list[_Work] = [_Work(a.dtype, 26 * n + 1), *[_Work(real, 24 * n + 1)] * a.is_complex]
    spaces += [_Work(lapack_integer(), 10 * n + 1)]
    name = "heevr" if a.is_complex else "syevr"
    fine = _run_with_work(name, a, *options, *inputs, *outputs, *spaces)
    return [values.term.narrow(0, 0, count), *[rows.term.mT] * vectors, fine & finite]


def _finite(a: Term) -> tuple[_Written, Term]:
    """The operand of a routine that may never return from an infinity, and whether it has none."""
    finite = all_finite(a)
    return _Written(f.where(finite, a.mT, 0)), finite.reshape()


def eig(a: Term, vectors: bool) -> list[Term]:
    n, real = _lengths(a)[0], real_of(a.dtype)
    (matrix, finite), right = _finite(a), _space(a.dtype, n if vectors else 1, n)
    parts = [_space(a.dtype, n) for _ in range(1 if a.is_complex else 2)]
    inputs: list[_Argument] = ["N", "V" if vectors else "N", n, matrix, _stride(n)]
    outputs: list[_Argument] = [*parts, _space(a.dtype, 1), 1, right, _stride(n)]
    spaces: list[_Argument | _Work] = [_Work(a.dtype, 4 * n + 1)]
    spaces += [_space(real, 2 * n + 1)] * a.is_complex
    fine = _run_with_work("geev", a, *inputs, *outputs, *spaces)
    values, rows = parts[0].term, right.term
    if not a.is_complex:
        values = f.make_complex(values, parts[1].term)
    if vectors and not a.is_complex:
        # A conjugate pair of vectors is stored as one row of real parts and one of imaginary parts.
        side, own = values.imag.new_axis(1), f.iota((n, 1))
        real_rows = f.take(rows, f.where(side < 0, f.maximum(own - 1, 0), own), 0)
        imag_rows = f.take(rows, f.where(side > 0, f.minimum(own + 1, f.size_term(n - 1)), own), 0)
        rows = f.make_complex(
            real_rows, f.where(side < 0, -imag_rows, f.where(side > 0, imag_rows, 0))
        )
    return [values, *[rows.mT] * vectors, fine & finite]


def svd(a: Term, mode: str, driver: str) -> list[Term]:
    (m, n), real = _lengths(a), real_of(a.dtype)
    short, long = sizes.minimum(m, n), sizes.maximum(m, n)
    (matrix, finite), values = _finite(a), _space(real, short)
    if mode == "complete":  # The routine leaves these alone if the matrix is empty.
        u, vh = _Written(eye(m, m, a.dtype)), _Written(eye(n, n, a.dtype))
    elif mode == "reduced":
        u, vh = _space(a.dtype, short, m), _space(a.dtype, n, short)
    else:
        u, vh = _space(a.dtype, 1, 1), _space(a.dtype, 1, 1)
    job = {"complete": "A", "reduced": "S", "values": "N"}[mode]
    outputs = (values, u, _stride(u.term.shape[1]), vh, _stride(vh.term.shape[1]))
    least, reals = 10 * short + long + 1, 7 * short + 1
    if driver == "gesdd" and mode != "values":
        least += (1 if a.is_complex else 4) * short * short
        reals += (5 * short + 2 * long) * short
    spaces: list[_Argument | _Work] = [_Work(a.dtype, least)]
    if a.is_complex:
        spaces.append(_space(real, reals))
    if driver == "gesdd":
        _check_fits(5 * short * short + 7 * short if mode != "values" and a.is_complex else 0)
        spaces.append(_integers(8 * short + 1))
    name, jobs = ("gesdd", [job]) if driver == "gesdd" else ("gesvd", [job, job])
    fine = _run_with_work(name, a, *jobs, m, n, matrix, _stride(m), *outputs, *spaces)
    return [values.term, *[u.term.mT, vh.term.mT] * (mode != "values"), fine & finite]


def qr(a: Term, complete: bool) -> list[Term]:
    """`q` and `r`. It cannot fail."""
    m, n = _lengths(a)
    short = sizes.minimum(m, n)
    width = m if complete else short
    packed, scales = _Written(a.mT), _space(a.dtype, short)
    _run_with_work("geqrf", a, m, n, packed, _stride(m), scales, _Work(a.dtype, _stride(n)))
    q = _Written(padded(packed.term.narrow(0, 0, short), width, m))
    name, work = "ungqr" if a.is_complex else "orgqr", _Work(a.dtype, _stride(width))
    _run_with_work(name, q.term, m, width, short, q, _stride(m), scales.term, work)
    return [q.term.mT, triangle(packed.term.mT.narrow(0, 0, width), lower=False)]


# These take a band, as `bands.py` stores it, and give the solution, `info` and the factors.


def _solve_band(band: Term, b: Term, upper: Size) -> list[Term]:
    (n, columns), width = _lengths(b), band.shape[0]
    lower = sizes.positive(width - 1 - upper)
    _check_fits(width + lower)
    room = Term(ops.full((n, lower), 0, band.dtype))  # For what the row swaps move up.
    packed, pivots, x = _Written(f.concat([room, band.mT], 1)), _integers(n), _Written(b.mT)
    matrix = (packed, width + lower, pivots)
    info = _info("gbsv", b.dtype, n, lower, upper, columns, *matrix, x, _stride(n))
    return [x.term.mT, info, packed.term.mT, pivots.term.cast(INT64) - 1]


def _diagonals(band: Term, upper: Size) -> list[Term]:
    """The three diagonals, from the lowest."""
    n = band.shape[1]
    short = sizes.positive(n - 1)
    below, above = band.pick(0, upper + 1), band.pick(0, upper - 1)
    return [below.narrow(0, 0, short), band.pick(0, upper), above.narrow(0, n - short, short)]


def _solve_tridiagonal(band: Term, b: Term, upper: Size) -> list[Term]:
    (n, columns), x = _lengths(b), _Written(b.mT)
    parts = list(map(_Written, _diagonals(band, upper)))
    info = _info("gtsv", b.dtype, n, columns, *parts, x, _stride(n))
    return [x.term.mT, info, *(part.term for part in parts)]


def _solve_definite_band(band: Term, b: Term, upper: Size) -> list[Term]:
    (n, columns), rows = _lengths(b), sizes.positive(upper) + 1
    _check_fits(rows)
    half, x = _Written(band.narrow(0, 0, rows).mT), _Written(b.mT)
    info = _info("pbsv", b.dtype, "U", n, upper, columns, half, rows, x, _stride(n))
    return [x.term.mT, info, half.term.mT]


def _solve_definite_tridiagonal(band: Term, b: Term, upper: Size) -> list[Term]:
    (n, columns), x, (below, middle, _) = _lengths(b), _Written(b.mT), _diagonals(band, upper)
    parts = [_Written(middle.real), _Written(below)]
    info = _info("ptsv", b.dtype, n, columns, *parts, x, _stride(n))
    return [x.term.mT, info, *(part.term for part in parts)]


BAND_SOLVERS = {
    "gbsv": _solve_band,
    "gtsv": _solve_tridiagonal,
    "pbsv": _solve_definite_band,
    "ptsv": _solve_definite_tridiagonal,
}
