"""Random Python functions with loops, branches, exits, lists and writes, against plain NumPy.

Set TREADLE_SEEDS to a range such as 100:400 for a longer run.
"""

import linecache
import os
import random

import numpy as np
import pytest
from support import assert_same, normal

import treadle as td

SCALARS = """
    a | b | a | b | x[{i}] | v[{j}] | m[{i}, {j}] | out[{i}] | out[{i}] | rows[{i}, {j}] | v.max()
    np.sin({s} * {s}) | np.tanh({s} + {s}) | np.cos({v} @ {v}) | np.sin(out[: {i} + 1].sum())
    np.sin(x[x > {s}].sum()) | ({s} if {c} else {s}) | np.sin(kept[-1] + kept[0]) | 0.5
"""
VECTORS = """
    v | m[{i}] | rows[{i}] | rows[{i}, ::-1] | out[{j} :][:3] | np.sin({v} * {s})
    np.tanh({v} @ m[:3]) | np.tanh({v} + {v}) | out[np.argsort({v})] | np.cos(np.cumsum({v}))
    np.where({v} > 0.1, {v}, {s}) | np.array([{s}, {s}, a]) | np.tanh(out @ rows)
"""
WRITES = """
    a = {s} | b = {s} | a, b = b, {s} | v = {v} * 1 | out[{i}] = {s} | out[{i}] += {s}
    rows[{i}] = {v} | rows[{i}, {j}] *= {s} | out[1:4] = {v} | v[{j}] = {s} | kept.append({s})
    out[np.argsort({v})] = {v}
"""


class Writer:
    def __init__(self, seed):
        self.random, self.indices, self.nesting = random.Random(seed), [], 0

    def choose(self, table):
        options = [part.strip() for line in table.splitlines() for part in line.split("|")]
        return self.random.choice([option for option in options if option]).format_map(self)

    def __getitem__(self, hole):
        if hole in "ij":
            index = self.random.choice([*self.indices * 2, "1", "np.argmax(v)"])
            return f"({index} + {self.random.randrange(3)}) % {5 if hole == 'i' else 3}"
        if hole == "c":
            return self.choose("{s} > 0.21 | x[{i}] < 0.13 | {i} > 1")
        self.nesting += 1
        shallow = "a | b | x[{i}]" if hole == "s" else "v | m[{i}]"
        text = self.choose(shallow if self.nesting > 2 else SCALARS if hole == "s" else VECTORS)
        self.nesting -= 1
        return text

    def block(self, depth, in_loop=False):
        lines = []
        for _ in range(self.random.randint(1, 2) + (depth == 0)):
            kind = self.random.choice(["write", "if", "for", "while", "exit"]) if depth < 2 else ""
            if kind in ("for", "while"):
                name = f"k{depth}"
                ranges = (
                    "range(len(x)) | range({i}) | reversed(range({i} + 1)) | range(len(kept) % 4)"
                )
                head = [f"for {name} in {self.choose(ranges)}:"]
                if kind == "while":
                    head = [f"{name} = 0", f"while {name} < 4 and ({name} < 1 or {self['c']}):"]
                    head.append(f"    {name} += 1")
                self.indices.append(name)
                lines += head + self.indented(depth, True)
                self.indices.pop()
            elif kind == "if":
                lines += [f"if {self['c']}:", *self.indented(depth, in_loop)]
                lines += ["else:", *self.indented(depth, in_loop)] * self.random.randrange(2)
            elif kind == "exit" and in_loop:
                lines += [f"if {self['c']}:", f"    {self.choose('break | continue | return {s}')}"]
            lines.append(self.choose(WRITES))
        return lines

    def indented(self, depth, in_loop):
        return ["    " + line for line in self.block(depth + 1, in_loop)]


def generate(seed):
    lines = ["a, b, v, out, rows, kept = x[0], m[0, 0], m[1] * 1, x * 1, m * 1, [x[1]]"]
    lines += Writer(seed).block(0)
    lines += ["return a * b + np.sin(v) @ v + out @ x + (rows**2).sum() + np.sum(np.sin(kept))"]
    source, file = "def f(x, m):\n" + "".join(f"    {line}\n" for line in lines), f"<seed {seed}>"
    linecache.cache[file] = (len(source), None, source.splitlines(True), file)
    scope = {"np": np}
    exec(compile(source, file, "exec"), scope)
    print(source)
    return scope["f"]


@pytest.mark.parametrize(
    "seed", range(*map(int, os.environ.get("TREADLE_SEEDS", "0:4").split(":")))
)
def test_random_program(seed):
    f = generate(seed)
    gradient = td.grad(f, (0, 1))
    xs, ms = normal(3, 5, seed=seed), normal(3, 5, 3, seed=seed + 1)
    dx, dm, h = normal(5, seed=seed + 2), normal(5, 3, seed=seed + 3), 1e-6

    def along(x, m):
        by_x, by_m = gradient(x, m)
        return by_x @ dx + (by_m * dm).sum()

    def difference(function):
        ends = [[function(x + s * dx, m + s * dm) for x, m in zip(xs, ms)] for s in (h, -h)]
        return np.subtract(*ends) / (2 * h)

    def close(got, want):
        np.testing.assert_allclose(got, want, rtol=2e-5, atol=2e-6)

    def interpreted(function):
        return td.jit(function, backend="reference")

    native = td.jit(along)
    slopes = np.array([native(x, m) for x, m in zip(xs, ms)])
    close(slopes, difference(f))
    assert_same(interpreted(td.vmap(along))(xs, ms), slopes, 1e-9)
    total = td.value_and_grad(lambda xs, ms: td.vmap(f)(xs, ms).sum(), (0, 1))
    value, (by_x, by_m) = interpreted(total)(xs, ms)
    close([value, *(by_x @ dx + (by_m * dm).sum((1, 2)))], [sum(map(f, xs, ms)), *slopes])
    by_x, by_m = interpreted(td.grad(along, (0, 1)))(xs[0], ms[0])
    pushed = interpreted(lambda x, m: td.jvp(along, (x, m), (dx, dm))[1])(xs[0], ms[0])
    close([by_x @ dx + (by_m * dm).sum(), pushed], [difference(native)[0]] * 2)
