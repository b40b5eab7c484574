"""Attention with an online softmax, so that the full matrix of scores never exists.

Each tile of queries steps through the keys, keeping a running maximum and a running sum, and
rescaling what it has so far whenever the maximum rises.

    python examples/attention.py
"""

import numpy as np

import treadle as td


@td.jit(shapes={"q": "heads n d", "k": "heads m d", "v": "heads m e"})
def attention(q, k, v, causal=False):
    heads, n, d = q.shape
    out = td.empty((heads, n, v.shape[-1]), q.dtype)
    for h, r in td.tiles((heads, n), (1, 48)):
        queries = q[h, r] * d**-0.5
        top = td.full_like(queries[..., :1], -np.inf)
        total, result = td.zeros_like(top), td.zeros_like(out[h, r])
        # A causal tile never looks at the keys after its last query.
        for s in td.steps(min(r.stop, k.shape[1]) if causal else k.shape[1], 128):
            scores = queries @ k[h, s].mT
            if causal:
                seen = td.arange(s.start, s.stop) <= td.arange(r.start, r.stop)[:, None]
                scores = td.where(seen, scores, -np.inf)
            new_top = td.maximum(top, td.max(scores, axis=-1, keepdims=True))
            weights, shrink = td.exp(scores - new_top), td.exp(top - new_top)
            total = total * shrink + td.sum(weights, axis=-1, keepdims=True)
            result = result * shrink + weights @ v[h, s]
            top = new_top
        out[h, r] = result / total
    return out


def cases():
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 150, 16), np.float32)
    return [(attention, q, k, v), (attention, q, k, v, True)]


if __name__ == "__main__":
    for function, *args in cases():
        print(function(*args)[0, -1, :4])
    print(attention.explain(*args))
