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
    in_place = {k: j for k, j in enumerate(node.params["writes"]) if j is not None}
    if subgraph.name not in context.functions:
        context.functions[subgraph.name] = _function(context, subgraph, in_place)
    taken = {j: frame.take_dense(node.inputs[j], node.outputs[k]) for k, j in in_place.items()}
    words = [
        code.bitcast(context.scalar(x), INT64)
        if is_number(x)
        else context.address(taken.get(j) or frame.in_memory(x, dense=True))
        for j, x in enumerate(node.inputs)
    ]
    results = []
    for k, x in enumerate(node.outputs):
        if k in in_place:
            results.append(taken[in_place[k]])
        else:
            results.append(ref if (ref := frame.places(x)[0]).is_dense else frame.scratch(x))
            words.append(context.address(results[-1]))
    words += [] if context.timers is None else [context.timers]
    services.call_subgraph(subgraph.name, words, context.table)
    return results


def _function(context: CpuContext, subgraph: Subgraph, in_place: dict[int, int]) -> Function:
    graph, outer = subgraph.graph, (context.table, context.timers)
    with code.function(subgraph.name, _WORDS, _WORDS, _WORDS) as (made, (_, arguments, table)):
        context.table = table
        with context.own_slots():
            write_main(context, graph, graph, arguments, in_place, outer[1] is not None)
    context.table, context.timers = outer
    return made
