"""Tracing a function for one call, and deciding which of its sizes to fix.

The function is always traced with every axis symbolic. Afterwards the axes that have never been
seen to change, and that are no loop's length, become constants.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from treadle.errors import TraceError, located
from treadle.graph import ops, sizes
from treadle.graph.build import building
from treadle.graph.dtypes import INT64
from treadle.graph.ir import Block, Value, values_in
from treadle.graph.rewrite import Rewriter, prune
from treadle.graph.sizes import Expr, Size
from treadle.runtime.declared import DeclaredShapes
from treadle.runtime.foreign import is_tensor
from treadle.runtime.signature import Parameter, Traced
from treadle.tracing import trees
from treadle.tracing.operands import is_python_number, supported, value_of
from treadle.tracing.orders import order_of
from treadle.tracing.source import call_traced
from treadle.tracing.trace import Trace, tracing
from treadle.tracing.tracer import Box, Form, Tracer


def form_of(leaf: Any) -> Form | None:
    """The form of an argument that is a run-time value. None for a static one."""
    if isinstance(leaf, np.ndarray):
        return Form.ARRAY
    if isinstance(leaf, np.generic):
        return None if isinstance(leaf, str | bytes) else Form.SCALAR
    if type(leaf) in (float, complex) or (type(leaf) is int and -(2**63) <= leaf < 2**63):
        return Form.PYTHON
    return None


def is_dynamic(leaf: Any) -> bool:
    return form_of(leaf) is not None


@dataclass(eq=False, repr=False)
class History:
    """The sizes seen on each axis, by leaf and axis, in calls of one kind."""

    first: dict[tuple[int, int], int] = field(default_factory=dict)
    varied: set[tuple[int, int]] = field(default_factory=set)

    def is_steady(self, place: tuple[int, int], size: int) -> bool:
        if self.first.setdefault(place, size) != size:
            self.varied.add(place)
        return place not in self.varied


class Specialiser:
    """One tracing of a function. `history` is None if every axis is to stay symbolic."""

    def __init__(self, trace: Trace, declared: DeclaredShapes, history: History | None) -> None:
        self.trace, self.declared, self.history = trace, declared, history
        self.axes: dict[Value, tuple[int, int]] = {}
        self.named: dict[str, Value] = {}
        self.steady: set[Value] = set()
        self.parameters: list[Parameter] = []
        self.values: list[Value] = []

    def run(
        self,
        function: Callable[..., Any],
        leaves: Sequence[Any],
        structure: trees.Structure,
        names: Sequence[str],
    ) -> Traced:
        """Trace `function(*args, **kwargs)`, where the leaves and structure make that pair."""
        for k, (leaf, name) in enumerate(zip(leaves, names)):
            if (form := form_of(leaf)) is not None:
                self._declare(k, leaf, name, form)
        with tracing(self.trace), building([*self.axes, *self.values], alone=True) as graph:
            given = list(leaves)
            for parameter, value in zip(self.parameters, self.values):
                box = Box(value, order=order_of(np.asarray(leaves[parameter.leaf])))
                given[parameter.leaf] = Tracer(box, parameter.form)
            arguments: Any = structure.unflatten(given)
            args, kwargs = arguments
            returned, returns = trees.flatten(call_traced(function, args, kwargs))
            _refuse_changed_containers(arguments, given, structure, names)
            static = {k: x for k, x in enumerate(returned) if not is_array_like(x)}
            graph.results = [value_of(x) for k, x in enumerate(returned) if k not in static]
            last = [given[parameter.leaf].value for parameter in self.parameters]
            written = [k for k, value in enumerate(self.values) if last[k] is not value]
            graph.results += [last[k] for k in written]
        for parameter in self.parameters if self.trace.order_matters else ():
            parameter.order = order_of(leaves[parameter.leaf]) if parameter.shape else None
        return self._specialised(Traced(graph, [], self.parameters, [], written, returns, static))

    def _declare(self, position: int, leaf: Any, name: str, form: Form) -> None:
        array = np.asarray(leaf)
        shape: list[Size] = []
        for axis, (size, word) in enumerate(
            zip(array.shape, self.declared.axes(name, array.shape))
        ):
            if word is not None and (word.isdigit() or word in self.named):
                shape.append(size if word.isdigit() else self.named[word].expr)
                continue
            named = word is not None and word != "..."
            symbol = Value(INT64, name=word if named else f"{name}.{axis}")
            symbol.low = 0
            self.trace.examples[symbol] = size
            self.axes[symbol] = (len(self.parameters), axis)
            if word is not None and named:
                self.named[word] = symbol
            elif word is None and self.history and self.history.is_steady((position, axis), size):
                self.steady.add(symbol)
            shape.append(symbol.expr)
        value = Value(supported(array.dtype), shape, name)
        if form is not Form.ARRAY:
            self.trace.examples[value] = leaf
        self.values.append(value)
        self.parameters.append(Parameter(name, position, form, value.dtype, value.shape))

    def _fixed_sizes(self) -> dict[Value, Size]:
        """What each symbol that does not survive becomes."""
        trace = self.trace
        loose = [s.expr for s in self.axes if s not in self.steady or s in trace.loop_lengths]
        loose += [x.expr for x in self.values if x in trace.loop_lengths and x.dtype == INT64]
        kept = set(values_in(map(trace.resolve, loose)))
        fixed: dict[Value, Size] = {
            s: trace.examples[s] for s in self.axes if s not in kept and s not in trace.equal
        }
        return fixed | {s: sizes.substitute(n, fixed) for s, n in trace.equal.items()}

    def _specialised(self, traced: Traced) -> Traced:
        self.trace.loop_lengths.update(_walked_axes(traced.graph, self.trace.loop_lengths))
        fixed, copy = self._fixed_sizes(), Rewriter()
        axes = [symbol for symbol in self.axes if symbol not in fixed]
        scalars = [x for x in self.values if not x.shape]
        inputs = dict(zip(axes + scalars, copy.fresh(axes + scalars)))
        with building(alone=True) as graph:
            copy.replaced |= {s: ops.size_value(copy.size(n)) for s, n in fixed.items()}
            arrays = [x for x in self.values if x.shape]
            inputs |= zip(arrays, copy.fresh(arrays))
            copy.replaced |= {x: ops.constant(v, x.dtype) for x, v in self.trace.pinned.items()}
            graph.inputs = [inputs[x] for x in axes + self.values]
            copy.run(traced.graph.nodes)
            graph.results = [copy(x) for x in traced.graph.results]
        for parameter, x in zip(self.parameters, self.values):
            parameter.shape = inputs[x].shape
            parameter.equals = copy.size(x.expr) if x in fixed else None
            parameter.pinned = self.trace.pinned.get(x)
        for guard in self.trace.guards:
            if isinstance(size := copy.size(guard.size), Expr):
                traced.guards.append(guard._replace(size=size))
        traced.graph, traced.axes = prune(graph), [self.axes[symbol] for symbol in axes]
        return traced


def _walked_axes(graph: Block, lengths: set[Value]) -> list[Value]:
    """The sizes that a loop's index is checked against. They change along with its length."""
    counters: set[Value] = set()
    found = []
    for node in graph.walk():
        if node.op is ops.LOOP:
            if node.params["exits"] or not lengths.isdisjoint(values_in([node.params["count"]])):
                inputs = node.blocks[0].inputs  # A `while` counts in a carry of its own.
                counters.update(inputs if node.params["exits"] else inputs[:1])
        elif node.op in (ops.REQUIRE, ops.CHECK) and len(node.inputs) == 3:
            numbers = [ops.as_size(x) for x in node.inputs[1:] if (x.dtype, x.shape) == (INT64, ())]
            if len(numbers) == 2 and not counters.isdisjoint(values_in(numbers)):
                found += values_in(numbers)
    return found


def is_array_like(x: Any) -> bool:
    """Whether a leaf of a result comes from the graph. Any other is the same in every call."""
    if type(x) is int:  # One that is too large for 64 bits is returned as it is.
        return form_of(x) is not None
    ours = isinstance(x, Tracer) or hasattr(type(x), "__traced__")
    return ours or form_of(x) is not None or is_python_number(x) or is_tensor(x)


def _refuse_changed_containers(
    arguments: Any, given: list[Any], structure: trees.Structure, names: Sequence[str]
) -> None:
    leaves, now = trees.flatten(arguments)
    changed = [name for name, a, b in zip(names, given, leaves) if a is not b]
    if now != structure or changed:
        what = changed[0] if now == structure else "a list or dict among the arguments"
        raise TraceError(
            located(
                f"the function changed {what}, which its caller would not see. "
                "Return the new value, or write into the array with [...] = ."
            )
        )
