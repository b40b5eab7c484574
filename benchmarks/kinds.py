"""One small program for each kind of code on which Treadle has been seen to lose.

    python kinds.py [name ...] [--json FILE]

Treadle compiles the first function of a row. The peer is that same function under NumPy, Numba or
JAX, or the same job written as an expert would write it for them. Every result is checked. A peer
is imported when a row first calls it.
"""

import argparse
import functools
import json
import math
import statistics
import time

import numpy as np

import treadle as td

rng = np.random.default_rng(0)
normal = rng.standard_normal
prange = range  # Numba's own, in a function that `parallel` compiles.


def substitute(lower, b):
    """Inner products down a column, in a nest whose inner loop is independent."""
    x = np.empty_like(b)
    for i in range(b.shape[0]):
        for j in range(b.shape[1]):
            x[i, j] = b[i, j] - np.dot(lower[i, :i], x[:i, j])
    return x


def substitute_by_rows(lower, b):
    x = np.empty_like(b)
    for i in range(len(b)):
        x[i] = b[i] - lower[i, :i] @ x[:i]
    return x


def scramble(words):
    """A branch on a random bit."""
    state = 1
    for word in words:
        state ^= word
        for _ in range(16):
            if state & 1:  # noqa: SIM108
                state = (state >> 1) ^ 0xB400
            else:
                state = state >> 1
    return state


def sharpen(volume):
    """Stencils of stencils, whose temporaries do not fit the cache."""
    xp = volume.__array_namespace__()
    rows = (volume[:-2] + volume[1:-1] + volume[2:]) / 3
    smooth = (rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:]) / 3
    detail = volume[1:-1, 1:-1] - smooth
    across = xp.where(detail[1:] * detail[:-1] > 0, detail[1:] - detail[:-1], 0)
    return volume[2:-2, 1:-1] + 0.4 * (across[1:] - across[:-1])


def cube_roots(z):
    """Whole-array steps under a mask that thins out."""
    z = z.copy()
    for _ in range(60):
        busy = np.abs(z * z * z - 1) > 1e-9
        z[busy] = (2 * z[busy] + 1 / (z[busy] * z[busy])) / 3
    return z


def cube_roots_by_element(z):
    z = z.copy()
    for k in prange(len(z)):
        w = z[k]
        for _ in range(60):
            if not abs(w * w * w - 1) > 1e-9:
                break
            w = (2 * w + 1 / (w * w)) / 3
        z[k] = w
    return z


def basket_totals(starts, items, counts, prices):
    """Short slices whose lengths come from data."""
    totals = np.empty(len(starts) - 1)
    for k in range(len(totals)):
        low, high = starts[k], starts[k + 1]
        totals[k] = (counts[low:high] * prices[items[low:high]]).sum()
    return totals


def basket_totals_by_element(starts, items, counts, prices):
    totals = np.empty(len(starts) - 1)
    for k in prange(len(totals)):
        total = 0.0
        for i in range(starts[k], starts[k + 1]):
            total += counts[i] * prices[items[i]]
        totals[k] = total
    return totals


def gram(x):
    """A symmetric product, of which half is enough."""
    return x.T @ x


def normal_step(a, v):
    """Two products with one matrix that does not fit the cache, where one pass is enough."""
    return a.T @ (a @ v)


def best_path(scores, moves):
    """Few states, and an argmax inside the inner loop."""
    best, came = np.empty_like(scores), np.zeros(scores.shape, np.int64)
    best[0] = scores[0]
    for t in range(1, len(scores)):
        options = best[t - 1] + moves
        for s in range(scores.shape[1]):
            came[t, s] = np.argmax(options[s])
            best[t, s] = scores[t, s] + options[s, came[t, s]]
    return came


def log_variance(returns):
    """One scalar chain through exp and sqrt, where latency is everything."""
    out, level = np.empty_like(returns), 0.0
    for t in range(len(returns)):
        out[t] = math.exp(level)
        shock = returns[t] / math.sqrt(out[t])
        level = 0.95 * level + 0.1 * (abs(shock) - 0.8) - 0.05 * shock
    return out


def keep_rising(xs):
    """A result whose length comes from data."""
    kept, count = np.empty_like(xs), 0
    for i in range(1, len(xs)):
        if xs[i] > xs[i - 1] + 3:
            kept[count] = xs[i]
            count += 1
    return kept[:count]


def pendulum(y):
    """So small that the call is the cost."""
    return np.array([y[1], -0.1 * y[1] - y[0]])


class Later:
    """A peer that is made when its row is run."""

    def __init__(self, make, *args, **options):
        self.make = functools.partial(make, *args, **options)


def by_numba(f, **options):
    import numba

    f.__globals__["prange"] = numba.prange
    return numba.njit(**options)(f)


def by_jax(f):
    """JAX's version, with its inputs moved once."""
    import jax

    jax.config.update("jax_enable_x64", True)
    f, moved = jax.jit(f), []

    def call(*args):
        moved[:] = moved or map(jax.numpy.asarray, args)
        return f(*moved).block_until_ready()

    return call


def by_scipy_fft(name):
    import scipy.fft

    return functools.partial(getattr(scipy.fft, name), workers=-1)


def baskets():
    starts = np.concatenate([[0], rng.integers(0, 12, 100_000).cumsum()])
    return starts, rng.integers(5000, size=starts[-1]), normal(starts[-1]), normal(5000)


serial = functools.partial(Later, by_numba)
parallel = functools.partial(Later, by_numba, parallel=True)
ready = functools.partial(Later, by_jax)
KINDS = {
    "substitute": (
        substitute,
        substitute_by_rows,
        lambda: (0.05 * normal((300, 300)), normal((300, 400))),
    ),
    "scramble": (scramble, serial(scramble), lambda: (rng.integers(1 << 16, size=50_000),)),
    "sharpen": (sharpen, ready(sharpen), lambda: (normal((200, 200, 64)),)),
    "cube_roots": (
        cube_roots,
        parallel(cube_roots_by_element),
        lambda: (normal(100_000) + 1j * normal(100_000),),
    ),
    "basket_totals": (basket_totals, parallel(basket_totals_by_element), baskets),
    "gram": (gram, gram, lambda: (normal((2000, 1200)),)),
    "normal_step": (normal_step, normal_step, lambda: (normal((8000, 6000)), normal(6000))),
    "best_path": (best_path, serial(best_path), lambda: (normal((50_000, 8)), normal((8, 8)))),
    "log_variance": (log_variance, serial(log_variance), lambda: (normal(200_000),)),
    "keep_rising": (keep_rising, serial(keep_rising), lambda: (normal(1_000_000),)),
    "pendulum": (pendulum, serial(pendulum), lambda: (normal(2),)),
    "sort": (lambda x: np.sort(x), np.sort, lambda: (normal(1_000_000),)),
    "select": (
        lambda x: np.partition(x, 999)[999],
        lambda x: np.partition(x, 999)[999],
        lambda: (normal(1_000_000),),
    ),
    "rfft": (lambda x: np.fft.rfft(x), Later(by_scipy_fft, "rfft"), lambda: (normal((64, 4096)),)),
}


def steady(f, args):
    time.sleep(0.3)  # The last engine's threads go to sleep.
    times, end = [], time.perf_counter() + 0.7
    while len(times) < 5 or time.perf_counter() < end:
        start = time.perf_counter()
        f(*args)
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def main(kinds, description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", default=list(kinds), help=" ".join(kinds))
    parser.add_argument("--json")
    args, results = parser.parse_args(), {}
    for name in args.names:
        program, peer, make = kinds[name]
        peer = peer.make() if isinstance(peer, Later) else peer
        engines, inputs = {"treadle": td.jit(program), "peer": peer}, make()
        np.testing.assert_allclose(*[f(*inputs) for f in engines.values()], rtol=1e-7, atol=1e-8)
        own, theirs = [steady(f, inputs) for f in engines.values()]
        results[name] = {"treadle": {"run": own}, "peer": {"run": theirs}}
        times = f"Treadle {own:9.4f} ms, peer {theirs:9.4f} ms"
        print(f"{name:14} {times}, {theirs / own:.2f}x", flush=True)
    ratios = [row["peer"]["run"] / row["treadle"]["run"] for row in results.values()]
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}, worst {min(ratios):.2f}")
    if args.json:
        with open(args.json, "w") as file:
            json.dump(results, file)


if __name__ == "__main__":
    main(KINDS, __doc__)
