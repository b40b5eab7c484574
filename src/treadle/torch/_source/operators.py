"""One ATen operator on tracers: by its converter, or else by a rule in simpler operators."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

import treadle as td
from treadle.errors import TorchCheckError, UnsupportedError, located
from treadle.graph import build, ops, sizes
from treadle.graph.dtypes import is_inexact
from treadle.graph.ir import Value
from treadle.library.ufuncs import contiguous
from treadle.torch._converters.arguments import with_axis
from treadle.torch._converters.views import untracked
from treadle.torch._importer import Importer, as_array
from treadle.torch._metadata import aten, example, memory_order, operators, torch_dtype
from treadle.torch._passes import pure_form
from treadle.torch._registry import F, candidates, has_converter, overloads
from treadle.torch._rules import rules_for
from treadle.torch._source import examples, in_pytorch
from treadle.torch._source.session import session
from treadle.tracing import orders
from treadle.tracing.operands import axes_of, axis_of, broadcast_shapes, size_of
from treadle.tracing.tensors import mapped
from treadle.tracing.trace import current
from treadle.tracing.tracer import Form, Tracer, UnknownValue, python_int, wrap
from treadle.transforms.custom import stop_gradient

# Runs a function that is written in PyTorch on tracers. See `calling`.
Decompose = Callable[[Callable[..., Any], Any, dict[str, Any]], Any]

_DIRECT: dict[Any, Callable[..., Any]] = {}
_SETTLES: dict[Any, Callable[..., None]] = {}
# Converters take these as plain ints, as they are in an exported graph.
_FIXED = {"stride", "padding", "dilation", "kernel_size", "output_padding", "groups"}


class Missing(UnsupportedError):
    """An operator cannot be compiled."""

    def __init__(self, op: Any, reason: str) -> None:
        advice = "Pass fallback=True to run it in PyTorch, or add a treadle.torch.converter for it."
        super().__init__(located(f"{op} cannot be compiled: {reason}. {advice}"))
        self.op, self.reason = op, reason

    def __reduce__(self) -> Any:
        return UnsupportedError, self.args


def _table(table: dict[Any, Any], names: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        table.update({op: function for named in operators(names) for op in overloads(named)})
        return function

    return register


def direct(names: str) -> Callable[[F], F]:
    """Register the meaning of operators for which an example would decide too much, or fail."""
    return _table(_DIRECT, names)


class _OwnSizes:
    """For an `Importer`: an example's sizes say nothing of other calls."""

    def shape(self, theirs: Any, ours: Any) -> Any:
        return ours


_importer = Importer(_OwnSizes())  # type: ignore[arg-type]


def apply(op: Any, args: Any, kwargs: dict[str, Any], decompose: Decompose) -> Any:
    """The result of an operator. Arrays stand for tensors, and weak tracers for numbers."""
    if op in _DIRECT and (result := _DIRECT[op](*args, **kwargs)) is not NotImplemented:
        return _stopped(result, args) if session().stops_gradients else result
    if fixed := _fixed_places(op):
        args = [mapped(_fixed, x) if k in fixed else x for k, x in enumerate(args)]
    if not has_converter(op) and in_pytorch.is_draw(op):
        return in_pytorch.draw(op, args, kwargs, lambda o, a: apply(o, a, {}, decompose))
    if not has_converter(op) and op._schema.is_mutable and (pure := pure_form(op)) is not None:
        return _written(op, pure, args, kwargs, decompose)
    rewinds = build.rewind_point(), current().rewind_point()
    errors: list[Exception] = []
    for way in _ways(op, args, kwargs, decompose):
        try:
            if (result := way()) is not NotImplemented:
                return result
        except UnknownValue:
            raise
        except Exception as error:
            errors.append(error)
        for rewind in rewinds:
            rewind()
    return _missing(op, args, kwargs, errors)


@functools.cache
def _fixed_places(op: Any) -> set[int]:
    takes_strides = op._opname.startswith("as_strided")
    return {k for k, a in enumerate(op._schema.arguments) if takes_strides or a.name in _FIXED}


def _ways(op: Any, args: Any, kwargs: Any, decompose: Decompose) -> Iterator[Callable[[], Any]]:
    if has_converter(op):
        yield functools.partial(_converted, op, args, kwargs)
    if len(lineage := session().lineage) < 12 and lineage.count(op) < 2:
        for rule in rules_for(op):
            yield functools.partial(_by_rule, op, rule, args, kwargs, decompose)


def _missing(op: Any, args: Any, kwargs: dict[str, Any], errors: list[Exception]) -> Any:
    reason = "it has no converter"
    if errors and isinstance(errors[0], Missing):
        if errors[0].op._opname != op._opname and f"needs {op}:" not in errors[0].reason:
            reason = f"it needs {errors[0].op}: {errors[0].reason}"
    elif errors and isinstance(errors[0], UnsupportedError):
        reason = str(errors[0]).split("\n")[0]
    elif errors and has_converter(op) and isinstance(errors[0], ValueError | IndexError):
        raise errors[0]
    elif errors:
        reason = f"PyTorch's rule for it failed ({errors[0]!r:.200})"
    if op is aten.as_strided.default and isinstance(errors[0], UnsupportedError):
        raise Missing(op, reason) from None  # An example has none of the memory around the view.
    try:
        node, _ = examples.node_for(op, args, kwargs)  # It raises what eager would.
    except UnsupportedError as error:
        raise Missing(op, str(error)) from None
    if session().lineage or not session().world.may_fall_back:
        raise Missing(op, reason) from (errors[0] if errors else None)
    result = in_pytorch.fall_back(op, args, kwargs, example(node))
    return _stopped(result, args) if session().stops_gradients else result


def _fixed(x: Any) -> Any:
    return int(x) if isinstance(x, Tracer) and x.weak else x


def _by_rule(op: Any, rule: Any, args: Any, kwargs: Any, decompose: Decompose) -> Any:
    with session().setting(lineage=[*session().lineage, op]):
        return decompose(rule, args, kwargs)


def _converted(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if op in _SETTLES:
        _SETTLES[op](*args, **kwargs)
    node, values = examples.node_for(op, args, kwargs)
    stops, refusal = session().stops_gradients, None
    for chosen in candidates(node):
        node.meta.update(converter=chosen, no_grad=stops)
        session().foreign_steps += not chosen.built_in
        try:
            with build.at_source(build.current_source()):  # Found once, for all of its nodes.
                _importer.run([node], values)
            break
        except UnsupportedError as error:
            refusal = refusal or error
    else:
        raise refusal or UnsupportedError("no converter accepts these arguments")
    result = mapped(lambda x: wrap(x, Form.PYTHON) if isinstance(x, Value) else x, values[node])
    if op is aten.copy_.default:
        return args[0]
    if node.meta["alias"]:
        return _stopped(result, args) if stops and op is not aten.detach.default else result
    unsure = any(_has_unsure_order(x) for x in values.values() if isinstance(x, Tracer))
    _lay_out(result, node.meta["val"], unsure and torch.Tag.pointwise in op.tags)
    return result


def _has_unsure_order(x: Tracer) -> bool:
    return x.ndim > 1 and not x.is_row_major() and x.known_strides() is None


def _lay_out(result: Any, like: Any, unsure: bool) -> None:
    """Note the order of a new tensor's memory, which decides whether a reshape of it is a view."""
    if isinstance(like, list):
        for pair in zip(result, like):
            _lay_out(*pair, unsure)
    elif isinstance(like, torch.Tensor) and like.ndim > 1:
        order = memory_order(like)
        if unsure or order is None:
            result.box.order = orders.UNSURE
        elif list(order) != sorted(order):
            result.box.order = tuple((axis, 1) for axis in reversed(order))


def detached(x: Tracer) -> Tracer:
    """A view through which no gradient flows."""
    if not is_inexact(x.dtype):
        return x

    def store(new: Value) -> Value:
        return untracked(x.value, new, not session().has_own_rule and session().trains)

    def again(real: Any) -> Any:
        return real.detach() if isinstance(real, torch.Tensor) else real

    return x.seen_as(stop_gradient, store, again)


direct("detach")(detached)


def _stopped(result: Any, args: Any) -> Any:
    """A result under `no_grad`. An operator that gives its very argument changes nothing."""
    first = args[0] if args else None
    return mapped(
        lambda x: detached(x) if isinstance(x, Tracer) and not x.weak and x is not first else x,
        result,
    )


class Rebound(list[Any]):
    """The result of an operator that points tensors at other memory: pairs of old and new."""


def _written(op: Any, pure: Any, args: Any, kwargs: dict[str, Any], decompose: Decompose) -> Any:
    """`x.add_(y)` or `add(x, y, out=z)`, as a pure operator and a copy."""
    declared = op._schema.arguments
    given = dict(zip((a.name for a in declared), args)) | kwargs
    targets = [given[a.name] for a in declared if a.alias_info and a.alias_info.is_write]
    outs = {a.name for a in declared if a.is_out}
    kwargs = {name: x for name, x in kwargs.items() if name not in outs}
    if outs and any(a.name == "dtype" and a.kwarg_only for a in pure._schema.arguments):
        kwargs["dtype"] = kwargs.get("dtype") or torch_dtype(targets[0].dtype)
    result = apply(pure, args, kwargs, decompose)
    if isinstance(targets[0], list):  # As in `_foreach_add_`.
        targets, parts = targets[0], result
    else:
        parts = list(result) if len(targets) > 1 else [result]
    is_resized = outs and all(0 in x.dims for x in targets)
    if is_resized:
        parts = [as_array(ops.cast(y.value, dtype=x.dtype)) for x, y in zip(targets, parts)]
    if is_resized or torch.Tag.inplace_view in op.tags:
        return Rebound(zip(targets, parts))
    for target, part in zip(targets, parts):
        have, want = torch_dtype(part.dtype), torch_dtype(target.dtype)
        if not np.can_cast(_category(have), _category(want)):
            message = f"result type {have} can't be cast to the desired output type {want}"
            raise TorchCheckError(located(message))
        if outs and part.ndim != target.ndim:
            raise UnsupportedError(
                located("an out= tensor must be empty, or of the result's shape")
            )
        apply(aten.copy_.default, (target, part), {}, decompose)
    return None if not op._schema.returns else targets[0] if len(targets) == 1 else tuple(targets)


def _category(dtype: torch.dtype) -> type:
    if dtype.is_complex or dtype.is_floating_point:
        return complex if dtype.is_complex else float
    return bool if dtype is torch.bool else int


@direct("reshape")
def reshaped(x: Tracer, shape: Any) -> Any:
    """A view where PyTorch surely gives one, a copy where it surely does not, and else neither."""
    result = td.reshape(x, list(shape))
    strides = x.known_strides() if result.copied is not None else None
    if strides is None or 0 in x.dims:
        return result
    trace = current()
    numbers = [[trace.example(n) for n in part] for part in (x.dims, strides, result.dims)]
    if any(None in part for part in numbers) or _can_be_viewed(*numbers):
        return result
    copy = as_array(result.value)
    ones = [ops.le(ops.size_value(n), 1) for n in x.dims if not isinstance(n, int)]
    if ones:  # With an axis of one element it may be a view after all.
        copy.box.may_be_part_of(x.box.owner, functools.reduce(ops.bit_or, ones))
    return copy


def _can_be_viewed(shape: Any, strides: Any, new: Any) -> bool:
    try:
        torch.empty_strided(shape, [abs(n) for n in strides], device="meta").view(new)
    except RuntimeError:
        return False
    return True


@direct("flatten.using_ints")
def _flatten(x: Tracer, start_dim: int = 0, end_dim: int = -1) -> Any:
    x, start = with_axis(x, start_dim)
    stop = axis_of(end_dim, x.ndim) + 1
    if stop <= start:
        raise TorchCheckError(located("flatten(): start_dim cannot come after end_dim"))
    merged = python_int(sizes.product(x.dims[start:stop]))
    return x if stop == start + 1 else reshaped(x, [*x.shape[:start], merged, *x.shape[stop:]])


@direct("broadcast_tensors")
def _broadcast(tensors: list[Tracer]) -> list[Any]:
    """PyTorch's rule imports SymPy, and every loss and distribution starts with this."""
    shape = [python_int(n) for n in broadcast_shapes(*(x.dims for x in tensors))]
    return [_converted(aten.expand.default, (x, shape), {}) for x in tensors]


@direct("dropout feature_dropout alpha_dropout feature_alpha_dropout")
def _idle_dropout(x: Tracer, p: Any, train: bool) -> Any:
    """It gives its very argument, so a write to the result reaches that."""
    is_known = not isinstance(p, Tracer) or current().can_decide(p.value)
    return x if not train or (is_known and p == 0) else NotImplemented


@direct("einsum")
def _rearranged(equation: str, operands: list[Tracer], **_: Any) -> Any:
    """With one operand and nothing to add up, as in `"ii->i"`, it gives a view."""
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    is_view = set(given) == set(wanted) if arrow else len(set(own := given.strip("."))) == len(own)
    return np.einsum(equation, *operands) if is_view and len(operands) == 1 else NotImplemented


@direct("contiguous")
def _contiguous(x: Tracer, *, memory_format: Any = torch.contiguous_format) -> Any:
    if memory_format is torch.contiguous_format:
        return contiguous(x, "C")
    turned = td.moveaxis(x, 1, -1)
    dense = contiguous(turned, "C")
    return x if dense is turned else td.moveaxis(dense, -1, 1)


# The converters of these read a size from the example, so a guard must hold it.


@_table(_SETTLES, "squeeze.default squeeze.dim squeeze.dims")
def _settle_ones(x: Tracer, dim: Any = None) -> None:
    for axis in axes_of(dim if x.ndim else None, x.ndim):
        is_one = ops.eq(ops.size_value(x.dims[axis]), 1)
        if current().can_decide(is_one):
            current().concrete(is_one)


@_table(_SETTLES, "split.Tensor")
def _settle_parts(x: Tracer, length: Any, dim: int = 0) -> None:
    if x.ndim and length != 0:
        total = x.shape[dim]
        count = -(-examples.guessed(x.dims[dim]) // examples.guessed(size_of(length)))
        if not (bool((count - 1) * length < total) and bool(total <= count * length)):
            raise UnsupportedError("the number of parts is not known")


@_table(_SETTLES, "unbind.int")
def _settle_length(x: Tracer, dim: int = 0) -> None:
    if x.ndim:
        int(x.shape[dim])


@_table(_SETTLES, "as_strided.default as_strided_scatter.default")
def _settle_memory(x: Tracer, *rest: Any) -> None:
    current().order_matters = True
    is_own = x.is_whole and x.box not in current().world.arrays  # Else it may have an offset.
    if not x.lies_in("C") or (isinstance(rest[-1], int) and not is_own):
        raise UnsupportedError("the tensor is a view, or is not contiguous")
    for n in examples.sizes_in(examples.tracers_in((x, rest))):
        int(python_int(n))


@_table(_SETTLES, "linalg_solve.default _linalg_solve_ex.default")
def _settle_sides(a: Tracer, b: Tracer, **_: Any) -> None:
    if b.ndim == a.ndim - 1 > 1:
        all(m == n for m, n in zip(a.shape, b.shape))
