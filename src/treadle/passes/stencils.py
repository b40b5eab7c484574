"""Stencils of stencils, run in tiles that overlap, so that what passes between them stays in cache.

A loop that sweeps a large grid again and again takes several of its steps in each tile. The tiles
are independent, so they also go on threads. `graph/shifts.py` says what a stencil is, and
`lines.py` has a way with no overlap, for those that it fits.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from treadle.graph import cost, ops, sizes
from treadle.graph.analysis import blocks_of, overwritten, readers_in
from treadle.graph.build import at_source
from treadle.graph.ir import Block, Node, Value
from treadle.graph.rewrite import Rewriter
from treadle.graph.shifts import REACH, Axis, Cropper, Part, gap
from treadle.graph.sizes import Shape, Size
from treadle.graph.window import Window
from treadle.passes.lines import Lines, in_lines

_MOST_NODES = 400
_STEPS = (32, 16, 8, 4)  # How many of a loop's steps a tile may take, in order of preference.
_USEFUL = 0.7  # The least part of a tile's work that is not overlap.


class Room(NamedTuple):
    """The sizes, in bytes, by which a target wants stencils tiled."""

    least: int  # For all of a stencil's arrays. Any less stays in the last cache as it is.
    tile: int  # For all of a tile's arrays.
    row: int  # The least that is read at a stretch.
    lines: int  # For the lines that are kept at once. A stencil that fits in it is left as it is.
    cores: int


class _Cut(NamedTuple):
    axis: Axis
    tile: int
    low: int  # The margins.
    high: int


def _lengths(shape: Shape) -> list[int]:
    """A grid of unknown size is taken to have four million points, unless it has only one axis."""
    return [cost.guess(n, 2048 if len(shape) < 3 else 160) for n in shape]


def _bytes(x: Value) -> int:
    return math.prod(_lengths(x.shape)) * x.dtype.itemsize


def _is_shift(node: Node) -> bool:
    """Whether a view or an update is of nearly all of its array."""
    window: Window = node.params["window"]
    shape = node.inputs[0].shape
    if len(window.shape) != len(shape) or None in map(gap, shape, window.shape):
        return False
    return window.steps == Window.whole(shape).steps


def _shifted(block: Block) -> list[Value]:
    """The arrays that are read through more than one shift."""
    views = defaultdict(list)
    for node in block.nodes:
        if node.op is ops.VIEW and node.inputs[0].rank == node.output.rank > 0:
            views[node.inputs[0]].append(node)
    return [
        x
        for x, own in views.items()
        if len(own) > 1 and _bytes(x) > 1 << 12 and sum(map(_is_shift, own)) > 1
    ]


@dataclass(eq=False, repr=False)
class _Stencil:
    grid: Shape
    nodes: list[Node]
    outputs: list[Value]
    held: list[Value]  # The arrays that a tile keeps.
    state: Sequence[Value] = ()  # The carries whose next values the outputs are, in a loop.

    def __post_init__(self) -> None:
        self.axes = [Axis(self.grid, k, self.nodes, self.state) for k in range(len(self.grid))[:2]]

    def _margins(self, axis: Axis, steps: int) -> tuple[int, int] | None:
        if not axis.fits or any(axis.kinds.get(x) != axis.axis for x in self.outputs):
            return None
        found = [(0, 0)] * len(self.outputs)
        for _ in range(steps):
            margins = axis.margins(dict(zip(self.state, found)))
            found = [margins[x] for x in self.outputs]
        low, high = map(max, zip(*found))
        # A part of unknown length may be too short for a margin, or hold nothing of an output.
        is_plain = not (low or high) and len({x.shape[axis.axis] for x in self.outputs}) == 1
        is_plain = is_plain and min(axis.lengths(axis.kinds)) == min(axis.lengths(self.outputs))
        return (low, high) if is_plain or isinstance(self.grid[axis.axis], int) else None

    def cuts(self, room: Room, steps: int = 1) -> list[_Cut] | None:
        """Along the first axis if that leaves enough of it, else along the first two."""
        lengths, each = _lengths(self.grid), sum(x.dtype.itemsize for x in self.held)
        margins = [self._margins(axis, steps) for axis in self.axes]
        options = [[room.tile // (each * math.prod(lengths[1:]))]]
        if len(lengths) > 1:
            rest = math.prod(lengths[2:])
            points = room.tile // (each * rest)
            width = max(math.isqrt(points), room.row // (self.held[0].dtype.itemsize * rest), 1)
            options.append([points // width, width])
        best, most = None, _USEFUL
        for extents in options:
            cuts, useful = [], 1.0
            for axis, length, extent, ends in zip(self.axes, lengths, extents, margins):
                if extent + REACH >= length and isinstance(self.grid[axis.axis], int):
                    continue
                if ends is None:
                    break
                least = min(axis.lengths(self.outputs))
                extras = [sum(ends) + n - least for n in axis.lengths(self.held)]
                if (tile := extent - max(extras)) < (2 * REACH if axis.has_ends() else 1):
                    break
                useful *= tile / (tile + max(sum(extras) / len(extras), 0))
                cuts.append(_Cut(axis, -(-length // -(-length // tile)), *ends))
            else:
                if cuts and useful > most and self._is_cut_whole(cuts):
                    best, most = cuts, useful + 0.05
        return best

    def _is_cut_whole(self, cuts: Sequence[_Cut]) -> bool:
        """Whether no large node is computed whole in each tile, and no axis is cut twice."""
        for node in self.nodes:
            for x in node.outputs:
                kinds = [cut.axis.kinds.get(x) for cut in cuts]
                axes = [kind for kind in kinds if isinstance(kind, int)]
                is_whole = None in kinds and _bytes(x) > 1 << 14
                is_whole = is_whole and node.op not in (ops.VIEW, ops.EMPTY)
                if is_whole or len(set(axes)) < len(axes):
                    return False
        return True

    def tiled(
        self, outer: Rewriter, cuts: Sequence[_Cut], run: Callable[[Cropper], Sequence[Value]]
    ) -> list[Value]:
        """The outputs, from loops over tiles in each of which `run` computes part of them."""

        def nest(wholes: list[Value], chosen: list[tuple[Part, Size]]) -> list[Value]:
            if len(chosen) == len(cuts):
                pieces = run(Cropper(outer, [part for part, _ in chosen]))
                return [written(whole, piece, chosen) for whole, piece in zip(wholes, pieces)]
            axis, tile, low, high = cuts[len(chosen)]
            lengths = [whole.shape[axis.axis] for whole in wholes]

            def step(index: Size, state: list[Value]) -> list[Value]:
                start = index * tile
                if (known := sizes.static(lengths)) is None:
                    cut = sizes.unclamped(lengths[0]) - sizes.minimum(tile, lengths[0] - start)
                    return nest(state, [*chosen, (Part(axis, start, cut), start)])
                # Every part is of one size, so that its kernels know their lengths.
                cut = max(min(known) - (low + tile + high), 0)
                origin = ops.minimum(ops.maximum(ops.size_value(start - low), 0), cut)
                return nest(state, [*chosen, (Part(axis, ops.as_size(origin), cut), start)])

            longest = max(sizes.static(lengths) or ()) if sizes.static(lengths) else lengths[0]
            return ops.loop(sizes.ceildiv(longest, tile), wholes, step)

        def written(whole: Value, piece: Value, chosen: list[tuple[Part, Size]]) -> Value:
            window = Window.whole(whole.shape)
            for (part, start), cut in zip(chosen, cuts):
                k = part.axis.axis
                length = sizes.positive(sizes.minimum(cut.tile, whole.shape[k] - start))
                window = window.slice(k, start, length)
                piece = ops.narrow(piece, k, start - part.origin, length)
            return ops.update(whole, piece, window)

        return nest([ops.empty(outer.shape(x.shape), x.dtype) for x in self.outputs], [])


def _sweeps(loop: Node, room: Room) -> tuple[_Stencil, list[_Cut], int] | None:
    """A loop's body as a stencil, with its tiles and the steps that each takes."""
    body, params = loop.blocks[0], loop.params
    state = body.inputs[1:]
    if params["exits"] or params["reverse"] or len(body.results) != len(state):
        return None
    if 4 * sum(map(_bytes, state)) < room.least or len(body.nodes) > _MOST_NODES:
        return None
    if not all(x.shape and sizes.static(x.shape) for x in state) or not (shifted := _shifted(body)):
        return None
    rank = state[0].rank
    bases = {ops.unview(x)[0] for x in body.captures()}
    held = [*state, *(x for x in bases if x.rank == rank)]
    # A state that is updated from its own neighbours needs a second array.
    held += [x for x in shifted if x.node and x.node.op.elementwise] or state[:1] * (
        len(state) == 1
    )
    if sum(map(_bytes, held)) < room.least:
        return None
    stencil = _Stencil(state[0].shape, body.nodes, body.results, held, state)
    count = cost.guess(params["count"])
    for steps in (-(-count // -(-count // most)) for most in _STEPS if count >= _STEPS[-1]):
        if cuts := stencil.cuts(room, steps):
            return stencil, cuts, steps
    return None


def is_blocked_in_time(loop: Node, room: Room) -> bool:
    """Or would be, without its checks."""
    return _sweeps(loop, room) is not None


def _group(
    nodes: Sequence[Node], seed: Node, readers: dict[Value, list[Node | None]]
) -> tuple[list[Node], int]:
    """The nodes that can be tiled with `seed`, and where among `nodes` they can all run."""

    def can_join(node: Node) -> bool:
        if not (node.op.elementwise or (node.op in (ops.VIEW, ops.UPDATE) and _is_shift(node))):
            return False
        shape, grid = node.output.shape, seed.output.shape
        return len(shape) == len(grid) and None not in map(gap, shape, grid)

    at = end = nodes.index(seed)
    members, read = {seed}, {ops.unview(x)[0] for x in seed.inputs}
    for position, node in enumerate(nodes[at + 1 : at + _MOST_NODES], at + 1):
        if any(x.node in members for x in node.reads()):
            if not can_join(node):
                break
            members.add(node)
            read.update(ops.unview(x)[0] for x in node.inputs)
            end = position
        elif not read.isdisjoint(overwritten(node)):
            break
    near = nodes[max(at - _MOST_NODES, 0) : end + 1]
    for node in reversed(near):
        if node in members:  # A last update is better made in place, and a last view is free.
            if not node.op.elementwise and members.isdisjoint(readers[node.output]):
                members.remove(node)
        elif can_join(node) and members.issuperset(readers[node.output]):
            members.add(node)
    members -= {x for x in members if x.op is ops.VIEW and x.inputs[0].node not in members}
    return [node for node in near if node in members], end + 1


class _Plan(NamedTuple):
    stencil: _Stencil
    how: Lines | list[_Cut]
    before: list[Node]  # What is left of the block, by where it must run.
    after: list[Node]


def _how(stencil: _Stencil, room: Room) -> Lines | list[_Cut] | None:
    """A line at a time if lines are of a good size, and else in tiles if it is very large."""
    total, (length, *rest) = sum(map(_bytes, stencil.held)), _lengths(stencil.grid)
    if total >= room.lines and (lines := in_lines(stencil.nodes, stencil.outputs)):
        kept = total + sum(_bytes(x) * age for x, age in lines.ages.items())
        is_long = math.prod(rest) * stencil.held[0].dtype.itemsize >= room.row
        if is_long and kept <= room.lines * length and length >= 8 * lines.early:
            return lines
    return stencil.cuts(room) if total >= room.least else None


def _chain(block: Block, nodes: list[Node], room: Room) -> _Plan | None:
    """The first stencil of stencils among some of a block's nodes that is worth tiling."""
    rest = Block([], nodes, block.results)
    least = min(room.least, room.lines)
    shifted = [x for x in _shifted(rest) if x.node in nodes and 8 * _bytes(x) >= least]
    readers, tried = readers_in(rest) if shifted else {}, set[Node]()
    for seed in (x.node for x in shifted if x.node and x.node.op.elementwise):
        if seed in tried:
            continue
        members, end = _group(nodes, seed, readers)
        tried.update(inside := set(members))
        seen = (x.output for x in members if not inside.issuperset(readers[x.output]))
        outputs = list(dict.fromkeys(ops.unview(x)[0] for x in seen))
        saved = [x for x in shifted if x.node in inside and x not in outputs]
        fused = [x for x in outputs if all(r and r.op is ops.REDUCE for r in readers[x])]
        if len(saved) <= len(fused) or not outputs:
            continue
        stencil = _Stencil(seed.output.shape, members, outputs, [*saved, seed.output, outputs[0]])
        if how := _how(stencil, room):
            late, before, after = {x.output for x in members}, [], []
            for node in nodes[:end]:
                if node not in inside and late.isdisjoint(node.reads()):
                    before.append(node)
                elif node not in inside or (node.op is ops.VIEW and node.inputs[0] in outputs):
                    after.append(node)
                    late.update(node.outputs)
            return _Plan(stencil, how, before, after + nodes[end:])
    return None


class _Tiler(Rewriter):
    def __init__(self, room: Room) -> None:
        super().__init__()
        self.room = room

    def inline(self, block: Block, arguments: Sequence[Value] = ()) -> list[Value]:
        self.replaced.update(zip(block.inputs, arguments, strict=True))
        nodes = block.nodes
        while (plan := _chain(block, nodes, self.room)) is not None:
            self.run(plan.before)
            self._tile(plan.stencil, plan.how)
            nodes = plan.after
        self.run(nodes)
        return [self(x) for x in block.results]

    def _tile(self, stencil: _Stencil, how: Lines | list[_Cut]) -> None:
        part = Block([], stencil.nodes, stencil.outputs)
        with at_source(stencil.nodes[-1].source):
            if isinstance(how, Lines):
                made = how.write(self, self.room.cores)
            else:
                made = stencil.tiled(self, how, lambda cropper: cropper.inline(part))
        self.replaced.update(zip(stencil.outputs, made))

    def node(self, node: Node) -> Sequence[Value]:
        if node.op is not ops.LOOP or node.effect or (found := _sweeps(node, self.room)) is None:
            return super().node(node)
        (stencil, cuts, steps), count = found, self.size(node.params["count"])
        axes = [cut.axis.axis for cut in cuts]

        def some_steps(number: Size, state: list[Value]) -> list[Value]:
            def run(cropper: Cropper) -> list[Value]:
                def step(index: Size, parts: list[Value]) -> list[Value]:
                    trip = ops.size_value(number * steps + index)
                    return cropper.inline(node.blocks[0], [trip, *parts])

                cropper.replaced.update(zip(stencil.state, state))
                first = [cropper.cropped(x, axes, given=True) for x in stencil.state]
                return ops.loop(sizes.minimum(steps, count - number * steps), first, step)

            return stencil.tiled(self, cuts, run)

        return ops.loop(sizes.ceildiv(count, steps), list(map(self, node.inputs)), some_steps)


def tile_stencils(graph: Block, room: Room) -> Block:
    loops = (node for node in graph.walk() if node.op is ops.LOOP and not node.effect)
    has_chains = any(_chain(block, block.nodes, room) for block in blocks_of(graph))
    if has_chains or any(_sweeps(loop, room) for loop in loops):
        return _Tiler(room).graph(graph)
    return graph


def _replaces_itself(node: Node, shifted: Sequence[Value]) -> bool:
    """Whether an update of nearly a whole array is computed from its neighbours in that array."""
    if node.op is not ops.UPDATE or node.params["how"] != "set" or node.inputs[0] not in shifted:
        return False
    array, window = node.inputs[0], node.params["window"]
    known = sizes.static(array.shape)
    if not known or min(known) < 2 * REACH or not _is_shift(node):
        return False
    left, seen = [node.inputs[1]], set()
    while left:
        if (x := left.pop()) not in seen and x.node is not None:
            seen.add(x)
            if x.node.op is ops.VIEW and x.node.inputs[0] is array:
                if x.node.params["window"] != window:
                    return True
            elif x.node.op.elementwise:
                left += x.node.inputs
    return False


class _Alternator(Rewriter):
    def __init__(self, updates: set[Node]) -> None:
        super().__init__()
        self.updates = updates

    def node(self, node: Node) -> Sequence[Value]:
        if node not in self.updates:
            return super().node(node)
        (old, new), window = map(self, node.inputs), node.params["window"].map(self.size)
        whole = ops.update(ops.empty(old.shape, old.dtype), new, window)
        rest = Window.whole(old.shape)
        for axis, (start, length) in enumerate(zip(window.starts, window.shape)):
            stop = start + length
            for border in (
                rest.slice(axis, 0, start),
                rest.slice(axis, stop, old.shape[axis] - stop),
            ):
                whole = ops.update(whole, ops.view(old, border), border)
            rest = rest.slice(axis, start, length)
        return [whole]


def alternate_sweeps(graph: Block) -> Block:
    """`u[1:-1] = f(u)` in a loop writes a second array, and copies only the borders."""
    updates = {
        node
        for loop in graph.walk()
        if loop.op is ops.LOOP and (shifted := _shifted(loop.blocks[0]))
        for node in loop.blocks[0].nodes
        if _replaces_itself(node, shifted)
    }
    return _Alternator(updates).graph(graph) if updates else graph
