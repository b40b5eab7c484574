"""What PyTorch has recorded about an FX node: its example, its line, what it shows and writes.

Lowering adds these entries to `node.meta`:

- `source`: the user's line.
- `constant`: the tensor that a node stands for. `module` and `body`: a subgraph, and its lowering.
- `alias`: the result is a view of the first argument.
- `trains`: a gradient is sure to be taken. `no_grad`: but not through this operator.
- `converter`: what imports it. `missing`, if nothing does: why it must run in PyTorch.
- `resident`: a placeholder is a weight.
- `drawn_ahead`: a random operator is to become a placeholder, whose `draw` then gives its numbers.
"""

from __future__ import annotations

import contextlib
import operator
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import fx
from torch._ops import HigherOrderOperator, OpOverload
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves

from treadle.errors import Source, UnsupportedError
from treadle.graph.dtypes import DType
from treadle.tracing.source.origins import is_users_file

aten: Any = torch.ops.aten
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

_FRAME = re.compile(r'File "([^"]*)", line (\d+)')
_NAMES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64"
_DTYPES: dict[Any, DType] = {
    getattr(torch, n): np.dtype(n) for n in f"{_NAMES} complex64 complex128".split()
}
_TORCH_DTYPES = {ours: theirs for theirs, ours in _DTYPES.items()}


def operators(names: str) -> list[Any]:
    """Those of the named operators that this PyTorch has. The namespace is ATen unless given."""
    found = []
    for name in names.split():
        path = name.replace("::", ".") if "::" in name else f"aten.{name}"
        with contextlib.suppress(AttributeError):
            found.append(operator.attrgetter(path)(torch.ops))
    return found


RECURRENT = operators("rnn_tanh.input rnn_relu.input gru.input lstm.input")


def example(x: Any) -> Any:
    """A node's result as fake tensors and symbols; for arguments, the same with each node's."""
    if isinstance(x, fx.Node):
        return x.meta.get("val")
    return fx.node.map_arg(x, lambda node: node.meta.get("val"))


def dtype_of(dtype: torch.dtype) -> DType:
    if dtype is torch.bfloat16:
        import ml_dtypes

        half: DType = np.dtype(ml_dtypes.bfloat16)
        return half
    if dtype not in _DTYPES:
        raise UnsupportedError(f"tensors of dtype {dtype} cannot be compiled")
    return _DTYPES[dtype]


def torch_dtype(dtype: DType) -> torch.dtype:
    """The inverse of `dtype_of`."""
    found: torch.dtype = _TORCH_DTYPES.get(dtype) or getattr(torch, dtype.name)
    return found


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def sizes_of(x: Any) -> Sequence[Any]:
    """A tensor's shape. Anything else, such as an int that may be a size, stands for itself."""
    return x.shape if isinstance(x, torch.Tensor) else [x]


def hint(size: Any) -> int | None:
    """A size in the example call. None if it comes from data."""
    found: int | None = size.node.hint if isinstance(size, torch.SymInt) else size
    return found


def memory_order(x: torch.Tensor) -> tuple[int, ...] | None:
    """The axes from outermost to innermost, if the tensor's elements are packed without gaps."""
    shape: list[Any] = [hint(n) for n in x.shape]
    strides: list[Any] = [hint(n) for n in x.stride()]
    if None in shape or None in strides:
        return None
    moving = [axis for axis, n in enumerate(shape) if n > 1]
    ranked = sorted(moving, key=lambda axis: -strides[axis])
    expected = 1
    for axis in reversed(ranked):
        if strides[axis] != expected:
            return None
        expected *= shape[axis]
    return tuple(ranked.pop(0) if axis in moving else axis for axis in range(len(shape)))


def is_users_line(file: str) -> bool:
    """Whether a line in this file is the user's, and not one that FX generated from a graph."""
    return is_users_file(file) and not file.startswith("<eval_with_key>")


def source_of(node: fx.Node) -> Source | None:
    """The innermost line of the node's recorded stack that is the user's own."""
    frames = [Source(file, int(line)) for file, line in _FRAME.findall(node.stack_trace or "")]
    own = [frame for frame in frames if is_users_line(frame.file)]
    return own[-1] if own else None


def name_of(target: Any) -> str:
    if isinstance(target, OpOverload):
        return str(target)
    return str(getattr(target, "__name__", target))


def first(node: fx.Node) -> Any:
    return node.args[0] if node.args else None


def used_results(node: fx.Node) -> frozenset[int]:
    """The positions of those that are read, if an operator has several results."""
    parts = [user for user in node.users if user.target is operator.getitem]
    checks = operators("_linalg_check_errors.default")  # Our own routines raise what these would.
    return frozenset(x.args[1] for x in parts if any(user.target not in checks for user in x.users))  # type: ignore[misc]


def root_of(node: fx.Node) -> fx.Node:
    """The node that owns the memory that this one shows."""
    while node.meta.get("alias"):
        node = first(node)
    return node


def shares_memory(a: Any, b: Any) -> bool:
    places = {x.untyped_storage()._cdata for x in tensors_in(a) if x.layout == torch.strided}
    strided = [x for x in tensors_in(b) if x.layout == torch.strided]
    return any(x.untyped_storage()._cdata in places for x in strided)


def arguments_of(node: fx.Node) -> dict[str, Any]:
    """An operator's arguments by their names in its schema, defaults included."""
    declared = node.target._schema.arguments  # type: ignore[union-attr]
    defaults = {a.name: a.default_value for a in declared}
    return defaults | dict(zip(defaults, node.args)) | dict(node.kwargs)


def bodies_of(node: fx.Node) -> list[fx.Node]:
    """The nodes that hold the subgraphs of a control-flow operator."""
    return [x for x in node.all_input_nodes if "module" in x.meta]


def inputs_of(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if node.op == "placeholder"]


def results_of(graph: fx.Graph) -> Any:
    return graph.output_node().args[0]


def written_by(node: fx.Node) -> list[fx.Node]:
    """The arguments that the node changes in place."""
    written: list[Any] = []
    if isinstance(node.target, OpOverload):
        declared = node.target._schema.arguments
        names = [a.name for a in declared if a.alias_info and a.alias_info.is_write]
        if any(a.name == "running_mean" for a in declared):  # These schemas do not admit to it.
            given = arguments_of(node)
            if given.get("training") or given.get("use_input_stats"):
                names += ["running_mean", "running_var"] * ("functional" not in str(node.target))
        written = [arguments_of(node)[name] for name in names]
    elif isinstance(node.target, HigherOrderOperator):
        for body in [x.meta["body"] for x in bodies_of(node) if "body" in x.meta]:
            # A body's last inputs are the operator's last operands.
            pairs = zip(inputs_of(body)[::-1], tree_leaves(node.args)[::-1])
            changed = written_in(body.nodes)
            written += [operand for inner, operand in pairs if inner in changed]
    return [x for x in tree_leaves(written) if isinstance(x, fx.Node)] if written else []


def written_in(nodes: Iterable[fx.Node]) -> set[fx.Node]:
    """The nodes whose memory these ones change."""
    return {root_of(x) for node in nodes for x in written_by(node)}


def is_random(target: Any) -> bool:
    return isinstance(target, OpOverload) and torch.Tag.nondeterministic_seeded in target.tags


def may_draw(node: fx.Node) -> bool:
    """Whether PyTorch may draw random numbers if it runs this node. A custom operator may."""
    if isinstance(node.target, OpOverload):
        return is_random(node.target) or node.target.namespace not in ("aten", "prims")
    modules = [m for held in bodies_of(node) for m in held.meta["module"].modules()]
    return any(may_draw(x) for m in modules if isinstance(m, fx.GraphModule) for x in m.graph.nodes)


def computes(node: fx.Node) -> bool:
    """Whether the node is an operator that gives tensors, rather than bookkeeping."""
    is_operator = node.op == "call_function" and node.target is not operator.getitem
    return is_operator and bool(tensors_in(example(node)))


def is_autocasting() -> bool:
    return torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")


def changing_mode() -> str | None:
    """The name of a mode that the caller has entered, and that may change what operators do."""
    if not (torch._C._len_torch_function_stack() or torch._C._len_torch_dispatch_stack()):
        return None
    stacks: Any = _get_current_function_mode_stack, _get_current_dispatch_mode_stack
    for mode in (x for stack in stacks for x in stack()):
        if type(mode).__name__ != "DeviceContext" or mode.device.type not in ("cpu", "cuda"):
            return type(mode).__name__
    return None
