"""The methods of ufuncs: `reduce`, `accumulate`, `reduceat`, `outer` and `at`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from treadle.errors import TraceError
from treadle.graph import ops, sizes
from treadle.graph.dtypes import BOOL, DType, kind
from treadle.graph.formula import Term
from treadle.graph.ir import Value
from treadle.graph.sizes import Size
from treadle.graph.window import Window
from treadle.library.arguments import (
    as_array,
    as_integers,
    common_type,
    flat,
    long_enough,
    refuse,
)
from treadle.library.elements.elementwise import in_float32, is_nan
from treadle.library.memory_order import with_numpys_order
from treadle.library.ndarray import indexing
from treadle.library.storing import stored
from treadle.library.summaries.reductions import (
    combiner,
    reduced_axes,
    reduction,
    restore_axes,
    running,
    scan_along,
    sum_type,
)
from treadle.library.ufuncs import METHODS, Ufunc, deliver
from treadle.tracing.operands import axis_of, broadcast_to, lift, require, supported, value_of
from treadle.tracing.tracer import wrap
from treadle.transforms.partials import length, with_slopes_of
from treadle.transforms.squares import unit_for

# The ufuncs that the `reduce` and `scatter` primitives can combine with.
_PRIMITIVE: dict[np.ufunc, str] = {
    np.add: "add",
    np.multiply: "mul",
    np.maximum: "maximum",
    np.minimum: "minimum",
    np.logical_and: "bit_and",
    np.logical_or: "bit_or",
    np.logical_xor: "bit_xor",
    np.bitwise_and: "bit_and",
    np.bitwise_or: "bit_or",
    np.bitwise_xor: "bit_xor",
}


def _ufunc_method(function: Callable[..., Any]) -> Callable[..., Any]:
    METHODS[function.__name__] = with_numpys_order(f"ufunc.{function.__name__}", function)
    return function


def _operand(ufunc: Ufunc, array: Any, dtype: Any, out: Any) -> Value:
    """The array, in the type that the ufunc combines two of its elements in."""
    if (ufunc.original.nin, ufunc.original.nout) != (2, 1):
        refuse("only a ufunc of two operands and one result can reduce", ValueError)
    if ufunc.original in (np.add, np.multiply):
        return value_of(array, sum_type(array, dtype, out))
    x = as_array(array, common_type(array, out) if dtype is None and out is not None else dtype)
    types: tuple[DType, ...] = ufunc.resolve([x, x])
    if len(set(types)) > 1 and ufunc.original not in _PRIMITIVE:
        refuse(f"{ufunc.__name__} cannot reduce an array of {x.dtype}", TraceError)
    return value_of(x, supported(types[-1]))


def _log_of_total(x: Value, axes: tuple[int, ...], exp: ops.Elementwise, scale: float) -> Value:
    """`logaddexp.reduce`. The largest term, a 1, is left out of the sum for `log1p` to add."""
    peak = ops.reduce(x, "maximum", axes)
    spread = ops.broadcast(restore_axes(peak, axes, True), x.shape)
    is_peak = ops.eq(x, spread)
    is_infinite_peak = ops.bit_and(is_peak, ops.eq(ops.absolute(x), np.inf))
    terms = exp(ops.select(is_infinite_peak, 0, ops.sub(x, spread)))
    ones = ops.cast(is_peak, dtype=x.dtype)
    ties = ops.maximum(ops.sub(ops.reduce(ones, "add", axes), 1), 0)
    rest = ops.add(ops.reduce(ops.sub(terms, ones), "add", axes), ties)
    return ops.add(peak, ops.mul(ops.log1p(rest), scale))


def _in_order(ufunc: Ufunc, x: Value, mask: Value, axes: tuple[int, ...], initial: Any) -> Value:
    """A reduction that takes one slice after another."""
    rest = [k for k in range(x.rank) if k not in axes]
    shape = (sizes.product(x.shape[k] for k in axes), *(x.shape[k] for k in rest))
    x, mask = (ops.reshape(ops.transpose(z, [*axes, *rest]), shape) for z in (x, mask))
    skipped = int(initial is None)
    if skipped:
        message = f"zero-size array to reduction operation {ufunc.__name__} which has no identity"
        x = long_enough(x, 0, 1, message)
    start = (
        ops.pick(x, 0, 0) if skipped else broadcast_to(stored(initial, x.dtype, True), shape[1:])
    )

    def step(index: Size, total: list[Value]) -> list[Value]:
        new, wanted = (ops.pick(z, 0, index + skipped) for z in (x, mask))
        return [ops.select(wanted, ufunc.build(total[0], new), total[0])]

    return ops.loop(sizes.positive(shape[0] - skipped), [start], step)[0]


def _reduced(ufunc: Ufunc, x: Value, axes: tuple[int, ...], initial: Any, where: Any) -> Value:
    original, identity = ufunc.original, ufunc.original.identity
    if original in _PRIMITIVE:
        return reduction(_PRIMITIVE[original], x, axes, False, initial, where)
    if where is not True and initial is None and identity is None:
        refuse(f"{ufunc.__name__} has no identity, so a where mask needs an initial", ValueError)
    mask = broadcast_to(value_of(where, BOOL), x.shape)
    if original in (np.fmax, np.fmin) and initial is None:
        how = original.__name__[1:] + "imum"
        if kind(x.dtype) not in "fc":
            return reduction(how, x, axes)
        worst = ops.identity(how, np.dtype(float)).item()
        found = reduction(how, ops.select(is_nan(x), worst, x), axes)
        return ops.select(ops.reduce(is_nan(x), "bit_and", axes), np.nan, found)
    if original in (np.logaddexp, np.logaddexp2):
        base = (ops.exp, 1.0) if original is np.logaddexp else (ops.exp2, 1 / np.log(2))
        terms = ops.select(mask, x, -np.inf)
        total = wrap(in_float32(lambda z: _log_of_total(z, axes, *base))(terms))
        return value_of(total if initial is None else ufunc(as_array(initial, x.dtype), total))
    if len(axes) > 1 and identity is None and original not in (np.fmax, np.fmin):
        refuse(f"{ufunc.__name__} is not reorderable, so it reduces one axis at most", ValueError)
    result = _in_order(ufunc, x, mask, axes, identity if initial is None else initial)
    if original is np.hypot:  # A step from a total of zero has a kink that the whole has not.
        unit = unit_for(Term(result))
        sides = (Term(ops.select(mask, x, 0)) / Term(restore_axes(unit.value, axes, True))).value
        first = Term(value_of(0 if initial is None else initial, x.dtype)) / unit
        squares = Term(ops.reduce(ops.mul(sides, sides), "add", axes)) + first * first
        return with_slopes_of(Term(result), unit * length(squares)).value
    return result


@_ufunc_method
def reduce(
    ufunc: Ufunc,
    array: Any,
    axis: Any = 0,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    x = _operand(ufunc, array, dtype, out)
    axes = reduced_axes(axis, x.rank)
    result = restore_axes(_reduced(ufunc, x, axes, initial, where), axes, keepdims)
    return deliver(result, out, "unsafe")


@_ufunc_method
def accumulate(ufunc: Ufunc, array: Any, axis: Any = 0, dtype: Any = None, out: Any = None) -> Any:
    x = _operand(ufunc, array, dtype, out)
    k, how = axis_of(axis, x.rank), _PRIMITIVE.get(ufunc.original)
    if how is None or kind(x.dtype) == "c":
        return deliver(scan_along(ufunc.build, x, k), out, "unsafe")
    return deliver(running(how, x, k), out, "unsafe")


@_ufunc_method
def reduceat(
    ufunc: Ufunc, array: Any, indices: Any, axis: Any = 0, dtype: Any = None, out: Any = None
) -> Any:
    x, starts = _operand(ufunc, array, dtype, out), as_integers(indices)
    if starts.rank != 1:
        refuse("the indices of reduceat must have one axis")
    k = axis_of(axis, x.rank)
    limit = ops.size_value(x.shape[k])
    inside = ops.bit_and(ops.le(0, starts), ops.lt(starts, limit))
    zero = require(inside, IndexError, "an index of reduceat is out of bounds for size {}", limit)
    bounds = ops.concat([starts, ops.broadcast(limit, [1])], 0)

    def segment(index: Size, _: list[Value]) -> list[Value]:
        start, stop = (ops.as_size(ops.pick(bounds, 0, index + j)) for j in (0, 1))
        part = ops.narrow(x, k, start + zero, sizes.maximum(stop - start, 1))
        return [_reduced(ufunc, part, (k,), None, True)]

    return deliver(ops.move_axis(ops.loop(starts.shape[0], [], segment)[0], 0, k), out, "unsafe")


@_ufunc_method
def outer(ufunc: Ufunc, A: Any, B: Any, /, **options: Any) -> Any:
    a, b = as_array(A), as_array(B)
    return ufunc(a.reshaped((*a.dims, *[1] * b.ndim)), b, **options)


@_ufunc_method
def at(ufunc: Ufunc, a: Any, indices: Any, b: Any = None, /) -> None:
    if ufunc.original.nin != 1 + (b is not None) or ufunc.original.nout != 1:
        refuse(f"{ufunc.__name__}.at was given the wrong number of operands", ValueError)
    chosen = indexing.select(lift(a), indices)
    view, others = chosen.view, [] if b is None else [as_array(b)]
    if chosen.indices is None:
        ufunc(view, *others, out=view, casting="unsafe")
        return
    types = ufunc.resolve([view, *others])
    operands = [broadcast_to(value_of(x, types[1]), chosen.shape) for x in others]
    how = _PRIMITIVE.get(ufunc.original)
    if ufunc.original is np.subtract:
        how, operands = "add", [ops.neg(operands[0])] if types[1] == view.dtype else operands
    if how is not None and set(types) == {view.dtype} and (kind(view.dtype) != "c" or how == "add"):
        view.assign(ops.scatter(view.value, operands[0], chosen.indices, combiner(how, view.dtype)))
        return
    columns, operands = [flat(x) for x in chosen.indices], [flat(x) for x in operands]

    def step(index: Size, state: list[Value]) -> list[Value]:
        place = Window((), tuple(ops.as_size(ops.pick(x, 0, index)) for x in columns), ())
        old = ops.cast(ops.view(state[0], place), dtype=types[0])
        new = ufunc.build(old, *(ops.pick(x, 0, index) for x in operands))
        return [ops.update(state[0], ops.cast(new, dtype=view.dtype), place)]

    view.assign(ops.loop(columns[0].shape[0], [view.value], step, hints=ops.Hints(scalar=True))[0])
