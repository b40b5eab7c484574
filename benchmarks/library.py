"""Times the library's own algorithms against NumPy's: `python benchmarks/library.py [PATTERN]`."""

import re
import sys
import timeit

import numpy as np

import treadle as td

rng = np.random.default_rng(0)
big, other = rng.standard_normal((2, 1_000_000))
ordered, labels = np.sort(big), rng.integers(0, 1000, len(big))
rows, square = big.reshape(-1, 20), rng.standard_normal((256, 256))

CASES = {
    "sort, 1e6 float64": (lambda x: np.sort(x), big),
    "sort, 1e6 float32": (lambda x: np.sort(x), big.astype(np.float32)),
    "sort, 1000 float64": (lambda x: np.sort(x), big[:1000]),
    "sort, rows of 20": (lambda x: np.sort(x, 1), rows),
    "sort, rows of 200": (lambda x: np.sort(x, 1), big.reshape(-1, 200)),
    "stable argsort, 1e6 float64": (lambda x: np.argsort(x, stable=True), big),
    "stable argsort, 1e6 labels": (lambda x: np.argsort(x, stable=True), labels),
    "median, 1e6": (lambda x: np.median(x), big),
    "median, rows of 20": (lambda x: np.median(x, 1), rows),
    "unique, 1e6 labels": (lambda x: np.unique(x, return_counts=True), labels),
    "searchsorted, 1e6 in 1e6": (lambda a, x: np.searchsorted(a, x), ordered, other),
    "interp, 1e6 in 100": (lambda x, a: np.interp(x, a, a), other, ordered[::10_000]),
    "histogram, 1e6": (lambda x: np.histogram(x, 50), big),
    "bincount, 1e6": (lambda i, x: np.bincount(i, x), labels, big),
    "nonzero, 1e6": (lambda x: np.nonzero(x > 0), big),
    "cumsum, 1e6": (lambda x: np.cumsum(x), big),
    "cumsum, rows of 20": (lambda x: np.cumsum(x, 1), rows),
    "argmax, 1e6": (lambda x: np.argmax(x), big),
    "nanstd, 1e6": (lambda x: np.nanstd(x), big),
    "convolve, 1e6 by 5": (lambda x, v: np.convolve(x, v, "same"), big, big[:5]),
    "convolve, 1e5 by 500": (lambda x, v: np.convolve(x, v), big[:100_000], big[:500]),
    "gradient, 1000x1000": (lambda x: np.gradient(x), big.reshape(1000, -1)),
    "roll, 1000x1000": (lambda x: np.roll(x, 1, 0) + np.roll(x, -1, 1), big.reshape(1000, -1)),
    "pad, 1000x1000": (lambda x: np.pad(x, 2, "reflect"), big.reshape(1000, -1)),
    "polyval, 1e6 by 8": (lambda p, x: np.polyval(p, x), big[:8], big),
    "logaddexp, 1e6": (lambda a, b: np.logaddexp(a, b), big, other),
    "einsum, a chain": (lambda a: np.einsum("ij,jk,kl,l", a, a, a, a[0], optimize=True), square),
}


def seconds(function, arguments):
    function(*arguments)
    return min(timeit.repeat(lambda: function(*arguments), number=1, repeat=7))


if __name__ == "__main__":
    print(f"{'':30}{'Treadle':>12}{'NumPy':>12}")
    for name, (function, *arguments) in CASES.items():
        if re.search("|".join(sys.argv[1:]), name):
            ours, theirs = (seconds(f, arguments) for f in (td.jit(function), function))
            print(f"{name:30}{ours * 1e3:9.3f} ms{theirs * 1e3:9.3f} ms", flush=True)
