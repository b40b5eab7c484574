"""Faults that other compilers have shipped: loops, carries, aliasing and symbolic sizes."""

import numpy as np
import pytest
from helpers import at_every_length, equal, raises_at
from support import agrees, normal

import treadle as td


def floats(*numbers):
    return np.array(numbers, float)


@pytest.mark.parametrize("n", [2, 5, 1000])
def test_swapped_carries(n):
    a, b = np.arange(n), np.arange(n) + 2
    swap = td.jit(lambda a, b, k: td.fori_loop(0, k, lambda _, pair: pair[::-1], (a, b)))
    equal(swap(a, b, 3), [b, a])
    equal(swap(a, b, 4), [a, b])


@pytest.mark.parametrize("shape", [(), (3,), (500,)])
def test_a_delay_line(shape):
    def delay(xs):
        return td.scan(lambda c, x: ((x, c[0]), c[1]), (xs[0] * 0, xs[0] * 0), xs)[1]

    ones = np.ones(shape, int)
    equal(
        td.jit(delay)(np.multiply.outer([5, 6, 7, 8], ones)), np.multiply.outer([0, 0, 5, 6], ones)
    )


@pytest.mark.parametrize("n", [2, 300])
def test_equal_initial_carries_stay_apart(n):
    def both(xs):
        a = b = td.zeros(n)
        return td.scan(lambda c, x: ((c[0] + x, c[1] - 2 * x), None), (a, b), xs)[0]

    equal(td.jit(both)(floats(1, 2, 3)), [[6] * n, [-12] * n])

    def total(a, b):
        return td.sum(sum(td.fori_loop(0, 3, lambda _, c: (2 * c[0], 3 * c[1]), (a, b))))

    zeros = np.zeros(n)
    equal(td.grad(total, argnums=(0, 1))(zeros, zeros), [[8] * n, [27] * n])


def test_one_value_is_carry_output_and_residual():
    def total(w, xs):
        return td.scan(lambda h, x: (td.tanh(w * h + x),) * 2, 0.0, xs)[1].sum()

    value, slope = td.value_and_grad(total)(0.5, floats(1, 2))
    assert value == pytest.approx(1.744635, abs=1e-6)
    assert slope == pytest.approx(np.tanh(1) / np.cosh(0.5 * np.tanh(1) + 2) ** 2)


def test_a_scan_of_no_steps():
    def run(init, xs):
        return td.scan(lambda c, x: (c + 1, c + x), init, xs)

    init, xs = floats(3, 4), np.zeros((0, 2))
    carry, ys = td.jit(run)(init, xs)
    equal(carry, init)
    assert ys.shape == (0, 2) and not np.shares_memory(carry, init)
    with raises_at(IndexError, "[-1]"):
        td.jit(lambda init, xs: run(init, xs)[1][-1])(init, xs)
    equal(td.grad(lambda init, xs: run(init, xs)[0].sum())(init, xs), [1, 1])


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_while_loop_of_no_trips(dynamic):
    @td.jit(dynamic=dynamic)
    def run(x, i):
        y = td.while_loop(lambda y: y[0] > 5, lambda y: y - abs(x[i]) - x[9], x)
        return y + 1, x * 2

    x = floats(1, 2)
    equal(run(x, 9), [[2, 3], [2, 4]])
    equal(x, [1, 2])
    with raises_at(IndexError, "x[9]"):
        run(x + 9, 0)


def test_reverse_scans_along_another_axis():
    x, want = np.arange(10).reshape(2, 5), [[10, 10, 9, 7, 4], [35, 30, 24, 17, 9]]
    equal(td.associative_scan(td.add, x, axis=1, reverse=True), want)
    equal(td.scan(lambda c, x: (c + x, c + x), 0, x, axis=1, reverse=True)[1], want)


def test_a_carrys_layout_changes():
    equal(
        td.jit(lambda x: td.fori_loop(0, 2, lambda _, c: c + 1, x[::3]))(np.arange(9.0)), [2, 5, 8]
    )
    turn = td.jit(lambda m: td.fori_loop(0, 3, lambda _, m: m.T + 1, m))
    equal(turn(np.array([[1, 2], [3, 4]])), [[4, 6], [5, 7]])
    large = np.arange(40 * 40).reshape(40, 40)
    equal(turn(large), large.T + 3)


def test_the_gradient_of_an_early_exit():
    def product(xs):
        return td.while_loop(lambda s: s[1] <= 5, lambda s: (s[0] + 1, s[1] * xs[s[0]]), (0, 1.0))[
            1
        ]

    value, slope = td.value_and_grad(product)(floats(2, 3, 4, 5))
    assert value == 6
    equal(slope + 0, [3, 2, 0, 0])


def test_the_gradient_of_a_branch_in_a_scan():
    def power(x, flags):
        return td.scan(lambda c, on: (td.cond(on, lambda: c * x, lambda: c), None), 1.0, flags)[0]

    equal(td.value_and_grad(power)(2.0, np.array([1, 1, 0, 1, 0], bool)), [8, 12])


def test_a_batched_branch_does_not_run_an_endless_loop():
    def count(x):
        def down():
            return td.while_loop(lambda s: s[0] != 0, lambda s: (s[0] - 1, s[1] + 1), (x, 0))[1]

        return td.cond(x >= 0, down, lambda: -1)

    equal(td.vmap(count)(floats(2, -1)), [2, -1])


def test_two_million_steps_with_a_temporary_and_a_write_in_each():
    @td.jit
    def running(xs):
        def step(t, state):
            total, out = state
            total = total + (td.arange(40) * xs[t]).max() / 39
            out[t] = total
            return total, out

        return td.fori_loop(0, xs.shape[0], step, (0.0, td.zeros_like(xs)))[1]

    equal(running(np.ones(2_000_000)), np.arange(1, 2_000_001))


def shift(x):
    x[1:] = x[:-1]
    return x


def mirror(x):
    x += x[::-1]
    return x


@pytest.mark.parametrize(
    ("write", "before", "after"),
    [(shift, [10, 20, 30, 40], [10, 10, 20, 30]), (mirror, [1, 2, 3, 4], [5, 5, 5, 5])],
)
def test_an_update_does_not_read_what_it_just_wrote(write, before, after):
    x = np.array(before)
    equal(td.jit(write)(x), after)
    equal(x, after)
    at_every_length(write, np.arange(101))
    twice = td.jit(lambda x: td.fori_loop(0, 2, lambda _, x: write(x), x))
    for n in (4, 33, 1000):
        equal(twice(np.arange(n) ** 2), write(write(np.arange(n) ** 2)))


def test_a_simplified_result_is_not_the_input():
    x = floats(1, 2)
    td.jit(lambda x: x * 1.0)(x)[0] = 9
    equal(x, [1, 2])


def test_arguments_overlap_only_on_a_later_call():
    @td.jit
    def triple(a, b):
        a *= 3
        return a + b

    equal(triple(np.ones(2), np.ones(2)), [4, 4])
    z = np.ones(3)
    with raises_at(td.TraceError, "triple(z[:2]", match="overlaps"):
        triple(z[:2], z[1:])
    equal(z, [1, 1, 1])


def test_negative_strides_after_a_dense_call():
    less = agrees(lambda x: x - 1, normal(3, 2))
    equal(less(np.arange(12.0).reshape(3, 2, 2)[::-1, :, 0]), [[7, 9], [3, 5], [-1, 1]])


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_symbolic_size_is_one_at_run_time(dynamic):
    least = agrees(
        lambda a, b: np.minimum(a, b), normal(2, 2), normal(2, 2, seed=1), dynamic=dynamic
    )
    a, b = floats([5, 1]), floats([3, 3], [9, 0])
    equal(least(a, b), [[3, 1], [5, 0]])
    slope = td.jit(td.grad(lambda a, b: least(a, b).sum()), dynamic=dynamic)
    slope(b + 1, b)
    equal(slope(a, b), [[1, 1]])
    with raises_at(td.ShapeError, "np.minimum"):
        least(np.ones((3, 2)), b)


def test_example_sizes_do_not_leak():
    mean = agrees(lambda x: x.sum(0) / x.shape[1], np.ones((3, 3)), dynamic=True)
    equal(mean(np.ones((2, 4))), [0.5] * 4)
    assert mean.compile_count == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_axes_of_size_zero(dynamic):
    jit = td.jit(dynamic=dynamic)
    assert jit(td.grad(lambda x: x.cumsum(1).sum()))(np.ones((2, 0))).shape == (2, 0)
    equal(jit(lambda x: x.sum(0))(np.ones((0, 3))), [0, 0, 0])
    equal(jit(lambda a, b: a @ b)(np.ones((2, 0)), np.ones((0, 2))), np.zeros((2, 2)))
    with raises_at(ValueError, "x.max()"):
        jit(lambda x: x.max())(np.ones(0))


def test_a_symbolic_length_keeps_its_remainder():
    running = agrees(lambda x: x.cumsum(), np.ones(64), dynamic=True)
    for n in (17, 1, 3):
        equal(running(np.ones(n)), np.arange(1, n + 1))
    at_every_length(lambda x: x.cumsum(), np.ones(1))
