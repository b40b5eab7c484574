"""Running one scenario twice, in plain Python and compiled, and comparing all that it observed."""

import functools

import numpy as np

import treadle as td

X = np.array([1.0, 2.0, 3.0])


def agree(got, want):
    assert type(got) is type(want), (got, want)
    if isinstance(want, dict):
        agree(list(got.items()), list(want.items()))
    elif isinstance(want, list | tuple):
        assert len(got) == len(want), (got, want)
        for a, b in zip(got, want):
            agree(a, b)
    elif isinstance(want, np.ndarray | np.floating | float):
        assert (np.shape(got), np.result_type(got)) == (np.shape(want), np.result_type(want))
        np.testing.assert_allclose(got, want, rtol=1e-11, atol=1e-13)
    else:
        assert got == want


def twins(scenario=None, *, compiles=None, **options):
    """Make a test of a scenario that takes `jit`. Together its functions may compile so often."""
    if scenario is None:
        return functools.partial(twins, compiles=compiles, **options)

    def test():
        made = []

        def jit(function):
            made.append(td.jit(function, **options))
            return made[-1]

        want = scenario(lambda function: function)
        agree(scenario(jit), want)
        count = sum(function.compile_count for function in made)
        assert count if compiles is None else count == compiles, count

    test.__name__ = scenario.__name__
    return test


def attempt(function, *args):
    """The result of a call, or the name of what it raised."""
    try:
        return function(*args)
    except (ArithmeticError, LookupError, ValueError, AssertionError) as error:
        return type(error).__name__
