"""Rewriting complex and 16-bit floating-point values as types that the machine has.

Wherever memory is shared with the outside (a graph's inputs and results, callbacks, the details
of a failure, LAPACK) it stays byte for byte what NumPy holds: a half becomes a uint16, and a
complex number becomes two reals along a new last axis.
"""

from __future__ import annotations

from treadle.graph.ir import Block
from treadle.passes.legalize.complexes import Complexes
from treadle.passes.legalize.halves import Halves


def legalize(graph: Block) -> Block:
    """An equal graph with no complex or half value. Composites must have been expanded."""
    dtypes = {x.dtype for x in (*graph.inputs, *graph.results)}
    dtypes.update(x.dtype for node in graph.walk() for x in (*node.inputs, *node.outputs))
    for stage in (Complexes, Halves):
        if any(map(stage.replaces, dtypes)):
            graph = stage().graph(graph)
    return graph
