"""The sizes that an exported program holds for. Others are refused when a call is traced."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from treadle.errors import ShapeError, located
from treadle.torch._metadata import example
from treadle.torch._symbols import Symbols, expression
from treadle.tracing.trace import current
from treadle.tracing.tracer import python_int


def size_check(program: ExportedProgram, inputs: Sequence[fx.Node]) -> Callable[[Symbols], None]:
    """A function to trace, which guards the conditions. `inputs` are the user's own."""
    axes, guards = {}, []
    for node in reversed(inputs):
        for axis, n in enumerate(getattr(example(node), "shape", ())):
            if isinstance(n, torch.SymInt):
                axes[expression(n)] = f"{node.name}.shape[{axis}]"
                guards = [n.node.shape_env.simplify(g.expr) for g in n.node.shape_env.guards]
    for term, bounds in program.range_constraints.items():
        # PyTorch takes every size to be at least 2 while it traces, yet runs with 0 and 1.
        guards += [term >= bounds.lower] if bounds.lower.is_Integer and bounds.lower > 2 else []
        guards += [term <= bounds.upper] if bounds.upper.is_Integer else []
    codes, recorded = program._guards_code, program.module_call_graph[0].signature
    structure, names = program.call_spec.in_spec, getattr(recorded, "forward_arg_names", None)

    def check(symbols: Symbols) -> None:
        def refuse(condition: str, terms: Any) -> None:
            found = []
            for term in terms:
                condition = condition.replace(str(term), name := axes.get(term, str(term)))
                found.append(f"{name} is {current().example(symbols.size(term) or 0)}")
            message = f"the module was exported for {condition}, but {', '.join(found)}"
            raise ShapeError(located(message))

        for claim in guards:
            holds = symbols.truth(claim)
            if holds is not None and not current().concrete(holds):
                refuse(str(claim), claim.free_symbols)
        # A program that was saved and loaded has its guards only as Python text.
        args, kwargs = structure.unflatten(_described(node, symbols) for node in inputs)
        scope = {"L": dict(zip(names or (), args)) | kwargs, "math": math, "torch": torch}
        for code in codes:
            if not _holds(code, scope):
                refuse(code, axes)

    return check


def _described(node: fx.Node, symbols: Symbols) -> Any:
    sizes = [symbols.size(n) for n in getattr(example(node), "shape", ())]
    return SimpleNamespace(size=lambda: [None if n is None else python_int(n) for n in sizes])


def _holds(code: str, scope: dict[str, Any]) -> bool:
    try:
        return bool(eval(code, scope))
    except (AttributeError, KeyError, TypeError):  # It is about something other than a size.
        return True
