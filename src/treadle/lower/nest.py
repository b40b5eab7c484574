"""A kernel's iteration space and memory accesses, and the choice of how to walk them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np

from treadle.graph import cost, ops, sizes
from treadle.graph.dtypes import FLOAT32, Array, DType
from treadle.graph.ir import Node, Primitive, Value
from treadle.graph.quantized import PANEL, Format, decode
from treadle.graph.sizes import Shape, Size
from treadle.graph.window import Window
from treadle.loops.ir import Machine
from treadle.lower.memory import Ref

# How a float32 product's right operand is stored, if not as that: as a smaller type, or quantized.
Storage: TypeAlias = DType | Format | None


@dataclass(frozen=True)
class Output:
    """`value` goes to `ref`. `how` is "set", or the primitive that combines it with what is there.

    With `indices` it is scattered, and `ref` is the whole target. In a reduction, `how` combines
    the elements with each other, and the strides of the reduced axes are 0.
    """

    value: Value
    ref: Ref
    how: str = "set"
    indices: tuple[Value, ...] = ()


@dataclass(frozen=True)
class Product:
    """One product of a kernel. `left` and `right` are keys of the nest's inputs, which give the
    start of a row and of a column; the nest then follows them as it is merged and cut."""

    result: Value
    left: Value
    right: Value
    depth: Size
    left_step: Size  # Between the elements of a row.
    right_step: Size | None  # Between those of a column, or None if it is in panels already.
    storage: Storage = None
    column: Value | None = None  # The key of the column's number, for any of the next three.
    # Whether the sum runs down a quantized matrix's columns. `right` is then its first panel, and
    # `right_step` is from one panel to the next.
    turned: bool = False
    upper: bool = False  # Whether only the diagonal and what is above it are wanted.
    # The layout of a right operand that is a window: its last two axes make its columns.
    patches: Ref | None = None
    paired: bool = False  # Whether each element of both operands is two bfloat16s along the sum.


@dataclass(frozen=True)
class Nest:
    """For each index of `shape`: read `inputs`, compute `members` in order, and write the outputs.

    The refs of inputs, stores and reductions all have the nest's shape.
    """

    shape: Shape
    inputs: dict[Value, Ref]
    members: list[Node] = field(default_factory=list)
    stores: list[Output] = field(default_factory=list)
    reductions: list[Output] = field(default_factory=list)
    reduced: frozenset[int] = frozenset()
    continues: bool = False  # Whether reductions combine with what their refs already hold.
    scatters: list[Output] = field(default_factory=list)
    is_copy: bool = False  # It only moves an array, on the way to the step's own work.
    is_short: bool = False  # Its axes are, so unrolling would not pay.
    # Memory to prefetch on the way, and whether it is to be written.
    upcoming: list[tuple[Ref, bool]] = field(default_factory=list)
    overlapping: bool = False  # Whether a store may reach one element from two indices.
    in_order: bool = False  # Whether reductions must take their elements one after another.
    tables: dict[Value, Ref] = field(default_factory=dict)  # What gathers read from.
    # For each concatenation: its index along the joined axis, and each piece as if it went on.
    pieces: dict[Node, list[Ref]] = field(default_factory=dict)

    def refs(self) -> Iterator[Ref]:
        yield from self.inputs.values()
        yield from (ref for ref, _ in self.upcoming)
        yield from (output.ref for output in (*self.stores, *self.reductions))
        yield from (ref for refs in self.pieces.values() for ref in refs)

    def mapped(self, shape: Shape, change: Callable[[Ref], Ref]) -> Nest:
        return replace(
            self,
            shape=shape,
            inputs={value: change(ref) for value, ref in self.inputs.items()},
            upcoming=[(change(ref), to_write) for ref, to_write in self.upcoming],
            stores=[replace(output, ref=change(output.ref)) for output in self.stores],
            reductions=[replace(output, ref=change(output.ref)) for output in self.reductions],
            pieces={node: list(map(change, refs)) for node, refs in self.pieces.items()},
        )

    def through(self, window: Window) -> Nest:
        return self.mapped(window.shape, lambda ref: ref.through(window))

    def narrowed(self, axis: int, start: Size, length: Size) -> Nest:
        return self.through(Window.whole(self.shape).slice(axis, start, length))

    def merged(self, kept: int = 0) -> Nest:
        """With axes of 1 dropped and neighbours joined where all refs allow, but the last few."""
        rank, refs = len(self.shape), list(self.refs())
        groups: list[list[int]] = []
        for axis, n in enumerate(self.shape):
            free = axis < rank - kept
            if free and n == 1:
                continue
            outer = groups[-1][-1] if groups and free else None
            alike = outer is not None and (outer in self.reduced) == (axis in self.reduced)
            if alike and all(r.strides[groups[-1][-1]] == r.strides[axis] * n for r in refs):
                groups[-1].append(axis)
            else:
                groups.append([axis])
        if len(groups) == rank:
            return self
        shape = tuple(sizes.product(self.shape[axis] for axis in group) for group in groups)

        def change(ref: Ref) -> Ref:
            strides = tuple(ref.strides[group[-1]] for group in groups)
            return Ref(ref.pointer, shape, strides, ref.offset, ref.memory)

        reduced = frozenset(k for k, group in enumerate(groups) if group[0] in self.reduced)
        return replace(self.mapped(shape, change), reduced=reduced)

    def varies(self) -> dict[Value, frozenset[int]]:
        """The axes that each value depends on."""

        def moving(*refs: Ref) -> frozenset[int]:
            return frozenset(k for ref in refs for k, s in enumerate(ref.strides) if s != 0)

        axes = {value: moving(ref) for value, ref in self.inputs.items()}
        for node in self.members:
            if node.op is ops.CONCAT:
                axes[node.output] = moving(*self.pieces[node])
            else:
                operands = node.inputs[node.op is ops.GATHER :]
                axes[node.output] = frozenset().union(*(axes[x] for x in operands))
        return axes

    def indexed_stride(self, table: Ref, indices: tuple[Value, ...], axis: int) -> Size | None:
        """How far a gather or scatter moves with each step along an axis, if that is constant."""
        varies, steps = self.varies(), []
        for index, stride in zip(indices, table.strides):
            if axis in varies[index]:
                if index not in self.inputs or self.inputs[index].pointer is not None:
                    return None
                steps.append(self.inputs[index].strides[axis] * stride)
        return sizes.total(steps)

    def operations(self) -> int:
        """Roughly the instructions that one index takes."""
        computing = sum(
            cost.instructions(n.op.name) if n.op.elementwise else 2 for n in self.members
        )
        memory = sum(ref.in_memory for ref in self.inputs.values()) + 2 * len(self.stores)
        return max(1, computing + memory + 2 * len(self.reductions) + 3 * len(self.scatters))

    def work(self) -> Size:
        return sizes.product(self.shape) * self.operations()

    def element_type(self) -> DType:
        """The type that decides how many lanes a vector has."""
        values = [*self.inputs, *(node.output for node in self.members)]
        floats = [x.dtype for x in values if x.dtype.kind == "f"]
        return max(floats or [x.dtype for x in values], key=lambda dtype: dtype.itemsize)

    def interleaved(self, axis: int) -> list[list[Output]]:
        """The groups of stores that fill each other's gaps along an axis, in order of memory."""
        groups = []
        for first in self.stores if len(self.stores) > 1 else ():
            if (stride := first.ref.strides[axis]) in range(2, len(self.stores) + 1):
                alike = {
                    x.ref.offset - first.ref.offset: x
                    for x in self.stores
                    if x.ref.pointer is first.ref.pointer
                    and (x.how, x.ref.strides) == ("set", first.ref.strides)
                }
                if alike.keys() == set(range(cost.guess(stride))):
                    groups.append([alike[k] for k in range(len(alike))])
        return groups

    def strides_along(self, axis: int) -> list[tuple[Size | None, bool]]:
        """The stride of every memory access along an axis, and whether it is a write."""
        refs = [*self.inputs.values(), *(ref for refs in self.pieces.values() for ref in refs)]
        found: list[tuple[Size | None, bool]]
        found = [(ref.strides[axis], False) for ref in refs if ref.in_memory]
        together = {id(output) for group in self.interleaved(axis) for output in group}
        found += [(1 if id(x) in together else x.ref.strides[axis], True) for x in self.stores]
        for node in self.members:
            if node.op is ops.GATHER:
                table = self.tables[node.inputs[0]]
                found.append((self.indexed_stride(table, node.inputs[1:], axis), False))
        return found

    def vector_axis(self, machine: Machine) -> int | None:
        """The axis along which vectors do the most for each instruction. None means scalars."""
        width, operations = machine.lanes(self.element_type()), self.operations()
        best, best_cost = None, float(operations + 1)
        picks = [total.how in ("maximum", "minimum") for total in self.reductions]
        if picks and all(picks) and sizes.at_least(4, sizes.product(self.shape)):
            return None  # Comparing across lanes takes longer than so few comparisons do.
        for axis in reversed(range(len(self.shape))):
            if any(self.indexed_stride(s.ref, s.indices, axis) != 1 for s in self.scatters):
                continue
            if self.in_order and axis in self.reduced:
                continue
            length = max(cost.guess(self.shape[axis]), 1)
            lanes = min(length, width)
            each = float(operations)
            for stride, is_write in self.strides_along(axis):
                shuffled = 1 if is_dense_enough(stride, is_write) else lanes * (1.5 + is_write)
                each += 0 if stride in (0, 1) else shuffled
            each = each * -(-length // width) / length
            if axis in self.reduced:
                each += 6 * len(self.reductions) / cost.guess(self.reduced_count() + 1)
            if axis == len(self.shape) - 1:
                each *= 0.9  # Walking memory in order is kinder to the caches.
            if each < best_cost:
                best, best_cost = axis, each
        return best

    def reduced_count(self) -> Size:
        return sizes.product(self.shape[axis] for axis in self.reduced)

    def thread_axis(self) -> int | None:
        """The axis to divide among threads: the outermost that is long enough."""
        if self.scatters or self.overlapping:
            return None
        kept = [k for k in range(len(self.shape)) if k not in self.reduced]
        axes = kept if kept or self.in_order else sorted(self.reduced)
        long = [k for k in axes if cost.guess(self.shape[k]) >= 8]
        return long[0] if long else max(axes, key=lambda k: cost.guess(self.shape[k]), default=None)


def is_dense_enough(stride: Size | None, is_write: bool) -> bool:
    """Whether an access takes whole vectors, and at most a shuffle."""
    return stride in (0, 1, -1) or (stride == 2 and not is_write)


def _infer_product(a: Value, b: Value, *, columns: Size, **storing: object) -> Value:
    return Value(FLOAT32 if storing.get("paired") else a.dtype, (*a.shape[:-1], columns))


def _product(a: Array, b: Array, *, columns: int, storage: Storage = None, **flags: bool) -> Array:
    if flags.get("patches"):
        b = b.reshape(*a.shape[:-2], a.shape[-1], columns)
    if flags.get("paired"):
        b = b.mT.reshape(*a.shape[:-2], -1, b.shape[-2]) if b.ndim > a.ndim else b
        bits = (np.ascontiguousarray(x).view(np.uint16) for x in (a, b))
        a, b = ((x.astype(np.uint32) << 16).view(FLOAT32) for x in bits)
        b = b.mT
    if isinstance(storage, Format):  # Every matrix of the batch is the same one.
        whole = storage._replace(rows=b.shape[-3] * PANEL, columns=storage.groups * storage.group)
        b = decode(b[(0,) * (b.ndim - 3)], **whole._asdict())
        b = b if flags.get("turned") else b.T
    elif storage is not None:
        b = b.view(storage).astype(a.dtype)
    if b.ndim > a.ndim:
        b = np.moveaxis(b, -3, -2).reshape(*b.shape[:-3], b.shape[-2], b.shape[-3] * b.shape[-1])
    return np.asarray(a @ b[..., :columns])


# A target's own `matmul`. With one more axis, `b` is packed as `[..., panels, k, width]`.
# With `patches`, `b` has yet to be reshaped: its last two axes make its columns.
# With `upper`, the result is unspecified below its diagonal.
# A quantized `b` stands for its matrix's transpose, or if `turned` for the matrix.
# If `paired`, `a` and the transpose of `b` are given, as the bits of bfloat16s, or `b` is packed.
PRODUCT = Primitive("product", _infer_product, _product)
