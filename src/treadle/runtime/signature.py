"""What a traced program takes and returns, and the calls that it is good for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from treadle.graph import sizes
from treadle.graph.dtypes import FLOAT64, INT64, DType
from treadle.graph.ir import Block, Value
from treadle.graph.sizes import Size
from treadle.tracing.orders import Order, order_of
from treadle.tracing.trace import Guard
from treadle.tracing.tracer import Form
from treadle.tracing.trees import Structure

MISMATCH: Any = object()


@dataclass
class Parameter:
    """One leaf of the arguments that is a run-time value."""

    name: str
    leaf: int  # Its position among all the leaves, static ones included.
    form: Form
    dtype: DType
    shape: tuple[Size, ...]  # Numbers, and expressions in the graph's size inputs.
    equals: Size | None = None  # For an int64 scalar: what it must be, if not itself.
    pinned: Any = None  # For another scalar: the one value that it must have.
    order: Order | None = None  # Set if it decides what a write reaches.


@dataclass(eq=False, repr=False)
class Traced:
    """A graph and how to call it.

    The graph's inputs are the symbolic axes, then one for each parameter. Its results are the
    returned arrays, then the last contents of the parameters that it writes to.
    """

    graph: Block
    axes: list[tuple[int, int]]  # For each size input: the parameter and axis that give it.
    parameters: list[Parameter]
    guards: list[Guard]
    written: list[int]  # Parameters, by position.
    structure: Structure  # Of the function's result.
    static_results: dict[int, Any] = field(default_factory=dict)  # Leaves that are not arrays.

    def binder(self) -> Callable[[Sequence[Any]], Any]:
        """A function from a call's leaves to the graph's arguments, or to `MISMATCH`.

        It is generated Python, since it runs on every call.
        """
        inputs, count = self.graph.inputs, len(self.axes)
        names = {x: f"n{k}_{axis}" for x, (k, axis) in zip(inputs, self.axes)}
        names |= {x: f"a{k}" for k, x in enumerate(inputs[count:])}
        scope: dict[str, Any] = {"MISMATCH": MISMATCH, "np": np, "order_of": order_of}
        lines, tests = [], []
        for k, (parameter, x) in enumerate(zip(self.parameters, inputs[count:])):
            lines.append(f"a{k} = {_passed(x, f'leaves[{parameter.leaf}]', parameter.form)}")
            if parameter.shape:
                lines.append("".join(f"n{k}_{a}, " for a in range(x.rank)) + f"= a{k}.shape")
            wanted = [(f"n{k}_{axis}", n) for axis, n in enumerate(parameter.shape)]
            wanted += [] if parameter.equals is None else [(f"a{k}", parameter.equals)]
            shown = [(have, sizes.show(n, names.__getitem__)) for have, n in wanted]
            tests += [f"{have} == {want}" for have, want in shown if have != want]
            if parameter.order is not None:
                tests.append(f"order_of(a{k}) == {parameter.order!r}")
            if parameter.form is Form.PYTHON and x.dtype == INT64:  # A larger int is static.
                tests.append(f"{-(2**63)} <= a{k} < {2**63}")
            if parameter.pinned is not None:
                scope[f"bits{k}"] = np.asarray(parameter.pinned).tobytes()
                tests.append(f"np.asarray(a{k}).tobytes() == bits{k}")
        tests += [f"{sizes.show(g.size, names.__getitem__)} {g.relation} 0" for g in self.guards]
        arguments = "".join(f"{names[x]}, " for x in inputs)
        lines += [
            "try:",
            f"    if {' and '.join(dict.fromkeys(tests)) or True}: return ({arguments})",
            "except ZeroDivisionError: pass",
            "return MISMATCH",
        ]
        exec("def bind(leaves):\n    " + "\n    ".join(lines), scope)
        bind: Callable[[Sequence[Any]], Any] = scope["bind"]
        return bind


def is_passed_by_value(x: Value) -> bool:
    """Whether a graph input is given as a Python number. All others are arrays."""
    return not x.shape and x.dtype in (INT64, FLOAT64)


def _passed(x: Value, leaf: str, form: Form) -> str:
    if is_passed_by_value(x):
        return leaf if form is Form.PYTHON else f"{leaf}.item()"
    return leaf if form is Form.ARRAY else f"np.asarray({leaf})"
