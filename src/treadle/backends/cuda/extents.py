"""How large things are: at most, for memory, and typically, for choosing a team."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable

from treadle.backends.cuda import record, tuning
from treadle.backends.cuda.instructions import Scope
from treadle.graph import cost, ops, sizes
from treadle.graph.independence import why_not_parallel
from treadle.graph.ir import Block, Node, Value
from treadle.graph.sizes import Atom, Compound, Size, Symbol
from treadle.lower.fusion import domain, is_virtual
from treadle.lower.nest import PRODUCT

_LARGEST_BOUND = 1 << 24  # A bound above this says how wide an integer is, and not how large.
_Range = tuple[Size | None, Size | None]


def typical(shape: Iterable[Size]) -> int:
    """About how many elements an array has."""
    lengths = ((sizes.upper_bound(n), n) for n in shape)
    return math.prod(
        max(min(cost.guess(n), cost.UNKNOWN), 2) if most is None else most for most, n in lengths
    )


def width(block: Block) -> int:
    """The most threads that some step of a block could keep busy."""
    widest = 1
    for node in block.nodes:
        if node.op is ops.UPDATE and node.inputs[1].made_by(ops.LOOP):
            continue  # The loop builds its result in place.
        inner = max(map(width, node.blocks), default=1)
        if node.op is ops.LOOP and not node.effect and not why_not_parallel(node):
            inner *= typical([node.params["count"]])
        depth = node.inputs[0].shape[-1:] if node.op in (PRODUCT, ops.MATMUL) else ()
        shape = node.output.shape if depth else domain(node) or ()
        widest = max(widest, inner, typical((*shape, *depth)))
    return widest


def scope_for(width: int, teams: int = 1) -> Scope:
    """The team for steps of some width, if there are so many teams at once."""
    limits = tuning.WIDEST_AMONG_MANY if teams >= tuning.MANY else tuning.WIDEST_ALONE
    return Scope(sum(width > limit for limit in limits))


def most(size: Size, known: Container[object]) -> Size | None:
    """What a length never passes, in terms of the known symbols."""
    if all(symbol in known for symbol in sizes.symbols_of([size])):
        return sizes.positive(size)
    if (constant := sizes.upper_bound(size)) is not None:
        return constant
    for symbol in sizes.symbols_of([size]):  # As for a slice, which is clamped to its axis.
        if symbol in known and sizes.at_least(symbol.expr, size):
            return sizes.positive(symbol.expr)
    high = _range(size, known)[1]
    return None if high is None else sizes.positive(high)


def _range(size: Size, known: Container[object]) -> _Range:
    if isinstance(size, int) or all(symbol in known for symbol in size.symbols):
        return size, size
    ends: list[list[Size | None]] = []
    for atoms, factor in size.terms:
        ranges = [_atom_range(atom, known) for atom in atoms]
        is_exact = all(low is not None and low == high for low, high in ranges)
        signed = (low is None or not sizes.at_least(low, 0) for low, _ in ranges)
        if len(ranges) > 1 and not is_exact and any(signed):
            return None, None
        pair = [_product([factor, *(each[k] for each in ranges)]) for k in (0, 1)]
        ends.append(pair if factor > 0 else pair[::-1])
    low, high = ([x for x in column if x is not None] for column in zip(*ends))
    return (
        sizes.total(low) if len(low) == len(ends) else None,
        sizes.total(high) if len(high) == len(ends) else None,
    )


def _product(factors: list[Size | None]) -> Size | None:
    return None if None in factors else sizes.product(x for x in factors if x is not None)


def _atom_range(atom: Atom, known: Container[object]) -> _Range:
    if isinstance(atom, Symbol):
        if atom in known:
            return atom.expr, atom.expr
        low = None if atom.low is None else _range(atom.low, known)[0]
        high = None if atom.high is None else _range(atom.high, known)[1]
        low, high = (
            None if x is None or abs(cost.guess(x)) > _LARGEST_BOUND else x for x in (low, high)
        )
        return low, high
    assert isinstance(atom, Compound)
    (low, high), divisor = _range(atom.operand, known), atom.divisor
    if divisor is None:
        return sizes.positive(low or 0), None if high is None else sizes.positive(high)
    is_fixed = all(symbol in known for symbol in sizes.symbols_of([divisor]))
    if is_fixed and (low == high or sizes.at_least(divisor, 0)):
        return None if low is None else low // divisor, None if high is None else high // divisor
    is_plain = sizes.at_least(atom.operand, 0) and sizes.at_least(divisor, 0)
    return (0, high) if is_plain else (None, None)


def has_plain_details(check: Node) -> bool:
    """Whether a failure's details fit in the record."""
    details = check.inputs[1:]
    return len(details) <= record.MOST_DETAILS and not any(x.shape for x in details)


def why_not_in_kernel(outer: Node, known: Container[object]) -> str:
    """Empty if a loop or a branch can run without the host, which allocates before each launch."""
    for node in (outer, *(node for block in outer.blocks for node in block.walk())):
        if node.op is ops.CALLBACK:
            return "it calls the host"
        if node.op in (ops.CHECK, ops.REQUIRE) and not has_plain_details(node):
            return "an error's message in it shows arrays"
        arrays: list[Value] = [] if is_virtual(node) and node.op is not ops.EMPTY else node.outputs
        lengths = {n for x in (*arrays, *node.inputs) for n in x.shape}
        grows = any(symbol in node.outputs for symbol in sizes.symbols_of(lengths))
        if grows or (node.op is ops.LOOP and ops.varying_sizes(node.blocks[0])):
            return "an array in it changes size"
        if any(most(n, known) is None for n in lengths):
            return "the size of an array in it depends on data"
    return ""
