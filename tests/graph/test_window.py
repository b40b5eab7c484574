"""Windows, against NumPy's views."""

import random

import numpy as np
import pytest

from treadle.graph import sizes
from treadle.graph.window import Window


def look(window, array):
    """The view's elements, from the definition."""
    out = np.empty(window.shape, array.dtype)
    steps = np.array(window.steps, int).reshape(len(window.shape), array.ndim)
    for index in np.ndindex(window.shape):
        place = np.array(window.starts, int) + np.array(index, int) @ steps
        assert (place >= 0).all()
        out[index] = array[tuple(place)]
    return out


def random_step(rng, array):
    """A window on `array`, and the view that NumPy gives for it."""
    whole, rank = Window.whole(array.shape), array.ndim
    choice = rng.choice(["slice", "slice", "pick", "permute", "repeat", "diagonal", "slide"])
    axis = rng.randrange(rank) if rank else None
    if not rank or choice == "repeat":
        window = Window.arrange(rank, [None, *range(rank)], (2, *array.shape))
        return window, np.broadcast_to(array, window.shape)
    n = array.shape[axis]
    if choice == "pick":
        index = rng.randrange(n)
        return whole.pick(axis, index), np.asarray(array.take(index, axis))
    if choice == "permute":
        order = rng.sample(range(rank), rank)
        return Window.arrange(rank, order, [array.shape[k] for k in order]), array.transpose(order)
    if choice == "diagonal" and rank == 2:
        return Window((min(array.shape),), (0, 0), ((1, 1),)), array.diagonal()
    if choice == "slide" and n > 1:
        view = np.lib.stride_tricks.sliding_window_view(array, 2, axis)
        return Window(view.shape, whole.starts, (*whole.steps, whole.steps[axis])), view
    start, step = rng.randrange(n), rng.choice([1, 1, 2, -1, -2])
    indices = range(n)[start::step][: rng.randint(1, n)]
    return whole.slice(axis, start, len(indices), step), array.take(indices, axis)


def random_chain(rng, array):
    window, view = Window.whole(array.shape), array
    for _ in range(rng.randint(1, 4)):
        outer, view = random_step(rng, view)
        window = window.then(outer)
    return window, view


@pytest.mark.parametrize("shape", [(7,), (4, 5), (3, 2, 4)])
def test_chains_of_views_compose_and_their_facts_are_true(shape):
    rng, array = random.Random(0), np.arange(np.prod(shape)).reshape(shape)
    claims = {"injective": 0, "avoids": 0}
    for _ in range(300):
        (window, view), (other, other_view) = random_chain(rng, array), random_chain(rng, array)
        np.testing.assert_array_equal(look(window, array), view, strict=True)
        for axis, reached in enumerate(np.unravel_index(view, shape)):
            assert window.span(axis) == (reached.min(), reached.max())
        for axis in range(view.ndim):
            rows = [set(row.flat) for row in np.moveaxis(view[..., None], axis, 0)]
            if window.owns(axis):
                assert len(set.union(*rows)) == sum(map(len, rows))
            is_repeated = len(rows) > 1 and not np.diff(view, axis=axis).any()
            assert (axis in window.repeated_axes()) == is_repeated
        if window.is_injective():
            claims["injective"] += 1
            assert len(np.unique(view)) == view.size
        if window.avoids(other):
            claims["avoids"] += 1
            assert not set(view.flat) & set(other_view.flat)
    assert min(claims.values()) > 20


def test_equal_maps_are_equal_windows():
    whole = Window.whole((4, 6))
    flipped = whole.slice(1, 5, 6, -1)
    assert flipped.then(flipped) == whole
    assert whole.slice(0, 2, 1, 1) == whole.slice(0, 2, 1, -3)


def test_symbolic_windows_avoid_each_other_only_when_that_is_certain():
    length, trip = sizes.Symbol(), sizes.Symbol()
    length.low, trip.low, trip.high = 0, 0, length.expr - 1
    n, t = length.expr, trip.expr
    whole = Window.whole((n, 3))
    row = whole.pick(0, t)
    assert row.avoids(whole.slice(0, 0, t)) and row.avoids(whole.pick(0, t - 1))
    assert not row.avoids(whole.slice(0, 0, t + 1)) and not row.avoids(whole.pick(0, n - 1 - t))
    fixed = row.map(lambda size: sizes.substitute(size, {trip: 2, length: 5}))
    assert fixed == Window.whole((5, 3)).pick(0, 2)
