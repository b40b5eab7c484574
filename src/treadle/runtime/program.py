"""A traced function made ready to run, on one of the back ends."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from treadle.backends.choice import BACKENDS
from treadle.backends.executable import Executable
from treadle.errors import Source, TraceError, UnsupportedError, located
from treadle.graph import cost, ops, sizes
from treadle.graph.analysis import source
from treadle.graph.draws import can_fail
from treadle.graph.dtypes import INT64
from treadle.graph.interpret import Interpreter
from treadle.graph.ir import Block, Node, Value, values_in
from treadle.graph.rounding import Rounding
from treadle.lazy import lazy
from treadle.passes.ranges import safe_gaps
from treadle.runtime.signature import MISMATCH, Traced
from treadle.tracing.gpu_arrays import GpuArray
from treadle.tracing.outside.exports import CALL
from treadle.tracing.outside.leases import Loan
from treadle.tracing.tracer import Form

# The arrays that a failed run has written, each with its old contents. See `aftermath`.
KEPT: ContextVar[list[tuple[Any, Any]] | None] = ContextVar("kept", default=None)
_SMALL_BYTES = 1 << 16
_SPARE: dict[str, list[Any]] = {}  # The last run's copies, whose memory the next may use,
_SPARE_BYTES = 64 << 20  # up to so much.
_WORK_FOR_A_BYTE = 4  # With so much work for each, copying the bytes is a small part of a call.


@dataclass(frozen=True)
class Options:
    backend: str | None = None
    optimize: bool = True
    exact: bool = False
    fast_math: bool = False
    freeze: bool = False
    fallback: bool = False

    def __post_init__(self) -> None:
        if self.exact and self.fast_math:
            raise ValueError(located("exact=True forbids what fast_math=True allows; choose one"))

    def chosen_for(self, traced: Traced) -> Options:
        return self if self.backend else replace(self, backend="cuda" if traced.on_gpu else "cpu")

    def check_reach(self, traced: Traced) -> None:
        if traced.on_gpu and self.backend not in (None, "cuda"):
            name = next(x.name for x in traced.parameters if x.on_gpu)
            problem = f'{name} is on a GPU, where backend="{self.backend}" cannot read it'
            raise UnsupportedError(located(f"{problem}. Move it, or name no back end."))

    @property
    def rounding(self) -> Rounding:
        return (
            Rounding.EXACT if self.exact else Rounding.FAST if self.fast_math else Rounding.DEFAULT
        )


def check_backend(backend: str | None) -> None:
    if backend is not None and backend not in BACKENDS:
        raise ValueError(located(f"backend must be one of {tuple(BACKENDS)}, not {backend!r}"))


@contextmanager
def running(traced: Traced, leaves: Sequence[Any], may_repeat: bool = False) -> Iterator[None]:
    """Lend a run its generators, and let the Python that it calls find the call's objects."""
    token = CALL.set(leaves)
    try:
        if traced.outside.generators:
            with Loan([leaves[k] for k in traced.outside.generators], may_repeat):
                yield
        else:
            yield
    finally:
        CALL.reset(token)
    if traced.outside.recheck is not None:
        traced.outside.recheck(leaves)


def _is_exposed(graph: Block, returned: int, as_written: bool) -> bool:
    """Whether a run may fail after a write to the caller's arrays, the results past `returned`.

    What is stored later may have been computed sooner, straight into the array.
    """
    failing = [k for k, node in enumerate(graph.nodes) if can_fail(node)]
    sooner = set(graph.nodes[: failing[-1] + 1] if failing else ())

    def starts_sooner(x: Value | None) -> bool:
        while x is not None and x.node not in sooner:
            x = source(x)
        return x is not None

    return bool(failing) and (as_written or any(map(starts_sooner, graph.results[returned:])))


def _before_writes(graph: Block, returned: int, lines: set[Source | None]) -> set[Node]:
    """The checks that come before every write, both in the graph and as the function is written."""
    writers = set()
    for result in graph.results[returned:]:
        x: Value | None = result
        while x is not None:
            writers.add(ops.unview(x)[0].node)
            x = source(x)
    first = itertools.takewhile(lambda node: node not in writers, graph.nodes)
    checks = (node for node in first if node.op in (ops.CHECK, ops.REQUIRE))
    return {node for node in checks if node.source in lines}


def _integer_checks(graph: Block) -> Block:
    """The checks outside loops that a graph's integer inputs decide, and what leads to them."""
    known, nodes = {x for x in graph.inputs if x.dtype == INT64 and not x.shape}, []
    for node in graph.nodes:
        if node.op.elementwise or node.op in (ops.SIZE, ops.CHECK, ops.REQUIRE):
            is_whole = not node.output.shape and node.output.dtype.kind in "bi"
            if is_whole and all(x in known or x.data is not None for x in node.reads()):
                known.add(node.output)
                nodes.append(node)
    needed, kept = set[Value](), []
    for node in reversed(nodes):
        if node.effect or node.output in needed:
            needed.update(node.reads())
            kept.append(node)
    return Block([x for x in graph.inputs if x in needed], kept[::-1], [])


class Program:
    """One specialisation. `run` takes the graph's arguments; a call takes the caller's leaves."""

    def __init__(self, traced: Traced, options: Options) -> None:
        self.traced, self.options = traced, options.chosen_for(traced)
        self.on_gpu = traced.on_gpu
        self.bind = traced.binder()
        self.returned = len(traced.graph.results) - len(traced.written)
        self.gather = traced.outside.gather
        self.second_runs: dict[bool, list[Program]] = {}  # See `aftermath`.
        self.is_single = (
            not self.on_gpu
            and traced.structure.is_leaf()
            and not (traced.static_results or traced.numbers or traced.tensors or traced.assemble)
        )
        self._arrays = [x for x in traced.parameters if x.form is Form.ARRAY]
        self._targets = [traced.parameters[k] for k in traced.written]
        outside = traced.outside
        self._runs_plainly = not (traced.written or outside.reaches_out or outside.generators)
        changes = outside.changes or outside.exposed or self.is_exposed
        self._may_repeat = bool(outside.generators and changes) and any(
            map(can_fail, traced.graph.nodes)
        )

    @lazy
    def executable(self) -> Executable:
        """Autograd compiles two halves of the graph instead, so training never needs this."""
        traced, options = self.traced, self.options
        pairs = enumerate((len(traced.axes) + k for k in traced.written), start=self.returned)
        in_place = {result: k for result, k in pairs if traced.graph.inputs[k].shape}
        assert options.backend is not None
        return Executable(
            traced.graph, options.backend, options.optimize, options.rounding, in_place
        )

    @lazy
    def run(self) -> Callable[..., list[Any]]:
        if self.on_gpu:
            from treadle.runtime import devices  # Most processes never need it.

            self.options.check_reach(self.traced)
            return devices.running(self.executable.run, self.traced)
        return self.executable.run

    @lazy
    def is_exposed(self) -> bool:
        return bool(self.traced.written) and _is_exposed(
            self.executable.graph, self.returned, bool(self.traced.outside.exposed)
        )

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
        if self.on_gpu:
            leaves = [x.layout if type(x) is GpuArray else x for x in leaves]
        parameters = self._arrays
        # The script has seen to it that no two are the same, so only views can overlap.
        views = [x for x in parameters if leaves[x.leaf].base is not None]
        for target in self._targets:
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

    @lazy
    def _work(self) -> Callable[[Sequence[Any]], int]:
        """An estimate of a run's work, from its arguments."""
        names = {x: f"given[{k}]" for k, x in enumerate(self.executable.graph.inputs)}
        work = cost.settled(cost.work(self.executable.graph), names.__contains__)
        return eval(f"lambda given: {sizes.show(work, names.__getitem__) or 0}")  # type: ignore[no-any-return]

    @lazy
    def _cannot_fail(self) -> Callable[[Sequence[Any]], bool]:
        """Whether a run's sizes and integers show that no check will fail after a write."""
        graph = self.executable.graph
        early = _before_writes(graph, self.returned, self.traced.outside.early)
        tests = _integer_checks(graph)
        if (gaps := safe_gaps(graph, early.union(tests.nodes))) is None:
            return lambda given: False
        options = [[gap.size, *(-n for n in gap.counts)] for gap in gaps]
        symbols = [*tests.inputs, *values_in(n for either in options for n in either)]
        symbols = list(dict.fromkeys(symbols))
        places = [graph.inputs.index(x) for x in symbols]

        @functools.lru_cache(maxsize=64)
        def holds(*numbers: int) -> bool:
            value = dict(zip(symbols, map(int, numbers))).__getitem__
            try:
                Interpreter().block(tests, list(map(value, tests.inputs)))
            except Exception:  # The run will raise it too.
                return False
            return all(any(sizes.fold(n, value) >= 0 for n in either) for either in options)

        return lambda given: holds(*[given[k] for k in places])

    def _copies(self, arrays: list[Any], arguments: Sequence[Any]) -> list[tuple[Any, Any]] | None:
        """None if they would make a small change to a large array slow, or cannot be needed."""
        size = sum([array.nbytes for array in arrays])
        if size > _SMALL_BYTES and (
            size * _WORK_FOR_A_BYTE > self._work(arguments) or self._cannot_fail(arguments)
        ):
            return None
        if size <= _SMALL_BYTES or self.on_gpu:
            return [(array, array.copy()) for array in arrays]
        # Faulting in fresh pages takes several times as long as the copy.
        spare = _SPARE.pop("copies", [])
        if [(x.shape, x.dtype) for x in spare] != [(x.shape, x.dtype) for x in arrays]:
            spare = list(map(np.empty_like, arrays))
        for copy, array in zip(spare, arrays):
            copy[...] = array
        return list(zip(arrays, spare))

    def _run_with_effects(
        self, arguments: Sequence[Any], leaves: Sequence[Any], given: Sequence[Any]
    ) -> list[Any]:
        if targets := self._targets:
            self.refuse_unsafe_writes(leaves)
        kept = None
        if self.is_exposed:
            kept = self._copies([leaves[target.leaf] for target in targets], arguments)
        try:
            if self.traced.outside.reaches_out or self.traced.outside.generators:
                with running(self.traced, given, self._may_repeat):
                    results: list[Any] = self.run(*arguments)
            else:
                results = self.run(*arguments)
        except Exception:
            KEPT.set(kept)
            raise
        if kept and _SMALL_BYTES < sum([copy.nbytes for _, copy in kept]) <= _SPARE_BYTES:
            _SPARE["copies"] = [] if self.on_gpu else [copy for _, copy in kept]
        for target, result in zip(targets, results[self.returned :]):
            if result is not leaves[target.leaf]:
                leaves[target.leaf][...] = result
        return results[: self.returned]
