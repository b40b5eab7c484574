"""Getting a graph from `torch.export`."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import itertools
import traceback
import warnings
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils._pytree import keystr, tree_leaves_with_path, tree_map_only

from treadle.errors import UnsupportedError, located
from treadle.runtime.foreign import as_tensor
from treadle.torch._metadata import aten, inputs_of, is_users_file, results_of
from treadle.torch._passes import own_copy
from treadle.torch._recurrent_shapes import capturing
from treadle.torch._weights import require_cpu


def exported(module: Any, args: Any, kwargs: Any, dynamic_shapes: Any) -> ExportedProgram:
    if isinstance(module, ExportedProgram):
        if dynamic_shapes is not None:
            message = "an ExportedProgram has its shapes already; give dynamic_shapes to the export"
            raise TypeError(located(message))
        program = module
    else:
        program = _export(_as_module(module), args, kwargs, dynamic_shapes)
    graphs = [m.graph for m in program.graph_module.modules() if isinstance(m, fx.GraphModule)]
    homes = {getattr(node.target, "__module__", "") for graph in graphs for node in graph.nodes}
    # `torch.vmap` is recorded as calls that only PyTorch's dispatcher can make sense of.
    return program.run_decompositions({}) if "torch._functorch.predispatch" in homes else program


def _as_module(function: Any) -> torch.nn.Module:
    if isinstance(function, torch.nn.Module):
        return function
    if not callable(function):
        kinds = "a module, a function or an ExportedProgram"
        raise TypeError(located(f"expected {kinds}, not {type(function).__name__}"))
    holder = type("Function", (torch.nn.Module,), {"forward": staticmethod(function)})
    made: torch.nn.Module = holder()
    named = {"owner": getattr(function, "__self__", None)}
    if inspect.isfunction(function):
        visible = inspect.getclosurevars(function)
        named |= {**visible.globals, **visible.nonlocals}
    # Export keeps track of the parameters and buffers only of modules that its own one holds.
    made.uses = torch.nn.ModuleList(x for x in named.values() if isinstance(x, torch.nn.Module))
    return made


def _export(module: torch.nn.Module, args: Any, kwargs: Any, shapes: Any) -> ExportedProgram:
    if not isinstance(args, tuple | list):
        raise TypeError(located("args must be a tuple of example arguments, such as (x,)"))
    args, kwargs = tree_map_only(np.ndarray, lambda x: as_tensor(x.copy()), (tuple(args), kwargs))
    named = {
        f"the argument {keystr(path[1:])}": x for path, x in tree_leaves_with_path((args, kwargs))
    }
    require_cpu(named | dict(module.named_parameters()) | dict(module.named_buffers()))
    with _export_settings():
        export = functools.partial(torch.export.export, module, args, kwargs)
        try:
            return export(dynamic_shapes=shapes, strict=False)
        except torch._dynamo.exc.UncapturedHigherOrderOpError:
            # A body that closes over an `.item()` traces only if Dynamo sees the whole module.
            return export(dynamic_shapes=shapes, strict=True)


@contextlib.contextmanager
def _export_settings() -> Iterator[None]:
    """Let recurrent layers and associative scans through whole, and keep the user's own lines."""
    scans: Any = importlib.import_module("torch._higher_order_ops.associative_scan")
    whole = functools.partial(_whole_scan, scans, scans.generic_associative_scan)
    with (
        capturing(),
        warnings.catch_warnings(),
        torch._dynamo.config.patch(allow_rnn=True),
        mock.patch.object(scans, "generic_associative_scan", whole),
        mock.patch.object(fx.proxy.TracerBase, "_filter_traceback_frames", _users_frame),
    ):
        warnings.filterwarnings("ignore", ".*_flat_weights")  # Recurrent layers' own bookkeeping.
        yield


def _users_frame(_: Any, stack: traceback.StackSummary) -> traceback.StackSummary:
    """PyTorch would keep only the lines of functions called `forward`, and not of their helpers."""
    own = (frame for frame in reversed(stack) if is_users_file(frame.filename))
    return traceback.StackSummary.from_list(list(itertools.islice(own, 1)))


def _whole_scan(scans: Any, unrolled: Any, combine: Any, leaves: Any, **kwargs: Any) -> Any:
    """On the CPU PyTorch unrolls `associative_scan` for one length. Record its operator instead."""
    batched = None if torch.compiler.is_dynamo_compiling() else getattr(combine, "keywords", None)
    if not (batched and torch.compiler.is_exporting()):
        return unrolled(combine, leaves, **kwargs)
    unbatched = inspect.getclosurevars(batched["combine_fn"]).nonlocals["func"]  # Undo the `vmap`.

    def scan(single: Any, leaves: Any) -> Any:
        return scans.associative_scan_op(single, leaves, additional_inputs=())

    single = functools.partial(combine, combine_fn=unbatched)
    return scans._maybe_compile_and_run_fn(scan, single, leaves)


def graph_of(program: ExportedProgram) -> tuple[fx.Graph, dict[int, torch.Tensor]]:
    """The program's graph, returning only the user's results, and its weights by position."""
    graph, signature = own_copy(program.graph_module), program.graph_signature
    state = program.state_dict | program.constants
    weights, by_name = {}, {}
    for k, (node, spec) in enumerate(zip(inputs_of(graph), signature.input_specs)):
        by_name[spec.target or spec.arg.name] = node
        if spec.kind in (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR):
            weights[k] = state[spec.target]
        elif spec.kind is not InputKind.USER_INPUT:
            raise UnsupportedError(f"the program takes a {spec.kind.name}, which is not a tensor")
    returned = []
    for result, output in zip(results_of(graph), signature.output_specs):
        if output.kind is OutputKind.USER_OUTPUT:
            returned.append(result)
        elif "MUTATION" in output.kind.name:  # A functional program returns what it would write.
            with graph.inserting_before(graph.output_node()):
                write = graph.call_function(aten.copy_.default, (by_name[output.target], result))
            write.meta.update(result.meta, val=None, no_grad=True)
        else:
            raise UnsupportedError(f"the program returns a {output.kind.name}; export it plainly")
    graph.output_node().args = (returned,)
    return graph, weights
