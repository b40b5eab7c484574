"""The memory that a decoder keeps resident, beside the size of its weights. Linux only.

    python benchmarks/resident.py Q4_0 [--live]

The interpreter's share is what is resident once a tiny function has been compiled. The caller's
key/value cache is neither weights nor Treadle's, so the ratio is given both without it and with it.
"""

import argparse
import gc
from pathlib import Path

import llama
import numpy as np

import treadle as td


def resident():
    gc.collect()
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmRSS:")[2].split()[0]) * 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kind", choices=list(llama.STORE))
    parser.add_argument("--live", action="store_true", help="do not freeze the weights")
    args, rng = parser.parse_args(), np.random.default_rng(0)
    td.jit(lambda x: np.tanh(x @ x))(np.ones((40, 40), np.float32))
    interpreter = resident()
    cache = [[x + 0 for x in pair] for pair in llama.empty_cache(1)]  # Written, so it is resident.
    own = sum(x.nbytes for pair in cache for x in pair)

    def weights(shape):
        return llama.STORE[args.kind](0.02 * rng.standard_normal(shape, np.float32))

    table = weights((llama.WORDS, llama.WIDTH))
    layers = [list(map(weights, llama.MATRICES.values())) for _ in range(llama.LAYERS)]
    stored = table.nbytes + sum(w.nbytes for layer in layers for w in layer)
    f = td.jit(llama.llama(table, layers), freeze=not args.live)
    for position in range(16):
        f(cache, np.array([[position]]), position)
    used = resident() - interpreter - own
    print(f"{used / 1e6:.0f} MB for {stored / 1e6:.0f} MB of weights: {used / stored:.2f}x")
    print(f"With the caller's cache of {own / 1e6:.0f} MB: {(used + own) / stored:.2f}x")


if __name__ == "__main__":
    main()
