"""Small operations on stacks of matrices, as terms."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar

from numpy.linalg import LinAlgError

from treadle.graph import formula as f
from treadle.graph import ops, sizes
from treadle.graph.dtypes import DType
from treadle.graph.formula import Term
from treadle.graph.ir import Value
from treadle.graph.sizes import Shape, Size
from treadle.graph.window import Window

# What a matrix that cannot be factored raises, for a `try` to see. PyTorch has a class of its own.
ERROR: ContextVar[type[Exception]] = ContextVar("error", default=LinAlgError)


def _offsets(rows: Size, columns: Size) -> Term:
    """The number of the diagonal that each element is on."""
    return f.iota((rows, columns), 1) - f.iota((rows, columns), 0)


def eye(rows: Size, columns: Size, dtype: DType) -> Term:
    return _offsets(rows, columns).eq(0).cast(dtype)


def identity(like: Term) -> Term:
    return eye(like.shape[-2], like.shape[-1], like.dtype).broadcast(*like.shape)


def triangle(a: Term, lower: bool, strict: bool = False) -> Term:
    """`a` with zeros outside a triangle, which holds the diagonal unless it is `strict`."""
    offsets = _offsets(*a.shape[-2:])
    return f.where(offsets <= -int(strict) if lower else offsets >= int(strict), a, 0)


def with_diagonal(a: Term, other: Term | complex) -> Term:
    """`a`, but `other` on its diagonal."""
    return f.where(_offsets(*a.shape[-2:]).eq(0), other, a)


def hermitian(a: Term) -> Term:
    """The Hermitian matrix that has `a`'s lower triangle."""
    full = f.where(_offsets(*a.shape[-2:]) <= 0, a, a.mH)
    return with_diagonal(full, a.real.cast(a.dtype)) if a.is_complex else full


def diagonal_window(shape: Shape) -> Window:
    *steps, down, across = Window.whole(shape).steps
    steps.append(tuple(p + q for p, q in zip(down, across)))
    return Window((*shape[:-2], sizes.minimum(*shape[-2:])), (0,) * len(shape), tuple(steps))


def diagonal(a: Term) -> Term:
    return Term(ops.view(a.value, diagonal_window(a.shape)))


def padded(a: Term, rows: Size, columns: Size) -> Term:
    """`a` in the top left corner of a matrix of zeros."""
    shape = (*a.shape[:-2], rows, columns)
    corner = Window.arrange(a.rank, range(a.rank), a.shape)
    return Term(ops.update(ops.full(shape, 0, a.dtype), a.value, corner))


def all_finite(a: Term) -> Term:
    """For each matrix, whether it holds no infinity or NaN."""
    return (f.is_finite(a.real) & f.is_finite(a.imag)).reduce("bit_and", -2, -1, keep=True)


def demand(holds: Term, message: str) -> None:
    """Raise `LinAlgError` unless every element of `holds` is true."""
    ops.check(ops.reduce(holds.value, "bit_and"), ops.Failure(ERROR.get(), message))


def branch(
    test: Term, then: Callable[[], Sequence[Term]], otherwise: Callable[[], Sequence[Term]]
) -> list[Term]:
    """`then()` if every element of `test` is true, and else `otherwise()`."""
    choices = [lambda: [x.value for x in otherwise()], lambda: [x.value for x in then()]]
    return [Term(x) for x in ops.cond(ops.reduce(test.value, "bit_and"), choices)]


def each(function: Callable[..., Sequence[Term]], *stacks: Term, rank: int = 2) -> list[Term]:
    """`function` of each matrix in the stacks, with its results stacked in the same way."""
    if stacks[0].rank == rank:
        return list(function(*stacks))

    def step(index: Size, _: list[Value]) -> list[Value]:
        return [y.value for y in each(function, *(x.pick(0, index) for x in stacks), rank=rank)]

    return [Term(y) for y in ops.loop(stacks[0].shape[0], [], step, hints=ops.Hints(scalar=True))]


def row_order(pivots: Term, rows: Size) -> Term:
    """Which row ends up in each place, when row `k` is swapped with row `pivots[k]` in turn."""

    def one(swaps: Term) -> list[Term]:
        def swap(k: Size, carries: list[Value]) -> list[Value]:
            (order,), other = carries, ops.as_size(swaps.pick(0, k).value)
            whole, moved = Window.whole(order.shape), [ops.pick(order, 0, j) for j in (k, other)]
            order = ops.update(order, moved[1], whole.pick(0, k))
            return [ops.update(order, moved[0], whole.pick(0, other))]

        first = [ops.iota([rows])]
        return [Term(ops.loop(swaps.shape[0], first, swap, hints=ops.Hints(scalar=True))[0])]

    return each(one, pivots, rank=1)[0]
