"""One block as an e-graph: which of its nodes may be rewritten, and which equalities are safe.

The other nodes are fixed. They keep their order, what they read is a root, and what they give is
a leaf. So is everything from outside the block, which keeps work from moving into a loop.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from treadle.graph import ops
from treadle.graph.dtypes import INT64
from treadle.graph.ir import Block, Node, Value, values_in
from treadle.optimize import cost
from treadle.optimize.egraph import EGraph, ENode, Facts, Stage
from treadle.optimize.patterns import ELEMENTWISE

REWRITABLE = {*ELEMENTWISE, ops.VIEW, ops.RESHAPE, ops.CONCAT, ops.REDUCE, ops.MATMUL}
BUILDABLE = {*REWRITABLE, ops.SIZE, ops.IOTA}  # What a rule may make.
_BATCHED_STEPS = 32


def overwritten(graph: Block) -> set[Value]:
    """The arrays that the scheduler may update in place, and the views of them."""
    found: set[Value] = set()
    for node in graph.walk():
        if node.op in (ops.UPDATE, ops.SCATTER, ops.LOOP):
            targets = node.inputs if node.op is ops.LOOP else node.inputs[:1]
            found.update(x for x in targets if x.data is None and ops.splat(x) is None)
    for node in graph.walk() if found else ():
        if node.op in (ops.VIEW, ops.RESHAPE) and node.output.shape and node.inputs[0] in found:
            found.add(node.output)
    return found


class Region(EGraph):
    """`loop` is given if the block is its body."""

    def __init__(
        self, block: Block, volatile: set[Value], estimates: cost.Estimates, loop: Node | None
    ) -> None:
        super().__init__()
        self.block, self.volatile, self.estimates = block, volatile, estimates
        self.trips = max(estimates.trips(loop), 1) if loop else 1
        self.counted = not loop or (loop.params["count"] == self.trips and not loop.params["exits"])
        self.fixed: set[Node] = set()
        self.roots: list[Value] = list(block.results)
        self.readers: defaultdict[Value, list[Node]] = defaultdict(list)  # In the program as given.
        self.found: Counter[str] = Counter()  # Idioms, for the report.
        self.partial: dict[Value, frozenset[int]] | None = None  # See `rules.slices`.
        self.at_risk: set[Value] = set()  # What guarded rules made, and other rules from that.
        self._bits: dict[Value, int] = {}
        self._costs: dict[ENode, float] = {}
        for k, x in enumerate(block.inputs if loop else ()):
            self.add(x, None, Facts(Stage.CARRIED if k else Stage.STEPWISE))
        for position, node in enumerate(block.nodes):
            self._load(node, position)
        self._enter_leaves(block.results)
        self._rooted = set(self.roots)

    def _load(self, node: Node, position: int) -> None:
        reads = [x for x in node.reads() if x not in node.outputs]
        self._enter_leaves(reads)
        for x in reads:
            self.readers[x].append(node)
        facts = self._facts(node, reads)
        # An int64 scalar may be named by sizes, so it must keep its identity. A read of an array
        # that is later overwritten must keep its place, or the whole array would be copied.
        free = node.op in REWRITABLE and (node.output.shape or node.output.dtype != INT64)
        if free and self.volatile.isdisjoint(node.inputs):
            self.add(node.output, node, facts)
            return
        self.fixed.add(node)
        self.roots += reads
        for x in node.outputs:
            self.add(x, None, Facts(max(facts.stage, Stage.INVARIANT), position, 0, facts.depth))

    def _enter_leaves(self, values: Iterable[Value]) -> None:
        for x in values:
            if x not in self:
                self.add(x, None, Facts(Stage.CONSTANT if cost.is_constant(x) else Stage.INVARIANT))

    def _facts(self, node: Node, reads: Sequence[Value]) -> Facts:
        stage, ready, checks, depth = Facts(Stage.CONSTANT)
        constant = node.op is ops.VIEW and cost.is_constant(node.output)  # To any size.
        for x in reads:
            facts = self.find(x).facts
            stage, ready = max(stage, facts.stage), max(ready, facts.ready)
            checks, depth = checks | facts.checks, max(depth, facts.depth)
        for x in values_in(node.params["window"].starts) if node.op is ops.VIEW else ():
            if x.node is not None:
                checks |= self._bits.setdefault(x, 1 << len(self._bits))
        stage = Stage.CONSTANT if constant else stage
        return Facts(stage, ready, checks, depth + (node.op is ops.MATMUL))

    def enter(self, value: Value, built: set[Node], rule: str, at_risk: bool) -> bool:
        """Add a value that a rule made from the nodes in `built`. False if it is not allowed."""
        nodes: dict[Node, None] = {}
        stack = [value]
        while stack:
            x = stack.pop()
            if x not in self and x.node is not None and x.node in built and x.node not in nodes:
                nodes[x.node] = None
                stack += x.node.reads()
        for node in nodes:
            allowed = node.op in BUILDABLE
            symbols = (x for x in node.reads() if x not in node.inputs)
            if not allowed or any(x.node in built for x in symbols):
                return False
            if not self.volatile.isdisjoint(node.inputs):
                return False
        for node in sorted(nodes, key=lambda node: node.output.key):
            self._enter_leaves(node.reads())
            self.add(node.output, node, self._facts(node, node.reads()), rule)
            if at_risk:
                self.at_risk.add(node.output)
        self._enter_leaves([value])
        return True

    def can_guard(self, value: Value) -> bool:
        """Whether extraction would know to guard every form of what a guarded rule made."""
        if value.data is not None:
            return bool(np.isfinite(value.data).all())
        return all(member.value in self.at_risk for member in self.find(value).members)

    def may_replace(self, old: Value, new: Value) -> bool:
        """Whether `new` can be had as early as `old`, and still fails on the same bad index."""
        before, after = self.find(old).facts, self.find(new).facts
        late = after.ready > before.ready or (new in self.volatile and not self.same(old, new))
        return not late and not before.checks & ~after.checks

    def stage(self, value: Value) -> Stage:
        if value in self:
            return self.find(value).facts.stage
        if cost.is_constant(value):
            return Stage.CONSTANT
        node = value.made_by(ops.VIEW)
        return max(map(self.stage, node.reads())) if node else Stage.INVARIANT

    def sole_reader(self, value: Value) -> Node | None:
        """The node that reads a value in the program as given, if nothing else needs the value."""
        readers = self.readers.get(value, [])
        return readers[0] if len(readers) == 1 and value not in self._rooted else None

    def is_original(self, value: Value) -> bool:
        """Whether the program as given uses a value, and no rule made it."""
        return value in self._rooted or value in self.readers

    def is_shared(self, value: Value) -> bool:
        return value in self._rooted or len(self.readers.get(value, ())) > 1

    def share(self, stage: Stage) -> float:
        """How much of some work each run of the block pays for: invariants are hoisted."""
        return 1 / self.trips if stage <= Stage.INVARIANT else 1

    def cycles(self, node: Node) -> float:
        if not node.outputs:
            return 0
        stage, batched = self.stage(node.outputs[0]), 1
        if stage == Stage.STEPWISE and node.op is ops.MATMUL:
            steps = min(self.trips, _BATCHED_STEPS)
            batched = steps if self.stage(node.inputs[1]) <= Stage.INVARIANT else 1
        return cost.cycles(node, self.estimates, batched) * self.share(stage)

    def cost(self, member: ENode) -> float:
        if member not in self._costs:
            self._costs[member] = self.cycles(member.node) if member.node else 0
            if member.value in self.at_risk and member.value.made_by(ops.MATMUL):
                share = self.share(self.stage(member.value))
                self._costs[member] += cost.guard_cycles(member.value, self.estimates) * share
        return self._costs[member]
