"""Products with weights in each stored form: milliseconds, and the speed-up over float32.

    python benchmarks/small_weights.py [--rows 1,8,128] [--layers 24] [--threads N]

Each call is a chain of `x @ w.T` through 1024 x 1024 matrices that do not fit the caches together.
"""

import argparse
from time import perf_counter, thread_time

import numpy as np

import treadle as td

STORE = {
    "float32": lambda w: w,
    "bfloat16": lambda w: w.astype(td.bfloat16),
    "float16": lambda w: w.astype(np.float16),
    "int8": lambda w: (w * 32).astype(np.int8),
    "8 bits": lambda w: td.quantize(w, 8),
    "4 bits": lambda w: td.quantize(w, 4),
    "8 bits, activations=8": lambda w: td.quantize(w, 8, activations=8),
    "4 bits, activations=8": lambda w: td.quantize(w, 4, activations=8),
}


def chain(weights, freeze):
    def run(x):
        for w in weights:
            x = np.clip(x @ w.T, -1, 1)
        return x

    return td.jit(run, freeze=freeze, shapes={"x": "rows 1024"})


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", default="1,8,128")
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--threads", type=int, default=td.get_num_threads())
    parser.add_argument("--repeats", type=int, default=10)
    args, chance = parser.parse_args(), np.random.default_rng(0)
    td.set_num_threads(args.threads)
    clock = thread_time if args.threads == 1 else perf_counter  # Other processes count for less.
    matrices = [chance.standard_normal((1024, 1024), np.float32) / 2 for _ in range(args.layers)]
    stored = {name: list(map(store, matrices)) for name, store in STORE.items()}
    inputs = [chance.standard_normal((int(n), 1024), np.float32) for n in args.rows.split(",")]
    for freeze in (True, False):
        functions = {name: chain(weights, freeze) for name, weights in stored.items()}
        best = {name: np.full(len(inputs), np.inf) for name in functions}
        for _ in range(args.repeats + 1):  # They take turns, so that noise falls on all alike.
            for name, f in functions.items():
                for k, x in enumerate(inputs):
                    began = clock()
                    f(x)
                    best[name][k] = min(best[name][k], clock() - began)
        print(f"{'frozen' if freeze else 'live':<22}", *(f"{len(x):>9} rows" for x in inputs))
        for name, times in best.items():
            cells = (f"{t * 1e3:7.2f} {base / t:5.2f}x" for t, base in zip(times, best["float32"]))
            print(f"{name:<22}", *cells)


if __name__ == "__main__":
    main()
