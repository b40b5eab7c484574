"""More programs of the kinds in workloads.py, to show that speed does not depend on those."""

import engines
import numpy as np
import run
from workloads import normal, sigmoid, softmax_of


def batched_gru(ops):
    """Eight streams, with biases, and weights stored as PyTorch stores them."""
    xp, n = ops.xp, 128
    wx, wh = ops.array(normal(1, 3 * n, 40, scale=0.15)), ops.array(normal(2, 3 * n, n, scale=0.08))
    bias = ops.array(normal(3, 3 * n))

    def step(h, x):
        a, b = x @ wx.T + bias, h @ wh.T
        r, z = (sigmoid(xp, a[:, k * n : k * n + n] + b[:, k * n : k * n + n]) for k in (0, 1))
        h = (1 - z) * xp.tanh(a[:, 2 * n :] + r * b[:, 2 * n :]) + z * h
        return h, h

    def function(xs):
        return ops.scan(step, xp.zeros((8, n), dtype=xs.dtype), xs)[1]

    return function, lambda t: (normal(0, t, 8, 40),), 500


def wide_rnn(ops):
    """One stream of 512 units, with the weights as an argument."""

    def function(w, xs):
        def step(h, x):
            return (h := ops.xp.tanh(w @ h + x)), h

        return ops.scan(step, ops.xp.zeros_like(xs[0]), xs)[1]

    return function, lambda t: (normal(1, 512, 512, scale=0.03), normal(0, t, 512)), 300


def delta_rule(ops):
    """Linear attention with a matrix of state for each of eight heads."""
    xp = ops.xp

    def step(s, row):
        q, k, v = row
        error = v - xp.sum(s * k[:, :, None], axis=1)
        s = 0.99 * s + k[:, :, None] * error[:, None, :]
        return s, (q[:, None, :] @ s)[:, 0]

    def function(q, k, v):
        return ops.scan(step, xp.zeros((8, 64, 64), dtype=q.dtype), (q, k, v))[1]

    return function, lambda t: tuple(normal(seed, t, 8, 64, scale=0.1) for seed in range(3)), 512


def viterbi(ops):
    xp, transitions = ops.xp, ops.array(normal(1, 48, 48))

    def step(best, emission):
        scores = best[None, :] + transitions
        best = xp.max(scores, axis=1) + emission
        return best - best[0], xp.argmax(scores, axis=1)

    def function(emissions):
        return ops.scan(step, xp.zeros_like(emissions[0]), emissions)[1]

    return function, lambda t: (normal(0, t, 48, dtype=np.float64),), 2000


def filter_bank(ops):
    """Twenty resonators, fed one signal."""
    xp, angles = ops.xp, np.linspace(0.1, 3, 20, dtype=np.float32)
    a = ops.array(1.8 * np.cos(angles))

    def step(state, x):
        y = x + a * state[0] - 0.81 * state[1]
        return (y, state[0]), y

    def function(xs):
        return ops.scan(step, (xp.zeros_like(a), xp.zeros_like(a)), xs)[1]

    return function, lambda t: (normal(0, t),), 48000


def heat(ops):
    xp = ops.xp

    def step(u, source):
        around = sum(xp.roll(u, shift, axis) for shift in (1, -1) for axis in (0, 1))
        return u + 0.2 * (around - 4 * u) + source, u[0, 0]

    def function(u, sources):
        return ops.scan(step, u, sources)[0]

    return function, lambda t: (normal(0, 200, 200), normal(1, t, scale=0.01)), 200


def n_body(ops):
    xp = ops.xp

    def step(state, dt):
        x, v = state
        gap = x[None, :, :] - x[:, None, :]
        squared = xp.sum(gap * gap, axis=-1, keepdims=True) + 0.5
        v = v + dt * xp.sum(gap / (squared * xp.sqrt(squared)), axis=1)
        return (x + dt * v, v), x[0]

    def function(x, steps):
        return ops.scan(step, (x, xp.zeros_like(x)), steps)[1]

    return function, lambda t: (normal(0, 128, 3, dtype=np.float64), np.full(t, 1e-3)), 100


def sinkhorn(ops):
    xp = ops.xp

    def function(cost):
        kernel = xp.exp(-4 * xp.abs(cost))

        def step(state):
            u = 1 / (kernel @ (1 / (kernel.T @ state[0])))
            return u, xp.max(xp.abs(u - state[0]))

        return ops.while_loop(lambda s: s[1] > 1e-12, step, step((xp.ones_like(cost[0]),)))[0]

    return function, lambda n: (normal(0, n, n, dtype=np.float64),), 500


def cross_entropy(ops):
    xp = ops.xp

    def function(logits, targets):
        shifted = logits - xp.max(logits, axis=1, keepdims=True)
        logs = shifted - xp.log(xp.sum(xp.exp(shifted), axis=1, keepdims=True))
        return -xp.sum(logs * targets, axis=1)

    return function, lambda n: (normal(0, n, 5001), np.abs(normal(1, n, 5001))), 256


def short_softmax(ops):
    return lambda x: softmax_of(ops.xp, x), lambda n: (normal(0, n, 10),), 100_000


def batch_norm(ops):
    xp = ops.xp

    def function(x):
        return (x - xp.mean(x, axis=0)) / xp.sqrt(xp.var(x, axis=0) + 1e-5)

    return function, lambda n: (normal(0, n, 300),), 4000


def rotary(ops):
    xp = ops.xp

    def function(x, angles):
        even, odd, cos, sin = x[..., ::2], x[..., 1::2], xp.cos(angles), xp.sin(angles)
        turned = xp.stack([even * cos - odd * sin, even * sin + odd * cos], axis=-1)
        return xp.reshape(turned, x.shape)

    return function, lambda n: (normal(0, 16, n, 64), normal(1, n, 32)), 1024


def causal_block(ops):
    """Projections, causal attention over eight heads, and the output projection."""
    xp = ops.xp
    *inward, out = (ops.array(normal(seed, 256, 256, scale=1 / 16)) for seed in range(1, 5))

    def function(x):
        b, t, _ = x.shape
        q, k, v = (xp.swapaxes(xp.reshape(x @ w, (b, t, 8, 32)), 1, 2) for w in inward)
        seen = xp.arange(t)[:, None] >= xp.arange(t)
        weights = softmax_of(xp, xp.where(seen, q @ k.mT / 32**0.5, -1e9))
        return xp.reshape(xp.swapaxes(weights @ v, 1, 2), (b, t, 256)) @ out

    return function, lambda t: (normal(0, 4, t, 256),), 200


def nearest(ops):
    xp = ops.xp

    def function(points, centres):
        return xp.min(xp.sum((points[:, None] - centres[None]) ** 2, axis=-1), axis=1)

    return function, lambda n: (normal(0, n, 16), normal(1, 50, 16)), 10_000


def small_products(ops):
    return lambda a, b: a @ b, lambda n: (normal(0, n, 12, 12), normal(1, n, 12, 12)), 4000


def gram(ops):
    return lambda x: x.T @ x, lambda n: (normal(0, n, 100, dtype=np.float64),), 20_000


OTHERS = [
    *(batched_gru, wide_rnn, delta_rule, viterbi, filter_bank, heat, n_body, sinkhorn),
    *(cross_entropy, short_softmax, batch_norm, rotary, causal_block, nearest),
    *(small_products, gram),
]

if __name__ == "__main__":
    chosen = {name: engines.ENGINES[name] for name in ("treadle", "jax", "numpy")}
    run.main(__file__, {workload.__name__: workload for workload in OTHERS}, chosen)
