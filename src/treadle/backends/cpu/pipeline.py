"""From a graph to one function of the loop IR."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass

from treadle.backends import garbage
from treadle.backends.artifact import Artifact, Job, listings, operands, results_of, site_of
from treadle.backends.cpu import constants, tuning
from treadle.backends.cpu.kernels.calls import call_subgraph
from treadle.backends.cpu.kernels.context import CpuContext
from treadle.backends.cpu.kernels.nests import run_nest
from treadle.backends.cpu.kernels.prefetch import fetching
from treadle.backends.cpu.kernels.short import run_by_length, short_axes
from treadle.backends.cpu.kernels.template import run_products
from treadle.backends.cpu.kernels.trips import run_trips
from treadle.backends.cpu.passes.decoding import decode_by_blocks
from treadle.backends.cpu.passes.one_pass import share_passes
from treadle.backends.cpu.passes.products import choose_products
from treadle.backends.cpu.passes.repeats import share_repeats
from treadle.backends.cpu.passes.routines import Routines
from treadle.backends.cpu.passes.tied import index_panels
from treadle.backends.cpu.passes.tiles import CacheTiles, stencil_room
from treadle.backends.llvm.module import Module
from treadle.graph import ops
from treadle.graph.dtypes import INT64
from treadle.graph.ir import Block, Node, Value
from treadle.graph.rounding import Rounding
from treadle.graph.verify import verify
from treadle.loops import code, services
from treadle.loops.code import Reg
from treadle.loops.ir import Function, Machine, Type, format_function, verify_function
from treadle.loops.math.floats import fusing
from treadle.lower.abi import write_main
from treadle.lower.control import LoopWriter
from treadle.lower.frame import Frame
from treadle.lower.fusion import Step
from treadle.lower.memory import Ref
from treadle.lower.nest import Nest, Product
from treadle.passes.bounds import hoist_checks
from treadle.passes.chunks import batch_products
from treadle.passes.columns import widen_columns, widens_without_checks
from treadle.passes.elements import keep_elements
from treadle.passes.epilogues import fuse_epilogues
from treadle.passes.forwarding import forward_stores
from treadle.passes.hoist import hoist
from treadle.passes.idioms import narrow_positions
from treadle.passes.legalize import legalize
from treadle.passes.log_space import factor_exponentials
from treadle.passes.masks import spread_masks
from treadle.passes.odds import compare_logarithms
from treadle.passes.private import store_by_tiles
from treadle.passes.proofs import prove_checks
from treadle.passes.segments import shorten_segments
from treadle.passes.selects import choose_values
from treadle.passes.settling import settle_elements
from treadle.passes.small import keep_small
from treadle.passes.stencils import alternate_sweeps, is_blocked_in_time, tile_stencils
from treadle.passes.tiling import tile
from treadle.passes.vectorise import vectorise
from treadle.passes.views import resolve_views, snapshot_views

_WORDS = Type(INT64, 1, True)


@dataclass(eq=False, repr=False)
class Schedule:
    """`main(state, arguments, constants)` as `lower/abi.py` defines it, and its helpers."""

    job: Job
    graph: Block  # As it was after the last pass.
    packs: list[tuple[Value, int]]
    functions: list[Function]
    context: CpuContext

    def artifact(self, module: Module) -> Artifact:
        """All of it but its code."""
        job, context = self.job, self.context
        return Artifact(
            [],
            module.externals(),
            operands(job.graph.inputs),
            results_of(job),
            constants.described(context.constants, self.packs),
            [site_of(site, job) for site in context.sites],
            context.slot_count,
            job.timed,
            context.kernels,
            context.notes,
            listings(loops="\n\n".join(map(format_function, self.functions)), llvm=module.text),
        )


class _Processor(CpuContext):
    def run_nest(self, nest: Nest, frame: Frame) -> tuple[int | None, bool]:
        if not nest.is_copy:
            nest = fetching(nest, frame, self.machine)
        # LLVM is slow on long functions, but in a short loop a call would be felt.
        outline = not frame.in_loop or self.body_steps > tuning.LONG_BODY
        is_felt = not outline or (frame.in_loop and self.body_kernels <= tuning.FEW_KERNELS)
        if is_felt and (short := short_axes(nest := nest.merged(), self.machine)):
            return run_by_length(self, nest, short)
        return run_nest(self, nest, outline=outline and bool(nest.shape))

    def run_products(self, nest: Nest, products: list[Product], trip: Reg | None) -> bool:
        return run_products(self, nest, products, trip)

    def run_trips(self, loop: LoopWriter, independent: bool) -> None:
        outer, steps = (self.body_steps, self.body_kernels), _steps(loop, loop.body)
        self.body_steps, self.body_kernels = len(steps), sum(bool(x.shape) for x in steps)
        run_trips(self, loop, independent)
        self.body_steps, self.body_kernels = outer

    def fail(self, check: Node, frame: Frame) -> None:
        details = check.inputs[1:]
        if len(details) <= 2 and all((x.dtype, x.shape) == (INT64, ()) for x in details):
            services.fail(self.site(check), *map(self.scalar, details))
        else:
            super().fail(check, frame)

    def call_subgraph(self, node: Node, frame: Frame) -> list[Ref]:
        return call_subgraph(self, node, frame)


def _steps(loop: LoopWriter, block: Block) -> list[Step]:
    """Those of a block and of its branches."""
    branches = (x for node in block.nodes if node.op is ops.COND for x in node.blocks)
    return loop.writer.plan(block).steps + [step for x in branches for step in _steps(loop, x)]


def checking() -> bool:
    return os.environ.get("TREADLE_VERIFY", "0") != "0"


def transform(
    graph: Block, machine: Machine, rounding: Rounding, packs: list[tuple[Value, int]]
) -> Block:
    settings = machine, rounding, packs
    passes: dict[str, Callable[[Block], Block]] = {
        "spread_masks": spread_masks,
        "expand": Routines().graph,
        "keep_small": keep_small,
        "legalize": legalize,
        "share_repeats": lambda g: share_repeats(g, lambda body: _shaped(body, *settings)),
    }
    return _shaped(_through(passes, graph), *settings)


def _shaped(
    graph: Block, machine: Machine, rounding: Rounding, packs: list[tuple[Value, int]]
) -> Block:
    inside: set[Node] = set()
    room = stencil_room(machine)

    def is_wanted(loop: Node) -> bool:
        return widens_without_checks(loop) or is_blocked_in_time(loop, room)

    passes: dict[str, Callable[[Block], Block]] = {
        "hoist": hoist,
        "hoist_checks": lambda g: hoist_checks(g, inside, is_wanted),
        "choose_values": lambda g: choose_values(g, inside, rounding),
        "widen_columns": widen_columns,
        "keep_elements": keep_elements,
        "vectorise": lambda g: vectorise(g, rounding),
        "settle_elements": lambda g: settle_elements(g, tuning.SETTLING * machine.lanes(INT64)),
        "tile_stencils": lambda g: tile_stencils(g, room),
        "alternate_sweeps": alternate_sweeps,
        "tile": lambda g: tile(g, CacheTiles(machine)),
        "store_by_tiles": store_by_tiles,
        "factor_exponentials": lambda g: factor_exponentials(g, rounding),
        "batch_products": batch_products,
        "share_passes": lambda g: share_passes(g, machine),
        "hoist_again": hoist,
        "decode_by_blocks": lambda g: decode_by_blocks(g, machine),
        "fuse_epilogues": fuse_epilogues,
        "resolve_views": resolve_views,
        "narrow_positions": narrow_positions,
        "choose_products": lambda g: choose_products(g, machine, packs),
        "index_panels": lambda g: index_panels(g, packs),
        "hoist_packing": hoist,
        "shorten_segments": shorten_segments,
        "compare_logarithms": compare_logarithms,
        "forward_stores": forward_stores,
        "snapshot_views": snapshot_views,
    }
    return _through(passes, graph)


def _through(passes: dict[str, Callable[[Block], Block]], graph: Block) -> Block:
    for name, run in passes.items():
        before, graph = graph, run(graph)
        if graph is not before and checking():
            verify(graph, name)
    return graph


def schedule(job: Job, machine: Machine, guarded: bool = False) -> Schedule:
    packs: list[tuple[Value, int]] = []
    graph = transform(job.graph, machine, job.rounding, packs)
    garbage.end_stage()
    with code.function("main", _WORDS, _WORDS, _WORDS) as (main, (_, arguments, table)):
        context = _Processor(job.rounding, table, guarded=guarded, machine=machine)
        context.proved = prove_checks(graph)
        with fusing(machine.has_fma):
            write_main(context, graph, job.graph, arguments, job.in_place, job.timed)
    functions = [main, *context.functions.values()]
    if checking():
        for function in functions:
            verify_function(function)
    return Schedule(job, graph, packs, functions, context)
