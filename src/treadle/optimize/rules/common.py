"""What the rules share: reading a matched node, and working without axes that only repeat."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from treadle.graph import ops, sizes
from treadle.graph.ir import Value
from treadle.graph.sizes import Shape
from treadle.graph.window import Window

LARGEST_WEIGHT = 2**21  # The most elements in a constant that a rule makes.


def param(x: Value, name: str) -> Any:
    """A parameter of the node that made a matched value."""
    assert x.node is not None
    return x.node.params[name]


def operands(x: Value) -> tuple[Value, ...]:
    assert x.node is not None
    return x.node.inputs


def remake(x: Value, inputs: list[Value]) -> Value:
    """The node that made `x`, on other operands."""
    assert x.node is not None
    return ops.emit(x.node.op, *inputs, **x.node.params)[0]


def repeated_axes(x: Value) -> set[int]:
    """The axes along which `x` does not vary."""
    node = x.made_by(ops.VIEW)
    repeated = node.params["window"].repeated_axes() if node else ()
    return {*repeated, *(k for k, n in enumerate(x.shape) if n == 1)}


def squeeze(x: Value, axes: set[int]) -> Value:
    """`x` without some of its repeated axes."""
    kept = [k for k in range(x.rank) if k not in axes]
    return ops.transpose(x, kept)


def is_filled(shape: Shape) -> bool:
    return all(sizes.at_least(n, 1) for n in shape)


def is_inside(window: Window, shape: Shape) -> bool:
    spans = zip(map(window.span, range(len(shape))), shape)
    return all(sizes.at_least(low, 0) and sizes.at_least(n - 1, high) for (low, high), n in spans)


def can_squeeze(values: list[Value], axes: set[int]) -> bool:
    """Whether the elements exist even when a repeated axis is empty, and nobody would read them."""
    for x in values:
        base, window = ops.unview(x)
        if not is_filled(tuple(x.shape[k] for k in axes)) and not is_inside(window, base.shape):
            return False
    return True


def _shared_batch(factors: list[Value]) -> set[int]:
    """The batch axes along which every factor is the same matrix."""
    axes = {k for k in range(factors[0].rank - 2) if all(k in repeated_axes(x) for x in factors)}
    return axes if not axes or can_squeeze(factors, axes) else set()


def once(make: Callable[..., Value], *factors: Value) -> Value:
    """`make(*factors)`, done once for all the batch entries that have the same factors."""
    axes, rank = _shared_batch(list(factors)), factors[0].rank
    if not axes:
        return make(*factors)
    small = make(*(squeeze(x, axes) for x in factors))
    shape = (*factors[0].shape[:-2], *small.shape[-2:])
    return ops.broadcast(small, shape, [k for k in range(rank) if k not in axes])
