"""From a graph to the host's function and the kernels that it launches."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

from treadle.backends.artifact import Job
from treadle.backends.cpu.pipeline import checking
from treadle.backends.cuda import routines
from treadle.backends.cuda.counting import count_first
from treadle.backends.cuda.instructions import WORDS, Scope
from treadle.backends.cuda.kernels.context import GpuContext
from treadle.backends.cuda.kernels.large_products import run_by_cublas
from treadle.backends.cuda.kernels.nests import run_nest
from treadle.backends.cuda.kernels.products import run_products
from treadle.backends.cuda.kernels.trips import run_trips, whole
from treadle.backends.cuda.launches import Launch, Partition
from treadle.backends.cuda.passes import NeedsHost, TeamTiles, avoidable, call_host, choose_products
from treadle.graph import ops
from treadle.graph.ir import Block, Node
from treadle.graph.rewrite import LateExpander
from treadle.graph.verify import verify
from treadle.loops import code
from treadle.loops.code import Reg
from treadle.loops.ir import Function, verify_function, walk
from treadle.lower.abi import is_number, write_main
from treadle.lower.context import Context, KernelReport, Note
from treadle.lower.control import LoopWriter
from treadle.lower.frame import Frame
from treadle.lower.nest import PRODUCT, Nest, Product
from treadle.passes.bounds import hoist_checks
from treadle.passes.epilogues import fuse_epilogues
from treadle.passes.hoist import hoist
from treadle.passes.idioms import narrow_positions
from treadle.passes.legalize import legalize
from treadle.passes.masks import spread_masks
from treadle.passes.small import keep_small
from treadle.passes.tiling import tile
from treadle.passes.vectorise import vectorise
from treadle.passes.views import resolve_views, snapshot_views


@dataclass(eq=False, repr=False)
class Schedule:
    main: Function  # For the host, as `lower/abi.py` defines it. Its arrays are on the device.
    partition: Partition
    helpers: list[Function]  # Those that the kernels call.
    context: Context
    may_give_up: bool  # Whether it may raise `NeedsHost`.

    def reports(self) -> list[KernelReport]:
        return [_report(f"kernel{k}", x) for k, x in enumerate(self.partition.launches)]


class _Gpu(GpuContext):
    def run_nest(self, nest: Nest, frame: Frame) -> tuple[int | None, bool]:
        run_nest(self, nest)
        return None, True

    def run_products(self, nest: Nest, products: list[Product], trip: Reg | None) -> bool:
        if not run_by_cublas(self, nest, products):
            run_products(self, nest, products)
        return True

    def run_trips(self, loop: LoopWriter, independent: bool) -> None:
        run_trips(self, loop, independent)

    def branching(self, cond: Node) -> AbstractContextManager[None]:
        return whole(self, cond)


def _report(name: str, launch: Launch) -> KernelReport:
    """A launch is named for its first loop or branch, or else for its last nest."""
    parts = launch.reports or [KernelReport(name, "scalar", "[]", [], [])]
    chief = next((x for x in parts if x.kind in ("loop", "cond")), parts[-1])
    sources = list(dict.fromkeys(source for x in (chief, *parts) for source in x.sources))
    operations = [operation for x in parts for operation in x.operations]
    threaded = launch.team.scope is not Scope.THREAD or not launch.body
    return KernelReport(
        name, chief.kind, chief.shape, sources, operations, None, threaded, chief.boundary
    )


def _transform(job: Job, notes: list[Note], hopeful: bool) -> Block:
    """A `hopeful` program keeps the host out of more loops, but may raise `NeedsHost`."""
    passes: dict[str, Callable[[Block], Block]] = {
        "spread_masks": spread_masks,
        "expand": LateExpander().graph,
        "keep_small": lambda g: keep_small(g, products=False),
        "legalize": legalize,
        "hoist": hoist,
        "count_first": lambda g: count_first(g, notes) if hopeful else g,
        "hoist_checks": hoist_checks,
        "vectorise": lambda g: vectorise(g, job.rounding),
        "call_host": lambda g: call_host(g, notes, avoidable(g) if hopeful else set()),
        "tile": lambda g: tile(g, TeamTiles()),
        "hoist_again": hoist,
        "fuse_epilogues": fuse_epilogues,
        "resolve_views": resolve_views,
        "narrow_positions": narrow_positions,
        "choose_products": choose_products,
        "snapshot_views": snapshot_views,
    }
    graph = job.graph
    for name, run in passes.items():
        before, graph = graph, run(graph)
        if graph is not before and checking():
            verify(graph, name)
    return graph


def schedule(job: Job, hopeful: bool) -> Schedule:
    notes: list[Note] = []
    graph = _transform(job, notes, hopeful)
    with code.function("main", WORDS, WORDS, WORDS) as (main, (_, arguments, table)):
        numbers = {x for x, before in zip(graph.inputs, job.graph.inputs) if is_number(before)}
        has_products = any(node.op is PRODUCT for node in graph.walk())
        context = _Gpu(job.rounding, table, notes=notes, has_products=has_products, numbers=numbers)
        write_main(context, graph, job.graph, arguments, job.in_place, timed=False)
    partition = Partition(main)
    kernels = partition.kernels.values()
    called = {x.detail for each in kernels for x in walk(each.body) if x.op == "call"}
    helpers = [routines.FUNCTIONS[name](name) for name in sorted(called)]
    if checking():
        for function in (main, *kernels, *helpers):
            verify_function(function)
    checks = (node.params["failure"] for node in graph.walk() if node.op is ops.CHECK)
    return Schedule(main, partition, helpers, context, any(x.error is NeedsHost for x in checks))
