"""Checks that a loop's own tests make needless are left out, and no others."""

import numpy as np
import pytest
from support import assert_same, normal

import treadle as td


def merged(a, b):
    i = j = 0
    total = 0.0
    while i < len(a) and j < len(b):
        if a[i] < b[j]:
            total += a[i]
            i += 1
        else:
            total -= b[j]
            j += 1
    return np.float64(total)


def sifted(a, b):
    place = 0
    while 2 * place + 1 < len(a):
        left, right, child = 2 * place + 1, 2 * place + 2, place
        if a[child] < a[left]:
            child = left
        if right < len(a) and a[child] < a[right]:
            child = right
        if child == place:
            break
        a[place], a[child] = a[child], a[place]
        place = child


def inserted(a, b):
    for i in range(1, len(a)):
        j = i
        while j > 0 and a[j] < a[j - 1]:
            a[j], a[j - 1] = a[j - 1], a[j]
            j -= 1 + int(a[j] > 1)


def one_too_far(a, b):
    i = 0
    while i <= len(a):
        b[0] += a[i]
        i += 1 + int(b[0] > 0)


def goes_back(a, b):
    i = steps = 0
    while i < len(a) and steps < 30:
        b[0] += a[i]
        i += 1 if a[i] > 0 else -3
        steps += 1


def asks_the_other(a, b):
    i = 0
    while i < len(a):
        b[i] = a[i]
        i += 1 + int(a[i] > 0)


def goes_back_in_an_inner_loop(a, b):
    i = 0
    for _ in range(len(a)):
        for x in b:
            if i < len(a):
                a[i] += 1
            i -= int(x > 1)


def wraps_around(a, b):
    i = np.int64(1)
    for _ in range(70):
        if i < len(a):
            a[i] += 1
        i = i + i


def outcome(function, a, b):
    a, b = a.copy(), b.copy()
    try:
        with np.errstate(over="ignore"):
            return function(a, b), a, b
    except IndexError as error:
        return str(error).splitlines()[0]


SAFE = [merged, sifted, inserted]
UNSAFE = [one_too_far, goes_back, asks_the_other, goes_back_in_an_inner_loop, wraps_around]


@pytest.mark.parametrize("function", SAFE + UNSAFE)
def test_the_same_results_and_errors(function):
    compiled, failures = td.jit(function, dynamic=True), 0
    for seed, (n, m) in enumerate([(9, 9), (0, 3), (1, 1), (2, 7), (40, 3), (3, 40), (31, 32)]):
        a, b = normal(n, seed=seed), normal(m, seed=seed + 9)
        got, want = outcome(compiled, a, b), outcome(function, a, b)
        if isinstance(want, str):
            assert got == want
            failures += 1
        else:
            assert_same(got, want)
    assert bool(failures) == (function in UNSAFE)


@pytest.mark.parametrize("function", [merged, sifted])
def test_no_check_is_left(function):
    compiled, a = td.jit(function), normal(9)
    compiled(a, a * 1)
    assert not compiled._program_for(a, a * 1)[0].executable.artifact.sites
