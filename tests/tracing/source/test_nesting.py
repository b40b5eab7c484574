"""Tracing takes time that is about linear in how deeply loops nest."""

import linecache

import numpy as np
import pytest

from treadle.tracing.source import runtime

X = np.array([0.5, -1.5])
# What opens a level, what is done innermost, and what closes a level.
NESTS = {
    "sum": (["for i{k} in range(len(x)):"], "s += x[i{k}]", []),
    "count": (["for i{k} in range(len(x)):"], "n += x[i{k}] > 0", ["n += 1"]),
    "own sums": (["t{k} = 0", "for v in x:"], "t{k} += v", ["s += t{k}"]),
    "write": (["for i{k} in range(len(x)):"], "y[i{k}] += s; s += 1", []),
    "append": (["for v in x:"], "out.append(v)", []),
    "while": (["w{k} = 0", "while w{k} < len(x):", "    w{k} += 1"], "s += x[0]", []),
    "break": (["for v in x:", "    if s > 9: break"], "s += abs(v)", []),
}


def nest(name, depth):
    opening, inner, closing = NESTS[name]
    lines = [f"{inner}; x[0] is x".format(k=depth - 1)]
    for k in reversed(range(depth)):
        before, after = ([line.format(k=k) for line in part] for part in (opening, closing))
        lines = [*before, *("    " + line for line in lines), *after]
    lines = ["s, n, y, out = 0.0, 0, x * 0, []", *lines, "return s, n, y, out"]
    text = "def f(x):\n" + "".join(f"    {line}\n" for line in lines)
    file, space = f"<{name} {depth}>", {}
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    exec(compile(text, file, "exec"), space)
    return space["f"]


@pytest.mark.parametrize("name", NESTS)
def test_the_innermost_body_is_traced_a_few_times_for_each_level(name, same, monkeypatch):
    comparisons, compare = [], runtime.compare
    monkeypatch.setattr(runtime, "compare", lambda *a: comparisons.append(a[1]) or compare(*a))
    same(nest(name, 7), X, backend="reference")
    assert 0 < comparisons.count("is") <= 4 * 7


def test_what_follows_an_inner_loop_may_need_more_than_its_first_trip(same):
    def late(x):
        total = 0.0
        for _ in x:
            older = newer = None
            for value in x:
                older, newer = newer, value
            total += older * newer
        return total

    def rows(x):
        state = x * 0
        for scale in x:
            row = []
            for value in x:
                row.append(value * scale)
            state = state + np.array(row)
        return state * x[:1]

    same(late, X, np.arange(5.0))
    assert same(rows, X, np.arange(5.0), np.arange(7.0)).compile_count <= 2
