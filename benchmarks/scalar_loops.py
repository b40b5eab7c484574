"""Loops over single elements, beside Numba, which checks no bounds. The same source serves both."""

import math
import statistics
import sys

import numba
import numpy as np
from python_loops import compare, heading

import treadle as td


def dynamic_time_warping(a, b):
    n, m = len(a), len(b)
    cost = np.full((n + 1, m + 1), np.inf)
    cost[0, 0] = 0.0
    for i in range(1, n + 1):
        for j in range(1, m + 1):
            best = min(cost[i - 1, j], cost[i, j - 1], cost[i - 1, j - 1])
            cost[i, j] = abs(a[i - 1] - b[j - 1]) + best
    return cost[n, m]


def biquad(x, b, a):
    y = np.zeros(len(x))
    for n in range(2, len(x)):
        y[n] = b[0] * x[n] + b[1] * x[n - 1] + b[2] * x[n - 2] - a[1] * y[n - 1] - a[2] * y[n - 2]
    return y


def tridiagonal(lower, diagonal, upper, rhs):
    n = len(rhs)
    c, x = np.empty(n), np.empty(n)
    c[0], x[0] = upper[0] / diagonal[0], rhs[0] / diagonal[0]
    for i in range(1, n):
        pivot = diagonal[i] - lower[i] * c[i - 1]
        c[i] = upper[i] / pivot
        x[i] = (rhs[i] - lower[i] * x[i - 1]) / pivot
    for i in range(n - 2, -1, -1):
        x[i] -= c[i] * x[i + 1]
    return x


def edit_distance(a, b):
    d = np.zeros((len(a) + 1, len(b) + 1), np.int64)
    d[:, 0], d[0] = np.arange(len(a) + 1), np.arange(len(b) + 1)
    for i in range(1, len(a) + 1):
        for j in range(1, len(b) + 1):
            cost = 0 if a[i - 1] == b[j - 1] else 1
            d[i, j] = min(d[i - 1, j] + 1, d[i, j - 1] + 1, d[i - 1, j - 1] + cost)
    return d[-1]


def knapsack(weights, values, capacity):
    best = np.zeros(capacity + 1)
    for i in range(len(weights)):
        for room in range(capacity, weights[i] - 1, -1):
            if best[room - weights[i]] + values[i] > best[room]:
                best[room] = best[room - weights[i]] + values[i]
    return best


def viterbi(emissions, transitions):
    steps, n = emissions.shape
    scores, back = np.zeros((steps, n)), np.zeros((steps, n), np.int64)
    for t in range(1, steps):
        for j in range(n):
            best, origin = -np.inf, 0
            for i in range(n):
                score = scores[t - 1, i] + transitions[i, j]
                if score > best:
                    best, origin = score, i
            scores[t, j], back[t, j] = best + emissions[t, j], origin
    return back


def shortest_paths(graph):
    d, n = graph.copy(), len(graph)
    for k in range(n):
        for i in range(n):
            for j in range(n):
                if d[i, k] + d[k, j] < d[i, j]:
                    d[i, j] = d[i, k] + d[k, j]
    return d


def gauss_seidel(f):
    u = np.zeros_like(f)
    for _ in range(20):
        for i in range(1, f.shape[0] - 1):
            for j in range(1, f.shape[1] - 1):
                u[i, j] = 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1] - f[i, j])
    return u


def any_order_filter(b, a, x):
    y = np.zeros_like(x)
    for n in range(len(x)):
        total = 0.0
        for k in range(len(b)):
            if n - k >= 0:
                total += b[k] * x[n - k]
        for k in range(1, len(a)):
            if n - k >= 0:
                total -= a[k] * y[n - k]
        y[n] = total
    return y


def garch(returns):
    variance, loss = 1.0, 0.0
    for t in range(len(returns)):
        loss += math.log(variance) + returns[t] ** 2 / variance
        variance = 0.05 + 0.1 * returns[t] ** 2 + 0.85 * variance
    return loss


def spiking_neurons(currents):
    steps, n = currents.shape
    voltage, spikes = np.zeros(n), np.zeros(n)
    for t in range(steps):
        for i in range(n):
            voltage[i] += 0.1 * (currents[t, i] - voltage[i])
            if voltage[i] > 0.3:
                voltage[i] = 0.0
                spikes[i] += 1
    return spikes


def sparse_product(starts, columns, values, x):
    y = np.zeros(len(starts) - 1)
    for i in range(len(y)):
        for k in range(starts[i], starts[i + 1]):
            y[i] += values[k] * x[columns[k]]
    return y


def mandelbrot(xs, ys):
    out = np.zeros((len(ys), len(xs)), np.int64)
    for i in range(len(ys)):
        for j in range(len(xs)):
            a, b, n = 0.0, 0.0, 0
            while n < 100 and a * a + b * b < 4:
                a, b, n = a * a - b * b + xs[j], 2 * a * b + ys[i], n + 1
            out[i, j] = n
    return out


def sieve(n):
    prime = np.ones(n, np.bool_)
    for i in range(2, n):
        if prime[i]:
            for j in range(2 * i, n, i):
                prime[j] = False
    return prime.sum()


def congruential_histogram(n):
    state, counts = 1, np.zeros(97, np.int64)
    for _ in range(n):
        state = (state * 1103515245 + 12345) % 2147483648
        counts[state % 97] += 1
    return counts


def insertion_sort(x):
    a = x.copy()
    for i in range(1, len(a)):
        key, j = a[i], i - 1
        while j >= 0 and a[j] > key:
            a[j + 1] = a[j]
            j -= 1
        a[j + 1] = key
    return a


def cases():
    rng = np.random.default_rng(0)
    normal, integers = rng.standard_normal, rng.integers
    a, b, c, d = normal((4, 200_000))
    return {
        dynamic_time_warping: (a[:500], b[:500]),
        biquad: (a, np.array([0.2, 0.3, 0.1]), np.array([1.0, -0.5, 0.25])),
        tridiagonal: (a, np.abs(b) + 10, c, d),
        edit_distance: tuple(integers(0, 4, (2, 600))),
        knapsack: (integers(1, 50, 200), rng.random(200), 4000),
        viterbi: (normal((1000, 24)), normal((24, 24))),
        shortest_paths: (rng.random((100, 100)),),
        gauss_seidel: (normal((128, 128)),),
        any_order_filter: (b[:5], np.array([1, 0.2, 0.1, 0.05, 0.01]), a),
        garch: (a,),
        spiking_neurons: (normal((3000, 100)),),
        sparse_product: (np.arange(0, 200_001, 8), integers(0, 50_000, 200_000), a, b[:50_000]),
        mandelbrot: (np.linspace(-2, 1, 200), np.linspace(-1, 1, 150)),
        sieve: (500_000,),
        congruential_histogram: (500_000,),
        insertion_sort: (a[:2000],),
    }


if __name__ == "__main__":
    heading("ms", "treadle", "numba", "treadle / numba")
    ratios = [
        compare(function.__name__, td.jit(function), numba.njit(function), inputs, 0.5)
        for function, inputs in cases().items()
        if function.__name__ in (sys.argv[1:] or [function.__name__])
    ]
    print(f"\ngeometric mean {statistics.geometric_mean(ratios):.2f}")
