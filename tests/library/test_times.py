"""`datetime64`, `timedelta64` and structured arrays, against NumPy."""

import copy

import numpy as np
import pytest
from helpers import raises_at
from support import assert_slopes, normal

import treadle as td
from treadle.tracing import trees

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

DAY = np.timedelta64(1, "D")
DATES = np.array(["2024-02-29T13", "1969-12-31T23", "NaT", "1600-03-01", "2100-02-28T01"], "M8[h]")
GAPS = np.array([90, -7, 0, "NaT", 100_000], "m8[m]")
ORDER = np.array([4, 0, 2, 1, 3])
TRADE = np.dtype([("when", "M8[D]"), ("price", "f8"), ("size", "i4"), ("path", "f4", (2,))])


def same(got, want):
    (got, got_structure), (want, want_structure) = trees.flatten(got), trees.flatten(want)
    assert got_structure == want_structure
    for k, (a, b) in enumerate(zip(got, want)):
        assert type(a) is type(b), k
        np.testing.assert_array_equal(a, b, str(k), strict=True)


def agrees(function, *args, compiled=None, **options):
    compiled = compiled or td.jit(function, **options)
    ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
    same(compiled(*ours), function(*theirs))
    same(ours, theirs)
    return compiled


def trades(n):
    made = np.zeros(n, TRADE)
    made["when"] = np.datetime64("2024-01-30") + 3 * np.arange(n)
    made["price"], made["size"], made["path"] = normal(n), np.arange(n) - 2, normal(n, 2)
    return made


def test_arithmetic():
    def everything(dates, gaps, k):
        t, d = dates[k], gaps[k]
        sums = t + d, d + dates, t - dates, t - DAY, t + k, k + d, -d, abs(d), t[0] - t[1]
        scaled = d * k, 2.5 * d, d / (k - 2), d // -4, d / 0.7, d / DAY, d // gaps, d % gaps
        tests = t < dates, t == t, t != t, d >= DAY, np.isnat(t), t > np.datetime64("2000-01")
        return sums, scaled, tests, np.maximum(t, dates), np.minimum(d, DAY), DAY * k

    agrees(everything, DATES, GAPS, ORDER, backend="reference")


def test_units():
    def convert(days):
        t = days.astype("M8[D]")
        months = t.astype("M8[M]")
        others = [t.astype(f"M8[{unit}]") for unit in ("Y", "W", "s", "7h")]
        return months, months.astype("M8[h]"), others, t - months, t.astype(float), t.view("i8")

    agrees(convert, np.r_[np.arange(-150_000, 150_000, 13), -(2**63)])


def test_functions_of_arrays():
    def several(dates, gaps, k):
        t, d = dates[k], gaps[k]
        order = np.sort(t), t.argsort(), t.max(), t[:2].min(), t.argmin(), np.argmax(t[:2])
        totals = d[:3].sum(), np.cumsum(d), d[:3].mean(), np.diff(t), len(t), t.shape
        joined = np.concatenate([t, dates.astype("M8[D]")]), np.array([t[0], t[1]])
        return order, totals, joined, np.where(k > 1, t, t[0]), np.sort(dates).searchsorted(t)

    agrees(several, DATES, GAPS, ORDER, backend="reference")


def test_loops_over_times_are_live_at_any_size():
    def visits(dates, x, start):
        last, total, longest = start, 0.0, np.timedelta64(0, "h")
        due, late = np.empty(len(dates), "M8[D]"), []
        for i, t in enumerate(dates):
            total = total * np.exp(-((t - last) / DAY)) + x[i]
            if t - last and t - last > longest:
                longest = t - last
                late.append(t)
            due[i], last = t + np.timedelta64(i, "D"), t
            dates[i] += DAY
        dates -= np.arange(len(x))
        return np.round(total, 9), longest, due, late

    def call(n):
        start = np.datetime64("2024-01-01T00") + n
        return start + np.cumsum(np.arange(n) % 5 * 7), normal(n), start

    compiled = agrees(visits, *call(6))
    for n in (9, 40, 300):
        agrees(visits, *call(n), compiled=compiled)
    assert compiled.compile_count <= 2


def test_slopes_pass_beside_times():
    dates = np.datetime64("2024-01-01") + np.arange(6) ** 2

    def value(rate):
        return sum(np.exp(-rate * ((t - dates[0]) / DAY)) for t in dates)

    assert_slopes(value, 0.1, modes="r")


def test_what_is_not_compiled():
    agrees(lambda t, x: (x * np.is_busday(t[0]), str(t[0]), t[1].item()), trades(3)["when"], 2.0)
    with raises_at(td.TreadleError, "is_busday"):
        td.jit(lambda t, k: np.is_busday(t[k]))(trades(5)["when"], ORDER)
    with raises_at(td.TraceError, "t[k] + t", "add"):
        td.jit(lambda t, k: t[k] + t)(DATES, ORDER)


def test_records_are_read_and_written_in_loops():
    def book(rows, k):
        out, best = np.zeros(len(rows), [("cost", "f8"), ("when", "M8[D]")]), 0.0
        for i, row in enumerate(rows):
            out[i] = row["price"] * row["size"] + row["path"][1], row["when"] + 1
            row["size"] += 1
            rows["price"][i] = best = max(best, row["price"])
        rows[0], rows["path"] = rows[k[1]], rows["path"] * 2
        return out, rows[k], rows[k[0]], rows[rows["size"] > 0]["when"]

    compiled = agrees(book, trades(5), ORDER)
    for n in (8, 30):
        agrees(book, trades(n), ORDER, compiled=compiled)
    assert compiled.compile_count <= 2


def test_record_arrays_and_text():
    people = np.rec.fromrecords([("ann", 31, 1.5), ("bo", 45, 2.5)], names="name,age,score")

    def total(people, x):
        for person in people:
            x = x + person.age * person.score
        return x, people.age * x, str(people[0].name)

    agrees(total, people, 2.0)
    with raises_at(td.TreadleError, "name", "cannot be compiled"):
        td.jit(lambda people, k: people[k[0]].name)(people, ORDER % 2)
