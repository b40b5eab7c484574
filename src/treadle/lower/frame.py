"""The memory of one block while its steps are written: who holds what, and until when.

A result's *home* is the memory that it must end up in: the caller's array, a carry's buffer, or a
row of a stacked output. A block owns its homes and what it allocates. It may overwrite an array
that it owns once nothing later reads it, and never any other.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from treadle.graph import ops
from treadle.graph.analysis import harmless, source
from treadle.graph.dtypes import DType
from treadle.graph.ir import Node, Value
from treadle.loops import code, services
from treadle.loops.code import Reg
from treadle.lower.context import Context
from treadle.lower.fusion import Plan, Step
from treadle.lower.memory import Memory, Ref
from treadle.lower.nest import Nest, Output


@dataclass(eq=False, repr=False)
class Move:
    """A result that is not in its home yet."""

    dtype: DType
    source: Ref
    home: Ref


class Frame:
    def __init__(
        self,
        context: Context,
        plan: Plan,
        homes: Sequence[Ref | None],
        at_home: dict[Value, Ref],
        in_loop: bool,
    ) -> None:
        """`homes` are for the results, and `at_home` are the values that start out in them."""
        self.context, self.plan, self.homes, self.in_loop = context, plan, homes, in_loop
        self.step = plan.steps[0] if plan.steps else plan.end
        self.until: dict[Memory, float] = {
            home.memory: -1 for home in homes if home and home.memory
        }
        self.temporaries: list[Memory] = []
        self.filled: set[int] = set()  # Homes that a kernel wrote as an extra copy.
        self.wanted: dict[Value, list[int]] = {}
        self._shadowed: dict[Value, Ref | None] = {}
        for first, ref in at_home.items():
            self.bind(first, ref)
        for k, (result, home) in enumerate(zip(plan.block.results, homes)):
            # A view that only splits axes is at home if the array under it is.
            base = ops.unsplit(result) if result.shape and not in_loop else None
            value: Value | None = base if base and base.node in plan.step_of else result
            while home is not None and value is not None and value.shape:
                self.wanted.setdefault(value, []).append(k)
                step = plan.step_of.get(value.node) if value.node else None
                earlier = source(value) if step else None
                dies = step and earlier and plan.last_read.get(earlier) == step.position
                value = earlier if dies else None

    def ref(self, value: Value) -> Ref:
        context = self.context
        if not value.shape:
            return Ref(context.scalar(value), (), ())
        if value in context.refs:
            return context.refs[value]
        if value.data is not None:
            return Ref.dense(context.table_entry(value, value.data, value.dtype), value.shape)
        if value.made_by(ops.IOTA):
            return Ref(None, value.shape, (1,))
        if value.made_by(ops.EMPTY):
            return Ref(code.const(0, value.dtype), value.shape, (0,) * value.rank)
        base, window = ops.unview(value)
        assert base is not value, f"{value.node} has not been computed"
        return self.ref(base).through(window)

    def in_memory(self, value: Value, *, dense: bool = False) -> Ref:
        """A ref with a real pointer, valid until the end of this step."""
        ref = self.ref(value)
        if ref.is_dense or (ref.in_memory and not dense):
            return ref
        copy = self.scratch(value)
        self.copy(value.dtype, ref, copy)
        return copy

    def describe(self, values: Sequence[Value]) -> list[Reg]:
        """The words that show Python these values."""
        refs = [self.in_memory(value, dense=True) for value in values]
        return [word for ref in refs for word in self.context.words(ref)]

    def bind(self, value: Value, ref: Ref) -> None:
        self._shadowed.setdefault(value, self.context.refs.get(value))
        self.context.refs[value] = ref
        if ref.memory is not None and ref.memory in self.until:
            last = self.plan.last_read.get(value, -1)
            self.until[ref.memory] = max(self.until[ref.memory], last)

    def own(self, ref: Ref) -> Ref:
        assert ref.memory is not None
        self.until[ref.memory] = self.step.position
        self.temporaries.append(ref.memory)
        return ref

    def scratch(self, like: Value, *, heap: bool = False) -> Ref:
        return self.own(self.context.allocate(like.dtype, like.shape, heap=heap))

    def is_last_reader(self, memory: Memory | None, written: Ref | None) -> bool:
        """Whether this step may overwrite the memory, given the elements that it writes."""
        if memory not in self.until or memory is None or self.until[memory] > self.step.position:
            return False
        for value, windows in self.step.reads.items():
            held = self.context.refs.get(value)
            if held is not None and held.memory is memory:
                for window in windows:
                    if not (window and written and held.through(window).same_elements(written)):
                        return False
        return True

    def places(self, value: Value, *, pointwise: bool = False) -> list[Ref]:
        """Where to compute a value: in the homes that want it and are free, else in new memory.

        A `pointwise` value can go to several, and can overwrite what it reads at the same index.
        """
        found: list[Ref] = []
        for k in self.wanted.get(value, ()):
            home = self.homes[k]
            assert home is not None and home.memory is not None
            is_result = self.plan.block.results[k] is value
            fitted = home if home.shape == value.shape else None
            if not is_result and home.shape == self.plan.block.results[k].shape:
                fitted = home.reshaped(value.shape)
            free = self.until[home.memory] <= self.step.position
            if fitted and free and self.is_last_reader(home.memory, fitted if pointwise else None):
                if found and not (pointwise and is_result):
                    continue
                if found:
                    self.filled.add(k)
                last = self.plan.end if found else None
                self.until[home.memory] = last.position if last else self.step.position + 0.5
                found.append(fitted)
        return found or [self.scratch(value)]

    def take(self, old: Value, new: Value, *, heap: bool = False) -> Ref:
        """Memory that holds `old` and may be changed into `new`: its own, or else a copy."""
        ref = self.ref(old)
        if self.may_change(old, new) and (not heap or _is_whole_slot(ref)):
            assert ref.memory is not None
            self.until[ref.memory] = self.step.position + 0.5  # Nobody else in this step gets it.
            return ref
        fits = new.shape == old.shape and not heap
        copy = self.place_for(new) if fits else self.scratch(old, heap=heap)
        if not old.made_by(ops.EMPTY):
            self.copy(old.dtype, ref, copy)
        return copy

    def take_dense(self, old: Value, new: Value) -> Ref:
        """`take`, for a function that is given only an address."""
        if not (ref := self.take(old, new)).is_dense:
            self.copy(old.dtype, ref, ref := self.scratch(old))
        return ref

    def may_change(self, old: Value, new: Value) -> bool:
        """Whether the node that makes `new` can do so in the memory of `old`."""
        ref = self.context.refs.get(old)
        if ref is None or ref.memory is None or ref.memory not in self.until:
            return False
        if self.until[ref.memory] > self.step.position or new.node is None:
            return False
        reads = [
            (value, window)
            for value, windows in self.step.reads.items()
            if value in self.context.refs and self.context.refs[value].memory is ref.memory
            for window in windows
        ]
        if any(value is not old for value, _ in reads):
            return False
        if new.node.op is ops.COND:  # Its branches take the memory over, and track it themselves.
            return True
        if new.node.op is ops.LOOP or "writes" in new.node.params:
            return len(reads) == 1
        return all(harmless(window, new.node.params.get("window")) for _, window in reads)

    def place_for(self, value: Value) -> Ref:
        """Where a loop should build an array, to save copying it afterwards."""
        is_loops = value.made_by(ops.LOOP) is not None
        return (self._window_for(value) if is_loops else None) or self.places(value)[0]

    def _window_for(self, value: Value) -> Ref | None:
        """The part of a larger array that `value` will be copied to, if it can start there."""
        plan, context = self.plan, self.context
        readers = [step for step in (*plan.steps, plan.end) if value in step.reads]
        node = readers[0].nodes[0] if len(readers) == 1 and len(readers[0].nodes) == 1 else None
        if node is None or node.op is not ops.UPDATE or node.inputs[1] is not value:
            return None
        base, window = node.inputs[0], node.params["window"]
        if node.params["how"] != "set" or not all(
            map(context.knows, [*window.sizes(), *base.shape])
        ):
            return None
        busy = [s for s in (*plan.steps, plan.end)[self.step.position :] if base in s.reads]
        if busy != readers or readers[0].reads[base]:
            return None
        if base.made_by(ops.EMPTY) and base not in context.refs:
            self.bind(base, self.places(node.output)[0])
        held = context.refs.get(base)
        if (
            held is None
            or held.memory is None
            or self.until.get(held.memory) != readers[0].position
        ):
            return None
        if any(
            x is not base
            and r.memory is held.memory
            and plan.last_read.get(x, -1) >= self.step.position
            for x, r in context.refs.items()
        ):
            return None
        return replace(held.through(window), memory=Memory())

    def copy(self, dtype: DType, source: Ref, target: Ref) -> None:
        element = Value(dtype, target.shape)
        nest = Nest(target.shape, {element: source}, stores=[Output(element, target)], is_copy=True)
        self.run(nest, self.step.nodes[:1], "")

    def run(self, nest: Nest, nodes: list[Node], boundary: str) -> None:
        if not nest.shape:  # A single element is not worth reporting as a kernel.
            self.context.run_nest(nest, self)
            return
        kind = "scatter" if nest.scatters else "reduction" if nest.reductions else "elementwise"
        kind = "copy" if nest.is_copy else kind
        with self.context.kernel(kind, nest.shape, nodes, boundary) as report:
            report.vector_axis, report.threaded = self.context.run_nest(nest, self)

    def advance(self, step: Step) -> None:
        """Start a step, freeing what earlier ones were the last to read."""
        self.step = step
        for memory in [m for m in self.temporaries if self.until[m] < step.position]:
            self.temporaries.remove(memory)
            del self.until[memory]
            self.context.release(memory)

    def settle(self) -> None:
        """Bring every result to its home, as if all at once."""
        moves, final = [], set()
        for k, (result, home) in enumerate(zip(self.plan.block.results, self.homes)):
            if home is not None and result.shape:
                ref = self.ref(result)
                if k in self.filled or ref.same_elements(home):
                    final.add(home.memory)
                else:
                    moves.append(Move(result.dtype, ref, home))
        while moves:
            read = {move.source.memory for move in moves}
            ready = [move for move in moves if move.home.memory not in read]
            if not ready:
                self._vacate(moves[0].home.memory, moves)
                continue
            moves.remove(move := ready[0])
            disposable = move.source.memory in self.until and move.source.memory not in final
            alone = all(other.source.memory is not move.source.memory for other in moves)
            self._move(move, disposable and alone)
            final.add(move.home.memory)

    def _move(self, move: Move, may_swap: bool) -> None:
        source, home = move.source, move.home
        if home.memory is not None and home.memory.slot is not None:
            if (
                may_swap
                and source.memory
                and source.memory.slot is not None
                and _is_whole_slot(source)
            ):
                services.swap(source.memory.slot, home.memory.slot)
                return
            home = self.context.regrown(home.memory, move.dtype, source.shape)
        self.copy(move.dtype, source, home)

    def _vacate(self, memory: Memory | None, moves: list[Move]) -> None:
        """Break a cycle of moves, by moving what is in one home out of the way."""
        readers = [move for move in moves if move.source.memory is memory]
        if memory is not None and memory.slot is not None:
            aside = Memory(slot := self.context.new_slot())
            services.swap(memory.slot, slot)
            for move in readers:
                move.source = replace(move.source, memory=aside)
            self.own(readers[0].source)
            return
        for move in readers:
            copy = self.own(self.context.allocate(move.dtype, move.source.shape))
            self.copy(move.dtype, move.source, copy)
            move.source = copy

    def close(self) -> None:
        for memory in self.temporaries:
            self.context.release(memory)
        for value, outer in self._shadowed.items():
            if outer is None:
                del self.context.refs[value]
            else:
                self.context.refs[value] = outer


def _is_whole_slot(ref: Ref) -> bool:
    has_slot = ref.memory is not None and ref.memory.slot is not None
    return has_slot and ref.offset == 0 and ref.is_dense
