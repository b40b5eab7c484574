"""Kernels that libraries wrote for Numba, compiled by Treadle from the same source.

    python benchmarks/library_kernels.py [--threads N] [WORD ...]

They were chosen before any was timed. Numba compiles each with the library's own options, such as
`fastmath` and `parallel`, and checks no bounds. Treadle has its default settings. The libraries are
in the extra `kernels`, and Numba's code is cached between runs.
"""

import argparse
import importlib
import importlib.util
import os
import statistics
import sys
import tempfile
import time
import warnings

os.environ.setdefault("NUMBA_CACHE_DIR", os.path.join(tempfile.gettempdir(), "treadle-numba"))

import numba
import numpy as np

import treadle as td

rng = np.random.default_rng(0)
normal, uniform, integers = rng.standard_normal, rng.random, rng.integers
N = 200_000


def gaps(n):
    return np.where(uniform(n) < 0.05, np.nan, normal(n))


def limits(n):
    return np.tile([1e-6, 1e6], (n, 1))


def garch():
    x, weights = normal(N), np.array([0.05, 0.05, 0.1, 0.8])
    return weights, x * x, np.sign(x), np.zeros(N), 1, 1, 1, N, 1.0, limits(N)


def egarch():
    weights = np.array([0.0, 0.1, -0.05, 0.95])
    return weights, normal(N), np.zeros(N), 1, 1, 1, N, 0.0, limits(N), *map(np.zeros, [N] * 3)


def harch():
    weights, lags = np.array([0.1, 0.3, 0.3, 0.2]), np.array([1, 5, 22], np.int32)
    return weights, normal(N), np.zeros(N), lags, N, 1.0, limits(N)


def warping():
    costs, totals = uniform((400, 500)), np.full((401, 501), np.inf)
    totals[1, 1], moves = costs[0, 0], np.array([[1, 1], [0, 1], [1, 0]], np.uint32)
    return costs, totals, np.zeros(totals.shape, np.int32), moves, np.ones(3), np.zeros(3), 1, 1


def linear_prediction():
    first = np.eye(1, 17)[0]
    return normal(20_000), 16, first, first.copy(), np.zeros(1), np.zeros(1), 1e-300


def resampling():
    x, window = normal(10_000), np.sinc(np.linspace(0, 16, 16 * 512 + 1))
    times, slopes = np.arange(0, 9_999, 1 / 0.7), np.diff(window, append=window[-1])
    return x, times, window, slopes, 512, 0.7, np.zeros(len(times))


def distance_profile():
    flat = uniform(N) < 0.001
    return 50, 10 * normal(N), 0.1, 1.0, normal(N), 1 + uniform(N), False, flat


def stochastic(n):
    weights = uniform((n, n))
    return weights / weights.sum(1, keepdims=True)


def chains():
    paths = np.zeros((10, 20_000), np.int64)
    return stochastic(25).cumsum(1), integers(25, size=10), uniform((10, 19_999)), paths


def best_actions():
    starts = np.concatenate([[0], integers(1, 20, 20_000).cumsum()])
    actions, values = integers(20, size=starts[-1]), normal(starts[-1])
    return actions, starts, values, np.zeros(20_000), np.zeros(20_000, np.int64)


def heaps():
    distances = np.sort(uniform((3000, 30), np.float32))[:, ::-1].copy()
    return integers(3000, size=(3000, 30), dtype=np.int32), distances


def sparse_vector():
    places = np.flatnonzero(uniform(100_000) < 0.3).astype(np.int32)
    return places, uniform(len(places), np.float32)


def strings():
    text = integers(4, size=500)
    return text, np.where(uniform(500) < 0.02, 0, text), 1.0, 20


ARCH = "arch.univariate.recursions_python"
KERNELS = {
    f"{ARCH}:garch_recursion": garch,
    f"{ARCH}:egarch_recursion": egarch,
    f"{ARCH}:harch_recursion": harch,
    "arch.bootstrap._samplers_python:stationary_bootstrap_sample": lambda: (
        integers(N, size=N),
        uniform(N),
        0.1,
    ),
    "librosa.sequence:__dtw_calc_accu_cost": warping,
    "librosa.sequence:_viterbi": lambda: (normal((5000, 12)), normal((12, 12)), normal(12)),
    "librosa.sequence:__rqa_dp": lambda: (np.maximum(normal((200, 200)), 0), 1.0, 1.0, True),
    "librosa.core.audio:__lpc": linear_prediction,
    "librosa.core.spectrum:__overlap_add": lambda: (np.zeros(103_936), normal((2048, 200)), 512),
    "numbagg.moving:move_mean": lambda: (gaps(N), 20, 10, np.zeros(N)),
    "numbagg.moving:move_var": lambda: (gaps(N), 20, 10, np.zeros(N)),
    "numbagg.moving_exp:move_exp_nanmean": lambda: (gaps(N), np.full(N, 0.1), 0.0, np.zeros(N)),
    "numbagg.grouped:group_nanmean": lambda: (gaps(N), integers(100, size=N), np.zeros(100)),
    "numbagg.funcs:ffill": lambda: (gaps(N), 3, np.zeros(N)),
    "pynndescent.utils:deheap_sort": heaps,
    "pynndescent.sparse:sparse_dot_product": lambda: (*sparse_vector(), *sparse_vector()),
    "pynndescent.distances:correlation": lambda: (normal(N), normal(N)),
    "pynndescent.distances:jensen_shannon_divergence": lambda: (uniform(N), uniform(N)),
    "quantecon.markov.gth_solve:_gth_solve_jit": lambda: (stochastic(30), np.zeros(30)),
    "quantecon._lss:simulate_linear_model": lambda: (
        0.3 * normal((4, 4)),
        normal(4),
        normal((4, 49_999)),
        50_000,
    ),
    "quantecon.markov.core:_generate_sample_paths": chains,
    "quantecon.markov.utilities:_s_wise_max_argmax": best_actions,
    "quantecon.optimize.pivoting:_pivoting": lambda: (normal((200, 400)), 7, 11),
    "quantecon._inequality:gini_coefficient": lambda: (uniform(1000),),
    "resampy.interpn:_resample_loop_s": resampling,
    "stumpy.core:_sliding_dot_product": lambda: (normal(50), normal(50_000)),
    "stumpy.core:_welford_nanvar": lambda: (normal(N), 50, np.ones(N - 49, bool)),
    "stumpy.core:_calculate_squared_distance_profile": distance_profile,
    "umap.distances:canberra": lambda: (normal(N), normal(N)),
    "umap.distances:levenshtein": strings,
}


def cache_everything():
    """Few libraries ask Numba to cache their functions, and some compile when they are imported."""
    plain = numba.core.decorators._jit

    def jit(*args, **options):
        caching, own = plain(*args, **options | {"cache": True}), plain(*args, **options)
        return lambda f: own(f) if str(f.__module__).startswith("numba.") else caching(f)

    numba.core.decorators._jit = jit
    warnings.simplefilter("ignore", numba.NumbaWarning)


def loaded(name):
    """Numba's function, without the start-up code of its packages, which compiles much else."""
    module, function = name.split(":")
    package = module.partition(".")[0]
    if package in ("arch", "pynndescent", "stumpy", "umap") and package not in sys.modules:
        sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))
    found = getattr(importlib.import_module(module), function)
    return found if hasattr(found, "py_func") else numba.njit(found.func)  # Numbagg wraps its own.


def call(function, inputs):
    """The seconds of one call on fresh copies, and all that it returned or may have changed."""
    copies = [x.copy() if isinstance(x, np.ndarray) else x for x in inputs]
    clock = time.thread_time if td.get_num_threads() == 1 else time.perf_counter
    start = clock()
    result = function(*copies)
    seconds = clock() - start
    results = result if isinstance(result, tuple) else () if result is None else (result,)
    return seconds, [*results, *copies]


def compare(name, theirs, inputs, seconds=0.03, ours=None):
    """Prints the least time of each, and returns Numba's over Treadle's."""
    ours = ours or td.jit(theirs.py_func)
    (first, got), (_, want) = call(ours, inputs), call(theirs, inputs)
    for a, b in zip(got, want, strict=True):
        tolerance = 1e-4 if any(getattr(x, "dtype", None) == np.float32 for x in inputs) else 1e-8
        np.testing.assert_allclose(a, b, tolerance, 1e-9, err_msg=name)
    best = [np.inf, np.inf]
    for k in (0, 1) * 4:  # They take turns, so that both meet the same noise.
        time.sleep(0.01)  # The other's threads go to sleep.
        end = time.perf_counter() + seconds
        while time.perf_counter() < end:
            best[k] = min(best[k], call((ours, theirs)[k], inputs)[0] * 1e6)
    ratio = best[1] / best[0]
    print(f"| {name} | {best[0]:,.1f} | {best[1]:,.1f} | {ratio:.2f} | {first:.2f} |", flush=True)
    return ratio


def table(description, names, load):
    """`load(name)` gives a label, Numba's function and its arguments."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("words", nargs="*", help="run only what has one of these in its name")
    parser.add_argument("--threads", type=int, help="every core by default; 1 uses its own clock")
    args = parser.parse_args()
    if args.threads:
        td.set_num_threads(args.threads), numba.set_num_threads(args.threads)
    cache_everything()
    print("| | Treadle, µs | Numba, µs | Numba / Treadle | First call, s |")
    print("|---" + "|---:" * 4 + "|")
    chosen = [name for name in names if any(word in name for word in args.words or [""])]
    ratios = [compare(*load(name)) for name in chosen]
    print(f"\ngeometric mean {statistics.geometric_mean(ratios):.2f}, least {min(ratios):.2f}")


def case(name):
    label = f"{name.partition('.')[0]} `{name.partition(':')[2].lstrip('_')}`"
    return label, loaded(name), KERNELS[name]()


if __name__ == "__main__":
    table(__doc__, KERNELS, case)
