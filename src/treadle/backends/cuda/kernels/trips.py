"""Choosing who runs a loop or a branch: smaller teams, the running team, a launch, or the host."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from treadle.backends.cuda import extents, tuning
from treadle.backends.cuda import instructions as gpu
from treadle.backends.cuda.instructions import Scope, Team
from treadle.backends.cuda.kernels.context import GpuContext
from treadle.graph import ops
from treadle.graph.ir import Node
from treadle.loops import code
from treadle.loops.code import Reg
from treadle.lower.context import Note
from treadle.lower.control import LoopWriter


def _stays_on_host(context: GpuContext, node: Node) -> bool:
    if reason := extents.why_not_in_kernel(node, context.scalars):
        what = "loop" if node.op is ops.LOOP else "branch"
        text = f"the host controls the {what} at {{}}, and waits for the device: {reason}"
        context.notes.append(Note(text, node.source))
    return bool(reason)


@contextmanager
def whole(context: GpuContext, node: Node) -> Iterator[None]:
    """The enclosed loop or branch is one kernel, unless it is in one already or needs the host."""
    is_scalar = not any(x.shape for x in node.outputs) and not any(
        inner.blocks
        or inner.op is ops.CALLBACK
        or any(x.shape for x in (*inner.inputs, *inner.outputs))
        for block in node.blocks
        for inner in block.nodes
    )
    # Scalar branches run wherever their operands are, and the host need not wait for what it knows.
    is_free = node.op is ops.COND and (is_scalar or context.host_knows(node.inputs[0]))
    if context.team is not None or is_free or _stays_on_host(context, node):
        yield
    else:
        copied = [extents.typical(x.shape) for x in node.outputs if node.op is ops.COND]
        width = max([*map(extents.width, node.blocks), *copied])
        wanted = min(width // 4, tuning.DEVICE_THREADS)
        with _reported(context, node), context.launch(extents.scope_for(width), wanted):
            yield


@contextmanager
def _reported(context: GpuContext, node: Node) -> Iterator[None]:
    """Around a launch: its report starts with one for the loop or branch itself."""
    shape = (node.params["count"],) if node.op is ops.LOOP and not node.params["exits"] else ()
    with context.kernel(node.op.name, shape, [node], "") as report:
        yield
    code.here()[-1][0][-1].detail.reports.insert(0, report)


def run_trips(context: GpuContext, loop: LoopWriter, independent: bool) -> None:
    node, outer, trips = loop.node, context.team, extents.typical([loop.count])
    scope = (
        extents.scope_for(extents.width(loop.body), trips)
        if independent and trips > 1
        else Scope.GRID
    )
    if outer is not None and scope < outer.scope and not node.effect:
        # A team that failed would leave the others waiting at the next barrier.
        _at_once(context, loop, outer, scope)
    elif (
        outer is None
        and scope < Scope.GRID
        and not extents.why_not_in_kernel(node, context.scalars)
    ):
        threads = tuning.SPARSE_BLOCK if scope is Scope.THREAD else tuning.BLOCK
        wanted = loop.count * Team(scope, threads).width
        with _reported(context, node), context.launch(Scope.GRID, wanted, threads) as grid:
            _at_once(context, loop, grid, scope)
    else:
        with whole(context, node), code.loop(0, context.size(loop.count)) as trip:
            loop.test()
            _trip(context, loop, trip)


def _at_once(context: GpuContext, loop: LoopWriter, outer: Team, scope: Scope) -> None:
    context.team, before = outer._replace(scope=scope), context.trip
    with gpu.region(scope):
        first, step = context.team.among(outer.scope)
        with code.loop(first, context.size(loop.count), step) as trip:
            context.trip = trip
            _trip(context, loop, trip)
    context.team, context.trip = outer, before


def _trip(context: GpuContext, loop: LoopWriter, trip: Reg) -> None:
    loop.trip(context.size(loop.count - 1) - trip if loop.node.params["reverse"] else trip)
