"""Traced Python numbers as PyTorch's symbolic ones, so that there is one system of sizes.

PyTorch does its arithmetic on a `SymInt` by calling the node inside it. This node holds a tracer,
so what PyTorch computes is in the graph, and what it asks becomes one of the trace's guards.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from treadle.graph.dtypes import kind
from treadle.torch._converters.arguments import demand
from treadle.tracing.operands import size_of
from treadle.tracing.source import branches, builtin, maths
from treadle.tracing.trace import current
from treadle.tracing.tracer import Tracer, python_int

_PLAIN = "add sub mul mod pow neg pos abs eq ne lt le gt ge lshift rshift and_ or_ floordiv truediv"
_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in _PLAIN.split()},
    **{name: maths.MATH[getattr(math, name)] for name in ("floor", "ceil", "trunc")},
    **{f"sym_{name}": maths.MATH[getattr(math, name)] for name in ("sqrt", "log2")},
    **dict.fromkeys(["float_pow", "pow_by_natural"], operator.pow),
    **dict.fromkeys(["float_truediv", "int_truediv"], operator.truediv),
    **dict.fromkeys(["sym_and", "bitwise_and"], operator.and_),
    **dict.fromkeys(["sym_or", "bitwise_or"], operator.or_),
    "int_floordiv": operator.floordiv,
    "sym_not": branches.not_,
    "sym_float": builtin.ON_DYNAMIC[float],
    "sym_int": maths.to_int,
    "sym_max": builtin.ON_DYNAMIC[max],
    "sym_min": builtin.ON_DYNAMIC[min],
    "sym_ite": lambda test, a, b: branches.if_(test, lambda: a, lambda: b),
    "round": maths.round_,
    "is_integer": lambda x: x.is_integer(),
    "clone": lambda x: x,
}
_OF_SIZES = {"add", "sub", "mul", "mod", "floordiv", "int_floordiv"}
_KINDS = {bool: "b", int: "i", float: "f"}


class _Environment:
    """Answers the two questions that PyTorch's Python asks of a `ShapeEnv`."""

    def evaluate_sym_node(self, node: Node, size_oblivious: bool, fallback_value: bool) -> bool:
        return node.decided_or(fallback_value)

    def _maybe_evaluate_static(self, node: Node) -> Any:
        return node.known


class Node:
    """PyTorch's `SymNode` protocol. The unused arguments are a file and a line."""

    shape_env, hint, _hint = _Environment(), None, None

    def __init__(self, number: Any) -> None:
        self.number, self.expr = number, self
        self.kind = _KINDS.get(type(number)) or kind(number.dtype).replace("u", "i")
        self.known: Any = number
        if isinstance(number, Tracer):
            self.known = None if (data := number.value.data) is None else data.item()

    def __getattr__(self, name: str) -> Any:
        if name not in _OPERATIONS:
            raise AttributeError(name)
        return lambda *others: Node(_computed(name, [self, *others]))

    def sym_sum(self, terms: list[Node]) -> Node:
        return Node(sum(x.number for x in terms))

    def wrap_int(self, number: Any) -> Node:
        return Node(number)

    wrap_float = wrap_bool = wrap_int

    def is_int(self) -> bool:
        return self.kind == "i"

    def is_float(self) -> bool:
        return self.kind == "f"

    def is_bool(self) -> bool:
        return self.kind == "b"

    def is_nested_int(self) -> bool:
        return False

    def is_constant(self) -> bool:
        return self.known is not None and not self.is_float()

    def is_symbolic(self) -> bool:
        return self.known is None

    def has_hint(self) -> bool:
        return self.known is not None or current().can_decide(self.number.value)

    def maybe_as_int(self) -> Any:
        return self.known if self.is_int() else None

    def guard_int(self, *_: Any) -> int:
        return int(self.number)

    def guard_float(self, *_: Any) -> float:
        return float(self.number)

    def guard_bool(self, *_: Any) -> bool:
        return bool(self.number)

    int_, bool_ = guard_int, guard_bool

    def decided_or(self, default: bool) -> bool:
        return self.guard_bool() if self.has_hint() else default

    def guard_or_false(self, *_: Any) -> bool:
        return self.decided_or(False)

    def guard_or_true(self, *_: Any) -> bool:
        return self.decided_or(True)

    guard_size_oblivious = guard_bool

    def statically_known_true(self, *_: Any) -> bool:
        return self.known is True

    def expect_true(self, *_: Any) -> bool:
        if self.has_hint():
            return self.guard_bool()
        demand(self.number, "one of PyTorch's checks on sizes failed")
        return True

    def str(self) -> Any:
        return repr(self.number)

    _graph_repr = str


def _computed(name: str, nodes: list[Node]) -> Any:
    """PyTorch's ints are 64 bits wide, so their products stay sizes, where Python's may not."""
    if name in _OF_SIZES and all(x.is_int() for x in nodes) and nodes[-1].known != 0:
        return python_int(_OPERATIONS[name](*(size_of(x.number) for x in nodes)))
    return _OPERATIONS[name](*(x.number for x in nodes))


def symbolic(number: Any) -> Any:
    """A number for PyTorch. A complex one must be known, since it has no symbolic form."""
    if not isinstance(number, Tracer):
        return number
    if kind(number.dtype) == "c":
        return complex(number)
    node = Node(number)
    cls: Any = {"b": torch.SymBool, "i": torch.SymInt, "f": torch.SymFloat}[node.kind]
    return cls(node) if node.known is None else node.known


def traced(number: Any) -> Any:
    """The inverse of `symbolic`."""
    return number.node.number if isinstance(number.node, Node) else number
