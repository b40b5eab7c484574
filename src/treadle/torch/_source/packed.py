"""Packed sequences, of any lengths. A recurrent layer runs over them padded, under a mask."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

import treadle as td
from treadle.graph import ops
from treadle.torch._converters.arguments import converted, demand
from treadle.torch._importer import as_array
from treadle.torch._source.calling import call
from treadle.torch._source.methods import SPECIAL
from treadle.torch._source.tensor import Tensor
from treadle.tracing.operands import lift
from treadle.tracing.regions import keep_symbolic


def _pack(input: Any, lengths: Any, batch_first: bool) -> Any:
    x, lengths = lift(call(torch.transpose, input, 0, int(batch_first))), lift(lengths)
    demand(lengths.shape[0] == x.shape[1], "there must be one length for each sequence")
    demand(lengths > 0, "the length of every sequence has to be greater than 0")
    demand(lengths <= x.shape[0], "a length is greater than the padded sequences are long")
    demand(lengths[:-1] >= lengths[1:], "`lengths` must be in decreasing order if enforce_sorted")
    keep_symbolic(x.dims[0])
    inside = td.arange(x.shape[0])[:, None] < lengths
    return Tensor(x[inside]), Tensor(as_array(td.sum(inside, 1)[: lengths[0]]))


def _padded(data: Any, batch_sizes: Any, batch: Any, value: Any = 0) -> tuple[Any, Any]:
    """`[time, batch, ...]`, and which of its places are in a sequence."""
    inside = td.arange(batch) < batch_sizes[:, None]
    places = (td.cumsum(batch_sizes) - batch_sizes)[:, None] + td.arange(batch)
    picked = data[td.where(inside, places, 0)]
    wide = inside.reshape(*inside.shape, *[1] * (data.ndim - 1))
    return td.where(wide, picked, converted(value, data.dtype)), inside


def _pad(data: Any, batch_sizes: Any, batch_first: bool, value: Any, total_length: Any) -> Any:
    counts = lift(batch_sizes)
    missing = ops.maximum(lift(total_length - counts.shape[0]).value, 0)
    counts = td.concatenate([counts, td.zeros(as_array(missing).item(), counts.dtype)])
    padded, inside = _padded(lift(call(torch.alias_copy, data)), counts, counts[0].item(), value)
    padded = call(torch.transpose, Tensor(padded), 0, int(batch_first))
    return padded, Tensor(td.sum(inside, 0))


def _layer(cell: Any, xs: Any, inside: Any, state: Any, weights: Any, reverse: bool) -> Any:
    def step(state: list[Any], given: Any) -> tuple[Any, Any]:
        new = cell(given[0], state, weights)
        kept = [call(torch.where, given[1][:, None], a, b) for a, b in zip(new, state)]
        return kept, new[0]

    return td.scan(step, state, (xs, inside), reverse=reverse)


def _recurrent(original: Any, cell: Callable[..., Any], *args: Any) -> Any:
    if not (isinstance(args[1], Tensor) and args[1].dtype is torch.int64):
        return call(original, *args)
    data, batch_sizes, first, weights, biased, layers, dropout, train, both_ways = args
    states = list(first) if isinstance(first, tuple | list) else [first]
    layers, ways, finals = int(layers), 1 + both_ways, []
    count = len(weights) // (layers * ways)
    for level in range(layers):
        data = call(torch.dropout, data, dropout, train) if level else data
        xs, inside = map(Tensor, _padded(lift(data), lift(batch_sizes), states[0].shape[1]))
        outputs = []
        for k in range(level * ways, (level + 1) * ways):
            own = list(weights[k * count : (k + 1) * count])
            own[2:2] = [] if biased else [None, None]
            final, output = _layer(cell, xs, inside, [h[k] for h in states], own, k % ways == 1)
            outputs.append(output)
            finals.append(final)
        data = call(torch.cat, outputs, -1)[inside]
    return data, *(call(torch.stack, each) for each in zip(*finals))


def _lstm_cell(x: Any, state: list[Any], weights: list[Any]) -> Any:
    if len(weights) == 4:
        return call(torch.lstm_cell, x, state, *weights)
    linear = functools.partial(call, torch.nn.functional.linear)
    gates = linear(x, weights[0], weights[2]) + linear(state[0], weights[1], weights[3])
    write, keep, candidate, read = gates.chunk(4, 1)
    c = keep.sigmoid() * state[1] + write.sigmoid() * candidate.tanh()
    return linear(read.sigmoid() * c.tanh(), weights[4]), c


def _with_one_state(cell: Any, x: Any, state: list[Any], weights: list[Any]) -> Any:
    return [call(cell, x, state[0], *weights)]


SPECIAL[torch._pack_padded_sequence] = _pack
SPECIAL[torch._pad_packed_sequence] = _pad
SPECIAL[torch.lstm] = functools.partial(_recurrent, torch.lstm, _lstm_cell)
for _name in ("gru", "rnn_tanh", "rnn_relu"):
    _cell = functools.partial(_with_one_state, getattr(torch, f"{_name}_cell"))
    SPECIAL[getattr(torch, _name)] = functools.partial(_recurrent, getattr(torch, _name), _cell)
