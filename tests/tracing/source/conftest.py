import copy

import numpy as np
import pytest
from support import assert_same

import treadle as td


def _outcome(function, args):
    args = copy.deepcopy(args)
    try:
        with np.errstate(all="ignore"):
            return function(*args), args
    except Exception as error:
        return error, args


@pytest.fixture
def same():
    """`same(f, *calls)`: one compiled `f` does what plain `f` does, on each tuple of arguments.

    That includes the type of what it raises, and what it leaves in its arguments.
    """

    def check(function, *calls, **options):
        compiled = td.jit(function, **options)
        for args in calls:
            args = args if isinstance(args, tuple) else (args,)
            (want, after), (got, left) = _outcome(function, args), _outcome(compiled, args)
            if isinstance(got, Exception) and not isinstance(got, type(want)):
                raise got
            if isinstance(want, Exception):
                assert isinstance(got, type(want)), f"{got!r} instead of {want!r}"
            else:
                assert_same((got, left), (want, after))
        return compiled

    return check
