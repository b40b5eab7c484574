"""Views that a branch or a loop makes of one array still share its memory once returned."""

import numpy as np
import pytest
from support import assert_same

import treadle as td


def from_a_branch(x):
    whole = x * 2 if x[0] > 0 else x * 3
    if x[1] > 0:
        whole = whole + 1
        return whole[1:], whole[:-1]
    return whole[::-1], x * 1


def from_some_trips(x):
    row, column = x * 1, x * 2
    for k in range(len(x)):
        if x[k] > 1.5:
            table = np.outer(x, x) + k
            row, column = table[0], table[:, 0]
    return row, column


def of_a_carried_array(x):
    a = np.outer(x, x).ravel()
    b = a * 1
    for _ in range(len(x)):
        a, b = a[1:], a[:-1]
    return a, b


@pytest.mark.parametrize("function", [from_a_branch, from_some_trips, of_a_carried_array])
def test_a_write_to_one_view_reaches_the_other(function):
    compiled = td.jit(function, backend="reference")
    for x in (np.arange(1.0, 5), -np.arange(1.0, 5)):
        got, want = compiled(x), function(x)
        got[0][0] = want[0][0] = 55
        assert_same(got, want)
