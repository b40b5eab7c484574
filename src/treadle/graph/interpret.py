"""The meaning of a graph: an interpreter that runs it with NumPy, one node at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.graph import ops, sizes
from treadle.graph.dtypes import Array
from treadle.graph.ir import Block, Node, Value, map_param
from treadle.graph.rewrite import LateExpander, expand_composites
from treadle.graph.sizes import Size


def interpret(graph: Block, arguments: Sequence[Any]) -> list[Array]:
    """The graph's results. They may be views of the arguments or of constants."""
    return Interpreter().block(expand_composites(graph, LateExpander()), arguments)


class Interpreter:
    def __init__(self) -> None:
        self.values: dict[Value, Array] = {}

    def value(self, value: Value) -> Array:
        return self.values[value] if value.data is None else value.data

    def size(self, size: Size) -> int:
        return int(sizes.fold(size, lambda symbol: int(self.values[symbol])))

    def bind(self, values: Sequence[Value], arrays: Sequence[Any]) -> None:
        for value, array in zip(values, arrays, strict=True):
            self.values[value] = np.asarray(array, value.dtype)
        for value in values:
            shape = tuple(map(self.size, value.shape))
            assert self.values[value].shape == shape, f"{value.node}: {self.values[value].shape}"

    def block(self, block: Block, arguments: Sequence[Any] = ()) -> list[Array]:
        self.bind(block.inputs, arguments)
        for node in block.nodes:
            self.bind(node.outputs, self.node(node))
        return [self.value(result) for result in block.results]

    def node(self, node: Node) -> Sequence[Any]:
        inputs = [self.value(x) for x in node.inputs]
        if node.op is ops.LOOP:
            return self.loop(node, inputs)
        if node.op is ops.COND:
            return self.block(node.blocks[int(inputs[0])])
        if node.op in (ops.CHECK, ops.REQUIRE):
            if not inputs[0]:
                raise node.params["failure"].exception(inputs[1:], node.source)
            return [0]
        assert node.op.evaluate is not None, node.op
        params = {k: map_param(x, self.size, lambda b: b) for k, x in node.params.items()}
        result = node.op.evaluate(*inputs, **params)
        return result if isinstance(result, list) else [result]

    def loop(self, node: Node, carries: list[Array]) -> list[Any]:
        body, exits = node.blocks[0], node.params["exits"]
        order = slice(None, None, -1 if node.params["reverse"] else 1)
        rows = []
        for index in range(self.size(node.params["count"]))[order]:
            if exits and not carries[0]:
                break
            results = self.block(body, [index, *carries])
            carries = results[: len(carries)]
            rows.append(results[len(carries) :])
        stacked = [
            np.array([row[k] for row in rows[order]], y.dtype).reshape(
                len(rows), *map(self.size, y.shape)
            )
            for k, y in enumerate(body.results[len(carries) :])
        ]
        return [*carries, *stacked] + [len(rows)] * exits
