"""A graph as JSON and named tensors, and back. docs/file-format.md describes the format.

Only what cannot be inferred is written: a node's outputs get their types from its primitive.
"""

from __future__ import annotations

import builtins
import collections
import dataclasses
import functools
import hashlib
import os
import string
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from treadle import errors
from treadle.errors import Source, UnsupportedError, located
from treadle.graph import ops, sizes
from treadle.graph.build import building, constant
from treadle.graph.control import NO_HINTS, Hints
from treadle.graph.dtypes import BOOL, INT64, UINT8, Array, is_supported, real_of
from treadle.graph.effects import Hook
from treadle.graph.ir import PRIMITIVES, Block, Node, Value, values_in
from treadle.graph.rewrite import Expander, prune
from treadle.graph.sizes import Atom, Compound, Expr, Shape, Size
from treadle.graph.window import Window
from treadle.saving.container import dtype_named
from treadle.tracing import trees
from treadle.transforms.custom import CUSTOM_VJP, WITH_PULLBACK

# The exceptions that a saved check may raise. Any other is saved as its nearest base here.
_ERRORS: dict[str, type[BaseException]] = {
    kind.__name__: kind
    for kind in (*vars(builtins).values(), *vars(errors).values(), np.linalg.LinAlgError)
    if isinstance(kind, type) and issubclass(kind, BaseException)
}
_PLAIN = (type(None), bool, int, str)
# A composite with only such parameters keeps its name, and so its derivative.
_KEPT = (*_PLAIN, float, complex, np.dtype, Expr, Window)


def portable(graph: Block) -> Block:
    """The graph with the composites that hold a block or a Python object expanded."""
    with building(graph.inputs, alone=True) as copy:  # The same inputs, which the guards name.
        copy.results = _Portable().inline(graph, graph.inputs)
    return prune(copy)


class _Portable(Expander):
    def keeps(self, node: Node) -> bool:
        is_rule = node.op in (CUSTOM_VJP, WITH_PULLBACK)  # Their blocks are the derivative.
        return is_rule or _is_kept(tuple(node.params.values()))


def _is_kept(param: Any) -> bool:
    return all(map(_is_kept, param)) if type(param) is tuple else isinstance(param, _KEPT)


class Writer:
    """Numbers the values in the order of their definition, and collects the constants."""

    def __init__(self, elsewhere: Mapping[Value, str] | None = None) -> None:
        """`elsewhere` names constants that need not be collected."""
        self.tensors: dict[str, Array] = {}
        self.constants: dict[str, dict[str, Any]] = {}
        self._names: dict[Value, int | str] = dict(elsewhere or {})
        self._count = 0
        self._stored: dict[Any, str] = {}

    def block(self, block: Block) -> dict[str, Any]:
        self._define(block.inputs)
        inputs = [
            {"name": x.name, "dtype": x.dtype.name}
            | {"shape": self.param(x.shape), "bounds": self.param((x.low, x.high))}
            for x in block.inputs
        ]
        nodes = [self._node(node) for node in block.nodes]
        return {"inputs": inputs, "nodes": nodes, "results": list(map(self._value, block.results))}

    def param(self, x: Any) -> Any:
        """Any parameter, by its type."""
        match x:
            case None | bool() | int() | str():
                return x
            case Hints():  # Defaults are left out, so that a later release may add more.
                return {
                    "hints": {k: v for k, v in x._asdict().items() if v != getattr(NO_HINTS, k)}
                }
            case tuple() if type(x) is tuple:
                return [self.param(part) for part in x]
            case np.integer():
                return int(x)
            case float():
                return {"float": x.hex()}
            case complex():
                return {"complex": self.param((x.real, x.imag))}
            case np.dtype():
                return {"dtype": x.name}
            case Expr():
                return {"sum": [[int(c), *map(self._atom, atoms)] for atoms, c in x.terms]}
            case Window():
                return {"window": self.param((x.shape, x.starts, x.steps))}
            case Block():
                return {"block": self.block(x)}
            case Hook():
                return {"hook": [x.name, self.tree(x.structure)]}
            case ops.Failure(error=type() as error, message=str() as message):
                base = next(kind for kind in error.__mro__ if _ERRORS.get(kind.__name__) is kind)
                prefix = "" if base is error else f"{error.__name__}: "
                return {"failure": [base.__name__, prefix + message, x.verbatim]}
        raise _NeedsPython

    def tree(self, structure: trees.Structure) -> Any:
        if structure.is_leaf():
            return "leaf"
        kind, children = structure.type, [self.tree(child) for child in structure.children()]
        assert kind is not None
        if kind in (type(None), tuple, list):
            return None if kind is type(None) else {kind.__name__: children}
        if issubclass(kind, dict) and all(isinstance(k, _PLAIN) for k in structure.entries()):
            return {"dict": children, "keys": structure.entries()}
        if kind is trees.Alternatives:
            return {"alternatives": children, "keys": structure.entries()[1:]}
        if hasattr(kind, "_fields"):
            return {"namedtuple": children, "name": kind.__name__, "keys": kind._fields}
        if dataclasses.is_dataclass(kind):
            return {"dataclass": children, "name": kind.__name__, "keys": structure.entries()}
        raise UnsupportedError(
            located(
                "a saved function takes and returns only tuples, lists, records and dicts with "
                "plain keys, of a structure that is fixed. For a list that grows at run time, "
                "return np.array(items)."
            )
        )

    def _node(self, node: Node) -> dict[str, Any]:
        written: dict[str, Any] = {"op": node.op.name, "in": list(map(self._value, node.inputs))}
        params = node.params
        if "failure" in params and params["failure"].message is None and len(node.inputs) == 1:
            error = params["failure"].error()  # It depends on nothing, so its text can be kept.
            text = str(error).replace("{", "{{").replace("}", "}}")
            params = {"failure": ops.Failure(type(error), text, verbatim=True)}
        try:
            if params:
                written["params"] = {name: self.param(x) for name, x in params.items()}
        except _NeedsPython:
            message = (
                "a saved file holds no Python, and this line needs some at run time. "
                "td.callback, print and exceptions that hold traced values cannot be saved; "
                "td.hook, td.check and exceptions with an f-string can."
            )
            raise UnsupportedError(located(message, node.source)) from None
        if node.effect and node.source:  # Only these nodes ever report their line.
            written["at"] = [os.path.basename(node.source.file).strip("<>"), node.source.line]
        return written | {"out": self._define(node.outputs)}

    def _define(self, values: Sequence[Value]) -> list[int]:
        numbers = list(range(self._count, self._count + len(values)))
        self._names.update(zip(values, numbers))
        self._count += len(values)
        return numbers

    def _atom(self, atom: Atom) -> Any:
        if not isinstance(atom, Compound):
            assert isinstance(atom, Value)
            return self._value(atom)
        if atom.divisor is None:
            return {"max0": self.param(atom.operand)}
        return {"floordiv": self.param((atom.operand, atom.divisor))}

    def _value(self, value: Value) -> int | str:
        if value.data is not None and value not in self._names:
            name = self._names[value] = f"c{len(self.constants)}"
            self.constants[name] = self._constant(value.data)
        return self._names[value]

    def _constant(self, array: Array) -> dict[str, Any]:
        """A constant as a transposed tensor, so that a weight and its transpose are stored once."""
        order = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
        dense = np.asarray(array.transpose(order), order="C")
        digest = hashlib.sha256(dense.ravel().view(np.uint8).data).digest()
        key = (dense.dtype, dense.shape, digest)
        if key not in self._stored:
            self._stored[key] = f"t{len(self.tensors)}"
            is_complex = dense.dtype.kind == "c"  # safetensors has no type for all of these.
            parts = dense[..., None].view(real_of(dense.dtype)) if is_complex else dense
            self.tensors[self._stored[key]] = parts
        axes = np.argsort(order).tolist()
        return {"tensor": self._stored[key], "dtype": array.dtype.name, "axes": axes}


class _NeedsPython(Exception):
    pass


class Reader:
    """The reverse of `Writer`. What is malformed raises whichever exception it runs into."""

    def __init__(self, constants: dict[str, Any], tensors: dict[str, Array]) -> None:
        self._values: list[Value] = []
        self.constants: dict[str, Value] = {}
        for name, entry in constants.items():
            array, dtype = tensors[entry["tensor"]], dtype_named(entry["dtype"])
            expect(array.dtype == real_of(dtype), "a constant's dtype")
            if dtype == BOOL:  # Machine code takes a bool to be 0 or 1.
                array = np.asarray(array.view(UINT8) != 0)
            array = array.view(dtype).squeeze(-1) if dtype.kind == "c" else array
            self.constants[name] = constant(array.transpose(entry["axes"]))

    def block(self, written: dict[str, Any]) -> Block:
        entries = written["inputs"]
        inputs = [
            Value(dtype_named(x["dtype"]), name=x["name"] and str(x["name"])) for x in entries
        ]
        self._values += inputs
        for value, entry in zip(inputs, entries):
            value.low, value.high = (None if n is None else self.size(n) for n in entry["bounds"])
        for value, entry in zip(inputs, entries):
            value.shape = self.shape(entry["shape"])
        symbols = values_in(n for x in inputs for n in (*x.shape, x.low or 0, x.high or 0))
        expect(not any(x.shape for x in symbols), "a symbol")  # Only now are their shapes known.
        nodes = [self._node(node) for node in written["nodes"]]
        return Block(inputs, nodes, list(map(self._value, written["results"])))

    def param(self, x: Any) -> Any:
        match x:
            case None | bool() | int() | str():
                return x
            case list():
                return tuple(map(self.param, x))
            case {"float": str() as text}:
                return float.fromhex(text)
            case {"complex": [real, imag]}:
                return complex(self.param(real), self.param(imag))
            case {"dtype": name}:
                return dtype_named(name)
            case {"sum": terms}:
                return sizes.total(
                    self.size(c) * sizes.product(map(self._atom, atoms)) for c, *atoms in terms
                )
            case {"window": [shape, starts, steps]}:
                expect(list(map(len, steps)) == [len(starts)] * len(shape), "a window")
                return Window(self.shape(shape), self.shape(starts), tuple(map(self.shape, steps)))
            case {"hints": dict() as given}:
                hints = Hints(**given)
                expect(list(map(type, hints)) == list(map(type, NO_HINTS)), "a loop's hints")
                return hints
            case {"block": block}:
                return self.block(block)
            case {"hook": [str() as name, structure]}:
                return Hook(name, self.tree(structure))
            case {"failure": [name, str() as message, bool() as verbatim]}:
                # A field such as {0.x} would read attributes of the check's operands.
                expect(all(field.isdigit() for field in _fields(message)), "a check's message")
                return ops.Failure(_ERRORS[name], message, verbatim)
        raise ValueError("a parameter is of no known kind")

    def size(self, x: Any) -> Size:
        size: Size = self.param(x)
        expect(isinstance(size, int | Expr), "a size")
        return size if isinstance(size, Expr) else int(size)  # Arithmetic on sizes lets bools in.

    def shape(self, x: list[Any]) -> Shape:
        return tuple(map(self.size, x))

    def tree(self, written: Any) -> trees.Structure:
        return trees.flatten(_skeleton(written))[1]

    def _node(self, written: dict[str, Any]) -> Node:
        op = PRIMITIVES.get(written["op"])
        if op is None:
            raise ValueError(f"there is no operation {written['op']!r} in this release")
        inputs = tuple(map(self._value, written["in"]))
        params = {name: self.param(x) for name, x in written.get("params", {}).items()}
        for name, kind in {"hints": Hints, "failure": ops.Failure, "target": Hook}.items():
            expect(name not in params or isinstance(params[name], kind), f"a node's {name}")
        made = op.infer(*inputs, **params)
        outputs = made if isinstance(made, list) else [made]
        first = len(self._values)
        expect(written["out"] == list(range(first, first + len(outputs))), "a node's outputs")
        self._values += outputs
        # The brackets keep Python from quoting some other file of that name.
        source = Source(f"<{written['at'][0]}>", int(written["at"][1])) if "at" in written else None
        node = Node(op, inputs, params, outputs, source)
        for value in outputs:
            expect(is_supported(value.dtype), "a node's dtype")
            expect(all(isinstance(n, int | Expr) for n in value.shape), "a node's shape")
            value.node = node
        return node

    def _value(self, name: int | str) -> Value:
        if isinstance(name, str):
            return self.constants[name]
        expect(0 <= name < len(self._values), "a value's number")
        return self._values[name]

    def _atom(self, x: Any) -> Size:
        match x:
            case {"max0": operand}:
                return sizes.positive(self.size(operand))
            case {"floordiv": [operand, divisor]}:
                return self.size(operand) // self.size(divisor)
        value = self._value(x)
        expect(value.dtype == INT64 and not value.shape, "a symbol")
        return ops.as_size(value)


def expect(holds: object, what: str) -> None:
    if not holds:
        raise ValueError(f"{what} is malformed")


def _fields(message: str) -> Iterator[str]:
    for _, field, form, _ in string.Formatter().parse(message):
        yield from [field] if field else []
        yield from _fields(form or "")


def _skeleton(written: Any) -> Any:
    """A pytree of this structure. Classes are made anew from their names and fields."""
    if written is None or written == "leaf":
        return written
    (kind,) = written.keys() - {"name", "keys"}
    children, keys = [_skeleton(child) for child in written[kind]], written.get("keys")
    makers: dict[str, Callable[[], Any]] = {
        "tuple": lambda: tuple(children),
        "list": lambda: children,
        "alternatives": lambda: trees.Alternatives(keys, *children),
        "dict": lambda: dict(zip(keys, children, strict=True)),
    }
    if kind in makers:
        return makers[kind]()
    return _record(kind, written["name"], tuple(map(str, keys)))(*children)


@functools.cache
def _record(kind: str, name: str, fields: tuple[str, ...]) -> Any:
    """Both makers refuse a field that is not an identifier."""
    makers: dict[str, Callable[..., Any]] = {
        "namedtuple": collections.namedtuple,
        "dataclass": dataclasses.make_dataclass,
    }
    return makers[kind](name, fields)
