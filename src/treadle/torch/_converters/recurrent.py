"""`nn.RNN`, `nn.GRU` and `nn.LSTM`, each layer and direction a loop of any length."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import treadle as td
from treadle.library.nn import recurrent
from treadle.library.nn.activations import relu, sigmoid
from treadle.torch._converters.arguments import decline_if, working
from treadle.torch._registry import converts
from treadle.tracing.tracer import Tracer

# From `[time, batch, features]`, the state, the weights and the direction to outputs and state.
Layer = Callable[[Any, list[Any], list[Any], bool], tuple[Any, Sequence[Any]]]


def _gates(x: Any, h: Any, w_ih: Any, w_hh: Any, b_ih: Any, b_hh: Any) -> Any:
    both = x @ w_ih.T + h @ w_hh.T
    return both if b_ih is None else both + (b_ih + b_hh)


def _plain(activation: Any, xs: Any, state: list[Any], weights: list[Any], reverse: bool) -> Any:
    def step(h: Any, x: Any) -> tuple[Any, Any]:
        h = activation(_gates(x, h, *weights))
        return h, h

    h, outputs = td.scan(step, state[0], xs, reverse=reverse)
    return outputs, [h]


def _gru(xs: Any, state: list[Any], weights: list[Any], reverse: bool) -> Any:
    outputs, h = recurrent.gru(xs, state[0], *weights, reverse=reverse)
    return outputs, [h]


def _lstm(xs: Any, state: list[Any], weights: list[Any], reverse: bool) -> Any:
    if len(weights) == 4:
        return recurrent.lstm(xs, state, *weights, reverse=reverse)

    def projected(state: list[Any], x: Any) -> tuple[Any, Any]:
        gates = _gates(x, state[0], *weights[:4]).reshape(x.shape[0], 4, state[1].shape[1])
        write, keep, candidate, read = (gates[:, k] for k in range(4))
        c = sigmoid(keep) * state[1] + sigmoid(write) * td.tanh(candidate)
        h = (sigmoid(read) * td.tanh(c)) @ weights[4].T
        return [h, c], h

    state, outputs = td.scan(projected, state, xs, reverse=reverse)
    return outputs, state


def _stack(layer: Layer, x: Any, first: Any, parameters: Sequence[Tracer], *settings: Any) -> Any:
    biased, layers, dropout, train, both_ways, batch_first = settings
    decline_if(dropout and train and layers > 1, "dropout")
    states = [working(h) for h in (first if isinstance(first, tuple | list) else [first])]
    x, ways = working(x.swapaxes(0, 1) if batch_first else x), 1 + both_ways
    count, finals = len(parameters) // (layers * ways), []
    for level in range(layers):
        outputs = []
        for k in range(level * ways, (level + 1) * ways):
            weights = [working(w) for w in parameters[k * count : (k + 1) * count]]
            weights[2:2] = [] if biased else [None, None]
            output, final = layer(x, [h[k] for h in states], weights, k % ways == 1)
            outputs.append(output)
            finals.append(final)
        x = td.concatenate(outputs, -1)
    return [x.swapaxes(0, 1) if batch_first else x, *map(td.stack, zip(*finals))]


converts("rnn_tanh.input")(functools.partial(_stack, functools.partial(_plain, td.tanh)))
converts("rnn_relu.input")(functools.partial(_stack, functools.partial(_plain, relu)))
converts("gru.input")(functools.partial(_stack, _gru))
converts("lstm.input")(functools.partial(_stack, _lstm))
