"""Adding nodes to the block under construction. Equal pure nodes are made only once."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from treadle.errors import Source, user_source
from treadle.graph.dtypes import Array, DType
from treadle.graph.ir import Block, Effect, Node, Primitive, Value

Intercept = Callable[[Primitive, Sequence[Value], dict[str, Any]], list[Value] | None]


class _State(threading.local):
    def __init__(self) -> None:
        self.scopes: list[tuple[Block, dict[Any, Any]]] = []  # With outputs, and parameters.
        self.source: Source | None = None
        self.before_failing: Callable[[Primitive, Sequence[Value]], None] | None = None
        self.intercept: Intercept | None = None


_state = _State()
CONSTANTS: weakref.WeakValueDictionary[Any, Value] = weakref.WeakValueDictionary()


@contextmanager
def building(inputs: Sequence[Value] = (), *, alone: bool = False) -> Iterator[Block]:
    """Open a new block and collect the nodes that are emitted; the caller sets its results.

    It nests in the block that was open, and may reuse that one's values, unless it stands `alone`.
    """
    block, outer, source = Block(list(inputs)), _state.scopes, _state.source
    _state.scopes = [(block, {})] if alone else [*outer, (block, {})]
    _state.source = None if alone else source
    try:
        yield block
    finally:
        _state.scopes, _state.source = outer, source


@contextmanager
def resuming(block: Block) -> Iterator[None]:
    """Open again a block that no node holds yet, to add to its end."""
    outer = _state.scopes
    _state.scopes = [*outer, (block, {})]
    try:
        yield
    finally:
        _state.scopes = outer


def rewind_point() -> Callable[[], None]:
    """A function that takes back every node that is added to the open block from now on."""
    block, seen = _state.scopes[-1]
    nodes, keys = len(block.nodes), len(seen)

    def rewind() -> None:
        del block.nodes[nodes:]
        while len(seen) > keys:
            seen.popitem()

    return rewind


def open_blocks() -> list[Block]:
    """The blocks under construction, outermost first."""
    return [block for block, _ in _state.scopes]


class at_source:
    """Credit the nodes emitted meanwhile to this line instead of the one now running.

    It is entered for every node of every copy, and a generator would take three times as long.
    """

    __slots__ = ("outer", "source")

    def __init__(self, source: Source | None) -> None:
        self.source = source

    def __enter__(self) -> None:
        self.outer = _state.source
        _state.source = self.source or self.outer

    def __exit__(self, *error: object) -> None:
        _state.source = self.outer


@contextmanager
def before_failing(action: Callable[[Primitive, Sequence[Value]], None] | None) -> Iterator[None]:
    """Meanwhile, call a function before each node that can fail is added."""
    outer, _state.before_failing = _state.before_failing, action
    try:
        yield
    finally:
        _state.before_failing = outer


@contextmanager
def intercepting(action: Intercept | None) -> Iterator[None]:
    """Meanwhile, show a function each node that may fail before it is added. The function may
    return outputs to use instead."""
    outer, _state.intercept = _state.intercept, action
    try:
        yield
    finally:
        _state.intercept = outer


def _may_fail(op: Primitive, params: dict[str, Any]) -> bool:
    given = (x[0] if type(x) is tuple and x else x for x in params.values())
    return op.effect >= Effect.CHECKS or any(isinstance(x, Block) for x in given)


def current_source() -> Source | None:
    return _state.source or user_source()


def emit(op: Primitive, *inputs: Value, **params: Any) -> list[Value]:
    """The outputs of `op` on these operands: from an equal node, a simplification, or a new one."""
    key = (op, inputs, *params.items())
    for _, seen in reversed(_state.scopes):
        if key in seen:
            return list(seen[key])
    if op.simplify is not None and (simpler := op.simplify(*inputs, **params)) is not None:
        return simpler if isinstance(simpler, list) else [simpler]
    if (intercept := _state.intercept) is not None and _may_fail(op, params):
        with intercepting(None):
            if (instead := intercept(op, inputs, params)) is not None:
                return instead
    if Effect.NONE < op.effect < Effect.CALLS and (action := _state.before_failing) is not None:
        with before_failing(None):
            action(op, inputs)
    made = op.infer(*inputs, **params)
    outputs = made if isinstance(made, list) else [made]
    block, seen = _state.scopes[-1]
    if "window" in params:  # A model's layers are alike, so its thousands of views can share a few.
        params = seen.setdefault((op, None, *key[2:]), params)
    node = Node(op, inputs, params, outputs, current_source())
    for value in outputs:
        value.node = node
    block.nodes.append(node)
    if node.effect < Effect.CALLS:
        seen[key] = outputs
    return list(outputs)


def constant(data: Any, dtype: DType | None = None, *, as_it_is: bool = False) -> Value:
    """A constant, which belongs to no block. A large array is not copied, and must never change.

    With `as_it_is` that holds for a small one too.
    """
    return _number(data, dtype) if type(data) in (int, bool) else _interned(data, dtype, as_it_is)


@functools.lru_cache(maxsize=512, typed=True)
def _number(data: int, dtype: DType | None) -> Value:
    """Most of these would otherwise be made, dropped and made again, thousands of times."""
    return _interned(data, dtype, False)


def _interned(data: Any, dtype: DType | None, as_it_is: bool) -> Value:
    array = np.asarray(data, dtype)
    key: tuple[Any, ...]
    if array.nbytes <= 1 << 16 and not as_it_is:
        # By bits: two copies are one value, but 0.0 and -0.0 are two.
        array = array.copy()
        key = (array.dtype, array.shape, array.tobytes())
    else:
        key = key_by_address(array)
    value = CONSTANTS.get(key)
    if value is None:
        value = Value(array.dtype, array.shape)
        value.data = array
        CONSTANTS[key] = value
    return value


def key_by_address(array: Array) -> tuple[Any, ...]:
    return array.dtype, array.shape, array.strides, array.ctypes.data
