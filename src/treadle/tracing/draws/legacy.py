"""The distributions of `RandomState` that differ from `Generator`'s. NumPy has frozen these.

Each is named as NumPy's routine is, takes and gives NumPy scalars, and is converted.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from treadle.graph.dtypes import INT64
from treadle.tracing.draws.source import Source, c_math


def standard_normal(source: Source) -> Any:
    """Marsaglia's polar method, which makes two at a time."""
    has_spare, result = source.spare()
    if has_spare:
        source.keep(None)
    else:
        x = y = square = result * 0
        while not 0 < square < 1:
            x, y = 2 * source.unit() - 1, 2 * source.unit() - 1
            square = x * x + y * y
        stretch = np.sqrt(-2 * c_math("log", square) / square)
        source.keep(stretch * x)
        result = stretch * y
    return result


def standard_exponential(source: Source) -> Any:
    return -c_math("log", 1 - source.unit())


def standard_gamma(source: Source, shape: Any) -> Any:
    if shape == 1:
        return standard_exponential(source)
    if shape == 0:
        return np.float64(0)
    return _small_gamma(source, shape) if shape < 1 else _large_gamma(source, shape)


def _small_gamma(source: Source, shape: Any) -> Any:
    x, limit = shape, -shape
    while x > limit:
        base, limit = source.unit(), standard_exponential(source)
        if base > 1 - shape:
            tail = -c_math("log", (1 - base) / shape)
            base, limit = 1 - shape + shape * tail, limit + tail
        x = c_math("pow", base, 1 / shape)
    return x


def _large_gamma(source: Source, shape: Any) -> Any:
    """Marsaglia and Tsang's method."""
    centre = shape - 1 / 3
    spread = 1 / np.sqrt(9 * centre)
    cube, is_rejected = shape, shape == shape
    while is_rejected:
        x = standard_normal(source)
        root = 1 + spread * x
        if root > 0:
            cube, u = root * root * root, source.unit()
            is_rejected = u >= 1 - 0.0331 * (x * x) * (x * x) and (
                c_math("log", u) >= 0.5 * x * x + centre * (1 - cube + c_math("log", cube))
            )
    return centre * cube


def beta(source: Source, a: Any, b: Any) -> Any:
    if not (a <= 1 and b <= 1):
        x, y = source.each(standard_gamma, np.array([a, b]), shape=(2,))
        return x / (x + y)
    u = v = x = y = a * 0 + 1  # Johnk's method.
    while x + y > 1:
        u, v = source.unit(), source.unit()
        x, y = c_math("pow", u, 1 / a), c_math("pow", v, 1 / b)
    if x + y > 0:
        return x / (x + y)
    x, y = c_math("log", u) / a, c_math("log", v) / b
    x, y = x - np.maximum(x, y), y - np.maximum(x, y)
    return c_math("exp", x - c_math("log", c_math("exp", x) + c_math("exp", y)))


def chisquare(source: Source, df: Any) -> Any:
    return 2 * standard_gamma(source, df / 2)


def f(source: Source, dfnum: Any, dfden: Any) -> Any:
    above, below = source.each(chisquare, np.array([dfnum, dfden]), shape=(2,))
    return (above * dfden) / (below * dfnum)


def standard_t(source: Source, df: Any) -> Any:
    return np.sqrt(df / 2) * standard_normal(source) / np.sqrt(standard_gamma(source, df / 2))


def standard_cauchy(source: Source) -> Any:
    return standard_normal(source) / standard_normal(source)


def weibull(source: Source, a: Any) -> Any:
    return a if a == 0 else c_math("pow", standard_exponential(source), 1 / a)


def pareto(source: Source, a: Any) -> Any:
    return c_math("exp", standard_exponential(source) / a) - 1


def power(source: Source, a: Any) -> Any:
    return c_math("pow", 1 - c_math("exp", -standard_exponential(source)), 1 / a)


def rayleigh(source: Source, scale: Any) -> Any:
    return scale * np.sqrt(-2 * c_math("log1p", -source.unit()))


def binomial(source: Source, p: Any, n: Any) -> Any:
    """Unlike `Generator`'s, it draws even where the result is sure."""
    rarer = p if p <= 0.5 else 1 - p
    count = _few_successes(source, n, rarer) if rarer * n <= 30 else _successes(source, n, rarer)
    return count if p <= 0.5 else n - count


def _few_successes(source: Source, n: Any, p: Any) -> Any:
    """By inversion. Far out in the tail it starts again."""
    q, mean = 1 - p, n * p
    of_none, most = c_math("exp", n * c_math("log", q)), min(n, mean + 10 * np.sqrt(mean * q + 1))
    count, chance, left = n * 0, of_none, source.unit()
    while left > chance:
        count += 1
        if count > most:
            count, chance, left = n * 0, of_none, source.unit()
        else:
            left, chance = left - chance, (n - count + 1) * p * chance / (count * q)
    return count


def _successes(source: Source, n: Any, p: Any) -> Any:
    """Kachitvichyanukul and Schmeiser's method, whose hat is a triangle, two parallelograms and
    two exponential tails. NumPy 2.5 corrected it for `Generator` alone."""
    q, peak = 1 - p, n * p + p
    mode, radius = np.floor(peak), np.floor(2.195 * np.sqrt(n * p * q) - 4.6 * q) + 0.5
    low, high, height = mode + 0.5 - radius, mode + 0.5 + radius, 0.134 + 20.5 / (15.3 + mode)
    rise, fall = (peak - low) / (peak - low * p), (high - peak) / (high * q)
    rise, fall = rise * (1 + rise / 2), fall * (1 + fall / 2)
    body = radius * (1 + 2 * height)
    with_left = body + height / rise
    while True:
        u, v = source.unit() * (with_left + height / fall), source.unit()
        if u <= radius:
            return np.floor(mode + 0.5 - radius * v + u).astype(np.int64)
        if u <= body:
            x = low + (u - radius) / height
            v = v * height + 1 - abs(mode - x + 0.5) / radius
        elif u <= with_left:
            x, v = low + c_math("log", v) / rise, v * (u - body) * rise
        else:
            x, v = high - c_math("log", v) / fall, v * (u - with_left) * fall
        x = np.floor(x)
        if (v <= 1 if u <= body else 0 <= x <= n) and _is_under(v, x, mode, n, p):
            return x.astype(np.int64)


def _is_under(v: Any, x: Any, mode: Any, n: Any, p: Any) -> Any:
    """Whether `v` is at most the chance of `x` successes over that of the mode."""
    q, distance = 1 - p, abs(x - mode)
    variance = n * p * q
    if not 20 < distance < variance / 2 - 1:
        odds, ratio = p / q, np.float64(1)
        for k in range(int(min(x, mode)) + 1, int(max(x, mode)) + 1):
            step = odds * (n + 1) / k - odds
            ratio = ratio * step if x > mode else ratio / step
        return v <= ratio
    cubic = distance * (distance / 3 + 0.625) + 1 / 6
    slack, guess = distance / variance * (cubic / variance + 0.5), -(distance**2) / (2 * variance)
    if not guess - slack <= (level := c_math("log", v)) <= guess + slack:
        return level < guess
    a, b, c, d = mode + 1, n + 1 - mode, x + 1, n - x + 1
    bound = (mode + 0.5) * c_math("log", a / c) + (n - mode + 0.5) * c_math("log", b / d)
    bound += (x - mode) * c_math("log", d * p / (c * q))
    return level <= bound + _stirling(a) + _stirling(b) + _stirling(c) + _stirling(d)


def _stirling(x: Any) -> Any:
    """The series' first number should be 13860, but the draws are frozen."""
    square = x * x
    return (13680 - (462 - (132 - (99 - 140 / square) / square) / square) / square) / x / 166320


def negative_binomial(source: Source, n: Any, p: Any) -> Any:
    return source.routine("poisson", standard_gamma(source, n) * ((1 - p) / p), dtype=INT64)


def geometric(source: Source, p: Any) -> Any:
    if p >= 1 / 3:
        return source.routine("geometric_search", p, dtype=INT64)
    return np.ceil(c_math("log1p", -source.unit()) / c_math("log", 1 - p)).astype(np.int64)
