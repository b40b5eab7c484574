"""The primitive under every sort: the stable order of integer keys, along their last axis."""

from __future__ import annotations

import numpy as np

from treadle.graph import ops, sizes
from treadle.graph.dtypes import INT64, Array
from treadle.graph.ir import Primitive, Value
from treadle.graph.layout import foldable
from treadle.graph.sizes import Size
from treadle.graph.window import Window
from treadle.library.reductions import running
from treadle.library.searching import bit_length

_SHORT = 128  # Up to this length, comparing every pair in vectors beats any method that branches.
_LONG = 1 << 13  # From this length on, wide digits pay for their larger table.
_SCALAR = ops.Hints(scalar=True)


def _by_counting(keys: Value) -> Value:
    """Each key's place is the number of keys that come before it."""
    (length,) = keys.shape
    square = (length, length)
    other, own = (ops.broadcast(keys, square, [axis]) for axis in (0, 1))
    earlier = ops.lt(ops.iota(square, 0), ops.iota(square, 1))
    before = ops.bit_or(ops.lt(other, own), ops.bit_and(earlier, ops.eq(other, own)))
    places = ops.reduce(ops.cast(before, dtype=INT64), "add", [0])
    return ops.scatter(ops.empty([length], INT64), ops.iota([length]), [places])


def _by_digits(keys: Value) -> Value:
    """A radix sort from the lowest digit up, over only the digits in which keys differ."""
    (length,) = keys.shape
    unsigned = np.dtype(f"u{keys.dtype.itemsize}")
    keys = ops.bitcast(ops.sub(keys, ops.reduce(keys, "minimum")), dtype=unsigned)
    used = ops.reduce(keys, "bit_or")
    lowest = ops.sub(bit_length(ops.bit_xor(used, ops.sub(used, 1))), 1)
    width = ops.select(ops.lt(ops.size_value(length), _LONG), ops.size_value(8), ops.size_value(11))
    passes = ops.floordiv(ops.add(ops.sub(bit_length(used), lowest), ops.sub(width, 1)), width)
    buckets = ops.shift_left(1, width)
    mask = ops.cast(ops.sub(buckets, 1), dtype=unsigned)

    def sort_by_digit(index: Size, state: list[Value]) -> list[Value]:
        keys, order = state
        shift = ops.cast(ops.add(lowest, ops.mul(width, ops.size_value(index))), dtype=unsigned)

        def digit(x: Value) -> Value:
            return ops.cast(ops.bit_and(ops.shift_right(x, shift), mask), dtype=INT64)

        def move(k: Size, state: list[Value]) -> list[Value]:
            key = ops.pick(keys, 0, k)
            bucket = ops.as_size(digit(key))
            place = ops.pick(state[0], 0, bucket)
            places = [bucket, ops.as_size(place), ops.as_size(place)]
            new = [ops.add(place, 1), key, ops.pick(order, 0, k)]
            return [
                ops.update(x, element, Window.whole(x.shape).pick(0, at))
                for x, element, at in zip(state, new, places)
            ]

        none = ops.full([sizes.positive(ops.as_size(buckets))], 0, INT64)
        counts = ops.scatter(none, ops.full([length], 1, INT64), [digit(keys)], "add")
        starts = ops.sub(running("add", counts, 0), counts)
        moved = [ops.empty([length], unsigned), ops.empty([length], INT64)]
        return ops.loop(length, [starts, *moved], move, hints=_SCALAR)[1:]

    count = sizes.positive(ops.as_size(passes))
    return ops.loop(count, [keys, ops.iota([length])], sort_by_digit, hints=_SCALAR)[1]


def _expand(keys: Value) -> Value:
    if keys.rank > 1:
        return ops.loop(keys.shape[0], [], lambda i, _: [_expand(ops.pick(keys, 0, i))])[0]
    keys = ops.copy(keys)
    is_long = ops.lt(_SHORT, ops.size_value(keys.shape[0]))
    return ops.cond(is_long, [lambda: [_by_counting(keys)], lambda: [_by_digits(keys)]])[0]


def _evaluate(keys: Array) -> Array:
    return np.argsort(keys, kind="stable")


def _simplify(keys: Value) -> Value | None:
    arrays = foldable([keys])
    return None if arrays is None else ops.constant(_evaluate(arrays[0]))


# The keys are int32 or int64.
ARGSORT = Primitive("argsort", lambda keys: Value(INT64, keys.shape), _evaluate, _simplify, _expand)
