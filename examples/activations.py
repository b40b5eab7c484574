"""SiLU, GELU, SwiGLU and GeGLU from basic operations, as tile kernels.

Each tile is read once and written once: the operations between fuse into one vector loop.

    python examples/activations.py
"""

import math

import numpy as np

import treadle as td


def silu_of(x):
    return x / (1 + td.exp(-x))


def gelu_of(x):
    return 0.5 * x * (1 + td.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def by_rows(function, *arrays):
    """A helper is compiled with its caller, so a loop over tiles can be shared."""
    out = td.empty_like(arrays[0])
    for r in td.tiles(len(out), 16):
        out[r] = function(*[x[r] for x in arrays])
    return out


@td.jit
def silu(x):
    return by_rows(silu_of, x)


@td.jit
def gelu(x):
    return by_rows(gelu_of, x)


@td.jit
def swiglu(gate, up):
    return by_rows(lambda g, u: silu_of(g) * u, gate, up)


@td.jit
def geglu(gate, up):
    return by_rows(lambda g, u: gelu_of(g) * u, gate, up)


def cases():
    x, y = np.random.default_rng(0).standard_normal((2, 70, 50), np.float32)
    return [(silu, x), (gelu, x), (swiglu, x, y), (geglu, x, y)]


if __name__ == "__main__":
    for function, *args in cases():
        print(f"{function.__name__}: {function(*args)[0, :4]}")
    print(swiglu.explain(*args))
