"""Where paths meet, each keeps its own type, and so its rounding, overflow and errors."""

import collections.abc
import copy
import math
import types

import numpy as np
import pytest
from support import assert_same, normal

import treadle as td
from treadle.graph import ops
from treadle.serving._signature import Signature

F32 = np.float32([0.1, -2.5, 30.3, 4.0])
ROWS = normal(5, 3, dtype=np.float32)


def graph_of(function, *args):
    return td.jit(function, backend="reference")._program_for(*args)[0].traced.graph


def count(graph, op):
    return sum(node.op is op for node in graph.walk())


def in_a_branch(x):
    y = 1000
    if x[0] < 1000:
        y = x[0]
    return y * 100


def by_an_early_return(x):
    def clipped(value):
        if value < 1000:
            return value
        return 1000

    return clipped(x[0]) * 100


def in_a_loop(x):
    low = 1000
    for value in x:
        low = min(low, value)
    return low * 100


def in_a_list(x):
    out = [1000]
    for value in x:
        if value < 1000:
            out.append(value)
    return out[-1] * 100, out, np.array(out)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: min(x[0], 1000) * 100,
        lambda x: -max(-x[0], -1000) * 100,
        lambda x: min([x[0], 1000], key=abs) * 100,
        lambda x: (x[0] if x[0] < 1000 else 1000) * 100,
        lambda x: ((x[0] < 1000 and x[0]) or 1000) * 100,
        in_a_branch,
        by_an_early_return,
        in_a_loop,
        in_a_list,
    ],
)
def test_only_the_path_with_the_narrow_integer_wraps(same, function):
    assert same(function, np.int16([2500]), np.int16([900])).compile_count == 1


def test_a_python_float_is_not_rounded_by_a_path_that_did_not_run(same):
    def f(xs, start):
        t = start
        for x in xs:
            if x > 10:
                t = x
        wide = np.zeros(2)
        wide[0] = t
        wide[1:] += t
        return (
            t,
            int(t),
            float(t),
            np.float64(t),
            math.fabs(t),
            round(t),
            t % 2,
            wide,
            np.full(2, t),
        )

    same(f, (F32, 1700000001.0), (F32[:2], 1700000001.0), (F32[:0], 1700000001.0))


def test_the_first_trip_starts_from_a_python_number():
    def f(xs):
        level = 0.1
        for x in xs:
            level = level * 0.1 * 7 + x
        return level

    compiled = td.jit(f)
    for xs in (np.float16([0]), np.float16([0, 0.3]), np.float16([])):
        assert compiled(xs) == f(xs) and np.result_type(compiled(xs)) == np.result_type(f(xs))


def test_only_the_python_path_raises(same):
    def f(x, zero):
        return 1 / (x[0] if x[1] > 0 else zero), x[:1].astype(np.int8) + (300 if x[2] else x[3])

    same(f, *[(np.int64(x), 0) for x in ([0, 1, 0, 5], [0, 0, 0, 5], [0, 1, 1, 5])])


def test_ints_floats_bools_and_dtypes_stay_apart(same):
    def f(x, n):
        a = n if x[0] > 0 else 0.5
        b = True if x[1] > 0 else n
        c = np.uint8(200) if x[2] > 0 else np.int8(100)
        return a + 1, b, c + c, isinstance(a, int), f"{a} {b}", divmod(c, 7), np.array([a, c])

    same(f, (F32, 2**60 + 1), (-F32, 2**60 + 1))


def test_an_int_too_large_for_a_machine_word_can_start_a_minimum():
    def f(xs):
        best = 10**30
        for x in xs:
            best = min(best, x)
        return best

    assert (td.jit(f)(np.arange(3, 6)), td.jit(f)(np.arange(0))) == (3, 10**30)


def test_an_index_may_be_of_either_type(same):
    def f(parent):
        node, seen, names = 0, [0] * len(parent), [10, 20, 30]
        while parent[node] >= 0:
            node = parent[node]
            seen[node] += 1
        return seen, names[node], parent[node:], np.zeros((node, 2)), [0] * node, seen.pop(node)

    same(f, np.int8([2, -1, 1]), np.int8([-1, 0, 0]))


def test_a_number_or_an_array(same):
    def summed(rows):
        total = 0
        for row in rows:
            total += row
        return total

    def some(rows):
        total = 0
        for row in rows:
            if row[0] > 0:
                total = total + row
        out = np.ones(3)
        out[:] = total
        return total * 2, np.ndim(total), out

    same(summed, ROWS, ROWS[:1], ROWS[:0])
    same(some, ROWS, -np.abs(ROWS), ROWS[:0])


def test_arrays_of_two_dtypes(same):
    def f(x, y):
        if x[0] > 100:
            y = y / 2
        y[0] = 7.5
        y += 100
        return y * 2, y.sum(), y.dtype == np.int8, np.stack([y, y]), [v for v in y]  # noqa: C416

    def halved(x, y):
        for _ in x:
            y = (y + y) / 4
        return y

    y = np.int8([100, 120])
    same(f, (np.array([1]), y), (np.array([101]), y))
    same(halved, (F32, y), (F32[:0], y))


def test_python_takes_apart_an_array_of_either_dtype(same):
    def f(x):
        y = x if x[0] > 0 else x.astype(np.int8)
        return [a * b for a, b in zip(y, x)], list(reversed(y)), [*y], copy.deepcopy(y), len(y)

    same(f, F32, -F32)


def test_an_empty_list_is_an_index_but_its_array_is_of_floats(same):
    def f(x):
        found = [i for i in range(len(x)) if x[i] > 20]
        return x[found], np.take(x, found), np.delete(x, found), np.array(found), np.sum(found)

    same(f, F32, -F32)


def test_a_nested_run_time_list(same):
    def f(x):
        table = [[v * w for w in x] for v in x]
        return [list(column) for column in zip(*table)], copy.deepcopy(table), np.array(table)

    same(f, F32)


def test_a_loop_that_does_not_run_raises_nothing(same):
    def f(rows, x):
        for row in rows:
            x = x + row
        return x

    same(f, (ROWS[:0], F32), (ROWS, F32))


def test_a_scalar_or_an_array_with_no_axes(same):
    def f(x):
        y = np.array(x[0]) if x[1] > 0 else x[0]
        other = y
        y += 1
        return other * 1, isinstance(y, np.ndarray)

    same(f, F32, -F32)


def test_the_array_of_a_list_has_the_dtype_of_what_is_in_it(same):
    def f(x):
        return np.array([max(v, 0) for v in x]), np.array([(v, 1) for v in x if v > 0]) * 2

    same(f, F32, -np.abs(F32), np.abs(F32), F32[:0])
    same(lambda rows: np.array([row * 2 for row in rows]), ROWS, ROWS[:0])
    same(lambda x: np.array([v for v in x if v > 0], np.int8), F32, -np.abs(F32))


@pytest.mark.parametrize("dtype", [np.float64, np.int64, np.float32])
def test_types_that_nothing_tells_apart_cost_nothing(dtype):
    def f(x):
        total, best, out = 0, 0, np.empty_like(x)
        for i in range(len(x)):
            total += x[i]
            best = max(best, x[i])
            out[i] = max(x[i], 0) * 2 + (x[i] if x[i] > 0 else 0)
        return out * total + best

    graph = graph_of(f, np.ones(9, dtype))
    (loop,) = (node for node in graph.walk() if node.op is ops.LOOP)
    assert len(loop.inputs) == 3 and not count(graph, ops.COND)
    assert count(loop.blocks[0], ops.select) == 3


def test_a_running_extreme_carries_no_flag(same):
    def f(xs):
        high, low = -np.inf, 0.0
        for x in xs:
            high = max(high, x)
            if x < low:
                low = x
        return high, low

    (loop,) = (node for node in graph_of(f, F32.astype(float)).walk() if node.op is ops.LOOP)
    assert len(loop.inputs) == 2
    same(f, F32, np.abs(F32), np.float32([np.nan, -np.inf]), np.float32([np.nan, 0]), F32[:0])


def test_a_chain_of_such_numbers_stays_small():
    def chain(x, steps):
        a, b = 0, 0.5
        for k in steps:
            a, b = (a + b if x[k] > 0 else x[k]), max(a * b, x[k + 1])
        return a, b

    x = np.ones(41, np.float32)
    short, long = (graph_of(chain, x, tuple(map(Step, range(n)))) for n in (10, 20))
    assert len(list(long.walk())) < 2.5 * len(list(short.walk()))


class Step(int):
    """An index that is static, so that a loop over some is unrolled."""


def test_gradients_flow_through_each_path():
    def f(x, start):
        level = start
        for value in x:
            level = level * 0.5 + max(value, 0)
        return level * level

    for x in (F32, -np.abs(F32)):
        by_x, by_start = td.grad(f, (0, 1))(x, 3.0)
        twice = 2 * math.sqrt(f(x, 3.0))
        np.testing.assert_allclose(by_x, twice * (x > 0) * 0.5 ** np.arange(4)[::-1], rtol=1e-5)
        np.testing.assert_allclose(by_start, twice / 16, rtol=1e-5)


def test_scan_and_vmap_promote():
    def f(x):
        return td.scan(lambda c, v: (c + v, max(c, 0.0)), max(x[1], 0), x)

    last, ys = td.jit(f)(F32)
    assert last.dtype == ys.dtype == np.float32 and last == F32.cumsum()[-1]
    assert_same(td.vmap(lambda v: v if v > 0 else 0)(F32), np.maximum(F32, 0))
    assert_same(td.vmap(lambda v: np.sqrt(max(v, 0)))(F32), np.sqrt(np.maximum(F32, 0)))

    def spread(row):
        total = 0.1
        for v in row:
            total += v * v
        return np.sqrt(total)

    assert_same(td.vmap(spread)(ROWS), np.stack([spread(row) for row in ROWS]))


def test_a_saved_function_returns_each_type(tmp_path):
    td.save(tmp_path / "f", td.jit(in_a_branch), np.int16([1]))
    loaded = td.load(tmp_path / "f")
    assert_same([loaded(np.int16([900])), loaded(np.int16([2500]))], [np.int16(24464), 100000])
    assert Signature(loaded).outputs == {"output_0": (np.dtype(np.int16), ())}


def test_a_number_is_not_an_iterable(same):
    kinds = collections.abc.Iterable, collections.abc.Sized, collections.abc.Hashable

    def f(x, n):
        return [isinstance(y, kind) for y in (x, x[0], n) for kind in kinds], np.iterable(n)

    same(f, (F32, 2.0))


def test_a_dict_has_the_order_of_its_path(same):
    def made(x):
        d = {"a": x[1], "b": x[2]} if x[0] > 0 else {"b": x[2], "a": x[1]}
        return np.array(list(d.values())), d["a"], d

    def filled(x):
        d = {}
        if x[0] > 0:
            d["a"], d["b"] = x[1], x[2]
        else:
            d["b"], d["a"] = x[2], x[1]
        return d

    def attributes(x):
        d = types.SimpleNamespace()
        if x[0] > 0:
            d.a, d.b = x[1], x[2]
        else:
            d.b, d.a = x[2], x[1]
        return d.a - d.b

    same(made, F32, -F32)
    same(attributes, F32, -F32)
    compiled = td.jit(filled, backend="reference")
    for x in (F32, -F32):
        assert list(compiled(x).items()) == list(filled(x).items())


def test_closures_in_a_comprehension_bind_late(same):
    def f(x):
        late = [lambda: x[i] + j for i in range(3) for j in range(2) if i != 1]  # noqa: B023
        early = [lambda i=i: x[i] for i in range(3)]
        lazy = [(v * i for v in (1, 2)) for i in range(3)]
        at_once = [max(range(len(x)), key=lambda k: x[k] * v) for v in x]
        return [g() for g in late + early], [sum(g) for g in lazy], at_once

    same(f, F32)


def test_a_wrong_type_or_shape_is_an_error_only_in_a_branch_that_runs(same):
    def f(x, y):
        view = np.broadcast_to(x[0], (2,))
        for value in x:
            if value > 100:
                view[0] = 1
            elif value > 50:
                return x + y
            elif value > 40:
                return x.no_such_thing
            elif value > 35:
                return ~x
        return x

    y = np.ones(3, np.float32)
    same(f, *[(F32 + shift, y) for shift in (0, 200, 60, 41, 36)], (y * 60, y))


def test_a_read_only_write_fails_only_in_a_branch_of_cond_that_runs():
    def write(x):
        np.broadcast_to(x[0], (2,))[0] = 1
        return x

    f = td.jit(lambda x: td.cond(x[0] > 0, write, lambda y: y, x))
    assert_same(f(-F32), -F32)
    with pytest.raises(ValueError, match="read-only"):
        f(F32)


def test_a_read_only_view_from_cond_stays_so():
    def f(x):
        y = td.cond(x[0] > 0, lambda: np.broadcast_to(x[1] * 2, (4,)), lambda: x * 2)
        y[0] = 1
        return y

    assert td.jit(f)(-F32)[0] == 1
    with pytest.raises(ValueError, match="read-only"):
        td.jit(f)(F32)


def row_or_total(x):
    return x if x[0] > 0 else x.sum()


@pytest.mark.parametrize(
    "use",
    [
        lambda y, x: np.array([y, y]),
        lambda y, x: np.stack([y] * 2),
        lambda y, x: np.hstack((y, x, row_or_total(-x))),
        lambda y, x: np.sum([[y]]),
        lambda y, x: x + [y],  # noqa: RUF005
        lambda y, x: x.dot(y),
        lambda y, x: x[:1].clip(y),
    ],
)
def test_a_number_that_is_an_array_on_another_path_is_not_broadcast(use, same):
    x = np.arange(1.0, 4)
    same(lambda x: use(row_or_total(x), x), x, -x, backend="reference")


def test_a_list_that_grows_does_not_broadcast_such_a_number():
    def f(xs):
        return np.array([row_or_total(x) for x in xs])

    with pytest.raises(td.TraceError, match="depending on a branch"):
        td.jit(f, backend="reference")(-np.ones((4, 3)))
