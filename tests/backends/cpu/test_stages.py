"""Long chains of operations run in stages, and tapes are kept by tiles, with the same results."""

import jax
import numpy as np
import pytest
from support import agrees, assert_same, normal, schedule_of

import treadle as td
from treadle.backends.llvm.target import named_target
from treadle.graph import ops

LENGTHS = [0, 1, 31, 64, 127, 128, 129, 256, 271, 1000, 5003]


def chain(x, y):
    """Only operations that round correctly, with values that stay in use along the way."""
    first = total = x * y
    for k in (0.5, 0.25, 0.75, 0.125, 0.375):
        total = (total * x - k) * y + first
    return total + x


def in_place(x, y):
    x[:-1] = chain(x[1:], y[1:])
    y += chain(x, y)


def overlapping(x, y):
    out = np.zeros(len(x) + 3, x.dtype)
    for k in range(4):
        out[k : k + len(x)] += chain(x, y + k)
    return out


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("function", [chain, in_place, overlapping])
def test_stages_give_numpys_bits(function, dtype):
    compiled = td.jit(function, dynamic=True)
    for n in LENGTHS:
        ours, theirs = ([normal(n, seed=k, dtype=dtype) for k in (0, 1)] for _ in "ab")
        assert_same([compiled(*ours) is None, *ours], [function(*theirs) is None, *theirs], 0)
        if function is not in_place:
            assert_same(compiled(*ours), function(*theirs), 0)


@pytest.mark.parametrize("shape", [(37, 16), (64, 64), (19, 300), (300, 8)])
def test_totals_of_long_chains(shape):
    def totals(x, y):
        return chain(x, y).sum(0), np.exp(x * y).sum(1), chain(y, x).max(1)

    agrees(totals, *(normal(*shape, seed=k, dtype=np.float32) / 2 for k in (0, 1)))


@pytest.mark.parametrize(("cpu", "is_cut"), [("x86-64-v3", True), ("x86-64-v4", False)])
def test_a_chain_is_cut_where_registers_are_few(cpu, is_cut):
    plan = schedule_of(td.jit(chain), normal(1000), normal(1000), target=named_target(cpu))
    assert bool(plan.context.staged_bytes) == is_cut


@pytest.mark.parametrize("width", [256, 333])
def test_a_tape_is_kept_by_tiles_and_never_copied(width):
    def loss(xp, scan):
        def step(state, drive):
            x, v = state
            v = v * 0.9 + 0.1 * xp.sin(x * v + drive)
            return (x + 0.1 * v, v), xp.mean(x)

        return lambda x, drives: xp.sum(scan(step, (x, x * 0.5), drives)[1] ** 2)

    args, compiled = (normal(width), normal(300)), td.jit(td.grad(loss(td, td.scan), (0, 1)))
    with jax.enable_x64():
        want = jax.grad(loss(jax.numpy, jax.lax.scan), (0, 1))(*args)
    assert_same(compiled(*args), tuple(map(np.asarray, want)), 1e-10)
    target = named_target("x86-64-v3")
    plan = schedule_of(
        compiled, *args, target=target._replace(machine=target.machine._replace(cores=2))
    )
    assert sum(x.op is ops.EMPTY and x.output.rank == 3 for x in plan.graph.nodes) == 2
    assert not [x for x in plan.context.kernels if len(x.shape) == 2 and x.kind == "elementwise"]
