"""Running a stencil of stencils one line at a time, where a line is one index of the first axis.

Each step computes the newest line of every array, and carries the few older ones that are still to
be read. So nothing is computed twice, and a shift along that axis no longer ends a kernel. Threads
take bands of lines. A band starts a few steps early, on lines that are then written over.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from treadle.graph import ops, sizes
from treadle.graph.build import at_source, emit
from treadle.graph.ir import Node, Value
from treadle.graph.rewrite import Rewriter
from treadle.graph.sizes import Size
from treadle.graph.window import Window

_BAND = 32  # Its lines for each step that it starts early,
_LEAST_BAND = 4  # and the fewest, if some threads would otherwise have no band.


@dataclass(eq=False, repr=False)
class Lines:
    nodes: list[Node]  # All elementwise.
    outputs: list[Value]
    leads: dict[Value, int]  # How far each array's newest line is ahead of the outputs'.
    ages: dict[Value, int]  # How many older lines are kept.
    early: int

    def _band(self, length: Size, cores: int) -> int:
        early = max(self.early, 1)
        if not isinstance(length, int):
            return _BAND * early
        bands = cores * max(length // (cores * _BAND * early), 1)
        return max(-(-length // bands), _LEAST_BAND * early)

    def write(self, outer: Rewriter, cores: int) -> list[Value]:
        length = outer.size(self.outputs[0].shape[0])
        height = self._band(length, cores)
        kept = [(x, age) for x, most in self.ages.items() for age in range(1, most + 1)]

        def band(number: Size, wholes: list[Value]) -> list[Value]:
            start = number * height

            def step(index: Size, state: list[Value]) -> list[Value]:
                lines = dict(zip(kept, state[len(wholes) :]))
                self._advance(outer, lines, start + index - self.early)
                row = start + sizes.positive(index - self.early)
                written = [
                    ops.update(whole, lines[x, 0], Window.whole(whole.shape).pick(0, row))
                    for whole, x in zip(state, self.outputs)
                ]
                return written + [lines[x, age - 1] for x, age in kept]

            # Zeros, since arithmetic on whatever memory holds can be slow.
            blank = [ops.full(outer.shape(x.shape[1:]), 0, x.dtype) for x, _ in kept]
            count = sizes.minimum(height, length - start) + self.early
            return ops.loop(count, wholes + blank, step, hints=ops.Hints(as_is=True))[: len(wholes)]

        empties = [ops.empty(outer.shape(x.shape), x.dtype) for x in self.outputs]
        return ops.loop(sizes.ceildiv(length, height), empties, band)

    def _advance(self, outer: Rewriter, lines: dict[tuple[Value, int], Value], row: Size) -> None:
        """Add each array's newest line to the older ones."""

        def line(x: Value, lead: int) -> Value:
            base, window = ops.unview(x)
            if base not in self.leads:
                return ops.pick(outer(x), 0, sizes.positive(row + lead))
            rest = Window(window.shape[1:], window.starts[1:], Window.whole(x.shape[1:]).steps)
            age = self.leads[base] - lead - _shift(window)
            return ops.view(lines[base, age], rest.map(outer.size))

        for node in self.nodes:
            with at_source(node.source):
                operands = [line(x, self.leads[node.output]) for x in node.inputs]
                lines[node.output, 0] = emit(node.op, *operands, **node.params)[0]


def _shift(window: Window) -> int:
    start = window.starts[0]
    assert isinstance(start, int)
    return start


def in_lines(members: Sequence[Node], outputs: list[Value]) -> Lines | None:
    """For some elementwise nodes and shifts of them, if all the outputs can keep in step."""
    nodes = [node for node in members if node.op.elementwise]
    views = [node.params["window"] for node in members if node.op is ops.VIEW]
    if len(nodes) + len(views) < len(members) or len({x.shape[0] for x in outputs}) > 1:
        return None
    if outputs[0].rank < 2 or not all(isinstance(window.starts[0], int) for window in views):
        return None
    own = {node.output for node in nodes}
    reads = [
        (node.output, base, _shift(window))
        for node in nodes
        for base, window in map(ops.unview, node.inputs)
        if base in own
    ]
    leads = dict.fromkeys((node.output for node in nodes), 0)
    for reader, base, shift in reversed(reads):
        leads[base] = max(leads[base], leads[reader] + shift)
    if any(x not in own or leads[x] for x in outputs):
        return None
    ages, waits = dict.fromkeys(leads, 0), dict.fromkeys(leads, 0)
    for reader, base, shift in reads:
        age = leads[base] - leads[reader] - shift
        ages[base], waits[reader] = max(ages[base], age), max(waits[reader], waits[base] + age)
    return Lines(nodes, outputs, leads, ages, max(waits.values()))
