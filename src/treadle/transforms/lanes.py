"""Batching the nodes that hold no blocks.

A batched value has the batch as its first axis. That is only how it is seen: in a loop, small
arrays are computed with the batch last, where it is contiguous, and views take them back and forth.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from treadle.graph import ops, sizes
from treadle.graph.dtypes import INT64, kind
from treadle.graph.ir import Node, Primitive, Value
from treadle.graph.sizes import Shape, Size
from treadle.graph.window import Window
from treadle.transforms.editing import Copier, mentions
from treadle.transforms.products import product
from treadle.transforms.rows import Plan
from treadle.transforms.windows import affine, compact, indices_under, on_each_row

_NARROW = 8  # A last axis shorter than this would leave most of a vector empty.
_SMALL = 512  # The most elements in a row that are laid out batch last.


@dataclass(eq=False, repr=False)
class _Number:
    """An int64 value with the operators that `sizes.fold` uses."""

    value: Value

    def __add__(self, other: _Number | int) -> _Number:
        return _Number(ops.add(self.value, _plain(other)))

    def __mul__(self, other: _Number | int) -> _Number:
        return _Number(ops.mul(self.value, _plain(other)))

    __radd__ = __add__


def _plain(number: _Number | int) -> Value:
    return number.value if isinstance(number, _Number) else ops.size_value(number)


def spread_over(flags: Value, like: Value) -> Value:
    """One value for each row, repeated to the shape of a batched value."""
    return ops.broadcast(flags, like.shape, [0])


class LaneBatcher(Copier):
    """`mask` says which rows are running, or is None if all are. At least one always is.

    The other rows compute rubbish, but read only inside arrays, write nothing and never fail.
    """

    def __init__(self, plan: Plan, size: Size) -> None:
        super().__init__()
        self.plan, self.batched, self.rows = plan, plan.batched, size
        self.mask: Value | None = None
        self.in_loop = False

    def expected(self, x: Value) -> Shape:
        if x in self.plan.padded:
            return self(x).shape
        return (self.rows, *self.shape(x.shape)) if x in self.batched else self.shape(x.shape)

    def lanes(self, x: Value) -> Value:
        """The copy of `x` with a batch axis, whether or not it needs one."""
        copy = self(x)
        return copy if x in self.batched else ops.broadcast(copy, (self.rows, *copy.shape))

    def number(self, size: Size) -> Value:
        """A size as a value: one for each row if they differ, else a scalar."""
        if not mentions([size], self.batched):
            return ops.size_value(self.size(size))
        return _plain(
            sizes.fold(
                size,
                lambda symbol: _Number(self(symbol)),
                lambda n: _Number(ops.maximum(_plain(n), 0)),
                lambda a, b: _Number(ops.floordiv(_plain(a), _plain(b))),
            )
        )

    def goes_last(self, x: Value) -> bool:
        """Whether a batched value is better stored with its batch axis last."""
        row = sizes.static(x.shape[1:])
        if not row or not self.in_loop:
            return False
        longest = next((n for n in reversed(row) if n != 1), 1)
        return longest < _NARROW and sizes.at_least(_SMALL, sizes.product(row))

    def each(self, op: Primitive, *operands: Value, **params: object) -> Value:
        """An elementwise primitive on batched values."""
        last = self.goes_last(operands[0])
        return seen(ops.emit(op, *(stored(x, last) for x in operands), **params)[0], last)

    def where(self, flags: Value | None, chosen: Value, other: Value) -> Value:
        """`chosen` in the rows that are flagged, or in all if there are no flags."""
        if flags is None:
            return chosen
        other = ops.broadcast(other, chosen.shape)
        return self.each(ops.select, spread_over(flags, chosen), chosen, other)

    def plain_node(self, node: Node) -> Sequence[Value]:
        op, params = node.op, node.params
        if op is ops.SIZE:
            return [self.number(params["size"])]
        if op is ops.VIEW:
            return [self.view(node.inputs[0], params["window"])]
        if op in (ops.CHECK, ops.REQUIRE):
            return self.check(node)
        inputs = [self.lanes(x) for x in node.inputs]
        if op.elementwise:
            return [self.each(op, *inputs, **params)]
        if op is ops.GATHER:
            return [self.gather(node.inputs[0], self.indices(node.inputs[1:]))]
        if op is ops.SCATTER:
            return [
                self.scatter(inputs[0], inputs[1], self.indices(node.inputs[2:]), params["how"])
            ]
        if op is ops.UPDATE:
            return [self.update(inputs[0], inputs[1], params["window"], params["how"])]
        if op is ops.MATMUL:
            return [self.matmul(*inputs)]
        if op is ops.REDUCE:
            return [self.reduce(inputs[0], params["how"], params["axes"])]
        if op is ops.RESHAPE:
            last, shape = self.goes_last(inputs[0]), self.shape(params["shape"])
            shape = (*shape, self.rows) if last else (self.rows, *shape)
            return [seen(ops.reshape(stored(inputs[0], last), shape), last)]
        if op is ops.CONCAT:
            last = self.goes_last(Value(INT64, self.expected(node.output)))
            joined = ops.concat([stored(x, last) for x in inputs], params["axis"] + (not last))
            return [seen(joined, last)]
        # The rest take leading axes. They know nothing of masks, so they get only running rows.
        if self.mask is not None:
            row = self.first_row(self.mask)
            pairs = zip(inputs, (x in self.batched for x in node.inputs))
            inputs = [self.where(self.mask, x, ops.pick(x, 0, row)) if b else x for x, b in pairs]
        return ops.emit(op, *inputs, **self.params(node))

    def first_row(self, flags: Value) -> Size:
        """The first row that is flagged. There must be one."""
        places = ops.select(flags, ops.iota([self.rows]), ops.size_value(self.rows))
        return ops.as_size(ops.reduce(places, "minimum"))

    def reduce(self, x: Value, how: str, axes: Sequence[int]) -> Value:
        last = self.goes_last(x)
        return seen(ops.reduce(stored(x, last), how, [a + (not last) for a in axes]), last)

    def matmul(self, a: Value, b: Value) -> Value:
        """A tiny product is a few multiplications and additions along the batch."""
        shape, n, inner = (*a.shape[:-1], b.shape[-1]), a.rank, a.shape[-1]
        is_tiny = self.goes_last(Value(a.dtype, shape))
        if not (is_tiny and isinstance(inner, int) and 0 < inner < _NARROW):
            return product(a, b)
        terms = []
        for k in range(inner):
            column = ops.broadcast(ops.pick(a, n - 1, k), shape, range(n - 1))
            row = ops.broadcast(ops.pick(b, n - 2, k), shape, [*range(n - 2), n - 1])
            terms.append(self.each(ops.mul, column, row))
        return functools.reduce(functools.partial(self.each, ops.add), terms)

    def check(self, node: Node) -> Sequence[Value]:
        """One check for all rows, which reports the first row that fails."""
        holds, *details = node.inputs
        failed = self.where(self.mask, ops.invert(self.lanes(holds)), ops.constant(False))
        any_failed = ops.reduce(failed, "bit_or")
        own = [x for x in details if x in self.batched]

        def report() -> list[Value]:
            return [ops.copy(ops.pick(self(x), 0, self.first_row(failed))) for x in own]

        def nothing() -> list[Value]:
            return [ops.empty(self(x).shape[1:], x.dtype) for x in own]

        picked = dict(zip(own, ops.cond(any_failed, [nothing, report]) if own else ()))
        shown = [picked.get(x, self(x)) for x in details]
        return ops.emit(node.op, ops.invert(any_failed), *shown, **node.params)

    def indices(self, indices: Sequence[Value]) -> list[Value]:
        return [
            self.in_range(self.lanes(i)) if i in self.batched else self.lanes(i) for i in indices
        ]

    def in_range(self, index: Value) -> Value:
        """A running row reads the same array, so that array has an element 0."""
        return self.where(self.mask, index, ops.size_value(0))

    def window_indices(self, window: Window, lengths: Shape) -> list[Value]:
        """The indices that a window of each row's own shows, in an array with these lengths."""
        shape = (self.rows, *self.shape(window.shape))

        def number(size: Size) -> Value:
            value = self.number(size)
            return ops.broadcast(value, shape, [0] * value.rank)

        walks = [ops.iota(shape, axis) for axis in range(1, len(shape))]
        found = []
        for length, *column in zip(lengths, window.starts, *window.steps):
            start, *steps = column
            if mentions(column, self.batched):
                found.append(self.in_range(affine(number(start), walks, map(number, steps), shape)))
            else:
                line = Window(window.shape, (start,), tuple(zip(steps))).map(self.size)
                found += indices_under(line, (length,), walks, shape)
        return found

    def gather(self, x: Value, indices: Sequence[Value]) -> Value:
        last = self.goes_last(indices[0])
        indices = [ops.iota(indices[0].shape)] * (x in self.batched) + list(indices)
        return seen(ops.gather(self(x), [stored(i, last) for i in indices]), last)

    def view(self, x: Value, window: Window) -> Value:
        if not mentions(window.sizes(), self.batched):
            return ops.view(self(x), on_each_row(window.map(self.size), self.rows))
        once, axes = compact(window)
        shape = (self.rows, *self.shape(window.shape))
        read = self.gather(x, self.window_indices(once, self(x).shape[x in self.batched :]))
        return ops.broadcast(read, shape, [0, *(axis + 1 for axis in axes)])

    def update(self, x: Value, new: Value, window: Window, how: str) -> Value:
        if mentions(window.sizes(), self.batched):
            return self.scatter(x, new, self.window_indices(window, x.shape[1:]), how)
        window, last = window.map(self.size), self.goes_last(x)
        if self.mask is not None:
            old = ops.view(x, on_each_row(window, self.rows)) if how == "set" else _neutral(how, x)
            new = self.where(self.mask, new, old)
        window = on_each_row(window, self.rows, last)
        return seen(ops.update(stored(x, last), stored(new, last), window, how), last)

    def scatter(self, x: Value, new: Value, indices: Sequence[Value], how: str) -> Value:
        row, last = ops.iota(new.shape), self.goes_last(x)
        indices = [*indices, row] if last else [row, *indices]
        if self.mask is not None:
            old = ops.gather(stored(x, last), indices) if how == "set" else _neutral(how, x)
            new = self.where(self.mask, new, old)
        return seen(ops.scatter(stored(x, last), new, indices, how), last)


def stored(x: Value, last: bool) -> Value:
    """A batched value as it is computed: with its batch axis at the end, if `last`."""
    return ops.move_axis(x, 0, x.rank - 1) if last else x


def seen(x: Value, last: bool) -> Value:
    """The inverse of `stored`."""
    return ops.move_axis(x, x.rank - 1, 0) if last else x


def _neutral(how: str, x: Value) -> Value:
    """What changes no element when it is combined with it; -0.0 is that for a sum."""
    start = ops.identity(how, x.dtype)
    return ops.constant(-start if how == "add" and kind(x.dtype) in "fc" else start, x.dtype)
