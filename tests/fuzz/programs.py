"""Random NumPy programs, as source text, each decided by a seed.

A statement is run under NumPy as soon as it is drawn, and drawn again if it fails. So the
generator needs no shape or dtype rules of its own, and cannot share a mistake with the compiler.
"""

import itertools
import linecache
import math
import random
import string
import warnings
from dataclasses import dataclass, field, replace

import numpy as np
from fuzz.elements import element_loop
from fuzz.statements import Statement, templates

import treadle as td

SIZES = [1, 2, 3, 3, 4, 5, 6, 7, 8, 9, 16, 17, 24, 33]
LARGE_SIZES = [64, 100, 131, 257]  # Enough to fill register tiles and to start threads.
OTHER_DTYPES = [*"fffdlllihbBHIL?eFD"]
LARGEST = 200_000
ELEMENT_LOOPS = 0.8  # Their weight among the kinds of statement, where assignments have 10.

# Holes: x, y and z are any arrays, f and g float ones, i and j integer ones, and s any that no
# write reaches. The other holes (see `Holes`) depend on the first array.
ELEMENTWISE = """
    {x} + {y} | {x} - {y} | {x} * {y} | {x} + {y} | {x} * {y} | {x} * {number} | {number} - {x}
    {f} / (1 + {g} * {g}) | {f} / {number} | {f} * {g} + {x} | {x} ** 2 | -{x} | abs({x})
    np.tanh({f}) | np.exp(-abs({f})) | np.sin({f}) | np.log1p({f} * {f}) | np.sqrt(1 + abs({f}))
    np.maximum({x}, {y}) | np.minimum({x}, {number}) | np.clip({x}, -1, 1) | np.floor({f} * 3)
    np.where({x} > {number}, {y}, {z}) | {x} < {number} | ({x} > 0.3) & ({y} < 0.7)
    {i} // {j} | {i} % {j} | {i} ^ {j} | {i} >> 1 | {i} == {j} | ~{i} | {i}.astype({dtype})
    {f}.astype(np.float32) | {f}.astype(np.float64) | ({f} * 3).astype(np.int32) | {x}.copy()
    {x} * {weights} + {weights} | {x}[..., None] * {y} | {x}[:, None] - {y} | {x} / {x}.shape[0]
"""
LAYOUT = """
    {x}[{index}] | {x}[{index}] | {x}[{index}] | {x}[{index}] | {x}.T | {x}.transpose({order})
    np.swapaxes({x}, {axis}, {axis}) | np.flip({x}, {axis}) | {s}.ravel() | {x}.flatten()
    {s}.reshape({shape}) | {s}.reshape({shape}) | {s}.reshape({s}.shape[0], -1)
    np.concatenate([{x}, {y}], {axis}) | np.concatenate([{x}, {y}, {x}], {axis})
    np.concatenate([{x}[:2], {x}[2:]]) | np.stack([{x}, {y}], {axis}) | np.diagonal({x})
    np.broadcast_to({x}, (3, *{x}.shape)) | np.roll({x}, {small}, {axis}) | np.pad({x}, 1)
    np.tile({x}, 2) | np.repeat({x}, 2, {axis}) | np.tril({x}) | np.zeros_like({x})
    sliding_window_view({x}, 2, {axis}) | {x}[{i} % len({x})] | {x}[{x} > {number}].sum()
    np.take({x}, {i} % {x}.shape[-1], -1) | np.arange({x}.shape[{axis}]) | np.sort({x}, {axis})
"""
REDUCTIONS = """
    {x}.sum({axis}) | {x}.sum({axis}, keepdims=True) | {x}.sum() | {x}.mean({axis}) | {x}.min()
    {x}.max({axis}) | {x}.max({axis}, keepdims=True) | {f}.var({axis}) | {x}.argmax({axis})
    ({x} > 0).any({axis}) | np.tanh({f}).prod({axis}) | np.cumsum({x}, {axis})
    softmax({f}, {axis}) | {f} / np.sqrt(({f} * {f}).mean(-1, keepdims=True) + 1e-3)
    {f} - {f}.mean({axis}, keepdims=True) | ({x} * {y}).sum({axis})
"""
PRODUCTS = """
    {x} @ {y} | {f} @ {g} | {f} @ {g}.mT | {f}.T @ {g} | {f} @ {matrix} | {f} @ {matrix}
    {f} @ {g} @ {x} | {f} @ ({g} @ {x}) | {f} @ {g} + {f} @ {x} | {f} @ {matrix} - {f} @ {matrix}
    ({f} @ {g})[{small}] | ({f} @ {matrix} + 1) * {number} | softmax({f} @ {g}.mT * 0.3, -1) @ {g}
    ({f}[..., None] * {g}).sum(-2) | ({f}[:, None] * {g}[None]).sum(-1) | np.trace({f} @ {g})
    np.einsum("...i,...i->...", {f}, {g}) | np.outer({f}, {g}) | np.tanh({f} @ {matrix})
"""
WRITES = """
    {w}[{index}] = {number} | {w}[{index}] = {x} | {w}[{index}] += {x} | {w} *= 0.5 | {w} += {x}
    {w}[1:] = {w}[:-1] | {w} += {w}[::-1] | {w}[{index}] = {w}[{index}] | {w}[{w} > {number}] = 0
    {w}[{i} % len({w})] = {number} | np.add.at({w}, {i} % len({w}), 1) | np.tanh({f}, out={w})
"""
IN_LOOPS = "{x}[{t} % len({x})] | {x} * {t} | {x}[: {t} + 1].sum(0) | {x}[..., {t} % {x}.shape[-1]]"
LOOP_WRITES = "{w}[{t} % len({w})] = {x} | {w}[{t} % len({w})] += {x} | {w}[: {t}] *= -1"
UPDATES = """
    np.tanh({c} + {x}) | {c} * 0.5 + {x} | np.maximum({c}, {x}) | {c} + 1 | {c}[::-1] - {x}
    np.tanh({c} @ {x}) | np.tanh({x} @ {c}) | {c}.T * 0.9 | {c} * 0.5 + {x}.mean()
"""
CONDITIONS = "{x}.sum() > {number} | {x}.max() < {number} | ({x} > 1).any() | len({x}) > 4"


def softmax(x, axis):
    e = np.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def scan(step, carry, xs, reverse):
    """`td.scan` inside a compiled function, and its meaning in plain Python outside one."""
    if not isinstance(xs, np.ndarray):
        return td.scan(step, carry, xs, reverse=reverse)
    order, ys = slice(None, None, -1 if reverse else 1), []
    for x in xs[order]:
        carry, y = step(carry, x)
        ys.append(y)
    return carry, np.stack(ys[order])


LIBRARY = {
    "np": np,
    "scan": scan,
    "softmax": softmax,
    "sliding_window_view": np.lib.stride_tricks.sliding_window_view,
}


@dataclass(frozen=True)
class Program:
    seed: int
    parameters: dict  # By name: a dtype, and a shape as keys of `sizes`.
    sizes: tuple
    constants: dict = field(default_factory=dict)
    statements: tuple = ()
    results: tuple = ()

    @property
    def source(self):
        ending = Statement(f"return ({''.join(f'{name}, ' for name in self.results)})")
        return str(Statement(f"def f({', '.join(self.parameters)}):", (*self.statements, ending)))

    def function(self, np=np):
        source = self.source
        file = f"<fuzz {self.seed} {hash(source):x}>"
        linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
        scope = {"__name__": "fuzzed", **LIBRARY, **self.constants, "np": np}
        exec(compile(source, file, "exec"), scope)
        return scope["f"]

    def arguments(self):
        """New arrays with the same contents each time. Some are strided."""
        rng, arrays = np.random.default_rng(self.seed), []
        for dtype, axes in self.parameters.values():
            x = sample(rng, [self.sizes[axis] for axis in axes], dtype)
            arrays.append(x if rng.random() < 0.8 else np.repeat(x, 2, -1)[..., ::-2])
        return arrays

    def __str__(self):
        arrays = dict(zip(self.parameters, self.arguments())) | self.constants
        used = [f"{k}: {x.dtype}{list(x.shape)}" for k, x in arrays.items() if k in self.source]
        return f"# seed {self.seed}; {', '.join(used)}\n{self.source}"


def sample(rng, shape, dtype):
    x = rng.standard_normal(shape)
    if np.dtype(dtype).kind in "iu":
        return np.rint(x * 5).astype(np.int64).astype(dtype)
    if np.dtype(dtype).kind == "c":
        x = x + 1j * rng.standard_normal(shape)
    return x > 0 if dtype == "?" else x.astype(dtype)


def quietly(function, *args):
    """NumPy's result, or None if it refuses. Warnings about values are no refusal."""
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("error")
        try:
            return function(*args)
        except (ArithmeticError, LookupError, NameError, TypeError, ValueError, Warning):
            return None
        except (AttributeError, MemoryError):  # A scalar has no `mT`; broadcasts can be huge.
            return None


def is_tame(x):
    x = np.asarray(x)
    small = x.size <= LARGEST and x.ndim <= 5
    return small and (x.dtype.kind not in "fc" or bool((np.abs(x) < 1e3).all()))


class Holes(dict):
    """Fills one template, drawing each named array once and everything else each time."""

    def __init__(self, writer, **given):
        super().__init__(given)
        self.writer, self.rng = writer, writer.rng
        self.first = writer.values[given["c"]] if "c" in given else None

    def __missing__(self, key):
        if len(key) > 1:
            return getattr(self, key)()
        names = self.writer.candidates(key)
        self[key] = self.rng.choice(names if self.rng.random() < 0.5 else names[-3:])
        if self.first is None:
            self.first = self.writer.values[self[key]]
        return self[key]

    def fits(self, template):
        """Whether the result is sure to be small enough, however the operands broadcast."""
        if "sort" in template:  # The reference back end takes it one element at a time.
            return self.first.size <= 200
        if "> {number}].sum()" in template:  # Likewise.
            return self.first.size <= 5000
        if ".at(" in template and self.first.dtype.kind in "biu":  # Likewise, if it has to cast.
            return self.first.size * np.size(self.writer.values[self["i"]]) <= 20_000
        shapes = [np.shape(self.writer.values[name]) for name in self.values()]
        multiplies = any(part in template for part in ("None", "outer", "{i} % len", "np.take"))
        shapes = shapes if multiplies else set(shapes)
        summed = math.prod(self.first.shape[-1:]) ** 2 if "@" in template else 1
        return math.prod(map(math.prod, shapes)) <= 20 * LARGEST * summed

    def number(self):
        return self.rng.choice(["2", "3", "-1", "0.5", "-0.25", "0.1", "1.7"])

    def small(self):
        return self.rng.randint(-2, 2)

    def dtype(self):
        return f"np.{np.dtype(self.rng.choice(OTHER_DTYPES)).name}"

    def axis(self):
        return self.rng.randrange(-self.first.ndim, self.first.ndim)

    def order(self):
        return tuple(self.rng.sample(range(self.first.ndim), self.first.ndim))

    def shape(self):
        divisors = [n for n in range(1, 40) if self.first.size % n == 0]
        return tuple(
            self.rng.sample([-1, *self.rng.choices(divisors, k=2)], self.rng.choice([2, 3]))
        )

    def index(self):
        parts = []
        for n in self.first.shape[: self.rng.randint(1, self.first.ndim)]:
            a, b = (self.rng.randint(-n, n) for _ in range(2))
            options = [
                ":",
                ":",
                f"{a}",
                "-1",
                f"{a}:",
                f":{b}",
                f"{a}:{b}",
                "::-1",
                f"{a}::2",
                "1:",
            ]
            parts += ["None"] * (self.rng.random() < 0.08) + [self.rng.choice(options)]
        return ", ".join(parts)

    def weights(self):
        return self.writer.constant(self.first.shape[-1:], self.first.dtype)

    def matrix(self):
        rows = self.first.shape[-1]
        return self.writer.constant((rows, self.rng.choice(self.writer.sizes)), self.first.dtype)


class Writer:
    """Draws statements, running each one once to know what the next can use."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.sizes = [rng.choice(SIZES) for _ in range(3)]
        if rng.random() < 0.25:
            self.sizes[: rng.randint(1, 2)] = rng.choices(LARGE_SIZES, k=2)
        usual, mixed = rng.choice(["f8", "f8", "f4"]), rng.random() < 0.4
        parameters = {}
        for name in string.ascii_lowercase[: rng.randint(2, 4)]:
            axes = [rng.randrange(3) for _ in range(rng.choice([1, 2, 2, 2, 3]))]
            axes = axes if np.prod([self.sizes[k] for k in axes]) <= LARGEST else axes[:2]
            parameters[name] = (rng.choice(OTHER_DTYPES) if mixed and parameters else usual, axes)
        self.program = Program(seed, parameters, tuple(self.sizes))
        self.writable = [name for name in parameters if rng.random() < 0.1]
        self.counter = itertools.count()
        self.indices = []
        self.values = dict(zip(parameters, self.program.arguments()))

    def constant(self, shape, dtype):
        name = f"K{len(self.program.constants)}"
        x = sample(np.random.default_rng(self.rng.getrandbits(32)), shape, dtype)
        self.program.constants[name] = x / x.dtype.type(len(x) ** 0.5) if x.dtype.kind == "f" else x
        return name

    def candidates(self, hole):
        if hole == "t":
            return self.indices
        written = [self.values[name] for name in self.writable if name in self.values]
        arrays = {k: x for k, x in self.values.items() if isinstance(x, np.ndarray | np.generic)}
        if hole in "ws":  # A write through a reshape that may copy is refused, by design.
            shared = {
                k
                for k, x in arrays.items()
                if any(
                    x.base is w
                    or x is w
                    or (x.base is not None and x.base is w.base)
                    or np.may_share_memory(x, w)
                    for w in written
                )
            }
            names = [k for k, x in arrays.items() if (k in shared) == (hole == "w")]
            return [k for k in names if hole == "s" or arrays[k].flags.writeable]
        kinds = "f" if hole in "fg" else "iu" if hole in "ij" else "biufc"
        return [name for name, x in arrays.items() if x.dtype.kind in kinds]

    def evaluate(self, text):
        return eval(text, LIBRARY | self.program.constants | self.values)

    def draw(self, text, accept, **given):
        """A filled template that `accept` takes, or None. Each gets several draws of operands."""
        for template in self.rng.choices(templates(text), k=6):
            for _ in range(8):
                holes = Holes(self, **given)
                filled = quietly(template.format_map, holes)
                if filled is not None and holes.fits(template) and quietly(accept, filled):
                    return filled
        return None

    def assignment(self):
        def accept(text):
            x = self.evaluate(text)
            keep = isinstance(x, np.ndarray | np.generic) and (x.size or self.rng.random() < 0.1)
            return keep and is_tame(x)

        kinds = [ELEMENTWISE, LAYOUT, REDUCTIONS, PRODUCTS, IN_LOOPS]
        (kind,) = self.rng.choices(kinds, [4, 4, 2, 3, 4 * bool(self.indices)])
        text = self.draw(kind, accept)
        return [self.bind("v", text)] if text else []

    def bind(self, stem, text):
        name = f"{stem}{next(self.counter)}"
        self.values[name] = quietly(self.evaluate, text)
        return Statement(f"{name} = {text}")

    def write(self):
        made = []
        if not self.candidates("w") or self.rng.random() < 0.2:
            name = self.rng.choice(self.candidates("x"))
            if not self.values[name].ndim:
                return []
            made = [self.bind("w", self.rng.choice([f"{name}.copy()", f"np.zeros({name}.shape)"]))]
            self.writable.append(list(self.values)[-1])

        def accept(text):
            exec(text, LIBRARY | self.program.constants | self.values)
            return True

        text = self.draw(
            LOOP_WRITES if self.indices and self.rng.random() < 0.7 else WRITES, accept
        )
        return made + [Statement(text)] * (text is not None)

    def update(self, carry):
        """An expression for the next value of a variable, with its shape and dtype."""
        old = self.values[carry]

        def accept(text):
            new = self.evaluate(text)
            return (new.shape, new.dtype) == (old.shape, old.dtype) and is_tame(new)

        return self.draw(UPDATES, accept, c=carry) or f"{carry}.copy()"

    def condition(self):
        return self.draw(CONDITIONS, lambda text: self.evaluate(text) in (True, False)) or "True"

    def nested(self, depth, carries, bound=(), index=None, writes=True):
        """A block that ends by assigning to the carries. Its other names stay inside it."""
        outer, indices = dict(self.values), self.indices
        self.values |= dict(bound) | ({index: 0} if index else {})
        self.indices = indices + [index] * bool(index)
        body = [s for _ in range(self.rng.randint(0, 3)) for s in self.step(depth + 1, writes)]
        if index and self.rng.random() < 0.15:
            jump = Statement(self.rng.choice(["break", "continue"]))
            body.append(Statement(f"if {self.condition()}:", (jump,)))
        if carries:
            body.append(Statement(f"{', '.join(carries)} = {', '.join(map(self.update, carries))}"))
        self.values, self.indices = outer, indices
        return tuple(body)

    def compound(self, depth, writes):
        sources = self.rng.choices(self.candidates("x"), k=self.rng.randint(1, 2))
        start = [self.bind("c", f"{name}.copy()") for name in sources]
        carries, k = list(self.values)[-len(start) :], next(self.counter)
        rows = self.rng.choice(self.candidates("x"))
        form = self.rng.choice(["for", "for", "if", "while", "scan"])
        if form == "if" or not self.values[rows].shape or not 0 < len(self.values[rows]) < 40:
            test, cases = (
                self.condition(),
                [self.nested(depth, carries, writes=writes) for _ in "12"],
            )
            branches = [Statement(f"if {test}:", cases[0]), Statement("else:", cases[1])]
            return start + branches[: self.rng.randint(1, 2)]
        if form == "scan":
            body = self.nested(depth, carries[:1], {f"x{k}": self.values[rows][0]}, writes=False)
            ending = Statement(f"return {carries[0]}, {carries[0]} * x{k}.max()")
            step = Statement(f"def step{k}({carries[0]}, x{k}):", (*body, ending))
            call = f"scan(step{k}, {carries[0]}, {rows}, {self.rng.random() < 0.3})"
            return [*start, step, Statement(f"{carries[0]}, y{k} = {call}")]
        body = self.nested(depth, carries, index=f"t{k}", writes=writes)
        if form == "for":
            span = self.rng.choice(["len({})", "1, len({})", "len({}) - 1, -1, -2", "3"]).format(
                rows
            )
            return [*start, Statement(f"for t{k} in range({span}):", body)]
        head = f"while t{k} < 4 and abs({carries[0]}).sum() > 0.1:"
        return [*start, Statement(f"t{k} = 0"), Statement(head, (Statement(f"t{k} += 1"), *body))]

    def elements(self):
        for _ in range(30):
            made = element_loop(self.rng, self.counter, self.candidates("f") or ["a"])
            scope = LIBRARY | self.values
            quietly(exec, "".join(map(str, made)) + "ended = True", scope)
            if "ended" in scope:
                new = [name for name in scope if name not in self.values and name[0] in "cvw"]
                self.values |= {name: scope[name] for name in new}
                self.writable += [name for name in new if name[0] == "w"]
                return made
        return []

    def step(self, depth, writes=True):
        weights = [10, 2 * writes, (1.5, 1, 0)[depth], ELEMENT_LOOPS * (depth == 0)]
        (kind,) = self.rng.choices("awce", weights)
        if kind == "e":
            return self.elements()
        if kind == "c":
            return self.compound(depth, writes)
        return self.write() if kind == "w" else self.assignment()

    def finish(self):
        program = replace(self.program, results=("locals()",))
        for _ in range(self.rng.randint(3, 14)):
            longer = replace(program, statements=(*program.statements, *self.step(0)))
            for program in (longer, program):  # noqa: B020
                found = quietly(program.function(), *program.arguments())
                arrays = {k: x for k, x in (found or [{}])[0].items() if hasattr(x, "dtype")}
                if found and all(map(is_tame, arrays.values())):
                    break
            self.values = {k: x for k, x in arrays.items() if k in self.values or k[0] == "y"}
        words = "".join(c if c.isalnum() else " " for c in program.source).split()
        unread = [name for name in self.values if words.count(name) == 1 or name[0] in "cw"]
        return replace(program, results=tuple(unread[-6:] or list(self.values)[-1:]))


def generate(seed):
    return Writer(seed).finish()
