"""NumPy's choices, shuffles and distributions of vectors. They are converted like a user's code."""

from __future__ import annotations

import math
import warnings
from typing import Any

import numpy as np

from treadle.graph.dtypes import INT64
from treadle.tracing.draws import distributions, legacy
from treadle.tracing.draws.distributions import CHANCE, NOT_NEGATIVE, check, floats
from treadle.tracing.draws.source import Source
from treadle.tracing.operands import shape_of

# Whether `RandomState.multinomial` uses that class's own binomials, and not `Generator`'s.
_IS_FROZEN = np.lib.NumpyVersion(np.__version__) >= "2.5.0.dev0"


def _sizes(size: Any) -> tuple[Any, ...]:
    return () if size is None else tuple(size) if np.ndim(size) else (size,)


def new_set(room: Any) -> Any:
    """For so many integers that are not negative."""
    return np.full(2 * room + 1, -1)


def added(table: Any, x: Any) -> Any:
    """Put `x` in a set, and say whether it is new there."""
    slot = x % len(table)
    while table[slot] >= 0 and table[slot] != x:
        slot = (slot + 1) % len(table)
    is_new = table[slot] < 0
    table[slot] = x
    return is_new


def _swap_down(x: Any, first: Any, pick: Any) -> None:
    """Fisher and Yates's shuffle, of the places from the last down to `first`."""
    for i in range(len(x) - 1, first - 1, -1):
        j = pick(i)
        x[i], x[j] = x[j], x[i]


def shuffle(source: Source, x: Any, axis: int = 0) -> None:
    if isinstance(x, np.ndarray) and x.ndim == 1:
        _swap_down(x, 1, source.masked)
    elif isinstance(x, np.ndarray):
        x[...] = permutation(source, x, axis)
    else:
        x[:] = [x[int(k)] for k in permutation(source, len(x))]


def permutation(source: Source, x: Any, axis: int = 0) -> Any:
    is_length = isinstance(x, int | np.integer)
    dtype = np.int64 if isinstance(x, np.int64 | np.uint32) else source.integer
    order = np.arange(x if is_length else np.shape(x)[axis], dtype=dtype)
    _swap_down(order, 1, source.masked)
    return order if is_length else np.take(np.asarray(x), order, axis)


def permuted(source: Source, x: Any, *, axis: int | None = None, out: Any = None) -> Any:
    x = np.asarray(x)
    moved = x.reshape(1, -1) if axis is None else np.moveaxis(x, axis, -1)
    rows = moved.reshape(math.prod(moved.shape[:-1]), moved.shape[-1]).copy()
    for k in range(len(rows)):
        _swap_down(rows[k], 1, source.masked)
    out = np.empty_like(x) if out is None else out
    back = rows.reshape(moved.shape)
    out[...] = back.reshape(x.shape) if axis is None else np.moveaxis(back, -1, axis)
    return out


def choice(
    source: Source,
    a: Any,
    size: Any = None,
    replace: bool = True,
    p: Any = None,
    axis: int = 0,
    shuffle: bool = True,
) -> Any:
    is_words = isinstance(a, list | tuple) and len(a) > 0 and isinstance(a[0], str)
    items: Any = [np.str_(word) for word in a] if is_words else np.asarray(a)
    is_length = not is_words and items.ndim == 0
    if not is_words and items.ndim > 1 and source.is_legacy:
        raise ValueError("a must be 1-dimensional")
    if is_length and items.dtype.kind not in "iu":
        raise ValueError("a must be a sequence or an integer")
    total = len(items) if is_words else int(items) if is_length else items.shape[axis]
    shape = _sizes(size)
    count = math.prod(shape)
    check((total > 0) | (count == 0), "a cannot be empty unless no samples are taken")
    p = None if p is None else _chances(np.asarray(p), total)
    if replace and p is not None:
        picks = _by_chance(p, source.unit(shape))
    elif replace:
        picks = source.up_to(total - 1, shape)
    else:
        check(count <= total, "Cannot take a larger sample than population when replace is False")
        picks = _distinct(source, total, count, p, shuffle).reshape(shape)
    picks = int(picks) if size is None else np.asarray(picks, source.integer)
    return picks if is_length else items[picks] if is_words else np.take(items, picks, axis)


def _chances(p: Any, total: Any) -> Any:
    slack = np.sqrt(np.finfo(p.dtype if p.dtype.kind == "f" else float).eps)
    if p.ndim != 1:
        raise ValueError("p must be 1-dimensional")
    check(len(p) == total, "a and p must have same size")
    p = floats(p)
    check(~np.isnan(p.sum()), "Probabilities contain NaN")
    check(p >= 0, "Probabilities are not non-negative")
    check(abs(p.sum() - 1) <= slack, "Probabilities do not sum to 1")
    return p


def _by_chance(p: Any, units: Any) -> Any:
    ends = np.cumsum(p)
    return np.searchsorted(ends / ends[-1], units, side="right")


def _distinct(source: Source, total: Any, count: Any, p: Any, shuffled: bool) -> Any:
    if p is not None:
        return _distinct_by_chance(source, count, p.copy())
    if source.is_legacy:
        return permutation(source, total)[:count]
    picks = np.empty(count, np.int64)
    if total > 10_000 and count > total // (50 if shuffled else 20):
        order = np.arange(total)
        _swap_down(order, max(total - count, 1), source.scaled)
        picks[:] = order[total - count :]
    else:  # Floyd's method.
        taken = new_set(count)
        for k in range(count):
            top = np.int64(total - count + k)
            picks[k] = source.scaled(top)
            if not added(taken, picks[k]):
                picks[k] = top
                added(taken, top)
        if shuffled:
            _swap_down(picks, 1, source.scaled)
    return picks


def _distinct_by_chance(source: Source, count: Any, p: Any) -> Any:
    """Draw as many as are missing, keep those that are new, and go round again."""
    check(np.count_nonzero(p) >= count, "Fewer non-zero entries in p than size")
    picks, found = np.empty(count, np.int64), 0
    while found < count:
        for k in _by_chance(p, source.unit(count - found)):
            if p[k] > 0:
                picks[found], p[k] = k, 0
                found += 1
    return picks


def multivariate_normal(
    source: Source,
    mean: Any,
    cov: Any,
    size: Any = None,
    check_valid: str = "warn",
    tol: float = 1e-8,
    *,
    method: str = "svd",
) -> Any:
    mean, cov = floats(mean), floats(cov)
    if method not in ("svd", "eigh", "cholesky") or check_valid not in ("warn", "raise", "ignore"):
        raise ValueError("method or check_valid is none that NumPy knows")
    if mean.ndim != 1 or cov.shape != (len(mean), len(mean)):
        raise ValueError("mean must be 1 dimensional, and cov square and of the same length")
    noise = distributions.standard_normal(source, (*_sizes(size), len(mean)))
    if method == "cholesky":
        return mean + noise @ np.linalg.cholesky(cov).T
    if method == "eigh":
        spreads, axes = np.linalg.eigh(cov)
        is_valid = bool(np.all(spreads >= -tol))
    else:
        axes, spreads, turned = np.linalg.svd(cov)
        is_valid = np.allclose(turned.T * spreads @ turned, cov, tol, tol)
        axes = turned.T if source.is_legacy else axes
    complaint = "covariance is not symmetric positive-semidefinite."
    if check_valid == "raise":
        check(is_valid, complaint)
    elif check_valid == "warn" and not is_valid:
        warnings.warn(complaint, RuntimeWarning, stacklevel=2)
    return mean + noise @ (axes * np.sqrt(abs(spreads))).T


def _binomial(source: Source, p: Any, n: Any) -> Any:
    return source.routine("binomial", p, n, dtype=INT64)


def multinomial(source: Source, n: Any, pvals: Any, size: Any = None) -> Any:
    pvals, n = floats(pvals), np.asarray(n).astype(np.int64)
    check(CHANCE.holds(pvals), "pvals < 0, pvals > 1 or pvals contains NaNs")
    check(pvals[..., :-1].sum(-1) <= 1 + 1e-12, "sum(pvals[:-1]) > 1.0")
    check(n >= 0, "n < 0")
    shape = np.broadcast_shapes(n.shape, pvals.shape[:-1]) if size is None else _sizes(size)
    kinds, trials = pvals.shape[-1], np.broadcast_to(n, shape).ravel()
    rows = np.broadcast_to(pvals, (*shape, kinds)).reshape(len(trials), kinds)
    counts = np.zeros(rows.shape, source.integer)
    successes = legacy.binomial if source.is_legacy and _IS_FROZEN else _binomial
    for row in range(len(rows)):
        left, chance = trials[row], np.float64(1)
        for k in range(kinds - 1):
            counts[row, k] = successes(source, rows[row, k] / chance, left)
            left, chance = left - counts[row, k], chance - rows[row, k]
            if left <= 0:
                break
        counts[row, -1] = left
    return counts.reshape(*shape, kinds)


def dirichlet(source: Source, alpha: Any, size: Any = None) -> Any:
    alpha = floats(alpha)
    if alpha.ndim != 1:
        raise ValueError("alpha must be 1-dimensional")
    check(~(alpha <= 0) if source.is_legacy else NOT_NEGATIVE.holds(alpha), "alpha is too small")
    shape = (*_sizes(size), len(alpha))
    if not source.is_legacy and alpha.max() < 0.1:  # All the gammas might be zero.
        return _broken_sticks(source, alpha, math.prod(shape[:-1])).reshape(shape)
    parts = distributions.Draw(source, shape_of(shape))("standard_gamma", alpha)
    return parts * (1 / np.cumsum(parts, -1)[..., -1:])


def _broken_sticks(source: Source, alpha: Any, count: Any) -> Any:
    rest, parts = np.cumsum(alpha[::-1])[::-1], np.zeros((count, len(alpha)))
    for row in range(count if rest[0] > 0 else 0):
        left = np.float64(1)
        for k in range(len(alpha) - 1):
            if rest[k] > 0:
                share = source.routine("beta", alpha[k], rest[k + 1])
                parts[row, k], left = left * share, left * (1 - share)
        parts[row, -1] = left
    return parts


SHARED = (shuffle, permutation, choice, multivariate_normal, multinomial, dirichlet)
