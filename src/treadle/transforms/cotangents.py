"""Cotangents under construction.

What is added to a cotangent waits as a list of terms until its sum is needed. A term for a window
or for some indices then costs only as much as the read that it comes from, and a loop can see which
of its terms are better stacked than summed.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Sequence
from typing import NamedTuple

from treadle.graph import ops
from treadle.graph.ir import Value
from treadle.graph.sizes import Size
from treadle.graph.window import Window
from treadle.transforms.editing import resized, zeros_like
from treadle.transforms.products import product_under, summed
from treadle.transforms.windows import box_lengths, indices_under, walked_axes


class Addend(NamedTuple):
    """A value to add: to a window, at indices, or with no `place` to the whole.

    One for the whole may have other names for its sizes than the array has. The cotangent of a
    growing buffer keeps its own, since renaming them would be a copy.
    """

    value: Value
    place: Window | tuple[Value, ...] | None = None


class Cotangents:
    def __init__(self, active: Container[Value]) -> None:
        self.active = active
        self.terms: dict[Value, list[Addend]] = defaultdict(list)

    def add(self, x: Value, ct: Value | None) -> None:
        if ct is not None and x in self.active:
            self.terms[x].append(Addend(ct))

    def add_through(self, x: Value, window: Window, ct: Value) -> None:
        """Add the cotangent of a view of `x`."""
        if repeated := window.repeated_axes():
            ct = summed(ct, repeated)
            for axis in reversed(repeated):
                window = window.pick(axis, 0)
        if box_lengths(window) == x.shape:
            self.add(x, _as_box(ct, window))
        elif ops.splitting(x.shape, window.shape) == window:
            self.add(x, ops.reshape(ct, x.shape))
        else:
            self.terms[x].append(Addend(ct, window))

    def add_at(self, x: Value, indices: Sequence[Value], ct: Value) -> None:
        """Add the cotangent of a gather from `x`."""
        base, window = ops.unview(x)
        if base is not x and base.shape:
            x, indices = base, indices_under(window, base.shape, indices, ct.shape)
        self.terms[x].append(Addend(ct, tuple(indices)))

    def products_apart(self, x: Value) -> list[Addend]:
        """Remove the terms for `x`, with those for one place summed, but for matrix products.

        A product stays as it is, because a sum of them over trips or rows can become one.
        """
        apart, sums = [], defaultdict(list)
        for term in self.terms.pop(x, ()):
            if product_under(term.value):
                apart.append(term)
            else:
                sums[term.place].append(term.value)
        return [Addend(_sum(x, values), place) for place, values in sums.items()] + apart

    def take_whole(self, x: Value) -> Value | None:
        """Remove the plain terms for the whole of `x`, and give their sum to go on adding to."""
        self.terms[x] = terms = self.products_apart(x)
        plain = [t for t in terms if t.place is None and not product_under(t.value)]
        if not plain:
            return None
        terms.remove(plain[0])
        return plain[0].value

    def take(self, x: Value) -> Value | None:
        """Remove the cotangent of `x` and give it, or None if it is zero."""
        return total(x, self.terms.pop(x, ()))

    def take_all(self, x: Value) -> Value:
        return self.take(x) or zeros_like(x)


def total(x: Value, terms: Sequence[Addend]) -> Value | None:
    """The sum of terms for `x`."""
    groups = defaultdict(list)
    for term in terms:
        groups[term.place].append(term.value)
    sums = {place: _sum(x, values) for place, values in groups.items()}
    result = sums.pop(None, None)
    if result is None and len(sums) > 1 and (joined := _joined(x, sums)) is not None:
        return joined
    for place, value in sums.items():
        start = result or zeros_like(x)
        if isinstance(place, Window):
            is_first = result is None and place.is_injective()
            result = ops.update(start, value, place, "set" if is_first else "add")
        else:
            assert place is not None
            result = ops.scatter(start, value, place, "add")
    return result


def _sum(x: Value, values: Sequence[Value]) -> Value:
    if any(value.shape != values[0].shape for value in values):
        values = [resized(value, x.shape) for value in values]
    result = values[0]
    for value in values[1:]:
        result = ops.add(result, value)
    return result


def _as_box(ct: Value, window: Window) -> Value:
    """The contents of a window that only slices and permutes, with the array's own axes."""
    walkers, lengths = walked_axes(window), box_lengths(window)
    assert walkers is not None and lengths is not None
    return ops.view(ct, Window.arrange(ct.rank, [*map(walkers.get, range(len(lengths)))], lengths))


def _joined(x: Value, sums: dict[Window | tuple[Value, ...] | None, Value]) -> Value | None:
    """The terms side by side, if their windows cut `x` into pieces along one axis."""
    pieces: dict[tuple[int, Size], Value] = {}
    for window, value in sums.items():
        if not isinstance(window, Window) or (lengths := box_lengths(window)) is None:
            return None
        cut = [axis for axis, n in enumerate(lengths) if n != x.shape[axis]]
        if len(cut) != 1 or (cut[0], window.starts[cut[0]]) in pieces:
            return None
        axis = cut[0]
        pieces[axis, window.starts[axis]] = _as_box(value, window)
    end: Size = 0
    row = []
    while (axis, end) in pieces:
        row.append(pieces.pop((axis, end)))
        end = end + row[-1].shape[axis]
    return ops.concat(row, axis) if not pieces and end == x.shape[axis] else None
