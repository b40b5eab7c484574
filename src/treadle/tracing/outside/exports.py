"""Making real Python values from traced ones: results, assignments, and the arguments of calls."""

from __future__ import annotations

import collections
import copy
import functools
import gc
import types
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, TypeAlias

import numpy as np

from treadle.errors import TraceError, located
from treadle.graph import ops
from treadle.graph.build import open_blocks
from treadle.graph.ir import Value
from treadle.graph.layout import through
from treadle.graph.sizes import Size
from treadle.graph.window import Window
from treadle.tracing import foreign, tensors
from treadle.tracing.boxes import NO, Box, serials
from treadle.tracing.gpu_arrays import GpuArray, is_on_gpu
from treadle.tracing.integers import values as ints
from treadle.tracing.operands import lift, python_number
from treadle.tracing.outside import namespaces, proxies
from treadle.tracing.outside.script import Ref
from treadle.tracing.source import choices, lists, state
from treadle.tracing.source.layouts import children_of, rebuilt
from treadle.tracing.trace import Again, current
from treadle.tracing.tracer import Form, Lens, Tracer

# The leaves of the call that is running, with all that its script handed over.
CALL: ContextVar[Sequence[Any]] = ContextVar("call")
_BOUND = (types.BuiltinMethodType, types.MethodWrapperType)
_CONTAINERS = (list, dict, set, collections.deque, collections.defaultdict)
_RENEWED = (bytearray, np.poly1d, collections.UserDict, collections.UserList, collections.ChainMap)
_MOST_SEARCHED = 2000


class Run:
    """What is made from: an array for each of an exporter's values, an object for each ref."""

    __slots__ = ("arrays", "finish", "made", "objects", "whole")

    def __init__(self, arrays: Sequence[Any], objects: Sequence[Any], finish: Any = None) -> None:
        self.arrays, self.objects, self.finish = arrays, objects, finish
        self.whole: Run | None = None  # If this is the run of one item of a list.
        self.made: dict[Any, Any] = {}  # So that what is one object is made once.

    def finishing(self, finish: Any) -> Run:
        """The same run, with another way to finish its arrays."""
        run = Run(self.arrays, self.objects, finish)
        run.made = self.made
        return run


Builder: TypeAlias = Callable[[Run], Any]


def as_form(array: Any, form: Form, finish: Any = None) -> Any:
    """A result of the graph as Python would hold it. `finish` makes a tensor."""
    if form is Form.PYTHON:
        return array.item()
    if finish is not None:
        return finish(array)
    if type(array) is GpuArray:
        return array.exported()
    array = _as_array(array)
    return array[()] if form is Form.SCALAR else array


def _as_array(x: Any) -> Any:
    return foreign.on_host(x) if type(x) is not np.ndarray and foreign.is_tensor(x) else x


def final(x: Any) -> Any:
    """A Python int, for Python to have: a constant if it is too large, or a word of either sign."""
    if not isinstance(x, Tracer) or not isinstance(x.box, ints.IntBox):
        return x
    number = ints.settled(ints.of(x))
    if number.op == "constant":
        return ints.python(number)
    if number.op == "word" or not number.unsigned:
        return x
    tag, *options = ints.either_word(number)
    return choices.choice(tag, [python_number(option) for option in options])


def _holds_traced(x: Any, world: Any) -> bool:
    """Whether a tracer or a shadow is among the nearest of the objects that `x` refers to."""
    seen, waiting = set[int](), collections.deque([x])
    while waiting and len(seen) < _MOST_SEARCHED:
        cls = type(x := waiting.popleft())
        if issubclass(cls, Tracer | tensors.TracedTensor | proxies.Proxy | choices.Choice):
            return True
        is_old = issubclass(cls, types.ModuleType | types.TracebackType) or world.knows(x)
        is_old |= issubclass(cls, type) and "<locals>" not in x.__qualname__
        if id(x) not in seen and not is_old:
            seen.add(id(x))
            if cls is not types.FunctionType:
                waiting += gc.get_referents(x)
            elif namespaces.real_globals(x) is not x.__globals__:
                waiting += (x.__closure__, x.__defaults__)
    return False


class Exporter:
    """Collects what some values need from a run.

    With `copies` the arrays are new ones, never the caller's. So are containers, `by_value`.
    """

    renews = True  # An object that was made while tracing is copied for each run.
    lent: set[Box] | None = None  # The caller's arrays that `copies` makes an exception for.
    outlives = False  # What it makes is for the caller to keep.

    def __init__(self, copies: bool = False, by_value: bool = False) -> None:
        self.world, self.copies, self.by_value = current().world, copies or by_value, by_value
        self.named: list[Ref] = []  # All the outside objects, of which `refs` are not constants.
        self.values: list[Value] = []
        self.refs: list[Ref] = []
        self.shares = False  # Whether something is, or may be, one of the caller's or used twice.
        self.own: dict[int, tuple[Any, Builder]] = {}  # The containers and objects made anew.
        self.views: dict[Box, list[Tracer]] = {}
        self.copied: list[tuple[int, Tracer]] = []  # With `copies`: each array's place in `values`.
        self._arrays: dict[int, Builder] = {}
        self.whole: Exporter | None = None  # If this one is for the items of a list.

    def value(self, value: Value) -> int:
        self.values.append(value)
        return len(self.values) - 1

    def size(self, size: Size) -> Builder:
        if isinstance(size, int):
            return lambda _: size
        k = self.value(ops.size_value(size))
        return lambda run: int(run.arrays[k])

    def outside(self, ref: Ref) -> Builder:
        self.named.append(ref)
        if ref.constant:
            x = ref.value
            return lambda _: x
        self.refs.append(ref)
        k = len(self.refs) - 1
        return lambda run: run.objects[k]

    def add(self, x: Any) -> Builder:
        """A function that makes `x`. It can be used once `finish` has been called."""
        if isinstance(x := final(x), Tracer):
            array = self._tracer(x)
            if current().torch is None:
                return array
            return lambda run: array(run) if run.finish else _as_array(array(run))
        if isinstance(x, tensors.TracedTensor):
            return self._tensor(x)
        if isinstance(x, proxies.Proxy):
            self.shares = True
            return self.outside(proxies.remote(x).ref)
        is_container = isinstance(x, list | dict | set | collections.deque | np.ndarray)
        if (ref := self.world.ref_of(x)) and not (self.by_value and is_container):
            self.shares |= not ref.constant or ref.value is not x
            return self.outside(ref)
        if id(x) in self.world.given and not self.copies:
            self.needs_the_callers(x)
        if isinstance(x, choices.Choice):
            tag, options = choices.parts(x)
            k, builders = self.value(tag), [self.add(option) for option in options]
            return lambda run: builders[int(run.arrays[k])](run)
        if isinstance(x, np.ndarray):
            return self._objects(x) if x.dtype == object else lambda _: x.copy()
        if id(x) in self.own:
            self.shares = True
            return self.own[id(x)][1]
        if isinstance(x, state.Reference):
            return self._pooled(x)
        if hasattr(type(x), "__finished__"):  # One of our stand-ins.
            function, parts = x.__finished__()
            build, key = self.add(parts), id(x)
            if not isinstance(x, state.Container):
                return lambda run: function(*build(run))
            self.own[key] = x, lambda run: _once(run, key, lambda _: function(*build(run)))
            return self.own[key][1]
        return self._object(x)

    def _pooled(self, x: Any) -> Builder:
        """A list that is known by a number: see `containers.ragged`."""
        # The number is looked up only afterwards: in an option that was not chosen it is no list's.
        items, starts, lengths = self._pool(x.pool)
        which, key = self.add(x.number), id(x.pool)

        def build(run: Run) -> Any:
            number, whole = which(run), run.whole or run
            start, length = starts(whole)[number], lengths(whole)[number]
            return _once(whole, (key, number), lambda _: items(whole)[start : start + length])

        return build

    def _pool(self, pool: Any) -> list[Builder]:
        return [(self.whole or self).add(x) for x in (pool.items, pool.starts, pool.lengths)]

    def needs_the_callers(self, container: Any) -> None:
        """The function was given a copy of this argument, and a copy will not do."""
        self.world.by_path.add(self.world.given[id(container)])
        raise Again

    def _object(self, x: Any) -> Builder:
        if self.renews and id(x) in self.world.baked and not self.world.habits.remakes:
            self.world.habits.remakes = True  # A copy is not always the same, nor is it kept.
            raise Again
        if state.is_record(x) or isinstance(x, slice):
            return self._immutable(x)
        if type(x) in (types.MethodType, functools.partial):
            cls, parts = (
                type(x),
                (x.__func__, x.__self__) if hasattr(x, "__func__") else (x.func, *x.args),
            )
            given, named = self.add(parts), self.add(getattr(x, "keywords", None) or None)
            return lambda run: cls(*given(run), **(named(run) or {}))
        if type(x) in _BOUND and not isinstance(x.__self__, types.ModuleType):
            owner, name = self.add(x.__self__), x.__name__
            return lambda run: getattr(owner(run), name)
        if type(x) is types.FunctionType and namespaces.real_globals(x) is not x.__globals__:
            return self._function(x)
        if isinstance(x, list | dict | set | collections.deque | types.CellType) or (
            state.has_fields(x) and children_of(x) is not None
        ):
            return self._mutable(x)
        if (isinstance(x, Iterator) and type(x) is x.__class__) or hasattr(type(x), "__reaches__"):
            problem = "an iterator that is made in a compiled function cannot leave it"
            raise TraceError(located(f"{problem}. Make a list of it."))
        self._refuse_opaque(x)
        if self.renews and (id(x) in self.world.baked or isinstance(x, _RENEWED)):
            return lambda run: _once(run, id(x), lambda _: copy.deepcopy(x))
        return lambda _: x

    def _refuse_opaque(self, x: Any) -> None:
        """`x` is handed over as it is, so it must hold nothing that lasts only for the trace."""
        if self.outlives and _holds_traced(x, self.world):
            name = "exception" if isinstance(x, BaseException) else type(x).__name__
            name = f"class {x.__name__}" if isinstance(x, type) else name
            problem = f"this {name} holds traced values, and cannot leave a compiled function"
            advice = "Return them in a tuple, a list, a dict or an object of an outside class."
            raise TraceError(located(f"{problem}. {advice}"))

    def _immutable(self, x: Any) -> Builder:
        if type(x) is tuple:
            items = self.items(x)
            return lambda run: tuple(items(run))
        children = {key: self.add(y) for key, y in (children_of(x) or {}).items()}
        like = rebuilt(x, dict.fromkeys(children))
        return lambda run: rebuilt(like, {key: build(run) for key, build in children.items()})

    def items(self, items: Sequence[Any]) -> Callable[[Run], list[Any]]:
        if not any(isinstance(x, lists.Rows) for x in items):
            builders = [self.add(x) for x in items]
            return lambda run: [build(run) for build in builders]
        parts = [self._rows(x) if isinstance(x, lists.Rows) else self.items([x]) for x in items]
        return lambda run: [x for build in parts for x in build(run)]

    def contents(self, place: Any) -> Builder:
        """A function that makes `state.contents(place)`."""
        held = state.contents(place)
        if isinstance(place, types.CellType):
            return self.add(held)
        if not isinstance(held, dict):
            return self.items(held)
        keys, values = self.items(list(held)), self.items(list(held.values()))
        return lambda run: dict(zip(keys(run), values(run)))

    def _mutable(self, x: Any) -> Builder:
        key, cls = id(x), x.__class__
        self._refuse_opaque(cls)
        base = next((c for c in cls.__mro__ if c in _CONTAINERS), cls)
        if isinstance(x, collections.deque | collections.defaultdict):
            given = self.add((x.default_factory,) if isinstance(x, dict) else ((), x.maxlen))
        else:
            given = self.add(())

        def build(run: Run) -> Any:
            if key not in run.made:
                made = run.made[key] = state.blank(cls)
                if base in _CONTAINERS:
                    base.__init__(made, *given(run))
                state.fill(made, contents(run))
                if fields is not None:
                    object.__setattr__(made, "__dict__", fields(run))
            return run.made[key]

        self.own[key] = x, build
        contents = self.contents(x)
        has_more = base is not cls and getattr(x, "__dict__", None)  # A subclass's attributes.
        fields = self.add(vars(x)) if has_more else None
        return build

    def _objects(self, x: Any) -> Builder:
        items, shape = self.items(list(x.flat)), x.shape
        return lambda run: np.fromiter(items(run), object).reshape(shape)

    def _function(self, x: types.FunctionType) -> Builder:
        """A function that the traced code defined."""
        code, space, name = x.__code__, namespaces.real_globals(x), x.__name__
        closure, defaults = self.add(x.__closure__), self.add((x.__defaults__, x.__kwdefaults__))

        def build(run: Run) -> Any:
            made = types.FunctionType(code, space, name, None, closure(run))
            made.__defaults__, made.__kwdefaults__ = defaults(run)
            return made

        return build

    def _rows(self, rows: lists.Rows) -> Callable[[Run], list[Any]]:
        if rows.pool is not None:
            both = self.add(([rows.spans()], tensors.like(rows.pool.sample(), lift([rows.pool]))))
            return lambda run: _cut(*both(run))
        if isinstance(sample := rows.sample(), Tracer) and sample.form is not Form.ARRAY:
            return self._numbers(rows, sample.form)
        for x in _references(sample):
            self._pool(x.pool)  # Once, and not for each item.
        inner = Exporter(by_value=True)
        inner.refs, inner.whole, builders = self.refs, self.whole or self, []

        def parts(item: Any) -> list[Value]:
            builders.append(inner.add(item))
            return inner.finish()

        columns, length = list(map(self.value, rows.mapped(parts))), self.size(rows.length)

        def build(run: Run) -> list[Any]:
            given = [run.arrays[k] for k in columns]
            made = []
            for k in range(length(run)):
                each = Run([x[k, ...] for x in given], run.objects, run.finish)
                each.whole = run.whole or run
                made.append(builders[0](each))
            return made

        return build

    def _numbers(self, rows: lists.Rows, form: Form) -> Callable[[Run], list[Any]]:
        """Numbers of one type, which NumPy makes much faster than a builder for each."""
        k = self.value(rows.narrowed(0, rows.length).columns[0])

        def build(run: Run) -> Any:
            column = run.arrays[k]
            if form is Form.PYTHON:
                return column.tolist()
            return (
                list(column)
                if run.finish is None
                else [run.finish(column[j, ...]) for j in range(len(column))]
            )

        return build

    def _tensor(self, x: tensors.TracedTensor) -> Builder:
        if self.outlives and x._is_leaf:
            problem = "a leaf that requires a gradient cannot leave the function that has made it"
            raise TraceError(located(f"{problem}. Make it outside, or return its detach()."))
        array, key = self._tracer(lift(x)), ("tensor", next(serials) if self.copies else id(x))

        def build(run: Run) -> Any:
            return foreign.as_tensor(array(run.finishing(foreign.as_tensor)))

        return lambda run: _once(run, key, build)

    def _tracer(self, x: Tracer) -> Builder:
        if x.form is not Form.ARRAY or self.copies:
            k, form = self.value(x.value), x.form
            self.copied += [(k, x)] * (form is Form.ARRAY)
            made: Builder = lambda run: as_form(run.arrays[k], form, run.finish)  # noqa: E731
            return made if self.lent is None else self._or_the_callers(x, made, self.lent)
        self.views.setdefault(x.box.owner, []).append(x)
        arrays, key = self._arrays, id(x)
        return lambda run: _once(run, key, arrays[key])

    def _or_the_callers(self, x: Tracer, copy: Builder, lent: set[Box]) -> Builder:
        """The caller's own memory, unless the function turns out to write to it."""
        box, arrays = x.box, self.world.arrays
        if x.form is not Form.ARRAY or box not in arrays or self.world.gpu is not None:
            return copy
        lent.add(box)
        theirs = self._along(self.outside(arrays[box]), x.path, x.read_only)
        return lambda run: theirs(run) if box in lent else copy(run)

    def finish(self) -> list[Value]:
        """Decide what each array shares its memory with. Returns all that the run must give."""
        bases: dict[Box, Builder | None] = {}
        self._ask_for_parts()
        wholes = (x for box in self.views for x in dict.fromkeys(part.whole for part in box.parts))
        for whole, count in collections.Counter(wholes).items():
            if count > 1 and whole.block in open_blocks():  # Only its views are left.
                self.views.setdefault(whole, [])
        for box, views in self.views.items():
            base = self._memory(box, bases)
            self.shares |= base is not None or len(views) > 1
            for x in views:
                if id(x) not in self._arrays:
                    self._arrays[id(x)] = self._copy(x) if base is None else self._view(x, base)
        return self.values

    def _copy(self, x: Tracer) -> Builder:
        k = self.value(x.value)
        return lambda run: as_form(run.arrays[k], Form.ARRAY, run.finish)

    def _ask_for_parts(self) -> None:
        """Trace again, following views, if an array may overlap one that the caller will have."""
        habits, had = self.world.habits, self.views.keys() | self.world.arrays.keys()
        for box in () if habits.follows_views else self.views.keys() - self.world.arrays.keys():
            for other, alias in box.linked().items():
                if other in had and not alias.whole and alias.same is not NO:
                    habits.follows_views = True
                    raise Again

    def _memory(self, box: Box, bases: dict[Box, Builder | None]) -> Builder | None:
        """What makes all of a box, unless its one view may as well be an array of its own."""
        if box not in bases:
            bases[box] = None  # Two boxes may each be a part of the other.
            theirs = self.world.arrays.get(box)
            bases[box] = self._linked(box, bases) if theirs is None else self.outside(theirs)
        return bases[box]

    def _linked(self, box: Box, bases: dict[Box, Builder | None]) -> Builder | None:
        arrays, twins = self.world.arrays, box.twins()
        links = [
            (self.value(same), base)
            for other, same in twins.items()
            if (base := self._memory(other, bases) if other in arrays else bases.get(other))
        ]
        for holds, whole, path in box.parts:
            if (whole in arrays or whole in self.views) and (base := self._memory(whole, bases)):
                links.append((self.value(holds), self._along(base, path)))
        several = len(set(map(id, self.views[box]))) > 1 or not self.views.keys().isdisjoint(twins)
        several |= any(part.whole is box for other in self.views for part in other.parts)
        if not links and not several:
            return None
        fresh, key = self._copy(Tracer(box)), ("memory", box)

        def build(run: Run) -> Any:
            for same, theirs in links:
                if run.arrays[same]:
                    return theirs(run)
            return _once(run, key, fresh)

        return build

    def _view(self, x: Tracer, base: Builder) -> Builder:
        if isinstance(x.box, Lens):
            inner, again = self._view(x.box.array, base), x.box.again
            if again is None:
                return self._copy(x)
            base = lambda run: again(inner(run))  # noqa: E731
        return self._along(base, x.path, x.read_only)

    def _along(self, base: Builder, path: Sequence[Any], read_only: bool = False) -> Builder:
        steps = [self._step(step) for step in path]

        def build(run: Run) -> Any:
            array = base(run)
            if steps and is_on_gpu(array) and not foreign.is_tensor(array):
                array = foreign.in_place(array)
            for step in steps:
                array = step(run, array)
            if steps and type(array) is GpuArray:
                return array.exported()
            if read_only and isinstance(array, np.ndarray):
                array = array.view()
                array.flags.writeable = False
            return array

        return build

    def _step(self, step: Any) -> Callable[[Run, Any], Any]:
        if not isinstance(step, Window):
            shape = list(map(self.size, step))
            return lambda run, array: array.reshape([n(run) for n in shape])
        shape, starts, *steps = (
            list(map(self.size, part)) for part in (step.shape, step.starts, *step.steps)
        )

        def look(run: Run, array: Any) -> Any:
            moves = tuple(tuple(n(run) for n in move) for move in steps)
            window = Window(tuple(n(run) for n in shape), tuple(n(run) for n in starts), moves)
            if foreign.is_tensor(array):
                return foreign.tensor_through(array, window)
            if type(array) is GpuArray:
                return array.seen(lambda layout: through(layout, window))
            return through(np.asarray(array), window)

        return look


def _references(x: Any) -> list[Any]:
    if isinstance(x, state.Reference):
        return [x]
    if isinstance(x, choices.Choice):
        x = choices.parts(x)[1]
    parts = x if type(x) is list else (children_of(x) or {}).values()
    return [y for part in parts for y in _references(part)]


def _once(run: Run, key: Any, build: Builder) -> Any:
    if key not in run.made:
        run.made[key] = build(run)
    return run.made[key]


def _cut(spans: list[tuple[int, int]], pool: Any) -> list[Any]:
    return [pool[start : start + length] for start, length in spans]


def from_leaves(exporter: Exporter) -> Callable[[Sequence[Any]], list[Any]]:
    """A function from a call's leaves to the objects of a `Run`."""
    places = [exporter.world.script.hand(ref) for ref in exporter.refs]
    return lambda leaves: [leaves[k] for k in places]


def postpone(x: Any, values: list[Value]) -> Callable[[Iterator[Any]], Any]:
    """Add the run-time parts of `x` to `values`. The function makes a copy of `x` from them."""
    exporter = Exporter(by_value=True)
    build = exporter.add(x)
    values += exporter.finish()
    count, objects = len(exporter.values), from_leaves(exporter) if exporter.refs else None
    exporter.world.reaches_out |= objects is not None

    def make(arrays: Iterator[Any]) -> Any:
        given = [next(arrays) for _ in range(count)]
        return build(Run(given, objects(CALL.get()) if objects else ()))

    return make
