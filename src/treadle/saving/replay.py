"""A loaded graph as a function that can be traced.

Tracing it copies the graph, so a loaded function is a compiled function like any other: it nests,
differentiates, takes tensors and explains itself with no code of its own for any of that.
"""

from __future__ import annotations

import inspect
from collections.abc import Container
from typing import Any

import numpy as np

from treadle.errors import ShapeError, TraceError, located
from treadle.graph import ops, sizes
from treadle.graph.ir import Block, Value
from treadle.graph.rewrite import Rewriter
from treadle.graph.sizes import Size
from treadle.runtime.compiled import Compiled
from treadle.runtime.program import Options
from treadle.saving.container import Contents
from treadle.saving.static import PLAIN, Fixed
from treadle.tracing import trees
from treadle.tracing.operands import conform, describe, lift, require, result_type, value_of
from treadle.tracing.orders import Order
from treadle.tracing.trace import Guard, current
from treadle.tracing.tracer import Form, Tracer, wrap


class Input:
    """An argument that is a run-time value. `example` is its shape, or a scalar's value."""

    def __init__(
        self, value: Value, example: Any, equals: Size | None, flags: Container[str]
    ) -> None:
        self.value, self.example, self.equals = value, example, equals
        self.weak = "weak" in flags  # The example was a Python number.
        self.pinned = "pinned" in flags  # Only the example's own value will do.
        self.written = "written" in flags
        self.order: Order | None = None  # Set if it decided what a write reaches.

    def stand_in(self) -> Any:
        if self.order is not None:
            return np.zeros(self.example, self.value.dtype, "F" if self.order == "F" else "C")
        if self.value.shape:
            return np.broadcast_to(np.zeros((), self.value.dtype), self.example)
        return self.example.item() if self.weak else self.example


class Replay:
    """The function. `arguments` holds, by parameter, a pytree of `Input`s and `Fixed`s."""

    def __init__(
        self,
        name: str,
        signature: inspect.Signature,
        arguments: dict[str, Any],
        graph: Block,
        axes: list[tuple[int, int]],
        guards: list[Guard],
        result: trees.Structure,
        static_results: dict[int, Any],
    ) -> None:
        self.__name__ = self.__qualname__ = name
        self.__signature__, self.arguments = signature, arguments
        self.graph, self.axes, self.guards = graph, axes, guards
        self.result, self.static_results = result, static_results
        self.numbers: set[int] = set()  # The results that are Python numbers.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = self._match(args, kwargs)
        values = [self._typed(*each) for each in given]
        copy = Rewriter()
        for symbol, (k, axis) in zip(self.graph.inputs, self.axes):
            copy.replaced[symbol] = ops.size_value(values[k].shape[axis])
        copy.replaced |= {x.value: value for (_, x, _), value in zip(given, values)}
        for (name, wanted, _), value in zip(given, values):
            copy.replaced[wanted.value] = self._fitted(name, wanted, value, copy)
        for guard in self.guards:
            size = ops.size_value(copy.size(guard.size))
            holds = {"==": ops.eq, "!=": ops.ne, ">=": ops.le}[guard.relation](0, size)
            self._demand(holds, f"{guard.size} {guard.relation} 0")
        copy.run(self.graph.nodes)
        results = [copy(x) for x in self.graph.results]
        for name, wanted, tracer in reversed(given):
            if wanted.written:
                tracer.assign(conform(results.pop(), tracer.dims, name))
        return self.assemble(
            [wrap(x, Form.PYTHON if k in self.numbers else None) for k, x in enumerate(results)]
        )

    def assemble(self, results: list[Any]) -> Any:
        """The function's result, from what stands for each of its arrays."""
        for position, leaf in sorted(self.static_results.items()):
            results.insert(position, leaf)
        return self.result.unflatten(results)

    def settled(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """The arguments, with each static object compared and replaced by what stands for it."""
        try:
            bound = self.__signature__.bind(*args, **kwargs)
        except TypeError:
            return args, kwargs  # The call itself says what is wrong.
        for parameter, argument in bound.arguments.items():
            wanted, given = (_by_name(x, parameter) for x in (self.arguments[parameter], argument))
            for name, leaf in wanted.items():
                if isinstance(leaf, Fixed) and type(given.get(name)) not in PLAIN:
                    if (text := leaf.objection(given[name])) is not None:
                        raise TraceError(self._error(f"{name}={leaf}", text))
                    given[name] = leaf
            bound.arguments[parameter] = trees.flatten(argument)[1].unflatten(given.values())
        return bound.args, bound.kwargs

    def _match(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> list[tuple[str, Input, Tracer]]:
        """The name, the saved input and the argument for each of the graph's parameters."""
        bound = self.__signature__.bind(*args, **kwargs)
        bound.apply_defaults()
        matched = []
        for parameter, saved in self.arguments.items():
            # By name, since a dict's order and a record's class are no part of what was saved.
            wanted, given = (_by_name(x, parameter) for x in (saved, bound.arguments[parameter]))
            if wanted.keys() != given.keys():
                raise TraceError(self._error(f"{parameter} holding {list(wanted)}", list(given)))
            if _nones(saved) != _nones(argument := bound.arguments[parameter]):  # `()` is not None.
                raise TraceError(self._error(f"{parameter} of another structure", repr(argument)))
            for name, leaf in wanted.items():
                if isinstance(leaf, Input):
                    matched.append((name, leaf, lift(given[name])))
                elif (text := leaf.objection(given[name])) is not None:
                    raise TraceError(self._error(f"{name}={leaf}", text))
        return matched

    def _typed(self, name: str, wanted: Input, given: Tracer) -> Value:
        dtype, rank = wanted.value.dtype, wanted.value.rank
        # A number may be any that the saved dtype holds: 1 for 1.0, but not 0.5 for an integer.
        if given.dtype != dtype and (given.ndim or result_type(given, dtype) != dtype):
            raise TraceError(self._error(f"{name} of dtype {dtype}", given.dtype))
        if given.ndim != rank:
            raise ShapeError(self._error(f"{name} with {rank} axes", describe(given.dims)))
        if wanted.order is not None:
            current().order_matters = True
            if not given.lies_in(wanted.order):
                raise TraceError(self._error(f"{name} laid out as its example was", "otherwise"))
        return value_of(given, dtype)

    def _fitted(self, name: str, wanted: Input, value: Value, copy: Rewriter) -> Value:
        """The argument in the shape that the graph gives it, if the graph takes it at all."""
        if wanted.equals is not None:
            equal = ops.eq(value, ops.size_value(copy.size(wanted.equals)))
            self._demand(equal, f"{name} == {wanted.equals}")
        if wanted.pinned:
            known = current().concrete(value)
            if known is None or known.tobytes() != wanted.example.tobytes():
                raise ShapeError(self._error(f"{name} == {wanted.example}", known))
        shown = ", ".join(sizes.show(n, lambda x: x.name or "?") for n in wanted.value.shape)
        what = f"{self.__name__} was saved for {name} of shape ({shown})"
        return conform(value, copy.shape(wanted.value.shape), what)

    def _demand(self, holds: Value, condition: str) -> None:
        """Refuse arguments for which the original function might have gone another way."""
        message = f"{self.__name__} was saved for arguments where {condition}"
        known = current().concrete(holds)
        if known is None:
            require(holds, ShapeError, message.replace("{", "{{").replace("}", "}}"))
        elif not known:
            raise ShapeError(located(message + ". Save it again with an example like this call."))

    def _error(self, wanted: str, given: object) -> str:
        return located(f"{self.__name__} was saved for {wanted}, not {given}")


class SavedFunction(Compiled):
    """What `td.load` returns. One compile serves all the sizes that it takes."""

    def __init__(self, replay: Replay, options: Options, file: Contents) -> None:
        super().__init__(replay, options, dynamic=True)
        self._replay, self._file = replay, file
        self._disabled = False  # There is no plain Python to run instead.
        leaves = trees.flatten(replay.arguments)[0]
        self._takes_objects = any(isinstance(x, Fixed) and not x.is_plain for x in leaves)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._takes_objects:  # On every call, since an object can change.
            args, kwargs = self._replay.settled(args, kwargs)
        return Compiled.__call__(self, *args, **kwargs)

    def _example(self) -> dict[str, Any]:
        """Arguments of the types and sizes that it was saved with, to compile for."""
        arguments: dict[str, Any] = trees.tree_map(
            lambda x: x.stand_in() if isinstance(x, Input) else x, self._replay.arguments
        )
        return arguments

    def __reduce__(self) -> Any:
        from treadle.saving.functions import from_bytes  # It makes these, and a pickle calls it.

        return from_bytes, (self._file.as_bytes(), self._name, self._options.backend)


def _nones(tree: Any) -> set[Any]:
    leaves, structure = trees.flatten(tree, lambda x: x is None)
    return {name for name, x in zip(trees.leaf_names(structure, ""), leaves) if x is None}


def _by_name(tree: Any, root: str) -> dict[str, Any]:
    leaves, structure = trees.flatten(tree)
    return dict(zip(trees.leaf_names(structure, root), leaves))
