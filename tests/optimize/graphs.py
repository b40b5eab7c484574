"""Tracing a function to its graph, and looking at what the optimiser makes of it."""

import functools
import inspect

import numpy as np
import optree
from support import assert_same

import treadle as td
from treadle.graph.interpret import interpret
from treadle.graph.rewrite import expand_composites
from treadle.graph.rounding import Rounding
from treadle.graph.verify import verify
from treadle.optimize.rules import BUILT_IN
from treadle.optimize.search import find_best


def traced(function, *args, shapes=None, **options):
    """The graph, and a function from arguments to its inputs."""
    if shapes is not None:
        options["shapes"] = dict(zip(inspect.signature(function).parameters, shapes))

    @functools.wraps(function)
    def copied(*args):  # A view that is returned would leave no node.
        return optree.tree_map(lambda x: x.copy(), function(*args))

    compiled = td.jit(copied, backend="reference", optimize=False, freeze=True, **options)
    program, _ = compiled._program_for(*args)

    def bind(given):
        return program.bind(program.gather(copied, given, None) if program.gather else given)

    return expand_composites(program.traced.graph), bind


def optimised(
    function, *args, rules=BUILT_IN, rounding=Rounding.DEFAULT, tolerance=1e-10, **options
):
    """The best graph and the report, once it has been seen to give the same results."""
    graph, bind = traced(function, *args, **options)
    best, report = find_best(graph, rules, rounding)
    verify(graph), verify(best)
    assert report.cost_after <= report.cost_before
    assert (best is graph) == (report.cost_after == report.cost_before)
    with np.errstate(all="ignore"):
        assert_same(interpret(best, bind(args)), interpret(graph, bind(args)), tolerance)
    return best, report


def nodes(graph, name):
    return [node for node in graph.walk() if node.op.name == name]


def product_shapes(graph):
    """(m, k, n) for each product, in order, but those that run only after an overflow."""
    spare = {x for guard in nodes(graph, "if_in_range") for x in guard.blocks[0].nodes}
    products = [x for x in nodes(graph, "matmul") if x not in spare]
    return [(*x.inputs[0].shape[-2:], x.output.shape[-1]) for x in products]
