"""Autograd's own controls: `no_grad` and its kin, `requires_grad`, and custom functions."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from treadle.api.custom_rules import custom_vjp
from treadle.api.transformations import order
from treadle.errors import TraceError, UnsupportedError, located
from treadle.graph.dtypes import is_inexact
from treadle.graph.ir import Value
from treadle.torch._source.calling import call
from treadle.torch._source.session import session
from treadle.torch._source.tensor import Tensor
from treadle.tracing import foreign
from treadle.tracing.outside import proxies
from treadle.tracing.outside.namespaces import Attributes
from treadle.tracing.source import calls, origins
from treadle.tracing.source.attributes import attribute
from treadle.tracing.source.state import Unmergeable
from treadle.tracing.tensors import dressed, found_in, mapped
from treadle.transforms.custom import STOP_GRADIENT


class Mode:
    """`torch.no_grad()` and its kin, for the code that is traced meanwhile."""

    def __init__(self, enabled: Any) -> None:
        self.enabled, self.outer = bool(enabled), list[Any]()

    def __enter__(self) -> None:
        state = session()
        self.outer.append((state.grad_mode, state.restores_mode))
        state.grad_mode, state.restores_mode = self.enabled, True

    def __exit__(self, *error: Any) -> None:
        session().grad_mode, session().restores_mode = self.outer.pop()

    def clone(self) -> Mode:
        return Mode(self.enabled)

    def __call__(self, function: Any) -> Callable[..., Any]:
        def decorated(*args: Any, **kwargs: Any) -> Any:
            with self.clone():
                return calls.callee(function)(*args, **kwargs)

        return decorated


class _Switch:
    """The gradient mode as an attribute, so that a call can leave it changed as it does others."""

    mode = property(lambda _: torch.is_grad_enabled(), lambda _, on: torch._C._set_grad_enabled(on))


_SWITCH = _Switch()


def set_for_good(mode: Any) -> None:
    """`torch.set_grad_enabled(mode)` as a statement."""
    state = session()
    if state.restores_mode:
        state.grad_mode = bool(mode)
        return
    if not state.world.runs_once():
        problem = "in a compiled loop or branch, torch.set_grad_enabled needs a `with` statement"
        raise Unmergeable(located(problem))
    state.grad_mode = bool(mode)
    state.switch = state.switch or Attributes(state.world, state.world.script.constant(_SWITCH))
    state.switch.store("mode", bool(mode))


def _mode(enabled: bool, function: Any = None) -> Any:
    """A decorator may be written without its brackets."""
    return Mode(enabled)(function) if function else Mode(enabled)


def _inference_mode(mode: Any = True) -> Any:
    return _mode(False, mode) if callable(mode) else Mode(not mode)


MODES: dict[Any, Callable[..., Any]] = {
    torch.no_grad: functools.partial(_mode, False),
    torch.enable_grad: functools.partial(_mode, True),
    torch.set_grad_enabled: lambda mode: Mode(mode),
    torch.inference_mode: _inference_mode,
}


def requires_grad(x: Tensor) -> bool:
    state = session()
    if x._ref is not None:
        return _is_tracked(x._ref)
    if x._is_leaf or not is_inexact(x._array.dtype) or not state.trains:
        return x._is_leaf
    if _comes_from_outside(x):
        return True
    if state.has_leaves:
        problem = "requires_grad cannot be told here, since the function has made a leaf"
        raise UnsupportedError(located(f"{problem}. Make that outside the function."))
    return False


def _comes_from_outside(x: Tensor) -> bool:
    """Whether a gradient could flow from `x` to one of the caller's tensors."""
    state = session()
    stack, seen = [x._array.value], set[Value]()
    while stack:
        value = stack.pop()
        if value in seen or not is_inexact(value.dtype) or value.data is not None:
            continue
        seen.add(value)
        if value.node is not None:
            stack += () if value.node.op is STOP_GRADIENT else value.node.reads()
        elif value in state.sources:
            if _is_tracked(state.sources[value]):
                return True
        elif value not in state.world.spelling:  # A loop carries it, or `td.grad` gave it.
            return order.depth > 0 or any(map(_is_tracked, state.sources.values()))
    return False


def _is_tracked(ref: Any) -> bool:
    script = session().world.script
    if foreign.is_tensor(ref.value):
        return bool(script.fix(script.attribute(ref, "requires_grad")))
    script.guard(ref, "type({0}) is {1}", type(ref.value))
    return type(ref.value) is foreign.TrackedView


def set_requires_grad(x: Tensor, requires_grad: Any = True) -> Tensor:
    if x._ref is not None and _is_tracked(x._ref) != bool(requires_grad):
        problem = f"requires_grad of {x._ref.name} cannot be changed in a compiled function"
        raise UnsupportedError(located(f"{problem}. Set it before the call."))
    return (
        x
        if x._ref is not None or (session().trains and _comes_from_outside(x))
        else x._marked(requires_grad)
    )


class _Context:
    """The `ctx` of a custom function."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: tuple[Any, ...] = ()
        self._constants: tuple[Any, ...] = ()

    def save_for_backward(self, *tensors: Any) -> None:
        self.saved_tensors = tensors

    def mark_non_differentiable(self, *tensors: Any) -> None:
        self._constants = tensors

    def mark_dirty(self, *tensors: Any) -> None:
        raise UnsupportedError(located("an autograd.Function cannot change its inputs in place"))

    def set_materialize_grads(self, value: bool) -> None:
        """Zeros mean what None does."""

    def save_for_forward(self, *tensors: Any) -> None:
        """Only `jvp` reads these."""


def _method(cls: Any, name: str) -> Callable[..., Any]:
    """A static method of a custom function, converted."""
    origins.adopt_package(getattr(cls, name))
    world = session().world
    method = proxies.resolved(attribute(world.enter(world.script.constant(cls)), name))
    return calls.callee(method)


def apply_function(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`cls.apply(*args)`, with the class's own `backward` as its derivative."""
    if kwargs:
        raise TypeError(located("apply() takes no keyword arguments"))
    state = session()
    places = [k for k, x in enumerate(args) if isinstance(x, Tensor) and is_inexact(x._array.dtype)]
    is_tracked = bool(places) and state.grad_mode is not False and state.trains
    constants: set[int] = set()

    def forward(tensors: list[Any]) -> tuple[Any, _Context]:
        given = [dict(zip(places, tensors)).get(k, x) for k, x in enumerate(args)]
        context = _Context(tuple(is_tracked and k in places for k in range(len(args))))
        own_rule = is_tracked or state.has_own_rule
        with state.setting(grad_mode=False, restores_mode=True, has_own_rule=own_rule):
            if cls.setup_context is torch.autograd.Function.setup_context:
                result = _method(cls, "forward")(context, *given)
            else:
                result = _method(cls, "forward")(*given)
                _method(cls, "setup_context")(context, tuple(given), result)
        marked = set(map(id, context._constants))
        constants.update(k for k, y in enumerate(found_in(result)) if id(y) in marked)
        return result, context

    def backward(context: _Context, cotangents: Any) -> tuple[list[Any]]:
        cotangents = mapped(_conjugate, cotangents if type(cotangents) is tuple else (cotangents,))
        name = "vjp" if cls.backward is torch.autograd.Function.backward else "backward"
        with state.setting(grad_mode=False, restores_mode=True, has_own_rule=True):
            found = _method(cls, name)(context, *cotangents)
        found = found if type(found) is tuple else (found,)
        if len(found) < len(args):
            message = f"{cls.__name__}.backward gave {len(found)} gradients for {len(args)} inputs"
            raise TraceError(located(message))
        return ([_fitted(found[k], args[k]) for k in places],)

    if not is_tracked:
        return forward([args[k] for k in places])[0]
    function = custom_vjp(lambda tensors: forward(tensors)[0])
    function.defvjp(forward, backward)
    function._fwd_is_fun = True
    result = function([args[k] for k in places])
    cut = {id(y) for k, y in enumerate(found_in(result)) if k in constants}
    return mapped(lambda y: call(torch.detach, y) if id(y) in cut else y, result)


def _conjugate(x: Any) -> Any:
    """PyTorch's complex gradients are the conjugates of ours."""
    return call(torch.conj_physical, x) if isinstance(x, Tensor) and x.dtype.is_complex else x


def _fitted(gradient: Any, like: Tensor) -> Any:
    """Autograd sums a gradient over the axes that its input was broadcast along."""
    if gradient is None:
        return None
    gradient = dressed(gradient)
    if gradient._array.dims != like._array.dims:
        gradient = call(torch.Tensor.sum_to_size, gradient, like.shape)
    return _conjugate(gradient)
