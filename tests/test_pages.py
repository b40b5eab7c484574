"""Weights that share a slab keep their own contents, and give back their own pages."""

import mmap
import sys

import numpy as np
import pytest

from treadle.pages import aligned_copy


def test_neighbours_keep_their_contents_when_others_are_freed():
    rng = np.random.default_rng(0)
    originals = [rng.integers(1, 256, n, np.uint8) for n in rng.integers(1, 200_000, 40)]
    copies = [aligned_copy(x)[::-1] for x in originals]  # A view is enough to keep one.
    assert all(x[::-1].ctypes.data % 64 == 0 for x in copies)
    del copies[::2], originals[::2]
    for copy, original in zip(copies, originals):
        np.testing.assert_array_equal(copy[::-1], original)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_an_array_gives_back_its_pages_while_its_neighbour_lives():
    def resident():
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * mmap.PAGESIZE

    ones = np.ones(1 << 20, np.uint8)
    *others, last = [aligned_copy(ones) for _ in range(17)]
    before = resident()
    del others
    assert before - resident() > 12 << 20 and last.all()
