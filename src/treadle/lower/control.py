"""Writing loops and branches. Scalars that they carry live in variables, and arrays in homes."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Protocol

from treadle.graph import ops, sizes
from treadle.graph.analysis import is_scalar, source
from treadle.graph.independence import why_not_parallel
from treadle.graph.ir import Block, Effect, Node, Value
from treadle.graph.sizes import Shape
from treadle.graph.window import Window
from treadle.loops import code, services
from treadle.loops.code import Reg
from treadle.lower.context import Context, Note
from treadle.lower.frame import Frame
from treadle.lower.fusion import Plan, domain
from treadle.lower.memory import Memory, Ref, byte_count

_SMALL_BYTES = 2048  # A carry up to this size is copied at the end of a trip, not swapped.


class Writer(Protocol):
    context: Context

    def plan(self, block: Block) -> Plan: ...
    def run(
        self, block: Block, homes: Sequence[Ref | None], at_home: dict[Value, Ref], in_loop: bool
    ) -> Frame: ...


def _current(home: Ref, value: Value) -> Ref:
    """A home as it is now, holding `value`: its slot may have been swapped or regrown."""
    if home.memory is None or home.memory.slot is None:
        return home
    return Ref.dense(services.slot_memory(home.memory.slot, value.dtype), value.shape, home.memory)


def _pinned(ref: Ref) -> Ref:
    """The same memory, for an inner block that must leave it where it is."""
    return replace(ref, memory=Memory())


class LoopWriter:
    """Sets up a loop's state and writes single trips. The target puts them in a loop."""

    def __init__(self, writer: Writer, frame: Frame, node: Node) -> None:
        self.writer, self.context, self.frame, self.node = writer, writer.context, frame, node
        self.body, self.count = node.blocks[0], node.params["count"]
        self.carries = self.body.inputs[1:]
        self.finals, self.stacked, self.trips = ops.loop_outputs(node)
        self.variables: dict[int, code.Variable] = {}
        self.held: dict[int, Ref] = {}  # Each array carry's memory, as the outer block knows it.
        self.homes: dict[int, Ref] = {}

    def write(self) -> None:
        context, frame = self.context, self.frame
        obstacle = why_not_parallel(self.node)
        if obstacle and self.node.params["hints"].tiles:
            context.notes.append(
                Note("the tiles at {} run in order: " + obstacle, self.node.source)
            )
        self._start_carries(pinned=not (obstacle and context.swaps_carries))
        if self.trips is None:
            self.tapes = [frame.place_for(y) for y in self.stacked]
        else:
            self.tapes = [frame.scratch(Value(y.dtype, (0,)), heap=True) for y in self.stacked]
        self.done = code.Variable(code.const(0)) if self.trips is not None else None
        context.run_trips(self, not obstacle)
        if self.done is not None:
            context.scalars[self.trips] = self.done.get()
        for k, variable in self.variables.items():
            context.scalars[self.finals[k]] = variable.get()
        for k, held in self.held.items():
            moved = self.homes[k] is held
            frame.bind(self.finals[k], _current(held, self.finals[k]) if moved else held)
        for y, tape in zip(self.stacked, self.tapes):
            frame.bind(y, tape if self.trips is None else _current(tape, y))

    def _start_carries(self, pinned: bool) -> None:
        plan = self.writer.plan(self.body)
        resized = {self.carries[k] for k in ops.varying_sizes(self.body)}
        for k, (first, carry) in enumerate(zip(self.node.inputs, self.carries)):
            if not carry.shape:
                self.variables[k] = code.Variable(self.context.scalar(first))
                continue
            stays = pinned or _is_small(carry) or plan.can_replace(carry, self.body.results[k])
            moves = not stays or not resized.isdisjoint(sizes.symbols_of(carry.shape))
            self.held[k] = self.frame.take(first, self.finals[k], heap=moves)
            self.homes[k] = self.held[k] if moves else _pinned(self.held[k])

    def test(self) -> None:
        """Leave the innermost loop of the IR if the condition no longer holds."""
        if self.trips is not None:
            code.break_if(~self.variables[0].get())

    def trip(self, index: Reg) -> None:
        context, body = self.context, self.body
        context.scalars[body.inputs[0]] = index
        context.directions[body.inputs[0]] = -1 if self.node.params["reverse"] else 1
        for k, variable in self.variables.items():
            context.scalars[self.carries[k]] = variable.get()
        now = {k: _current(home, self.carries[k]) for k, home in self.homes.items()}
        ys = body.results[len(self.carries) :]
        rows = [self._row(tape, y) for tape, y in zip(self.tapes, ys)]
        homes = [now.get(k) for k in range(len(self.carries))] + rows
        frame = self.writer.run(body, homes, {self.carries[k]: ref for k, ref in now.items()}, True)
        for y, row in zip(ys, rows):
            if not y.shape:
                code.store(context.address(row), context.scalar(y))
        for k, variable in self.variables.items():
            variable.set(context.scalar(body.results[k]))
        if self.done is not None:
            self.done.set(index + 1)
        frame.settle()
        frame.close()

    def _row(self, tape: Ref, y: Value) -> Ref:
        index = self.body.inputs[0].expr
        if self.trips is not None:
            assert tape.memory is not None
            shape: Shape = (index + 1, *y.shape)
            tape = self.context.regrown(tape.memory, y.dtype, shape, keep=True)
        return _pinned(tape.through(Window.whole(tape.shape).pick(0, index)))


def _is_small(value: Value) -> bool:
    size = byte_count(value.dtype, value.shape)
    return isinstance(size, int) and size <= _SMALL_BYTES


def _is_detour(branch: Node, arm: Block, around: Block) -> bool:
    """Whether an arm has the only kernels of a loop over single elements. It takes so much longer
    than the other trips that it can leave the registers to them."""
    inside = set(arm.walk())
    others = [node for node in around.walk() if node not in inside]
    is_scalar_loop = not any(domain(node) or node.op is ops.LOOP for node in others)
    is_used = all(block.nodes for block in branch.blocks)
    return is_scalar_loop and is_used and any(map(domain, inside))


def write_cond(writer: Writer, frame: Frame, node: Node) -> None:
    context = writer.context
    variables: dict[int, code.Variable] = {}
    held: dict[int, Ref] = {}
    homes: dict[int, Ref] = {}
    at_home: dict[Value, Ref] = {}
    for k, value in enumerate(node.outputs):
        if not value.shape:
            variables[k] = code.Variable(code.const(0, value.dtype))
            continue
        resized = any(symbol in node.outputs for symbol in sizes.symbols_of(value.shape))
        donor = source(value)
        if donor is None or donor in at_home or not frame.may_change(donor, value):
            donor = None
        if donor is not None:
            held[k] = frame.take(donor, value, heap=resized)
        elif resized:
            held[k] = frame.scratch(Value(value.dtype, (0,)), heap=True)
        else:
            held[k] = frame.places(value)[0]
        homes[k] = held[k] if resized else _pinned(held[k])
        if donor is not None:
            at_home[donor] = homes[k]

    def branch(block: Block) -> None:
        wanted = [homes.get(k) for k in range(len(node.outputs))]
        inner = writer.run(block, wanted, at_home, frame.in_loop)
        for k, variable in variables.items():
            variable.set(context.scalar(block.results[k]))
        inner.settle()
        inner.close()

    index = context.scalar(node.inputs[0])
    cases = list(enumerate(node.blocks))[::-1]
    if only_checks := not node.outputs and node.effect is not Effect.CALLS:
        cases.sort(key=lambda case: not case[1].nodes)
    is_hot = frame.in_loop and all(is_scalar(x) for block in node.blocks for x in block.walk())
    detours = [k for k, arm in cases if frame.in_loop and _is_detour(node, arm, frame.plan.block)]
    cases.sort(key=lambda case: case[0] not in detours)
    with context.branching(node), ExitStack() as rest:
        for k, block in cases[:-1]:
            with code.when(index.eq(k), rare=only_checks or k in detours, hot=is_hot):
                branch(block)
            rest.enter_context(code.otherwise())
        branch(cases[-1][1])
    for k, variable in variables.items():
        context.scalars[node.outputs[k]] = variable.get()
    for k, ref in held.items():
        frame.bind(node.outputs[k], _current(ref, node.outputs[k]) if homes[k] is ref else ref)
