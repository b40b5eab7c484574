"""The methods of `random.Random`, by the algorithms that CPython uses. They are converted."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from treadle.graph.dtypes import FLOAT64
from treadle.tracing.draws.picking import added, new_set
from treadle.tracing.draws.source import Source, bit_length, c_math


def _c(name: str, *operands: Any) -> Any:
    return float(c_math(name, *operands))


def random(source: Source) -> Any:
    return float(source.unit())


def uniform(source: Source, a: Any, b: Any) -> Any:
    return a + (b - a) * random(source)


def getrandbits(source: Source, k: Any, /) -> Any:
    if k < 0:
        raise ValueError("number of bits must be non-negative")
    if k <= 64:
        low = np.uint64(source.word() >> max(32 - k, 0) if k else np.int64(0))
        return int(low | np.uint64(source.word() >> (64 - k)) << np.uint64(32) if k > 32 else low)
    total = 0
    for done in range(0, k, 32):
        total |= int(source.word() >> max(32 - (k - done), 0)) << done
    return total


def _below(source: Source, n: Any) -> Any:
    """Take as many bits as `n` has, until they make a smaller number."""
    found = limit = np.int64(n)
    length = bit_length(limit)
    while found >= limit:
        if length <= 32:
            found = source.word() >> (32 - length)
        else:
            found = source.word() | source.word() >> (64 - length) << 32
    return int(found)


def randrange(source: Source, start: Any, stop: Any = None, step: Any = 1) -> Any:
    start, stop = (0, start) if stop is None else (start, stop)
    for x in (start, stop, step):
        if not isinstance(x, int | np.integer):
            raise TypeError("randrange() takes integers")
    start, stop, step = int(start), int(stop), int(step)
    if step == 0:
        raise ValueError("zero step for randrange()")
    count = -((start - stop) // step)
    if count <= 0:
        raise ValueError("empty range for randrange()")
    return start + step * _below(source, count)


def randint(source: Source, a: Any, b: Any) -> Any:
    return randrange(source, a, b + 1)


def choice(source: Source, seq: Any) -> Any:
    if len(seq) == 0:
        raise IndexError("Cannot choose from an empty sequence")
    return seq[_below(source, len(seq))]


def shuffle(source: Source, x: Any) -> None:
    order = x if isinstance(x, np.ndarray) else np.arange(len(x))
    for i in range(len(order) - 1, 0, -1):
        j = _below(source, i + 1)
        order[i], order[j] = order[j], order[i]
    if not isinstance(x, np.ndarray):
        x[:] = [x[int(k)] for k in order]


def sample(source: Source, population: Any, k: Any, *, counts: Any = None) -> Any:
    if isinstance(population, np.ndarray | set | dict):
        raise TypeError("Population must be a sequence.  For dicts or sets, use sorted(d).")
    if counts is None:
        return [population[int(j)] for j in _distinct(source, len(population), k)]
    ends = np.cumsum(counts)
    if len(ends) != len(population):
        raise ValueError("The number of counts does not match the population")
    picks = np.searchsorted(ends, _distinct(source, int(ends[-1]), k), side="right")
    return [population[int(j)] for j in picks]


def _distinct(source: Source, total: Any, k: Any) -> Any:
    if not 0 <= k <= total:
        raise ValueError("Sample larger than population or is negative")
    picks = np.empty(k, np.int64)
    # CPython keeps a list of those that are left, if that is no larger than a set of the picks.
    if total <= 21 + (k > 5) * (1 << (bit_length(3 * k) + 1) // 2 * 2):
        pool = np.arange(total)
        for i in range(len(picks)):
            j = _below(source, total - i)
            picks[i], pool[j] = pool[j], pool[total - i - 1]
    else:
        taken, found = new_set(k), np.int64(0)
        while found < k:
            picks[found] = _below(source, total)
            found += added(taken, picks[found])
    return picks


def choices(
    source: Source, population: Any, weights: Any = None, *, cum_weights: Any = None, k: Any = 1
) -> Any:
    total, k = len(population), max(k, 0)
    if weights is None and cum_weights is None:
        return [population[int(u * total)] for u in source.unit(k)]
    if weights is not None and cum_weights is not None:
        raise TypeError("Cannot specify both weights and cumulative weights")
    ends = np.asarray(cum_weights) if weights is None else np.cumsum(weights)
    if len(ends) != total:
        raise ValueError("The number of weights does not match the population")
    if not 0 < ends[-1] < math.inf:
        raise ValueError("Total of weights must be greater than zero, and finite")
    picks = np.searchsorted(ends[:-1], source.unit(k) * float(ends[-1]), side="right")
    return [population[int(j)] for j in picks]


def gauss(source: Source, mu: Any = 0.0, sigma: Any = 1.0) -> Any:
    """Box and Muller's method, which makes two at a time."""
    has_spare, z = source.spare()
    if has_spare:
        source.keep(None)
    else:
        angle = source.unit() * math.tau
        radius = np.sqrt(-2 * c_math("log", 1 - source.unit()))
        z = c_math("cos", angle) * radius
        source.keep(c_math("sin", angle) * radius)
    return mu + float(z) * sigma


def normalvariate(source: Source, mu: Any = 0.0, sigma: Any = 1.0) -> Any:
    """Kinderman and Monahan's ratio of uniforms."""
    z, limit = np.float64(1), np.float64(0)
    while z * z / 4 > limit:
        u, v = source.unit(), 1 - source.unit()
        z, limit = 4 * math.exp(-0.5) / math.sqrt(2) * (u - 0.5) / v, -c_math("log", v)
    return mu + float(z) * sigma


def lognormvariate(source: Source, mu: Any, sigma: Any) -> Any:
    return _in_range(_c("exp", normalvariate(source, mu, sigma)))


def _in_range(x: Any) -> Any:
    if x == math.inf:
        raise OverflowError("math range error")
    return x


def expovariate(source: Source, lambd: Any = 1.0) -> Any:
    return -_c("log", 1 - source.unit()) / lambd


def paretovariate(source: Source, alpha: Any) -> Any:
    return _in_range(_c("pow", 1 - source.unit(), -1.0 / alpha))


def weibullvariate(source: Source, alpha: Any, beta: Any) -> Any:
    return alpha * _in_range(_c("pow", expovariate(source), 1.0 / beta))


def triangular(source: Source, low: Any = 0.0, high: Any = 1.0, mode: Any = None) -> Any:
    u = random(source)
    if mode is not None and high == low:
        return low
    peak = 0.5 if mode is None else (mode - low) / (high - low)
    if u > peak:
        return high + (low - high) * math.sqrt((1.0 - u) * (1.0 - peak))
    return low + (high - low) * math.sqrt(u * peak)


def gammavariate(source: Source, alpha: Any, beta: Any) -> Any:
    if alpha <= 0 or beta <= 0:
        raise ValueError("gammavariate: alpha and beta must be > 0.0")
    if alpha == 1:
        return expovariate(source) * beta
    shape = np.float64(alpha)
    return float(_large_gamma(source, shape) if alpha > 1 else _small_gamma(source, shape)) * beta


def _large_gamma(source: Source, alpha: Any) -> Any:
    """Cheng's method."""
    root, x, is_rejected = np.sqrt(2 * alpha - 1), alpha, alpha > 1
    while is_rejected:
        u = source.unit()
        if 1e-7 < u < 0.9999999:
            z, v = u * u * (1 - source.unit()), c_math("log", u / (1 - u)) / root
            x = alpha * c_math("exp", v)
            r = alpha - math.log(4) + (alpha + root) * v - x
            is_rejected = r + (1 + math.log(4.5)) - 4.5 * z < 0 and r < c_math("log", z)
    return x


def _small_gamma(source: Source, alpha: Any) -> Any:
    """Ahrens and Dieter's algorithm GS."""
    reach, x, is_rejected = (math.e + alpha) / math.e, alpha, alpha < 1
    while is_rejected:
        p, u = reach * source.unit(), source.unit()
        if p <= 1:
            x = c_math("pow", p, 1 / alpha)
            is_rejected = u > c_math("exp", -x)
        else:
            x = -c_math("log", (reach - p) / alpha)
            is_rejected = u > c_math("pow", x, alpha - 1)
    return x


def betavariate(source: Source, alpha: Any, beta: Any) -> Any:
    y = gammavariate(source, alpha, 1.0)
    return y / (y + gammavariate(source, beta, 1.0)) if y else 0.0


def vonmisesvariate(source: Source, mu: Any, kappa: Any) -> Any:
    return float(source.in_python(_vonmises, "vonmisesvariate", (mu, kappa), FLOAT64, ()))


def binomialvariate(source: Source, n: Any = 1, p: Any = 0.5) -> Any:
    return int(source.in_python(_binomial, "binomialvariate", (n, p), np.dtype(int), ()))


def _vonmises(generator: Any, *given: Any) -> Any:
    return generator.vonmisesvariate(*given)


def _binomial(generator: Any, *given: Any) -> Any:
    return generator.binomialvariate(*given)


METHODS = (
    random, uniform, getrandbits, randrange, randint, choice, shuffle, sample, choices, gauss,
    normalvariate, lognormvariate, expovariate, paretovariate, weibullvariate, triangular,
    gammavariate, betavariate, vonmisesvariate, binomialvariate,
)  # fmt: skip
