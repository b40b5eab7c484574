"""Graphs as text. Names depend only on the graph, so equal graphs print alike."""

from __future__ import annotations

from collections import Counter
from typing import Any

import numpy as np

from treadle.graph import sizes
from treadle.graph.control import NO_HINTS, Hints
from treadle.graph.dtypes import short_name
from treadle.graph.effects import Failure, Hook
from treadle.graph.ir import Block, Node, Value
from treadle.graph.sizes import Expr, Size
from treadle.graph.window import Window


def format_graph(graph: Block) -> str:
    return "\n".join(_Printer().block("graph", graph))


class _Printer:
    def __init__(self) -> None:
        self.names: dict[Value, str] = {}
        self.used: Counter[str] = Counter()

    def name(self, value: Value) -> str:
        if value.data is not None and value.data.size <= 6:
            data = value.data.astype(np.float32) if value.dtype.kind == "V" else value.data
            return " ".join(np.array2string(data, separator=", ").split())
        if value not in self.names:
            stem = value.name or ("%" if value.data is None else "const")
            count = self.used[stem]
            self.used[stem] += 1
            self.names[value] = f"{stem}{count}" if count or not value.name else stem
        return self.names[value]

    def size(self, size: Size) -> str:
        return sizes.show(size, self.name)

    def declare(self, values: list[Value]) -> str:
        return ", ".join(
            f"{self.name(x)}: {short_name(x.dtype)}"
            + (f"[{', '.join(map(self.size, x.shape))}]" if x.shape else "")
            for x in values
        )

    def param(self, param: Any) -> str:
        if isinstance(param, Expr):
            return self.size(param)
        if isinstance(param, Window):
            return self.window(param)
        if isinstance(param, Hints):
            pairs = zip(param._fields, param, NO_HINTS)
            return " ".join(f"{name}:{hint}" for name, hint, usual in pairs if hint != usual)
        if isinstance(param, tuple):
            return f"({', '.join(map(self.param, param))})"
        if isinstance(param, Failure):
            return getattr(param.error, "__name__", "error")
        if isinstance(param, Hook):
            return f"hook {param.name!r}"
        return getattr(param, "__name__", type(param).__name__) if callable(param) else str(param)

    def window(self, window: Window) -> str:
        """The index into the array, with `$k` for the index on axis k of the view."""
        indices = []
        for axis, start in enumerate(window.starts):
            steps = [(k, step[axis]) for k, step in enumerate(window.steps) if step[axis] != 0]
            terms = [f"${k}" if d == 1 else f"{self.size(d)} * ${k}" for k, d in steps]
            indices.append(" + ".join([self.size(start)] * (start != 0 or not terms) + terms))
        return f"[{', '.join(indices)}]"

    def node(self, node: Node) -> list[str]:
        parts = [self.name(x) for x in node.inputs]
        for key, param in node.params.items():
            if key not in ("body", "branches", "tag") and param is not False and param != NO_HINTS:
                parts.append(f"{key}={self.param(param)}")
        outputs = f"{self.declare(node.outputs)} = " if node.outputs else ""
        lines = [f"{outputs}{node.op.name}({', '.join(parts)})"]
        for k, block in enumerate(node.blocks):
            title = "body" if len(node.blocks) == 1 else f"case {k}"
            lines += ["  " + line for line in self.block(title, block)]
        return lines

    def block(self, title: str, block: Block) -> list[str]:
        head = f"{title}({self.declare(block.inputs)}):" if block.inputs else f"{title}:"
        lines = [line for node in block.nodes for line in self.node(node)]
        lines.append(f"return {', '.join(map(self.name, block.results))}".rstrip())
        return [head] + ["  " + line for line in lines]
