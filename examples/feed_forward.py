"""A transformer's feed-forward block as a tile kernel, with ReLU, GELU or SwiGLU.

Only one tile of the wide hidden layer exists at a time. The activation is a string, so each gets a
program of its own, with no branch in it.

    python examples/feed_forward.py
"""

import math

import numpy as np

import treadle as td


@td.jit(shapes={"x": "rows d", "up": "d hidden", "down": "hidden d"})
def feed_forward(x, up, down, gate=None, activation="relu"):
    out = td.empty_like(x)
    for r in td.tiles(x.shape[0], 96):
        h = x[r] @ up
        if activation == "relu":
            h = td.maximum(h, 0)
        elif activation == "gelu":
            h = 0.5 * h * (1 + td.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * h**3)))
        elif activation == "swiglu":
            g = x[r] @ gate
            h = g / (1 + td.exp(-g)) * h
        else:
            raise ValueError(f"there is no activation called {activation!r}")
        out[r] = h @ down
    return out


def cases():
    rng = np.random.default_rng(0)
    shapes = [(210, 32), (32, 80), (80, 32), (32, 80)]
    x, up, down, gate = (rng.standard_normal(shape, np.float32) / 3 for shape in shapes)
    return [
        (feed_forward, x, up, down, None, "relu"),
        (feed_forward, x, up, down, None, "gelu"),
        (feed_forward, x, up, down, gate, "swiglu"),
    ]


if __name__ == "__main__":
    for function, *args in cases():
        print(f"{args[-1]}: {function(*args)[0, :4]}")
    print(feed_forward.explain(*args))
