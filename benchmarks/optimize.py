"""What the e-graph gains and costs: `optimize=True` against `False`.

The first rows are programs written in the obvious way, and the rest are the usual workloads, which
it must not slow down. Name rows to run only those. `--models` adds the pretrained models.
"""

import os
import sys
import tempfile
import time
from types import SimpleNamespace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from run import timed
from workloads import WORKLOADS, normal, softmax_of

import treadle as td


def last_token_logits():
    up, down = normal(1, 256, 1024, scale=0.06), normal(2, 1024, 256, scale=0.03)
    head = normal(3, 256, 8000, scale=0.06)

    def run(x):
        x = x + np.maximum(x @ up, 0) @ down
        return softmax_of(np, x @ head)[-1]

    return run, (normal(0, 128, 256),)


def matrix_chain():
    def run(a, b, c, v):
        return a @ b @ c @ v

    return run, (*(normal(seed, 384, 384) for seed in range(3)), normal(3, 384))


def ridge_gradient():
    def run(x, y, w):
        return x.T @ x @ w - x.T @ y + 0.1 * w

    return run, (normal(0, 2000, 256), normal(1, 2000), normal(2, 256))


def linear_attention():
    def run(q, k, v):
        return np.maximum(q, 0) @ np.maximum(k, 0).mT @ v

    return run, tuple(normal(seed, 4, 1024, 32) for seed in range(3))


def leverages():
    return lambda x, cov: np.diag(x @ cov @ x.T), (normal(0, 1500, 64), normal(1, 64, 64))


def trace_of_product():
    return lambda a, b: np.trace(a @ b), (normal(0, 512, 512), normal(1, 512, 512))


def mean_embedding():
    w = normal(1, 512, 512)
    return lambda x: (x @ w).mean(axis=0), (normal(0, 1024, 512),)


def stacked_projections():
    whiten, rotate, reduce = normal(1, 256, 256), normal(2, 256, 256), normal(3, 256, 32)
    return lambda x: x @ whiten @ rotate @ reduce, (normal(0, 1024, 256),)


def similarities():
    def run(a, b):
        return (a[:, None, :] * b[None, :, :]).sum(axis=-1)

    return run, (normal(0, 512, 128), normal(1, 512, 128))


def windowed_convolution():
    kernel = normal(1, 32, 3, 3, 64)

    def run(x):
        windows = sliding_window_view(x, (3, 3), axis=(0, 1))
        return np.maximum((windows[..., None] * kernel).sum(axis=(2, 3, 4)), 0)

    return run, (normal(0, 58, 58, 32),)


NATURAL = [
    last_token_logits,
    matrix_chain,
    ridge_gradient,
    linear_attention,
    leverages,
    trace_of_product,
    mean_embedding,
    stacked_projections,
    similarities,
    windowed_convolution,
]


def usual(workload):
    ops = SimpleNamespace(xp=td, array=np.asarray, scan=td.scan, while_loop=td.while_loop)
    function, inputs, size = workload(ops)
    return function, inputs(size)


def compare(function, inputs):
    """Milliseconds without and with the e-graph, its share of compile time, and what it kept."""
    on, off = td.jit(function), td.jit(function, optimize=False)
    start = time.perf_counter()
    search = on.explain(*inputs).egraph
    share = search.total_time / (time.perf_counter() - start)
    want = off(*inputs)
    assert np.abs(on(*inputs) - want).max() <= 1e-3 * np.abs(want).max()
    pairs, deadline = [], time.perf_counter() + 1.5
    while len(pairs) < 5 or time.perf_counter() < deadline:  # In turn, so that noise hits both.
        pairs.append([timed(f, inputs)[0] for f in (off, on)])
    return *np.min(pairs, axis=0), share, ", ".join(sorted(search.chosen))


def model_shares():
    import models
    import torch

    import treadle.torch

    for name, (source, inputs, size) in models.MODELS.items():
        module, args = models.load(source), tuple(map(torch.from_numpy, inputs(size)))
        exported = torch.export.export(module, args)  # PyTorch's own time is left out.
        start = time.perf_counter()
        search = treadle.torch.compile(exported, args, freeze=True).explain(*args).egraph
        share = search.total_time / (time.perf_counter() - start)
        print(f"| {name} | | | | {share:.0%} | {', '.join(sorted(search.chosen))} |", flush=True)


def main(names):
    programs = {make.__name__: make for make in NATURAL}
    programs |= {name: lambda w=workload: usual(w) for name, workload in WORKLOADS.items()}
    td.jit(lambda x: x + 1)(np.ones(3))  # The first compile of a process also starts LLVM.
    print("| program | off, ms | on, ms | gain | share of compile | rules kept |")
    print("|---|---|---|---|---|---|")
    for name in [name for name in names if name != "--models"] if names else programs:
        off, on, share, rules = compare(*programs[name]())
        cells = f"{off:.3f} | {on:.3f} | {off / on:.2f}x | {share:.0%} | {rules}"
        print(f"| {name} | {cells} |", flush=True)
    if "--models" in names:
        model_shares()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TREADLE_CACHE_DIR"] = cache
        main(sys.argv[1:])
