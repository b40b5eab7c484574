"""Equality saturation over a whole graph: each block alone, the innermost first."""

from __future__ import annotations

import time
from collections.abc import Sequence

from treadle.graph import ops
from treadle.graph.ir import Block, Node, Value, map_param, values_in
from treadle.graph.rewrite import Rewriter
from treadle.graph.rounding import Rounding
from treadle.optimize.cost import Estimates
from treadle.optimize.extract import Extraction
from treadle.optimize.patterns import Rule
from treadle.optimize.region import Region, overwritten
from treadle.optimize.saturate import Limits, Report, Runner

_USUAL_LIMITS = Limits()


def find_best(
    graph: Block,
    rules: Sequence[Rule],
    rounding: Rounding = Rounding.DEFAULT,
    limits: Limits = _USUAL_LIMITS,
) -> tuple[Block, Report]:
    """The cheapest graph found, which is `graph` itself unless another one beats it."""
    start = time.perf_counter()
    runner = Runner(rules, rounding, limits)
    draft = _Optimiser(runner, graph).block(graph, None, 1)
    best = graph if draft is graph else _Copier().graph(draft)
    runner.report.total_time = time.perf_counter() - start
    return best, runner.report


class _Copier(Rewriter):
    def node(self, node: Node) -> Sequence[Value]:
        """An operand may have become a broadcast, which would swallow an index and its check."""
        outputs = super().node(node)
        if node.op is ops.VIEW and (indices := values_in(node.params["window"].starts)):
            window, kept = self.params(node)["window"], ops.unview(outputs[0])[1].starts
            checked = {x for x in map(self, indices) if x.node and x.node.effect}
            if not checked.issubset(values_in(kept)):
                return [ops.view(ops.copy(self(node.inputs[0])), window)]
        return outputs


class _Optimiser:
    def __init__(self, runner: Runner, graph: Block) -> None:
        self.runner, self.volatile, self.estimates = runner, overwritten(graph), Estimates()

    def block(self, block: Block, loop: Node | None, runs: float) -> Block:
        """A better draft of a block that is run `runs` times, or the block itself."""
        nodes = [self.node(node, runs) if node.blocks else node for node in block.nodes]
        if nodes != block.nodes:
            block = Block(block.inputs, nodes, block.results)
        region, report = Region(block, self.volatile, self.estimates, loop), self.runner.report
        changed = self.runner.saturate(region)
        before = after = sum(map(region.cycles, block.nodes))
        if changed:
            extraction = Extraction(region)
            chosen = extraction.chosen()
            cost = sum(map(region.cost, chosen))
            cost += sum(region.cycles(node) for node in block.nodes if node in region.fixed)
            if cost < before * (1 - 1e-12) and (draft := extraction.block()) is not None:
                block, after = draft, cost
                report.count(report.chosen, (member.rule for member in chosen if member.rule))
        report.cost_before += runs * before
        report.cost_after += runs * after
        return block

    def node(self, node: Node, runs: float) -> Node:
        loop = node if node.op is ops.LOOP else None
        runs *= max(self.estimates.trips(node), 1) if loop else 1 / len(node.blocks)
        drafts = {block: self.block(block, loop, runs) for block in node.blocks}
        if all(draft is block for block, draft in drafts.items()):
            return node
        params = {k: map_param(x, lambda n: n, drafts.__getitem__) for k, x in node.params.items()}
        return Node(node.op, node.inputs, params, node.outputs, node.source)
