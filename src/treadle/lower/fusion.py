"""Fusion: grouping a block's nodes into kernels, and putting all its steps in order.

A kernel is one loop nest over one shape. Nodes are placed from the last to the first, each as late
as its readers allow, so a value is stored only if something outside its own kernel needs it.
Views, iotas and empty arrays are no steps at all: reading one reads what is under it.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from treadle.graph import ops
from treadle.graph.analysis import harmless, origin, overwritten, under
from treadle.graph.ir import Block, Node, Value, values_in
from treadle.graph.sizes import Shape
from treadle.graph.window import Window
from treadle.lower.nest import PRODUCT

_MOST_MEMBERS = 200  # Beyond these, registers and compile time run out.
_MOST_SIBLINGS = 6
_MOST_PIECES = 8
_LOOK_BACK = 8


@dataclass(eq=False, repr=False)
class Step:
    """A kernel if it has a shape, else one node that is lowered by itself."""

    nodes: list[Node]
    shape: Shape | None = None
    position: int = 0
    # Each array that it reads from memory, and through which windows (None: in some other way).
    reads: dict[Value, list[Window | None]] = field(default_factory=lambda: defaultdict(list))
    boundary: str = ""
    roots: int = 1

    def has(self, *primitives: object) -> bool:
        return any(node.op in primitives for node in self.nodes)


def is_virtual(node: Node) -> bool:
    return node.op in (ops.IOTA, ops.EMPTY) or (node.op is ops.VIEW and bool(node.output.shape))


def domain(node: Node) -> Shape | None:
    """The shape that a kernel runs over to compute this node, if a kernel does."""
    if node.op is ops.REDUCE:
        return node.inputs[0].shape
    if node.op in (ops.UPDATE, ops.SCATTER):
        return node.inputs[1].shape
    fusable = node.op.elementwise or node.op in (ops.GATHER, ops.CONCAT, PRODUCT)
    return node.output.shape if fusable and node.output.shape else None


def pointwise(node: Node) -> tuple[Value, ...]:
    """The operands of a kernel's node that it reads just at the kernel's own index."""
    if node.op in (ops.CONCAT, PRODUCT):
        return ()
    return node.inputs[1:] if node.op in (ops.UPDATE, ops.SCATTER, ops.GATHER) else node.inputs


def _arrays_behind(node: Node, depth: int) -> set[Value]:
    """What a node reads, and what the elementwise nodes just before it do."""
    found = {under(x)[0] for x in node.inputs}
    for x in node.inputs if depth else ():
        if x.node is not None and x.node.op.elementwise:
            found |= _arrays_behind(x.node, depth - 1)
    return found


class Plan:
    def __init__(self, block: Block) -> None:
        self.block = block
        self._own = set(block.nodes)
        self.stored: set[Value] = set()
        self.step_of: dict[Node, Step] = {}
        self._steps: list[Step] = []  # The last first, while planning.
        self._readers: dict[Value, list[tuple[Step, bool]]] = defaultdict(list)
        self._writers: dict[Value, tuple[Step, Window | None]] = {}
        end = self._new_step(None, "")
        for result in block.results:
            self._read(end, result, False)
        for node in reversed(block.nodes):
            if not is_virtual(node):
                self._place(node)
        self.steps = self._steps[:0:-1]
        self.end = end
        for position, step in enumerate([*self.steps, end]):
            step.position = position
            step.nodes.reverse()
        self.last_read = {x: step.position for step in [*self.steps, end] for x in step.reads}

    def _new_step(self, shape: Shape | None, boundary: str) -> Step:
        self._steps.append(Step([], shape, len(self._steps), boundary=boundary))
        return self._steps[-1]

    def _read(self, step: Step, value: Value, at_own_index: bool) -> None:
        base, window = under(value)
        self._readers[base].append((step, at_own_index and base is value))
        if base is not value:
            for symbol in values_in(window.sizes()):
                self._readers[symbol].append((step, False))
        if base.shape:
            step.reads[base].append(window if at_own_index else None)

    def _operands(self, node: Node) -> list[tuple[Value, bool]]:
        """Everything that a node reads, and whether only at the kernel's own index."""
        direct = pointwise(node) if domain(node) is not None else ()
        first = 1 if node.op in (ops.UPDATE, ops.SCATTER) else 0  # What it writes is listed apart.
        others = node.inputs[first : len(node.inputs) - len(direct)]
        captured = [x for block in node.blocks for x in block.captures()]
        symbols = [x for x in node.reads() if not x.shape and x not in node.inputs]
        return [(x, bool(x.shape)) for x in direct] + [
            (x, False) for x in (*others, *captured, *symbols)
        ]

    def _place(self, node: Node) -> None:
        shape, operands = domain(node), self._operands(node)
        readers = [reader for output in node.outputs for reader in self._readers[output]]
        step, boundary = self._host(node, shape, readers, operands) if shape else (None, "")
        step = step or self._new_step(shape, boundary)
        step.nodes.append(node)
        self.step_of[node] = step
        if any(reader is not step for reader, _ in readers):
            self.stored.update(node.outputs)
        for value, at_own_index in operands:
            self._read(step, value, at_own_index)
        if node.op in (ops.UPDATE, ops.SCATTER):
            base, _ = under(node.inputs[0])
            self._read(step, node.inputs[0], False)
            if base is node.inputs[0] and base.shape:
                step.reads[base].pop()
        # Where a kernel writes several windows of an array, it may read none of the old one.
        is_first = node.op is ops.UPDATE and any(reader is step for reader, _ in readers)
        for target in overwritten(node):
            self._writers[target] = step, None if is_first else node.params.get("window")

    def _host(
        self,
        node: Node,
        shape: Shape,
        readers: list[tuple[Step, bool]],
        operands: list[tuple[Value, bool]],
    ) -> tuple[Step | None, str]:
        """An existing kernel that the node can join, or else the reason why there is none."""
        if (host := self._filler(node, shape, readers, operands)) is not None:
            return host, ""
        is_sink = node.op in (ops.REDUCE, ops.UPDATE, ops.SCATTER)
        latest = max((s.position + (is_sink or not direct) for s, direct in readers), default=1)
        reason = "its result is needed whole, or at other indices"
        for value, at_own_index in operands:
            base, window = under(value)
            if base in self._writers:
                writer, written = self._writers[base]
                limit = writer.position + (not (at_own_index and harmless(window, written)))
                if limit > latest:
                    latest, reason = limit, "it reads an array that is then overwritten"
        reading = {step for step, _ in readers}
        first = self._steps[latest] if latest < len(self._steps) else None
        if first in reading and first is not None:
            reason = self._obstacle(node, shape, first)
            if not reason:
                return first, ""
        if node.op not in (PRODUCT, ops.SCATTER):
            near = self._steps[: max(latest, len(self._steps) - _LOOK_BACK) - 1 : -1]
            fitting = [s for s in near if not self._obstacle(node, shape, s)]
            if hosts := [step for step in fitting if self._takes_sibling(step, node)]:
                arrays = _arrays_behind(node, 3) if len(hosts) > 1 else set()
                host = max(hosts, key=lambda step: len(step.reads.keys() & arrays))
                host.roots += 1
                return host, ""
        return None, reason

    def _filler(
        self,
        node: Node,
        shape: Shape,
        readers: list[tuple[Step, bool]],
        operands: list[tuple[Value, bool]],
    ) -> Step | None:
        """The kernel that goes on to fill other parts of a new array, as of a stack."""
        if node.op is not ops.UPDATE or len(readers) != 1 or node.inputs[1].made_by(ops.LOOP):
            return None
        step, _ = readers[0]
        if self._obstacle(node, shape, step) or step.has(PRODUCT, ops.SCATTER):
            return None
        read = {under(x)[0] for x, _ in operands}
        if node.inputs[0] in read or node.inputs[0] in step.reads or step.reads.get(node.output):
            return None
        chain, later = [node], {x.inputs[0]: x for x in step.nodes if x.op is ops.UPDATE}
        while chain[-1].output in later:
            chain.append(later[chain[-1].output])
        first, window = node.inputs[0], node.params["window"]
        while (earlier := first.made_by(ops.UPDATE)) and first.shape and earlier in self._own:
            first = earlier.inputs[0]
        is_apart = all(window.avoids(x.params["window"]) for x in chain[1:])
        is_plain = all(x.params["how"] == "set" for x in chain) and 1 < len(chain) <= _MOST_PIECES
        is_free = first.made_by(ops.EMPTY) and read.isdisjoint(self._writers)
        return step if is_apart and is_plain and is_free else None

    def _takes_sibling(self, step: Step, node: Node) -> bool:
        if step.roots >= _MOST_SIBLINGS or step.has(PRODUCT, ops.SCATTER):
            return False
        updates = [n for n in (node, *step.nodes) if n.op is ops.UPDATE]
        if not all(n.params["window"].is_injective() for n in updates):
            return False
        if any(n.inputs[1].made_by(ops.LOOP) for n in updates):
            return False  # Alone, it may be no work at all: the loop can write there directly.
        return node.op is not ops.UPDATE or under(node.inputs[0])[0] not in step.reads

    def _obstacle(self, node: Node, shape: Shape, step: Step) -> str:
        if step.shape != shape:
            return "its reader runs over another shape"
        if len(step.nodes) >= _MOST_MEMBERS:
            return "its reader is already as large as a kernel can be"
        if node.op is PRODUCT:
            overlaps = (
                n.op is ops.UPDATE and not n.params["window"].is_injective() for n in step.nodes
            )
            if step.has(ops.REDUCE, ops.SCATTER) or any(overlaps):
                return "a product's tiles cannot feed a reduction or an indexed write"
        if node.op is ops.REDUCE:
            others = [n.params["axes"] for n in step.nodes if n.op is ops.REDUCE]
            if others and others[0] != node.params["axes"]:
                return "its neighbour reduces other axes"
        return ""

    def can_replace(self, old: Value, new: Value) -> bool:
        """Whether `new`, computed in this block, can end up in the memory of its input `old`."""
        first = origin(new, self.block)
        if first is old or first.shape != old.shape:
            return first is old
        step = self.step_of.get(first.node) if first.node is not None else None
        if step is None or self.last_read.get(old, -1) > step.position:
            return False
        whole = Window.whole(old.shape)
        return all(window == whole for window in step.reads.get(old, ()))
