"""Python's own functions, `math`, `print` and `td.callback` on traced values."""

import bisect
import copy
import functools
import logging
import math
import numbers
import warnings

import numpy as np
import pytest
import scipy.signal
from support import normal

import treadle as td

X = np.array([0.5, -1.5, 2.5, -0.25])
EDGES = [0.0, -0.0, 0.5, -1.0, 1.0, 2.5, -3.0, 1000.0, math.inf, -math.inf, math.nan]
UNARY = """sqrt log log2 log10 log1p exp expm1 sin cos tan asin acos atan sinh cosh tanh asinh acosh
atanh erf erfc lgamma gamma cbrt fabs floor ceil trunc degrees radians isnan isinf isfinite modf"""


@pytest.mark.parametrize("name", UNARY.split())
def test_math_of_one_number(same, name):
    function = getattr(math, name)
    assert same(lambda x: function(x), *EDGES, backend="reference").compile_count == 1


@pytest.mark.parametrize("name", ["pow", "fmod", "atan2", "hypot", "copysign", "isclose"])
def test_math_of_two_numbers(same, name):
    function = getattr(math, name)
    same(lambda x, y: function(x, y), *[(x, y) for x in EDGES for y in EDGES], backend="reference")


def test_math_of_integers(same):
    def f(a, b):
        whole = math.gcd(a, b), math.lcm(a, b), math.isqrt(a), math.comb(a, 3), pow(a, b, 1009)
        return whole, math.factorial(b), math.prod(range(1, b + 1)), math.log(a, 2), a.bit_length()

    same(f, (48, 18), (49, 0), (10**6 - 1, 7), (-1, 2), (5, -1))


def test_python_arithmetic_raises_as_python_does(same):
    def f(a, b):
        return a / b, a // b, a % b, divmod(a, b), a**b, abs(-a)

    same(f, (7, 2), (-7, 2), (7, -2), (1, 0), (0, -1), backend="reference")
    same(f, (7.5, 2.0), (1.0, 0.0), (1e200, 2.0), backend="reference")


def test_an_error_in_a_branch_waits_for_the_run(same):
    def f(x):
        count, total = 0, 0.0
        for value in x:
            if value < -1:
                total += 1 / count
            count += 1  # noqa: SIM113
        if total > 5:
            return [][0]
        return total

    same(f, X, X[1:])


def test_conversions(same):
    def f(x):
        v = x[0]
        plain = int(v), float(v), bool(v), complex(v, 2), round(v), round(float(v), 2), round(v, 1)
        return plain, np.float32(v), np.int32(v), np.ones(2, np.float32) * float(v)

    same(f, *[np.array([v]) for v in (2.5, -3.5, 2.675, 0.125, 0.0, np.nan, np.inf)])


def test_min_max_and_sum(same):
    def f(x):
        by_size = max(range(len(x)), key=lambda i: abs(x[i]))
        pairs = min((value, i) for i, value in enumerate(x))
        folded = functools.reduce(lambda a, b: a * 2 + b, x)
        return (
            min(x),
            max(x[0], x[1], 0.0),
            sum(x, 1),
            by_size,
            pairs,
            min(x[9:], default=1.0),
            folded,
        )

    same(f, X, np.array([np.nan, 1, 0]), np.array([1, np.nan, 0]), X[:0])


def test_types_are_those_that_python_would_see(same):
    def f(x, a, n):
        values = x, x[0], a, n, len(x), x[0] > 0, n > 0
        classes = np.ndarray, float, int, bool, numbers.Number, np.generic, (list, tuple)
        table = [[isinstance(value, cls) for cls in classes] for value in values]
        return table, [np.isscalar(v) for v in values], [type(v).__name__ for v in values]

    same(f, (X, 1.5, 2), backend="reference")


def test_numpy_calls_that_never_dispatch(same):
    table = normal(5, 2)

    def f(x, i):
        made = np.zeros((len(x), i)), np.arange(i), np.full(i, x[0]), np.linspace(0, x[0], i)
        joined = (
            np.array([x[0], 1]),
            np.r_[x[0], x, 1],
            np.prod(x.shape),
            np.maximum.reduce([x, -x]),
        )
        return made, joined, table[i], table[i:, 0], table.dot(x[:2]), copy.deepcopy({"x": x})

    assert same(f, (X, 2), (X, 3)).compile_count == 1


def test_library_code_runs_on_what_the_arguments_decide(same):
    def f(x, taps):
        return x[:taps] @ scipy.signal.firwin(taps, np.array([0.1, 0.2]) * 2)

    same(f, (X, 3), backend="reference")


def test_bisect(same):
    knots = [0.0, 0.5, 0.5, 2.0]
    same(lambda x: [(bisect.bisect(knots, v), bisect.bisect_left(knots, v)) for v in x], X)


def test_print_happens_at_run_time(capsys):
    def f(x):
        print("start", x.shape, sep="|")
        kept = []
        for i, value in enumerate(x):
            if value > 0:
                kept.append(float(value))
                print(f"{i:3d} {value:.2f} {x[:i]}", "%d!" % i, "{}".format(value), {"i": i})  # noqa: UP031, UP032
        print("kept " + str(len(kept)), kept)

    compiled = td.jit(f)
    for x in (X, -X):
        f(x)
        want = capsys.readouterr().out
        compiled(x)
        assert capsys.readouterr().out == want


def test_callback_runs_python_in_order():
    seen = []

    def smooth(row, label, k):
        seen.append((label, k))
        return {"y": scipy.signal.medfilt(row, 3), "n": len(seen)}

    def f(x):
        total = 0.0
        for k, row in enumerate(x):
            got = td.callback(smooth, {"y": row, "n": 0}, row[::-1], "row", k)
            total = total + got["y"] * got["n"]
        return total

    want = f(normal(3, 5))
    seen.clear()
    np.testing.assert_allclose(td.jit(f)(normal(3, 5)), want)
    assert seen == [("row", 0), ("row", 1), ("row", 2)]


def test_a_callback_must_keep_its_promise():
    with pytest.raises(td.ShapeError, match=r"(?s)returned shape \(3,\).*td.callback"):
        td.jit(lambda x: td.callback(lambda y: y[1:], x, x))(X)
    with pytest.raises(ZeroDivisionError):
        td.jit(lambda x: td.callback(lambda: 1 / 0, x))(X)


def test_warnings_and_log_records_wait_for_their_branch(caplog):
    def f(x):
        if x[0] > 0:
            warnings.warn(f"{x[0]} is positive", stacklevel=1)
            logging.getLogger("model").warning("saw %.1f", x[1])
        return x

    compiled = td.jit(f)
    with warnings.catch_warnings(action="error"):
        compiled(-X)
    with pytest.warns(UserWarning, match="0.5 is positive"):
        compiled(X)
    assert caplog.messages == ["saw -1.5"]


def test_max_never_wraps_a_python_int_into_a_small_type():
    byte = np.array([200], np.uint8)
    assert td.jit(lambda x: min(x[0], 1000))(byte) == 200
    assert td.jit(lambda x: max(x[0], 300))(byte) == 300
