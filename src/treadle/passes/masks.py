"""Keeping masked work elementwise: `z[m] = f(z[m])` becomes `z = where(m, f(z), z)`.

As traced, it lists the mask's true places, gathers, computes and scatters. Computing for every
element is quicker unless `f` is costly, and it fuses. Elementwise nodes never fail, so the elements
outside the mask do no harm. A reduction such as `x[m].sum()` is treated alike.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from treadle.graph import cost, ops, sizes
from treadle.graph.build import emit
from treadle.graph.ir import Block, Node, Value, values_in
from treadle.graph.rewrite import Rewriter
from treadle.graph.window import Window

T = TypeVar("T")

# The instructions that may be spent for each place of the mask, however few of them are true.
_CHEAP = 48
_CHEAP_IN_LOOP = 600  # Where `settling.py` will skip the stretches that have none.


def _is_listing(node: Node | None) -> bool:
    return node is not None and node.op.name == "nonzero"


class _Selection:
    """The values with an axis along a mask's true places that could have its own axes there."""

    def __init__(self, listing: Node) -> None:
        self.listing, self.mask, self.count = listing, listing.inputs[0], listing.params["count"]
        self.spreadable: dict[Value, Node | None] = dict.fromkeys(listing.outputs)
        self.symbols = set(values_in([self.count]))

    def axis(self, value: Value) -> int | None:
        return value.shape.index(self.count) if value.shape.count(self.count) == 1 else None

    def _is_kept_whole(self, node: Node, axis: int) -> bool:
        """Whether a view repeats its array along the places, or else takes them as they are."""
        base, window = node.inputs[0], node.params["window"]
        others = [*window.starts, *(d for step in window.steps for d in step)]
        if not self.symbols.isdisjoint(values_in(others)):
            return False
        if base not in self.spreadable:
            return not any(window.steps[axis]) and (not base.shape or self.count not in base.shape)
        own = base.shape.index(self.count)
        column = [step[own] for step in window.steps]
        walks = window.steps[axis] == Window.whole(base.shape).steps[own]
        return walks and window.starts[own] == 0 and sum(map(bool, column)) == 1

    def is_window(self, array: Value, indices: Sequence[Value]) -> bool:
        """Whether these indices are the mask's places, on axes as long as its own, and ranges."""
        listed = []
        for index, length in zip(indices, array.shape):
            base = ops.unview(index)[0]
            if index not in self.spreadable:
                return False
            if base.node is self.listing:
                listed.append(self.listing.outputs.index(base))
                if self.mask.shape[listed[-1]] != length:
                    return False
            elif not (base.made_by(ops.IOTA) or (base.data is not None and not base.shape)):
                return False
        return sorted(listed) == list(range(self.mask.rank))

    def note(self, node: Node) -> None:
        if len(node.outputs) != 1 or (axis := self.axis(node.output)) is None:
            return
        if node.op is ops.VIEW:
            fits = self._is_kept_whole(node, axis)
        elif node.op is ops.GATHER:
            fits = self.is_window(node.inputs[0], node.inputs[1:])
        else:
            fits = node.op.elementwise or node.op is ops.REDUCE
            fits = fits and all(x in self.spreadable for x in node.inputs)
        if fits:
            self.spreadable[node.output] = node

    def operand(self, node: Node) -> Value | None:
        """What a node stores at the mask's places or reduces over them, if it can be spread."""
        if node.op is ops.SCATTER and node.params["how"] in ("set", "add"):
            array, new, *indices = node.inputs
            ranges = [ops.unview(x)[1].steps for x in indices if ops.unview(x)[0].shape]
            walked = [[k for k, step in enumerate(steps) if any(step)] for steps in ranges]
            once = all([k] in walked for k, n in enumerate(new.shape) if n != 1)
            fits = once and new in self.spreadable and self.is_window(array, indices)
            return new if fits else None
        if node.op is ops.REDUCE and node.inputs[0] in self.spreadable:
            is_exact = node.params["how"] != "mul" or node.output.dtype.kind != "c"
            fits = is_exact and self.axis(node.inputs[0]) in node.params["axes"]
            return node.inputs[0] if fits else None
        return None

    def instructions(self, value: Value) -> int:
        """For each place of the mask."""
        total, seen, left = 0, {value}, [value]
        while left:
            if (node := self.spreadable.get(x := left.pop())) is None:
                continue
            each = 0 if node.op is ops.VIEW else cost.instructions(node.op.name)
            each *= 4 if x.dtype.kind == "c" and node.op not in (ops.add, ops.sub) else 1
            total += each * cost.guess(sizes.product(n for n in x.shape if n != self.count))
            left += [y for y in node.inputs if y not in seen]
            seen.update(node.inputs)
        return total


def _is_elementwise(loop: Node) -> bool:
    """Whether a loop seems to take each element's steps apart from the others'."""
    nodes, index = list(loop.blocks[0].walk()), loop.blocks[0].inputs[0]
    shapes = {node.inputs[0].shape for node in nodes if _is_listing(node)}
    for node in nodes:
        if node.op is ops.VIEW:
            fits = not node.inputs[0].shape or index not in node.reads()
        elif node.op is ops.REDUCE:
            fits = not node.output.shape and node.output.dtype.kind in "bi"
        elif node.op in (ops.GATHER, ops.SCATTER):
            fits = node.inputs[0].shape in shapes and _is_listing(node.inputs[-1].node)
        else:
            fits = node.op.elementwise or node.op in (ops.SIZE, ops.COND) or _is_listing(node)
        if not fits:
            return False
    return len(shapes) == 1


def _find(block: Block, known: list[_Selection], limit: int, sinks: dict[Node, _Selection]) -> None:
    for node in block.nodes:
        if _is_listing(node) and isinstance(node.params["count"], sizes.Expr):
            known = [*known, _Selection(node)]
            continue
        for inner in node.blocks:
            in_loop = _CHEAP_IN_LOOP if node.op is ops.LOOP and _is_elementwise(node) else _CHEAP
            _find(inner, known, in_loop if node.op is ops.LOOP else limit, sinks)
        for selection in known:
            selection.note(node)
            operand = selection.operand(node)
            if operand is not None and selection.instructions(operand) <= limit:
                sinks[node] = selection


class _Spreader(Rewriter):
    def __init__(self, sinks: dict[Node, _Selection]) -> None:
        super().__init__()
        self.sinks = sinks

    def node(self, node: Node) -> Sequence[Value]:
        if (selection := self.sinks.get(node)) is None:
            return super().node(node)
        operand, how = node.inputs[node.op is ops.SCATTER], node.params["how"]
        made: dict[Value, Value] = {}
        new, axis = self._spread(operand, selection, made), operand.shape.index(selection.count)
        mask = self(selection.mask)
        mask = ops.broadcast(mask, new.shape, range(axis, axis + mask.rank))
        if node.op is ops.REDUCE:
            terms = ops.select(mask, new, ops.constant(ops.identity(how, new.dtype)))
            return [ops.reduce(terms, how, _spread_axes(node, selection))]
        indices = [self._spread(x, selection, made) for x in node.inputs[2:]]
        old = ops.gather(array := self(node.inputs[0]), indices)
        new = ops.select(mask, new if how == "set" else ops.add(old, new), old)
        return [ops.scatter(array, new, indices)]  # These indices make it an update.

    def _spread(self, value: Value, selection: _Selection, made: dict[Value, Value]) -> Value:
        if value not in made:
            made[value] = self._spread_anew(value, selection, made)
        return made[value]

    def _spread_anew(self, value: Value, selection: _Selection, made: dict[Value, Value]) -> Value:
        node, places = selection.spreadable[value], self.shape(selection.mask.shape)
        if node is None:
            return ops.iota(places, selection.listing.outputs.index(value))
        is_spread = [x in selection.spreadable for x in node.inputs]
        is_spread[0] &= node.op is not ops.GATHER
        pairs = zip(node.inputs, is_spread)
        inputs = [self._spread(x, selection, made) if own else self(x) for x, own in pairs]
        if node.op is ops.REDUCE:
            return ops.reduce(inputs[0], node.params["how"], _spread_axes(node, selection))
        if node.op is not ops.VIEW:
            return emit(node.op, *inputs, **node.params)[0]
        window, axis = node.params["window"].map(self.size), value.shape.index(selection.count)
        starts, steps, own = window.starts, window.steps, [window.steps[axis]] * len(places)
        if is_spread[0]:
            at, zeros = node.inputs[0].shape.index(selection.count), [0] * len(places)
            starts, steps = _with(starts, at, zeros), tuple(_with(x, at, zeros) for x in steps)
            own = list(Window.whole(inputs[0].shape).steps[at : at + len(places)])
        window = Window(_with(window.shape, axis, places), starts, _with(steps, axis, own))
        return ops.view(inputs[0], window)


def _with(items: Sequence[T], place: int, several: Sequence[T]) -> tuple[T, ...]:
    return (*items[:place], *several, *items[place + 1 :])


def _spread_axes(reduction: Node, selection: _Selection) -> list[int]:
    shape, rank = reduction.inputs[0].shape, selection.mask.rank
    axis = shape.index(selection.count)
    origins = _with(range(len(shape)), axis, [axis] * rank)
    return [k for k, origin in enumerate(origins) if origin in reduction.params["axes"]]


def spread_masks(graph: Block) -> Block:
    sinks: dict[Node, _Selection] = {}
    if any(map(_is_listing, graph.walk())):
        _find(graph, [], _CHEAP, sinks)
    return _Spreader(sinks).graph(graph) if sinks else graph
