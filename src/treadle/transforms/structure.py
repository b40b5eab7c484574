"""The derivative rules of the primitives that move or combine elements.

The transposes of `view`, `gather` and `matmul` are in `reverse`, since they add to a cotangent
where these only give one.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

from treadle.graph import ops, sizes
from treadle.graph.dtypes import INT64
from treadle.graph.ir import Value
from treadle.graph.sizes import Size
from treadle.graph.window import Window
from treadle.transforms.editing import resized, zeros_like
from treadle.transforms.rules import Tangents, jvp_rule, linear, or_zeros, sum_of, vjp_rule

Values: TypeAlias = Sequence[Value]

linear(ops.VIEW, ops.RESHAPE, ops.CONCAT, ops.UPDATE, ops.GATHER)


@vjp_rule(ops.RESHAPE)
def _reshape_back(inputs: Values, outputs: Values, cts: Values, **_: Any) -> Tangents:
    return [ops.reshape(cts[0], inputs[0].shape)]


@vjp_rule(ops.CONCAT)
def _concat_back(inputs: Values, outputs: Values, cts: Values, *, axis: int) -> Tangents:
    starts = ops.offsets(inputs, axis)
    return [ops.narrow(cts[0], axis, start, x.shape[axis]) for x, start in zip(inputs, starts)]


@vjp_rule(ops.UPDATE)
def _update_back(
    inputs: Values, outputs: Values, cts: Values, *, window: Window, how: str
) -> Tangents:
    written = ops.copy(ops.view(cts[0], window))
    return [ops.update(cts[0], zeros_like(written), window) if how == "set" else cts[0], written]


@jvp_rule(ops.MATMUL)
def _matmul(inputs: Values, outputs: Values, tangents: Tangents) -> Tangents:
    (a, b), (da, db) = inputs, tangents
    return [sum_of(da and ops.matmul(da, b), db and ops.matmul(a, db))]


def _unreduced(y: Value, x: Value, axes: Sequence[int]) -> Value:
    return ops.broadcast(y, x.shape, [a for a in range(x.rank) if a not in axes])


def _extremes(x: Value, how: str, axes: Sequence[int]) -> tuple[Value, Value]:
    """Which elements are the maximum or minimum, and how many of them share it.

    The extreme is found again: an `x` that was computed again may round differently.
    """
    hits = ops.eq(x, _unreduced(ops.reduce(x, how, axes), x, axes))
    return hits, ops.reduce(ops.select(hits, 1, zeros_like(x)), "add", axes)


@jvp_rule(ops.REDUCE)
def _reduce(
    inputs: Values, outputs: Values, ts: Values, *, how: str, axes: Sequence[int]
) -> Tangents:
    if how == "add":
        return [ops.reduce(ts[0], "add", axes)]
    hits, count = _extremes(inputs[0], how, axes)
    return [ops.div(ops.reduce(ops.select(hits, ts[0], 0), "add", axes), ops.maximum(count, 1))]


@vjp_rule(ops.REDUCE)
def _reduce_back(
    inputs: Values, outputs: Values, cts: Values, *, how: str, axes: Sequence[int]
) -> Tangents:
    if how == "add":
        return [_unreduced(cts[0], inputs[0], axes)]
    hits, count = _extremes(inputs[0], how, axes)
    share = ops.div(cts[0], ops.maximum(count, 1))
    return [ops.select(hits, _unreduced(share, inputs[0], axes), 0)]


def _scattered_extremes(inputs: Values, how: str) -> tuple[Value, Value, Value]:
    """Which old and which new elements are the result, and how many share each of its places."""
    x, new, *indices = inputs
    out = ops.scatter(x, new, indices, how)
    old_hits, new_hits = ops.eq(x, out), ops.eq(new, ops.gather(out, indices))
    old, more = (ops.cast(hits, dtype=x.dtype) for hits in (old_hits, new_hits))
    return old_hits, new_hits, ops.maximum(ops.scatter(old, more, indices, "add"), 1)


@jvp_rule(ops.SCATTER)
def _scatter(inputs: Values, outputs: Values, tangents: Tangents, *, how: str) -> Tangents:
    dx, dnew = map(or_zeros, tangents[:2], inputs[:2])
    if how in ("set", "add"):
        return [ops.scatter(dx, dnew, inputs[2:], how)]
    old_hits, new_hits, count = _scattered_extremes(inputs, how)
    dx, dnew = ops.select(old_hits, dx, 0), ops.select(new_hits, dnew, 0)
    return [ops.div(ops.scatter(dx, dnew, inputs[2:], "add"), count)]


@vjp_rule(ops.SCATTER)
def _scatter_back(inputs: Values, outputs: Values, cts: Values, *, how: str) -> Tangents:
    ct, indices = cts[0], inputs[2:]
    if how not in ("set", "add"):
        old_hits, new_hits, count = _scattered_extremes(inputs, how)
        share = ops.div(resized(ct, count.shape), count)
        return [ops.select(old_hits, share, 0), ops.select(new_hits, ops.gather(share, indices), 0)]
    written = ops.gather(ct, indices)
    if how == "add":
        return [ct, written]
    # Only the last write to a place counts. Writing each one's number there tells which that is.
    numbers = ops.reshape(ops.iota([sizes.product(written.shape)]), written.shape)
    last = ops.gather(ops.scatter(ops.empty(ct.shape, INT64), numbers, indices), indices)
    cleared = ops.scatter(ct, zeros_like(written), indices)
    return [cleared, ops.select(ops.eq(last, numbers), written, 0)]


# A closed form for the derivative of a product divides by its factors, which may be zero. These
# definitions multiply one factor at a time instead, and are differentiated like any loop.


def running_product(x: Value, *, how: str, axes: Sequence[int]) -> Value:
    for axis in reversed(axes):

        def step(i: Size, carry: list[Value], x: Value = x, axis: int = axis) -> list[Value]:
            return [ops.mul(carry[0], ops.pick(x, axis, i))]

        ones = ops.full(x.shape[:axis] + x.shape[axis + 1 :], 1, x.dtype)
        x = ops.loop(x.shape[axis], [ones], step)[0]
    return x


def scattered_product(x: Value, *operands: Value, how: str) -> Value:
    count = sizes.product(operands[0].shape)
    factors, *indices = (ops.reshape(operand, [count]) for operand in operands)

    def step(i: Size, carry: list[Value]) -> list[Value]:
        place = Window((), tuple(ops.as_size(ops.pick(index, 0, i)) for index in indices), ())
        new = ops.mul(ops.view(carry[0], place), ops.pick(factors, 0, i))
        return [ops.update(carry[0], new, place)]

    return ops.loop(count, [x], step)[0]
