"""Norms, and what else measures a matrix."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from treadle.errors import located
from treadle.graph import formula as f
from treadle.graph import ops
from treadle.graph.dtypes import FLOAT32, FLOAT64, INT64, kind, real_of
from treadle.graph.formula import Term
from treadle.library.arranging.shapes import moveaxis
from treadle.library.linalg import primitives
from treadle.library.linalg.arguments import Precision
from treadle.library.linalg.decompositions import svd
from treadle.library.linalg.systems import default_tolerance
from treadle.library.registry import implements
from treadle.library.summaries.reductions import reduction
from treadle.tracing.operands import axes_of, lift, value_of
from treadle.tracing.trace import current
from treadle.tracing.tracer import Tracer, wrap
from treadle.transforms.partials import length


def _order(ord: Any) -> Any:
    """An `ord` argument as a plain value. It picks the formula, so it cannot stay traced."""
    return ord.concrete("the order of a norm").item() if isinstance(ord, Tracer) else ord


def _extreme(x: Term, axes: tuple[int, ...], largest: bool) -> Term:
    if largest:
        top = x.reduce("maximum", *axes, keep=True)
        return f.where(top < 0, 0, top)  # The norm of nothing is 0.
    return Term(reduction("minimum", x.value, axes, keepdims=True))


def _vector_norm(x: Term, ord: Any, axes: tuple[int, ...]) -> Term:
    if isinstance(ord, str):
        raise ValueError(located(f"Invalid norm order {ord!r} for vectors"))
    if ord in (None, 2):
        # For a whole array NumPy takes a dot product, which rounds halves only at its end.
        y = x.cast(FLOAT32) if x.dtype.itemsize == 2 and len(axes) == x.rank else x
        squares = y.real * y.real + y.imag * y.imag if y.is_complex else y * y
        return length(squares.reduce("add", *axes, keep=True).cast(real_of(x.dtype)))
    if ord in (np.inf, -np.inf):
        return _extreme(abs(x), axes, ord > 0)
    if ord in (0, 1):
        terms = abs(x) if ord else x.ne(0).cast(real_of(x.dtype))
        return terms.reduce("add", *axes, keep=True)
    return f.power(f.power(abs(x), ord).reduce("add", *axes, keep=True), 1 / ord)


def _matrix_norm(x: Term, ord: Any, rows: int, columns: int) -> Term:
    if ord in (None, "fro", "f"):
        return _vector_norm(x, 2, (rows, columns))
    if ord in (1, -1, np.inf, -np.inf):
        summed, other = (rows, columns) if abs(ord) == 1 else (columns, rows)
        return _extreme(abs(x).reduce("add", summed, keep=True), (other,), ord > 0)
    if ord not in (2, -2, "nuc"):
        raise ValueError(located(f"Invalid norm order {ord!r} for matrices"))
    stack = moveaxis(
        wrap(x.cast(np.result_type(x.dtype, FLOAT32)).value), (rows, columns), (-2, -1)
    )
    s = Term(value_of(svd(stack, compute_uv=False)))
    found = s.reduce("add", -1) if ord == "nuc" else _extreme(s, (s.rank - 1,), ord > 0)
    return found.reshape(*(1 if k in (rows, columns) else n for k, n in enumerate(x.shape)))


def _norm(x: Any, ord: Any, axes: tuple[int, ...], keepdims: bool, of_matrices: bool) -> Any:
    own = lift(x).dtype if kind(lift(x).dtype) in "fc" else FLOAT64
    term, ord = Term(value_of(x, own)), _order(ord)
    found = _matrix_norm(term, ord, *axes) if of_matrices else _vector_norm(term, ord, axes)
    if not keepdims:
        found = found.reshape(*(n for k, n in enumerate(term.shape) if k not in axes))
    return wrap(found.cast(real_of(own)).value)


@implements(np.linalg.norm)
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    axes = axes_of(axis, lift(x).ndim)
    if len(axes) not in (1, 2) and not (axis is None and ord is None):
        raise ValueError(located(f"a norm is taken over one or two axes, not {len(axes)}"))
    return _norm(x, ord, axes, keepdims, len(axes) == 2)


@implements(np.linalg.vector_norm)
def vector_norm(x: Any, /, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    return _norm(x, ord, axes_of(axis, lift(x).ndim), keepdims, of_matrices=False)


@implements(np.linalg.matrix_norm)
def matrix_norm(x: Any, /, *, keepdims: bool = False, ord: Any = "fro") -> Any:
    return norm(x, ord, (-2, -1), keepdims)


@implements(np.linalg.cond)
def cond(x: Any, p: Any = None) -> Any:
    types, ord = Precision(x), _order(p)
    a = types.matrix(x)
    if 0 in map(current().example, a.shape[-2:]):
        raise LinAlgError(located("cond is not defined on empty arrays"))
    if ord in (None, 2, -2):
        (s,) = primitives.svd(a, mode="values")
        high, low = (_extreme(s, (s.rank - 1,), top).pick(-1, 0) for top in (True, False))
        ratio = low / high if ord == -2 else high / low
    else:
        a = types.square(x)
        first, second = (matrix_norm(wrap(m.value), ord=ord) for m in (a, primitives.inverse(a)))
        ratio = Term(value_of(first * second))
    # A singular matrix gives no number above; only one that holds a NaN should.
    return types.give(
        f.where(f.is_nan(ratio) & ~f.is_nan(a).reduce("bit_or", -2, -1), np.inf, ratio)
    )


@implements(np.linalg.matrix_rank)
def matrix_rank(A: Any, tol: Any = None, hermitian: bool = False, *, rtol: Any = None) -> Any:
    if tol is not None and rtol is not None:
        raise ValueError(located("matrix_rank takes tol or rtol, not both"))
    if lift(A).ndim < 2:
        return wrap(ops.cast(ops.reduce(ops.ne(value_of(A), 0), "bit_or"), dtype=INT64))
    types = Precision(A)
    a = types.matrix(A)
    s = Term(value_of(svd(wrap(a.value), compute_uv=False, hermitian=hermitian)))
    if tol is None:
        limit = types.real(default_tolerance(a, types) if rtol is None else rtol, a)
        limit = limit * s.reduce("maximum", -1)
    else:
        limit = types.real(tol, a)
    return wrap((s > limit.new_axis(-1)).cast(INT64).reduce("add", -1).value)
