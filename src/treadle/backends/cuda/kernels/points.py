"""What one thread does at one index of a nest."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from treadle.backends.cuda import instructions as gpu
from treadle.graph import ops
from treadle.graph.dtypes import INT64, UINT64
from treadle.graph.ir import Node, Value
from treadle.loops import code, scalar
from treadle.loops.code import Reg
from treadle.lower.context import Context
from treadle.lower.memory import Ref
from treadle.lower.nest import Nest, Output, Product
from treadle.passes import idioms

Index = dict[int, Reg]  # By axis.


def divided(a: Reg, b: Reg) -> tuple[Reg, Reg]:
    """The quotient and remainder of numbers that are not negative, which is cheaper."""
    if b.constant == 1:
        return a, code.const(0)
    if a.constant is not None and b.constant is not None:
        return a / b, a % b
    quotient = code.bitcast(code.bitcast(a, UINT64) / code.bitcast(b, UINT64), INT64)
    return quotient, a - quotient * b


def unravel(context: Context, nest: Nest, axes: Sequence[int], flat: Reg) -> Index:
    """The index that comes at some position, in the row-major order of these axes."""
    index = {}
    for axis in reversed(axes[1:]):
        flat, index[axis] = divided(flat, context.size(nest.shape[axis]))
    return index | dict.fromkeys(axes[:1], flat)


def offset(context: Context, ref: Ref, index: Index) -> Reg:
    total = context.size(ref.offset)
    for axis, position in index.items():
        if ref.strides[axis] != 0:
            total = total + position * context.size(ref.strides[axis])
    return total


class Point:
    """`given` has the values of the nest's products there."""

    def __init__(
        self, context: Context, nest: Nest, index: Index, given: dict[Value, Reg] | None = None
    ) -> None:
        self.context, self.nest, self.index = context, nest, index
        self._values = dict(given or {})
        for node in nest.members:
            self._values[node.output] = self._compute(node)

    def __getitem__(self, value: Value) -> Reg:
        if value not in self._values:
            self._values[value] = self._read(self.nest.inputs[value])
        return self._values[value]

    def _read(self, ref: Ref, indices: Sequence[Value] | None = None) -> Reg:
        if ref.pointer is not None and not ref.in_memory:
            return ref.pointer
        place = self._offset(ref, indices)
        return place if ref.pointer is None else ref.pointer[place]

    def _offset(self, ref: Ref, indices: Sequence[Value] | None) -> Reg:
        index = self.index if indices is None else dict(enumerate(map(self.__getitem__, indices)))
        return offset(self.context, ref, index)

    def _compute(self, node: Node) -> Reg:
        context, nest = self.context, self.nest
        if node.op is ops.GATHER:
            return self._read(nest.tables[node.inputs[0]], node.inputs[1:])
        if node.op is ops.CONCAT:
            return self._concatenate(node)
        name, operands = idioms.recognise(node)
        if not all(x in self._values or x in nest.inputs for x in operands):
            name, operands = node.op.name, node.inputs  # It began in another kernel.
        terms = (total.value for total in nest.reductions if total.how == "add")
        fuses = context.fuses_sums if name == "mul" and node.output in terms else context.fuses_all
        return scalar.compute(name, *(self[x] for x in operands), fuses=fuses, **node.params)

    def _concatenate(self, node: Node) -> Reg:
        along, *pieces = self.nest.pieces[node]
        position, result = self._read(along), code.Variable(code.const(0, node.output.dtype))
        ends = [self.context.size(n) for n in ops.offsets(node.inputs, node.params["axis"])]
        for piece, start, stop in zip(pieces, ends, ends[1:]):
            with code.when((position >= start) & (position < stop)):
                result.set(self._read(piece))
        return result.get()

    def write(self, is_atomic: Callable[[Output], bool] = lambda output: False) -> None:
        """Everything is read first, since an output may replace an input."""
        outputs = (*self.nest.stores, *self.nest.scatters)
        places = [(self[x.value], self._offset(x.ref, x.indices or None)) for x in outputs]
        for total in self.nest.reductions:
            self[total.value]
        for output, (value, place) in zip(outputs, places):
            assert output.ref.pointer is not None
            pointer = output.ref.pointer + place
            value = code.cast(value, pointer.dtype)
            if is_atomic(output):
                gpu.atomic_add(pointer, value)
                continue
            if output.how != "set":
                value = scalar.compute(output.how, pointer[0], value, fuses=self.context.fuses_all)
            code.store(pointer, value)


def multiply_add(context: Context, a: Reg, b: Reg, total: code.Variable) -> None:
    total.set(code.fma(a, b, total.get()) if context.fuses_sums else total.get() + a * b)


def factor(context: Context, nest: Nest, product: Product, side: int, index: Index, k: Reg) -> Reg:
    """Element `k` of the left operand's row, or of the right one's column."""
    ref = nest.inputs[(product.left, product.right)[side]]
    step = (product.left_step, product.right_step)[side]
    assert ref.pointer is not None and step is not None
    return ref.pointer[offset(context, ref, index) + k * context.size(step)]
