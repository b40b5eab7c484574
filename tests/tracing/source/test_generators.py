"""A generator function's loops compile around the loop that reads it."""

import contextlib
import itertools

import numpy as np
import pytest

CALLS = [np.array([0.5, -1.5, 2.5]), np.array([1.0, 2.0, -3.0, 4.0, 0.5]), np.arange(9.0)]


def running(x, floor=-1.0):
    total = 0.0
    for value in x:
        if value < floor:
            continue
        total += value
        yield total
        if total > 9:
            return


def halving(value):
    while True:
        yield value
        value = value / 2


def both(x):
    yield 0.0
    yield from running(x)
    yield from x[1:]


class Windows:
    def __init__(self, x):
        self.x = x

    def __iter__(self):
        for k in range(len(self.x) - 1):
            yield self.x[k : k + 2]


def breaks(x):
    for steps, value in enumerate(halving(x.max()), 1):  # noqa: B007
        if value < 0.1:
            break
    return steps, value


def interleaves(x):
    out = []
    for total in running(x):
        x[-1] += 1  # The generator sees it.
        for value in halving(total):
            if value < 1:
                break
            out.append(value)
    return out


READERS = [
    breaks,
    interleaves,
    lambda x: list(both(x)),
    lambda x: (sum(running(x)), max(running(x)), any(t > 3 for t in running(x)), 3 in running(x)),
    lambda x: [a * b for a, b in zip(x[1:], running(x))],
    lambda x: list(itertools.islice(halving(x[0]), 1, len(x), 2)),
    lambda x: list(itertools.takewhile(lambda v: v > 0.1, halving(x[2]))),
    lambda x: [b - a for a, b in itertools.pairwise(itertools.accumulate(x))],
    lambda x: np.fromiter(map(abs, running(x)), float),
    lambda x: [part.sum() for part in Windows(x)],
]


@pytest.mark.parametrize("reader", READERS)
def test_a_generator_compiles_once_for_all_lengths(same, reader):
    assert same(reader, *CALLS).compile_count <= 2


def test_a_generator_that_python_advances(same):
    @contextlib.contextmanager
    def doubled(x):
        x *= 2
        try:
            yield x
        finally:
            x /= 2

    def f(x):
        steps = halving(x)
        for k, _ in enumerate(steps):
            if k == 2:
                break
        with doubled(x) as y:
            return next(steps) + next(steps) + y

    same(f, CALLS[0], backend="reference")
