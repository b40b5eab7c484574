"""The sizes that an exported program holds for. Others are refused when a call is traced."""

from __future__ import annotations

import copy
import functools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import sympy
import torch
from torch import fx
from torch.export import ExportedProgram

from treadle.errors import ShapeError, located
from treadle.graph import ops
from treadle.graph.ir import Value
from treadle.graph.sizes import Shape, Size
from treadle.torch._metadata import example, sizes_of
from treadle.torch._symbols import Symbols, expression, is_symbol
from treadle.tracing.operands import lift, require, size_of
from treadle.tracing.trace import current
from treadle.tracing.tracer import python_int


class Conditions:
    """What export assumed of the dynamic axes and ints among `arguments`, the user's own inputs.

    `questions` are what the module's Python asked about sizes. PyTorch answers as if each were at
    least 2, and keeps no guard for that.
    """

    def __init__(
        self, program: ExportedProgram, arguments: Sequence[fx.Node], questions: Mapping[str, Any]
    ) -> None:
        self._bind(arguments)
        self._axes = [(arguments.index(node), axis, n) for node, axis, n in self._dynamic]
        self._axes = [entry for entry in self._axes if _is_tensor(arguments[entry[0]])]
        self._names = {
            str(expression(n)): _name(node, axis)
            for node, axis, n in reversed(self._dynamic)
            if is_symbol(n)
        }
        self._claims: list[Any] = []
        if self._dynamic:
            known = self._dynamic[0][2].node.shape_env
            self._claims = [known.simplify(guard.expr) for guard in known.guards]
        axes = {expression(n) for node, _, n in self._dynamic if _is_tensor(node)}
        for term, bounds in program.range_constraints.items():
            # PyTorch takes every axis to be at least 2 while it traces, yet runs with 0 and 1.
            if bounds.lower.is_Integer and (bounds.lower > 2 or term not in axes):
                self._claims.append(term >= bounds.lower)
            if bounds.upper.is_Integer:
                self._claims.append(term <= bounds.upper)
        self.answers = _answers(questions, axes, {expression(n) for _, _, n in self._dynamic})
        self._holds_at = functools.lru_cache(maxsize=1024)(self._evaluate)
        # A program that was saved and loaded has its guards only as Python text.
        self._codes, self._structure = program._guards_code, program.call_spec.in_spec
        recorded = program.module_call_graph[0].signature
        self._parameters = getattr(recorded, "forward_arg_names", None) or ()

    def _bind(self, arguments: Sequence[fx.Node]) -> None:
        self._arguments = arguments
        self._dynamic = [
            (node, axis, n)
            for node in arguments
            for axis, n in enumerate(sizes_of(example(node)))
            if isinstance(n, torch.SymInt)
        ]
        # The graph need not read these: the module may only have branched on their sizes.
        self.inputs = list(dict.fromkeys(node for node, _, _ in self._dynamic))

    def on(self, arguments: Sequence[fx.Node], with_answers: bool) -> Conditions:
        """The same conditions, for a copy of the graph. A direct call checks the answers itself."""
        other = copy.copy(self)
        other.answers = self.answers if with_answers else {}
        other._bind(arguments)
        return other

    def small_axes(self, given: Sequence[Any]) -> list[tuple[int, int]]:
        """The dynamic axes of these arguments whose length is 0 or 1."""
        return [(k, axis) for k, axis, _ in self._axes if given[k].shape[axis] < 2]

    def answers_hold(self, given: Sequence[Any]) -> bool:
        """Whether the module's Python would go the way that it went, for these arguments."""
        return self._holds_at(*[given[k].shape[axis] for k, axis, _ in self._axes])

    def forget(self, questions: Iterable[str]) -> None:
        """The answers to these make no difference."""
        for text in questions:
            del self.answers[text]
        self._holds_at.cache_clear()

    def _evaluate(self, *sizes: int) -> bool:
        known = {expression(n): sympy.Integer(size) for (_, _, n), size in zip(self._axes, sizes)}
        return all(claim.xreplace(known) is sympy.true for claim in self.answers.values())

    def check(self, given: Mapping[fx.Node, Any]) -> None:
        """Guard the conditions, given tracers for `inputs`."""
        shapes = {
            node: lift(given[node]).dims if _is_tensor(node) else (size_of(given[node]),)
            for node in self.inputs
        }
        sizes = {_name(node, axis): shapes[node][axis] for node, axis, _ in self._dynamic}
        symbols = Symbols()
        for node, shape in shapes.items():
            symbols.bind(sizes_of(example(node)), shape)
        for node, axis, n in self._dynamic:  # One may be tied to another, as `2 * rows` is.
            if (wanted := symbols.size(n)) is not None and wanted != shapes[node][axis]:
                equal = ops.eq(ops.size_value(wanted), ops.size_value(shapes[node][axis]))
                _demand(equal, f"{_name(node, axis)} == {self._in_words(expression(n))}", sizes)
        for claim in (*self._claims, *self.answers.values()):
            if (holds := symbols.truth(claim)) is not None:
                _demand(holds, self._in_words(claim), sizes)
        args, kwargs = self._structure.unflatten(_stand_in(x, shapes) for x in self._arguments)
        scope = {"L": dict(zip(self._parameters, args)) | kwargs, "math": math, "torch": torch}
        for code in self._codes:
            if not _holds(code, scope):
                raise _refusal(code, sizes)

    def _in_words(self, term: Any) -> str:
        return re.sub(r"\w+", lambda word: self._names.get(word[0], word[0]), str(term))


def _answers(questions: Mapping[str, Any], axes: set[Any], known: set[Any]) -> dict[str, Any]:
    """The answers that Python got, as claims about the lengths of these axes."""
    claims, symbols = {}, {symbol for n in axes for symbol in sympy.sympify(n).free_symbols}
    for text, question in questions.items():
        claim = question.expr if question.hint else sympy.Not(question.expr)
        if claim.free_symbols & symbols:
            claims[text] = claim
        elif not claim.free_symbols:  # SymPy itself has decided it, for positive numbers.
            claims |= {f"{n} is not 0": sympy.Ge(n, 1, evaluate=False) for n in symbols}
        elif not claim.free_symbols <= known:  # Dynamo has symbols of its own, in a loop's body.
            claims |= {f"{n} is not small": sympy.Ge(n, 2) for n in symbols}
    return claims


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(example(node), torch.Tensor)


def _name(node: fx.Node, axis: int) -> str:
    return f"{node.name}.shape[{axis}]" if _is_tensor(node) else node.name


def _demand(holds: Value, condition: str, sizes: dict[str, Size]) -> None:
    decided = current().concrete(holds)
    if decided is None:  # Inside another function, a size may come from data.
        require(holds, ShapeError, f"the module was exported for {condition}")
    elif not decided:
        raise _refusal(condition, {name: n for name, n in sizes.items() if name in condition})


def _refusal(condition: str, sizes: dict[str, Size]) -> ShapeError:
    found = ", ".join(f"{name} is {current().example(n)}" for name, n in sizes.items())
    return ShapeError(located(f"the module was exported for {condition}, but {found}"))


def _stand_in(node: fx.Node, shapes: Mapping[fx.Node, Shape]) -> Any:
    """An argument as far as the text of a guard can ask about its sizes."""
    if _is_tensor(node):
        sizes = [python_int(n) for n in shapes.get(node, example(node).shape)]
        return SimpleNamespace(size=lambda: sizes)
    return python_int(shapes[node][0]) if node in shapes else example(node)


def _holds(code: str, scope: dict[str, Any]) -> bool:
    try:
        return bool(eval(code, scope))
    except (AttributeError, KeyError, TypeError):  # It is about something other than a size.
        return True
