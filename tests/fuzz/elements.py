"""Random loops over single elements, which the scheduler treats with passes of their own."""

from fuzz.statements import Statement, templates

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
    {k} < len({r})
"""
ACTIONS = """
    {w}[{p}] = {value} | {w}[{p}] = {value} | {w}[{p}] += {value} | {w}[{i}] = {value}
    {w}[{i}] = {w}[{i} - 1] - {value} | {w}[{i}], {w}[{p}] = {w}[{p}], {w}[{i}]
    {w}[{p}] = {number}
    {c} += {value} | {c} -= {value} | {c} = max({c}, {e}) | {k} += 1 | {k} -= 1 | {k} += 2
"""
RANGES = """
    len({r}) | len({r}) | 1, len({r}) | 2, len({r}) - 1 | {small}, len({r}) // 2 | 0, len({r}), 2
    len({r}) - 2, -1, -1 | len({r}) - 1, 0, -3 | min(len({r}), len({w})) | 9
"""
INNER_RANGES = (
    "{i} | {i} + 1, len({r}) | {i}, len({r}), {i} % 3 + 1 | {i}, 0, -1 | 3 | len({r}) // 4"
)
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
