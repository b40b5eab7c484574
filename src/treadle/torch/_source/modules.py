"""`nn.Module`: calling one, with its hooks, and reading what it holds.

A module is an outside object like any other, so its parameters, buffers and attributes are live.
The source of PyTorch's own layers is converted as the user's is.
"""

from __future__ import annotations

import operator
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.modules import module as base
from torch.nn.modules.lazy import LazyModuleMixin

from treadle.errors import UnsupportedError, located
from treadle.torch._quantize import Dequantize
from treadle.torch._source.session import session
from treadle.tracing.outside import namespaces, proxies
from treadle.tracing.outside.script import Ref
from treadle.tracing.outside.world import World
from treadle.tracing.source import calls, origins
from treadle.tracing.source.attributes import attribute
from treadle.tracing.trace import current

Module = torch.nn.Module
_REGISTERS = ("_parameters", "_buffers", "_modules")
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_LISTED = ("parameters", "buffers", "children", "modules")


class _Members(namespaces.Attributes):
    def _read(self, key: Any) -> Ref:
        """A module's attributes are slow to get, and a script reads them all in every call."""
        script, module = self.world.script, self.owner.value
        if _is_plain(type(module)) and not hasattr(type(module), key):
            places = {"": vars(module)} | {f"[{x!r}]": vars(module).get(x, ()) for x in _REGISTERS}
            for way in (way for way, names in places.items() if key in names):
                parts = _variables(self.owner), script.constant(key)
                return script.read(f"{{}}{way}[{{}}]", self.describe(key), *parts)
        return super()._read(key)


def _is_plain(cls: type) -> bool:
    return proxies.member_of(cls, "__getattribute__") is object.__getattribute__


def _variables(module: Ref) -> Ref:
    return current().world.script.read("{}.__dict__", module.name, module)


def shadow(world: World, ref: Ref) -> Any:
    cls = type(ref.value)
    if isinstance(ref.value, LazyModuleMixin) and ref.value.has_uninitialized_params():  # type: ignore[misc]
        problem = f"this {cls.__name__} has not made its parameters yet"
        raise UnsupportedError(located(f"{problem}. Call the module itself once first."))
    for parent in (x for x in cls.__mro__ if x is not Module):
        methods = (x for x in vars(parent).values() if type(x) is types.FunctionType)
        for method in {id(x.__globals__): x for x in methods}.values():
            origins.adopt_package(method)  # Whoever wrote it, it is handed traced values.
    world.script.guard(ref, "type({0}) is {1}", cls)
    world.enter(world.script.constant(cls, cls.__name__))
    if not any(map(ref.is_under, world.settings)):
        world.settings.append(ref)
    remote = proxies.Instance(world, ref)
    remote.space = _Members(world, ref, remote.space.raw)
    return world.remember(ref, remote.proxy)


def _read(owner: Any, name: str) -> Any:
    return proxies.resolved(attribute(owner, name))


def _has_hooks(module: Any) -> bool:
    script = session().world.script
    shared = " or ".join(f"{{0}}._global{name}" for name in _HOOKS)
    if script.fix(
        script.read(f"bool({shared})", "the hooks of all modules", script.constant(base))
    ):
        return True
    if not isinstance(module, proxies.Proxy):
        return any(getattr(module, name) for name in _HOOKS)
    ref = proxies.remote(module).ref
    own = " or ".join(f"{_variables(ref).code}[{name!r}]" for name in _HOOKS)
    has_hooks = any(getattr(ref.value, name) for name in _HOOKS)
    script.test(f"{'' if has_hooks else 'not '}({own})", f"{ref.name}'s hooks")
    return has_hooks


def _hooks(module: Any, name: str) -> dict[int, Any]:
    world = session().world
    shared = world.script.attribute(world.script.constant(base), f"_global{name}")
    return {**world.value(shared), **_read(module, name)}


def _forward(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if module.__class__ is Dequantize:  # Treadle's own source is never converted.
        *counts, rounds = _read(module, "fields")
        dequantize = calls.callee(torch.ops.treadle.dequantize.default)
        return dequantize(*args, *map(operator.index, counts), rounds)
    if (method := _forward_of_class(module)) is not None:
        return calls.callee(method)(module, *args, **kwargs)
    return calls.callee(_read(module, "forward"))(*args, **kwargs)


def _forward_of_class(module: Any) -> Any:
    """The function that is the module's `forward`, if so. A script checks it once for a class."""
    if not isinstance(module, proxies.Proxy):
        return None
    remote: Any = proxies.remote(module)
    world, ref, member = remote.world, remote.ref, proxies.member_of(remote.cls, "forward")
    is_own = "forward" in vars(ref.value) or "forward" in remote.space.before
    if is_own or type(member) is not types.FunctionType or not _is_plain(remote.cls):
        return None
    world.script.test(f"'forward' not in {_variables(ref).code}", f"{ref.name}.forward")
    return world.remote(remote.cls).get("forward")


def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`module(*args, **kwargs)`."""
    if not _has_hooks(module):
        return _forward(module, args, kwargs)
    if (_hooks(module, "_backward_hooks") or _hooks(module, "_backward_pre_hooks")) and (
        session().is_grad_enabled()
    ):
        problem = f"a backward hook of {module.__class__.__name__} cannot be compiled"
        raise UnsupportedError(located(f"{problem}. Put the hook on a module around this call."))
    for key, hook in _hooks(module, "_forward_pre_hooks").items():
        if key in _read(module, "_forward_pre_hooks_with_kwargs"):
            new = calls.callee(hook)(module, args, kwargs)
            args, kwargs = (args, kwargs) if new is None else new
        elif (new := calls.callee(hook)(module, args)) is not None:
            args = new if isinstance(new, tuple) else (new,)
    result = _forward(module, args, kwargs)
    with_kwargs = _hooks(module, "_forward_hooks_with_kwargs")
    for key, hook in _hooks(module, "_forward_hooks").items():
        new = calls.callee(hook)(module, args, *[kwargs] * (key in with_kwargs), result)
        result = result if new is None else new
    return result


def _listing(name: str) -> Callable[..., Iterator[Any]]:
    """`parameters()` and its kin. Code often wants only the first, for its dtype or device."""

    def listed(module: Any, *args: Any, **kwargs: Any) -> Iterator[Any]:
        world, owner = session().world, proxies.remote(module).ref
        script, label = world.script, f"{owner.name}.{name}()"
        parts = owner, script.constant(args), script.constant(kwargs)
        first = script.read(f"next({{}}.{name}(*{{}}, **{{}}), None)", label, *parts)
        if (found := world.value(first)) is not None:
            yield found
            rest = script.read(f"tuple({{}}.{name}(*{{}}, **{{}}))[1:]", label, *parts)
            yield from world.value(rest)

    return listed


def _update_flat_weights(module: Any) -> None:
    """It compares weak references, which only the real module can do."""
    ref = proxies.remote(module).ref
    if any(name in proxies.remote(module).space.before for name in ref.value._flat_weights_names):  # type: ignore[attr-defined]
        raise UnsupportedError(located("the weights of a recurrent layer cannot be computed ones"))
    session().world.script.read("{}._update_flat_weights()", ref.name, ref)


# The meanings of methods, for a module from outside. Those of one that is made inside just run.
METHODS: dict[Any, Callable[..., Any]] = {
    **{getattr(Module, name): _listing(name) for name in _LISTED},
    **{getattr(Module, f"named_{name}"): _listing(f"named_{name}") for name in _LISTED},
    torch.nn.RNNBase._update_flat_weights: _update_flat_weights,
    torch.nn.RNNBase.flatten_parameters: lambda module: None,  # It is for cuDNN.
}
