"""`try`, `except`, `else` and `finally`, for errors while tracing and at run time."""

import contextlib
import math

import numpy as np
import pytest
import scipy.linalg

import treadle as td

X = np.array([0.5, -1.5, 2.5, 0.0])
INSIDE, OUTSIDE = np.array([0, 3, -1]), np.array([1, 9, 2, -7])
GOOD, SINGULAR = np.array([[2.0, 1.0], [1.0, 3.0]]), np.ones((2, 2))


class Diverged(ArithmeticError):
    pass


def skips(x, picks):
    total, missed = 0.0, 0
    for k in picks:
        try:
            total += x[k]
        except IndexError:
            missed += 1
            continue
        else:
            total *= 2
        finally:
            total += 1
        total -= 0.25
    return total, missed


def stops_in_a_loop(x, picks):
    seen, done = [], 0
    try:
        for k in picks:
            x[0] += 1
            seen.append(x[k])
            done += 1
    except LookupError:
        seen.append(-1.0)
    return seen, done


def visit(x, k, log):
    log.append(k)
    if k > 5:
        raise Diverged(f"{k} is too far")
    return x[k] + log.pop()


def fails_within_a_statement(x, picks):
    log, notes, total = [], [], 0.0
    for k in picks:
        try:
            total += visit(x, k, log) + visit(x, k + 1, log)
        except Diverged as error:
            notes.append(isinstance(error, ArithmeticError))
        except IndexError:
            total = -total
    return total, log, notes


def returns(x, picks):
    try:
        return x[picks[1]]
    except IndexError:
        return -x[0]
    finally:
        x[1] = 7


def nests(x, picks):
    steps = 0
    try:
        for k in picks:
            try:
                steps += 1
                steps += int(math.sqrt(x[k]))
            except ValueError:
                steps += 10
                if k == 1 and picks[-1] < 0:
                    raise
            finally:
                steps += 100
    except (IndexError, ValueError):
        steps = -steps
    return steps


def passes_on(x, picks):
    try:
        x[1] = 4
        return 1 / float(x[picks[1]])
    except ZeroDivisionError as error:
        raise KeyError("zero") from error


def shows(x, picks):
    try:
        if picks[1] > 5:
            raise Diverged(f"at {picks[1]}")
        if x[0] > 0:
            raise ValueError("positive")
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def suppresses(x, picks):
    with contextlib.suppress(IndexError):
        for k in picks:
            x[k] = 9
    return x.sum()


def retries(x, picks):
    k = picks[1]
    while True:
        try:
            value = x[k]
            break
        except IndexError:
            k -= 2
    return value, k


def fails_while_leaving(x, picks):
    missed, rows = 0, [[] for _ in picks]
    for k in picks:
        try:
            try:
                if k > 0:
                    break
                missed += rows[0][k]
            finally:
                x[k] += 1
        except IndexError:
            missed += 1
    return missed


def scans(x, picks):
    try:
        return td.scan(lambda total, k: (total + x[k], total), 0.0, picks)[1]
    except IndexError:
        return picks * 0.5


def scans_and_writes(x, picks):
    def step(k, count):
        x[picks[k]] = count
        return count + 1

    try:
        return td.fori_loop(0, len(picks), step, 5)
    except IndexError:
        return -1


@pytest.mark.parametrize(
    "function",
    [
        skips,
        stops_in_a_loop,
        fails_within_a_statement,
        returns,
        nests,
        passes_on,
        shows,
        suppresses,
        retries,
        fails_while_leaving,
        scans,
    ],
)
def test_a_run_time_error_is_caught(same, function):
    calls = [(X, INSIDE), (X, OUTSIDE), (X, OUTSIDE[::-1].copy()), (-X, np.array([2, 1, 1]))]
    assert same(function, *calls, dynamic=True).compile_count <= 2


def test_the_writes_of_a_control_flow_function_survive():
    x = X.copy()
    assert td.jit(scans_and_writes)(x, OUTSIDE) == -1
    assert x[1] == 5


@pytest.mark.parametrize("factor", [np.linalg.cholesky, np.linalg.inv, scipy.linalg.cho_factor])
def test_linear_algebra(same, factor):
    def jittered(a):
        for tries in range(9):
            try:
                return factor(a)[0] * 1, tries
            except np.linalg.LinAlgError:
                a = a + np.eye(len(a)) * 0.5
        raise ValueError("no luck")

    same(jittered, GOOD, SINGULAR, -9 * GOOD, np.ones((9, 9)))


def test_transformations_follow_the_path_taken():
    def f(a):
        try:
            return np.linalg.solve(a, X[:2]).sum()
        except np.linalg.LinAlgError:
            return (a * a).sum()

    inverse = np.linalg.inv(GOOD)
    np.testing.assert_allclose(td.grad(f)(GOOD), -np.outer(inverse.sum(0), inverse @ X[:2]))
    np.testing.assert_allclose(td.grad(f)(SINGULAR), 2 * SINGULAR)
    np.testing.assert_allclose(td.vmap(f)(np.stack([GOOD, SINGULAR])), [f(GOOD), 4])


def test_errors_of_type_and_shape(same):
    def f(x, y):
        try:
            count = len(y)
        except TypeError:
            count = -1
        try:
            x = x + y
        except ValueError:
            count += 100
        try:
            return x.values, count
        except AttributeError:
            return x[2], count

    same(f, (X, X), (X, X[:3]), (X, 2.0), (X[:3], X[:3]), (X[:2], 1), backend="reference")


def test_an_error_that_no_handler_takes_keeps_its_line():
    def f(x, k):
        try:
            return x[k[0]]
        finally:
            x[0] = 5

    with pytest.raises(IndexError, match=r"return x\[k\[0\]\]"):
        td.jit(f)(x := X.copy(), np.array([8]))
    assert x[0] == 5


def overflows(x):
    try:
        return int(x[0] * 2**40) ** 2
    except OverflowError:
        return 0


def calls_back(x):
    try:
        return td.callback(lambda y: y[9], x[0], x)
    except IndexError:
        return x[0]


def leaves_a_with(x):
    try:
        with contextlib.ExitStack():
            return x[int(x[0])]
    except IndexError:
        return 0.0


def reads_the_error(x):
    try:
        return x[int(x[0])]
    except IndexError as error:
        return error.args


@pytest.mark.parametrize(
    ("function", "error", "reason"),
    [
        (overflows, OverflowError, "64 bits"),
        (calls_back, td.TraceError, "cannot catch"),
        (leaves_a_with, td.TraceError, "inside the `with`"),
        (reads_the_error, td.TraceError, "`args`"),
    ],
)
def test_what_cannot_be_caught_is_never_hidden(function, error, reason):
    with pytest.raises(error, match=reason):
        td.jit(function)(X)


def test_an_exception_keeps_its_cause():
    def look(x, k):
        try:
            if x[0] < 0:
                raise KeyError("negative")
            if x[0] > 5:
                raise LookupError(x[0])
            return x[k]
        except LookupError as error:
            raise ValueError(f"no item {k}") from error

    def fixed(x, k):
        if x[0] != 1:
            raise ValueError("not one") from OSError(2, "gone")
        return x[k]

    def outcome(function, *args):
        try:
            return function(*args)
        except ValueError as error:
            cause = error.__cause__
            return error.args, type(cause), type(cause) is IndexError or cause.args

    for function in (look, fixed):
        compiled = td.jit(function)
        for args in [(np.array([first, 2.0]), k) for first, k in [(1, 1), (-1, 0), (7, 0), (2, 9)]]:
            assert outcome(compiled, *args) == outcome(function, *args)


def test_a_refusal_that_is_being_handled_does_not_stop_a_try_from_catching():
    def f(x):
        try:
            gain = {}["gain"]
        except KeyError:
            gain = 2
        return x * gain

    try:
        raise td.UnsupportedError("of some other function")
    except td.UnsupportedError:
        assert td.jit(f, backend="reference")(np.ones(2)).tolist() == [2, 2]
