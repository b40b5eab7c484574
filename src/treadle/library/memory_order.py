"""Which order NumPy gives the results of functions that are not elementwise.

It decides only whether a later `ravel` or `reshape` is a view: see `tracing/orders.py`. Most give
C order if their operands have it, and otherwise follow them in ways that are not modelled here.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import numpy as np

from treadle.tracing import orders
from treadle.tracing.boxes import serials
from treadle.tracing.tracer import Tracer

F = TypeVar("F", bound=Callable[..., Any])

# These take an `order`, mark their results themselves, or give C order whatever they are given.
_SETTLED = """
    array asarray ascontiguousarray asfortranarray asarray_chkfinite astype copy reshape where clip
    full full_like zeros_like ones_like empty_like
    take compress tile repeat resize diag diagflat argsort argmax argmin lexsort searchsorted isin
    dot tensordot inner outer cov inv solve cholesky pinv qr svd eig eigh
"""
# These give another order even for operands in C order.
_NEVER_SURE = """
    argwhere cross delete histogram2d histogramdd nanpercentile nanquantile unique
"""
SETTLED, NEVER_SURE = set(_SETTLED.split()), set(_NEVER_SURE.split())


def _arrays(x: Any) -> Iterator[Any]:
    if isinstance(x, list | tuple):
        for item in x:
            yield from _arrays(item)
    elif isinstance(x, Tracer | np.ndarray) and x.ndim > 1:
        yield x


def _is_row_major(x: Any) -> bool:
    return x.is_row_major() if isinstance(x, Tracer) else orders.is_row_major(orders.order_of(x))


def with_numpys_order(name: str, function: F, is_sure: bool = True) -> F:
    """`function`, marking the results that NumPy's of this name may not give in C order."""
    if name in SETTLED:
        return function
    own_axes = 2 * (name == "matmul")  # Each matrix of a product is in C order.

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        start = next(serials)
        result = function(*args, **kwargs)
        new = [x for x in _arrays(result) if isinstance(x, Tracer) and x.box.owner.serial > start]
        new = [x for x in new if x.ndim > own_axes]
        operands = _arrays([args, list(kwargs.values())])
        if new and not (is_sure and name not in NEVER_SURE and all(map(_is_row_major, operands))):
            for x in new:
                x.box.order = orders.UNSURE
        return result

    return cast("F", call)
