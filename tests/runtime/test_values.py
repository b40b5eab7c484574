"""Faults that other compilers have shipped: lanes, integers, floating point and stale values."""

import numpy as np
import pytest
from helpers import THREADED, at_every_length, equal, raises_at
from numpy import array, inf, nan

import treadle as td


def singles(*numbers):
    return array(numbers, np.float32)


def int32s(*numbers):
    return array(numbers, np.int32)


def both_divisions(a, b):
    return a // b, a % b


def extremes(x):
    return x.max(), x.argmax(), x.argmin()


# By name: the function, its arguments, and the right answer.
CASES = {
    "padding lanes divide by zero": (lambda a, b: a % b, [[7, 8, 9], [4, 5, 6]], [3, 3, 3]),
    "padding lanes in min": (lambda x: x.min(), [array([9, 4, 6, 7, 5], np.uint8)], 4),
    "padding lanes in max": (lambda x: x.max(), [[-3.0, -1, -2]], -1),
    "padding lanes in prod": (lambda x: x.prod(), [[2, 3, 4]], 24),
    "padding lanes in all": (lambda x: (x > 0).all(), [[2, 3, 4]], True),
    "padding lanes after a map": (lambda x: (1 / x).sum(), [[1.0, 2, 4]], 1.75),
    "the first tie wins": (lambda x: x.argmax(), [[1, 7, 7]], 1),
    "division's sign": (
        both_divisions,
        [[-7, 7, -7, 7], [2, -2, -2, 2]],
        [[-4, -4, 3, 3], [1, -1, -1, 1]],
    ),
    "simplified division": (lambda x: (4 * x + 3) // 4, [[-1]], [-1]),
    "division that traps": (
        both_divisions,
        [int32s(5, -(2**31)), int32s(0, -1)],
        [[0, -(2**31)], [0, 0]],
    ),
    "wide division that traps": (both_divisions, [[5, -(2**63)], [0, -1]], [[0, -(2**63)], [0, 0]]),
    "overflow before a cast": (lambda x: (x + 1).astype(np.int64), [int32s(2**31 - 1)], [-(2**31)]),
    "overflow before a test": (lambda x: x + 1 > x, [int32s(2**31 - 1)], [False]),
    "overflow before a sum": (lambda x: (-abs(x)).sum(), [array([3, 250], np.uint8)], 259),
    "float floor division": (lambda x: x // 0.2, [[2.0]], [9]),
    "NaN in the middle": (extremes, [[2, nan, 3]], [nan, 1, 1]),
    "NaN first": (extremes, [[nan, 9]], [nan, 0, 0]),
    "NaN late": (extremes, [singles(*range(18), nan)], [nan, 18, 18]),
    "infinite bounds": (lambda x: np.clip(x, -inf, inf), [[-2, 0.5, nan]], [-2, 0.5, nan]),
    "finite bounds": (lambda x: np.clip(x, 0, 1), [[-2, nan, inf]], [0, nan, 1]),
    "the greatest is -inf": (extremes, [[-inf, -inf]], [-inf, 0, 0]),
    "sorting NaN": (
        lambda x: (np.sort(x), np.argsort(x, kind="stable")),
        [[2, -nan, -inf, nan, 1]],
        [[-inf, 1, 2, nan, nan], [2, 4, 0, 1, 3]],
    ),
    "adding zero": (lambda x: 1 / (x + 0.0), [[-0.0]], [inf]),
    "negating zero": (lambda x: 1 / -x, [[0.0]], [-inf]),
    "the two zeros": (lambda x: (1 / (x * 0.0), 1 / (x * -0.0)), [[1.0]], [[inf], [-inf]]),
    "log of exp": (lambda x: np.log(np.exp(x)), [singles(100)], [inf]),
    "root of a square": (lambda x: np.sqrt(x**2), [singles(1e30)], [inf]),
    "times zero": (lambda x: x * 0, [[inf, nan]], [nan, nan]),
    "minus itself": (lambda x: x - x, [[inf]], [nan]),
    "a subnormal is not zero": (lambda x: (x != 0, x * 2 > x), [singles(1e-40)], [[True], [True]]),
}


@pytest.mark.parametrize("name", CASES)
def test_values(name):
    function, args, answer = CASES[name]
    args = [array(x) for x in args]
    equal(td.jit(function)(*args), answer)
    at_every_length(function, *args)


def test_argmax_counts_in_the_views_order():
    x = array([[0, 9, 1], [2, 3, 4]])
    assert td.jit(lambda x: x.T.argmax())(x) == 2
    assert td.jit(lambda x: x.argmax())(x.T) == 2


def test_the_two_zeros_are_different_arguments_and_captures():
    invert = td.jit(lambda x, zero: 1 / (x * zero))
    equal([invert(np.ones(1), zero) for zero in (0.0, -0.0)], [[inf], [-inf]])
    captured = 0.0
    closure = td.jit(lambda x: 1 / (x * captured))
    equal(closure(np.ones(1)), [inf])
    captured = -0.0
    equal(closure(np.ones(1)), [-inf])


def test_exact_code_does_not_fuse_a_multiplication():
    at_every_length(lambda x, y: x * x - y * y, singles(0.3), singles(0.3), exact=True)


@pytest.mark.parametrize("dynamic", [False, True])
def test_float32_sums_do_not_drift(dynamic):
    jit, tenths = td.jit(dynamic=dynamic), np.full(10**6, 0.1, np.float32)
    truth = tenths.sum(dtype=np.float64)
    assert abs(jit(lambda x: x.sum())(tenths) - truth) <= abs(tenths.sum() - truth) + 0.008
    for columns in (2, 40):
        sums = jit(lambda x: x.sum(0))(tenths.reshape(-1, columns))
        np.testing.assert_allclose(sums, truth / columns, rtol=1e-5)
    assert jit(lambda x: x.var())(singles(10000, 10001, 10002)) == pytest.approx(2 / 3)


def softmax(x):
    e = np.exp(x - x.max())
    return e / e.sum()


@pytest.mark.parametrize("form", [softmax, td.nn.softmax])
def test_softmax_of_infinite_and_huge_inputs(form):
    compiled = td.jit(form, dynamic=True)
    equal(compiled(array([-inf, -inf])), [nan, nan])
    equal(compiled(array([-inf, -inf, 0, 0])), [0, 0, 0.5, 0.5])
    equal(td.jit(lambda x: form(0.3 * x))(singles(1e14, 3e14)), [0, 1])


def test_softmax_at_every_length():
    at_every_length(lambda x: softmax(0.3 * x), singles(-inf, 1e14, 3e14), tolerance=1e-6)


def test_a_running_logsumexp_of_impossible_states():
    equal(td.associative_scan(np.logaddexp, array([-inf, -inf, 0])), [-inf, -inf, 0])


def test_gradients_at_ordinary_edge_values():
    equal(td.grad(lambda x: x.cumprod().sum())(array([2.0, 0, 3])), [1, 8, 0])
    chain = td.grad(lambda a, b, c: np.logaddexp(np.logaddexp(a, b), c), argnums=(0, 1, 2))
    equal(chain(-inf, -inf, 1.0), [0, 0, 1])


def test_subnormals_are_kept_in_and_after_a_call():
    at_every_length(lambda x: np.log(x), singles(1e-40), tolerance=3e-7)
    assert td.jit(lambda x: np.log(x))(np.float32(1e-40)) == pytest.approx(-92.1034)
    assert (singles(1e-40) * 2 > 0).all()


def test_a_python_scalar_is_never_stale():
    least = td.jit(lambda x, s: np.minimum(x * s, s + 1))
    equal([least(array([5.0]), s)[0] for s in (1.0, 2.0, 3.0, 1, 2, 3)], [2, 3, 4] * 2)


def test_closures_from_one_factory_have_their_own_programs():
    def factory(step):
        return td.jit(lambda x: step(x))

    assert (factory(lambda x: x + 1)(3), factory(lambda x: x * 10)(3)) == (4, 30)


@pytest.mark.parametrize("n", [1, 9, THREADED])
def test_a_bad_index_in_a_parallel_loop(n):
    take, index = td.jit(lambda x, index: x[index]), np.zeros(n, int)
    for bad in (4, -5, 2**62):
        index[-1] = bad
        with raises_at(IndexError, "x[index]", match=str(bad)):
            take(np.arange(4), index)
    index[-1] = -1
    equal(take(np.arange(4), index), [0] * (n - 1) + [3])
