"""What a compiled function can do besides compute: check, and call hooks or Python."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from treadle.errors import CheckError, ShapeError, Source, TraceError, located, user_source
from treadle.graph import ops
from treadle.graph.dtypes import BOOL, Array, DType
from treadle.graph.effects import BOUND_HOOKS, Hook
from treadle.graph.ir import Value
from treadle.tracing import trees
from treadle.tracing.operands import lift, require, value_of
from treadle.tracing.outside import python_calls
from treadle.tracing.regions import Slot
from treadle.tracing.source.deferred import template
from treadle.tracing.trace import current, is_tracing

T = TypeVar("T")


def check(pred: Any, message: str = "a check failed") -> None:
    """Raise `CheckError` with `message` unless every element of `pred` is true."""
    if is_tracing():
        shown = template(message, details := list[Value]())
        if shown is None:
            raise TraceError(located("the message of a check can show only numbers and arrays"))
        require(value_of(pred, BOOL), CheckError, shown, *details)
    elif not np.all(pred):
        raise CheckError(located(message))


def hook(name: str, value: T) -> T:
    """Return `value`, after passing a copy of it to the hook of this name, if one is bound."""
    leaves, structure = trees.flatten(value)
    target = Hook(name, structure, current().hooks.get(name) if is_tracing() else None)
    if is_tracing():
        current().world.late.any = True
        ops.callback(target, [value_of(leaf) for leaf in leaves])
    else:
        target(*(np.array(leaf) for leaf in leaves))
    return value


def callback(fn: Callable[..., Any], like: Any, *args: Any) -> Any:
    """Have Python call `fn(*args)` at run time: the way out to code that cannot be compiled.

    Args:
        fn: Any function. No gradient passes through it, unless `custom_vjp` gives it one.
        like: An example of the result, which must have its structure and shapes, and is converted
            to its dtypes.
        *args: `fn` gets copies of these.
    """
    examples, structure = trees.flatten(like)
    source = user_source()

    def run(function: Any, arguments: Any, types: Sequence[tuple[DType, Any]]) -> list[Array]:
        result = function(*arguments)
        leaves = trees.leaves_like(structure, result) if examples else []
        if leaves is None and len(examples) == structure.num_nodes:
            leaves = [result]  # A list is as good as an array.
        if leaves is None:
            message = f"the callback must return {trees.describe(structure)}, as `like` is"
            raise TraceError(located(message, source))
        return [_as_promised(x, *promised, source) for x, promised in zip(leaves, types)]

    if not is_tracing():
        arrays = run(fn, args, [(np.asarray(x).dtype, np.shape(x)) for x in examples])
        return structure.unflatten(x[()] if not x.ndim else x for x in arrays)
    likes = [lift(x) for x in examples]
    values, build = python_calls.for_callback(fn, ([x.shape for x in likes], *args))
    dtypes = [x.dtype for x in likes]

    def target(*arrays: Array) -> list[Array]:
        function, (shapes, *arguments), _ = build(arrays)
        return run(function, arguments, list(zip(dtypes, shapes)))

    results = ops.callback(target, values, [(x.dtype, x.dims) for x in likes])
    return structure.unflatten(Slot.of(x).holding(value) for value, x in zip(results, examples))


def _as_promised(x: Any, dtype: DType, shape: Any, source: Source | None) -> Array:
    array = np.asarray(x)
    if array.shape != shape:
        message = f"the callback returned shape {array.shape}, but `like` has shape {shape}"
        raise ShapeError(located(message, source))
    if not np.can_cast(array.dtype, dtype, "same_kind") and not (
        array.dtype.kind == "i" and dtype.kind == "u"
    ):
        message = f"the callback returned {array.dtype}, but `like` is {dtype}"
        raise TraceError(located(message, source))
    return array.astype(dtype)


@contextmanager
def hooks(callbacks: Mapping[str, Callable[[Any], Any]]) -> Iterator[None]:
    """In a `with` block, bind a function to each name of `hook`, for this thread or task.

    These take the place of any that are already bound to those names. Nothing is compiled again.
    """
    token = BOUND_HOOKS.set({**(BOUND_HOOKS.get() or {}), **callbacks})
    try:
        yield
    finally:
        BOUND_HOOKS.reset(token)
