"""`lfilter` and `sosfilt` of `scipy.signal`, in its transposed direct form and its order."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from treadle.graph import formula as f
from treadle.graph import ops, sizes
from treadle.graph.dtypes import FLOAT32, DType
from treadle.graph.formula import Term
from treadle.graph.ir import Value
from treadle.graph.sizes import Size
from treadle.graph.window import Window
from treadle.library.arguments import as_array, as_vector, common_type, long_enough, refuse
from treadle.library.memory_order import with_numpys_order
from treadle.tracing.dispatch import FUNCTIONS
from treadle.tracing.operands import axis_of, broadcast_to, conform, require, value_of
from treadle.tracing.regions import keep_symbolic
from treadle.tracing.tracer import wrap


def _type(*arrays: Any, least: Any = np.bool) -> DType:
    dtype = np.result_type(common_type(*(x for x in arrays if x is not None)), least)
    if dtype.char not in "fdFD":
        refuse(f"a filter cannot work in {dtype}", NotImplementedError)
    return dtype


def _signal(x: Any, axis: Any, dtype: DType) -> tuple[Term, int]:
    """The signal with its time first, and where that axis was."""
    signal = Term(value_of(x, dtype))
    if not signal.rank:
        refuse("the signal must have at least one axis", ValueError)
    axis = axis_of(axis, signal.rank)
    keep_symbolic(signal.shape[axis])
    return signal.moved(axis, 0), axis


def _padded(x: Term, before: Size, after: Size, fill: float = 0) -> Term:
    ends = [Term(ops.full((n, *x.shape[1:]), fill, x.dtype)) for n in (before, after)]
    return f.concat([ends[0], x, ends[1]], 0)


def _finite_response(b: Term, x: Term, state: Term) -> tuple[Term, Term]:
    """A convolution, as sums over sliding windows."""
    (taps,), count, order = b.shape, x.shape[0], state.shape[0]
    whole = Window.whole((wide := _padded(x, order, order)).shape)
    shape = (count + order, *x.shape[1:], taps)
    windows = Term(
        ops.view(wide.value, Window(shape, whole.starts, (*whole.steps, whole.steps[0])))
    )
    full = (windows * b.narrow(0, taps - 1, taps, -1)).reduce("add", -1) + _padded(state, 0, count)
    return full.narrow(0, 0, count), full.narrow(0, count, order)


def _recurrence(b: Term, a: Term, x: Term, state: Term) -> tuple[Term, Term]:
    order = state.shape[0]
    b, a = (_padded(c, 0, sizes.positive(order + 1 - c.shape[0])) for c in (b, a))
    feed, back = (c.narrow(0, 1, order).reshape(order, *[1] * (x.rank - 1)) for c in (b, a))

    def step(t: Size, carries: list[Value]) -> list[Value]:
        z, sample = Term(carries[0]), x.pick(0, t)
        y = z.pick(0, 0) + b.pick(0, 0) * sample
        later = _padded(z.narrow(0, 1, order - 1), 0, 1, -0.0)
        return [(later + sample * feed - y * back).value, y.value]

    last, ys = ops.loop(x.shape[0], [state.value], step)
    return Term(ys), Term(last)


def lfilter(b: Any, a: Any, x: Any, axis: Any = -1, zi: Any = None) -> Any:
    b, a = as_vector(b, "b"), as_vector(a, "a")
    has_poles = bool(a.size > 1)
    dtype = _type(b, a, x, zi, least=FLOAT32 if has_poles else np.bool)
    message = "a filter needs at least one coefficient in b and in a"
    top, bottom = (Term(long_enough(value_of(c, dtype), 0, 1, message, ValueError)) for c in (b, a))
    signal, axis = _signal(x, axis, dtype)
    longest = sizes.maximum(top.shape[0], bottom.shape[0])
    order = sizes.positive(longest - 2) + 1 if has_poles else sizes.positive(top.shape[0] - 1)
    shape = (order, *signal.shape[1:])
    if zi is None:
        state = Term(ops.full(shape, 0, dtype))
    elif as_array(zi).ndim != signal.rank:
        refuse("zi must have as many axes as x", ValueError)
    else:
        given = Term(value_of(zi, dtype)).moved(axis, 0).value
        given = conform(given, (order, *given.shape[1:]), "zi needs a value for each delay")
        state = Term(broadcast_to(given, shape, "zi does not fit x: cannot broadcast"))
    lead = bottom.pick(0, 0)
    if has_poles:
        require(lead.ne(0).value, ValueError, "the first coefficient of a must not be zero")
        results = _recurrence(top / lead, bottom / lead, signal, state)
    else:
        results = _finite_response(top / lead, signal, state)
    y, last = (wrap(z.moved(0, axis).value) for z in results)
    return y if zi is None else (y, last)


def sosfilt(sos: Any, x: Any, axis: Any = -1, zi: Any = None) -> Any:
    sos, dtype = np.atleast_2d(as_array(sos)), _type(sos, x, zi)
    if sos.ndim != 2:
        refuse("sos must have two axes", ValueError)
    count = operator.index(sos.shape[0])  # Each section has its own registers.
    table = Term(conform(value_of(sos, dtype), (count, 6), "sos needs six columns"))
    require(table.pick(1, 3).eq(1).value, ValueError, "sos[:, 3] should be all ones")
    signal, axis = _signal(x, axis, dtype)
    rest = signal.shape[1:]
    shape = (count, *rest[:axis], 2, *rest[axis:])
    given = ops.full(shape, 0, dtype) if zi is None else value_of(zi, dtype)
    state = Term(conform(given, shape, "zi needs two values for each section")).moved(axis + 1, 1)
    sections = [[table.pick(0, k).pick(0, j) for j in range(6)] for k in range(count)]

    def step(t: Size, carries: list[Value]) -> list[Value]:
        sample, delays, new = signal.pick(0, t), map(Term, carries), []
        for b0, b1, b2, _, a1, a2 in sections:
            y = b0 * sample + next(delays)
            new += [b1 * sample - a1 * y + next(delays), b2 * sample - a2 * y]
            sample = y
        return [z.value for z in (*new, sample)]

    start = [state.pick(0, k).pick(0, j).value for k in range(count) for j in range(2)]
    *last, ys = map(Term, ops.loop(signal.shape[0], start, step))
    y = wrap(ys.moved(0, axis).value)
    if zi is None:
        return y
    state = f.stack(last, 0).reshape(count, 2, *rest) if last else state
    return y, wrap(state.moved(1, axis + 1).value)


def _register() -> None:
    from scipy import signal

    FUNCTIONS[signal.lfilter] = with_numpys_order("lfilter", lfilter, False)
    FUNCTIONS[signal.sosfilt] = with_numpys_order("sosfilt", sosfilt, False)


FUNCTIONS.when_imported("scipy.signal", _register)
