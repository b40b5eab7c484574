"""Series and DataFrames beside traced values, against pandas."""

import contextlib

import numpy as np
import pytest
from helpers import raises_at
from support import assert_same, assert_slopes, normal

import treadle as td

pd = pytest.importorskip("pandas")


def prices(n, seed=0):
    index = pd.date_range("2024-01-01", periods=n)
    return pd.DataFrame({"a": normal(n, seed=seed), "b": np.arange(n), "c": normal(n) ** 2}, index)


def same(got, want):
    assert type(got) is type(want) or isinstance(want, float)  # That depends on `bottleneck`.
    if isinstance(want, tuple | list):
        assert len(got) == len(want)
        for pair in zip(got, want):
            same(*pair)
    elif isinstance(want, pd.Series):
        pd.testing.assert_series_equal(got, want, rtol=1e-12)
    elif isinstance(want, pd.DataFrame):
        pd.testing.assert_frame_equal(got, want, rtol=1e-12)
    else:
        assert_same(got, want)


def agrees(function, *args, **options):
    compiled = td.jit(function, **options)
    same(compiled(*args), function(*args))
    return compiled


def smooth(s, alpha):
    out = np.empty(len(s))
    out[0] = s.iloc[0]
    for i in range(1, len(s)):
        out[i] = alpha * s.iloc[i] + (1 - alpha) * out[i - 1]
    return pd.Series(out, index=s.index, name=s.name)


def test_a_series_goes_in_and_comes_out_at_any_size():
    compiled = agrees(smooth, prices(6)["a"], 0.3)
    for n in (9, 200, 31):
        same(compiled(prices(n, n)["a"], 0.5), smooth(prices(n, n)["a"], 0.5))
    assert compiled.compile_count <= 2


def test_ways_to_walk_a_table():
    def walk(df, x):
        totals = [0.0] * 5
        for value in df["a"]:
            totals[0] += value * x[0]
        for a, b in zip(df.a.values, df["b"].to_numpy()):
            totals[1] += a * b
        for row in df.itertuples():
            totals[2] += row.a * row.b
        for i in range(2, len(df)):
            totals[3] += df.iloc[i, 2] + df["a"].to_numpy()[i] + df["c"].iloc[i - 2 : i].mean()
            totals[4] += df.iloc[i]["a"] * df.iloc[i].b
        return totals, df.to_numpy() @ x, [df[name].values @ df.values @ x for name in df.columns]

    compiled = agrees(walk, prices(20), normal(3))
    same(compiled(prices(33), normal(3)), walk(prices(33), normal(3)))


@pytest.fixture
def copy_on_write():
    is_optional = pd.__version__.startswith("2.")
    with pd.option_context("mode.copy_on_write", True) if is_optional else contextlib.nullcontext():
        yield


def test_a_change_in_place_is_refused_where_it_could_reach_a_table(monkeypatch):
    def bump(x):
        table = pd.DataFrame({"x": x})
        column = table["x"]
        column += 1
        return table

    same(td.jit(lambda x: pd.Series(x))(normal(3)), pd.Series(normal(3)))  # pandas is now known.
    monkeypatch.setattr("treadle.library.objects.pandas_names._copies_on_write", lambda: False)
    with pytest.raises(td.UnsupportedError, match="before pandas 3"):
        td.jit(bump)(normal(3))


def test_arithmetic_keeps_labels_and_skips_nans(copy_on_write):
    df = prices(7)
    df.iloc[2, 0] = np.nan

    def several(df, w):
        y = w[0] * df["a"] + df["b"] / w[1] - w
        summaries = y.sum(), y.mean(), y.std(), np.std(y), y.min(), np.exp(-y).max(), len(y)
        picked = y[y > 0], y.iloc[1:3], df["c"][w > 0], df.iloc[np.argsort(w)]
        table = pd.DataFrame({"y": y, "w": w, "one": w[0]})
        column = alias = table["w"]
        column += w @ df["c"]
        picked += (alias,)
        return y, df["a"] ** w[2] ** 0, summaries, picked, table, w[1] * table["w"], np.dot(df.c, w)

    agrees(several, df, normal(7), backend="reference")


def test_results():
    def results(x, k):
        squares = []
        for value in x:
            if value > 0:
                squares.append(value * value)
        when = np.datetime64("2024-01-01T00:00:00") + k
        series = pd.Series(squares), pd.Series({"low": x.min(), "high": x.max()}), pd.Series(x, k)
        tables = pd.DataFrame(np.outer(x, x[:2]), columns=["p", "q"]), pd.DataFrame({"t": when})
        return series, tables, isinstance(series[0], pd.Series)

    agrees(results, normal(5), np.arange(5) * 3)


def test_slopes():
    df = prices(8)

    def loss(alpha, w):
        return ((smooth(df["a"], alpha) - w[0] * df["c"] - w[1]) ** 2).mean()

    assert_slopes(loss, 0.3, normal(2), modes="r")


def test_labels_that_are_positions():
    s = pd.Series(normal(5))
    compiled = agrees(lambda s, k: s[k[0]] + s.loc[k[1]], s, np.array([1, 4]))
    with pytest.raises(KeyError):
        compiled(s, np.array([-1, 4]))
    with raises_at(td.UnsupportedError, "s[k[0]]", "iloc"):
        compiled(s[::-1], np.array([1, 4]))


def test_what_cannot_be_compiled_is_refused():
    s = prices(40)["a"]
    with raises_at(td.UnsupportedError, "s * x", "aligning"):
        td.jit(lambda s, other, x: s * x + other)(s, s[::-1], normal(40))
    with raises_at(td.UnsupportedError, "rolling", "rolling"):
        td.jit(lambda s, x: (s * x).rolling(2))(s, normal(40))

    def running(s, x):
        for i in range(1, len(x)):
            s.iloc[i] = s.iloc[i - 1] + x[i]

    with raises_at(td.TraceError, "s.iloc[i] =", "at the end"):
        td.jit(running)(s.copy(), normal(40))


def test_a_new_column_reaches_the_caller():
    def extend(df, w):
        df["d"] = df["a"] * w
        df["a"] = df["d"] + df["c"]
        return df["a"].sum()

    ours, theirs = prices(5), prices(5)
    same(td.jit(extend)(ours, normal(5)), extend(theirs, normal(5)))
    same(ours, theirs)
    with raises_at(td.TraceError, "to_numpy", "may have been changed"):
        td.jit(lambda df, w: (extend(df, w), df.to_numpy()))(ours, normal(5))
