"""One export of a module: the calls and the state that it is good for, and how to run it."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from treadle.errors import ShapeError, TraceError, UnsupportedError, located
from treadle.runtime.program import Options
from treadle.torch._conditions import Conditions
from treadle.torch._export import Export, graph_of
from treadle.torch._lowering import lowered
from treadle.torch._metadata import SYMBOLIC, aten, dtype_of, example, inputs_of, written_in
from treadle.torch._partition import partition
from treadle.torch._passes import copy_of
from treadle.torch._places import Place
from treadle.torch._report import announce, report_on
from treadle.torch._running import Plan, Settings
from treadle.torch._weights import check_devices, frozen_copy, with_constants
from treadle.torch._writes import holder_of
from treadle.tracing import foreign
from treadle.tracing.operands import describe, lift
from treadle.tracing.trace import is_tracing


@dataclass(frozen=True)
class Choices:
    """The options of `treadle.torch.compile`."""

    options: Options
    freeze: bool
    fallback: bool
    min_block_size: int
    torch_executed_ops: Iterable[Any]

    def for_backend(self) -> dict[str, Any]:
        """Dynamo's graphs may hold operators that the export, which passed, did not."""
        chosen = vars(self.options) | vars(self) | {"fallback": True}
        return {name: x for name, x in chosen.items() if name != "options"}


class Version:
    """`read()` gives what a call needs from the module, or else the name of what has changed.

    `copies` holds the frozen weights by their paths, for all versions of a module.
    """

    def __init__(
        self, module: Any, export: Export, choices: Choices, copies: dict[Any, torch.Tensor]
    ) -> None:
        program, observer = export.program, export.observer
        self.choices, self.obstacle = choices, export.obstacle
        self.own_gradients, self.repeats_effects = observer.own_gradients, export.repeats_effects
        self.made_from: tuple[Any, Any, Any]  # The examples and their dynamic shapes.
        self.special: list[Version] = []  # Exports for calls with sizes of 0 or 1.
        self.small: Any = ()  # For one of those: the axes that it holds fixed.
        self.signature = _signature(module, program)
        self.takes, self._returns = program.call_spec
        self._graph, weights = graph_of(program)
        inputs = inputs_of(self._graph)
        check_devices({inputs[k].name: x for k, x in weights.items()})
        self.nodes = [node for k, node in enumerate(inputs) if k not in weights]
        self.conditions = Conditions(program, self.nodes, observer.questions)
        # The questions that may turn out to make no difference.
        self.in_doubt = [text for text in observer.questions if text in self.conditions.answers]
        self.asked, self.outline = set(observer.questions), self.in_doubt and export.outline()
        self._lowered = {False: lowered(copy_of(self._graph), choices.torch_executed_ops, False)}
        graph, homes = self._lowered[False], export.homes()
        self.report = report_on(graph, partition(graph, choices.min_block_size, False))
        self._plans: dict[bool, Plan] = {}

        self._assignments = export.assignments
        self._returns_more = any(x.computed for x in self._assignments)
        targets = {(x.write.place, x.write.key) for x in self._assignments}
        assigned = [x for x in export.places.found if (x.parent, x.key) in targets]
        changing, written = _within(assigned, export.places.found), written_in(graph.nodes)
        self._state = [x.name for x in assigned]
        self._state += ["its own buffers" for k in weights if inputs_of(graph)[k] in written][:1]
        self.repeatable = not (written or self.report.random_draws)

        # Each weight is a constant, is fetched from its place, or is a tensor that has no place.
        self._constants: dict[int, Any] = {}
        self._strays: dict[int, torch.Tensor] = {}
        fetched: dict[int, Place] = {}
        frozen: list[Place] = []
        for k, node in enumerate(inputs_of(graph)[: len(weights)]):
            home, x = homes.get(k), weights[k]
            is_literal = all(user.target is aten.lift_fresh_copy.default for user in node.users)
            if node in written or home in changing or not (choices.freeze or is_literal):
                self._strays.update({} if home else {k: x})
                fetched.update({k: home} if home else {})
            elif home is None:
                self._constants[k] = frozen_copy(x) if node.users else None
            elif not choices.freeze:  # Nothing computes with it, but Python may read its shape.
                fetched[k] = home
            else:
                key = home.path, x.dtype, x.shape, x.stride()
                if node.users and key not in copies:
                    copies[key] = frozen_copy(x)
                self._constants[k] = copies.get(key)
                frozen.append(home)
        self._fetched = list(fetched)
        self._resident = [k for k, home in fetched.items() if home not in changing]
        self._live = sorted([*fetched, *self._strays])
        holders = [holder_of(x.write.place) for x in self._assignments]
        probes = [torch.get_default_dtype, *observer.probes]
        probes += [torch.is_grad_enabled] * observer.reads_grad_mode
        self.read = export.places.reader([*fetched.values(), *holders], frozen, probes)
        self.saw_gradients = torch.is_grad_enabled() or isinstance(module, ExportedProgram)

    @property
    def compile_count(self) -> int:
        steps = [step for plan in self._plans.values() for step in plan.native]
        own = sum(step.compiled.compile_count + step.traced.compile_count for step in steps)
        return own + sum(version.compile_count for version in self.special)

    def checked(self, leaves: Sequence[Any]) -> list[Any]:
        return list(map(_checked, self.nodes, leaves))

    def weights(self, found: list[Any]) -> list[Any]:
        """The graph's live weights, given what `read` found."""
        if not self._strays:
            return found[: len(self._fetched)]
        return list(map((dict(zip(self._fetched, found)) | self._strays).__getitem__, self._live))

    def plan(self, trains: bool) -> Plan:
        """A few operators are imported in a slower form if a gradient is to go through them."""
        if trains not in self._plans:
            plan = self._plan(trains, self._constants, inlined=False)
            if plan.report.unsupported != self.report.unsupported:
                announce(plan.report, fallback=True)
            self._plans[trains] = plan
        return self._plans[trains]

    def _plan(self, trains: bool, constants: dict[int, Any], inlined: bool) -> Plan:
        choices = self.choices
        if trains not in self._lowered:
            self._lowered[trains] = lowered(
                copy_of(self._graph), choices.torch_executed_ops, trains
            )
        for k, node in enumerate(inputs_of(self._lowered[trains])):
            node.meta["resident"] = k in self._resident
        graph, live = with_constants(self._lowered[trains], constants)
        arguments = inputs_of(graph)[len(live) - len(self.nodes) : len(live)]
        settings = Settings(choices.options, choices.min_block_size, keep_sharing=not inlined)
        return Plan(graph, settings, self.conditions.on(arguments, with_answers=inlined))

    def call(self, found: list[Any], given: list[Any], trains: bool, as_numpy: bool) -> Any:
        """Run it on the weights and the arguments, and make its assignments."""
        results = self.plan(trains)(*given)
        structure = self._returns.child(0) if self._returns_more else self._returns
        results, assigned = results[: structure.num_leaves], iter(results[structure.num_leaves :])
        for assignment, holder in zip(self._assignments, found[len(self._fetched) :]):
            assignment.repeat(holder, assigned)
        return structure.unflatten(map(as_array, results) if as_numpy else results)

    def traced(self, weights: list[Any], leaves: list[Any], trains: bool, is_frozen: bool) -> Any:
        """The module on tracers. A frozen one may drop what it assigns and never reads."""
        plan = self._plan(trains, self._constants, inlined=True)
        state = self._state or [x.write.name for x in self._assignments if not is_frozen]
        obstacles = {
            self.obstacle: self.obstacle,
            f"runs {', '.join(plan.report.in_torch)} in PyTorch": plan.report.in_torch,
            "has PyTorch draw random numbers; call eval() on it first": self.report.random_draws,
            f"writes to {', '.join(state)}; call eval() on it, or pass them in": state,
        }
        for obstacle in (text for text, present in obstacles.items() if present):
            message = f"this module cannot be saved or be part of another function: it {obstacle}"
            raise UnsupportedError(located(message))
        values: Any = dict(zip(plan.inputs, [*map(lift, weights), *self.checked(leaves)]))
        for step in plan.native:
            values.update(zip(step.part.outputs, step.trace(values)))
        results = fx.node.map_arg(plan.results, values.__getitem__)
        return _plain(
            self._returns.child(0) if self._returns_more else self._returns, iter(results)
        )


def _within(places: list[Place], everything: list[Place]) -> set[Place]:
    """These places, and all that is reached through them."""
    found = set(places)
    for place in everything if found else ():
        if place in found or place.parent in found:
            found |= {place, place.same_as or place}
    return found


def as_array(x: Any) -> Any:
    return foreign.on_host(x)[()] if foreign.is_tensor(x) else x  # type: ignore[index]


def _checked(node: fx.Node, x: Any) -> Any:
    """An argument as a tensor (or as a tracer), which must be of the kind that the example was."""
    like = example(node)
    if isinstance(like, SYMBOLIC):
        return x
    if not isinstance(like, torch.Tensor):
        if x is not like and not _is_same_constant(x, like):
            raise TraceError(located(f"{node.name} was exported as {like!r}, and cannot be {x!r}"))
        return like
    if is_tracing():
        x = lift(x)
        dtype, shape = dtype_of(like.dtype), describe(x.dims)
    else:
        x = x if isinstance(x, torch.Tensor) else _as_tensor(node, x)
        dtype, shape = like.dtype, tuple(x.shape)  # type: ignore[assignment]
        check_devices({node.name: x})
        if x.device != like.device:
            raise TraceError(located(f"{node.name} was exported on {like.device}, not {x.device}"))
    if x.dtype != dtype:
        raise TraceError(located(f"{node.name} was exported as {dtype}, but is {x.dtype}"))
    fixed = () if is_tracing() else zip(like.shape, x.shape)
    if x.ndim != like.ndim or any(isinstance(n, int) and n != m for n, m in fixed):
        wanted = ", ".join(str(n) if isinstance(n, int) else "any" for n in like.shape)
        message = f"{node.name} has shape {shape}, but was exported for ({wanted})"
        raise ShapeError(located(f"{message}. Use dynamic_shapes for axes that change."))
    return x


def _is_same_constant(x: Any, like: Any) -> bool:
    """`2` and `2.0` are equal, yet give an integer tensor different dtypes."""
    is_array = hasattr(x, "__dlpack__") and not isinstance(x, np.generic)
    if is_array or (type(x) is not type(like) and type(x) in (bool, int, float)):
        return False
    return bool(x == like or (x != x and like != like))


def _as_tensor(node: fx.Node, x: Any) -> Any:
    array = np.asarray(x) if isinstance(x, np.generic) else foreign.as_numpy(x)
    if array is None:
        raise TraceError(located(f"{node.name} must be a tensor, not {type(x).__name__}"))
    return tensor_from(array)


def tensor_from(array: Any) -> Any:
    fit = array.flags.writeable and array.flags.aligned and array.dtype.isnative
    if not fit or min(array.strides, default=0) < 0:  # PyTorch has no tensors of those kinds.
        array = np.array(array, array.dtype.newbyteorder("="))
    return foreign.as_tensor(array)


def _plain(structure: Any, leaves: Any) -> Any:
    """A result in containers that Treadle knows: a model's own output class becomes a dict."""
    if structure.is_leaf():
        return next(leaves)
    children = [_plain(child, leaves) for child in structure.children()]
    made = pytree.SUPPORTED_NODES[structure.type].unflatten_fn(children, structure.context)
    return dict(made) if isinstance(made, dict) else made


def _signature(module: Any, program: ExportedProgram) -> inspect.Signature:
    """The examples' parameters. One given by name may be passed by position if it comes next."""
    positional, named = program.call_spec.in_spec.children()
    count, kind = positional.num_children, inspect.Parameter
    recorded = getattr(program.module_call_graph[0].signature, "forward_arg_names", None) or []
    names = [*recorded[:count], *(f"arg{k}" for k in range(len(recorded), count)), *named.context]
    declared = []
    if not isinstance(module, ExportedProgram):
        declared = list(inspect.signature(getattr(module, "forward", module)).parameters)
    parameters, in_order = [], True
    for k, name in enumerate(names):
        in_order = k < count or (in_order and declared[k : k + 1] == [name])
        parameters.append(kind(name, kind.POSITIONAL_OR_KEYWORD if in_order else kind.KEYWORD_ONLY))
    return inspect.Signature(parameters)
