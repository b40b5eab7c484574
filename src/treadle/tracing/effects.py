"""What a compiled function can do besides compute: check a condition, and call hooks."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from treadle.errors import CheckError, located
from treadle.graph import ops
from treadle.graph.dtypes import BOOL
from treadle.graph.effects import BOUND_HOOKS, Hook
from treadle.tracing import trees
from treadle.tracing.operands import require, value_of
from treadle.tracing.trace import is_tracing

T = TypeVar("T")


def check(pred: Any, message: str = "a check failed") -> None:
    """Raise `CheckError` with `message` unless every element of `pred` is true."""
    if is_tracing():
        require(value_of(pred, BOOL), CheckError, message.replace("{", "{{").replace("}", "}}"))
    elif not np.all(pred):
        raise CheckError(located(message))


def hook(name: str, value: T) -> T:
    """Return `value`, after passing a copy of it to the hook of this name, if one is bound."""
    leaves, structure = trees.flatten(value)
    target = Hook(name, structure)
    if is_tracing():
        ops.callback(target, [value_of(leaf) for leaf in leaves])
    else:
        target(*(np.array(leaf) for leaf in leaves))
    return value


@contextmanager
def hooks(callbacks: Mapping[str, Callable[[Any], Any]]) -> Iterator[None]:
    """Bind hooks by name for this thread or task, over those already bound. Compiles nothing."""
    token = BOUND_HOOKS.set({**(BOUND_HOOKS.get() or {}), **callbacks})
    try:
        yield
    finally:
        BOUND_HOOKS.reset(token)
