"""The back end behind `torch.compile(model, backend="treadle")`.

Dynamo's graph is traced once more, to ATen operators above autograd, and is differentiated by
Treadle. Only a graph that needs PyTorch's own machinery goes through AOTAutograd instead.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._guards import detect_fake_mode
from torch._ops import HigherOrderOperator
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast
from torch.fx.experimental.proxy_tensor import make_fx

from treadle.runtime.program import Options
from treadle.torch._lowering import lowered
from treadle.torch._metadata import SYMBOLIC, first, inputs_of, shares_memory, tensors_in
from treadle.torch._passes import faking, own_copy
from treadle.torch._recurrent_shapes import capturing
from treadle.torch._report import announce
from treadle.torch._running import Plan, Settings
from treadle.torch._weights import frozen_copy, hold_constants, require_cpu

_DEFAULTS: dict[str, Any] = {
    "freeze": False,
    "fallback": True,
    "min_block_size": 5,
    "torch_executed_ops": (),
    "backend": "cpu",
    "optimize": True,
    "exact": False,
}
_CONTROL_FLOW = ("scan", "associative_scan", "while_loop", "cond", "map_impl")
_MACHINERY = ("torch._C._functorch", "torch._functorch", "torch.autograd", "torch._dynamo")
_SET_GRAD = torch._C._set_grad_enabled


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
    nodes = inputs_of(module.graph)
    require_cpu({node.name: x for node, x in zip(nodes, inputs)})
    weights = [k for k, (node, x) in enumerate(zip(nodes, inputs)) if _is_weight(node, x)]
    frozen = {k: inputs[k] for k in weights} if chosen["freeze"] else {}
    if _needs_autograd_machinery(module):
        return _through_aot_autograd(module, inputs, frozen, chosen)
    trains = any(
        x.requires_grad for node in module.graph.nodes if node not in nodes for x in _examples(node)
    )
    recorder = _Recorder(module, trains)
    mode_of_fakes: Any = detect_fake_mode(inputs)
    fakes = [mode_of_fakes.from_tensor(x) if isinstance(x, torch.Tensor) else x for x in inputs]
    with faking(fakes), capturing(), fx.traceback.preserve_node_meta():
        fakes = [x.detach() if isinstance(x, torch.Tensor) else x for x in fakes]
        traced = make_fx(recorder.run, tracing_mode="symbolic", pre_dispatch=True)(*fakes)
    graph = lowered(own_copy(traced), chosen["torch_executed_ops"], trains)
    for k in weights:
        inputs_of(graph)[k].meta["resident"] = True
    live = hold_constants(graph, frozen, len(inputs))
    plan, after = _plan(graph, chosen), recorder.grad_enabled

    def run(*given: Any) -> Any:
        before = torch.is_grad_enabled()
        _SET_GRAD(trains)
        try:
            results = plan(*([given[k] for k in live] if frozen else given))
        finally:
            _SET_GRAD(before)
        _SET_GRAD(after)  # The graph may end inside a `no_grad` block that it opened.
        return results

    return run


def _plan(graph: fx.Graph, chosen: dict[str, Any]) -> Plan:
    options = Options(chosen["backend"], chosen["optimize"], chosen["exact"])
    plan = Plan(graph, Settings(options, chosen["min_block_size"], keep_sharing=True))
    announce(plan.report, chosen["fallback"])
    return plan


def _examples(node: fx.Node) -> list[torch.Tensor]:
    return tensors_in(node.meta.get("example_value"))


def _is_weight(node: fx.Node, x: Any) -> bool:
    """Whether an input is a module's parameter or buffer."""
    source = getattr(node.meta.get("grapharg"), "source", None)
    path = getattr(source, "name", "")
    return isinstance(x, torch.Tensor) and (
        "._parameters[" in path or "._buffers[" in path or "._flat_weights[" in path
    )


class _Recorder(fx.Interpreter):
    """Runs Dynamo's graph for tracing, and marks the operators that have gradients turned off."""

    def __init__(self, module: fx.GraphModule, trains: bool) -> None:
        super().__init__(module)
        self.trains = trains
        self.grad_enabled = torch.is_grad_enabled()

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
        if isinstance(target, HigherOrderOperator) and target.name() not in _CONTROL_FLOW:
            return True
        if target is _enter_autocast and (len(node.args) < 3 or node.args[2]):
            return True
        if target in ("requires_grad_", "register_hook", "backward"):
            return True
        if (getattr(target, "__module__", None) or "").startswith(_MACHINERY):
            return True
    given = [x for node in inputs_of(module.graph) for x in _examples(node)]
    if torch.is_autocast_enabled("cpu") or any(hasattr(x, "__tensor_flatten__") for x in given):
        return True
    written = [x for x in given if not x.is_inference() and x._version]
    return any(shares_memory(x, [y for y in given if y is not x]) for x in written)


def _through_aot_autograd(
    module: fx.GraphModule, inputs: Sequence[Any], frozen: dict[int, Any], chosen: dict[str, Any]
) -> Callable[..., Any]:
    """Let PyTorch derive the backward graph, and import both."""
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd
    from torch.nn.attention import SDPBackend, sdpa_kernel

    def import_graph(graph: fx.GraphModule, _: Any) -> Any:
        plan = _plan(lowered(own_copy(graph), chosen["torch_executed_ops"], trains=False), chosen)
        return make_boxed_func(torch.no_grad()(functools.partial(Plan.__call__, plan)))

    with sdpa_kernel(SDPBackend.MATH):  # The other kernels' gradients are single, opaque operators.
        compiled: Callable[..., Any] = aot_autograd(fw_compiler=import_graph)(module, inputs)
    copies = {
        k: frozen_copy(x).requires_grad_(x.requires_grad)
        for k, x in frozen.items()
        if isinstance(x, torch.nn.Parameter)
    }
    return lambda *given: compiled(*(copies.get(k, x) for k, x in enumerate(given)))
