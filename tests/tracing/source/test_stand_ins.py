"""Python's iterators, patterns and handlers, which must never mistake a stand-in for its value."""

import contextlib
import itertools
import math
import numbers

import numpy as np
import pytest

import treadle as td

X = np.arange(1.0, 7.0)


def in_pairs(x):
    it = iter(x)
    return np.array([a * b for a, b in zip(it, it)])


def head_and_tail(x):
    it = iter(x)
    head = list(itertools.islice(iter(it), 2))
    return sum(head), next(it), sum(it)


def counted_names(x):
    ids = itertools.count()
    return [x[k] for _, k in zip("abc", ids)], next(ids)


@pytest.mark.parametrize("f", [in_pairs, head_and_tail, counted_names])
def test_an_iterator_gives_each_item_once(same, f):
    same(f, X, X[:4], backend="reference")


def resumed(x):
    it = iter(x)
    for a in it:
        if a > 2:
            break
    return next(it)


def wrapped_then_reused(x):
    pairs = zip(x, x)
    return sum(a for _, (a, _) in enumerate(pairs)) + sum(b for _, b in pairs)


def counter_reused(x):
    ids = itertools.count()
    return sum(a * k for a, k in zip(x, ids)) + next(ids)


def generator_reused(x):
    items = (a for a in x)
    return sum(items), [*items]


@pytest.mark.parametrize("f", [resumed, wrapped_then_reused, counter_reused, generator_reused])
def test_an_iterator_that_a_loop_has_used_is_refused(f):
    with pytest.raises(td.TraceError, match="used by another loop"):
        td.jit(f, backend="reference")(X)


def matched(items):
    match items:
        case [_]:
            return 1
    return 0


@pytest.mark.parametrize(
    "use",
    [
        matched,
        lambda items: len(list(itertools.permutations(items))),
        lambda items: len(frozenset(items)),
    ],
)
def test_python_never_takes_a_run_time_list_for_one_item(use):
    with pytest.raises(td.TraceError, match="grows at run time"):
        td.jit(lambda x: use([v for v in x if v > 2]), backend="reference")(X)


def test_a_run_time_list_beside_a_short_one(same):
    def f(x):
        large = [v for v in x if v > 4]
        return large == [5.0, 6.0], large != [5.0], sum(a * b for a, b in zip(large, [2.0, 3.0]))

    same(f, X, X + 1, backend="reference")


def test_class_patterns_see_what_a_tracer_stands_for(same):
    def f(x, option):
        match option:
            case int(n):
                return x + n
            case np.ndarray(ndim=1):
                return x * option
            case (numbers.Real() as low, float(high)):
                return x.clip(low, high)
        return -x

    same(f, (X, 2), (X, X), (X, (2, 4.0)), (X, (2, 4)), (X, 0.5), (X, None), backend="reference")


def test_a_handler_never_catches_the_compilers_own_errors():
    def suppressed(x):
        with contextlib.suppress(Exception):
            x = x.astype(np.longdouble)
        return x

    with pytest.raises(td.UnsupportedError, match="cannot be compiled"):
        td.jit(suppressed, backend="reference")(X)


def test_suppress_around_plain_python(same):
    def f(x):
        with contextlib.suppress(KeyError):
            x = {}["missing"]
        return x

    same(f, X, backend="reference")


def test_text_of_traced_values():
    def f(x):
        return repr(x[0]), ", ".join(f"{v:.1f}" for v in x[:3]), "-".join(str(v) for v in x)

    assert td.jit(f, backend="reference")(X) == f(X)


def test_a_branch_changes_a_row_of_a_long_list(same):
    def f(x):
        table = [[0.0] for _ in itertools.repeat(None, 2001)]
        if x[0] > 5:
            table[3][0] = 1.0
        return table[3][0]

    same(f, X, X + 5, backend="reference")


def test_fsum_keeps_what_a_plain_sum_loses():
    compiled = td.jit(lambda x: math.fsum(x))
    rows = [[1e100, 1.0, 1.0, -1e100] * 9, [0.1] * 1000, [math.inf, 1.0], []]
    for x in [*map(np.array, rows), np.full(1000, 0.1, np.float32)]:
        assert compiled(x) == math.fsum(x)
