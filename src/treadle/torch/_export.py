"""Getting a graph from `torch.export`."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import itertools
import operator
import re
import traceback
import warnings
from collections.abc import Collection, Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils._pytree import keystr, tree_flatten, tree_leaves_with_path, tree_map_only

from treadle.errors import UnsupportedError, located
from treadle.runtime.binding import signature_of
from treadle.torch._metadata import (
    SYMBOLIC,
    aten,
    inputs_of,
    is_users_line,
    name_of,
    results_of,
    tensors_in,
)
from treadle.torch._observer import Observer
from treadle.torch._passes import own_copy
from treadle.torch._places import GLOBAL_HOOKS, Place, Places, is_dense, is_plain
from treadle.torch._recurrent_shapes import capturing
from treadle.torch._weights import check_devices
from treadle.torch._writes import ABSENT, Assignment, Journal, Write
from treadle.tracing.foreign import as_tensor


class Export:
    """A program, with all that its graph leaves out: what the module read, assigned and asked.

    If the module assigns tensors, the program returns its result and then a list of those.
    """

    def __init__(
        self,
        module: Any,
        args: Any,
        kwargs: Any,
        dynamic_shapes: Any,
        inverted: Collection[str] = (),
    ) -> None:
        self._inverted = inverted
        self.assignments: list[Assignment] = []
        self._obstacle, self._lent = "", dict[str, Place]()
        if isinstance(module, ExportedProgram):
            if dynamic_shapes is not None:
                message = "an ExportedProgram has its shapes already"
                raise TypeError(located(f"{message}; give dynamic_shapes to the export"))
            self._watch((module.state_dict, module.constants))
            program = module
        elif callable(module):
            program = self._export(module, *_examples(args, kwargs), dynamic_shapes)
        else:
            kinds = "a module, a function or an ExportedProgram"
            raise TypeError(located(f"expected {kinds}, not {type(module).__name__}"))
        graphs = [m.graph for m in program.graph_module.modules() if isinstance(m, fx.GraphModule)]
        homes = {getattr(node.target, "__module__", "") for graph in graphs for node in graph.nodes}
        # `torch.vmap` is recorded as calls that only PyTorch's dispatcher can make sense of.
        has_vmap = "torch._functorch.predispatch" in homes
        self.program = program.run_decompositions({}) if has_vmap else program

    @property
    def obstacle(self) -> str:
        """What the module does that only running its Python again can do."""
        return self.observer.effect or self._journal.other or self._obstacle

    @property
    def repeats_effects(self) -> bool:
        """Whether exporting does something that cannot be undone."""
        return bool(self.observer.effect or self._journal.consumes)

    def outline(self) -> Any:
        """What is equal for two exports of a module if they do the same."""
        program, modules = self.program, self.program.graph_module.modules()
        graphs = [str(m.graph) for m in modules if isinstance(m, fx.GraphModule)]
        constants = [x.tolist() for x in tensors_in(program.constants)]
        writes = [(x.write.name, *x[1:]) for x in self.assignments]
        return graphs, constants, program.call_spec, writes, self.obstacle

    def _watch(self, root: Any) -> None:
        self.places = Places(root, "self" if isinstance(root, torch.nn.Module) else name_of(root))
        self._journal = Journal(self.places)
        self.observer = Observer(self.places, self._journal, self._inverted)

    def _tensors(self) -> list[Place]:
        return [x for x in self.places.found if x.same_as is None and is_dense(x.value)]

    def homes(self) -> dict[int, Place]:
        """Where the module keeps the program's weights, by their positions among the inputs."""
        state = self.program.state_dict | self.program.constants
        by_identity = {id(place.value): place for place in self._tensors()}
        targets = [spec.target for spec in self.program.graph_signature.input_specs]
        found = [self._lent.get(name) or by_identity.get(id(state.get(name))) for name in targets]
        return {k: place for k, place in enumerate(found) if place is not None}

    def _export(self, module: Any, args: Any, kwargs: Any, shapes: Any) -> ExportedProgram:
        export = functools.partial(torch.export.export, args=args, kwargs=kwargs)
        self._watch(module)
        check_devices({place.name: place.value for place in self._tensors()})
        for place in self.places.found:  # The graph would take its parameters for constants.
            is_script = isinstance(place.value, torch.jit.ScriptModule)
            if is_script and any(x.requires_grad for x in place.value.parameters()):
                self.observer.reads_grad_mode = True
                self._obstacle = f"trains the TorchScript {place.name}" * torch.is_grad_enabled()
        with _export_settings():
            try:
                lender = self._lender(module)
                with _global_hooks([{}] * len(GLOBAL_HOOKS)):  # They are not for export's wrappers.
                    return export(lender, dynamic_shapes=shapes, strict=False)
            except torch._dynamo.exc.UncapturedHigherOrderOpError:
                self._watch(module)
            # A body that closes over an `.item()` traces only if Dynamo sees the whole module.
            holder, self._lent = _holder(module), {}
            with self._journal.lending({}), self.observer.watching():
                program = export(holder, dynamic_shapes=shapes, strict=True)
            for write in self._journal.writes:
                self._obstacle = f"assigns to {write.name}"
            return program

    def _lender(self, module: Any) -> torch.nn.Module:
        """A module that owns the tensors, and lends their stand-ins to the real one as it runs."""

        def forward(*args: Any, **kwargs: Any) -> Any:
            stand_ins = {place: getattr(lender, name) for name, place in self._lent.items()}
            given = tree_flatten((args, kwargs))
            data = property(torch.Tensor.detach, self._set_data)  # Tracing cannot see `x.data`.
            with _global_hooks(hooks), self._journal.lending(stand_ins):
                with mock.patch.object(FakeTensor, "data", data), self.observer.watching():
                    result = module(*args, **kwargs)
            left = tree_flatten((args, kwargs))
            if left[1] != given[1] or any(map(operator.is_not, left[0], given[0])):
                self._obstacle = "changes a list or dict among its arguments"
            assigned = [x for write in self._journal.writes for x in self._assignment(write)]
            return (result, assigned) if assigned else result

        vars(forward)["__signature__"] = signature_of(getattr(module, "forward", module))
        lender, hooks = _owner_of(forward), [dict(table) for table in GLOBAL_HOOKS]
        for k, place in enumerate(self._tensors()):
            name = re.sub(r"\W+", "_", place.name, flags=re.ASCII) + f"_{k}"
            self._lent[name] = place
            if isinstance(place.value, torch.nn.Parameter):
                lender.register_parameter(name, place.value)
            else:
                lender.register_buffer(name, place.value.detach())
        return lender

    def _set_data(self, tensor: torch.Tensor, new: torch.Tensor) -> None:
        self._obstacle = "assigns to a tensor's .data"

    def _assignment(self, write: Write) -> list[Any]:
        """Note how to repeat a write, and give the values in it that the graph computes."""
        leaves, structure = tree_flatten(write.value)
        computed = [k for k, x in enumerate(leaves) if isinstance(x, (torch.Tensor, *SYMBOLIC))]
        fixed = [None if k in computed else x for k, x in enumerate(leaves)]
        if not all(x is ABSENT or is_plain(x) for x in fixed):
            self._obstacle = f"assigns an object to {write.name}"
            return []
        self.assignments.append(Assignment(write._replace(value=None), structure, fixed, computed))
        return [leaves[k] for k in computed]


@contextlib.contextmanager
def _global_hooks(contents: list[dict[Any, Any]]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for table, hooks in zip(GLOBAL_HOOKS, contents):
            stack.enter_context(mock.patch.dict(table, hooks, clear=True))
        yield


def _examples(args: Any, kwargs: Any) -> tuple[Any, Any]:
    if not isinstance(args, tuple | list):
        raise TypeError(located("args must be a tuple of example arguments, such as (x,)"))
    args, kwargs = tree_map_only(np.ndarray, lambda x: as_tensor(x.copy()), (tuple(args), kwargs))
    pairs = tree_leaves_with_path((args, kwargs))
    check_devices({f"the argument {keystr(path[1:])}": x for path, x in pairs})
    return args, kwargs


def _owner_of(function: Any) -> torch.nn.Module:
    made: torch.nn.Module = type(
        "Function", (torch.nn.Module,), {"forward": staticmethod(function)}
    )()
    return made


def _holder(function: Any) -> torch.nn.Module:
    if isinstance(function, torch.nn.Module):
        return function
    made, named = _owner_of(function), {"owner": getattr(function, "__self__", None)}
    if inspect.isfunction(function):
        visible = inspect.getclosurevars(function)
        named |= {**visible.globals, **visible.nonlocals}
    # Export keeps track of the parameters and buffers only of modules that its own one holds.
    made.uses = torch.nn.ModuleList(x for x in named.values() if isinstance(x, torch.nn.Module))
    return made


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
    own = (frame for frame in reversed(stack) if is_users_line(frame.filename))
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
