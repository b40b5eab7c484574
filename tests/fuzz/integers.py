"""Random programs of Python ints, compared with Python: `make fuzz-ints`.

A program that is `promised` reduces all that may grow, and must be exact. Any other may also raise
`OverflowError`.
"""

import linecache
import math
import random
import sys

import numpy as np

import treadle as td

MODULI = [2, 7, 97, 2**16, 10**9 + 7, 2**31, 2**32, 2**61 - 1, 2**63 - 25, 2**63, 2**64 - 59, 2**64]
EDGES = [2**k + d for k in (31, 32, 52, 53, 62, 63, 64) for d in (-1, 0, 1)]
NAMES = ["a", "b", "c"]


class Writer:
    def __init__(self, seed, promised):
        self.random, self.promised = random.Random(seed), promised
        self.pick = self.random.choice
        self.lines, self.indices = [], []

    def atom(self):
        bits = self.pick([3, 8, 31, 63, 64])
        choices = [*NAMES, *NAMES, *self.indices, "p", "q", "len(xs)", self.element()]
        return self.pick([*choices, self.random.getrandbits(bits), self.pick(EDGES[:-2])])

    def element(self):
        return f"int({self.pick(['xs', 'us'])}[{self.pick([*self.indices, 0, 1])}])"

    def count(self):
        return self.pick([1, 7, 13, 33, 63, 64, "k", f"({self.element()} & 63)"])

    def ring(self, depth):
        """Sums, products and left shifts."""
        if depth == 0 or self.random.random() < 0.15:
            return self.atom()
        x, op = self.ring(depth - 1), self.pick(["+", "-", "*", "*", "<<", "neg", "**"])
        if op == "neg":
            return f"(-{x})"
        y = (
            self.count()
            if op == "<<"
            else self.pick([2, 3])
            if op == "**"
            else self.ring(depth - 1)
        )
        return f"({x} {op} {y})"

    def mixing(self, depth):
        """Those, and operations on bits."""
        if depth == 0:
            return self.ring(1)
        if self.random.random() < 0.3:
            return f"({self.atom()} >> {self.count()})"
        op = self.pick("^^|&+*")
        return f"({self.mixing(depth - 1)} {op} {self.mixing(self.random.randrange(depth))})"

    def mask(self):
        return self.pick([255, 2**32 - 1, 2**63 - 1, 2**64 - 1, 2**64 - 1, "m", "((1 << k) - 1)"])

    def modulus(self):
        return self.pick([*MODULI, "m", "m", f"({self.element()} % {2**64 - 1} + 1)"])

    def reduced(self):
        if self.random.random() < 0.5:
            return f"{self.ring(self.pick([1, 2, 3]))} % {self.modulus()}"
        return f"{self.mixing(self.pick([0, 1, 2]))} & {self.mask()}"

    def anything(self, depth):
        if depth == 0:
            return self.pick([self.atom(), self.atom(), self.random.randrange(-9, 10), 10**20])
        x, y = self.anything(depth - 1), self.anything(self.random.randrange(depth))
        forms = [f"({x} {op} {y})" for op in "+-*&|^"]
        forms += [f"({x} {op} ({y} | 1))" for op in ("//", "%")]
        forms += [f"({x} {op} {self.count()})" for op in ("<<", ">>")]
        forms += [f"abs({x})", f"(-{x})", f"(~{x})", f"min({x}, {y})", f"max({x}, {y})"]
        forms += [f"(({x}) ** ({y} & 7))", f"divmod({x}, {y} | 1)[{self.pick([0, 1])}]"]
        forms += [f"({x}).bit_length()", f"({x}).bit_count()", f"round({x}, -2)"]
        forms += [f"int(float({x}))", f"int({x} / ({y} | 1) * 1024)", f"math.isqrt(abs({x}))"]
        forms += [f"({x} if {self.test()} else {y})", f"pow({x}, {y} & 255, {self.modulus()})"]
        return self.pick(forms)

    def test(self):
        x, y = (self.atom() if self.promised else self.ring(1) for _ in range(2))
        op = self.pick(["<", "<=", "==", "!=", ">", ">="])
        return self.pick([f"{x} {op} {y}", f"{self.ring(1)} & 4", f"{x} {op} float({y})"])

    def say(self, depth, text):
        self.lines.append("    " * (depth + 1) + text)

    def block(self, depth):
        for _ in range(self.random.randint(1, 3)):
            kinds = ["set", "set", "steps"] + ["if", "for", "while", "late"] * (depth < 2)
            getattr(self, "_" + self.pick(kinds))(depth, self.pick(NAMES))

    def _set(self, depth, name):
        is_reduced = self.promised or self.random.random() < 0.3
        value = self.reduced() if is_reduced else self.anything(self.pick([1, 2]))
        self.say(depth, f"{name} = {value}")

    def _steps(self, depth, name):
        """A value that grows over some statements, in branches too, and is then reduced."""
        other = self.pick(["p", "q", self.element(), 1099511628211])
        self.say(depth, f"t = {name} * {other}")
        if self.random.random() < 0.5:
            self.say(depth, f"if {self.test()}:")
            self.say(depth + 1, f"t {self.pick('+-^')}= {self.atom()} << 13")
        self.say(depth, self.pick([f"t &= {self.mask()}", f"t %= {self.modulus()}"]))
        self.say(depth, f"{name} = t")

    def _late(self, depth, name):
        """A loop whose state is reduced only at the end."""
        is_sum = self.random.random() < 0.5
        self.say(depth, f"t = {name}")
        self.say(depth, "for v in us:")
        self.say(depth + 1, f"t += int(v) * {self.atom()}" if is_sum else "t = t * 33 + int(v)")
        self.say(
            depth, f"{name} = t % {self.modulus()}" if is_sum else f"{name} = t & {self.mask()}"
        )

    def _if(self, depth, _):
        for head in (f"if {self.test()}:", "else:")[: self.pick([1, 2])]:
            self.say(depth, head)
            self.block(depth + 1)

    def _for(self, depth, _):
        self.say(depth, f"for i{depth} in range(len(xs)):")
        self.indices.append(f"i{depth}")
        self.block(depth + 1)
        self.indices.pop()

    def _while(self, depth, _):
        self.say(depth, f"j{depth} = 0")
        self.say(depth, f"while j{depth} < k % 4:")
        self.indices.append(f"j{depth}")
        self.block(depth + 1)
        self.say(depth + 1, f"{self.indices.pop()} += 1")

    def source(self):
        self.say(0, f"a, b, c = {self.pick(['p', 1])}, {self.element()}, {self.pick(EDGES[:-2])}")
        self.block(0)
        # A remainder shows all of a number that is too large to be returned, and its sign.
        shown = self.pick(["a, b, c", "a % (2**64 - 59), b % (2**64 - 59), c % (2**64 - 59)"])
        return "\n".join(["def f(xs, us, p, q, m, k):", *self.lines, f"    return {shown}", ""])

    def arguments(self):
        def signed():
            number = self.pick([self.random.getrandbits(self.pick([2, 9, 32, 63])), *EDGES[:15:4]])
            return self.pick([number, number, -number - 1, 2**63 - 1, -(2**63)][: 3 + (number % 3)])

        length = self.random.randint(3, 6)
        xs = np.array([signed() for _ in range(length)])
        us = np.array([signed() % 2**64 for _ in range(length)], np.uint64)
        return xs, us, signed(), signed(), self.pick(MODULI[:9]), self.pick([0, 3, 31, 62, 63, 64])


def check(seed, backend="cpu"):
    """Returns how many of the calls were exact."""
    writer = Writer(seed, promised=seed % 2 == 0)
    source, name, scope = writer.source(), f"<integers {seed}>", {"math": math}
    linecache.cache[name] = len(source), None, source.splitlines(True), name
    exec(compile(source, name, "exec"), scope)
    compiled, exact = td.jit(scope["f"], backend=backend), 0
    for arguments in [writer.arguments() for _ in range(3)]:
        context = f"seed {seed}, {arguments}:\n{source}"
        try:
            got = tuple(map(int, compiled(*arguments)))
        except OverflowError as error:
            assert not writer.promised, f"{error}\n{context}"
            assert name in "".join([str(error), *getattr(error, "__notes__", [])]), context
            continue
        except Exception as error:
            error.add_note(context)
            raise
        assert got == (want := scope["f"](*arguments)), f"{got} != {want}\n{context}"
        exact += 1
    return exact


if __name__ == "__main__":
    first, last = map(int, sys.argv[1:3])
    exact = sum(check(seed, *sys.argv[3:]) for seed in range(first, last))
    print(f"{last - first} programs agree; {exact} of {3 * (last - first)} calls did not overflow")
