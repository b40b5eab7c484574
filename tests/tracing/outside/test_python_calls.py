"""Calls that are not known to be pure are made in every call, in order."""

import array
import contextlib
import functools
import io
import itertools
import logging
import queue
import random
import threading
import time

import numpy as np
import pytest
from tracing.outside.twins import X, attempt, twins

import treadle as td


@twins(compiles=1)
def test_draws_are_those_of_plain_python(jit):
    random.seed(0), np.random.seed(0)
    rng, own = np.random.default_rng(1), random.Random(2)

    @jit
    def f(x, sigma):
        noise = rng.normal(size=x.shape) + np.random.rand(3) + own.randint(0, 99)
        return x + noise + random.gauss(0, 2 * sigma)

    return [f(X, 1.0 + k) for k in range(3)], rng.random(), random.random(), np.random.rand()


@twins
def test_a_result_that_changes_the_program_is_drawn_once(jit):
    rng, stream = random.Random(3), io.StringIO()

    @jit
    def f(x):
        print("start", file=stream)
        name = rng.choice(["sin", "cos", "tan"])
        return getattr(np, name)(x) + rng.random()

    return [f(X) for _ in range(8)], stream.getvalue()


@twins
def test_a_call_is_made_only_where_python_makes_it(jit):
    counter = itertools.count()
    f = jit(lambda x, n: x + next(counter) if n > 2 else x)
    return [f(X, n) for n in (5, 1, 1, 3, 0)], next(counter)


@twins
def test_outer_iterators(jit):
    batches = iter([X, X * 2, X[:2]])
    f = jit(lambda k: next(batches, np.zeros(1)).sum() * k)
    return [f(2.0) for _ in range(4)]


@twins
def test_a_call_may_change_what_it_is_handed(jit):
    rng, order = np.random.default_rng(0), np.arange(5)
    random.seed(0)

    @jit
    def f(k):
        before, names, local = order * k, [1, 2, 3], np.arange(4)
        rng.shuffle(order)
        rng.shuffle(local)
        random.shuffle(names)
        return before, order * k, names, local

    return [f(2) for _ in range(3)], order


@twins
def test_output_keeps_its_order_and_may_show_traced_values(jit):
    stream, log = io.StringIO(), logging.Logger("example")
    log.addHandler(logging.StreamHandler(stream))

    @jit
    def f(xs, i):
        log.warning("start")
        for x in xs:
            if x > 1:
                stream.write(f"{x:.1f};")
                log.warning("%s", x)
        y = xs[i]
        print("end", file=stream)
        return y

    return f(X, 0), attempt(f, X * 2, 7), f(X, 1), stream.getvalue()


@twins
def test_a_library_object_is_read_after_a_call_on_it(jit):
    waiting = queue.Queue()

    @jit
    def f(x, i):
        y = x[i]
        waiting.put("item")
        return y * waiting.qsize() + waiting.unfinished_tasks

    return [f(X, 1) for _ in range(3)]


def test_a_clock_is_read_in_its_place():
    @td.jit
    def f(xs):
        start, stamps = time.perf_counter(), []
        for _ in xs:
            time.sleep(0.001)
            stamps.append(time.perf_counter() - start)
        return np.array(stamps)

    for _ in range(2):
        assert (np.diff(f(X), prepend=0) >= 0.001).all()


@twins
def test_files_and_context_managers(jit):
    lock, events = threading.Lock(), []

    @contextlib.contextmanager
    def section(name):
        events.append(name)
        yield
        events.append("end")

    @jit
    def f(x, i):
        with open(__file__) as file:
            first = file.readline()
        with lock, section("work"):
            return x[i] + len(first)

    return f(X, 0), f(X, 1), list(events), attempt(f, X, 9), lock.locked()


@twins
def test_a_memoised_function_in_a_loop(jit):
    @functools.cache
    def weights(n):
        return np.arange(n) / n

    return jit(lambda m: [row @ weights(len(row)) for row in m])(np.ones((40, 3)))


def test_a_callback_sees_and_makes_real_changes():
    class Simulator:
        steps, log = 0, None

        def advance(self, x):
            self.log.append(self.steps)
            return x + self.steps

        @td.jit
        def run(self, xs):
            for x in xs:
                self.steps += 1
                self.log.append("before")
                xs[0] = td.callback(self.advance, x, x)

    simulator = Simulator()
    simulator.log, xs = [], np.zeros(2)
    simulator.run(xs)
    assert (simulator.log, xs[0]) == (["before", 1, "before", 2], 2)


def test_a_read_that_a_callback_outdates_is_an_error():
    class Counter:
        n = 0

        def bump(self, x):
            self.n += 1
            return x

    counter = Counter()
    f = td.jit(lambda x: td.callback(counter.bump, x, x) * counter.n)
    with pytest.raises(td.TraceError, match=r"counter\.n is read after"):
        f(X)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: [v + random.SystemRandom().random() for v in x], "loop or branch"),
        (lambda x: random.SystemRandom().gauss(x[0], 1), "handed a traced value"),
    ],
)
def test_refusals_name_the_line(function, message):
    with pytest.raises(td.TraceError, match=message) as caught:
        td.jit(function)(np.ones(40))
    assert __file__ in str(caught.value)


def test_explain_lists_the_calls():
    report = td.jit(lambda x: x * len(random.randbytes(2))).explain(X)
    assert "calls Python: randbytes, at" in str(report)


def test_floating_point_errors_that_are_to_raise_are_refused():
    def strict(x):
        with np.errstate(divide="raise"):
            return 1 / x

    f = td.jit(lambda x: 1 / x)
    f(X)
    with pytest.raises(td.UnsupportedError, match="divide='raise'"):
        td.jit(strict)(X)
    with np.errstate(invalid="raise"), pytest.raises(td.UnsupportedError, match="invalid='raise'"):
        f(X)
    with np.errstate(all="ignore"):
        assert f(X * 0)[0] == np.inf


def checksum(data):
    total = 0
    for item in data:
        total += item
    return total


@twins
def test_buffers_keep_their_meaning(jit):
    f = jit(checksum)
    sums = [f(x) for x in (bytearray(b"hello world" * 9), array.array("B", [200, 100]))]
    data = bytearray(b"ab")
    g = jit(lambda x: x[:2] * np.frombuffer(data, np.uint8))
    before = g(X)
    data[0] = 1
    return sums, before, g(X)


@twins
def test_masked_arrays_and_matrices_keep_their_meaning(jit):
    readings = np.ma.masked_equal([1.0, 2, -999], -999)
    f = jit(lambda x, r: x * r.mean() + readings.sum() + np.mean(r))
    before = f(X, readings)
    readings[0] = 5
    return before, f(X, readings)


@twins
def test_a_series_keeps_its_meaning(jit):
    series = pytest.importorskip("pandas").Series([1.0, np.nan, 3.0])
    f = jit(lambda s, x: (s.std(), s.mean() * x, np.nansum(s.to_numpy() * x), len(s)))
    return f(series, X), f(series * 2, X)


def test_such_values_are_refused_beside_traced_ones():
    class Angles(np.ndarray):
        def __mul__(self, other):
            return np.asarray(self) * other % 360

    for odd in (np.ma.masked_equal(X, 2), X.view(Angles)):
        with pytest.raises(td.TreadleError, match=type(odd).__name__):
            td.jit(lambda x, odd: x * odd)(X, odd)
