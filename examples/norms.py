"""LayerNorm and RMSNorm as tile kernels. The last tile is simply shorter: there are no masks.

python examples/norms.py
"""

import numpy as np

import treadle as td


@td.jit(shapes={"x": "rows d", "gain": "d", "bias": "d"})
def layer_norm(x, gain, bias, eps=1e-5):
    out = td.empty_like(x)
    for r in td.tiles(x.shape[0], 8):
        centred = x[r] - td.mean(x[r], axis=-1, keepdims=True)
        variance = td.mean(centred * centred, axis=-1, keepdims=True)
        out[r] = centred / td.sqrt(variance + eps) * gain + bias
    return out


@td.jit(shapes={"x": "rows d", "gain": "d"})
def rms_norm(x, gain, eps=1e-6):
    out = td.empty_like(x)
    for r in td.tiles(x.shape[0], 8):
        out[r] = x[r] / td.sqrt(td.mean(x[r] ** 2, axis=-1, keepdims=True) + eps) * gain
    return out


def cases():
    rng = np.random.default_rng(0)
    x, (gain, bias) = (rng.standard_normal((n, 96), np.float32) for n in (45, 2))
    return [(layer_norm, x, gain, bias), (rms_norm, x, gain)]


if __name__ == "__main__":
    for function, *args in cases():
        print(f"{function.__name__}: {function(*args)[0, :4]}")
        print(function.explain(*args))
