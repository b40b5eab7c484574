"""Batch and sequence axes that change from call to call, with one compile.

python examples/dynamic_shapes.py
"""

import numpy as np

import treadle as td


@td.jit(shapes={"x": "batch time 64", "lengths": "batch"})
def mean_pool(x, lengths):
    """The mean of each sequence's own frames. `lengths` makes a size that comes from data."""
    out = td.zeros((x.shape[0], 64), x.dtype)
    for tile in td.tiles(x.shape[0], 4):
        for b in range(tile.start, tile.stop):
            if lengths[b] > 0:
                out[b] = x[b, : lengths[b]].mean(axis=0)
    return out


def cases():
    rng = np.random.default_rng(0)
    return [
        (mean_pool, rng.standard_normal((batch, time, 64)), rng.integers(0, time + 1, batch))
        for batch, time in [(1, 5), (9, 130), (32, 1), (0, 7)]
    ]


if __name__ == "__main__":
    for _, x, lengths in cases():
        print(x.shape, "->", mean_pool(x, lengths).shape, "compiles:", mean_pool.compile_count)
    try:
        mean_pool(np.zeros((2, 5, 64)), np.array([1, 2, 3]))
    except td.ShapeError as error:
        print("ShapeError:", error)
