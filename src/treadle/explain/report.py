"""`f.explain(...)`: what each stage of the compiler made of one call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from treadle.backends.executable import Executable
from treadle.graph.dtypes import INT64
from treadle.graph.ir import Effect
from treadle.graph.printer import format_graph
from treadle.lazy import lazy
from treadle.lower.context import KernelReport
from treadle.optimize.cost import Estimates, flops

_LISTED = 20  # Kernels in the summary.


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"


def tally(counts: dict[str, int]) -> str:
    return ", ".join(name if n == 1 else f"{name} ({n})" for name, n in sorted(counts.items()))


class Explanation:
    """Each text is made when it is first read. The reference back end has no code or kernels."""

    def __init__(
        self, name: str, executable: Executable, inputs: Sequence[Any], python_calls: list[str]
    ) -> None:
        self.name, self._executable, self._inputs = name, executable, inputs
        self._artifact = artifact = executable.artifact
        self.python_calls = python_calls  # Those that each call makes, which take time.
        self.egraph = executable.optimized[1]  # None if the function has `optimize=False`.
        self.kernels: list[KernelReport] = list(artifact.kernels) if artifact else []
        self.notes = list(map(str, artifact.notes)) if artifact else []

    @lazy
    def graph(self) -> str:
        """The graph as it was traced."""
        return format_graph(self._executable.traced)

    @lazy
    def optimized(self) -> str:
        """The graph that the back end was given."""
        return format_graph(self._executable.graph)

    @lazy
    def loops(self) -> str:
        return self._artifact.listing("loops") if self._artifact else ""

    @lazy
    def llvm(self) -> str:
        return self._artifact.listing("llvm") if self._artifact else ""

    @lazy
    def assembly(self) -> str:
        backend = self._executable.backend
        return backend.assembly(self._artifact) if backend and self._artifact else ""

    @lazy
    def ptx(self) -> str:
        """The code that `backend="cuda"` gives a GPU. Making it needs none."""
        return self._executable.ptx()

    @lazy
    def flops(self) -> int:
        """Operations in the optimized graph, at this call's sizes. Sizes from data are guessed."""
        graph = self._executable.graph
        given = zip(graph.inputs, self._inputs)
        known = {x: int(n) for x, n in given if (x.dtype, x.shape) == (INT64, ())}
        return flops(graph, Estimates(known))

    def profile(self) -> list[float] | None:
        """The seconds that each kernel takes, measured now on copies of the arguments.

        None if there is no native code, or if running it would call hooks or other Python again.
        """
        calls = any(node.effect >= Effect.CALLS for node in self._executable.graph.nodes)
        return None if self._artifact is None or calls else self._executable.profile(*self._inputs)

    def headline(self) -> str:
        code = counted(len(self.kernels), "kernel") if self._artifact else "interpreted"
        return f"{code}, {counted(self.flops, 'flop')}"

    def search_summary(self) -> list[str]:
        if (search := self.egraph) is None:
            return ["e-graph: off"]
        rounds, size = counted(search.iterations, "round"), counted(search.nodes, "node")
        lines = [
            f"e-graph: {search.stop_reason} after {rounds}, {size} in "
            f"{counted(search.classes, 'class')}, {search.total_time * 1e3:.1f} ms",
            f"estimated cycles: {search.cost_before:,.0f} before, {search.cost_after:,.0f} after",
        ]
        tables = {"found": search.found, "applied": search.applied, "kept": search.chosen}
        return lines + [f"{title}: {tally(table)}" for title, table in tables.items() if table]

    def __str__(self) -> str:
        first, *details = self.search_summary()
        lines = [f"{self.name}: {self.headline()}", first, *(f"  {line}" for line in details)]
        for kernel in self.kernels[:_LISTED]:
            lines.append(f"{kernel.name}: {kernel.kind} {kernel.shape}{_manner(kernel)}")
            lines += [f"  {source}" for source in kernel.sources[:3]]
            lines += [f"  fusion stops: {kernel.boundary}"] * bool(kernel.boundary)
        if len(self.kernels) > _LISTED:
            lines.append(f"... and {len(self.kernels) - _LISTED} more, in `kernels`")
        lines += [f"calls Python: {call}" for call in self.python_calls]
        return "\n".join(lines + [f"note: {note}" for note in self.notes])

    __repr__ = __str__

    def html(self) -> str:
        """One self-contained page. It runs the function, to time the kernels (see `profile`)."""
        from treadle.explain.page import page

        return page(self)

    def _repr_html_(self) -> str:
        from treadle.explain.page import framed

        return framed(self.html())


def _manner(kernel: KernelReport) -> str:
    vectors = "" if kernel.vector_axis is None else f", vectors on axis {kernel.vector_axis}"
    return vectors + ", threaded" * kernel.threaded
