"""Writing the loop IR for a block, step by step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from treadle.graph import ops, sizes
from treadle.graph.dtypes import FLOAT32, INT64
from treadle.graph.ir import Block, Node, Value
from treadle.graph.window import Window
from treadle.loops import code, scalar, services
from treadle.loops.code import Reg
from treadle.lower import control
from treadle.lower.checks import write_check
from treadle.lower.context import Context
from treadle.lower.draws import write_draw
from treadle.lower.frame import Frame
from treadle.lower.fusion import Plan, Step, pointwise
from treadle.lower.memory import Ref, dense_strides
from treadle.lower.nest import PRODUCT, Nest, Output, Product
from treadle.lower.subgraphs import SUBGRAPH


class Lowering:
    def __init__(self, context: Context) -> None:
        self.context = context
        self._plans: dict[Block, Plan] = {}

    def plan(self, block: Block) -> Plan:
        if block not in self._plans:
            self._plans[block] = Plan(block)
        return self._plans[block]

    def run(
        self, block: Block, homes: Sequence[Ref | None], at_home: dict[Value, Ref], in_loop: bool
    ) -> Frame:
        """Write a block's steps. The caller then settles its results and closes the frame."""
        frame = Frame(self.context, self.plan(block), homes, at_home, in_loop)
        for step in frame.plan.steps:
            frame.advance(step)
            if step.shape is not None:
                self._kernel(frame, step)
            else:
                self._node(frame, step.nodes[0])
        frame.advance(frame.plan.end)
        return frame

    def _node(self, frame: Frame, node: Node) -> None:
        context, op = self.context, node.op
        if op is ops.LOOP:
            control.LoopWriter(self, frame, node).write()
        elif op is ops.COND:
            control.write_cond(self, frame, node)
        elif op in (ops.CHECK, ops.REQUIRE):
            write_check(frame, node)
        elif op is ops.CALLBACK:
            words = frame.describe(node.inputs)
            results = [frame.scratch(value) for value in node.outputs]
            words += [word for ref in results for word in context.words(ref)]
            services.call_python(context.site(node), words)
            for value, ref in zip(node.outputs, results):
                _bind(frame, value, ref)
        elif op is ops.LAPACK:
            self._lapack(frame, node)
        elif op is ops.ROUTINE:
            self._routine(frame, node)
        elif op is SUBGRAPH:
            for value, ref in zip(node.outputs, context.call_subgraph(node, frame)):
                _bind(frame, value, ref)
        elif op is ops.DRAW:
            write_draw(frame, node)
        elif op is ops.RESHAPE:
            self._reshape(frame, node)
        else:
            context.scalars[node.output] = self._scalar(frame, node)

    def _scalar(self, frame: Frame, node: Node) -> Reg:
        context = self.context
        if node.op is ops.SIZE:
            return context.size(node.params["size"])
        if node.op.elementwise:
            operands = map(context.scalar, node.inputs)
            return scalar.compute(node.op.name, *operands, fuses=context.fuses_all, **node.params)
        window = node.params["window"] if node.op is ops.VIEW else None
        assert window is not None, f"{node.op} cannot be scheduled"
        ref = frame.ref(node.inputs[0]).through(window)
        if ref.pointer is None:
            return context.size(ref.offset)
        return code.load(context.address(ref)) if ref.in_memory else ref.pointer

    def _reshape(self, frame: Frame, node: Node) -> None:
        (old,), new = node.inputs, node.output
        ref = frame.ref(old)
        # A view's elements may repeat or leave gaps, so it is never handed on to be updated.
        alias = ref.reshaped(new.shape) if ref.is_dense or old in self.context.refs else None
        if alias is None:
            alias = frame.places(new)[0]
            alias = alias if alias.is_dense else frame.scratch(new)
            target = alias.reshaped(old.shape)
            frame.copy(
                old.dtype,
                ref,
                target or replace(alias, shape=old.shape, strides=dense_strides(old.shape)),
            )
        frame.bind(new, alias)

    def _lapack(self, frame: Frame, node: Node) -> None:
        context, written = self.context, dict(zip(node.params["writes"], node.outputs))
        refs = []
        for k, value in enumerate(node.inputs):
            ref = frame.take_dense(value, written[k]) if k in written and value.shape else None
            refs.append(ref or frame.in_memory(value, dense=True))
        name = node.params["routine"]
        code.call(context.table_entry(name, name, INT64), None, *map(context.address, refs))
        for k, value in written.items():
            _bind(frame, value, refs[k])

    def _routine(self, frame: Frame, node: Node) -> None:
        inputs, result = [frame.in_memory(x, dense=True) for x in node.inputs], node.output
        place = frame.places(result)[0]
        place = place if place.is_dense else frame.scratch(result)
        with self.context.kernel("routine", result.shape, [node], ""):
            node.params["write"](self.context, [place], inputs)
        frame.bind(result, place)

    def _kernel(self, frame: Frame, step: Step) -> None:
        context = self.context
        assert step.shape is not None
        nest, products, results = _gather_nest(frame, step)
        if products:
            with context.kernel("matmul", step.shape, step.nodes, step.boundary) as report:
                index = frame.plan.block.inputs[:1] if frame.in_loop else []
                trip = context.scalars[index[0]] if index else None
                report.threaded = context.run_products(nest, products, trip)
                report.vector_axis = len(step.shape) - 1
        elif nest.stores or nest.reductions or nest.scatters:
            frame.run(nest, step.nodes, step.boundary)
        for value, ref in results.items():
            _bind(frame, value, ref)


def _bind(frame: Frame, value: Value, ref: Ref) -> None:
    if value.shape:
        frame.bind(value, ref)
    else:
        frame.context.scalars[value] = code.load(frame.context.address(ref))


def _gather_nest(frame: Frame, step: Step) -> tuple[Nest, list[Product], dict[Value, Ref]]:
    """A kernel's nest, its products, and where each value that it stores will be."""
    assert step.shape is not None
    shape, rank = step.shape, len(step.shape)
    nest, products = Nest(shape, {}), []
    results: dict[Value, Ref] = {}
    computed = {node.output for node in step.nodes}
    # Updates choose first, since they alone have to copy if their memory goes to another.
    for node in step.nodes:
        if node.op in (ops.UPDATE, ops.SCATTER):
            filling = results.get(node.inputs[0])
            results[node.output] = filling or frame.take(node.inputs[0], node.output)
    for node in step.nodes:
        value = node.output
        nest.inputs.update({x: frame.ref(x) for x in pointwise(node) if x not in computed})
        if node.op is ops.UPDATE:
            window, new, how = node.params["window"], node.inputs[1], node.params["how"]
            target = results[value].through(window)
            if how != "set" or new in computed or not frame.ref(new).same_elements(target):
                nest.stores.append(Output(new, target, how))
            nest = replace(nest, overlapping=nest.overlapping or not window.is_injective())
        elif node.op is ops.SCATTER:
            new, *indices = node.inputs[1:]
            nest.scatters.append(Output(new, results[value], node.params["how"], tuple(indices)))
        elif node.op is ops.REDUCE:
            axes = node.params["axes"]
            results[value] = frame.places(value)[0]
            kept = iter(range(value.rank))
            spread = Window.arrange(
                value.rank, [None if k in axes else next(kept) for k in range(rank)], shape
            )
            nest.reductions.append(
                Output(node.inputs[0], results[value].through(spread), node.params["how"])
            )
            nest = replace(nest, reduced=frozenset(axes))
        else:
            if node.op is PRODUCT:
                products.append(_product(frame, node, nest))
            else:
                nest.members.append(node)
            if node.op is ops.GATHER:
                nest.tables[node.inputs[0]] = frame.ref(node.inputs[0])
            elif node.op is ops.CONCAT:
                nest.pieces[node] = _pieces(frame, node)
            if value in frame.plan.stored:
                places = frame.places(value, pointwise=True)
                results[value] = places[0]
                nest.stores.extend(Output(value, place) for place in places)
    return nest, products, results


def _product(frame: Frame, node: Node, nest: Nest) -> Product:
    a, b = map(frame.in_memory, node.inputs)
    flags = ("turned", "upper", "patches", "paired")
    turned, upper, is_window, paired = (node.params.get(flag, False) for flag in flags)
    is_packed = len(b.shape) > len(a.shape) and not is_window
    if paired:
        a = _in_pairs(frame, node.inputs[0], a)
        if not is_packed:
            b = _in_pairs(frame, node.inputs[1], b)
            b = replace(b, strides=(*b.strides[:-2], *b.strides[:-3:-1]))
    depth, batch = a.shape[-1], len(a.shape) - 2
    panels = replace(b, shape=b.shape[batch:], strides=b.strides[batch:])
    if is_packed and not panels.is_dense:
        b = frame.in_memory(node.inputs[1], dense=True)
    left, right = (Value(node.output.dtype) for _ in range(2))
    across = b.shape[-2] if is_packed else b.strides[-1]  # For the first column of a panel.
    nest.inputs[left] = replace(a, shape=nest.shape, strides=(*a.strides[:-1], 0))
    down, column = None if is_packed else b.strides[-2], None
    if turned or is_window:
        down, across = sizes.product(b.shape[-2:]) * turned, 0
    patches = Ref(None, b.shape[batch:], b.strides[batch:]) if is_window else None
    if turned or upper or is_window:
        nest.inputs[column := Value(INT64)] = Ref(None, nest.shape, (*[0] * (batch + 1), 1))
    nest.inputs[right] = replace(b, shape=nest.shape, strides=(*b.strides[:batch], 0, across))
    manner = node.params.get("storage"), column, turned, upper, patches, paired
    return Product(node.output, left, right, depth, a.strides[-1], down, *manner)


def _in_pairs(frame: Frame, x: Value, ref: Ref) -> Ref:
    """Rows of halves as rows of half as many floats."""
    if ref.strides[-1] != 1 or any(stride % 2 != 0 for stride in ref.strides[:-1]):
        ref = frame.in_memory(x, dense=True)
    pointer = code.pointer_to(frame.context.address(ref), FLOAT32)
    strides = (*(stride // 2 for stride in ref.strides[:-1]), 1)
    return Ref(pointer, (*ref.shape[:-1], ref.shape[-1] // 2), strides, 0, ref.memory)


def _pieces(frame: Frame, node: Node) -> list[Ref]:
    axis, shape = node.params["axis"], node.output.shape
    refs = [Ref(None, shape, tuple(int(k == axis) for k in range(len(shape))))]
    for piece, start in zip(node.inputs, ops.offsets(node.inputs, axis)):
        ref = frame.ref(piece)
        refs.append(replace(ref, shape=shape, offset=ref.offset - start * ref.strides[axis]))
    return refs
