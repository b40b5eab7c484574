"""Functions that apply a function of the user's to each element or row, in a compiled loop."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from treadle.api import control
from treadle.graph import ops, sizes
from treadle.graph.build import building
from treadle.graph.ir import Value
from treadle.graph.window import Window
from treadle.library.arguments import as_array, as_sequence, refuse, require_at_least, with_axis
from treadle.library.arranging.shapes import broadcast_arrays, expand_dims, moveaxis
from treadle.library.memory_order import with_numpys_order
from treadle.library.registry import implements, unsupported
from treadle.tracing.boxes import journal
from treadle.tracing.dispatch import FUNCTIONS
from treadle.tracing.operands import axis_of, lift
from treadle.tracing.source import choices, lists
from treadle.tracing.source.entry import convert
from treadle.tracing.tracer import wrap


def _mapped(function: Callable[..., Any], arrays: list[Any], rank: int) -> Any:
    """`function` of the arrays' slices at every index of their first `rank` axes, stacked."""
    if not rank:
        return function(*arrays)
    return control.map(lambda rows: _mapped(function, rows, rank - 1), arrays)


@implements(np.apply_along_axis)
def apply_along_axis(
    func1d: Callable[..., Any], axis: Any, arr: Any, *args: Any, **kwargs: Any
) -> Any:
    x = as_array(arr)
    k, outer = axis_of(axis, x.ndim), x.ndim - 1
    rows = sizes.product(with_axis(x.dims, k))
    require_at_least(rows, 1, "cannot apply_along_axis when another axis is empty", ValueError)

    def as_one(result: Any) -> Any:
        return choices.apply(as_array, lists.for_numpy(result))

    def on_row(row: Any) -> Any:
        return lift(choices.apply(as_one, convert(func1d)(row, *args, **kwargs)))

    made = _mapped(on_row, [moveaxis(x, k, -1)], outer)
    new = range(outer, made.ndim)
    return made.transpose([*range(k), *new, *range(k, outer)])


@implements(np.apply_over_axes)
def apply_over_axes(func: Callable[..., Any], a: Any, axes: Any) -> Any:
    x = as_array(a)
    for axis in (axis_of(k, x.ndim) for k in as_sequence(axes)):
        result = as_array(convert(func)(x, axis))
        if result.ndim not in (x.ndim, x.ndim - 1):
            refuse("the function must keep the axis, or drop only that one")
        x = result if result.ndim == x.ndim else expand_dims(result, axis)
    return x


def _call_vectorized(vectorized: Any, *args: Any, **kwargs: Any) -> Any:
    """A call of an instance of `np.vectorize`."""
    if vectorized.signature is not None:
        unsupported("numpy.vectorize with a signature (td.vmap does the same)")
    given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
    varying = [key for key in given if key not in vectorized.excluded]
    arrays = broadcast_arrays(*(given[key] for key in varying))

    def call(elements: Iterable[Any]) -> Any:
        now = given | dict(zip(varying, elements))
        positional = [now.pop(k) for k in range(len(args))]
        return convert(vectorized.pyfunc)(*positional, **now)

    def with_types(*types: Any) -> Any:
        def on_elements(*elements: Any) -> Any:
            made = call(x.item() for x in elements)
            if isinstance(made, tuple):
                return tuple(choices.apply(as_array, *pair) for pair in zip(made, types))
            return choices.apply(as_array, made, types[0])

        return _mapped(on_elements, list(arrays), arrays[0].ndim)

    if vectorized.otypes:
        return with_types(*vectorized.otypes)
    # NumPy finds the types by a call on its first scalars, and then passes Python's numbers.
    message = "cannot call `vectorize` on size 0 inputs unless `otypes` is set"
    zero = require_at_least(sizes.product(arrays[0].dims), 1, message, ValueError)
    if vectorized.cache:  # Then it makes no extra call, which an effect would show.
        with building([Value(x.dtype) for x in arrays]) as unused, journal():
            types = _types_of(call(map(wrap, unused.inputs)))
        if not any(isinstance(x, choices.Choice) for x in types):
            return with_types(*types)
    first = Window((), (zero,) * arrays[0].ndim, ())
    sample = call(wrap(ops.view(x.value, first)) for x in arrays)
    return choices.apply(with_types, *_types_of(sample))


def _types_of(result: Any) -> list[Any]:
    """The dtype of each output. It is a choice where it depends on the path that ran."""
    found = []
    for x in result if isinstance(result, tuple) else [result]:
        tag, options = choices.flattened(x)
        own = [lift(option).dtype for option in options]
        distinct = list(dict.fromkeys(own))
        found.append(choices.choice(choices.renumbered(tag, [*map(distinct.index, own)]), distinct))
    return found


FUNCTIONS[np.vectorize] = with_numpys_order("vectorize", _call_vectorized)
