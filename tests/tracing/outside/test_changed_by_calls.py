"""What a call of Python does to an outside object is seen by the code after it, and only there."""

import bisect
import collections

import numpy as np
import pytest
from scipy import interpolate
from scipy.cluster.hierarchy import DisjointSet
from scipy.stats import qmc
from tracing.outside.test_lent_arrays import keeper
from tracing.outside.twins import X, agree, twins

import treadle as td


@twins(backend="reference")
def test_an_attribute_that_is_replaced_leads_to_another_object(jit):
    shelf = keeper.Shelf(np.ones(3))

    @jit
    def f(x):
        old = shelf.keeper
        shelf.replace()
        new = shelf.keeper
        both = x * old.array + new.array
        shelf.replace()
        return both, old.array + 0, new.array + 0, shelf.keeper.array + 0

    return [f(X) for _ in range(3)]


@twins(backend="reference")
def test_an_array_that_is_replaced_by_a_longer_one(jit):
    pieces = interpolate.PPoly([[1.0]], [0, 1])

    @jit
    def f():
        pieces.extend([[1.0]], [pieces.x[-1] + 1])
        before = len(pieces.x)
        pieces.extend([[1.0]], [pieces.x[-1] + 1])
        return before, len(pieces.x)

    return f(), f()


CHANGES = {
    "sets": (lambda: DisjointSet(range(20)), lambda o: o.merge(0, o.n_subsets - 1) + o.n_subsets),
    "indices": (lambda: np.ndindex(20, 3), lambda o: next(o)[1]),
    "flat": (lambda: np.arange(20.0).flat, next),
    "sobol": (lambda: qmc.Sobol(1, scramble=False), lambda o: o.random(1)[0, 0]),
    "halton": (lambda: qmc.Halton(1, scramble=False), lambda o: o.fast_forward(1).num_generated),
    "insort": (lambda: [1, 2], lambda o: bisect.insort(o, 0) or len(o)),
    "unbound pop": (lambda: list(range(40)), lambda o: list.pop(o)),
    "default": (lambda: collections.defaultdict(int), lambda o: o[len(o)] + len(o)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_method_that_changes_its_object_is_no_mere_query(name):
    make, change = CHANGES[name]

    def results(jit):
        outside = make()

        def f(x):
            total = 0.0
            for k in range(3):
                total = total * 3 + x[k] + change(outside)
            return total

        return list(map(jit(f), (X, X * 2, X * 3)))

    agree(results(lambda f: td.jit(f, backend="reference")), results(lambda f: f))
