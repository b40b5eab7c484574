"""Guards for code that runs as plain Python while tracing, and so reads its variables unseen.

Whatever it may have read is fixed: a change compiles again. That is all that it can reach from its
variables, through containers, the attributes that it names, and the user's other functions.
"""

from __future__ import annotations

import collections
import dis
import functools
import itertools
import operator
import types
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle.tracing import foreign, tensors
from treadle.tracing.outside.namespaces import Globals, Veiled, names_by
from treadle.tracing.outside.script import identical
from treadle.tracing.source import origins, state
from treadle.tracing.source.compiling import has_source

if TYPE_CHECKING:
    from treadle.tracing.outside.world import World

_SEEN_CALLS = ("__init__", "__call__", "__getitem__", "__setitem__", "__contains__")
_VALUES = (int, float, complex, str, bytes, tuple, np.generic)
_SEQUENCES = (list, tuple, set, frozenset, collections.deque, bytearray)
_ANY_NAME = {"vars", "__dict__", "asdict", "astuple"}
_WRAPPING = {
    property: lambda x: [x.fget],
    staticmethod: lambda x: [x.__func__],
    classmethod: lambda x: [x.__func__],
    functools.cached_property: lambda x: [x.func],
    functools.partial: lambda x: [x.func, x.args, x.keywords],
    types.MethodType: lambda x: [x.__func__, x.__self__],
    types.BuiltinMethodType: lambda x: [x.__self__],
}

Reader = Callable[[], list[Any]]


def fix_hidden_reads(world: World, cls: type) -> None:
    """Guard the values of the variables that a class's methods read when Python calls them unseen:
    its special methods, and all of them if it has no source."""
    waiting = [
        member
        for base in cls.__mro__
        if origins.is_users_class(base)
        for name, member in vars(base).items()
        if type(member) is types.FunctionType
        and not isinstance(member.__globals__, Globals | Veiled)
        and name not in _SEEN_CALLS
        and (name.startswith("__") or not has_source(member.__code__, member.__globals__))
    ]
    fix_reads(world, waiting)


def fix_reads(world: World, functions: list[Any], owners: Sequence[type] = ()) -> None:
    """Guard what some functions may read. The `owners` are classes that they may read too."""
    if not functions:
        return
    key, script = (*functions, *owners), world.script
    if key not in world.fixed_reads or not world.fixed_reads[key]():
        world.fixed_reads[key] = _Reach(functions, owners).test()
    name = f"something that {(owners or functions)[0].__qualname__} reads"
    script.guard(script.read("{}()", name, script.constant(world.fixed_reads[key])), "{0}")


class _Reach:
    """The places that some functions can reach. Each has a reader of what is directly in it."""

    def __init__(self, functions: Sequence[Any], owners: Sequence[type]) -> None:
        self.own = {id(x) for x in (*functions, *owners)}
        self.names: set[str] = set()  # Of the attributes that any of the functions may read.
        self.takes_any = False  # Whether one may read attributes that it does not name.
        known = None
        while known != (known := (len(self.names), self.takes_any)):
            self.places: list[tuple[Reader, list[Any]]] = []
            seen, waiting = {}, [*functions, *owners]
            while waiting:
                if id(x := waiting.pop()) not in seen:
                    seen[id(x)] = x
                    waiting += self._visit(x)

    def test(self) -> Callable[[], bool]:
        """Whether every place still holds what it does now."""
        places = self.places
        return lambda: all(_same(read(), held) for read, held in places)

    def _place(self, read: Reader) -> list[Any]:
        self.places.append((read, held := read()))
        return held

    def _visit(self, x: Any) -> Iterator[Any]:
        cls = type(x)
        if cls in _WRAPPING:
            yield from _WRAPPING[cls](x)
        elif issubclass(cls, np.ndarray) or (foreign.is_tensor(x) and not foreign.wraps_tensors(x)):
            self._place(lambda: _contents(x))
        elif cls is types.FunctionType:
            yield from self._function(x)
        elif issubclass(cls, types.ModuleType):
            yield from self._attributes(x) if origins.is_users_module(x.__name__) else ()
        elif issubclass(cls, type):
            yield from x.__bases__
            yield from self._attributes(x) if id(x) in self.own or origins.is_users_class(x) else ()
        elif cls is x.__class__:
            if issubclass(cls, dict | types.MappingProxyType):
                yield from self._place(lambda: [*x, *x.values()])
            elif issubclass(cls, _SEQUENCES):
                yield from x if issubclass(cls, tuple) else self._place(lambda: list(x))
            if slots := [name for name in state.slot_names(cls) if name in self.names]:
                yield from self._place(lambda: [getattr(x, name, state.UNBOUND) for name in slots])
            yield from self._attributes(x) if cls.__dictoffset__ else ()
            yield cls

    def _function(self, function: Any) -> Iterator[Any]:
        yield from vars(function).values()  # `__wrapped__`, or the `registry` of `singledispatch`.
        if id(function) not in self.own and not origins.is_users_function(function):
            return
        code, space, cells = function.__code__, function.__globals__, function.__closure__ or ()
        logs, names = _only_appended_to(code), names_by(code, "LOAD_GLOBAL")
        self.names |= (names_by(code, "LOAD_ATTR", "LOAD_METHOD") | _strings_in(code)) - logs
        self.takes_any |= not _ANY_NAME.isdisjoint(names | self.names)
        if origins.is_users_function(function):
            self.takes_any |= "getattr" in names
        used = sorted(name for name in names - logs if name in space)
        cells = [cell for name, cell in zip(code.co_freevars, cells) if name not in logs]
        parts = operator.attrgetter("__code__", "__defaults__", "__kwdefaults__")
        yield from self._place(
            lambda: [*map(space.get, used), *map(state.contents, cells), *parts(function)]
        )

    def _attributes(self, x: Any) -> list[Any]:
        is_code = isinstance(x, type | types.ModuleType)
        is_users = origins.is_users_class(type(x)) or type(x) is types.SimpleNamespace
        is_whole = tensors.is_module(x) or (self.takes_any and is_users and not is_code)

        def is_read(name: Any, member: Any) -> bool:
            is_special = str(name).startswith("__") and type(member) is types.FunctionType
            return name in self.names or is_whole or (is_special and isinstance(x, type))

        names = [name for name, member in vars(x).items() if is_read(name, member)]
        if is_users or (is_code and id(x) not in self.own):  # It may be given one that it lacks.
            names += sorted(self.names.difference(names))
        return self._place(lambda: list(map(vars(x).get, names))) if names else []


def _same(now: list[Any], before: list[Any]) -> bool:
    if len(now) != len(before):
        return False
    return all(map(operator.is_, now, before)) or all(map(_is_alike, now, before))


def _is_alike(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b) or not isinstance(a, _VALUES):
        return a is b
    return _same(list(a), list(b)) if isinstance(a, tuple) else identical(a, b)


def _contents(x: Any) -> list[Any]:
    array = np.asarray(foreign.on_host(x) if foreign.is_tensor(x) else x)
    return [getattr(x, "requires_grad", False), array.dtype.str, array.shape, array.tobytes()]


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for x in code.co_consts:
        yield from _codes(x) if isinstance(x, types.CodeType) else ()


def _strings_in(code: types.CodeType) -> set[str]:
    """Any of these may be handed to `getattr`."""
    constants = (x for each in _codes(code) for x in each.co_consts)
    return {x for x in constants if type(x) is str and x.isidentifier()}


@functools.lru_cache(maxsize=4096)
def _only_appended_to(code: types.CodeType) -> frozenset[str]:
    """The names of logs, which grow in every call and are never read."""
    appended, read = set[str](), set[str]()
    for each in _codes(code) if "append" in names_by(code, "LOAD_ATTR", "LOAD_METHOD") else ():
        for step, following in itertools.pairwise(dis.get_instructions(each)):
            if step.opname.startswith("LOAD_") and type(step.argval) is str:
                (appended if following.argval == "append" else read).add(step.argval)
    return frozenset(appended - read)
