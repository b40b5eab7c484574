"""Which vectors of a factorisation have no derivative, as rounding alone has chosen them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numpy.linalg import LinAlgError

from treadle.graph import formula as f
from treadle.graph import ops, sizes
from treadle.graph.dtypes import FLOAT32, real_of
from treadle.graph.formula import Term
from treadle.graph.ir import Value
from treadle.library.linalg import primitives as p
from treadle.library.linalg.matrices import with_diagonal
from treadle.transforms.undefined import MARKERS, Mark

TIED = ops.Failure(
    LinAlgError,
    "this derivative needs the vectors of eigenvalues or singular values that are equal, or "
    "nearly so, and such vectors have none. Slice them away before they are used, or pass them "
    "through td.stop_gradient",
)
_SPARE = ops.Failure(
    LinAlgError,
    "this derivative needs the extra columns of a complete qr or svd, which are any basis of what "
    "the others leave, and have none. Use the reduced factors",
)
_DEFECTIVE = ops.Failure(
    LinAlgError, "the eigenvalues of a defective matrix, or of nearly one, have no derivative"
)
_HALF_THE_DIGITS = 2.0**-26


def resolution(a: Term, values: Term) -> Term:
    """For each of a matrix's values, how near another must be to count as equal.

    Dividing by a smaller gap would lose half of double precision, or nearly all of single.
    """
    size, widened = abs(values), ops.unview(a.value)[0].made_by(ops.cast)
    largest = size.reduce("maximum", -1, keep=True)
    if real_of((widened.inputs[0] if widened else a).dtype) == FLOAT32:
        return f.maximum(1e-6 * largest, 2e-5 * size)
    return (largest * _HALF_THE_DIGITS).broadcast(*size.shape)


def tied_pairs(a: Term, values: Term) -> Term:
    """Whether `values[i]` and `values[j]` count as equal, but false on the diagonal."""
    near = resolution(a, values)
    near = f.maximum(near.new_axis(-1), near.new_axis(-2))
    return with_diagonal(abs(values.new_axis(-1) - values.new_axis(-2)) <= near, False)


def _tied(a: Term, values: Term) -> Term:
    return tied_pairs(a, values).reduce("bit_or", -1)


def _columns(chosen: Term, like: Value) -> Value:
    return chosen.new_axis(-2).broadcast(*like.shape).value


def _eigh(inputs: Sequence[Value], outputs: Sequence[Value], **_: Any) -> list[Mark | None]:
    tied = _tied(Term(inputs[0]), Term(outputs[0]))
    return [None, *(Mark(_columns(tied, v), TIED) for v in outputs[1:])]


def _eigh_within(
    inputs: Sequence[Value], outputs: Sequence[Value], *, lower: bool, start: Any, **_: Any
) -> list[Mark | None]:
    a = Term(inputs[0])
    tied = _tied(a, p.eigh(a, lower=lower, vectors=True)[0]).narrow(-1, start, outputs[0].shape[-1])
    return [None, *(Mark(_columns(tied, v), TIED) for v in outputs[1:])]


def _eig(inputs: Sequence[Value], outputs: Sequence[Value], **_: Any) -> list[Mark | None]:
    a = Term(inputs[0])
    w, v = p.eig(a, vectors=True)
    # A row of the inverse is as long as its eigenvalue is sensitive.
    defective = ~(abs(p.inverse(v)).reduce("maximum", -1) < 0.1 / _HALF_THE_DIGITS)
    tied = _tied(a, w) | defective.reduce("bit_or", -1, keep=True)
    return [
        Mark(defective.value, _DEFECTIVE),
        *(Mark(_columns(tied, x), TIED) for x in outputs[1:]),
    ]


def is_spare_ambiguous(basis: Term, known: Any) -> Term:
    """One real column that completes a basis is fixed but for its sign. More are not."""
    return f.size_term(basis.shape[-1] - known) > (0 if basis.is_complex else 1)


def _svd(inputs: Sequence[Value], outputs: Sequence[Value], *, mode: str, **_: Any) -> list[Any]:
    if mode == "values":
        return [None]
    a, (s, u, vh) = Term(inputs[0]), map(Term, outputs)
    short, tied, vanishes = s.shape[-1], _tied(a, s), s <= resolution(a, s)

    def marked(basis: Term) -> Term:
        # On the longer side a value of zero is tied with the null space, and it has no phase.
        is_long = f.size_term(basis.shape[-2]) > f.size_term(short)
        own = tied | (vanishes if a.is_complex and basis is u else vanishes & is_long)
        if mode == "complete":
            spare = is_spare_ambiguous(basis, short) | vanishes.reduce("bit_or", -1, keep=True)
            own = f.concat([own, spare.broadcast(*s.shape[:-1], basis.shape[-1] - short)], -1)
        return Term(_columns(own, basis.value))

    return [None, Mark(marked(u).value, TIED), Mark(marked(vh.mT).mT.value, TIED)]


def _qr(inputs: Sequence[Value], outputs: Sequence[Value], *, complete: bool) -> list[Mark | None]:
    if not complete:
        return [None, None]
    q, short = Term(outputs[0]), sizes.minimum(*inputs[0].shape[-2:])
    spare = (f.iota(q.shape, -1) >= f.size_term(short)) & is_spare_ambiguous(q, short)
    return [Mark(spare.value, _SPARE), None]


MARKERS.update({p.eigh: _eigh, p.eigh_within: _eigh_within, p.eig: _eig, p.svd: _svd, p.qr: _qr})
