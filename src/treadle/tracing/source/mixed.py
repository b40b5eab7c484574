"""Numbers whose type depends on the path: a Python int on one, a float32 on another.

Such a number is a choice that keeps a *slot* for each dtype among its options. Every slot holds the
number, cast to that dtype, whichever option it is. So `total + x` is mostly the same sum of a slot
and `x` for every option, and is traced once. The tag and the other slots are then dead code.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from treadle.graph import dtypes, ops
from treadle.graph.build import at_source, building, emit, resuming
from treadle.graph.dtypes import INT64, DType, kind
from treadle.graph.ir import Block, Effect, Node, Value
from treadle.graph.rewrite import Rewriter
from treadle.tracing.boxes import NO, YES, Box, journal
from treadle.tracing.dispatch import MEMBERS
from treadle.tracing.operands import is_python_number, lift, python_number
from treadle.tracing.source import choices
from treadle.tracing.source.state import NOTHING
from treadle.tracing.tensors import TracedTensor
from treadle.tracing.trace import current, is_tracing
from treadle.tracing.tracer import Form, Tracer, wrap

_MOST_CASES = 16  # Combinations of options that one operation is traced for, side by side.
_ARRAYS = (Tracer, TracedTensor, np.ndarray, np.generic)
_RANKS = {"b": 0, "i": 1, "u": 1, "f": 2, "c": 3}


class Type(NamedTuple):
    form: Form
    dtype: DType


class Mixed(choices.Choice):
    """A choice of numbers. Each option is a constant, or a tracer that reads its slot."""

    __slots__ = ("_slots",)

    def __init__(self, tag: Value, options: Sequence[Any], slots: dict[DType, Value]) -> None:
        super().__init__(tag, options)
        self._slots = slots

    def __traced__(self) -> Any:
        """As one tracer, by NumPy's promotion, though an integer always keeps its value."""
        options = [lift(x) for x in self._options]
        if sum(not x.weak for x in options) > 1 and (known := choices.settled(self)) is not self:
            return known
        dtype = choices.promotion(options)
        if kind(dtype) in "iu":
            limits = np.iinfo(dtype)
            numbers = [ops.uniform(x.value) for x in options if x.weak and kind(x.dtype) != "b"]
            if any(n is None or not limits.min <= n <= limits.max for n in numbers):
                dtype = INT64 if dtype.itemsize < 8 else dtype
        return wrap(converted(self, dtype), max(x.form for x in options))

    def __promoted__(self, broadcasts: bool = True) -> Any:
        return self.__traced__()

    def __is_integer__(self) -> bool:
        return all(kind(dtype) in "iu" for dtype in self._slots)

    def __widest__(self) -> Any:
        return widest(self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not is_tracing() or name not in {*MEMBERS, *vars(Tracer)}:
            raise AttributeError(f"a number has no attribute {name!r}")
        if not callable(MEMBERS.get(name) or getattr(Tracer, name)):
            return choices.apply(lambda x: getattr(lift(x), name), self)

        def method(x: Any, *args: Any, **kwargs: Any) -> Any:
            return getattr(lift(x), name)(*args, **kwargs)

        return lambda *a, **k: choices.apply(functools.partial(method, **k), self, *a)


def is_scalar(x: Any) -> bool:
    """Whether `x` is a Python number or a NumPy scalar that a slot can hold."""
    if isinstance(x, Tracer):
        return x.form is not Form.ARRAY
    if isinstance(x, np.generic):
        return dtypes.is_supported(x.dtype)
    if type(x) is int:
        return -(2**63) <= x < 2**64
    return isinstance(x, Mixed) or type(x) in (bool, float, complex)


def type_of(x: Any) -> Type:
    x = lift(x)
    return Type(x.form, x.dtype)


def _slot(x: Any, dtype: DType) -> Value:
    """What the slot of this dtype holds for a number. No option reads a slot of a lower kind."""
    value = lift(x).value
    if _RANKS[kind(value.dtype)] > _RANKS[kind(dtype)]:
        return ops.constant(1, dtype)
    return ops.cast(value, dtype=dtype)


def converted(x: Any, dtype: DType) -> Value:
    """A number cast to a dtype whose kind is no lower than its own."""
    if not isinstance(x, Mixed):
        return _slot(x, dtype)
    if dtype in x._slots:
        return x._slots[dtype]
    cases = _cases([x])
    for case in cases:
        with building() as case.block:
            case.block.results = [_slot(case.arguments[0], dtype)]
    return _joined(cases)[0]


def widest(x: Any) -> Any:
    """Numbers in a dtype that holds all their options, for when only their values count."""
    if not any(isinstance(leaf, choices.Choice) for leaf in leaves(x)) or not (found := present(x)):
        return x
    return cast_all(x, np.result_type(*found))


def has_one_dtype(x: choices.Choice) -> bool:
    return isinstance(x, Mixed) and len(x._slots) == 1


def as_index(x: Any) -> Any:
    """A subscript, in which all integers mean the same."""
    if isinstance(x, slice):
        return slice(*map(as_index, (x.start, x.stop, x.step)))
    if type(x) is tuple:
        return tuple(map(as_index, x))
    if isinstance(x, Mixed) and x.__is_integer__():
        return python_number(converted(x, INT64))
    return x


class Types:
    """The types that a number may have, each with its value if that is always one constant."""

    def __init__(self, numbers: Iterable[Any] = (), listed: bool = False) -> None:
        self.listed = listed  # The items of a list that are of one dtype are never constants.
        self.constants: dict[Type, Value | None] = {}
        for x in numbers:
            self.add(x)

    def add(self, x: Any) -> None:
        for option in map(lift, choices.parts(x)[1]):
            own, value = type_of(option), option.value
            is_constant = value.data is not None and self.constants.get(own, value) is value
            self.constants[own] = value if is_constant else None
        # With one order everywhere, a tag seldom needs renumbering.
        order = sorted(self.constants, key=lambda own: (own.form, own.dtype.str))
        self.constants = {own: self.constants[own] for own in order}

    def copy(self) -> Types:
        made = Types(listed=self.listed)
        made.constants.update(self.constants)
        return made

    def key(self) -> Any:
        return tuple(self.constants.items() if self._folds else self.constants)

    @property
    def is_mixed(self) -> bool:
        return len(self.constants) > 1

    @property
    def _folds(self) -> bool:
        return len(self.dtypes) > 1 or not self.listed

    @property
    def _tag_dtype(self) -> DType:
        return np.dtype(np.int8) if self.listed else INT64

    @property
    def dtypes(self) -> list[DType]:
        return list(dict.fromkeys(own.dtype for own in self.constants))

    def pack(self, x: Any) -> list[Value]:
        """The tag, if one is needed, and the slots."""
        if x is NOTHING:
            slots = [ops.empty([], dtype) for dtype in self.dtypes]
            return [ops.constant(0, self._tag_dtype)] * self.is_mixed + slots
        slots = [converted(x, dtype) for dtype in self.dtypes]
        if not self.is_mixed:
            return slots
        tag, options = choices.parts(x)
        numbers = [list(self.constants).index(type_of(option)) for option in options]
        return [ops.cast(choices.renumbered(tag, numbers), dtype=self._tag_dtype), *slots]

    def unpack(self, values: Iterator[Value]) -> Any:
        tag = ops.cast(next(values), dtype=INT64) if self.is_mixed else ops.size_value(0)
        slots = {dtype: next(values) for dtype in self.dtypes}
        options = []
        for (form, dtype), constant in self.constants.items():
            value = constant if self._folds and constant is not None else slots[dtype]
            options.append(python_number(value) if form is Form.PYTHON else wrap(value))
        return options[int(tag.data)] if tag.data is not None else Mixed(tag, options, slots)


def selected(condition: Value, a: Any, b: Any) -> Any:
    """`a if condition else b`, for two numbers."""
    types = Types([b, a])
    return types.unpack(ops.select(condition, x, y) for x, y in zip(types.pack(a), types.pack(b)))


@dataclass(eq=False, repr=False)
class _Case:
    """An operation, traced apart for one option of each mixed argument."""

    arguments: list[Any]
    chosen: list[tuple[Mixed, int]]
    block: Block = field(default_factory=lambda: Block([]))
    result: Any = NOTHING
    written: dict[Box, Value] = field(default_factory=dict)

    def holds(self) -> Value:
        tests = (choices.is_number(x._tag, k) for x, k in self.chosen)
        return functools.reduce(ops.bit_and, tests, YES)

    def outcome(self, other: _Case) -> tuple[list[Value], set[Value]]:
        """The results and the checks of another case's block, on a run that is in this case."""
        known = {
            value: _slot(x._options[k], dtype)
            for x, k in self.chosen
            for dtype, value in x._slots.items()
            if value.data is None
        }
        results = (copy := Rewriter(known)).inline(other.block)
        effects = (node for node in other.block.nodes if node.effect >= Effect.MAY_FAIL)
        return results, {copy(x) for node in effects for x in node.outputs if copy(x).data is None}


def _cases(arguments: Sequence[Any]) -> list[_Case]:
    """The cases. Those that read the most slots come first, since they may do for the others."""
    counts = {x._tag: len(x._options) for x in arguments if isinstance(x, Mixed)}
    cases = []
    for numbers in itertools.product(*map(range, counts.values())):
        picked = dict(zip(counts, numbers))
        chosen = [(x, picked[x._tag]) for x in arguments if isinstance(x, Mixed)]
        if all(k < len(x._options) for x, k in chosen):
            given = [x._options[picked[x._tag]] if isinstance(x, Mixed) else x for x in arguments]
            cases.append(_Case(given, chosen))

    def generality(case: _Case) -> list[int]:
        options = [lift(x._options[k]) for x, k in case.chosen]
        return [sum(x.value.data is None for x in options), sum(x.form for x in options)]

    return sorted(cases, key=generality, reverse=True)


class _Guarded(Rewriter):
    """Copies a case into the open block, where its checks count only if it `holds`."""

    def __init__(self, case: _Case) -> None:
        super().__init__()
        self.case = case

    def node(self, node: Node) -> Sequence[Value]:
        if node.op not in (ops.CHECK, ops.REQUIRE):
            return super().node(node)
        passes, *details = map(self, node.inputs)
        passes = ops.bit_or(ops.invert(self.case.holds()), passes)
        with at_source(node.source):
            return emit(node.op, passes, *details, **node.params)


def _joined(cases: Sequence[_Case]) -> list[Value]:
    """The results of whichever case holds, with all of them computed. The first must have some."""
    first = cases[0]
    results = _Guarded(first).inline(first.block)
    for case in cases[1:]:
        with building():
            pairs = zip(case.outcome(first)[0], case.outcome(case)[0])
            differing = [k for k, (theirs, own) in enumerate(pairs) if theirs is not own]
        if differing or any(node.effect >= Effect.MAY_FAIL for node in case.block.nodes):
            own = _Guarded(case).inline(case.block)
            for k in differing:
                results[k] = ops.select(case.holds(), own[k], results[k])
    return results


def _is_harmless(node: Node) -> bool:
    """Whether a node costs little, and may run in a case that it was not traced for."""
    simple = node.op.elementwise or node.op in (ops.SIZE, ops.CHECK, ops.REQUIRE)
    return simple and not any(x.shape for x in node.outputs)


def _described(x: Any, values: list[Value]) -> Any:
    """All about a result but its contents, which are added to `values`."""
    if type(x) is tuple:
        return [_described(part, values) for part in x]
    if is_scalar(x) and not isinstance(x, Mixed):
        values.append(lift(x).value)
        return type_of(x)
    if not isinstance(x, Tracer):
        return x if isinstance(x, np.dtype) else id(x)
    values.append(x.value)
    is_older = x.box.serial < current().journals[-1].serial
    return x.box.order, x.read_only, x.box if is_older else None


def _trace(function: Callable[..., Any], case: _Case) -> Any:
    """Trace a case in a block of its own, and take back its writes. Returns a description."""
    from treadle.tracing.source import failures  # Its messages may hold choices.

    with building() as case.block, journal() as log:
        try:
            case.result = function(*case.arguments)
        except ArithmeticError as error:  # A constant option, as in `1 / 0`.
            if not failures.defer(error):
                raise
        description = _described(case.result, case.block.results)
    case.written = log.after
    case.block.results += log.after.values()
    return description, list(log.after)


def without_branching(function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """`function(*arguments)`, if the mixed numbers among them need no branch; else NOTHING."""
    if len(cases := _cases(arguments)) > _MOST_CASES:
        return NOTHING
    rewind = current().rewind_point()
    try:
        descriptions = [_trace(function, case) for case in cases]
    except Exception:  # The branches meet it again, and know what to do about it.
        rewind()
        return NOTHING
    nodes = [node for case in cases for node in case.block.nodes]
    if all(x == descriptions[0] for x in descriptions) and cases[0].result is not NOTHING:
        with building():
            calls = any(node.effect >= Effect.CALLS for node in nodes)
            alike = not calls and all(x.outcome(cases[0]) == x.outcome(x) for x in cases[1:])
        if alike:
            rewind()
            return function(*cases[0].arguments)
    cases.sort(key=lambda case: case.result is NOTHING)
    results = [case.result for case in cases if case.result is not NOTHING]
    harmless = all(map(_is_harmless, nodes)) and not any(case.written for case in cases)
    if not (results and harmless and all(map(is_scalar, results))):
        rewind()
        return NOTHING
    types = Types()
    for case in cases[: len(results)]:
        with resuming(case.block):
            types.add(case.result)
    for case in cases[: len(results)]:
        with resuming(case.block):
            case.block.results = types.pack(case.result)
    return types.unpack(iter(_joined(cases)))


def leaves(x: Any) -> Iterator[Any]:
    """What is in nested lists and tuples."""
    if type(x) in (list, tuple):
        for part in x:
            yield from leaves(part)
    else:
        yield x


def present(x: Any) -> dict[DType, Value]:
    """For nested lists of numbers and arrays, whether each dtype is among them."""
    found: dict[DType, Value] = {}

    def visit(part: Any, reached: Value) -> None:
        for leaf in leaves(part):
            if isinstance(leaf, choices.Choice):
                tag, options = choices.parts(leaf)
                for k, option in enumerate(options):
                    visit(option, ops.bit_and(reached, choices.is_number(tag, k)))
            elif hasattr(type(leaf), "__dtypes__"):  # Many items of a run-time list.
                for dtype, flag in leaf.__dtypes__().items():
                    found[dtype] = ops.bit_or(found.get(dtype, NO), ops.bit_and(reached, flag))
            elif is_python_number(leaf) or isinstance(leaf, _ARRAYS):
                dtype = lift(leaf).dtype
                found[dtype] = ops.bit_or(found.get(dtype, NO), reached)

    visit(x, YES)
    return found


def array_dtype(flags: dict[DType, Value]) -> Any:
    """The dtype of an array, or a choice of dtypes, given whether each is among its items."""
    cases: dict[DType | None, Value] = {None: YES}
    for dtype, flag in sorted(flags.items(), key=lambda pair: pair[1] is not YES):
        before, cases = cases, {}
        for old, holds in before.items():
            new = dtype if old is None else np.promote_types(old, dtype)
            same = old is not None and new == old
            steps = [(old, YES)] if same else [(old, ops.invert(flag)), (new, flag)]
            for outcome, test in steps:
                if (both := ops.bit_and(holds, test)) is not NO:
                    cases[outcome] = ops.bit_or(cases.get(outcome, NO), both)
    found = [dtype for dtype in cases if dtype is not None]
    tag = ops.size_value(0)
    for k, dtype in list(enumerate(found))[1:]:
        tag = ops.select(cases[dtype], ops.size_value(k), tag)
    return choices.choice(tag, found)


def cast_all(x: Any, dtype: DType) -> Any:
    """Nested lists, with every choice in them as one tracer of a dtype that holds it."""
    if type(x) in (list, tuple):
        return type(x)(cast_all(part, dtype) for part in x)
    if not isinstance(x := choices.narrowed(x), choices.Choice):
        return x
    if isinstance(x, Mixed):
        return wrap(converted(x, dtype))
    return choices.apply(lambda y: wrap(ops.cast(lift(cast_all(y, dtype)).value, dtype=dtype)), x)
