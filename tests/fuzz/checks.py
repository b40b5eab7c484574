"""Comparing a program, compiled in one way, with NumPy; and shrinking it if they differ."""

import random
import re
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from fuzz.programs import is_tame, quietly

import treadle as td


class Setup(NamedTuple):
    backend: str = "cpu"
    optimize: bool = True
    dynamic: bool = False
    threads: int = 1
    gradient: bool = False


SETUPS = [
    Setup("reference", optimize=False),
    Setup("reference"),
    Setup("reference", dynamic=True),
    Setup("reference", gradient=True),
    Setup(optimize=False),
    Setup(threads=2),
    Setup(dynamic=True, threads=2),
    Setup(gradient=True),
]


def setups_on(backend):
    """The processor's four ways of compiling, for another back end."""
    return [setup._replace(backend=backend) for setup in SETUPS if setup.backend == "cpu"]


@contextmanager
def threads(setup):
    if setup.backend != "cpu":
        yield
        return
    before = td.get_num_threads()
    td.set_num_threads(setup.threads)
    try:
        yield
    finally:
        td.set_num_threads(before)


def precision(program):
    """The rounding unit of the narrowest float type that the program can meet."""
    kinds = {np.dtype(dtype).name for dtype, _ in program.parameters.values()}
    text = program.source + " ".join(kinds)
    return 1e-3 if "float16" in text else 1e-7 if re.search("float32|complex64", text) else 1e-15


def outcome(function, arguments):
    """The results, and the arguments as they were left."""
    return [np.asarray(x) for x in (*function(*arguments), *arguments)]


def difference(got, want, tolerance):
    for k, (a, b) in enumerate(zip(got, want, strict=True)):
        if (a.dtype, a.shape) != (b.dtype, b.shape):
            return f"wrong type: result {k} is {a.dtype}{a.shape}, not {b.dtype}{b.shape}"
        gap = tolerance * max(1, np.abs(b).max(initial=0)) if b.dtype.kind in "fc" else None
        if not (np.array_equal(a, b) if gap is None else np.allclose(a, b, 0, gap)):
            return f"wrong value: result {k} is {a.ravel()[:6]}, not {b.ravel()[:6]}"
    return None


class RoundedOtherwise:
    """NumPy with `tanh` off by up to an ulp, as no change to its input makes it near 1."""

    def __init__(self, rng):
        self.rng = rng

    def __getattr__(self, name):
        return getattr(np, name)

    def tanh(self, x, out=None):
        y = np.tanh(x)
        if y.dtype.kind == "c":
            return np.tanh(x, out=out)
        moved = np.nextafter(y, np.sign(y) * self.rng.integers(2, size=y.shape).astype(y.dtype))
        return np.positive(moved, out=out)


def is_delicate(program, want, tolerance):
    """Whether rounding alone can change the answer, as when it decides a comparison."""
    rng, unit = np.random.default_rng(0), precision(program)
    for k in range(12):
        arguments = program.arguments()
        for x in arguments:
            if x.dtype.kind in "fc":
                x *= (1 + 8 * unit * rng.standard_normal(x.shape)).astype(x.dtype)
        got = quietly(outcome, program.function(RoundedOtherwise(rng) if k % 2 else np), arguments)
        if got is None or difference(got, want, tolerance / 2):
            return True
    return False


def cancels(program, got, want, tolerance):
    """Whether only floats differ, and moving huge uint64s by a few float ulps moves them too."""
    rng, arguments = np.random.default_rng(0), program.arguments()
    huge = [x for x in arguments if x.dtype == np.uint64 and (x > 2**63).any()]
    for x in huge:
        x -= (x > 2**63) * rng.integers(1, 9, x.shape, np.uint64) * np.uint64(2**12)
    moved = quietly(outcome, program.function(), arguments) if huge else None
    return moved is not None and all(
        b.dtype.kind == "f" and difference([c], [b], tolerance)
        for a, b, c in zip(got, want, moved)
        if difference([a], [b], tolerance)
    )


def overlaps(program, got, tolerance):
    """Whether NumPy agrees once each assigned value is copied. Between two overlapping vectors,
    such as a matrix's row and column, it may read an element that it has just written."""
    source = re.sub(r"(?m)^( +\w+\[.*\] = )(.*)", r"\1np.copy(\2)", program.source)
    scope = program.function().__globals__
    exec(source, scope)
    want = quietly(outcome, scope["f"], program.arguments())
    return want is not None and difference(got, want, tolerance) is None


def value_fault(program, compiled):
    want = quietly(outcome, program.function(), program.arguments())
    if want is None or not all(map(is_tame, want)):
        return None
    tolerance = {1e-3: 5e-2, 1e-7: 1e-3, 1e-15: 1e-9}[precision(program)]
    got = outcome(compiled, program.arguments())
    if (found := difference(got, want, tolerance)) is None or is_delicate(program, want, tolerance):
        return None
    if "value" in found and cancels(program, got, want, tolerance):
        return None
    return None if overlaps(program, got, tolerance) else found


def gradient_fault(program, options):
    """The derivative in the first argument, along one direction, against central differences."""
    function, x = program.function(), program.arguments()[0]

    def loss(*arguments):
        results = function(*[x.copy() for x in arguments])
        return sum([np.sin(y).sum() for y in results if y.dtype == np.float64], arguments[0].sum())

    def at(step):
        arguments = program.arguments()
        return loss(arguments[0] + step * direction, *arguments[1:])

    direction = np.random.default_rng(1).standard_normal(x.shape)
    slopes = [
        quietly(lambda a, b: (at(a) - at(b)) / (a - b), *ends)
        for ends in [(1e-6, -1e-6), (1e-7, 0), (0, -1e-7)]
    ]
    if precision(program) > 1e-15 or None in slopes or not np.isfinite(slopes).all():
        return None
    scale = 1 + abs(slopes[0])
    if np.ptp(slopes) > 1e-4 * scale:
        return None  # A kink or a jump.
    got = (td.jit(td.grad(loss), **options)(*program.arguments()) * direction).sum()
    return None if abs(got - slopes[0]) < 1e-3 * scale else f"wrong slope: {got}, not {slopes[0]}"


def fault(program, setup):
    """What goes wrong, as "kind: detail", or None. A program that NumPy refuses has no fault."""
    options = {"backend": setup.backend, "optimize": setup.optimize, "dynamic": setup.dynamic}
    try:
        with threads(setup), np.errstate(all="ignore"):
            if setup.gradient:
                return gradient_fault(program, options)
            compiled = td.jit(program.function(), **options)
            found = value_fault(program, compiled)
            if found is None and setup.dynamic:
                rng = random.Random(program.seed)
                sizes = tuple(rng.choice([0, 2, n, n + 1, n + 5]) for n in program.sizes)
                found = resized_fault(replace(program, sizes=sizes), compiled)
            return found
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def resized_fault(program, compiled):
    try:
        found = value_fault(program, compiled)
    except td.ShapeError:
        if any(statement.body for statement in program.statements):
            return None  # Shapes are checked even in code that NumPy did not reach.
        raise
    return found and f"{found} (in a second call, at sizes {program.sizes})"


def kind_of(found):
    """What two reports of one fault have in common."""
    words = re.findall("[A-Za-z]+", found or "")
    return words[: 2 if words[:1] == ["wrong"] else 5]


def _fewer(statements):
    """Each way to drop a statement, or to put a block's body in its place."""
    for k in reversed(range(len(statements))):
        before, statement, after = statements[:k], statements[k], statements[k + 1 :]
        if not re.match(r"t\d+ [+-]=", statement.text):  # A `while` must still end.
            yield before + after
        if statement.body:
            yield before + statement.body + after
        for body in _fewer(statement.body):
            yield (*before, replace(statement, body=body), *after)
        name, _, value = statement.text.partition(" = ")
        for operand in re.findall(r"\b(?:[a-d]|[vcwy]\d+)\b", value) * name.isidentifier():
            if operand != value:
                yield (*before, replace(statement, text=f"{name} = {operand}"), *after)


def _smaller(program):
    names = re.findall(r"^    ([vcwy]\d+) = ", program.source, re.MULTILINE)
    earlier = [name for name in names if name not in program.results]
    if len(program.results) > 1:
        yield from (replace(program, results=(name,)) for name in (*earlier, *program.results))
    yield from (replace(program, statements=fewer) for fewer in _fewer(program.statements))
    for k, n in enumerate(program.sizes):
        for size in (size for size in (2, n // 2, n - 1) if 1 < size < n):
            yield replace(program, sizes=(*program.sizes[:k], size, *program.sizes[k + 1 :]))


def _runs(program):
    try:
        return quietly(program.function(), *program.arguments()) is not None
    except SyntaxError:
        return False


def shrink(program, check):
    """The smallest program found for which `check` reports the same kind of fault."""
    kind = kind_of(check(program))

    def still_fails(candidate):
        return _runs(candidate) and kind_of(check(candidate)) == kind

    while (smaller := next(filter(still_fails, _smaller(program)), None)) is not None:
        program = smaller
    return program
