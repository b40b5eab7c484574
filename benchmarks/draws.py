"""Samplers that draw in their loops, under Treadle, Numba and plain Python.

`python benchmarks/draws.py [ROUNDS]` prints the least processor time of each, on one thread.
"""

import math
import random
import sys
import time

import numba
import numpy as np

import treadle as td


def metropolis(rng, steps):
    x, level, chain = 0.0, 0.0, np.empty(steps)
    for k in range(steps):
        proposal = x + rng.normal(0.0, 1.0)
        new = -0.5 * proposal * proposal
        if rng.random() < math.exp(new - level):
            x, level = proposal, new
        chain[k] = x
    return chain


def metropolis_global(rng, steps):
    x, level, chain = 0.0, 0.0, np.empty(steps)
    for k in range(steps):
        proposal = x + np.random.normal(0.0, 1.0)
        new = -0.5 * proposal * proposal
        if np.random.random() < math.exp(new - level):
            x, level = proposal, new
        chain[k] = x
    return chain


def metropolis_random(rng, steps):
    x, level, chain = 0.0, 0.0, np.empty(steps)
    for k in range(steps):
        proposal = x + random.gauss(0.0, 1.0)
        new = -0.5 * proposal * proposal
        if random.random() < math.exp(new - level):
            x, level = proposal, new
        chain[k] = x
    return chain


def particle_filter(rng, count):
    particles, means = rng.standard_normal(count), np.empty(50)
    for t in range(50):
        particles = 0.9 * particles + rng.normal(0.0, 0.5, count)
        weights = np.exp(-0.5 * (math.sin(t) - particles) ** 2)
        weights /= weights.sum()
        means[t] = (weights * particles).sum()
        places = (rng.random() + np.arange(count)) / count
        particles = particles[np.minimum(np.searchsorted(np.cumsum(weights), places), count - 1)]
    return means


CASES = [
    *((f, n) for f in (metropolis, metropolis_global, metropolis_random) for n in (10**4, 10**5)),
    (particle_filter, 1000),
    (particle_filter, 10_000),
]


def milliseconds(function, size):
    np.random.seed(0), random.seed(0)
    rng, start = np.random.default_rng(0), time.thread_time()
    result = function(rng, size)
    return (time.thread_time() - start) * 1e3, result


def main(rounds=15):
    td.set_num_threads(1)
    compiled = {f: (td.jit(f), numba.njit(f)) for f, _ in CASES}
    print("| Program | Size | Treadle, ms | Numba, ms | Python, ms |\n|---|---:|---:|---:|---:|")
    for function, size in CASES:
        plain, want = milliseconds(function, size)
        np.testing.assert_allclose(milliseconds(compiled[function][0], size)[1], want, 1e-9)
        times = [[milliseconds(f, size)[0] for f in compiled[function]] for _ in range(rounds)]
        ours, theirs = np.min(times, axis=0)
        print(f"| `{function.__name__}` | {size:,} | {ours:.3g} | {theirs:.3g} | {plain:.3g} |")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
