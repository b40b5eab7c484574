"""Products with weights in each stored form: milliseconds, and the speed-up over float32.

    python benchmarks/small_weights.py [--rows 1,8,128] [--layers 24] [--threads N] [--eager]

Each call is a chain of `x @ w.T` through 1024 x 1024 matrices that do not fit the caches together.
With `--eager` it is a PyTorch module, and the speed-up is over eager PyTorch in the same dtype. A
quantized module has `activations=8`, and is compared with eager float32.
"""

import argparse
import copy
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


def least_times(functions, inputs, repeats, clock):
    """For each function and input. They take turns, so that noise falls on all alike."""
    best = {name: np.full(len(inputs), np.inf) for name in functions}
    for _ in range(repeats + 1):
        for name, f in functions.items():
            for k, x in enumerate(inputs):
                began = clock()
                f(x)
                best[name][k] = min(best[name][k], clock() - began)
    return best


def show(name, times, others):
    print(f"{name:<22}", *(f"{t * 1e3:7.2f} {base / t:5.2f}x" for t, base in zip(times, others)))


def beside_eager(matrices, inputs, timing):
    import torch

    import treadle.torch

    torch.set_grad_enabled(False)
    torch.set_num_threads(td.get_num_threads())
    kinds = {
        "float32": (torch.float32, None),
        "bfloat16": (torch.bfloat16, None),
        "float16": (torch.float16, None),
        "8 bits": (torch.float32, 8),
        "4 bits": (torch.float32, 4),
    }
    for kind, (dtype, bits) in kinds.items():
        model = torch.nn.Sequential()
        for w in matrices:
            model.extend([torch.nn.Linear(1024, 1024, bias=False), torch.nn.Hardtanh()])
            model[-2].weight.copy_(torch.from_numpy(w))
        model, given = model.to(dtype), [torch.from_numpy(x).to(dtype) for x in inputs]
        functions = {"eager": model}
        if bits:
            model = treadle.torch.quantize(copy.deepcopy(model), bits, activations=8)
        torch.compiler.reset()
        for name, freeze in (("frozen", True), ("live", False)):
            functions[f"td.jit, {name}"] = td.jit(model, freeze=freeze)
            options = {"backend": "treadle", "options": {"freeze": freeze}}
            functions[f"torch.compile, {name}"] = torch.compile(model, **options)
        best = least_times(functions, given, *timing)
        print(kind)
        for name in list(best)[1:]:
            show(name, best[name], best["eager"])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", default="1,8,128")
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--threads", type=int, default=td.get_num_threads())
    parser.add_argument("--repeats", type=int, default=10)
    parser.add_argument("--eager", action="store_true")
    args, chance = parser.parse_args(), np.random.default_rng(0)
    td.set_num_threads(args.threads)
    clock = thread_time if args.threads == 1 else perf_counter  # Other processes count for less.
    matrices = [chance.standard_normal((1024, 1024), np.float32) / 2 for _ in range(args.layers)]
    inputs = [chance.standard_normal((int(n), 1024), np.float32) for n in args.rows.split(",")]
    heads = [f"{len(x):>9} rows" for x in inputs]
    if args.eager:
        print(" " * 22, *heads)
        beside_eager(matrices, inputs, (args.repeats, clock))
        return
    stored = {name: list(map(store, matrices)) for name, store in STORE.items()}
    for freeze in (True, False):
        functions = {name: chain(weights, freeze) for name, weights in stored.items()}
        best = least_times(functions, inputs, args.repeats, clock)
        print(f"{'frozen' if freeze else 'live':<22}", *heads)
        for name, times in best.items():
            show(name, times, best["float32"])


if __name__ == "__main__":
    main()
