"""For each rule, programs that it applies to: (rule, function, shapes of the arguments).

A letter in a shape is an axis that may have any size, zero included.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from support import normal

W, W2, W3 = (normal(24, 40, seed=seed) for seed in (1, 2, 3))
DOWN, UP = normal(24, 2, seed=4), normal(2, 40, seed=5)
GAIN, BIAS, MEAN = (normal(40, seed=seed) for seed in (6, 7, 8))
TAPS = normal(3, 4, 20, seed=9)


def softmax(x, axis=-1):
    e = np.exp(x - x.max(axis=axis, keepdims=True))
    return e / e.sum(axis=axis, keepdims=True)


def layer_norm(x):
    centred = x - x.mean(axis=-1, keepdims=True)
    return centred / np.sqrt((centred * centred).mean(axis=-1, keepdims=True) + 1e-5)


def rms_norm(x):
    return x / np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + 1e-6)


def batch_norm(y):
    return (y - MEAN) / np.sqrt(GAIN**2 + 1) * GAIN + BIAS


def split_and_join(x):
    return np.concatenate([x[:, :2], x[:, 2:5], x[:, 5:]], axis=1)


def spread(x, *shape):
    return np.broadcast_to(x, (*shape, *x.shape))


def shared_right(a, b, c):
    return (a @ b) @ c, b @ c


def shared_left(a, b, c):
    return a @ (b @ c), a @ b


def correlate(x, w):
    windows = sliding_window_view(x, (3, 3), axis=(1, 2))
    return (windows[..., None] * w).sum(axis=(3, 4, 5))


def shifted_products(x):
    return sum(x[k : k + 30] @ TAPS[k] for k in range(3))


CASES = [
    ("view-of-view", lambda x: split_and_join(x[::-1]).T, ["n 7"]),
    ("reshape-of-reshape", lambda x: split_and_join(x.reshape(-1, 8)).ravel(), ["3 2 4"]),
    ("reshape-of-view", lambda x: x.reshape(4, 6).ravel(), ["24"]),
    (
        "reshape-of-view",
        lambda x: x.reshape(x.shape[0], 2, 6)[:, :, ::2].reshape(x.shape[0], 6),
        ["n 12"],
    ),
    ("reshape-of-view", lambda x: x.reshape(4, 2, 3).reshape(3, 8), ["4 6"]),
    ("view-of-reshape", lambda x: x.ravel()[6:12], ["4 6"]),
    ("view-of-reshape", lambda x: x.ravel()[::-6], ["4 6"]),
    ("view-of-reshape", lambda x: x.reshape(12, 5).T[:, 4:8], ["3 4 5"]),
    ("view-of-reshape", lambda x: x.reshape(x.shape[0], 6)[:, 3:], ["n 2 3"]),
    ("concat-of-slices", split_and_join, ["n 7"]),
    ("concat-of-slices", lambda x: np.stack([x[3], x[2], x[1]]), ["5 n"]),
    ("concat-of-slices", lambda x, y: np.concatenate([y, x[:4:2], x[4::2]]), ["9", "n"]),
    ("concat-of-concats", lambda x, y: np.concatenate([np.concatenate([x, y]), x]), ["n", "m"]),
    (
        "slice-of-concat",
        lambda x, y: (z := split_and_join(np.concatenate([x, y])), z[:2]),
        ["3 7", "4 7"],
    ),
    ("compute-before-broadcast", lambda x: np.exp(spread(x, 5)), ["n"]),
    (
        "compute-before-broadcast",
        lambda x, y: spread(x, y.shape[0]) / spread(-x, y.shape[0]),
        ["4", "n"],
    ),
    ("slice-into-elementwise", lambda x, y: np.maximum(x * y, 0)[1:5:2, ::-1], ["6 n", "n"]),
    ("slice-into-elementwise", lambda x: np.where(x > 0, x, -x)[2:], ["n"]),
    ("slice-into-elementwise", lambda x: np.tanh(x).reshape(4, 6)[1:3, 2:4], ["24"]),
    ("slice-into-elementwise", lambda x: np.exp(x)[-2::-3].astype(np.float32), ["11 n"]),
    ("slice-into-reshape", lambda x: np.exp(x).reshape(5, 12)[3:, 2:9], ["5 3 4"]),
    ("slice-into-concat", lambda x, y: np.concatenate([x, y, -x])[2:6], ["3 n", "4 n"]),
    ("slice-into-concat", lambda x, y: np.concatenate([x, y])[:, 1], ["n 3", "m 3"]),
    ("slice-into-reduce", lambda x: x.sum(axis=1)[2:4], ["5 n m"]),
    ("slice-into-reduce", lambda x: layer_norm(x)[-1], ["5 4"]),
    ("slice-into-matmul", lambda a, b: (a @ b)[-1], ["5 k", "k n"]),
    ("slice-into-matmul", lambda a, b: (a @ b)[1, :3, ::2], ["2 m k", "k 9"]),
    ("diagonal-of-product", lambda a, b: np.diagonal(a @ b), ["n k", "k n"]),
    ("diagonal-of-product", lambda a, b: np.diagonal(a @ b, 1, 1, 2), ["b 5 k", "b k 4"]),
    ("regroup-products", lambda a, b, v: a @ b @ v, ["30 20", "20 25", "25"]),
    ("regroup-products", lambda a, b, v: a @ b @ v, ["m 20", "20 25", "25"]),
    ("regroup-products", lambda a, b, v: (a @ b).T @ v, ["30 20", "20 25", "30"]),
    ("regroup-products", lambda a, b, v: v @ (a @ b @ b.T), ["30 20", "20 25", "30"]),
    ("regroup-products", lambda x: x @ W @ W2.T, ["b 50 24"]),
    ("reuse-right-product", shared_right, ["4 4", "4 4", "4 4"]),
    ("reuse-left-product", shared_left, ["m 3", "3 4", "4 n"]),
    ("factor-products", lambda a, b, c: a @ b + a @ c, ["m k", "k n", "k n"]),
    ("factor-products", lambda a, b, c: b @ a - c @ a, ["k n", "m k", "m k"]),
    ("factor-products", lambda x: x @ W - x @ DOWN @ UP, ["b n 24"]),
    ("factor-vectors", lambda a, u, v: a.T @ a @ u - a.T @ v, ["30 20", "20", "30"]),
    ("factor-vectors", lambda a, u, v: u @ a + v @ a, ["k n", "k", "k"]),
    ("sum-before-product", lambda a, b: (a @ b).sum(), ["4 k", "k 5"]),
    ("sum-before-product", lambda a, b: (a @ b).sum(axis=0), ["m 4", "4 5"]),
    ("sum-before-product", lambda a, b: (a @ b).sum(), ["m 4", "4 n"]),
    ("sum-before-product", lambda a, b: (a @ b).sum(axis=(0, 2)), ["b m k", "b k 3"]),
    ("merge-shared-left", lambda x: (x @ W, x @ W2, x @ W3), ["n 24"]),
    ("merge-shared-left", lambda x: (np.tanh(x @ W), x @ W2), ["b 2 24"]),
    ("merge-shared-right", lambda x, y: (x @ W, y @ W), ["24", "2 24"]),
    ("stack-products", shifted_products, ["32 4"]),
    ("batch-into-rows", lambda x: x @ W, ["b 2 24"]),
    ("find-matmul", lambda a, b: (a[:, :, None] * b).sum(axis=1), ["m k", "k n"]),
    ("find-matmul", lambda a, b: (b[:, None] * a[:, :, None]).sum(-1), ["b m k", "b n k"]),
    ("find-matmul", correlate, ["b 6 5 2", "2 3 3 4"]),
    (
        "find-weighted-matmul",
        lambda a, w: (a[:, None] * a[None] * w).sum(axis=2),
        ["5 4", "4"],
    ),
    ("fold-into-weights", lambda x: batch_norm(x @ W + 1), ["n 24"]),
    ("fold-into-weights", lambda x: (x @ W) / 3, ["b n 24"]),
    ("fold-into-weights", lambda x: batch_norm((W.T @ x).T), ["24 n"]),
    ("fold-into-weights", lambda x: batch_norm(x @ W), ["24"]),
    ("fold-into-weights", lambda x: batch_norm((x @ W).reshape(6, 40)), ["2 3 24"]),
    ("fold-input-scale", lambda x: (x * GAIN) @ W.T, ["n 40"]),
    ("scale-smaller-operand", lambda q, k: q @ k.T * 0.3, ["n 2", "m 2"]),
    ("divide-by-power-of-two", lambda x: (x / 8, x / -0.5), ["n"]),
    ("softmax", lambda x: softmax(x), ["n 5"]),
    ("softmax", lambda x: softmax(x, 0), ["5 n"]),
    ("attention", lambda q, k, v: softmax(q @ k.mT) @ v, ["b n 3", "b 6 3", "b 6 d"]),
    ("norm", layer_norm, ["n d"]),
    ("norm", rms_norm, ["n d"]),
    ("factor-integers", lambda a, b, c: a * b + c * a, ["n", "n", "n"]),
]
