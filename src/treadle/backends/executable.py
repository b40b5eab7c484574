"""A graph made ready to run: optimised, compiled and loaded, or found in the disk cache."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from treadle.backends import garbage
from treadle.backends.artifact import Artifact, Backend, Job
from treadle.backends.choice import interpreted, named
from treadle.backends.keeping import kept
from treadle.graph import shelves
from treadle.graph.ir import Block
from treadle.graph.rounding import Rounding
from treadle.lazy import lazy
from treadle.optimize.pipeline import USER_RULES, optimize
from treadle.optimize.saturate import Report


class Executable:
    """`run(*inputs)` gives the graph's results. `in_place` maps some to inputs they replace."""

    def __init__(
        self,
        graph: Block,
        backend: str,
        search: bool,
        rounding: Rounding,
        in_place: Mapping[int, int],
    ) -> None:
        self.traced, self.backend = graph, named(backend)
        self._search, self._rounding, self._in_place = search, rounding, in_place
        self._rules = list(USER_RULES)
        with garbage.given_back():
            self.artifact = self._artifact(self.backend) if self.backend else None
        self.run: Callable[..., list[Any]] = (
            self.backend.load(self.artifact)
            if self.backend and self.artifact
            else interpreted(self.graph)
        )
        if self.artifact:  # The loaded code holds those that it reads.
            self.artifact = replace(self.artifact, constants=[])
            shelves.put_away()

    def _artifact(self, backend: Backend) -> Artifact:
        options = backend.identity(), self._search, self._rounding.name, self._in_place
        # A user's rule may be any Python, so only its outcome says what it did.
        graph, stage = (self.graph, "optimized") if self._rules else (self.traced, "traced")
        return kept(graph, (stage, options), lambda: backend.compile(self.job))

    @lazy
    def optimized(self) -> tuple[Block, Report | None]:
        """With a warm cache this is never needed, unless for a report."""
        found = optimize(self.traced, self._search, self._rounding, self._rules)
        garbage.end_stage()
        return found

    @property
    def graph(self) -> Block:
        return self.optimized[0]

    @property
    def job(self) -> Job:
        return Job(self.graph, self._rounding, self._in_place)

    def ptx(self) -> str:
        """The code for a GPU, which any back end but CUDA's own has to compile first."""
        cuda = named("cuda")
        assert cuda is not None
        if type(self.backend) is type(cuda) and self.backend and self.artifact:
            return self.backend.assembly(self.artifact)
        return cuda.assembly(self._artifact(cuda))

    def profile(self, *inputs: Any) -> list[float]:
        """The seconds that each kernel takes in one warm call, which changes no input."""
        assert self.backend is not None
        artifact = self.backend.compile(self.job._replace(timed=True))
        run, timers = self.backend.load(artifact), np.zeros(len(artifact.kernels) + 1, np.int64)
        for _ in range(2):
            timers[:] = 0
            run(*[x.copy() if isinstance(x, np.ndarray) else x for x in inputs], timers)
        return [float(nanoseconds) * 1e-9 for nanoseconds in timers[:-1]]
