"""Every function of the library against NumPy: see `numpy_cases` for the table.

Each case is compiled to native code once, with symbolic sizes, and run on empty, single, strided
and special operands. The other dtypes go through the reference back end, unless the environment
has TREADLE_TEST_ALL=1, which compiles them too.
"""

import ast
import functools
import os
import re

import numpy as np
import pytest
from library.numpy_cases import TABLE
from library.numpy_operands import BFLOAT16, DTYPES, assert_matches, make, outcome, scattered

import treadle as td
from treadle.graph.dtypes import kind
from treadle.tracing import trees
from treadle.tracing.dispatch import FUNCTIONS

EVERYTHING = os.environ.get("TREADLE_TEST_ALL") == "1"
CHEAPLY = {} if EVERYTHING else {"backend": "reference", "optimize": False}
SOME_DTYPES = [*map(np.dtype, ["?", "i1", "u1", "f2", "f4", "c8"]), BFLOAT16]
FLAGS = {"exact", "finite", "fixed", "filled", "builtin", "rough", "dense", "raises"}
SIZES = [(3, 5), (1, 1), (0, 4), (4, 0), (2, 1), (6, 3), (9, 18)]
METHODS = [
    "linear", "lower", "higher", "nearest", "midpoint", "inverted_cdf", "averaged_inverted_cdf",
    "closest_observation", "interpolated_inverted_cdf", "hazen", "weibull", "median_unbiased",
    "normal_unbiased",
]  # fmt: skip


class Traced:
    """NumPy, with the traced version of each function: an expression has no source to convert."""

    def __init__(self, module=np):
        self.module = module

    def __getattr__(self, name):
        found = getattr(self.module, name)
        if name in ("lib", "stride_tricks"):
            return Traced(found)
        if name in ("r_", "c_", "mgrid", "ogrid"):
            return getattr(td, name)
        if name == "vectorize":
            return lambda *args, **kwargs: functools.partial(
                FUNCTIONS[found], found(*args, **kwargs)
            )
        return FUNCTIONS.get(found, found)


def changed(array, change):
    array = array.copy()
    change(array)
    return array


class Case:
    def __init__(self, line):
        self.text, _, flags = (part.strip() for part in line.partition("#"))
        self.flags = set(flags.split())
        (self.kinds,) = self.flags - FLAGS or {"biufc"}
        self.body = f"({self.text.replace(';', ',')},)"
        used = {node.id for node in ast.walk(ast.parse(self.body)) if isinstance(node, ast.Name)}
        self.names = sorted(used & make(np.dtype(bool), 0, 0).keys())

    def function(self, namespace, dtype):
        scope = {"np": namespace, "d": dtype, "changed": changed, "METHODS": METHODS}
        return eval(f"lambda {', '.join(self.names)}: {self.body}", scope)

    def check(self, compiled, dtype, sizes, special=False, layout=np.copy):
        def operands():
            made = make(dtype, *sizes, special)
            return [layout(made[x]) if np.ndim(made[x]) else made[x] for x in self.names]

        want = outcome(self.function(np, dtype), operands())
        usual = dtype.itemsize == (1 if self.kinds == "u" else 8) and dtype.kind != "c"
        if usual and (sizes, special) == (SIZES[0], False):  # The case itself must be sound.
            assert isinstance(want, Exception) == ("raises" in self.flags), want
        precision = dtype if kind(dtype) in "fc" else np.float64
        assert_matches(outcome(compiled, operands()), want, "exact" in self.flags, precision)


CASES = [Case(line) for group in TABLE for line in group.strip().splitlines()]


def native_checks(case):
    dtype = np.dtype(next(f"{k}{n}" for k, n in zip("ficu", (8, 8, 16, 1)) if k in case.kinds))
    compiled = td.jit(case.function(Traced(), dtype), dynamic=True)
    check = functools.partial(case.check, compiled, dtype)
    for sizes in SIZES[:3] if "fixed" in case.flags else SIZES:
        if 0 not in sizes or "filled" not in case.flags:
            yield sizes, functools.partial(check, sizes)
    if "dense" not in case.flags:
        yield "strided", functools.partial(check, SIZES[0], layout=scattered)
    if "finite" not in case.flags:
        for sizes in SIZES[:1] if "fixed" in case.flags else SIZES[-3:]:
            yield f"special {sizes}", functools.partial(check, sizes, special=True)

    def compiled_once():
        assert "fixed" in case.flags or compiled.compile_count == 1, "a size was specialised"

    yield "compiles", compiled_once


def dtype_checks(case):
    for dtype in DTYPES if EVERYTHING else SOME_DTYPES:
        if kind(dtype) in case.kinds and not (dtype == BFLOAT16 and "builtin" in case.flags):
            compiled = td.jit(case.function(Traced(), dtype), **CHEAPLY)
            yield dtype.name, functools.partial(case.check, compiled, dtype, SIZES[0])
            if kind(dtype) in "fc" and "finite" not in case.flags:
                special = functools.partial(case.check, compiled, dtype, SIZES[0], special=True)
                yield f"special {dtype.name}", special


def transformed_checks(case):
    """The case in a loop, under `vmap` and under `grad`, against NumPy's finite differences."""
    varied = [name for name in case.names if name in "xytquvws"]
    if "f" not in case.kinds or not varied or case.flags & {"rough", "raises"}:
        return
    dtype, rng = np.dtype(float), np.random.default_rng(0)
    given = make(dtype, *SIZES[0])
    rows, direction = ([rng.normal(size=(2, *given[x].shape)) for x in varied] for _ in range(2))

    def loss(namespace, arrays):
        operands = given | dict(zip(varied, arrays))
        results = case.function(namespace, dtype)(*(operands[x] for x in case.names))
        parts = [namespace.ravel(x) for x in trees.flatten(results)[0]]
        return sum(namespace.nansum(namespace.cos(x.real + x.imag + 1.0)) for x in parts)

    def plain(step):
        moved = [x + step * d for x, d in zip(rows, direction)]
        return np.array([outcome(loss, (np, [x[k] for x in moved])) for k in range(2)], float)

    def check():
        traced = functools.partial(loss, Traced())
        both = td.jit(
            lambda rows: (td.map(traced, rows), td.vmap(td.value_and_grad(traced))(rows)), **CHEAPLY
        )
        looped, (batched, gradients) = both(rows)
        np.testing.assert_allclose([looped, batched], [plain(0)] * 2, 1e-6)
        slopes = sum((g * d).reshape(2, -1).sum(1) for g, d in zip(gradients, direction))
        step = 1e-3 if "complex64" in case.text else 1e-7
        np.testing.assert_allclose(slopes, (plain(step) - plain(-step)) / (2 * step), 1e-3, 1e-3)

    yield "transformations", check


def order_checks(case):
    """What is known of a result's order in memory, which decides if `ravel` copies, is true."""
    dtype = np.dtype(next(f"{k}{n}" for k, n in zip("ficu", (8, 8, 16, 1)) if k in case.kinds))

    def check(order):
        made = make(dtype, *SIZES[0])
        operands = [
            np.array(made[x], order=order) if np.ndim(made[x]) else made[x] for x in case.names
        ]
        want = outcome(case.function(np, dtype), operands)

        def compare(*traced):
            got = case.function(Traced(), dtype)(*traced)
            for ours, theirs in zip(trees.flatten(got)[0], trees.flatten(want)[0]):
                if hasattr(ours, "lies_in") and sum(n > 1 for n in np.shape(theirs)) > 1:
                    assert theirs.flags.c_contiguous or not ours.lies_in("C")
                    assert theirs.flags.f_contiguous or not ours.lies_in("F")

        if not isinstance(want, Exception):
            td.jit(compare, **CHEAPLY)(*operands)

    if set(case.names) & set("xytqb") and "dense" not in case.flags:
        yield from ((f"order {order}", functools.partial(check, order)) for order in "CF")


@pytest.mark.parametrize("checks", [native_checks, dtype_checks, transformed_checks, order_checks])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.text[:40])
def test_case(case, checks):
    for label, check in checks(case):
        try:
            check()
        except Exception as error:
            error.add_note(f"with {label}: {case.text}")
            raise


def test_the_table_has_every_function():
    text = " ".join(case.text for case in CASES)
    tested = {getattr(np, name) for name in re.findall(r"np\.(\w+)", text)}
    ours = [name for name in np.__all__ if callable(f := getattr(np, name)) and f in FUNCTIONS]
    # The elementwise ufuncs have a test of their own.
    plain = [name for name in ours if getattr(getattr(np, name), "signature", 1) is not None]
    assert [name for name in plain if getattr(np, name) not in tested] == []
