"""Writing an operator that has no converter in terms of simpler ones.

Nearly all the rules are PyTorch's own. They are applied one node at a time, and only where needed,
so that linear layers, attention, norms and recurrent layers reach their converters whole.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_map

from treadle.torch._metadata import bodies_of, example, is_random, operators
from treadle.torch._passes import faking
from treadle.torch._recurrent_shapes import RECURRENT, capturing
from treadle.torch._registry import F, overloads

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_OWN: dict[Any, Callable[..., Any]] = {}


def decomposes(names: str) -> Callable[[F], F]:
    """Register a rule, written in PyTorch, for these ATen operators."""

    def register(rule: F) -> F:
        _OWN.update({op: rule for named in operators(names) for op in overloads(named)})
        return rule

    return register


def rules_for(node: fx.Node) -> list[Callable[..., Any]]:
    """Functions that compute the same as the node's operator from other ones, best first."""
    op = node.target
    if op is torch.ops.higher_order.wrap_with_autocast:
        module = bodies_of(node)[0].meta["module"]
        return [lambda *args: op(*args[:4], module, *args[5:])]
    if not isinstance(op, OpOverload):
        return []
    rules = [_OWN.get(op), getattr(op, "impl_aten", None)]
    if torch.Tag.view_copy in op.tags:
        view = getattr(torch.ops.aten, op._opname.removesuffix("_copy"))
        rules.append(lambda *args, **kwargs: tree_map(torch.clone, view(*args, **kwargs)))
    if op._can_decompose():
        rules.append(op.decompose)
    if op.has_kernel_for_dispatch_key(_COMPOSITE) and _COMPOSITE in op.py_kernels:
        rules.append(lambda *args, **kwargs: op._op_dk(_COMPOSITE, *args, **kwargs))
    if not is_random(op):  # The table's rules would draw other numbers than the kernels do.
        rules.append(decomposition_table.get(op))
    return [rule for rule in rules if rule is not None]


def traced(node: fx.Node, rule: Callable[..., Any]) -> tuple[fx.GraphModule, list[fx.Node]]:
    """A rule as a graph, and the nodes that are its inputs."""
    operands = [x for x in node.all_input_nodes if example(x) is not None]

    def apply(*values: Any) -> Any:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), dict(zip(operands, values)).get)
        result = rule(*args, **kwargs)
        if result is NotImplemented:
            raise NotImplementedError
        return tuple(result) if isinstance(result, tuple) else result

    with faking([example(operands), example(node)]), capturing():
        fakes = [x.detach() if isinstance(x, torch.Tensor) else x for x in example(operands)]
        whole = rule is _OWN.get(node.target)  # Our rules may call operators that we keep whole.
        return make_fx(apply, pre_dispatch=whole, _allow_fake_constant=True)(*fakes), operands


@decomposes("native_dropout")
def _dropout(x: Any, p: float, train: bool | None) -> Any:
    if train is False or p == 0:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = torch.empty_like(x).bernoulli_(1 - p)
    return x * (kept / (1 - p) if p < 1 else kept), kept.bool()


@decomposes("bernoulli.p")
def _bernoulli(x: Any, p: float, *, generator: Any = None) -> Any:
    return x.new_empty(x.shape).bernoulli_(p, generator=generator)


@decomposes("normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor")
def _normal(mean: Any, std: Any = 1.0, *, generator: Any = None) -> Any:
    like = mean + std
    return like.new_empty(like.shape).normal_(generator=generator) * std + mean


@decomposes("multinomial")
def _multinomial(
    weights: Any, count: int, replacement: bool = False, *, generator: Any = None
) -> Any:
    """A race of exponential clocks, as in PyTorch's kernel."""
    if replacement and count > 1:
        return NotImplemented
    valid = (weights >= 0).all() & weights.isfinite().all() & (weights.sum(-1) > 0).all()
    torch._assert_async(valid, "invalid multinomial distribution")
    race = weights / torch.empty_like(weights).exponential_(generator=generator)
    return race.argmax(-1, keepdim=True) if count == 1 else race.topk(count).indices


def _layer_by_layer(op: Any) -> Callable[..., Any]:
    """A stack of recurrent layers with dropout between them."""

    def rule(x: Any, state: Any, weights: Any, biased: bool, layers: int, *settings: Any) -> Any:
        dropout, train, both_ways, batch_first = settings
        if layers == 1:
            return NotImplemented
        ways, count, finals = 1 + both_ways, len(weights) // layers, []
        x = x.transpose(0, 1) if batch_first else x
        for k in range(layers):
            own = tree_map(lambda h, k=k: h[k * ways : (k + 1) * ways], state)
            x = torch.dropout(x.contiguous(), dropout, train) if k else x
            layer = weights[k * count : (k + 1) * count]
            x, *final = op(x, own, layer, biased, 1, 0.0, train, both_ways, False)
            finals.append(final)
        return x.transpose(0, 1) if batch_first else x, *map(torch.cat, zip(*finals))

    return rule


_OWN.update({op: _layer_by_layer(op) for op in RECURRENT})
