"""The memory that a decoder keeps resident, beside the size of its weights. Linux only.

    python benchmarks/resident.py Q4_0 [--route live|frozen|loaded]

The interpreter's share is what is resident once a tiny function has been compiled, with an empty
disk cache so that LLVM's own code has been read. The caller's key/value cache is neither weights
nor Treadle's, so the ratio is given both without it and with it.
"""

import argparse
import gc
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import llama
import numpy as np

import treadle as td


def resident():
    gc.collect()
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmRSS:")[2].split()[0]) * 1024


def model(kind):
    """The function, and the size of its weights."""

    def weights(shape):
        return llama.STORE[kind](0.02 * rng.standard_normal(shape, np.float32))

    rng = np.random.default_rng(0)
    table = weights((llama.WORDS, llama.WIDTH))
    layers = [list(map(weights, llama.MATRICES.values())) for _ in range(llama.LAYERS)]
    return llama.llama(table, layers), table.nbytes + sum(w.nbytes for x in layers for w in x)


def save(path, kind):
    f, stored = model(kind)
    td.save(path, f, llama.empty_cache(1), np.array([[1]]), 1)
    return stored


def main(folder):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kind", choices=list(llama.STORE))
    parser.add_argument("--route", choices=["live", "frozen", "loaded"], default="live")
    args, path = parser.parse_args(), folder / "model.td"
    if args.route == "loaded":
        with ProcessPoolExecutor(1) as other:
            stored = other.submit(save, path, args.kind).result()
    os.environ["TREADLE_CACHE_DIR"] = str(folder / "cache")
    td.jit(lambda x: np.tanh(x @ x))(np.ones((40, 40), np.float32))
    interpreter = resident()
    cache = [[x + 0 for x in pair] for pair in llama.empty_cache(1)]  # Written, so it is resident.
    own = sum(x.nbytes for pair in cache for x in pair)
    if args.route == "loaded":
        f = td.load(path)
    else:
        f, stored = model(args.kind)
        f = td.jit(f, freeze=args.route == "frozen")
    for position in range(1, 17):
        f(cache, np.array([[position]]), position)
    used = resident() - interpreter - own
    print(f"{used / 1e6:.0f} MB for {stored / 1e6:.0f} MB of weights: {used / stored:.2f}x")
    print(f"With the caller's cache of {own / 1e6:.0f} MB: {(used + own) / stored:.2f}x")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
