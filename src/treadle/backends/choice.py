"""The back ends, by name."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from treadle.backends.artifact import Backend
from treadle.backends.cpu.backend import Cpu
from treadle.graph.interpret import interpret
from treadle.graph.ir import Block
from treadle.graph.verify import verify

# The reference makes no code: NumPy interprets the graph.
BACKENDS: dict[str, Backend | None] = {"cpu": Cpu(), "reference": None}


def interpreted(graph: Block) -> Callable[..., list[Any]]:
    verify(graph)
    return lambda *arguments: [np.array(x, order="C") for x in interpret(graph, arguments)]
