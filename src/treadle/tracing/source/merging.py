"""Merging what the branches of an `if`, or the start and the end of a trip, leave behind."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from treadle.errors import located
from treadle.graph import ops
from treadle.graph.build import resuming
from treadle.graph.dtypes import BOOL
from treadle.graph.ir import Block, Value
from treadle.graph.rewrite import Rewriter
from treadle.tracing.boxes import NO, YES, Alias, Box, journal
from treadle.tracing.source import mixed, parts, state
from treadle.tracing.source.jumps import RESULT
from treadle.tracing.source.layouts import Layout, Packed, Region
from treadle.tracing.source.state import NOTHING, UNBOUND, Snapshot, Unmergeable
from treadle.tracing.trace import current
from treadle.tracing.tracer import Tracer

# Computing these needlessly costs less than a branch, and they cannot fail or poison a gradient.
_CHEAP = {ops.SIZE, ops.add, ops.sub, ops.neg, ops.absolute, ops.cast, ops.select, ops.invert}
_CHEAP |= {ops.eq, ops.ne, ops.lt, ops.le, ops.bit_and, ops.bit_or, ops.maximum, ops.minimum}
_BOOKKEEPING = {ops.cast, ops.select, ops.invert}  # Mostly for numbers of mixed type, and dead.


@dataclass(eq=False, repr=False)
class Scope:
    """What a block can reach, and which of its variables nothing will read afterwards."""

    roots: list[Any]
    dead: set[int] = field(default_factory=set)

    @staticmethod
    def of(blocks: Iterable[Any], needed: Callable[[], Any] | None) -> Scope:
        """`needed` is a function that closes over the variables that are still needed."""
        blocks = list(blocks)
        if needed is None:
            return Scope(blocks)
        cells = {id(cell) for block in blocks for cell in block.__closure__ or ()}
        return Scope([*blocks, needed], cells - set(map(id, needed.__closure__ or ())))

    def with_roots(self, *roots: Any) -> Scope:
        return Scope([*self.roots, *roots], self.dead)


@dataclass(eq=False, repr=False)
class Outcome:
    """What tracing one block did. It has been undone. With no block, it is the state as it is."""

    block: Block | None = None
    changes: dict[int, Any] = field(default_factory=dict)
    written: dict[Box, Value] = field(default_factory=dict)
    fails: bool = False  # The block never runs to its end.
    leaves: bool = False  # It gets there only with a failure for a `try` to catch.
    is_rescued: bool = False  # See `Merge._rescue`.


class Merge:
    """The layout of everything that some outcomes disagree on."""

    def __init__(self, scope: Scope, looping: bool = False) -> None:
        self.scope, self.snapshot = scope, Snapshot(scope.roots)
        self.region = Region(self.snapshot.seen, looping)
        self.layouts: dict[int, Layout] = {}  # By place.
        self.boxes: dict[Box, None] = {}  # Older arrays that are written to.
        # Run-time facts about an array that is passed by value: one of its flags, or that it is
        # the same memory as another such array or as an older box (and if so, all of it or
        # which part).
        self.flags: dict[tuple[Any, Any], bool] = {}
        self._wholes: list[Layout] = []  # Of arrays that live on only through views of them.
        self._shared: set[Any] = set()
        self._dropped: set[int] = set()
        self._objects: dict[Any, dict[Outcome, Any]] = {}  # Each option's container, by outcome.

    @contextmanager
    def recording(self, outcome: Outcome) -> Iterator[None]:
        """Note in `outcome` what happens meanwhile, and undo it."""
        regions = state.context().regions
        regions.append(self.snapshot)
        runs_once = current().world.runs_once()
        try:
            with journal() as log:
                yield
        finally:
            regions.pop()
            outcome.changes = self.snapshot.restore()
            is_unseen = not runs_once and self.snapshot.restore_arrays()
        if is_unseen:
            state.refuse_change("an array of this class or dtype")
        outcome.written = log.after

    @contextmanager
    def entered(self, outcome: Outcome) -> Iterator[None]:
        """Go back to the end of a block, to read what it left."""
        if outcome.block is None:
            yield
            return
        snapshot, regions = self.snapshot, state.context().regions
        regions.append(snapshot)
        try:
            with resuming(outcome.block), journal() as log:
                snapshot.apply(outcome.changes)
                for box, value in outcome.written.items():
                    box.set(value)
                yield
        finally:
            regions.pop()
            snapshot.undo(outcome.changes)
        outcome.written = log.after

    def pack(self, outcomes: Sequence[Outcome]) -> list[Packed]:
        """Widen the layouts until they hold every outcome, and pack each in its own block."""
        for outcome in outcomes:
            self._add_places(outcome)
        version = None
        while version != self.region.version:
            while version != (version := self.region.version):
                for outcome in outcomes:
                    with self.entered(outcome):
                        for key, layout in self.layouts.items():
                            layout.widen(self._held(key, outcome))
            packs = [self._pack_places(outcome) for outcome in outcomes]
        for outcome in outcomes:
            for box in () if outcome.fails else outcome.written:
                if box.serial < self.region.serial and box not in self.boxes:
                    self.boxes[box] = None
                    self.region.version += 1
        for outcome, (packed, flags) in zip(outcomes, packs):
            packed.values += [flags.get(key) or _blank(key[1]) for key in self.flags]
            packed.values += [outcome.written.get(box, box.value) for box in self.boxes]
        return [packed for packed, _ in packs]

    def _held(self, key: int, outcome: Outcome) -> Any:
        return NOTHING if outcome.fails else state.contents(self.snapshot.places[key][0])

    def _add_places(self, outcome: Outcome) -> None:
        for key in () if outcome.fails else outcome.changes:
            place = self.snapshot.places[key][0]
            if key in self.scope.dead:
                self._dropped.add(key)
            elif key not in self.layouts:
                name = self.snapshot.describe(key)
                if isinstance(place, set | collections.deque):
                    items = outcome.changes[key] if state.context().held_errors else [None]
                    is_queue = type(place) is collections.deque and all(map(_is_plain, items))
                    state.needs_stand_in(place, at_once=is_queue)
                    advice = (
                        "Change one that the function makes, and keeps in no run-time list or dict."
                    )
                    raise Unmergeable(
                        located(f"a compiled loop or branch cannot change {name}. {advice}")
                    )
                self.layouts[key] = Layout(self.region, name)
                is_entry = isinstance(place, state.Entry)
                self.layouts[key].is_outside = is_entry or state.context().is_outside(place)
                self.layouts[key].of_fields = state.has_fields(place) and not isinstance(
                    place, dict
                )

    def _pack_places(self, outcome: Outcome) -> tuple[Packed, dict[Any, Value]]:
        packed = Packed()
        with self.entered(outcome):
            for key, layout in self.layouts.items():
                if len(layout.options) > 1 and not state.is_variable(self.snapshot.places[key][0]):
                    state.needs_stand_in(self.snapshot.places[key][0], at_once=False)
                    raise Unmergeable(
                        located(
                            f"a compiled loop or branch changes which keys or attributes "
                            f"{layout.name} has, or their order. Give each a value beforehand, "
                            "None if need be."
                        )
                    )
                before = len(packed.containers)
                layout.pack(self._held(key, outcome), packed)
                for option, x in packed.containers[before:]:
                    self._objects.setdefault(option, {})[outcome] = x
                if self.snapshot.names.get(key) == RESULT:
                    # Once it is set the function's variables are dead, so they are no other name.
                    self._find_shared(packed.containers[before:], returned=True)
                    del packed.containers[before:]
            self._find_shared(packed.containers)
            if current().world.habits.follows_views:
                self._pack_wholes(packed)
            if self.region.looping and not outcome.is_rescued:
                outcome.is_rescued = True
                self._rescue(outcome, [x.box.owner for _, x in packed.arrays])
            return packed, self._flags(packed)

    def _rescue(self, outcome: Outcome, passed: list[Box]) -> None:
        """A trip may write to an older array under a name that it then gives to another."""
        for older in dict.fromkeys(twin for box in passed for twin in box.twins()):
            if older.serial < self.region.serial and older.flags.get("outdated") in outcome.written:
                own = [box for box in older.twins() if box.serial >= self.region.serial]
                if dropped := set(own).difference(passed):
                    older.take_back(dropped)

    def _pack_wholes(self, packed: Packed) -> None:
        found = parts.dropped([x for _, x in packed.arrays], self.region.serial)
        self._wholes += [Layout(self.region, "a view's array") for _ in found[len(self._wholes) :]]
        for layout, x in itertools.zip_longest(self._wholes, map(Tracer, found), fillvalue=NOTHING):
            assert isinstance(layout, Layout)
            layout.is_new = False  # Even an older one is passed by value.
            layout.widen(x)
            layout.pack(x, packed)

    def _find_shared(self, containers: list[tuple[Any, Any]], returned: bool = False) -> None:
        """Note the containers that are passed by value while they have another name."""
        counts = collections.Counter(id(x) for _, x in containers)
        self._shared.update(option for option, x in containers if counts[id(x)] > 1)
        older = [(option, x) for option, x in containers if id(x) in self.snapshot.seen]
        if older:
            others = self._reached_otherwise()
            for option, x in older:
                if id(x) in others or state.context().is_outside(x):
                    self._shared.add(option)
                    state.context().shared.update({} if returned else {id(x): x})

    def _reached_otherwise(self) -> dict[Any, Any]:
        """The objects that can be reached but for what is packed, and what is dead."""
        hidden = {}
        results = {key for key, name in self.snapshot.names.items() if name == RESULT}
        for key in {*self.layouts, *self.scope.dead, *results} & self.snapshot.places.keys():
            place = self.snapshot.places[key][0]
            hidden[key] = state.contents(place)
            state.fill(place, None if state.is_variable(place) else {})
        kept = [layout.only for key, layout in self.layouts.items() if key not in results]
        seen = Snapshot([*self.scope.roots, *kept]).seen
        self.snapshot.apply(hidden)
        return seen

    def _flags(self, packed: Packed) -> dict[Any, Value]:
        found: dict[Any, Value] = {}

        def note(key: tuple[Any, Any], value: Value, whole: bool = True) -> None:
            if value is not NO or isinstance(key[1], parts.Fact):
                found[key] = value
                if self.flags.get(key) not in (whole, False):
                    self.flags[key] = whole
                    self.region.version += 1

        for k, (option, x) in enumerate(packed.arrays):
            own = x.box.owner
            note((option, "outdated"), ops.invert(x.box.recovered()[1]))
            note((option, "locked"), own.flag("locked"))
            note((option, "frozen"), own.flag("frozen"))
            if x.copied is None:
                note((option, "read-only"), YES if x.read_only else own.flag("read-only"))
            links = ({own: Alias(YES, True)} if own.frozen is None else {}) | own.linked()
            for box, alias in links.items():
                if box.serial < self.region.serial:
                    note((option, box), alias.same, alias.whole and x.is_whole)
            for other, y in packed.arrays[:k]:
                if link := links.get(y.box.owner):
                    note((option, other), link.same, link.whole and x.is_whole and y.is_whole)
            if current().world.habits.follows_views:
                for fact, value in parts.facts(x, self.region.serial, packed.arrays).items():
                    note((option, fact), value)
        return found

    def unpack(self, values: Sequence[Value]) -> None:
        """Give every place and box its merged value."""
        left, made = iter(values), Packed()
        first: dict[Any, Any] = {}
        for option, held in () if self.region.looping else self._objects.items():
            objects = frozenset((outcome, id(x)) for outcome, x in held.items())
            made.same[option] = first.setdefault(objects, option)
        for key, layout in self.layouts.items():
            state.fill(self.snapshot.places[key][0], layout.unpack(left, made))
        named = len(made.arrays)
        for layout in self._wholes:
            layout.unpack(left, made)
        state.context().unnamed.update(x.box for _, x in made.arrays[named:])
        boxes: dict[Any, Box] = {option: x.box for option, x in made.arrays}
        flags = dict(zip(self.flags, left))
        parts.restore({k: x for k, x in flags.items() if isinstance(k[1], parts.Fact)}, boxes)
        for ((option, other), whole), value in zip(self.flags.items(), flags.values()):
            if option not in boxes or value is NO:
                continue
            if isinstance(other, str):
                boxes[option].set_flag(other, value)
            elif isinstance(other, Box) or other in boxes:
                boxes[option].link(boxes.get(other, other), Alias(value, whole))
        for box, value in zip(self.boxes, left):
            box.set(value)
        state.context().shared.update((id(x), x) for o, x in made.containers if o in self._shared)

    def finish(self, values: Sequence[Value]) -> None:
        self.unpack(values)
        self.snapshot.apply(dict.fromkeys(self._dropped, UNBOUND))

    def branch(self, index: Value, outcomes: Sequence[Outcome]) -> None:
        """Add the branch that gives `outcomes[index]`, and go on with what it leaves."""
        packs = self.pack(outcomes)
        blocks = [outcome.block for outcome in outcomes if outcome.block is not None]
        live = [packed.values for packed, outcome in zip(packs, outcomes) if not outcome.fails]
        for block, packed in zip(blocks, packs):
            block.results = list(packed.values)
        outputs = _selected(index, blocks) or ops.cond_of(index, blocks)
        for k, given in enumerate(zip(*live)):
            is_older = given[0].key < self.region.symbol or given[0].data is not None
            if len(set(given)) == 1 and is_older and given[0].shape == outputs[k].shape:
                outputs[k] = given[0]
        if live:
            self.finish(outputs)


def _blank(subject: Any) -> Value:
    return subject.blank if isinstance(subject, parts.Fact) else NO


def _is_plain(x: Any) -> bool:
    return all(map(mixed.is_scalar, mixed.leaves(x)))


def _selected(index: Value, blocks: Sequence[Block]) -> list[Value] | None:
    """The results without a branch, if both arms are a few cheap steps on scalars."""
    nodes = [node for block in blocks for node in block.nodes]
    steps = sum(node.op not in _BOOKKEEPING for node in nodes)
    if index.dtype != BOOL or steps > 8 or len(nodes) > 24:
        return None
    if any(x.shape for block in blocks for x in block.results):
        return None
    if any(node.op not in _CHEAP or node.output.shape for node in nodes):
        return None
    no, yes = (Rewriter().inline(block) for block in blocks)
    return [ops.select(index, a, b) for a, b in zip(yes, no)]
