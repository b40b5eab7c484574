"""The stable order of integer keys, along their last axis."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from treadle.graph import ops, sizes
from treadle.graph.dtypes import INT64, UINT64, Array
from treadle.graph.ir import Primitive, Value
from treadle.graph.layout import foldable
from treadle.graph.sizes import Size
from treadle.graph.window import Window
from treadle.library.order.searching import bit_length, tally, true_positions
from treadle.library.summaries.reductions import running
from treadle.transforms.rules import batches_leading_axes

_SHORT = 64  # Up to this length, comparing every pair in vectors is the quickest way.
_LONG = 1 << 13  # From this length on, wide digits pay for their larger table.
_SPARE_BITS = 22  # How many more leading bits than an index has are enough to part most keys.
_SCALAR = ops.Hints(scalar=True)


def _element(x: Value, index: Value) -> Value:
    return ops.pick(x, 0, ops.as_size(index))


def _with_element(x: Value, index: Value, new: Value) -> Value:
    return ops.update(x, new, Window.whole(x.shape).pick(0, ops.as_size(index)))


def _dealt(items: Value, bucket_of: Callable[[Value], Value], starts: Value) -> Value:
    """The items, each put in turn at the next free place of its bucket."""

    def deal(index: Size, state: list[Value]) -> list[Value]:
        free, result = state
        item = ops.pick(items, 0, index)
        bucket = bucket_of(item)
        place = _element(free, bucket)
        return [_with_element(free, bucket, ops.add(place, 1)), _with_element(result, place, item)]

    return ops.loop(items.shape[0], [starts, ops.empty(items.shape, INT64)], deal, hints=_SCALAR)[1]


def _by_counting(keys: Value) -> Value:
    """Equal keys go one after another, from the number of keys that are smaller."""
    other, own = (ops.broadcast(keys, keys.shape * 2, [axis]) for axis in (0, 1))
    smaller = ops.reduce(ops.cast(ops.lt(other, own), dtype=keys.dtype), "add", [0])
    smaller, places = ops.copy(ops.cast(smaller, dtype=INT64)), ops.iota(keys.shape)
    return _dealt(places, lambda index: _element(smaller, index), places)


def _by_digits(words: Value, first: Value, count: Value) -> Value:
    """A radix sort of words by `count` of their bits, from the `first` up."""
    is_short = ops.lt(ops.size_value(words.shape[0]), _LONG)
    width = ops.select(is_short, ops.size_value(8), ops.size_value(11))
    buckets = ops.shift_left(1, width)

    def one_pass(index: Size, state: list[Value]) -> list[Value]:
        shift = ops.add(first, ops.mul(width, ops.size_value(index)))

        def digit(x: Value) -> Value:
            return ops.bit_and(_shifted(x, shift), ops.sub(buckets, 1))

        counts = tally((sizes.positive(ops.as_size(buckets)),), [digit(state[0])])
        return [_dealt(state[0], digit, ops.sub(running("add", counts, 0), counts))]

    passes = sizes.positive(ops.as_size(_digits(count, width)))
    return ops.loop(passes, [words], one_pass, hints=_SCALAR)[0]


# Sorts words that are in order by their bits below the `first`, and have only `count` above those.
_SORT_WORDS = Primitive(
    "sort_words",
    lambda words, first, count: Value(INT64, words.shape),
    expand=_by_digits,
    late=True,
)


def _digits(bits: Value, width: Value) -> Value:
    return ops.floordiv(ops.add(bits, ops.sub(width, 1)), width)


def _shifted(x: Value, count: Value) -> Value:
    """`x >> count`, with zeros coming in."""
    x, count = (ops.bitcast(z, dtype=UINT64) for z in (x, count))
    return ops.bitcast(ops.shift_right(x, count), dtype=INT64)


def _lowest_bits(x: Value, count: Value) -> Value:
    return ops.bit_and(x, ops.sub(ops.shift_left(1, count), 1))


def _repaired(order: Value, keys: Value, prefixes: Value) -> list[Value]:
    """Finish by insertion an order that is right but where neighbours have one prefix.

    Returns whether that took too many moves and was given up, and the order so far.
    """
    (length,) = order.shape
    pairs = (ops.narrow(prefixes, 0, k, sizes.positive(length - 1)) for k in (0, 1))
    suspects = true_positions(ops.eq(*pairs))

    def insert(index: Size, state: list[Value]) -> list[Value]:
        _, moves, order = state
        start = ops.add(ops.pick(suspects, 0, index), 1)
        item = _element(order, start)

        def is_misplaced(order: Value, place: Value) -> Value:
            before = _element(order, ops.maximum(ops.sub(place, 1), 0))
            is_smaller = ops.lt(_element(keys, item), _element(keys, before))
            return ops.bit_and(ops.lt(0, place), is_smaller)

        def make_room(_: Size, state: list[Value]) -> list[Value]:
            _more, place, order = state
            earlier = ops.sub(place, 1)
            order = _with_element(order, place, _element(order, earlier))
            return [is_misplaced(order, earlier), earlier, order]

        first = [is_misplaced(order, start), start, order]
        _, place, order, trips = ops.loop(ops.FOREVER, first, make_room, exits=True, hints=_SCALAR)
        moves = ops.add(moves, trips)
        return [ops.le(moves, ops.size_value(length)), moves, _with_element(order, place, item)]

    first = [ops.constant(True), ops.size_value(0), order]
    is_done, _, order, _ = ops.loop(suspects.shape[0], first, insert, exits=True, hints=_SCALAR)
    return [ops.invert(is_done), order]


def _by_bits(keys: Value) -> Value:
    """Sorts of words that hold some bits of a key above its position.

    The leading bits alone nearly always decide, so they are tried first. If that fails, all the
    bits are sorted, from the lowest up, in as many rounds as it takes to fit them in a word.
    """
    keys, length = ops.cast(keys, dtype=INT64), ops.size_value(keys.shape[0])
    offsets = ops.sub(keys, ops.reduce(keys, "minimum"))
    used = ops.reduce(offsets, "bit_or")
    lowest, top = ops.sub(bit_length(ops.bit_xor(used, ops.sub(used, 1))), 1), bit_length(used)
    index_bits = bit_length(length)
    room = ops.sub(63, index_bits)
    leading = ops.add(index_bits, _SPARE_BITS)

    def one_round(index: Size, state: list[Value]) -> list[Value]:
        _, start, order = state
        count = ops.minimum(ops.sub(top, start), room)
        bits = _lowest_bits(_shifted(ops.gather(offsets, [order]), start), count)
        words = ops.bit_or(ops.shift_left(bits, index_bits), ops.iota(keys.shape))
        (words,) = ops.emit(_SORT_WORDS, words, index_bits, count)
        order = ops.gather(order, [_lowest_bits(words, index_bits)])
        is_guess = ops.bit_and(ops.eq(ops.size_value(index), 0), ops.lt(lowest, start))
        stop = ops.add(start, count)
        more, order = ops.cond(
            is_guess,
            [
                lambda: [ops.lt(stop, top), order],
                lambda: _repaired(order, keys, _shifted(words, index_bits)),
            ],
        )
        return [more, ops.select(is_guess, lowest, stop), order]

    start = ops.maximum(ops.sub(top, ops.minimum(leading, room)), lowest)
    first = [ops.ne(used, 0), start, ops.iota(keys.shape)]
    return ops.loop(ops.FOREVER, first, one_round, exits=True, hints=_SCALAR)[2]


def _expand(keys: Value) -> Value:
    if keys.rank > 1:
        return ops.loop(keys.shape[0], [], lambda i, _: [_expand(ops.pick(keys, 0, i))])[0]
    keys = ops.copy(keys)
    is_long = ops.lt(_SHORT, ops.size_value(keys.shape[0]))
    return ops.cond(is_long, [lambda: [_by_counting(keys)], lambda: [_by_bits(keys)]])[0]


def _evaluate(keys: Array) -> Array:
    return np.argsort(keys, kind="stable")


def _simplify(keys: Value) -> Value | None:
    arrays = foldable([keys])
    return None if arrays is None else ops.constant(_evaluate(arrays[0]))


# The keys are int32 or int64.
ARGSORT = Primitive("argsort", lambda keys: Value(INT64, keys.shape), _evaluate, _simplify, _expand)
batches_leading_axes(ARGSORT)
