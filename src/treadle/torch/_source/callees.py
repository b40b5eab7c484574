"""What traced code gets for each of PyTorch's callables and objects."""

from __future__ import annotations

import functools
import inspect
import re
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import autograd
from torch._library.custom_ops import CustomOpDef
from torch._ops import OpOverload, OpOverloadPacket

import treadle as td
from treadle.errors import UnsupportedError, located
from treadle.torch._source import conversions, gradients, methods, modules
from treadle.torch._source.calling import call
from treadle.torch._source.session import session
from treadle.torch._source.tensor import Size, Tensor
from treadle.tracing import tensors
from treadle.tracing.outside import proxies, purity, python_calls
from treadle.tracing.outside.script import Ref
from treadle.tracing.outside.world import World
from treadle.tracing.source import branches, builtin, calls, choices, origins
from treadle.tracing.trace import current

_OPERATOR_MODULES = (
    "torch._C._nn", "torch._C._linalg", "torch._C._fft", "torch._C._special", "torch.functional",
    "torch.nn.functional", "torch.nn.init", "torch.signal",
)  # fmt: skip
_QUESTION = re.compile(r"_?(is|are|get|has|current)_(?!.*rng)")
# The session's guard covers the state that these read, or they read none.
_AT_ONCE = {
    torch.device, torch.finfo, torch.iinfo, torch.get_default_dtype, torch.is_autocast_enabled,
    torch.get_autocast_dtype, torch.autocast, torch.promote_types, torch.can_cast,
}  # fmt: skip
_NEEDS_AUTOGRAD = ("torch.autograd", "torch._functorch", "torch.func", "torch._higher_order_ops")


def _checkpoint(function: Any, *args: Any, **kwargs: Any) -> Any:
    own = ("use_reentrant", "context_fn", "determinism_check", "debug", "preserve_rng_state")
    named = {name: x for name, x in kwargs.items() if name not in (*own, "early_stop")}
    return calls.callee(function)(*args, **named)


def _leaf(data: Any, requires_grad: Any) -> Any:
    return call(torch.detach, data)._marked(requires_grad)


def _check(holds: Any, message: Any = None) -> None:
    text = calls.callee(message)() if callable(message) else message
    call(torch._assert_async, conversions.as_tensor(branches.truth(holds)), str(text or "failed"))


def _while_loop(cond_fn: Any, body_fn: Any, carried_inputs: Any) -> Any:
    return td.while_loop(
        lambda state: calls.callee(cond_fn)(*state),
        lambda state: tuple(calls.callee(body_fn)(*state)),
        tuple(carried_inputs),
    )


def _associative_scan(
    combine_fn: Any, xs: Any, dim: int, reverse: bool = False, combine_mode: str = ""
) -> Any:
    return td.associative_scan(combine_fn, xs, axis=dim, reverse=reverse)


def _scan(combine_fn: Any, init: Any, xs: Any, *, dim: int = 0, reverse: bool = False) -> Any:
    return td.scan(combine_fn, init, xs, axis=dim, reverse=reverse)


_OWN: dict[Any, Callable[..., Any]] = {
    **gradients.MODES,
    torch.Size: lambda lengths=(): Size(builtin.ALWAYS[list](lengths)),
    torch.Tensor: functools.partial(conversions.legacy, None),
    torch.is_tensor: lambda x: choices.apply(lambda y: isinstance(y, Tensor), x),
    torch.is_grad_enabled: lambda: session().is_grad_enabled(),
    torch.compiler.is_compiling: lambda: True,  # Libraries then take the path made for compilers.
    torch.jit.annotate: lambda _, value: value,
    torch.autograd.Variable: lambda data, requires_grad=False: _leaf(data, requires_grad),
    torch.nn.Parameter: lambda data, requires_grad=True: _leaf(data, requires_grad),
    torch._assert: lambda holds, message: branches.assert_(branches.truth(holds), lambda: message),
    torch._check: _check,
    torch.cond: lambda pred, true_fn, false_fn, operands=(): td.cond(
        pred, true_fn, false_fn, *operands
    ),
    torch.while_loop: _while_loop,
    torch.backends.mha.get_fastpath_enabled: lambda: False,  # That path is one opaque operator.
    torch._C._has_torch_function: lambda _: False,
    torch._C._has_torch_function_unary: lambda _: False,
    torch._C._has_torch_function_variadic: lambda *_: False,
    torch._C._log_api_usage_once: lambda _: None,
}
# These are in modules that are not imported with PyTorch.
_BY_NAME: dict[tuple[str, str], Callable[..., Any]] = {
    ("torch.utils.checkpoint", "checkpoint"): _checkpoint,
    ("torch._higher_order_ops.associative_scan", "associative_scan"): _associative_scan,
    ("torch._higher_order_ops.scan", "scan"): _scan,
    ("torch._higher_order_ops.map", "map"): lambda f, xs, *args: td.map(
        lambda x: calls.callee(f)(x, *args), xs
    ),
}


def shadow(world: World, ref: Ref) -> Any:
    """The shadow of one of PyTorch's objects. None if it is to be a proxy like any other."""
    x, script = ref.value, world.script
    if isinstance(x, torch.nn.Module):
        return modules.shadow(world, ref)
    if type(x) in gradients.MODES:
        script.guard(ref, "type({0}) is {1}", type(x))
        mode = [script.fix(script.attribute(ref, "mode"))] if hasattr(x, "mode") else []
        return gradients.MODES[type(x)](*mode)
    if isinstance(x, torch.autocast):
        session()
        parts = (script.attribute(ref, name) for name in ("device", "fast_dtype", "_enabled"))
        return torch.autocast(*map(script.fix, parts))
    return None


def callee(function: Any, discarded: bool) -> Callable[..., Any] | None:
    """What to call for a module, or for one of PyTorch's callables. None leaves it to the rest."""
    real = proxies.real(function)
    if isinstance(real, torch.nn.Module):
        # A `GraphModule` has a `__call__` of its own, which only adds to its errors.
        wrapped = getattr(type(real), "_wrapped_call", None)
        is_plain = type(real).__call__ is modules.Module.__call__ or (
            isinstance(real, torch.fx.GraphModule) and getattr(wrapped, "cls_call", 0) is None
        )
        return functools.partial(modules.call, function) if is_plain else None
    if purity.is_ours(real) or type(purity.owner_of(real)) is torch.Size:
        return function  # type: ignore[no-any-return]
    # Since PyTorch 2.14, `apply` is written in C.
    if isinstance(owner := purity.owner_of(real), type) and issubclass(owner, autograd.Function):
        is_apply = real.__name__ == "apply"
        return functools.partial(gradients.apply_function, owner) if is_apply else None
    if type(real) is types.MethodType:
        return _method(function, real)
    found = _function(real, discarded) if type(real).__hash__ is not None else None
    if found is not None and isinstance(function, proxies.Proxy):
        current().world.script.guard(proxies.remote(function).ref, "{0} is {1}", real)
    return found


def _method(function: Any, real: Any) -> Callable[..., Any] | None:
    world, owner, code = current().world, real.__self__, real.__func__
    if isinstance(owner, gradients.Mode):
        return getattr(owner, real.__name__)  # type: ignore[no-any-return]
    if not isinstance(owner, torch.nn.Module):
        return None
    owner, code = world.inside(owner), getattr(world.ref_of(code), "value", code)
    if code in (modules.Module._wrapped_call_impl, modules.Module._call_impl):
        return functools.partial(modules.call, owner)
    if isinstance(owner, proxies.Proxy) and code in modules.METHODS:
        return functools.partial(modules.METHODS[code], owner)
    if isinstance(owner, proxies.Proxy):
        return None
    return real if code.__module__ == modules.Module.__module__ else None


def _is_operator(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    return (
        isinstance(function, OpOverload | OpOverloadPacket | torch.jit.ScriptFunction)
        or getattr(torch._C._VariableFunctions, name, None) is function
        or getattr(torch.Tensor, name, None) is function
        or str(getattr(function, "__module__", "")).startswith(_OPERATOR_MODULES)
    )


def _function(real: Any, discarded: bool) -> Callable[..., Any] | None:
    name, module = getattr(real, "__name__", ""), purity.module_of(real)
    if real is torch.set_grad_enabled and discarded:
        return gradients.set_for_good
    if (found := _OWN.get(real) or _BY_NAME.get((module, name))) is not None:
        return found
    if real in _AT_ONCE:
        session()
        return real  # type: ignore[no-any-return]
    if real is torch.nn.functional.gaussian_nll_loss:  # Its Python branches on a tensor's values.
        return session().world.function(session().world.script.constant(real, name))  # type: ignore[no-any-return]
    if isinstance(real, CustomOpDef):
        return methods.meaning(real._opoverload)
    if real in torch._tensor_classes:
        return functools.partial(conversions.legacy, real.dtype)
    if isinstance(real, type):
        return None
    if type(real) is types.FunctionType and origins.is_users_function(real):
        return None
    if callable(real) and getattr(modules.Module, name, None) is real:
        method: Any = real
        return lambda owner, /, *a, **k: calls.callee(types.MethodType(method, owner))(*a, **k)
    if _is_operator(real):
        return methods.meaning(real)
    is_wrapper = type(real) is types.FunctionType and "__wrapped__" in vars(real)
    if is_wrapper and (unwrapped := _decorated(real, module)) is not None:
        return unwrapped
    return functools.partial(_other, real, discarded)


def _decorated(real: types.FunctionType, module: str) -> Callable[..., Any] | None:
    """A function under one of PyTorch's decorators, which would call it without converting it."""
    world, inner = current().world, vars(real)["__wrapped__"]

    def shadow_of(x: Any) -> Any:
        return world.enter(world.script.constant(x))

    if module.startswith(("torch._dynamo", "torch._compile")):
        return calls.callee(shadow_of(inner))
    if (manager := inspect.getclosurevars(real).nonlocals.get("autocast_instance")) is None:
        return None

    def decorated(*args: Any, **kwargs: Any) -> Any:
        with shadow_of(manager):
            return calls.callee(shadow_of(inner))(*args, **kwargs)

    return decorated


def _other(function: Any, discarded: bool, /, *args: Any, **kwargs: Any) -> Any:
    """A function that is no operator. It may be written in them, or be about PyTorch's state."""
    name, module = getattr(function, "__name__", ""), purity.module_of(function)
    given = [*args, *kwargs.values()]
    if module.startswith(_NEEDS_AUTOGRAD) and not _QUESTION.match(name):
        advice = "Use td.grad, td.vmap or Python's own loops, or call it outside the function."
        raise UnsupportedError(located(f"{module}.{name} cannot be compiled. {advice}"))
    if tensors.found_in(given) and not module.startswith("torch.serialization"):
        return call(function, *args, **kwargs)
    is_question = _QUESTION.match(name) is not None
    if is_question and not kwargs and all(type(x) is str or tensors.is_setting(x) for x in args):
        return session().ask(function, f"{name}()", *args)
    return python_calls.call(function, args, kwargs, discarded=discarded, query=is_question)
