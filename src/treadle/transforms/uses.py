"""Finding, in each run, whether an input had any part in the results.

PyTorch gives no gradient to a parameter of a branch that was skipped. Zeros would not do: an
optimiser decays such a parameter, and moves it on by its momentum.
"""

from __future__ import annotations

import functools
from collections.abc import Container, Iterable, Sequence

from treadle.graph import ops
from treadle.graph.build import building
from treadle.graph.ir import Block, Node, Value
from treadle.graph.rewrite import Rewriter
from treadle.transforms import flow
from treadle.transforms.editing import extended

_NO, _YES = ops.constant(False), ops.constant(True)
_Flags = dict[Value, Value]  # For each value, a bool that says whether it was used.


def with_uses(graph: Block, wrt: Sequence[int]) -> tuple[Block, dict[int, int]]:
    """The graph with flags as more results, and the position of each doubtful input's flag."""
    sure = set(graph.results)
    for node in reversed(graph.nodes):
        if not sure.isdisjoint(node.outputs):
            sure.update(node.inputs if node.op in (ops.LOOP, ops.COND) else node.reads())
    if not (doubtful := [k for k in wrt if graph.inputs[k] not in sure]):
        return graph, {}
    graph = Rewriter().graph(graph)
    active = flow.connected_values(graph, [graph.inputs[k] for k in doubtful], graph.results)
    graph, flags = _flagged(graph, active)
    found = {k: flags.get(graph.inputs[k], _YES) for k in doubtful}
    added = list(dict.fromkeys(flag for flag in found.values() if flag is not _YES))
    places = {k: len(graph.results) + added.index(x) for k, x in found.items() if x is not _YES}
    return Block(graph.inputs, graph.nodes, graph.results + added), places


def _any(flags: Iterable[Value]) -> Value:
    return functools.reduce(ops.bit_or, flags, _NO)


def _flagged(block: Block, active: Container[Value]) -> tuple[Block, _Flags]:
    """The block with more nodes at its end, which say what its results were made from."""
    nodes, flags = list(block.nodes), {x: _YES for x in block.results if x in active}
    with building(alone=True) as ending:
        for k, node in reversed(list(enumerate(nodes))):
            if (needed := _any(flags.get(x, _NO) for x in node.outputs)) is _NO:
                continue
            read = dict.fromkeys(node.reads(), _YES)
            if node.op in (ops.LOOP, ops.COND):
                nodes[k], inner = (_loop if node.op is ops.LOOP else _cond)(node, active)
                read = inner | dict.fromkeys(node.inputs, _YES)
            for x in filter(active.__contains__, read):
                flags[x] = ops.bit_or(flags.get(x, _NO), ops.bit_and(needed, read[x]))
    return Block(block.inputs, nodes + ending.nodes, block.results), flags


def _cond(node: Node, active: Container[Value]) -> tuple[Node, _Flags]:
    branches, flags = zip(*(_flagged(branch, active) for branch in node.blocks))
    rows = {x: tuple(each.get(x, _NO) for each in flags) for x in node.reads() if x in active}
    added = list(dict.fromkeys(row for row in rows.values() if set(row) != {_YES}))
    for k, branch in enumerate(branches):
        branch.results = branch.results + [row[k] for row in added]
    new = extended(node, node.inputs, branches=branches)
    given = dict(zip(added, new.outputs[len(node.outputs) :]))
    return new, {x: given.get(row, _YES) for x, row in rows.items()}


def _loop(node: Node, active: Container[Value]) -> tuple[Node, _Flags]:
    """A flag that varies is stacked, since a carry would tie the trips together."""
    body, flags = _flagged(node.blocks[0], active)
    flags = {x: flags.get(x, _NO) for x in node.blocks[0].captures() if x in active}
    added, count = list(dict.fromkeys(x for x in flags.values() if x.node)), len(body.results)
    body.results = body.results + added
    new = extended(node, node.inputs, [*range(count), len(body.results)], body=body)
    trips = ops.loop_outputs(new)[2] or ops.size_value(new.params["count"])
    given = {flag: ops.reduce(ys, "bit_or", [0]) for flag, ys in zip(added, new.outputs[count:])}
    given |= {_YES: ops.lt(0, trips), _NO: _NO}
    return new, {x: given[flag] for x, flag in flags.items()}
