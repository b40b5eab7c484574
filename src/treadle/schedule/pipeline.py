"""From a graph to one function of the loop IR."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from treadle.graph import sizes
from treadle.graph.dtypes import FLOAT64, INT64
from treadle.graph.ir import Block, Value
from treadle.graph.rewrite import Expander
from treadle.graph.rounding import Rounding
from treadle.graph.verify import verify
from treadle.loops import code, services
from treadle.loops.ir import Function, Machine, Type, verify_function
from treadle.schedule.bounds import hoist_checks
from treadle.schedule.chunks import batch_products
from treadle.schedule.context import Context
from treadle.schedule.epilogues import fuse_epilogues
from treadle.schedule.forwarding import forward_stores
from treadle.schedule.hoist import hoist
from treadle.schedule.idioms import narrow_positions
from treadle.schedule.legalize import legalize
from treadle.schedule.lower import Lowering
from treadle.schedule.memory import Ref
from treadle.schedule.products import choose_products
from treadle.schedule.tiling import tile
from treadle.schedule.vectorise import vectorise
from treadle.schedule.views import resolve_views, snapshot_views

_WORDS = Type(INT64, 1, True)


@dataclass(eq=False, repr=False)
class Schedule:
    """`main(state, arguments, constants)`, and what a back end needs to call it.

    The arguments are words: the graph's inputs, then the address of each result that `is_early`
    and is not written over an input. Any other result is shown to Python through a site.
    """

    graph: Block  # As it was after the last pass.
    functions: list[Function]
    context: Context


def is_number(value: Value) -> bool:
    """Whether an input is passed as its own bits. Any other is passed as an address."""
    return not value.shape and value.dtype in (INT64, FLOAT64)


def is_early(result: Value, graph: Block) -> bool:
    """Whether a result's shape is known before the call."""
    return set(graph.inputs).issuperset(sizes.symbols_of(result.shape))


def checking() -> bool:
    return os.environ.get("TREADLE_VERIFY", "0") != "0"


def transform(graph: Block, machine: Machine, rounding: Rounding) -> Block:
    passes: dict[str, Callable[[Block], Block]] = {
        "expand": Expander().graph,
        "legalize": legalize,
        "hoist": hoist,
        "hoist_checks": hoist_checks,
        "vectorise": lambda g: vectorise(g, rounding),
        "tile": lambda g: tile(g, machine),
        "batch_products": batch_products,
        "hoist_again": hoist,
        "fuse_epilogues": fuse_epilogues,
        "resolve_views": resolve_views,
        "narrow_positions": narrow_positions,
        "choose_products": lambda g: choose_products(g, machine),
        "hoist_packing": hoist,
        "forward_stores": forward_stores,
        "snapshot_views": snapshot_views,
    }
    for name, run in passes.items():
        before, graph = graph, run(graph)
        if graph is not before and checking():
            verify(graph, name)
    return graph


def schedule(
    original: Block,
    machine: Machine,
    rounding: Rounding,
    in_place: Mapping[int, int],
    timed: bool = False,
    guarded: bool = False,
) -> Schedule:
    """`in_place` gives, for some results by position, the input whose memory they replace."""
    graph = transform(original, machine, rounding)
    with code.function("main", _WORDS, _WORDS, _WORDS) as (main, (_, arguments, constants)):
        context = Context(machine, rounding, constants, guarded=guarded)
        words = (arguments[k] for k in range(1 << 30))
        for value, before in zip(graph.inputs, original.inputs):
            word = next(words)
            if is_number(before):
                context.scalars[value] = code.bitcast(word, value.dtype)
            elif not value.shape:
                context.scalars[value] = code.pointer_to(word, value.dtype)[0]
            else:
                context.refs[value] = Ref.dense(code.pointer_to(word, value.dtype), value.shape)
        homes: list[Ref | None] = []
        for k, (result, before) in enumerate(zip(graph.results, original.results)):
            if k in in_place:
                homes.append(context.refs[graph.inputs[in_place[k]]])
            elif is_early(before, original):
                homes.append(Ref.dense(code.pointer_to(next(words), result.dtype), result.shape))
            else:
                homes.append(None)
        context.timers = code.pointer_to(next(words), INT64) if timed else None
        occupants = {graph.inputs[k]: context.refs[graph.inputs[k]] for k in in_place.values()}
        frame = Lowering(context).run(graph, homes, occupants, False)
        for k, (result, home) in enumerate(zip(graph.results, homes)):
            if home is None:
                services.call_python(context.site(k), frame.describe([result]))
            elif not result.shape:
                code.store(context.address(home), context.scalar(result))
        frame.settle()
    functions = [main, *context.functions.values()]
    if checking():
        for function in functions:
            verify_function(function)
    return Schedule(graph, functions, context)
