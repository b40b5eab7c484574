"""Random programs that read and change the world outside them, which also changes between calls.

Each program is run in two copies of its module, plainly and compiled. After every call the result
or the error, and all of the module's state, must have the same types, bits and sharing.
`python -m fuzz.worlds FIRST COUNT [EVERY]` is the long run. One program in EVERY is native code.
"""

import collections
import contextlib
import linecache
import pickle
import random
import sys
import textwrap
import warnings
from dataclasses import dataclass, replace

import numpy as np
from fuzz.statements import Statement, templates

import treadle as td
from treadle.errors import WrongType

DTYPES = ["int8", "int16", "uint8", "float16", "float32", "int64", "float64", "float64"]
# Holes: N is a place for a number, R for an array and L for a list; n is a literal, a any number,
# x a value, g a draw, t a test and r an array. Between calls, m is a new number, w a new array.
PLACES = {
    "N": templates("G | cell | obj.n | o.n | obj.part.n | table['n'] | items[0] | Thing.rate"),
    "R": templates("W | buffer | obj.w | o.w | table['w'] | items[1]"),
    "L": templates("log | obj.log | o.log | table['log']"),
}
HOLES = {
    "n": templates("0 | 1 | 3 | -2 | 100 | 200 | 0.1 | 2.5 | True | k"),
    "a": templates("{N} | {N} | {N} | p | {r}[0] | {r}[-1] | {r}[k % 2] | item | {n} | {n}"),
    "r": templates("{R} | {R} | a"),
    "x": templates("""
        {a} | {a} | {N} + {a} | {a} - {N} | {N} * {a} % 997 | {a} / {N} | {N} // {a} | -{N}
        min({a}, {a}) | max({N}, {a}) | ({a} if {t} else {a}) | float({N}) | {r}.max() | len({r})
        len({L}) | ({L}[-1] if {L} else {n}) | table.get('extra', {n}) | obj.twice | o.rate
        scaled({a}) | getattr(o, 'extra', {n}) | {g} | {N} + {g}
    """),
    "g": templates("""
        rng.random() | rng.normal({a}) | rng.integers(k) | rng.exponential({a}) | rng.choice({r})
        o.rng.poisson(2) | old.randn() | old.randint(5) | own.gauss(0, 1) | own.randint(0, k)
    """),
    "t": templates("""
        {a} > {a} | {N} > 1 | {r}[0] > 1 | {r}[-1] < {N} | k % 2 | a[0] > 0 | {N} == {a}
        obj.mode == 'on' | 'extra' in table | o is obj | rng.random() < 0.5
    """),
    "d": [f"np.{name}" for name in DTYPES],
    "m": templates("0 | 2 | 7 | 120 | -3 | 0.5 | 1.25 | -0.0 | True | {d}(5) | {d}(100)"),
    "w": templates("array({d}, 3) | array({d}, 3) | array({d}, 3) | array({d}, 4)"),
}
ACTIONS = templates("""
    {N} = {x} | {N} = {x} | {N} += {a} | {N} += 1 | p = {x} | p = {x} | {N}, p = p, {N}
    {r}[k % 2] = {a} | {r}[0] += 1 | {r}[1:] = {a} | {R} += 1 | {R} *= {r} | {R} = {r} + {a}
    {R} = {r} | {R} = {r}.copy() | {R}, a = a, {R} | a = {r} * {N} | {r}.fill(1)
    {L}.append({x}) | {L}.append({a}) | {L}.extend([{a}, {n}]) | {L} = [{a}] | p = {L}.pop()
    table['extra'] = {a} | o.extra = {a} | obj.mode = 'off' | o.bump({a}) | count({a})
    p = {r}[k] | assert {t} | rng.shuffle({r}) | {g}
""")
LOOPS = templates("for item in c: | for item in c: | for _ in range(k): | for _ in range(2):")
JUMPS = [*[""] * 4, "return {a}", "raise ValueError('no')", "raise KeyError({N})"]
RESULTS = templates("p | p, {N} | p, {r} | {r} * {N} | {x} | p, {L} | {r}[1:], a | None")
CHANGES = templates("""
    {N} = {m} | {N} = {m} | {N} += 1 | {R} += 1 | {R}[0] = 9 | {R}[...] = {R}[::-1] | {R} = {w}
    {R} = {R} + 1 | {R} = {R} | {R} = a | a = {R} | a = {R} | a = {w} | {R} = {R}[::-1].copy()
    {L}.append({m}) | {L}.clear() | {L} = [{m}, {m}] | {L} = {L} | o = obj | o = Thing({m}, {w})
    obj = Thing({m}, {w}) | obj.part = o | obj.mode = 'off' | table = dict(table)
    table['extra'] = {m} | table.pop('extra', 0) | items = [*items, 0] | o.rate = {m}
    o.rng = rng | rng = np.random.default_rng(5) | own.gauss(0, 1) | old.seed(3)
""")
MODULE = """\
import random
import numpy as np
rng, old, own = np.random.default_rng(1), np.random.RandomState(2), random.Random(3)
def array(dtype, length):
    return (numbers.choice([0, 1, 2, 5, 90, 120], length) * 1.01).astype(dtype)
class Thing:
    rate = 0.5
    def __init__(self, n, w):
        self.n, self.w, self.log, self.mode, self.part = n, w, [], 'on', None
        self.rng = np.random.default_rng(4)
    def bump(self, x):
        self.n = self.n + x
        self.w[0] += 1
    @property
    def twice(self):
        return self.n * 2
def scaled(x):
    return x * G
def count(x):
    global G
    G += 1
    log.append(x)
def make():
    cell = buffer = None
    def f(a, c, k, o):
        global G, W, log
        nonlocal cell, buffer
        p, item = 0, 1
{body}
    def calls():
        global G, W, log, obj, table, items, rng
        nonlocal cell, buffer
{calls}
    def state():
        return (G, W, log, obj, table, items, Thing.rate, cell, buffer, rng, old, own)
    return f, calls(), state
"""
START = """\
G, cell, W, buffer, log, a = {m}, {m}, array(D, 3), array(D, 3), [], array(D, 3)
obj, o, items = Thing({m}, array(D, 3)), Thing({m}, array(D, 3)), [{m}, array(D, 3)]
obj.part, table = Thing({m}, None), dict(n={m}, w=array(D, 3), log=[{m}])"""


@dataclass(frozen=True)
class Program:
    seed: int
    body: tuple[Statement, ...]
    calls: tuple[Statement, ...]

    def __str__(self):
        return "".join(map(str, (*self.body, Statement("# The calls:"), *self.calls)))

    def load(self):
        """In a new module: the function, each call's arguments, and a function for the state."""
        parts = {"body": self.body, "calls": self.calls}
        text = MODULE.format_map(
            {key: textwrap.indent("".join(map(str, x)), " " * 8) for key, x in parts.items()}
        )
        name = f"<world {self.seed} {hash(text)}>"
        space = {"__name__": "__main__", "numbers": np.random.default_rng(self.seed)}
        linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
        exec(compile(text, name, "exec"), space)
        return space["make"]()


def generate(seed):
    rng = random.Random(seed)
    # A program keeps to a few places, so that what it writes is also what it reads.
    holes = HOLES | {key: rng.sample(places, 2) for key, places in PLACES.items()}

    def fill(text):
        if text.startswith(("{N}, p =", "{R}, a =")):  # A swap names one place twice.
            text = text.replace(text[:3], rng.choice(holes[text[1]]))
        while "{" in text:
            hole = text[text.index("{") + 1]
            text = text.replace(f"{{{hole}}}", rng.choice(holes[hole]), 1)
        return text

    def block(depth):
        for _ in range(rng.randint(1, 2) if depth else rng.randint(2, 3)):
            draw = rng.random() * (1 + depth) if depth < 2 else 1
            if draw < 0.2:
                last = [Statement(fill(jump))] if (jump := rng.choice(JUMPS)) else []
                yield Statement(fill("if {t}:"), (*block(depth + 1), *last))
            elif draw < 0.4:
                yield Statement(rng.choice(LOOPS), tuple(block(depth + 1)))
            else:
                yield Statement(fill(rng.choice(ACTIONS)))

    def calls():
        yield Statement(fill(START.replace("D", fill("{d}"))))
        walked = fill("{d}")
        for k in range(4):
            for _ in range(rng.randint(0, 2) if k else rng.randint(0, 1)):
                yield Statement(fill(rng.choice(CHANGES)))
            length, number = rng.choice([3, 3, 2, 5, 0]), rng.choice([0, 1, 2, 2, 3])
            yield Statement(f"yield a, array({walked}, {length}), {number}, o")

    body = (*block(0), Statement(fill(f"return {rng.choice(RESULTS)}")))
    return Program(seed, body, tuple(calls()))


def _shown(x, seen):
    """A copy of a value that has every type, and tells which of its parts are one."""
    if isinstance(x, Exception):
        return type(x).__name__
    if x is None or isinstance(x, str):
        return x
    if isinstance(x, tuple):
        return [_shown(part, seen) for part in x]
    if isinstance(x, int | float | np.generic):
        return [type(x).__name__, np.array(x)]
    for k, other in enumerate(seen):
        if other is x:
            return f"object {k}"
    seen.append(x)
    if isinstance(x, np.ndarray):
        shared = [
            k for k, y in enumerate(seen) if type(y) is np.ndarray and np.may_share_memory(x, y)
        ]
        return [f"{x.dtype} in {shared}", x.copy()]
    if isinstance(x, np.random.Generator | np.random.RandomState | random.Random):
        return f"generator {hash(pickle.dumps(getattr(x, 'getstate', lambda: x)()))}"
    if isinstance(x, list):
        return [_shown(part, seen) for part in x]
    items = x.items() if isinstance(x, dict) else sorted(vars(x).items())
    return [(key, _shown(part, seen)) for key, part in items]


def _outcomes(program, compiled):
    """For each call, what it gave or raised, and a copy of that with all the state."""
    function, calls, state = program.load()
    function = compiled(function)
    with contextlib.suppress(AttributeError, ValueError):  # A change between calls may not fit.
        for args in calls:
            try:
                result = function(*args)
            except Exception as error:
                result = error
            yield result, _shown((result, args, state()), [])


def _differences(got, want, ulps):
    if isinstance(got, np.ndarray) and isinstance(want, np.ndarray) and got.shape == want.shape:
        is_float = want.dtype.kind == got.dtype.kind == "f"
        slack = ulps * np.finfo(want.dtype).eps if is_float else 0
        if not (np.allclose(got, want, slack, 0, True) if is_float else (got == want).all()):
            yield f"{got.tolist()} instead of {want.tolist()}"
    elif type(got) is type(want) and isinstance(got, list | tuple) and len(got) == len(want):
        for a, b in zip(got, want):
            yield from _differences(a, b, ulps)
    elif repr(got) != repr(want):
        yield f"{got} instead of {want}"


def _is_as_wrong(error, wanted):
    """An operation in place may have a wrong dtype and a wrong shape, and either comes first."""
    kinds = (TypeError, td.ShapeError) if type(wanted).__name__ == "UFuncTypeError" else ()
    return isinstance(error, (type(wanted), *kinds))


def _has_long_int(shown):
    """Whether Python has made an int that 64 bits cannot hold."""
    if isinstance(shown, list | tuple):
        return any(map(_has_long_int, shown))
    return isinstance(shown, np.ndarray) and (shown.dtype == object or shown.dtype == np.uint64)


def fault(program, backend):
    """None, or whether the compiled program is "refused" or "differs" from Python, and how."""
    plain = _outcomes(program, lambda f: f)
    compiled = _outcomes(program, td.jit(backend=backend))
    # Native code may add up the terms of a loop in another order.
    ulps = 4 if backend == "cpu" and any("for " in str(x) for x in program.body) else 0
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        for k, ((wanted, want), (result, got)) in enumerate(zip(plain, compiled, strict=True)):
            is_refused = isinstance(result, td.TraceError | td.UnsupportedError)
            is_refused &= not isinstance(result, WrongType)
            is_refused |= isinstance(result, OverflowError) and _has_long_int(want)
            if isinstance(wanted, Exception) and _is_as_wrong(result, wanted) and not is_refused:
                got[0] = want[0]
            for how in _differences(got, want, ulps):
                if isinstance(result, Exception):
                    how += f", with {result!r} {getattr(result, '__notes__', '')}"
                return "refused" if is_refused else "differs", f"in call {k}: {how}"
    return None


def _smaller(statements):
    for k, statement in enumerate(statements):
        before, after = statements[:k], statements[k + 1 :]
        if not statement.text.startswith("G, cell, W,"):
            yield before + after
        for body in _smaller(statement.body):
            yield (*before, replace(statement, body=body), *after)


def shrink(program, backend, kind):
    """A program with fewer statements that still has this kind of fault."""
    for part in ("calls", "body"):
        for statements in _smaller(getattr(program, part)):
            small = replace(program, **{part: statements})
            if "yield" in str(small) and (fault(small, backend) or [None])[0] == kind:
                return shrink(small, backend, kind)
    return program


def backend_for(seed, every=2):
    return "reference" if seed % every else "cpu"


def main(first, count, every=2):
    counts = collections.Counter(agreed=0, refused=0, differs=0)
    for seed in range(first, first + count):
        if seed % 100 == 0:
            print(f"# at seed {seed}", file=sys.stderr, flush=True)
        found = fault(generate(seed), backend := backend_for(seed, every))
        counts[found[0] if found else "agreed"] += 1
        if found:  # A refusal is no wrong result, so it is only shown.
            print(f"# seed {seed}, {backend}: {found}", flush=True)
        if found and found[0] == "differs":
            small = shrink(generate(seed), backend, found[0])
            print(f"{small}# {fault(small, backend)}\n", flush=True)
    print(dict(counts))
    return counts["differs"] > 0 or counts["refused"] > 1 + count // 100


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
