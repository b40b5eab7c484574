#!/usr/bin/env python3
"""How the cost of a gradient grows with the number of trips, beside the cost of the function."""

import timeit

import numpy as np

import treadle as td


def reads_and_writes(xs):
    out, level = np.empty_like(xs), xs[0]
    for t in range(len(xs)):
        level = np.tanh(0.1 * xs[t] + 0.9 * level)
        out[t] = level
    return (out**2).sum()


def reads_its_output(xs):
    out = np.zeros_like(xs)
    for t in range(2, len(xs)):
        out[t] = 0.5 * out[t - 1] - 0.2 * np.sin(out[t - 2]) + xs[t]
    return (out**2).sum()


def inner_loop(xs):
    out = np.zeros_like(xs)
    for t in range(len(xs)):
        for lag in range(1, min(t, 4) + 1):
            out[t] += 0.2 * np.tanh(out[t - lag])
        out[t] += xs[t]
    return (out**2).sum()


def writes_under_a_branch(xs):
    out = np.zeros_like(xs)
    for t in range(1, len(xs)):
        if xs[t].sum() > 0:
            out[t] = np.sin(out[t - 1] + xs[t])
    return (out**2).sum()


def while_loop(xs):
    t, level = 0, xs[0]
    while t < len(xs) and level.sum() < 1e9:
        level = np.tanh(0.1 * xs[t] + 0.9 * level)
        t += 1
    return level.sum()


def growing_list(xs):
    kept = [xs[0]]
    for x in xs:
        if x.sum() > 0:
            kept.append(np.sin(kept[-1] + x))
    return (np.array(kept) ** 2).sum()


def seconds(function, xs):
    function(xs)
    return min(timeit.repeat(lambda: function(xs), number=1, repeat=7))


def main():
    print(f"{'loop':24}{'row':>5}{'steps':>9}{'forward ms':>12}{'gradient ms':>13}{'ratio':>7}")
    loops = [reads_and_writes, reads_its_output, inner_loop, writes_under_a_branch]
    for loop in [*loops, while_loop, growing_list]:
        forward, gradient = td.jit(loop), td.jit(td.grad(loop))
        for row in [(), (16,)]:
            for steps in (10_000, 100_000):
                xs = np.random.default_rng(0).standard_normal((steps, *row))
                a, b = seconds(forward, xs), seconds(gradient, xs)
                figures = f"{a * 1e3:12.2f}{b * 1e3:13.2f}{b / a:7.1f}"
                print(f"{loop.__name__:24}{xs[0].size:5}{steps:9}{figures}", flush=True)


if __name__ == "__main__":
    main()
