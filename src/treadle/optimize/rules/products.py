"""Rules that make larger matrix products: from several small ones, or from sums of multiples."""

from __future__ import annotations

from treadle.graph import ops, sizes
from treadle.graph.analysis import is_widened
from treadle.graph.dtypes import real_of
from treadle.graph.ir import Node, Value
from treadle.graph.sizes import Size
from treadle.optimize.cost import TILE_ROWS, UNROLLED
from treadle.optimize.egraph import Stage
from treadle.optimize.guards import may_underflow
from treadle.optimize.patterns import Outcome, rule
from treadle.optimize.region import Region
from treadle.optimize.rules.common import (
    LARGEST_WEIGHT,
    can_squeeze,
    is_filled,
    once,
    param,
    repeated_axes,
    squeeze,
)
from treadle.optimize.rules.slices import partial_axes

_NARROW = 16  # Fewer columns than this leave part of a register tile idle.
_SHALLOW = 32  # With a shorter inner axis, writing a product costs as much as computing it.
_LONG_SUM = 4096  # Past this, a product's running float32 sums are less accurate than a reduction.
_JOINED_LAYER = 1 << 17  # Outside a loop, joining weights of more elements gains nothing.
_MOST_MERGED = 32


def _join(pieces: list[Value], axis: int) -> Value:
    """Concatenate matrices along their rows (-2) or columns (-1)."""
    return once(lambda *small: ops.concat(small, small[0].rank + axis), *pieces)


def _weight(pieces: list[Value]) -> int:
    """How many constant elements joining these would copy, or too many if it would widen any."""
    if any(is_widened(ops.unview(x)[0]) for x in pieces):
        return LARGEST_WEIGHT + 1
    return sum(data.size for x in pieces if (data := ops.unview(x)[0].data) is not None)


def _siblings(g: Region, root: Value, side: int) -> list[Node]:
    """The program's products with this one's operand on this side, that can run when it does."""
    assert root.node is not None
    shared, own = root.node.inputs[side], root.node.inputs[1 - side]
    readers = g.readers.get(shared, [])
    if len(readers) < 2 or root.node not in readers[:_MOST_MERGED]:
        return []
    facts = g.find(root).facts
    return [
        node
        for node in readers[:_MOST_MERGED]
        if node.op is ops.MATMUL
        and node not in g.fixed
        and node.inputs[side] is shared
        and g.find(node.output).facts == facts
        and g.stage(node.inputs[1 - side]) == g.stage(own)
        and not partial_axes(g, node.output)
    ]


def _merge(g: Region, root: Value, side: int) -> Outcome:
    products = _siblings(g, root, side)
    if len(products) < 2 or products[0] is not root.node:
        return None
    shared, others = products[0].inputs[side], [node.inputs[1 - side] for node in products]
    rows, inner, columns = map(
        g.estimates.size, (root.shape[-2], shared.shape[side - 1], root.shape[-1])
    )
    thin = rows < TILE_ROWS or columns < _NARROW
    readers = (reader for node in products for reader in g.readers.get(node.output, ()))
    if not thin and (side == 1 or any(reader.op.elementwise for reader in readers)):
        return None  # Each already fills the registers, and would lose its fused epilogue.
    # A model's layers are many, and each program would hold its own joined copy of them all.
    most = LARGEST_WEIGHT >> 3 * (not thin) if g.stage(root) == Stage.STEPWISE else _JOINED_LAYER
    if rows * inner * columns <= UNROLLED or _weight(others) > most:
        return None
    joined = _join(others, -1 - side)
    merged = ops.matmul(joined, shared) if side else ops.matmul(shared, joined)
    axis = root.rank - 1 - side
    return [
        (node.output, ops.narrow(merged, axis, start, node.output.shape[axis]))
        for node, start in zip(products, ops.offsets(others, axis))
    ]


@rule("merge-shared-left", "(matmul)", exact=False)
def merge_shared_left(g: Region, root: Value) -> Outcome:
    """`x @ Wq`, `x @ Wk` and `x @ Wv` are slices of one product."""
    return _merge(g, root, 0)


@rule("merge-shared-right", "(matmul)", exact=False)
def merge_shared_right(g: Region, root: Value) -> Outcome:
    """`x @ W` and `y @ W` read `W` once if `x` and `y` are stacked."""
    return _merge(g, root, 1)


@rule("stack-products", "(add _ last:(matmul a _))", exact=False)
def stack_products(g: Region, root: Value, last: Value, a: Value) -> Value | None:
    """A sum of shallow products is one deep one. For shifted windows, that is im2col."""
    reader = g.sole_reader(root)
    if g.estimates.size(a.shape[-1]) >= _SHALLOW or not g.is_original(root):
        return None
    if reader and reader.op is ops.add and all(map(_is_sum_or_product, reader.inputs)):
        return None  # The whole sum is taken at once.
    products, rest, stack = [], [], [root]
    while stack:
        x = stack.pop()
        node = x.node if x.node not in g.fixed and (x is root or g.sole_reader(x)) else None
        if node is not None and g.made_by(x, ops.add) is node:
            stack += reversed(node.inputs)
        elif node is not None and g.made_by(x, ops.MATMUL) is node:
            products.append(node)
        else:
            rest.append(x)
    lefts, rights = ([node.inputs[k] for node in products] for k in (0, 1))
    # In a loop, a product that needs no carry is better left to be batched over the steps.
    stages = {g.stage(node.output) for node in products}
    if len(products) < 3 or len(stages) > 1 or products[-1].output is not last or len(rest) > 1:
        return None
    if _weight(lefts + rights) > LARGEST_WEIGHT:
        return None
    total = ops.matmul(_join(lefts, -1), _join(rights, -2))
    return ops.add(total, rest[0]) if rest else total


def _is_sum_or_product(x: Value) -> bool:
    return bool(x.made_by(ops.add) or x.made_by(ops.MATMUL))


@rule("batch-into-rows", "(matmul a b)", exact=False)
def batch_into_rows(g: Region, root: Value, a: Value, b: Value) -> Value | None:
    """Many short matrices times the same one are one tall matrix times it."""
    batch = set(range(root.rank - 2))
    if not batch or not batch <= repeated_axes(b) or not can_squeeze([b], batch):
        return None
    if g.estimates.size(a.shape[-2]) >= TILE_ROWS or g.stage(root) == Stage.STEPWISE:
        return None
    tall = ops.reshape(a, (sizes.product(a.shape[:-1]), a.shape[-1]))
    return ops.reshape(ops.matmul(tall, squeeze(b, batch)), root.shape)


def _contract(a: Value, b: Value, summed: tuple[int, ...]) -> Value | None:
    """The sum of `a * b` as a matrix product, if each repeats on an axis of the other."""
    kept = [k for k in range(a.rank) if k not in summed]
    in_a, in_b = repeated_axes(a), repeated_axes(b)
    rows = [k for k in kept if k in in_b and k not in in_a]
    columns = [k for k in kept if k in in_a and k not in in_b]
    if not rows or not columns:
        return None
    if rows[0] > columns[0]:
        a, b, rows, columns = b, a, columns, rows
    if not (can_squeeze([a], set(columns)) and can_squeeze([b], set(rows))):
        return None
    batch = [k for k in kept if k not in rows + columns]

    def extent(axes: list[int] | tuple[int, ...]) -> Size:
        return sizes.product(a.shape[k] for k in axes)

    # NumPy adds pairwise along the last axis, and in a plain loop along the others.
    length = extent(summed)
    if real_of(a.dtype).itemsize == 4 and a.dtype.kind in "fc":
        bounded = sizes.at_least(_LONG_SUM, length)
        if not bounded and (isinstance(length, int) or a.rank - 1 in summed):
            return None
    outer = [a.shape[k] for k in batch]
    left = ops.reshape(ops.transpose(a, [*batch, *rows, *summed]), [*outer, extent(rows), length])
    right = ops.transpose(b, [*batch, *summed, *columns])
    product = ops.matmul(left, ops.reshape(right, [*outer, length, extent(columns)]))
    order = batch + rows + columns
    product = ops.reshape(product, [a.shape[k] for k in order])
    return ops.transpose(product, [order.index(k) for k in kept])


@rule("find-matmul", "(reduce (mul a b))", exact=False)
def find_matmul(g: Region, root: Value, a: Value, b: Value) -> Value | None:
    """Broadcast, multiply and sum. If an operand is a sliding window, its reshape is im2col."""
    if param(root, "how") != "add" or a.key > b.key:
        return None
    return _contract(a, b, param(root, "axes"))


@rule("find-weighted-matmul", "(reduce (mul (mul a b) c))", exact=False, guarded=True)
def find_weighted_matmul(g: Region, root: Value, a: Value, b: Value, c: Value) -> Value | None:
    """A third factor joins the operand whose axes it shares."""
    axes = repeated_axes(a) & repeated_axes(c)
    if param(root, "how") != "add" or not axes or not can_squeeze([a, c], axes):
        return None
    if not is_filled(tuple(a.shape[k] for k in axes)) and axes & set(param(root, "axes")):
        return None
    if may_underflow([a, c]):
        return None
    small = ops.mul(squeeze(a, axes), squeeze(c, axes))
    both = ops.broadcast(small, a.shape, [k for k in range(a.rank) if k not in axes])
    return _contract(both, b, param(root, "axes"))


RULES = [
    merge_shared_left,
    merge_shared_right,
    stack_products,
    batch_into_rows,
    find_matmul,
    find_weighted_matmul,
]
