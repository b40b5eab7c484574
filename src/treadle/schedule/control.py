"""Writing loops and branches. Scalars that they carry live in variables, and arrays in homes."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice
from typing import Protocol

from treadle.graph import ops, sizes
from treadle.graph.ir import Block, Effect, Node, Value
from treadle.graph.sizes import Shape
from treadle.graph.window import Window
from treadle.loops import code, services
from treadle.loops.code import Reg
from treadle.schedule import cost
from treadle.schedule.bounds import is_scalar
from treadle.schedule.context import Context
from treadle.schedule.frame import Frame
from treadle.schedule.independence import why_not_parallel
from treadle.schedule.memory import Memory, Ref, byte_count
from treadle.schedule.plan import Plan, source

_QUICK_TRIP = 200
_STRETCH = 4096  # Fewer quick trips than this are left for an outer loop to count.
_TINY_NODES, _UNROLL = 10, 4
_SMALL_BYTES = 2048  # A carry up to this size is copied at the end of a trip, not swapped.


class Writer(Protocol):
    context: Context

    def plan(self, block: Block) -> Plan: ...
    def run(
        self, block: Block, homes: Sequence[Ref | None], occupants: dict[Value, Ref], in_loop: bool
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
            context.notes.append(f"the tiles at {self.node.source} run in order: {obstacle}")
        self._start_carries(pinned=not obstacle)
        if self.trips is None:
            self.tapes = [frame.room_for(y) for y in self.stacked]
        else:
            self.tapes = [frame.scratch(Value(y.dtype, (0,)), heap=True) for y in self.stacked]
        work = cost.work(self.body)
        parts = None if obstacle else context.parts(work * self.count, self.count)
        self.done = code.Variable(code.const(0)) if self.trips is not None else None
        if parts is None:
            self._trips(0, self.count)
        elif self._is_tiny():  # A short run of these takes less time than sharing it out.
            with code.when(parts.eq(1)):
                self._trips(0, self.count)
            with code.otherwise():
                self._shared_trips(parts, work)
        else:
            self._shared_trips(parts, work)
        if self.done is not None:
            context.scalars[self.trips] = self.done.get()
        for k, variable in self.variables.items():
            context.scalars[self.finals[k]] = variable.get()
        for k, held in self.held.items():
            moved = self.homes[k] is held
            frame.bind(self.finals[k], _current(held, self.finals[k]) if moved else held)
        for y, tape in zip(self.stacked, self.tapes):
            frame.bind(y, tape if self.trips is None else _current(tape, y))

    def _shared_trips(self, parts: Reg, work: sizes.Size) -> None:
        context = self.context
        # Trips that may fail stay in order, so that the earliest failure is the one reported.
        most = self.count if self.node.effect is Effect.NONE else 1
        with code.task(parts, context.pieces(work * self.count, most, parts)) as (part, count):
            self._trips(*context.share(self.count, part, count))

    def _is_tiny(self) -> bool:
        """Whether a trip is so few scalar instructions that counting it costs as much again."""
        nodes = list(islice(self.body.walk(), _TINY_NODES + 1))
        if len(nodes) > _TINY_NODES or self.node.effect is not Effect.NONE:
            return False
        return all(map(is_scalar, nodes)) and all(
            not x.shape for x in self.body.results[len(self.carries) :]
        )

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

    def _trips(self, start: sizes.Size, count: sizes.Size) -> None:
        """The loop itself. A quick body runs in stretches, to look for Ctrl-C only between them."""
        context = self.context
        work = cost.settled(cost.work(self.body), context.scalars.__contains__)
        first, stop = context.size(start), context.size(start + count)
        if cost.is_at_most(work * count, services.POLL_WORK // 16):
            self._stretch(first, stop)
            return
        is_innermost = not any(node.op is ops.LOOP for node in self.body.walk())
        if isinstance(work, int) and work <= _QUICK_TRIP and is_innermost:
            trips = _STRETCH if self.done is None else _STRETCH // 4
            with services.stretches(first, stop, trips, work) as ends:
                self._stretch(*ends)
                self._test()
            return
        each = code.maximum(context.size(min(work, 2**40) if isinstance(work, int) else work), 8)
        stretch = code.maximum(services.POLL_WORK / each, 1)
        with code.loop(first, stop, stretch) as begin:
            self._test()
            length = code.minimum(stop - begin, stretch)
            self._stretch(begin, begin + length)
            # An outer loop has already counted this one, if it is as short as it was taken to be.
            taken = length if self.done is None else self.done.get() - begin
            usual = cost.UNKNOWN if self.done is None else cost.TRIPS
            with code.when(taken >= code.minimum(usual, stretch)):
                services.spend(taken * each)

    def _stretch(self, first: Reg, stop: Reg) -> None:
        """Some of the trips."""
        unroll = max(self.node.params["hints"].unroll, _UNROLL * self._is_tiny())
        if self.trips is not None:
            stop = code.select(self.variables[0].get(), stop, first)
        if self.done is not None and self._is_tiny():
            # LLVM would test the count in every copy of a body that has a way out.
            with code.loop(first, stop - (_UNROLL - 1), _UNROLL) as trip:
                for k in range(_UNROLL):
                    self._trip(trip + k)
                    self._test()
            first, unroll = self.done.get(), 1
            stop = code.select(self.variables[0].get(), stop, first)
        with code.loop(first, stop, unroll=unroll) as trip:
            last = self.context.size(self.count - 1)
            self._trip(last - trip if self.node.params["reverse"] else trip)
            self._test()

    def _test(self) -> None:
        if self.trips is not None:
            code.break_if(~self.variables[0].get())

    def _trip(self, index: Reg) -> None:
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


def write_cond(writer: Writer, frame: Frame, node: Node) -> None:
    context = writer.context
    variables: dict[int, code.Variable] = {}
    held: dict[int, Ref] = {}
    homes: dict[int, Ref] = {}
    occupants: dict[Value, Ref] = {}
    for k, value in enumerate(node.outputs):
        if not value.shape:
            variables[k] = code.Variable(code.const(0, value.dtype))
            continue
        resized = any(symbol in node.outputs for symbol in sizes.symbols_of(value.shape))
        donor = source(value)
        if donor is None or donor in occupants or not frame.may_change(donor, value):
            donor = None
        if donor is not None:
            held[k] = frame.take(donor, value, heap=resized)
        elif resized:
            held[k] = frame.scratch(Value(value.dtype, (0,)), heap=True)
        else:
            held[k] = frame.places(value)[0]
        homes[k] = held[k] if resized else _pinned(held[k])
        if donor is not None:
            occupants[donor] = homes[k]

    def branch(block: Block) -> None:
        wanted = [homes.get(k) for k in range(len(node.outputs))]
        inner = writer.run(block, wanted, occupants, frame.in_loop)
        for k, variable in variables.items():
            variable.set(context.scalar(block.results[k]))
        inner.settle()
        inner.close()

    index = context.scalar(node.inputs[0])
    cases = list(enumerate(node.blocks))[::-1]
    if only_checks := not node.outputs and node.effect is not Effect.CALLS:
        cases.sort(key=lambda case: not case[1].nodes)
    with ExitStack() as rest:
        for k, block in cases[:-1]:
            with code.when(index.eq(k), rare=only_checks):
                branch(block)
            rest.enter_context(code.otherwise())
        branch(cases[-1][1])
    for k, variable in variables.items():
        context.scalars[node.outputs[k]] = variable.get()
    for k, ref in held.items():
        frame.bind(node.outputs[k], _current(ref, node.outputs[k]) if homes[k] is ref else ref)
