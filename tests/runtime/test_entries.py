"""A function that is called often gets a native entry, which must change nothing."""

import collections
import gc
import sys
import threading
import weakref

import numpy as np
import pytest
from ml_dtypes import bfloat16

import treadle as td
from treadle.runtime import compiled

pytestmark = pytest.mark.usefixtures("at_once")


@pytest.fixture
def at_once(monkeypatch):
    monkeypatch.setattr(compiled, "CALLS_FOR_AN_ENTRY", 1)


def entered(function, *args, **options):
    made = td.jit(function, **options)
    made(*args), made(*args)
    assert made._cache.entries
    return made


def same(got, want):
    assert type(got) is type(want)
    if isinstance(want, tuple | list | dict):
        assert len(got) == len(want)
        for key in want if isinstance(want, dict) else range(len(want)):
            same(got[key], want[key])
    else:
        np.testing.assert_array_equal(got, want, strict=True)


def natively(made, *args):
    """The result of a call that Python has no part in."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(made, "_call", None)
        return made(*args)


def steps(x, n, rate=0.5):
    out = np.zeros((len(x) // 2, 2), x.dtype)
    for t in range(len(x) - 1):
        out[t // 2] += x[t] * rate + n
    return out


Pair = collections.namedtuple("Pair", "first second")


def kind_by_data(x):
    return "tag", (x[0] if x[0] > 0 else x + 1 if x[0] < 0 else 0), x[1]


@pytest.mark.parametrize(
    "function, args",
    [
        (lambda x, y: x * y, (np.arange(3.0), 2.0)),
        (lambda x, y: x + y, (np.array(2.0), np.array(3))),
        (lambda x, y: (x * 2, y + 1), (np.float32(1.5), np.int8(3))),
        (lambda x, y: x.sum() + y, (np.ones(4, bfloat16), bfloat16(2))),
        (lambda a, b: (a * b, a + 1, a < b), (3, 4.5)),
        (lambda x, how: {"a": [x + 1, how], "b": x[0]}, (np.arange(3), "text")),
        (lambda x: (x[1:], x), (np.arange(3),)),
        (lambda x: x * 1j, (np.complex64(2 + 1j),)),
        (steps, (np.arange(7.0), 3)),
        (lambda x: None, (np.arange(3),)),
        (lambda x: (None, [], {}, (), "a", Pair(x[0], (x + 1,))), (np.arange(3),)),
        (kind_by_data, (np.zeros(2),)),
        (kind_by_data, (np.ones(2),)),
        (kind_by_data, (-np.ones(2),)),
    ],
)
def test_an_entry_gives_what_python_does(function, args):
    same(natively(entered(function, *args), *args), function(*args))


def test_a_call_that_does_not_fit_goes_to_python():
    x = np.arange(8.0)
    made = entered(steps, x, 3)
    same(natively(made, x[:5], -2, 4.0), steps(x[:5], -2, 4.0))
    others = [x[::2], x.astype(">f8"), x.astype(np.float32), x[:0], np.ones((4, 2))]
    for args in [*((other, 3) for other in others), (x, 2**63), (x, 1.5), (x, True)]:
        for _ in range(3):
            made(x, 3)
        np.testing.assert_array_equal(made(*args), steps(*args))
    with pytest.raises(TypeError, match="missing"):
        made(x)
    with pytest.raises(td.UnsupportedError), np.errstate(all="raise"):
        made(x, 3)


def test_sizes_that_are_fixed_or_guarded_are_checked():
    def function(x, y):
        return x + y if len(x) > 2 else x - y

    made = entered(function, np.ones(3), np.ones(3), dynamic=True)
    for n, m in [(5, 5), (2, 2), (4, 1)]:
        for _ in range(3):
            same(made(np.ones(n), np.ones(m)), function(np.ones(n), np.ones(m)))
    with pytest.raises(ValueError):
        made(np.ones(4), np.ones(3))


def test_the_outside_stays_live():
    state = {"w": np.ones(3), "k": 2, "calls": 0}

    def function(x):
        state["calls"] += 1
        return x * state["w"] + state["k"]

    x = np.arange(3.0)
    made = entered(function, x)
    changes = [("w", x + 1), ("k", 7), ("k", 0.5), ("w", np.ones(1)), ("w", [1, 2, 3]), ("w", 2.0)]
    for key, value in changes:
        state[key] = value
        for _ in range(3):
            same(made(x), x * state["w"] + state["k"])
    assert state["calls"] == 2 + 3 * len(changes)


def test_failures_and_references():
    x = np.arange(4.0)
    made = entered(lambda x, k: x[k] * x, x, 1)
    gc.collect()  # What tracing left holds `x` too.
    counts = sys.getrefcount(x), sys.getrefcount(x.dtype)
    for _ in range(50):
        with pytest.raises(IndexError, match="9"):
            made(x, 9)
        result = weakref.ref(natively(made, x, 2))
        assert result() is None
    gc.collect()
    assert sys.getrefcount(x) == counts[0]
    assert sys.getrefcount(x.dtype) < counts[1] + 25  # A leak would add one for each call.


def test_writes_are_made_once_and_only_where_they_may_be():
    def add_at(totals, places, x):
        for k in range(len(places)):
            totals[places[k]] += x[k]
        return totals[0]

    totals, places, x = np.zeros(4), np.array([0, 2, 0]), np.arange(1.0, 4)
    made = entered(add_at, totals, places, x)
    assert natively(made, totals, places, x) == 12 and totals.tolist() == [12, 0, 6, 0]
    with pytest.raises(IndexError):
        made(totals, np.array([1, 9, 3]), x)
    assert totals.tolist() == [12, 1, 6, 0]
    with pytest.raises(td.TraceError, match="overlaps"):
        made(totals, places, totals[1:])
    totals.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        made(totals, places, x)


def test_a_large_array_is_written_if_no_check_follows():
    def rescale(rows, k, spare):
        first, total = rows[k, 0], np.cumsum(np.ones(spare))[::2].sum()
        rows *= first
        return total

    rows = np.full((300, 300), 1.0)
    made = entered(rescale, rows, 5, 3)
    rows[7, 0] = 2
    assert natively(made, rows, 7, 3) == 4 and rows.sum() == 180_002
    with pytest.raises(IndexError):
        made(rows, 300, 3)
    assert rows.sum() == 180_002
    with pytest.raises(MemoryError):
        made(rows, 0, 2**45)
    assert rows.sum() in (180_002, 360_004)


def test_threads_share_an_entry():
    rows = [np.full((300, 300), float(k)) for k in range(3)]
    made, results = entered(lambda x: (x @ x).T @ x, rows[0]), {}

    def work(k):
        results[k] = [made(rows[k])[7, 7] for _ in range(10)]

    workers = [threading.Thread(target=work, args=(k,)) for k in range(3)]
    [worker.start() for worker in workers], [worker.join() for worker in workers]
    assert results == {k: [90_000 * k**3] * 10 for k in range(3)}
