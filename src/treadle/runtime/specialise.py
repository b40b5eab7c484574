"""Tracing a function for one call, and deciding which of its sizes to fix.

The function is always traced with every axis symbolic. Afterwards the axes that have never been
seen to change, and that are no loop's length, become constants.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from treadle.errors import ShapeError, TraceError, TreadleError, WrongType, remembering_callers
from treadle.graph import ops, sizes
from treadle.graph.build import before_failing, building, open_blocks
from treadle.graph.common_work import CommonWork
from treadle.graph.draws import can_fail
from treadle.graph.dtypes import INT64
from treadle.graph.ir import Block, Value, values_in
from treadle.graph.rewrite import prune
from treadle.graph.sizes import Expr, Size
from treadle.runtime.aftermath import Exposure, noting_changes
from treadle.runtime.declared import DeclaredShapes
from treadle.runtime.results import conclude
from treadle.runtime.signature import Parameter, Traced
from treadle.tracing import foreign, trees
from treadle.tracing.dispatch import TORCH
from treadle.tracing.gpu_arrays import GpuArray
from treadle.tracing.operands import dtype_as_read
from treadle.tracing.orders import order_of
from treadle.tracing.outside import changes, generators, unseen
from treadle.tracing.outside.leases import Lease
from treadle.tracing.outside.purity import is_ours
from treadle.tracing.outside.script import Log, Ref, Script
from treadle.tracing.outside.world import Frozen, Habits, World
from treadle.tracing.source import failures, state
from treadle.tracing.source.entry import adopt, call_traced
from treadle.tracing.trace import Again, Trace, tracing
from treadle.tracing.tracer import Box, Form, Tracer, form_of

# An input that is met in a loop's body is older than the loop, and so is each of its symbols.
_early_keys = itertools.count(-(2**62))


@dataclass(eq=False, repr=False)
class Call:
    """One call to trace: `function(*args, **kwargs)`, where the leaves make that pair."""

    function: Callable[..., Any]
    leaves: Sequence[Any]
    structure: trees.Structure
    names: Sequence[str]
    declared: DeclaredShapes
    dynamic: bool  # Whether every axis of the arguments stays symbolic.
    is_method: bool = False  # Its `self` may be another object in the next call.
    log: Log | None = None  # None if it is to be saved, so that nothing outside can be live.
    has_failed: bool = False  # See `aftermath`.
    knows_arrays: bool = False  # The caller's arrays are as they were before the call that failed.
    is_wrong: bool = False  # Tracing meets an error of type or shape, as Python would.
    may_fall_back: bool = False  # PyTorch may run the operators that cannot be compiled.
    leases: Sequence[Lease] = ()  # Of the generators that a failed trace was to draw from.
    found: Sequence[Any] = ()  # What the script gives for this call, once it has been traced.


class ByPath(BaseException):
    """The arguments at these positions are containers of which a copy will not do."""

    def __init__(self, positions: set[int]) -> None:
        self.positions = positions


def form_of_input(x: Any) -> Form | None:
    return Form.ARRAY if type(x) is GpuArray else form_of(x)


def trace_call(call: Call, habits: Habits, frozen: Frozen | None) -> Traced:
    if call.log is None:
        return _trace(call, habits, frozen, live=False)[0]
    if frozen is not None:
        with contextlib.suppress(TraceError):
            traced, trace = _trace(call, habits, frozen, live=True)
            if not trace.may_refuse_a_write:
                return traced
        # It may write to some of the arrays, and those cannot be frozen.
        with contextlib.suppress(TraceError):
            arrays = _trace(call, habits, None, live=True)[1].world.arrays
            habits.thawed |= {ref.path for box, ref in arrays.items() if _may_be_written(box)}
    try:
        return _trace(call, habits, frozen, live=True)[0]
    except Exception as error:
        states = [(lease, lease.state()) for lease in call.leases]
        # Python may need the outside values themselves, in a way that no guard can tell.
        with contextlib.suppress(Exception):
            if not habits.draws_in_turn:  # A fixed world would make some draws, and then refuse.
                traced = _trace(call, habits, frozen, live=False)[0]
                habits.fixed_because = f"{type(error).__name__}: {error}"
                return traced
        for lease, before in states:  # That trace has made its draws, which the run will make.
            lease.restore(before)
        is_pythons = isinstance(error, ShapeError | WrongType) or not isinstance(
            error, TreadleError
        )
        if call.is_wrong or not is_pythons:
            raise
        call.is_wrong = True
        with contextlib.suppress(Exception):
            return _trace(call, habits, frozen, live=True)[0]
        raise


def _may_be_written(box: Box) -> bool:
    return box.value.node is not None or "outdated" in box.flags


def _trace(call: Call, habits: Habits, frozen: Frozen | None, live: bool) -> tuple[Traced, Trace]:
    while True:
        specialiser = Specialiser(call, habits, frozen, live)
        try:
            return specialiser.run(), specialiser.trace
        except Again:
            if specialiser.world.by_path:
                raise ByPath(specialiser.world.by_path) from None


class Specialiser:
    """One tracing of a function."""

    def __init__(self, call: Call, habits: Habits, frozen: Frozen | None, live: bool) -> None:
        self.call, self.habits, self.trace = call, habits, Trace()
        script = Script(call.function, call.leaves, call.log or Log())
        self.world = World(script, habits, self._declare_outside if live else None, frozen)
        self.trace.world, self.trace.is_wrong = self.world, call.is_wrong
        self.world.may_fall_back = call.may_fall_back
        self.axes: dict[Value, tuple[int, int]] = {}
        self.named: dict[str, Value] = {}
        self.steady: set[Value] = set()
        self.parameters: list[Parameter] = []
        self.values: list[Value] = []
        self.holders: dict[Box, Value] = {}  # The input that each array started as.

    def run(self) -> Traced:
        call, world = self.call, self.world
        with tracing(self.trace), remembering_callers(), building(alone=True) as graph:
            adopt(call.function)
            root = Ref("function", "(function)", "self", call.function)
            function = world.enter(root if call.is_method else world.script.constant(call.function))
            refs = [
                Ref(f"leaves[{k}]", f"(argument {name})", name, leaf)
                for k, (leaf, name) in enumerate(zip(call.leaves, call.names))
            ]
            arguments: Any = call.structure.unflatten(self._arguments(refs))
            before = self._note_containers(arguments)
            exposure = Exposure(graph)
            noting = noting_changes(graph, call.knows_arrays) if call.has_failed else exposure
            with before_failing(noting), unseen.watching(world):
                result = self._result(function, arguments)
            self._keep_containers(before)
            changes.refuse_shared(world)
            if any(box.last_written() != then for box, then in self.trace.unbound):
                self.habits.unbinds_views = True  # A run-time list holds copies.
                raise Again
            # The results of Treadle's own functions are always new arrays.
            traced = conclude(graph, result, by_value=call.log is None or is_ours(call.function))
            exposure.add_to(traced.outside)
            traced.keeps_arrays = world.keeps_arrays
            last = {value: Tracer(box).value for box, value in self.holders.items()}
            traced.written = [k for k, x in enumerate(self.values) if last.get(x, x) is not x]
            graph.results += [last[self.values[k]] for k in traced.written]
            self._finish_script(traced)
        return self._specialised(traced)

    def _result(self, function: Any, arguments: Any) -> Any:
        try:
            return call_traced(function, *arguments)
        except Exception as error:
            generators.prefer_early(self.world)  # Python may need the number that was drawn.
            world = self.world
            self.call.leases = [x.lease.value for x in world.generators.lent.values()]
            # A server must not compile for each wrong shape that it is sent, only to fail.
            may_fail = not isinstance(error, ShapeError) and any(
                map(can_fail, open_blocks()[-1].nodes)
            )
            if not self.call.is_wrong or not (
                may_fail or world.written() or changes.pending(world) or world.generators.drawn()
            ):
                raise
            # The run does what comes before the error, and then raises it.
            self.trace.guard_examples(self.trace.asked)
            failures.defer_misuse(error)
            return None

    def _arguments(self, refs: list[Ref]) -> list[Any]:
        """The shadows of the leaves. Arrays come first, so that a path finds them declared."""
        world, made = self.world, {}
        for k, ref in enumerate(refs):
            if (form := form_of_input(ref.value)) is None:
                continue
            if form is Form.ARRAY and self.habits.shares_arguments and world.knows(ref.value):
                made[k] = world.enter(ref)
                continue
            made[k] = tracer = self._declare(ref, form, is_argument=True)
            if foreign.stands_for_tensor(ref.value):
                made[k] = TORCH["given"](tracer, ref)
            if form is Form.ARRAY and self.call.log is not None:
                world.arrays[tracer.box] = ref
                world.remember(ref, made[k])
        return [made[k] if k in made else world.enter(ref) for k, ref in enumerate(refs)]

    def _note_containers(self, arguments: Any) -> list[tuple[Any, Any]]:
        """The arguments' lists, dicts and dataclasses, which are copies, with their contents."""
        found = []

        def visit(x: Any, position: int) -> None:
            if isinstance(x, Tracer) or self.world.ref_of(x):
                return
            held = x
            unseen.expose(self.world, type(x))
            if type(x) is not tuple and (
                isinstance(x, list | dict) or state.has_fields(x) or hasattr(x, "maxlen")
            ):
                self.world.given[id(x)] = position
                found.append((x, held := state.contents(x)))
            keys = x if isinstance(x, dict) and self.call.log is not None else ()
            if any(map(state.has_fields, keys)):  # They are the caller's objects, and no shadows.
                raise ByPath({position})
            if isinstance(held, tuple | list | dict):
                for part in held.values() if isinstance(held, dict) else held:
                    visit(part, position)

        for position, x in enumerate([*arguments[0], *arguments[1].values()]):
            visit(x, position)
        return found

    def _keep_containers(self, before: list[tuple[Any, Any]]) -> None:
        """A copy will not do if it has changed, or if it may be an object from outside."""
        world = self.world
        changed = world.changed_types()
        if self.call.log is not None:  # Such an object is equal to no copy of itself.
            changed |= world.classes_by_identity()
        for x, held in before:
            if type(x) in changed or state.differs(x, held, state.contents(x)):
                world.by_path.add(world.given[id(x)])
        if world.by_path:
            raise Again

    def _finish_script(self, traced: Traced) -> None:
        world, script = self.world, self.world.script
        written = [box for box, x in self.holders.items() if self.values.index(x) in traced.written]
        # Some may be written only on the way to an error.
        exposed = [box for box, ref in world.arrays.items() if ref.name in traced.outside.exposed]
        targets = [
            world.arrays[box] for box in dict.fromkeys(written + exposed) if box in world.arrays
        ]
        for target in targets:
            if sum(ref.value is target.value for ref in world.arrays.values()) > 1:
                self.habits.shares_arguments = True
                raise Again
        world.guard_distinct(targets)
        for parameter, value in zip(self.parameters, self.values):
            ref = world.spelling[value]
            parameter.leaf = script.hand(ref)
            if self.trace.order_matters and parameter.shape:
                parameter.order = order_of(ref.value)
        outside = traced.outside
        for box, tensor in world.tensors.items():
            outside.tensors[script.hand(world.spelling[self.holders[box]])] = script.hand(tensor)
        outside.generators = [script.hand(x.lease) for x in world.generators.drawn()]
        lines, inputs = script.finished(), {world.spelling[x].code for x in self.values}
        outside.gather, outside.has_effects = lines.compiled(), script.has_effects
        outside.unchecked_gather = functools.partial(lines.compiled, inputs)
        self.call.found = script.handed_now()
        outside.anchors, traced.parameters = world.anchors, self.parameters

    def _declare_outside(self, ref: Ref, box: Box | None = None) -> Tracer:
        """An input for an outside value; or for what is in an array's box after a call."""
        form = form_of_input(ref.value)
        assert form is not None
        is_argument = "(argument " in ref.path and bool(np.ndim(ref.value))
        made = self._declare(ref, form, is_argument, box)
        self.trace.examples[made.value] = ref.value
        self.parameters[-1].checked = sizes.static(made.dims) is not None
        if type(ref.value) is int and self.habits.is_steady((ref.path, "value"), ref.value):
            self.trace.steady.add(made.value)
        return made

    def _declare(self, ref: Ref, form: Form, is_argument: bool, box: Box | None = None) -> Tracer:
        on_gpu = type(ref.value) is GpuArray
        array = ref.value.layout if on_gpu else np.asarray(ref.value)
        self.world.gpu = self.world.gpu or (ref if on_gpu else None)
        shape = box.value.shape if box else tuple(self._axes(ref, array.shape, is_argument))
        value = self._input(Value(dtype_as_read(array), shape, ref.name), ref)
        if form is not Form.ARRAY:
            self.trace.examples[value] = ref.value
        self.values.append(value)
        self.parameters.append(Parameter(ref.name, -1, form, value.dtype, value.shape))
        self.parameters[-1].on_gpu = on_gpu
        box = box or Box(value, order=order_of(array))
        box.value, box.serial, box.block = value, -1, open_blocks()[0]
        self.holders[box] = value
        return Tracer(box, form)

    def _input(self, value: Value, ref: Ref) -> Value:
        value.key = (next(_early_keys), 0)
        self.world.spelling[value] = ref
        return value

    def _axes(self, ref: Ref, example: tuple[int, ...], is_argument: bool) -> list[Size]:
        """An argument's axes are symbols. Those of other arrays are once they have changed."""
        shape: list[Size] = []
        words = self.call.declared.axes(ref.name, example) if is_argument else [None] * len(example)
        for axis, (size, word) in enumerate(zip(example, words)):
            is_steady = word is None and self.habits.is_steady((ref.path, axis), size)
            if (word and word.isdigit()) or (is_steady and not is_argument):
                shape.append(size)
                continue
            if word in self.named:
                shape.append(self.named[word].expr)
                continue
            named = word is not None and word != "..."
            symbol = Value(INT64, name=word if named else f"{ref.name}.{axis}")
            self._input(symbol, ref._replace(code=f"{ref.code}.shape[{axis}]", value=size))
            symbol.low = 0
            self.trace.examples[symbol] = size
            self.axes[symbol] = (len(self.parameters), axis)
            if word is not None and named:
                self.named[word] = symbol
            elif is_steady and not self.call.dynamic:
                self.steady.add(symbol)
            shape.append(symbol.expr)
        return shape

    def _fixed_sizes(self, graph: Block) -> dict[Value, Size]:
        """What each symbol that does not survive becomes."""
        trace = self.trace
        loose = [s.expr for s in self.axes if s not in self.steady or s in trace.loop_lengths]
        loose += [x.expr for x in self.values if x in trace.loop_lengths and x.dtype == INT64]
        kept = set(values_in(map(trace.resolve, loose)))
        # An integer from outside that gives an array its shape is treated as that axis would be.
        shapes = (n for node in graph.walk() for x in node.outputs for n in x.shape)
        sizing = trace.steady.intersection(values_in(shapes)) if trace.steady else ()
        fixed: dict[Value, Size] = {
            s: trace.examples[s]
            for s in (*self.axes, *sizing)
            if s not in kept and s not in trace.equal
        }
        return fixed | {s: sizes.substitute(n, fixed) for s, n in trace.equal.items()}

    def _specialised(self, traced: Traced) -> Traced:
        self.trace.loop_lengths.update(_walked_axes(traced.graph, self.trace.loop_lengths))
        lends = traced.outside.generators and not self.call.has_failed
        fixed, copy = (
            self._fixed_sizes(traced.graph),
            generators.Lending() if lends else CommonWork(),
        )
        axes = [symbol for symbol in self.axes if symbol not in fixed]
        scalars = [x for x in self.values if not x.shape]
        inputs = dict(zip(axes + scalars, copy.fresh(axes + scalars)))
        with building(alone=True) as graph:
            copy.replaced |= {s: ops.size_value(copy.size(n)) for s, n in fixed.items()}
            arrays = [x for x in self.values if x.shape]
            inputs |= zip(arrays, copy.fresh(arrays))
            copy.replaced |= {x: ops.constant(v, x.dtype) for x, v in self.trace.pinned.items()}
            graph.inputs = [inputs[x] for x in axes + self.values]
            copy.run(traced.graph.nodes)
            graph.results = [copy(x) for x in traced.graph.results]
        for parameter, x in zip(self.parameters, self.values):
            parameter.shape = inputs[x].shape
            parameter.equals = copy.size(x.expr) if x in fixed else None
            parameter.pinned = self.trace.pinned.get(x)
        for guard in self.trace.guards:
            if isinstance(size := copy.size(guard.size), Expr):
                traced.guards.append(guard._replace(size=size))
        traced.graph, traced.axes = prune(graph), [self.axes[symbol] for symbol in axes]
        return traced


def _walked_axes(graph: Block, lengths: set[Value]) -> list[Value]:
    """The sizes that a loop's index is checked against. They change along with its length."""
    counters: set[Value] = set()
    found = []
    for node in graph.walk():
        if node.op is ops.LOOP:
            if node.params["exits"] or not lengths.isdisjoint(values_in([node.params["count"]])):
                inputs = node.blocks[0].inputs  # A `while` counts in a carry of its own.
                counters.update(inputs if node.params["exits"] else inputs[:1])
        elif node.op in (ops.REQUIRE, ops.CHECK) and len(node.inputs) == 3:
            numbers = [ops.as_size(x) for x in node.inputs[1:] if (x.dtype, x.shape) == (INT64, ())]
            if len(numbers) == 2 and not counters.isdisjoint(values_in(numbers)):
                found += values_in(numbers)
    return found
