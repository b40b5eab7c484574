"""Operands for the differential tests, and the comparison of a compiled call with NumPy's."""

import warnings

import ml_dtypes
import numpy as np

from treadle.graph.dtypes import kind
from treadle.tracing import trees

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
DTYPES = [*map(np.dtype, "?bhilBHILefdFD"), BFLOAT16]


def numbers(rng, shape, dtype, special=False):
    """Small numbers with repeats, which every float type holds exactly."""
    if kind(dtype) == "c":
        made = np.empty(shape, dtype)
        made.real, made.imag = (numbers(rng, shape, np.dtype(float), special) for _ in range(2))
        return made
    if kind(dtype) != "f":
        low, high = {"b": (0, 2), "i": (-4, 6), "u": (0, 6)}[kind(dtype)]
        return rng.integers(low, high, shape).astype(dtype)
    made = rng.integers(-11, 12, shape) / 4
    if special:
        odd = rng.choice([np.nan, -np.nan, np.inf, -np.inf, -0.0, 0.0], shape)
        made = np.where(rng.random(shape) < 0.3, odd, made)
    return np.asarray(made).astype(dtype)


def scattered(array):
    """The same elements, reversed in memory and with gaps."""
    if not isinstance(array, np.ndarray):
        return array
    spread = np.zeros([2 * n for n in array.shape], array.dtype)[
        (slice(None, None, -2),) * array.ndim
    ]
    spread[...] = array
    return spread


def make(dtype, n, k, special=False):
    """The operands of a case, by name."""
    rng = np.random.default_rng([n, k])
    shapes = {"x": (n, k), "y": (n, k), "t": (2, n, k), "q": (k, k), "u": k, "v": k, "w": n}
    return {name: numbers(rng, shape, dtype, special) for name, shape in shapes.items()} | {
        "s": numbers(rng, 1, dtype, special)[0],
        "b": rng.random((n, k)) < 0.6,
        "c": rng.random(k) < 0.6,
        "i": rng.integers(0, max(k, 1), n),  # Indices into an axis of k elements.
        "n": n,
        "k": k,
    }


def outcome(function, arguments):
    """What a call returns or raises."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        try:
            return function(*arguments)
        except (ValueError, TypeError, IndexError, ArithmeticError, NotImplementedError) as error:
            return error


def assert_matches(got, want, exact=False, precision=np.float64):
    """The same structure, types and values. Floats may differ by rounding in `precision`."""
    if isinstance(got, Exception) and not isinstance(want, Exception):
        raise got
    assert isinstance(got, Exception) == isinstance(want, Exception), f"NumPy raises {want!r}"
    if isinstance(want, Exception):
        return
    (got, structure), (want, wanted_structure) = trees.flatten(got), trees.flatten(want)
    assert structure == wanted_structure
    for place, (a, b) in enumerate(zip(map(np.asarray, got), map(np.asarray, want))):
        where = f"in result {place}"
        assert (a.dtype, a.shape) == (b.dtype, b.shape), (
            f"{a.dtype}{a.shape} for {b.dtype}{b.shape} {where}"
        )
        if kind(b.dtype) not in "fc":
            np.testing.assert_array_equal(a, b, where)
            continue
        eps = max(float(ml_dtypes.finfo(t).eps) for t in (b.dtype, precision))
        a, b = a.astype(complex), b.astype(complex)
        tolerance = 0 if exact else (8 if eps > 1e-4 else 200) * eps
        scale = np.abs(b[np.isfinite(b)]).max(initial=1e-3)
        for p, q in ((a.real, b.real), (a.imag, b.imag)):
            np.testing.assert_allclose(p, q, tolerance, tolerance * scale, err_msg=where)
            if exact:
                np.testing.assert_array_equal(np.signbit(p[q == 0]), np.signbit(q[q == 0]), where)
