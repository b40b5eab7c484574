"""The workloads as an expert would write them for Numba, and with PyTorch's fused operators."""

import numpy as np
import workloads as w


def for_numba(name):
    """Explicit loops with fast-math; None where the job is one BLAS call."""
    from numba import njit, prange

    f32 = np.float32
    serial, parallel = njit(fastmath=True), njit(fastmath=True, parallel=True)

    @serial
    def gru(xs, wx, wh):
        a, h, out = xs @ wx, np.zeros(64, f32), np.empty_like(xs)
        for t in range(len(xs)):
            b = h @ wh
            for j in range(64):
                r = f32(1) / (f32(1) + np.exp(-a[t, j] - b[j]))
                z = f32(1) / (f32(1) + np.exp(-a[t, 64 + j] - b[64 + j]))
                h[j] = (f32(1) - z) * np.tanh(a[t, 128 + j] + r * b[128 + j]) + z * h[j]
                out[t, j] = h[j]
        return out

    @parallel
    def selective_scan(u, dt, b, c, decay):
        out = np.empty_like(u)
        for block in prange(12):
            h = np.zeros((64, 16), f32)
            for t in range(len(u)):
                for k in range(64):
                    d, y = block * 64 + k, f32(0)
                    for n in range(16):
                        h[k, n] = (
                            np.exp(dt[t, d] * decay[d, n]) * h[k, n] + dt[t, d] * u[t, d] * b[t, n]
                        )
                        y += h[k, n] * c[t, n]
                    out[t, d] = y
        return out

    @serial
    def kalman(zs, f, h, q, r):
        x, p, out = np.zeros(6), np.eye(6), np.empty((len(zs), 6))
        for t in range(len(zs)):
            x, p = f @ x, f @ p @ f.T + q
            gain = np.linalg.solve(h @ p @ h.T + r, h @ p.T).T
            x = x + gain @ (zs[t] - h @ x)
            p = p - gain @ h @ p
            out[t] = x
        return out

    @serial
    def hmm(emissions, columns):
        alpha, out = np.zeros(64, f32), np.empty_like(emissions)
        for t in range(len(emissions)):
            for j in range(64):
                top, total = f32(-1e30), f32(0)
                for i in range(64):
                    top = max(top, alpha[i] + columns[j, i])
                for i in range(64):
                    total += np.exp(alpha[i] + columns[j, i] - top)
                out[t, j] = top + np.log(total) + emissions[t, j]
            top = out[t].max()
            for j in range(64):
                alpha[j] = out[t, j] = out[t, j] - top
        return out

    @serial
    def advantage(rewards, values, alive):
        gae, after, out = np.zeros(64, f32), np.zeros(64, f32), np.empty_like(rewards)
        for t in range(len(rewards) - 1, -1, -1):
            for j in range(64):
                keep = f32(0.99) * alive[t, j]
                gae[j] = rewards[t, j] + keep * after[j] - values[t, j] + f32(0.95) * keep * gae[j]
                out[t, j], after[j] = gae[j], values[t, j]
        return out

    @serial
    def oscillators(xs, vs, drives):
        xs, vs, out, dt = xs.copy(), vs.copy(), np.empty_like(drives), 0.01
        for t in range(len(drives)):
            total, d = 0.0, drives[t]
            for j in range(len(xs)):
                x, v = xs[j], vs[j]
                a1 = (1 - x * x) * v - x + d
                x2, v2 = x + dt / 2 * v, v + dt / 2 * a1
                a2 = (1 - x2 * x2) * v2 - x2 + d
                x3, v3 = x + dt / 2 * v2, v + dt / 2 * a2
                a3 = (1 - x3 * x3) * v3 - x3 + d
                x4, v4 = x + dt * v3, v + dt * a3
                a4 = (1 - x4 * x4) * v4 - x4 + d
                xs[j] = x + dt / 6 * (v + 2 * v2 + 2 * v3 + v4)
                vs[j] = v + dt / 6 * (a1 + 2 * a2 + 2 * a3 + a4)
                total += xs[j]
            out[t] = total / len(xs)
        return out

    @serial
    def conjugate_gradient(b):
        n = len(b)
        x, r, p, ap, rr = np.zeros(n), b.copy(), np.zeros(n + 2), np.empty(n), b @ b
        p[1:-1] = b
        while rr > 1e-16:
            pap = new = 0.0
            for i in range(n):
                ap[i] = 2.0001 * p[i + 1] - p[i + 2] - p[i]
                pap += p[i + 1] * ap[i]
            alpha = rr / pap
            for i in range(n):
                r[i] -= alpha * ap[i]
                new += r[i] * r[i]
            beta = new / rr
            for i in range(n):
                x[i] += alpha * p[i + 1]
                p[i + 1] = r[i] + beta * p[i + 1]
            rr = new
        return x

    found = {
        "gru": (gru, w.rnn_weights(3, 64)),
        "selective_scan": (selective_scan, [w.ssm_decay()]),
        "kalman": (kalman, w.kalman_model()),
        "hmm": (hmm, [w.hmm_transitions().T.copy()]),
        "advantage": (advantage, []),
        "oscillators": (oscillators, []),
        "conjugate_gradient": (conjugate_gradient, []),
    }.get(name)
    return found and (lambda *inputs: found[0](*inputs, *found[1]))


def for_torch(name):
    """A module built on the fused operator that PyTorch ships for the job, if there is one."""
    import torch
    from torch.nn import functional

    class Call(torch.nn.Module):
        def __init__(self, function, part=None):
            super().__init__()
            self.function, self.part = function, part

        def forward(self, *inputs):
            return self.function(*inputs)

    def recurrent(kind, gates, hidden):
        cell = kind(hidden, hidden, bias=False)
        for weight, value in zip(cell.parameters(), w.rnn_weights(gates, hidden)):
            weight.data = torch.from_numpy(value.T.copy())
        return cell

    if name == "gru":
        cell = recurrent(torch.nn.GRU, 3, 64)
        return Call(lambda xs: cell(xs[:, None])[0][:, 0], cell)
    if name == "lstm":
        cell = recurrent(torch.nn.LSTM, 4, 256)
        return Call(lambda xs: cell(xs)[0], cell)
    gain, bias = (torch.from_numpy(w.normal(seed, 768)) for seed in (1, 2))
    gate, up, down = map(torch.from_numpy, w.ffn_weights())

    def swiglu_ffn(x):
        y = x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6)
        return x + (functional.silu(y @ gate) * (y @ up)) @ down

    function = {
        "softmax": lambda x: x.softmax(-1),
        "layer_norm": lambda x: functional.layer_norm(x, (768,), gain, bias),
        "geglu": lambda x: functional.gelu(x[:, :1024], approximate="tanh") * x[:, 1024:],
        "swiglu_ffn": swiglu_ffn,
        "attention": lambda *qkv: functional.scaled_dot_product_attention(*(t[None] for t in qkv))[
            0
        ],
        "matmul": torch.matmul,
    }.get(name)
    return function and Call(function)
