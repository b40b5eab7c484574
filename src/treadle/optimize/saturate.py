"""Running rules over a region until nothing is new or a limit is reached, and the report on it.

Limits count nodes and rounds, never time, so a program is always optimised the same way.
"""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from treadle.graph import ops
from treadle.graph.build import at_source, building
from treadle.graph.dtypes import is_inexact, real_of
from treadle.graph.ir import Block, Node, Primitive, Value
from treadle.graph.rounding import Rounding
from treadle.optimize.egraph import EClass, ENode
from treadle.optimize.patterns import Bound, Rule, matches
from treadle.optimize.region import Region

_STOP_REASONS = ("saturated", "iteration_limit", "node_limit")


class Limits(NamedTuple):
    nodes: int = 2000  # New e-nodes in a region, which may also always double.
    rounds: int = 64
    applications: int = 128  # Of one rule in one round, before it has to sit some rounds out.


class Round(NamedTuple):
    nodes: int
    classes: int


@dataclass
class Report:
    """What the e-graph did, over all the regions of a program. Costs are estimated cycles."""

    stop_reason: str = "saturated"
    iterations: int = 0  # Rounds in the region that needed most.
    nodes: int = 0  # At the end, without what was subsumed and what only that needed.
    classes: int = 0
    rebuilds: int = 0
    search_time: float = 0.0
    apply_time: float = 0.0
    rebuild_time: float = 0.0
    total_time: float = 0.0  # With loading, extraction and the copy of the graph.
    applied: dict[str, int] = field(default_factory=dict)  # Equalities found, by rule.
    chosen: dict[str, int] = field(default_factory=dict)  # Nodes of the result, by rule.
    found: dict[str, int] = field(default_factory=dict)  # Idioms, by name.
    cost_before: float = 0.0
    cost_after: float = 0.0
    regions: int = 0
    growth: list[Round] = field(default_factory=list)  # At the start, and after each round.

    def count(self, table: dict[str, int], names: Iterable[str]) -> None:
        for name in names:
            table[name] = table.get(name, 0) + 1

    def add_region(self, region: Region, growth: list[Round], stop_reason: str) -> None:
        self.regions += 1
        self.stop_reason = max(self.stop_reason, stop_reason, key=_STOP_REASONS.index)
        self.iterations = max(self.iterations, len(growth) - 1)
        self.count(self.found, region.found.elements())
        for members in region.reachable(region.roots):
            self.nodes += len(members)
            self.classes += 1
        ours = self.growth or [Round(0, 0)]
        length = max(len(ours), len(growth))
        padded = (rounds + rounds[-1:] * (length - len(rounds)) for rounds in (ours, growth))
        self.growth = [Round(a[0] + b[0], a[1] + b[1]) for a, b in zip(*padded)]


class Runner:
    """Saturates one region after another."""

    def __init__(self, rules: Sequence[Rule], rounding: Rounding, limits: Limits) -> None:
        self.rounding, self.limits, self.report = rounding, limits, Report()
        self.late = [rule for rule in rules if rule.late]
        self.depth = max((rule.pattern.depth for rule in rules), default=1)
        self.rules: defaultdict[Primitive, list[Rule]] = defaultdict(list)
        for rule in rules:
            for op in rule.pattern.ops:
                self.rules[op].append(rule)

    def saturate(self, region: Region) -> bool:
        """Returns whether any equality was found."""
        with building(alone=True) as scratch:
            search = _Search(self, region, scratch)
            stop_reason = search.run()
        self.report.add_region(region, search.growth, stop_reason)
        return search.changed

    def allows(self, rule: Rule, x: Value) -> bool:
        """Integers have no rounding. Half precision has so little range that order matters."""
        if rule.exact or not is_inexact(x.dtype):
            return True
        needed = Rounding.FAST if rule.fast else Rounding.DEFAULT
        return self.rounding >= needed and real_of(x.dtype).itemsize >= 4


class _Search:
    def __init__(self, runner: Runner, region: Region, scratch: Block) -> None:
        self.runner, self.region, self.scratch = runner, region, scratch
        self.built: set[Node] = set()
        self.seen: set[Any] = set()
        self.waiting: defaultdict[Rule, list[tuple[ENode, Bound]]] = defaultdict(list)
        self.bans: Counter[Rule] = Counter()
        self.banned_until = Counter(dict.fromkeys(runner.late, runner.limits.rounds))
        self.ceiling = region.added + max(runner.limits.nodes, region.added)
        self.growth = [Round(region.node_count, region.class_count)]
        self.changed = False

    def run(self) -> str:
        region, report = self.region, self.runner.report
        touched: list[EClass] = []
        for number in range(self.runner.limits.rounds):
            start = time.perf_counter()
            self.search(touched)
            searched = time.perf_counter()
            self.apply(number)
            applied = time.perf_counter()
            touched = region.rebuild()
            report.rebuilds += 1
            report.search_time += searched - start
            report.apply_time += applied - searched
            report.rebuild_time += time.perf_counter() - applied
            self.growth.append(Round(region.node_count, region.class_count))
            if region.added >= self.ceiling:
                return "node_limit"
            if not touched and not region.fresh:
                if not any(self.waiting.values()):
                    return "saturated"
                self.banned_until.clear()  # Nothing else is left to do.
        return "iteration_limit"

    def search(self, touched: list[EClass]) -> None:
        """Only a new e-node, or one just above a class that changed, can have a new match."""
        region = self.region
        roots, region.fresh = dict.fromkeys(region.fresh), []
        for _ in range(self.runner.depth - 1):
            above = [user for eclass in touched for user in eclass.users]
            roots.update(dict.fromkeys(above))
            touched = list(dict.fromkeys(region.find(user.value) for user in above))
        for root in roots:
            assert root.node is not None
            for rule in self.runner.rules.get(root.node.op, ()):
                for bound in matches(region, rule.pattern, root, {}):
                    key = (rule, root, *bound.values())
                    if key not in self.seen and self.runner.allows(rule, root.value):
                        self.seen.add(key)
                        self.waiting[rule].append((root, bound))

    def apply(self, number: int) -> None:
        for rule in sorted(self.waiting, key=lambda rule: not rule.simplifies):
            if self.banned_until[rule] > number:
                continue
            allowance = self.runner.limits.applications << self.bans[rule]
            waiting = self.waiting[rule]
            while waiting and self.region.added < self.ceiling:
                if allowance <= 0 and not rule.simplifies:
                    self.bans[rule] += 1
                    self.banned_until[rule] = number + 1 + self.bans[rule]
                    break
                allowance -= self.rewrite(rule, *waiting.pop())

    def rewrite(self, rule: Rule, root: ENode, bound: Bound) -> int:
        """Returns how many equalities were new."""
        region, count = self.region, 0
        if root.subsumed or root.node is None:
            return 0
        # What a view is moved into still does the work of its own line.
        under = next(iter(bound.values())).node if root.node.op is ops.VIEW and bound else None
        with at_source((under or root.node).source):
            outcome = rule.build(region, root.value, **bound)
        if outcome is None:
            return 0
        self.built.update(self.scratch.nodes)
        self.scratch.nodes.clear()
        guarded = rule.guarded and is_inexact(root.value.dtype)
        guarded = guarded and self.runner.rounding is not Rounding.FAST
        at_risk = guarded or not region.at_risk.isdisjoint([root.value, *bound.values()])
        for old, new in [(root.value, outcome)] if isinstance(outcome, Value) else outcome:
            if not region.enter(new, self.built, rule.name, at_risk):
                continue
            if not region.may_replace(old, new) or (guarded and not region.can_guard(new)):
                continue
            count += region.union(old, new)
            if rule.simplifies and region.stands_in_for(new, root):
                region.subsume(root)
        self.changed |= count > 0
        self.runner.report.count(self.runner.report.applied, [rule.name] * count)
        return count
