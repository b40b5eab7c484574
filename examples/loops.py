"""Ordinary Python, compiled as written: a filter, a search that stops early, and a growing list.

python examples/loops.py
"""

import numpy as np

import treadle as td


@td.jit
def smooth(xs, alpha):
    out, level = np.empty_like(xs), xs[0]
    for t in range(len(xs)):
        level = alpha * xs[t] + (1 - alpha) * level
        out[t] = level
    return out


@td.jit
def square_root(a, tolerance=1e-12):
    assert a > 0, f"there is no root to find for {a}"
    x = a
    for step in range(100):
        x = (x + a / x) / 2
        if abs(x * x - a) < tolerance * a:
            return x, step + 1
    raise RuntimeError("Newton's method did not converge")


@td.jit
def drawdowns(prices, depth):
    """The peak and the trough of each fall that is deeper than `depth`, once it has recovered."""
    falls, peak, trough = [], 0, None
    for t, price in enumerate(prices):
        if price >= prices[peak]:
            if trough is not None and prices[trough] < (1 - depth) * prices[peak]:
                falls.append((peak, trough))
            peak, trough = t, None
        elif trough is None or price < prices[trough]:
            trough = t
    return falls


def cases():
    prices = 100 * np.exp(np.random.default_rng(0).normal(1e-3, 0.01, 2000).cumsum())
    return [(smooth, prices, 0.1), (square_root, 2.0), (drawdowns, prices, 0.08)]


if __name__ == "__main__":
    for function, *args in cases():
        print(f"{function.__name__}: {function(*args)}")
