"""Softmax, step by step. A tile of rows stays in cache through all five steps.

python examples/softmax.py
"""

import numpy as np

import treadle as td


@td.jit(shapes={"x": "rows d"})
def softmax(x):
    out = td.empty_like(x)
    for r in td.tiles(x.shape[0], 4):
        top = td.max(x[r], axis=-1, keepdims=True)
        shifted = x[r] - top  # At most 0, so that `exp` cannot overflow.
        weights = td.exp(shifted)
        total = td.sum(weights, axis=-1, keepdims=True)
        out[r] = weights / total
    return out


def cases():
    return [(softmax, 50 * np.random.default_rng(0).standard_normal((37, 100), np.float32))]


if __name__ == "__main__":
    ((_, x),) = cases()
    print("the rows sum to", softmax(x).sum(axis=-1)[:4])
    print(softmax.explain(x))
