"""Random programs of `try`, generators and containers, compared with plain Python.

`python -m fuzz.flows FIRST COUNT` tries those seeds, and prints each fault in its smallest form.
"""

import copy
import linecache
import random
import sys

import numpy as np
from fuzz.statements import Statement, templates

import treadle as td

HOLES = {
    "k": templates("n | n % 3 | v | keys[n % 4] | keys[0] | int(v) - 2 | 1"),
    "x": templates("s | x[<k>] | 1.5 | s / 2 | len(out)"),
    "t": templates("n % 2 | s > 1 | v > 2 | x[<k>] > 0 | keys[1] < 3"),
    "e": templates("""
        IndexError | KeyError | LookupError | (ValueError, ZeroDivisionError) | Exception
    """),
}
ALWAYS = templates("""
    n += 1 | s += <x> | x[<k>] = s | out.append(<x>) | s += out.pop() | s += 1 / int(<k>)
    s += checked(x, <k>, out) | out.append(math.sqrt(<x>)) | n += sum(1 for _ in above(x, s))
""")
# Each program has one container, named `c`. The first statement of each kind adds to it.
CONTAINERS = {
    "{}": """
        c[<k>] = <x> | c[<k>] += 1 | s += c.get(<k>, 2) | del c[<k>] | s += c.pop(<k>, 0.5)
        n += <k> in c | s += c.popitem()[1] | s += c.setdefault(<k>, s) | s += sum(c.values())
    """,
    "Counter()": "c[<k>] += 1 | n += c[<k>] | c.update(keys) | del c[<k>] | n += len(c)",
    "set()": "c.add(<k>) | c.add(<k>) | c.remove(<k>) | c.discard(<k>) | n += <k> in c",
    "deque(maxlen=5)": """
        c.append(<x>) | c.appendleft(s) | s += c.pop() | s += c.popleft() | s += c[<k>]
        c.rotate(n) | c.extend(x)
    """,
    "[]": """
        heappush(c, (<x>, n)) | heappush(c, (s, <k>)) | s += heappop(c)[0]
        n += heappushpop(c, (<x>, 0))[1]
    """,
    "[[] for _ in keys]": """
        c[<k>].append(<x>) | c[<k>].append(n) | s += c[<k>].pop() | c.append(c[<k>])
        s += c[<k>][<k>] | c[<k>] = [s, 1] | s += sum(c[<k>]) | c[<k>].reverse()
    """,
    "defaultdict(list)": "c[<k>].append(<x>) | n += len(c[<k>]) | s += c[<k>].pop() | del c[<k>]",
}
LOOPS = templates("for v in keys: | for v in above(keys, n % 3): | for _ in range(n % 3):")
JUMPS = templates("raise ValueError(f'{s}') | raise KeyError(n) | return -1, s, n, out, c")
HEAD = """\
import math
from collections import Counter, defaultdict, deque
from heapq import heappop, heappush, heappushpop
def checked(x, k, log):
    log.append(0.25)
    if k == 3:
        raise ValueError('three')
    return x[k] + log.pop()
def above(items, least):
    for item in items:
        if item > least:
            yield item
"""


def generate(seed):
    rng = random.Random(seed)
    container = list(CONTAINERS)[seed % len(CONTAINERS)]

    def pick(options):
        text = rng.choice(options)
        while holes := [hole for hole in HOLES if f"<{hole}>" in text]:
            text = text.replace(f"<{holes[0]}>", rng.choice(HOLES[holes[0]]), 1)
        return text

    def block(depth, in_loop):
        return tuple(x for _ in range(rng.randint(1, 2)) for x in statement(depth + 1, in_loop))

    def statement(depth, in_loop):
        draw = rng.random() if depth < 3 else 1
        if draw < 0.15:
            last = Statement(pick(JUMPS + ["break", "continue"] * in_loop))
            head, body = pick(["if <t>:"]), block(depth, in_loop)
            yield Statement(head, (*body * bool(rng.randint(0, 9)), last))
        elif draw < 0.3:
            yield Statement(pick(LOOPS), block(depth, True))
        elif draw < 0.55:
            yield from attempt(depth, in_loop)
        else:
            yield Statement(pick(rng.choice([ALWAYS, templates(CONTAINERS[container])])))

    def attempt(depth, in_loop):
        yield Statement("try:", block(depth, in_loop))
        again = (Statement("raise"),) * (rng.random() < 0.1)
        yield Statement(pick(["except <e>:"]), block(2, in_loop) + again)
        for clause in ("else:", "finally:"):
            if rng.random() < 0.25:
                yield Statement(clause, block(2, in_loop))

    body = (*attempt(1, True), *statement(1, True))
    adds = templates(CONTAINERS[container])[0].replace("<x>", "x[v]")
    inner = (Statement("try:", body), Statement("except Exception:", (Statement("n += 2"),)))
    return (
        Statement(f"s, n, v, out, c = 0.5, 0, keys[0], list(x), {container}"),
        Statement("for v in keys[:3] % 4:", (Statement(pick([adds.replace("<k>", "v")])),)),
        Statement("for v in keys:", inner),
        *statement(2, False),
        Statement("return 0, s, n, out, c"),
    )


def _function(statements):
    text, space = HEAD + str(Statement("def f(x, keys):", statements)), {}
    name = f"<flow {hash(text)}>"
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
    exec(compile(text, name, "exec"), space)
    return space["f"]


def _outcome(function, args):
    """With every type and order, but for that of a set, and what is left in the arguments."""
    args = copy.deepcopy(args)
    try:
        with np.errstate(all="ignore"):
            result = [sorted(x) if type(x) is set else x for x in function(*args)]
    except Exception as error:
        result = type(error), isinstance(error, td.TraceError) and str(error)
    return repr((result, args))


def fault(statements, seed):
    """How the compiled program differs from Python, or None."""
    function, rng = _function(statements), np.random.default_rng(seed)
    compiled = td.jit(function, backend="reference" if seed % 2 else "cpu", dynamic=True)
    for length in (4, 9, 6, 14):
        args = rng.integers(-4, 9, 4) / 2, rng.integers(-2, 7, length)
        if (got := _outcome(compiled, args)) != (want := _outcome(function, args)):
            return f"on {args}:\n# {got}\n# instead of {want}"
    return None


def _smaller(statements):
    for k, statement in enumerate(statements):
        before, after = statements[:k], statements[k + 1 :]
        if not statement.text.startswith(("s, n, v", "return 0")):
            yield before + after
        for body in _smaller(statement.body):
            yield (*before, Statement(statement.text, body), *after)


def shrink(statements, seed):
    for smaller in _smaller(statements):
        try:
            if fault(smaller, seed):
                return shrink(smaller, seed)
        except SyntaxError:  # A `try` has lost its handler, or a handler its `try`.
            continue
    return statements


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    faulty = []
    for seed in range(first, first + count):
        if seed % 25 == 0:
            print(f"# at seed {seed}", flush=True)
        if not fault(generate(seed), seed):
            continue
        faulty.append(seed)
        small = shrink(generate(seed), seed)
        print(f"# seed {seed}\n{''.join(map(str, small))}# {fault(small, seed)}\n", flush=True)
    print(f"{len(faulty)} of {count} programs had a fault")
    sys.exit(bool(faulty))
