"""The end of a trace: what the graph must give, for the result and for the changes outside."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.graph.dtypes import is_supported
from treadle.graph.ir import Block, values_in
from treadle.runtime.signature import Outside, Traced
from treadle.tracing import trees
from treadle.tracing.foreign import is_tensor
from treadle.tracing.operands import is_python_number, lift
from treadle.tracing.outside import changes, loans, rechecks
from treadle.tracing.outside.exports import Exporter, Run, final, from_leaves
from treadle.tracing.outside.proxies import Proxy
from treadle.tracing.outside.script import Ref
from treadle.tracing.source import choices, lists, state
from treadle.tracing.tensors import found_in
from treadle.tracing.trace import current
from treadle.tracing.tracer import Tracer, form_of, wrap

_STATIC = (str, bytes, int, type, enum.Enum)


def is_array_like(x: Any) -> bool:
    """Whether a leaf of a pytree is an array or a number of the graph."""
    if type(x) is int:  # One that is too large for 64 bits is left as it is.
        return form_of(x) is not None
    if isinstance(x, Tracer) or hasattr(type(x), "__traced__"):
        return True
    return not isinstance(x, Proxy) and (
        form_of(x) is not None or is_python_number(x) or is_tensor(x)
    )


def conclude(graph: Block, result: Any, by_value: bool) -> Traced:
    """Give the graph its results. `by_value`, no array among them shares another's memory."""
    world = current().world
    exporter, pending = Exporter(by_value=by_value), changes.pending(world)
    exporter.outlives = True
    commit = changes.making(exporter, pending)
    holders = [change.owner for change in pending if "(argument " in change.owner.path]
    if holders and current().torch is not None:
        _expect_growth(exporter, holders)
    build = exporter.add(result)
    graph.results = list(exporter.finish())
    loans.conclude(world, [ref.value for ref in exporter.named])
    recheck = rechecks.recheck(world)
    outside = Outside(
        reaches_out=world.reaches_out or recheck is not None,
        changes=[change.name for change in pending],
        calls=list(dict.fromkeys(world.python_calls)),
        recheck=recheck,
    )
    stands_alone = not pending and (by_value or not exporter.shares)
    if stands_alone and (traced := _as_tree(graph, result, outside, by_value)) is not None:
        return traced
    objects = from_leaves(exporter)

    def assemble(arrays: Sequence[Any], leaves: Sequence[Any], finish: Any) -> Any:
        run = Run(arrays, objects(leaves), finish)
        made = build(run)
        commit(run if finish is None else run.finishing(None))  # What is stored keeps its kind.
        return made

    return Traced(graph, [], [], [], [], trees.flatten(None)[1], assemble=assemble, outside=outside)


def _expect_growth(exporter: Exporter, holders: list[Ref]) -> None:
    """Tensors that are left in an argument are mostly a cache, whose length will change."""
    trace = current()
    lengths = (n for views in exporter.views.values() for x in views for n in x.dims)
    axes = [(x, ref) for x, ref in trace.world.spelling.items() if x.low is not None]
    held = [x for x, ref in axes if any(map(ref.is_under, holders))]
    growing = [x for x in [*values_in(lengths), *held] if trace.examples.get(x) != 1]
    # The mask that goes with a sequence is as long as that is.
    now = {trace.examples.get(x) for x in growing}
    masks = [x for x, ref in axes if ref.code.startswith("leaves") and ref.value in now]
    trace.loop_lengths.update(growing + masks)


def _as_tree(graph: Block, result: Any, outside: Outside, by_value: bool) -> Traced | None:
    """A result that is a pytree of new arrays and of constants: quick to make, and fit to save."""
    leaves, structure = trees.flatten(result, _is_special)
    leaves = list(map(final, leaves))
    if not by_value and isinstance(result, dict) and hasattr(result, "__dataclass_fields__"):
        return None  # It may have items that are not among its fields.
    if any(_is_special(x) and not choices.holds_numbers(x) for x in leaves):
        return None
    if not by_value and found_in([choices.flattened(x)[1] for x in leaves if _is_special(x)]):
        return None
    if any(map(choices.holds_numbers, leaves)):
        leaves, structure = trees.flatten(structure.unflatten(map(_alternatives, leaves)))
    static = {
        k: x for k, x in enumerate(leaves) if isinstance(x, enum.Enum) or not is_array_like(x)
    }
    if not all(isinstance(x, _STATIC) for x in static.values()):
        return None
    arrays = [x for k, x in enumerate(leaves) if k not in static]
    tracers = [lift(x) for x in arrays]
    tensors = frozenset(k for k, x in enumerate(arrays) if is_tensor(x))
    graph.results = [x.value for x in tracers]
    numbers = frozenset(k for k, x in enumerate(tracers) if x.weak)
    return Traced(graph, [], [], [], [], structure, static, numbers, None, outside, tensors)


def _is_special(x: Any) -> bool:
    if type(x) is np.ndarray:
        return not is_supported(x.dtype)
    if trees.has_attributes(x):
        return True
    stands_in = isinstance(x, choices.Choice | Proxy | state.Container)
    stands_in |= hasattr(type(x), "__finished__")
    return stands_in or lists.is_growing(x)


def _alternatives(x: Any) -> Any:
    if not isinstance(x, choices.Choice):
        return x
    tag, options = choices.flattened(x)
    arrays = [lift(option) for option in options]
    return trees.Alternatives([y.form for y in arrays], wrap(tag), *(wrap(y.value) for y in arrays))
