"""The data structures of the graph IR.

A graph is a `Block`: inputs, nodes in the order that they run, and results. Values are assigned
once and never change. A node may hold blocks of its own, which can read any value defined before
the node. Every int64 scalar can be a symbol, so shapes refer to values like any operand does.
"""

from __future__ import annotations

import enum
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

from treadle.errors import Source
from treadle.graph.dtypes import Array, DType, short_name
from treadle.graph.sizes import Expr, Shape, Size, Symbol, symbols_of
from treadle.graph.window import Window


class Value(Symbol):
    """A node's output (`node` is set), a constant (`data` is set) or a block's input."""

    __slots__ = ("__weakref__", "data", "dtype", "name", "node", "shape")

    def __init__(self, dtype: DType, shape: Sequence[Size] = (), name: str | None = None) -> None:
        super().__init__()
        self.dtype = dtype
        self.shape: Shape = tuple(shape)
        self.name = name
        self.node: Node | None = None
        self.data: Array | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    def made_by(self, op: Primitive) -> Node | None:
        """The node that defines this value, if it applies `op`."""
        return self.node if self.node is not None and self.node.op is op else None

    def __repr__(self) -> str:
        return f"{short_name(self.dtype)}[{', '.join(map(repr, self.shape))}]"


class Effect(enum.IntEnum):
    """What a node does besides giving its outputs. Nodes with any effect keep their order."""

    NONE = 0
    MAY_FAIL = 1  # Dropped if unused, but never moved out of a branch or a loop.
    CHECKS = 2  # May fail, and always runs.
    CALLS = 3  # Calls Python, or draws: runs exactly once, in order, on the calling thread.


PRIMITIVES: dict[str, Primitive] = {}
_NO_PARAMS: dict[
    str, Any
] = {}  # A model's graph has thousands of nodes, which share what they can.


@dataclass(eq=False, repr=False)
class Primitive:
    """One kind of node. Each rule takes the node's operands, then its parameters by keyword.

    `infer` checks the operands and makes the output values. `evaluate` is the meaning, on NumPy
    arrays. `simplify` may return existing or cheaper values to use instead of a new node. A
    composite has `expand`, which builds it from other primitives before it is scheduled or
    interpreted: that lets it have a derivative of its own, or choose its method by size. A `late`
    one stays whole until it reaches a back end, which may know a better way.
    """

    name: str
    infer: Callable[..., Value | list[Value]]
    evaluate: Callable[..., Any] | None = None
    simplify: Callable[..., Value | list[Value] | None] | None = None
    expand: Callable[..., Value | list[Value]] | None = None
    effect: Effect = Effect.NONE
    elementwise: bool = False
    late: bool = False

    def __post_init__(self) -> None:
        assert self.name not in PRIMITIVES, f"two primitives are called {self.name}"
        PRIMITIVES[self.name] = self

    def __repr__(self) -> str:
        return self.name


@dataclass(eq=False, repr=False, slots=True)
class Node:
    """A primitive applied to operands. Parameters are hashable; sizes and blocks in them (alone,
    in tuples or in windows) are found and renamed by the passes."""

    op: Primitive
    inputs: tuple[Value, ...]
    params: dict[str, Any]
    outputs: list[Value]
    source: Source | None
    blocks: tuple[Block, ...] = field(init=False)
    effect: Effect = field(init=False)
    _reads: tuple[Value, ...] | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        self.blocks, self.effect = (), self.op.effect
        if self.params:
            self.blocks = tuple([x for x in _leaves(self.params.values()) if type(x) is Block])
        else:
            self.params = _NO_PARAMS
        if self.blocks:
            self.effect = max([self.effect] + [n.effect for b in self.blocks for n in b.nodes])

    @property
    def output(self) -> Value:
        (only,) = self.outputs
        return only

    def reads(self) -> tuple[Value, ...]:
        """Every earlier value that the node needs: operands, symbols and its blocks' captures."""
        if self._reads is None:
            sizes = [n for value in self.outputs for n in value.shape if type(n) is Expr]
            if self.params:
                sizes[:0] = [x for x in _leaves(self.params.values()) if type(x) is Expr]
            found = list(self.inputs)
            if sizes:
                found += [v for v in values_in(sizes) if v.node is not self]
            for block in self.blocks:
                found += block.captures()
            reads = tuple(dict.fromkeys(found))
            self._reads = self.inputs if reads == self.inputs else reads
        return self._reads

    def __repr__(self) -> str:
        return f"{self.op.name}{list(self.inputs)} -> {self.outputs}"


@dataclass(eq=False, repr=False, slots=True)
class Block:
    """A graph, a loop's body or a branch. It is not changed once a node holds it."""

    inputs: list[Value]
    nodes: list[Node] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)

    def captures(self) -> list[Value]:
        """The values that the block reads from outside itself, constants included."""
        own = {*self.inputs, *(value for node in self.nodes for value in node.outputs)}
        read = values_in(n for value in (*self.inputs, *self.results) for n in value.shape)
        read += [value for node in self.nodes for value in node.reads()] + self.results
        return [value for value in dict.fromkeys(read) if value not in own]

    def walk(self) -> Iterator[Node]:
        """Every node, those of inner blocks too."""
        for node in self.nodes:
            yield node
            for block in node.blocks:
                yield from block.walk()


def ensure(holds: object, *about: object) -> None:
    """An `assert` that `python -O` keeps, for the rules that a loaded graph is held to."""
    if not holds:
        raise AssertionError(" ".join(map(str, about)))


def values_in(sizes: Iterable[Size]) -> list[Value]:
    """The values that stand as symbols in these sizes."""
    return cast("list[Value]", symbols_of(sizes))


def _leaves(params: Iterable[Any]) -> Iterator[Any]:
    for param in params:
        if type(param) is tuple:
            yield from _leaves(param)
        elif isinstance(param, Window):
            yield from param.symbolic()
        else:
            yield param


def map_param(param: Any, size: Callable[[Expr], Any], block: Callable[[Block], Any]) -> Any:
    """A node's parameter with each symbolic size and each block in it replaced."""
    if type(param) is tuple:
        return tuple(map_param(part, size, block) for part in param)
    if isinstance(param, Expr):
        return size(param)
    if isinstance(param, Window):
        new = {n: size(n) for n in param.symbolic()}
        is_same = all(map(operator.is_, new, new.values()))
        return param if is_same else param.map(lambda n: new.get(n, n))  # type: ignore[arg-type]
    return block(param) if isinstance(param, Block) else param
