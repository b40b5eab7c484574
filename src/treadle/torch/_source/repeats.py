"""Calls of PyTorch that repeat, as in a model's layers or in a loop's body that is traced again.

Going through PyTorch's parser, its dispatcher and a converter takes far longer than copying the
nodes that result. So the second call of a kind is traced on blank operands, and later ones copy
that. Only calls that just give a new tensor are treated so.
"""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any, NamedTuple

from treadle.api.transformations import order
from treadle.graph import build
from treadle.graph.dtypes import kind
from treadle.graph.ir import Block, Effect, Value
from treadle.graph.rewrite import Rewriter
from treadle.graph.sizes import Shape
from treadle.torch._source.session import dtype_settings, session
from treadle.torch._source.tensor import Tensor
from treadle.tracing import orders
from treadle.tracing.boxes import Box, serials
from treadle.tracing.tensors import is_setting, mapped
from treadle.tracing.trace import Guard, current
from treadle.tracing.tracer import Tracer

_SETTINGS = (bool, int, float, str, type(None))
_IN_C = (types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)
_IN_PYTHON = ("torch._tensor", "torch.nn.functional")


class _Unusual(Exception):
    """An argument on whose contents or identity the result may depend."""


class _Copy(NamedTuple):
    block: Block
    read: list[int]  # The positions of the operands that are its inputs.
    guards: list[Guard]
    order: orders.Order
    order_decided: bool

    def result(self, operands: list[Tracer]) -> Tensor:
        copy = Rewriter(dict(zip(self.block.inputs, (operands[k].value for k in self.read))))
        with build.at_source(build.current_source()):
            for node in self.block.nodes:
                copy.replaced.update(zip(node.outputs, copy.node(node)))
        current().guards += self.guards
        box = Box(copy(self.block.results[0]), order=self.order)
        box.order_decided = self.order_decided
        return Tensor(Tracer(box))


def _kind_of(x: Any, operands: list[Tracer]) -> Any:
    """All that a call can tell of an argument without its contents. Adds it to the operands."""
    if type(x) in _SETTINGS or is_setting(x):
        return type(x), repr(x)
    if type(x) in (tuple, list):
        return type(x), *(_kind_of(part, operands) for part in x)
    array = x._array if type(x) is Tensor else x
    if type(array) is not Tracer or array.box.value.data is not None or not array.is_row_major():
        raise _Unusual
    if array.copied is not None or (array is x and not (x.weak and kind(x.dtype) == "f")):
        raise _Unusual
    if not array.ndim and kind(array.dtype) != "f":  # It may serve as a size.
        raise _Unusual
    place = next((k for k, y in enumerate(operands) if y is array), len(operands))
    operands[place : place + 1] = [array]
    # An equality of sizes can be taken back, along with its guard.
    known = [n if type(n) is int else (n, current().resolve(n)) for n in array.dims]
    return type(x), place, array.dtype, bool(array.lies_in("C")), *known


def _is_new(result: Any, serial: int) -> bool:
    if type(result) is not Tensor or not (array := result._array).is_whole:
        return False
    box = array.box
    return box.serial > serial and not (box.aliases or box.flags or box.frozen or array.read_only)


def _traced_blank(
    call: Callable[..., Any], given: Any, operands: list[Tracer], shape: Shape
) -> _Copy | None:
    """None unless its operands' types are enough for it to give a new tensor of this shape."""
    trace = current()
    rewind, guarded = trace.rewind_point(), len(trace.guards)
    equal, pinned = trace.equal, len(trace.pinned)
    inputs = [Value(x.dtype, x.dims) for x in operands]
    # Standing alone, it shares no node with the code around it.
    with build.building(inputs, alone=True) as block:
        blanks = {
            id(x): Tracer(Box(value, order="C" if x.lies_in("C") else orders.ROWS), x.form)
            for x, value in zip(operands, inputs)
        }

        def blank(x: Any) -> Any:
            return Tensor(blanks[id(x._array)]) if type(x) is Tensor else blanks.get(id(x), x)

        args, kwargs = mapped(blank, given)
        serial = next(serials)
        try:
            with build.before_failing(None), build.intercepting(None):
                result = call(*args, **kwargs)
        except Exception:
            result = None  # It needs more of the operands, and so will get the real ones.
        is_plain = _is_new(result, serial) and result._array.dims == shape
        is_plain &= trace.equal == equal and len(trace.pinned) == pinned
        block.results = [result._array.value] if is_plain else []
    guards = trace.guards[guarded:]
    rewind()
    boxes = [x.box for x in blanks.values()]
    if not is_plain or any(x.value is not y or x.order_decided for x, y in zip(boxes, inputs)):
        return None
    if any(node.blocks or node.effect is Effect.CALLS for node in block.nodes):
        return None
    needed = set(Block([], block.nodes, block.results).captures())
    read = [k for k, x in enumerate(inputs) if x in needed]
    block.inputs, made = [inputs[k] for k in read], result._array.box
    return _Copy(block, read, guards, made.order, made.order_decided)


def remembered(call: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`call(function, *args, **kwargs)`."""
    state, operands = session(), list[Tracer]()
    try:
        kinds = _kind_of((*args, *kwargs.values()), operands)
    except _Unusual:
        operands = []
    is_pytorchs = isinstance(function, _IN_C) or getattr(function, "__module__", "") in _IN_PYTHON
    if not operands or not is_pytorchs:
        return call(function, *args, **kwargs)
    modes = state.grad_mode, state.has_own_rule, order.depth, dtype_settings()
    key = function, kinds, *kwargs, modes
    if type(known := state.repeats.get(key)) is tuple:
        given = (function, *args), kwargs
        known = state.repeats[key] = _traced_blank(call, given, operands, known)
    if known is not None:
        return known.result(operands)
    serial, before = next(serials), state.foreign_steps
    result = call(function, *args, **kwargs)
    is_plain = _is_new(result, serial) and state.foreign_steps == before
    state.repeats.setdefault(key, result._array.dims if is_plain else None)
    return result
