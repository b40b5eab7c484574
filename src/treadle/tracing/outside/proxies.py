"""Proxies: the shadows of objects, modules and classes.

A proxy passes for its object with `isinstance` and `super`, and has the same special methods.
Everything that is done to it goes to its `Remote`.
"""

from __future__ import annotations

import copy
import functools
import inspect
import operator
import types
from collections.abc import Callable, Iterator, MutableMapping
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from treadle.errors import TraceError, UnsupportedError, located
from treadle.lazy import lazy
from treadle.tracing import foreign, tensors
from treadle.tracing.dispatch import DECLINED, traced_method
from treadle.tracing.operands import dtype_as_read
from treadle.tracing.outside import purity, rechecks
from treadle.tracing.source import origins
from treadle.tracing.source.state import UNBOUND, context, slot_names
from treadle.tracing.trace import current
from treadle.tracing.tracer import form_of

if TYPE_CHECKING:
    from treadle.tracing.outside.script import Ref
    from treadle.tracing.outside.world import World

_OF_ARRAYS = {f"__{side}{name}__" for name in purity.ARITHMETIC for side in ("", "r")}
_OF_ARRAYS |= {
    f"__{name}__"
    for name in ["lt", "le", "gt", "ge", "neg", "abs", "getitem", "setitem", "len", "iter"]
}
_OTHERS = ["delitem", "next", "reversed", "call", "enter", "exit", "instancecheck", "subclasscheck"]
SPECIAL = _OF_ARRAYS | {f"__{name}__" for name in _OTHERS} | purity.IN_PLACE
SPECIAL |= {name for name in purity.QUERIES if name.startswith("__")}
# Python insists on these types.
_RESULTS: dict[str, Callable[[Any], Any]] = {
    **{f"__{cls.__name__}__": cls for cls in (bool, int, float, complex, str)},
    **{"__hash__": int, "__index__": int, "__repr__": str, "__format__": str},
}
_NOTES = ("__annotations__", "__dataclass_fields__", "__slots__")
_OWN = ("__traced__", "__copy__", "__deepcopy__")


class Proxy:
    __slots__ = ("__remote__", "__weakref__")

    def __getattribute__(self, name: str) -> Any:
        if name in _OWN and name in vars(type(self)):
            return object.__getattribute__(self, name)
        if name == "__class__":
            return remote(self).cls
        if name == "__annotations__":  # `functools.wraps` needs a real dict.
            return dict(real(self).__annotations__)
        return veiled(remote(self).get(name))

    def __setattr__(self, name: str, value: Any) -> None:
        remote(self).set(name, value)

    def __delattr__(self, name: str) -> None:
        remote(self).set(name, UNBOUND)

    if TYPE_CHECKING:

        def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
        def __getitem__(self, key: Any) -> Any: ...
        def __iter__(self) -> Iterator[Any]: ...


def remote(proxy: Any) -> Remote:
    found: Remote = object.__getattribute__(proxy, "__remote__")
    if found.world is not current().world:
        raise TraceError(located(f"{found.ref.name} was kept from an earlier trace"))
    return found


def resolved(x: Any) -> Any:
    """A value as converted code holds it: a container whole, and a module or a class itself."""
    return remote(x).resolved() if isinstance(x, Proxy) else x


def veiled(x: Any) -> Any:
    """A value as code that is not converted must hold it, if what it reads is to be seen."""
    if issubclass(type(x), types.ModuleType):
        return current().world.remote(x).proxy
    if issubclass(type(x), type) and not issubclass(x, BaseException) and not purity.is_pure(x):
        return current().world.remote(x).proxy if current().world.knows(x) else x
    return x


def real(x: Any) -> Any:
    """The object that a proxy stands for, to learn what kind of thing it is."""
    return remote(x).ref.value if isinstance(x, Proxy) else x


def iterated(x: Any) -> Any:
    """`x`, to loop over: a library's container is a list of its items."""
    x = resolved(x)
    walk = None if issubclass(type(x), np.ndarray) else traced_method(real(x), "__iter__")
    if walk is not None and (items := walk(x)) is not DECLINED:
        return items
    if not isinstance(x, Proxy):
        return x
    cls = x.__class__
    listed = hasattr(cls, "__len__") and not hasattr(cls, "__next__")
    if listed and (walk := member_of(cls, "__iter__")) is not None and not _is_users(walk):
        return _python_calls().call(
            list, (x,), {}, query=not origins.is_users_class(cls) and hasattr(cls, "__contains__")
        )
    return x


def holds_proxy(x: Any) -> bool:
    if type(x) in (list, tuple, dict):
        return any(map(holds_proxy, x.values() if type(x) is dict else x))
    return isinstance(x, Proxy)


@functools.lru_cache(maxsize=1024)
def _proxy_type(cls: type, is_array_like: bool, members_so_far: int) -> type:
    def special(name: str) -> Callable[..., Any]:
        finish = _RESULTS.get(name, veiled)
        return lambda self, /, *args, **kwargs: finish(remote(self).special(name, *args, **kwargs))

    names = {name for name in SPECIAL if member_of(cls, name) is not None}
    members: dict[str, Any] = {"__slots__": (), "__module__": __name__, "__hash__": None}
    members["__new__"] = lambda _, *args, **kwargs: callee_of(cls)(*args, **kwargs)
    if is_array_like:
        names |= _OF_ARRAYS
        members["__traced__"] = lambda self: remote(self).special("__traced__")
    members |= {name: special(name) for name in (*names, "__copy__", "__deepcopy__")}
    if hasattr(cls, "__dataclass_fields__"):
        members["__dataclass_fields__"] = cls.__dataclass_fields__
    if getattr(cls, "__array_ufunc__", True) is None:
        members["__array_ufunc__"] = None
    return type(cls.__name__, (Proxy,), members)


def member_of(cls: type, name: str, after: type | None = None) -> Any:
    """What a class has under a name, before any descriptor acts. None if it has nothing."""
    for base in cls.__mro__[0 if after is None else cls.__mro__.index(after) + 1 :]:
        if name in (members := vars(base)):
            return members[name]
    return None


def is_pythons(name: str, member: Any) -> bool:
    """Whether an attribute of a class is one of Python's notes on it, such as `__mro__`."""
    is_data = form_of(member) is not None or (type(member) in (list, dict) and name not in _NOTES)
    return name.startswith("__") and not inspect.isroutine(member) and not is_data


def _is_users(member: Any) -> bool:
    return type(member) is types.FunctionType and origins.is_users_function(member)


def _is_called(member: Any, x: Any) -> bool:
    """Whether to trace a property's function or its like, and not leave it to the script.

    The script would run a library's too soon to see what the traced code has changed.
    """
    if type(member) is not types.FunctionType or not origins.is_library_function(member):
        return _is_users(member)
    from treadle.tracing.outside.plans import is_stale  # A plan looks into proxies.

    return not isinstance(x, Proxy) or is_stale(x)


def _is_librarys(getter: Any) -> bool:
    """Whether a property is Python of a library's that may give something new each time."""
    if type(getter) is not types.FunctionType or not origins.is_library_function(getter):
        return False
    package = origins.package_of(purity.module_of(getter))
    return package not in origins.FRAMEWORKS and not purity.is_numeric(getter)


def callee_of(function: Any, discarded: bool = False) -> Callable[..., Any]:
    from treadle.tracing.source.calls import callee  # A call may meet a proxy, and a proxy calls.

    return callee(function, discarded)


def _python_calls() -> Any:
    from treadle.tracing.outside import python_calls  # As above.

    return python_calls


def through_descriptor(x: Any, member: Any) -> Any:
    """What a property or another descriptor in Python gives for `x`. UNBOUND if it is none."""
    if isinstance(member, property) and _is_librarys(member.fget):
        with context().in_library():
            return callee_of(member.fget)(x)
    if isinstance(member, property) and _is_called(member.fget, x):
        return callee_of(member.fget)(x)
    if isinstance(member, functools.cached_property) and _is_called(member.func, x):
        found = callee_of(member.func)(x)
        callee_of(object.__setattr__)(x, member.attrname, found)
        return found
    world = current().world
    if type(member) is functools.partialmethod and _is_users(member.func):
        ref = world.script.constant(member)
        args, named = (world.value(world.script.attribute(ref, n)) for n in ("args", "keywords"))
        return functools.partial(member.func, x, *args, **named)
    if _is_called(getter := member_of(type(member), "__get__"), x):
        return callee_of(getter)(world.enter(world.script.constant(member)), x, x.__class__)
    return UNBOUND


def _is_setter(member: Any) -> bool:
    """Whether it is Python that may set other attributes too, which are then read."""
    is_library = type(member) is types.FunctionType and origins.is_library_function(member)
    return is_library or _is_users(member)


def assign(x: Any, name: str, value: Any, plainly: Callable[[str, Any], None], raw: bool) -> None:
    """`x.name = value`, through the class's own `__setattr__` (unless `raw`) or descriptor."""
    cls = x.__class__
    member, deletes = member_of(cls, name), value is UNBOUND
    given = () if deletes else (value,)
    own = member_of(cls, "__delattr__" if deletes else "__setattr__")
    setter = getattr(member, "fdel" if deletes else "fset", None)
    if not raw and _is_setter(own):
        callee_of(own, True)(x, name, *given)
    elif isinstance(member, property) and _is_setter(setter):
        callee_of(setter, True)(x, *given)
    elif _is_setter(setter := member_of(type(member), "__delete__" if deletes else "__set__")):
        world = current().world
        callee_of(setter, True)(world.enter(world.script.constant(member)), x, *given)
    else:
        plainly(name, value)


class Remote:
    """An outside object, and what has been read from it."""

    def __init__(self, world: World, ref: Ref) -> None:
        self.world, self.ref = world, ref
        self.cls: Any = type(ref.value)
        members = sum(map(len, map(vars, self.cls.__mro__)))  # It may be given a special method.
        self.proxy: Any = object.__new__(
            _proxy_type(cast(Any, self.cls), foreign.is_array_like(ref.value), members)
        )
        object.__setattr__(self.proxy, "__remote__", self)

    def resolved(self) -> Any:
        return self.proxy

    def get(self, name: str, raw: bool = False) -> Any:
        raise NotImplementedError

    def set(self, name: str, value: Any, raw: bool = False) -> None:
        raise AttributeError(f"{self.cls.__name__!r} object has no attribute {name!r}")

    def special(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call one of the object's special methods."""
        whole = self.resolved()
        return getattr(type(whole), name)(whole, *map(resolved, args), **kwargs)

    def handles(self, name: str, key: Any = None) -> bool:
        """Whether `special` can do this as it is. If not, it is done to what `resolved` gives."""
        return self.resolved() is self.proxy


class Module(Remote):
    def resolved(self) -> Any:
        return self.ref.value

    @lazy
    def space(self) -> Any:
        from treadle.tracing.outside.namespaces import globals_of  # That module makes proxies.

        return globals_of(self.world, vars(self.ref.value))

    def get(self, name: str, raw: bool = False) -> Any:
        module = self.ref.value
        is_assigned = "space" in vars(self) and name in self.space.before
        if purity.is_trusted(module) and not is_assigned:
            found = getattr(module, name)
            if name in vars(module):  # Somebody may patch it.
                self.world.script.require_item(vars(module), name, f"{self.ref.name}.{name}")
            if not isinstance(found, type) and (not callable(found) or purity.is_pure(found)):
                return found
            return self.world.enter(self.world.script.constant(found, f"{self.ref.name}.{name}"))
        if name in vars(module) or name in self.space:
            return self.space.load(name)
        return self.world.enter(self.world.script.attribute(self.ref, name))

    def set(self, name: str, value: Any, raw: bool = False) -> None:
        self.space.store(name, value)


class Class(Remote):
    def __init__(self, world: World, ref: Ref) -> None:
        from treadle.tracing.outside.namespaces import Attributes  # That module makes proxies.

        super().__init__(world, ref)
        self.space = Attributes(world, ref)

    def resolved(self) -> Any:
        return self.ref.value

    def assigned(self, name: str) -> Any:
        """The namespace of the base in which the traced code has assigned this name, if any."""
        for base in self.ref.value.__mro__:
            if self.world.knows(base) and name in (space := self.world.remote(base).space).before:  # type: ignore[attr-defined]
                return space
            if name in vars(base):
                break
        return None

    def get(self, name: str, raw: bool = False) -> Any:
        if name == "__dict__" and not tensors.is_from_torch(self.ref.value):
            return self.world.enter(self.world.script.attribute(self.ref, name))
        if is_pythons(name, getattr(self.ref.value, name, None)):
            return getattr(self.ref.value, name)
        space = self.assigned(name)
        return (self.space if space is None else space).load(name)

    def set(self, name: str, value: Any, raw: bool = False) -> None:
        self.space.store(name, value)

    def special(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if name == "__call__":
            return callee_of(self.ref.value)(*args, **kwargs)
        return super().special(name, *args, **kwargs)


class Function(Class):
    """A function or a constant, for the attributes that a user gives it."""

    def get(self, name: str, raw: bool = False) -> Any:
        return self.space.load(name)


class Instance(Remote):
    def __init__(self, world: World, ref: Ref) -> None:
        from treadle.tracing.outside.namespaces import Attributes  # That module makes proxies.

        super().__init__(world, ref)
        hooks = ("__getattribute__", "__getattr__", "__setattr__")
        raw = any(_is_users(member_of(self.cls, name)) for name in hooks)
        self.space = Attributes(world, ref, raw)

    def get(self, name: str, raw: bool = False) -> Any:
        try:
            if not raw and _is_users(own := member_of(self.cls, "__getattribute__")):
                return callee_of(own)(self.proxy, name)
            return self._stored(name, raw)
        except AttributeError as error:
            missing = member_of(self.cls, "__getattr__")
            if raw or isinstance(error, UnsupportedError):
                raise
            if _is_called(missing, self.proxy):
                return callee_of(missing)(self.proxy, name)
            if missing is not None and self.space.raw:
                return self.world.enter(self.world.script.attribute(self.ref, name))
            is_array = foreign.is_array_like(self.ref.value)
            if is_array and not foreign.computes_differently(self.cls) and not name.startswith("_"):
                return getattr(self.special("__traced__"), name)
            raise

    def _stored(self, name: str, raw: bool) -> Any:
        world, member = self.world, member_of(self.cls, name)
        if name == "__dict__":
            return _Variables(self)
        if name in ("__dataclass_fields__", "__dataclass_params__", "__match_args__"):
            return getattr(self.cls, name)
        shadowed = name in self.space.before or name in getattr(self.ref.value, "__dict__", ())
        if hasattr(type(member), "__set__") or not shadowed:
            if (found := through_descriptor(self.proxy, member)) is not UNBOUND:
                lookup = f"{world.script.constant(self.cls).code}.{name}"
                if isinstance(member, property):
                    world.script.test(f"{lookup} is {world.script.constant(member).code}", name)
                elif not hasattr(type(member), "__set__"):  # As an unread `cached_property`.
                    world.script.guard(self.ref, "{1} not in getattr({0}, '__dict__', ())", name)
                return found
            if (space := world.remote(self.cls).assigned(name)) is not None:  # type: ignore[attr-defined]
                world.script.guard(self.ref, "{1} not in getattr({0}, '__dict__', ())", name)
                return space.load(name)
        is_found = member is not None or name in self.space.before or self.space.raw
        missing = None if is_found else member_of(self.cls, "__getattr__")
        if missing is not None and (raw or _is_called(missing, self.proxy)):
            # The script would ask `__getattr__`, before the function's changes are made.
            how = "object.__getattribute__({}, {})"  # This raises, if it would.
            world.script.read(how, name, self.ref, world.script.constant(name))
        if member is None or not inspect.isroutine(member):
            _python_calls().before_reading(world, self.ref)
        return self.space.load(name)

    def set(self, name: str, value: Any, raw: bool = False) -> None:
        self.space.raw |= raw
        assign(self.proxy, name, value, self.space.store, raw)

    def fields(self) -> list[str]:
        """The names of the object's own attributes."""
        script, real = self.world.script, self.ref.value
        names = [name for name in slot_names(self.cls) if not name.startswith("__")]
        if hasattr(real, "__dict__"):
            rechecks.note(self.world, self.ref, rechecks.attribute_names)
            names += script.fix(script.read("tuple(vars({}))", self.ref.name, self.ref))
        return [
            name for name in dict.fromkeys([*names, *self.space.before]) if self.space.holds(name)
        ]

    def has_field(self, name: str) -> bool:
        """`name in fields()`, without reading the others."""
        script, label = self.world.script, f"{self.ref.name}.{name}"
        if name in self.space.before or slot_names(self.cls):
            return name in self.fields()
        how = "{} in getattr({}, '__dict__', ())"
        is_there = script.fix(script.read(how, label, script.constant(name), self.ref))
        return bool(is_there and self.space.holds(name))

    def special(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        world, member = self.world, member_of(self.cls, name)
        if _is_users(member):
            own = world.remote(self.cls).get(name)
            return callee_of(own)(self.proxy, *args, **kwargs)
        if name == "__traced__":
            return self._as_array()
        if name in ("__copy__", "__deepcopy__"):
            return self._copied(name, *args)
        if member is None:  # It has only `__array__`, or a buffer, and acts as that array.
            return getattr(self._as_array(), name)(*args)
        if name in ("__eq__", "__ne__", "__hash__") and member is member_of(object, name):
            if name == "__ne__":
                return operator.not_(self.proxy == args[0])
            world.compares_identity = True
            return member(self.proxy, *args)
        return _python_calls().special(self, name, args, kwargs)

    def _as_array(self) -> Any:
        if foreign.computes_differently(self.cls):
            problem = f"{self.ref.name} is a {self.cls.__name__}, which computes differently"
            advice = "Use plain arrays with traced values: np.asarray of it, or its data and mask."
            raise UnsupportedError(located(f"{problem} from an ndarray. {advice}"))
        ref = self.world.script.read("np.asarray({})", self.ref.name, self.ref)
        dtype_as_read(ref.value)
        return self.world.enter(ref)

    def _copied(self, name: str, memo: Any = None) -> Any:
        if not origins.is_open_class(self.cls) or self.cls.__new__ is not object.__new__:
            copier = copy.copy if name == "__copy__" else copy.deepcopy
            return _python_calls().call(copier, (self.proxy,), {}, query=False)
        made: Any = object.__new__(self.cls)
        (memo or {})[id(self.proxy)] = made
        for field in self.fields():
            value = resolved(self.space.load(field))
            object.__setattr__(made, field, value if memo is None else copy.deepcopy(value, memo))
        return made


class _Variables(MutableMapping[str, Any]):
    """The `__dict__` of a proxy."""

    def __init__(self, owner: Instance) -> None:
        self._owner = owner

    def __getitem__(self, name: str) -> Any:
        if not self._owner.has_field(name):
            raise KeyError(name)
        return resolved(self._owner.space.load(name))

    def __setitem__(self, name: str, value: Any) -> None:
        self._owner.space.raw = True
        self._owner.space.store(name, value)

    def __delitem__(self, name: str) -> None:
        self[name] = UNBOUND

    def __iter__(self) -> Iterator[str]:
        return iter(self._owner.fields())

    def __len__(self) -> int:
        return len(self._owner.fields())

    def copy(self) -> dict[str, Any]:
        return dict(self)
