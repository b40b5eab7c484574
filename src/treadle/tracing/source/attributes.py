"""Attributes in converted code, and the `with` statement."""

from __future__ import annotations

import contextlib
import enum
import functools
import sys
import types
from typing import Any

import numpy as np

from treadle.errors import BLOCK, TraceError, located
from treadle.graph.build import open_blocks
from treadle.tracing import foreign, tensors
from treadle.tracing.dispatch import Inlined
from treadle.tracing.outside import containers, proxies, purity, python_calls, unseen
from treadle.tracing.outside.namespaces import Globals
from treadle.tracing.outside.proxies import Proxy, member_of, through_descriptor
from treadle.tracing.source import (
    branches,
    builtin,
    calls,
    catching,
    choices,
    libraries,
    origins,
    state,
)
from treadle.tracing.source.access import writable
from treadle.tracing.source.jumps import RUNTIME
from treadle.tracing.source.state import UNBOUND
from treadle.tracing.source.syntax import PREFIX
from treadle.tracing.tensors import TracedTensor
from treadle.tracing.trace import current
from treadle.tracing.tracer import Tracer

_DEFINING = ("__class__", "__code__", "__defaults__", "__kwdefaults__")
_WITH_ATTRIBUTES = (types.FunctionType, functools.partial, Inlined, str, bytes, int, float)


def _remote(x: Any, name: str) -> proxies.Remote | None:
    """The outside object that holds this attribute of `x`, if one does."""
    world = current().world
    if isinstance(x, Proxy):
        return proxies.remote(x)
    if isinstance(x, types.ModuleType):
        return world.remote(x)
    if isinstance(x, type):
        return world.remote(x) if world.knows(x) and not purity.is_pure(x) else None
    if isinstance(x, enum.Enum):
        is_held = name == "value" and not containers.is_plain(x._value_)
        is_enums = name[:1] == name[-1:] == "_" or member_of(type(x), name) is not None
        return world.remote(x) if (is_held or not is_enums) and world.knows(type(x)) else None
    if issubclass(type(x), _WITH_ATTRIBUTES) and world.ref_of(x) is not None:
        return world.remote(x) if name == "__dict__" or not hasattr(type(x), name) else None
    return None


def _inherited(cls: type, name: str, after: type | None = None) -> Any:
    """An attribute's shadow, if it is data in an outside class. Else guard what is there."""
    world = current().world
    for base in cls.__mro__[0 if after is None else cls.__mro__.index(after) + 1 :]:
        member = vars(base).get(name)
        if world.knows(base) and origins.is_users_class(base) and not tensors.is_from_torch(base):
            is_data = member is not None and not hasattr(type(member), "__get__")
            if is_data and not proxies.is_pythons(name, member):
                return world.remote(base).get(name)
            if not is_data:
                space, key, found = (world.script.constant(x).code for x in (base, name, member))
                world.script.test(f"{space}.__dict__.get({key}) is {found}", name)
        if name in vars(base):
            break
    return UNBOUND


def attribute(x: Any, name: str, raw: bool = False) -> Any:
    """`x.name`. If `raw`, without the class's own `__getattribute__` and `__getattr__`."""
    if isinstance(x, Tracer):
        return builtin.ON_DYNAMIC[type](x) if name == "__class__" else getattr(x, name)
    if isinstance(x, choices.Choice):
        if choices.holds_numbers(x):
            return getattr(x, name)
        return choices.apply(lambda y: proxies.resolved(attribute(y, name)), choices.narrowed(x))
    if (remote := _remote(x, name)) is not None:
        return remote.get(name, raw)
    if type(x) is super:
        member = member_of(x.__self_class__, name, x.__thisclass__)  # type: ignore[attr-defined]
        owner, is_query = x.__self__, name in purity.QUERIES  # type: ignore[attr-defined]
        if isinstance(owner, Proxy) and callable(member) and _is_built_in(member):
            # A method of `dict` or the like, which needs the real object.
            return lambda *a, **k: python_calls.call(member, (owner, *a), k, query=is_query)
        if (found := _inherited(x.__self_class__, name, x.__thisclass__)) is UNBOUND:  # type: ignore[attr-defined]
            found = through_descriptor(owner, member)
        return getattr(x, name) if found is UNBOUND else found
    if isinstance(x, type):
        return getattr(x, name) if (found := _inherited(x, name)) is UNBOUND else found
    if not origins.is_open_class(type(x)):
        return getattr(x, name)
    try:
        return _of_instance(x, name, raw)
    except AttributeError:
        if raw or (missing := member_of(type(x), "__getattr__")) is None:
            raise
        return calls.callee(missing)(x, name)


def _is_built_in(member: Any) -> bool:
    return getattr(member, "__objclass__", object) is not object


def _of_instance(x: Any, name: str, raw: bool) -> Any:
    """An attribute of an object that the traced code made. Its class may be from outside."""
    cls, world = type(x), current().world
    unseen.expose(world, cls)  # Other code may have made it, as `dataclasses.replace` does.
    if not raw and type(own := member_of(cls, "__getattribute__")) is types.FunctionType:
        return calls.callee(own)(x, name)
    member = member_of(cls, name)
    if hasattr(type(member), "__set__") or name not in getattr(x, "__dict__", ()):
        if world.knows(cls) and not name.startswith("__"):
            if type(member) is types.FunctionType and origins.is_users_function(member):
                return types.MethodType(world.remote(cls).get(name), x)
            if member is not None and not hasattr(type(member), "__get__"):
                return world.remote(cls).get(name)
        if (found := _inherited(cls, name)) is not UNBOUND:
            return found
        if (found := through_descriptor(x, member)) is not UNBOUND:
            return found
    return object.__getattribute__(x, name)


def assign(x: Any, name: str, value: Any = UNBOUND, raw: bool = False) -> None:
    """`x.name = value`, or with no value `del x.name`."""
    if isinstance(x := choices.narrowed(x), choices.Choice):
        choices.apply(lambda option: assign(option, name, value, raw), x)
    elif name in _DEFINING and (isinstance(x, Proxy) or state.context().is_outside(x)):
        raise TraceError(located(f"cannot set the {name} of something from outside the function"))
    elif (remote := _remote(x, name)) is not None:
        remote.set(name, value, raw)
    elif isinstance(x, tuple | np.ndarray) and state.context().is_outside(x):
        what = "a tuple" if isinstance(x, tuple) else "an array"
        raise TraceError(located(f"cannot set an attribute of {what} from outside the function"))
    else:
        libraries.adopt(type(x), exists=True)
        state.before_change(x)
        store, delete = (object.__setattr__, object.__delattr__) if raw else (setattr, delattr)

        def plainly(name: str, value: Any) -> None:
            delete(x, name) if value is UNBOUND else store(x, name, value)

        proxies.assign(x, name, value, plainly, raw)


class _Attributes:
    def __init__(self, x: Any) -> None:
        object.__setattr__(self, "x", x)

    def __getattribute__(self, name: str) -> Any:
        return attribute(object.__getattribute__(self, "x"), name)


def attributes(x: Any) -> Any:
    """The `x` of `x.name`. The name stays in the code, so that Python mangles a private one."""
    return _Attributes(x)


class Fields(_Attributes):
    """The `x` of `x.name = y`, `x.name += y` and `del x.name`."""

    def __getattribute__(self, name: str) -> Any:
        return writable(proxies.resolved(_Attributes.__getattribute__(self, name)))

    def __setattr__(self, name: str, value: Any) -> None:
        assign(object.__getattribute__(self, "x"), name, value)

    def __delattr__(self, name: str) -> None:
        assign(object.__getattribute__(self, "x"), name)


class _Manager:
    def __init__(self, x: Any) -> None:
        self.x, self.block = x, open_blocks()[-1]

    def _method(self, name: str) -> Any:
        if origins.is_open_class(type(self.x)):
            return calls.callee(getattr(self.x, name))
        return functools.partial(getattr(type(self.x), name), self.x)

    def __enter__(self) -> Any:
        return self._method("__enter__")()

    def __exit__(self, *error: Any) -> Any:
        if catching.exits() and open_blocks()[-1] is not self.block:
            problem = "a `try` cannot catch a run-time error that leaves this `with`"
            raise TraceError(located(f"{problem}. Put the `try` inside the `with`."))
        return self._method("__exit__")(*error)


def entering(x: Any) -> Any:
    """The `x` of `with x:`."""
    watched = catching.exits() and not isinstance(x, np.errstate | contextlib.nullcontext)
    wrapped = (watched or origins.is_open_class(type(x))) and hasattr(type(x), "__enter__")
    return _Manager(x) if wrapped else x


def _getattr(x: Any, name: Any, *default: Any) -> Any:
    if default and isinstance(x, Tracer | choices.Choice):  # A tracer has more than its original.
        there = _hasattr(x, name)
        return branches.if_(there, lambda: attribute(x, str(name)), lambda: default[0])
    try:
        return proxies.resolved(attribute(x, str(name)))
    except AttributeError:
        if not default:
            raise
        return default[0]


def _hasattr(x: Any, name: Any) -> Any:
    if isinstance(x, Tracer | choices.Choice):
        return builtin.ON_DYNAMIC[hasattr](x, name)
    if isinstance(x, TracedTensor) and not x.__has__(name):
        return False
    try:
        attribute(x, str(name))
    except AttributeError:
        return False
    return True


def _id(x: Any) -> Any:
    world = current().world
    if (ref := proxies.remote(x).ref if isinstance(x, Proxy) else world.ref_of(x)) is None:
        return id(x)
    found = world.script.read("id({})", f"id({ref.name})", world.original(ref))
    # An array may be a new one in every call, which must not cost a compile each time.
    varies = foreign.is_array(ref.value) and not world.habits.is_steady(found.path, found.value)
    return world.number(found, varies)


def own_locals(found: dict[str, Any]) -> dict[str, Any]:
    """The result of `locals()`, without what the conversion has added."""
    if sys._getframe(1).f_code.co_qualname.endswith(BLOCK):
        raise TraceError(located("locals() cannot be compiled inside a loop or a branch"))
    names = (name for name in found if name != RUNTIME and not name.startswith(PREFIX))
    return {name: proxies.resolved(found[name]) for name in names if found[name] is not UNBOUND}


def own_globals(found: dict[str, Any]) -> Any:
    """The result of `globals()`, whose items are the variables themselves."""
    return found.world.enter(found.owner) if isinstance(found, Globals) else found


def refuse_exec() -> None:
    raise TraceError(located("a compiled `exec` cannot assign to globals. Give it a dict."))


def _vars(x: Any) -> Any:
    try:
        return attribute(x, "__dict__")
    except AttributeError:
        raise TypeError("vars() argument must have __dict__ attribute") from None


builtin.ALWAYS.update(
    {
        id: _id,
        vars: _vars,
        getattr: _getattr,
        hasattr: _hasattr,
        setattr: lambda x, name, value: assign(x, str(name), value),
        delattr: lambda x, name: assign(x, str(name)),
        object.__getattribute__: lambda x, name: proxies.resolved(attribute(x, name, raw=True)),
        object.__setattr__: lambda x, name, value: assign(x, name, value, raw=True),
        object.__delattr__: lambda x, name: assign(x, name, raw=True),
    }
)
