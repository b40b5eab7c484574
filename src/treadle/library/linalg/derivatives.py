"""Derivatives of the linear algebra composites.

Each is the derivative of what is computed: a function that reads one triangle of its operand has
no gradient in the other. Vectors of repeated eigenvalues or singular values have no derivative.
These rules leave such pairs out, and `ties` raises an error if that could show.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treadle.graph import formula as f
from treadle.graph import sizes
from treadle.graph.formula import Term
from treadle.graph.ir import Primitive, Value
from treadle.graph.sizes import Size
from treadle.library.linalg import primitives as p
from treadle.library.linalg import unrolled
from treadle.library.linalg.matrices import (
    all_finite,
    branch,
    diagonal,
    hermitian,
    padded,
    row_order,
    triangle,
    with_diagonal,
)
from treadle.library.linalg.ties import is_spare_ambiguous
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
def _solve(a: Term, b: Term, out: list[Term], da: Term, db: Term, **options: Any) -> list[Term]:
    return p.solve(a, _residual(da, out[0], db), **options)


@_rule(p.solve, vjp_rule)
def _solve_back(a: Term, b: Term, out: list[Term], dx: Term, **options: Any) -> list[Term]:
    (db,) = p.solve(a.mT, dx, **options)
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
    if a.shape[-1] in (1, 2):
        return [unrolled.cofactors(da) if a.shape[-1] == 2 else da.like(0)]
    if a.shape[-1] == 3:
        return [unrolled.crossed(a, da) + unrolled.crossed(da, a)]
    flipped = p.inverse(a).mT
    # This formula's two terms cancel as the matrix nears a singular one, where it is as smooth.
    spread = (abs(a) * abs(flipped)).reduce("add", -2, -1, keep=True)
    regular = (spread < float(np.finfo(a.dtype).eps) ** -0.25) | ~all_finite(a)
    flipped = f.where(regular, flipped, 0)
    change = out[0] * _inner(flipped, da).new_axis(-1).new_axis(-1) - out[0] @ da.mT @ flipped

    def by_singular_values() -> list[Term]:
        s, u, vh = p.svd(f.where(regular, 0, a), mode="reduced")
        i, j, k = (f.iota(s.shape[-1:] * 3, axis) for axis in range(3))
        others = f.where(k.eq(i) | k.eq(j), 1, s.new_axis(-2).new_axis(-2)).reduce("mul", -1)
        others, inner = with_diagonal(others, 0).cast(a.dtype), u.mH @ da @ vh.mH
        middle = with_diagonal(-inner.mT * others, others @ diagonal(inner).new_axis(-1))
        turn = (p.det(u)[0] * p.det(vh)[0]).new_axis(-1).new_axis(-1)
        return [f.where(regular, change, turn * (u.conj() @ middle @ vh.conj()))]

    return branch(regular, lambda: [change], by_singular_values)


@_rule(p.slogdet)
def _slogdet(a: Term, out: list[Term], da: Term) -> list[Term | None]:
    change = _inner(p.inverse(a).mT, da)
    return [out[0] * _imaginary(change) if a.is_complex else None, change.real]


def _over(x: Term, divisor: Term) -> Term:
    """`x / divisor`, and zero where that would divide by zero."""
    return f.where(divisor.eq(0), 0, x) / f.where(divisor.eq(0), 1, divisor).cast(x.dtype)


def _over_gaps(x: Term, values: Term) -> Term:
    """`x[i, j] / (values[j] - values[i])`, and zero on the diagonal."""
    return _over(x, with_diagonal(values.new_axis(-2) - values.new_axis(-1), 0))


def _phase_change(v: Term, dv: Term, row: Size) -> Term:
    """How fast each complex vector must be turned back for its element in this row to stay real,
    as LAPACK's does. An element near zero would magnify rounding, and fixes no phase."""
    anchor, change = (x.narrow(-2, row, sizes.minimum(v.shape[-2], 1)) for x in (v, dv))
    rate = _over(change.imag, f.where(abs(anchor.real) > 1e-6, anchor.real, 0))
    return f.make_complex(0, rate.reduce("add", -2, keep=True))


def _keeping_phases(v: Term, dv: Term, lower: bool) -> Term:
    row = 0 if lower else sizes.positive(v.shape[-2] - 1)
    return dv - v * _phase_change(v, dv, row) if v.is_complex else dv


@_rule(p.eigh)
def _eigh(a: Term, out: list[Term], da: Term, *, lower: bool, vectors: bool, **_: Any) -> Any:
    w, v = out if vectors else p.eigh(a, lower=lower, vectors=True)
    moved = hermitian(da if lower else da.mH) @ v
    dw = (v.conj() * moved).reduce("add", -2).real
    return [dw, _keeping_phases(v, v @ _over_gaps(v.mH @ moved, w), lower)] if vectors else [dw]


@_rule(p.eigh_within)
def _eigh_within(
    a: Term, out: list[Term], da: Term, *, lower: bool, vectors: bool, start: Size, count: Size
) -> list[Term]:
    w, v = p.eigh(a, lower=lower, vectors=True)
    own = out[1] if vectors else v.narrow(-1, start, count)
    moved = hermitian(da if lower else da.mH) @ own
    dw = (own.conj() * moved).reduce("add", -2).real
    gaps = w.narrow(-1, start, count).new_axis(-2) - w.new_axis(-1)
    return [dw, _keeping_phases(own, v @ _over(v.mH @ moved, gaps), lower)] if vectors else [dw]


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
    """The change of a whole basis, given that of its first columns."""
    known = change.shape[-1]
    rest = basis.narrow(-1, known, basis.shape[-1] - known)
    rest = f.where(is_spare_ambiguous(basis, known), 0, rest)
    return f.concat([change, -(basis.narrow(-1, 0, known) @ (change.mH @ rest))], -1)


@_rule(p.svd)
def _svd(a: Term, out: list[Term], da: Term, *, mode: str, **_: Any) -> list[Term]:
    s, left, right = p.svd(a, mode="reduced") if mode == "values" else out
    u, v = left.narrow(-1, 0, s.shape[-1]), right.mH.narrow(-1, 0, s.shape[-1])
    ds = (u.conj() * (da @ v)).reduce("add", -2).real
    if mode == "values":
        return [ds]
    (m, n), inner, row = a.shape[-2:], u.mH @ (da @ v), s.new_axis(-2)
    alike = _over_gaps(inner + inner.mH, s) * 0.5
    apart = _over(with_diagonal(inner - inner.mH, 0), row + row.mT) * 0.5
    du, dv, lead = u @ (alike + apart), v @ (alike - apart), f.size_term(m - n)
    if m != n:  # The vectors of the longer side also turn out of their own span.
        du = du + _over(da @ v - u @ inner, f.where(lead > 0, row, 0))
        dv = dv + _over(da.mH @ u - v @ inner.mH, f.where(lead < 0, row, 0))
    if a.is_complex:
        du = du + u * _over(_imaginary(diagonal(inner)).new_axis(-2), row)
        turn = f.where(lead >= 0, _phase_change(v, dv, 0), _phase_change(u, du, 0))
        du, dv = du - u * turn, dv - v * turn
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
    plain = onto - (onto @ a + x @ da) @ x + back - x @ a @ back
    # That takes the values below the cutoff to be zero. Where they are not, they add to it.
    s, kept = out[1], f.iota(out[1].shape, -1) < out[2].new_axis(-1)
    least = f.where(kept, s, np.inf).reduce("minimum", -1, keep=True)
    negligible = kept | (s <= least * float(np.finfo(s.dtype).eps) ** 0.5)

    def with_dropped_values() -> list[Term]:
        _, u, vh = p.svd(a, mode="reduced")
        high, low = s.new_axis(-1), s.new_axis(-2)
        ratio = _over(low, f.where(kept.new_axis(-1) & ~kept.new_axis(-2), high, 0))
        weight = _over(_over(ratio, high - low), high + low)
        same, crossed = ((w + w.mT).cast(a.dtype) for w in (weight * ratio, weight))
        inner = u.mH @ da @ vh.mH
        return [plain + vh.mH @ (inner.mH * same + inner * crossed) @ u.mH]

    (dx,) = branch(negligible, lambda: [plain], with_dropped_values)
    return [dx, _svd(a, [], da, mode="values")[0], None]
