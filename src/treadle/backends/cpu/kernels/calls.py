"""Calling a subgraph, which is a function with the arguments of `main`: see `lower/abi.py`."""

from __future__ import annotations

from treadle.backends.cpu.kernels.context import CpuContext
from treadle.graph.dtypes import INT64
from treadle.graph.ir import Node
from treadle.loops import code, services
from treadle.loops.ir import Function, Type
from treadle.lower.abi import is_number, write_main
from treadle.lower.frame import Frame
from treadle.lower.memory import Ref
from treadle.lower.subgraphs import Subgraph

_WORDS = Type(INT64, 1, True)


def call_subgraph(context: CpuContext, node: Node, frame: Frame) -> list[Ref]:
    """Returns where the results are."""
    subgraph = node.params["subgraph"]
    if subgraph.name not in context.functions:
        context.functions[subgraph.name] = _function(context, subgraph)
    words = [
        code.bitcast(context.scalar(x), INT64)
        if is_number(x)
        else context.address(frame.in_memory(x, dense=True))
        for x in node.inputs
    ]
    places = [frame.places(x)[0] for x in node.outputs]
    results = [ref if ref.is_dense else frame.scratch(x) for x, ref in zip(node.outputs, places)]
    words += [*map(context.address, results), *([] if context.timers is None else [context.timers])]
    services.call_subgraph(subgraph.name, words, context.table)
    return results


def _function(context: CpuContext, subgraph: Subgraph) -> Function:
    outer = context.table, context.timers
    with code.function(subgraph.name, _WORDS, _WORDS, _WORDS) as (made, (_, arguments, table)):
        context.table = table
        with context.own_slots():
            write_main(context, subgraph.graph, subgraph.graph, arguments, {}, outer[1] is not None)
    context.table, context.timers = outer
    return made
