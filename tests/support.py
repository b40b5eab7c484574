"""Comparing compiled functions with the same Python under NumPy."""

import copy

import numpy as np

import treadle as td
from treadle.backends.cpu import pipeline
from treadle.backends.llvm.target import host
from treadle.tracing import trees


def normal(*shape, seed=0, dtype=np.float64):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def assert_same(got, want, tolerance=None):
    """Equal pytrees, with equal dtypes and shapes, and floats that differ only by rounding."""
    (got, got_structure), (want, want_structure) = trees.flatten(got), trees.flatten(want)
    assert got_structure == want_structure
    for a, b in zip(map(np.asarray, got), map(np.asarray, want)):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        if b.dtype.kind not in "fc":
            np.testing.assert_array_equal(a, b)
            continue
        relative = 100 * np.finfo(b.dtype).eps if tolerance is None else tolerance
        scale = np.abs(b[np.isfinite(b)]).max(initial=0)
        np.testing.assert_allclose(a, b, rtol=relative, atol=relative * scale)


def agrees(function, *args, tolerance=None, **options):
    """`jit(function)` returns what `function` does, and leaves its arguments the same way."""
    ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
    with np.errstate(all="ignore"):
        want = function(*theirs)
    compiled = td.jit(function, **options)
    assert_same(compiled(*ours), want, tolerance)
    for a, b in zip(trees.flatten(ours)[0], trees.flatten(theirs)[0]):
        if isinstance(b, np.ndarray):
            assert_same(a, b, tolerance)
    return compiled


def schedule_of(compiled, *args, target=None):
    """What the CPU's passes and lowering make of a call."""
    job = compiled._program_for(*args)[0].executable.job
    return pipeline.schedule(job, (target or host()).machine)


def assert_slopes(loss, *args, modes="rf", **options):
    """The gradient by each argument matches central differences, in reverse and forward mode."""
    directions = [normal(*np.shape(x), seed=k + 7) for k, x in enumerate(args)]

    def moved(k, step):
        return loss(*(x + step * directions[j] * (j == k) for j, x in enumerate(args)))

    want = [(moved(k, 1e-6) - moved(k, -1e-6)) / 2e-6 for k in range(len(args))]
    loss = td.jit(loss, **options)
    if "r" in modes:
        gradients = td.grad(loss, tuple(range(len(args))))(*args)
        got = [np.sum(g * d) for g, d in zip(gradients, directions)]
        np.testing.assert_allclose(got, want, 1e-6, 1e-8)
    if "f" in modes:
        np.testing.assert_allclose(td.jvp(loss, args, tuple(directions))[1], sum(want), 1e-6, 1e-8)
