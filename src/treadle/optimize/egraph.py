"""An e-graph: classes of values that are known to be equal, closed under congruence.

It holds the IR's own objects. An e-node is a `Value` with the node that made it, so rules build
their results with the ordinary `ops` functions, and get the builder's types and normal forms.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from enum import IntEnum
from typing import Any, NamedTuple

from treadle.graph.ir import Node, Primitive, Value


class Stage(IntEnum):
    """How often a value changes. Outside a loop's body, nothing is later than `INVARIANT`."""

    CONSTANT = 0
    INVARIANT = 1
    STEPWISE = 2  # Depends on the loop's index, but on no carry.
    CARRIED = 3


class Facts(NamedTuple):
    """The analysis of a class. Its dtype and symbolic shape are those of any of its values."""

    stage: Stage
    ready: int = -1  # The position of the last fixed node that it needs.
    checks: int = 0  # A bit for each computed index that it reads at: its bounds check is there.
    depth: int = 0  # Matrix products on the longest path to it. Equal depths are independent.

    def meet(self, other: Facts) -> Facts:
        """What is known of a value that has both descriptions."""
        return Facts(
            min(self.stage, other.stage),
            min(self.ready, other.ready),
            self.checks | other.checks,
            max(self.depth, other.depth),
        )


class ENode:
    """One way to get a class's value: from `node`, or with none (a leaf) by having it already."""

    __slots__ = ("node", "number", "rule", "subsumed", "value")

    def __init__(self, value: Value, node: Node | None, number: int, rule: str | None) -> None:
        self.value, self.node, self.number = value, node, number
        self.rule = rule  # The rule that made it, if it is not the program's own.
        self.subsumed = False  # A simpler form stands for it, so no rule sees it any more.

    @property
    def inputs(self) -> tuple[Value, ...]:
        return self.node.inputs if self.node else ()


class EClass:
    __slots__ = ("constant", "facts", "members", "merged", "users")

    def __init__(self, first: ENode, facts: Facts) -> None:
        self.members = [first]  # Oldest first.
        self.users: list[ENode] = []
        self.facts = facts
        self.constant = first.value if first.value.data is not None else None
        self.merged: EClass | None = None


class EGraph:
    def __init__(self) -> None:
        self._classes: dict[Value, EClass] = {}
        self._table: dict[Any, ENode] = {}
        self._stale: list[EClass] = []
        self.fresh: list[ENode] = []  # E-nodes that no search has seen yet.
        self.added = self.node_count = self.class_count = 0

    def __contains__(self, value: Value) -> bool:
        return value in self._classes

    def find(self, value: Value) -> EClass:
        eclass = self._classes[value]
        if eclass.merged is not None:
            while eclass.merged is not None:
                eclass = eclass.merged
            self._classes[value] = eclass
        return eclass

    def classes(self) -> list[EClass]:
        """All of them, oldest first."""
        return list(dict.fromkeys(map(self.find, list(self._classes))))

    def same(self, a: Value, b: Value) -> bool:
        return a is b or (a in self and b in self and self.find(a) is self.find(b))

    def made_by(self, value: Value, op: Primitive) -> Node | None:
        """A node that applies `op` and gives something equal to `value`."""
        for member in self.find(value).members if value in self else ():
            if member.node is not None and member.node.op is op and not member.subsumed:
                return member.node
        return None

    def stands_in_for(self, value: Value, member: ENode) -> bool:
        """Whether an equal value is another e-node, which rules can still see."""
        node = value.node
        entered = node is not None and all(x in self for x in node.inputs)
        own = self._table.get(self._key(node)) if node and entered else None
        return own is None or not (own is member or own.subsumed)

    def add(self, value: Value, node: Node | None, facts: Facts, rule: str | None = None) -> None:
        """Enter a leaf, or a node whose operands have been entered."""
        member = ENode(value, node, self.added, rule)
        if node is not None:
            if (known := self._table.setdefault(self._key(node), member)) is not member:
                self._classes[value] = self.find(known.value)
                return
            for operand in dict.fromkeys(map(self.find, node.inputs)):
                operand.users.append(member)
            self.fresh.append(member)
        self._classes[value] = EClass(member, facts)
        self.added += 1
        self.node_count += 1
        self.class_count += 1

    def union(self, a: Value, b: Value) -> bool:
        """Record that two values are equal. Congruence is restored by the next `rebuild`."""
        kept, gone = self.find(a), self.find(b)
        if kept is gone:
            return False
        assert (a.dtype, a.shape) == (b.dtype, b.shape), f"{a} cannot equal {b}"
        if len(kept.users) < len(gone.users):
            kept, gone = gone, kept
        gone.merged = kept
        kept.members = sorted(kept.members + gone.members, key=lambda member: member.number)
        kept.users += gone.users
        kept.facts = kept.facts.meet(gone.facts)
        kept.constant = kept.constant or gone.constant
        self._stale.append(kept)
        self.class_count -= 1
        return True

    def subsume(self, member: ENode) -> None:
        self.node_count -= not member.subsumed
        member.subsumed = True

    def rebuild(self) -> list[EClass]:
        """Merge the e-nodes that unions have made congruent. Returns the classes that changed."""
        changed: list[Value] = []
        while self._stale:
            stale, self._stale = self._stale, []
            for eclass in dict.fromkeys(self.find(c.members[0].value) for c in stale):
                changed.append(eclass.members[0].value)
                for user in list(eclass.users):
                    self._repair(user)
        return list(dict.fromkeys(map(self.find, changed)))

    def _repair(self, user: ENode) -> None:
        assert user.node is not None
        key = self._key(user.node)
        twin = self._table.setdefault(key, user)
        if twin is not user:
            self.union(twin.value, user.value)
            older, newer = (twin, user) if twin.number < user.number else (user, twin)
            self._table[key] = older
            if not older.subsumed:
                self.subsume(newer)

    def _key(self, node: Node) -> Any:
        return (node.op, *map(self.find, node.inputs), *node.params.items())

    def reachable(self, roots: Iterable[Value]) -> Iterator[list[ENode]]:
        """The e-nodes that still count in each class that the roots can reach."""
        stack = list(dict.fromkeys(map(self.find, roots)))
        seen = set(stack)
        while stack:
            members = stack.pop().members
            members = [member for member in members if not member.subsumed] or members[:1]
            yield members
            for eclass in (self.find(x) for member in members for x in member.inputs):
                if eclass not in seen:
                    seen.add(eclass)
                    stack.append(eclass)
