"""One matrix at a time through LAPACK, with sizes that may be symbolic.

Our arrays are row-major, so a routine sees the transpose of what it is given. Where that changes
nothing, we use it to save a copy. Where it would change pivots or the signs of vectors, we
transpose first, and get NumPy's. Each function's last result says whether the routine succeeded.
"""

from __future__ import annotations

from dataclasses import dataclass

from treadle.graph import formula as f
from treadle.graph import ops, sizes
from treadle.graph.dtypes import INT32, INT64, UINT8, DType, real_of
from treadle.graph.formula import Term
from treadle.graph.sizes import Size
from treadle.library.linalg.matrices import all_finite, eye, padded, triangle

_PREFIXES = {"float32": "s", "float64": "d", "complex64": "c", "complex128": "z"}
_BLOCK = 64  # The largest block that the routines use; with less workspace they run unblocked.
_REFLECTOR = _BLOCK * (_BLOCK + 1)  # The workspace for one block of reflectors.


@dataclass(eq=False, repr=False)
class _Written:
    """An argument that the routine writes to. After the call, `term` is what it left there."""

    term: Term


def _space(dtype: DType, *shape: Size) -> _Written:
    return _Written(Term(ops.empty(shape, dtype)))


def _call(name: str, dtype: DType, *arguments: Term | _Written | str | Size) -> None:
    values = []
    for x in arguments:
        if isinstance(x, str):
            x = f.number(ord(x), UINT8)
        elif not isinstance(x, Term | _Written):
            x = f.size_term(x).cast(INT32)
        values.append((x.term if isinstance(x, _Written) else x).value)
    written = {k: x for k, x in enumerate(arguments) if isinstance(x, _Written)}
    outputs = ops.lapack(_PREFIXES[dtype.name] + name, values, list(written))
    for argument, value in zip(written.values(), outputs):
        argument.term = Term(value)


def _run(name: str, dtype: DType, *arguments: Term | _Written | str | Size) -> Term:
    """Call a routine whose last argument is `info`, and return whether that says all is well."""
    info = _space(INT32, 1)
    _call(name, dtype, *arguments, info)
    return info.term.pick(0, 0).eq(0)


def _stride(length: Size) -> Size:
    return sizes.maximum(length, 1)


def _work(dtype: DType, length: Size) -> tuple[_Written, Size]:
    return _space(dtype, length), length


def lu(a: Term) -> list[Term]:
    m, n = a.shape
    packed, pivots = _Written(a.mT), _space(INT32, sizes.minimum(m, n))
    _run("getrf", a.dtype, m, n, packed, _stride(m), pivots)
    return [packed.term.mT, pivots.term.cast(INT64) - 1]


def solve(a: Term, b: Term) -> list[Term]:
    n, columns = b.shape
    x, pivots = _Written(b.mT), _space(INT32, n)
    fine = _run("gesv", a.dtype, n, columns, _Written(a.mT), _stride(n), pivots, x, _stride(n))
    return [x.term.mT, fine]


def solve_triangular(a: Term, b: Term, lower: bool, unit: bool) -> list[Term]:
    """Solves `x.T @ a.T = b.T`, so nothing is copied to transpose it. It cannot fail."""
    n, columns = b.shape
    _, window = ops.unview(a.value)
    flipped = window.steps[0] < window.steps[1] if sizes.static(sum(window.steps, ())) else False
    x, one = _Written(b), f.number(1, a.dtype)
    options = ("R", "U" if lower != flipped else "L", "T" if flipped else "N", "U" if unit else "N")
    matrix = a.mT if flipped else a
    _call("trsm", a.dtype, *options, columns, n, one, matrix, _stride(n), x, _stride(columns))
    return [x.term]


def cholesky(a: Term) -> list[Term]:
    n, factor = a.shape[0], _Written(triangle(a, lower=True))
    fine = _run("potrf", a.dtype, "U", n, factor, _stride(n))
    return [factor.term, fine]


def eigh(a: Term, lower: bool, vectors: bool) -> list[Term]:
    n, real = a.shape[0], real_of(a.dtype)
    matrix, values = _Written(a.mT), _space(real, n)
    square = 2 * n * n if vectors else 0
    work = _work(a.dtype, square + (6 + 2 * _BLOCK) * n + _REFLECTOR)
    reals = _work(real, square + 5 * n + 1) if a.is_complex else ()
    options = ("V" if vectors else "N", "L" if lower else "U")
    spaces = (*work, *reals, *_work(INT32, 5 * n + 3))
    name = "heevd" if a.is_complex else "syevd"
    fine = _run(name, a.dtype, *options, n, matrix, _stride(n), values, *spaces)
    return [values.term, *[matrix.term.mT] * vectors, fine]


def _finite(a: Term) -> tuple[_Written, Term]:
    """The operand of a routine that may never return from an infinity, and whether it has none."""
    finite = all_finite(a)
    return _Written(f.where(finite, a.mT, 0)), finite.reshape()


def eig(a: Term, vectors: bool) -> list[Term]:
    n, real = a.shape[0], real_of(a.dtype)
    (matrix, finite), right = _finite(a), _space(a.dtype, n if vectors else 1, n)
    parts = [_space(a.dtype, n) for _ in range(1 if a.is_complex else 2)]
    inputs = ("N", "V" if vectors else "N", n, matrix, _stride(n))
    outputs = (*parts, _space(a.dtype, 1), 1, right, _stride(n))
    work = _work(a.dtype, (4 + 2 * _BLOCK) * n + _REFLECTOR)
    fine = _run(
        "geev", a.dtype, *inputs, *outputs, *work, *[_space(real, 2 * n + 1)] * a.is_complex
    )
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


def svd(a: Term, mode: str) -> list[Term]:
    (m, n), real = a.shape, real_of(a.dtype)
    short, long = sizes.minimum(m, n), sizes.maximum(m, n)
    (matrix, finite), values = _finite(a), _space(real, short)
    if mode == "complete":  # The routine leaves these alone if the matrix is empty.
        u, vh = _Written(eye(m, m, a.dtype)), _Written(eye(n, n, a.dtype))
    elif mode == "reduced":
        u, vh = _space(a.dtype, short, m), _space(a.dtype, n, short)
    else:
        u, vh = _space(a.dtype, 1, 1), _space(a.dtype, 1, 1)
    squares = 0 if mode == "values" else 4 * short * short
    work = _work(a.dtype, squares + (8 + _BLOCK) * (2 * short + long) + _REFLECTOR)
    reals = _space(
        real, (0 if mode == "values" else (5 * short + 2 * long) * short) + 7 * short + 1
    )
    inputs = ({"complete": "A", "reduced": "S", "values": "N"}[mode], m, n, matrix, _stride(m))
    outputs = (values, u, _stride(u.term.shape[1]), vh, _stride(vh.term.shape[1]))
    spaces = (*work, *[reals] * a.is_complex, _space(INT32, 8 * short + 1))
    fine = _run("gesdd", a.dtype, *inputs, *outputs, *spaces)
    return [values.term, *[u.term.mT, vh.term.mT] * (mode != "values"), fine & finite]


def qr(a: Term, complete: bool) -> list[Term]:
    """`q` and `r`. It cannot fail."""
    m, n = a.shape
    short = sizes.minimum(m, n)
    width, length = m if complete else short, _BLOCK * (m + n) + _REFLECTOR
    packed, scales = _Written(a.mT), _space(a.dtype, short)
    _run("geqrf", a.dtype, m, n, packed, _stride(m), scales, *_work(a.dtype, length))
    q = _Written(padded(packed.term.narrow(0, 0, short), width, m))
    name = "ungqr" if a.is_complex else "orgqr"
    _run(name, a.dtype, m, width, short, q, _stride(m), scales.term, *_work(a.dtype, length))
    return [q.term.mT, triangle(packed.term.mT.narrow(0, 0, width), lower=False)]
