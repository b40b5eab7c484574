"""What NumPy and SciPy make of constants is kept from the trace only if every call would agree."""

import operator
import time

import numpy as np
import pytest
from scipy import sparse, stats
from scipy.cluster.hierarchy import DisjointSet
from tracing.outside.twins import X, agree

import treadle as td

WIDTH = np.ones(1)


def seeded(x):
    frozen = stats.norm(1, 2)
    frozen.random_state = 3
    return frozen.rvs(3) * frozen.rvs(3)


def changed(x):
    estimate = stats.gaussian_kde([1.0, 2, 4])
    estimate.set_bandwidth(WIDTH[0])
    return x + estimate(1.0)


def shuffled(x):
    for _ in range(len(x)):
        x = x * 2 + np.apply_along_axis(np.random.permutation, 0, np.arange(3))
    return x


def simulated(x):
    test = stats.monte_carlo_test([1.0, 2, 3], stats.norm.rvs, np.mean, n_resamples=3)
    return x + test.null_distribution


FUNCTIONS = {
    "frozen": lambda x: x + stats.norm(1, 2).rvs(3),
    "not copyable": lambda x: x + stats.Normal(mu=1, sigma=2).sample(3, rng=5),
    "seeded": seeded,
    "changed": changed,
    "shuffled": shuffled,
    "simulated": simulated,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_call_gives_what_python_does(name):
    def results(function):
        np.random.seed(0)
        return [function(X) for _ in range(3)]

    agree(results(td.jit(FUNCTIONS[name], backend="reference")), results(FUNCTIONS[name]))


def test_the_present_is_read_in_every_call():
    now = td.jit(lambda: (np.datetime64("now"), np.array(["NOW"], "M8[s]")), backend="reference")
    before = now()
    time.sleep(1.01)
    assert all(np.all(new > old) for new, old in zip(now(), before))


def test_a_mapped_file_is_read_in_every_call(tmp_path):
    path = str(tmp_path / "a.npy")
    total = td.jit(lambda: np.lib.format.open_memmap(path, "r").sum(), backend="reference")
    for k in range(3):
        np.save(path, X * k)
        assert total() == 6 * k


def through_view(a):
    view = a[:]
    view += 1
    return a[0]


CHANGES = {
    "with a result": (lambda: DisjointSet([1, 2]), lambda sets: sets.merge(1, 2)),
    "next": (lambda: iter([1, 2, 3]), lambda items: items.__next__()),
    "with none": (lambda: sparse.lil_array((1, 1)), lambda a: a.setdiag(a[0, 0] + 1) or a[0, 0]),
    "objects": (lambda: np.array([1, 2], object), through_view),
    "long doubles": (lambda: np.ones(2, np.longdouble), lambda a: float(through_view(a))),
    "masked": (lambda: np.ma.array([1.0, 2]), lambda a: operator.iadd(a, 1)[1]),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_loop_that_changes_an_object_does_so_at_every_trip(name):
    make, change = CHANGES[name]

    def f(x):
        made, total = make(), 0.0
        for item in x:
            total = total * 2 + item + change(made)
        return total

    compiled = td.jit(f, backend="reference", shapes={"x": "3"})
    assert compiled(X) == f(X)


@pytest.mark.parametrize("write", [lambda a: np.add(a, a, a), lambda a: np.add.at(a, 0, 1)])
def test_a_write_to_times_that_cannot_be_compiled_is_not_dropped(write):
    def f():
        write(times := np.array([1, 2], "m8[s]"))
        return times

    with pytest.raises(td.UnsupportedError, match="cannot be compiled"):
        td.jit(f, backend="reference")()
