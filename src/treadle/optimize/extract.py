"""Choosing one e-node for each class, and writing the choice back as a block.

The search starts from the program as given and makes only moves that lower its cost, so the
original wins ties. It counts references to classes, so shared work is paid for once. A move that
loses alone (one of three products joins a merged one) is tried with the moves that it opens up.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import TypeAlias

from treadle.graph import ops
from treadle.graph.dtypes import is_inexact
from treadle.graph.ir import Block, Node, Value
from treadle.graph.window import Window
from treadle.optimize.egraph import EClass, ENode
from treadle.optimize.guards import IF_IN_RANGE
from treadle.optimize.region import Region

_TIE = 1e-4  # Cycles.
_LOOKAHEAD = 6  # Moves that may lose in a row.
_TRIES = 40  # Moves that may be tried in support of one.
_FAILURES = 2  # After this many, a move is tried only by itself.
_FEW_USERS = 8  # A class with more will not be freed by moving them all.

Move: TypeAlias = tuple[EClass, ENode]


def _cyclic_groups(operands: dict[EClass, list[EClass]]) -> dict[EClass, EClass]:
    """For each class, one that stands for its strongly connected component (Kosaraju)."""
    order, seen = [], set()
    users: defaultdict[EClass, list[EClass]] = defaultdict(list)
    stack = [(eclass, False) for eclass in operands]
    while stack:
        eclass, finished = stack.pop()
        if finished:
            order.append(eclass)
        elif eclass not in seen:
            seen.add(eclass)
            stack.append((eclass, True))
            for operand in operands[eclass]:
                users[operand].append(eclass)
                stack.append((operand, False))
    groups: dict[EClass, EClass] = {}
    for leader in reversed(order):
        todo = [leader]
        while todo:
            if (eclass := todo.pop()) not in groups:
                groups[eclass] = leader
                todo += users[eclass]
    return groups


class Extraction:
    def __init__(self, region: Region) -> None:
        self.region = region
        classes = region.classes()
        self.choices = {eclass: eclass.members[0] for eclass in classes}
        self.operands = {m: [region.find(x) for x in m.inputs] for c in classes for m in c.members}
        self.groups = _cyclic_groups(
            {c: [x for member in c.members for x in self.operands[member]] for c in classes}
        )
        self.references = dict.fromkeys(classes, 0)
        self.moves: dict[EClass, ENode] = {}  # Those being tried, with the choice before.
        self.tries = 0
        self._count([region.find(x) for x in region.roots], 1, [])
        used = (eclass for eclass in classes if self.references[eclass])
        self._improve({move: None for eclass in used for move in self._alternatives(eclass)})

    def chosen(self) -> list[ENode]:
        return [self.choices[eclass] for eclass, count in self.references.items() if count]

    def _improve(self, pending: dict[Move, None]) -> None:
        failures: Counter[Move] = Counter()
        while pending:
            move, _ = pending.popitem()  # The last is nearest to the results, where slices start.
            self.tries, self.moves = _TRIES * (failures[move] < _FAILURES), {}
            opened: list[Move] = []
            if self._attempt(*move, opened):
                pending.update(dict.fromkeys(opened))
            elif self.references[move[0]]:
                failures[move] += 1

    def _alternatives(self, eclass: EClass) -> list[Move]:
        return [(eclass, member) for member in eclass.members if member is not self.choices[eclass]]

    def _count(self, classes: list[EClass], step: int, touched: list[tuple[EClass, int]]) -> float:
        """Add or drop a reference to each class. Returns the change in cost."""
        change, stack = 0.0, list(classes)
        while stack:
            eclass = stack.pop()
            self.references[eclass] += step
            flipped = self.references[eclass] == (step > 0)
            if flipped:
                change += step * self.region.cost(self.choices[eclass])
                stack += self.operands[self.choices[eclass]]
            if flipped == (step > 0):
                touched.append((eclass, step))
        return change

    def _switch(self, eclass: EClass, new: ENode, touched: list[tuple[EClass, int]]) -> float:
        old, self.choices[eclass] = self.choices[eclass], new
        change = self.region.cost(new) - self.region.cost(old)
        change += self._count(self.operands[new], 1, touched)
        return change + self._count(self.operands[old], -1, touched)

    def _attempt(self, eclass: EClass, new: ENode, opened: list[Move], depth: int = 0) -> float:
        """Make a move, and those that it opens up, if together they gain. Returns the gain."""
        old, start = self.choices[eclass], len(self.moves)
        if new is old or eclass in self.moves or not self.references[eclass]:
            return 0
        if self._needs(new, eclass):
            return 0
        self.tries -= 1
        self.moves[eclass] = old
        touched: list[tuple[EClass, int]] = []
        gain = -self._switch(eclass, new, touched)
        hopeful = depth < _LOOKAHEAD and self.tries > 0 and new.number > old.number
        around = list(self._opened(touched)) if hopeful or gain > _TIE else []
        for move in around:
            if gain > _TIE or self.tries <= 0:
                break
            gain += self._attempt(*move, opened, depth + 1)
        if gain > _TIE:
            opened += around
            return gain
        while len(self.moves) > start:
            self._switch(*self.moves.popitem(), [])
        return 0

    def _opened(self, touched: list[tuple[EClass, int]]) -> Iterator[Move]:
        """Moves that share or improve what came into use, or that leave what lost a user."""
        for eclass, step in touched:
            if step > 0:
                yield from self._alternatives(eclass)
            elif not 0 < self.references[eclass] <= _FEW_USERS:
                continue
            if self.choices[eclass].node is None or len(eclass.users) > _TRIES:
                continue
            for user in eclass.users:
                above = self.region.find(user.value)
                if self.references[above] and (self.choices[above] is user) == (step < 0):
                    yield from [(above, user)] if step > 0 else self._alternatives(above)

    def _needs(self, member: ENode, target: EClass) -> bool:
        """Whether choosing `member` for `target` would make a cycle."""
        stack, seen = list(self.operands[member]), set()
        while stack:
            eclass = stack.pop()
            if eclass not in seen and self.groups[eclass] is self.groups[target]:
                seen.add(eclass)
                stack += self.operands[self.choices[eclass]]
        return target in seen

    def block(self) -> Block | None:
        """The chosen nodes in the order of the original, or None if no order is possible.

        It is a draft, good only for a `Rewriter` to copy: its values still point to the nodes that
        made them, and where one value stands for an equal one there is a view that changes nothing.
        """
        region, old = self.region, self.region.block
        draft = Block(old.inputs, [], old.results)
        later = {x for node in region.fixed for x in node.outputs}
        done: set[Value] = set()

        def define(wanted: list[Value]) -> bool:
            stack: list[tuple[Value, list[Node]]] = [(x, []) for x in reversed(wanted)]
            started: set[Value] = set()
            while stack:
                x, nodes = stack.pop()
                if nodes:
                    draft.nodes += nodes
                elif x in done:
                    continue
                elif x in later or x in started:
                    return False
                elif (node := self._definition(x)) is not None:
                    started.add(x)
                    nodes = self._guarded(node) if region.at_risk else [node]
                    reads = [y for each in nodes for y in each.reads() if y is not nodes[0].output]
                    stack += [(x, nodes), *((read, []) for read in reversed(reads))]
                    continue
                done.add(x)
            return True

        for node in old.nodes:
            if node in region.fixed:
                if not define([x for x in node.reads() if x not in node.outputs]):
                    return None
                draft.nodes.append(node)
                later.difference_update(node.outputs)
            elif self.references[region.find(node.output)] and not define([node.output]):
                return None
        return draft if define(old.results) else None

    def _definition(self, x: Value) -> Node | None:
        eclass = self.region.find(x)
        member = self.choices[eclass]
        if member.value is x or any(m.value is x and m.node is None for m in eclass.members):
            return member.node if member.value is x else None
        return Node(ops.VIEW, (member.value,), {"window": Window.whole(x.shape)}, [x], None)

    def _guarded(self, node: Node) -> list[Node]:
        """A chosen node, and its guard if it gives one of the program's values in a risky way."""
        eclass = self.region.find(node.output)
        member, original = self.choices[eclass], eclass.members[0]
        if member.node is not node or original.rule is not None or original.node is None:
            return [node]
        risky = [m for m in self._new_below(member) if m.value in self.region.at_risk]
        results = [m for m in risky if m.node and m.node.op in (ops.MATMUL, ops.REDUCE)]
        results = [m for m in results if is_inexact(m.value.dtype)]
        if not results:
            return [node]
        untested = Value(node.output.dtype, node.output.shape)
        tested = [untested if m is member else m.value for m in results]
        tested += [x for m in self._feeding(results) for x in (m.value, *m.inputs)]
        params = {"results": len(results), "written": self._as_written(original.node)}
        return [
            Node(node.op, node.inputs, node.params, [untested], node.source),
            Node(IF_IN_RANGE, (untested, *tested), params, node.outputs, node.source),
        ]

    def _new_below(self, top: ENode) -> list[ENode]:
        """A choice, and those under it down to the values that the program itself has."""
        found = [top]
        for member in found:
            new = (self.choices[c] for c in self.operands[member] if c.members[0].rule is not None)
            found += [m for m in dict.fromkeys(new) if m not in found]
        return found

    def _feeding(self, results: list[ENode]) -> list[ENode]:
        """The products that these multiply again, so that an underflow could be magnified."""
        at_risk, products = self.region.at_risk, []
        below = [c for m in results if m.value.made_by(ops.MATMUL) for c in self.operands[m]]
        for eclass in (below := list(dict.fromkeys(below))):
            member = self.choices[eclass]
            op, is_new = member.node and member.node.op, member.value in at_risk
            if op is ops.MATMUL or (op is ops.mul and is_new):
                products.append(member)
            elif is_new or op in (ops.VIEW, ops.RESHAPE):
                below += [c for c in dict.fromkeys(self.operands[member]) if c not in below]
        return [member for member in products if is_inexact(member.value.dtype)]

    def _as_written(self, last: Node) -> Block:
        """The program's own way to a node's value, from what is computed anyway."""
        region, nodes, wanted = self.region, [], set[Value]()
        for node in reversed(region.block.nodes):
            if node is last or (node not in region.fixed and node.output in wanted):
                nodes.append(node)
                wanted.update(x for x in node.inputs if not self.references[region.find(x)])
        return Block([], nodes[::-1], [last.output])
