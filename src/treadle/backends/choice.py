"""The back ends, by name."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from treadle.backends.artifact import Backend
from treadle.backends.cpu.backend import Cpu
from treadle.graph.interpret import interpret
from treadle.graph.ir import Block
from treadle.graph.rewrite import LateExpander, expand_composites
from treadle.graph.verify import verify

BACKENDS = ("cpu", "reference", "cuda", "cuda-simulator")


@functools.cache
def named(name: str) -> Backend | None:
    """The reference makes no code: NumPy interprets the graph."""
    if name.startswith("cuda"):
        from treadle.backends.cuda.backend import Cuda  # Most processes never need it.

        return Cuda(simulated=name == "cuda-simulator")
    return Cpu() if name == "cpu" else None


def interpreted(graph: Block) -> Callable[..., list[Any]]:
    verify(graph := expand_composites(graph, LateExpander()))
    return lambda *arguments: [np.array(x, order="C") for x in interpret(graph, arguments)]
