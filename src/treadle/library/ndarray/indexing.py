"""`x[index]` and `x[index] = value`: slices give views, and index arrays gather and scatter."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from treadle.errors import located
from treadle.graph import ops, sizes
from treadle.graph.dtypes import BOOL, INT64, kind
from treadle.graph.ir import Value, values_in
from treadle.graph.sizes import Compound, Expr, Shape, Size
from treadle.graph.window import Window
from treadle.library.registry import method
from treadle.library.storing import stored
from treadle.tracing import operands
from treadle.tracing.operands import lift, size_of, value_of
from treadle.tracing.orders import UNSURE, Order
from treadle.tracing.regions import keep_walked_symbolic
from treadle.tracing.source import unmasked
from treadle.tracing.trace import current
from treadle.tracing.tracer import Form, Tracer, wrap

_FAR = 2**60  # Beyond any array. Bounds and steps stop here, so that their sums cannot overflow.
_MOST_CLAMPS = 3  # With more, tiny sizes get programs of their own.


def _out_of_bounds(axis: int) -> ops.Failure:
    return ops.Failure(IndexError, f"index {{}} is out of bounds for axis {axis} with size {{}}")


def _from_end(index: Size, length: Size) -> Size:
    """`index`, counted from the start if it was negative."""
    if sizes.at_least(index, 0):
        return index
    if sizes.at_least(-1, index):
        return index + length
    value = ops.size_value(index)
    return ops.as_size(ops.select(ops.lt(value, 0), ops.size_value(index + length), value))


def checked_index(index: Size, length: Size, axis: int) -> Size:
    """A scalar index as a position, with whatever check cannot be proved away."""
    position = _from_end(index, length)
    value, limit = ops.size_value(position), ops.size_value(length)
    inside = ops.bit_and(ops.le(0, value), ops.lt(value, limit))
    return position + ops.check(inside, _out_of_bounds(axis), ops.size_value(index), limit)


def checked_indices(index: Value, length: Size, axis: int) -> Value:
    """An array of indices as positions. Its extremes are checked, ahead of any access."""
    if not index.shape:
        return ops.size_value(checked_index(ops.as_size(index), length, axis))
    limit = ops.size_value(length)
    low, high = ops.reduce(index, "minimum"), ops.reduce(index, "maximum")
    above = ops.le(ops.size_value(-length), low)
    inside = ops.bit_and(above, ops.lt(high, limit))
    zero = ops.check(inside, _out_of_bounds(axis), ops.select(above, high, low), limit)
    return ops.add(ops.select(ops.lt(index, 0), ops.add(index, limit), index), ops.size_value(zero))


def _clamps(size: Size) -> int:
    atoms = size.atoms() if isinstance(size, Expr) else ()
    return sum((x.divisor is None) + _clamps(x.operand) for x in atoms if isinstance(x, Compound))


def _decided(size: Size) -> Size:
    """A size without its `max`es, if it has many: slices of slices would multiply them."""
    trace = current()
    if _clamps(size) <= _MOST_CLAMPS or trace.example(size) is None:
        return size
    size = trace.fix_steady(size)
    plain: Size = sizes.fold(size, lambda x: x.expr, lambda x: 0 if trace.is_negative(x) else x)
    return plain


def _is_steady_offset(size: Size) -> bool:
    """Whether it comes from outside and is of moderate size, so that a guard may give its sign."""
    trace = current()
    if trace.steady.isdisjoint(values_in([size])) or trace.example(size) is None:
        return False
    return not (trace.is_negative(_FAR - size) or trace.is_negative(_FAR + size))


def slice_range(item: slice, length: Size) -> tuple[Size, Size, Size]:
    """The start, count and step of a slice. The start is out of range only if the count is 0."""
    trace, length = current(), sizes.positive(_decided(length))
    step = 1 if item.step is None else size_of(item.step)
    if trace.example(step) is not None:
        if trace.is_zero(step):
            raise ValueError(located("slice step cannot be zero"))
        backward = trace.is_negative(step)
        if trace.is_negative(_FAR + step if backward else _FAR - step):
            step = -_FAR if backward else _FAR
    elif not (backward := sizes.at_least(-1, step)):
        message = "a slice step that comes from data must be positive, but is {}"
        operands.require(ops.lt(0, ops.size_value(step)), ValueError, message, step)
        step = step if sizes.at_least(step, 1) else sizes.minimum(step, _FAR)
    step = step if backward or sizes.at_least(step, 1) else sizes.maximum(step, 1)

    def bound(given: Any, default: Size, is_low: bool) -> Size:
        if given is None:
            return default
        keep_walked_symbolic(length, number := size_of(given))
        number = max(-_FAR, min(number, _FAR)) if isinstance(number, int) else number
        if _is_steady_offset(number):
            position = number + length if trace.is_negative(number) else number
        else:
            position = _from_end(number, length)
        if position not in (number, number + length):  # Its sign is unknown, and so is its size.
            near = ops.minimum(ops.maximum(ops.size_value(position), -1), _FAR)
            position = ops.as_size(near)
        return sizes.maximum(position, default) if is_low else sizes.minimum(position, default)

    if backward:
        start, stop = bound(item.start, length - 1, False), bound(item.stop, -1, True)
        count = sizes.ceildiv(start - stop, -step)
    else:
        start, stop = bound(item.start, 0, True), bound(item.stop, length, False)
        count = sizes.ceildiv(stop - start, step)
    return _decided(start), sizes.positive(_decided(count)), step


@dataclass(eq=False, repr=False)
class Selection:
    """What an index picks: a view, and then, if there were index arrays, one for each axis."""

    view: Tracer
    indices: list[Value] | None
    is_scalar: bool
    order: Order = "C"  # That of NumPy's copy of what the index arrays pick.

    @property
    def shape(self) -> Shape:
        return self.view.dims if self.indices is None else self.indices[0].shape


def _items(index: Any, rank: int) -> list[Any]:
    """The index as a list of None, Ellipsis (exactly one), slices and tracers."""
    items = []
    for item in index if isinstance(index, tuple) else (index,):
        if not (item is None or item is ... or isinstance(item, slice)):
            if isinstance(item, list | tuple) and not item:
                item = np.zeros(0, np.int64)
            item = None if isinstance(item, str | dict | set) else lift(item)
            if item is None or kind(item.dtype) not in "biu":
                kinds = "integers, slices, ellipsis, None and integer or boolean arrays"
                raise IndexError(located(f"only {kinds} are valid indices"))
        items.append(item)
    if sum(item is ... for item in items) > 1:
        raise IndexError(located("an index can only have a single ellipsis ('...')"))
    if (used := sum(map(_width, items))) > rank:
        message = f"too many indices: the array is {rank}-dimensional, but {used} were indexed"
        raise IndexError(located(message))
    return items


def _width(item: Any) -> int:
    """How many axes an item indexes."""
    if isinstance(item, Tracer):
        return item.ndim if item.dtype == BOOL else 1
    return int(isinstance(item, slice))


def select(x: Tracer, index: Any) -> Selection:
    items = _items(index, x.ndim)
    fancy = any(isinstance(i, Tracer) and (i.ndim or i.dtype == BOOL) for i in items)
    window = Window.whole(x.dims)
    arrays: dict[int, Value] = {}  # By axis of the window.
    axis = source = 0  # The next axis of the window, and of `x`.
    place = None
    for item in items:
        if isinstance(item, Tracer) and place is None:
            place = axis
        if item is ...:
            skipped = x.ndim - sum(map(_width, items))
            axis, source = axis + skipped, source + skipped
            continue
        if item is None or (isinstance(item, Tracer) and item.dtype == BOOL and not item.ndim):
            kept = list(range(len(window.shape)))
            shape = (*window.shape[:axis], 1, *window.shape[axis:])
            window = window.then(
                Window.arrange(len(kept), [*kept[:axis], None, *kept[axis:]], shape)
            )
            if item is not None:
                arrays[axis] = value_of(np.nonzero(item.reshape(1))[0])
            axis += 1
        elif isinstance(item, slice):
            window = window.slice(axis, *slice_range(item, x.dims[source]))
            axis += 1
        elif item.dtype == BOOL:
            for positions in np.nonzero(_fitted_mask(item, x.dims[source : source + item.ndim])):
                arrays[axis] = value_of(positions)
                axis += 1
        elif item.ndim:
            arrays[axis] = checked_indices(value_of(item, INT64), x.dims[source], source)
            axis += 1
        else:
            window = window.pick(axis, checked_index(size_of(item), x.dims[source], source))
        source += _width(item)
    view = x.through(window)
    if not fancy:
        return Selection(view, None, not window.shape and all(i is not ... for i in items))
    # The index arrays' axes stand where they were if they were neighbours, and otherwise first.
    at = [k for k, item in enumerate(items) if isinstance(item, Tracer)]
    before = place if place is not None and at[-1] - at[0] == len(at) - 1 else 0
    indices, whole = _per_axis(window.shape, arrays, before), view.ndim - len(arrays)
    leaders = [item for item in items if isinstance(item, Tracer) and item.dtype != BOOL]
    if not all(y.is_row_major() for y in leaders + [view] * (whole > 1)):
        return Selection(view, indices, False, UNSURE if indices[0].rank > 1 else "C")
    # In memory the index arrays' axes always come first.
    axes = range(indices[0].rank)
    picked = axes[before : before + len(axes) - whole]
    outermost = [*picked, *(k for k in axes if k not in picked)]
    return Selection(
        view, indices, False, tuple((k, 1) for k in outermost[::-1]) if before else "C"
    )


def _fitted_mask(mask: Tracer, shape: Shape) -> Tracer:
    trace = current()
    if any(trace.example(a - b) not in (None, 0) for a, b in zip(mask.dims, shape)):
        shapes = f"{operands.describe(mask.dims)} and {operands.describe(shape)}"
        raise IndexError(located(f"boolean index did not match indexed array: shapes {shapes}"))
    return wrap(operands.conform(mask.value, shape, "boolean index did not match indexed array"))


def _per_axis(shape: Shape, arrays: dict[int, Value], before: int) -> list[Value]:
    picked = dict(zip(arrays, operands.broadcast_all(list(arrays.values()))))
    common = next(iter(picked.values())).shape
    whole = [axis for axis in range(len(shape)) if axis not in picked]
    lengths = [shape[axis] for axis in whole]
    result = (*lengths[:before], *common, *lengths[before:])
    for axis, value in picked.items():
        picked[axis] = ops.broadcast(value, result, range(before, before + len(common)))
    for k, axis in enumerate(whole):
        picked[axis] = ops.iota(result, k if k < before else k + len(common))
    return [picked[axis] for axis in range(len(shape))]


def _for_each_kind(index: Any, access: Callable[[Any], Any]) -> Any:
    """`access(index)`, if the path decides what kind of index a part of it is; else None."""
    items = index if type(index) is tuple else (index,)
    for k, item in enumerate(items):
        if hasattr(type(item), "__apply__") and not item.__is_integer__():
            return item.__apply__(lambda x, k=k: access((*items[:k], x, *items[k + 1 :])))
    return None


@method("__getitem__")
def getitem(x: Tracer, index: Any) -> Any:
    if x.weak:
        raise TypeError(located("a Python number is not subscriptable"))
    if (found := _for_each_kind(index, lambda option: getitem(x, option))) is not None:
        return found
    chosen = select(x, index)
    if chosen.indices is not None:
        made = wrap(ops.gather(chosen.view.value, chosen.indices))
        made.box.order = chosen.order
        return made
    if chosen.is_scalar:
        return wrap(chosen.view.value)
    items = index if isinstance(index, tuple) else (index,)
    return chosen.view.copy("K") if any(map(_is_array, items)) else chosen.view


def _is_array(item: Any) -> bool:
    """Even with no axes, an index that is an array makes NumPy copy."""
    return item.form is Form.ARRAY if isinstance(item, Tracer) else isinstance(item, np.ndarray)


def assigned(new: Any, target: Tracer, shape: Shape, as_item: bool = False) -> Value:
    """The right-hand side of an assignment, in the target's dtype and in this shape."""
    if hasattr(type(new), "__apply__"):  # Its type depends on the path.
        value = value_of(new.__apply__(lambda x: wrap(assigned(x, target, shape, as_item))))
        return operands.conform(value, shape, "the assigned array")
    value, trace = stored(unmasked.data_of(new), target.dtype, as_item), current()
    while value.rank > len(shape) and trace.example(value.shape[0]) == 1:
        trace.is_zero(value.shape[0] - 1)
        value = ops.pick(value, 0, 0)
    return operands.broadcast_to(value, shape, "could not broadcast the assigned array from")


@method("__setitem__")
def setitem(x: Tracer, index: Any, new: Any) -> None:
    if x.form is not Form.ARRAY:
        raise TypeError(located("a scalar does not support item assignment"))
    if _for_each_kind(index, lambda option: setitem(x, option, new) is None):
        return
    if isinstance(index, Tracer | np.ndarray) and index.dtype == BOOL and index.ndim <= x.ndim:
        rest = x.dims[index.ndim :]
        if lift(new).ndim <= len(rest):  # One value for every chosen place: no need to count them.
            mask = _fitted_mask(lift(index), x.dims[: index.ndim]).value
            chosen = ops.broadcast(mask, x.dims, range(mask.rank))
            x.assign(ops.select(chosen, ops.broadcast(assigned(new, x, rest), x.dims), x.value))
            return
    selection = select(x, index)
    value, view = assigned(new, x, selection.shape, selection.indices is None), selection.view
    view.assign(
        value if selection.indices is None else ops.scatter(view.value, value, selection.indices)
    )
