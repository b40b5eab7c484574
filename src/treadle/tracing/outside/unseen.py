"""Guards for code that runs as plain Python while tracing, and so reads its variables unseen.

Python itself calls an object's special methods, as in `abs(x)` or `sorted(xs)`. Whatever they may
have read is fixed: a change compiles again. That is all that they can reach from their variables,
through containers, the attributes that they name, and the user's other functions.

Most of that never runs. Once it has cost a compile, or if it holds a large array, later traces
watch which functions really run, which is slow, and fix only what those can reach.
"""

from __future__ import annotations

import collections
import dis
import functools
import gc
import itertools
import operator
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle.errors import Source, UnsupportedError, located
from treadle.tracing import foreign, tensors
from treadle.tracing.outside import changes, purity
from treadle.tracing.outside.namespaces import Globals, Veiled, names_by
from treadle.tracing.outside.script import identical
from treadle.tracing.source import origins, state
from treadle.tracing.source.compiling import has_source
from treadle.tracing.trace import Again

if TYPE_CHECKING:
    from treadle.tracing.outside.world import Habits, World

_LARGE_BYTES = 4096
_VALUES = (int, float, complex, str, bytes, tuple, np.generic)
_SEQUENCES = (list, set, frozenset, collections.deque, bytearray)
_ANY_NAME = {"vars", "__dict__", "asdict", "astuple"}
# These are written in C, and only the collector can tell what they hold.
_HOLDERS = (operator.methodcaller, type(functools.cmp_to_key(max)), np.ufunc)
_WRAPPING = {
    property: lambda x: [x.fget, x.fset],
    staticmethod: lambda x: [x.__func__],
    classmethod: lambda x: [x.__func__],
    functools.cached_property: lambda x: [x.func],
    functools.partial: lambda x: [x.func, x.args, x.keywords],
    types.MethodType: lambda x: [x.__func__, x.__self__],
    types.BuiltinMethodType: lambda x: [x.__self__],
}

_Place = tuple[Callable[..., Any], tuple[Any, ...], Any]  # A reader, its arguments and its result.


def expose(world: World, x: Any) -> None:
    """Guard what may be read by the special methods of a class of the user's, or of its object."""
    if id(x) not in world.unseen.roots and origins.is_users_class(_class_of(x)):
        fix_reads(world, [x])


def fix_held(world: World, x: Any) -> None:
    """Guard what `cmp_to_key(f)`, `np.frompyfunc(f, 1, 1)` or their like was made from."""
    is_numpys = type(x) is np.ufunc and not x.__name__.endswith("(vectorized)")
    if type(x) in _HOLDERS and not is_numpys:
        world.unseen.holds_data = True
        fix_reads(world, [x])


def fix_reads(world: World, roots: list[Any], whole: bool = False) -> None:
    """`expose`. With `whole`, the roots are classes, anybody's, and any method may run."""
    script, reach = world.script, world.unseen
    if new := {id(x): x for x in roots if id(x) not in reach.roots}:
        reach.roots |= new
        reach.whole.update(new if whole else ())
        reach.walk()
    if reach.is_large:
        _watch(world)
    if (reach.runs_code or reach.holds_data) and not reach.is_guarded:
        reach.is_guarded, name = True, f"something that {_class_of(roots[0]).__qualname__} reads"
        script.guard(script.read("{}.holds()", name, script.constant(reach)), "{0}")


def _watch(world: World) -> None:
    if not world.habits.watches_calls:
        world.habits.watches_calls = True
        raise Again


def _class_of(x: Any) -> type:
    return x if isinstance(x, type) else type(x)


@contextmanager
def watching(world: World) -> Iterator[None]:
    """Around a whole trace. Python has only one hook, which a profiler may have taken."""
    reach, ran = world.unseen, set[int]()
    if watches := world.habits.watches_calls and sys.getprofile() is None:
        sys.setprofile(lambda frame, *_: ran.add(id(frame.f_code)))
    try:
        yield
    finally:
        if watches:
            sys.setprofile(None)
    if watches:
        reach.ran = ran
        reach.walk()
    if reach.runs_code:
        _refuse_changes(world)


def _refuse_changes(world: World) -> None:
    """The trace has changed only its shadows, so unseen code would have read the old value."""
    changed = [(x.owner.value, x.key, x.name) for x in changes.pending(world)]
    changed += [
        (ref.value, None, ref.name) for ref in map(world.arrays.get, world.written()) if ref
    ]
    for owner, key, name in changed:
        if code := world.unseen.reader_of(owner, key):
            _watch(world)
            problem = f"the function changes {name}, which {code.co_qualname} may read"
            problem += " when Python calls it, as for an operator or a built-in function"
            source = Source(code.co_filename, code.co_firstlineno)
            raise UnsupportedError(located(f"{problem}. Call that method by its name.", source))


class Reach:
    """The places that unseen code can reach, with what each held when it was first found."""

    def __init__(self, habits: Habits) -> None:
        self.habits = habits
        self.roots: dict[int, Any] = {}
        self.whole: set[int] = set()  # Classes, and their methods, that count as the user's.
        self.ran: set[int] | None = None  # The code that has run, if that is known.
        self.is_large = self.is_guarded = self.holds_data = False
        self._names: set[str] = set()  # Of the attributes that any of the functions may read.
        self._takes_any = False  # Whether one may read attributes that it does not name.
        self._places: dict[Any, _Place] = {}
        self._readers: dict[Any, list[Any]] = {}  # Each with its arguments for every place.
        self._held: list[Any] = []
        self._exposed: set[int] = set()  # The roots' classes, and their bases.
        self._codes: list[types.CodeType] = []  # That of the functions which may run.

    def holds(self) -> bool:
        """Whether every place is as it was. This runs before each call, so its loops are in C."""
        now = [*itertools.chain(*itertools.starmap(itertools.starmap, self._readers.items()))]
        if _same(now, self._held):
            return True
        self.habits.watches_calls = True
        return False

    @property
    def runs_code(self) -> bool:
        return bool(self._codes)

    def reader_of(self, owner: Any, key: Any) -> types.CodeType | None:
        """The likeliest function to read an item or attribute, or with no key a whole object."""
        owners = id(owner), id(vars(owner) if isinstance(owner, types.ModuleType) else owner)
        for read, place, *rest in self._places:
            if place in owners and read is not vars and rest[:1] in ([], [key]):
                naming = (x for x in self._codes if key in x.co_names)
                return next(naming, self._codes[0])
        return None

    def walk(self) -> None:
        self._exposed = {id(cls) for x in self.roots.values() for cls in _class_of(x).__mro__}
        self._names, self._takes_any, self._before, known = set(), False, self._places, None
        while known != (known := (len(self._names), self._takes_any)):
            self._places, self._codes, seen, waiting = {}, [], {}, list(self.roots.values())
            while waiting:
                if id(x := waiting.pop()) not in seen:
                    seen[id(x)] = x
                    waiting += self._visit(x)
        kinds = collections.defaultdict(list)
        for read, arguments, held in self._places.values():
            kinds[read].append((arguments, held))
        self._readers = {read: [x for x, _ in places] for read, places in kinds.items()}
        self._held, self._before = [held for places in kinds.values() for _, held in places], {}

    def _place(self, read: Callable[..., Any], x: Any, *rest: Any, owner: Any = None) -> Any:
        """`owner` is the class whose attributes `x` shows, since it has a new `x` each time."""
        key, now = (read, id(x if owner is None else owner), *rest), read(x, *rest)
        self._places[key] = self._before.get(key) or (read, (x, *rest), now)
        return now

    def _visit(self, x: Any) -> Iterator[Any]:
        cls = type(x)
        if cls in _WRAPPING:
            yield from _WRAPPING[cls](x)
        elif cls in _HOLDERS:
            yield from gc.get_referents(x)
        elif issubclass(cls, np.ndarray) or (foreign.is_tensor(x) and not foreign.wraps_tensors(x)):
            self.is_large |= len(self._place(_contents, x)[-1]) > _LARGE_BYTES
        elif cls is types.FunctionType:
            yield from self._function(x)
        elif issubclass(cls, types.ModuleType):
            yield from self._attributes(x) if origins.is_users_module(x.__name__) else ()
        elif issubclass(cls, type):
            yield from (*x.__bases__, cls)
            is_open = id(x) in self.whole or origins.is_users_class(x)
            yield from self._attributes(x) if is_open else ()
        elif cls is x.__class__ and not purity.is_ours(cls):
            if issubclass(cls, dict | types.MappingProxyType):
                yield from self._place(_items, x)
            elif issubclass(cls, (tuple, *_SEQUENCES)):
                yield from x if issubclass(cls, tuple) else self._place(tuple, x)
            for name in self._names.intersection(state.slot_names(cls)):
                yield self._place(getattr, x, name, state.UNBOUND)
            yield from self._attributes(x) if cls.__dictoffset__ else ()
            yield cls

    def _function(self, function: Any) -> Iterator[Any]:
        yield from vars(function).values()  # `__wrapped__`, or the `registry` of `singledispatch`.
        code, space, cells = function.__code__, function.__globals__, function.__closure__ or ()
        is_users = origins.is_users_function(function)
        is_open = is_users or id(function) in self.whole
        if isinstance(space, Globals | Veiled) or not (is_open or origins.is_generated(function)):
            return
        if self.ran is not None and id(code) not in self.ran:
            return
        self._codes += [code] * is_open
        (logs, registries), names = _not_read(code), names_by(code, "LOAD_GLOBAL")
        self._names |= (names_by(code, "LOAD_ATTR", "LOAD_METHOD") | _strings_in(code)) - logs
        self._takes_any |= not _ANY_NAME.isdisjoint(names | self._names)
        self._takes_any |= is_users and "getattr" in names
        for name in space.keys() & (names - logs):
            x = self._place(dict.get, space, name)
            if type(x) is set and name in registries:
                self._place(tuple, x)
            else:
                yield x
        for name, cell in zip(code.co_freevars, cells):
            yield name in logs or self._place(state.contents, cell)
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            yield self._place(getattr, function, name)

    def _attributes(self, x: Any) -> Iterator[Any]:
        is_class, is_code = isinstance(x, type), isinstance(x, type | types.ModuleType)
        is_users = origins.is_users_class(type(x)) or type(x) is types.SimpleNamespace
        is_whole = tensors.is_module(x) or (self._takes_any and is_users and not is_code)
        space = vars(x) if is_code else self._place(vars, x)
        for name, member in list(space.items()):
            function: Any = (
                getattr(member, "__func__", member) if type(member) in _WRAPPING else member
            )
            function = function.fget if type(function) is property else function
            may_run = is_class and type(function) is types.FunctionType
            if may_run and id(x) in self.whole:
                self.whole.add(id(function))
            elif may_run and not _is_special(name):  # Only one with no source runs unconverted.
                may_run = id(x) in self._exposed
                may_run = may_run and not has_source(function.__code__, function.__globals__)
            if may_run or is_whole or name in self._names:
                yield self._place(type(space).get, space, name, owner=x)
        if is_users or (is_code and id(x) not in self.whole):  # It may be given one that it lacks.
            self._place(_lacks, space, frozenset(self._names.difference(space)), owner=x)


def _is_special(name: Any) -> bool:
    """With one underscore at each end, it is `enum` that calls it."""
    return str(name).startswith("_") and str(name).endswith("_")


def _same(now: Any, before: Any) -> bool:
    others = itertools.compress(zip(now, before), map(operator.is_not, now, before))
    return len(now) == len(before) and all(itertools.starmap(_is_alike, others))


def _is_alike(a: Any, b: Any) -> bool:
    if type(a) is not type(b) or not isinstance(a, _VALUES):
        return False
    return _same(a, b) if isinstance(a, tuple) else identical(a, b)


def _items(x: Any) -> tuple[Any, ...]:
    return (*x, *x.values())


def _lacks(space: Any, names: frozenset[str]) -> bool:
    return space.keys().isdisjoint(names)  # type: ignore[no-any-return]


def _contents(x: Any) -> tuple[Any, ...]:
    array = np.asarray(foreign.on_host(x) if foreign.is_tensor(x) else x)
    return getattr(x, "requires_grad", False), array.dtype.str, array.shape, array.tobytes()


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for x in code.co_consts:
        yield from _nested(x) if isinstance(x, types.CodeType) else ()


def _strings_in(code: types.CodeType) -> set[str]:
    """Any of these may be handed to `getattr`."""
    constants = (x for each in _nested(code) for x in each.co_consts)
    return {x for x in constants if type(x) is str and x.isidentifier()}


@functools.lru_cache(maxsize=4096)
def _not_read(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The names of logs, which are only appended to; and of registries, from which nothing is
    taken, since they are only added to and asked what they hold."""
    uses: dict[str, set[Any]] = collections.defaultdict(set)
    grows = not names_by(code, "LOAD_ATTR", "LOAD_METHOD").isdisjoint(("append", "add"))
    for each in _nested(code) if grows else ():
        for step, following in itertools.pairwise(dis.get_instructions(each)):
            if step.opname.startswith("LOAD_") and type(step.argval) is str:
                is_asked = following.opname == "CONTAINS_OP"
                uses[step.argval].add("add" if is_asked else str(following.argval))
    logs, registries = (frozenset(x for x in uses if uses[x] == {how}) for how in ("append", "add"))
    return logs, registries
