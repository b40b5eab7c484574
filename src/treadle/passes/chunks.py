"""Batching the products in a loop that do not depend on its carries.

A projection of each step's input is a matrix-vector product, bound by reading the weights. Done for
a chunk of steps at once it is bound by arithmetic, and still needs memory for one chunk alone.
"""

from __future__ import annotations

from collections.abc import Sequence

from treadle.graph import cost, ops, sizes
from treadle.graph.build import emit
from treadle.graph.ir import Block, Node, Value, values_in
from treadle.graph.rewrite import Rewriter
from treadle.graph.sizes import Size
from treadle.graph.slicing import is_affine, over_trips
from treadle.graph.window import Window

_BATCH = 16  # The rows of one step, if their number is not known.
_CHUNK_ROWS = 192
_CHUNK_BYTES = 48 << 10


def _by_step(body: Block) -> set[Value]:
    """The arrays that are a window sliding with the index over a fixed one, or made of those."""
    index = body.inputs[0]
    local = {*body.inputs, *(x for node in body.nodes for x in node.outputs)}
    found: set[Value] = set()
    for node in body.nodes:
        if node.op is ops.VIEW and (node.inputs[0] in found or node.inputs[0] not in local):
            window = node.params["window"]
            fixed = values_in([*window.shape, *(d for step in window.steps for d in step)])
            slides = node.inputs[0] in found and index in values_in(window.starts)
            if is_affine(window.starts, index, local) and local.isdisjoint(fixed) and not slides:
                found.add(node.output)
        elif node.op.elementwise and all(x in found or x not in local for x in node.inputs):
            found.add(node.output)
    return found


def _batchable(loop: Node) -> list[Node]:
    body = loop.blocks[0]
    products = [node for node in body.nodes if node.op is ops.MATMUL and node.output.rank == 2]
    if not products or loop.params["exits"] or ops.varying_sizes(body):
        return []
    if cost.guess(loop.params["count"]) < 8 or loop.params["hints"].tiles:
        return []
    by_step, outside = _by_step(body), set(body.captures())

    def gains(node: Node) -> bool:
        a, b = node.inputs
        rows, weights = (a, b) if a in by_step else (b, a)
        few = cost.guess(a.shape[0] if rows is a else b.shape[1], _BATCH) <= 48
        few = few and cost.elements(node.output, _BATCH) > 0
        return rows in by_step and weights in outside and few and cost.elements(weights) >= 1024

    return list(filter(gains, products))


class _Chunker(Rewriter):
    def node(self, node: Node) -> Sequence[Value]:
        products = _batchable(node) if node.op is ops.LOOP else []
        if not products:
            return super().node(node)
        body, count = node.blocks[0], self.size(node.params["count"])
        carried, options = len(node.inputs), {k: node.params[k] for k in ("reverse", "hints")}
        rows = max(min(cost.guess(n, _BATCH) for n in p.output.shape) for p in products)
        size = sum(cost.elements(p.output, _BATCH) * p.output.dtype.itemsize for p in products)
        chunk = max(
            _CHUNK_ROWS // rows // (2 if rows == 1 else 1), _CHUNK_BYTES // size // 12 * 12, 2
        )

        def outer(number: Size, state: list[Value]) -> list[Value]:
            start = number * chunk
            length = sizes.minimum(chunk, count - start)
            batched = {p: self._product(p, body, start, length) for p in products}

            def inner(offset: Size, carries: list[Value]) -> list[Value]:
                self.replaced.update(zip(body.inputs, [ops.size_value(start + offset), *carries]))
                for each in body.nodes:
                    if each in batched:
                        self.replaced[each.output] = ops.pick(batched[each], 0, offset)
                    else:
                        self.run([each])
                return [self(x) for x in body.results]

            results = ops.loop(length, state[:carried], inner, **options)
            return results[:carried] + [
                ops.update(whole, piece, Window.whole(whole.shape).slice(0, start, length))
                for whole, piece in zip(state[carried:], results[carried:])
            ]

        tapes = [ops.empty(self.shape(y.shape), y.dtype) for y in node.outputs[carried:]]
        init = [*map(self, node.inputs), *tapes]
        return ops.loop(sizes.ceildiv(count, chunk), init, outer, reverse=node.params["reverse"])

    def _product(self, node: Node, body: Block, start: Size, length: Size) -> Value:
        """A product's results for a chunk of steps, stacked."""
        by_step, index = _by_step(body), body.inputs[0]
        made: dict[Value, Value] = {}

        def stacked(value: Value) -> Value:
            if value not in by_step or value.node is None:
                return ops.broadcast(self(value), (length, *self.shape(value.shape)))
            if value not in made:
                if value.node.op is ops.VIEW:
                    made[value] = slide(value.node.inputs[0], value.node.params["window"])
                else:
                    made[value] = emit(
                        value.node.op, *map(stacked, value.node.inputs), **value.node.params
                    )[0]
            return made[value]

        def slide(base: Value, window: Window) -> Value:
            inner = window.map(
                lambda n: sizes.fold(n, lambda s: s.expr if s is index else self.size(s.expr))
            )
            wide = over_trips(inner, index, start, length)
            if base not in by_step:
                return ops.view(self(base), wide)
            steps = tuple((int(k == 0), *step) for k, step in enumerate(wide.steps))
            return ops.view(stacked(base), Window(wide.shape, (0, *wide.starts), steps))

        a, b = node.inputs
        order = [0, 1, 2] if a in by_step else [0, 2, 1]
        rows = ops.transpose(stacked(a if a in by_step else b), order)
        weights = self(b) if a in by_step else ops.transpose(self(a), [1, 0])
        flat = ops.matmul(ops.reshape(rows, (length * rows.shape[1], rows.shape[2])), weights)
        return ops.transpose(ops.reshape(flat, (*rows.shape[:2], weights.shape[1])), order)


def batch_products(graph: Block) -> Block:
    if not any(node.op is ops.LOOP and _batchable(node) for node in graph.walk()):
        return graph
    return _Chunker().graph(graph)
