"""Derivatives of the linear algebra composites.

Each is the derivative of what is computed: a function that reads one triangle of its operand has
no gradient in the other. Vectors of repeated eigenvalues or singular values have no derivative.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from treadle.graph import formula as f
from treadle.graph import sizes
from treadle.graph.formula import Term
from treadle.graph.ir import Primitive, Value
from treadle.library.linalg import primitives as p
from treadle.library.linalg.matrices import (
    diagonal,
    hermitian,
    padded,
    row_order,
    triangle,
    with_diagonal,
)
from treadle.transforms.rules import Tangents, jvp_rule, vjp_rule

TermRule = Callable[..., Sequence[Term | None]]


def _rule(op: Primitive, register: Callable[..., Any] = jvp_rule) -> Callable[[TermRule], TermRule]:
    """Register `rule(*inputs, outputs, *tangents, **params)`, written on terms."""

    def add(rule: TermRule) -> TermRule:
        def on_values(
            inputs: Sequence[Value], outputs: Sequence[Value], changes: Tangents, **params: Any
        ) -> Tangents:
            given = [None if x is None else Term(x) for x in changes]
            results = rule(*map(Term, inputs), list(map(Term, outputs)), *given, **params)
            return [None if x is None else x.value for x in results]

        register(op)(on_values)
        return rule

    return add


def _residual(da: Term | None, x: Term, db: Term | None) -> Term:
    """`db - da @ x`, which the change of a solution solves for."""
    if da is None:
        assert db is not None
        return db
    return -(da @ x) if db is None else db - da @ x


@_rule(p.solve)
def _solve(a: Term, b: Term, out: list[Term], da: Term, db: Term, *, checked: bool) -> list[Term]:
    return p.solve(a, _residual(da, out[0], db), checked=checked)


@_rule(p.solve, vjp_rule)
def _solve_back(a: Term, b: Term, out: list[Term], dx: Term, *, checked: bool) -> list[Term]:
    (db,) = p.solve(a.mT, dx, checked=checked)
    return [-(db @ out[0].mT), db]


@_rule(p.solve_triangular)
def _triangular(
    a: Term, b: Term, out: list[Term], da: Term | None, db: Term, *, lower: bool, unit: bool
) -> list[Term]:
    da = None if da is None else triangle(da, lower, strict=unit)
    return p.solve_triangular(a, _residual(da, out[0], db), lower=lower, unit=unit)


@_rule(p.solve_triangular, vjp_rule)
def _triangular_back(
    a: Term, b: Term, out: list[Term], dx: Term, *, lower: bool, unit: bool
) -> list[Term]:
    (db,) = p.solve_triangular(a.mT, dx, lower=not lower, unit=unit)
    return [-triangle(db @ out[0].mT, lower, strict=unit), db]


def _over_lower(factor: Term, x: Term, unit: bool = False) -> Term:
    """`inv(factor) @ x`."""
    return p.solve_triangular(factor, x, lower=True, unit=unit)[0]


def _by_upper(x: Term, factor: Term) -> Term:
    """`x @ inv(factor)`."""
    return _over_lower(factor.mT, x.mT).mT


@_rule(p.cholesky)
def _cholesky(a: Term, out: list[Term], da: Term, **_: Any) -> list[Term]:
    (factor,) = out
    inner = _by_upper(_over_lower(factor, hermitian(da)), factor.mH)
    return [factor @ with_diagonal(triangle(inner, lower=True), inner * 0.5)]


@_rule(p.lu)
def _lu(a: Term, out: list[Term], da: Term) -> list[Term | None]:
    (packed, pivots), (m, n) = out, a.shape[-2:]
    short = sizes.minimum(m, n)
    # Both factors are made square, with ones along the rest of the diagonal.
    left = with_diagonal(padded(triangle(packed.narrow(-1, 0, short), lower=True), m, m), 1)
    right = padded(triangle(packed.narrow(-2, 0, short), lower=False), n, n)
    right = with_diagonal(right, f.where(f.iota([n]) < f.size_term(short), right, 1))
    swapped = f.take(da, row_order(pivots, m).new_axis(-1), -2)
    inner = _by_upper(_over_lower(left, swapped, unit=True), right)
    return [left @ triangle(inner, True, strict=True) + triangle(inner, False) @ right, None]


def _inner(a: Term, b: Term) -> Term:
    return (a * b).reduce("add", -2, -1)


def _imaginary(x: Term) -> Term:
    """The imaginary part of `x`, times i."""
    return (x - x.conj()) * 0.5


@_rule(p.det)
def _det(a: Term, out: list[Term], da: Term) -> list[Term]:
    return [_inner(p.cofactors(a)[0], da)]


@_rule(p.cofactors)
def _cofactors(a: Term, out: list[Term], da: Term) -> list[Term]:
    flipped = p.inverse(a).mT
    return [out[0] * _inner(flipped, da).new_axis(-1).new_axis(-1) - out[0] @ da.mT @ flipped]


@_rule(p.slogdet)
def _slogdet(a: Term, out: list[Term], da: Term) -> list[Term | None]:
    change = _inner(p.inverse(a).mT, da)
    return [out[0] * _imaginary(change) if a.is_complex else None, change.real]


def _over_gaps(x: Term, values: Term) -> Term:
    """`x[i, j] / (values[j] - values[i])`, and zero on the diagonal."""
    gaps = with_diagonal(values.new_axis(-2) - values.new_axis(-1), 1)
    return with_diagonal(x, 0) / gaps.cast(x.dtype)


@_rule(p.eigh)
def _eigh(a: Term, out: list[Term], da: Term, *, lower: bool, vectors: bool) -> list[Term]:
    w, v = out if vectors else p.eigh(a, lower=lower, vectors=True)
    moved = hermitian(da if lower else da.mH) @ v
    dw = (v.conj() * moved).reduce("add", -2).real
    return [dw, v @ _over_gaps(v.mH @ moved, w)] if vectors else [dw]


@_rule(p.eig)
def _eig(a: Term, out: list[Term], da: Term, *, vectors: bool) -> list[Term]:
    w, v = out if vectors else p.eig(a, vectors=True)
    (inner,) = p.solve(v, da.cast(v.dtype) @ v, checked=False)
    if not vectors:
        return [diagonal(inner)]
    dv = v @ _over_gaps(inner, w)
    # Each vector keeps its length of 1, and its largest element stays real.
    stretch = (v.conj() * dv).real.reduce("add", -2, keep=True)
    anchor = f.where(v.imag.eq(0), abs(v.real), 0)
    anchor = f.where(anchor.eq(anchor.reduce("maximum", -2, keep=True)), v.real, 0)
    turn = (anchor * dv.imag).reduce("add", -2, keep=True)
    turn = turn / (anchor * anchor).reduce("add", -2, keep=True)
    return [diagonal(inner), dv - v * f.make_complex(stretch, turn)]


def _completed(basis: Term, change: Term) -> Term:
    """The change of a whole basis, given that of its first columns: the rest turn no more than
    they must, as nothing else determines them."""
    known = change.shape[-1]
    rest = basis.narrow(-1, known, basis.shape[-1] - known)
    return f.concat([change, -(basis.narrow(-1, 0, known) @ (change.mH @ rest))], -1)


@_rule(p.svd)
def _svd(a: Term, out: list[Term], da: Term, *, mode: str) -> list[Term]:
    s, left, right = p.svd(a, mode="reduced") if mode == "values" else out
    u, v = left.narrow(-1, 0, s.shape[-1]), right.mH.narrow(-1, 0, s.shape[-1])
    ds = (u.conj() * (da @ v)).reduce("add", -2).real
    if mode == "values":
        return [ds]
    inner, row = u.mH @ (da @ v), s.cast(a.dtype).new_axis(-2)
    over_s = f.where(row.eq(0), 0, 1 / f.where(row.eq(0), 1, row))
    columns, rows = inner * row, inner * row.mT
    du = u @ _over_gaps(columns + columns.mH, s * s) + (da @ v - u @ inner) * over_s
    dv = v @ _over_gaps(rows + rows.mH, s * s) + (da.mH @ u - v @ inner.mH) * over_s
    if a.is_complex:
        du = du + u * _imaginary(diagonal(inner)).new_axis(-2) * over_s
    if mode == "complete":
        du, dv = _completed(left, du), _completed(right.mH, dv)
    return [ds, du, dv.mH]


@_rule(p.qr)
def _qr(a: Term, out: list[Term], da: Term, *, complete: bool) -> list[Term]:
    short = sizes.minimum(*a.shape[-2:])
    q, r = out[0].narrow(-1, 0, short), out[1].narrow(-2, 0, short)
    scaled = _by_upper(da.narrow(-1, 0, short), r.narrow(-1, 0, short))
    inner = q.mH @ scaled
    below = triangle(inner, lower=True, strict=True)
    turn = with_diagonal(below - below.mH, _imaginary(inner) if a.is_complex else 0)
    dq, dr = q @ (turn - inner) + scaled, triangle(q.mH @ da - turn @ r, lower=False)
    return [_completed(out[0], dq), padded(dr, *a.shape[-2:])] if complete else [dq, dr]


@_rule(p.pinv)
def _pinv(
    a: Term, relative: Term, absolute: Term, out: list[Term], da: Term | None, *_: Term
) -> list[Term | None]:
    if da is None:
        return [None] * 3
    x = out[0]
    # Golub and Pereyra's formula, grouped so that no product is square in the longer side twice.
    onto, back = x @ x.mH @ da.mH, da.mH @ x.mH @ x
    dx = onto - (onto @ a + x @ da) @ x + back - x @ a @ back
    return [dx, _svd(a, [], da, mode="values")[0], None]
