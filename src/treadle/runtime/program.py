"""A traced function made ready to run, on one of the back ends."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from treadle.backends.cpu.host.native import Native
from treadle.errors import TraceError, located
from treadle.graph.interpret import interpret
from treadle.graph.ir import Block
from treadle.graph.rounding import Rounding
from treadle.graph.verify import verify
from treadle.optimize.pipeline import optimize
from treadle.runtime.signature import MISMATCH, Traced
from treadle.tracing.outside.exports import CALL
from treadle.tracing.tracer import Form

BACKENDS = ("cpu", "reference")


@dataclass(frozen=True)
class Options:
    backend: str = "cpu"
    optimize: bool = True
    exact: bool = False
    fast_math: bool = False
    freeze: bool = False

    def __post_init__(self) -> None:
        if self.exact and self.fast_math:
            raise ValueError(located("exact=True forbids what fast_math=True allows; choose one"))

    @property
    def rounding(self) -> Rounding:
        return (
            Rounding.EXACT if self.exact else Rounding.FAST if self.fast_math else Rounding.DEFAULT
        )


def check_backend(backend: str) -> None:
    if backend not in BACKENDS:
        raise ValueError(located(f"backend must be one of {BACKENDS}, not {backend!r}"))


def _reference(graph: Block) -> Callable[..., list[Any]]:
    verify(graph)
    return lambda *arguments: [np.array(x, order="C") for x in interpret(graph, arguments)]


@contextmanager
def running(traced: Traced, leaves: Sequence[Any]) -> Iterator[None]:
    """Let the Python that a run calls find the call's objects."""
    token = CALL.set(leaves)
    try:
        yield
    finally:
        CALL.reset(token)
    if traced.outside.recheck is not None:
        traced.outside.recheck(leaves)


class Program:
    """One specialisation. `run` takes the graph's arguments; a call takes the caller's leaves."""

    def __init__(self, traced: Traced, options: Options) -> None:
        self.traced, self.options = traced, options
        self.bind = traced.binder()
        self.graph, self.search = optimize(traced.graph, options.optimize, options.rounding)
        self.returned = len(traced.graph.results) - len(traced.written)
        self.native: Native | None = None
        if options.backend == "cpu":
            inputs = [len(traced.axes) + k for k in traced.written]
            pairs = enumerate(inputs, start=self.returned)
            in_place = {result: k for result, k in pairs if self.graph.inputs[k].shape}
            self.native = Native(self.graph, options.rounding, in_place)
        self.run = self.native.run if self.native else _reference(self.graph)
        self.gather = traced.outside.gather
        self.second_runs: list[Program] = []  # See `aftermath`.
        self.is_single = traced.structure.is_leaf() and not (
            traced.static_results or traced.numbers or traced.assemble
        )
        self._runs_plainly = not (traced.written or traced.outside.reaches_out)

    def __call__(
        self, leaves: Sequence[Any], finish: Any = None, given: Sequence[Any] | None = None
    ) -> Any:
        """The function's result, or `MISMATCH`, for the leaves that `gather` gave.

        `given` has the caller's own object for each, and `finish` converts each new array.
        """
        arguments = self.bind(leaves)
        if arguments is MISMATCH:
            return MISMATCH
        if self._runs_plainly:
            results = self.run(*arguments)
        else:
            results = self._run_with_effects(arguments, leaves, given or leaves)
        if self.is_single and finish is None:
            return results[0] if results[0].ndim else results[0][()]
        return self.traced.result(results, given or leaves, finish)

    def refuse_unsafe_writes(self, leaves: Sequence[Any]) -> None:
        parameters = [x for x in self.traced.parameters if x.form is Form.ARRAY]
        # The script has seen to it that no two are the same, so only views can overlap.
        views = [x for x in parameters if leaves[x.leaf].base is not None]
        for target in (self.traced.parameters[k] for k in self.traced.written):
            array = leaves[target.leaf]
            if not array.flags.writeable:
                raise ValueError(
                    located(f"the function writes to {target.name}, which is read-only")
                )
            for other in parameters if array.base is not None else views:
                neighbour = leaves[other.leaf]
                if other is not target and np.shares_memory(array, neighbour):
                    raise TraceError(
                        located(
                            f"the function writes to {target.name}, which overlaps {other.name} "
                            "in memory. Pass a copy of one of them."
                        )
                    )

    def _run_with_effects(
        self, arguments: Sequence[Any], leaves: Sequence[Any], given: Sequence[Any]
    ) -> list[Any]:
        if self.traced.written:
            self.refuse_unsafe_writes(leaves)
        targets = [self.traced.parameters[k] for k in self.traced.written]
        with running(self.traced, given):
            results = self.run(*arguments)
        for target, result in zip(targets, results[self.returned :]):
            if result is not leaves[target.leaf]:
                leaves[target.leaf][...] = result
        return results[: self.returned]
