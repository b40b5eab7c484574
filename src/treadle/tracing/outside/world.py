"""Giving traced code a shadow of each outside object, with the guards that keep it true."""

from __future__ import annotations

import copy
import enum
import functools
import inspect
import itertools
import operator
import types
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

from treadle.errors import Source, UnsupportedError, located
from treadle.graph import sizes
from treadle.graph.build import constant, open_blocks
from treadle.graph.dtypes import Array
from treadle.graph.ir import Block, Effect, Value
from treadle.pages import aligned_copy, sealed
from treadle.tracing import foreign, gpu_arrays, tensors
from treadle.tracing.boxes import NO, Box
from treadle.tracing.dispatch import FUNCTIONS, TORCH, Inlined
from treadle.tracing.operands import dequantized, lift
from treadle.tracing.outside import changes, containers, loans, namespaces, proxies, purity, unseen
from treadle.tracing.outside.generators import Generators
from treadle.tracing.outside.script import Log, Ref, Script
from treadle.tracing.outside.within import Search, Within
from treadle.tracing.quantized import Quantized
from treadle.tracing.source import origins, state
from treadle.tracing.trace import Again, Trace, current
from treadle.tracing.tracer import Tracer, fits_word, form_of

_IMMUTABLE = (
    str, bytes, int, float, complex, range, slice, frozenset, tuple, np.dtype, np.generic,
    enum.Enum, type(None), type(...), type(NotImplemented), types.UnionType, types.GenericAlias,
    type(inspect.signature(np.sum).parameters["initial"].default),  # NumPy's "not given".
)  # fmt: skip


@dataclass(eq=False, repr=False)
class Habits:
    """What the traces of one function have learnt about it. The sets hold paths."""

    first: dict[Any, Any] = field(default_factory=dict)
    varied: set[Any] = field(default_factory=set)
    whole: set[str] = field(default_factory=set)  # Containers that are changed, then read whole.
    thawed: set[str] = field(default_factory=set)  # Arrays that are written, so cannot be frozen.
    pulled: set[Any] = field(default_factory=set)  # Generators' code: see `source.generators`.
    # The places in the source that make stand-ins, each with the first place of its group; and
    # those where `[x] * n` must be Python's own. See `source.standins`.
    stand_ins: dict[Any, Any] = field(default_factory=dict)
    repeats: set[Any] = field(default_factory=set)
    looped: set[Any] = field(default_factory=set)  # Functions: see `source.recursion`.
    calls_early: bool = False  # The script makes every call that it can. See `python_calls`.
    unconverted: dict[Any, str] = field(default_factory=dict)  # Why some code failed its trial.
    pinned_at: dict[str, Source | None] = field(default_factory=dict)  # Who needed which input.
    adopted: set[type] = field(default_factory=set)  # Libraries' classes that converted code uses.
    fixed_because: str = ""  # Why the outside values are constants, if they are.
    draws_early: bool = False  # The same for draws. See `generators`.
    draws_in_turn: bool = False  # It has a draw that the script cannot make.
    follows_views: bool = False  # A view from a loop or branch leaves it. See `source.parts`.
    shares_arguments: bool = False  # One array has come as two arguments, and been written.
    unbinds_views: bool = False  # It writes to a tensor that it has taken apart with `unbind`.
    remakes: bool = False  # SciPy's objects are changed or given away, so each call makes its own.
    watches_calls: bool = False  # See `unseen`.

    def is_steady(self, place: Any, value: Any) -> bool:
        """Whether a size, or another value, has been the same in every trace."""
        if self.first.setdefault(place, value) != value:
            self.varied.add(place)
        return place not in self.varied


class Frozen:
    """The copies that `freeze=True` takes: one of each array, for as long as that lives."""

    def __init__(self) -> None:
        self._copies: dict[int, tuple[Any, Value]] = {}  # As constants, which can be shelved.

    def of(self, owner: Any, array: Array) -> Any:
        if (key := id(owner)) not in self._copies:
            copies, copy = self._copies, constant(_read_only(array), as_it_is=True)
            copies[key] = weakref.ref(owner, lambda _: copies.pop(key, None)), copy
        return self._copies[key][1].data


def _read_only(array: Array) -> Array:
    """A copy, with its axes in the same order in memory."""
    array = np.asarray(array)
    order = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
    return sealed(aligned_copy(array.transpose(order)).transpose(np.argsort(order)))


def _is_signature(x: Any) -> bool:
    """Whether it is a signature whose defaults cannot change. Decorators bind arguments to one."""
    return type(x) is inspect.Signature and all(
        p.default is p.empty or containers.is_plain(p.default) for p in x.parameters.values()
    )


class World:
    """The outside world, as one trace has seen it.

    `declare` makes an input of the graph. Without it the world is *fixed*: arrays and numbers are
    constants, under guards on their values.
    """

    def __init__(
        self,
        script: Script,
        habits: Habits,
        declare: Callable[..., Tracer] | None = None,
        frozen: Frozen | None = None,
    ) -> None:
        self.script, self.habits, self.declare, self.frozen = script, habits, declare, frozen
        self.once: set[Block] = set()  # The inner blocks that run exactly once, as under `grad`.
        self.arrays: dict[Box, Ref] = {}  # The caller's arrays, arguments included.
        self.tensors: dict[Box, Ref] = {}  # Those of them that are tensors, as tensors.
        self.gpu: Ref | None = None  # The first input that is a `GpuArray`.
        self.spelling: dict[Value, Ref] = {}  # The graph's inputs, and its symbols.
        self.stores: list[Any] = []  # What can be changed: see `changes`.
        self.spaces: list[namespaces.Namespace] = []
        self.late = LateCalls()
        self.generators = Generators()
        self.python_calls: list[tuple[str, Source | None]] = []  # For `explain`.
        self.anchors: list[Any] = []  # Weak references to the arrays that are frozen.
        self.settings: list[Ref] = []  # PyTorch's modules: the ints in them seldom change.
        self.may_fall_back = self.keeps_arrays = False  # See `Call` and `Traced`.
        self.compares_identity = False
        self.unseen = unseen.Reach(habits)
        self.reaches_out = False  # Whether Python that the native code calls needs `exports.CALL`.
        self.baked: dict[int, Any] = {}  # The objects that SciPy has made while tracing.
        self.loans: list[loans.Loan] = []
        self.given: dict[int, int] = {}  # The arguments' containers, with each one's position.
        self.by_path: set[int] = set()  # The positions of those that must be the caller's own.
        self.functions: dict[int, Any] = {}  # The converted shadows, by the function's id.
        # The library calls on trial, each with how many functions it may bring. See `libraries`.
        self.trials: list[tuple[Any, int]] = []
        self._shadows: dict[int, tuple[Ref, Any]] = {}  # By the outside object's id.
        self._refs: dict[int, tuple[Ref, Any]] = {}  # By the shadow's.
        self._remotes: dict[int, proxies.Remote] = {}
        self._searches: dict[frozenset[int], Within] = {}
        self._libraries: dict[str, Search] = {}

    def has_done_something(self) -> bool:
        """Whether the code traced so far has an effect, or may fail."""
        works = any(node.effect > Effect.NONE for node in open_blocks()[0].nodes)
        return works or bool(self.written() or changes.pending(self))

    def written(self) -> list[Box]:
        """The caller's arrays that the code so far may have written to."""
        copies = {box for loan in self.loans for box in loan.shown}  # They have missed the write.
        return [
            box
            for box in self.arrays
            if box.value not in self.spelling
            or (box.flag("outdated") is not NO and box not in copies)
        ]

    def within(self, refs: Sequence[Ref]) -> Within:
        """What Python can come to from these objects."""
        if (key := frozenset(id(ref.value) for ref in refs)) not in self._searches:
            self._searches[key] = Within([ref.value for ref in refs], self._libraries)
        return self._searches[key]

    def give_up(self, why: str) -> NoReturn:
        """Start over, and leave to Python the innermost call that is on trial."""
        self.habits.unconverted[self.trials[-1][0]] = why
        raise Again

    def alias(self, ref: Ref, local: Any) -> None:
        """Let an object of the traced code's stand for the copy of it that a callee was given."""
        self._shadows[id(ref.value)] = ref, local

    def shadow_of(self, x: Any) -> Any:
        return self._shadows[id(x)][1]

    def function(self, ref: Ref) -> Any:
        """The converted shadow of a Python function, whoever wrote it."""
        if id(ref.value) not in self.functions:
            self.functions[id(ref.value)] = namespaces.shadow_function(self, ref)
        return self.functions[id(ref.value)]

    def ref_of(self, shadow: Any) -> Ref | None:
        return self._refs.get(id(shadow), (None,))[0]

    def original(self, ref: Ref) -> Ref:
        """The caller's own tensor, if the script is given NumPy's view of it."""
        if not isinstance(ref.value, foreign.TensorView):
            return ref
        return self.script.read("{}({})", ref.name, self.script.constant(foreign.original), ref)

    def are_one(self, a: Ref, b: Ref) -> bool:
        """`a is b`. One array that comes by two ways may have two shadows."""
        name, script = f"whether {a.name} is {b.name}", self.script
        return bool(script.fix(script.read("{} is {}", name, *map(self.original, (a, b)))))

    def knows(self, x: Any) -> bool:
        """Whether `x` is itself an outside object that traced code has reached."""
        return id(x) in self._shadows

    def has_read_array(self, owner: Ref) -> bool:
        """Whether traced code has been given an array that was reached through this object."""
        refs = (ref for ref, _ in self._shadows.values())
        return any(isinstance(ref.value, np.ndarray) and ref.is_under(owner) for ref in refs)

    def runs_once(self) -> bool:
        """Whether every call passes exactly once through the code that is being traced."""
        inner = open_blocks()[1:]
        return self.once.issuperset(inner) and len(state.context().regions) <= len(inner)

    def remember(self, ref: Ref, shadow: Any) -> Any:
        self._shadows.setdefault(id(ref.value), (ref, shadow))
        self._refs[id(shadow)] = ref, shadow
        return shadow

    def watch(self, place: Any) -> None:
        """Have loops and branches merge a place, those that are being traced too."""
        state.context().outside.append((place, state.contents(place)))

    def inside(self, x: Any) -> Any:
        """The shadow of an object that one of Treadle's own wrappers holds; any other as it is."""
        return self._shadows[id(x)][1] if id(x) in self._shadows else x

    def remote(self, x: Any) -> proxies.Remote:
        """A module, a class or a function's shadow, to read and write attributes of."""
        if id(x) not in self._remotes:
            kinds = [(types.ModuleType, proxies.Module), (type, proxies.Class)]
            kind = next((k for cls, k in kinds if isinstance(x, cls)), proxies.Function)
            ref = self.ref_of(x) or self.script.constant(x)
            self._remotes[id(x)] = kind(self, ref._replace(name=getattr(x, "__name__", ref.name)))
        return self._remotes[id(x)]

    def value(self, ref: Ref) -> Any:
        """The shadow of an object, with a container read whole."""
        return proxies.resolved(self.enter(ref))

    def enter(self, ref: Ref) -> Any:
        """The shadow of an object. That of a list or a dict is a proxy, until it is read whole."""
        x = ref.value
        if id(x) in self._shadows:
            first, shadow = self._shadows[id(x)]
            if first.code != ref.code and not (first.constant and ref.constant):
                self.script.test(f"{ref.code} is {first.code}", ref.name)
            return shadow
        if containers.is_taken_apart(x):
            unseen.expose(self, type(x))
            return containers.shadow_immutable(self, ref)
        if not isinstance(x, np.ndarray) and form_of(x) is not None:
            is_setting = type(x) is int and any(map(ref.is_under, self.settings))
            return self.number(ref, not (is_setting and self.habits.is_steady(ref.path, x)))
        # A time is live, as a number is, and a record is a view of its array.
        is_live = isinstance(x, np.datetime64 | np.timedelta64 | np.void) and not ref.constant
        if (isinstance(x, _IMMUTABLE) and not is_live) or tensors.is_setting(x) or _is_signature(x):
            return self._constant(ref)
        if foreign.wraps_tensors(x):
            return self.remember(ref, TORCH["wrapper"](self, ref))
        if foreign.is_tensor(x):
            return self.remember(ref, TORCH["given"](lift(self._array(ref)), ref))
        if not tensors.is_module(x) and foreign.is_array(x):
            return self.remember(ref, self._array(ref))
        if isinstance(x, Quantized):
            return self.remember(ref, self._quantized(ref))
        if tensors.is_from_torch(type(x)) and (found := TORCH["shadow"](self, ref)) is not None:
            return found
        if isinstance(x, type | types.ModuleType):
            if origins.is_users_class(type(x)):
                unseen.expose(self, x)
            if isinstance(x, type):
                self._ancestors(x)
            return self._as_it_is(ref)
        if type(x) in containers.KINDS:
            return containers.shadow(self, ref)
        if callable(x) and (found := self._callable(ref)) is not None:
            return found
        if purity.is_ours(x):
            return self._as_it_is(ref)
        self.script.guard(ref, "type({0}) is {1}", type(x))
        self.enter(self.script.constant(type(x), type(x).__name__))
        return self.remember(ref, proxies.Instance(self, ref).proxy)

    def _constant(self, ref: Ref) -> Any:
        """A value that cannot change. If it is of a class of the user's, its attributes can."""
        x = ref.value
        unseen.expose(self, x)
        if type(x).__dictoffset__ and origins.is_users_class(type(x)):
            self.enter(self.script.constant(type(x), type(x).__name__))
            if not isinstance(x, enum.Enum):  # A member is as old as its class.
                self.remember(ref, x)
        return self.script.fix(ref)

    def _ancestors(self, cls: type) -> None:
        """A class of the user's inherits from others, and any may be given a special method."""
        if not origins.is_users_class(cls) or tensors.is_from_torch(cls):
            return
        for other in filter(origins.is_users_class, (*cls.__bases__, type(cls))):
            self.enter(self.script.constant(other, other.__name__))
        names, lacked = vars(cls).keys(), proxies.SPECIAL.difference(vars(cls))
        names_code, lacked_code = (self.script.constant(x).code for x in (names, lacked))
        test = f"len({names_code}) == {len(names)} or {names_code}.isdisjoint({lacked_code})"
        self.script.test(test, f"a special method of {cls.__name__}")

    def _as_it_is(self, ref: Ref) -> Any:
        self.script.guard(ref, "{0} is {1}", ref.value)
        return self.remember(self.script.constant(ref.value, ref.name), ref.value)

    def number(self, ref: Ref, live: bool = True) -> Any:
        if self.declare is None or ref.constant or not live:
            return self.script.fix(ref)
        self.script.describe(ref, "type({0}) is {1}", type(ref.value))
        if type(ref.value) is int:
            self.script.describe(ref, fits_word(ref.value < 2**63))
        return self.declare(ref)

    def _array(self, owner: Ref) -> Any:
        script, x = self.script, owner.value
        script.describe(owner, "type({0}) is {1}", type(x))
        ref = owner
        # Each of these fails for an array that has been moved.
        if gpu_arrays.is_on_gpu(x):
            ref = script.read("{}({})", owner.name, script.constant(gpu_arrays.view), owner)
        elif self.declare and foreign.is_tensor(x) and self._is_weight(owner):
            viewer = script.constant(foreign.weight_viewer())
            ref = script.read("{}({}, log)", owner.name, viewer, owner)
        elif type(x) is not np.ndarray:
            ref = script.read("{}({})", owner.name, script.constant(foreign.as_numpy), owner)
        array, thawed = ref.value, owner.path in self.habits.thawed
        if type(array) is gpu_arrays.GpuArray:
            if self.declare is None and self.frozen is None:
                raise UnsupportedError(
                    located(f"{owner.name} is on a GPU, so cannot be a constant")
                )
            if self.declare and self.frozen and not thawed and self.gpu is None:
                self.array_input(ref)  # It is never read, but the call is to run where it is.
        if self.declare is None or (self.frozen is not None and not thawed):
            loans.link(self, None, array)
        if self.frozen is not None and not thawed:
            script.guard(owner, "{1}() is {0}", anchor := weakref.ref(x))
            self.anchors.append(anchor)
            return self.frozen.of(x, array)
        script.describe(ref, "{0}.dtype is {1} or {0}.dtype == {1}", array.dtype)
        if self.declare is None:
            script.guard(ref, "{0}.shape == {1}", array.shape)
            script.test(f"same_bits({ref.code}, {script.constant(array.tobytes()).code})", ref.name)
            return _read_only(array)
        made = self.array_input(ref)
        if foreign.is_tensor(x):
            self.tensors[made.box] = owner
            script.guard(owner, f"{{0}}.requires_grad is {x.requires_grad}")
            if x.requires_grad:  # Whatever Python made of its contents would have no gradient.
                del current().examples[made.value]
        self.arrays[made.box] = owner
        loans.link(self, made.box, array)
        return made

    def _is_weight(self, ref: Ref) -> bool:
        """Whether a tensor is likely to be in the same memory in the next call."""
        return type(ref.value).__name__ == "Parameter" or any(map(ref.is_under, self.settings))

    def _quantized(self, ref: Ref) -> Tracer:
        script, x = self.script, ref.value
        if self.frozen is not None or self.declare is None:  # It never changes, so needs no copy.
            script.guard(ref, "{1}() is {0}", anchor := weakref.ref(x))
            self.anchors.append(anchor)
            return lift(x)
        script.guard(ref, "type({0}) is {1}", Quantized)
        script.guard(ref, "{0}._format == {1}", x._format)
        # Sizes are remembered by path, and this path always has the same ones.
        blocks = script.read("{}._blocks", ref.name, ref)._replace(path=str(x._format))
        return dequantized(self.array_input(blocks), x._format)

    def array_input(self, ref: Ref) -> Tracer:
        assert self.declare is not None
        made = self.declare(ref)
        if (shape := sizes.static(made.dims)) is not None:
            self.script.describe(ref, "{0}.shape == {1}", shape)
        else:
            self.script.describe(ref, f"{{0}}.ndim == {made.ndim}")
        return made

    def detach(self, box: Box) -> None:
        """Keep an outside array's contents for the code so far, and take it again for the rest."""
        assert self.declare is not None
        ref, old = self.spelling[box.value], box.value
        self.spelling[old] = self.script.read("{}.copy()", ref.name, ref)
        if old in (examples := current().examples):
            examples[old] = self.spelling[old].value
        self.declare(ref, box)

    def _callable(self, ref: Ref) -> Any:
        """The shadow of a function or its like. None if it is to be a proxy."""
        script, x = self.script, ref.value
        if type(x) is types.FunctionType and origins.is_users_function(x):
            return self.function(ref)
        if type(x) is functools.partial:
            script.guard(ref, "type({0}) is {1}", functools.partial)
            inner, args, named = (
                self.value(script.read(f"{{}}.{part}", ref.name, ref))
                for part in ("func", "args", "keywords")
            )
            return self.remember(ref, functools.partial(inner, *args, **named))
        if type(x) is operator.itemgetter and not containers.is_plain(x.__reduce__()[1]):
            script.guard(ref, "type({0}) is {1}", type(x))
            keys = self.value(script.read("{}.__reduce__()[1]", ref.name, ref))
            return self.remember(ref, operator.itemgetter(*keys))
        if (owner := purity.owner_of(x)) is not None:
            return self._method(ref, owner)
        if isinstance(x, np.vectorize):
            made = copy.copy(self._as_it_is(ref))
            made.pyfunc, vars(made)["_ufunc"] = self.value(script.attribute(ref, "pyfunc")), {}
            self._shadows[id(x)] = ref, made
            return self.remember(ref, made)
        if issubclass(type(x), Inlined):
            return self._wrapper(ref)
        if type(x) is types.FunctionType and "__wrapped__" in vars(x) and purity.is_ours(x):
            self.enter(script.part(ref, "{}.__wrapped__"))  # As the `fun` of a transformation.
        if _has_traced_version(x):
            return self._as_it_is(ref)
        is_plain = isinstance(x, np.ufunc) or not hasattr(type(x).__call__, "__code__")
        if not (is_plain and purity.is_pure(x)):
            return None
        unseen.fix_held(self, x)
        return self._as_it_is(ref)

    def _method(self, ref: Ref, owner: Any) -> Any:
        script, x = self.script, ref.value
        script.guard(ref, "type({0}) is {1}", type(x))
        shadow = self.enter(script.part(ref, "{}.__self__", ref.name.rpartition(".")[0]))
        if type(x) is types.MethodType:
            inner = self.enter(script.part(ref, "{}.__func__"))
            if not isinstance(inner, proxies.Proxy) and not purity.is_numeric(x):
                return self.remember(ref, types.MethodType(inner, proxies.resolved(shadow)))
        script.guard(ref, "{0}.__name__ == {1}", x.__name__)
        if isinstance(shadow, proxies.Proxy) and type(owner) not in containers.KINDS:
            return None
        if shadow is owner and not purity.is_pure(x):
            return None
        return getattr(shadow, x.__name__)

    def _wrapper(self, ref: Ref) -> Any:
        """One of Treadle's own. It is used as it is, and finds its function through `inside`."""
        x = ref.value
        self.script.guard(ref, "type({0}) is {1}", type(x))
        for how in x.inlining_reads():
            self.enter(self.script.read(how, ref.name, ref))
        return self.remember(ref, x)

    def refresh(self) -> None:
        """Forget what has been read: a call may have changed it."""
        self._searches.clear()
        self._libraries.clear()
        for space in self.spaces:
            space.refresh()

    def guard_assumptions(self) -> None:
        """Check now what the trace has assumed so far, since a call must not be made in vain."""
        trace = current()
        for guard in trace.guards:
            size = sizes.show(guard.size, lambda symbol: f"int({self.spelling[symbol].code})")
            self.script.test(f"{size} {guard.relation} 0", "a size")
        for value, example in trace.pinned.items():
            self.script.guard(
                self.spelling[value], "same_bits({0}, {1})", np.asarray(example).tobytes()
            )

    def classes_by_identity(self) -> set[type]:
        """Those of the outside objects that are equal only to themselves."""
        met: set[Any] = {type(ref.value) for ref, _ in self._shadows.values()}
        return {cls for cls in met if cls.__eq__ is object.__eq__}

    def changed_types(self) -> set[type]:
        return {type(change.owner.value) for change in changes.pending(self)}

    def guard_distinct(self, written: list[Ref]) -> None:
        """Objects that were two must stay two, if one is written or they are told apart."""
        kinds = {type(ref.value) for ref in written} | self.changed_types()
        groups: dict[type, list[Ref]] = {}
        for ref, _ in self._shadows.values():
            if not isinstance(
                ref.value, type | types.ModuleType | types.FunctionType | types.MethodType
            ):
                groups.setdefault(type(ref.value), []).append(ref)
        for cls, refs in groups.items():
            if len(refs) > 1 and (cls in kinds or self.compares_identity):
                ids = ", ".join(f"id({ref.code})" for ref in refs)
                pairs = (f"{a.code} is not {b.code}" for a, b in itertools.combinations(refs, 2))
                test = " and ".join(pairs) if len(refs) < 8 else f"len({{{ids}}}) == {len(refs)}"
                self.script.test(test, "which objects are the same")


def unwatched_trace() -> Trace:
    """One whose graph is used at once, so that nothing outside needs a guard."""
    trace = Trace()
    trace.world = World(Script(None, (), Log()), Habits())
    return trace


@dataclass(eq=False, repr=False)
class LateCalls:
    """The calls of Python that the native code makes, which come after all of the script's."""

    any: bool = False
    movable: bool = False  # The script could have made one of them.
    effect: str | None = None  # The first that may change what is read afterwards, with its line.
    is_unknown: bool = False  # One of those is no `td.callback`, and may change anything.
    excuse: str = ""  # Why a library's function is among them, for the errors that follow.
    handed: list[Ref] = field(default_factory=list)
    changed: list[Ref] = field(default_factory=list)  # What was handed to the unknown ones.
    # For each of those: what it may write to, and a list that `rechecks` fills with arrays.
    watches: list[tuple[Callable[[Ref], bool], list[tuple[int, str]]]] = field(default_factory=list)
    items: dict[Any, Any] = field(default_factory=dict)  # What they store in a DataFrame.
    # The reads that followed it: the owner, how to read from it, and what that gave.
    since: int | None = None  # The serial after which a read of an array may follow one of those.
    kept: int | None = None  # The place of the call's `loans.Kept` among its leaves.
    lent: set[Box] = field(default_factory=set)  # The caller's arrays that they get as they are.
    copied: set[Box] = field(default_factory=set)  # The arrays that the native code has copies of.
    asked: set[Any] = field(default_factory=set)  # What `rechecks.note` has seen to.
    reads: dict[str, tuple[Ref, Callable[[Any], Any], Ref]] = field(default_factory=dict)


def _has_traced_version(x: Any) -> bool:
    """For a function that is written in C or in Fortran."""
    is_compiled = type(x) is types.BuiltinFunctionType or origins.is_unplaced(type(x))
    return is_compiled and type(x).__hash__ is not None and x in FUNCTIONS
