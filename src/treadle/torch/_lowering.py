"""Lowering an FX graph, until each node has a converter or a reason to run in PyTorch."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._ops import OpOverload

from treadle.errors import Source, UnsupportedError, located
from treadle.torch import _converters  # noqa: F401 (registers them)
from treadle.torch._decompositions import rules_for, traced
from treadle.torch._draws import can_draw_ahead, hoist_draws, input_symbols
from treadle.torch._metadata import (
    bodies_of,
    dtype_of,
    example,
    may_draw,
    name_of,
    root_of,
    tensors_in,
    written_in,
)
from treadle.torch._passes import PASSES, inline, own_copy
from treadle.torch._registry import candidates
from treadle.torch._trial import objection, signature_of

REQUESTED = "it is in torch_executed_ops"


class Missing(NamedTuple):
    """An operator that cannot be imported."""

    name: str
    reason: str
    source: Source | None


def missing_in(graph: fx.Graph) -> list[Missing]:
    return [entry for node in graph.nodes for entry in node.meta.get("missing", [])]


def lowered(graph: fx.Graph, torch_executed_ops: Iterable[Any], trains: bool) -> fx.Graph:
    """Make a graph from `own_copy` ready to be split and imported, in place."""
    for node in graph.nodes:
        node.meta["trains"] = trains
        for x in tensors_in(example(node)):
            if x.device.type not in ("cpu", "cuda"):
                message = f"the tensor {node.name} is on {x.device}, not the CPU or an NVIDIA GPU"
                raise UnsupportedError(located(message, node.meta["source"]))
    lowering = _Lowering(torch_executed_ops, input_symbols(graph))
    lowering.graph(graph)
    _keep_draws_in_order(graph)
    hoist_draws(graph)
    for node in graph.nodes:
        if node.op == "call_function" and not node.meta.keys() & {"converter", "missing"}:
            lowering.node(node, False, ())
    _keep_shared_memory_together(graph)
    return graph


def _keep_draws_in_order(graph: fx.Graph) -> None:
    """Once PyTorch may have drawn in the middle of the graph, no later draw can be made ahead."""
    earlier = None
    for node in graph.nodes:
        if earlier is None and "missing" in node.meta and may_draw(node):
            earlier = name_of(node.target)
        elif earlier is not None and node.meta.pop("drawn_ahead", False):
            node.meta["missing"] = [_missing(node, f"it must draw its numbers after {earlier}")]


def _keep_shared_memory_together(graph: fx.Graph) -> None:
    """Native code would not know that a view from PyTorch shows memory that is written to."""
    written = written_in(graph.nodes)
    for node in graph.nodes:
        if node.meta.get("alias") and "missing" in node.meta and root_of(node) in written:
            for user in node.users:
                if user.op == "call_function":
                    user.meta.setdefault("missing", node.meta["missing"])


class _Lowering:
    def __init__(self, torch_executed_ops: Iterable[Any], known: set[Any]) -> None:
        self.known = known
        one = isinstance(torch_executed_ops, str) or callable(torch_executed_ops)
        given = [torch_executed_ops] if one else torch_executed_ops
        names = [str(getattr(op, "_opoverload", op)) for op in given]
        self.requested = {name.removeprefix("torch.ops.").replace("::", ".") for name in names}
        self.objections: dict[Any, str | None] = {}

    def graph(self, graph: fx.Graph, in_body: bool = False, lineage: tuple[Any, ...] = ()) -> None:
        """`lineage` has the nodes that this graph is a decomposition of, so that none recurs."""
        for node in graph.nodes:
            if self._is_requested(node.target):
                node.meta["missing"] = [_missing(node, REQUESTED)]
        for step in PASSES:
            step(graph)
        for node in list(graph.nodes):
            if node.op == "call_function" and not node._erased and "missing" not in node.meta:
                self.node(node, in_body, lineage)

    def _is_requested(self, target: Any) -> bool:
        names = {str(target), str(getattr(target, "overloadpacket", name_of(target)))}
        return not self.requested.isdisjoint(names)

    def node(self, node: fx.Node, in_body: bool, lineage: tuple[Any, ...]) -> None:
        reason = REQUESTED if self._is_requested(node.target) else _unsupported_tensor(node)
        if reason is None and can_draw_ahead(node, self.known) and not candidates(node):
            if not in_body:
                node.meta["drawn_ahead"] = True
                return
            reason = "random numbers are drawn before the call, so not in a loop or a branch"
        if reason is None and (reason := self._choose_converter(node)) is None:
            self._lower_bodies(node)
            return
        if reason != REQUESTED and len(lineage) < 12 and signature_of(node) not in lineage:
            for rule in rules_for(node):
                try:
                    module, operands = traced(node, rule)
                except Exception:  # The rule needs data, or does not cover these arguments.
                    continue
                simpler = own_copy(module, node.meta)
                self.graph(simpler, in_body, (*lineage, signature_of(node)))
                if not (needed := missing_in(simpler)):
                    inline(node, simpler, operands)
                    return
                if needed[0].name != name_of(node.target) and not candidates(node):
                    reason = f"it needs {needed[0].name}: {needed[0].reason}"
        node.meta["missing"] = [_missing(node, reason)]

    def _choose_converter(self, node: fx.Node) -> str | None:
        """Give the node its converter, or say why it has none."""
        reason: str | None = "it has no converter"
        for chosen in candidates(node):
            node.meta["converter"] = chosen
            if not chosen.built_in or not isinstance(node.target, OpOverload):
                return None
            if (key := signature_of(node)) not in self.objections:
                self.objections[key] = objection(node)
            if (reason := self.objections[key]) is None:
                return None
            del node.meta["converter"]
        return reason

    def _lower_bodies(self, node: fx.Node) -> None:
        """A loop or a branch runs in PyTorch, whole, if anything in it must."""
        inside = []
        for held in bodies_of(node):
            held.meta["body"] = own_copy(held.meta["module"], node.meta)
            self.graph(held.meta["body"], in_body=True)
            inside += missing_in(held.meta["body"])
        if inside:
            node.meta["missing"] = inside


def _missing(node: fx.Node, reason: str) -> Missing:
    return Missing(name_of(node.target), reason, node.meta.get("source"))


def _unsupported_tensor(node: fx.Node) -> str | None:
    for x in tensors_in(example([node, node.all_input_nodes])):
        if x.layout != torch.strided or x.is_nested:
            return "sparse and nested tensors cannot be compiled"
        try:
            dtype_of(x.dtype)
        except UnsupportedError as error:
            return str(error)
    return None
