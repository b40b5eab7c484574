"""Recurrent layers over `[time, ..., features]`, with PyTorch's weight layout and gate order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from treadle.errors import ShapeError, located
from treadle.graph import formula as f
from treadle.graph import ops
from treadle.graph.formula import Term
from treadle.graph.ir import Value
from treadle.graph.sizes import Size
from treadle.library.nn.activations import logistic
from treadle.library.nn.arguments import finished, float_type, working
from treadle.library.registry import compiled
from treadle.tracing.operands import broadcast_to, conform, describe
from treadle.tracing.regions import keep_symbolic

# From the input's gates, the state's gates and the state to the next state, whose first is `h`.
Cell = Callable[[list[Term], list[Term], list[Term]], list[Term]]


def _layer(
    cell: Cell,
    gates: int,
    x: Any,
    state: Sequence[Any],
    parameters: Sequence[Any],
    batch_first: bool,
    reverse: bool,
) -> list[Any]:
    """Every step's `h`, then the last state."""
    dtype = float_type(x, *state, *parameters)
    xs, w_ih, w_hh = (working(a, dtype) for a in (x, *parameters[:2]))
    if xs.rank < 2 or (w_ih.rank, w_hh.rank) != (2, 2):
        shapes = ", ".join(describe(a.shape) for a in (xs, w_ih, w_hh))
        raise ShapeError(located(f"expected a sequence and two weight matrices, not {shapes}"))
    xs = xs.moved(-2, 0) if batch_first else xs
    (steps, *batch, features), size = xs.shape, w_hh.shape[1]
    keep_symbolic(steps)

    def projection(w: Term, bias: Any, width: Size, name: str) -> Callable[[Term], list[Term]]:
        rows, what = gates * size, f"w_{name} must have shape ({gates} * hidden, its input's size)"
        w = Term(conform(w.value, (rows, width), what)).mT
        shift = None
        if bias is not None:
            what = f"b_{name} must have shape ({gates} * hidden,)"
            shift = Term(conform(working(bias, dtype).value, (rows,), what))

        def project(a: Term) -> list[Term]:
            joined = a @ w if batch else (a.new_axis(0) @ w).pick(0, 0)
            joined = joined if shift is None else joined + shift
            return [joined.narrow(-1, k * size, size) for k in range(gates)]

        return project

    of_input = projection(w_ih, parameters[2], features, "ih")
    of_state = projection(w_hh, parameters[3], size, "hh")

    def step(index: Size, carries: list[Value]) -> list[Value]:
        old = [Term(carry) for carry in carries]
        new = cell(of_input(xs.pick(0, index)), of_state(old[0]), old)
        return [part.value for part in (*new, new[0])]

    what = "cannot broadcast the initial state from"
    given = (working(0.0 if part is None else part, dtype).value for part in state)
    first = [broadcast_to(part, (*batch, size), what) for part in given]
    *last, outputs = map(Term, ops.loop(steps, first, step, reverse=bool(reverse)))
    return [finished(a, dtype) for a in (outputs.moved(0, -2) if batch_first else outputs, *last)]


def _gru_cell(a: list[Term], b: list[Term], state: list[Term]) -> list[Term]:
    reset, keep = logistic(a[0] + b[0]), logistic(a[1] + b[1])
    candidate = f.tanh(a[2] + reset * b[2])
    return [candidate + keep * (state[0] - candidate)]


def _lstm_cell(a: list[Term], b: list[Term], state: list[Term]) -> list[Term]:
    write, keep, candidate, read = (p + q for p, q in zip(a, b))
    memory = logistic(keep) * state[1] + logistic(write) * f.tanh(candidate)
    return [logistic(read) * f.tanh(memory), memory]


@compiled
def gru(
    x: Any,
    h: Any,
    w_ih: Any,
    w_hh: Any,
    b_ih: Any = None,
    b_hh: Any = None,
    *,
    batch_first: bool = False,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """One GRU layer from the state `h` (None for zeros). Returns every state, and the last."""
    weights = (w_ih, w_hh, b_ih, b_hh)
    outputs, h = _layer(_gru_cell, 3, x, [h], weights, batch_first, reverse)
    return outputs, h


@compiled
def lstm(
    x: Any,
    state: Any,
    w_ih: Any,
    w_hh: Any,
    b_ih: Any = None,
    b_hh: Any = None,
    *,
    batch_first: bool = False,
    reverse: bool = False,
) -> tuple[Any, tuple[Any, Any]]:
    """One LSTM layer from `(h, c)` (None for zeros). Returns every `h`, and the last state."""
    if state is not None and not (isinstance(state, tuple | list) and len(state) == 2):
        raise TypeError(located("the state of an LSTM is a pair (h, c), or None"))
    weights = (w_ih, w_hh, b_ih, b_hh)
    outputs, h, c = _layer(_lstm_cell, 4, x, state or (None, None), weights, batch_first, reverse)
    return outputs, (h, c)
