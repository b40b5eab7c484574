"""Choosing how to multiply matrices: by the register-tiled template, or as a plain reduction.

The template packs its right operand into panels as it goes. One that is used again and again is
packed ahead instead: a constant here, and a loop's invariant by nodes that are then hoisted.
An operand that is stored small becomes the right one, and is read as it is stored.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import cast

from treadle.backends.cpu import constants, tuning
from treadle.backends.cpu.kernels import pairs, patches
from treadle.backends.cpu.kernels.microkernels import (
    ends_in_half,
    most_loose,
    paid_columns,
    panel_width,
    tile_rows,
)
from treadle.backends.cpu.kernels.streaming import dotted_rows
from treadle.backends.cpu.passes.stored import Rows, Small, quantized_rows, small
from treadle.graph import cost, ops, sizes
from treadle.graph.build import emit
from treadle.graph.dtypes import FLOAT32, Array, DType
from treadle.graph.ir import Block, Node, Value
from treadle.graph.layout import FOLD_LIMIT
from treadle.graph.quantized import DEQUANTIZE, PANEL
from treadle.graph.rewrite import Rewriter
from treadle.graph.sizes import Size
from treadle.graph.window import Window
from treadle.loops.ir import Machine
from treadle.lower.memory import Ref, dense_strides
from treadle.lower.nest import PRODUCT


def _pack(b: Value, width: int) -> Value:
    """`b[..., k, n]` as `[..., panels, k, width]`, with zeros after its last column."""
    *batch, k, n = b.shape
    rank, whole, rest = b.rank, n // width, n % width
    packed = ops.empty((*batch, whole + int(rest != 0), k, width), b.dtype)
    everything, steps = Window.whole(packed.shape), Window.whole(b.shape).steps
    across = tuple(width * d for d in steps[-1])
    panels = Window((*batch, whole, k, width), (0,) * rank, (*steps[:-2], across, *steps[-2:]))
    if rest == 0:
        return ops.copy(ops.view(b, panels))
    packed = ops.update(packed, ops.view(b, panels), everything.slice(rank - 2, 0, whole))
    last = everything.pick(rank - 2, whole)
    packed = ops.update(packed, ops.full(last.shape, 0, b.dtype), last)
    return ops.update(
        packed, ops.narrow(b, rank - 1, n - rest, rest), last.slice(rank - 1, 0, rest)
    )


def _unrepeated(b: Value) -> Value:
    """`b` with each leading axis that only repeats it narrowed to 1."""
    base, window = ops.unview(b)
    for axis in window.repeated_axes():
        window = window.slice(axis, 0, 1) if axis < b.rank - 2 else window
    return ops.view(base, window)


def _strides(x: Value) -> sizes.Shape:
    base, window = ops.unview(x)
    return Ref(None, base.shape, dense_strides(base.shape)).through(window).strides


def _dense_if_small(x: Value) -> Value:
    """A loop's invariant, laid out as a small constant would be. The copy is then hoisted."""
    is_small = sizes.at_least(FOLD_LIMIT, sizes.product(x.shape)) and _unrepeated(x) is x
    return ops.copy(x) if is_small and x.shape[-1] != 1 and _strides(x)[-1] != 1 else x


def _flipped(x: Value) -> Value:
    return ops.move_axis(x, x.rank - 1, x.rank - 2)


def _is_constant(x: Value) -> bool:
    return _unrepeated(x).data is not None


def _folded(x: Value, stored: Small | None) -> Value:
    """An operand that is not read as it is stored. A constant is widened now, and only once."""
    return stored.widened() if stored and _is_constant(stored.elements) else x


def _padded(a: Value, before: Size, after: Size) -> Value:
    """With zeros at the ends of its rows, which are dense."""
    head, tail = (ops.full((*a.shape[:-1], n), 0, a.dtype) for n in (before, after))
    a = ops.concat([head, a, tail], a.rank - 1)
    return a if _strides(a)[-1] == 1 else ops.copy(a)


def _in_pieces(
    a: Value, columns: Size, multiply: Callable[[Value, Size], Value], machine: Machine
) -> Value:
    """A long sum, from the product of each part of `a`'s rows, given where that starts.

    If the result is small, threads share the pieces instead of each piece.
    """
    k, shape = a.shape[-1], (*a.shape[:-1], columns)
    # A few columns stay cached for longer, and long rows are read faster.
    is_narrow = sizes.at_least(64, columns) and _strides(a)[-1] == 1
    piece = tuning.SUM_PIECE * (3 if is_narrow else 1)

    def total(first: Size, length: Size) -> Value:
        def step(index: Size, totals: list[Value]) -> list[Value]:
            start = index * piece
            count = sizes.minimum(piece, length - start)
            part = ops.narrow(a, a.rank - 1, first + start, count)
            return [ops.add(totals[0], multiply(part, first + start))]

        zeros = ops.full(shape, 0, a.dtype)
        return ops.loop(sizes.ceildiv(length, piece), [zeros], step)[0]

    is_small = sizes.at_least(machine.l2_bytes // 2, sizes.product(shape) * a.dtype.itemsize)
    if not (is_small and isinstance(k, int) and k >= 8 * machine.cores * tuning.SUM_PIECE):
        return total(0, k)
    span = -(-k // (4 * machine.cores * PANEL)) * PANEL
    (spans,) = ops.loop(
        -(-k // span), [], lambda i, _: [total(i * span, sizes.minimum(span, k - i * span))]
    )
    return ops.reduce(spans, "add", [0])


def _by_rows(
    a: Value, b: Value, multiply: Callable[[Value, Value], Value], machine: Machine
) -> Value:
    def piece(part: Value, start: Size) -> Value:
        return multiply(part, ops.narrow(b, b.rank - 2, start, part.shape[-1]))

    return _in_pieces(a, b.shape[-1], piece, machine)


class _Products(Rewriter):
    def __init__(self, machine: Machine, packs: list[tuple[Value, int]]) -> None:
        super().__init__()
        self.machine, self.packs = machine, packs
        self.turned: set[Value] = set()  # Transposed products, and their epilogues.
        self.changing: set[Value] | None = None  # What differs between the trips of this loop.

    def node(self, node: Node) -> Sequence[Value]:
        if node.op is ops.MATMUL:
            reused = [self.changing is not None and x not in self.changing for x in node.inputs]
            a, b = map(self, node.inputs)
            if found := quantized_rows(node.inputs[1], -2):
                return [self._quantized(a, b.shape[-1], found)]
            if found := quantized_rows(node.inputs[0], -1):
                return [_flipped(self._quantized(_flipped(b), a.shape[-2], found))]
            if not reused[1] and (window := self._patches(a, b)) is not None:
                a = a if _strides(a)[-1] == 1 else ops.broadcast(ops.copy(_unrepeated(a)), a.shape)
                return emit(PRODUCT, a, window, columns=b.shape[-1], patches=True)
            if self._is_worth_halving(a, b) and not any(reused):
                return [self._symmetric(a)]
            base = ops.unview(product := self._multiply(a, b, *reused))[0]
            if base.made_by(PRODUCT) and base is not product and 1 not in base.shape[-2:]:
                self.turned.add(base)
            return [product]
        if self.turned and node.op.elementwise and (result := self._while_turned(node)) is not None:
            return [result]
        if node.op is DEQUANTIZE and node.op.expand is not None:  # For its other readers, if any.
            return [cast(Value, node.op.expand(self(node.inputs[0]), **node.params))]
        outer = self.changing
        if node.blocks:
            self.changing = _changing(node.blocks[0]) if node.op is ops.LOOP else None
        outputs = super().node(node)
        self.changing = outer
        return outputs

    def _while_turned(self, node: Node) -> Value | None:
        """Elementwise work on a product that was made transposed, as that product's epilogue."""
        inputs = list(map(self, node.inputs))
        bases = [base for x in inputs if (base := ops.unview(x)[0]) in self.turned]
        if not bases or node.op is ops.copy or node.output.rank < 2:
            return None
        if sizes.product(inputs[0].shape) != sizes.product(bases[0].shape):
            return None
        flipped = list(map(_flipped, inputs))
        for x in flipped:
            base, window = ops.unview(x)
            is_bias = {x.rank - 2, x.rank - 1} & set(window.repeated_axes())
            if not (is_bias or (base in self.turned and _strides(x)[-1] == 1)):
                return None
        (result,) = emit(node.op, *flipped, **node.params)
        self.turned.add(result)
        return _flipped(result)

    def _patches(self, a: Value, b: Value) -> Value | None:
        """The window that `b` is a copy of, as in a convolution, if it can be packed from there."""
        *batch, k, n = b.shape
        node, is_tall = b.made_by(ops.RESHAPE), cost.guess(a.shape[-2]) >= tile_rows(self.machine)
        if node is None or not is_tall or a.dtype.kind != "f" or small(a) is not None:
            return None
        x = node.inputs[0]
        if not (x.made_by(ops.VIEW) and isinstance(k, int) and 0 < k <= tuning.LONGEST_SUM):
            return None
        plane = next((x.shape[-r:] for r in (1, 2) if sizes.product(x.shape[-r:]) == n), None)
        if plane is None or not patches.can_pack(
            self.machine.lanes(a.dtype), plane[-1], _strides(x)[-1]
        ):
            return None
        taps: list[int] = []
        for length in reversed(x.shape[: -len(plane)]):
            if not isinstance(length, int) or length == 0 or k % length:
                break
            taps, k = [length, *taps], k // length
        window = ops.reshape(x, (*batch, k, *taps, *(1, *plane)[-2:]))
        return window if window.made_by(ops.VIEW) else None

    def _is_worth_halving(self, a: Value, b: Value) -> bool:
        """In a loop, an axis of unknown length is more likely to be short."""
        unknown = cost.UNKNOWN if self.changing is None else 1
        shortest = min(cost.guess(n, unknown) for n in a.shape[-2:])
        is_large = shortest >= tuning.TRIANGLE_VECTORS * self.machine.lanes(a.dtype)
        return a.dtype.kind == "f" and is_large and _flipped(a) is b

    def _symmetric(self, a: Value) -> Value:
        """`a` times its own transpose: one triangle, and then that mirrored."""

        def triangle(part: Value, start: Size = 0) -> Value:
            is_often_read = _strides(part)[-1] != 1 and cost.guess(n) > tuning.UNCOPIED_COLUMNS
            left = ops.copy(part) if is_often_read else part
            return emit(PRODUCT, left, _flipped(part), columns=n, upper=True)[0]

        n, k = a.shape[-2:]
        is_short = sizes.at_least(tuning.LONGEST_SUM, k)
        upper = triangle(a) if is_short else _in_pieces(a, n, triangle, self.machine)
        rows, columns = (ops.iota(upper.shape, axis) for axis in (a.rank - 2, a.rank - 1))
        return ops.select(ops.le(rows, columns), upper, _flipped(upper))

    def _quantized(self, a: Value, columns: Size, rows: Rows) -> Value:
        """`a` times some rows of a quantized matrix, or their transpose, in whole panels."""
        form, (first, before) = rows.form, divmod(rows.first, PANEL)

        def multiply(a: Value, start: Size, length: Size, columns: Size) -> Value:
            panels = ops.narrow(self(rows.blocks), 0, first + start, sizes.ceildiv(length, PANEL))
            panels = ops.broadcast(panels, (*a.shape[:-2], *panels.shape))
            return emit(PRODUCT, a, panels, columns=columns, storage=form, turned=rows.is_summed)[0]

        if not rows.is_summed:
            a = _padded(a, 0, form.groups * form.group - form.columns)
            whole = multiply(a, 0, before + columns, before + columns)
            return ops.narrow(whole, a.rank - 1, before, columns)
        depth = sizes.ceildiv(before + a.shape[-1], PANEL) * PANEL
        a = _padded(a, before, depth - before - a.shape[-1])
        if sizes.at_least(tuning.LONGEST_SUM, depth):
            return multiply(a, 0, depth, columns)
        return _in_pieces(
            a,
            columns,
            lambda part, start: multiply(part, start // PANEL, part.shape[-1], columns),
            self.machine,
        )

    def _multiply(self, a: Value, b: Value, a_reused: bool, b_reused: bool) -> Value:
        left, right = small(a), small(b)
        if left is None and right is None:
            return self._multiply_wide(a, b, a_reused, b_reused)
        if left and right and (product := self._paired(left, right, b_reused)):
            return product
        # The weights are what is constant, or else what is reused, or else what is surely larger.
        a_rank, b_rank = (
            (
                _is_constant(own.elements if own else x),
                reused,
                cost.elements(_unrepeated(x), 1),
            )
            for x, own, reused in ((a, left, a_reused), (b, right, b_reused))
        )
        width = panel_width(self.machine, a.dtype)
        if right and b_rank >= a_rank and cost.guess(b.shape[-1]) >= width:
            return self._multiply_small(_folded(a, left), right, b_reused)
        if left and a_rank > b_rank and cost.guess(a.shape[-2]) >= width:
            turned = left._replace(elements=_flipped(left.elements))
            return _flipped(self._multiply_small(_flipped(_folded(b, right)), turned, a_reused))
        return self._multiply_wide(_folded(a, left), _folded(b, right), a_reused, b_reused)

    def _paired(self, left: Small, right: Small, reused: bool) -> Value | None:
        """The product of two bfloat16 matrices in pairs, if that can be had and is quicker."""
        a, b, width = left.elements, right.elements, panel_width(self.machine, FLOAT32)
        (m, k), n = a.shape[-2:], b.shape[-1]
        if not (self.machine.pair_dots and left.dtype.name == right.dtype.name == "bfloat16"):
            return None
        if k % 2 != 0 or _strides(a)[-1] != 1 or _is_constant(a) or cost.guess(n) < width:
            return None
        if (matrix := _unrepeated(b).data) is not None:
            if not matrix.mT.flags.c_contiguous or pairs.has_tiny(matrix):
                return None
            packed = self._packed(matrix.mT.view(FLOAT32).mT, width)
            b = ops.broadcast(packed, (*a.shape[:-2], *packed.shape[-3:]))
        elif reused or _strides(b)[-2] != 1 or sizes.at_least(3, m):
            return None
        else:
            b = _flipped(b)
        return emit(PRODUCT, a, b, columns=n, paired=True)[0]

    def _multiply_small(self, a: Value, b: Small, reused: bool) -> Value:
        stored, k = b.elements, a.shape[-1]
        reused = reused and not self._is_read_in_place(a, stored)
        is_few = sizes.at_least(dotted_rows(self.machine, cost.guess(k)), a.shape[-2])
        if _strides(a)[-1] != 1:
            a = ops.broadcast(ops.copy(_unrepeated(a)), a.shape)
        if (
            isinstance(k, int)
            and k > tuning.LONGEST_SUM
            and not (is_few or reused or _is_constant(stored))
        ):
            return _by_rows(a, stored, lambda x, y: self._tiled(x, y, False, b.dtype), self.machine)
        return self._tiled(a, stored, reused, b.dtype)

    def _multiply_wide(self, a: Value, b: Value, a_reused: bool, b_reused: bool) -> Value:
        a_reused = a_reused and not self._is_read_in_place(_flipped(b), _flipped(a))
        b_reused = b_reused and not self._is_read_in_place(a, b)
        a, b = _dense_if_small(a) if a_reused else a, _dense_if_small(b) if b_reused else b
        k = a.shape[-1]
        options: list[tuple[float, Callable[[], Value]]]
        options = [(self._reduction_time(a, b), lambda: self._reduction(a, b))]
        if a.dtype.kind == "f":
            left, right = _flipped(b), _flipped(a)
            turning = cost.guess(a.shape[-2] * b.shape[-1]) * (1 not in (a.shape[-2], b.shape[-1]))
            options += [
                (self._tiled_time(a, b, a_reused, b_reused), lambda: self._tiled(a, b, b_reused)),
                (
                    self._tiled_time(left, right, b_reused, a_reused) + 3 * turning,
                    lambda: _flipped(self._tiled(left, right, a_reused)),
                ),
            ]
        _, build = min(options, key=lambda option: option[0])
        # A sum over a symbolic number of rows, as in a weight's gradient, may be of any length.
        long = k > tuning.LONGEST_SUM if isinstance(k, int) else _strides(a)[-1] != 1
        fixed = b_reused or any(map(_is_constant, (a, b)))
        if (
            long
            and not fixed
            and build is not options[0][1]
            and not sizes.at_least(tuning.SUM_PIECE, k)
        ):
            return _by_rows(
                a, b, lambda x, y: self._multiply_wide(x, y, False, False), self.machine
            )
        return build()

    def _is_read_in_place(self, a: Value, b: Value) -> bool:
        """Whether `b` is so far from the caches that few rows take no less time once it is packed.

        Packing it before a loop would then cost several trips and its size in memory, for nothing.
        """
        size = sizes.product(b.shape[-2:]) * b.dtype.itemsize
        is_few = sizes.at_least(tile_rows(self.machine) - 1, a.shape[-2])
        return is_few and 1 in _strides(b)[-2:] and cost.guess(size) > 32 * self.machine.l2_bytes

    def _tiled(self, a: Value, b: Value, reused: bool, storage: DType | None = None) -> Value:
        columns, alone = b.shape[-1], _unrepeated(b)
        is_dotted = not reused and alone.data is None and self._is_dotted(a, b)
        if _strides(a)[-1] != 1 and (is_dotted or cost.guess(columns) > tuning.UNCOPIED_COLUMNS):
            a = ops.broadcast(ops.copy(_unrepeated(a)), a.shape)
        if reused or alone.data is not None:
            width = panel_width(self.machine, a.dtype)
            packed = _pack(alone, width) if alone.data is None else self._packed(alone.data, width)
            b = ops.broadcast(packed, (*a.shape[:-2], *packed.shape[-3:]))
        return emit(
            PRODUCT, a, b, columns=columns, **{"storage": storage} if storage is not None else {}
        )[0]

    def _packed(self, matrix: Array, width: int) -> Value:
        """With no leading axes of 1, so that programs with and without a batch share it."""
        while matrix.ndim > 2 and len(matrix) == 1:
            matrix = matrix[0]
        self.packs.append((alone := ops.constant(matrix), width))
        return constants.pack(alone, width)

    def _is_dotted(self, a: Value, b: Value) -> bool:
        """Whether the rows are few enough for dot products with `b` where it is."""
        m, k, _ = self._sizes(a, b)
        return _strides(b)[-2] == 1 and m <= dotted_rows(self.machine, k)

    def _reduction(self, a: Value, b: Value) -> Value:
        *batch, m, k = a.shape
        shape, leading, rank = (*batch, m, k, b.shape[-1]), range(len(batch)), a.rank
        left = ops.broadcast(a, shape, [*leading, rank - 2, rank - 1])
        right = ops.broadcast(b, shape, [*leading, rank - 1, rank])
        return ops.reduce(ops.mul(left, right), "add", [rank - 1])

    # Times are in cycles for one matrix of the batch.

    def _sizes(self, a: Value, b: Value) -> list[int]:
        return [max(cost.guess(n), 1) for n in (*a.shape[-2:], b.shape[-1])]

    def _tiled_time(self, a: Value, b: Value, a_reused: bool, b_reused: bool) -> float:
        m, k, n = self._sizes(a, b)
        lanes, width = self.machine.lanes(a.dtype), panel_width(self.machine, a.dtype)
        alone = _unrepeated(b)
        sharing = max(cost.elements(b), 1) / max(cost.elements(alone), 1)
        free = b_reused or alone.data is not None
        vectors, folding = -(-n // width) * width / lanes, 0
        loose = 0 if free or _strides(a)[-1] != 1 else most_loose(self.machine, a.dtype, k)
        if not free and _strides(a)[-1] == 1 and n % width <= loose:
            vectors, folding = (n + n % width / 2) / lanes, 4 * m * (n % width)
            if n < width and (a_reused or _unrepeated(a).data is not None):
                folding += m * k // (2 * lanes)  # Packed the other way round, `a` is read faster.
        if ends_in_half(self.machine, a.dtype, b.shape[-1], loose):
            vectors, folding = paid_columns(width, n) / lanes, 0
        down, across = _strides(b)[-2:]
        packing = 0 if free else k * vectors * (2 if across == 1 else 4 if down == 1 else 10) + 50
        if not free and across == 1 and m < tile_rows(self.machine):  # See `streaming`.
            packing = min(packing, 4 * k + 50)
        if not free and m > 1 and self._is_dotted(a, b):
            copying = 0 if _strides(a)[-1] == 1 or a_reused else m * k + 50
            return (0.75 * -(-k // lanes) + 4) * m * n + 60 + copying
        scattered = 0 if _strides(a)[-1] == 1 or m * k < 8192 else 2 * m * k
        multiplying = (max(m / 2, 0.9) * k + 2 * m) * vectors + folding
        return multiplying + scattered + (packing + 60) / sharing

    def _reduction_time(self, a: Value, b: Value) -> float:
        m, k, n = self._sizes(a, b)
        lanes = self.machine.lanes(a.dtype)
        (down, a_along), (b_along, across) = _strides(a)[-2:], _strides(b)[-2:]
        options = [float(m * k * n)]
        widening = 3 if a.dtype == FLOAT32 and k > cost.LONGEST_NARROW_SUM else 1
        if across == 1:
            options.append(m * k * -(-n // lanes) * widening)
        if down == 1:
            options.append(n * k * -(-m // lanes) * widening)
        if a_along == 1 and b_along == 1:
            options.append(m * n * (-(-k // lanes) + 4))
        # What is tiny stays in registers, whatever its layout.
        return min(options) * (0.25 if max(m, k, n) <= 8 else 1)


def _changing(body: Block) -> set[Value]:
    changing = set(body.inputs)
    for node in body.nodes:
        if node.effect or not changing.isdisjoint(node.reads()):
            changing.update(node.outputs)
    return changing


def choose_products(graph: Block, machine: Machine, packs: list[tuple[Value, int]]) -> Block:
    """The graph with no `matmul` left in it. `packs` gets each constant packed, and its width."""
    if not any(node.op in (ops.MATMUL, DEQUANTIZE) for node in graph.walk()):
        return graph
    return _Products(machine, packs).graph(graph)
