"""The product of a compressed sparse matrix and a dense one, as a composite.

Row `i` has the elements `data[starts[i]:starts[i + 1]]`, in the columns that `columns` gives. The
arrays come from outside, so every index is checked.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from treadle.graph import formula as f
from treadle.graph import ops, sizes
from treadle.graph.dtypes import INT64, UINT64
from treadle.graph.formula import Term
from treadle.graph.ir import Effect, Primitive, Value, ensure
from treadle.graph.sizes import Size
from treadle.graph.window import Window
from treadle.transforms.rules import Tangents, jvp_rule, sum_of, vjp_rule

_DAMAGED = ops.Failure(IndexError, "an index of this sparse matrix is out of range")


def _within(index: Size, length: Size) -> Size:
    place, limit = (f.size_term(n).cast(UINT64) for n in (index, length))
    return index + ops.require((place < limit).value, _DAMAGED)


def _at(x: Value, index: Size) -> Size:
    return ops.as_size(ops.cast(ops.pick(x, 0, index), dtype=INT64))


def _along_row(
    operands: Sequence[Value], row: Size, width: Size, state: Term, step: Callable[..., Term]
) -> Term:
    """`state = step(place, column, state)` for each element of a row."""
    data, columns, starts = operands
    first, last = (_at(starts, _within(row + k, starts.shape[0])) for k in (0, 1))

    low, high, most = map(f.size_term, (first, last, sizes.minimum(*data.shape, *columns.shape)))
    begin = first + ops.require(((low >= 0) & (low <= high) & (high <= most)).value, _DAMAGED)

    def visit(k: Size, state: Term) -> list[Term]:
        return [step(begin + k, _within(_at(columns, begin + k), width), state)]

    return f.iterate(sizes.positive(last - first), [state], visit)[0]


def _added(total: Term, index: Size, new: Term) -> Term:
    return Term(ops.update(total.value, new.value, Window.whole(total.shape).pick(0, index), "add"))


def _zeros(like: Value, *shape: Size) -> Term:
    return Term(ops.full(shape, 0, like.dtype))


def _expand(*operands: Value, count: Size, transposed: bool) -> Value:
    *matrix, dense = operands
    data, x = Term(matrix[0]), Term(dense)

    def times(place: Size, index: Size) -> Term:
        return data.pick(0, place) * x.pick(0, index)

    def gather(row: Size, _: list[Value]) -> list[Value]:
        def step(place: Size, column: Size, total: Term) -> Term:
            return total + times(place, column)

        return [_along_row(matrix, row, x.shape[0], _zeros(dense, *x.shape[1:]), step).value]

    def scatter(row: Size, total: Term) -> list[Term]:
        def step(place: Size, column: Size, total: Term) -> Term:
            return _added(total, column, times(place, row))

        return [_along_row(matrix, row, count, total, step)]

    if transposed:
        return f.iterate(x.shape[0], [_zeros(dense, count, *x.shape[1:])], scatter)[0].value
    return ops.loop(count, [], gather)[0]


def _infer(
    data: Value, columns: Value, starts: Value, x: Value, *, count: Size, **_: bool
) -> Value:
    ensure(data.rank == columns.rank == starts.rank == 1 <= x.rank and data.dtype == x.dtype)
    return Value(x.dtype, (count, *x.shape[1:]))


PRODUCT = Primitive("sparse_product", _infer, expand=_expand, effect=Effect.MAY_FAIL)


def product(*operands: Value, count: Size, transposed: bool) -> Value:
    """`A @ x` or `A.T @ x`, which has `count` rows, given `data`, `columns`, `starts` and `x`."""
    return ops.emit(PRODUCT, *operands, count=count, transposed=transposed)[0]


@jvp_rule(PRODUCT)
def _forward(
    inputs: Sequence[Value], _: Sequence[Value], ts: Tangents, *, count: Size, transposed: bool
) -> Tangents:
    data, columns, starts, x = inputs
    pairs = [(a, b) for a, b in ((ts[0], x), (data, ts[3])) if a is not None and b is not None]
    terms = (product(a, columns, starts, b, count=count, transposed=transposed) for a, b in pairs)
    return [sum_of(*terms)]


@vjp_rule(PRODUCT)
def _backward(
    inputs: Sequence[Value],
    _: Sequence[Value],
    cts: Sequence[Value],
    *,
    count: Size,
    transposed: bool,
) -> Tangents:
    *matrix, x = inputs
    by_row, by_column = map(Term, (x, cts[0]) if transposed else (cts[0], x))

    def visit(row: Size, total: Term) -> list[Term]:
        def step(place: Size, column: Size, total: Term) -> Term:
            terms = by_row.pick(0, row) * by_column.pick(0, column)
            return _added(total, place, Term(ops.reduce(terms.value, "add")))

        return [_along_row(matrix, row, by_column.shape[0], total, step)]

    (by_data,) = f.iterate(by_row.shape[0], [Term(matrix[0]).like(0)], visit)
    by_x = product(*matrix, cts[0], count=x.shape[0], transposed=not transposed)
    return [by_data.value, None, None, by_x]
