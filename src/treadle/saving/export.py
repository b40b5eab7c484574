"""`td.export`: a function as an object file and a header, for C and C++."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from treadle.backends.artifact import Job
from treadle.backends.cpu.standalone import Demand, Interface, object_file
from treadle.backends.llvm.target import named_target
from treadle.errors import UnsupportedError, located
from treadle.graph import ops, sizes
from treadle.graph.build import building, resuming
from treadle.graph.dtypes import BOOL
from treadle.graph.effects import Hook
from treadle.graph.ir import Block, Node, Value
from treadle.graph.rewrite import Expander
from treadle.graph.sizes import Size
from treadle.library.linalg.primitives import NO_DOUBT
from treadle.loops import code, scalar
from treadle.loops.code import Reg
from treadle.optimize.pipeline import USER_RULES, optimize
from treadle.runtime.compiled import Compiled
from treadle.runtime.program import Options
from treadle.runtime.signature import Traced
from treadle.saving.functions import trace_for_any_size
from treadle.saving.header import Header, function_name
from treadle.saving.replay import SavedFunction
from treadle.tracing import trees
from treadle.tracing.trace import tracing


def export(
    path: str | os.PathLike[str],
    f: Callable[..., Any],
    /,
    *args: Any,
    name: str | None = None,
    cpu: str | None = None,
    **kwargs: Any,
) -> None:
    """Write `f`, traced for these example arguments, as `path.o` and `path.h`.

    They hold one C function, called `name` or else as the files are, for any sizes that `f` does
    not itself depend on. `cpu` names the processor: "x86-64", "x86-64-v2", "x86-64-v3",
    "x86-64-v4", "aarch64", or "native" for this one. A loaded function needs no examples.
    """
    export_call(path, f, args, kwargs, name, cpu)


def export_call(
    path: str | os.PathLike[str],
    f: Callable[..., Any],
    args: Any,
    kwargs: dict[str, Any],
    name: str | None,
    cpu: str | None,
) -> None:
    """`export`, where `f` may itself have a parameter called `name` or `cpu`."""
    if not callable(f):
        raise TypeError(located(f"export needs a path, then a function, not {type(f).__name__}"))
    stem = Path(path).with_suffix("") if Path(path).suffix in (".o", ".h") else Path(path)
    name, target = function_name(name, stem.name), named_target(cpu)
    if isinstance(f, SavedFunction) and not (args or kwargs):
        kwargs = f._example()
    compiled = f if isinstance(f, Compiled) else Compiled(f, Options())
    traced, leaves = trace_for_any_size(compiled, args, kwargs, "export")
    with tracing(None), building(alone=True):
        _merge_alternatives(traced)
    header = Header(
        name, traced, f"{target.cpu} ({target.triple})", _static(compiled, traced, args, kwargs)
    )
    for parameter in traced.parameters:
        if (
            parameter.order is not None
            and not np.asarray(leaves[parameter.leaf]).flags.c_contiguous
        ):
            raise UnsupportedError(
                located(f"export needs an example of {parameter.name} in C order")
            )
    options, count = compiled._options, len(traced.graph.results) - len(traced.written)
    written = dict(enumerate((len(traced.axes) + k for k in traced.written), start=count))
    in_place = {result: k for result, k in written.items() if traced.graph.inputs[k].shape}
    interface = Interface(name, written, header.by_value, functools.partial(_demands, header))
    with tracing(None):
        graph, _ = optimize(_for_c(traced.graph), options.optimize, options.rounding, USER_RULES)
        made = object_file(Job(graph, options.rounding, in_place), interface, target)
    text = header.text(graph)
    stem.with_name(stem.name + ".o").write_bytes(made)
    stem.with_name(stem.name + ".h").write_text(text, encoding="utf-8")


def _merge_alternatives(traced: Traced) -> None:
    """C has one type for a result, so one whose type depends on the path gets the common one."""
    graph, results = traced.graph, list[Any](traced.graph.results)
    for position in sorted(traced.static_results):
        results.insert(position, None)
    left = iter(results)

    def merged(structure: trees.Structure) -> Any:
        if structure.is_leaf():
            return next(left)
        parts = [merged(child) for child in structure.children()]
        if structure.type is not trees.Alternatives:
            return dict(zip(structure.entries(), parts))
        tag, *options = parts
        if len({x.rank for x in options}) > 1:
            raise UnsupportedError(located("cannot export a result whose rank depends on data"))
        dtype = np.result_type(*(x.dtype for x in options))
        cases = [lambda x=x: [ops.cast(x, dtype=dtype)] for x in options]
        return ops.cond(tag, cases)[0]

    with resuming(graph):
        returned, traced.structure = trees.flatten(merged(traced.structure))
    graph.results, traced.static_results = [*returned, *left], {}


def _static(f: Compiled, traced: Traced, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments that are compiled in, by name."""
    leaves, structure = f._flatten(args, kwargs)
    dynamic = {parameter.leaf for parameter in traced.parameters}
    named = enumerate(zip(f._leaf_names(structure), leaves))
    return {name: x for k, (name, x) in named if k not in dynamic}


def _for_c(graph: Block) -> Block:
    """The graph with nothing left that needs Python or LAPACK, or an error that names it."""
    within: list[str] = []
    callers: dict[str, str] = {}

    class Standalone(Expander):
        def node(self, node: Node) -> Sequence[Value]:
            if node.op is NO_DOUBT:
                message = "the matrix is singular or nearly so, or its elements are out of range"
                ops.check(self(node.inputs[0]), ops.Failure(np.linalg.LinAlgError, message))
                return [ops.constant(True, BOOL)]
            is_bare_loop = node.op is ops.LOOP and len(node.outputs) == len(node.inputs)
            if (
                is_bare_loop and self.size(node.params["count"]) == 0
            ):  # It mended doubtful matrices.
                return list(map(self, node.inputs))
            target = node.params.get("target")
            if isinstance(target, Hook) and target.default is None:  # Nothing can be bound to it.
                return []
            if node.op is ops.LAPACK and within:
                callers[node.params["routine"]] = f", for {within[-1]}"
            within.extend(names := [node.op.name] * (node.op.expand is not None))
            outputs = super().node(node)
            del within[len(within) - len(names) :]
            return outputs

    graph = Standalone().graph(graph)
    for node in graph.walk():
        if node.op is ops.LAPACK:
            routine = node.params["routine"]
            problem = (
                f"LAPACK's {routine}{callers.get(routine, '')}. Only small matrices of fixed size "
                "are solved and factorised without it: fix their sizes with td.jit(f, shapes=...)"
            )
        elif node.op is ops.CALLBACK:
            problem = "Python at run time, as td.callback, print and a bound td.hook do"
        else:
            continue
        raise UnsupportedError(
            located(f"cannot export this line, which calls {problem}", node.source)
        )
    return graph


def _demands(header: Header, given: list[Reg]) -> Iterator[Demand]:
    """The tests by which a call from Python would choose this program."""
    traced = header.traced
    registers = dict(zip(traced.graph.inputs, given))

    def number(x: Value) -> Reg:
        register = registers[x]
        return code.pointer_to(register, x.dtype)[0] if register.type.pointer else register

    def size(n: Size) -> Reg:
        def divide(a: Any, b: Any) -> Reg:
            return scalar.floor_divide(code.integer(a), code.integer(b))

        return code.integer(sizes.fold(n, number, lambda x: code.maximum(x, 0), divide))

    def demand(holds: Reg, text: str) -> Demand:
        return Demand(holds, f"{header.name} was exported for arguments where {text}")

    for symbol in traced.graph.inputs[: len(traced.axes)]:
        yield demand(number(symbol) >= 0, f"{header.names[symbol]} >= 0")
    for n, relation, text in header.conditions():
        left = size(n)
        yield demand(
            left >= 0 if relation == ">=" else left.eq(0) if relation == "==" else left.ne(0), text
        )
    for x, pinned, text in header.pinned():
        yield demand(number(x).eq(code.const(pinned, number(x).dtype)), text)
