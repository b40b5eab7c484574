"""The back end behind `torch.compile(model, backend="treadle")`.

Dynamo's graph is traced once more, to ATen operators above autograd, and is differentiated by
Treadle. Only a graph that needs PyTorch's own machinery goes through AOTAutograd instead.
"""

from __future__ import annotations

import collections
import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._guards import detect_fake_mode
from torch._ops import HigherOrderOperator
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils.stateless import _reparametrize_module

from treadle.errors import Source, located
from treadle.lazy import lazy
from treadle.runtime.collector import rare_collections
from treadle.runtime.program import Options
from treadle.torch._lowering import lowered
from treadle.torch._metadata import (
    SYMBOLIC,
    first,
    inputs_of,
    is_autocasting,
    name_of,
    shares_memory,
    source_of,
    tensors_in,
)
from treadle.torch._partition import partition
from treadle.torch._passes import faking, own_copy
from treadle.torch._recurrent_shapes import capturing
from treadle.torch._report import announce, report_on
from treadle.torch._running import Plan, Settings
from treadle.torch._weights import (
    check_devices,
    for_each_instance,
    frozen_copy,
    home_of,
    with_constants,
)

_DEFAULTS: dict[str, Any] = {
    "freeze": False,
    "fallback": True,
    "min_block_size": 5,
    "torch_executed_ops": (),
    "backend": None,
    "optimize": True,
    "exact": False,
    "fast_math": False,
}
_AS_IN_EAGER = {
    "allow_rnn": True,
    "allow_unspec_int_on_nn_module": True,  # A counter must not cost a compile for each value.
    "skip_nnmodule_hook_guards": False,
}
_CONTROL_FLOW = ("scan", "associative_scan", "while_loop", "cond", "map_impl")
_MACHINERY = ("torch._C._functorch", "torch._functorch", "torch.autograd", "torch._dynamo")
_LONG_LOOP = 20
_mentioned: set[Source | None] = set()  # The unrolled loops that the user has been told of.
_SET_GRAD = torch._C._set_grad_enabled


@rare_collections()
def treadle(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Compile a graph from Dynamo. `mode` is accepted and has no effect."""
    if unknown := sorted(set(options or {}) - set(_DEFAULTS)):
        raise ValueError(f"unknown options {unknown}; Treadle's are {list(_DEFAULTS)}")
    chosen = _DEFAULTS | dict(options or {})
    _mention_unrolled_loop(module)
    _detach_for_data(module)
    nodes = inputs_of(module.graph)
    # Under Inductor's `freezing` setting, Dynamo leaves the weights in the module, not in inputs.
    held = {**dict(module.named_parameters()), **dict(module.named_buffers())}
    check_devices({node.name: x for node, x in zip(nodes, inputs)} | held)
    examples = [*inputs, *held.values()]
    weights = [k for k in range(len(examples)) if k >= len(nodes) or _is_weight(nodes[k])]
    parameters = [k for k in weights if isinstance(examples[k], torch.nn.Parameter)]
    if _needs_autograd_machinery(module):
        freezing = [k for k in parameters if chosen["freeze"] and k < len(nodes)]
        return _through_aot_autograd(module, inputs, freezing, chosen)
    recorder = _Recorder(module)
    graph = lowered(recorder.record(inputs, held), chosen["torch_executed_ops"], recorder.trains)
    announce(report_on(graph, partition(graph, chosen["min_block_size"], True)), chosen["fallback"])
    nodes = inputs_of(graph)
    for k in weights:
        nodes[k].meta["resident"] = True

    def frozen(values: dict[int, torch.Tensor]) -> Callable[..., Any]:
        constant, live = with_constants(graph, values)
        plan = _plan(constant, chosen)
        return lambda *given: plan(*[given[k] for k in live])

    call = for_each_instance(parameters, frozen) if chosen["freeze"] else _plan(graph, chosen)
    homes = [home_of(module, name) for name in held]
    during, after = recorder.trains, recorder.grad_enabled

    def run(*given: Any) -> Any:
        before = torch.is_grad_enabled()
        _SET_GRAD(during)
        try:
            results = call(*given, *[table[key] for table, key in homes])
        finally:
            _SET_GRAD(before)
        _SET_GRAD(after)  # The graph may end inside a `no_grad` block that it opened.
        return results

    return run


def _mention_unrolled_loop(module: fx.GraphModule) -> None:
    """A stack of layers repeats its lines too, but in other modules."""

    def site(node: fx.Node) -> Any:
        within = tuple(path for path, _ in node.meta.get("nn_module_stack", {}).values())
        return node.target, node.stack_trace, within

    nodes = [x for x in module.graph.nodes if x.op.startswith("call") and x.stack_trace]
    nodes = [x for x in nodes if x.target is not operator.getitem]
    counts = collections.Counter(map(site, nodes))
    node = max(nodes, key=lambda x: counts[site(x)], default=None)
    if node is None or counts[site(node)] < _LONG_LOOP or source_of(node) in _mentioned:
        return
    _mentioned.add(source := source_of(node))
    problem = f"torch.compile has unrolled a loop {counts[site(node)]} times"
    advice = "td.jit would keep it a loop, and compile it once for every length"
    warnings.warn(located(f"{problem}. {advice}", source), stacklevel=2)


class Dynamo:
    """A module under `torch.compile`, which runs its Python around the graphs on every call."""

    def __init__(self, module: Any, options: Mapping[str, Any]) -> None:
        self.count, self.announced = 0, False
        self._module, self._options = module, options

    @lazy
    def _compiled(self) -> Callable[..., Any]:
        def backend(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
            self.count += 1
            return treadle(graph, inputs, options=self._options)

        backend.__name__ = "treadle"
        return torch.compile(self._module, backend=backend)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with torch._dynamo.config.patch(_AS_IN_EAGER):
            return self._compiled(*args, **kwargs)


def _detach_for_data(module: fx.GraphModule) -> None:
    """`x.data` is no operator, so tracing would lose its tie to `x`."""
    for inner in [m for m in module.modules() if isinstance(m, fx.GraphModule)]:
        found = [n for n in inner.graph.nodes if name_of(n.target) == "_get_data_attr"]
        for node in found:
            node.op, node.target = "call_method", "detach"
        if found:
            inner.recompile()


def _plan(graph: fx.Graph, chosen: dict[str, Any]) -> Plan:
    options = Options(chosen["backend"], chosen["optimize"], chosen["exact"], chosen["fast_math"])
    return Plan(graph, Settings(options, chosen["min_block_size"], keep_sharing=True))


def _examples(node: fx.Node) -> list[torch.Tensor]:
    return tensors_in(node.meta.get("example_value"))


def _is_weight(node: fx.Node) -> bool:
    """Whether an input is a module's parameter or buffer."""
    source = getattr(node.meta.get("grapharg"), "source", None)
    path = getattr(source, "name", "")
    tables = ("._parameters[", "._buffers[", "._flat_weights[")
    return bool(_examples(node)) and any(table in path for table in tables)


class _Recorder(fx.Interpreter):
    """Runs Dynamo's graph for tracing, and marks the operators that have gradients turned off."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        made = [node for node in module.graph.nodes if node.op.startswith("call_")]
        self.trains = any(x.requires_grad for node in made for x in _examples(node))
        self.grad_enabled = torch.is_grad_enabled()

    def record(self, inputs: Sequence[Any], held: dict[str, Any]) -> fx.Graph:
        """The ATen graph, whose inputs are Dynamo's and then the module's own tensors."""

        def apply(*given: Any) -> Any:
            own = dict(zip(held, given[len(inputs) :]))
            with _reparametrize_module(self.module, own, tie_weights=True):
                return self.run(*given[: len(inputs)])

        mode: Any = detect_fake_mode(inputs)
        fakes = [mode.from_tensor(x) if isinstance(x, torch.Tensor) else x for x in inputs]
        fakes += [mode.from_tensor(x, static_shapes=True) for x in held.values()]
        with faking(fakes), capturing(), fx.traceback.preserve_node_meta():
            fakes = [x.detach() if isinstance(x, torch.Tensor) else x for x in fakes]
            return own_copy(make_fx(apply, tracing_mode="symbolic", pre_dispatch=True)(*fakes))

    def run_node(self, n: fx.Node) -> Any:
        if n.target is _SET_GRAD:
            self.grad_enabled = bool(n.args[0])
        if n.target in (_SET_GRAD, _enter_autocast, _exit_autocast):
            return None
        known = n.meta.get("example_value")
        if n.target == "item" and isinstance(known, SYMBOLIC) and known.node.hint is not None:
            # Dynamo guards on this scalar input where it must, so its symbol is kept.
            self.env[first(n)].item_memo = known
        if self.trains and not self.grad_enabled:
            n.meta["custom"] = {**n.meta.get("custom", {}), "no_grad": True}
        return super().run_node(n)


def _needs_autograd_machinery(module: fx.GraphModule) -> bool:
    """Whether there is autocast, a custom gradient, a tensor subclass, `torch.func` or the like."""
    graphs = [inner.graph for inner in module.modules() if isinstance(inner, fx.GraphModule)]
    for node in (node for graph in graphs for node in graph.nodes):
        target: Any = node.target
        if isinstance(target, HigherOrderOperator) and name_of(target) not in _CONTROL_FLOW:
            return True
        if target is _enter_autocast and (len(node.args) < 3 or node.args[2]):
            return True
        if target in ("requires_grad_", "register_hook", "backward"):
            return True
        if (getattr(target, "__module__", None) or "").startswith(_MACHINERY):
            return True
    given = [x for node in inputs_of(module.graph) for x in _examples(node)]
    if is_autocasting() or any(hasattr(x, "__tensor_flatten__") for x in given):
        return True
    written = [x for x in given if not x.is_inference() and x._version]
    return any(shares_memory(x, [y for y in given if y is not x]) for x in written)


def _through_aot_autograd(
    module: fx.GraphModule, inputs: Sequence[Any], frozen: list[int], chosen: dict[str, Any]
) -> Callable[..., Any]:
    """Let PyTorch derive the backward graph, and import both."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch._aot_autograd.utils import make_boxed_func
    from torch.nn.attention import SDPBackend, sdpa_kernel

    def import_graph(graph: fx.GraphModule, _: Any) -> Any:
        plan = _plan(lowered(own_copy(graph), chosen["torch_executed_ops"], trains=False), chosen)
        announce(plan.report, chosen["fallback"])
        return make_boxed_func(torch.no_grad()(plan.__call__))

    with sdpa_kernel(SDPBackend.MATH):  # The other kernels' gradients are single, opaque operators.
        # `x.data = y` has to stay in the graph, where PyTorch runs it.
        rebinds = any(name_of(node.target) == "set_" for node in module.graph.nodes)
        derive = aot_autograd(fw_compiler=import_graph, keep_inference_input_mutations=rebinds)
        compiled: Callable[..., Any] = derive(module, inputs)

    def with_copies(values: dict[int, torch.Tensor]) -> Callable[..., Any]:
        copies = {
            k: frozen_copy(x).detach().requires_grad_(x.requires_grad) for k, x in values.items()
        }
        return lambda *given: compiled(*(copies.get(k, x) for k, x in enumerate(given)))

    return for_each_instance(frozen, with_copies)
