"""Draws of integers, choices and orders."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from treadle.errors import TraceError, located
from treadle.graph import formula as f
from treadle.graph import ops, sizes
from treadle.graph.dtypes import FLOAT64, INT32, INT64, UINT32, UINT64, DType, kind
from treadle.graph.formula import Term
from treadle.graph.sizes import Shape, Size
from treadle.library.order.sorting import stable_order
from treadle.library.random.continuous import (
    drawing_type,
    fitted,
    fraction_bits,
    gumbel_noise,
    is_high,
    unit,
)
from treadle.library.random.keys import checked, pair, raw_bits
from treadle.library.registry import compiled
from treadle.tracing.operands import (
    axis_of,
    broadcast_to,
    conform,
    length_of,
    lift,
    require,
    shape_of,
    supported,
    value_of,
)
from treadle.tracing.tracer import Tracer, python_int, wrap


def _below(key: Term, span: Term) -> Term:
    """Integers below an unsigned `span` (0 for all), from twice its bits to lessen the bias."""
    high, low = (raw_bits(k, span.shape, span.dtype) for k in pair(key))
    carry = span.like(1 << 4 * span.dtype.itemsize) % span
    return f.where(span.eq(0), low, (high % span * (carry * carry % span) + low % span) % span)


def _bound(given: Any, dtype: DType, shape: Shape) -> tuple[Term, Term]:
    """A bound clipped to the range of `dtype`, and whether it was above that."""
    own = UINT64 if lift(given).dtype == UINT64 else INT64
    x, limits, most = fitted(given, own, shape), np.iinfo(dtype), np.iinfo(own)
    top = min(limits.max, most.max)
    return f.minimum(f.maximum(x, max(limits.min, most.min)), top).cast(dtype), x > top


@compiled
def randint(key: Any, shape: Any, minval: Any, maxval: Any, dtype: Any = None) -> Any:
    """Uniform integers in `[minval, maxval)`: int32 by default."""
    dtype, shape = supported(INT32 if dtype is None else dtype), shape_of(shape)
    if kind(dtype) not in "iu":
        raise TraceError(located(f"the dtype of randint must be an integer type, not {dtype}"))
    (low, _), (high, beyond) = (_bound(x, dtype, shape) for x in (minval, maxval))
    word = UINT64 if dtype.itemsize == 8 else UINT32
    span = f.where(high > low, high.cast(word) - low.cast(word) + beyond.cast(word), 1)
    return wrap((low + _below(checked(key), span).cast(dtype)).value)


@compiled
def bernoulli(key: Any, p: Any = 0.5, shape: Any = None, mode: str = "low") -> Any:
    """Bools that are true with probability `p`."""
    dtype, shape = drawing_type(p), lift(p).dims if shape is None else shape_of(shape)
    chance = fitted(p, dtype, shape)
    if not is_high(mode):
        return wrap((unit(checked(key), shape, dtype) < chance).value)
    coarse, fine = (unit(checked(key), (2, *shape), dtype).pick(0, k) for k in (0, 1))
    return wrap((fine * 2.0 ** -fraction_bits(dtype) < chance - coarse).value)


def _order(x: Term, axis: int) -> Term:
    return Term(stable_order(x.value, axis % x.rank))


def _first(order: Term, count: Size) -> Term:
    """The first draws without replacement, along the last axis."""
    message = "cannot take {} samples without replacement from a population of {}"
    enough = ops.le(ops.size_value(count), ops.size_value(order.shape[-1]))
    zero = require(enough, ValueError, message, count, order.shape[-1])
    return order.narrow(-1, zero, count)


@compiled
def categorical(
    key: Any,
    logits: Any,
    axis: int = -1,
    shape: Any = None,
    replace: bool = True,
    mode: str | None = None,
) -> Any:
    """int32 indices along `axis`, with the probabilities `softmax(logits, axis)`."""
    x = Term(value_of(logits, drawing_type(logits)))
    axis = axis_of(axis, x.rank)
    batch = x.shape[:axis] + x.shape[axis + 1 :]
    shape = batch if shape is None else shape_of(shape)
    broadcast_to(
        ops.full(batch, 0, INT32), shape, "shape must end with the batch: cannot broadcast"
    )
    extra = len(shape) - len(batch)
    if replace:
        full = (*shape[: extra + axis], x.shape[axis], *shape[extra + axis :])
        scores = gumbel_noise(checked(key), full, x.dtype, mode) + fitted(logits, x.dtype, full)
        return np.argmax(wrap(scores.value), extra + axis).astype(INT32)
    scores = (gumbel_noise(checked(key), x.shape, x.dtype, mode) + x).moved(axis, -1)
    best = _first(_order(-scores, -1), sizes.product(shape[:extra])).moved(-1, 0)
    return wrap(best.reshape(*shape[:extra], *batch).cast(INT32).value)


def _shuffled(key: Term, shape: Shape, axis: int) -> Term:
    """Positions in a random order along `axis`, by as many sorts as make ties unlikely."""
    count = f.size_term(sizes.maximum(sizes.product(shape), 1)).cast(FLOAT64)
    rounds = ops.cast(ops.ceil((3 * f.log(count) / math.log(2**32 - 1)).value), dtype=INT64)

    def step(_: Size, key: Term, positions: Term) -> list[Term]:
        later, now = pair(key)
        return [later, f.take(positions, _order(raw_bits(now, shape, UINT32), axis), axis)]

    return f.iterate(sizes.positive(ops.as_size(rounds)), [key, f.iota(shape, axis)], step)[1]


def _population(x: Tracer, axis: Any) -> tuple[Size, int]:
    """The size of an array along an axis, or the size that an integer stands for."""
    axis = axis_of(axis, max(x.ndim, 1))
    return x.dims[axis] if x.ndim else length_of(x), axis


def _members(x: Tracer, positions: Term, axis: int) -> Any:
    if not x.ndim:
        return wrap(positions.cast(INT32).value)
    return x[(slice(None),) * axis + (wrap(positions.value),)].copy()


@compiled
def permutation(key: Any, x: Any, axis: int = 0, independent: bool = False) -> Any:
    """`x` (or a range, for an int) shuffled along `axis`; each line alone if `independent`."""
    x = lift(x)
    count, axis = _population(x, axis)
    if independent and x.ndim:
        return wrap(f.take(Term(x.value), _shuffled(checked(key), x.dims, axis), axis).value)
    return _members(x, _shuffled(checked(key), (count,), 0), axis)


@compiled
def choice(
    key: Any,
    a: Any,
    shape: Any = (),
    replace: bool = True,
    p: Any = None,
    axis: int = 0,
    mode: str | None = None,
) -> Any:
    """Samples from `a` along `axis`, or from a range if it is an int, with the weights `p`."""
    a, dims = lift(a), shape_of(shape)
    (count, axis), draws = _population(a, axis), sizes.product(dims)
    possible = (f.size_term(count) > 0) | f.size_term(draws).eq(0)
    require(possible.value, ValueError, "cannot take samples from an empty population")
    if p is None and replace:
        return _members(a, Term(value_of(randint(key, shape, 0, python_int(count)), INT64)), axis)
    if p is None:
        return _members(a, _first(_shuffled(checked(key), (count,), 0), draws).reshape(*dims), axis)
    what = "p needs one weight for each member of the population"
    weights = Term(conform(value_of(p, drawing_type(p)), (count,), what))
    if not replace:
        scores = gumbel_noise(checked(key), (count,), weights.dtype, mode) + f.log(weights)
        return _members(a, _first(_order(-scores, 0), draws).reshape(*dims), axis)
    totals = np.cumsum(wrap(weights.value))
    marks = totals[-1] * wrap((1 - unit(checked(key), dims, weights.dtype)).value)
    return _members(a, Term(value_of(np.searchsorted(totals, marks))), axis)
