"""Programs to differentiate and batch. Each takes a vector of six and a 6x3 matrix."""

import numpy as np

import treadle as td

PROGRAMS = {}


def program(function):
    PROGRAMS[function.__name__] = function
    return function


@program
def views(x, w):
    sliding = np.lib.stride_tricks.sliding_window_view(x, 3)
    joined = np.concatenate([x[::-2], w[1], np.diagonal(w)]).reshape(3, 3).T
    return np.sin(joined * w[:3] + x[4]).sum() + (sliding * w[2:]).sum() + w.T.ravel()[3:9] @ x


@program
def products(x, w):
    stack = w.reshape(2, 3, 3)
    shared = np.tanh(stack @ w[:3]) @ x[:3] + np.sin(w[3:] @ stack).sum(1)
    return (shared**2).sum() + np.tanh(x @ w) @ (w.T @ x)


@program
def reductions(x, w):
    return w.max(0) @ w.min(0) + np.prod(w, 1) @ x + x.prod() + w.std() + np.cumprod(x).sum()


@program
def indexed(x, w):
    order = np.argsort(x)
    out = w.copy()
    out[np.array([1, 4, 1]), np.array([0, 2, 0])] = x[:3] ** 2
    out[order[:2]] *= x[order[3]]
    np.add.at(out, order % 3, np.sin(w))
    np.maximum.at(out[:, 1], order // 2, x * 2)
    np.multiply.at(out[:, 2], order // 3, x)
    return (out[order] ** 2 * w).sum()


@program
def recurrent(x, w):
    def step(h, row):
        h = np.tanh(h @ w[:3] + row @ w[3:] + x[:3])
        return h, h * x[5]

    last, ys = td.scan(step, x[3:], w)
    return (ys**2).sum() + last[0]


@program
def wide_recurrent(x, w):
    weights = np.sin(np.outer(np.tile(x, 2), w.ravel()[:12])) / 3

    def step(h, row):
        h = np.tanh(weights @ h + np.tile(row, 4) @ weights.T)
        return h, h.max()

    return (td.scan(step, np.ones(12), w, reverse=True)[1] ** 2).sum()


@program
def swapped_carries(x, w):
    (a, b, c), ys = td.scan(lambda s, v: ((s[1], s[0] * v, v), s[2]), (w[0], w[1], x[0]), x)
    return a @ b + c * (ys @ x)


@program
def checkpointed(x, w):
    def step(h, row):
        h = np.sin(h * row + x[:3] @ w[:3])
        return h, h.sum()

    rows = np.concatenate([w, w[:5] * x[0]])
    last, ys = td.scan(step, x[3:], rows, checkpoint=True)
    back = td.scan(step, last, rows, checkpoint=True, reverse=True)[1]
    return ys @ back


@program
def associative(x, w):
    def combine(a, b):
        return a[0] * b[0], a[1] * b[0] + b[1]

    _, states = td.associative_scan(combine, (np.tanh(x), w), reverse=True)
    return (states**2).sum()


@program
def until_small(x, w):
    def step(state):
        v, total, k = state
        return 0.6 * np.sin(v) + 0.01 * np.tanh(w[k % 6, 0]), total + v @ w[:, 1], k + 1

    v, total, _ = td.while_loop(lambda s: abs(s[0]).max() > 0.1, step, (x, 0.0, 0))
    return v @ v + total


@program
def nested_whiles(x, w):
    def outer(k, total):
        start = (abs(x[k]) + 2 + np.sin(total), w[k])
        v, row = td.while_loop(
            lambda s: s[0] > 1, lambda s: (s[0] * 0.7, np.sin(s[1] * s[0])), start
        )
        return total + v * row.sum()

    return td.fori_loop(0, 6, outer, 0.0)


@program
def branches(x, w):
    def step(c, row):
        c = td.cond(row[0] > 0, lambda: np.sin(c @ w[:3]) * row, lambda: c + x[:3] ** 2)
        ways = [lambda v: v.max() * x[0], lambda v: np.sqrt(v[1] ** 2 + 1), lambda v: v @ v]
        return c, td.switch(np.argmax(row), ways, c)

    c, ys = td.scan(step, x[3:], w)
    return c.sum() + ys @ x


@program
def loop_in_branch(x, w):
    def shrink(v):
        return td.while_loop(lambda u: u > 0.3, lambda u: u * 0.5 + 0.1 * np.sin(u * w[0, 0]), v)

    return td.map(lambda v: td.cond(v > 0, shrink, np.cos, v * 3), x) @ w[:, 1]


@program
def writes_in_place(x, w):
    out = w.copy()

    def step(t, _):
        out[t] = np.tanh(out[t - 1] * x[t]) + out[t, ::-1] * out[0, 1]
        out[t - 1, 2] += out[t, 0] ** 2

    td.fori_loop(1, len(x), step, None)
    return (out**2).sum()


@program
def reads_own_past(x, w):
    out = x * 1

    def step(t, _):
        total = td.fori_loop(0, 3, lambda j, s: s + np.sin(out[t - 1 - j]) * w[t, j], 0.0)
        td.cond(total > 0, lambda: out.__setitem__(t, total * out[t - 2]), lambda: None)

    td.fori_loop(3, len(x), step, None)
    return out @ out


@program
def growing_prefix(x, w):
    out = w.copy()

    def step(t, _):
        scores = np.exp(np.sin(out[:t] @ w[t] + x[:t]))
        out[t] = scores @ out[:t] / scores.sum() + w[t]

    td.fori_loop(1, len(x), step, None)
    return (out**2).sum()


@program
def triangle(x, w):
    def row(i, total):
        return np.sin(td.fori_loop(0, i, lambda j, s: s * np.cos(x[i] * x[j]) + w[j, 0], total))

    return td.fori_loop(0, len(x), row, w[0, 1])


@program
def count_from_data(x, w):
    n = (x > 0).sum()
    return td.fori_loop(0, n, lambda i, v: np.sin(v * w[i]) + x[n - 1], x[:3]).sum()


@program
def masked(x, w):
    def step(total, row):
        kept = x[x > row[0]]
        return total * 0.5 + np.tanh(kept * total).sum() * row[1], None

    return td.scan(step, 1.0, w)[0] + (w[x > 0] ** 3).sum()


@program
def complex_numbers(x, w):
    z = np.exp(1j * x) * (w[:, 0] + 1j * w[:, 1])
    return abs(z + 1).sum() + (np.conj(z) * np.sqrt(z + 9)).imag.sum() + (z @ z).real


@program
def solved(x, w):
    def step(p, row):
        gain = np.linalg.solve(p @ p.T + np.eye(3), np.outer(row, x[:3]))
        return np.tanh(gain + p), gain.trace()

    return td.scan(step, w[:3], w)[1] @ x


@program
def early_exits(x, w):
    c = 1.0
    for t in range(len(x)):
        if x[t] < -1:
            continue
        c = c * np.sin(x[t]) + w[t, 0]
        if c > 1.2:
            break
    k = 0
    while k < len(w):
        if w[k, 1] > 1:
            return c * w[k, 1]
        c, k = np.cos(c * w[k, 2]), k + 1
    return c


@program
def insertion_sort(x, w):
    a = x.copy()
    for i in range(1, len(a)):
        j = i
        while j > 0 and a[j - 1] > a[j]:
            a[j - 1], a[j] = a[j], a[j - 1] * 1.01
            j -= 1
    return np.sin(a) @ w[:, 0]


@program
def lists(x, w):
    rows = [w[0]]
    for t in range(len(x)):
        if x[t] > -0.5:
            rows.append(np.sin(rows[-1] * x[t] + w[t]))
    total = 0.0
    for row in reversed(rows):
        total = 0.9 * total + row[0] * row[1]
    return total + (np.stack(rows) ** 2).sum()


@program
def rarely_rescaled(x, w):
    out = np.ones_like(x)
    for t in range(1, len(x)):
        out[t] = np.sin(out[t - 1] * x[t]) + w[t, 0]
        if t % 3 == 0:
            out /= np.sqrt(out @ out)
        elif x[t] > 1:
            out[t] *= out[::-1] @ out
    return out @ x


@program
def softmaxes(x, w):
    e = np.exp(w - w.max(0))
    top = w.max(1, keepdims=True)
    spread = top[:, 0] + np.log(np.exp(w - top).sum(1))
    crossed = np.exp(w[:3] - w[:3].max(1))  # These maxima line up with the wrong axis, and stay.
    return x @ (e / e.sum(0))[:, 0] + spread @ x + (crossed / crossed.sum(1, keepdims=True))[0, 1]


@program
def tiled(x, w):
    out = np.empty_like(w)
    for r in td.tiles(len(w), 4):
        total = np.zeros_like(w[r])
        for k in td.steps(3, 2):
            total += w[r, k] @ w[:3][k]
        out[r] = total / np.sqrt((total**2).mean(-1, keepdims=True) + 1) * x[r, None]
    return np.sin(out).sum()


@program
def swapped_buffers(x, w):
    u, new = x.copy(), x.copy()
    for t in range(len(w)):
        new[1:-1] = u[1:-1] + 0.2 * np.sin(u[2:] - u[:-2]) * w[t, 0]
        u, new = new, u
    return u @ u
