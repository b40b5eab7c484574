"""A blocked matrix product: tiles of the result in parallel, steps along the sum in order.

Each block's `@` uses the same register-tiled template as a whole product does.

    python examples/matmul.py
"""

import numpy as np

import treadle as td


@td.jit(shapes={"a": "m k", "b": "k n"})
def matmul(a, b):
    (m, k), n = a.shape, b.shape[1]
    out = td.empty((m, n), a.dtype)
    for rows, columns in td.tiles((m, n), (96, 256)):
        total = td.zeros_like(out[rows, columns])
        for inner in td.steps(k, 256):
            total += a[rows, inner] @ b[inner, columns]
        out[rows, columns] = total
    return out


def cases():
    rng = np.random.default_rng(0)
    return [(matmul, *(rng.standard_normal(s, np.float32) for s in [(200, 300), (300, 270)]))]


if __name__ == "__main__":
    ((_, a, b),) = cases()
    print("the largest difference from NumPy is", np.abs(matmul(a, b) - a @ b).max())
    print(matmul.explain(a, b))
