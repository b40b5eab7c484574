"""A run of nodes that repeats on other operands, as a model's layers do, becomes one subgraph.

The later passes, lowering and LLVM then work on one layer, however deep the model is. A layer's
own constants become operands. If they are weights that the passes pack, each layer goes through
those first.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from treadle.backends.cpu import tuning
from treadle.backends.fingerprint import Fingerprint, Opaque
from treadle.graph import cost, ops
from treadle.graph.analysis import origin, overwritten
from treadle.graph.dtypes import INT64
from treadle.graph.ir import Block, Effect, Node, Value, values_in
from treadle.graph.quantized import DEQUANTIZE
from treadle.graph.rewrite import Rewriter
from treadle.lower.fusion import is_virtual
from treadle.lower.subgraphs import SUBGRAPH, Subgraph

_PERIODS_TRIED = 4


def _is_free(node: Node | None) -> bool:
    """Whether a node computes nothing, so that each subgraph that reads it may have its own.

    A quantized matrix is read as it is stored, and only by those who see how it is made.
    """
    return node is not None and (is_virtual(node) or node.op in (ops.SIZE, DEQUANTIZE))


def _outline(node: Node) -> Any:
    """What is quickly seen to be alike in a node and its repeats."""
    if node.effect is Effect.CALLS:
        return node
    shapes = [tuple(n if isinstance(n, int) else None for n in x.shape) for x in node.outputs]
    bases = (view.inputs[0] if (view := x.made_by(ops.VIEW)) else x for x in node.inputs)
    return node.op, node.source, *shapes, *(x.shape or x for x in bases if x.data is not None)


def _shared_first(block: Block, outlines: dict[Node, int]) -> list[Node]:
    """What all layers share, such as a mask, is made inside the first. It moves ahead of that."""
    counts, places = collections.Counter(outlines.values()), dict[Node | None, int]()
    for k, node in enumerate(block.nodes):
        is_plain = node.op.elementwise or node.op is ops.REDUCE
        if node not in outlines or (is_plain and counts[outlines[node]] == 1):
            k = max((places.get(x.node, -1) for x in node.reads()), default=-1)
        places[node] = k
    return sorted(block.nodes, key=places.__getitem__)


def _runs(outlines: Any, offset: int = 0) -> Iterator[tuple[int, int, int]]:
    """The start, the end and the period of each stretch in which some numbers repeat."""
    order = np.argsort(outlines, kind="stable")
    gaps = np.diff(order)[np.diff(outlines[order]) == 0]
    length, start, period = 0, 0, 0
    common = collections.Counter(gaps[gaps >= tuning.SHORTEST_SUBGRAPH].tolist())
    for gap, _ in common.most_common(_PERIODS_TRIED):
        breaks = np.flatnonzero(np.r_[True, outlines[gap:] != outlines[:-gap], True])
        k = np.argmax(spans := np.diff(breaks) - 1)
        if spans[k] // gap * gap > length // max(period, 1) * period:
            length, start, period = int(spans[k]), int(breaks[k]), gap
    if period:
        end = start + length + period
        yield from _runs(outlines[:start], offset)
        yield offset + start, offset + end, period
        yield from _runs(outlines[end:], offset + end)


class _Steps:
    """The nodes of a block that compute something, and who reads what each one gives."""

    def __init__(self, block: Block) -> None:
        numbers: dict[Any, int] = {}
        computing = (node for node in block.nodes if not _is_free(node))
        outlines = {node: numbers.setdefault(_outline(node), len(numbers)) for node in computing}
        self.order = _shared_first(block, outlines)
        self.nodes = [node for node in self.order if node in outlines]
        self.outlines = np.array([outlines[node] for node in self.nodes])
        self.readers: dict[Value, list[int]] = collections.defaultdict(list)
        self._behind: dict[Value, list[Value]] = {}
        symbols = values_in(n for x in block.results for n in x.shape)
        for k, reads in enumerate([*(x.reads() for x in self.nodes), block.results + symbols]):
            for base in {base for x in reads for base in self.behind(x)}:
                self.readers[base].append(k)

    def behind(self, x: Value) -> list[Value]:
        """What reading a value reads, past the free nodes."""
        if x.node is None or not _is_free(x.node):
            return [x]
        if x not in self._behind:
            self._behind[x] = [base for y in x.node.reads() for base in self.behind(y)]
        return self._behind[x]

    def _is_stored_anyway(self, x: Value) -> bool:
        if x.made_by(ops.cast) or x.made_by(ops.bitcast):  # A product may read what is behind it.
            return False
        readers = [self.nodes[k] for k in self.readers[x] if k < len(self.nodes)]
        return not all(r.op.elementwise and x in r.inputs for r in readers)

    def best_cut(self, start: int, period: int) -> int:
        """Where, from `start` on, a repeat should begin, so that the least fusion is lost."""
        changes = [0] * (2 * period + 1)
        for k, node in enumerate(self.nodes[start : start + 2 * period]):
            for x in node.outputs:
                if near := [r - start for r in self.readers[x] if r - start <= k + period]:
                    size = cost.elements(x) * x.dtype.itemsize
                    weight = size * (1 if self._is_stored_anyway(x) else 3)
                    changes[k + 1] += weight
                    changes[min(max(near) + 1, 2 * period)] -= weight
        crossing = list(itertools.accumulate(changes))[period : 2 * period]
        return start + crossing.index(min(crossing))

    def outputs(self, starts: Sequence[int], period: int) -> list[tuple[int, int]]:
        """The places, in a repeat, of the values that are read after any one of the repeats."""
        found = {
            (k, j)
            for start in starts
            for k, node in enumerate(self.nodes[start : start + period])
            for j, x in enumerate(node.outputs)
            if self.readers[x] and self.readers[x][-1] >= start + period
        }
        return sorted(found)


def _closed(nodes: list[Node], results: list[Value]) -> Block:
    """Some nodes as a block whose inputs are all that they read from elsewhere."""
    block = Block([], [], results)
    seen = {x for node in nodes for x in node.outputs}

    def need(x: Value) -> None:
        if x in seen or x.data is not None:
            return
        seen.add(x)
        if x.node is not None and _is_free(x.node):
            add(x.node)
        else:
            for symbol in values_in([*x.shape, x.low or 0, x.high or 0]):
                need(symbol)
            block.inputs.append(x)

    def add(node: Node) -> None:
        for x in node.reads():
            need(x)
        block.nodes.append(node)

    for node in nodes:
        add(node)
    return block


def _writes(block: Block) -> tuple[int | None, ...]:
    """For each result, the position of the input that it is the last version of, if any."""
    firsts = [origin(x, block) for x in block.results]
    return tuple(
        block.inputs.index(first)
        if first in block.inputs and first.shape == x.shape != () and firsts.count(first) == 1
        else None
        for x, first in zip(block.results, firsts)
    )


def _can_be_called(block: Block) -> bool:
    """Not if the caller would lose a size, or a write in place would become a copy."""
    inputs = set(block.inputs)
    if any((x.dtype, x.shape) == (INT64, ()) for x in block.results):
        return False
    written = (ops.unview(x)[0] for node in block.nodes for x in overwritten(node))
    sized = inputs.issuperset(values_in(n for x in block.results for n in x.shape))
    in_place = (block.inputs[k] for k in _writes(block) if k is not None)
    return sized and inputs.difference(in_place).isdisjoint(written)


def _multipliers(block: Block) -> set[Value]:
    return {ops.unview(node.inputs[1])[0] for node in block.walk() if node.op is ops.MATMUL}


def _is_worth_it(repeats: list[Block]) -> bool:
    """Without products a run may be one kernel, and a weight that they share is packed once."""
    if len(repeats) < 2 or not (first := _multipliers(repeats[0])):
        return False
    shared = first & _multipliers(repeats[1])
    return all(x.data is not None or x.made_by(DEQUANTIZE) for x in shared)


def _arrays(block: Block) -> list[Value]:
    """The constants that a closed block reads, but for single numbers."""
    return [x for x in block.captures() if x.shape]


def _taking(block: Block, constants: list[Value]) -> Block:
    """A block with these as further inputs. In a copy of it they are no longer known."""
    return Block([*block.inputs, *constants], block.nodes, block.results)


def _look(block: Block) -> Any:
    """What is equal for blocks that compile to the same code."""
    try:
        seen = Fingerprint(block, names=False)
    except Opaque:
        return block
    return seen.digest, *seen.objects


def _shared(
    repeats: list[Block], finish: Callable[[Block], Block], names: Iterator[str]
) -> Iterator[tuple[Block, Subgraph, list[Value]]]:
    """The subgraph for each repeat that gets one, and the constants that it must be given."""
    arrays = list(map(_arrays, repeats))
    places = [k for k, column in enumerate(zip(*arrays)) if len(set(column)) > 1]
    own = [arrays[0][k] for k in places]
    quantized = {node.inputs[0] for node in repeats[0].nodes if node.op is DEQUANTIZE}
    if all(x.rank == 1 or x in quantized for x in own):  # There is nothing to pack.
        subgraph = Subgraph(next(names), finish(Rewriter().graph(_taking(repeats[0], own))))
        for block, constants in zip(repeats, arrays):
            yield block, subgraph, [constants[k] for k in places]
    elif len(repeats) >= tuning.FEWEST_PACKED_REPEATS:
        common, made = set(arrays[0]).intersection(*arrays), {}
        for block in repeats:
            body = finish(Rewriter().graph(block))
            own = [x for x in _arrays(body) if x not in common]
            if (look := _look(taking := _taking(body, own))) not in made:
                made[look] = Subgraph(next(names), Rewriter().graph(taking))
            yield block, made[look], own


def _calls(
    steps: _Steps, finish: Callable[[Block], Block], names: Iterator[str]
) -> dict[Node, Node]:
    """The call that takes the place of each node that moves into a subgraph."""
    found: dict[Node, Node] = {}
    for first, end, period in _runs(steps.outlines):
        starts = range(steps.best_cut(first, period), end - period + 1, period)
        places, groups = steps.outputs(starts, period), collections.defaultdict(list)
        for start in starts:
            nodes = steps.nodes[start : start + period]
            block = _closed(nodes, [nodes[k].outputs[j] for k, j in places])
            if _can_be_called(block):
                groups[_look(_taking(block, _arrays(block)))].append(block)
        for repeats in filter(_is_worth_it, groups.values()):
            for block, subgraph, own in _shared(repeats, finish, names):
                shapes = tuple(x.shape for x in block.results)
                params = {"subgraph": subgraph, "shapes": shapes, "writes": _writes(block)}
                call = Node(SUBGRAPH, (*block.inputs, *own), params, block.results, None)
                found.update({node: call for node in block.nodes if not _is_free(node)})
    return found


def _outside_loops(block: Block) -> Iterator[Block]:
    """In a loop, a subgraph would hide the work that can be done once for all trips."""
    yield block
    for node in block.nodes:
        for branch in node.blocks if node.op is ops.COND else ():
            yield from _outside_loops(branch)


def _with_calls(nodes: list[Node], calls: dict[Node, Node]) -> Iterator[Node]:
    made, gone = set[Node](), set[Value]()
    for node in nodes:
        if (call := calls.get(node)) is not None:
            gone.update(set(node.outputs).difference(call.outputs))
            if call not in made:
                made.add(call)
                yield call
        elif _is_free(node) and not gone.isdisjoint(node.reads()):
            gone.update(node.outputs)
        else:
            yield node


class _Caller(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.blocks: dict[Block, Block] = {}

    def inline(self, block: Block, arguments: Sequence[Value] = ()) -> list[Value]:
        return super().inline(self.blocks.get(block, block), arguments)


def share_repeats(graph: Block, finish: Callable[[Block], Block]) -> Block:
    """`finish` applies the passes that follow this one to a subgraph."""
    names, caller = (f"subgraph{k}" for k in itertools.count()), _Caller()
    for block in (x for x in _outside_loops(graph) if len(x.nodes) >= tuning.LONG_GRAPH):
        steps = _Steps(block)
        if calls := _calls(steps, finish, names):
            nodes = list(_with_calls(steps.order, calls))
            caller.blocks[block] = Block(block.inputs, nodes, block.results)
    return caller.graph(graph) if caller.blocks else graph
