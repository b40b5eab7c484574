"""`treadle.torch.compile` and `dry_run`, and the compiled module that the first returns."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from treadle.errors import ShapeError, TraceError, UnsupportedError, located
from treadle.runtime import foreign
from treadle.runtime.compiled import Compiled
from treadle.runtime.program import BACKENDS, Options
from treadle.torch._conditions import Conditions
from treadle.torch._export import exported, graph_of
from treadle.torch._lowering import lowered
from treadle.torch._metadata import SYMBOLIC, dtype_of, example, inputs_of, name_of, tensors_in
from treadle.torch._partition import partition
from treadle.torch._report import Report, announce, report_on
from treadle.torch._running import Plan, Settings
from treadle.torch._weights import require_cpu, with_constants
from treadle.tracing.operands import describe, lift
from treadle.tracing.trace import is_tracing


def compile(
    module: Any,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    fallback: bool = False,
    min_block_size: int = 5,
    torch_executed_ops: Iterable[Any] = (),
    backend: str = "cpu",
    optimize: bool = True,
    exact: bool = False,
    fast_math: bool = False,
) -> CompiledModule:
    """Compile a module, a function or an `ExportedProgram`, with its weights as they are now.

    `args`, `kwargs` and `dynamic_shapes` are as for `torch.export.export`. An operator that cannot
    be imported is an `UnsupportedError`, or with `fallback` runs in PyTorch, as do those in
    `torch_executed_ops` and any run of fewer than `min_block_size` operators between them.
    `backend`, `optimize`, `exact` and `fast_math` are as for `td.jit`.
    """
    if backend not in BACKENDS:
        raise ValueError(located(f"backend must be one of {BACKENDS}, not {backend!r}"))
    program = exported(module, args, kwargs, dynamic_shapes)
    graph, weights = graph_of(program)
    require_cpu({inputs_of(graph)[k].name: x for k, x in weights.items()})
    lowered(graph, torch_executed_ops, _trains(program))
    announce(report_on(graph, partition(graph, min_block_size, False)), fallback)
    graph, live = with_constants(graph, weights)
    buffers = {at: weights[k] for at, k in enumerate(live) if k in weights}
    arguments = [node for node, k in zip(inputs_of(graph), live) if k not in weights]
    options = Options(backend, optimize, exact, fast_math)
    settings = Settings(options, min_block_size, keep_sharing=False)
    plan = Plan(graph, settings, Conditions(program, arguments))
    return CompiledModule(module, program, plan, buffers, options)


def dry_run(
    module: Any,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    min_block_size: int = 5,
    torch_executed_ops: Iterable[Any] = (),
    fallback: bool = False,
    backend: str = "cpu",
    optimize: bool = True,
    exact: bool = False,
    fast_math: bool = False,
) -> Report:
    """The report of `compile` with these arguments. Nothing is compiled, and nothing refused."""
    program = exported(module, args, kwargs, dynamic_shapes)
    graph = lowered(graph_of(program)[0], torch_executed_ops, _trains(program))
    return report_on(graph, partition(graph, min_block_size, False))


def _trains(program: ExportedProgram) -> bool:
    return any(x.requires_grad for x in tensors_in(program.example_inputs))


class CompiledModule(Compiled):
    """An exported module as a compiled function: it nests in others, and `td.save` takes it."""

    def __init__(
        self,
        module: Any,
        program: ExportedProgram,
        plan: Plan,
        buffers: dict[int, torch.Tensor],
        options: Options,
    ) -> None:
        self.report: Report = plan.report
        self._plan, self._buffers = plan, buffers
        self._takes, self._returns = program.call_spec
        count = self._takes.num_leaves + len(buffers)
        self._nodes = [node for k, node in enumerate(plan.inputs[:count]) if k not in buffers]

        def forward(*args: Any, **kwargs: Any) -> Any:
            return self._traced(args, kwargs)

        vars(forward)["__signature__"] = _signature(module, program)
        forward.__name__ = forward.__qualname__ = name_of(getattr(module, "__name__", type(module)))
        super().__init__(forward, options)

    @property
    def compile_count(self) -> int:
        return sum(s.compiled.compile_count + s.traced.compile_count for s in self._plan.native)

    def clear_cache(self) -> None:
        """Forget every program. The weights stay as they were captured."""
        for step in self._plan.native:
            step.compiled.clear_cache()
            step.traced.clear_cache()

    def _leaves(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """A call's arguments in the order of the graph's inputs."""
        positional, named = self._takes.children()
        try:
            given = self._signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(located(f"{self._name}(): {error}")) from None
        pairs = zip([*positional.children(), *named.children()], given.items())
        leaves = []
        for structure, (name, x) in pairs:
            try:
                leaves += structure.flatten_up_to(x)
            except ValueError as error:
                raise TraceError(located(f"{name} differs from the example: {error}")) from None
        return leaves

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        leaves = self._leaves(args, kwargs)
        as_numpy = any(isinstance(x, np.ndarray) for x in leaves) and not any(
            map(foreign.is_tensor, leaves)
        )
        given = [_checked(node, x) for node, x in zip(self._nodes, leaves)]
        for position, buffer in self._buffers.items():
            given.insert(position, buffer.detach())
        results = self._plan(*given)
        if as_numpy:
            results = [foreign.as_numpy(x)[()] if foreign.is_tensor(x) else x for x in results]  # type: ignore[index]
        return self._returns.unflatten(results)

    def _traced(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The module on tracers, inside another function or for saving."""
        plan = self._plan
        obstacles = {
            f"runs {', '.join(self.report.in_torch)} in PyTorch": self.report.in_torch,
            "has PyTorch draw random numbers; call eval() on it first": plan.draws,
            "writes to its own buffers; call eval() on it, or pass them in": self._buffers,
        }
        for obstacle in (text for text, present in obstacles.items() if present):
            message = f"this module cannot be saved or be part of another function: it {obstacle}"
            raise UnsupportedError(located(message))
        values = dict(zip(self._nodes, map(_checked, self._nodes, self._leaves(args, kwargs))))
        for step in plan.native:
            values.update(zip(step.part.outputs, step.trace(values)))
        results = fx.node.map_arg(plan.results, values.__getitem__)
        return _plain(self._returns, iter(results))

    def explain(self, *args: Any, **kwargs: Any) -> Any:
        """A report on the native function, if the module is exactly one."""
        if len(self._plan.steps) != 1 or not self._plan.native or self._plan.draws:
            raise UnsupportedError(located(f"explain needs one native call, not {self.report}"))
        given = list(map(_checked, self._nodes, self._leaves(args, kwargs)))
        for position, buffer in self._buffers.items():
            given.insert(position, buffer)
        return self._plan.native[0].explain(dict(zip(self._plan.inputs, given)))

    def __reduce__(self) -> Any:
        raise TypeError(located("a compiled module cannot be pickled; use td.save and td.load"))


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
        require_cpu({node.name: x})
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
    if hasattr(x, "__dlpack__") or (type(x) is not type(like) and type(x) in (bool, int, float)):
        return False
    return bool(x == like or (x != x and like != like))


def _as_tensor(node: fx.Node, x: Any) -> Any:
    array = np.asarray(x) if isinstance(x, np.generic) else foreign.as_numpy(x)
    if array is None:
        raise TraceError(located(f"{node.name} must be a tensor, not {type(x).__name__}"))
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
