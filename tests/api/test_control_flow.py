"""The control-flow functions, checks and hooks, against plain Python loops."""

import threading

import numpy as np
import pytest
from helpers import THREADED, equal, raises_at
from support import agrees, assert_same, normal

import treadle as td

backends = pytest.mark.parametrize("backend", ["cpu", "reference"])


@pytest.mark.parametrize(
    "options",
    [{}, {"reverse": True}, {"unroll": 4}, {"unroll": 3, "reverse": True}, {"checkpoint": True}],
)
def test_scan_is_a_loop_over_pytrees(options):
    def step(carry, x):
        h = np.tanh(carry["h"] * x[0] + x[1])
        return {"h": h, "n": carry["n"] + 1}, (h.sum(), [carry["h"], None])

    def plain(init, xs):
        sums, rows = np.zeros(len(xs[0])), np.zeros_like(xs[0])
        for t in range(len(sums))[:: -1 if options.get("reverse") else 1]:
            init, (sums[t], (rows[t], _)) = step(init, (xs[0][t], xs[1][t]))
        return init, (sums, [rows, None])

    compiled = td.jit(lambda init, xs: td.scan(step, init, xs, **options))
    for n in (7, 0, 1, 12):
        args = {"h": normal(5), "n": np.int32(0)}, (normal(n, 5), normal(n, seed=1))
        assert_same(compiled(*args), plain(*args))
    assert compiled.compile_count == 1


@pytest.mark.parametrize("options", [{"axis": 1}, {"dim": 1}, {"axis": -2}])
def test_scan_stacks_at_the_axis_where_the_rank_allows(options):
    xs = normal(2, 3, 4)
    _, (rows, sums) = td.scan(lambda c, x: (c + x, (c + x, x.sum())), 0.0, xs, **options)
    assert_same((rows, sums), (xs.cumsum(1), xs.sum((0, 2))))


def test_scan_takes_a_length_from_data():
    doubling = td.jit(lambda n: td.scan(lambda c, _: (2 * c, c), 1, length=n.item()))
    for n in (4, 0):
        last, ys = doubling(np.array([n]))
        assert last == 2**n
        equal(ys, 2 ** np.arange(n))
    with raises_at(ValueError, "length=n.item()"):
        doubling(np.array([-1]))


def test_unequal_lengths_are_an_error_even_if_one_is_one():
    pairs = td.jit(lambda a, b: td.scan(lambda c, x: (c + x[0] * x[1], None), 0.0, (a, b))[0])
    assert pairs(np.ones(3), np.ones(3)) == 3
    for n in (4, 1):
        with raises_at(td.ShapeError, "td.scan", match="length"):
            pairs(np.ones(3), np.ones(n))
    with raises_at(td.ShapeError, "length=2"):
        td.scan(lambda c, x: (c, x), 0, np.ones(3), length=2)
    assert pairs(np.ones(4), np.ones(4)) == 4


def test_state_takes_the_fixed_point_of_promotion_even_after_no_trips():
    @td.jit
    def run(xs):
        def step(state, x):
            a, b, c = state
            return (b, a + x, c + x[0]), None

        return td.scan(step, (0, 0, np.int32(1)), xs)[0]

    zeros = np.zeros(3, np.float32)
    assert_same(run(np.ones((0, 3), np.float32)), (zeros, zeros, np.float64(1)))
    assert_same(run(np.ones((3, 3), np.float32)), (zeros + 1, zeros + 2, np.float64(4)))
    choose = td.jit(lambda p, x: td.cond(p > 0, lambda: x, lambda: x / 2))
    assert_same(choose(1, np.arange(3)), np.arange(3.0))


def test_state_that_changes_shape_or_structure_is_refused():
    x = np.ones((4, 3))
    with raises_at(td.ShapeError, "td.scan", match="carry"):
        td.scan(lambda c, x: (np.concatenate([c, x]), None), x[0], x)
    with raises_at(td.ShapeError, "td.while_loop", match="state"):
        td.while_loop(lambda c: c.sum() > 0, lambda c: c[0], x)
    with raises_at(td.TraceError, "td.fori_loop", match="structure"):
        td.fori_loop(0, 3, lambda _, c: (c, c), x)
    with raises_at(td.TraceError, "td.scan", match="pair"):
        td.scan(lambda c, x: c + x, x[0], x)
    with raises_at(td.TraceError, "td.cond", match="structure"):
        td.cond(x[0, 0] > 0, lambda x: x, lambda x: (x,), x)


@backends
@pytest.mark.parametrize("n", [3, 200])
def test_a_body_writes_to_its_own_state_and_init_is_left_alone(n, backend):
    def step(i, state):
        state[i] += 1
        return state

    @td.jit(backend=backend)
    def run(x):
        init = x * 2
        return td.fori_loop(0, 3, step, init), init, td.fori_loop(1, 2, step, x)

    x, index = np.ones(n), np.arange(n)
    equal(run(x), [2 + (index < 3), 2 * x, 1 + (index == 1)])
    equal(x, np.ones(n))


@pytest.mark.parametrize("reverse", [False, True])
def test_associative_scan_combines_in_the_order_of_travel(reverse):
    compiled = td.jit(lambda xs: td.associative_scan(lambda a, b: a @ b, xs, reverse=reverse))
    for n in (5, 0, 1, 2):
        want = normal(n, 2, 2)
        travel = want[::-1] if reverse else want
        for t in range(1, n):
            travel[t] = travel[t - 1] @ travel[t]
        assert_same(compiled(normal(n, 2, 2)), want)
    assert compiled.compile_count == 1


def test_everything_nests_and_closes_over_traced_values():
    def collatz(n):
        def step(state):
            n, steps = state
            return td.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), steps + 1

        return td.while_loop(lambda state: state[0] > 1, step, (n, 0))[1]

    @td.jit
    def run(table, gain):
        def row(xs):
            return td.fori_loop(1, xs.shape[0], lambda i, total: total + collatz(xs[i]) * gain, 0)

        return td.map(row, table)

    equal(run(np.array([[9, 1, 6], [9, 27, 7]]), 10), [80, 1270])


def test_fori_loop_with_bounds_from_data():
    total = td.jit(lambda a, b: td.fori_loop(a, b, lambda i, total: total + i, 0))
    for a, b in [(2, 6), (-3, 2), (4, 4), (5, 1)]:
        assert total(a, b) == total(np.int32(a), np.int32(b)) == sum(range(a, b))


def test_a_long_sum_over_the_index_counts_every_trip():
    total = td.jit(lambda x, n: td.fori_loop(3, n, lambda i, total: total + (i ^ x[0]), 0))
    for n in (9, 2**22 + 3, 2**23 + 11):
        assert total(np.array([5]), n) == (np.arange(3, n) ^ 5).sum()


def test_switch_clamps_its_index():
    branches = [lambda x: x, lambda x: -x, lambda x: x * 10]
    pick = td.jit(lambda k, x: td.switch(k, branches, x))
    equal([pick(k, np.ones(1))[0] for k in (-5, 0, 1, 2, 3)], [1, 1, -1, 10, 10])
    assert pick.compile_count == 1


@backends
def test_the_branch_not_taken_does_nothing(backend):
    seen = []

    def risky(x, i):
        td.check(x[0] < 0, "not negative")
        return td.hook("seen", x[i])

    @td.jit(backend=backend, hooks={"seen": seen.append})
    def run(x, i):
        return td.cond(i < x.shape[0], risky, lambda x, i: x[0], x, i)

    assert run(np.ones(3), 10**12) == 1 and not seen
    assert run(-np.ones(3), 1) == -1 and seen == [-1]


def test_a_shape_error_is_raised_even_in_a_branch_not_taken():
    with raises_at(td.ShapeError, "x @ x"):
        td.jit(lambda p, x: td.cond(p > 0, lambda: x, lambda: x @ x))(1, np.ones((2, 3)))


def test_item_is_a_weak_number_an_index_a_bound_a_size_and_a_count():
    def function(x, counts):
        k = counts[:1].item()
        looped = td.fori_loop(0, k, lambda _, total: total + x, x * 0)
        return x * k, x[k], x[1:k].sum(), td.ones((k, 2)), looped

    x = normal(6, dtype=np.float32)
    compiled = td.jit(function)
    for k in (3, 0, 5):
        want = x * k, x[k], x[1:k].sum(), np.ones((k, 2)), x * k
        assert_same(compiled(x, np.array([k, 9])), want)
    assert compiled.compile_count == 1
    with raises_at(ValueError, "x.item()"):
        td.jit(lambda x: x.item())(x)


def test_sizes_come_from_data_and_change_from_trip_to_trip():
    @td.jit
    def run(x):
        def step(t, total):
            head = x[:t]
            return total + (head[head > 0] * 2).sum() + td.ones(t).sum()

        return td.fori_loop(0, x.shape[0], step, 0.0), x[x > 0], np.nonzero(x < 0)

    for n in (40, 0, 1, 700):
        x = normal(n)
        total = sum(2 * x[:t].clip(0).sum() + t for t in range(n)) + 0.0
        assert_same(run(x), (total, x[x > 0], np.nonzero(x < 0)))


@backends
def test_a_size_from_data_never_broadcasts(backend):
    add = agrees(lambda x: x[x > 0] + x[x < 0], np.array([1.0, -2, 3, -4]), backend=backend)
    for x in ([1.0, 2, 3, -4], [1.0, 2, -3, 0]):
        with raises_at(td.ShapeError, "x[x > 0]"):
            add(np.array(x))
    equal(add(np.array([1.0, 0, 0, -4])), [-3])


@backends
def test_a_check_runs_though_nothing_uses_it(backend):
    @td.jit(backend=backend)
    def root(x):
        td.check(x >= 0, "{x} must not be negative")
        return np.sqrt(x)

    with raises_at(td.CheckError, "td.check(x >= 0", match=r"\{x\} must not"):
        root(np.array([4.0, -1.0]))
    equal(root(np.array([4.0, 9.0])), [2, 3])


@pytest.mark.parametrize("n", [10, THREADED])
def test_the_earliest_iterations_error_wins(n):
    @td.jit
    def run(table, xs):
        def each(x):
            td.check(x != -1, "a marker")
            return np.exp(table[x])

        return td.map(each, xs)

    table, xs = np.zeros(3), np.zeros(n, int)
    xs[[n // 2 - 2, n // 2 - 1, n // 2 + 2]] = 7, -1, 8
    with raises_at(IndexError, "table[x]", match="7"):
        run(table, xs)
    xs[n // 2 - 3] = -1
    with raises_at(td.CheckError, "a marker"):
        run(table, xs)
    equal(run(table, xs * 0), np.ones(n))


@backends
def test_hooks_run_in_order_with_copies(backend):
    seen = []

    def spoil(x):
        seen.append(x.tolist())
        x[:] = 0

    @td.jit(backend=backend, hooks={"row": spoil, "done": seen.append})
    def run(xs):
        total, _ = td.scan(lambda c, x: (td.hook("row", c + x), td.hook("unbound", x)), 0.0, xs)
        td.hook("done", {"sum": total.sum()})
        td.hook("done", {"sum": total.sum()})
        return total

    equal(run(np.ones((3, 2))), [3, 3])
    assert seen == [[1, 1], [2, 2], [3, 3], {"sum": 6}, {"sum": 6}]


def test_hooks_bind_to_the_calling_context_with_no_compile():
    own, bound = [], []
    run = td.jit(lambda x: td.hook("h", x + 1), hooks={"h": own.append})
    run(1)
    with td.hooks({"h": bound.append}):
        run(2)
        thread = threading.Thread(target=run, args=(3,))
        thread.start()
        thread.join()
    run(4)
    assert (own, bound, run.compile_count) == ([2, 4, 5], [3], 1)


def test_a_hook_in_a_wide_map_runs_in_order_on_the_calling_thread():
    seen = []
    run = td.jit(lambda xs: td.map(lambda x: td.hook("h", np.exp(x).argmax()), xs))
    with td.hooks({"h": lambda k: seen.append((k, threading.get_ident()))}):
        run(np.eye(600))
    assert seen == [(k, threading.get_ident()) for k in range(600)]


def test_a_hooks_exception_stops_the_run_and_a_hook_may_call_the_function():
    seen = []
    run = td.jit(lambda n: td.fori_loop(0, n, lambda i, c: c + td.hook("h", i), td.zeros(500)))

    def stop_at_two(i):
        seen.append(i)
        if i == 2:
            raise KeyError("enough")

    with td.hooks({"h": stop_at_two}), pytest.raises(KeyError, match="enough"):
        run(10)
    assert seen == [0, 1, 2]
    with td.hooks({"h": lambda i: seen.append(run(int(i))[0]) if i == 3 else None}):
        equal(run(5), np.full(500, 10))
    assert seen[3:] == [3]


def test_checks_and_hooks_run_once_under_a_checkpointed_gradient():
    seen = []

    def loss(w, xs):
        def step(h, x):
            return np.tanh(w * h + td.hook("x", x)), None

        return td.scan(step, 0.0, xs, checkpoint=True)[0]

    with td.hooks({"x": seen.append}):
        td.grad(loss)(0.5, np.arange(20.0))
    assert seen == list(range(20))


@backends
def test_a_callback_calls_python_for_a_result(backend):
    def reverse(x, k):
        return np.array(list(reversed(x.tolist()))) * int(k)

    @td.jit(backend=backend)
    def run(xs):
        return td.map(lambda x: td.callback(reverse, x, x, 2) + 1, xs)

    xs = normal(3, 4)
    assert_same(run(xs), 2 * xs[:, ::-1] + 1)
    with raises_at(td.ShapeError, "td.callback"):
        td.jit(lambda x: td.callback(lambda x: x[1:], x, x), backend=backend)(xs)


def test_a_scan_whose_length_is_too_tangled_to_prove_positive():
    def run(a, c, scan):
        square = c * a[:24] + a  # Each of its sides is now the lesser of `len(a)` and 24.
        step = lambda state, x: ((state := state / 2 + x), state * x)  # noqa: E731
        return scan(step, c @ (c @ np.ones((9, 9))), c.flatten()[:24])[1] + square.sum()

    def plainly(step, state, xs):
        return None, np.stack([(state := step(state, x)[0]) * x for x in xs])

    a, c = np.linspace(0, 1, 9), np.linspace(-1, 1, 162).reshape(2, 9, 9)
    np.testing.assert_allclose(td.jit(run)(a, c, td.scan), run(a, c, plainly))
    slope = td.jit(td.grad(lambda a, c: run(a, c, td.scan).sum()))(a, c)
    np.testing.assert_allclose(slope, 24 * c.size * (c + 1).sum((0, 1)))
