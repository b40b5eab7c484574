"""What NumPy and SciPy make of constants is kept from the trace only if every call would agree."""

import time

import numpy as np
import pytest
from scipy import stats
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
