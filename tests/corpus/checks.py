"""Running one entry, and comparing it with plain Python."""

import time
import timeit

import numpy as np

import treadle as td

NAMES = ["values", "gradient", "reference", "plain"]


class Differs(Exception):
    """The compiled call gave no error, and is not what plain Python does."""


def compare(got, want, tolerance, where):
    if type(got) is not type(want):
        raise Differs(f"{where} is {type(got).__name__}, not {type(want).__name__}")
    if isinstance(want, np.ndarray | np.generic | float):
        got, want = np.asanyarray(got), np.asanyarray(want)
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            raise Differs(f"{where} is {got.dtype}{got.shape}, not {want.dtype}{want.shape}")
        if want.dtype.kind in "fc":
            margin = tolerance * np.abs(want[np.isfinite(want)]).max(initial=0) + 1e-14
            same = np.allclose(got, want, rtol=0, atol=margin, equal_nan=True)
        else:
            same = np.array_equal(got, want)
        if not same:
            raise Differs(f"{where} has other values")
    elif isinstance(want, list | tuple | dict):
        if len(got) != len(want):
            raise Differs(f"{where} has {len(got)} items, not {len(want)}")
        for key in want if isinstance(want, dict) else range(len(want)):
            compare(got[key], want[key], tolerance, f"{where}[{key!r}]")
    elif hasattr(want, "__dict__") and not callable(want):
        compare(vars(got), vars(want), tolerance, where)
    elif got != want:
        raise Differs(f"{where} is {got!r}, not {want!r}")


def values(entry):
    """Check the results, and what is left in the arguments. Gives the times at the larger size."""
    compiled, (small, large) = td.jit(entry.call), entry.sizes
    first_call = 0.0
    for seed, size in enumerate([small, small, large]):
        ours, theirs = entry.arguments(seed, size), entry.arguments(seed, size)
        want, start = entry.call(*theirs), time.process_time()
        got = compiled(*ours)
        first_call = max(first_call, time.process_time() - start)
        compare(got, want, entry.tolerance, "the result")
        compare(ours, theirs, entry.tolerance, "the arguments")
        if seed == 1 and compiled.compile_count > 1:
            raise RuntimeError("it compiles again for new values")
    python, native = (_seconds(f, entry.arguments(0, large)) for f in (entry.call, compiled))
    calls = compiled._program_for(*entry.arguments(0, large))[0].traced.outside.calls
    left = sorted({name for name, _ in calls})
    if entry.name.rpartition(".")[2] in (name.rpartition(".")[2] for name in left):
        raise RuntimeError("it is left to Python")
    return {"first_call": first_call, "python": python, "native": native, "left": left}


def _seconds(function, arguments):
    timer = timeit.Timer(lambda: function(*arguments), timer=time.thread_time)
    count = min(max(int(0.002 / (timer.timeit(1) + 1e-6)), 1), 200)
    return min(timer.repeat(5, count)) / count


def gradient(entry):
    """Check the gradient of a loss against central differences, in three directions."""

    def loss(*arguments):
        result = entry.call(*arguments)
        parts = result if isinstance(result, tuple) else (result,)
        return sum(np.mean(np.sqrt(1.0 + np.square(part))) for part in parts)

    x, *rest = entry.arguments(0, entry.sizes[0])
    found = td.grad(loss)(x.copy(), *rest)
    for seed in range(3):
        direction = np.random.default_rng(seed).normal(size=x.shape) * np.abs(x).mean()
        want = (loss(x + 1e-6 * direction, *rest) - loss(x - 1e-6 * direction, *rest)) / 2e-6
        terms = found * direction
        if not abs(terms.sum() - want) <= 1e-4 * np.abs(terms).sum() + 1e-8:
            raise Differs(f"a slope is {terms.sum()}, and differences give {want}")
    return {}


def reference(entry):
    """A quick check of tracing alone, with no machine code."""
    ours, theirs = (entry.arguments(0, entry.sizes[0]) for _ in range(2))
    got = td.jit(entry.call, backend="reference", optimize=False)(*ours)
    compare(got, entry.call(*theirs), entry.tolerance, "the result")
    return {}


def plain(entry):
    """Check only that the entry is a valid call."""
    for size in entry.sizes:
        entry.call(*entry.arguments(0, size))
    return {}
