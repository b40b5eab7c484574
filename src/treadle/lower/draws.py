"""Writing draws: one call for each element, in order, on the calling thread."""

from __future__ import annotations

from collections.abc import Callable

from treadle.graph import draws, sizes
from treadle.graph.dtypes import INT64
from treadle.graph.ir import Node
from treadle.loops import code, services
from treadle.loops.code import Reg
from treadle.loops.ir import Type
from treadle.lower.context import Context
from treadle.lower.frame import Frame

_STRETCH, _WORK = 1 << 16, 32  # The draws between two looks for Ctrl-C, and the work of each.
# NumPy has a quicker routine for a whole array of these.
_FILLS = ("random_standard_normal", "random_standard_exponential")


def write_draw(frame: Frame, node: Node) -> None:
    context, value, routine = frame.context, node.output, node.params["routine"]
    if not value.shape:
        context.scalars[value] = _caller(context, node)(*map(context.scalar, node.inputs))
        return
    given = [
        context.address(frame.in_memory(x, dense=True)) if x.shape else context.scalar(x)
        for x in node.inputs
    ]
    place = frame.places(value)[0]
    place = place if place.is_dense else frame.scratch(value)
    target, count = context.address(place), context.size(sizes.product(value.shape))
    call = _caller(context, node)
    with services.stretches(code.const(0), count, _STRETCH, _WORK) as (first, end):
        if routine in _FILLS:
            fill = context.table_entry(name := f"{routine}_fill", name, INT64)
            code.call(fill, None, given[0], end - first, target + first)
        else:
            with code.loop(first, end) as k:
                target[k] = call(*(x[k] if x.type.pointer else x for x in given))
    frame.bind(value, place)


def _caller(context: Context, node: Node) -> Callable[..., Reg]:
    routine, dtype = node.params["routine"], node.output.dtype
    if routine in draws.C_MATH:
        return lambda *operands: code.libm(routine, *operands)
    if routine == "read":
        return lambda address: code.pointer_to(address, dtype)[0]
    if routine == "write":
        return _write
    if routine in draws.OWN_FUNCTIONS:
        words = code.pointer_to(context.scalar(node.inputs[0]), INT64)
        own, state = code.pointer_to(words[draws.OWN_FUNCTIONS[routine]], INT64), words[0]
        return lambda _: code.call(own, Type(dtype), state)
    function, scratch = context.table_entry(routine, routine, INT64), []
    if draws.takes_scratch(routine):
        scratch.append(code.local(INT64, draws.BINOMIAL_WORDS))
        scratch[0][0] = 0  # It has not been set up.
    return lambda *operands: code.call(function, Type(dtype), *operands, *scratch)


def _write(address: Reg, number: Reg) -> Reg:
    code.store(code.pointer_to(address, number.dtype), number)
    return number
