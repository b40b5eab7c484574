"""Matrix products whose batch axes are folded away, so that many small ones become one."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.graph import ops, sizes
from treadle.graph.ir import Node, Value
from treadle.transforms.windows import box_lengths, walked_axes


def flipped(x: Value) -> Value:
    """`x` with its last two axes exchanged."""
    return ops.move_axis(x, x.rank - 1, x.rank - 2)


def product_under(x: Value) -> Node | None:
    """The matrix product of which `x` is the whole, with its axes in any order."""
    base, window = ops.unview(x)
    node = base.made_by(ops.MATMUL)
    return node if node and box_lengths(window) == base.shape else None


def _into_rows(x: Value, axes: Sequence[int]) -> Value:
    """A stack of matrices, with these batch axes merged into the rows."""
    rest = [a for a in range(x.rank - 2) if a not in axes]
    rows = sizes.product(x.shape[a] for a in [*axes, x.rank - 2])
    moved = ops.transpose(x, [*rest, *axes, x.rank - 2, x.rank - 1])
    return ops.reshape(moved, [*(x.shape[a] for a in rest), rows, x.shape[-1]])


def _shared_axes(x: Value) -> list[int]:
    return [a for a in ops.unview(x)[1].repeated_axes() if a < x.rank - 2]


def product(a: Value, b: Value) -> Value:
    """`a @ b`, where the matrices of one operand that meet the same matrix are joined."""
    shared = _shared_axes(b)
    if not shared:
        is_vector = b.shape[-1] == 1  # Joining wider columns would take a transposing copy.
        if is_vector and _shared_axes(a):
            return flipped(product(flipped(b), flipped(a)))
        return ops.matmul(a, b)
    rest = [k for k in range(a.rank - 2) if k not in shared]
    window = ops.unview(b)[1]
    for axis in reversed(shared):
        window = window.pick(axis, 0)
    joined = ops.matmul(_into_rows(a, shared), ops.view(ops.unview(b)[0], window))
    order = [*rest, *shared, a.rank - 2]
    split = ops.reshape(joined, [*(a.shape[k] for k in order), b.shape[-1]])
    return ops.transpose(split, [*(order.index(k) for k in range(a.rank - 1)), a.rank - 1])


def summed(x: Value, axes: Sequence[int]) -> Value:
    """The sum along `axes`. A sum of matrix products is one product with a longer inner axis."""
    base, window = ops.unview(x)
    node = product_under(x)
    walkers = (walked_axes(window) or {}) if node else {}
    batch = [a for a in range(base.rank - 2) if walkers.get(a) in axes]
    if node is None or not batch or len(batch) != len(axes):
        return ops.reduce(x, "add", axes)
    a, b = node.inputs
    whole = ops.matmul(flipped(_into_rows(flipped(a), batch)), _into_rows(b, batch))
    for axis in sorted(axes, reverse=True):
        window = window.pick(axis, 0)
    shape = [1 if k in batch else n for k, n in enumerate(base.shape)]
    return ops.view(ops.reshape(whole, shape), window)
