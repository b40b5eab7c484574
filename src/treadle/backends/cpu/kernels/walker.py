"""Writing the loops of a nest, with explicit vectors.

Unrolling is a vector several times as wide as the machine's, which LLVM splits into independent
chains. What is left at the end of an axis is a few narrower vectors if its length is known, and
otherwise a loop of masked ones.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial

from treadle.backends.cpu import tuning
from treadle.backends.cpu.kernels import vectors
from treadle.backends.cpu.kernels.context import CpuContext
from treadle.backends.cpu.kernels.stages import in_stages
from treadle.graph import cost, ops, sizes
from treadle.graph.dtypes import BOOL, FLOAT32, FLOAT64, INT32, DType
from treadle.graph.ir import Node, Value
from treadle.graph.sizes import Size
from treadle.loops import code, scalar
from treadle.loops.code import Reg
from treadle.lower.memory import Ref
from treadle.lower.nest import Nest, Output, is_dense_enough
from treadle.passes import idioms

UNROLLED_OPERATIONS = 400  # A nest that takes no more than this becomes straight-line code.


@dataclass(eq=False, repr=False)
class _Point:
    """A place in the nest: the indices of the open loops, and the values computed so far."""

    indices: dict[int, Reg] = field(default_factory=dict)
    values: dict[Value, Reg] = field(default_factory=dict)
    lanes: int = 1
    mask: Reg | None = None
    interior: bool = False  # Whether every lane is in the main piece of each concatenation.
    sums: list[code.Variable] = field(default_factory=list)
    unfolded: Sequence[Reg] = ()  # Where each total goes as a vector, to be folded with others.

    def at(self, axis: int, index: Reg) -> _Point:
        return replace(self, indices=self.indices | {axis: index}, values=dict(self.values))


class Walker:
    """Writes one nest on one thread."""

    def __init__(self, context: CpuContext, nest: Nest, vector: int | None) -> None:
        self.context, self.nest, self.vector = context, nest, vector
        self.varies = nest.varies()
        self.width = 1 if vector is None else context.machine.lanes(nest.element_type())
        axes = sorted(range(len(nest.shape)), key=lambda k: (k in nest.reduced, k == vector))
        self.kept = len(axes) - len(nest.reduced)
        self.order = axes
        self.operations = nest.operations()
        self.interleaved = [] if vector is None else nest.interleaved(vector)
        self.wide = self.width * self._copies()

    def _copies(self) -> int:
        """How many of the machine's vectors each trip of the innermost loop handles."""
        nest, registers = self.nest, self.context.machine.vector_registers
        if self.vector is None:
            return 1
        if not all(is_dense_enough(*access) for access in nest.strides_along(self.vector)):
            self.width = min(self.width, 8)
            return 1
        if nest.is_short:
            return 1
        if self.operations <= 12:
            # Down the columns of a reduction, each vector is a chain of dependent additions.
            sums = [self._sum_type(output) for output in nest.reductions]
            is_chained = self.vector not in nest.reduced and sums == [nest.element_type()]
            is_known = isinstance(nest.shape[self.vector], int)
            return registers // 2 if is_chained and is_known else 4
        length = nest.shape[self.vector]
        is_long = isinstance(length, int) and length >= 32 * self.width
        if is_long and self.operations <= 36 and self.vector in nest.reduced:
            return 4  # A total lengthens each vector's chain, so more of them must overlap.
        return registers // 8 if self.operations <= 120 else 1

    def _sum_type(self, output: Output) -> DType:
        """A long float32 sum is accumulated in float64."""
        dtype = output.value.dtype
        in_turn = cost.LONGEST_NARROW_SUM if self.vector is not None else 16
        short = sizes.at_least(in_turn, self.nest.reduced_count())
        return FLOAT64 if (dtype, output.how) == (FLOAT32, "add") and not short else dtype

    def run(self) -> None:
        written = code.here()[-1][0]
        start = len(written)
        self._walk(0, _Point())
        if self.vector is not None and not (self.nest.scatters or self.nest.overlapping):
            written[start:] = in_stages(written[start:], self.context)

    def _walk(self, depth: int, point: _Point) -> None:
        self._compute(point)
        if depth == self.kept and self.nest.reductions and not point.sums:
            self._reduce(depth, point)
        elif depth == len(self.order):
            self._write(point)
        elif (axis := self.order[depth]) == self.vector:
            self._vector_loop(axis, point, lambda inner: self._walk(depth + 1, inner))
        elif self._is_small(depth):
            for index in range(cost.guess(self.nest.shape[axis])):
                self._walk(depth + 1, point.at(axis, code.const(index)))
        elif depth + 1 == self.kept and self._has_short_rows(axis):
            self._short_rows(depth, axis, point)
        else:
            with self._loop(axis, code.const(0), self.context.size(self.nest.shape[axis])) as i:
                self._walk(depth + 1, point.at(axis, i))

    def _total_lanes(self) -> int:
        """Of a total that is taken along the vector axis."""
        assert self.vector is not None
        longest = sizes.upper_bound(self.nest.shape[self.vector]) or self.width
        return min(self.width, 1 << (longest - 1).bit_length())

    def _has_short_rows(self, axis: int) -> bool:
        """Whether folding each row's vector into one number would be much of the work."""
        nest = self.nest
        if self.vector not in nest.reduced or any(x.value.dtype == BOOL for x in nest.reductions):
            return False
        is_short = sizes.at_least(tuning.SHORT_ROW * self.width, nest.reduced_count())
        is_many = 4 <= self._total_lanes() <= cost.guess(nest.shape[axis])
        return is_short and is_many and not nest.continues

    def _short_rows(self, depth: int, axis: int, point: _Point) -> None:
        """As many rows at a time as a vector has lanes, whose totals are folded all together."""
        nest, lanes = self.nest, self._total_lanes()
        buffers = [code.local(self._sum_type(output), lanes * lanes) for output in nest.reductions]
        length, is_whole = self.context.size(nest.shape[axis]), nest.shape[axis] % lanes == 0
        with self._loop(axis, code.const(0), length, lanes) as first:
            count = code.const(lanes) if is_whole else code.minimum(length - first, lanes)
            with code.loop(0, count) as row:
                unfolded = [buffer + row * lanes for buffer in buffers]
                self._walk(depth + 1, replace(point.at(axis, first + row), unfolded=unfolded))
            mask = None if is_whole else code.ramp(lanes, INT32) < code.cast(count, INT32)
            for output, buffer in zip(nest.reductions, buffers):
                rows = [code.load(buffer + k * lanes, lanes) for k in range(lanes)]
                assert output.ref.pointer is not None
                pointer = output.ref.pointer + self._offset(output.ref, point.at(axis, first))
                totals = code.cast(vectors.fold_each(output.how, rows), pointer.dtype)
                vectors.store(pointer, self.context.size(output.ref.strides[axis]), totals, mask)

    def _loop(self, axis: int, start: Reg, stop: Reg, step: int = 1) -> AbstractContextManager[Reg]:
        shape, inner = self.nest.shape, self.order[self.order.index(axis) + 1 :]
        each = self.operations * sizes.product(shape[k] for k in inner)
        return self.context.loop(start, stop, step, shape[axis], each)

    def _is_small(self, depth: int) -> bool:
        """Whether the loops from this one inwards are short enough to unroll."""
        lengths = sizes.static(self.nest.shape[axis] for axis in self.order[depth:])
        if lengths is None or max(lengths) > 8 * self.width:
            return False
        total = self.operations
        along = sum(n for axis, n in zip(self.order[depth:], lengths) if axis == self.vector)
        if total >= tuning.HEAVY_OPERATIONS and along > 4 * self.width:
            return False  # A loop costs these nothing, and takes far less time to compile.
        for axis, n in zip(self.order[depth:], lengths):
            total *= -(-n // self.width) if axis == self.vector else n
        whole = depth == 0 or self._is_small(0)
        return total <= (UNROLLED_OPERATIONS if whole else UNROLLED_OPERATIONS // 12)

    def _vector_loop(self, axis: int, point: _Point, body: Callable[[_Point], None]) -> None:
        length, size = self.nest.shape[axis], self.context.size

        def step(index: Reg, lanes: int, mask: Reg | None = None) -> None:
            body(replace(point.at(axis, index), lanes=lanes, mask=mask, interior=mask is None))

        def masked(start: Reg, stop: Reg) -> None:
            is_brief = (low, high) == (0, length) and axis == self.order[-1]
            loop = code.loop if is_brief else partial(self._loop, axis)
            with loop(start, stop, self.width) as i:
                left = code.cast(code.minimum(stop - i, self.width), INT32)
                step(i, self.width, code.ramp(self.width, INT32) < left)

        low, high = self._interior(axis)
        if isinstance(length, int) and (low, high) == (0, length):
            main = length - length % self.wide
            if length <= self.wide or self._is_small(0):
                for index in range(0, main, self.wide):
                    step(code.const(index), self.wide)
            else:
                self._main_loop(axis, point, body, (code.const(0), code.const(main), self.wide))
            for lanes in self._remainder(length - main):
                step(code.const(main), lanes)
                main += lanes
            return
        # A short axis would mostly miss the wide loop.
        wide = self.width if sizes.at_least(2 * self.wide, length) else self.wide
        start = code.minimum(size(sizes.ceildiv(low, self.width) * self.width), size(length))
        start = code.const(0) if low == 0 else start
        stop = start + (code.maximum(size(high) - start, 0) & -wide)
        if low != 0:
            masked(code.const(0), start)
        self._main_loop(axis, point, body, (start, stop, wide))
        if wide == self.width and self._ends_singly():
            with code.loop(stop, size(length)) as i:
                step(i, 1)
        else:
            masked(stop, size(length))

    def _main_loop(
        self, axis: int, point: _Point, body: Callable[[_Point], None], span: tuple[Reg, Reg, int]
    ) -> None:
        """Whole vectors. Widening costs more than adding, so a few trips are first added narrow."""
        (start, stop, lanes), pairs = span, [*zip(self.nest.reductions, point.sums)]
        point = replace(point, lanes=lanes, mask=None, interior=True)
        widens = any(total.cell.dtype != output.value.dtype for output, total in pairs)
        if not (widens and axis in self.nest.reduced):
            with self._loop(axis, start, stop, lanes) as i:
                body(point.at(axis, i))
            return
        with self._loop(axis, start, stop, stretch := lanes * tuning.NARROW_TRIPS) as first:
            parts = [
                total if total.cell.dtype == output.value.dtype
                else code.Variable(code.const(0, FLOAT32, total.cell.lanes))
                for output, total in pairs
            ]  # fmt: skip
            with code.loop(first, code.minimum(first + stretch, stop), lanes) as i:
                body(replace(point.at(axis, i), sums=parts))
            for part, total in zip(parts, point.sums):
                if part is not total:
                    total.set(total.get() + code.cast(part.get(), FLOAT64))

    def _ends_singly(self) -> bool:
        """Whether up to three light elements take less time than a masked store. With AVX-512 that
        is quick, but then a vector has more lanes."""
        nest = self.nest
        return self.width <= 4 and self.operations <= 12 and not (nest.reductions or nest.pieces)

    def _remainder(self, count: int) -> list[int]:
        """The lanes of the vectors that cover the end of an axis. Between basic blocks, LLVM takes
        a vector apart into scalars unless it fits one register or is a power of two of them."""
        nest = self.nest
        dtypes = [x.dtype for x in (*nest.inputs, *(node.output for node in nest.members))]
        dtypes += map(self._sum_type, nest.reductions)
        fitting, found = min(map(self.context.machine.lanes, dtypes)), []
        while count:
            found.append(count if count <= fitting else 1 << (count.bit_length() - 1))
            count -= found[-1]
        return found

    def _joined_along(self, node: Node) -> bool:
        return self.vector is not None and self.nest.pieces[node][0].strides[self.vector] != 0

    def _main_piece(self, node: Node) -> int:
        lengths = [cost.guess(x.shape[node.params["axis"]]) for x in node.inputs]
        return lengths.index(max(lengths))

    def _interior(self, axis: int) -> tuple[Size, Size]:
        """The range of the vector axis in which no concatenation needs to choose a piece."""
        low: Size = 0
        high = self.nest.shape[axis]
        for node, (position, *_) in self.nest.pieces.items():
            if self._joined_along(node):
                k, ends = self._main_piece(node), ops.offsets(node.inputs, node.params["axis"])
                if [n for n in position.strides if n != 0] != [1] or position.strides[axis] != 1:
                    return 0, 0
                low = sizes.maximum(low, ends[k] - position.offset)
                high = sizes.minimum(high, ends[k + 1] - position.offset)
        return low, high

    def _offset(self, ref: Ref, point: _Point) -> Reg:
        offset = self.context.size(ref.offset)
        for axis, index in point.indices.items():
            if ref.strides[axis] != 0:
                offset = offset + index * self.context.size(ref.strides[axis])
        return offset

    def _stride(self, ref: Ref) -> Reg:
        return self.context.size(0 if self.vector is None else ref.strides[self.vector])

    def _read(self, ref: Ref, point: _Point, mask: Reg | None) -> Reg:
        if ref.pointer is not None and not ref.in_memory:
            return ref.pointer
        offset, stride = self._offset(ref, point), self._stride(ref)
        lanes = 1 if stride.constant == 0 and mask is point.mask else point.lanes
        if ref.pointer is None:
            return offset if lanes == 1 else offset + code.ramp(lanes) * stride
        return vectors.load(ref.pointer + offset, stride, lanes, mask)

    def _compute(self, point: _Point) -> None:
        """Compute whatever the open loops' indices decide, so that inner loops do not repeat it."""
        values, bound = point.values, point.indices.keys()
        for value, ref in self.nest.inputs.items():
            if value not in values and bound >= self.varies[value]:
                values[value] = self._read(ref, point, point.mask)
        for node in self.nest.members:
            if node.output in values or not bound >= self.varies[node.output]:
                continue
            if node.op is ops.GATHER:
                values[node.output] = self._gather(node, point)
            elif node.op is ops.CONCAT:
                values[node.output] = self._concatenate(node, point)
            else:
                name, operands = idioms.recognise(node)
                if not all(x in values for x in operands):  # It began in another kernel.
                    name, operands = node.op.name, node.inputs
                registers, fuses = [values[x] for x in operands], self._fuses(node)
                values[node.output] = scalar.compute(name, *registers, fuses=fuses, **node.params)

    def _fuses(self, node: Node) -> bool:
        """By default, only a product that is itself a term of a sum may go unrounded."""
        terms = (total.value for total in self.nest.reductions if total.how == "add")
        is_term = node.op is ops.mul and node.output in terms
        return self.context.fuses_sums if is_term else self.context.fuses_all

    def _indexed(
        self, table: Ref, indices: tuple[Value, ...], point: _Point
    ) -> tuple[Reg, Reg | None]:
        """The offset of the first lane and the stride; or the offset of every lane and None."""
        stride = 0 if self.vector is None else self.nest.indexed_stride(table, indices, self.vector)
        offset = self.context.size(table.offset)
        for index, distance in zip(indices, table.strides):
            value = point.values[index]
            if stride is not None and value.lanes > 1:
                value = self._offset(self.nest.inputs[index], point)
            offset = offset + value * self.context.size(distance)
        return offset, None if stride is None else self.context.size(stride)

    def _gather(self, node: Node, point: _Point) -> Reg:
        table = self.nest.tables[node.inputs[0]]
        if table.pointer is not None and not table.in_memory:
            return table.pointer
        offset, stride = self._indexed(table, node.inputs[1:], point)
        lanes = 1 if stride is not None and stride.constant == 0 else point.lanes
        if table.pointer is None:
            return offset if stride is None or lanes == 1 else offset + code.ramp(lanes) * stride
        if stride is None and offset.lanes > 1:
            return code.gather(table.pointer, offset, point.mask)
        if stride is None:
            return table.pointer[offset]
        return vectors.load(table.pointer + offset, stride, lanes, point.mask)

    def _concatenate(self, node: Node, point: _Point) -> Reg:
        position, *pieces = self.nest.pieces[node]
        along = self._joined_along(node)
        if along and point.interior:
            return self._read(pieces[self._main_piece(node)], point, None)
        index = self._read(position, point, point.mask)
        lanes = point.lanes if self.vector in self.varies[node.output] else 1
        result = code.Variable(code.const(0, node.output.dtype, lanes))
        ends = [self.context.size(n) for n in ops.offsets(node.inputs, node.params["axis"])]
        for piece, start, stop in zip(pieces, ends, ends[1:]):
            inside = (index >= start) & (index < stop)
            if along and point.mask is not None:
                inside = inside & point.mask
                result.set(code.select(inside, self._read(piece, point, inside), result.get()))
            else:
                with code.when(inside):
                    result.set(self._read(piece, point, point.mask))
        return result.get()

    def _write(self, point: _Point) -> None:
        fuses = self.context.fuses_sums
        for ref, to_write in self.nest.upcoming:
            if ref.pointer is not None and (stride := self._stride(ref).constant) in (0, 1):
                lanes = point.lanes if stride else 1
                for lane in range(0, lanes, 64 // ref.pointer.dtype.itemsize):
                    code.prefetch(ref.pointer + self._offset(ref, point) + lane, to_write)
        groups = self.interleaved if point.mask is None else []
        for group in groups:
            first = group[0].ref
            assert first.pointer is not None
            values = [code.cast(point.values[x.value], first.pointer.dtype) for x in group]
            pointer = first.pointer + self._offset(first, point)
            vectors.store_interleaved(pointer, [code.splat(x, point.lanes) for x in values])
        alone = [x for x in self.nest.stores if not any(x is y for own in groups for y in own)]
        for output in (*alone, *self.nest.scatters):
            assert output.ref.pointer is not None
            value = code.cast(point.values[output.value], output.ref.pointer.dtype)
            value = code.splat(value, point.lanes)
            offset, stride = (
                self._indexed(output.ref, output.indices, point)
                if output.indices
                else (self._offset(output.ref, point), self._stride(output.ref))
            )
            assert stride is not None
            pointer = output.ref.pointer + offset
            if output.how != "set":
                old = vectors.load(pointer, stride, point.lanes, point.mask)
                value = scalar.compute(output.how, old, value, fuses=self.context.fuses_all)
            vectors.store(pointer, stride, value, point.mask)
        for output, total in zip(self.nest.reductions, point.sums):
            value = code.splat(point.values[output.value], point.lanes)
            if self.vector in self.nest.reduced:
                if point.mask is not None:
                    value = code.select(point.mask, value, vectors.neutral(output.how, value, 1))
                value = vectors.fold(output.how, value, total.cell.lanes, fuses)
            value = code.cast(value, total.cell.dtype)
            total.set(scalar.compute(output.how, value, total.get(), fuses=fuses))

    def _reduce(self, depth: int, point: _Point) -> None:
        """Run the reduced axes with the totals in registers, and then store those."""
        across = self.vector in self.nest.reduced
        lanes = self._total_lanes() if across else point.lanes
        sums = []
        for output in self.nest.reductions:
            dtype = self._sum_type(output)
            sums.append(
                code.Variable(code.const(ops.identity(output.how, dtype)[()], dtype, lanes))
            )
        self._walk(depth, replace(point, values=dict(point.values), sums=sums))
        for place, total in zip(point.unfolded, sums):
            code.store(place, total.get())
        for output, total in zip(self.nest.reductions, () if point.unfolded else sums):
            assert output.ref.pointer is not None
            result = vectors.fold(output.how, total.get(), 1) if across else total.get()
            pointer = output.ref.pointer + self._offset(output.ref, point)
            result, stride = code.cast(result, pointer.dtype), self._stride(output.ref)
            if self.nest.continues:
                so_far = vectors.load(pointer, stride, point.lanes, point.mask)
                result = scalar.compute(output.how, result, so_far)
            vectors.store(pointer, stride, result, point.mask)
