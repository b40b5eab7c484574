"""Random chains of views and copies, on arguments in any memory order, and then one write.

The write must reach exactly the arrays that it reaches in NumPy, or be refused.
"""

import linecache
import os
import random
from types import SimpleNamespace

import numpy as np
import pytest
from support import assert_same

import treadle as td

CASES = int(os.environ.get("TREADLE_FUZZ_CASES", "400"))
FIRST = int(os.environ.get("TREADLE_FUZZ_FIRST", 0))
STEPS = """
    X | X[...] | X[::-1] | X[0] | X[None] | X.T | X.real | X.imag | X.conj() | X * 1 | X.copy()
    X.copy('F') | np.array(X) | np.asarray(X) | np.asarray(X, order='C') | np.asarray(X, order='F')
    np.ascontiguousarray(X) | np.asfortranarray(X) | X.astype(X.dtype, order='C', copy=False)
    X.ravel() | X.ravel('F') | X.flatten() | X.reshape(-1) | X.reshape(2, -1) | X.view(np.int64)
    X.reshape(-1, order='F') | np.moveaxis(X, 0, -1) | np.diagonal(X) | np.zeros_like(X)
    np.broadcast_to(X, X.shape) | np.einsum('ii->i', X) | np.meshgrid(X, copy=False)[0]
    X[..., [0, 1]] | X[[1, 0]] | X[..., :4] | X[:1] | np.sort(X) | X.cumsum(0) | X.sum(0) | X @ X.T
    np.concatenate([X, X]) | np.round(X)
"""
STEPS = [step.strip() for line in STEPS.strip().splitlines() for step in line.split("|")]
BINDINGS = [
    *["{name} = {step}"] * 6,
    "{name} = {step} if n > 0 else {step} * 2",
    "{name} = {step} * 2\n    for _ in range(n):\n        {name} = {step}",
    "{name} = td.cond(n > 0, lambda: {step}, lambda: {step} * 2)",
]
ORDERS = {
    "C": np.ascontiguousarray,
    "F": np.asfortranarray,
    "spaced": lambda x: np.repeat(x, 2, -1)[..., ::2],
    "padded": lambda x: np.concatenate([x, x], -1)[..., : x.shape[-1]],
    "reversed": lambda x: x[::-1].copy()[::-1],
    "permuted": lambda x: np.moveaxis(np.moveaxis(x, 0, -1).copy(), -1, 0),
}
PLAIN = SimpleNamespace(cond=lambda holds, yes, no: yes() if holds else no())


def source_of(rng):
    names, lines = ["a"], []
    for k in range(rng.randint(1, 3)):
        step = rng.choice(STEPS).replace("X", names[-1])
        names.append(f"v{k}")
        lines.append(rng.choice(BINDINGS).format(name=names[-1], step=step))
    lines.append(f"{rng.choice(names)} += 100")
    lines.append(f"return [{', '.join(f'{x}.copy()' for x in names if rng.random() < 0.8)}]")
    return "def f(a, n):\n" + "".join(f"    {line}\n" for line in lines)


def function_of(source, treadle):
    name, scope = f"<views {hash(source)}>", {"np": np, "td": treadle}
    linecache.cache[name] = (len(source), None, source.splitlines(True), name)
    exec(compile(source, name, "exec"), scope)
    return scope["f"]


def outcome(function, x, n):
    try:
        return function(x, n), x
    except (ValueError, IndexError, TypeError) as error:
        return error


def test_a_write_reaches_what_it_reaches_in_numpy_or_is_refused():
    agreed = refused = 0
    for seed in range(FIRST, FIRST + CASES):
        rng = random.Random(seed)
        source, shape = source_of(rng), rng.choice([(4,), (4, 4), (2, 4, 4)])
        x = np.arange(1, 1 + np.prod(shape)).reshape(shape) * rng.choice([1.0, 1 + 2j])
        plain = function_of(source, PLAIN)
        compiled = td.jit(function_of(source, td), backend="reference", optimize=False)
        for order in rng.sample(list(ORDERS), 3):
            n = rng.choice([0, 1, 1])
            want = outcome(plain, ORDERS[order](x.copy()), n)
            if isinstance(want, Exception) or any(not y.ndim for y in want[0]):
                continue
            got = outcome(compiled, ORDERS[order](x.copy()), n)
            if isinstance(got, td.TraceError):
                refused += 1
                continue
            try:
                assert_same(got, want)
            except AssertionError:
                pytest.fail(f"seed {seed}: {order} {x.dtype}{shape}, n={n}\n{source}{got}\n{want}")
            agreed += 1
    assert agreed > 2 * refused  # Refusing everything must not pass.


@pytest.mark.parametrize("make", [np.ascontiguousarray, np.asfortranarray, np.ravel])
@pytest.mark.parametrize("part", [..., 0, (slice(None), 0)], ids=["whole", "row", "column"])
def test_making_an_argument_contiguous_copies_exactly_when_numpy_does(make, part):
    def centred(x):
        y = make(x[part])
        y -= y.mean()
        return y

    compiled = td.jit(centred)
    for order in ORDERS.values():
        ours, theirs = (order(np.arange(12.0).reshape(3, 4)) for _ in range(2))
        assert_same((compiled(ours), ours), (centred(theirs), theirs))


def test_a_slice_of_the_whole_width_is_not_taken_for_a_copy():
    @td.jit(dynamic=True)
    def mark(x, k):
        x[:, :k].ravel()[0] = 1

    x = np.zeros((3, 4))
    mark(x, 3)
    assert not x.any()
    with pytest.raises(td.TraceError, match="order in memory"):
        mark(x, 4)
