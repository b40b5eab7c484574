"""The benchmark programs, each written once against an array namespace.

A workload takes `ops` (see engines.py) and returns `(function, make_inputs, size)`.
Weights are closed over, as they are in inference. `make_inputs(n)` varies one axis.
"""

import numpy as np

F32 = np.float32


def normal(seed, *shape, scale=1.0, dtype=F32):
    return (np.random.default_rng(seed).standard_normal(shape) * scale).astype(dtype)


def rnn_weights(gates, hidden):
    return [normal(seed, hidden, gates * hidden, scale=hidden**-0.5) for seed in (1, 2)]


def ffn_weights():
    up, down = 768**-0.5, 2048**-0.5
    return (
        normal(1, 768, 2048, scale=up),
        normal(2, 768, 2048, scale=up),
        normal(3, 2048, 768, scale=down),
    )


def kalman_model():
    """Constant velocity in three dimensions: transition, observation, and their noises."""
    return np.eye(6) + 0.1 * np.eye(6, k=3), np.eye(3, 6), 0.01 * np.eye(6), 0.5 * np.eye(3)


def hmm_transitions():
    weights = np.exp(normal(1, 64, 64))
    return np.log(weights / weights.sum(axis=1, keepdims=True))


def ssm_decay():
    return -np.exp(normal(1, 768, 16, scale=0.5))


def sigmoid(xp, x):
    return 1 / (1 + xp.exp(-x))


def softmax_of(xp, x):
    e = xp.exp(x - xp.max(x, axis=-1, keepdims=True))
    return e / xp.sum(e, axis=-1, keepdims=True)


def gru(ops):
    """One stream through a small GRU: the cost of a step is mostly overhead."""
    xp, n = ops.xp, 64
    wx, wh = map(ops.array, rnn_weights(3, n))

    def step(h, x):
        a, b = x @ wx, h @ wh
        r = sigmoid(xp, a[:n] + b[:n])
        z = sigmoid(xp, a[n : 2 * n] + b[n : 2 * n])
        h = (1 - z) * xp.tanh(a[2 * n :] + r * b[2 * n :]) + z * h
        return h, h

    def run(xs):
        return ops.scan(step, xp.zeros(n, dtype=xs.dtype), xs)[1]

    return run, lambda t: (normal(0, t, n),), 1000


def lstm(ops):
    """A batch of 32 through a 256-wide LSTM: bound by matrix products."""
    xp, n = ops.xp, 256
    wx, wh = map(ops.array, rnn_weights(4, n))

    def step(state, x):
        h, c = state
        gates = x @ wx + h @ wh
        i, f, g, o = (gates[:, k * n : (k + 1) * n] for k in range(4))
        c = sigmoid(xp, f) * c + sigmoid(xp, i) * xp.tanh(g)
        h = sigmoid(xp, o) * xp.tanh(c)
        return (h, c), h

    def run(xs):
        return ops.scan(step, (xp.zeros_like(xs[0]), xp.zeros_like(xs[0])), xs)[1]

    return run, lambda t: (normal(0, t, 32, n),), 200


def selective_scan(ops):
    """The recurrence of a Mamba layer: 768 channels with 16 states each."""
    xp, decay = ops.xp, ops.array(ssm_decay())

    def step(h, row):
        u, dt, b, c = row
        h = xp.exp(dt[:, None] * decay) * h + (dt * u)[:, None] * b
        return h, xp.sum(h * c, axis=-1)

    def run(u, dt, b, c):
        return ops.scan(step, xp.zeros_like(decay), (u, dt, b, c))[1]

    def inputs(t):
        return (
            normal(0, t, 768),
            np.abs(normal(2, t, 768, scale=0.1)),
            normal(3, t, 16),
            normal(4, t, 16),
        )

    return run, inputs, 1024


def kalman(ops):
    """A Kalman filter with six states, in float64: tiny matrices and a solve per step."""
    xp = ops.xp
    f, h, q, r = map(ops.array, kalman_model())

    def step(state, z):
        x, p = state
        x, p = f @ x, f @ p @ f.T + q
        gain = xp.linalg.solve(h @ p @ h.T + r, h @ p.T).T
        x = x + gain @ (z - h @ x)
        return (x, p - gain @ h @ p), x

    def run(zs):
        return ops.scan(step, (xp.zeros(6, dtype=zs.dtype), xp.eye(6, dtype=zs.dtype)), zs)[1]

    return run, lambda t: (normal(0, t, 3, dtype=np.float64).cumsum(axis=0),), 10000


def hmm(ops):
    """The forward pass of a 64-state hidden Markov model in log space."""
    xp, transitions = ops.xp, ops.array(hmm_transitions())

    def step(alpha, emission):
        scores = alpha[:, None] + transitions
        top = xp.max(scores, axis=0)
        alpha = top + xp.log(xp.sum(xp.exp(scores - top), axis=0)) + emission
        alpha = alpha - xp.max(alpha)
        return alpha, alpha

    def run(emissions):
        return ops.scan(step, xp.zeros_like(emissions[0]), emissions)[1]

    return run, lambda t: (normal(0, t, 64),), 2000


def advantage(ops):
    """Generalised advantage estimation over 64 environments: a reverse scan."""
    xp = ops.xp

    def step(state, row):
        (gae, next_value), (reward, value, alive) = state, row
        gae = reward + 0.99 * alive * next_value - value + 0.99 * 0.95 * alive * gae
        return (gae, value), gae

    def run(rewards, values, alive):
        start = xp.zeros_like(values[0]), xp.zeros_like(values[0])
        return ops.scan(step, start, (rewards, values, alive), reverse=True)[1]

    def inputs(t):
        return normal(0, t, 64), normal(1, t, 64), (normal(2, t, 64) < 2).astype(F32)

    return run, inputs, 2048


def oscillators(ops):
    """RK4 on 256 driven Van der Pol oscillators, in float64."""
    xp, dt = ops.xp, 0.01

    def step(state, drive):
        def slope(x, v):
            return v, (1 - x * x) * v - x + drive

        x, v = state
        x1, v1 = slope(x, v)
        x2, v2 = slope(x + dt / 2 * x1, v + dt / 2 * v1)
        x3, v3 = slope(x + dt / 2 * x2, v + dt / 2 * v2)
        x4, v4 = slope(x + dt * x3, v + dt * v3)
        x = x + dt / 6 * (x1 + 2 * x2 + 2 * x3 + x4)
        return (x, v + dt / 6 * (v1 + 2 * v2 + 2 * v3 + v4)), xp.mean(x)

    def run(x, v, drives):
        return ops.scan(step, (x, v), drives)[1]

    def inputs(t):
        x, v = normal(0, 2, 256, dtype=np.float64)
        return x, v, np.sin(np.arange(t) * dt)

    return run, inputs, 5000


def conjugate_gradient(ops):
    """CG on a 1-D Laplacian until it converges: the trip count depends on the data."""
    xp = ops.xp

    def apply(p):
        edge = xp.zeros(1, dtype=p.dtype)
        return 2.0001 * p - xp.concat([p[1:], edge]) - xp.concat([edge, p[:-1]])

    def step(state):
        x, r, p, rr = state
        ap = apply(p)
        alpha = rr / xp.sum(p * ap)
        r = r - alpha * ap
        new = xp.sum(r * r)
        return x + alpha * p, r, r + new / rr * p, new

    def run(b):
        start = xp.zeros_like(b), b * 1, b * 1, xp.sum(b * b)
        return ops.while_loop(lambda state: state[3] > 1e-16, step, start)[0]

    return run, lambda n: (normal(0, n, dtype=np.float64),), 4096


def softmax(ops):
    return lambda x: softmax_of(ops.xp, x), lambda n: (normal(0, n, 1024),), 2048


def layer_norm(ops):
    xp, gain, bias = ops.xp, ops.array(normal(1, 768)), ops.array(normal(2, 768))

    def run(x):
        centred = x - xp.mean(x, axis=-1, keepdims=True)
        variance = xp.mean(centred * centred, axis=-1, keepdims=True)
        return centred / xp.sqrt(variance + 1e-5) * gain + bias

    return run, lambda n: (normal(0, n, 768),), 2048


def geglu(ops):
    def run(x):
        a, gate = x[:, :1024], x[:, 1024:]
        return 0.5 * a * (1 + ops.xp.tanh(0.7978845608 * (a + 0.044715 * a * a * a))) * gate

    return run, lambda n: (normal(0, n, 2048),), 1024


def swiglu_ffn(ops):
    """RMSNorm, a SwiGLU feed-forward block and the residual."""
    xp = ops.xp
    gate, up, down = map(ops.array, ffn_weights())

    def run(x):
        y = x / xp.sqrt(xp.mean(x * x, axis=-1, keepdims=True) + 1e-6)
        g = y @ gate
        return x + (g * sigmoid(xp, g) * (y @ up)) @ down

    return run, lambda n: (normal(0, n, 768),), 128


def attention(ops):
    def run(q, k, v):
        return softmax_of(ops.xp, q @ k.mT * 0.125) @ v

    return run, lambda n: tuple(normal(seed, 12, n, 64) for seed in range(3)), 512


def matmul(ops):
    return lambda a, b: a @ b, lambda n: (normal(0, n, 1024), normal(1, 1024, 1024)), 1024


LOOPS = [gru, lstm, selective_scan, kalman, hmm, advantage, oscillators, conjugate_gradient]
DENSE = [softmax, layer_norm, geglu, swiglu_ffn, attention, matmul]
WORKLOADS = {workload.__name__: workload for workload in LOOPS + DENSE}
