"""What a traced program takes and returns, and the calls that it is good for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from treadle.errors import Source
from treadle.graph import sizes
from treadle.graph.dtypes import FLOAT64, INT64, DType
from treadle.graph.ir import Block, Value
from treadle.graph.sizes import Size
from treadle.tracing.foreign import as_tensor
from treadle.tracing.orders import Order, order_of
from treadle.tracing.outside.exports import as_form
from treadle.tracing.outside.script import Gather
from treadle.tracing.trace import Guard
from treadle.tracing.tracer import Form, fits_word
from treadle.tracing.trees import Structure

MISMATCH: Any = object()


@dataclass
class Parameter:
    """One leaf that is a run-time value: an argument, or something that the script hands over."""

    name: str
    leaf: int  # Its position among all the leaves, static ones included.
    form: Form
    dtype: DType
    shape: tuple[Size, ...]  # Numbers, and expressions in the graph's size inputs.
    equals: Size | None = None  # For an int64 scalar: what it must be, if not itself.
    pinned: Any = None  # For anything else: the one value that it must have.
    order: Order | None = None  # Set if it decides what a write reaches.
    checked: bool = False  # The script has seen to its type and, if that is fixed, its shape.
    on_gpu: bool = False  # Its leaf is a `GpuArray`.


@dataclass(eq=False, repr=False)
class Outside:
    """What a program needs of the world outside its function."""

    gather: Gather | None = None  # The script.
    # Makes the script without its tests of the inputs' types, for a caller that has its own.
    unchecked_gather: Callable[[], Gather | None] = lambda: None
    has_effects: bool = False  # The script makes calls that must not be repeated.
    reaches_out: bool = False  # Python that the native code calls needs the call's leaves.
    tensors: dict[int, int] = field(default_factory=dict)  # By an array's leaf, its tensor's.
    changes: list[str] = field(default_factory=list)  # The places that it assigns to.
    exposed: list[str] = field(default_factory=list)  # Arrays written before something can fail.
    early: set[Source | None] = field(default_factory=set)  # Lines that fail only before any is.
    generators: list[int] = field(default_factory=list)  # The leaves that are their leases.
    calls: list[tuple[str, Source | None]] = field(default_factory=list)  # Of Python.
    anchors: list[Any] = field(default_factory=list)  # It is of no use once one of these is dead.
    recheck: Callable[[Sequence[Any]], None] | None = None  # See `rechecks.recheck`.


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
    numbers: frozenset[int] = frozenset()  # The graph's results that are Python numbers.
    # If set, it makes the result in place of those three, and the changes to outside objects.
    assemble: Callable[[Sequence[Any], Sequence[Any], Any], Any] | None = None
    outside: Outside = field(default_factory=Outside)
    tensors: frozenset[int] = frozenset()  # The graph's results that are tensors in any call.
    keeps_arrays: bool = False  # It calls `.numpy()`, so its arrays are not to become tensors.

    @property
    def on_gpu(self) -> bool:
        return any(parameter.on_gpu for parameter in self.parameters)

    def result(self, arrays: Sequence[Any], leaves: Sequence[Any], finish: Any = None) -> Any:
        """What the call returns, given the graph's results. `finish` converts each array."""
        finish = None if self.keeps_arrays else finish
        if self.assemble is not None:
            return self.assemble(arrays, leaves, finish)
        results = [
            x.item()
            if k in self.numbers
            else as_tensor(x)
            if k in self.tensors
            else as_form(x, Form.ARRAY if x.ndim else Form.SCALAR, finish)
            for k, x in enumerate(arrays)
        ]
        for position, leaf in self.static_results.items():
            results.insert(position, leaf)
        return self.structure.unflatten(results)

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
            lines.append(f"a{k} = {_passed(x, f'leaves[{parameter.leaf}]', parameter)}")
            shape = () if parameter.checked and sizes.static(x.shape) else parameter.shape
            if shape:
                lines.append("".join(f"n{k}_{a}, " for a in range(x.rank)) + f"= a{k}.shape")
            wanted = [(f"n{k}_{axis}", n) for axis, n in enumerate(shape)]
            wanted += [] if parameter.equals is None else [(f"a{k}", parameter.equals)]
            shown = [(have, sizes.show(n, names.__getitem__)) for have, n in wanted]
            tests += [f"{have} == {want}" for have, want in shown if have != want]
            if parameter.order is not None:
                tests.append(f"order_of(a{k}) == {parameter.order!r}")
            if parameter.form is Form.PYTHON and x.dtype.kind in "iu" and not parameter.checked:
                tests.append(fits_word(x.dtype == INT64).format(f"leaves[{parameter.leaf}]"))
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


def _passed(x: Value, leaf: str, parameter: Parameter) -> str:
    form = parameter.form
    if is_passed_by_value(x) and parameter.on_gpu:
        return f"{leaf}.number()"
    if is_passed_by_value(x):
        return leaf if form is Form.PYTHON else f"{leaf}.item()"
    return leaf if form is Form.ARRAY else f"np.asarray({leaf})"
