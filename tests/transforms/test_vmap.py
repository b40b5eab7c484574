"""`vmap`, against a Python loop over the rows."""

import numpy as np
import pytest
from support import assert_same, normal

import treadle as td
from treadle.graph import ops
from treadle.tracing import trees


def agrees(function, *args):
    rows = [trees.flatten(function(*(x[k].copy() for x in args))) for k in range(len(args[0]))]
    want = rows[0][1].unflatten(map(np.array, zip(*(leaves for leaves, _ in rows))))
    assert_same(td.vmap(function)(*args), want, 1e-11)


def test_axes():
    a, x, scale = normal(3, 5, 2), normal(2), normal(5)

    def f(tree, x, power=1, *, scale):
        return {"y": (tree["a"] @ x * scale) ** power + tree["b"], "same": x + 1}

    mapped = td.vmap(f, [{"b": None, "a": -2}, None], {"y": 1, "same": None})
    got = mapped({"a": a, "b": 1.0}, x, scale=scale)
    assert_same(got, {"y": a @ x * scale + 1, "same": x + 1})
    assert_same(td.vmap(lambda: 2.0, axis_size=3)(), np.full(3, 2.0))
    assert_same(td.vmap(td.vmap(np.subtract, (None, 0)), (0, None))(x, scale), x[:, None] - scale)


def test_a_write_to_a_row_reaches_the_caller():
    def clear(row, k):
        row[k] = 0

    x = np.ones((3, 2))
    td.vmap(clear, (1, 0))(x, np.array([2, -3]))
    assert_same(x, np.array([[1.0, 0], [1, 1], [0, 1]]))


def collatz(n):
    steps = 0
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
    return steps


def test_each_row_stops_by_itself_at_any_batch_size():
    mapped = td.jit(td.vmap(collatz), dynamic=True)
    for size in (0, 1, 63, 64, 1001):
        starts = np.arange(1, size + 1)
        assert_same(mapped(starts), np.array([collatz(n) for n in starts], np.int64))
    assert mapped.compile_count == 1


def test_gradients_through_groups_of_rows():
    def root(a, tolerance):
        x = a
        while abs(x * x - a) > tolerance:
            x = (x + a / x) / 2
        return x

    a = np.geomspace(0.01, 1000, 150)
    assert_same(td.vmap(td.grad(root), (0, None))(a, 1e-11), 0.5 / np.sqrt(a), 1e-8)
    total = td.grad(lambda a: td.vmap(root, (0, None))(a, 1e-11).sum())
    assert_same(total(a), 0.5 / np.sqrt(a), 1e-8)


def test_a_branch_not_taken_neither_spins_nor_raises():
    def count_down(x):
        if x < 0:
            return -1
        steps = 0
        while x != 0:
            x, steps = x - 1, steps + 1
        return steps

    def careful(row, k, matrix):
        if k >= len(row):
            return row[0]
        td.check(k < 3, "out of range")
        return row[k] + np.linalg.solve(matrix, row[:2])[0] + np.linalg.cholesky(matrix)[0, 0]

    assert_same(td.vmap(count_down)(np.array([2.0, -1.0])), np.array([2, -1]))
    matrices = np.array([np.eye(2), np.zeros((2, 2)), 2 * np.eye(2)])
    agrees(careful, normal(3, 3), np.array([2, 10**12, -1]), matrices)
    agrees(careful, normal(3, 3), np.array([7, 8, 9]), matrices)


def test_the_first_failing_row_is_reported():
    with pytest.raises(IndexError, match=r"(?s)index 5 .*test_vmap.py"):
        td.vmap(lambda x, k: x[k])(np.ones((3, 2)), np.array([0, 5, 7]))


def test_windows_counts_and_writes_that_differ_by_row():
    def f(x, start, count):
        out = np.zeros((8, 2))
        for t in range(count):
            if x[t] > 0:
                out[t + start] = x[t] * out[t + start - 1] + 1
            elif x[t] > -1:
                out[t, 0] += x[start]
        for t in reversed(range(start)):
            out[:, 1] = out[:, 1] * 0.5 + t
        return out, x[start : start + 2].sum(), x[::-1][count]

    agrees(f, normal(5, 6), np.array([0, 3, 1, 2, 3]), np.array([5, 0, 2, 4, 3]))


def test_sizes_that_differ_by_row():
    def f(x):
        found = []
        for value in x:
            if value > 0:
                found.append(value)
        return np.sort(x[x > x.mean()])[0], len(found), np.array(found)[-1]

    agrees(f, abs(normal(4, 7)) - 0.3)


def test_small_matrices_in_a_loop():
    def f(m, v):
        for _ in range(len(v) * 2):
            m = np.tanh(m @ m.T + np.outer(v, v).reshape(9)[::-1].reshape(3, 3))
            m[0] = np.concatenate([v[1:], m.sum(0)[:1]])
            v = m @ v / 9 + m[np.argmax(v)]
        return m, v

    agrees(f, normal(9, 3, 3), normal(9, 3))


def test_hooks_and_callbacks_run_for_the_rows_that_reach_them():
    def f(x):
        return td.callback(np.sqrt, x, td.hook("x", x)) if x > 0 else x

    seen = []
    with td.hooks({"x": seen.append}):
        assert_same(td.vmap(f)(np.array([4.0, -1, 9])), np.array([2.0, -1, 3]))
    assert seen == [4, 9]


def test_a_shared_matrix_makes_one_product():
    def loss(w, xs):
        return td.vmap(lambda x: np.tanh(w @ x + x @ w).sum())(xs).sum()

    program, _ = td.jit(td.grad(loss), backend="reference")._program_for(normal(9, 9), normal(7, 9))
    assert {
        node.output.rank for node in program.executable.graph.walk() if node.op is ops.MATMUL
    } == {2}


def shared_write(x):
    total = np.zeros(1)
    td.vmap(lambda v: total.__iadd__(v))(x)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: td.vmap(np.add)(x, x[1:]), td.ShapeError, "one size"),
        (lambda x: td.vmap(np.add)(x, 1.0), td.ShapeError, r"args\[1\].*scalar"),
        (lambda x: td.vmap(np.add, (0,))(x, x), td.ShapeError, "in_axes"),
        (lambda x: td.vmap(np.sin, None)(x), td.ShapeError, "axis_size"),
        (lambda x: td.vmap(np.sin, 0, None)(x), td.ShapeError, "differs by row"),
        (lambda x: td.vmap(lambda v: v[v > 0])(x[None]), td.ShapeError, "sizes cannot differ"),
        (td.jit(shared_write), td.TraceError, "from outside itself"),
    ],
)
def test_errors_name_the_cause_and_the_line(call, error, words):
    with pytest.raises(error, match=f"(?s){words}.*test_vmap.py"):
        call(np.ones(3))
