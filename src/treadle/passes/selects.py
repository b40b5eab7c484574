"""Turning the branches of a loop over single elements into choices between values.

A short branch on data is likely to be mispredicted, which costs more than both its arms. A longer
one goes too if that lets the whole loop run in vectors.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

from treadle.graph import cost, ops
from treadle.graph.analysis import origin
from treadle.graph.build import at_source, building
from treadle.graph.dtypes import BOOL, INT64
from treadle.graph.ir import Block, Node, Value
from treadle.graph.rewrite import Rewriter, prune
from treadle.graph.rounding import Rounding
from treadle.graph.window import Window
from treadle.passes.hoist import is_safe_anywhere
from treadle.passes.vectorise import can_vectorise

_SHORT = 16  # The instructions of both arms and their choices, none of them a slow one.
_QUICK = 3
_IN_VECTORS = 160


class _Written(NamedTuple):
    """An array inside an arm: what it was before the branch, and the elements that have changed."""

    array: Value
    elements: dict[Window, Value]


class _Selector(Rewriter):
    def __init__(self, inside: set[Node], rounding: Rounding) -> None:
        super().__init__()
        self.inside, self.rounding = inside, rounding
        self.written: dict[Value, _Written] = {}
        self.loop: Node | None = None
        self.moving: set[Value] = set()  # The values that depend on data of the loop's trip,
        self.carried: set[Value] = set()  # and those that depend on a number that it carries.
        self.flags: dict[Value, tuple[int, int]] = {}
        self.is_eager = False

    def steps(self, branch: Node) -> list[int] | None:
        """The cost of each step of both arms, if they can both be run."""
        found: list[int] = []
        roots: dict[Value, Value] = {}
        windows: dict[Value, dict[Window, bool]] = {}  # Whether each is written.
        for node in Block([], [branch]).walk():
            if node.op is ops.COND:
                if node.inputs[0].dtype != BOOL:
                    return None
                for k, x in enumerate(node.outputs):
                    firsts = {origin(arm.results[k], arm) for arm in node.blocks} if x.shape else ()
                    if len(firsts) > 1:
                        return None
                    roots.update((x, roots.get(first, first)) for first in firsts)
                    found.append(1)
            elif node.op in (ops.VIEW, ops.UPDATE) and not node.params["window"].shape:
                is_write, array = node.op is ops.UPDATE, roots.get(node.inputs[0], node.inputs[0])
                if node.params.get("how") == "add" or not array.shape:
                    return None
                if node not in self.inside and not is_safe_anywhere(node):
                    return None
                seen = windows.setdefault(array, {})
                seen[node.params["window"]] = seen.get(node.params["window"], False) or is_write
                roots.update({node.output: array} if is_write else {})
                found.append(1)
            elif (node.op.elementwise or node.op is ops.SIZE) and not node.output.shape:
                is_free = node.op is ops.cast and node.output.dtype.kind == "u"
                found.append(0 if is_free else cost.instructions(node.op.name))
            else:
                return None
        for seen in windows.values():
            if any((seen[a] or seen[b]) and not a.avoids(b) for a, b in combinations(seen, 2)):
                return None
        return found

    def is_worth_it(self, branch: Node) -> bool:
        if self.loop is None or (steps := self.steps(branch)) is None:
            return False
        if self.is_eager:
            return True
        may_exit = self.loop.params["exits"] and any(x.dtype == BOOL for x in branch.outputs)
        is_short = sum(steps) <= _SHORT and max(steps, default=0) <= _QUICK
        return is_short and branch.inputs[0] in self.moving and not may_exit

    def node(self, node: Node) -> Sequence[Value]:
        if node.op is ops.LOOP:
            return self._loop(node)
        if node.op is ops.select and self.loop is not None and not node.output.shape:
            return [self._chosen(node.inputs[0], *map(self, node.inputs[1:]))]
        if node.op is not ops.COND or not self.is_worth_it(node):
            return super().node(node)
        self._both_arms(node)
        outputs = []
        for x in node.outputs:
            array, elements = self.written.pop(x) if x.shape else (self(x), {})
            for window, element in elements.items():
                array = ops.update(array, element, window)
            outputs.append(array)
        return outputs

    def _loop(self, loop: Node) -> Sequence[Value]:
        outer = self.loop, self.moving, self.carried, self.flags, self.is_eager
        body = loop.blocks[0]
        self.loop, self.flags, self.is_eager = loop, _flags(loop), False
        self.carried = {x for x in body.inputs[1:] if not x.shape}
        self.moving = set(body.inputs[1:])
        for node in body.walk():
            reads = node.reads()
            if node.op is ops.DRAW or not self.moving.isdisjoint(reads) or _is_load(node):
                self.moving.update(node.outputs)
            if not self.carried.isdisjoint(reads):
                self.carried.update(node.outputs)
        self.is_eager = self._may_vectorise(loop)
        outputs = super().node(loop)
        self.loop, self.moving, self.carried, self.flags, self.is_eager = outer
        return outputs

    def _may_vectorise(self, loop: Node) -> bool:
        """Whether it would with no branch left, if that takes more than the usual."""
        branches = [node for node in loop.blocks[0].nodes if node.blocks]
        is_usual = not self.flags and all(map(self.is_worth_it, branches))
        if loop.effect or loop.params["exits"] or is_usual:
            return False
        steps = [self.steps(node) if node.op is ops.COND else None for node in branches]
        if None in steps or sum(sum(x or ()) for x in steps) > _IN_VECTORS:
            return False
        self.is_eager = True
        with building() as trial:
            trial.results = list(Rewriter.node(self, loop))
        loops = [node for node in prune(trial).nodes if node.op is ops.LOOP]
        return bool(loops) and can_vectorise(loops[-1], self.rounding)

    def _array(self, value: Value) -> _Written:
        return self.written.get(value) or _Written(self(value), {})

    def _element(self, array: _Written, window: Window) -> Value:
        return array.elements.get(window) or ops.view(array.array, window)

    def _both_arms(self, branch: Node) -> None:
        for node in (node for arm in branch.blocks for node in arm.nodes):
            with at_source(node.source):
                if node.op is ops.COND:
                    self._both_arms(node)
                elif node.op in (ops.VIEW, ops.UPDATE):
                    array, window = self._array(node.inputs[0]), self.params(node)["window"]
                    if node.op is ops.VIEW:
                        self.replaced[node.output] = self._element(array, window)
                    else:
                        elements = array.elements | {window: self(node.inputs[1])}
                        self.written[node.output] = _Written(array.array, elements)
                else:
                    self.run([node])
        test = branch.inputs[0]
        for x, no, yes in zip(branch.outputs, *(arm.results for arm in branch.blocks)):
            if not x.shape:
                self.replaced[x] = self._chosen(test, self(yes), self(no))
                continue
            a, b = self._array(yes), self._array(no)
            elements = {
                window: self._chosen(test, self._element(a, window), self._element(b, window))
                for window in a.elements | b.elements
            }
            self.written[x] = _Written(a.array, elements)

    def _chosen(self, test: Value, yes: Value, no: Value) -> Value:
        """A total that grows on a condition adds a term that is chosen. It is then still a total,
        and the next trip does not wait for the choice."""
        for flag, (first, other) in self.flags.items() if self.is_eager else ():
            op, carry = ops.maximum if other > first else ops.minimum, self(flag)
            marks = [_mark(x, op, carry, first, other) for x in (yes, no)]
            if marks[0] and marks[1] and (yes.data is None or no.data is None):
                return op(carry, ops.select(self(test), marks[0], marks[1]))
        if yes is not no and test not in self.carried and yes.dtype.kind in "if":
            for op in (ops.add, ops.sub):
                if (found := _terms(op, yes, no)) is not None:
                    total, *terms = found
                    return op(total, ops.select(self(test), *terms))
        return ops.select(self(test), yes, no)


def _is_load(node: Node) -> bool:
    return node.op is ops.VIEW and not node.output.shape


def _options(value: Value) -> set[Value]:
    """What the branches and choices that end in a value pick from."""
    if choice := value.made_by(ops.select):
        return _options(choice.inputs[1]) | _options(choice.inputs[2])
    if branch := value.made_by(ops.COND):
        k = branch.outputs.index(value)
        return {x for arm in branch.blocks for x in _options(arm.results[k])}
    return {value}


def _flags(loop: Node) -> dict[Value, tuple[int, int]]:
    """The carries that start as one integer and may be set to one other, such as the tag of a total
    that is a Python number until something is added. Each is a maximum or a minimum."""
    body, found = loop.blocks[0], {}
    for first, carry, result in zip(loop.inputs, body.inputs[1:], body.results):
        if (carry.dtype, carry.shape) == (INT64, ()) and first.data is not None:
            other, *more = _options(result) - {carry} or [carry]
            if other.data is not None and not more:
                found[carry] = int(first.data), int(other.data)
    return found


def _mark(x: Value, op: ops.Elementwise, flag: Value, first: int, other: int) -> Value | None:
    """The `m` for which `x` is `op(flag, m)`, if the flag is `first` or `other`."""
    if (node := x.made_by(op)) and node.inputs[0] is flag:
        return node.inputs[1]
    if x is flag:
        return ops.size_value(first)
    return x if x is ops.size_value(other) else None


def _terms(op: ops.Elementwise, yes: Value, no: Value) -> tuple[Value, Value, Value] | None:
    """`(x, a, b)` such that the two values are `op(x, a)` and `op(x, b)`."""
    if yes.dtype == INT64 and op is ops.add and yes.data is None and no.data is None:
        step = ops.as_size(yes) - ops.as_size(no)
        if isinstance(step, int):
            base, steps = (yes, (0, -step)) if no.made_by(ops.SIZE) else (no, (step, 0))
            return base, ops.size_value(steps[0]), ops.size_value(steps[1])
    nothing = ops.constant(-0.0 if op is ops.add and yes.dtype.kind == "f" else 0, yes.dtype)
    left, right = (
        [(x, nothing)] + ([tuple(node.inputs)] if (node := x.made_by(op)) else [])
        for x in (yes, no)
    )
    found = ((x, a, b) for x, a in left for y, b in right if x is y and x.data is None)
    return next(found, None)


def choose_values(graph: Block, inside: set[Node], rounding: Rounding) -> Block:
    """`inside` are the accesses that are known to be safe whichever arm is taken."""
    selector = _Selector(inside, rounding)

    def gains(node: Node) -> bool:
        if node.op is ops.select and not node.output.shape:
            return any(x.made_by(ops.add) or x.made_by(ops.sub) for x in node.inputs[1:])
        return node.op is ops.COND and selector.steps(node) is not None

    bodies = (node.blocks[0] for node in graph.walk() if node.op is ops.LOOP)
    has_work = any(gains(node) for body in bodies for node in body.walk())
    return selector.graph(graph) if has_work else graph
