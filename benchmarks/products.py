"""Symmetric products, and two products with one large matrix, beside the same code in NumPy."""

import sys
import time

import numpy as np
from run import steady

import treadle as td


def gram(x):
    return x.T @ x


def covariance(x):
    return np.cov(x)


def distances(x):
    squares = (x * x).sum(1)
    return np.sqrt(np.maximum(squares[:, None] + squares - 2 * (x @ x.T), 0) + 1)


def tall_gram(x):
    return np.einsum("ni,nj->ij", x, x, optimize=True) / len(x)


def normal_step(a, v):
    return a.T @ (a @ v)


def logistic_step(x, y, w):
    p = 1 / (1 + np.exp(-(x @ w) / 20))
    return w - 0.1 * ((p - y) @ x) / len(y) * np.mean((p - y) ** 2)


def both_ways(a, p, r):
    return np.concatenate([np.dot(r, a), np.dot(a, p)])


def power_method(a, v):
    for _ in range(5):
        v = a.T @ (a @ v)
        v = v / np.linalg.norm(v)
    return v


F32, F64 = np.float32, np.float64
PROGRAMS = {
    gram: (F64, (2000, 1200)),
    covariance: (F64, (800, 3000)),
    distances: (F32, (1500, 512)),
    tall_gram: (F64, (50_000, 200)),
    normal_step: (F64, (8000, 6000), (6000,)),
    logistic_step: (F64, (100_000, 300), (100_000,), (300,)),
    both_ways: (F32, (6000, 7000), (7000,), (6000,)),
    power_method: (F32, (20_000, 1500), (1500, 3)),
}

if __name__ == "__main__":
    rng = np.random.default_rng(0)
    for f, (dtype, *shapes) in PROGRAMS.items():
        if f.__name__ in sys.argv[1:] or not sys.argv[1:]:
            args, compiled = [rng.random(shape, dtype) - 0.5 for shape in shapes], td.jit(f)
            got, wanted = compiled(*args), f(*args)
            assert abs(got - wanted).max() < 1000 * np.finfo(dtype).eps * abs(wanted).max()
            theirs = steady(f, args, 0.2)
            time.sleep(0.15)  # NumPy's threads go to sleep.
            own = steady(compiled, args, 0.2)
            print(
                f"{f.__name__:14} Treadle {own:6.2f} ms, NumPy {theirs:6.2f}, {theirs / own:.2f}x"
            )
