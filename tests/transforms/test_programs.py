"""Every kind of program, against central differences and against a loop over the rows."""

import functools

import numpy as np
import pytest
from support import agrees, assert_same, assert_slopes, normal
from transforms.programs import PROGRAMS

import treadle as td

every_program = pytest.mark.parametrize("name", PROGRAMS)
interpreted = functools.partial(td.jit, backend="reference")


def point(seed):
    return normal(6, seed=seed), normal(6, 3, seed=seed + 100)


def slope(function, at, along, step=1e-6):
    up, down = (function(*(x + h * d for x, d in zip(at, along))) for h in (step, -step))
    return np.ravel(up - down) / (2 * step)


def flat(arrays):
    return np.concatenate([x.ravel() for x in arrays])


@functools.cache
def compiled(name):
    """The program and its gradient in the interpreter."""
    return interpreted(PROGRAMS[name]), interpreted(td.grad(PROGRAMS[name], (0, 1)))


@every_program
def test_gradient_and_jvp(name):
    f = PROGRAMS[name]
    native = td.jit(lambda at, d: (td.value_and_grad(f, (0, 1))(*at), td.jvp(f, at, d)))
    for seed in range(3):
        at, along = point(seed), point(seed + 10)
        (value, gradient), (same, tangent) = native(at, along)
        want = slope(compiled(name)[0], at, along)
        assert_same((value, same), (compiled(name)[0](*at),) * 2, 1e-11)
        np.testing.assert_allclose([flat(gradient) @ flat(along), tangent], [*want] * 2, 1e-6, 1e-7)
        assert_same(gradient, compiled(name)[1](*at), 1e-10)


@every_program
def test_second_order(name):
    gradient = td.grad(PROGRAMS[name], (0, 1))

    @interpreted
    def products(at, along):
        def directed(*at):
            return sum((g * d).sum() for g, d in zip(gradient(*at), along))

        return td.jvp(gradient, at, along)[1], td.grad(directed, (0, 1))(*at)

    for seed in range(2):
        at, along = point(seed), point(seed + 10)
        want = slope(lambda *at: flat(compiled(name)[1](*at)), at, along)
        for got in products(at, along):
            np.testing.assert_allclose(flat(got), want, 1e-5, 1e-6 * abs(want).max())


@every_program
def test_batches(name):
    f, (value, gradient) = PROGRAMS[name], compiled(name)
    xs, ws = map(np.stack, zip(*map(point, range(5))))
    want = np.array([value(x, w) for x, w in zip(xs, ws)])
    assert_same(td.vmap(f)(xs, ws), want, 1e-11)
    each = tuple(map(np.stack, zip(*map(gradient, xs, ws))))
    assert_same(interpreted(td.vmap(td.grad(f, (0, 1))))(xs, ws), each, 1e-10)
    total = td.grad(lambda xs, w: td.vmap(f, (0, None))(xs, w).sum(), (0, 1))
    by_x, by_w = zip(*(gradient(x, ws[0]) for x in xs))
    assert_same(interpreted(total)(xs, ws[0]), (np.stack(by_x), sum(by_w)), 1e-10)


@pytest.mark.parametrize("sign", [1.0, -1.0])
def test_work_that_both_branches_do_is_done_once(sign):
    def loss(x, w):
        if x[0] > 0:
            return np.tanh(x @ w).sum()
        return -np.tanh(x @ w)[1:].sum()

    x, w = np.abs(normal(5)) * sign, normal(5, 4)
    assert agrees(loss, x, w).explain(x, w).graph.count("tanh") == 1
    assert_slopes(loss, x, w)


def test_work_behind_a_check_stays_in_its_branch():
    def pick(x, w, k):
        if x[0] > 0:
            return x @ w[k] + 1
        if k >= len(w):
            raise KeyError("too far")
        return x @ w[k]

    compiled = agrees(pick, -np.ones(3), normal(2, 3, 3), 1)
    with pytest.raises(KeyError):
        compiled(-np.ones(3), normal(2, 3, 3), 10**9)


def test_an_inner_while_that_writes_small_arrays():
    def loss(x, ends):
        t, total = 0.0, 0.0
        for end in ends:
            while t < 2 + np.floor(end):
                stages = np.zeros((2, 3))
                stages[0] = np.sin(x)
                stages[1] = np.sin(x + stages[0])
                if t != 0.5:
                    x = x + 0.1 * stages.sum(0)
                t += 0.5
            t, total = 0.25, total + end * (x**2).sum()
        return total

    assert_slopes(loss, normal(3), normal(4))
