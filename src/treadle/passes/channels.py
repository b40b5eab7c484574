"""Loops whose state falls into channels that never meet, so each can be run to the end alone.

An output may still combine the channels, as a mean over them does. Each tile of channels then
stacks its own partial result, and those are combined after the loop.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from treadle.graph import cost, ops, sizes
from treadle.graph.analysis import readers_in
from treadle.graph.build import building, emit
from treadle.graph.ir import Effect, Node, Value
from treadle.graph.rewrite import Rewriter
from treadle.graph.sizes import Size
from treadle.graph.slicing import Slicer, body_axes
from treadle.graph.window import Window


@dataclass(eq=False, repr=False)
class Channels:
    loop: Node
    carried: list[int]  # The carries that stay carries; the others are only filled row by row.
    outputs: list[Value]  # What a trip gives: those carries, then a row of each other output.
    cores: list[Value]  # The same, before any elementwise work on a combination of channels.
    axes: list[int | None]  # The channels' axis in each core, or None if it combines them.
    sliced: dict[Value, int]
    length: Size
    state: list[Value]  # The carries that are computed afresh on each trip.


def _row_written(loop: Node, k: int) -> Value | None:
    """What trip `i` puts in row `i` of a carry, if it is all that happens to the carry."""
    body = loop.blocks[0]
    carry, write = body.inputs[1 + k], body.results[k].made_by(ops.UPDATE)
    if write is None or readers_in(body)[carry] != [write] or write.params["how"] != "set":
        return None
    covers = carry.shape[0] == loop.params["count"] and readers_in(body)[write.output] == [None]
    row = Window.whole(carry.shape).pick(0, body.inputs[0].expr)
    return write.inputs[1] if covers and write.params["window"] == row else None


def _core(y: Value, local: set[Value]) -> Value:
    """Follow `y` back through elementwise nodes that have one changing operand, to a reduction."""
    value = y
    while value.node is not None and value in local:
        is_wrapper = value.node.op is ops.VIEW and all(n == 1 for n in value.shape)
        if not (value.node.op.elementwise or (is_wrapper and not value.node.inputs[0].shape)):
            break
        changing = {x for x in value.node.inputs if x in local}
        if len(changing) != 1:
            break
        (value,) = changing
    return value if value.made_by(ops.REDUCE) and value in local else y


def bytes_of(value: Value) -> int:
    return cost.elements(value) * value.dtype.itemsize


def find_channels(loop: Node) -> Iterator[Channels]:
    """Each way in which a loop falls into channels."""
    body, params = loop.blocks[0], loop.params
    if params["exits"] or loop.effect is Effect.CALLS or params["hints"].tiles:
        return
    if params["hints"].as_is:
        return
    carries = body.inputs[1:]
    state = [x for x, result in zip(carries, body.results) if not result.made_by(ops.UPDATE)]
    if not state or not all(x.shape for x in carries):
        return
    rows = [_row_written(loop, k) for k in range(len(carries))]
    carried = [k for k, row in enumerate(rows) if row is None]
    ys = [row for row in rows if row is not None] + body.results[len(carries) :]
    outputs = [body.results[k] for k in carried] + ys
    local = {*body.inputs, *(x for node in body.nodes for x in node.outputs)}
    lead = max(state, key=bytes_of)
    for axis, length in enumerate(lead.shape):
        if loop.effect is Effect.CHECKS and not sizes.at_least(length, 1):
            continue  # With no channels there would be no tile to run the checks.
        # Axes are matched from the end, as in broadcasting, or else from the start.
        for from_end in (True, False):
            cores = [x if length in x.shape else _core(x, local) for x in outputs]
            axes: list[int | None] = []
            for x in cores:
                found = [k for k, n in enumerate(x.shape) if n == length]
                likely = axis + (x.rank - lead.rank) * from_end
                axes.append(likely if likely in found else found[-1] if found else None)
            if None in axes[: len(carried)]:
                break
            sliced = body_axes(body, [carries[k] for k in carried], cores, axes, length)
            if sliced is not None:
                yield Channels(loop, carried, outputs, cores, axes, sliced, length, state)


def split_channels(channels: Channels, tile: int, outer: Rewriter) -> list[Value]:
    """The loop's outputs, from a parallel loop over tiles of channels with the loop inside."""
    node, axes, carried = channels.loop, channels.axes, len(channels.carried)
    body, count, total = (
        node.blocks[0],
        outer.size(node.params["count"]),
        outer.size(channels.length),
    )
    tile = cost.even_tile(tile, total)
    kept = [k for k, axis in enumerate(axes) if axis is not None]

    def step(number: Size, wholes: list[Value]) -> list[Value]:
        start, length = number * tile, sizes.minimum(tile, total - number * tile)
        slicer = Slicer(outer, channels.sliced, start, length)
        init = [slicer.slice_of(node.inputs[k], axis) for k, axis in zip(channels.carried, axes)]
        with building([ops.loop_index(count), *ops.carry_inputs(init)]) as copy:
            dropped = [x for k, x in enumerate(body.inputs[1:]) if k not in channels.carried]
            olds = [body.inputs[0], *(body.inputs[1 + k] for k in channels.carried)]
            slicer.replaced.update(zip(olds, copy.inputs))
            slicer.run(n for n in body.nodes if not any(x in dropped for x in n.inputs))
            copy.results = list(map(slicer.slice_of, channels.cores, axes))
        pieces = emit(ops.LOOP, *init, **(node.params | {"count": count, "body": copy}))
        for j, (k, axis) in enumerate((k, a) for k, a in enumerate(axes) if a is not None):
            window = Window.whole(wholes[j].shape).slice(axis + (k >= carried), start, length)
            wholes[j] = ops.update(wholes[j], pieces[k], window)
        return wholes + [piece for piece, axis in zip(pieces, axes) if axis is None]

    shapes = [
        (count,) * (k >= carried) + outer.shape(x.shape) for k, x in enumerate(channels.cores)
    ]
    empties = [ops.empty(shapes[k], channels.cores[k].dtype) for k in kept]
    results = ops.loop(sizes.ceildiv(total, tile), empties, step)
    wholes, partials = iter(results[: len(kept)]), iter(results[len(kept) :])

    def finished(value: Value, core: Value, combined: Value) -> Value:
        if value is core:
            return combined
        if value.node is None or value.node not in body.nodes:
            return ops.broadcast(outer(value), (count, *outer.shape(value.shape)))
        if value.node.op is ops.VIEW:
            return ops.reshape(
                finished(value.node.inputs[0], core, combined), (count, *value.shape)
            )
        operands = (finished(x, core, combined) for x in value.node.inputs)
        return emit(value.node.op, *operands, **value.node.params)[0]

    made = []
    for output, core, axis in zip(channels.outputs, channels.cores, axes):
        if axis is None and core.node is not None:
            combined = ops.reduce(next(partials), core.node.params["how"], [0])
        else:
            combined = next(wholes)
        made.append(finished(output, core, combined))
    filled = [k for k in range(len(node.inputs)) if k not in channels.carried]
    order = [*channels.carried, *filled, *range(len(node.inputs), len(node.outputs))]
    return [made[order.index(k)] for k in range(len(made))]
