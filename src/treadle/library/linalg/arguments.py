"""Checking and converting the arguments of linear algebra functions."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from treadle.errors import located
from treadle.graph.dtypes import FLOAT32, FLOAT64, DType, kind, real_of
from treadle.graph.formula import Term
from treadle.tracing.operands import (
    broadcast_shapes,
    broadcast_to,
    conform,
    describe,
    lift,
    value_of,
)
from treadle.tracing.trace import current
from treadle.tracing.tracer import wrap


class Precision:
    """The dtype of a function's results, and the one that it works in.

    NumPy's functions work in double precision, whatever they are given. SciPy's keep single.
    """

    def __init__(self, *arrays: Any, double: bool = True) -> None:
        own = [lift(x).dtype for x in arrays]
        exact = (FLOAT64 if double or t.itemsize > 2 else FLOAT32 for t in own)
        self.result: DType = np.result_type(
            *(t if kind(t) in "fc" else e for t, e in zip(own, exact))
        )
        self.working: DType = np.result_type(self.result, FLOAT64 if double else FLOAT32)

    @property
    def epsilon(self) -> float:
        return float(np.finfo(np.result_type(self.result, FLOAT32)).eps)

    def matrix(self, a: Any) -> Term:
        term = Term(value_of(a, self.working))
        if term.rank < 2:
            given = f"{term.rank}-dimensional array given"
            raise LinAlgError(located(f"{given}. Array must be at least two-dimensional"))
        return term

    def square(self, a: Any) -> Term:
        term, what = self.matrix(a), "Last 2 dimensions of the array must be square"
        rows, columns = term.shape[-2:]
        if current().example(rows - columns) not in (None, 0):
            raise LinAlgError(located(f"{what}, but its shape is {describe(term.shape)}"))
        size = columns if isinstance(columns, int) else rows
        return Term(conform(term.value, (*term.shape[:-2], size, size), what))

    def system(self, a: Term, b: Any) -> tuple[Term, Term]:
        """A matrix and its right-hand sides, with equal leading axes. A vector becomes a column."""
        sides = Term(value_of(b, self.working))
        sides = sides.new_axis(-1) if sides.rank == 1 else self.matrix(b)
        shapes = f"{describe(a.shape)} and {describe(lift(b).dims)}"
        what = f"a matrix and its right-hand side need as many rows, but have shapes {shapes}"
        rows = conform(sides.value, (*sides.shape[:-2], a.shape[-2], sides.shape[-1]), what)
        batch = broadcast_shapes(a.shape[:-2], sides.shape[:-2])
        a, sides = (Term(broadcast_to(x, (*batch, *x.shape[-2:]))) for x in (a.value, rows))
        return a, sides

    def real(self, x: Any, like: Term) -> Term:
        """A number for each matrix of a stack."""
        return Term(broadcast_to(value_of(x, real_of(self.working)), like.shape[:-2]))

    def give(self, x: Term) -> Any:
        """A result, which stays real, complex or integer."""
        if x.is_complex:
            return wrap(x.cast(np.result_type(self.result, np.complex64)).value)
        return wrap((x.cast(real_of(self.result)) if kind(x.dtype) == "f" else x).value)

    def solution(self, x: Term, b: Any) -> Any:
        """A result that is a vector if the right-hand side was."""
        return self.give(x.pick(-1, 0) if lift(b).ndim == 1 else x)
