"""Which rows, products and channels a processor runs a tile at a time, and in what tiles."""

from __future__ import annotations

from dataclasses import dataclass

from treadle.backends.cpu import tuning
from treadle.graph import cost, ops, sizes
from treadle.graph.ir import Node
from treadle.loops.ir import Machine
from treadle.passes.channels import Channels, bytes_of, find_channels
from treadle.passes.stencils import Room
from treadle.passes.tiling import Seed, first_axis


def stencil_room(machine: Machine) -> Room:
    tile, row = machine.l2_bytes // 2, tuning.STENCIL_ROW_BYTES
    return Room(tuning.STENCIL_BYTES, tile, row, tuning.STENCIL_LINES_BYTES, machine.cores)


@dataclass
class CacheTiles:
    machine: Machine

    def seed(self, node: Node) -> Seed | None:
        machine = self.machine
        if node.op is ops.REDUCE and bytes_of(node.inputs[0]) > machine.l2_bytes // 4:
            axis = first_axis(node.output.shape, node.params["axes"][0])
            if axis is not None and (length := cost.guess(node.output.shape[axis])) > 1:
                tile = machine.l1_bytes // tuning.ROW_TILES
                return Seed(axis, max(1, tile * length // bytes_of(node.inputs[0])))
        if node.op is ops.MATMUL and bytes_of(node.output) > machine.l2_bytes // 2:
            m, n = (cost.guess(size) for size in node.output.shape[-2:])
            k = cost.guess(node.inputs[0].shape[-1], tuning.HEAD_SIZE)
            axis = first_axis(node.output.shape, node.output.rank - 1)
            base, window = ops.unview(node.inputs[1])
            if axis is not None and axis < node.output.rank - 2:
                shared = base.data is not None or axis in window.repeated_axes()
                return None if shared and base.rank <= 2 else Seed(axis, 1)
            cached = k * n * node.output.dtype.itemsize <= machine.l2_bytes or base.data is None
            if (
                axis is not None
                and m > 2 * tuning.PRODUCT_TILE_ROWS
                and min(m, n) >= 4 * k
                and cached
            ):
                return Seed(axis, tuning.PRODUCT_TILE_ROWS, is_final=True)  # It fits in cache.
        return None

    def channels(self, loop: Node) -> tuple[Channels, int] | None:
        body = loop.blocks[0]
        step = cost.guess(cost.work(body))
        products = any(node.op is ops.MATMUL for node in body.nodes)
        if step * cost.guess(loop.params["count"]) < 8 * tuning.THREAD_WORK:
            return None
        for found in find_channels(loop):
            # Every tile reads all the weights, so there is one tile for each core. If that leaves
            # them too few rows, large products are better divided by columns, step by step.
            count = cost.guess(found.length)
            least = -(-count // self.machine.cores) if products else 1
            if products and least < (12 if step > 4 * tuning.THREAD_WORK else 4):
                continue
            if (tile := _tile(found, least, self.machine)) < count:
                return found, tile
        return None


def _tile(
    channels: Channels,
    least: int,
    machine: Machine,
) -> int:
    """Few enough channels that their state stays in the first cache, and every core has some."""
    count = cost.guess(channels.length)
    runs = [
        cost.guess(sizes.product(x.shape[axis + 1 :])) * x.dtype.itemsize
        for x, axis in zip(channels.cores, channels.axes)
        if axis is not None
    ]
    grain = max(tuning.NARROWEST_BYTES // max(min(runs), 1), least)
    cached = machine.l1_bytes // 2 * count // max(sum(map(bytes_of, channels.state)), 1)
    tiles = -(-count // (max(cached, grain) * machine.cores)) * machine.cores
    return -(-count // (max(tiles, 1) * grain)) * grain
