"""Applying a rule to an FX node: the simpler graph that it stands for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload
from torch.fx.experimental.proxy_tensor import make_fx

from treadle.torch import _rules
from treadle.torch._metadata import bodies_of, example
from treadle.torch._passes import faking
from treadle.torch._recurrent_shapes import capturing


def rules_for(node: fx.Node) -> list[Callable[..., Any]]:
    """Functions that compute the same as the node's operator from other ones, best first."""
    op = node.target
    if op is torch.ops.higher_order.wrap_with_autocast:
        module = bodies_of(node)[0].meta["module"]
        return [lambda *args: op(*args[:4], module, *args[5:])]
    return _rules.rules_for(op) if isinstance(op, OpOverload) else []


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
        # Our rules may call operators that we keep whole.
        whole = rule is _rules.OWN.get(node.target)
        return make_fx(apply, pre_dispatch=whole, _allow_fake_constant=True)(*fakes), operands
