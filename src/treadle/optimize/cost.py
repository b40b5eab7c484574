"""What a node costs, in cycles of one core. Only comparisons matter, so the model is coarse.

It follows the scheduler: views are free, and elementwise nodes and reductions fuse, so they cost
their arithmetic alone. Memory is paid for where fusion stops: by the product, reshape or
broadcast that needs its operand stored.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

from treadle.graph import ops, sizes
from treadle.graph.cost import UNKNOWN
from treadle.graph.ir import Block, Node, Value, values_in
from treadle.graph.sizes import Size

BYTES_PER_CYCLE = 16
VECTOR_BYTES = 32
LAUNCH = 40  # Starting a kernel.
BOOKKEEPING = 1e-3  # Of two forms with the same work, the one with fewer nodes is better.
TILE_ROWS = 6  # With fewer rows than this, a product waits for its right operand.
UNROLLED = 512  # A product of at most this many multiplications stays in registers.

# In multiplications. Every other elementwise operation counts as one.
_WEIGHTS = {
    name: weight
    for weight, names in {
        5: "div sqrt",
        15: "exp exp2 expm1 log log2 log10 log1p floordiv mod fmod hypot",
        25: "sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh erf erfc cbrt",
        60: "power lgamma",
    }.items()
    for name in names.split()
}


class Estimates:
    """Plausible numbers for sizes: a symbol is what `known` says, or typical within its bounds."""

    def __init__(self, known: Mapping[Value, int] | None = None) -> None:
        self.known = dict(known or {})

    def size(self, size: Size) -> int:
        return size if isinstance(size, int) else max(self._number(size), 0)

    def count(self, shape: Iterable[Size]) -> int:
        return math.prod(map(self.size, shape))

    def trips(self, loop: Node, unbounded: int = UNKNOWN) -> int:
        count = self.size(loop.params["count"])
        return min(count, unbounded) if count == ops.FOREVER else count

    def _number(self, size: Size) -> int:
        return int(sizes.fold(size, self._symbol))

    def _symbol(self, symbol: Value) -> int:
        if symbol not in self.known:
            low = 0 if symbol.low is None else self._number(symbol.low)
            high = ops.FOREVER if symbol.high is None else self._number(symbol.high)
            self.known[symbol] = max(low, UNKNOWN) if high >= 2**32 else (low + high + 1) // 2
        return self.known[symbol]


def product_cycles(m: int, k: int, n: int, itemsize: int, packed: bool = False) -> float:
    """`[m, k] @ [k, n]`. A right operand that is not `packed` already is packed at run time."""
    if m * k * n <= UNROLLED:
        return m * k * n / 4
    lanes = VECTOR_BYTES / max(itemsize, 4)
    moved = m * k + m * n
    if n == 1 or m < TILE_ROWS:
        return max(m * k * n / (2 * lanes), (moved + k * n) * itemsize / BYTES_PER_CYCLE)
    moved += 0 if packed else 2 * k * n
    return m * k * math.ceil(n / (2 * lanes)) + moved * itemsize / BYTES_PER_CYCLE


def guard_cycles(product: Value, estimates: Estimates) -> float:
    """Looking for an overflow in a product, which must be stored for that."""
    return 3 * (LAUNCH + estimates.count(product.shape) * product.dtype.itemsize / BYTES_PER_CYCLE)


def is_constant(x: Value) -> bool:
    """Whether `x` is a constant, or a view of one at a fixed place."""
    if (view := x.made_by(ops.VIEW)) is None:
        return x.data is not None
    return view.inputs[0].data is not None and not values_in(view.params["window"].starts)


def cycles(node: Node, estimates: Estimates, batched: int = 1) -> float:
    """The cost of a node. A product may be `batched` over that many steps of a loop."""
    op, out = node.op, node.outputs[0] if node.outputs else None
    if out is None or node.blocks:
        return 0

    def traffic(x: Value) -> float:
        return estimates.count(x.shape) * x.dtype.itemsize / BYTES_PER_CYCLE

    def storing(x: Value) -> float:
        while x.node is not None and x.node.op is ops.VIEW:
            if x.node.params["window"].repeated_axes():
                return 0  # The broadcast has paid.
            x = x.node.inputs[0]
        fused = x.shape and x.node is not None and x.node.op.elementwise
        return LAUNCH + 2 * traffic(x) if fused else 0

    def arithmetic(x: Value) -> float:
        return max(estimates.count(x.shape) * max(x.dtype.itemsize, 4) / VECTOR_BYTES, 1) / 2

    if op is ops.VIEW:
        spread = node.inputs[0].shape and node.params["window"].repeated_axes()
        return BOOKKEEPING + (storing(node.inputs[0]) if spread else 0)
    if op.elementwise:
        return _WEIGHTS.get(op.name, 1) * arithmetic(node.inputs[-1])
    if op is ops.REDUCE:
        # Each result is a chain of dependent steps, which no register tile shares.
        return LAUNCH + 3 * arithmetic(node.inputs[0]) + traffic(out)
    if op is ops.MATMUL:
        a, b = node.inputs
        m, k, n = map(estimates.size, (*a.shape[-2:], b.shape[-1]))
        each = product_cycles(m * batched, k, n, a.dtype.itemsize, is_constant(b)) / batched
        work = estimates.count(a.shape[:-2]) * each
        return work if work <= UNROLLED / 4 else LAUNCH + work + storing(a) + storing(b)
    if op is ops.RESHAPE:
        x = node.inputs[0]
        return 1 + storing(x) + (LAUNCH + 2 * traffic(out) if x.made_by(ops.VIEW) else 0)
    if op is ops.CONCAT:
        return LAUNCH * len(node.inputs) + 2 * traffic(out)
    if op in (ops.UPDATE, ops.SCATTER):
        return 2 * traffic(node.inputs[1])
    return 0 if op is ops.EMPTY else traffic(out)


def flops(block: Block, estimates: Estimates) -> int:
    """Arithmetic operations in one run: a product has 2mnk, and any other element one.

    A branch counts as its costliest case, and a loop with no bound as one trip.
    """
    total = 0
    for node in block.nodes:
        if node.op in (ops.LOOP, ops.COND):
            trips = estimates.trips(node, unbounded=1) if node.op is ops.LOOP else 1
            total += trips * max(flops(inner, estimates) for inner in node.blocks)
        elif node.op is ops.MATMUL:
            total += 2 * estimates.count((*node.output.shape, node.inputs[0].shape[-1]))
        elif node.op is ops.REDUCE or (node.op.elementwise and node.op is not ops.copy):
            total += estimates.count(node.inputs[0].shape)
    return total
