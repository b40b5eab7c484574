"""Random nests of loops, branches and jumps over aliased arrays and lists agree with Python."""

import linecache
import os
import random

import numpy as np
import pytest

import treadle as td

SIMPLE = [
    "{s} = {s} * 0.5 + {a}[{i}]",
    "{s} += len(out) + {n}",
    "{n} += 1",
    "{n} = ({n} * 3 + {n}) % 5",
    "{s} = min({s}, {a}[{i}]) if {test} else -{s}",
    "p, q = q, p",
    "{a}[{i}] = {s}",
    "{a}[1:] += {a}[:-1] * 0.25",
    "{a} *= -0.5",
    "{a} = {a} * 0.5 + {s} * 0.1",
    "{a} = {a}.copy()",
    "{a} = {a}",
    "a, b = b, a",
    "b, c = c, b",
    "c = table[{n} % 3]",
    "table[{n} % 3, {i}] = {s}",
    "out.append({s})",
    "out.append({s})",
    "{s} += out[-1] if out else 0.0",
    "{s} += out.pop() if len(out) > 1 else 1.0",
    "state['total'] += {s}",
    "state = dict(total=state['total'] * 0.5, last={s})",
    "state['last'] = None",
    "{s} += state['last'] if state['last'] is not None else 2.0",
    "late = {s}",
    "{s} += sum(v for v in {a} if v > {s})",
    "bump({a}, state, {n})",
]
RARE = ["p += late", "assert {test} or {test} or {test}"]
TESTS = ["{s} > {a}[{i}]", "{n} % 2", "{a}.sum() < 0", "0 < {n} < 3", "not out", "p < 0 or {n} > 2"]
HEAD = """\
import numpy as np
def bump(array, state, n):
    if n > 2:
        return
    array[0] += 1
    state['total'] -= 1
def f(a, b, x):
    p, q, m, n, out, state = x[0], x[1], 0, 1, [], dict(total=0.0, last=None)
    table = np.zeros((3, 4))
    c = a + b
"""
RESULT = "return {k}, a * 1, b * 1, c * 1, p, q, m, n, out, state, table * 1"


def program(seed):
    rng = random.Random(seed)

    def fill(text):
        holes = {"{test}": TESTS, "{i}": ["0", "-1", "{n} % 4"], "{s}": "pq", "{a}": "abc"}
        for hole, options in (holes | {"{n}": "mn", "{k}": "123"}).items():
            while hole in text:
                text = text.replace(hole, rng.choice(options), 1)
        return text

    def block(depth, in_loop):
        lines = []
        for _ in range(rng.randint(1, 3) if depth else 4):
            draw = rng.random() if depth < 3 else 1
            if draw < 0.25:
                jumps = [[], [], [RESULT]] + [["break"], ["continue"]] * in_loop
                arm = block(depth + 1, in_loop) + ["    " + fill(x) for x in rng.choice(jumps)]
                lines += [fill("if {test}:"), *arm]
            elif draw < 0.35:
                head = rng.choice(["for v in x:", "for _ in range(n % 4):", "for v in (1, 2):"])
                lines += [head, *block(depth + 1, True)]
            elif draw < 0.45:
                lines += [f"w{depth} = 0", fill(f"while w{depth} < 3 and ({{test}} or n):")]
                lines += [f"    w{depth} += 1", *block(depth + 1, True)]
            else:
                lines.append(fill(rng.choice(RARE if rng.random() < 0.03 else SIMPLE)))
            if draw < 0.45 and rng.random() < 0.4:
                lines += ["else:", *block(depth + 1, in_loop)]
        return ["    " + line for line in lines]

    return HEAD + "\n".join([*block(0, False), "    late = 0", "    " + fill(RESULT)]) + "\n"


@pytest.mark.parametrize("seed", range(int(os.environ.get("TREADLE_RANDOM_PROGRAMS", 40))))
def test_a_random_program(same, seed):
    text, name, space = program(seed), f"<program {seed}>", {}
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
    exec(compile(text, name, "exec"), space)
    print(text)
    rng = np.random.default_rng(seed)
    calls = [(*rng.standard_normal((2, 4)).copy(), rng.standard_normal(n)) for n in (2, 3, 5)]
    try:
        same(space["f"], *calls, backend="cpu" if seed % 4 == 0 else "reference")
    except td.TraceError as error:  # The one refusal that the contract allows these programs.
        if "share memory" not in str(error):
            raise
