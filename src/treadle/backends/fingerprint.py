"""A digest of everything about a graph that compiling it can depend on.

Some things in a graph only pass through a compile: the user's lines, and the functions and
exceptions that Python needs at run time. Those are numbered in place of being read, so an artifact
from another process can be given this process's own.
"""

from __future__ import annotations

import functools
import hashlib
import weakref
from typing import Any

import numpy as np

from treadle.graph.dtypes import Array
from treadle.graph.effects import Failure
from treadle.graph.ir import Block, Node, Primitive, Value
from treadle.graph.sizes import Atom, Compound, Expr
from treadle.graph.window import Window

LARGE_BYTES = 1 << 14  # A constant above this size is referred to, and never copied.
_PLAIN = (type(None), bool, int, float, complex, str, bytes)
_PASSED_ON = ("failure", "target")

_digests: weakref.WeakKeyDictionary[Value, bytes] = weakref.WeakKeyDictionary()


class Opaque(Exception):
    """The graph holds a Python object that may decide how it is compiled."""


def vouch(constant: Value, origin: str) -> None:
    """Spare reading a constant's contents, since `origin` is a digest that settles them."""
    _digests[constant] = origin.encode()


class Fingerprint:
    def __init__(self, graph: Block, names: bool = True) -> None:
        self._names = names  # Whether the values' names count. They show in listings.
        self.objects: list[Any] = []  # What passes through, without repeats.
        self.positions: dict[int, int] = {}  # In `objects`, by the id of each or of its equal.
        self.arrays: list[Array] = []  # The large constants.
        self._equals: dict[Any, int] = {}
        self._numbers: dict[Value, int] = {}
        self._hash = hashlib.sha256()
        self._block(graph)
        self.digest = self._hash.hexdigest()
        self._numbers = {}

    def _add(self, word: Any) -> None:
        """Kept until the end, the words would take more memory than the graph does."""
        self._hash.update(f"{word!r}\n".encode())

    def _block(self, block: Block) -> None:
        self._declare(block.inputs)
        for node in block.nodes:
            self._node(node)
        self._add([self._value(x) for x in block.results])

    def _node(self, node: Node) -> None:
        if not _is_ours(node.op):
            raise Opaque
        inputs = [self._value(x) for x in node.inputs]
        self._add((node.op.name, inputs, self._object(node.source)))
        for name, param in node.params.items():
            if name in _PASSED_ON:
                self._add((name, self._object(param), _kind(param)))
            elif (node.op.name, name) != ("empty", "tag"):  # That only keeps two nodes apart.
                self._add((name, self._param(param)))
        self._declare(node.outputs)

    def _declare(self, values: list[Value]) -> None:
        for x in values:
            self._numbers.setdefault(x, len(self._numbers))
        param, names = self._param, [x.name for x in values if self._names]
        types = [
            (self._numbers[x], x.dtype.str, param(x.shape), param(x.low), param(x.high))
            for x in values
        ]
        self._add((names, types))

    def _value(self, x: Value) -> int:
        if x not in self._numbers:
            if x.data is None:
                raise Opaque
            self._numbers[x] = len(self._numbers)
            self._add((x.dtype.str, x.shape, self._contents(x, x.data)))
        return self._numbers[x]

    def _contents(self, x: Value, array: Array) -> Any:
        if array.nbytes <= LARGE_BYTES:
            return array.tobytes() if array.nbytes <= 32 else _sha256(array)
        self.arrays.append(array)
        if x not in _digests:
            _digests[x] = _sha256(in_memory_order(array))
        return array.strides, _digests[x]

    def _object(self, x: Any) -> int | None:
        if x is None:
            return None
        if id(x) not in self.positions:
            position = self._equals.setdefault(x, len(self.objects))
            self.objects += [x] * (position == len(self.objects))
            self.positions[id(x)] = position
        return self.positions[id(x)]

    def _param(self, x: Any) -> Any:
        if type(x) in _PLAIN:
            return x
        if isinstance(x, Window):
            return "window", self._param((x.shape, x.starts, x.steps))
        if isinstance(x, tuple):
            return [self._param(part) for part in x]
        if isinstance(x, Expr):
            return "sum", [(factor, *map(self._atom, atoms)) for atoms, factor in x.terms]
        if isinstance(x, np.dtype | np.generic):
            return (repr(x),)
        if isinstance(x, Block):
            self._block(x)
            return ("block",)
        raise Opaque

    def _atom(self, atom: Atom) -> Any:
        if isinstance(atom, Compound):
            return self._param((atom.operand, atom.divisor))
        if not isinstance(atom, Value):
            raise Opaque
        return self._value(atom)


@functools.cache
def _is_ours(op: Primitive) -> bool:
    """The definition of any other primitive may have changed since an entry was made."""
    modules = (getattr(rule, "__module__", "") for rule in (op.infer, op.expand) if rule)
    return all(str(module).startswith("treadle.") for module in modules)


def _kind(x: Any) -> Any:
    """What a pass might ask about an object that it hands on."""
    if not isinstance(x, Failure):
        return type(x).__name__
    return [kind.__name__ for kind in getattr(x.error, "__mro__", ())], x.message, x.verbatim


def in_memory_order(array: Array) -> Array:
    return array.transpose(sorted(range(array.ndim), key=lambda axis: -array.strides[axis]))


def _sha256(array: Array) -> bytes:
    return hashlib.sha256(array.ravel().view(np.uint8).data).digest()
