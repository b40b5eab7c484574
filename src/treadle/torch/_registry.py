"""The table of converters, which say what each PyTorch operator is in Treadle's terms."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import fx
from torch._ops import OpOverloadPacket

from treadle.errors import located
from treadle.torch._metadata import operators

F = TypeVar("F", bound=Callable[..., Any])
Validator = Callable[[fx.Node], Any]


@dataclass(frozen=True)
class Converter:
    function: Callable[..., Any]
    priority: float
    validator: Validator | None
    built_in: bool


_TABLE: dict[Any, list[Converter]] = {}


def overloads(target: Any) -> list[Any]:
    """The operators that a target stands for: a packet is all of its own but the `out=` ones."""
    target = getattr(target, "_opoverload", target)  # What `torch.library.custom_op` returns.
    if not isinstance(target, OpOverloadPacket):
        return [target]
    found = [getattr(target, name or "default") for name in target._overload_names]
    return [op for op in found if not any(a.is_out for a in op._schema.arguments)]


def _register(target: Any, entry: Converter) -> None:
    for op in overloads(target):
        # The sort is stable, so that among equals the latest comes first.
        _TABLE[op] = sorted([entry, *_TABLE.get(op, [])], key=lambda c: -c.priority)


def converter(
    target: Any, *, priority: float = 0, validator: Validator | None = None
) -> Callable[[F], F]:
    """Register a function as the meaning of a PyTorch operator, such as `torch.ops.aten.relu`.

    The function takes the operator's own arguments, with traced arrays for tensors, and is written
    with `td` operations. The highest priority whose `validator(node)` agrees wins; among equals,
    the latest. Built-in converters have priority 0.
    """
    if not callable(target):
        advice = "such as torch.ops.aten.relu.default"
        raise TypeError(located(f"a converter's target is an operator, {advice}, not {target!r}"))

    def register(function: F) -> F:
        _register(target, Converter(function, priority, validator, built_in=False))
        return function

    return register


def converts(*targets: Any) -> Callable[[F], F]:
    """Register a built-in converter. A string holds names, such as `"max.dim prims::where"`.

    It declines arguments that it cannot handle by raising `UnsupportedError`.
    """

    def register(function: F) -> F:
        for given in targets:
            for target in operators(given) if isinstance(given, str) else [given]:
                _register(target, Converter(function, 0, None, built_in=True))
        return function

    return register


def has_converter(op: Any) -> bool:
    return op in _TABLE


def candidates(node: fx.Node) -> list[Converter]:
    """The converters that accept this node, best first."""
    return [c for c in _TABLE.get(node.target, []) if c.validator is None or c.validator(node)]
