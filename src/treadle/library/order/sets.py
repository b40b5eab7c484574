"""Distinct elements, and operations on sets. The sizes of their results come from data."""

from __future__ import annotations

from typing import Any

import numpy as np

from treadle.graph import ops, sizes
from treadle.graph.dtypes import BOOL, INT64
from treadle.graph.ir import Value
from treadle.library.arguments import as_array, common_type, flat
from treadle.library.arranging.shapes import concatenate, moveaxis, ravel
from treadle.library.arranging.taking import taken
from treadle.library.elements.elementwise import isnan
from treadle.library.order.searching import insertion_points, true_positions
from treadle.library.order.sorting import lexical_order, sorted_along, stable_order
from treadle.library.registry import implements
from treadle.library.summaries.reductions import running
from treadle.tracing.operands import axis_of, value_of
from treadle.tracing.tracer import Form, wrap

_FEW = 16  # Up to this many candidates, `isin` compares with each instead of searching.

# NumPy does not export the named tuples that it returns, and ours must be the very same.
_ALL, _COUNTS, _INVERSE = (
    getattr(np.lib._arraysetops_impl, f"Unique{name}Result")
    for name in ("All", "Counts", "Inverse")
)


def _runs(ordered: Value, equal_nan: bool) -> Value:
    """Whether each slice of a sorted array differs from the one before it."""
    (length, *_), x = ordered.shape, wrap(ordered)
    pairs = sizes.positive(length - 1)
    earlier, later = (wrap(ops.narrow(x.value, 0, k, pairs)) for k in (0, 1))
    differ = np.not_equal(earlier, later)
    differ = differ & ~(isnan(earlier) & isnan(later)) if equal_nan else differ
    changes = ops.reduce(value_of(differ), "bit_or", range(1, ordered.rank))
    return ops.concat([ops.full([length - pairs], True, BOOL), changes], 0)


@implements(np.unique)
def unique(
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: Any = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    array = as_array(ar)
    x = flat(array.value) if axis is None else moveaxis(array, axis, 0).value
    if x.rank == 1:
        order = stable_order(x, 0)
    else:
        rows = wrap(ops.reshape(x, (x.shape[0], sizes.product(x.shape[1:]))))
        order = lexical_order(rows.T[::-1].value, 0)
    is_first = _runs(taken(x, order, 0), equal_nan and x.rank == 1)
    starts = true_positions(is_first)
    index = taken(order, starts, 0)
    results = [ops.move_axis(taken(x, index, 0), 0, 0 if axis is None else axis_of(axis, x.rank))]
    if return_index:
        results.append(index)
    if return_inverse:
        groups = ops.sub(running("add", ops.cast(is_first, dtype=INT64), 0), 1)
        inverse = ops.scatter(ops.empty(order.shape, INT64), groups, [order])
        results.append(ops.reshape(inverse, array.dims) if axis is None else inverse)
    if return_counts:
        bounds = ops.concat([starts, ops.broadcast(ops.size_value(x.shape[0]), [1])], 0)
        results.append(ops.sub(ops.narrow(bounds, 0, 1, starts.shape[0]), starts))
    arrays = tuple(wrap(result, Form.ARRAY) for result in results)
    return arrays if len(arrays) > 1 else arrays[0]


@implements(np.unique_values)
def unique_values(x: Any) -> Any:
    return unique(x, equal_nan=False)


@implements(np.unique_counts)
def unique_counts(x: Any) -> Any:
    return _COUNTS(*unique(x, return_counts=True, equal_nan=False))


@implements(np.unique_inverse)
def unique_inverse(x: Any) -> Any:
    return _INVERSE(*unique(x, return_inverse=True, equal_nan=False))


@implements(np.unique_all)
def unique_all(x: Any) -> Any:
    return _ALL(*unique(x, True, True, True, equal_nan=False))


@implements(np.isin)
def isin(
    element: Any,
    test_elements: Any,
    assume_unique: bool = False,
    invert: bool = False,
    *,
    kind: Any = None,
) -> Any:
    x, tests = as_array(element), ravel(test_elements)
    (count,) = tests.dims
    if isinstance(count, int) and count <= _FEW:
        found = (x[..., None] == tests).any(-1).value
    else:
        dtype = common_type(x, tests)
        table, wanted = sorted_along(value_of(tests, dtype), 0), value_of(x, dtype)
        places = insertion_points(table, wanted, right=False)
        longer = ops.concat([table, ops.full([1], 0, dtype)], 0)
        is_inside = ops.lt(places, ops.size_value(count))
        found = ops.bit_and(is_inside, ops.eq(ops.gather(longer, [places]), wanted))
    return wrap(ops.invert(found) if invert else found, Form.ARRAY)


@implements(np.union1d)
def union1d(ar1: Any, ar2: Any) -> Any:
    return unique(concatenate([ar1, ar2], None))


@implements(np.intersect1d)
def intersect1d(
    ar1: Any, ar2: Any, assume_unique: bool = False, return_indices: bool = False
) -> Any:
    (a, first), (b, second) = (unique(x, return_index=True) for x in (ar1, ar2))
    dtype, (shared,) = common_type(a, b), isin(a, b).nonzero()
    common = as_array(a[shared], dtype)
    if not return_indices:
        return common
    return common, first[shared], second[as_array(b, dtype).searchsorted(common)]


@implements(np.setdiff1d)
def setdiff1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Any:
    x = ravel(ar1) if assume_unique else unique(ar1)
    return x[isin(x, ar2, invert=True)]


@implements(np.setxor1d)
def setxor1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Any:
    both = concatenate([x if assume_unique else unique(x) for x in (ar1, ar2)], None)
    values, counts = unique_counts(both)
    return values[counts == 1]
