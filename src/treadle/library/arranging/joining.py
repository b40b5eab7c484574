"""Joining arrays, splitting them, and repeating, adding or dropping their slices."""

from __future__ import annotations

import itertools
import operator
from typing import Any

import numpy as np

from treadle.errors import ShapeError, TraceError
from treadle.graph import ops, sizes
from treadle.graph.dtypes import BOOL
from treadle.graph.ir import Value
from treadle.graph.sizes import Size
from treadle.graph.window import Window
from treadle.library.arguments import (
    along,
    as_array,
    as_integers,
    as_sequence,
    clamped,
    flat,
    is_listed,
    refuse,
    with_axis,
    with_shape,
)
from treadle.library.arranging.shapes import atleast_3d, concatenate, moveaxis, with_rank
from treadle.library.arranging.taking import taken
from treadle.library.creating.creation import arange, ones
from treadle.library.ndarray.indexing import checked_index, checked_indices, slice_range
from treadle.library.order.searching import tally, true_positions
from treadle.library.order.sorting import stable_order
from treadle.library.registry import implements, method
from treadle.library.storing import stored
from treadle.library.summaries.reductions import running
from treadle.tracing.operands import (
    axis_of,
    broadcast_to,
    length_of,
    lift,
    require,
    shape_of,
    size_of,
    value_of,
)
from treadle.tracing.tracer import Form, Tracer, python_int, wrap


def _pieces(tup: Any, rank: int) -> Any:
    """The arrays of a sequence with at least `rank` axes each, as `atleast_3d` and its kin give.

    A sequence of run-time length stays one array, with the pieces along its first axis.
    """
    if is_listed(tup):
        return [atleast_3d(x) if rank == 3 else with_rank(x, rank) for x in tup]
    rows = lift(tup)
    shape = (1,) * (min(rank, 2) + 1 - rows.ndim) + rows.dims[1:]
    return rows.reshaped((rows.dims[0], *shape, *[1] * (rank - len(shape))))


@implements(np.vstack)
def vstack(tup: Any, *, dtype: Any = None, casting: Any = "same_kind") -> Any:
    return concatenate(_pieces(tup, 2), 0, dtype=dtype, casting=casting)


@implements(np.hstack)
def hstack(tup: Any, *, dtype: Any = None, casting: Any = "same_kind") -> Any:
    pieces = _pieces(tup, 1)
    rank = pieces.ndim - 1 if isinstance(pieces, Tracer) else pieces[0].ndim if pieces else 1
    return concatenate(pieces, int(rank > 1), dtype=dtype, casting=casting)


@implements(np.dstack)
def dstack(tup: Any) -> Any:
    return concatenate(_pieces(tup, 3), 2)


@implements(np.column_stack)
def column_stack(tup: Any) -> Any:
    pieces = _pieces(tup, 1)
    if isinstance(pieces, Tracer):
        return concatenate(pieces[..., None] if pieces.ndim == 2 else pieces, 1)
    return concatenate([x[:, None] if x.ndim == 1 else x for x in pieces], 1)


@implements(np.block)
def block(arrays: Any) -> Any:
    def measure(part: Any) -> tuple[int, int]:
        """How deep the lists are, and the highest rank of an array in them."""
        if isinstance(part, tuple):
            refuse("block takes nested lists, not tuples", TraceError)
        if not isinstance(part, list):
            return 0, lift(part).ndim
        found = [measure(x) for x in part]
        if len({depth for depth, _ in found}) != 1:
            refuse("the lists given to block must be equally deep, and not empty")
        return found[0][0] + 1, max(rank for _, rank in found)

    def join(part: Any, depth: int) -> Any:
        if not depth:
            return with_rank(part, rank)
        return concatenate([join(x, depth - 1) for x in part], -depth)

    depth, rank = measure(arrays)
    rank = max(depth, rank)
    return join(arrays, depth).copy()


@implements(np.append)
def append(arr: Any, values: Any, axis: Any = None) -> Any:
    return concatenate([as_array(arr), as_array(values)], axis)


def _split(ary: Any, cuts: Any, axis: Any, equal: bool) -> list[Any]:
    x = lift(ary)
    axis = axis_of(axis, x.ndim)
    length, whole = x.dims[axis], Window.whole(x.dims)
    if isinstance(cuts, list | tuple | range) or lift(cuts).ndim:
        spans = (slice_range(slice(a, b), length) for a, b in itertools.pairwise([0, *cuts, None]))
        return [x.through(whole.slice(axis, *span)) for span in spans]
    count = operator.index(cuts)
    if count <= 0:
        refuse("the number of sections must be larger than 0", ValueError)
    if equal:
        message = "array split does not result in an equal division"
        require(ops.eq(ops.size_value(length % count), 0), ShapeError, message)
    lengths = [(length + (0 if equal else count - 1 - k)) // count for k in range(count)]
    starts = itertools.accumulate([0, *lengths])
    return [x.through(whole.slice(axis, start, n)) for start, n in zip(starts, lengths)]


@implements(np.split)
def split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> Any:
    return _split(ary, indices_or_sections, axis, equal=True)


@implements(np.array_split)
def array_split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> Any:
    return _split(ary, indices_or_sections, axis, equal=False)


@implements(np.vsplit)
def vsplit(ary: Any, indices_or_sections: Any) -> Any:
    if lift(ary).ndim < 2:
        refuse("vsplit only works on arrays of 2 or more dimensions")
    return split(ary, indices_or_sections, 0)


@implements(np.hsplit)
def hsplit(ary: Any, indices_or_sections: Any) -> Any:
    return split(ary, indices_or_sections, int(lift(ary).ndim > 1))


@implements(np.dsplit)
def dsplit(ary: Any, indices_or_sections: Any) -> Any:
    return split(ary, indices_or_sections, 2)


@implements(np.unstack)
def unstack(x: Any, /, *, axis: Any = 0) -> Any:
    return tuple(moveaxis(x, axis, 0))


@implements(np.tile)
def tile(A: Any, reps: Any) -> Any:
    counts = shape_of(reps)
    x = with_rank(A, len(counts)).value
    pairs = list(zip((1,) * (x.rank - len(counts)) + counts, x.shape))
    spread = ops.broadcast(x, [n for pair in pairs for n in pair], range(1, 2 * x.rank, 2))
    return wrap(ops.reshape(spread, [a * b for a, b in pairs]), Form.ARRAY)


def repeated_positions(counts: Value) -> Value:
    """Each index of a vector of counts, as many times as its count."""
    zero = require(ops.le(0, counts), ValueError, "the counts must not be negative")
    if (known := ops.known(counts)) is not None and (known >= 0).all():
        return ops.constant(np.repeat(np.arange(len(known)), known))
    total = sizes.positive(ops.as_size(ops.reduce(counts, "add")))
    ends = ops.add(running("add", counts, 0), ops.size_value(zero))
    return running("add", ops.narrow(tally((total + 1,), [ends]), 0, 0, total), 0)


@method("repeat")
@implements(np.repeat)
def repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    (x, k), counts = along(a, axis), as_integers(repeats, "repeats")
    if counts.shape not in ((), (1,)):
        counts = broadcast_to(counts, x.shape[k : k + 1], "repeats must match the axis:")
        return wrap(taken(x, repeated_positions(counts), k))
    times = length_of(wrap(ops.reshape(counts, ())))
    kept = [j + (j > k) for j in range(x.rank)]
    spread = ops.broadcast(x, with_axis(x.shape, k, x.shape[k], times), kept)
    return wrap(ops.reshape(spread, with_axis(x.shape, k, x.shape[k] * times)))


@implements(np.resize)
def resize(a: Any, new_shape: Any) -> Any:
    x, shape = flat(value_of(a)), shape_of(new_shape)
    # An empty array gives zeros.
    x = ops.concat([x, ops.full([sizes.positive(1 - x.shape[0])], 0, x.dtype)], 0)
    places = ops.mod(ops.iota([sizes.product(shape)]), ops.size_value(x.shape[0]))
    return wrap(ops.reshape(ops.gather(x, [places]), shape), Form.ARRAY)


@implements(np.roll)
def roll(a: Any, shift: Any, axis: Any = None) -> Any:
    original = value_of(a)
    x = flat(original) if axis is None else original
    shifts, axes = as_sequence(shift), as_sequence(0 if axis is None else axis)
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        refuse("shift and axis must be of one length")
    count = len(axes) if len(shifts) == 1 else len(shifts)
    for amount, named in zip((shifts * count)[:count], axes * count):
        k, by = axis_of(named, x.rank), size_of(amount)
        n = x.shape[k]
        # A step of one needs no remainder, which would hide the pieces' lengths from the prover.
        moved = clamped(1 if by in (1, -1) else by % n, n)
        cut = moved if by == -1 else n - moved
        x = ops.concat([ops.narrow(x, k, cut, n - cut), ops.narrow(x, k, 0, cut)], k)
    return wrap(ops.reshape(x, original.shape), Form.ARRAY)


def _without(x: Value, axis: int, start: Size, count: Size) -> list[Value]:
    """The parts of `x` before and after a run of slices."""
    rest = sizes.positive(x.shape[axis] - count)
    start = clamped(start, rest)
    return [ops.narrow(x, axis, 0, start), ops.narrow(x, axis, start + count, rest - start)]


@implements(np.delete)
def delete(arr: Any, obj: Any, axis: Any = None) -> Any:
    x, k = along(arr, axis)
    length = x.shape[k]
    if not isinstance(obj, slice) and not lift(obj).ndim:
        place = checked_index(size_of(obj), length, k)
        return wrap(ops.concat(_without(x, k, place, 1), k))
    kept = ones(python_int(length), bool)
    if isinstance(obj, slice) or lift(obj).dtype != BOOL:
        kept[obj if isinstance(obj, slice) else wrap(as_integers(obj))] = False
    else:
        kept = ~with_shape(obj, (length,), "the mask must match the axis")
    places = true_positions(kept.value)
    if isinstance(obj, slice):  # The length is then no matter of data.
        places = ops.narrow(places, 0, 0, length - slice_range(obj, length)[1])
    return wrap(taken(x, places, k))


@implements(np.insert)
def insert(arr: Any, obj: Any, values: Any, axis: Any = None) -> Any:
    x, k = along(arr, axis)
    length, new = x.shape[k], with_rank(wrap(stored(values, x.dtype)), x.rank)
    if isinstance(obj, slice):
        obj = arange(python_int(length))[obj]
    elif lift(obj).dtype == BOOL:
        (obj,) = lift(obj).nonzero()
    places = as_integers(obj)
    if places.rank > 1:
        refuse("the places to insert at must be a scalar or a vector")
    # One past the end is a place too, but -1 is before the last element.
    places = ops.select(ops.lt(places, 0), ops.sub(places, 1), places)
    places = checked_indices(places, length + 1, k)
    if places.shape in ((), (1,)):
        new = new if places.shape else moveaxis(new, 0, k)
        middle = broadcast_to(new.value, with_axis(x.shape, k, new.dims[k]))
        before, after = _without(x, k, ops.as_size(ops.reshape(places, ())), 0)
        return wrap(ops.concat([before, middle, after], k))
    middle = broadcast_to(new.value, with_axis(x.shape, k, places.shape[0]))
    order = stable_order(ops.concat([places, ops.iota([length])], 0), 0)
    return wrap(taken(ops.concat([middle, x], k), order, k))


@implements(np.trim_zeros)
def trim_zeros(filt: Any, trim: str = "fb", axis: Any = None) -> Any:
    x, ends = as_array(filt), set(trim.lower())
    if not ends or not ends <= {"f", "b"}:
        refuse(f"trim must be made of 'f' and 'b', not {trim!r}", ValueError)
    used, window = x != 0, Window.whole(x.dims)
    for k in range(x.ndim) if axis is None else (axis_of(j, x.ndim) for j in as_sequence(axis)):
        along_axis = used.any(tuple(j for j in range(x.ndim) if j != k))
        index, length = arange(x.shape[k]), x.shape[k]
        stop = size_of((index + 1).max(where=along_axis, initial=0))
        start = size_of(index.min(where=along_axis, initial=length)) if "f" in ends else 0
        stop = stop if "b" in ends else x.dims[k] * sizes.minimum(stop, 1)
        window = window.slice(k, start, sizes.positive(stop - start))
    return x.through(window)
