"""What the public transformations share: tracing into a block, and the function they return."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from treadle.errors import TraceError, located
from treadle.graph.build import building
from treadle.graph.ir import Block, Value
from treadle.runtime.compiled import Compiled
from treadle.runtime.program import Options
from treadle.runtime.results import is_array_like
from treadle.tracing import tensors, trees
from treadle.tracing.operands import promoted
from treadle.tracing.source.merging import Merge, Outcome, Scope
from treadle.tracing.trace import current
from treadle.tracing.tracer import Tracer, wrap
from treadle.transforms.custom import alike


class Tree:
    """A pytree taken apart: its arrays and numbers as tracers, and the rest as it is."""

    def __init__(self, tree: Any) -> None:
        self.leaves, self.structure = trees.flatten(tree)
        self.places = [k for k, leaf in enumerate(self.leaves) if is_array_like(leaf)]
        self.arrays = [promoted(self.leaves[k]) for k in self.places]

    @property
    def values(self) -> list[Value]:
        return [x.value for x in self.arrays]

    def names(self, root: str) -> list[str]:
        names = trees.leaf_names(self.structure, root)
        return [names[k] for k in self.places]

    def holding(self, arrays: Sequence[Any]) -> Any:
        """The same tree with other things in the places of its arrays."""
        leaves = list(self.leaves)
        for k, x in zip(self.places, arrays, strict=True):
            leaves[k] = tensors.like(leaves[k], x)
        return self.structure.unflatten(leaves)

    def wrapping(self, values: Sequence[Value]) -> Any:
        return self.holding([wrap(x) for x in values])

    def spread(self, prefix: Any) -> list[Any] | None:
        """For each array, the leaf above it in a prefix of this tree. None is a leaf there."""
        leaves, structure = trees.flatten(prefix, lambda x: x is None)
        try:
            parts = structure.flatten_up_to(self.structure.unflatten(range(len(self.leaves))))
        except ValueError:
            return None
        found = {k: leaf for leaf, part in zip(leaves, parts) for k in trees.flatten(part)[0]}
        return [found[k] for k in self.places]

    def matching(self, other: Any, what: str) -> list[Any]:
        """What another tree of this structure has in the places of the arrays."""
        leaves = trees.leaves_like(self.structure, other)
        if leaves is None:
            want, have = map(trees.describe, (self.structure, trees.flatten(other)[1]))
            raise TraceError(located(f"{what} must have the structure {want}, but has {have}"))
        return [leaves[k] for k in self.places]


@dataclass(eq=False, repr=False)
class Body:
    """A function traced into a block, whose last results are what it changed outside itself."""

    block: Block
    merge: Merge
    count: int  # Of its own results.

    def finish(self, outputs: Sequence[Value]) -> list[Value]:
        """Make those changes, given a value for each of the block's results. Returns the others."""
        self.merge.finish(outputs[self.count :])
        return list(outputs[: self.count])

    def refuse_writes(self, who: str) -> None:
        # A lone bool is a note that the tracer keeps about an array, not one of the user's.
        if any(box.value.shape or box.value.dtype != bool for box in self.merge.boxes):
            raise TraceError(located(f"{who} cannot write to an array from outside itself"))
        for layout in self.merge.layouts.values():
            raise TraceError(located(f"{who} cannot change {layout.name}. Return the new value."))
        del self.block.results[self.count :]


def trace_body(
    function: Callable[[list[Tracer]], Sequence[Any]], like: Sequence[Tracer], once: bool = False
) -> Body:
    """Trace a function of arrays of its own, which have the types of these. It may run `once`."""
    merge, outcome = Merge(Scope([function] if once else [])), Outcome()
    with building([alike(x.value) for x in like]) as block, merge.recording(outcome):
        outcome.block = block
        current().world.once.update([block] * once)
        given = [wrap(value, x.form) for value, x in zip(block.inputs, like)]
        results = [x if isinstance(x, Value) else promoted(x).value for x in function(given)]
    block.results = results + merge.pack([outcome])[0].values
    return Body(block, merge, len(results))


class Transformed(Compiled):
    """The compiled function that a transformation gives.

    `remake` is the call that made it, for `pickle`.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        remake: functools.partial[Any],
        signature: inspect.Signature | None = None,
    ) -> None:
        inner = remake.args[0]
        if not callable(inner):
            name = getattr(remake.func, "__name__", "")
            raise TypeError(located(f"{name} needs a function, not {type(inner).__name__}"))
        functools.update_wrapper(function, inner, updated=())
        vars(function).update({} if signature is None else {"__signature__": signature})
        if isinstance(inner, Compiled):
            shapes = inner._shapes if signature is None else None
            super().__init__(function, inner._options, shapes, inner._dynamic, inner._hooks)
        else:
            super().__init__(function, Options())
        self._remake = remake
        self._settings = repr((remake.func, remake.args[1:], remake.keywords))
        self._disabled = False  # There is no plain Python to run instead.

    def inlining_reads(self) -> list[str]:
        return ["{}._remake.args[0]", "{}._settings"]

    def __reduce__(self) -> Any:
        by_name = super().__reduce__()
        return by_name if isinstance(by_name, str) else (self._remake, ())
