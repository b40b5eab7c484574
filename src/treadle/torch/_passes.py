"""The small passes that bring an FX graph to the form that converters expect.

In that form all constants are in `meta`, and the only built-in operators that write are `copy_` and
batch normalisation. Each pass changes the graph in place.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator, Sequence
from typing import Any, cast

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._ops import OpOverload

from treadle.torch._metadata import (
    arguments_of,
    aten,
    bodies_of,
    example,
    first,
    inputs_of,
    is_random,
    operators,
    root_of,
    shares_memory,
    source_of,
    tensors_in,
    written_by,
)
from treadle.torch._registry import candidates, overloads

_higher = torch.ops.higher_order
_INHERITED = ("source", "no_grad", "trains")
_IDLE = operators(
    "_assert_tensor_metadata.default "  # Dtypes and ranks are checked at the call.
    "profiler::_record_function_enter_new.default profiler::_record_function_exit._RecordFunction"
)
# These convert their operand to the dtype of `out=`. Others convert only their result.
_IN_DTYPE_OF_OUT = operators("sum nansum prod mean nanmean cumsum cumprod std var logsumexp")
_DROPOUTS = operators("dropout feature_dropout alpha_dropout feature_alpha_dropout")


def copy_of(graph: fx.Graph) -> fx.Graph:
    copy = fx.Graph()
    copy.output(copy.graph_copy(graph, {}))
    return copy


def own_copy(module: fx.GraphModule, outer: dict[str, Any] | None = None) -> fx.Graph:
    """The module's graph, standing alone. `outer` is the `meta` of a node that it is part of."""
    graph = copy_of(module.graph)
    for node in graph.nodes:
        if node.op == "get_attr":
            held = operator.attrgetter(node.target)(module)
            node.meta["module" if isinstance(held, fx.GraphModule) else "constant"] = held
            node.meta.setdefault("val", held if isinstance(held, torch.Tensor) else None)
        node.meta["trains"] = (outer or {}).get("trains", False)
        node.meta["source"] = source_of(node) or (outer or {}).get("source")
        flagged = node.meta.get("custom", {}).get("no_grad", False)
        node.meta["no_grad"] = flagged or (outer or {}).get("no_grad", False)
    return graph


def replace(node: fx.Node, new: Any) -> None:
    """Use `new`, which is a node, a constant or a sequence of them, instead of `node`."""
    for user in list(node.users):
        if user.target is operator.getitem and isinstance(new, tuple | list):
            replace(user, new[cast("int", user.args[1])])
        else:
            both = (user.args, user.kwargs)
            user.args, user.kwargs = fx.node.map_arg(both, lambda x: new if x is node else x)
    node.graph.erase_node(node)


def inline(node: fx.Node, body: fx.Graph, operands: Sequence[Any]) -> None:
    with node.graph.inserting_before(node):
        results = node.graph.graph_copy(body, dict(zip(inputs_of(body), operands, strict=True)))
    replace(node, results)


@contextlib.contextmanager
def faking(examples: Any) -> Iterator[None]:
    """Let operators run on these fake tensors and symbols."""
    mode: Any = detect_fake_mode(tensors_in(examples))
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(enable_python_dispatcher())
        if mode is not None:
            mode.epoch += 1  # Forget what earlier `.item()` calls gave.
            stack.enter_context(mode)
            if mode.shape_env is not None:
                stack.enter_context(mode.shape_env.ignore_fresh_unbacked_symbols())
        yield


def insert(before: fx.Node, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """A new node that does part of the work of the one that it stands before."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, kwargs)
    node.meta.update({key: before.meta.get(key) for key in _INHERITED})
    if target is not aten.copy_.default:
        fake_args, fake_kwargs = example((args, kwargs))
        with faking((fake_args, fake_kwargs)):
            node.meta["val"] = target(*fake_args, **fake_kwargs)
    return node


def inline_regions(graph: fx.Graph) -> None:
    """Dissolve the subgraphs that export makes of `no_grad` blocks and of `autocast` turned off."""
    while regions := [node for node in graph.nodes if _is_region(node)]:
        for node in regions:
            (held,) = bodies_of(node)
            if node.target is _higher.wrap_with_set_grad_enabled:
                node.meta["no_grad"] = not node.args[0]
            operands = node.args[node.args.index(held) + 1 :]
            inline(node, own_copy(held.meta["module"], node.meta), operands)
            graph.erase_node(held)


def _is_region(node: fx.Node) -> bool:
    if node.target is _higher.wrap_with_autocast:
        return not node.args[2]
    return node.target is _higher.wrap_with_set_grad_enabled


def remove_idle_nodes(graph: fx.Graph) -> None:
    """Remove what does nothing here: assertions about types, and dropout that is turned off."""
    for node in list(reversed(graph.nodes)):
        if node.target in _IDLE and not node.users:
            graph.erase_node(node)
        elif getattr(node.target, "overloadpacket", None) in _DROPOUTS:
            given = arguments_of(node)
            if given["p"] == 0 or not given["train"]:
                replace(node, first(node))


def split_writes(graph: fx.Graph) -> None:
    """Turn `x.add_(y)` and `add(x, y, out=z)` into a pure operator and a `copy_`."""
    for node in list(graph.nodes):
        if not isinstance(node.target, OpOverload) or not node.target._schema.is_mutable:
            continue
        written, returns = written_by(node), node.target._schema.returns
        reshapes = torch.Tag.inplace_view in node.target.tags
        whole = is_random(node.target) or candidates(node) or "missing" in node.meta
        pure = None if whole else pure_form(node.target)
        if len(written) != len(returns) or not all(x.alias_info for x in returns):
            continue
        if pure is None:
            if not reshapes:  # Its result is its argument, which later nodes may as well name.
                _use_instead(node, written)
            continue
        if reshapes and root_of(written[0]).op == "placeholder":
            continue  # The caller's tensor would have to change shape.
        outs = {a.name for a in node.target._schema.arguments if a.is_out}
        kwargs = {k: v for k, v in node.kwargs.items() if k not in outs}
        args = list(node.args)
        if outs and node.target.overloadpacket in _IN_DTYPE_OF_OUT:
            dtype = example(written[0]).dtype
            if "dtype" in arguments_of(node):
                kwargs["dtype"] = dtype
            elif not example(args[0]).is_complex():
                args[0] = insert(node, aten._to_copy.default, args[0], dtype=dtype)
        result = insert(node, pure, *args, **kwargs)
        parts = [result]
        if len(written) > 1:
            parts = [insert(node, operator.getitem, result, k) for k in range(len(written))]
        if not reshapes:
            parts = [_stored(node, *pair, bool(outs)) for pair in zip(written, parts)]
        replace(node, parts if len(parts) > 1 else parts[0])


def _stored(node: fx.Node, target: fx.Node, value: fx.Node, is_out: bool) -> fx.Node:
    """What holds the value after the write. An empty `out=` of the graph's own is resized."""
    like = example(target)
    is_empty = any(isinstance(n, int) and n == 0 for n in like.shape)
    if is_out and is_empty and target.op == "call_function":
        return insert(node, aten._to_copy.default, value, dtype=like.dtype)
    insert(node, aten.copy_.default, target, value)
    return target


def _use_instead(node: fx.Node, written: list[fx.Node]) -> None:
    if len(written) == 1:
        node.replace_all_uses_with(written[0])
    for user in list(node.users):
        replace(user, written[cast("int", user.args[1])])


def pure_form(op: OpOverload) -> Any:
    """The overload that returns what `op` writes."""

    def operands(overload: Any) -> list[Any]:
        return [(str(a.type), a.kwarg_only) for a in overload._schema.arguments if not a.is_out]

    name = op._opname
    pure = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(getattr(torch.ops, op.namespace), pure, None)
    found = [x for x in overloads(packet) if operands(x) == operands(op)] if packet else []
    return next((x for x in found if not x._schema.is_mutable), None)


def mark_views(graph: fx.Graph) -> None:
    """Note which results share memory with their first argument.

    For `reshape`, `to` and `contiguous` that depends on the strides in the example.
    """
    writes = any(map(written_by, graph.nodes))
    for node in graph.nodes:
        if node.target is operator.getitem:
            node.meta["alias"] = first(node).meta.get("alias", False)
        elif isinstance(node.target, OpOverload) and node.target.is_view:
            shared = not node.target._can_decompose()
            shared = shared or shares_memory(example(node), example(first(node)))
            if writes and not shared:  # Examples that were saved or made again have lost the link.
                args, kwargs = example((node.args, node.kwargs))
                with faking(args):
                    shared = shares_memory(node.target(*args, **kwargs), args[0])
            node.meta["alias"] = shared


PASSES = (inline_regions, remove_idle_nodes, split_writes, mark_views)
