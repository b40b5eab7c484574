"""Complex values as two real ones, which vectorise with no shuffles.

The parts are interleaved only where memory is shared with the outside.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from treadle.graph import formula as f
from treadle.graph import ops, sizes
from treadle.graph.build import building
from treadle.graph.dtypes import BOOL, DType, real_of
from treadle.graph.formula import Term
from treadle.graph.ir import Block, Node, Value
from treadle.graph.rewrite import prune
from treadle.graph.sizes import Size
from treadle.passes.legalize import complex_math
from treadle.passes.legalize.common import OUTSIDE, Retyper, scatter_in_turn, stored_type


def _product(a: Sequence[Value], b: Sequence[Value]) -> list[Value]:
    return [x.value for x in complex_math.multiply(*map(Term, (*a, *b)))]


def _reduced_product(parts: Sequence[Value], axes: Sequence[int]) -> list[Value]:
    shape = parts[0].shape
    kept = [k for k in range(len(shape)) if k not in axes]
    count, left = sizes.product(shape[k] for k in axes), [shape[k] for k in kept]
    rows = [ops.reshape(ops.transpose(x, [*axes, *kept]), [count, *left]) for x in parts]

    def step(index: Size, product: list[Value]) -> list[Value]:
        return _product(product, [ops.pick(x, 0, index) for x in rows])

    return ops.loop(count, [ops.full(left, start, parts[0].dtype) for start in (1, 0)], step)


class Complexes(Retyper):
    """A complex value is replaced by its real part, and `imaginary` holds the other."""

    def __init__(self) -> None:
        super().__init__()
        self.imaginary: dict[Value, Value] = {}

    @staticmethod
    def replaces(dtype: DType) -> bool:
        return dtype.kind == "c"

    def parts(self, *values: Value) -> list[Value]:
        """The replacements of these values: one for each real, and two for each complex."""
        found = []
        for x in values:
            if x.data is not None and self.replaces(x.dtype) and x not in self.replaced:
                halves = (np.array(part, order="C") for part in (x.data.real, x.data.imag))
                self.replaced[x], self.imaginary[x] = map(ops.constant, halves)
            found += [self(x), self.imaginary[x]] if self.replaces(x.dtype) else [self(x)]
        return found

    def assign(self, values: Sequence[Value], parts: Sequence[Value]) -> None:
        """The inverse of `parts`."""
        left = iter(parts)
        for x in values:
            self.replaced[x] = next(left)
            if self.replaces(x.dtype):
                self.imaginary[x] = next(left)

    def packed(self, x: Value) -> Value:
        """`x` as NumPy holds it."""
        if not self.replaces(x.dtype):
            return self(x)
        real, imag = self.parts(x)
        dtype, shape = stored_type(x.dtype, real.shape)
        if real.made_by(ops.EMPTY) and imag.made_by(ops.EMPTY):
            return ops.empty(shape, dtype)
        base, _ = ops.unview(real)
        if base.shape == shape and self.unpacked([x], [base]) == [real, imag]:
            return base
        return f.stack([Term(real), Term(imag)], -1).value

    def unpacked(self, values: Sequence[Value], stored: Sequence[Value]) -> list[Value]:
        """The parts of values that are held as NumPy holds them."""
        parts = []
        for x, new in zip(values, stored):
            parts += [ops.pick(new, x.rank, k) for k in (0, 1)] if self.replaces(x.dtype) else [new]
        return parts

    def graph(self, graph: Block) -> Block:
        inputs = self.fresh(graph.inputs)
        for x in inputs:
            if self.replaces(x.dtype):
                x.dtype, x.shape = stored_type(x.dtype, x.shape)
        with building(inputs, alone=True) as copy:
            self.assign(graph.inputs, self.unpacked(graph.inputs, inputs))
            self.run(graph.nodes)
            copy.results = [self.packed(x) for x in graph.results]
        return prune(copy)

    def node(self, node: Node) -> Sequence[Value]:
        if not self.touches(node):
            return super().node(node)
        self.assign(node.outputs, self.split(node))
        return [self(x) for x in node.outputs]

    def contents(self, block: Block) -> list[Value]:
        self.run(block.nodes)
        return self.parts(*block.results)

    def loop(self, node: Node) -> list[Value]:
        old, inputs = node.blocks[0], []
        for x in self.fresh(old.inputs):
            inputs += [x, Value(real_of(x.dtype), x.shape)] if self.replaces(x.dtype) else [x]
            x.dtype = real_of(x.dtype)
        with building(inputs) as body:
            self.assign(old.inputs, inputs)
            body.results = self.contents(old)
        params = node.params | {"count": self.size(node.params["count"]), "body": body}
        return ops.emit(ops.LOOP, *self.parts(*node.inputs), **params)

    def split(self, node: Node) -> Sequence[Value]:
        """The parts of the node's outputs."""
        op, parts = node.op, self.parts(*node.inputs)
        if op is ops.LOOP:
            return self.loop(node)
        if op is ops.COND:
            return ops.cond(parts[0], [partial(self.contents, b) for b in node.blocks])
        if op in OUTSIDE:
            return self.unpacked(node.outputs, self.outside(node, [*map(self.packed, node.inputs)]))
        if op in complex_math.FUNCTIONS:
            return [x.value for x in complex_math.FUNCTIONS[op](*map(Term, parts))]
        params, dtype = self.params(node), node.output.dtype
        if op is ops.EMPTY:
            return [ops.empty(params["shape"], real_of(dtype)) for _ in range(2)]
        if op is ops.cast:
            if dtype == BOOL:
                return [ops.bit_or(*(ops.ne(x, 0) for x in parts))]
            both = [*parts, ops.full(parts[0].shape, 0, real_of(dtype))]
            return [ops.cast(x, dtype=real_of(dtype)) for x in both[: 1 + self.replaces(dtype)]]
        if op in (ops.make_complex, ops.real, ops.imag):
            return parts[op is ops.imag :]
        if op is ops.absolute:
            return [ops.hypot(*parts)]
        if params.get("how") == "mul":
            if op is ops.REDUCE:
                return _reduced_product(parts, params["axes"])
            return scatter_in_turn(parts[:2], parts[2:4], parts[4:], _product)
        # Every other primitive treats the two parts alike.
        sides = ([self.parts(x)[side] for x in node.inputs] for side in (0, -1))
        results = [ops.emit(op, *operands, **params)[0] for operands in sides]
        if op in (ops.eq, ops.ne):
            return [(ops.bit_and if op is ops.eq else ops.bit_or)(*results)]
        return results
