"""Conditions inside a kernel: on a flag, on data, and on the first and last tile.

python examples/conditions.py
"""

import numpy as np

import treadle as td


@td.jit
def scale(x, rectify):
    """A bool is static: each value gets a program of its own, with no test in it."""
    out = td.empty_like(x)
    for r in td.tiles(len(x), 32):
        if rectify:
            out[r] = 2 * td.maximum(x[r], 0)
        else:
            out[r] = 2 * x[r]
    return out


@td.jit
def limit_blocks(x, limit):
    """A test on data is a branch in the native code."""
    out = td.empty_like(x)
    for r in td.tiles(len(x), 32):
        peak = td.max(td.abs(x[r]))
        if peak > limit:
            out[r] = x[r] * (limit / peak)
        else:
            out[r] = x[r]
    return out


@td.jit
def column_means(x):
    """The first step starts the sum, so nothing is zeroed; the last step finishes it."""
    out = td.empty(x.shape[1], x.dtype)
    for c in td.tiles(x.shape[1], 16):
        for r in td.steps(len(x), 32):
            if r.start == 0:
                out[c] = x[r, c].sum(axis=0)
            else:
                out[c] += x[r, c].sum(axis=0)
            if r.stop == len(x):
                out[c] /= len(x)
    return out


def cases():
    x = np.random.default_rng(0).standard_normal((100, 40))
    return [(scale, x, True), (scale, x, False), (limit_blocks, x, 3.2), (column_means, x)]


if __name__ == "__main__":
    for function, *args in cases():
        print(f"{function.__name__}: {function(*args).ravel()[:4]}")
