"""`pad`: NumPy's modes, with negative widths that crop and interior widths that spread."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from treadle.errors import TraceError
from treadle.graph import ops, sizes
from treadle.graph.dtypes import FLOAT64, is_inexact, kind
from treadle.graph.ir import Value
from treadle.graph.sizes import Size
from treadle.graph.window import Window
from treadle.library.arguments import as_sequence, one_of, refuse, require_at_least, with_axis
from treadle.library.arranging.taking import taken
from treadle.library.registry import compiled, implements, unsupported
from treadle.library.storing import require_to_fit
from treadle.tracing.operands import axis_of, length_of, lift, require, size_of, value_of
from treadle.tracing.tracer import Form, wrap

_STATISTICS: dict[str, Callable[..., Any]] = {
    "maximum": np.max,
    "minimum": np.min,
    "mean": np.mean,
    "median": np.median,
}
# Each mode's one option, and its default.
_OPTIONS: dict[str, tuple[str | None, Any]] = {
    "constant": ("constant_values", 0),
    "empty": (None, 0),
    "edge": (None, None),
    "wrap": (None, None),
    "reflect": ("reflect_type", "even"),
    "symmetric": ("reflect_type", "even"),
    "linear_ramp": ("end_values", 0),
    **dict.fromkeys(_STATISTICS, ("stat_length", None)),
}


class _Widths(NamedTuple):
    low: Size
    high: Size
    interior: Size = 0


def _by_axis(given: Any, rank: int, longest: int = 2) -> list[list[Any]]:
    """One number, one pair, or one of either for each axis, as a pair (or more) for each axis."""

    def is_scalar(x: Any) -> bool:
        return x is None or not (isinstance(x, list | tuple) or lift(x).ndim)

    if isinstance(given, dict):
        named = {axis_of(axis, rank): row for axis, row in given.items()}
        given = [as_sequence(named.get(axis, 0)) for axis in range(rank)]
    items = [given] if is_scalar(given) else list(given)
    rows = [items] if items and all(map(is_scalar, items)) else [as_sequence(x) for x in items]
    if len(rows) not in (1, rank) or not all(1 <= len(row) <= longest for row in rows):
        each = "(low, high)" + " or (low, high, interior)" * (longest > 2)
        refuse(f"pad needs one number, one {each}, or one for each of the {rank} axes")
    return [row * 2 if len(row) == 1 else row for row in (rows * rank)[:rank]]


def _scalar(value: Any, like: Value) -> Value:
    if kind(like.dtype) == "i":
        require_to_fit(value_of(value), like.dtype)
    scalar = value_of(value, like.dtype)
    if scalar.shape:
        refuse("the value to pad with must be a scalar")
    return scalar


def _embedded(x: Value, widths: list[_Widths], fill: Value) -> Value:
    """`x` inside a larger array of one value."""
    shape = [
        n + low + high + sizes.positive(n - 1) * interior
        for n, (low, high, interior) in zip(x.shape, widths)
    ]
    window = Window.whole(tuple(shape))
    for axis, (n, (low, _, interior)) in enumerate(zip(x.shape, widths)):
        window = window.slice(axis, low, n, interior + 1)
    return ops.update(ops.broadcast(fill, shape), x, window)


def _continued(x: Value, axis: int, places: Value, mode: str, odd: bool) -> Value:
    """The slices at `places`, which lie beyond the ends, of `x` repeated or mirrored for ever."""
    n = x.shape[axis]
    span = ops.size_value(sizes.maximum(n - 1 if mode == "reflect" else n, 1))
    laps, phase = ops.floordiv(places, span), ops.mod(places, span)
    if mode == "wrap":
        return taken(x, phase, axis)
    mirrored = ops.eq(ops.bit_and(laps, 1), 1)
    back = ops.maximum(ops.sub(ops.size_value(n - 1), phase), 0)
    values = taken(x, ops.select(mirrored, back, phase), axis)
    if not odd:
        return values
    # Each mirror image is turned over about its end, so every second lap climbs by twice the rise.
    first, last = (_end(x, axis, side, places.shape[0]) for side in (0, 1))
    mirrored, pairs = (
        ops.broadcast(y, values.shape, [axis])
        for y in (mirrored, ops.cast(ops.shift_right(ops.add(laps, 1), 1), dtype=x.dtype))
    )
    turned = ops.select(mirrored, ops.sub(ops.add(first, first), values), values)
    rise = ops.mul(ops.add(pairs, pairs), ops.sub(last, first))
    return ops.select(ops.eq(pairs, 0), turned, ops.add(turned, rise))


def _end(x: Value, axis: int, side: int, width: Size) -> Value:
    """The first or last slice of `x`, repeated."""
    return ops.narrow(x, axis, side * (x.shape[axis] - 1), width, 0)


def _ramp(x: Value, axis: int, side: int, width: Size, end: Any) -> Value:
    dtype = x.dtype if is_inexact(x.dtype) else FLOAT64
    edge = ops.cast(_end(x, axis, side, width), dtype=dtype)
    steps = ops.iota(edge.shape, axis)
    steps = ops.sub(ops.size_value(width - 1), steps) if side else steps
    start = _scalar(end, edge)
    slope = ops.div(ops.sub(edge, start), ops.cast(ops.size_value(width), dtype=dtype))
    ramp = ops.add(ops.mul(ops.cast(steps, dtype=dtype), slope), start)
    return ops.cast(ops.floor(ramp) if kind(x.dtype) in "iu" else ramp, dtype=x.dtype)


def _margin(x: Value, axis: int, side: int, width: Size, mode: str, option: Any) -> Value:
    """What goes before (side 0) or after (side 1) `x` on an axis."""
    shape, n = with_axis(x.shape, axis, width), x.shape[axis]
    if mode in ("constant", "empty") or width == 0:
        return ops.broadcast(_scalar(option if width != 0 else 0, x), shape)
    message = f"cannot extend the empty axis {axis} in a mode other than 'constant' or 'empty'"
    x = ops.narrow(x, axis, require_at_least(n, sizes.minimum(width, 1), message), n)
    if mode == "edge":
        return _end(x, axis, side, width)
    if mode == "linear_ramp":
        return _ramp(x, axis, side, width, option)
    if mode in _STATISTICS:
        count = n if option is None else sizes.minimum(length_of(option), n)
        part = wrap(ops.narrow(x, axis, side * (n - count), count))
        found = _STATISTICS[mode](part, axis, keepdims=True).value
        found = ops.rint(found) if kind(x.dtype) in "iu" and found.dtype != x.dtype else found
        return ops.broadcast(ops.cast(found, dtype=x.dtype), shape)
    one_of("reflect_type", option, ("even", "odd", None))
    places = ops.add(ops.iota([width]), ops.size_value(n if side else -width))
    return _continued(x, axis, places, mode, option == "odd")


def _padded(x: Value, widths: list[_Widths], mode: Any, options: dict[str, Any]) -> Value:
    """`x` with margins of widths that are not negative."""
    if callable(mode):
        unsupported("pad with a function for its mode")
    one_of("mode", mode, _OPTIONS)
    name, default = _OPTIONS[mode]
    if extra := sorted(options.keys() - {name}):
        refuse(f"the mode {mode!r} of pad does not take {', '.join(extra)}", ValueError)
    option = options.get(name or "", default)
    is_plain = isinstance(option, str) or option is None
    if mode == "constant" and not lift(option).ndim and sum(map(any, widths)) > 1:
        return _embedded(x, widths, _scalar(option, x))
    for axis, pair in enumerate([[option] * 2] * x.rank if is_plain else _by_axis(option, x.rank)):
        low, high = (_margin(x, axis, k, widths[axis][k], mode, pair[k]) for k in (0, 1))
        x = ops.concat([low, x, high], axis)
    return x


def _integer(width: Any) -> Size:
    if kind(lift(width).dtype) not in "iu":
        refuse("the widths of pad must be integers", TraceError)
    return size_of(width)


@implements(np.pad)
def _numpy_pad(array: Any, pad_width: Any, mode: Any = "constant", **options: Any) -> Any:
    x, widths = value_of(array), []
    for pair in _by_axis(pad_width, x.rank):
        for width in pair:
            message = "a width of np.pad is negative; td.pad takes those, and crops"
            require(ops.le(0, ops.size_value(_integer(width))), ValueError, message)
        widths.append(_Widths(*(sizes.positive(size_of(width)) for width in pair)))
    return wrap(_padded(x, widths, mode, options), Form.ARRAY)


@compiled
def pad(x: Any, widths: Any, mode: str = "constant", *, value: Any = 0, **options: Any) -> Any:
    """`x` with margins, in any of the modes of `numpy.pad` and with their options.

    `widths` is one number, or `(low, high)` or `(low, high, interior)`, for all axes or for each.
    `interior` copies of `value` go between neighbours first; a negative edge crops at the end.
    """
    array = value_of(x)
    given = [[*map(_integer, row), 0][:3] for row in _by_axis(widths, array.rank, 3)]
    for *_, interior in given:
        require(ops.le(0, ops.size_value(interior)), ValueError, "an interior width is negative")
    if any(interior != 0 for *_, interior in given):
        gaps = [_Widths(0, 0, sizes.positive(interior)) for *_, interior in given]
        array = _embedded(array, gaps, _scalar(value, array))
    if mode == "constant":
        _scalar(value, array)
        options.setdefault("constant_values", value)
    margins = [_Widths(sizes.positive(low), sizes.positive(high)) for low, high, _ in given]
    array = _padded(array, margins, mode, options)
    for axis, (low, high, _) in enumerate(given):
        start, n = sizes.positive(-low), array.shape[axis]
        cut = start + sizes.positive(-high)
        require_at_least(n, cut, f"pad cannot crop more than all of axis {axis}")
        array = ops.narrow(array, axis, start, sizes.positive(n - cut) if cut != 0 else n)
    return wrap(array, Form.ARRAY)
