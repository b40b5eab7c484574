"""A kernel that holds a loop, and a loop that calls a kernel. Each is one native function.

python examples/nested_loops.py
"""

import numpy as np

import treadle as td


@td.jit(shapes={"x": "time channels", "decay": "channels"})
def leaky_sums(x, decay):
    """Channels are independent, so each tile of them runs through all of time on one thread."""
    out = td.empty_like(x)
    for c in td.tiles(x.shape[1], 64):
        state = td.zeros_like(decay[c])
        for t in range(len(x)):
            state = decay[c] * state + x[t, c]
            out[t, c] = state
    return out


@td.jit
def multiply(matrix, vector):
    out = td.empty(len(matrix), vector.dtype)
    for r in td.tiles(len(matrix), 32):
        out[r] = matrix[r] @ vector
    return out


@td.jit(shapes={"matrix": "n n"})
def largest_eigenvalue(matrix, tolerance=1e-10):
    vector, estimate = td.ones(len(matrix)), 0.0
    while True:
        product = multiply(matrix, vector)
        previous, estimate = estimate, td.sqrt(product @ product)
        vector = product / estimate
        if abs(estimate - previous) < tolerance * estimate:
            return estimate


def cases():
    rng = np.random.default_rng(0)
    return [
        (leaky_sums, rng.standard_normal((50, 150)), rng.random(150)),
        (largest_eigenvalue, rng.random((70, 70))),
    ]


if __name__ == "__main__":
    for function, *args in cases():
        print(f"{function.__name__}: {np.ravel(function(*args))[-3:]}")
