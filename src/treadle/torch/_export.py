"""Getting a graph from `torch.export`, and the conditions that it holds under."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils._pytree import keystr, tree_leaves_with_path, tree_map_only

from treadle.errors import ShapeError, UnsupportedError, located
from treadle.runtime.foreign import as_tensor
from treadle.torch._metadata import aten, example, inputs_of, results_of
from treadle.torch._passes import own_copy
from treadle.torch._recurrent_shapes import capturing
from treadle.torch._symbols import Symbols, expression
from treadle.torch._weights import require_cpu
from treadle.tracing.trace import current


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
    named = {f"the argument {keystr(path[1:])}": x for path, x in tree_leaves_with_path((args, kwargs))}  # fmt: skip
    require_cpu(named | dict(module.named_parameters()) | dict(module.named_buffers()))
    with capturing(), _whole_associative_scans(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*_flat_weights")  # Recurrent layers' own bookkeeping.
        with torch._dynamo.config.patch(allow_rnn=True):
            export = functools.partial(torch.export.export, module, args, kwargs)
            try:
                return export(dynamic_shapes=shapes, strict=False)
            except torch._dynamo.exc.UncapturedHigherOrderOpError:
                # A body that closes over an `.item()` traces only if Dynamo sees the whole module.
                return export(dynamic_shapes=shapes, strict=True)


@contextlib.contextmanager
def _whole_associative_scans() -> Iterator[None]:
    """On the CPU PyTorch unrolls `associative_scan` for one length. Record its operator instead."""
    import torch._higher_order_ops.associative_scan

    home: Any = sys.modules["torch._higher_order_ops.associative_scan"]
    unrolled = home.generic_associative_scan

    def whole(combine: Any, leaves: Any, *args: Any, **kwargs: Any) -> Any:
        batched = getattr(combine, "keywords", {}).get("combine_fn")
        if not (torch.compiler.is_exporting() and hasattr(batched, "__wrapped__")):
            return unrolled(combine, leaves, *args, **kwargs)
        single = functools.partial(combine, combine_fn=batched.__wrapped__)

        def scan(single: Any, leaves: Any) -> Any:
            return home.associative_scan_op(single, leaves, additional_inputs=())

        return home._maybe_compile_and_run_fn(scan, single, leaves)

    home.generic_associative_scan = whole
    try:
        yield
    finally:
        home.generic_associative_scan = unrolled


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


def size_check(program: ExportedProgram, inputs: list[fx.Node]) -> Callable[[Symbols], None]:
    """A function to trace, which refuses sizes that the program was not exported for."""
    axes, guards = {}, []
    for node in reversed(inputs):
        for axis, n in enumerate(getattr(example(node), "shape", ())):
            if isinstance(n, torch.SymInt):
                axes[expression(n)] = f"{node.name}.shape[{axis}]"
                guards = [n.node.shape_env.simplify(g.expr) for g in n.node.shape_env.guards]
    claims = []
    for term, bounds in program.range_constraints.items():
        # PyTorch takes every size to be at least 2 while it traces, yet runs with 0 and 1.
        claims += [term >= bounds.lower] if bounds.lower.is_Integer and bounds.lower > 2 else []
        claims += [term <= bounds.upper] if bounds.upper.is_Integer else []

    def check(symbols: Symbols) -> None:
        for claim in claims + guards:
            holds = symbols.truth(claim)
            if holds is not None and not current().concrete(holds):
                text, found = str(claim), []
                for symbol in claim.free_symbols:
                    name = axes.get(symbol, str(symbol))
                    text = text.replace(str(symbol), name)
                    found.append(f"{name} is {current().example(symbols.size(symbol) or 0)}")
                raise ShapeError(located(f"the module was exported for {text}, but {', '.join(found)}"))  # fmt: skip

    return check
