"""How a program is called.

Its arguments are words: the graph's inputs, then the address of each result that `is_early` and is
not written over an input. Any other result is shown to the caller through a site.
"""

from __future__ import annotations

from collections.abc import Mapping

from treadle.graph import sizes
from treadle.graph.dtypes import FLOAT64, INT64
from treadle.graph.ir import Block, Value
from treadle.loops import code, services
from treadle.loops.code import Reg
from treadle.lower.blocks import Lowering
from treadle.lower.context import Context
from treadle.lower.memory import Ref


def is_number(value: Value) -> bool:
    """Whether an input is passed as its own bits. Any other is passed as an address."""
    return not value.shape and value.dtype in (INT64, FLOAT64)


def is_early(result: Value, graph: Block) -> bool:
    """Whether a result's shape is known before the call."""
    return set(graph.inputs).issuperset(sizes.symbols_of(result.shape))


def write_main(
    context: Context,
    graph: Block,
    original: Block,
    arguments: Reg,
    in_place: Mapping[int, int],
    timed: bool,
) -> None:
    """`graph` is what the passes made of `original`, whose types the caller knows."""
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
    at_home = {graph.inputs[k]: context.refs[graph.inputs[k]] for k in in_place.values()}
    frame = Lowering(context).run(graph, homes, at_home, False)
    for k, (result, home) in enumerate(zip(graph.results, homes)):
        if home is None:
            services.call_python(context.site(k), frame.describe([result]))
        elif not result.shape:
            code.store(context.address(home), context.scalar(result))
    frame.settle()
