"""The two primitives that hold blocks: `loop` and `cond`.

Both may produce arrays whose sizes they decide themselves. Such a size is then one of the node's
own int64 outputs, and the array's shape names that output.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from treadle.graph import sizes
from treadle.graph.build import building, emit
from treadle.graph.dtypes import BOOL, INT64
from treadle.graph.ir import Block, Node, Primitive, Value, ensure, values_in
from treadle.graph.layout import as_size, size_value
from treadle.graph.sizes import Size

FOREVER = 2**62  # The count of a loop that only its exit test ends.


class Hints(NamedTuple):
    """How a loop's author would like it run. None of these changes what it computes."""

    unroll: int = 1  # Copies of the body in a trip of the machine's loop. 0 if it seldom runs.
    checkpoint: bool = False  # The gradient recomputes, to hold O(sqrt(trips)) memory.
    tiles: bool = False  # The trips are meant to be independent; say why if they are not.
    scalar: bool = False  # Its steps are scalar code: `vmap` runs it once for each row.
    as_is: bool = False  # It is not to be widened into vectors, or split into channels.


NO_HINTS, SELDOM = Hints(), Hints(unroll=0, as_is=True)


def _infer_loop(
    *init: Value, count: Size, body: Block, reverse: bool, exits: bool, hints: Hints
) -> list[Value]:
    carries, results = body.inputs[1:], body.results
    ensure(len(init) == len(carries) <= len(results) and not (reverse and exits))
    ensure(not exits or (init[0].dtype, init[0].shape) == (BOOL, ()))
    outputs = [Value(carry.dtype) for carry in carries]
    varying = varying_sizes(body)

    def shape(carry: Value, values: Sequence[Value]) -> sizes.Shape:
        given = {carries[k]: as_size(values[k]) for k in varying}
        return tuple(sizes.substitute(n, given) for n in carry.shape)

    for k in varying:
        outputs[k].low = 0
    for carry, first, result, output in zip(carries, init, results, outputs):
        ensure(carry.dtype == first.dtype == result.dtype, carry, first, result)
        ensure((first.shape, result.shape) == (shape(carry, init), shape(carry, results)))
        output.shape = shape(carry, outputs)
    trips = Value(INT64, name="trips")
    trips.low, trips.high = 0, sizes.positive(count)
    # Not clamped, even where the prover cannot tell that it is a length: passes equate the two.
    length = trips.expr if exits else count if isinstance(count, sizes.Expr) else trips.high
    stacked = results[len(init) :]
    if symbols := values_in(n for y in stacked for n in y.shape):
        local = {*body.inputs, *(value for node in body.nodes for value in node.outputs)}
        ensure(local.isdisjoint(symbols), "the shape of a stacked output changes between trips")
    return outputs + [Value(y.dtype, (length, *y.shape)) for y in stacked] + [trips] * exits


# The operands are the carries' first values. The body takes (index, *carries) and gives
# (*carries, *ys). The outputs are (*carries, *stacked ys), and then the trip count if `exits`.
LOOP = Primitive("loop", _infer_loop)


def varying_sizes(body: Block) -> list[int]:
    """The positions of the carries that are sizes of other carries."""
    used = set(values_in(n for carry in body.inputs for n in carry.shape))
    return [k for k, carry in enumerate(body.inputs[1:]) if carry in used]


def loop_index(count: Size) -> Value:
    """A body's first input. Inside the body the count is known to be positive."""
    index = Value(INT64, name="i")
    index.low, index.high = 0, sizes.unclamped(count) - 1
    return index


def carry_inputs(
    init: Sequence[Value], varying: Sequence[tuple[int, int, int]] = ()
) -> list[Value]:
    """A body's other inputs. A `(k, axis, j)` in `varying` makes carry j that size of carry k."""
    carries = [Value(x.dtype, x.shape) for x in init]
    for k, axis, j in varying:
        shape = carries[k].shape
        carries[k].shape = (*shape[:axis], carries[j].expr, *shape[axis + 1 :])
        carries[j].low = 0
    return carries


def loop(
    count: Size,
    init: Sequence[Value],
    step: Callable[[Size, list[Value]], Sequence[Value]],
    *,
    reverse: bool = False,
    exits: bool = False,
    varying: Sequence[tuple[int, int, int]] = (),
    hints: Hints = NO_HINTS,
) -> list[Value]:
    """Run `step(index, carries) -> (*carries, *ys)` for each index below `count`, a length.

    With `reverse` the index runs down; a `y` is still stacked at its index. With `exits` the first
    carry is a bool that is tested before each trip. See `LOOP` for the outputs.
    """
    index, carries = loop_index(count), carry_inputs(init, varying)
    with building([index, *carries]) as body:
        body.results = list(step(index.expr, carries))
    return emit(LOOP, *init, count=count, body=body, reverse=reverse, exits=exits, hints=hints)


def loop_outputs(node: Node) -> tuple[list[Value], list[Value], Value | None]:
    """A loop's final carries, its stacked outputs, and its trip count if it has an exit test."""
    carried, given = len(node.inputs), len(node.params["body"].results)
    trips = node.outputs[-1] if node.params["exits"] else None
    return node.outputs[:carried], node.outputs[carried:given], trips


def _open_sizes(branches: Sequence[Block]) -> dict[tuple[Size, ...], list[tuple[int, int]]]:
    """The result sizes that depend on the branch: each one's value by branch, and its places."""
    found: dict[tuple[Size, ...], list[tuple[int, int]]] = {}
    for k, results in enumerate(zip(*(branch.results for branch in branches))):
        for axis, options in enumerate(zip(*(result.shape for result in results))):
            if len(set(options)) > 1:
                found.setdefault(options, []).append((k, axis))
    return found


def _size_results(branches: Sequence[Block]) -> dict[tuple[Size, ...], int]:
    rows = enumerate(zip(*(branch.results for branch in branches)))
    scalars = [(k, row) for k, row in rows if (row[0].dtype, row[0].shape) == (INT64, ())]
    return {tuple(map(as_size, row)): k for k, row in reversed(scalars)}


def _infer_cond(index: Value, *, branches: tuple[Block, ...]) -> list[Value]:
    ensure(not index.shape and index.dtype in (BOOL, INT64))
    ensure(len(branches) == 2 or (index.dtype == INT64 and len(branches) > 2))
    kinds = {tuple((x.dtype, x.rank) for x in branch.results) for branch in branches}
    ensure(len(kinds) == 1 and not any(branch.inputs for branch in branches), kinds)
    outputs = [Value(x.dtype, x.shape) for x in branches[0].results]
    given = _size_results(branches)
    for options, places in _open_sizes(branches).items():
        size = outputs[given[options]]
        size.low = 0
        for k, axis in places:
            shape = outputs[k].shape
            outputs[k].shape = (*shape[:axis], size.expr, *shape[axis + 1 :])
    return outputs


# The operand picks a branch: a bool (False is branch 0), or an int64 that is in range. Branches
# have no inputs; they read what they need from outside.
COND = Primitive("cond", _infer_cond)


def cond(index: Value, branches: Sequence[Callable[[], Sequence[Value]]]) -> list[Value]:
    """The results of `branches[index]()`. Their sizes may differ between branches."""
    if index.data is not None:
        return list(branches[int(index.data)]())
    blocks = []
    for branch in branches:
        with building() as block:
            block.results = list(branch())
        blocks.append(block)
    return cond_of(index, blocks)


def cond_of(index: Value, branches: Sequence[Block]) -> list[Value]:
    """`cond` over blocks that are already built, and that no node holds yet."""
    wanted, given = len(branches[0].results), _size_results(branches)
    for options in _open_sizes(branches):
        if options not in given:
            for branch, size in zip(branches, options):
                with building() as extra:
                    branch.results.append(size_value(size))
                branch.nodes += extra.nodes
    outputs = emit(COND, index, branches=tuple(branches))[:wanted]
    # Integers that are equal in every branch are one output, the one that the shapes name.
    for k, row in enumerate(zip(*(branch.results[:wanted] for branch in branches))):
        if (row[0].dtype, row[0].shape) == (INT64, ()):
            options = tuple(map(as_size, row))
            # A size that the branches agree on is in the shapes as it is.
            outputs[k] = (
                size_value(options[0]) if len(set(options)) == 1 else outputs[given[options]]
            )
    return outputs
