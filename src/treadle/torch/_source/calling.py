"""Calling one of PyTorch's functions on traced values, and catching the operators that it runs.

PyTorch's own code gets an `Operand` for each tensor. It runs below autograd, so linear layers,
attention and recurrent layers arrive whole.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import treadle as td
from treadle.errors import TreadleError, UnsupportedError, located
from treadle.graph import build, ops
from treadle.graph.dtypes import is_inexact, kind
from treadle.torch._importer import as_array
from treadle.torch._metadata import SYMBOLIC, operators, torch_dtype
from treadle.torch._source import devices, numbers, repeats
from treadle.torch._source.examples import tracers_in
from treadle.torch._source.operators import Rebound, apply
from treadle.torch._source.session import session
from treadle.torch._source.tensor import Size, Tensor, record_like
from treadle.torch._source.wrappers import Wrapper
from treadle.tracing import orders
from treadle.tracing.foreign import on_host, wraps_tensors
from treadle.tracing.operands import lift, python_number
from treadle.tracing.outside import proxies
from treadle.tracing.source import builtin, choices, deferred, lists, mixed, sequences
from treadle.tracing.tensors import mapped
from treadle.tracing.trace import current
from treadle.tracing.tracer import Form, Tracer, python_int


class Operand(torch.Tensor):
    """A tensor without data, which asks a tracer for its sizes."""

    array: Tracer
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, array: Tracer) -> Operand:
        with torch._C._InferenceMode(True):
            made = torch.Tensor._make_wrapper_subclass(
                cls,
                [1] * array.ndim,
                dtype=torch_dtype(array.dtype),
                device=devices.CPU,
                dispatch_sizes_strides_policy="sizes",
            )
        made.array = array
        return made

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if _has_wrapper(types):
            return NotImplemented  # It is a wrapper's turn.
        return _dispatch(op, args, kwargs or {})

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.array)


class _Catching(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """For the operators that take no tensor, such as `zeros`."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it would import it.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _has_wrapper(types):
            return _dispatch(op, args, kwargs or {})
        if op._can_decompose():  # Autograd would have, before a wrapper saw it.
            with self:
                return op.decompose(*args, **(kwargs or {}))
        _refuse_gradient(op, (args, kwargs))
        return NotImplemented


def _has_wrapper(types: Any) -> bool:
    return any(hasattr(cls, "__tensor_flatten__") for cls in types)


def _refuse_gradient(op: Any, given: Any) -> None:
    """PyTorch would differentiate the operator itself, and not what a wrapper runs for it."""

    def check(x: Any) -> None:
        if isinstance(x, Operand) and is_inexact(x.array.dtype) and session().is_grad_enabled():
            problem = f"{op} on a tensor subclass cannot be compiled while gradients are on"
            raise UnsupportedError(located(f"{problem}. Use torch.no_grad or torch.compile."))

    mapped(check, given)


def _dense_strides(x: Tracer) -> list[Any]:
    """PyTorch's rules are told these, since a converter sees any tensor as if it were dense."""
    return [python_int(n) for n in orders.strides_of("C", x.dims) or ()]


def _is_contiguous(x: Tracer, memory_format: Any = torch.contiguous_format) -> bool:
    if memory_format in (torch.contiguous_format, torch.preserve_format):
        return bool(x.lies_in("C"))
    rank = 4 if memory_format is torch.channels_last else 5
    return x.ndim == rank and bool(td.moveaxis(x, 1, -1).lies_in("C"))


_QUESTIONS: dict[Any, Callable[..., Any]] = {}
for _names, _answer in {
    "dim.default": lambda x: x.ndim,
    "sym_size.default": lambda x: list(x.shape),
    "size.default": lambda x: [int(n) for n in x.shape],
    "sym_numel.default": lambda x: x.size,
    "numel.default": lambda x: int(x.size),
    "sym_stride.default": _dense_strides,
    "stride.default": lambda x: [int(n) for n in _dense_strides(x)],
    "sym_storage_offset.default storage_offset.default": lambda x: 0,
    "is_contiguous.default is_contiguous.memory_format sym_is_contiguous.default": _is_contiguous,
    "is_non_overlapping_and_dense.default": _is_contiguous,
    "is_strides_like_format.default": lambda x, _: False,
}.items():
    _QUESTIONS.update(dict.fromkeys(operators(_names), _answer))


def constant(tensor: torch.Tensor) -> Any:
    """A new array with the contents of a tensor that was made while tracing."""
    with torch.utils._python_dispatch._disable_current_modes():
        return as_array(ops.constant(np.array(on_host(tensor))))


def _ours(x: Any) -> Any:
    if isinstance(x, Operand):
        return x.array
    if isinstance(x, torch.Tensor):
        return _trained(x) if x.requires_grad else constant(x)
    if isinstance(x, torch.Size):
        return [_ours(n) for n in x]
    return numbers.traced(x) if isinstance(x, SYMBOLIC) else x


def _trained(tensor: torch.Tensor) -> Any:
    """A tensor from outside that needs a gradient, which a subclass's own code has reached."""
    world = session().world
    with torch.utils._python_dispatch._disable_current_modes(), torch._C._InferenceMode(False):
        return world.enter(world.script.constant(tensor))._array


def _theirs(x: Any) -> Any:
    if not isinstance(x, Tracer):
        return x
    return numbers.symbolic(x) if x.weak else Operand(x)


def _dispatch(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if op in _QUESTIONS:
        return mapped(_theirs, _QUESTIONS[op](args[0].array, *args[1:], **kwargs))
    given: dict[int, Operand] = {}

    def ours(x: Any) -> Any:
        given.update({id(x.array): x} if isinstance(x, Operand) else {})
        return _ours(x)

    result = apply(op, mapped(ours, args), mapped(ours, kwargs), _by_rule)
    if isinstance(result, Rebound):
        for old, new in result:
            given[id(old)].array = new
        targets = tuple(given[id(old)] for old, _ in result)
        return targets[0] if len(targets) == 1 else targets
    gives_itself, has_several = _manner(op)
    result = mapped(
        lambda x: given[id(x)] if gives_itself and id(x) in given else _theirs(x), result
    )
    return tuple(result) if has_several else result


@functools.cache
def _manner(op: Any) -> tuple[bool, bool]:
    """Whether an operator may give one of its very arguments, and whether it gives several."""
    return op._schema.is_mutable or op._can_decompose(), len(op._schema.returns) > 1


def _by_rule(rule: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    args, kwargs = mapped(_theirs, (args, kwargs))
    with _Catching():
        result = rule(*args, **kwargs)
    return mapped(_ours, tuple(result) if isinstance(result, tuple) else result)


def _opened(x: Any) -> Any:
    """An argument without the stand-ins that PyTorch's parser would not know."""
    x = proxies.resolved(x)
    if isinstance(x, mixed.Mixed) and len({kind(lift(y).dtype) for y in choices.parts(x)[1]}) == 1:
        return python_number(lift(mixed.widest(x)).value)
    if isinstance(x, sequences.Generator | sequences.Indexed | sequences.Range):
        x = builtin.ALWAYS[list](x)
    if lists.is_growing(x):
        x = type(x)(lists.expanded(x))
    if type(x) in (list, tuple, Size):
        return (list if type(x) is list else tuple)(map(_opened, x))
    return str(x) if isinstance(x, deferred.Text) else x


def on_each_path(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """`function(*args, **kwargs)`, in a branch for each option of any choice among them."""
    found: list[Any] = []
    mapped(lambda x: found.append(x) if isinstance(x, choices.Choice) else None, (args, kwargs))
    if not found:
        return function(*args, **kwargs)

    def arm(*options: Any) -> Any:
        chosen = dict(zip(map(id, found), options))
        return on_each_path(function, *mapped(lambda x: chosen.get(id(x), x), (args, kwargs)))

    return choices.apply(arm, *found)


def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """One of PyTorch's functions, on the values of traced code."""
    named = {name: _opened(x) for name, x in kwargs.items()}
    each = functools.partial(repeats.remembered, _with_any_numbers, function)
    return on_each_path(each, _opened(args), named)


def _with_any_numbers(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Not all of PyTorch takes symbolic numbers. Then they are fixed, if the call decides them."""
    rewinds = build.rewind_point(), current().rewind_point()
    try:
        return _call(function, *args, **kwargs)
    except (TypeError, RuntimeError, AssertionError, ValueError) as error:
        traced = [x for x in tracers_in((args, kwargs)) if x.weak]
        if isinstance(error, TreadleError) or not any(map(_is_decided, traced)):
            raise
    for rewind in rewinds:
        rewind()
    args, kwargs = mapped(
        lambda x: x.concrete("a number").item() if _is_decided(x) else x, (args, kwargs)
    )
    return _call(function, *args, **kwargs)


def _is_decided(x: Any) -> bool:
    return isinstance(x, Tracer) and x.weak and current().can_decide(x.value)


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    world, pairs = session().world, dict[int, tuple[Tensor, Operand]]()
    session().refuse_modes()

    def theirs(x: Any) -> Any:
        if isinstance(x, proxies.Proxy):
            return _lasting(x, function)
        if isinstance(x, Wrapper):
            return x.around(theirs)
        if isinstance(x, torch.Tensor) and not isinstance(x, Tensor):
            x = world.enter(world.script.constant(x)) if x.requires_grad else Tensor(lift(x))
        if isinstance(x, Tensor):
            if id(x) not in pairs:
                pairs[id(x)] = x, Operand(x._array)
            return pairs[id(x)][1]
        x = lift(x) if isinstance(x, np.ndarray) else x
        is_scalar = isinstance(x, Tracer) and x.form is Form.SCALAR
        return _theirs(python_number(x.value) if is_scalar else x)

    def ours(x: Any) -> Any:
        if wraps_tensors(x):
            return Wrapper(x, lambda name: ours(getattr(x, name)))
        if isinstance(x, torch.Tensor):
            same = (tensor for tensor, operand in pairs.values() if operand is x)
            return found if (found := next(same, None)) is not None else Tensor(_ours(x))
        if type(x) is torch.Size:
            return Size(map(_ours, x))
        if hasattr(type(x), "n_fields"):
            return record_like(x.__class__)._make(map(ours, x))
        return _ours(x)

    args, kwargs = mapped(theirs, (args, kwargs))
    if world.gpu is not None:
        devices.refuse_autocast()
    if "device" in kwargs:
        kwargs = kwargs | {"device": devices.for_operands(kwargs["device"])}
    if is_leaf := kwargs.get("requires_grad"):
        kwargs = kwargs | {"requires_grad": False}
    with torch._C._InferenceMode(True), _Catching():
        result = function(*args, **kwargs)
    for tensor, operand in pairs.values():
        if operand.array is not tensor._array:
            tensor._rebind(operand.array)
    made = mapped(ours, result)
    return made._marked(True) if is_leaf else made


def _lasting(proxy: Any, function: Any) -> Any:
    """The object behind a proxy. PyTorch keeps a generator, so every call must have that one."""
    ref = proxies.remote(proxy).ref
    if isinstance(ref.value, torch.Generator):
        current().world.script.guard(ref, "{0} is {1}", ref.value)
        return ref.value
    name = getattr(function, "__name__", "this function")
    if name.startswith("__"):
        return proxy  # The operator declines it, and the object's own is tried.
    raise UnsupportedError(located(f"{name} cannot be compiled when it is handed {ref.name}"))
