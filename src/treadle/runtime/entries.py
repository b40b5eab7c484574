"""Which programs get a native entry, in place of the Python that checks and makes each call."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treadle.backends.artifact import Check
from treadle.backends.cpu.host import guard_pages, native
from treadle.backends.cpu.host.entry import Input, Signature, native_entry
from treadle.graph.dtypes import FLOAT64, INT64
from treadle.runtime.program import Program
from treadle.runtime.signature import MISMATCH, Parameter, Traced
from treadle.tracing import trees
from treadle.tracing.tracer import Form

_MOST_PROGRAMS = 4
_MOST_PARAMETERS = 64
_AS_FORM = {Form.PYTHON: ".item()", Form.SCALAR: "[()]", Form.ARRAY: ""}
_NUMBERS = {INT64: int, FLOAT64: float}


def entries_for(programs: Sequence[Program], arguments: Sequence[Any]) -> list[Callable[..., Any]]:
    """One for each program, or none: a call must go to the first that fits, as it did before."""
    if len(programs) > _MOST_PROGRAMS or not all(map(_can_have_one, programs)):
        return []
    return [_entry(program, list(map(type, arguments))) for program in programs]


def _class_of(x: Parameter) -> type | None:
    if x.form is Form.PYTHON:
        return _NUMBERS.get(x.dtype)
    return np.ndarray if x.form is Form.ARRAY else x.dtype.type


def _can_have_one(program: Program) -> bool:
    traced, outside = program.traced, program.traced.outside
    has_effects = outside.reaches_out or outside.generators
    if program.options.backend != "cpu" or guard_pages.is_on() or has_effects:
        return False
    artifact, parameters = program.executable.artifact, traced.parameters
    assert artifact is not None
    return (
        len(parameters) <= _MOST_PARAMETERS
        and all(_class_of(x) and x.pinned is None and x.order is None for x in parameters)
        and all(parameters[k].shape for k in traced.written)
        and all(isinstance(site, Check) for site in artifact.sites)
        and not artifact.lengths
        and native.loaded(program.run).room <= native.LEAST_ROOM
    )


def _entry(program: Program, classes: list[type]) -> Callable[..., Any]:
    traced = program.traced
    values = traced.graph.inputs[len(traced.axes) :]
    signature = Signature(
        classes,
        traced.outside.unchecked_gather(),
        traced.graph,
        traced.axes,
        [
            Input(x.leaf, _class_of(x) or object, value, x.equals, k in traced.written)
            for k, (x, value) in enumerate(zip(traced.parameters, values))
        ],
        [(guard.size, guard.relation) for guard in traced.guards],
        None if program.is_single else _finishing(traced, program.returned),
        program.is_exposed,
    )
    return native_entry(signature, native.loaded(program.run), MISMATCH)


def _finishing(traced: Traced, count: int) -> Callable[..., Any]:
    """`Traced.result` as one expression, which is several times as quick."""
    if traced.assemble or traced.tensors:
        return lambda leaves, *results: traced.result(results, leaves)
    scope: dict[str, Any] = {}
    places, results = itertools.count(), iter(range(count))

    def constant(x: Any) -> str:
        scope[name := f"c{len(scope)}"] = x
        return name

    def leaf(form: Form | None = None) -> str:
        if (place := next(places)) in traced.static_results:
            return constant(traced.static_results[place])
        k = next(results)
        if form is None:
            is_array = traced.graph.results[k].shape
            form = Form.PYTHON if k in traced.numbers else Form.ARRAY if is_array else Form.SCALAR
        return f"r{k}{_AS_FORM[form]}"

    def spelt(tree: trees.Structure) -> str:
        if tree.is_leaf():
            return leaf()
        if tree.type is trees.Alternatives:
            tag, (*options, last) = leaf(Form.PYTHON), [leaf(Form(x)) for x in tree.entries()[1:]]
            return "".join(f"{x} if {tag} == {k} else " for k, x in enumerate(options)) + last
        parts = f"({''.join(spelt(child) + ', ' for child in tree.children())})"
        if tree.type in (tuple, type(None)):
            return parts if tree.type is tuple else "None"
        return f"{constant(tree.one_level())}.unflatten({parts})"

    names = ", ".join(f"r{k}" for k in range(count))
    return eval(f"lambda leaves, {names}: {spelt(traced.structure)}", scope)  # type: ignore[no-any-return]
