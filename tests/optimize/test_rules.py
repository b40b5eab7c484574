"""Every equality that a rule claims is evaluated, whether or not extraction would choose it."""

import itertools

import numpy as np
import pytest
from optimize.graphs import traced
from optimize.rule_cases import CASES

from treadle.graph.interpret import Interpreter
from treadle.graph.rounding import Rounding
from treadle.optimize.cost import Estimates
from treadle.optimize.region import Region
from treadle.optimize.rules import BUILT_IN
from treadle.optimize.saturate import Limits, Runner
from treadle.runtime.signature import MISMATCH

RULES = {rule.name: rule for rule in BUILT_IN}
SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0]

# These change the order of sums, which decides whether infinities meet and make a NaN.
REORDERING = {
    "regroup-products",
    "reuse-right-product",
    "reuse-left-product",
    "factor-products",
    "factor-vectors",
    "sum-before-product",
}


def arguments(shapes, sizes, rng, dtype, special):
    arrays = []
    for shape in shapes:
        x = rng.standard_normal([int(n) if n.isdigit() else sizes[n] for n in shape.split()])
        if np.dtype(dtype).kind == "i":
            x = x * 2**29
        elif special:
            x = np.where(rng.random(x.shape) < special[0], rng.choice(special[1], x.shape), x)
        arrays.append(x.astype(dtype))
    return arrays


class Lazy(Interpreter):
    def value(self, value):
        if value.data is None and value not in self.values:
            self.bind(value.node.outputs, self.node(value.node))
        return super().value(value)


def compare(got, want, exact, reordering):
    if exact or want.dtype.kind != "f":
        np.testing.assert_array_equal(got, want, strict=True)
    else:
        if reordering:
            got, want = (np.where(np.isfinite(x), x, np.nan) for x in (got, want))
        np.testing.assert_allclose(got, want, rtol=1e-9, atol=1e-9, strict=True)
    zeros = (want == 0) & (got == 0)
    np.testing.assert_array_equal(np.signbit(got[zeros]), np.signbit(want[zeros]))


@pytest.mark.parametrize("exact", [False, True], ids=["all", "exact"])
@pytest.mark.parametrize(("name", "function", "shapes"), CASES, ids=[case[0] for case in CASES])
def test_every_member_of_a_class_has_the_same_value(name, function, shapes, exact):
    rng = np.random.default_rng(0)
    dtype = np.int32 if name == "factor-integers" else np.float64
    letters = sorted({n for shape in shapes for n in shape.split() if not n.isdigit()})
    example = arguments(shapes, dict(zip(letters, (5, 6, 7, 8))), rng, dtype, None)
    graph, bind = traced(function, *example, shapes=shapes)
    runner = Runner(BUILT_IN, Rounding.EXACT if exact else Rounding.FAST, Limits())
    region = Region(graph, set(), Estimates(), None)
    runner.saturate(region)
    assert runner.report.stop_reason == "saturated"
    assert (name in runner.report.applied) == (RULES[name].exact or not exact)
    reordering = not REORDERING.isdisjoint(runner.report.applied)
    classes = {region.find(x): None for node in graph.nodes for x in node.outputs}
    classes |= {region.find(members[0].value): None for members in region.reachable(graph.results)}
    mixes = [None, (0.03, SPECIAL), (0.5, SPECIAL), (1, [0.0, -0.0]), (1, [-0.0]), (0.7, [-np.inf])]
    compared = 0
    for sizes, special in itertools.product(itertools.product((0, 3), repeat=len(letters)), mixes):
        inputs = bind(arguments(shapes, dict(zip(letters, sizes)), rng, dtype, special))
        if inputs is MISMATCH:
            continue
        run = Lazy()
        with np.errstate(all="ignore"):
            run.block(graph, inputs)
            for eclass in classes:
                first, *others = (np.asarray(run.value(x.value)) for x in eclass.members)
                for other in others:
                    compare(other, first, exact, reordering)
                    compared += 1
    assert compared or not runner.report.applied


def test_every_rule_has_a_case():
    assert {case[0] for case in CASES} == set(RULES)
