"""PyTorch's symbolic sizes, which are SymPy expressions, as Treadle's."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import sympy
import torch

from treadle.graph import ops, sizes
from treadle.graph.ir import Value
from treadle.graph.sizes import Shape, Size

_ARITHMETIC: dict[str, Callable[[Any, Any], Size]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": sizes.maximum,
    "Min": sizes.minimum,
}
_RELATIONS: dict[str, Callable[[Value, Value], Value]] = {
    "==": ops.eq,
    "!=": ops.ne,
    "<": ops.lt,
    "<=": ops.le,
    ">": lambda a, b: ops.lt(b, a),
    ">=": lambda a, b: ops.le(b, a),
}


def expression(size: Any) -> Any:
    """An int or one of PyTorch's symbolic numbers as an int or a SymPy expression."""
    if not isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool):
        return size
    found = size.node.expr
    return int(found) if isinstance(found, sympy.Integer) else found


def is_symbol(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and isinstance(expression(size), sympy.Symbol)


class Symbols:
    """The sizes that PyTorch's symbols stand for. Each is an axis of an input."""

    def __init__(self) -> None:
        self._sizes: dict[Any, Size | None] = {}

    def bind(self, symbolic: Iterable[Any], shape: Shape) -> None:
        for theirs, ours in zip(symbolic, shape):
            if is_symbol(theirs) and self._sizes.get(expression(theirs)) is None:
                self._sizes[expression(theirs)] = ours

    def size(self, theirs: Any) -> Size | None:
        """None if it uses a symbol that is not bound, or arithmetic that sizes do not have."""
        term = expression(theirs)
        if isinstance(term, int | sympy.Integer):
            return int(term)
        if term not in self._sizes:
            self._sizes[term] = self._compute(term)
        return self._sizes[term]

    def _compute(self, term: Any) -> Size | None:
        parts: list[Any] = [self.size(part) for part in term.args]
        name = type(term).__name__
        if any(part is None for part in parts):
            return None
        if name in ("Pow", "PowByNatural") and isinstance(parts[1], int) and parts[1] >= 0:
            return sizes.product([parts[0]] * parts[1])
        return functools.reduce(_ARITHMETIC[name], parts) if name in _ARITHMETIC else None

    def shape(self, theirs: Iterable[Any], ours: Shape) -> Shape:
        """`ours`, with each size in PyTorch's words where those are known, which are plainer."""
        return tuple(own if (n := self.size(t)) is None else n for t, own in zip(theirs, ours))

    def truth(self, claim: Any) -> Value | None:
        """A claim about sizes as a bool, if it can be expressed."""
        if isinstance(claim, sympy.core.relational.Relational):
            a, b = self.size(claim.lhs), self.size(claim.rhs)
            if a is None or b is None:
                return None
            return _RELATIONS[claim.rel_op](ops.size_value(a), ops.size_value(b))
        if not isinstance(claim, sympy.And | sympy.Or | sympy.Not):
            return None
        parts: list[Any] = [self.truth(part) for part in claim.args]
        if any(part is None for part in parts):
            return None
        if isinstance(claim, sympy.Not):
            return ops.invert(parts[0])
        joined: Value = functools.reduce(
            ops.bit_and if isinstance(claim, sympy.And) else ops.bit_or, parts
        )
        return joined
