"""Programs large enough to show whether the e-graph stays small. The benchmark runs them too."""

import string

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


def weights(seed, *shape):
    scale = np.prod(shape[:-1]) ** -0.5
    return (np.random.default_rng(seed).standard_normal(shape) * scale).astype(np.float32)


def reshapes(x):
    """200 steps, all traced, which leave an 8 by 15 matrix as it was."""
    for _ in string.ascii_letters[:20]:
        for shape in [(4, 30), (2, 3, 20), (5, 2, 3, 4), (60, 2), (8, 15)]:
            x = x.flatten().reshape(shape)
    return x


def padded(x, axis):
    edge = np.zeros_like(x[:, :1] if axis == 1 else x[:, :, :1])
    return np.concatenate([edge, x, edge], axis=axis)


def convolutions(layers=10, channels=16):
    """Each layer is two groups, cut out by slices and joined by a concat, with batch norm."""
    half = channels // 2
    kernels = [[weights(2 * n + k, 9 * half, half) for k in range(2)] for n in range(layers)]
    mean, gain = weights(0, half), 1 + weights(1, half) ** 2

    def group(x, kernel):
        windows = sliding_window_view(padded(padded(x, 1), 2), (3, 3), axis=(1, 2))
        patches = windows.reshape(*x.shape[:3], -1).reshape(x.shape[0], -1, 9 * half)
        y = (patches.reshape(-1, 9 * half)[:, :, None] * kernel).sum(axis=1)
        return ((y - mean) * gain + 0.1).ravel().reshape(x.shape)

    def run(x):
        for low, high in kernels:
            y = np.concatenate([group(x[..., :half], low), group(x[..., half:], high)], axis=-1)
            y = np.maximum(y, 0)
            x = np.concatenate([y[..., :4], y[..., 4:half], y[..., half:]], axis=-1)
        return x[:, 1:-1, 1:-1]

    return run


def softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def layer_norm(x):
    centred = x - x.mean(axis=-1, keepdims=True)
    return centred / np.sqrt((centred * centred).mean(axis=-1, keepdims=True) + 1e-5)


def decoder(layers, width=64, heads=4, vocabulary=500):
    """A transformer that computes logits for every token, and returns those of the last."""
    shapes = [(width, width)] * 4 + [(width, 4 * width), (4 * width, width)]
    blocks = [[weights(6 * n + k, *s) for k, s in enumerate(shapes)] for n in range(layers)]
    head = weights(0, width, vocabulary)

    def run(x):
        tokens = x.shape[0]
        for wq, wk, wv, wo, up, down in blocks:
            y = layer_norm(x)
            q, k, v = ((y @ w).reshape(tokens, heads, -1).transpose(1, 0, 2) for w in (wq, wk, wv))
            mixed = softmax(q @ k.mT * 0.25) @ v
            x = x + mixed.transpose(1, 0, 2).reshape(tokens, width) @ wo
            y = layer_norm(x) @ up
            x = x + (0.5 * y * (1 + np.tanh(0.8 * (y + 0.045 * y * y * y)))) @ down
        return (layer_norm(x) @ head)[-1]

    return run
