"""`td.save` and `td.load`: a function, its signature and its weights in one file."""

from __future__ import annotations

import inspect
import io
import json
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from treadle.backends import garbage
from treadle.backends.fingerprint import vouch
from treadle.errors import FormatError, UnsupportedError, located
from treadle.graph.dtypes import INT64, Array
from treadle.graph.ir import Block, values_in
from treadle.graph.sizes import Expr
from treadle.graph.verify import verify
from treadle.runtime.binding import Argument
from treadle.runtime.collector import rare_collections
from treadle.runtime.compiled import Compiled, is_dynamic, plain_leaf
from treadle.runtime.program import Options, check_backend
from treadle.runtime.signature import Traced
from treadle.runtime.specialise import ByPath, Call, trace_call
from treadle.saving import container, proved
from treadle.saving.bounds import confined
from treadle.saving.graphs import Reader, Writer, expect, portable
from treadle.saving.replay import Input, Replay, SavedFunction
from treadle.saving.static import Fixed
from treadle.tracing import trees
from treadle.tracing.operands import is_python_number
from treadle.tracing.orders import strides_of
from treadle.tracing.outside.world import Frozen, Habits
from treadle.tracing.trace import Guard, tracing
from treadle.tracing.tracer import Form

_Parameter = inspect.Parameter


def save(path: str | os.PathLike[str], f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Write `f`, traced for these example arguments, to one file with its weights.

    The saved function takes the examples' dtypes and ranks, at any sizes that `f` does not itself
    depend on. Its static arguments, such as strings and bools, stay as they are here.
    """
    if not callable(f):
        raise TypeError(located(f"save needs a path, then a function, not {type(f).__name__}"))
    compiled = f if isinstance(f, Compiled) else Compiled(f, Options())
    traced, leaves = trace_for_any_size(compiled, args, kwargs, "save")
    writer, arguments = Writer(), compiled._binding.spelled_out(args, kwargs)
    graph = writer.block(portable(traced.graph))
    function = {
        "name": getattr(f, "__name__", type(f).__name__),
        "options": {k: getattr(compiled._options, k) for k in ("optimize", "exact", "fast_math")},
        "parameters": [_parameter(x, writer) for x in arguments],
        "leaves": _leaves(traced, leaves, writer),
        "axes": traced.axes,
        "guards": [[writer.param(guard.size), guard.relation] for guard in traced.guards],
        "result": writer.tree(traced.structure),
        "static_results": [[k, _static_result(x)] for k, x in traced.static_results.items()],
        "numbers": sorted(traced.numbers),
        "graph": graph,
        "constants": writer.constants,
    }
    with tracing(None):  # Better to fail here than to leave a file that will not open.
        _opened(json.loads(json.dumps(function)), writer.tensors, None)
    container.write(Path(path), function, writer.tensors)


def load(path: str | os.PathLike[str], *, backend: str | None = None) -> SavedFunction:
    """The compiled function in a file that `save` wrote. The file is not needed afterwards.

    Raises `FormatError` if the file is damaged or comes from a newer release.
    """
    check_backend(backend)
    with open(Path(path), "rb") as file:
        return _loaded(container.read(file, os.fspath(path)), os.fspath(path), backend)


def from_bytes(data: bytes, path: str, backend: str | None) -> SavedFunction:
    """`load`, given the file's contents. Pickles name this function."""
    return _loaded(container.read(io.BytesIO(data), path), path, backend)


def _loaded(file: container.Contents, path: str, backend: str | None) -> SavedFunction:
    try:
        function, tensors, checksum = container.parse(file, path)
        try:
            with tracing(None), rare_collections(), garbage.given_back():
                replay = _opened(function, tensors, checksum)
        finally:
            if checksum is not None:
                checksum.confirm()
        options = function["options"]
        optimize, exact = bool(options["optimize"]), bool(options["exact"])
        chosen = Options(backend, optimize, exact, bool(options.get("fast_math")))
    except (FormatError, MemoryError):
        raise
    except Exception as error:  # Whatever a reader runs into, it is the file that is at fault.
        reason = str(error)[:200] if isinstance(error, ValueError) else type(error).__name__
        raise FormatError(f"{path} is damaged, or comes from a newer release: {reason}") from error
    return SavedFunction(replay, chosen, file)


def trace_for_any_size(
    f: Compiled, args: tuple[Any, ...], kwargs: dict[str, Any], verb: str
) -> tuple[Traced, list[Any]]:
    leaves, structure = f._flatten(args, kwargs)
    leaves, names = list(map(plain_leaf, leaves)), f._leaf_names(structure)
    f._declared.check({name: np.shape(x) for name, x in zip(names, leaves) if is_dynamic(x)})
    call = Call(f._function, leaves, structure, names, f._declared, dynamic=True)
    try:
        traced = trace_call(call, Habits(), Frozen())
    except ByPath:
        problem = "changes a list, a dict or a dataclass among its arguments"
    else:
        outside = traced.outside
        if outside.changes:
            problem = (
                f"assigns to {outside.changes[0]}. Take its state as an argument, and return it"
            )
        elif outside.has_effects:
            problem = "calls {}, at {}\nThe file would hold no Python".format(*outside.calls[0])
        elif traced.assemble:
            problem = "returns an object, or a result whose structure depends on data. "
            problem += "Return arrays and numbers, such as np.array(items) for a list that grows"
        else:
            return traced, leaves
    raise UnsupportedError(located(f"cannot {verb} a function that {problem}"))


def _parameter(argument: Argument, writer: Writer) -> dict[str, Any]:
    leaves, structure = trees.flatten(argument.value)
    entry = {"name": argument.name, "tree": writer.tree(structure), "keyword": argument.is_keyword}
    defaults, own = trees.flatten(argument.default)
    numbers = all(is_python_number(x) and is_dynamic(x) for x in defaults)
    if numbers and own == structure and all(np.ndim(x) == 0 for x in leaves):
        entry["default"] = writer.param(tuple(defaults))
    return entry


def _leaves(traced: Traced, leaves: list[Any], writer: Writer) -> list[dict[str, Any]]:
    dynamic = {parameter.leaf for parameter in traced.parameters}
    fixed = (None if k in dynamic else Fixed.of(x) for k, x in enumerate(leaves))
    entries: list[dict[str, Any]] = [
        {"fixed": x.text, "digest": x.digest} if x else {} for x in fixed
    ]
    for k, parameter in enumerate(traced.parameters):
        example = np.asarray(leaves[parameter.leaf])
        entries[parameter.leaf] = {
            "example": writer.param(example.shape or example.item()),
            "equals": writer.param(parameter.equals),
            "flags": ["weak"] * (parameter.form is Form.PYTHON)
            + ["pinned"] * (parameter.pinned is not None)
            + ["written"] * (k in traced.written),
        }
        if parameter.order is not None:
            entries[parameter.leaf]["order"] = writer.param(parameter.order)
    return entries


def _static_result(x: Any) -> Any:
    if not isinstance(x, bool | str):
        raise UnsupportedError(located(f"cannot save a function that returns a {type(x).__name__}"))
    return x


def _opened(
    function: dict[str, Any], tensors: dict[str, Array], checksum: container.Checksum | None
) -> Replay:
    """Rebuild what `save` wrote, with a graph that has been proved safe, now or before."""
    found = checksum and proved.fetch(checksum.claimed)
    if checksum and not found:
        checksum.confirm()
    reader = Reader(function["constants"], tensors)
    if checksum:
        for name, value in reader.constants.items():
            vouch(value, f"{checksum.claimed} {name}")
    if not found:
        graph = reader.block(function["graph"])
        verify(graph, blame="the file's writer")
        replay = _replay(function, graph, reader)
        replay.graph = confined(graph, len(replay.axes), replay.guards)
        garbage.end_stage()
        if not (found := checksum and proved.keep(checksum.claimed, replay.graph, reader)):
            return replay
        del graph, replay
        garbage.end_stage()
    # The first load reads it back too, so that its compile is the one that later loads look for.
    again = Reader(found.constants, found.tensors)
    again.constants |= {f"file {name}": value for name, value in reader.constants.items()}
    return _replay(function, again.block(found.graph), again)


def _replay(function: dict[str, Any], graph: Block, reader: Reader) -> Replay:
    """The function around a graph that `reader` has read. Their parts must fit each other."""
    count = len(function["axes"])
    values = iter(graph.inputs[count:])
    leaves: list[Input | Fixed] = []
    for entry in function["leaves"]:
        if "fixed" in entry:
            leaves.append(Fixed(entry["fixed"], entry.get("digest")))
            continue
        value, example = next(values), reader.param(entry["example"])
        equals = None if entry["equals"] is None else reader.size(entry["equals"])
        expect(equals is None or (value.dtype, value.shape) == (INT64, ()), "an argument")
        if value.shape:
            expect([type(n) for n in example] == [int] * value.rank, "an example's shape")
            expect(min(example) >= 0 and math.prod(filter(None, example)) < 2**58, "an example")
        else:
            expect(np.ndim(example := value.dtype.type(example)) == 0, "an example")
        leaves.append(leaf := Input(value, example, equals, entry["flags"]))
        if "order" in entry:
            leaf.order = reader.param(entry["order"])
            expect(len(strides_of(leaf.order or "C", value.shape) or ()) == value.rank, "an order")
    inputs = [x for x in leaves if isinstance(x, Input)]
    expect(next(values, None) is None, "the list of arguments")
    for symbol, (k, axis) in zip(graph.inputs, function["axes"]):
        expect(k >= 0 and inputs[k].value.shape[axis] == symbol.expr, "an axis")
    guards = [Guard(reader.param(size), relation, None) for size, relation in function["guards"]]
    for guard in guards:
        expect(isinstance(guard.size, Expr) and guard.relation in ("==", "!=", ">="), "a guard")
    mentioned = values_in([guard.size for guard in guards] + [x.equals or 0 for x in inputs])
    expect(set(mentioned) <= set(graph.inputs), "a guard")
    result, static = reader.tree(function["result"]), dict(function["static_results"])
    written = [(x.value.dtype, x.value.rank) for x in inputs if x.written]
    returned = graph.results[result.num_leaves - len(static) :]
    expect(len(graph.results) + len(static) == result.num_leaves + len(written), "the result")
    expect([(x.dtype, x.rank) for x in returned] == written, "a written argument")
    expect(static.keys() <= set(range(result.num_leaves)), "the result")
    signature, arguments = _signature(function["parameters"], leaves, reader)
    axes = [(k, axis) for k, axis in function["axes"]]
    replay = Replay(
        str(function["name"]), signature, arguments, graph, axes, guards, result, static
    )
    replay.numbers = set(function.get("numbers", ()))
    return replay


def _signature(
    entries: list[dict[str, Any]], leaves: list[Input | Fixed], reader: Reader
) -> tuple[inspect.Signature, dict[str, Any]]:
    """The signature, and for each parameter a pytree of what its leaves must be."""
    left, arguments, parameters = list(leaves), {}, []
    optional = True  # In Python, a positional parameter has a default only if all later ones do.
    for entry in reversed(entries):
        structure = reader.tree(entry["tree"])
        own = [left.pop() for _ in range(structure.num_leaves)][::-1]
        default: Any = structure.unflatten(own)
        arguments[entry["name"]] = default
        if any(isinstance(x, Input) for x in own):
            default = _Parameter.empty
            if "default" in entry:
                default = structure.unflatten(reader.param(entry["default"]))
        if not entry["keyword"]:
            optional = optional and default is not _Parameter.empty
            default = default if optional else _Parameter.empty
        kind = _Parameter.KEYWORD_ONLY if entry["keyword"] else _Parameter.POSITIONAL_OR_KEYWORD
        parameters.append(_Parameter(entry["name"], kind, default=default))
    expect(not left, "the list of parameters")
    return inspect.Signature(parameters[::-1]), dict(reversed(arguments.items()))
