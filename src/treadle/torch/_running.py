"""Running a lowered graph: its native parts as compiled functions, and the rest in PyTorch."""

from __future__ import annotations

import contextlib
import inspect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import fx

from treadle.graph import ops
from treadle.runtime.autograd import call_recorded
from treadle.runtime.compiled import Compiled
from treadle.runtime.program import Options
from treadle.torch._conditions import Conditions
from treadle.torch._draws import with_draws
from treadle.torch._importer import Importer, as_array
from treadle.torch._metadata import (
    example,
    inputs_of,
    memory_order,
    results_of,
    root_of,
    tensors_in,
    written_in,
)
from treadle.torch._partition import Part, partition
from treadle.torch._report import Report, report_on
from treadle.torch._symbols import Symbols, expression, is_symbol
from treadle.tracing import foreign, tensors
from treadle.tracing.operands import lift
from treadle.tracing.tracer import python_int

Order = tuple[int, ...] | None


@dataclass(frozen=True)
class Settings:
    options: Options
    min_block_size: int
    keep_sharing: bool  # Whether results that are views of inputs, or of each other, stay so.


def _order_of(node: fx.Node) -> Order:
    """How to turn a tensor's axes so that it is dense in C order. None if there is no need."""
    like = example(node)
    order = memory_order(like) if isinstance(like, torch.Tensor) else None
    return None if order is None or list(order) == sorted(order) else order


def _inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(order.index(axis) for axis in range(len(order)))


class NativePart:
    """One native call. Tensors cross in the order of their memory, so that none is copied."""

    def __init__(self, part: Part, options: Options, conditions: Conditions | None = None) -> None:
        self.part, self.conditions = part, conditions
        checked = conditions.inputs if conditions else []
        needed = dict.fromkeys([*part.inputs, *checked])
        arrays = [x for x in needed if isinstance(example(x), torch.Tensor)]
        axes = {expression(n) for x in arrays for n in example(x).shape if is_symbol(n)}
        # A number that is the length of an axis is read from the axis, which ties the two together.
        passed = {*arrays, *checked}
        self.inputs = [x for x in needed if x in passed or expression(example(x)) not in axes]
        self.turned = [(k, order) for k, x in enumerate(self.inputs) if (order := _order_of(x))]
        self.result_orders = [_order_of(x) for x in part.outputs]
        self.finishers = [_finisher(*pair) for pair in zip(part.outputs, self.result_orders)]
        written = written_in(part.nodes)
        self.written = [k for k, x in enumerate(self.inputs) if x in written]
        self.as_arrays: Callable[[list[Any]], list[Any]] = _Viewer(
            [_is_resident(x) for x in self.inputs]
        )
        if any(x.is_cuda for x in tensors_in(example([*self.inputs, *part.outputs]))):
            self.as_arrays = list
            self.finishers = list(map(_on_its_device, part.outputs, self.finishers))

        def run(*arguments: Any) -> list[Any]:
            given = list(tensors.plain(arguments))
            for k, order in self.turned:
                given[k] = given[k].transpose(_inverse(order))
            pairs = zip(self.trace(dict(zip(self.inputs, given))), self.result_orders)
            return [x if order is None else x.transpose(order) for x, order in pairs]

        names = [x.name for x in self.inputs]
        kind = inspect.Parameter.POSITIONAL_ONLY
        signature = inspect.Signature([inspect.Parameter(name, kind) for name in names])
        vars(run)["__signature__"], run.__qualname__ = signature, "a PyTorch graph"
        shapes = {x.name: _pattern(x) for x in arrays}
        self.compiled = Compiled(run, options, shapes)
        # Autograd compiles two programs of its own from the graph, so this one needs only tracing.
        self.traced = Compiled(run, Options("reference", optimize=False), shapes)

    def trace(self, given: dict[fx.Node, Any]) -> list[Any]:
        """The part's outputs, from tracers for its inputs."""
        symbols = Symbols()
        for node, x in given.items():
            if isinstance(example(node), torch.Tensor):
                symbols.bind(example(node).shape, lift(x).dims)
        if self.conditions is not None:
            self.conditions.check(given)
        importer, values = Importer(symbols), {}
        for node in self.part.inputs:
            if node in given:
                values[node] = importer.fitted(given[node], example(node), view=True)
            else:
                values[node] = python_int(symbols.size(example(node)) or 0)
        importer.run(self.part.nodes, values)
        return [_returned(values[x]) for x in self.part.outputs]

    def __call__(self, values: dict[fx.Node, Any]) -> None:
        try:
            self._run(values)
        except np.linalg.LinAlgError as error:
            foreign.make_torchs(error)
            raise

    def _run(self, values: dict[fx.Node, Any]) -> None:
        given = self._arguments(values)
        if foreign.needs_gradient(given):
            program, arrays = self.traced._program_for(*given)
            results = call_recorded(program, self.compiled._options, given, arrays)
        else:
            results = map(foreign.as_tensor, self.compiled(*self.as_arrays(given)))
            if self.written:
                foreign.note_writes([given[k] for k in self.written])
        for node, finish, x in zip(self.part.outputs, self.finishers, results):
            values[node] = finish(x)

    def explain(self, values: dict[fx.Node, Any]) -> Any:
        return self.compiled.explain(*self._arguments(values))

    def _arguments(self, values: dict[fx.Node, Any]) -> list[Any]:
        given = [values[x] for x in self.inputs]
        for k, order in self.turned:
            given[k] = given[k].permute(order)
        return given


def _returned(x: Any) -> Any:
    """A result. A bool would be static in a compiled function's result, so it becomes an array."""
    return as_array(ops.constant(x)) if isinstance(x, bool) else x


def _finisher(node: fx.Node, order: Order) -> Callable[[torch.Tensor], Any]:
    if not isinstance(example(node), torch.Tensor):
        return torch.Tensor.item
    if 0 in map(expression, example(node).shape):  # Made to be an `out=`, which must be resizable.
        return lambda x: (x if order is None else x.permute(_inverse(order))).clone()
    if order is None:
        return lambda x: x
    back = _inverse(order)
    return lambda x: x.permute(back)


def _on_its_device(node: fx.Node, finish: Callable[[Any], Any]) -> Callable[[torch.Tensor], Any]:
    """A part runs on a GPU if any of its inputs is there, wherever each result belongs."""
    like = example(node)
    return (lambda x: finish(x.to(like.device))) if isinstance(like, torch.Tensor) else finish


def _pattern(node: fx.Node) -> str:
    """An input's entry in `shapes=`: what PyTorch holds fixed is fixed, and the rest is named."""
    shape = example(node).shape
    terms = [(axis, expression(shape[axis])) for axis in _order_of(node) or range(len(shape))]
    return " ".join(
        str(n) if isinstance(n, int) or is_symbol(n) else f"{node.name}_{axis}" for axis, n in terms
    )


def _is_resident(node: fx.Node) -> bool:
    """Whether this input is a weight whose shape and strides are the same in every call."""
    return bool(node.meta.get("resident")) and all(isinstance(n, int) for n in example(node).shape)


def _as_argument(x: Any) -> Any:
    return foreign.as_numpy(x) if isinstance(x, torch.Tensor) else x


class _Viewer:
    """Gives tensors as arrays, and reuses those of the weights for as long as none of them moves.

    Such an array is made from the address alone, so that it does not keep a deleted model alive.
    """

    def __init__(self, resident: list[bool]) -> None:
        self.resident = resident
        self.last: tuple[list[int] | None, list[Any], list[int]] = None, [], []

    def __call__(self, given: list[Any]) -> list[Any]:
        addresses = [*map(torch.Tensor.data_ptr, itertools.compress(given, self.resident))]
        before, kept, others = self.last
        if addresses != before:
            kept = [
                foreign.by_address(x, _as_argument(x)) if stays else None
                for x, stays in zip(given, self.resident)
            ]
            others = [k for k, array in enumerate(kept) if array is None]
            self.last = addresses, kept, others
        arrays = kept.copy()
        for k in others:
            arrays[k] = _as_argument(given[k])
        return arrays


class TorchPart:
    """Nodes that run in PyTorch, one by one."""

    def __init__(self, part: Part) -> None:
        self.nodes = part.nodes

    def __call__(self, values: dict[fx.Node, Any]) -> None:
        for node in self.nodes:
            if node.op != "call_function":
                values[node] = node.meta["module" if "module" in node.meta else "constant"]
                continue
            target: Any = node.target
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            with torch.no_grad() if node.meta.get("no_grad") else contextlib.nullcontext():
                values[node] = target(*args, **kwargs)


class Plan:
    """A lowered graph as a function from its inputs to its results."""

    def __init__(
        self, graph: fx.Graph, settings: Settings, conditions: Conditions | None = None
    ) -> None:
        self.graph, self.inputs, self.results = graph, inputs_of(graph), results_of(graph)
        self.draws = any("draw" in node.meta for node in self.inputs)
        parts = partition(graph, settings.min_block_size, settings.keep_sharing)
        self.report: Report = report_on(graph, parts)
        # The first step guards the conditions, and only a native one can.
        if conditions and conditions.inputs and not (parts and parts[0].native):
            parts.insert(0, Part(True, []))
        self.steps: list[NativePart | TorchPart] = [
            NativePart(part, settings.options, conditions if k == 0 else None)
            if part.native
            else TorchPart(part)
            for k, part in enumerate(parts)
        ]
        made = {x for part in parts if part.native for x in part.outputs}
        # What is returned as a copy: the graph's constants, and perhaps what shows its inputs.
        owners = ("get_attr",) if settings.keep_sharing else ("get_attr", "placeholder")
        tensors = [x for x in self.results if isinstance(example(x), torch.Tensor)]
        self.copied = {x for x in tensors if x not in made and root_of(x).op in owners}
        self.native = [step for step in self.steps if isinstance(step, NativePart)]

    def __call__(self, *given: Any) -> Any:
        foreign.refuse_recording(given)
        values = dict(zip(self.inputs, with_draws(self.graph, given) if self.draws else given))
        for step in self.steps:
            step(values)
        for x in self.copied:
            values[x] = values[x].clone()
        return [values[x] if isinstance(x, fx.Node) else x for x in self.results]
