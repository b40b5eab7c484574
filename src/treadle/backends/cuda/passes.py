"""The passes that fit a graph to a GPU."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from treadle import system
from treadle.backends.cuda import tuning
from treadle.backends.cuda.extents import scope_for, typical, width
from treadle.backends.cuda.instructions import Scope
from treadle.graph import ops
from treadle.graph.build import constant, emit
from treadle.graph.dtypes import BOOL, Array, DType
from treadle.graph.independence import why_not_parallel
from treadle.graph.ir import Block, Effect, Node, Value
from treadle.graph.rewrite import Rewriter
from treadle.lower.context import Note
from treadle.lower.nest import PRODUCT
from treadle.passes.channels import Channels, find_channels
from treadle.passes.tiling import Seed, first_axis

_LONGEST_ROW = 1 << 15


class TeamTiles:
    """Each row of a softmax or a norm gets a team, and so does each channel of a recurrence."""

    def seed(self, node: Node) -> Seed | None:
        if node.op is not ops.REDUCE:
            return None
        axis = first_axis(node.output.shape, node.params["axes"][0])
        if axis is None or (rows := typical([node.output.shape[axis]])) < tuning.MANY // 2:
            return None
        is_fit = tuning.WARP <= typical(node.inputs[0].shape) // rows <= _LONGEST_ROW
        return Seed(axis, 1, is_final=True) if is_fit else None

    def channels(self, loop: Node) -> tuple[Channels, int] | None:
        step = width(loop.blocks[0])
        if step <= tuning.WIDEST_ALONE[0] or not why_not_parallel(loop):
            return None
        fit = []
        for found in find_channels(loop):
            count = typical([found.length])
            # Each tile stacks a partial result for whatever combines channels, so few are better.
            tile = max(tuning.BLOCK * count // step, 1) if None in found.axes else 1
            # Tiles that each needed the whole grid would run one after another.
            if tile < count and scope_for(step * tile // count, count // tile) < Scope.GRID:
                if count >= tuning.MANY and None not in found.axes:
                    return found, tile
                fit.append((found, tile))
        return fit[0] if fit else None


class _Products(Rewriter):
    def node(self, node: Node) -> Sequence[Value]:
        if node.op is not ops.MATMUL:
            return super().node(node)
        a, b = map(self, node.inputs)
        *batch, m, k = a.shape
        n, rank = b.shape[-1], a.rank
        if a.dtype.kind == "f" and min(typical([x]) for x in (m, k, n)) >= tuning.TILE // 2:
            return emit(PRODUCT, a, b, columns=n)
        shape, leading = (*batch, m, k, n), range(len(batch))
        left = ops.broadcast(a, shape, [*leading, rank - 2, rank - 1])
        right = ops.broadcast(b, shape, [*leading, rank - 1, rank])
        return [ops.reduce(ops.mul(left, right), "add", [rank - 1])]


def choose_products(graph: Block) -> Block:
    """A product that would leave most of a tile empty becomes a plain reduction."""
    has_any = any(node.op is ops.MATMUL for node in graph.walk())
    return _Products().graph(graph) if has_any else graph


@dataclass(frozen=True)
class _Lapack:
    routine: str
    writes: tuple[int, ...]

    def __call__(self, *arrays: Array) -> Sequence[Array]:
        assert ops.LAPACK.evaluate is not None
        return list(ops.LAPACK.evaluate(*arrays, routine=self.routine, writes=self.writes))


@dataclass(frozen=True)
class _Draw:
    routine: str
    dtype: DType
    rank: int

    def __call__(self, *arrays: Array) -> list[Array]:
        """The result's shape comes first."""
        assert ops.DRAW.evaluate is not None
        shape, operands = tuple(map(int, arrays[: self.rank])), arrays[self.rank :]
        return [ops.DRAW.evaluate(*operands, routine=self.routine, dtype=self.dtype, shape=shape)]


def _lgamma(x: Array) -> list[Array]:
    function = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(system.c_address("lgamma"))
    with np.errstate(all="ignore"):
        return [np.vectorize(function, [np.float64])(x).astype(x.dtype)]


class NeedsHost(Exception):
    """What the program was compiled in the hope of has not held, such as a branch being rare."""


def avoidable(graph: Block) -> set[Node]:
    """What needs the host only if a branch is taken, in a program that can be started again.

    Small matrices have such a branch, for when they are nearly singular. It must not cost every
    step of a recurrence a launch.
    """
    if any(node.effect is Effect.CALLS for node in graph.nodes):
        return set()
    branches = (block for node in graph.walk() if node.op is ops.COND for block in node.blocks)
    return {node for block in branches for node in block.walk() if is_for_host(node)}


class _HostCalls(Rewriter):
    def __init__(self, notes: list[Note], avoided: set[Node]) -> None:
        super().__init__()
        self.notes, self.avoided = notes, avoided

    def node(self, node: Node) -> Sequence[Value]:
        if not is_for_host(node):
            return super().node(node)
        params = node.params
        name = f"LAPACK's {params['routine']}" if node.op is ops.LAPACK else node.op.name
        if node in self.avoided:
            text = f"if {name} at {{}} is reached, the call starts again with that on the host"
            self.notes.append(Note(text, node.source))
            ops.check(constant(False, BOOL), ops.Failure(NeedsHost, None))
            return [ops.full(self.shape(x.shape), 0, x.dtype) for x in node.outputs]
        self.notes.append(Note(f"{name} at {{}} runs on the host, on copies", node.source))
        results = [(x.dtype, self.shape(x.shape)) for x in node.outputs]
        inputs = list(map(self, node.inputs))
        if node.op is ops.DRAW:
            ((dtype, shape),) = results
            draw = _Draw(params["routine"], dtype, len(shape))
            return ops.callback(draw, [*map(ops.size_value, shape), *inputs], results)
        target = _Lapack(params["routine"], params["writes"]) if node.op is ops.LAPACK else _lgamma
        return ops.callback(target, inputs, results)


def is_for_host(node: Node) -> bool:
    return node.op in (ops.LAPACK, ops.DRAW) or node.op.name == "lgamma"


def call_host(graph: Block, notes: list[Note], avoided: set[Node]) -> Block:
    """What the device has no code for becomes a call to Python, or else raises `NeedsHost`."""
    has_any = any(map(is_for_host, graph.walk()))
    return _HostCalls(notes, avoided).graph(graph) if has_any else graph
