"""The steps between tracing and a back end."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.graph.ir import Block
from treadle.graph.rewrite import expand_composites
from treadle.graph.rounding import Rounding
from treadle.optimize.patterns import Rule
from treadle.optimize.rules import BUILT_IN
from treadle.optimize.saturate import Report
from treadle.optimize.search import find_best

USER_RULES: list[Rule] = []  # See `td.rewrite`.


def optimize(
    graph: Block, search: bool, rounding: Rounding, rules: Sequence[Rule] = ()
) -> tuple[Block, Report | None]:
    """The graph to run, and the e-graph's report if it searched. `graph` stays as it is."""
    graph = expand_composites(graph)
    return find_best(graph, [*BUILT_IN, *rules], rounding) if search else (graph, None)
