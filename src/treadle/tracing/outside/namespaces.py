"""The names in an outside object, read as they are needed; and functions, which have globals."""

from __future__ import annotations

import builtins
import dis
import enum
import functools
import inspect
import operator
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from treadle.graph import ops
from treadle.tracing.outside import proxies, purity, rechecks
from treadle.tracing.outside.script import Ref, caught
from treadle.tracing.source import choices, origins, state
from treadle.tracing.source.compiling import converted_code
from treadle.tracing.source.functions import with_code
from treadle.tracing.source.state import UNBOUND
from treadle.tracing.tracer import form_of

if TYPE_CHECKING:
    from treadle.tracing.outside.world import World

UNREAD = state.Marker("<unread>")  # What a name held that was assigned to before it was read.


class Namespace(dict[Any, Any]):
    """The items of an outside dict, as shadows. It holds those that have been read or assigned."""

    error: type[Exception] = KeyError
    has: Any = staticmethod(operator.contains)
    is_steady = False  # Its numbers hardly ever change, like those of a library's module or class.

    def __init__(self, world: World, owner: Ref) -> None:
        self.world, self.owner = world, owner
        self.before: dict[Any, Any] = {}  # What the names that may be assigned to hold outside.
        self._refs: dict[Any, Ref] = {}
        world.spaces.append(self)
        world.stores.append(self)

    def _read(self, key: Any) -> Ref:
        return self.world.script.item(self.owner, key)

    def _is_there(self, key: Any) -> bool:
        script = self.world.script
        name = f"{self.owner.name}[{key!r}]"
        return bool(script.fix(script.read("{} in {}", name, script.constant(key), self.owner)))

    def getter(self, key: Any) -> Any:
        return operator.itemgetter(key)

    def putter(self, key: Any) -> Callable[[Any, Any], None]:
        """What makes an assignment in the real object."""

        def put(owner: Any, value: Any) -> None:
            if value is UNBOUND:
                owner.pop(key, None)
            else:
                owner[key] = value

        return put

    def __missing__(self, key: Any) -> Any:
        if key in self.before:  # It has been deleted.
            raise self.error(key)
        world, ref = self.world, self._read(key)
        self._refs[key] = ref
        self[key] = shadow = _setting(world, ref) if self.is_steady else world.enter(ref)
        return shadow

    def load(self, key: Any) -> Any:
        try:
            value = self[key]
        except self.error:
            rechecks.note(self.world, self.owner, self.has, key)
            raise
        if isinstance(value, choices.Choice):
            failure = ops.Failure(self.error, str(key), verbatim=True)
            return choices.without(value, UNBOUND, failure)
        late = self.world.late
        ref = self._refs.get(key) if late.effect and key not in self.before else None
        if ref and caught(lambda: self.getter(key)(self.owner.value)) is ref.value:
            late.reads[ref.path] = self.owner, self.getter(key), ref
        elif ref:
            rechecks.refuse_derived(self.world, self.owner, ref)
        return value

    def holds(self, key: Any) -> Any:
        if key not in self.before:
            rechecks.note(self.world, self.owner, self.has, key)
            return self._is_there(key)
        if isinstance(value := self.get(key, UNBOUND), choices.Choice):
            return choices.apply(lambda option: option is not UNBOUND, value)
        return value is not UNBOUND

    def prepare(self, key: Any, overwrites: bool = False) -> None:
        """Get ready for an assignment. Unless it surely `overwrites`, the old value may stay."""
        if key not in self.before:
            if overwrites and key not in self:
                self[key] = UNREAD
            elif key in self or self._is_there(key):
                self[key] = self[key] if overwrites else proxies.resolved(self[key])
            self.before[key] = self.get(key, UNBOUND)
            self.world.watch(state.Entry(self, key, self.describe(key)))

    def store(self, key: Any, value: Any) -> None:
        self.prepare(key, self.world.runs_once())
        state.fill(state.Entry(self, key), value)

    def describe(self, key: Any) -> str:
        return f"{self.owner.name}[{key!r}]"

    def refresh(self) -> None:
        for key in self._refs.keys() - self.before.keys():
            self.pop(key, None)
        # An assignment may have been undone, or have put back what was there.
        for key, old in list(self.before.items()):
            if old is not UNREAD and self.get(key, UNBOUND) is old:
                self.reread(key)

    def reread(self, key: Any) -> None:
        """Take again a name whose assignment has been made, and may have been followed by more."""
        there = self._is_there(key)
        self.before[key] = self.world.value(self._read(key)) if there else UNBOUND
        state.fill(state.Entry(self, key), self.before[key])


class Attributes(Namespace):
    """The attributes of an outside object. If `raw`, its own `__getattr__` and kin are left out."""

    error, has = AttributeError, staticmethod(hasattr)

    def __init__(self, world: World, owner: Ref, raw: bool = False) -> None:
        super().__init__(world, owner)
        self.raw = raw
        is_librarys = isinstance(owner.value, type) and origins.is_library_class(owner.value)
        self.is_steady = is_librarys or isinstance(owner.value, enum.Enum)

    def _read(self, key: Any) -> Ref:
        script = self.world.script
        if not self.raw:
            return script.attribute(self.owner, key)
        how = "object.__getattribute__({}, {})"
        return script.read(how, self.describe(key), self.owner, script.constant(key))

    def _is_there(self, key: Any) -> bool:
        try:
            self._read(key)
        except AttributeError:
            return False
        return True

    def getter(self, key: Any) -> Any:
        return operator.attrgetter(key)

    def putter(self, key: Any) -> Callable[[Any, Any], None]:
        setter, deleter = (
            (object.__setattr__, object.__delattr__) if self.raw else (setattr, delattr)
        )

        def put(owner: Any, value: Any) -> None:
            if value is not UNBOUND:
                setter(owner, key, value)
            elif hasattr(owner, key):
                deleter(owner, key)

        return put

    def describe(self, key: Any) -> str:
        return f"{self.owner.name}.{key}"


class Globals(Namespace):
    """A module's variables. It is the globals of the shadows of that module's functions."""

    def __init__(self, world: World, owner: Ref) -> None:
        super().__init__(world, owner)
        file, name = owner.value.get("__file__"), owner.value.get("__name__")
        is_pytorchs = origins.package_of(name) == "torch"  # Its layers are converted too.
        self.is_steady = is_pytorchs or origins.is_library_code(str(file), name)
        own = ("__name__", "__package__", "__spec__")
        self.update({key: owner.value[key] for key in own if key in owner.value})
        self["__builtins__"] = vars(builtins) | {"__import__": self._import}

    def _import(self, name: str, _: Any = None, __: Any = None, *rest: Any) -> Any:
        return self.world.remote(__import__(name, self.owner.value, None, *rest)).proxy

    def _read(self, key: Any) -> Ref:
        script = self.world.script
        if key not in self.owner.value:  # A built-in, for as long as nothing hides it.
            script.test(f"{key!r} not in {self.owner.code}", key)
            if getattr(found := vars(builtins)[key], "__name__", None) == key:  # Nobody added it.
                if not purity.is_pure(found):  # Tests patch `open` and its kin.
                    script.require_item(vars(builtins), key, key)
                raise KeyError(key)
            return script.item(script.constant(vars(builtins)), key)
        return script.read("{}[{}]", key, self.owner, script.constant(key))

    def describe(self, key: Any) -> str:
        return str(key)


class Veiled(dict[str, Any]):
    """The globals of a function that has no source, which must meet proxies for all it uses."""

    def __init__(self, space: Globals) -> None:
        self.space = space
        self.update({key: space[key] for key in ("__name__", "__builtins__") if key in space})

    def __missing__(self, key: str) -> Any:
        try:
            return proxies.veiled(self.space.load(key))
        except KeyError:
            found = vars(builtins)[key]
        if found is isinstance:  # It must take a tracer for what that stands for.
            return proxies.callee_of(found)
        if not callable(found) or purity.is_pure(found):
            return found
        return self.space.world.enter(self.space.world.script.constant(found, key))


def globals_of(world: World, real: dict[str, Any]) -> Globals:
    found = (x for x in world.spaces if isinstance(x, Globals) and x.owner.value is real)
    made = next(found, None)
    return Globals(world, world.script.constant(real)) if made is None else made


def real_globals(function: types.FunctionType) -> dict[str, Any]:
    space = getattr(function.__globals__, "space", function.__globals__)
    real: dict[str, Any] = space.owner.value if isinstance(space, Globals) else space
    return real


class Variable:
    """A closure variable that a function assigns to."""

    def __init__(self, owner: Ref, cell: types.CellType) -> None:
        self.owner, self.cell, self.before = owner, cell, state.contents(cell)


@functools.lru_cache(maxsize=4096)
def names_by(code: types.CodeType, *operations: str) -> frozenset[str]:
    """The names that these operations use, in some code or any function inside it."""
    inner = (names_by(x, *operations) for x in code.co_consts if isinstance(x, types.CodeType))
    has_any = not set(code.co_code[::2]).isdisjoint(map(dis.opmap.get, operations))
    steps = dis.get_instructions(code) if has_any else ()  # Decoding them is slow.
    return frozenset(x.argval for x in steps if x.opname in operations).union(*inner)


def shadow_function(world: World, ref: Ref) -> Any:
    """The converted function, with shadows for its globals, its closure and its defaults."""
    script, function = world.script, ref.value
    code, space = function.__code__, globals_of(world, function.__globals__)
    if isinstance(registry := vars(function).get("registry"), types.MappingProxyType):
        now, before = (script.constant(x).code for x in (registry, dict(registry)))
        script.test(f"{now} == {before}", f"what is registered with {ref.name}")  # singledispatch
    if "<" in code.co_qualname and not ref.constant:  # It may be made anew for each call.
        same = "type({0}) is {1} and {0}.__code__ is {2} and {0}.__globals__ is {3}"
        script.guard(ref, same, types.FunctionType, code, function.__globals__)
    else:
        script.guard(ref, "{0} is {1}", function)
        ref = script.constant(function, ref.name)
        script.test(f"{ref.code}.__code__ is {script.constant(code).code}", ref.name)
    places = [
        script.part(ref, f"{{}}.__closure__[{k}]", name) for k, name in enumerate(code.co_freevars)
    ]
    unread = [place for place in places if not world.knows(place.value)]
    for place in unread:
        world.remember(place, types.CellType(UNBOUND))
    cells = {name: world.enter(place) for name, place in zip(code.co_freevars, places)}
    new = converted_code(code, function.__globals__)
    if new is None:
        return _without_source(world, ref, space, cells, unread)
    made = world.remember(ref, with_code(function, new, space, cells))
    _fill(world, ref, made, cells, unread)
    for name in names_by(code, "LOAD_NAME") & function.__globals__.keys():
        space[name] = proxies.resolved(space[name])  # A class's body does not ask `__missing__`.
    return made


def _fill(world: World, ref: Ref, made: Any, cells: dict[str, Any], unread: list[Ref]) -> None:
    script, function = world.script, ref.value
    for place in unread:
        try:
            held = script.read("{}.cell_contents", place.name, place)
        except ValueError:
            continue
        world.inside(place.value).cell_contents = world.enter(held)
    code, space = function.__code__, globals_of(world, function.__globals__)
    watched = [x.cell for x in world.stores if isinstance(x, Variable)]
    for name in sorted(names_by(code, "STORE_DEREF", "DELETE_DEREF") & cells.keys()):
        cell = cells[name]
        if not any(cell is other for other in watched):
            cell.cell_contents = proxies.resolved(cell.cell_contents)
            owner = world.ref_of(cell)
            assert owner is not None
            world.stores.append(Variable(owner, cell))
            world.watch(cell)
    for name in sorted(names_by(code, "STORE_GLOBAL", "DELETE_GLOBAL")):
        space.prepare(name)
    if function.__defaults__:
        if ref.constant:
            same = script.constant(function.__defaults__).code
            script.test(f"{ref.code}.__defaults__ is {same}", ref.name)
        made.__defaults__ = tuple(
            _default(world, ref, f"{{}}.__defaults__[{k}]")
            for k in range(len(function.__defaults__))
        )
    if function.__kwdefaults__:
        if origins.is_users_function(function):  # This dict can be changed in place.
            ref = ref._replace(constant=False)
        made.__kwdefaults__ = {
            name: _default(world, ref, f"{{}}.__kwdefaults__[{name!r}]")
            for name in function.__kwdefaults__
        }


def _default(world: World, function: Ref, how: str) -> Any:
    return _setting(world, world.script.part(function, how, f"a default of {function.name}"))


def _setting(world: World, ref: Ref) -> Any:
    """A shadow. A number is a constant until it is seen to change, as in `lambda x, k=k: ...`."""
    if form_of(ref.value) is not None and not getattr(ref.value, "ndim", 0):
        return world.number(ref, not world.habits.is_steady(ref.path, repr(ref.value)))
    return world.enter(ref)


def _without_source(
    world: World, ref: Ref, space: Globals, cells: dict[str, Any], unread: list[Ref]
) -> Any:
    """A function that runs as it is. It assigns to variables of its own, which are copied back."""
    code = ref.value.__code__
    stored = names_by(code, "STORE_GLOBAL")
    assigned = names_by(code, "STORE_DEREF") & cells.keys()
    world.compares_identity |= bool(names_by(code, "IS_OP"))

    def call(*args: Any, **kwargs: Any) -> Any:
        own = {name: types.CellType(proxies.veiled(x.cell_contents)) for name, x in cells.items()}
        own |= {name: cells[name] for name in assigned}
        running = with_code(made, code, veil := Veiled(space), own)
        try:
            return running(*map(proxies.veiled, args), **kwargs)
        finally:
            space.update({name: veil[name] for name in stored & veil.keys()})

    made = with_code(ref.value, code, space, cells)
    vars(call)["__signature__"] = inspect.signature(made)
    call.__name__, call.__qualname__ = made.__name__, made.__qualname__
    state.context().without_source.append(code)
    world.remember(ref, call)
    _fill(world, ref, made, cells, unread)
    return call
