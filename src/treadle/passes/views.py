"""Passes that decide what a view or a concatenation reads from."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from treadle.graph import cost, ops, sizes
from treadle.graph.analysis import blocks_of, harmless, overwritten, readers_in
from treadle.graph.build import emit
from treadle.graph.ir import Block, Node, Value
from treadle.graph.rewrite import Rewriter
from treadle.graph.window import Window

_DEEPEST = 40
_LARGE = 1 << 16
_MOST_FUSED_PIECES = 3


def _sinkable(block: Block, volatile: set[Value]) -> set[Node]:
    """The elementwise nodes that are only seen through views, which cover no element twice."""
    readers = readers_in(block)
    seen: dict[Node, tuple[list[Window], int]] = {}
    for node in reversed(block.nodes):
        if not (node.op.elementwise and node.output.shape):
            continue
        # A product's epilogue is free where it is, and an old array must be read in time.
        if any(x.made_by(ops.MATMUL) or ops.unview(x)[0] in volatile for x in node.inputs):
            continue
        windows: list[Window] = []
        depth = 0
        for reader in readers[node.output]:
            if reader is not None and reader.op is ops.VIEW:
                windows.append(reader.params["window"])
            elif reader in seen and reader is not None:
                windows += seen[reader][0]
                depth = max(depth, seen[reader][1] + 1)
            else:
                break
        else:
            windows = list(dict.fromkeys(windows))
            covered = sizes.total(sizes.product(window.shape) for window in windows)
            once = len(windows) == 1 or sizes.at_least(sizes.product(node.output.shape), covered)
            if once and depth < _DEEPEST and all(window.is_injective() for window in windows):
                seen[node] = windows, depth
    return set(seen)


def _generated(graph: Block, volatile: set[Value]) -> set[Node]:
    """Large, cheap elementwise nodes whose operands only repeat smaller arrays, as masks do."""
    costs: dict[Node | None, int] = {}
    for node in graph.walk():
        if node.op.elementwise and cost.elements(node.output) >= _LARGE:
            leaves = [ops.unview(x) for x in node.inputs if x.node not in costs]
            total = cost.instructions(node.op.name) + sum(costs.get(x.node, 0) for x in node.inputs)
            if total <= 4 and all(w.repeated_axes() and x not in volatile for x, w in leaves):
                costs[node] = total
    return {node for node in costs if node is not None}


def _is_fused(concat: Node, readers: list[Node | None]) -> bool:
    """Whether its readers should pick from the pieces, rather than have them copied together."""
    computed = any(x.node is not None and x.node.op.elementwise for x in concat.inputs)
    pointwise = all(r is not None and (r.op.elementwise or r.op is ops.REDUCE) for r in readers)
    shape = concat.output.shape
    # Along a short last axis, as of a state's components, every vector would have to choose.
    short = sizes.at_least(8, sizes.product(shape[concat.params["axis"] :]))
    tiny = short or sizes.at_least(32, sizes.product(shape))
    return pointwise and len(concat.inputs) <= _MOST_FUSED_PIECES and not (computed or tiny)


class _Views(Rewriter):
    def __init__(self, graph: Block) -> None:
        super().__init__()
        volatile = {x for node in graph.walk() for x in overwritten(node)}
        self.sunk: set[Node] = set()
        self.copied: set[Node] = set()
        self.generated = _generated(graph, volatile)
        for block in blocks_of(graph):
            self.sunk |= _sinkable(block, volatile)
            concats = [node for node in block.nodes if node.op is ops.CONCAT]
            readers = readers_in(block) if concats else {}
            self.copied.update(n for n in concats if not _is_fused(n, readers[n.output]))

    def node(self, node: Node) -> Sequence[Value]:
        maker = node.inputs[0].node if node.op is ops.VIEW else None
        # A tile of a mask is computed where it is needed, and the whole is never stored.
        is_tile = maker in self.generated and node.params["window"].is_injective()
        if maker in self.sunk or is_tile:
            return [self._seen(node.inputs[0], node.params["window"].map(self.size), {})]
        if node in self.copied:
            return [self._written([self(x) for x in node.inputs], node.params["axis"])]
        return super().node(node)

    def _seen(self, value: Value, window: Window, made: dict[Value, Value]) -> Value:
        node = value.node
        if node is None or not (node in self.sunk or node in self.generated):
            return ops.view(self(value), window)
        if value not in made:
            operands = [self._seen(x, window, made) for x in node.inputs]
            made[value] = emit(node.op, *operands, **node.params)[0]
        return made[value]

    def _written(self, pieces: list[Value], axis: int) -> Value:
        """A concatenation as updates, each of which fuses with whatever computes its piece."""
        first, ends = pieces[0], ops.offsets(pieces, axis)
        whole = ops.empty((*first.shape[:axis], ends[-1], *first.shape[axis + 1 :]), first.dtype)
        # A loop can stack its outputs straight into an array that is still empty.
        for piece, start in sorted(zip(pieces, ends), key=lambda p: not p[0].made_by(ops.LOOP)):
            window = Window.whole(whole.shape).slice(axis, start, piece.shape[axis])
            whole = ops.update(whole, piece, window)
        return whole


def resolve_views(graph: Block) -> Block:
    """Push views down to what is in memory, and turn most concatenations into updates."""
    rewriter = _Views(graph)
    has_work = rewriter.sunk or rewriter.copied or rewriter.generated
    return rewriter.graph(graph) if has_work else graph


def _endangered(block: Block) -> set[Node]:
    """The views that are still read when, or after, the array under them is overwritten."""
    found: set[Node] = set()
    made: set[Node] = set()
    writers: dict[Value, list[Node]] = defaultdict(list)
    older: dict[Node, set[Node]] = {}
    views_of: dict[Value, set[Node]] = defaultdict(set)

    def read(value: Value, reader: Node | None) -> None:
        view = value.made_by(ops.VIEW)
        if view is None or view not in made:
            return
        for writer in writers.get(view.inputs[0], ()):
            together = writer is reader and writer.op is not ops.COND
            safe = together and harmless(view.params["window"], writer.params.get("window"))
            if view in older[writer] and not safe:
                found.add(view)

    for node in block.nodes:
        if node.op is ops.VIEW and node.output.shape and node.params["window"].is_injective():
            made.add(node)
            views_of[node.inputs[0]].add(node)
        for target in overwritten(node):
            writers[target].append(node)
            older.setdefault(node, set()).update(views_of[target])
        for value in node.reads():
            read(value, node)
    for value in block.results:
        read(value, None)
    return found


class _Snapshots(Rewriter):
    def __init__(self, views: set[Node], stacked: dict[Block, list[Value]]) -> None:
        super().__init__()
        self.views, self.stacked = views, stacked

    def node(self, node: Node) -> Sequence[Value]:
        outputs = super().node(node)
        return [ops.copy(outputs[0])] if node in self.views else outputs

    def inline(self, block: Block, arguments: Sequence[Value] = ()) -> list[Value]:
        given = dict(zip(block.inputs, arguments))
        copies = {x: ops.copy(given[x]) for x in self.stacked.get(block, ())}
        results, carried = super().inline(block, arguments), len(arguments) - 1
        pairs = enumerate(zip(block.results, results))
        return [copies.get(old, new) if k >= carried else new for k, (old, new) in pairs]


def snapshot_views(graph: Block) -> Block:
    """Copy a view before its array is updated, so that the whole array need not be.

    Likewise stack a carry's old value at the start of a trip, so that the new one can replace it.
    """
    views = set().union(*map(_endangered, blocks_of(graph)))
    stacked = {
        body: [y for y in body.results[len(body.inputs) - 1 :] if y.shape and y in body.inputs]
        for body in (node.blocks[0] for node in graph.walk() if node.op is ops.LOOP)
    }
    return _Snapshots(views, stacked).graph(graph) if views or any(stacked.values()) else graph
