"""Layers that repeat are compiled once, and still mean what they did."""

import os
import random

import numpy as np
import pytest
from support import agrees, assert_same, normal, schedule_of

import treadle as td

DEPTH = 14


def calls(compiled, *args):
    """How often the one subgraph is called."""
    called = [node.params.get("subgraph") for node in schedule_of(compiled, *args).graph.walk()]
    (subgraph,) = set(filter(None, called))
    return called.count(subgraph)


def layer(x, w, past, gain):
    x = x / np.sqrt((x * x).mean(-1, keepdims=True) + gain)
    seen = np.concatenate([past, x @ w])
    weights = np.exp(x @ seen.T / 8) * np.sqrt(1.0 + np.arange(len(x)))[:, None]
    return x + np.tanh(weights @ seen / weights.sum(-1, keepdims=True)) * gain, seen


def model(x, weights, pasts, gains):
    kept = []
    for w, past, gain in zip(weights, pasts, gains):
        x, seen = layer(x, w, past, gain)
        kept.append(seen)
    return x, kept


def arguments(rows=3):
    weights = [normal(8, 8, seed=k) / 3 for k in range(DEPTH)]
    pasts = [normal(k + rows, 8, seed=-k % 99) for k in range(DEPTH)]
    return normal(rows, 8), weights, pasts, [0.5 + k / 9 for k in range(DEPTH)]


def test_layers_with_their_own_weights_sizes_and_results_share_a_subgraph():
    compiled = agrees(model, *arguments(), tolerance=1e-10, dynamic=True)
    assert_same(compiled(*arguments(5)), model(*arguments(5)), 1e-10)
    assert calls(compiled, *arguments(5)) >= DEPTH - 1


def test_a_failure_in_a_late_layer_is_raised_with_its_line():
    def picking(x, weights, rows):
        for w, row in zip(weights, rows):
            x = np.tanh(x @ w) + np.cos(x[row]) * np.sin(x).sum(0) / (1 + x * x)
        return x

    x, weights = arguments()[:2]
    rows = [np.int64(k % 3) for k in range(DEPTH)]
    compiled = agrees(picking, x, weights, rows, tolerance=1e-8)
    assert calls(compiled, x, weights, rows) >= DEPTH - 1
    with pytest.raises(IndexError, match=r"(?s)index 7 .*x\[row\]"):
        compiled(x, weights, [*rows[:9], np.int64(7), *rows[10:]])


@pytest.mark.parametrize(
    ("store", "freeze"), [(np.float32, True), (td.quantize, True), (td.quantize, False)]
)
def test_layers_that_write_their_caches_and_have_their_own_constants_share_a_subgraph(
    store, freeze
):
    weights = [store(normal(32, 32, seed=k) / 6) for k in range(DEPTH)]
    gains = [np.float32(normal(32, seed=k + DEPTH)) for k in range(DEPTH)]

    def decode(x, caches, at):
        for w, gain, cache in zip([*weights], gains, caches):
            cache[at] = x @ w.T * gain
            scores = np.exp(cache[: at + 1] @ x / 32)
            x = np.tanh(x + scores @ cache[: at + 1] / scores.sum()) / (1 + x * x)
        return x

    caches = [np.float32(normal(5, 32, seed=k)) for k in range(DEPTH)]
    given = np.float32(normal(32)), caches, 3
    compiled = agrees(decode, *given, tolerance=1e-4, freeze=freeze)
    assert calls(compiled, *given) >= DEPTH - 2
    for kernel in compiled.explain(*given).kernels:  # No cache is copied, and no matrix decoded.
        assert kernel.shape != "[5, 32]" and "shift_left" not in kernel.operations


def _written(x, w, state):
    state[1:2] += x[:1]
    return x + state[:1]


def _kept(x, w, state):
    before = state[:1].copy()
    state[:1] = x[-1:]
    return x + before * state[2]


def _looped(x, w, state):
    x = x.copy()
    for t in range(1, len(x)):
        x[t] += x[t - 1] / 2
    return x


STEPS = [
    lambda x, w, state: x - x.max(-1, keepdims=True),
    lambda x, w, state: (w @ x.T).T,
    lambda x, w, state: x * float(x.mean()),
    lambda x, w, state: x if x.sum() > 0 else np.cos(x),
    lambda x, w, state: x + x[x > 0].sum() / 9,
    lambda x, w, state: (x * np.exp(1j * x)).real,
    lambda x, w, state: x[::-1] + state.mean(0),
    lambda x, w, state: x.reshape(-1, 2, 4).transpose(0, 2, 1).reshape(-1, 8) + 1,
    lambda x, w, state: x + np.eye(8)[1] * np.arange(len(x))[:, None],
    _written,
    _kept,
    _looped,
]


@pytest.mark.parametrize("seed", range(int(os.environ.get("TREADLE_FUZZ_CASES", "1"))))
def test_random_layers(seed):
    rng = random.Random(seed)
    steps, kept = rng.choices(STEPS, k=4), "".join(rng.choices("+---", k=DEPTH))

    def stack(x, weights, states):
        found = []
        for k, (w, state) in enumerate(zip(weights, states)):
            x = np.tanh(x @ w) + np.sin(x) / (2 + x * x)
            for step in steps:
                x = np.tanh(step(x, w, state))
                found += [x.T] if kept[k] == "+" else []
        return x, found

    x, weights, states = arguments()[:3]
    if rng.random() < 0.5:
        states = [state[:3].copy() for state in states]
    options = {"tolerance": 1e-7, "dynamic": rng.random() < 0.5, "freeze": rng.random() < 0.5}
    agrees(lambda x, states: stack(x, weights, states), x, states, **options)
