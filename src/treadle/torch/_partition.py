"""Splitting a lowered graph into parts that take turns, natively and in PyTorch.

Native results never share memory, so a view is never handed from one part to another. Its base
is, and each part that needs the view makes it again. The exception is a view that only PyTorch can
make, which is handed over if nothing writes to its memory.
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import fx
from torch.utils._pytree import tree_leaves

from treadle.torch._metadata import (
    computes,
    example,
    first,
    may_draw,
    results_of,
    root_of,
    written_by,
)


@dataclass
class Part:
    native: bool
    nodes: list[fx.Node]
    inputs: list[fx.Node] = field(default_factory=list)
    outputs: list[fx.Node] = field(default_factory=list)


def _is_held(node: fx.Node) -> bool:
    return "constant" in node.meta or "module" in node.meta


def _is_remade(node: fx.Node) -> bool:
    """Whether this is a constant, or a view that any part can make."""
    maker = first(node) if node.target is operator.getitem else node
    return _is_held(node) or (node.meta.get("alias", False) and "missing" not in maker.meta)


def _stages(graph: fx.Graph) -> dict[fx.Node, int]:
    """When each node runs: as early as it can, natively in even stages, else in odd ones."""
    nodes = [node for node in graph.nodes if node.op == "call_function"]
    writes = any(map(written_by, nodes))
    stages: dict[fx.Node, int] = {}
    barrier = 0  # The stage of the last node whose place in the order matters.
    for node in nodes:
        stage = max((stages.get(x, -1) for x in node.all_input_nodes), default=-1)
        if node.target is not operator.getitem:
            ordered = writes or ("missing" in node.meta and may_draw(node)) or example(node) is None
            stage = max(stage, barrier if ordered else 0)
            stage += stage % 2 != ("missing" in node.meta)
            barrier = stage if ordered else barrier
        stages[node] = stage
    return stages


def _turns(graph: fx.Graph, min_block_size: int) -> list[Part]:
    stages, parts = _stages(graph), list[Part]()
    split = any(stage % 2 for stage in stages.values())
    for stage in sorted(set(stages.values())):
        nodes = [node for node, own in stages.items() if own == stage]
        small = split and sum(map(computes, nodes)) < max(min_block_size, 1)
        native = stage % 2 == 0 and not small
        if parts and parts[-1].native == native:
            parts[-1].nodes += nodes
        else:
            parts.append(Part(native, nodes))
    return parts


def _visible_views(results: Sequence[fx.Node]) -> set[fx.Node]:
    """The results whose sharing the caller could notice: with an input, or with each other."""
    counts = Counter(map(root_of, set(results)))
    return {
        node
        for node in results
        if not _is_held(root := root_of(node)) and (root.op == "placeholder" or counts[root] > 1)
    }


def partition(graph: fx.Graph, min_block_size: int, keep_sharing: bool) -> list[Part]:
    """The parts in order. With `keep_sharing`, results share memory as they do in PyTorch."""
    parts = _turns(graph, min_block_size)
    results = [x for x in tree_leaves(results_of(graph)) if isinstance(x, fx.Node)]
    views = [x for x in _visible_views(results) if x.meta.get("alias")] if keep_sharing else []
    if not parts or not parts[-1].native:
        views = [x for x in results if x.meta.get("alias") or _is_held(x)]
    kept = [x for x in results if x not in views]
    if not parts and kept:
        parts.append(Part(True, []))
    for node in kept:  # The last part computes a result if it is a view or a constant.
        if _is_remade(node):
            parts[-1].nodes.append(node)
    if views:
        parts.append(Part(False, views))
    order = {node: k for k, node in enumerate(graph.nodes)}
    wanted, owned = set(kept), set(kept)
    for part in reversed(parts):
        own = _with_views(part.nodes)
        if part.native:  # Views that only other parts use are made there.
            own = _with_views([x for x in own if not x.meta.get("alias") or x in owned])
        part.nodes = sorted(own, key=order.__getitem__)
        part.outputs = [x for x in part.nodes if x in wanted or (x in views and not part.native)]
        used = [x for node in part.nodes for x in node.all_input_nodes if x not in own]
        part.inputs = list(dict.fromkeys(used))
        wanted = wanted - own | set(used)
        owned -= own
    return [part for part in parts if part.nodes]


def _with_views(nodes: Sequence[fx.Node]) -> set[fx.Node]:
    """These nodes, and the views and constants that they need."""
    found, stack = set(nodes), list(nodes)
    while stack:
        for x in stack.pop().all_input_nodes:
            if x not in found and _is_remade(x):
                found.add(x)
                stack.append(x)
    return found
