"""Random loops over single elements, which the scheduler treats with passes of their own.

They are part of `python -m fuzz`. `python -m fuzz.elements FIRST COUNT` tries them alone, each on
arrays of many lengths, where they also fail.
"""

import itertools
import linecache
import random
import sys

import numpy as np
from fuzz.statements import Statement, templates

import treadle as td

LONGEST = 24

# Holes: w is an array to write, r any array, i and j indices of open loops, k a counter, c a total.
POSITIONS = """
    {i} | {i} | {i} | {i} | {i} - 1 | {i} - 1 | {i} + 1 | {i} + {small} | {i} - {j} | {i} + {j}
    -1 - {i} | len({r}) - 1 - {i} | 2 * {i} | {i} // 2 | {k} | {k} | {small} | {i} + {k}
    (3 * {i} - 4) % len({r}) | ({i} * 37 + {k}) % 16 % 3 | int(abs({r}[{i}])) % len({r})
"""
VALUES = """
    {e} | {e} | {e} + {e} | {e} - {e} * {number} | {e} * {e} | {e} + {i} | {c} - {e}
    {number} * {e} | max({e}, {e}) | min({e}, {c}) | abs({e} - {e}) | ({e} if {test} else {e})
"""
TESTS = """
    {e} > {number} | {e} < {e} | {e} < {c} | {i} > {small} | {i} - {j} >= 0 | {i} % 2 == 0
    {i} + 1 < len({r}) | 0 <= {i} - {j} + {small} < len({r}) | {i} > 0 and {e} > {number}
    {k} < len({r}) | {e} > {number} | {e} < {e} | {i} == 0 | {j} - 1 - {i} < 0 | {j} >= {k}
"""
ACTIONS = """
    {w}[{p}] = {value} | {w}[{p}] = {value} | {w}[{p}] += {value} | {w}[{i}] = {value}
    {w}[{i}] = {w}[{i} - 1] - {value} | {w}[{i}], {w}[{p}] = {w}[{p}], {w}[{i}]
    {w}[{p}] = {number} | {w}[{j}] += {value} | {w}[{j}] = {value} | {w}[{small}] -= {value}
    {c} += {value} | {c} -= {value} | {c} = max({c}, {e}) | {k} += 1 | {k} -= 1 | {k} += 2
"""
RANGES = """
    len({r}) | len({r}) | 1, len({r}) | 2, len({r}) - 1 | {small}, len({r}) // 2 | 0, len({r}), 2
    len({r}) - 2, -1, -1 | len({r}) - 1, 0, -3 | min(len({r}), len({w})) | 9
"""
INNER_RANGES = """
    {i} | {i} + 1, len({r}) | {i}, len({r}), {i} % 3 + 1 | {i}, 0, -1 | 3 | len({r}) // 4
    len({r}) | len({r}) - 9
"""
# A `while`: where its index starts, the test that is sure to end it, and its step.
WHILES = """
    {small}; {t} < len({r}); += 1 | 1; {t} + 1 < len({r}); += 2 | len({r}) - 2; {t} >= 0; -= 1
    len({r}) - 1; {t} > {small}; -= 2 | 0; 2 * {t} <= len({r}); += 1
    0; {t} < 7; += len({r}) // 8 + 1
"""
INNER_WHILES = """
    {i} - 1; {t} >= 0; -= 1 | {i} + 1; {t} < len({r}); += 1 | {i}; {t} > max({k}, -99); -= 2
"""


class Elements(dict):
    """Writes one loop. It is also what fills the templates' holes."""

    def __init__(self, rng, counter, work, others, is_integer):
        self.rng, self.counter, self.work, self.arrays = rng, counter, work, work + others
        self.numbers = ["2", "-1", "3", "0"] if is_integer else ["0.5", "-0.25", "0.1", "-1"]
        self.indices = []

    def __missing__(self, key):
        choices = {"w": self.work, "r": self.arrays, "number": self.numbers}
        choices |= {"i": self.indices[-1:] * 3 + self.indices, "j": self.indices}
        if key in choices:
            return self.rng.choice(choices[key])
        if key == "small":
            return self.rng.randint(-2, 2)
        if key == "e":
            return f"{self['r']}[{self['p']}]"
        return self.fill({"p": POSITIONS, "value": VALUES, "test": TESTS}[key])

    def fill(self, text):
        return self.rng.choice(templates(text)).format_map(self)

    def loop(self):
        inner = bool(self.indices)
        index = self["t"] = f"t{next(self.counter)}"
        is_while = self.rng.random() < 0.45
        heads = [[RANGES, INNER_RANGES], [WHILES, INNER_WHILES]][is_while][inner]
        head = self.fill(heads)
        self.indices.append(index)
        more = f" and {self['test']}" * (self.rng.random() < 0.4)
        body = self.block(["break"] if is_while else ["break", "continue"], not inner)
        self.indices.pop()
        if not is_while:
            return [Statement(f"for {index} in range({head}):", tuple(body))]
        start, test, step = head.split("; ")
        body.insert(self.rng.choice([0, len(body), len(body)]), Statement(f"{index} {step}"))
        return [Statement(f"{index} = {start}"), Statement(f"while {test}{more}:", tuple(body))]

    def block(self, jumps, may_nest, may_branch=True):
        body = []
        for _ in range(self.rng.choice([1, 1, 2, 3])):
            (kind,) = self.rng.choices("aijl", [6, 2 * may_branch, 0.4 * may_branch, 2 * may_nest])
            if kind == "a":
                body.append(Statement(self.fill(ACTIONS)))
            elif kind == "l":
                body += self.loop()
            elif kind == "j":
                body.append(Statement(f"if {self['test']}:", (Statement(self.rng.choice(jumps)),)))
            else:
                for head in [f"if {self['test']}:", "else:"][: self.rng.choice([1, 1, 2])]:
                    body.append(Statement(head, tuple(self.block(jumps, may_nest, False))))
        return body


def element_loop(rng, counter, sources):
    """Statements that make short vectors from the arrays named `sources`, and loop over them."""
    dtype = rng.choice(["float64", "float64", "float64", "float32", "int64", "int32"])
    names = [f"{stem}{next(counter)}" for stem in rng.choice(["w", "wv", "wv", "wwv"])]
    made = [
        Statement(f"{name} = {rng.choice(sources)}.flatten()[:{LONGEST}].astype(np.{dtype})")
        for name in names
    ]
    work = [name for name in names if name[0] == "w"]
    writer = Elements(rng, counter, work, names[len(work) :], dtype[0] == "i")
    writer |= {"c": f"c{next(counter)}", "k": f"k{next(counter)}"}
    made += [Statement(writer.fill(text)) for text in ("{c} = {w}.sum(dtype={w}.dtype)", "{k} = 1")]
    return [*made, *writer.loop(), Statement(writer.fill("{w}[0] += {k}"))]


def outcome(function, a, b):
    try:
        with np.errstate(all="ignore"):
            return function(a.copy(), b.copy())
    except IndexError:
        return None


def fault(seed):
    """The source of a program that differs from plain Python, if this one does."""
    rng, data = random.Random(seed), np.random.default_rng(seed)
    pairs = [(n, n if n % 3 else int(data.integers(LONGEST))) for n in range(LONGEST + 1)]
    inputs = [[data.integers(-6, 7, n) / 2 for n in pair] for pair in pairs]
    for _ in range(30):
        made = element_loop(rng, itertools.count(), ["a", "b"])
        names = [str(x).split()[0] for x in made if str(x)[0] in "wck" and " = " in str(x)[:6]]
        body = "".join(map(str, made)) + f"return {', '.join(f'np.asarray({x})' for x in names)}"
        text = "def f(a, b):\n    " + body.replace("\n", "\n    ") + "\n"
        name = f"<elements {seed}>"
        linecache.cache[name] = len(text), None, text.splitlines(True), name
        exec(compile(text, name, "exec"), scope := {"np": np})
        try:
            wanted = [outcome(scope["f"], *pair) for pair in inputs]
        except (ArithmeticError, ValueError):
            continue
        if sum(x is not None for x in wanted) > len(wanted) // 2:
            break
    else:
        return None
    compiled = td.jit(scope["f"], dynamic=True)
    for pair, want in zip(inputs, wanted):
        try:
            got = outcome(compiled, *pair)
            assert (got is None) == (want is None), "only one raises IndexError"
            for x, y in zip(got or (), want or ()):
                np.testing.assert_allclose(x, y, 1e-4, 1e-4)
        except Exception as error:
            return f"{text}# seed {seed}, lengths {len(pair[0])}, {len(pair[1])}: {error!r}"
    return None


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    faults = [print(found) for seed in range(first, first + count) if (found := fault(seed))]
    sys.exit(f"{len(faults)} faults" if faults else 0)
