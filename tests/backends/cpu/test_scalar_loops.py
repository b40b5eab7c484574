"""Loops over single elements: vectorised where trips are independent, in registers where not."""

import math
import operator

import numpy as np
import pytest
from support import agrees, assert_same, normal

import treadle as td


def stencil(out, x):
    for i in range(1, len(x) - 1):
        out[i] = x[i - 1] - 2 * x[i] + x[i + 1] + i


def accumulates(out, x):
    total, top = 1.0, -np.inf
    for i in range(len(x) // 2):
        out[2 * i] += x[i]
        out[2 * i] *= out[2 * i]
        total += x[i] ** 2
        top = np.maximum(top, x[len(x) - 1 - i])
    return np.float64(total), np.float64(top)


def reads_ahead(out, x):
    for i in range(len(x) - 1):
        out[i] = out[i + 1] + x[i]


def second_order(out, x):
    for i in range(3, len(x)):
        out[i] = x[i] + 0.5 * out[i - 1] - 0.25 * out[i - 3]


def backwards(out, x):
    for i in range(len(x) - 2, -1, -1):
        out[i] = x[i] - 0.5 * out[i + 1]


def one_cell(out, x):
    for i in range(len(x)):
        out[0] = 0.5 * out[0] + x[i]


def running_total(out, x):
    total = 0.0
    for i in range(len(x)):
        total += x[i]
        out[i] = total


@pytest.mark.parametrize(
    "function",
    [stencil, accumulates, reads_ahead, second_order, backwards, one_cell, running_total],
)
def test_any_length(function):
    compiled = td.jit(function)
    for length in (50, 0, 1, 2, 3, 4, 9, 333):
        x, ours, theirs = normal(length), normal(length, seed=1), normal(length, seed=1)
        assert_same((compiled(ours, x), ours), (function(theirs, x), theirs))
    assert compiled.compile_count == 1 + (function is one_cell)  # Its `out` is not walked.
    kernels = compiled._program_for(x * 1, x)[0].executable.artifact.kernels
    assert bool(kernels) == (function in (stencil, accumulates))


@pytest.mark.parametrize("function", [stencil, second_order, reads_ahead])
def test_an_index_still_fails_where_it_should(function):
    with pytest.raises(IndexError, match="index 20 is out of bounds"):
        td.jit(function)(np.zeros(20), normal(40))


def test_a_grid_with_swapped_buffers():
    def diffuse(u, steps):
        u, v = u.copy(), u.copy()
        for _ in range(steps):
            for i in range(1, u.shape[0] - 1):
                for j in range(1, u.shape[1] - 1):
                    v[i, j] = (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1]) / 4
            u, v = v, u
        return u

    agrees(diffuse, normal(23, 37), 3)


def shifted(out, x, start, step, stop, lag):
    for i in range(start, stop):
        out[i] = x[step * i + lag] + out[i - 1]
    return 0


def independent(out, x, start, step, stop, lag):
    total = 0.0
    for i in range(start, stop):
        out[i + lag] = x[step * i] * x[lag]
        total += x[i]
    return total


def under_branches(out, x, start, step, stop, lag):
    for i in range(stop, start, -1):
        if x[i] > 0:
            out[i - lag] += x[step * i]
        if i + lag >= 0:
            out[i + lag] -= 1
        if x[i] > 1.5:
            break
    return 0


def chased(out, x, start, step, stop, lag):
    offsets, i = (x * 4).astype(np.int64), start
    for k in range(stop):
        out[k - offsets[lag]] += x[offsets[k]]
    while i < stop and x[i] < 1.5:
        out[(i * step) % 8] += out[i - lag]
        i += 1
    return i


@pytest.mark.parametrize("function", [shifted, independent, under_branches, chased])
def test_indices_that_may_count_from_the_end_or_leave_the_array(function):
    def outcome(run, x, numbers):
        out = np.ones(len(x))
        try:
            return float(run(out, x, *numbers)), out
        except IndexError as error:
            return str(error).splitlines()[0]

    compiled, rng, failures = td.jit(function, dynamic=True), np.random.default_rng(0), 0
    for _ in range(600):
        x = rng.standard_normal(rng.integers(8, 30))
        numbers = rng.integers([-3, -2, -2, -3], [5, 4, 14, 5]).tolist()
        got, want = (outcome(run, x, numbers) for run in (compiled, function))
        assert isinstance(got, str) == isinstance(want, str), numbers
        failures += isinstance(want, str)
        if not isinstance(want, str):
            assert_same(got, want)
    assert 0 < failures < 400


def test_an_index_that_wraps_around_to_a_valid_one_still_fails():
    @td.jit
    def total(x, step, count):
        result = 0.0
        for i in range(count):
            result += x[i * step]
        return result

    for step, count in [(2**62, 5), (4, 2**62 + 1)]:
        with pytest.raises(IndexError):
            total(np.ones(10), step, count)


@pytest.mark.parametrize("divisor", [1, 2, 7, 64, 97])
def test_division_by_a_constant_rounds_down(divisor):
    def divide(x, n):
        return (
            x // divisor,
            x % divisor,
            x[:n].size,
            (n - 300) // divisor,
            (3 * n - 5) % divisor + 1,
        )

    for dtype in (np.int8, np.int64):
        limits = np.iinfo(dtype)
        agrees(divide, np.array([limits.min, -98, -97, -1, 0, 96, 97, limits.max], dtype), -3)


def insertion_sort(out, x, start, stop, step):
    for i in range(1, len(out)):
        key, j = out[i], i - 1
        while j >= 0 and out[j] > key:
            out[j + 1] = out[j]
            j -= 1
        out[j + 1] = key


def counts_up(out, x, start, stop, step):
    i, total = start, np.float64(0)
    while i < stop:
        out[i] = 2 * x[i]
        total -= x[i]
        i += abs(step)
    return i, total


def closes_in(out, x, start, stop, step):
    while start < stop and stop > -20:
        out[start], out[stop] = out[stop], x[start]
        start, stop = start + 1, stop - 2
    return start, stop


def searches(out, x, start, stop, step):
    trips = 0
    while x[start] < 1.5:
        out[start] = trips
        start, trips = start + step, trips + 1
    return start, trips


def breaks(out, x, start, stop, step):
    while True:
        if start >= stop or x[start] < -1.5:
            break
        out[start] = start
        start += 1
    return start


def counts_beside(out, x, start, stop, step):
    for i in range(stop):
        out[start] += x[i]
        start += step
    return start


def guards_its_taps(out, x, start, stop, step):
    for n in range(len(out)):
        for k in range(stop):
            if 0 <= n - k + start < len(x):
                out[n] += x[n - k + start] * x[k]


@pytest.mark.parametrize(
    "function",
    [insertion_sort, counts_up, closes_in, searches, breaks, counts_beside, guards_its_taps],
)
def test_counters_may_start_and_end_anywhere(function):
    """In bounds, from the end, or out of bounds midway."""

    def outcome(run, length, *numbers):
        out = normal(length, seed=1)
        try:
            return run(out, normal(length), *numbers), out
        except IndexError:
            return "IndexError"

    compiled, rng = td.jit(function, dynamic=True), np.random.default_rng(0)
    for _ in range(300):
        length, step = int(rng.integers(30)), int(rng.choice([-3, -1, 1, 2, 5]))
        start, stop = (int(n) for n in rng.integers(-length - 2, length + 3, 2))
        numbers = length, start, stop, step
        assert_same(outcome(compiled, *numbers), outcome(function, *numbers))


@pytest.mark.parametrize("start", [-(2**63), -(2**62), 2**62, 2**63 - 9])
def test_a_huge_counter_is_out_of_bounds(start):
    with pytest.raises(IndexError):
        td.jit(counts_up)(np.ones(20), np.ones(20), start, 2**63 - 1, 1)


def test_a_counting_while_is_vectorised():
    def scale(out, x):
        i = 0
        while i < len(x):
            out[i] = 2 * x[i]
            i += 1

    kernels = td.jit(scale).explain(np.ones(100), np.ones(100)).kernels
    assert any("mul" in kernel.operations and kernel.vector_axis == 0 for kernel in kernels)


def test_remainders_of_remainders():
    def generate(state, counts):
        for _ in range(50):
            state = (state * 1103515245 - 12345) % 2**31
            counts[state % 97] += (state - 2**30) % 12 + np.int64(-state) % 10
        return state, counts

    for seed in (-7, 0, 2**31):
        assert_same(td.jit(generate)(seed, np.zeros(97)), generate(seed, np.zeros(97)))


def fourth_power(x):
    return x[len(x) * len(x) * len(x) * len(x) - 1]


def far_in_a_loop(x):
    return sum(x[i * len(x) * 2**22 * len(x)] for i in range(len(x) - 1, len(x)))


@pytest.mark.parametrize("function", [fourth_power, far_in_a_loop])
def test_an_index_that_wraps_around_is_still_checked(function):
    compiled = td.jit(function, dynamic=True)
    assert compiled(np.ones(1)) == 1
    with pytest.raises((IndexError, OverflowError)):
        compiled(np.ones(60_000))


def outcome(run, *args):
    args = [x.copy() if isinstance(x, np.ndarray) else x for x in args]
    try:
        return run(*args), args
    except IndexError:
        return "IndexError"


def any_order(weights, x, y, p, q):
    for t in range(len(x)):
        place, y[t] = 0, 0.0
        for j in range(p):
            y[t] += weights[place] * (x[t - 1 - j] if t - 1 - j >= 0 else 0.5)
            place += 1
        for j in range(q):
            if t - 1 - j < 0:
                y[t] -= weights[place]
            else:
                y[t] += weights[place] * y[t - 1 - j]
            place += 1
        if y[t] > 4:
            break


def moving_mean(weights, x, y, p, q):
    total, count = np.float64(0), 0
    for t in range(len(x)):
        if t >= p and x[t - p] > -0.5:
            total, count = total - x[t - p], count - 1
        if x[t] > -0.5:
            total, count = total + x[t], count + 1
        y[t] = total / count if count > q and count else np.nan


def two_sums(weights, x, y, p, q):
    """Neither loop may store an element that it has not reached."""
    for j in range(q):
        y[p] += x[j]
    for j in range(q - 1):
        y[p] -= weights[j] * y[j]


def rare_terms(weights, x, y, p, q):
    total = 0.0
    for t in range(q, len(x)):
        if x[t] > 1:
            total += np.sqrt(x[t]) / y[t + p]
        elif x[t] < 0:
            y[t] = 1 / x[t]
    return total, isinstance(total, np.floating)


@pytest.mark.parametrize("function", [any_order, moving_mean, two_sums, rare_terms])
def test_nests_guards_and_totals(function):
    compiled, rng = td.jit(function, dynamic=True), np.random.default_rng(0)
    for _ in range(200):
        n, p, q = (int(k) for k in rng.integers([0, -2, -1], [40, 12, 12]))
        lengths = max(p + q + int(rng.integers(-1, 4)), 0), n, max(n + int(rng.integers(-1, 9)), 0)
        args = *(0.3 * rng.standard_normal(k) * (1 + 3 * (k == n)) for k in lengths), p, q
        assert_same(outcome(compiled, *args), outcome(function, *args))


def test_a_branch_does_not_keep_a_loop_from_vectors():
    def distance(x, y):
        total = 0.0
        for i in range(len(x)):
            if abs(x[i]) > 0.5:
                total += abs(x[i] - y[i]) / x[i] ** 2
        return total

    x, y = normal(99), normal(99, seed=1)
    kernels = agrees(distance, x, y).explain(x, y).kernels
    assert any("div" in kernel.operations and kernel.vector_axis == 0 for kernel in kernels)


def test_slices_that_look_elements_up():
    def totals(ends, items, counts, prices):
        out = np.zeros((2, len(ends) - 1))
        for k in range(len(ends) - 1):
            low, high = ends[k], ends[k + 1]
            chosen = prices[items[low:high]]
            out[:, k] = (counts[low:high] * chosen).sum(), (chosen > 0).sum()
        return out

    compiled, rng = td.jit(totals, dynamic=True), np.random.default_rng(0)
    for _ in range(200):
        ends = rng.integers(-10, 90, 6) if rng.random() < 0.5 else rng.integers(9, size=9).cumsum()
        items = rng.integers(-20, 20 + (rng.random() < 0.3), 70).astype(np.int32)
        args = ends, items, rng.standard_normal(70), rng.standard_normal(20)
        assert_same(outcome(compiled, *args), outcome(totals, *args))


def test_a_large_array_is_left_as_python_leaves_it():
    def smooth(out, x, stop):
        for _ in range(30):
            for i in range(stop):
                out[i] += np.sin(x[i - 1] if i > 0 else 0.0)

    compiled, x = td.jit(smooth), normal(10_000)
    ours, theirs = np.zeros(9_000), np.zeros(9_000)
    for run, out in [(compiled, ours), (smooth, theirs)]:
        run(out, x, 100)
        with pytest.raises(IndexError):
            run(out, x, 9_001)
    assert_same(ours, theirs)


def test_a_step_is_accepted_just_when_it_would_be():
    def accepted(limits, exponents, compare):
        level, out = 0.0, np.zeros(len(limits), bool)
        for k in range(len(limits)):
            out[k] = taken = compare(limits[k], np.exp(exponents[k] + level))
            level = level * 0.5 if taken else level
        return out

    exponents = np.r_[normal(400), -740, -800, 800, -np.inf, np.inf, np.nan]
    powers = td.jit(lambda x: np.exp(x))(exponents)
    limits = [np.nextafter(powers, x) for x in (-1, np.inf)] + [powers * x for x in (1, 0.96, 1.04)]
    limits = np.concatenate([*limits, *(np.full_like(powers, x) for x in (0, -1, np.nan, np.inf))])
    for compare in (operator.lt, operator.ge):
        got = td.jit(accepted)(limits, np.tile(exponents, 9), compare)
        np.testing.assert_array_equal(got, compare(limits, np.tile(powers, 9)))


def test_math_exp_overflows_where_pythons_does():
    compiled, largest = td.jit(lambda x: math.exp(x[0])), 709.782712893384
    for x in (largest, np.inf, -np.inf):
        assert compiled(np.array([x])) == pytest.approx(math.exp(x))
    with pytest.raises(OverflowError):
        compiled(np.nextafter([largest], 800))


def test_a_buffer_that_is_mostly_full_is_not_copied():
    def above(xs, limit):
        kept, count = np.empty((len(xs), 2)), 0
        for i in range(len(xs)):
            if xs[i] > limit:
                kept[count], count = (i, xs[i]), count + 1
        return kept[:count], count

    compiled, xs = td.jit(above), normal(99)
    results = [compiled(xs, limit) for limit in (-1.0, 1.0, 9.0)]
    assert_same(results, [above(xs, limit) for limit in (-1.0, 1.0, 9.0)])
    assert [kept.base is None for kept, _ in results] == [False, True, True]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_choice_between_floats_whose_test_is_also_counted(dtype):
    def chosen(xs, ys):
        out, count = np.zeros((len(xs), 5), xs.dtype), 0
        for i in range(len(xs)):
            x, y = xs[i], ys[i]
            for k, test in enumerate((x < y, x <= y, x == y, x != y, not x < y)):
                out[i, k] = -x if test else y + y
                count = 3 * count % 1001 + int(test)
        return out, np.int64(count)

    values = np.array([0.0, -0.0, 1, -2, np.inf, np.nan], dtype)
    xs, ys = np.repeat(values, 6), np.tile(values, 6)
    (got, count), (want, wanted) = td.jit(chosen)(xs, ys), chosen(xs, ys)
    np.testing.assert_array_equal(got, want)
    assert count == wanted and (np.signbit(got) == np.signbit(want))[want == 0].all()


def test_a_nest_whose_inner_loops_may_be_short_or_long():
    def simulate(a, noise):
        x = np.zeros((len(a), noise.shape[1] + 1))
        for t in range(noise.shape[1]):
            for i in range(len(a)):
                x[i, t + 1] = noise[i, t]
                for j in range(len(a)):
                    x[i, t + 1] += a[i, j] * x[j, t]
        return x

    def eliminate(a):
        a = a + 99 * np.eye(len(a))
        for k in range(len(a)):
            for i in range(k + 1, len(a)):
                a[i, k] /= a[k, k]
                for j in range(k + 1, len(a)):
                    a[i, j] -= a[i, k] * a[k, j]
        return a

    simulated, eliminated = (td.jit(f, dynamic=True) for f in (simulate, eliminate))
    for n in (*range(13), 31):
        a, noise = normal(n, n) / 9, normal(n, 6)
        assert_same(simulated(a, noise), simulate(a, noise))
        assert_same(eliminated(a), eliminate(a))
