"""Choosing one e-node for each class, and writing the choice back as a block.

The search starts from the program as given and makes only moves that lower its cost, so the
original wins ties. It counts references to classes, so shared work is paid for once. A move that
loses alone (one of three products joins a merged one) is tried with the moves that it opens up.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterator

from treadle.graph import ops
from treadle.graph.ir import Block, Node, Value
from treadle.graph.window import Window
from treadle.optimize.egraph import EClass, ENode
from treadle.optimize.region import Region

_TIE = 1e-4  # Cycles.
_LOOKAHEAD = 8  # Moves that may lose in a row.
_TRIES = 48  # Moves that may be tried in support of one.
_FEW_USERS = 8  # A class with more will not be freed by moving them all.
_NEARBY = 256  # Classes searched for a cycle. `Extraction.block` catches any longer one.


class Extraction:
    def __init__(self, region: Region) -> None:
        self.region = region
        self.choices: dict[EClass, ENode] = {}
        self.references: Counter[EClass] = Counter()
        self.moves: list[tuple[EClass, ENode]] = []  # With the choice before, to undo them.
        self.tries = 0
        self._count([region.find(x) for x in region.roots], 1, [])
        pending = deque(eclass for eclass in self.references if len(eclass.members) > 1)
        while pending:
            eclass = pending.popleft()
            for member in eclass.members:
                self.tries, self.moves = _TRIES, []
                opened: list[EClass] = []
                if self._attempt(eclass, member, opened):
                    pending += opened

    def choice(self, eclass: EClass) -> ENode:
        return self.choices.get(eclass) or eclass.members[0]

    def chosen(self) -> list[ENode]:
        return [self.choice(eclass) for eclass, count in self.references.items() if count]

    def _operands(self, member: ENode) -> list[EClass]:
        return [self.region.find(x) for x in member.inputs]

    def _count(self, classes: list[EClass], step: int, touched: list[EClass]) -> float:
        """Add or drop a reference to each class. Returns the change in cost."""
        change = 0.0
        while classes:
            eclass = classes.pop()
            self.references[eclass] += step
            if self.references[eclass] == (step > 0):
                member = self.choice(eclass)
                change += step * self.region.cost(member)
                classes += self._operands(member)
                if step > 0:
                    touched.append(eclass)
            elif step < 0 and self.references[eclass] <= _FEW_USERS:
                touched.append(eclass)
        return change

    def _switch(self, eclass: EClass, new: ENode, touched: list[EClass]) -> float:
        old, self.choices[eclass] = self.choice(eclass), new
        change = self.region.cost(new) - self.region.cost(old)
        change += self._count(self._operands(new), 1, touched)
        return change + self._count(self._operands(old), -1, touched)

    def _attempt(self, eclass: EClass, new: ENode, opened: list[EClass], depth: int = 0) -> float:
        """Make a move, and those that it opens up, if together they gain. Returns the gain."""
        old, start = self.choice(eclass), len(self.moves)
        if new is old or not self.references[eclass] or self._needs(new, eclass):
            return 0
        self.tries -= 1
        self.moves.append((eclass, old))
        touched: list[EClass] = []
        gain = -self._switch(eclass, new, touched)
        around = list(dict.fromkeys(self._around(touched)))
        for other in around if depth < _LOOKAHEAD else ():
            for member in other.members:
                moved = any(other is earlier for earlier, _ in self.moves)
                if gain <= _TIE and self.tries > 0 and not moved:
                    gain += self._attempt(other, member, opened, depth + 1)
        if gain > _TIE:
            opened += around
            return gain
        while len(self.moves) > start:
            self._switch(*self.moves.pop(), [])
        return 0

    def _around(self, touched: list[EClass]) -> Iterator[EClass]:
        """The classes with a choice to make among those that came into use or lost a user."""
        for eclass in touched:
            users = eclass.users if len(eclass.users) <= _TRIES else []
            for near in (eclass, *(self.region.find(user.value) for user in users)):
                if len(near.members) > 1 and self.references[near]:
                    yield near

    def _needs(self, member: ENode, target: EClass) -> bool:
        queue = self._operands(member)
        seen = set(queue)
        for eclass in queue:
            if target in seen or len(seen) > _NEARBY:
                break
            new = [x for x in self._operands(self.choice(eclass)) if x not in seen]
            seen.update(new)
            queue += new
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
            stack: list[tuple[Value, Node | None]] = [(x, None) for x in reversed(wanted)]
            started: set[Value] = set()
            while stack:
                x, node = stack.pop()
                if node is not None:
                    draft.nodes.append(node)
                elif x in done:
                    continue
                elif x in later or x in started:
                    return False
                elif (node := self._definition(x)) is not None:
                    started.add(x)
                    stack += [(x, node), *((read, None) for read in reversed(node.reads()))]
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
        member = self.choice(eclass)
        if member.value is x or any(m.value is x and m.node is None for m in eclass.members):
            return member.node if member.value is x else None
        return Node(ops.VIEW, (member.value,), {"window": Window.whole(x.shape)}, [x], None)
