"""Exponential smoothing with an ordinary loop: compiled once, for any length, with its gradient."""

import time

import numpy as np

import treadle as td


def smooth(xs, alpha):
    out, level = np.empty_like(xs), xs[0]
    for t in range(len(xs)):
        level = alpha * xs[t] + (1 - alpha) * level
        out[t] = level
    return out


def seconds(function, *args):
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def main():
    prices = 100 + np.random.default_rng(0).standard_normal(500_000).cumsum()
    fast = td.jit(smooth)
    print(f"first call, with the compile: {seconds(fast, prices[:1000], 0.1):.2f} s")
    np.testing.assert_allclose(fast(prices, 0.1), smooth(prices, 0.1), atol=1e-9)
    print("last smoothed values:", fast(prices, 0.1)[-3:])

    plain, native = seconds(smooth, prices, 0.1), min(seconds(fast, prices, 0.1) for _ in range(5))
    print(
        f"NumPy {plain * 1e3:.1f} ms, Treadle {native * 1e3:.2f} ms: {plain / native:.0f}x faster"
    )
    print("compiles for both lengths:", fast.compile_count)

    slope = td.grad(lambda alpha: ((fast(prices, alpha)[:-1] - prices[1:]) ** 2).mean())
    print(f"derivative of the forecast error in alpha: {slope(0.1):.3f}")


if __name__ == "__main__":
    main()
