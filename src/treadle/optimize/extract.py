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
from treadle.graph.ir import Block, Node, Value
from treadle.graph.window import Window
from treadle.optimize.egraph import EClass, ENode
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
        member = self.choices[eclass]
        if member.value is x or any(m.value is x and m.node is None for m in eclass.members):
            return member.node if member.value is x else None
        return Node(ops.VIEW, (member.value,), {"window": Window.whole(x.shape)}, [x], None)
