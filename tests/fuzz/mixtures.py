"""Random programs that mix Python numbers with narrow dtypes, through branches, loops and lists.

They use only operations that are rounded correctly, so a result must have Python's type and bits.
`python -m fuzz.mixtures FIRST COUNT` is the long run.
"""

import copy
import linecache
import random
import re
import sys
import warnings
from dataclasses import dataclass, replace

import numpy as np
from fuzz.statements import Statement, templates

import treadle as td

DTYPES = ["int8", "int16", "uint8", "float16", "float32", "float32", "int64", "float64", "bool"]
# Holes: v is a variable, e an element, n a number, a any of those, x a value, t a test, r an array.
HOLES = {
    "v": list("pqs"),
    "r": ["a", "b"],
    "e": templates("{r}[0] | {r}[-1] | {r}[k % 4] | item | item"),
    "n": templates(
        "0 | 1 | 3 | -2 | 100 | 200 | 1000 | 0.0 | 0.1 | 2.5 | 16777217.0 | True | k | z"
    ),
    "a": templates("{v} | {v} | {v} | {e} | {e} | {n} | {n}"),
    "x": templates("""
        {a} | {a} | {e} | {v} + {a} | {a} + {v} | {v} * {a} % 997 | {v} * 100 % 30011 | {v} - {a}
        {v} / {a} | {v} // {a} | -{v} | abs({v}) | min({a}, {a}) | max({a}, {a}) | max({v}, 0)
        min({v}, {e}, {n}) | ({a} if {t} else {a}) | ({a} or {a}) | ({a} and {a}) | {v} > {a}
        float({v}) | int(min(abs({v}), 99)) | np.maximum({v}, {a}) | np.float64({v})
        pick({a}, {a}) | ({r} * {v})[1] | np.array([{v}, {a}])[0] | np.where({t}, {a}, {v})
        (out[-1] if out else {n}) | max(out, default={n}) | sum(y for y in {r} if y > {a})
        max([{v}, {n}], key=abs) | isinstance({v}, float) | np.sqrt(abs({v}))
    """),
    "t": templates(
        "{a} > {a} | {e} > 1 | {e} < {v} | k % 2 | {v} == {a} | {v} | {e} > 0 and {v} < 9"
    ),
}
ACTIONS = templates("""
    {v} = {x} | {v} = {x} | {v} = {x} | {v} = {x} | {v} = {v} + {e} | {v} = max({v}, {e}) | k += 1
    p, q = q, p | out.append({x}) | out.append({v}) | wide[k % 4] = {v} | wide += {v}
    rows = rows + {r} | rows = rows * {v} | rows = {r} / 2 | state['last'] = {x}
    {v} = state['last']
""")
LOOPS = templates("for item in c: | for item in c: | for item in {r}: | for _ in range(k % 3):")
RESULT = "p, q, s, type(p), type(q), type(s), wide, rows, state"
RESULTS = [f"{RESULT}, out", f"{RESULT}, np.array(out)"]
HEAD = """\
import numpy as np
def pick(x, y):
    if x > y:
        return x
    return y
def f(a, b, c, k, z):
    out, wide, rows, state, item = [], np.zeros(4), 0, dict(last=0), a[1]
"""


@dataclass(frozen=True)
class Program:
    seed: int
    statements: tuple[Statement, ...]

    def __str__(self):
        head, last = HEAD.rsplit("def ", 1)
        first, start = last.splitlines()
        return head + str(Statement(f"def {first}", (Statement(start.strip()), *self.statements)))

    def function(self):
        text, space = str(self), {}
        name = f"<numbers {self.seed} {hash(text)}>"
        linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
        exec(compile(text, name, "exec"), space)
        return space["f"]

    def calls(self):
        rng = np.random.default_rng(self.seed)
        dtypes = rng.choice(DTYPES, 2)[[0, 1, rng.integers(2)]]

        def array(dtype, length):
            numbers = rng.choice([0, 1, 2, 5, 90, 120, -3, -100], length) * 1.01
            return (abs(numbers) if dtype == "uint8" else numbers).astype(dtype)

        return [
            (*map(array, dtypes, (4, 4, length)), int(rng.integers(4)), rng.choice([0.3, 0]).item())
            for length in (3, 5, 0, 1, 3)
        ]


def generate(seed):
    rng = random.Random(seed)

    def fill(text):
        while "{" in text:
            hole = text[text.index("{") + 1]
            text = text.replace(f"{{{hole}}}", rng.choice(HOLES[hole]), 1)
        return text

    def block(depth, in_loop):
        for _ in range(rng.randint(1, 2) if depth else 4):
            draw = rng.random() if depth < 2 else 1
            if draw < 0.25:
                jumps = [None] * 4 + ["return {v}"] + ["break", "continue"] * in_loop
                last = [Statement(fill(jump))] if (jump := rng.choice(jumps)) else []
                yield Statement(fill("if {t}:"), (*block(depth + 1, in_loop), *last))
            elif draw < 0.5:
                yield Statement(fill(rng.choice(LOOPS)), tuple(block(depth + 1, True)))
            else:
                yield Statement(fill(rng.choice(ACTIONS)))

    start = Statement(fill("p, q, s = {n}, {n}, {e}"))
    return Program(seed, (start, *block(0, False), Statement(f"return {rng.choice(RESULTS)}")))


def _outcome(function, args):
    try:
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            return function(*copy.deepcopy(args))
    except Exception as error:
        return error


def _shown(x):
    """A result as text that has every type and bit, but for the sign of a zero."""
    if isinstance(x, tuple | list | dict):
        return [_shown(part) for part in (x.values() if isinstance(x, dict) else x)]
    if isinstance(x, type):
        return x.__name__
    array = np.asarray(x)
    numbers = (array + 0.0 if array.dtype.kind == "f" else array).tolist()
    return f"{array.dtype} {numbers}"


def _is_near(got, want, slack):
    """Whether two shown results are the same, but for this share of each float."""
    ours, theirs = (re.split(r"(\d+\.\d+)", str(x)) for x in (got, want))
    floats = zip(map(float, ours[1::2]), map(float, theirs[1::2]))
    return ours[::2] == theirs[::2] and all(abs(a - b) <= slack * b for a, b in floats)


def fault(program, backend):
    """How the compiled program differs from Python, or None.

    A loop or a `sum` of floats may be added up in another order, but not with `exact=True`.
    """
    found = _fault(program, backend=backend)
    if found and "for " in str(program) and not _fault(program, backend=backend, exact=True):
        return _fault(program, slack=2e-3, backend=backend)
    return found


def _fault(program, slack=0, **options):
    function = program.function()
    compiled = td.jit(function, **options)
    for args in program.calls():
        want, got = _outcome(function, args), _outcome(compiled, args)
        if isinstance(want, Exception):
            # A wrong type that every path meets is found while tracing, before any other error.
            agree = isinstance(got, type(want) | td.TraceError)
        else:
            agree = not isinstance(got, Exception) and _is_near(_shown(got), _shown(want), slack)
        if not agree:
            shown = (repr(x) if isinstance(x, Exception) else _shown(x) for x in (got, want))
            return "on {}: {} instead of {}".format(args, *shown)
    return None


def _smaller(statements):
    for k, statement in enumerate(statements):
        before, after = statements[:k], statements[k + 1 :]
        if not statement.text.startswith(("p, q, s =", "return p, q")):
            yield before + after
        for body in _smaller(statement.body):
            yield (*before, replace(statement, body=body), *after)


def shrink(program, backend):
    """A program with fewer statements that still has a fault."""
    for statements in _smaller(program.statements):
        if fault(small := Program(program.seed, statements), backend):
            return shrink(small, backend)
    return program


def backend_for(seed):
    return "reference" if seed % 2 else "cpu"


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    faulty = 0
    for seed in range(first, first + count):
        if seed % 50 == 0:
            print(f"# at seed {seed}", file=sys.stderr, flush=True)
        if fault(generate(seed), backend := backend_for(seed)):
            faulty, small = faulty + 1, shrink(generate(seed), backend)
            body = "".join(map(str, small.statements))
            print(f"# seed {seed}\n{body}# {fault(small, backend)}\n", flush=True)
    print(f"{faulty} of {count} programs had a fault")
    sys.exit(bool(faulty))
