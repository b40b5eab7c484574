"""Views and in-place updates, and the memory that they save.

Both functions append one token to a key-value cache. The first returns a new cache; the second
writes through a view of the caller's. Each runs in a process of its own, which reports how much
its peak memory grew.

    python examples/in_place.py
"""

import multiprocessing
import resource
import sys

import numpy as np

import treadle as td


@td.jit(dynamic=True)
def appended(cache, position, key, value):
    new = cache.copy()
    new[0, position], new[1, position] = key, value
    return new


@td.jit(dynamic=True)
def append(cache, position, key, value):
    keys, values = cache  # Views: nothing is copied.
    keys[position], values[position] = key, value


def growth(name, tokens=16_384, width=512):
    """The megabytes that one call adds to the peak memory of this process."""
    function, row = globals()[name], np.ones(width, np.float32)
    function(np.ones((2, 4, width), np.float32), 1, row, row)  # Compile first.
    cache = np.ones((2, tokens, width), np.float32)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    function(cache, 7, row, row)
    after = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return (after - before) / (2**20 if sys.platform == "darwin" else 2**10)


if __name__ == "__main__":
    print("the cache is 64 MB")
    for name in ("appended", "append"):
        with multiprocessing.get_context("fork").Pool(1) as pool:
            print(f"{name}: {pool.apply(growth, (name,)):.0f} MB more")
