"""What libraries ask about an array's memory as they check their inputs, and `x.shape = ...`."""

from __future__ import annotations

from typing import Any

import numpy as np

from treadle.errors import TraceError, located
from treadle.graph import ops
from treadle.graph.build import open_blocks
from treadle.library.arguments import refuse
from treadle.library.arranging.shapes import reshape
from treadle.library.creating.creation import array, empty
from treadle.library.registry import attribute, implements, unsupported
from treadle.tracing.boxes import NO
from treadle.tracing.dispatch import FUNCTIONS
from treadle.tracing.operands import equate, lift, python_number, value_of
from treadle.tracing.source import state
from treadle.tracing.trace import current
from treadle.tracing.tracer import Form, Tracer, python_int

_FLAGS = {
    "C": "c_contiguous", "CONTIGUOUS": "c_contiguous", "F": "f_contiguous",
    "FORTRAN": "f_contiguous", "W": "writeable", "A": "aligned", "O": "owndata", "E": "ensurearray",
}  # fmt: skip


def _flag_name(name: str) -> str:
    return _FLAGS.get(name.upper(), name.lower())


def _of_the_callers(x: Tracer, name: str) -> bool | None:
    """A flag of the caller's array that `x` is part of, under a guard. None if there is none."""
    world = current().world
    ref = world.arrays.get(x.box.owner)
    if ref is None or not isinstance(ref.value, np.ndarray):
        return None
    return bool(world.script.fix(world.script.read(f"{{}}.flags.{name}", ref.name, ref)))


def _is_writeable(x: Tracer) -> Any:
    box = x.box.owner
    if x.form is not Form.ARRAY or x.read_only or box.frozen is not None:
        return False
    return _of_the_callers(x, "writeable") is not False and python_number(
        ops.invert(box.flag("read-only"))
    )


def _is_contiguous(x: Tracer, name: str) -> bool:
    if x.is_whole and (found := _of_the_callers(x, name)) is not None:
        return found
    if x.box.owner not in current().world.arrays and x.lies_in("C" if name[0] == "c" else "F"):
        x.box.owner.order_decided = True
        return True
    unsupported(f"flags.{name} of this view")


class _Flags:
    __slots__ = ("_array",)

    def __init__(self, array: Tracer) -> None:
        object.__setattr__(self, "_array", array)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if (name := _flag_name(name)) == "writeable":
            return _is_writeable(self._array)
        if name == "aligned":
            return _of_the_callers(self._array, name) is not False
        if name.endswith("_contiguous"):
            return _is_contiguous(self._array, name)
        unsupported(f"flags.{name}")

    __getitem__ = __getattr__

    def __setattr__(self, name: str, value: Any) -> None:
        unsupported("setting an array's flags")

    __setitem__ = __setattr__


attribute("flags", _Flags)


@implements(np.may_share_memory)
def may_share_memory(a: Any, b: Any, /, max_work: Any = None) -> Any:
    """Libraries ask this before they copy: of an array and what `np.asarray` has made of it."""
    x, y = lift(a), lift(b)
    if x.form is not Form.ARRAY or y.form is not Form.ARRAY:
        return False
    boxes, outside = (x.box.owner, y.box.owner), current().world.arrays
    is_sure = x.copied is None and y.copied is None
    if is_sure and boxes[0] is boxes[1] and (x.is_whole or y.is_whole or x.path == y.path):
        x.box.owner.order_decided = True
        return python_number(ops.bit_and(*(ops.lt(0, value_of(z.size)) for z in (x, y))))
    is_own = [box not in outside and box.frozen is None and not box.linked() for box in boxes]
    are_plain = all(box.flag("frozen") is NO or box.frozen is not None for box in boxes)
    # What a loop carries may be any array, and that is known only once the loop has been traced.
    in_loop = any(block.inputs for block in open_blocks()[1:])
    if boxes[0] is not boxes[1] and any(is_own) and are_plain and not in_loop:
        return False
    unsupported("np.may_share_memory of these two arrays")


@implements(np.require)
def require(a: Any, dtype: Any = None, requirements: Any = None, *, like: Any = None) -> Any:
    wanted = {_flag_name(name) for name in requirements or ()} - {"ensurearray"}
    orders = [order for order in "CF" if _FLAGS[order] in wanted]
    if len(orders) > 1:
        refuse('cannot require both "C" and "F" order', ValueError)
    x = array(a, dtype, copy=None, order=orders[0] if orders else "A")
    others = sorted(wanted - {_FLAGS["C"], _FLAGS["F"]})
    return x if all(x.flags[name] for name in others) else x.copy(orders[0] if orders else "A")


def _ndarray(shape: Any, dtype: Any = float, buffer: Any = None, **options: Any) -> Any:
    if buffer is None and options.keys() <= {"order"}:
        return empty(shape, dtype, options.get("order") or "C")
    if isinstance(buffer, Tracer):
        unsupported("np.ndarray with a traced buffer")
    return np.ndarray(shape, dtype, buffer, **options)


FUNCTIONS[np.ndarray] = _ndarray


def _set_shape(x: Tracer, shape: Any) -> None:
    """The array itself changes, under all its names, and no loop or branch would take that back."""
    if x.form is not Form.ARRAY:
        raise AttributeError(located("the shape of a scalar cannot be set"))
    new, trace = reshape(x, shape), current()
    if new.ndim == x.ndim and all(trace.example(a - b) == 0 for a, b in zip(new.dims, x.dims)):
        equate(new.dims, x.dims, "the new shape")
        return
    is_older = any(id(x) in region.seen for region in state.context().regions)
    may_be_other = x.is_whole and (x.box in trace.world.arrays or x.box.linked())
    if is_older or may_be_other or new.copied is not None:
        problem = "cannot set the shape of an array from outside this function, loop or branch"
        raise TraceError(located(f"{problem}, or of a strided one. Use x = x.reshape(...)."))
    x.path = new.path


attribute("shape", lambda x: tuple(map(python_int, x.dims)), _set_shape)
