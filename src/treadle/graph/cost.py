"""Rough measures of size and work, for choosing between schedules."""

from __future__ import annotations

from collections.abc import Callable

from treadle.graph import ops, sizes
from treadle.graph.ir import Block, Node, Value
from treadle.graph.sizes import Size

UNKNOWN = 1024  # What a size is taken to be when nothing is known about it.
TRIPS = 16  # The same for a loop that can stop early.
LONGEST_NARROW_SUM = 512  # A kernel adds up any more float32 terms in float64.

# For float32. Float64 takes half as many again.
_INSTRUCTIONS = {
    "copy": 0, "bitcast": 0, "div": 5, "sqrt": 6, "maximum": 3, "minimum": 3, "floordiv": 80,
    "mod": 80, "exp": 17, "exp_nonpositive": 12, "exp2": 16, "expm1": 19, "sigmoid": 14, "sinh": 26,
    "cosh": 22, "tanh": 16, "log": 17, "log2": 18, "log10": 22, "log1p": 24, "asinh": 35,
    "acosh": 35, "atanh": 30, "sin": 25, "cos": 25, "tan": 25, "asin": 16, "acos": 20, "atan": 24,
    "atan2": 33, "power": 85, "cbrt": 25, "hypot": 20, "erf": 16, "erfc": 52, "lgamma": 800,
    "fmod": 300,
}  # fmt: skip


def instructions(name: str) -> int:
    """Roughly how many vector instructions an elementwise primitive takes."""
    return _INSTRUCTIONS.get(name, 1)


def settled(size: Size, is_known: Callable[[Value], bool], unknown: int = UNKNOWN) -> Size:
    """`size` with a typical value for each symbol that is not known yet."""

    def typical(symbol: Value) -> Size:
        if is_known(symbol):
            return symbol.expr
        if symbol.high is None or not sizes.at_least(ops.FOREVER // 2, guess(symbol.high)):
            return unknown
        return settled(symbol.high, is_known, unknown) // 2

    result: Size = sizes.fold(size, typical)
    return result


def guess(size: Size, unknown: int = UNKNOWN) -> int:
    if isinstance(size, int):
        return size
    result = settled(size, lambda symbol: False, unknown)
    assert isinstance(result, int)
    return result


def is_at_most(work: Size, limit: int) -> bool:
    """Whether it is sure to be. A guess settles most cases much sooner than a proof that fails."""
    return guess(work) <= limit and sizes.at_least(limit, work)


def elements(value: Value, unknown: int = UNKNOWN) -> int:
    return guess(sizes.product(value.shape), unknown)


def even_tile(tile: int, total: Size) -> int:
    """A size near `tile` that divides the total, if any: tiles that are all alike are cheaper."""
    near = sorted(range(tile - tile // 3, tile + tile // 3 + 1), key=lambda n: (abs(n - tile), -n))
    return next((n for n in near if isinstance(total, int) and total % n == 0), tile)


def own_work(node: Node) -> Size:
    """Scalar operations, loads and stores, not counting the node's blocks."""
    op = node.op
    if op.name in ("matmul", "product"):
        return sizes.product(node.output.shape) * node.inputs[0].shape[-1] // 2
    if op.elementwise:
        return sizes.product(node.output.shape) * (1 + instructions(op.name))
    if op in (ops.UPDATE, ops.SCATTER):
        return 2 * sizes.product(node.inputs[1].shape)
    if op in (ops.REDUCE, ops.LAPACK):
        return 2 * sizes.total(sizes.product(x.shape) for x in node.inputs)
    if op is ops.ROUTINE:
        return sizes.product((*node.output.shape, node.params["work"]))
    if op is ops.CALLBACK:
        return 10_000
    if op is ops.DRAW:
        return 32 * sizes.product(node.output.shape)
    return 2 * sizes.product(node.output.shape) if op in (ops.GATHER, ops.CONCAT) else 1


def work(block: Block) -> Size:
    """The work of running a block once. It may name the block's own symbols."""
    parts = []
    for node in block.nodes:
        inner = sizes.total(map(work, node.blocks))
        if node.op is ops.LOOP:
            inner = inner * (TRIPS if node.params["exits"] else node.params["count"])
        parts.append(inner + own_work(node))
    return sizes.total(parts) + 8
