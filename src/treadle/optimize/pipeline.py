"""The steps between tracing and a back end."""

from __future__ import annotations

from typing import Any

from treadle.graph.ir import Block
from treadle.graph.rewrite import expand_composites


def optimize(graph: Block, search: bool, exact: bool) -> tuple[Block, Any]:
    """The graph to run, and the e-graph's report if it searched. `graph` stays as it is."""
    return expand_composites(graph), None
