"""Time Python's own statements and tile kernels beside their alternatives, checking each result.

    python benchmarks/python_loops.py [loops] [compile] [tiles]

loops    the loop workloads with plain `for` and `while`, beside their `scan` forms
compile  the time to compile a loop of 10 steps and one of 1,000,000
tiles    the example tile kernels beside the same maths on whole arrays
"""

import os
import runpy
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import workloads as w

import treadle as td

EXAMPLES = Path(__file__).parents[1] / "examples"


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def gru():
    n, (wx, wh) = 64, w.rnn_weights(3, 64)

    def run(xs):
        h, out = np.zeros(n, xs.dtype), np.empty_like(xs)
        for t in range(len(xs)):
            a, b = xs[t] @ wx, h @ wh
            r = sigmoid(a[:n] + b[:n])
            z = sigmoid(a[n : 2 * n] + b[n : 2 * n])
            h = (1 - z) * np.tanh(a[2 * n :] + r * b[2 * n :]) + z * h
            out[t] = h
        return out

    return run


def lstm():
    n, (wx, wh) = 256, w.rnn_weights(4, 256)

    def run(xs):
        h, c, out = np.zeros_like(xs[0]), np.zeros_like(xs[0]), []
        for x in xs:
            gates = x @ wx + h @ wh
            i, f, g, o = (gates[:, k * n : (k + 1) * n] for k in range(4))
            c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
            h = sigmoid(o) * np.tanh(c)
            out.append(h)
        return np.stack(out)

    return run


def selective_scan():
    decay = w.ssm_decay()

    def run(u, dt, b, c):
        h, out = np.zeros_like(decay), np.empty_like(u)
        for t in range(len(u)):
            h = np.exp(dt[t, :, None] * decay) * h + (dt[t] * u[t])[:, None] * b[t]
            out[t] = np.sum(h * c[t], axis=-1)
        return out

    return run


def kalman():
    f, h, q, r = w.kalman_model()

    def run(zs):
        x, p, out = np.zeros(6), np.eye(6), np.empty((len(zs), 6))
        for t, z in enumerate(zs):
            x, p = f @ x, f @ p @ f.T + q
            gain = np.linalg.solve(h @ p @ h.T + r, h @ p.T).T
            x = x + gain @ (z - h @ x)
            p = p - gain @ h @ p
            out[t] = x
        return out

    return run


def hmm():
    transitions = w.hmm_transitions()

    def run(emissions):
        alpha, out = np.zeros_like(emissions[0]), np.empty_like(emissions)
        for t, emission in enumerate(emissions):
            scores = alpha[:, None] + transitions
            top = scores.max(axis=0)
            alpha = top + np.log(np.exp(scores - top).sum(axis=0)) + emission
            alpha -= alpha.max()
            out[t] = alpha
        return out

    return run


def advantage():
    def run(rewards, values, alive):
        gae, next_value, out = 0.0, 0.0, np.empty_like(rewards)
        for t in reversed(range(len(rewards))):
            delta = rewards[t] + 0.99 * alive[t] * next_value - values[t]
            out[t] = gae = delta + 0.99 * 0.95 * alive[t] * gae
            next_value = values[t]
        return out

    return run


def oscillators():
    dt = 0.01

    def slope(x, v, drive):
        return v, (1 - x * x) * v - x + drive

    def run(x, v, drives):
        means = []
        for drive in drives:
            x1, v1 = slope(x, v, drive)
            x2, v2 = slope(x + dt / 2 * x1, v + dt / 2 * v1, drive)
            x3, v3 = slope(x + dt / 2 * x2, v + dt / 2 * v2, drive)
            x4, v4 = slope(x + dt * x3, v + dt * v3, drive)
            x = x + dt / 6 * (x1 + 2 * x2 + 2 * x3 + x4)
            v = v + dt / 6 * (v1 + 2 * v2 + 2 * v3 + v4)
            means.append(x.mean())
        return np.array(means)

    return run


def conjugate_gradient():
    def run(b):
        x, r, p, rr = np.zeros_like(b), b.copy(), b.copy(), np.sum(b * b)
        edge = np.zeros(1)
        while rr > 1e-16:
            ap = 2.0001 * p - np.concatenate([p[1:], edge]) - np.concatenate([edge, p[:-1]])
            alpha = rr / np.sum(p * ap)
            x += alpha * p
            r -= alpha * ap
            new = np.sum(r * r)
            p, rr = r + new / rr * p, new
        return x

    return run


def compare(name, ours, theirs, inputs, seconds=1.0):
    """Print the best time of each. They take turns, so that both meet the same noise."""
    got, want = ours(*inputs), theirs(*inputs)
    assert np.abs(got - want).max() <= 1e-3 * np.abs(want).max(), name
    best, end, rounds = [np.inf, np.inf], time.perf_counter() + seconds, 0
    while (rounds := rounds + 1) <= 5 or time.perf_counter() < end:
        for k, function in enumerate((ours, theirs)):
            start = time.perf_counter()
            function(*inputs)
            best[k] = min(best[k], (time.perf_counter() - start) * 1e3)
    print(f"| {name} | {best[0]:.3g} | {best[1]:.3g} | {best[0] / best[1]:.2f} |", flush=True)
    return best[0] / best[1]


def heading(*columns):
    print("\n| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|")


def loops():
    heading("ms", "for", "scan", "ratio")
    ops = SimpleNamespace(xp=td, array=np.asarray, scan=td.scan, while_loop=td.while_loop)
    for workload in w.LOOPS:
        scanned, make_inputs, size = workload(ops)
        plain = globals()[workload.__name__]()
        compare(workload.__name__, td.jit(plain), td.jit(scanned), make_inputs(size))


def compile_times():
    heading("ms to compile", "10 steps", "1,000,000 steps")
    for make, width, dtype in [(gru, 64, np.float32), (kalman, 3, float), (hmm, 64, np.float32)]:
        times = []
        for steps in (3, 10, 1_000_000):  # The first also pays for imports.
            inputs = np.zeros((steps, width), dtype)
            with tempfile.TemporaryDirectory() as os.environ["TREADLE_CACHE_DIR"]:
                start = time.perf_counter()
                td.jit(make())._program_for(inputs)
                times.append((time.perf_counter() - start) * 1e3)
        print(f"| {make.__name__} | {times[1]:.0f} | {times[2]:.0f} |", flush=True)
    del os.environ["TREADLE_CACHE_DIR"]


def tiles():
    def layer_norm(x, gain, bias):
        centred = x - x.mean(axis=-1, keepdims=True)
        variance = np.mean(centred * centred, axis=-1, keepdims=True)
        return centred / np.sqrt(variance + 1e-5) * gain + bias

    def rms_norm(x, gain):
        return x / np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + 1e-6) * gain

    def swiglu(x, up, down, gate, _):
        g = x @ gate
        return (g / (1 + np.exp(-g)) * (x @ up)) @ down

    def attention(q, k, v):
        return w.softmax_of(np, q @ k.mT * 0.125) @ v

    heading("ms", "tiles", "whole arrays", "ratio")
    x, (gain, bias), (gate, up, down) = w.normal(0, 2045, 768), w.normal(1, 2, 768), w.ffn_weights()
    for example, name, whole, inputs in [
        ("norms", "layer_norm", layer_norm, (x, gain, bias)),
        ("norms", "rms_norm", rms_norm, (x, gain)),
        ("softmax", "softmax", lambda x: w.softmax_of(np, x), (w.normal(0, 2045, 1024),)),
        ("feed_forward", "feed_forward", swiglu, (x[:765], up, down, gate, "swiglu")),
        ("matmul", "matmul", lambda a, b: a @ b, (x[:1000], up[:, :1000].copy())),
        ("attention", "attention", attention, tuple(w.normal(0, 3, 12, 500, 64))),
    ]:
        kernel = runpy.run_path(str(EXAMPLES / f"{example}.py"))[name]
        compare(name, kernel, td.jit(whole), inputs)


SECTIONS = {"loops": loops, "compile": compile_times, "tiles": tiles}

if __name__ == "__main__":
    for section in sys.argv[1:] or SECTIONS:
        SECTIONS[section]()
