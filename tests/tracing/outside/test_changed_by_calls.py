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


@twins(backend="reference")
def test_an_attribute_that_was_assigned_its_own_value(jit):
    shelf = keeper.Shelf(np.ones(3))

    @jit
    def f(x):
        shelf.keeper = shelf.keeper
        shelf.replace()
        return x + shelf.keeper.array

    return f(X), f(X)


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


@twins(backend="reference")
def test_a_list_that_is_reached_another_way_is_read_again(jit):
    log = keeper.Log(np.ones(3))
    items = log.items

    @jit
    def f():
        before = sum(items)
        log.step()
        return before, sum(items)

    return f(), f()


READS = {
    "length": lambda log, items, array: len(log.items),
    "last item": lambda log, items, array: log.items[-1],
    "variable": lambda log, items, array: sum(items),
    "key": lambda log, items, array: 2 in log.table,
    "attribute": lambda log, items, array: hasattr(log, "stepped"),
    "array": lambda log, items, array: array[0],
}


@pytest.mark.parametrize("name", READS)
def test_a_read_that_would_miss_a_call_in_a_branch_is_refused(name):
    log, read = keeper.Log(array := np.ones(3)), READS[name]

    @td.jit(backend="reference")
    def f(x):
        items = log.items
        if x[0] > 0:
            log.step()
        return read(log, items, array)

    assert f(-X) == read(log, log.items, array)
    with pytest.raises(td.TraceError, match="is read after it is changed by"):
        f(X)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_a_read_before_such_a_call_does_not_see_it(backend):
    log = keeper.Log(np.ones(3))

    @td.jit(backend=backend)
    def f(x):
        first = log.array[0]
        if x[0] > 0:
            log.step()
        return first

    assert [f(X), f(-X), f(X), f(X)] == [1, 2, 2, 3]


def test_an_object_that_such_a_call_can_reach_is_not_asked_early():
    marks = (log := keeper.Log(np.ones(3))).marks

    def f(x):
        if x[0] > 0:
            log.step()
        return marks[0]

    with pytest.raises(td.TraceError, match="is needed before the native code runs"):
        td.jit(f, backend="reference")(X)


@pytest.mark.parametrize("is_weight", [False, True])
def test_a_tensor_that_was_read_before_a_call(is_weight):
    torch = pytest.importorskip("torch")
    log = keeper.Log(torch.ones(3, requires_grad=is_weight))

    @td.jit(backend="reference")
    def f():
        before = log.array.sum().item()
        log.step()
        return before, log.array.sum().item()

    with torch.no_grad():
        if is_weight:
            with pytest.raises(td.TraceError, match="which the code before it uses"):
                f()
        else:
            assert [f(), f()] == [(3, 6), (6, 9)]
